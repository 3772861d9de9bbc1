#include "driver/members/member_record.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/limits.h"
#include "base/text.h"
#include "driver/common/text.h"
#include "rpc/net/address.h"

/* Rates over a shorter window would be too noisy. */
static constexpr uint64_t RATE_WINDOW_MS_MIN = 50;

static void copy_peer_address(shoal_member_record *member, const Shoal__PeerAddress *address)
{
    shoal_text_copy(member->tcp_address, sizeof member->tcp_address, address->tcp_address);
    shoal_text_copy(member->unix_socket, sizeof member->unix_socket, address->unix_socket);
    shoal_text_copy(member->host_name, sizeof member->host_name, address->host_name);
    member->peer_address.host_id = address->host_id;
    member->peer_address.pid = address->pid;
}

shoal_member_record *shoal_member_record_allocate(void)
{
    shoal_member_record *member = calloc(1, sizeof *member);
    if (member != nullptr) {
        shoal__peer_address__init(&member->peer_address);
        member->peer_address.tcp_address = member->tcp_address;
        member->peer_address.unix_socket = member->unix_socket;
        member->peer_address.host_name = member->host_name;
        shoal__peer__init(&member->peer);
        member->peer.address = &member->peer_address;
        member->peer.task = member->task_name;
    }
    return member;
}

shoal_code shoal_member_record_new(const Shoal__Join *join, shoal_member_record **out,
                                   shoal_error *error)
{
    if (join->address == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "Join.address is missing");
    }
    shoal_address address;
    SHOAL_TRY(shoal_address_parse(join->address->tcp_address, &address, error));

    shoal_member_record *member = shoal_member_record_allocate();
    if (member == nullptr) {
        return shoal_fail_memory(error, "a member record");
    }
    copy_peer_address(member, join->address);
    member->is_loopback = shoal_address_is_loopback(&address);
    shoal_text_format(member->task_name, sizeof member->task_name, "%s %u", join->role,
                      join->task_index);
    shoal_text_format(member->description, sizeof member->description, "%s (pid %u on %s)",
                      member->task_name, member->peer_address.pid, member->host_name);
    member->instance_id = join->instance_id;
    *out = member;
    return SHOAL_OK;
}

static void clear_progress(shoal_member_activity *activity)
{
    for (size_t i = 0; i < activity->group_count; i++) {
        free(activity->groups[i].members);
    }
    free(activity->groups);
    activity->groups = nullptr;
    activity->group_count = 0;
}

static void free_if_unreferenced(shoal_member_record *member)
{
    if (member->task == nullptr && !member->in_membership) {
        clear_progress(&member->activity);
        free(member);
    }
}

void shoal_member_record_release_from_task(shoal_member_record *member)
{
    if (member != nullptr) {
        member->task = nullptr;
        free_if_unreferenced(member);
    }
}

void shoal_member_record_release_from_membership(shoal_member_record *member)
{
    member->in_membership = false;
    free_if_unreferenced(member);
}

void shoal_member_record_admit(shoal_member_record *member, uint32_t id, uint64_t now_ms)
{
    member->state = SHOAL_MEMBER_ACTIVE;
    member->admitted = true;
    member->peer.member = id;
    member->activity.updated_at_ms = now_ms;
    shoal_text_format(member->description, sizeof member->description,
                      "member %u (%s, pid %u on %s)", id, member->task_name,
                      member->peer_address.pid, member->host_name);
}

Shoal__Departure shoal_member_record_make_departure(shoal_member_record *member)
{
    Shoal__Departure departure = SHOAL__DEPARTURE__INIT;
    departure.member = member->peer.member;
    departure.reason = member->reason;
    departure.graceful = member->state == SHOAL_MEMBER_LEFT;
    departure.evicted = member->state == SHOAL_MEMBER_EVICTED;
    return departure;
}

void shoal_member_record_get_final_status(const shoal_member_record *member, shoal_error *status)
{
    if (member->state == SHOAL_MEMBER_CANCELLED) {
        shoal_error_set(status, member->end_code, "%s",
                        shoal_skip_prefix(member->reason, SHOAL_CANCELLATION_PREFIX));
    } else {
        shoal_error_set(status, member->end_code, "%s %s", member->description, member->reason);
    }
}

/* Progress is only diagnostic, so the wait is omitted if allocation fails. */
static void copy_progress(shoal_group_progress *progress, const Shoal__Progress *source)
{
    progress->group = source->group;
    progress->entered = source->entered;
    progress->is_p2p = source->is_p2p;
    shoal_text_copy(progress->call, sizeof progress->call, source->call);
    size_t count = shoal_min(source->n_members, SHOAL_MEMBERS_MAX);
    if (count > 0) {
        progress->members = malloc(count * sizeof *progress->members);
        if (progress->members == nullptr) {
            return;
        }
        memcpy(progress->members, source->members, count * sizeof *progress->members);
    }
    progress->member_count = count;
    progress->waiting_ms = source->waiting_ms;
}

static double compute_rate_per_ms(uint64_t before, uint64_t after, uint64_t elapsed_ms)
{
    return after > before ? (double)(after - before) / (double)elapsed_ms : 0;
}

/* The window extends from one heartbeat with new calls to the next, because a training step may
 * last many heartbeat intervals. The rates drop to 0 after twice the last window without a call. */
static void update_rates(shoal_member_activity *activity)
{
    const shoal_member_counters *current = &activity->totals;
    const shoal_member_counters *previous = &activity->window_start;
    uint64_t span_ms = current->active_ms - previous->active_ms;
    if (current->calls > previous->calls && span_ms >= RATE_WINDOW_MS_MIN) {
        activity->calls_per_s =
            1000 * compute_rate_per_ms(previous->calls, current->calls, span_ms);
        activity->bytes_per_s =
            1000 * compute_rate_per_ms(previous->bytes, current->bytes, span_ms);
        activity->window_start = *current;
        activity->window_ms = span_ms;
    } else if (span_ms > 2 * activity->window_ms) {
        activity->calls_per_s = activity->bytes_per_s = 0;
    }
}

static void update_counters(shoal_member_activity *activity, const Shoal__Heartbeat *heartbeat,
                            uint64_t now_ms)
{
    shoal_member_counters *totals = &activity->totals;
    uint64_t elapsed_ms = now_ms - activity->updated_at_ms;
    if (elapsed_ms >= RATE_WINDOW_MS_MIN) {
        double fraction = compute_rate_per_ms(totals->waited_ms, heartbeat->waited_ms, elapsed_ms);
        activity->wait_fraction = (activity->wait_fraction + (fraction < 1 ? fraction : 1)) / 2;
    }
    totals->calls = heartbeat->calls;
    totals->bytes = heartbeat->bytes;
    totals->waited_ms = heartbeat->waited_ms;
    totals->active_ms += elapsed_ms;
    activity->updated_at_ms = now_ms;
    update_rates(activity);
}

void shoal_member_record_apply_heartbeat(shoal_member_record *member,
                                         const Shoal__Heartbeat *heartbeat, uint64_t now_ms)
{
    if (!member->admitted) {
        return;
    }
    shoal_member_activity *activity = &member->activity;
    update_counters(activity, heartbeat, now_ms);
    clear_progress(activity);
    size_t group_count = shoal_min(heartbeat->n_groups, SHOAL_HEARTBEAT_GROUPS_MAX);
    activity->groups = group_count > 0 ? calloc(group_count, sizeof *activity->groups) : nullptr;
    if (activity->groups != nullptr) {
        activity->group_count = group_count;
        for (size_t i = 0; i < group_count; i++) {
            copy_progress(&activity->groups[i], heartbeat->groups[i]);
        }
    }
}
