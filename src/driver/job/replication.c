#include "driver/job/replication.h"

#include <stdlib.h>

#include "base/error.h"
#include "driver/common/text.h"
#include "driver/job/shutdown.h"
#include "driver/job/takeover.h"
#include "driver/job/task.h"

/* A server may take this long to report for the first time, even if the heartbeat timeout is less.
 */
static constexpr uint64_t FIRST_REPORT_TIMEOUT_MS_MIN = 10000;

static constexpr size_t SHARDS_PER_MESSAGE_MAX = 32;

bool shoal_task_is_replicated(const shoal_task *task)
{
    return task->role->spec.replica_count > 1;
}

static shoal_task *get_task(const shoal_job *job, uint32_t index)
{
    return SHOAL_CONTAINER_OF(job->shards.servers[index], shoal_task, server);
}

shoal_code shoal_replication_init(shoal_job *job, shoal_error *error)
{
    shoal_role *role = shoal_job_find_role(job, "ps");
    if (role == nullptr || role->spec.replica_count <= 1) {
        return SHOAL_OK;
    }
    shoal_shard_server **servers = calloc(role->task_count, sizeof *servers);
    if (servers == nullptr) {
        return shoal_fail_memory(error, "the job's shards");
    }
    for (uint32_t i = 0; i < role->task_count; i++) {
        shoal_task *task = &role->tasks[i];
        servers[i] = &task->server;
        task->server = (shoal_shard_server){.address = task->address, .task = task};
    }
    job->shards = (shoal_shard_table){.actions = &job->actions,
                                      .replica_count = role->spec.replica_count,
                                      .server_count = role->task_count,
                                      .servers = servers};
    return SHOAL_OK;
}

void shoal_replication_clear(shoal_job *job)
{
    free(job->shards.servers);
}

/* ---- Messages ---- */

/* Sends at least one message to `receiver`, with all shards. If that is null, sends the changed
 * shards to all servers. */
static void send_shards(shoal_job *job, const shoal_task *receiver)
{
    const shoal_shard_table *table = &job->shards;
    for (uint32_t index = 0; index < table->server_count;) {
        shoal_shard_description descriptions[SHARDS_PER_MESSAGE_MAX];
        Shoal__ShardConfig *configs[SHARDS_PER_MESSAGE_MAX];
        Shoal__ShardTable message = SHOAL__SHARD_TABLE__INIT;
        message.term = job->state.term;
        message.heartbeat_interval_ms = job->config.heartbeat_interval_ms;
        message.heartbeat_timeout_ms = job->config.spec.heartbeat_timeout_ms;
        message.shards = configs;
        for (; index < table->server_count && message.n_shards < SHARDS_PER_MESSAGE_MAX; index++) {
            shoal_shard *shard = &table->servers[index]->shard;
            if (receiver != nullptr || shard->has_changed) {
                job->changed |= shard->has_changed; /* Its next step may be possible now. */
                shard->has_changed &= receiver != nullptr;
                shoal_shard_table_describe(table, index, &descriptions[message.n_shards]);
                configs[message.n_shards] = &descriptions[message.n_shards].message;
                message.n_shards++;
            }
        }
        for (uint32_t i = 0; i < table->server_count && message.n_shards > 0; i++) {
            const shoal_task *task = get_task(job, i);
            if (task->server_stream != nullptr && (receiver == nullptr || receiver == task)) {
                job->actions.send(job->actions.context, task->server_stream,
                                  &SHOAL_TO_SERVER(TABLE, table, &message).base);
            }
        }
    }
}

static bool is_running(const shoal_task *task)
{
    return task->state == SHOAL_TASK_RUNNING && !task->attempt.exited;
}

shoal_code shoal_replication_attach_server(shoal_job *job, const Shoal__ServerReport *report,
                                           void *stream, shoal_task **out, shoal_error *error)
{
    shoal_task *task =
        report->task_index < job->shards.server_count ? get_task(job, report->task_index) : nullptr;
    if (task == nullptr || !is_running(task) || task->attempt.number != report->attempt) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "attempt %u of ps %u is not a running, replicated task", report->attempt,
                          report->task_index);
    }
    shoal_takeover_detach(job, &task->server_stream);
    task->server_stream = stream;
    task->attempt.has_reported = job->changed = true;
    shoal_replication_handle_report(job, task, report);
    send_shards(job, task);
    *out = task;
    return SHOAL_OK;
}

void shoal_replication_handle_report(shoal_job *job, shoal_task *task,
                                     const Shoal__ServerReport *report)
{
    task->attempt.reported_at_ms = job->now_ms;
    if (job->state.phase < SHOAL_PHASE_STOPPING) {
        job->changed |=
            shoal_shard_table_handle_report(&job->shards, task->index, report, job->now_ms) ||
            task->server.status != SHOAL_SERVER_UP;
    }
}

/* ---- Reconciliation ---- */

static bool is_silent(const shoal_job *job, shoal_task *task)
{
    shoal_attempt *attempt = &task->attempt;
    uint64_t timeout_ms = job->config.spec.heartbeat_timeout_ms;
    if (attempt->reported_at_ms == 0) {
        attempt->reported_at_ms = job->now_ms; /* The attempt, or this driver, has just started. */
    }
    return job->now_ms - attempt->reported_at_ms >=
           (attempt->has_reported ? timeout_ms
                                  : shoal_max(timeout_ms, FIRST_REPORT_TIMEOUT_MS_MIN));
}

static shoal_server_status derive_status(const shoal_job *job, shoal_task *task)
{
    if (is_running(task) && !task->attempt.killed && is_silent(job, task)) {
        return SHOAL_SERVER_UNRESPONSIVE;
    }
    if (is_running(task)) {
        return task->attempt.has_reported && !task->attempt.killed ? SHOAL_SERVER_UP
                                                                   : SHOAL_SERVER_STARTING;
    }
    bool has_slot = task->slot != nullptr && task->slot->agent->withdraw_reason[0] == '\0';
    return task->state == SHOAL_TASK_PENDING && (has_slot || !job->state.has_started)
               ? SHOAL_SERVER_STARTING
               : SHOAL_SERVER_GONE;
}

/* TensorFlow knows a task only by its address, so it cannot follow a shard that has left for good.
 */
static void check_tensorflow_clients(shoal_job *job, const shoal_task *task)
{
    if (task->has_lost_address && task->server.shard.has_tensorflow_clients) {
        shoal_shutdown_fail(job, SHOAL_UNAVAILABLE,
                            "ps %u cannot restart at its address, at which TensorFlow uses it",
                            task->index);
    }
}

static void act_on_server(shoal_job *job, shoal_task *task)
{
    shoal_shard_server *server = &task->server;
    if (server->status == SHOAL_SERVER_UNRESPONSIVE && server->copy_count == 0) {
        shoal_actions_record_event(
            &job->actions, SHOAL_EVENT_LATE, SHOAL_LOG_WARNING, task,
            "ps %u sent no heartbeat for %g s (--heartbeat-timeout), and is being killed",
            task->index, shoal_to_display_seconds(job->now_ms - task->attempt.reported_at_ms));
        shoal_task_kill(job, task);
    }
    check_tensorflow_clients(job, task);
    if (server->shard.has_returned) {
        /* The failure has cost nothing, so it does not count toward the limit. */
        server->shard.has_returned = task->has_lost_address = false;
        task->restarts_used = task->quick_failures = 0;
    }
}

void shoal_replication_advance(shoal_job *job)
{
    shoal_shard_table *table = &job->shards;
    if (table->server_count == 0 || job->state.phase >= SHOAL_PHASE_STOPPING) {
        return;
    }
    bool has_server = false;
    for (uint32_t i = 0; i < table->server_count; i++) {
        shoal_task *task = get_task(job, i);
        task->server.status = derive_status(job, task);
        task->has_lost_address |=
            task->server.status == SHOAL_SERVER_GONE && !task->has_stable_address;
        has_server |= task->server.status != SHOAL_SERVER_GONE;
        if (!is_running(task)) {
            shoal_takeover_detach(job, &task->server_stream);
        }
    }
    shoal_shard_table_reconcile(table, job->now_ms);
    send_shards(job, nullptr);
    if (!has_server) {
        shoal_shutdown_fail_with_latest(job);
    }
    for (uint32_t i = 0; i < table->server_count && job->state.phase < SHOAL_PHASE_STOPPING; i++) {
        act_on_server(job, get_task(job, i));
    }
}
