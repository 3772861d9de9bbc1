/* The WorkerService methods that the master of a TF1 Session calls. A graph is registered as a
 * function without arguments or results, whose name is the graph handle. */
#include <stdio.h>

#include "base/error.h"
#include "rpc/codec/tensor_codec.h"
#include "server/executor/step_trace.h"
#include "server/kernels/variable.h"
#include "server/native/eager_operation.h"
#include "server/native/methods.h"

static shoal_engine_state *get_engine_state(void *io_thread)
{
    return ((shoal_io_thread *)io_thread)->engine_state;
}

static shoal_code find_session(void *io_thread, const char *handle, bool was_created,
                               shoal_client_context **out, shoal_error *error)
{
    return shoal_session_table_find(&get_engine_state(io_thread)->sessions,
                                    was_created ? handle : "", out, error);
}

void shoal_serve_create_session(shoal_call *call, void *io_thread, shoal_message *message)
{
    shoal_error error;
    shoal_code code =
        shoal_session_table_create(&get_engine_state(io_thread)->sessions, message->proto, &error);
    shoal_reply_with_status(call, code, &error);
}

void shoal_serve_delete_session(shoal_call *call, void *io_thread, shoal_message *message)
{
    const Shoal__Tf__DeleteWorkerSessionRequest *request = message->proto;
    shoal_session_table_delete(&get_engine_state(io_thread)->sessions, request->session_handle);
    shoal_reply_with_status(call, SHOAL_OK, nullptr);
}

static shoal_code register_graph(void *io_thread, const Shoal__Tf__RegisterGraphRequest *request,
                                 char *handle, shoal_error *error)
{
    if (request->graph_def == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the graph is missing");
    }
    shoal_client_context *session;
    SHOAL_TRY(find_session(io_thread, request->session_handle,
                           request->create_worker_session_called, &session, error));
    Shoal__Tf__OpDef signature = SHOAL__TF__OP_DEF__INIT;
    signature.name = handle;
    Shoal__Tf__FunctionDef function = SHOAL__TF__FUNCTION_DEF__INIT;
    function.signature = &signature;
    function.n_node_def = request->graph_def->n_node;
    function.node_def = request->graph_def->node;
    shoal_code code = shoal_function_library_add(&session->library, &function,
                                                 request->graph_def->library, true, error);
    shoal_object_release(&session->object);
    return code;
}

void shoal_serve_register_graph(shoal_call *call, void *io_thread, shoal_message *message)
{
    char handle[32];
    snprintf(handle, sizeof handle, "graph %llu",
             ++get_engine_state(io_thread)->sessions.graph_count);
    shoal_error error;
    if (register_graph(io_thread, message->proto, handle, &error) != SHOAL_OK) {
        shoal_call_finish(call, &error);
        return;
    }
    Shoal__Tf__RegisterGraphResponse response = SHOAL__TF__REGISTER_GRAPH_RESPONSE__INIT;
    response.graph_handle = handle;
    shoal_call_reply(call, &response.base);
}

/* A master recreates its session on SHOAL_ABORTED. */
static shoal_code fail_unknown_graph(const char *handle, shoal_error *error)
{
    return shoal_fail(error, SHOAL_ABORTED,
                      "the graph handle \"%s\" is not registered: this task may have restarted",
                      handle);
}

void shoal_serve_deregister_graph(shoal_call *call, void *io_thread, shoal_message *message)
{
    const Shoal__Tf__DeregisterGraphRequest *request = message->proto;
    shoal_client_context *session;
    shoal_error error;
    shoal_code code = find_session(io_thread, request->session_handle,
                                   request->create_worker_session_called, &session, &error);
    if (code == SHOAL_OK) {
        if (shoal_function_library_remove(&session->library, request->graph_handle, nullptr) !=
            SHOAL_OK) {
            code = fail_unknown_graph(request->graph_handle, &error);
        }
        shoal_object_release(&session->object);
    }
    shoal_reply_with_status(call, code, &error);
}

void shoal_serve_cleanup_graph(shoal_call *call, void *io_thread, shoal_message *message)
{
    const Shoal__Tf__CleanupGraphRequest *request = message->proto;
    shoal_rendezvous_clean_up_step(get_engine_state(io_thread)->env.rendezvous, request->step_id);
    shoal_reply_with_status(call, SHOAL_OK, nullptr);
}

void shoal_serve_cleanup_all(shoal_call *call, void *io_thread, shoal_message *message)
{
    const Shoal__Tf__CleanupAllRequest *request = message->proto;
    shoal_variable_store *variables = get_engine_state(io_thread)->env.kernel_env.variables;
    if (request->n_container == 0) {
        shoal_variable_store_reset(variables, SHOAL_DEFAULT_CONTAINER);
    }
    for (size_t i = 0; i < request->n_container; i++) {
        shoal_variable_store_reset(variables, request->container[i]);
    }
    shoal_reply_with_status(call, SHOAL_OK, nullptr);
}

typedef struct graph_call {
    shoal_server_request request;
    shoal_eager_operation operation;
    Shoal__Tf__Operation graph;
    shoal_step_trace trace;
} graph_call;

static shoal_code feed_graph(shoal_server_request *request, const Shoal__Tf__RunGraphRequest *proto,
                             shoal_error *error)
{
    SHOAL_TRY(find_session(request->io_thread, proto->session_handle,
                           proto->create_worker_session_called, &request->context.client, error));
    SHOAL_TRY(shoal_server_request_enter_step(request, proto->step_id, error));
    if (proto->is_partial) {
        return shoal_fail(
            error, SHOAL_UNIMPLEMENTED,
            "the native engine does not support partial runs" SHOAL_USE_TENSORFLOW_HINT);
    }
    shoal_function *graph = shoal_function_library_find(&request->context.client->library, nullptr,
                                                        proto->graph_handle);
    if (graph == nullptr) {
        return fail_unknown_graph(proto->graph_handle, error);
    }
    shoal_function_release(graph);
    for (size_t i = 0; i < proto->n_send; i++) {
        shoal_tensor *value;
        SHOAL_TRY(
            shoal_tensor_decode(proto->send[i]->tensor, request->incoming.buffer, &value, error));
        SHOAL_TRY(
            shoal_rendezvous_step_send(request->context.step, proto->send[i]->name, value, error));
    }
    return SHOAL_OK;
}

static shoal_code fetch_value(shoal_server_request *request, Shoal__Tf__NamedTensorProto *named,
                              shoal_error *error)
{
    shoal_tensor *value;
    SHOAL_TRY(shoal_rendezvous_step_take(request->context.step, named->name, &value, error));
    if (value == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s is in a branch that was not taken",
                          named->name);
    }
    shoal_code code = shoal_tensor_encode(value, &request->outgoing, &named->tensor, error);
    shoal_tensor_release(value);
    return code;
}

static void fetch_values(shoal_server_request *request, Shoal__Tf__RunGraphResponse *response)
{
    const Shoal__Tf__RunGraphRequest *proto = request->incoming.proto;
    size_t count = response->n_recv = proto->n_recv_key;
    Shoal__Tf__NamedTensorProto *tensors =
        shoal_server_request_allocate(request, count, sizeof *tensors);
    response->recv = shoal_server_request_allocate(request, count, sizeof *response->recv);
    for (size_t i = 0; i < count && !request->context.has_failed; i++) {
        shoal__tf__named_tensor_proto__init(&tensors[i]);
        tensors[i].name = proto->recv_key[i];
        response->recv[i] = &tensors[i];
        shoal_error error;
        shoal_request_context_check(&request->context, fetch_value(request, &tensors[i], &error),
                                    &error);
    }
}

/* `response` borrows the request's trace. */
static void add_step_stats(shoal_server_request *request, Shoal__Tf__RunGraphResponse *response)
{
    struct {
        Shoal__Tf__StepStats step;
        Shoal__Tf__DeviceStepStats device;
        Shoal__Tf__DeviceStepStats *devices[1];
    } *stats = shoal_server_request_allocate(request, 1, sizeof *stats);
    if (stats == nullptr) {
        return;
    }
    shoal__tf__device_step_stats__init(&stats->device);
    stats->device.device = request->context.client->device_name;
    stats->device.n_node_stats = request->context.trace->node_count;
    stats->device.node_stats = request->context.trace->nodes;
    stats->devices[0] = &stats->device;
    shoal__tf__step_stats__init(&stats->step);
    stats->step.n_dev_stats = SHOAL_COUNT_OF(stats->devices);
    stats->step.dev_stats = stats->devices;
    response->step_stats = &stats->step;
}

static void end_graph(shoal_eager_operation *operation)
{
    shoal_server_request *request = operation->request;
    shoal_eager_operation_end(operation, nullptr, 0,
                              &(Shoal__Tf__QueueResponse)SHOAL__TF__QUEUE_RESPONSE__INIT);
    Shoal__Tf__RunGraphResponse response = SHOAL__TF__RUN_GRAPH_RESPONSE__INIT;
    if (!request->context.has_failed) {
        fetch_values(request, &response);
        if (request->context.trace != nullptr) {
            add_step_stats(request, &response);
        }
    }
    shoal_server_request_respond(request, &response.base);
    shoal_step_trace_clear(&SHOAL_CONTAINER_OF(operation, graph_call, operation)->trace);
    shoal_server_request_finish(request);
}

void shoal_start_run_graph(shoal_call *call, void *io_thread)
{
    shoal_server_request_attach(call, io_thread, sizeof(graph_call));
}

void shoal_serve_run_graph(shoal_call *, void *context, shoal_message *message)
{
    graph_call *self = context;
    shoal_server_request *request = &self->request;
    self->operation.request = request;
    self->operation.on_done = end_graph;
    const Shoal__Tf__RunGraphRequest *proto =
        shoal_server_request_begin(request, &shoal__tf__run_graph_request__descriptor, message);
    shoal_error error;
    if (proto != nullptr && shoal_request_context_check(
                                &request->context, feed_graph(request, proto, &error), &error)) {
        const Shoal__Tf__ExecutorOpts *options = proto->exec_opts;
        if (options != nullptr && (options->record_timeline || options->record_costs)) {
            request->context.trace = &self->trace;
        }
        shoal__tf__operation__init(&self->graph);
        self->graph.name = proto->graph_handle;
        self->graph.is_function = true;
        if (!shoal_eager_operation_start(&self->operation, &self->graph)) {
            return;
        }
    }
    end_graph(&self->operation);
}
