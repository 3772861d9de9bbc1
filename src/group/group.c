/* The lifecycle of a group: open, subgroups, abort and close. */
#include "group/group.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash_table.h"
#include "base/secret.h"
#include "group/os/fork_guard.h"
#include "group/transport/selection.h"

/* The number of subgroups created with one list of members. All members count identically, so they
 * derive the same subgroup id without communication. */
typedef struct shoal_subgroup_counter {
    uint8_t members_hash[SHOAL_SHA256_BYTES];
    uint64_t count;
    UT_hash_handle hh;
} subgroup_counter;

/* The parameters of a new group. A subgroup inherits all but `id` and `view` from its parent. */
typedef struct group_config {
    uint64_t id;
    shoal_view *view;
    shoal_driver_client *driver_client;
    shoal_peer_table *peer_table;
    shoal_connector *connector;
    bool elastic;
    uint64_t timeout_ms;
    uint64_t heartbeat_timeout_ms;
    shoal_interrupt interrupt;
} group_config;

static void on_wakeup(shoal_control_state *control, shoal_wakeup_reason reason)
{
    shoal_group *group = SHOAL_CONTAINER_OF(control, shoal_group, control);
    if (reason == SHOAL_WAKEUP_CLEANUP) {
        group->cleanup_due = true;
    } else {
        shoal_waiter_wake(&group->collective_queue.waiter);
        shoal_waiter_wake(&group->p2p_queue.waiter);
    }
    if (reason != SHOAL_WAKEUP_CONNECTION) {
        pthread_mutex_lock(&group->lock);
        pthread_cond_broadcast(&group->event_posted);
        shoal_queue_schedule_deferred_work(&group->collective_queue);
        shoal_queue_schedule_deferred_work(&group->p2p_queue);
        pthread_mutex_unlock(&group->lock);
    }
}

static void init_group(shoal_group *group, const group_config *config)
{
    shoal_control_state *control = &group->control;
    control->group = config->id;
    control->fixed_view = config->id != 0 ? config->view : nullptr;
    control->peer_table = config->peer_table;
    control->notify = on_wakeup;
    shoal_group_set_timeout(group, config->timeout_ms);
    pthread_mutex_init(&control->events.lock, nullptr);

    shoal_collective_runner *runner = &group->runner;
    runner->control = control;
    runner->driver_client = config->driver_client;
    runner->elastic = config->elastic;
    runner->recovery = (shoal_recovery){.group = config->id, .epoch = config->view->epoch};
    runner->select_transport = shoal_transport_select;
    runner->transport_context =
        (shoal_transport_context){.control = control,
                                  .driver_client = config->driver_client,
                                  .connector = config->connector,
                                  .waiter = &group->collective_queue.waiter,
                                  .heartbeat_timeout_ms = config->heartbeat_timeout_ms};
    runner->view = config->view;
    runner->outcome_view = config->view;
    group->visible_view = config->view;

    group->p2p = (shoal_p2p){
        .context = {.queue = &group->p2p_queue,
                    .connector = config->connector,
                    .group = config->id,
                    .self = shoal_peer_table_find(config->peer_table, group->member),
                    .heartbeat_timeout_ms = config->heartbeat_timeout_ms},
        .control = control,
        .elastic = config->elastic,
    };
}

/* Takes ownership of `config->view`, even on failure. A null view is reported as an allocation
 * failure. */
static shoal_code create_group(const group_config *config, shoal_group **out, shoal_error *error)
{
    shoal_group *group = calloc(1, sizeof *group);
    shoal_code code = SHOAL_OK;
    if (group == nullptr || config->view == nullptr) {
        code = shoal_fail_memory(error, "a group");
        goto free_group;
    }
    group->fork_depth = shoal_fork_depth;
    group->member = config->view->members[config->view->rank];
    group->interrupt = config->interrupt;
    pthread_mutex_init(&group->lock, nullptr);
    pthread_cond_init(&group->event_posted, nullptr);

    code = shoal_queue_init(&group->collective_queue, &shoal_collective_queue_ops, &group->lock,
                            &group->interrupt, &group->control.stats.collectives, error);
    if (code != SHOAL_OK) {
        goto free_group;
    }
    code = shoal_queue_init(&group->p2p_queue, &shoal_p2p_queue_ops, &group->lock,
                            &group->interrupt, &group->control.stats.p2p, error);
    if (code != SHOAL_OK) {
        goto clear_collectives;
    }
    init_group(group, config);
    *out = group;
    return SHOAL_OK;

clear_collectives:
    shoal_queue_clear(&group->collective_queue);
free_group:
    free(group);
    shoal_view_free(config->view);
    return code;
}

static shoal_view *create_initial_view(const Shoal__Admit *admit)
{
    uint32_t *members = malloc(admit->n_peers * sizeof *members);
    if (members == nullptr) {
        return nullptr;
    }
    for (size_t rank = 0; rank < admit->n_peers; rank++) {
        members[rank] = admit->peers[rank]->member;
    }
    shoal_view *view =
        shoal_view_new(admit->epoch, members, (uint32_t)admit->n_peers, admit->member, nullptr);
    free(members);
    return view;
}

static shoal_code open_standalone(const shoal_settings *settings, shoal_group **out,
                                  shoal_error *error)
{
    static shoal_peer_table empty_table = SHOAL_PEER_TABLE_INITIALIZER;
    group_config config = {.view = shoal_view_new(0, &(uint32_t){}, 1, 0, nullptr),
                           .peer_table = &empty_table,
                           .interrupt = settings->options.interrupt};
    return create_group(&config, out, error);
}

static shoal_code open_in_job(const shoal_settings *settings, shoal_group **out, shoal_error *error)
{
    shoal_driver_client *driver_client;
    shoal_join_result join_result;
    SHOAL_TRY(shoal_driver_client_open(settings, &driver_client, &join_result, error));
    const Shoal__JoinAck *join_ack = join_result.join_ack;
    const Shoal__Admit *admit = join_result.admit;
    uint64_t timeout_ms = settings->options.timeout_ms;
    group_config config = {.view = create_initial_view(admit),
                           .driver_client = driver_client,
                           .peer_table = join_result.peer_table,
                           .connector = join_result.connector,
                           .elastic = join_ack->elastic,
                           .timeout_ms = timeout_ms != 0 ? timeout_ms : join_ack->timeout_ms,
                           .heartbeat_timeout_ms = join_ack->heartbeat_timeout_ms,
                           .interrupt = settings->options.interrupt};
    shoal_group *group;
    shoal_code code = create_group(&config, &group, error);
    if (code != SHOAL_OK) {
        shoal_driver_client_release(driver_client);
        return code;
    }

    group->runner.sync_requested = join_result.sync_requested;
    group->runner.recovery.finished = admit->finished;
    group->control.stats.collectives.entered = admit->finished;
    group->sync.min_size = join_ack->elastic ? join_ack->min_size : 0;
    group->is_joining = admit->joined_count > 0;
    group->must_resume = admit->must_resume;
    group->sync.pending_admit = group->is_joining ? admit : nullptr;
    shoal_driver_client_attach(driver_client, &group->control);
    *out = group;
    return SHOAL_OK;
}

shoal_code shoal_group_open(const shoal_group_options *options, shoal_group **out,
                            shoal_error *error)
{
    shoal_settings settings;
    SHOAL_TRY(shoal_settings_read(options, &settings, error));
    shoal_fork_install_handler();
    return settings.options.driver != nullptr ? open_in_job(&settings, out, error)
                                              : open_standalone(&settings, out, error);
}

static shoal_code resolve_ranks(const shoal_view *view, const uint32_t *ranks, uint32_t count,
                                uint32_t *members, bool *is_listed, shoal_error *error)
{
    for (uint32_t i = 0; i < count; i++) {
        if (ranks[i] >= view->size || is_listed[ranks[i]]) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "the subgroup lists rank %" PRIu32 " %s", ranks[i],
                              ranks[i] >= view->size ? "outside the view" : "twice");
        }
        is_listed[ranks[i]] = true;
        members[i] = view->members[ranks[i]];
    }
    if (!is_listed[view->rank]) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "rank %" PRIu32 " cannot create a subgroup that it is not in",
                          view->rank);
    }
    return SHOAL_OK;
}

/* Finds or creates the counter for `hash`. Returns nullptr if allocation fails. */
static subgroup_counter *get_subgroup_counter(shoal_group *group,
                                              const uint8_t hash[SHOAL_SHA256_BYTES])
{
    subgroup_counter *counter;
    HASH_FIND(hh, group->subgroup_counters, hash, sizeof counter->members_hash, counter);
    if (counter != nullptr || (counter = calloc(1, sizeof *counter)) == nullptr) {
        return counter;
    }
    memcpy(counter->members_hash, hash, sizeof counter->members_hash);
    HASH_ADD(hh, group->subgroup_counters, members_hash, sizeof counter->members_hash, counter);
    if (HASH_ADD_FAILED(counter)) {
        free(counter);
        return nullptr;
    }
    return counter;
}

static void free_subgroup_counters(shoal_group *group)
{
    subgroup_counter *counter = group->subgroup_counters;
    HASH_CLEAR(hh, group->subgroup_counters);
    for (subgroup_counter *next; counter != nullptr; counter = next) {
        next = counter->hh.next;
        free(counter);
    }
}

static shoal_code compute_subgroup_id(shoal_group *group, const uint32_t *members, uint32_t count,
                                      uint64_t *id, shoal_error *error)
{
    uint8_t hash[SHOAL_SHA256_BYTES];
    shoal_sha256(members, count * sizeof *members, hash);
    subgroup_counter *counter = get_subgroup_counter(group, hash);
    if (counter == nullptr) {
        return shoal_fail_memory(error, "a subgroup");
    }

    uint64_t id_inputs[] = {0, group->control.group, counter->count++};
    memcpy(&id_inputs[0], hash, sizeof id_inputs[0]);
    shoal_sha256(id_inputs, sizeof id_inputs, hash);
    memcpy(id, hash, sizeof *id);
    *id |= 1; /* Id 0 is reserved for the job's group. */
    return SHOAL_OK;
}

/* Sets `config->id` and `config->view`. Requires `group->lock`. */
static shoal_code configure_subgroup(shoal_group *group, const uint32_t *ranks, uint32_t count,
                                     group_config *config, shoal_error *error)
{
    const shoal_view *view = group->visible_view;
    uint32_t *members = calloc(view->size, sizeof *members);
    bool *is_listed = calloc(view->size, sizeof *is_listed);
    shoal_code code = members == nullptr || is_listed == nullptr
                          ? shoal_fail_memory(error, "a subgroup")
                          : resolve_ranks(view, ranks, count, members, is_listed, error);
    if (code == SHOAL_OK) {
        code = compute_subgroup_id(group, members, count, &config->id, error);
    }
    if (code == SHOAL_OK) {
        config->view = shoal_view_new(0, members, count, group->member, nullptr);
    }
    free(members);
    free(is_listed);
    return code;
}

shoal_code shoal_group_subgroup(shoal_group *group, const uint32_t *ranks, uint32_t count,
                                shoal_group **out, shoal_error *error)
{
    SHOAL_TRY(shoal_group_check_process(group, error));
    const shoal_collective_runner *runner = &group->runner;
    group_config config = {.driver_client = runner->driver_client,
                           .peer_table = group->control.peer_table,
                           .connector = runner->transport_context.connector,
                           .elastic = runner->elastic,
                           .timeout_ms = group->control.timeout_ms,
                           .heartbeat_timeout_ms = runner->transport_context.heartbeat_timeout_ms,
                           .interrupt = group->interrupt};
    pthread_mutex_lock(&group->lock);
    shoal_code code =
        configure_subgroup(group, ranks, ranks != nullptr ? count : 0, &config, error);
    pthread_mutex_unlock(&group->lock);
    SHOAL_TRY(code);

    SHOAL_TRY(create_group(&config, out, error));
    if (config.driver_client != nullptr) {
        shoal_driver_client_retain(config.driver_client);
        shoal_driver_client_attach(config.driver_client, &(*out)->control);
    }
    return SHOAL_OK;
}

shoal_code shoal_group_check_process(const shoal_group *group, shoal_error *error)
{
    if (group == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the group is NULL");
    }
    if (group->fork_depth != shoal_fork_depth) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "a forked child cannot use its parent's group");
    }
    return SHOAL_OK;
}

void shoal_group_fail(shoal_group *group, const shoal_error *cause)
{
    shoal_control_state_halt(&group->control, cause);
    group->aborted = true;
    shoal_control_state_signal(&group->control);
}

void shoal_group_set_timeout(shoal_group *group, uint64_t timeout_ms)
{
    /* Clamped so that later additions cannot overflow. The limit is effectively infinite. */
    group->control.timeout_ms = shoal_min(timeout_ms, INT64_MAX);
}

uint64_t shoal_group_get_timeout(const shoal_group *group)
{
    return group->control.timeout_ms;
}

static const shoal_error abort_error = {SHOAL_CANCELLED, "this member aborted the group"};

void shoal_group_abort(shoal_group *group)
{
    if (shoal_group_check_process(group, nullptr) == SHOAL_OK) {
        group->control.aborted_by_program = true;
        shoal_group_fail(group, &abort_error);
    }
}

static void leave_group(shoal_group *group)
{
    static const shoal_error unsynced_error = {
        SHOAL_CANCELLED, "the joining member closed its group before its first sync"};
    shoal_collective_runner *runner = &group->runner;
    shoal_queue_acquire_permanently(&group->collective_queue);
    shoal_runner_leave(runner, group->aborted ? &group->control.events.halt_error
                               : group->sync.pending_admit != nullptr ? &unsynced_error
                                                                      : nullptr);
    if (runner->driver_client == nullptr) {
        return;
    }
    if (group->control.group == 0) {
        shoal_driver_client_wait_closed(runner->driver_client);
    }
    shoal_driver_client_detach(runner->driver_client, &group->control);
    shoal_connector_purge(runner->transport_context.connector, group->control.group, UINT64_MAX);
}

void shoal_group_close(shoal_group *group)
{
    /* In a forked child the group's threads do not exist, and its locks may be held. */
    if (shoal_group_check_process(group, nullptr) != SHOAL_OK) {
        return;
    }
    if (shoal_group_has_unfinished(group)) {
        shoal_group_fail(group, &abort_error);
    }
    shoal_queue_stop(&group->p2p_queue);
    shoal_queue_stop(&group->collective_queue);
    leave_group(group);

    shoal_driver_client *driver_client = group->runner.driver_client;
    shoal_group_free_requests(group);
    shoal_p2p_clear(&group->p2p);
    shoal_runner_clear(&group->runner);
    shoal_queue_clear(&group->p2p_queue);
    shoal_queue_clear(&group->collective_queue);
    shoal_control_state_clear_decision(&group->control);
    free_subgroup_counters(group);
    free(group);
    if (driver_client != nullptr) {
        shoal_driver_client_release(driver_client);
    }
}

uint32_t shoal_group_rank(const shoal_group *group)
{
    return group->visible_view->rank;
}

uint32_t shoal_group_size(const shoal_group *group)
{
    return group->visible_view->size;
}

uint64_t shoal_group_epoch(const shoal_group *group)
{
    return group->visible_view->epoch;
}

const uint32_t *shoal_group_members(const shoal_group *group)
{
    return group->visible_view->members;
}

uint32_t shoal_group_member(const shoal_group *group)
{
    return group->member;
}

bool shoal_group_is_elastic(const shoal_group *group)
{
    return group->runner.elastic;
}

void shoal_group_set_resumable(shoal_group *group, bool is_resumable)
{
    if (shoal_group_check_process(group, nullptr) == SHOAL_OK &&
        group->runner.driver_client != nullptr) {
        shoal_driver_client_send_resumable(group->runner.driver_client, is_resumable);
    }
}

bool shoal_group_must_resume(const shoal_group *group)
{
    return group->must_resume;
}

bool shoal_sync_is_idle(const shoal_group *group)
{
    return shoal_sync_has_no_work(&group->runner, &group->sync);
}
