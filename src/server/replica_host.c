#include "server/replica_host.h"

#include <stdlib.h>

#include <utlist.h>

#include "base/error.h"
#include "base/memory_limit.h"
#include "control/driver_location.h"
#include "control/reconnector.h"
#include "rpc/net/loop.h"
#include "rpc/oneof.h"
#include "server/acceptor.h"
#include "server/replication/replica.h"

constexpr uint64_t CONNECT_TIMEOUT_MS = 20000;

typedef struct hosted_copy {
    struct hosted_copy *prev, *next;
    uint32_t shard;
    uint64_t copy_id;
    shoal_replica *replica;   /* nullptr if it could not start. */
    shoal_acceptor *acceptor; /* nullptr for the task's own shard. */
    shoal_replica_status status;
    Shoal__CopyReport report;
} hosted_copy;

/* Confined to `loop`, except as noted. */
typedef struct replica_host {
    const shoal_engine_config *config;
    uint32_t task_index;
    shoal_shard_directory directory;
    shoal_loop *loop;
    uv_async_t status_changed;
    uv_timer_t heartbeat_timer;
    shoal_reconnector *driver;
    uint64_t driver_silence_ms_max; /* Leaves time to reach a successor before that gives up. */
    hosted_copy *copies;

    /* Always exists, so that clients can wait in it. It is empty until the driver assigns it. */
    pthread_mutex_t own_mutex;
    shoal_replica *own_replica; /* The acceptor's thread reads it under `own_mutex`. */
} replica_host;

/* ---- Copies ---- */

static shoal_code create_replica(replica_host *host, uint32_t shard, shoal_replica **out,
                                 shoal_error *error)
{
    const shoal_replica_options options = {.engine = host->config,
                                           .shard = shard,
                                           .directory = &host->directory,
                                           .status_changed = &host->status_changed};
    return shoal_replica_new(&options, out, error);
}

static shoal_code start_foreign_copy(replica_host *host, hosted_copy *copy, shoal_error *error)
{
    shoal_host_port address = host->config->settings->address;
    address.port = 0;
    SHOAL_TRY(shoal_acceptor_new(&address, host->config->settings, &copy->acceptor, error));
    SHOAL_TRY(create_replica(host, copy->shard, &copy->replica, error));
    return shoal_acceptor_start(copy->acceptor, shoal_replica_adopt_connection, copy->replica,
                                error);
}

static shoal_code add_copy(replica_host *host, uint32_t shard, uint64_t copy_id, hosted_copy **out,
                           shoal_error *error)
{
    hosted_copy *copy = *out = calloc(1, sizeof *copy);
    if (copy == nullptr) {
        return shoal_fail_memory(error, "a copy of a shard");
    }
    copy->shard = shard;
    copy->copy_id = copy_id;
    DL_APPEND(host->copies, copy);
    if (shard == host->task_index) {
        copy->replica = host->own_replica;
    } else if (start_foreign_copy(host, copy, &copy->status.failure) != SHOAL_OK) {
        shoal_replica_free(copy->replica);
        copy->replica = nullptr;
    } else {
        copy->status.failure.code = SHOAL_OK;
    }
    return SHOAL_OK;
}

static void free_copy(replica_host *host, hosted_copy *copy)
{
    DL_DELETE(host->copies, copy);
    if (copy->acceptor != nullptr) {
        shoal_acceptor_free(copy->acceptor);
    }
    if (copy->replica != host->own_replica) {
        shoal_replica_free(copy->replica);
    }
    free(copy);
}

static shoal_code remove_copy(replica_host *host, hosted_copy *copy, shoal_error *error)
{
    if (copy->shard == host->task_index) {
        shoal_replica *empty;
        SHOAL_TRY(create_replica(host, copy->shard, &empty, error));
        pthread_mutex_lock(&host->own_mutex);
        host->own_replica = empty;
        pthread_mutex_unlock(&host->own_mutex);
    }
    free_copy(host, copy);
    return SHOAL_OK;
}

static shoal_code apply_config(replica_host *host, const Shoal__ShardTable *table,
                               const Shoal__ShardConfig *config, shoal_error *error)
{
    if (config->index >= host->directory.shard_count || config->n_copies > SHOAL_SHARD_COPIES_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "protocol error: shard %u with %zu copies, in a job with %u shards",
                          config->index, config->n_copies, host->directory.shard_count);
    }
    shoal_shard_directory_update(&host->directory, config);
    uint64_t copy_id = 0;
    for (size_t i = 0; i < config->n_copies; i++) {
        copy_id = config->copies[i]->server == host->task_index ? config->copies[i]->id : copy_id;
    }
    hosted_copy *copy;
    DL_SEARCH_SCALAR(host->copies, copy, shard, config->index);
    if (copy != nullptr && copy->copy_id != copy_id) {
        SHOAL_TRY(remove_copy(host, copy, error));
        copy = nullptr;
    }
    if (copy == nullptr && copy_id != 0) {
        SHOAL_TRY(add_copy(host, config->index, copy_id, &copy, error));
        uv_async_send(&host->status_changed);
    }
    if (copy != nullptr && copy->replica != nullptr) {
        shoal_replica_configure(copy->replica, copy_id, table, config);
    }
    return SHOAL_OK;
}

/* ---- The driver ---- */

static Shoal__CopyReport *describe_copy(const replica_host *host, hosted_copy *copy)
{
    shoal_replica_status *status = &copy->status;
    Shoal__CopyReport *report = &copy->report;
    shoal__copy_report__init(report);
    if (copy->replica != nullptr) {
        shoal_replica_get_status(copy->replica, status);
        report->client_port = copy->acceptor != nullptr ? shoal_acceptor_get_port(copy->acceptor)
                                                        : host->config->port;
    }
    report->shard = copy->shard;
    report->copy_id = copy->copy_id;
    report->replication_port = status->replication_port;
    report->is_complete = status->is_complete;
    report->failure = status->failure.code != SHOAL_OK ? status->failure.message : "";
    report->has_tensorflow_clients = status->has_tensorflow_clients;
    report->drained_epoch = status->drained_epoch;
    report->n_stalled_copy_ids = status->stalled_count;
    report->stalled_copy_ids = status->stalled_copy_ids;
    return report;
}

/* `proof` is nullptr except in a stream's first report. */
static void send_report(replica_host *host, const ProtobufCBinaryData *proof)
{
    Shoal__ServerReport report = SHOAL__SERVER_REPORT__INIT;
    report.task_index = host->task_index;
    report.attempt = host->config->settings->attempt;
    size_t copy_count;
    hosted_copy *copy;
    DL_COUNT(host->copies, copy, copy_count);
    /* If this fails, the next heartbeat has the copies. */
    report.copies = calloc(copy_count + 1, sizeof *report.copies);
    for (copy = host->copies; copy != nullptr && report.copies != nullptr; copy = copy->next) {
        report.copies[report.n_copies++] = describe_copy(host, copy);
    }
    if (proof != nullptr) {
        report.proof = *proof;
    }
    shoal_auth_client_send(shoal_reconnector_get_stream(host->driver),
                           proof != nullptr ? &SHOAL_FROM_SERVER(OPEN, open, &report).base
                                            : &SHOAL_FROM_SERVER(REPORT, report, &report).base);
    free(report.copies);
}

static void report_if_connected(replica_host *host)
{
    if (host->driver != nullptr && shoal_reconnector_is_confirmed(host->driver)) {
        send_report(host, nullptr);
    }
}

static void on_status_changed(uv_async_t *async)
{
    report_if_connected(SHOAL_CONTAINER_OF(async, replica_host, status_changed));
}

static void on_heartbeat_timer(uv_timer_t *timer)
{
    report_if_connected(SHOAL_CONTAINER_OF(timer, replica_host, heartbeat_timer));
}

static shoal_code on_authenticated(void *host, ProtobufCBinaryData proof, shoal_error *)
{
    send_report(host, &proof);
    return SHOAL_OK;
}

static shoal_code on_message(void *context, shoal_message *message, shoal_error *error)
{
    replica_host *host = context;
    const Shoal__ToServer *envelope = message->proto;
    if (envelope->message_case != SHOAL__TO_SERVER__MESSAGE_TABLE) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "protocol error: unexpected message '%s'",
                          shoal_envelope_get_field_name(&envelope->base));
    }
    const Shoal__ShardTable *table = envelope->table;
    if (!shoal_reconnector_is_confirmed(host->driver)) {
        if (!shoal_reconnector_confirm(host->driver, table->term)) {
            return SHOAL_OK;
        }
        uv_timer_start(&host->heartbeat_timer, on_heartbeat_timer, 0, table->heartbeat_interval_ms);
        host->driver_silence_ms_max = table->heartbeat_timeout_ms / 2;
    }
    shoal_auth_client_set_timeout(shoal_reconnector_get_stream(host->driver),
                                  host->driver_silence_ms_max);
    for (size_t i = 0; i < table->n_shards; i++) {
        SHOAL_TRY(apply_config(host, table, table->shards[i], error));
    }
    return SHOAL_OK;
}

/* The stream ends for good only if this task cannot follow the driver's configuration. */
static void on_end(void *context, const shoal_error *status)
{
    replica_host *host = context;
    shoal_error failure;
    shoal_error_set(&failure, status->code != SHOAL_OK ? status->code : SHOAL_UNAVAILABLE,
                    "cannot take part in replication: %s", status->message);
    shoal_reconnector_close(host->driver);
    host->driver = nullptr;
    host->config->on_failure(host->config->context, &failure);
}

/* ---- The engine ---- */

typedef struct open_request {
    replica_host *host;
    shoal_code code;
    shoal_error *error;
} open_request;

static shoal_code connect_to_driver(replica_host *host, shoal_error *error)
{
    static const shoal_auth_client_callbacks callbacks = {on_authenticated, on_message, on_end};
    const shoal_server_settings *settings = host->config->settings;
    const shoal_reconnector_options options = {
        .stream = {.protocol = &shoal_shards_protocol,
                   .address = settings->driver_address,
                   .secret = settings->job_secret,
                   .encryption = settings->encryption,
                   .timeout_ms = CONNECT_TIMEOUT_MS,
                   .wait_for_ready = true,
                   .callbacks = &callbacks,
                   .context = host},
        .driver_timeout_ms = SHOAL_RECONNECT_FOREVER,
        .driver_file = shoal_driver_file_find(settings->driver_address)};
    return shoal_reconnector_open(shoal_loop_get_uv(host->loop), &options, &host->driver, error);
}

static void open_handles(void *context)
{
    open_request *request = context;
    replica_host *host = request->host;
    uv_loop_t *loop = shoal_loop_get_uv(host->loop);
    /* Cannot fail: the loop's own async handle has created the descriptor. */
    uv_async_init(loop, &host->status_changed, on_status_changed);
    uv_timer_init(loop, &host->heartbeat_timer);
    request->code = create_replica(host, host->task_index, &host->own_replica, request->error);
    if (request->code == SHOAL_OK) {
        request->code = connect_to_driver(host, request->error);
    }
}

static void close_handles(void *context)
{
    replica_host *host = context;
    shoal_reconnector_close(host->driver);
    while (host->copies != nullptr) {
        free_copy(host, host->copies);
    }
    shoal_replica_free(host->own_replica);
    uv_close((uv_handle_t *)&host->heartbeat_timer, nullptr);
    uv_close((uv_handle_t *)&host->status_changed, nullptr);
}

static void stop_host(void *instance)
{
    replica_host *host = instance;
    if (host->loop != nullptr) {
        shoal_loop_call(host->loop, close_handles, host);
        shoal_loop_stop(host->loop);
    }
    shoal_shard_directory_clear(&host->directory);
    pthread_mutex_destroy(&host->own_mutex);
    free(host);
}

static shoal_code init_host(replica_host *host, shoal_error *error)
{
    const shoal_server_settings *settings = host->config->settings;
    SHOAL_TRY(
        shoal_shard_directory_init(&host->directory, settings->cluster, settings->task, error));
    SHOAL_TRY(shoal_loop_start("shoal-shards", &host->loop, error));
    open_request request = {.host = host, .error = error};
    shoal_loop_call(host->loop, open_handles, &request);
    return request.code;
}

static shoal_code start_host(const shoal_engine_config *config, void **instance, shoal_error *error)
{
    replica_host *host = calloc(1, sizeof *host);
    if (host == nullptr) {
        return shoal_fail_memory(error, "a server");
    }
    host->config = config;
    host->task_index = (uint32_t)config->settings->task->index;
    pthread_mutex_init(&host->own_mutex, nullptr);
    shoal_memory_set_hint(
        config->settings->replica_count == 2
            ? "; replication doubles a ps task's memory, and --replicas 1 turns it off"
            : "; each replica takes as much memory as its shard, and --replicas 1 turns "
              "replication off");
    shoal_code code = init_host(host, error);
    if (code != SHOAL_OK) {
        stop_host(host);
        return code;
    }
    *instance = host;
    return SHOAL_OK;
}

static void adopt_connection(void *instance, int fd)
{
    replica_host *host = instance;
    pthread_mutex_lock(&host->own_mutex);
    shoal_replica_adopt_connection(host->own_replica, fd);
    pthread_mutex_unlock(&host->own_mutex);
}

const shoal_engine_ops shoal_replicated_engine = {
    .start = start_host, .adopt_connection = adopt_connection, .stop = stop_host};
