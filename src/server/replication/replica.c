/* A replica's lifetime, and its changes of role. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "server/native/engine.h"
#include "server/replication/replica_state.h"

constexpr uint64_t ROLE_POLL_MS = 1;

/* The driver detects a frozen backup first, and then also restarts it. */
constexpr uint64_t HEARTBEAT_TIMEOUTS_PER_STALL = 2;

/* ---- Records ---- */

void shoal_replica_keep_records(shoal_replica *replica, shoal_log_record *records)
{
    if (records == nullptr) {
        return;
    }
    *(replica->oldest_record != nullptr ? &replica->newest_record->next : &replica->oldest_record) =
        records;
    for (; records != nullptr; records = records->next) {
        replica->newest_record = records;
    }
}

void shoal_replica_discard_records(shoal_replica *replica, uint64_t last_position)
{
    while (replica->oldest_record != nullptr && replica->oldest_record->position <= last_position) {
        shoal_log_record *record = replica->oldest_record;
        replica->oldest_record = record->next;
        shoal_record_release(record);
    }
}

/* ---- Status ---- */

static void publish_status(shoal_replica *replica)
{
    const shoal_replica_protocol *protocol = &replica->protocol;
    bool is_drained =
        !replica->gate.log.is_recording && shoal_replica_protocol_is_drained(protocol);
    uint64_t drained_epoch = is_drained ? protocol->epoch : 0;
    uint64_t stalled_ids[SHOAL_SHARD_COPIES_MAX] = {};
    size_t stalled_count = 0;
    for (size_t i = 0; i < protocol->follower_count; i++) {
        if (protocol->followers[i].silence_ms >= replica->stall_timeout_ms) {
            stalled_ids[stalled_count++] = protocol->followers[i].copy_id;
        }
    }
    shoal_replica_status *status = &replica->status;
    if (status->is_complete != protocol->is_complete || status->drained_epoch != drained_epoch ||
        memcmp(status->stalled_copy_ids, stalled_ids, sizeof stalled_ids) != 0) {
        pthread_mutex_lock(&replica->status_mutex);
        status->is_complete = protocol->is_complete;
        status->drained_epoch = drained_epoch;
        status->stalled_count = stalled_count;
        memcpy(status->stalled_copy_ids, stalled_ids, sizeof stalled_ids);
        pthread_mutex_unlock(&replica->status_mutex);
        uv_async_send(replica->options.status_changed);
    }
}

void shoal_replica_fail(shoal_replica *replica, const shoal_error *cause)
{
    pthread_mutex_lock(&replica->status_mutex);
    shoal_error_copy(&replica->status.failure, cause);
    pthread_mutex_unlock(&replica->status_mutex);
    uv_async_send(replica->options.status_changed);
}

void shoal_replica_get_status(shoal_replica *replica, shoal_replica_status *out)
{
    pthread_mutex_lock(&replica->status_mutex);
    *out = replica->status;
    pthread_mutex_unlock(&replica->status_mutex);
    out->has_tensorflow_clients = shoal_native_engine_has_tensorflow_clients(replica->engine);
}

/* ---- Roles ---- */

static void on_role_timer(uv_timer_t *timer)
{
    shoal_replica_advance(SHOAL_CONTAINER_OF(timer, shoal_replica, role_timer));
}

static void start_serving(shoal_replica *replica)
{
    shoal_shard_gate *gate = &replica->gate;
    if (!gate->log.is_recording) {
        shoal_commit_log_start_recording(&gate->log, replica->protocol.position);
        if (!shoal_native_engine_register_shard(replica->engine, replica->has_data_loss)) {
            gate->takeover_ms = shoal_now_ms();
        }
    }
    gate->is_serving = true;
    shoal_shard_gate_notify(gate);
}

/* Returns false if it has to wait for a lease to expire, or for requests to end. */
static bool update_primary_role(shoal_replica *replica)
{
    shoal_shard_gate *gate = &replica->gate;
    if (replica->protocol.is_draining) {
        gate->is_serving = false;
        if (gate->log.is_recording && gate->active_count == 0) {
            shoal_commit_log_stop_recording(&gate->log);
        }
        return !gate->log.is_recording;
    }
    if (!gate->is_serving && shoal_replica_protocol_may_serve(&replica->protocol, shoal_now_ms())) {
        start_serving(replica);
    }
    return gate->is_serving;
}

void shoal_replica_advance(shoal_replica *replica)
{
    if (replica->is_closed || replica->status.failure.code != SHOAL_OK) {
        return;
    }
    if (shoal_replica_protocol_is_primary(&replica->protocol)) {
        if (!update_primary_role(replica)) {
            uv_timer_start(&replica->role_timer, on_role_timer, ROLE_POLL_MS, 0);
        }
        shoal_primary_advance(replica);
    }
    publish_status(replica);
}

static void on_pending_task(shoal_loop_task *task)
{
    shoal_replica *replica = SHOAL_CONTAINER_OF(task, shoal_replica, pending_task);
    replica->is_pending_posted = false;
    shoal_replica_advance(replica);
}

static void on_pending_records(shoal_commit_log *log)
{
    shoal_replica *replica = SHOAL_CONTAINER_OF(log, shoal_replica, gate.log);
    if (!atomic_exchange(&replica->is_pending_posted, true)) {
        shoal_loop_post(replica->loop, &replica->pending_task);
    }
}

/* Counts ticks instead of time, so that a suspension of this process is not taken for a stall. */
static void on_stall_timer(uv_timer_t *timer)
{
    shoal_replica *replica = SHOAL_CONTAINER_OF(timer, shoal_replica, stall_timer);
    shoal_replica_protocol_on_tick(&replica->protocol, uv_timer_get_repeat(timer));
    shoal_replica_advance(replica);
}

typedef struct configure_request {
    shoal_replica *replica;
    uint64_t copy_id;
    const Shoal__ShardTable *table;
    const Shoal__ShardConfig *config;
} configure_request;

static void apply_config(void *context)
{
    const configure_request *request = context;
    shoal_replica *replica = request->replica;
    shoal_replica_protocol *protocol = &replica->protocol;
    if (!uv_is_active((uv_handle_t *)&replica->stall_timer)) {
        uint64_t interval_ms = request->table->heartbeat_interval_ms;
        replica->stall_timeout_ms =
            HEARTBEAT_TIMEOUTS_PER_STALL * request->table->heartbeat_timeout_ms;
        uv_timer_start(&replica->stall_timer, on_stall_timer, interval_ms, interval_ms);
    }
    replica->has_data_loss = request->config->loss_count > 0;
    shoal_replica_protocol_configure(protocol, request->copy_id, request->config);
    shoal_primary_drop_former_followers(replica);

    bool is_primary = shoal_replica_protocol_is_primary(protocol);
    if (!is_primary && replica->gate.log.is_recording) {
        shoal_replica_fail(
            replica, &(shoal_error){SHOAL_INTERNAL,
                                    "protocol error: a primary was demoted before it had drained"});
    }
    bool follows = !is_primary && replica->status.failure.code == SHOAL_OK;
    shoal_backup_follow(replica, follows ? request->config->copies[0]->replication_address : "");
    shoal_replica_advance(replica);
}

void shoal_replica_configure(shoal_replica *replica, uint64_t copy_id,
                             const Shoal__ShardTable *table, const Shoal__ShardConfig *config)
{
    shoal_loop_call(replica->loop, apply_config,
                    &(configure_request){replica, copy_id, table, config});
}

/* ---- Lifetime ---- */

typedef struct open_request {
    shoal_replica *replica;
    shoal_code code;
    shoal_error *error;
} open_request;

static void open_handles(void *context)
{
    open_request *request = context;
    shoal_replica *replica = request->replica;
    uv_loop_t *loop = shoal_loop_get_uv(replica->loop);
    uv_timer_init(loop, &replica->role_timer);
    uv_timer_init(loop, &replica->stall_timer);
    uv_timer_init(loop, &replica->backup.retry_timer);
    request->code = shoal_primary_listen(replica, request->error);
}

shoal_code shoal_replica_new(const shoal_replica_options *options, shoal_replica **out,
                             shoal_error *error)
{
    shoal_replica *replica = calloc(1, sizeof *replica);
    if (replica == nullptr) {
        return shoal_fail_memory(error, "a copy of a shard");
    }
    replica->options = *options;
    replica->pending_task.run = on_pending_task;
    pthread_mutex_init(&replica->status_mutex, nullptr);
    shoal_shard_gate_init(&replica->gate, options->shard, options->directory);
    replica->gate.log.on_pending = on_pending_records;
    shoal_code code =
        shoal_native_engine_start_shard(options->engine, &replica->gate, &replica->engine, error);
    if (code != SHOAL_OK) {
        free(replica);
        return code;
    }
    replica->loop = shoal_native_engine_get_loop(replica->engine);
    open_request request = {.replica = replica, .error = error};
    shoal_loop_call(replica->loop, open_handles, &request);
    if (request.code != SHOAL_OK) {
        shoal_replica_free(replica);
        return request.code;
    }
    *out = replica;
    return SHOAL_OK;
}

/* Requests that are still running may write without a record, so no reply may follow. */
static void close_handles(void *context)
{
    shoal_replica *replica = context;
    replica->is_closed = true;
    replica->gate.is_serving = false;
    replica->gate.committed_position = 0;
    replica->protocol.follower_count = 0;
    shoal_primary_drop_former_followers(replica);
    shoal_backup_follow(replica, "");
    shoal_listener_close(replica->listener);
    shoal_auth_server_close(replica->follow_server);
    shoal_commit_log_close(&replica->gate.log);
    shoal_replica_discard_records(replica, UINT64_MAX);
    uv_close((uv_handle_t *)&replica->role_timer, nullptr);
    uv_close((uv_handle_t *)&replica->stall_timer, nullptr);
    uv_close((uv_handle_t *)&replica->backup.retry_timer, nullptr);
}

void shoal_replica_free(shoal_replica *replica)
{
    if (replica != nullptr) {
        shoal_loop_call(replica->loop, close_handles, replica);
        shoal_native_engine.stop(replica->engine);
        free(replica);
    }
}

void shoal_replica_adopt_connection(void *replica, int fd)
{
    shoal_native_engine.adopt_connection(((shoal_replica *)replica)->engine, fd);
}
