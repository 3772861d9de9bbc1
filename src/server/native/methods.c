#include "server/native/methods.h"

#include <string.h>

#include "base/text.h"
#include "proto/health.pb-c.h"
#include "server/executor/send_recv.h"

#define EAGER "/tensorflow.eager.EagerService/"
#define WORKER "/tensorflow.WorkerService/"
#define MASTER "/tensorflow.MasterService/"

void shoal_reply_with_status(shoal_call *call, shoal_code code, const shoal_error *error)
{
    if (code == SHOAL_OK) {
        shoal_call_send_slices(call, nullptr, 0);
    }
    shoal_call_finish(call, code == SHOAL_OK ? nullptr : error);
}

static void reply_empty(shoal_call *call, void *, shoal_message *)
{
    shoal_reply_with_status(call, SHOAL_OK, nullptr);
}

static void reject_master_call(shoal_call *call, void *)
{
    shoal_call_fail(call, SHOAL_UNIMPLEMENTED,
                    "the native engine cannot be a Session's master: give the Session a worker as "
                    "its target, or start this task with --engine tensorflow");
}

static void reject_collective_call(shoal_call *call, void *)
{
    shoal_call_fail(
        call, SHOAL_UNIMPLEMENTED,
        "the native engine does not run TensorFlow's collectives" SHOAL_USE_TENSORFLOW_HINT);
}

static void reject_coordination_call(shoal_call *call, void *)
{
    shoal_call_fail(call, SHOAL_UNIMPLEMENTED, SHOAL_NO_COORDINATION_MESSAGE);
}

static bool is_known_service(const shoal_message *message)
{
    const char *service = ((const Shoal__HealthCheckRequest *)message->proto)->service;
    return service[0] == '\0' || strcmp(service, "tensorflow.eager.EagerService") == 0 ||
           strcmp(service, "tensorflow.WorkerService") == 0;
}

/* The status never changes, so the call stays open until it is cancelled or the server stops. */
static void watch_health(shoal_call *call, void *, shoal_message *message)
{
    Shoal__HealthCheckResponse response = SHOAL__HEALTH_CHECK_RESPONSE__INIT;
    response.status = is_known_service(message)
                          ? SHOAL__HEALTH_CHECK_RESPONSE__SERVING_STATUS__SERVING
                          : SHOAL__HEALTH_CHECK_RESPONSE__SERVING_STATUS__SERVICE_UNKNOWN;
    shoal_call_send(call, &response.base);
}

static void check_health(shoal_call *call, void *context, shoal_message *message)
{
    if (!is_known_service(message)) {
        shoal_call_fail(call, SHOAL_NOT_FOUND, "the health check names an unknown service");
        return;
    }
    watch_health(call, context, message);
    shoal_call_finish(call, nullptr);
}

/* clang-format off */
#define SYNCHRONOUS(request, serve) {.type = &shoal__##request##__descriptor, .on_message = (serve)}
#define ASYNCHRONOUS(start, serve) \
    .on_start = (start), .provide_buffer = shoal_incoming_provide_buffer, .on_message = (serve), \
    .on_end = shoal_server_request_on_end

/* Searched linearly, so the most frequent methods come first. */
static const shoal_method methods[] = {
    {SHOAL_RECV_TENSOR_PATH, {ASYNCHRONOUS(shoal_start_recv_tensor, shoal_serve_recv_tensor)}},
    {EAGER "Enqueue",
     {ASYNCHRONOUS(shoal_start_enqueue, shoal_serve_enqueue), .on_half_close = shoal_close_enqueue}},
    {EAGER "RunComponentFunction",
     {ASYNCHRONOUS(shoal_start_component_function, shoal_serve_component_function)}},
    {WORKER "RunGraph", {ASYNCHRONOUS(shoal_start_run_graph, shoal_serve_run_graph)}},
    {WORKER "CleanupGraph", SYNCHRONOUS(tf__cleanup_graph_request, shoal_serve_cleanup_graph)},

    {EAGER "StreamingEnqueue",
     {ASYNCHRONOUS(shoal_start_enqueue, shoal_serve_enqueue), .on_half_close = shoal_close_enqueue,
      .streaming = true}},
    {EAGER "CreateContext", SYNCHRONOUS(tf__create_context_request, shoal_serve_create_context)},
    {EAGER "UpdateContext", SYNCHRONOUS(tf__update_context_request, shoal_serve_update_context)},
    {EAGER "KeepAlive", SYNCHRONOUS(tf__keep_alive_request, shoal_serve_keep_alive)},
    {EAGER "WaitQueueDone", SYNCHRONOUS(tf__wait_queue_done_request, shoal_serve_wait_queue_done)},
    {EAGER "CloseContext", SYNCHRONOUS(tf__close_context_request, shoal_serve_close_context)},

    {WORKER "GetStatus", SYNCHRONOUS(tf__get_status_request, shoal_serve_get_status)},
    {WORKER "CreateWorkerSession",
     SYNCHRONOUS(tf__create_worker_session_request, shoal_serve_create_session)},
    {WORKER "DeleteWorkerSession",
     SYNCHRONOUS(tf__delete_worker_session_request, shoal_serve_delete_session)},
    {WORKER "RegisterGraph", SYNCHRONOUS(tf__register_graph_request, shoal_serve_register_graph)},
    {WORKER "DeregisterGraph", SYNCHRONOUS(tf__deregister_graph_request, shoal_serve_deregister_graph)},
    {WORKER "CleanupAll", SYNCHRONOUS(tf__cleanup_all_request, shoal_serve_cleanup_all)},
    {WORKER "Logging", {.on_message = reply_empty}},

    {"/grpc.health.v1.Health/Check", SYNCHRONOUS(health_check_request, check_health)},
    {"/grpc.health.v1.Health/Watch", SYNCHRONOUS(health_check_request, watch_health)},

    {MASTER "CreateSession", {.on_start = reject_master_call}},
    {MASTER "ListDevices", {.on_start = reject_master_call}},
    {MASTER "Reset", {.on_start = reject_master_call}},
    {WORKER "CompleteGroup", {.on_start = reject_collective_call}},
    {WORKER "CompleteInstance", {.on_start = reject_collective_call}},
    {WORKER "GetStepSequence", {.on_start = reject_collective_call}},
    {WORKER "RecvBuf", {.on_start = reject_collective_call}},
    {"/tensorflow.CoordinationService/RegisterTask", {.on_start = reject_coordination_call}},
};
/* clang-format on */

/* ---- A replicated engine ---- */

static shoal_method gated_methods[SHOAL_COUNT_OF(methods) + 1];

/* For the methods that reply before their handler returns. */
static shoal_call_callbacks holding_callbacks[SHOAL_COUNT_OF(methods)];

static size_t find_method_index(const shoal_call *call)
{
    size_t index = 0;
    while (strcmp(methods[index].path, shoal_call_get_path(call)) != 0) {
        index++;
    }
    return index;
}

static void serve_and_hold_reply(shoal_call *call, void *io_thread, shoal_message *message)
{
    shoal_thread_gate_run_handler(&((shoal_io_thread *)io_thread)->gate,
                                  &methods[find_method_index(call)].callbacks, call, io_thread,
                                  message);
}

static void admit_call(shoal_call *call, void *io_thread)
{
    size_t index = find_method_index(call);
    const shoal_call_callbacks *callbacks = &methods[index].callbacks;
    shoal_call_set_callbacks(
        call, callbacks->on_start != nullptr ? callbacks : &holding_callbacks[index], io_thread);
    if (callbacks->on_start != nullptr) {
        callbacks->on_start(call, io_thread);
    }
}

static void start_gated_call(shoal_call *call, void *io_thread)
{
    shoal_thread_gate_wait(&((shoal_io_thread *)io_thread)->gate, call, admit_call, io_thread);
}

static void serve_locate(shoal_call *call, void *io_thread, shoal_message *message)
{
    const Shoal__Tf__LocateRequest *request = message->proto;
    const shoal_shard_gate *shard = ((shoal_io_thread *)io_thread)->engine_state->shard;
    uint32_t index = shard->index;
    if (request->target_case == SHOAL__TF__LOCATE_REQUEST__TARGET_SHARD) {
        index = request->shard;
    } else if (request->target_case == SHOAL__TF__LOCATE_REQUEST__TARGET_ADDRESS) {
        index = shoal_shard_directory_find(shard->directory, request->address);
    }
    if (index >= shard->directory->shard_count) {
        shoal_call_fail(call, SHOAL_NOT_FOUND, "this server's job has no such shard");
        return;
    }
    shoal_shard_location location;
    shoal_shard_directory_locate(shard->directory, index, &location);
    shoal_call_reply(call, &location.message.base);
}

static void init_gated_methods(void)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(methods); i++) {
        gated_methods[i] = methods[i];
        holding_callbacks[i] = methods[i].callbacks;
        holding_callbacks[i].on_message = serve_and_hold_reply;
        if (shoal_starts_with(methods[i].path, "/tensorflow.")) {
            gated_methods[i].callbacks = (shoal_call_callbacks){.on_start = start_gated_call};
        }
    }
    gated_methods[SHOAL_COUNT_OF(methods)] =
        (shoal_method){"/shoal.Shards/Locate", SYNCHRONOUS(tf__locate_request, serve_locate)};
}

const shoal_method *shoal_get_native_methods(bool is_replicated, size_t *count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!is_replicated) {
        *count = SHOAL_COUNT_OF(methods);
        return methods;
    }
    pthread_once(&once, init_gated_methods);
    *count = SHOAL_COUNT_OF(gated_methods);
    return gated_methods;
}
