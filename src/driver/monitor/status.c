/* Jansson's `_new` setters steal the value's reference and accept null for both the container
 * and the value, so a failed allocation omits a field and leaks nothing. */
#include "driver/monitor/status.h"

#include <math.h>

#include "driver/common/text.h"
#include "driver/job/job_state.h"
#include "driver/job/spares.h"
#include "driver/job/task.h"
#include "driver/job/task_start.h"
#include "driver/members/straggler.h"

static const char *const TASK_STATES[] = {
    [SHOAL_TASK_PENDING] = "pending",     [SHOAL_TASK_RUNNING] = "running",
    [SHOAL_TASK_COMPLETED] = "completed", [SHOAL_TASK_FAILED] = "failed",
    [SHOAL_TASK_STOPPED] = "stopped",
};

static const char *const EVENT_NAMES[] = {
    [SHOAL_EVENT_AGENT_JOINED] = "agent_joined",
    [SHOAL_EVENT_AGENT_GONE] = "agent_gone",
    [SHOAL_EVENT_LACKING] = "lacking",
    [SHOAL_EVENT_RUNNING] = "job_running",
    [SHOAL_EVENT_TASK_STARTED] = "task_started",
    [SHOAL_EVENT_TASK_ENDED] = "task_ended",
    [SHOAL_EVENT_RESTARTING] = "restarting",
    [SHOAL_EVENT_DATA_LOST] = "data_lost",
    [SHOAL_EVENT_PROMOTED] = "backup_promoted",
    [SHOAL_EVENT_COPY_FAILED] = "copy_failed",
    [SHOAL_EVENT_REPLICATED] = "shard_replicated",
    [SHOAL_EVENT_RESTARTS_EXHAUSTED] = "restarts_exhausted",
    [SHOAL_EVENT_MEMBER_JOINED] = "member_joined",
    [SHOAL_EVENT_MEMBER_GONE] = "member_gone",
    [SHOAL_EVENT_MEMBER_EVICTED] = "member_evicted",
    [SHOAL_EVENT_SPARE_READY] = "spare_ready",
    [SHOAL_EVENT_SPARE_PROMOTED] = "spare_promoted",
    [SHOAL_EVENT_VIEW] = "view",
    [SHOAL_EVENT_LATE] = "late",
    [SHOAL_EVENT_SCALED] = "scaled",
    [SHOAL_EVENT_SUSPENDED] = "job_suspended",
    [SHOAL_EVENT_RESUMED] = "job_resumed",
    [SHOAL_EVENT_STOPPING] = "job_stopping",
    [SHOAL_EVENT_TAKEOVER] = "driver_replaced",
};

static void set_text(json_t *object, const char *key, const char *text)
{
    char sanitized[2 * SHOAL_ERROR_BYTES_MAX];
    shoal_text_copy(sanitized, sizeof sanitized, text);
    json_object_set_new(object, key, json_string(sanitized));
}

static void set_number(json_t *object, const char *key, uint64_t number)
{
    json_object_set_new(object, key, json_integer((json_int_t)shoal_min(number, INT64_MAX)));
}

static void set_rate(json_t *object, const char *key, double rate)
{
    json_object_set_new(object, key, json_real(round(rate * 100) / 100));
}

static void append_name(json_t *names, const shoal_task *task)
{
    json_array_append_new(names, json_sprintf("%s %u", task->role->spec.name, task->index));
}

static const char *get_job_state_name(const shoal_job *job)
{
    if (job->state.phase == SHOAL_PHASE_ENDED) {
        shoal_code code = job->state.result.error.code;
        return code == SHOAL_OK ? "succeeded" : code == SHOAL_CANCELLED ? "stopped" : "failed";
    }
    if (job->state.phase == SHOAL_PHASE_ALLOCATING) {
        return "pending";
    }
    return job->state.phase == SHOAL_PHASE_RUNNING ? "running" : "stopping";
}

static void set_throughput(json_t *object, const shoal_membership *membership)
{
    double calls_per_s = 0;
    double bytes_per_s = 0;
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        const shoal_member_activity *activity = &membership->view[rank]->activity;
        bool is_current = membership->now_ms - activity->updated_at_ms <=
                          2 * membership->options.heartbeat_interval_ms;
        if (!shoal_member_has_departed(membership->view[rank]) && is_current &&
            activity->totals.calls > 0) {
            calls_per_s += activity->calls_per_s;
            bytes_per_s += activity->bytes_per_s;
            count++;
        }
    }
    set_rate(object, "calls_per_s", count > 0 ? calls_per_s / count : 0);
    set_rate(object, "bytes_per_s", bytes_per_s);
}

static void set_result(json_t *object, const shoal_job *job)
{
    set_number(object, "exit_status", (uint64_t)job->state.result.exit_status);
    if (job->state.result.error.code != SHOAL_OK) {
        set_text(object, "message", job->state.result.error.message);
    }
}

/* ---- Stragglers and slow tasks. ---- */

/* Returns the fraction of time that `task` spent waiting, or a negative value if it is unknown. */
typedef double wait_fraction_getter(const shoal_task *task);

static double get_recent_wait_fraction(const shoal_task *task)
{
    const shoal_member_record *member = task->attempt.member;
    bool is_known = member != nullptr && member->state == SHOAL_MEMBER_ACTIVE &&
                    member->activity.totals.calls > 0;
    return is_known ? member->activity.wait_fraction : -1;
}

static double get_overall_wait_fraction(const shoal_task *task)
{
    shoal_member_counters counters = shoal_task_sum_counters(task);
    bool is_known = counters.calls > 0 && counters.active_ms > 0;
    return is_known ? fmin(1, (double)counters.waited_ms / (double)counters.active_ms) : -1;
}

static json_t *list_slow_tasks(const shoal_job *job, wait_fraction_getter *get_fraction)
{
    double highest = 0;
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        highest = fmax(highest, get_fraction(&job->state.tasks[i]));
    }
    json_t *names = json_array();
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        const shoal_task *task = &job->state.tasks[i];
        if (get_fraction(task) >= 0 && shoal_is_consistently_slow(get_fraction(task), highest)) {
            append_name(names, task);
        }
    }
    return names;
}

static json_t *list_stragglers(const shoal_job *job, bool include_waiting)
{
    bool awaits_first_view =
        !job->state.membership.formed && shoal_membership_count_joining(&job->state.membership) > 0;
    json_t *names = json_array();
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        const shoal_task *task = &job->state.tasks[i];
        const shoal_member_record *member = task->attempt.member;
        if ((awaits_first_view && shoal_task_blocks_first_view(task)) ||
            (member != nullptr && member->is_straggler &&
             (include_waiting || !member->is_waiting))) {
            append_name(names, task);
        }
    }
    return names;
}

/* Lists the stragglers that are not themselves waiting; if all are waiting (a deadlock), lists
 * them all. Without stragglers, lists the tasks that have recently been slow. */
static json_t *list_blocking_tasks(const shoal_job *job)
{
    for (int include_waiting = 0; include_waiting <= 1; include_waiting++) {
        json_t *names = list_stragglers(job, include_waiting);
        if (json_array_size(names) > 0) {
            return names;
        }
        json_decref(names);
    }
    return list_slow_tasks(job, get_recent_wait_fraction);
}

/* ---- The status document. ---- */

/* Sets the task fields that the status and the events have in common. */
static void set_attempt(json_t *object, const shoal_task *task)
{
    const shoal_attempt *attempt = &task->attempt;
    set_text(object, "role", task->role->spec.name);
    set_number(object, "index", task->index);
    set_text(object, "state", TASK_STATES[task->state]);
    set_number(object, "attempt", attempt->number);
    if (task->is_spare) {
        json_object_set_new(object, "spare", json_true());
    }
    if (task->host_name[0] != '\0') {
        set_text(object, "host", task->host_name);
    }
    if (attempt->pid != 0) {
        set_number(object, "pid", attempt->pid);
    }
    if (attempt->gpus[0] != '\0') {
        set_text(object, "gpus", attempt->gpus);
    }
    if (attempt->exited) {
        set_number(object, "exit_status", (uint64_t)shoal_attempt_get_exit_status(attempt));
    }
    if (attempt->member != nullptr && attempt->member->admitted) {
        set_number(object, "member", attempt->member->peer.member);
    }
}

static json_t *describe_task(const shoal_job *job, const shoal_task *task)
{
    json_t *object = json_object();
    set_attempt(object, task);
    if (task->address[0] != '\0') {
        set_text(object, "address", task->address);
    }
    const shoal_member_record *member = task->attempt.member;
    if (member != nullptr && member->admitted &&
        shoal_membership_find(&job->state.membership, member->peer.member) != nullptr) {
        set_number(object, "rank", member->rank);
    }
    if (get_overall_wait_fraction(task) >= 0) {
        shoal_member_counters counters = shoal_task_sum_counters(task);
        set_number(object, "calls", counters.calls);
        set_number(object, "bytes", counters.bytes);
        set_number(object, "waited_ms", counters.waited_ms);
        set_rate(object, "waiting_share", get_overall_wait_fraction(task));
    }
    return object;
}

static json_t *describe_shards(const shoal_shard_table *table)
{
    json_t *shards = json_array();
    for (uint32_t i = 0; i < table->server_count; i++) {
        const shoal_shard *shard = &table->servers[i]->shard;
        json_t *copies = json_array();
        for (uint32_t j = 0; j < shard->copy_count && shard->copies[j].is_complete; j++) {
            json_array_append_new(copies, json_integer(shard->copies[j].server));
        }
        json_array_append_new(shards,
                              json_pack("{si so sb}", "index", (int)i, "copies", copies,
                                        "replicated", shoal_shard_table_is_replicated(table, i)));
    }
    return shards;
}

static json_t *describe_tasks(const shoal_job *job)
{
    json_t *tasks = json_array();
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        const shoal_task *task = &job->state.tasks[i];
        if (task->desired || task->start_count > 0) {
            json_array_append_new(tasks, describe_task(job, task));
        }
    }
    return tasks;
}

static json_t *describe_roles(const shoal_job *job)
{
    json_t *roles = json_array();
    for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
        const shoal_role *role = &job->state.roles[i];
        json_t *object = json_pack("{ss si si si si sb}", "name", role->spec.name, "min",
                                   (int)role->spec.min_count, "max", (int)role->spec.count,
                                   "wanted", (int)role->desired_count, "placed",
                                   (int)role->assigned_count, "serve", role->spec.serve);
        if (role->spec.spare_count > 0) {
            set_number(object, "spares", role->spec.spare_count);
            set_number(object, "spares_ready", shoal_spares_count_ready(role));
        }
        json_array_append_new(roles, object);
    }
    return roles;
}

static void set_failure(json_t *object, const char *key, const shoal_failure *failure)
{
    if (failure->exit_status != 0) {
        json_object_set_new(object, key,
                            json_pack("{ss si ss}", "summary", failure->summary, "exit_status",
                                      failure->exit_status, "stderr", failure->stderr_tail));
    }
}

static void set_identity(json_t *object, const shoal_job *job)
{
    set_text(object, "id", job->config.id);
    set_text(object, "name", job->config.name);
    set_text(object, "back_end", job->config.backend);
    json_object_set_new(object, "elastic", json_boolean(job->config.spec.elastic));
    json_object_set_new(object, "roles", describe_roles(job));
}

json_t *shoal_status_build_cluster(const shoal_job *job)
{
    json_t *cluster = json_object();
    for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
        const shoal_role *role = &job->state.roles[i];
        json_t *addresses = json_array();
        uint32_t count = shoal_role_count_cluster_tasks(role);
        for (uint32_t index = 0; index < count; index++) {
            json_array_append_new(addresses, json_string(role->tasks[index].address));
        }
        json_object_set_new(cluster, role->spec.name, addresses);
    }
    return cluster;
}

json_t *shoal_status_build_document(const shoal_job *job, uint64_t wall_ms)
{
    json_t *status = json_object();
    set_number(status, "version", SHOAL_FORMAT_VERSION);
    set_identity(status, job);
    set_text(status, "state", get_job_state_name(job));
    set_number(status, "started_ms", job->state.started_wall_ms);
    set_number(status, "updated_ms", wall_ms);
    if (job->config.spec.driver_timeout_ms > 0) {
        set_number(status, "term", job->state.term);
        set_number(status, "driver_timeout_ms", job->config.spec.driver_timeout_ms);
    }
    if (job->state.phase >= SHOAL_PHASE_STOPPING) {
        set_result(status, job);
    }
    if (job->state.membership.formed) {
        set_number(status, "epoch", job->state.membership.epoch);
    }
    set_number(status, "size", job->state.membership.size);
    set_throughput(status, &job->state.membership);
    json_object_set_new(status, "waiting_for", list_blocking_tasks(job));
    json_object_set_new(status, "slowest", list_slow_tasks(job, get_overall_wait_fraction));
    set_failure(status, "first_failure", &job->state.first_failure.failure);
    set_failure(status, "final_failure", &job->state.result.final_failure);
    json_object_set_new(status, "cluster", shoal_status_build_cluster(job));
    json_object_set_new(status, "tasks", describe_tasks(job));
    if (job->shards.server_count > 0) {
        json_object_set_new(status, "shards", describe_shards(&job->shards));
    }
    return status;
}

/* ---- Events. ---- */

static json_t *create_event(const char *name, uint64_t wall_ms)
{
    return json_pack("{si sI ss}", "version", SHOAL_FORMAT_VERSION, "time_ms", (json_int_t)wall_ms,
                     "event", name);
}

json_t *shoal_status_build_event(const shoal_job *job, const shoal_event *event, uint64_t wall_ms)
{
    json_t *object = create_event(EVENT_NAMES[event->kind], wall_ms);
    set_text(object, "text", event->text);
    const shoal_task *task = event->task;
    if (task != nullptr) {
        set_attempt(object, task);
        if (event->kind == SHOAL_EVENT_TASK_ENDED && task->state == SHOAL_TASK_FAILED &&
            task->attempt.stderr_tail != nullptr) {
            set_text(object, "stderr", task->attempt.stderr_tail);
        }
    }
    if (event->kind == SHOAL_EVENT_TAKEOVER) {
        set_number(object, "term", job->state.term);
    }
    if (event->kind == SHOAL_EVENT_VIEW || event->kind == SHOAL_EVENT_MEMBER_JOINED) {
        set_number(object, "epoch", job->state.membership.epoch);
        set_number(object, "size", job->state.membership.size);
    }
    return object;
}

json_t *shoal_status_build_start_event(const shoal_job *job, uint64_t wall_ms)
{
    json_t *object = create_event("job_started", wall_ms);
    set_identity(object, job);
    return object;
}

json_t *shoal_status_build_end_event(const shoal_job *job, uint64_t wall_ms)
{
    json_t *object = create_event("job_ended", wall_ms);
    set_text(object, "state", get_job_state_name(job));
    set_result(object, job);
    return object;
}

json_t *shoal_status_build_sample_event(const shoal_job *job, uint64_t wall_ms)
{
    if (job->state.membership.active_count == 0) {
        return nullptr;
    }
    json_t *object = create_event("sample", wall_ms);
    set_throughput(object, &job->state.membership);
    return object;
}
