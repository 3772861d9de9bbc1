/* EagerService, except for Enqueue and StreamingEnqueue (enqueue.c). */
#include "base/error.h"
#include "server/native/eager_operation.h"
#include "server/native/methods.h"

static shoal_eager_context_table *get_context_table(void *io_thread)
{
    return &((shoal_io_thread *)io_thread)->engine_state->contexts;
}

/* A client would retry its coordination service calls for minutes, so CreateContext fails early. */
static bool requires_coordination(const Shoal__Tf__ServerDef *definition)
{
    const Shoal__Tf__ConfigProto *config =
        definition != nullptr ? definition->default_session_config : nullptr;
    return config != nullptr && config->experimental != nullptr &&
           config->experimental->coordination_config != nullptr &&
           config->experimental->coordination_config->service_type[0] != '\0';
}

void shoal_serve_create_context(shoal_call *call, void *io_thread, shoal_message *message)
{
    const Shoal__Tf__CreateContextRequest *request = message->proto;
    if (requires_coordination(request->server_def)) {
        shoal_call_fail(call, SHOAL_UNIMPLEMENTED, SHOAL_NO_COORDINATION_MESSAGE);
        return;
    }
    shoal_eager_context *context;
    shoal_error error;
    if (shoal_eager_context_table_create(get_context_table(io_thread), request, &message->arena,
                                         &context, &error) != SHOAL_OK) {
        shoal_call_finish(call, &error);
        return;
    }
    Shoal__Tf__DeviceAttributes device =
        shoal_make_device_attributes(context->client.env, context->client.device_name);
    Shoal__Tf__CreateContextResponse response = SHOAL__TF__CREATE_CONTEXT_RESPONSE__INIT;
    response.n_device_attributes = 1;
    response.device_attributes = &(Shoal__Tf__DeviceAttributes *){&device};
    Shoal__Tf__NativeContextResponse native;
    shoal_shard_location location;
    if (request->native != nullptr) {
        shoal_engine_state *state = ((shoal_io_thread *)io_thread)->engine_state;
        native = shoal_restart_state_handle_request(&state->restart, request->native);
        if (state->shard != nullptr) {
            shoal_shard_directory_locate(state->shard->directory, state->shard->index, &location);
            native.location = &location.message;
        }
        response.native = &native;
    }
    shoal_call_reply(call, &response.base);
    shoal_eager_context_release(context);
}

/* Returns a new reference, or fails `call` and returns nullptr if the context does not exist. */
static shoal_eager_context *find_context(shoal_call *call, void *io_thread, uint64_t id,
                                         uint64_t *view_id)
{
    shoal_eager_context *context;
    shoal_error error;
    if (shoal_eager_context_table_find(get_context_table(io_thread), id, &context, view_id,
                                       &error) != SHOAL_OK) {
        shoal_call_finish(call, &error);
        return nullptr;
    }
    return context;
}

void shoal_serve_update_context(shoal_call *call, void *io_thread, shoal_message *message)
{
    const Shoal__Tf__UpdateContextRequest *request = message->proto;
    shoal_eager_context *context = find_context(call, io_thread, request->context_id, nullptr);
    if (context == nullptr) {
        return;
    }
    Shoal__Tf__DeviceAttributes device =
        shoal_make_device_attributes(context->client.env, context->client.device_name);
    Shoal__Tf__UpdateContextResponse response = SHOAL__TF__UPDATE_CONTEXT_RESPONSE__INIT;
    response.n_device_attributes = request->n_cluster_device_attributes > 0;
    response.device_attributes = &(Shoal__Tf__DeviceAttributes *){&device};
    shoal_error error;
    if (shoal_eager_context_table_update(get_context_table(io_thread), context, request,
                                         &message->arena, &error) == SHOAL_OK) {
        shoal_call_reply(call, &response.base);
    } else {
        shoal_call_finish(call, &error);
    }
    shoal_eager_context_release(context);
}

void shoal_serve_keep_alive(shoal_call *call, void *io_thread, shoal_message *message)
{
    const Shoal__Tf__KeepAliveRequest *request = message->proto;
    Shoal__Tf__KeepAliveResponse response = SHOAL__TF__KEEP_ALIVE_RESPONSE__INIT;
    shoal_eager_context *context =
        find_context(call, io_thread, request->context_id, &response.context_view_id);
    if (context != nullptr) {
        shoal_call_reply(call, &response.base);
        shoal_eager_context_release(context);
    }
}

/* An op completes before its response is sent, so the queue is always empty. */
void shoal_serve_wait_queue_done(shoal_call *call, void *io_thread, shoal_message *message)
{
    const Shoal__Tf__WaitQueueDoneRequest *request = message->proto;
    shoal_eager_context *context = find_context(call, io_thread, request->context_id, nullptr);
    if (context != nullptr) {
        shoal_reply_with_status(call, SHOAL_OK, nullptr);
        shoal_eager_context_release(context);
    }
}

void shoal_serve_close_context(shoal_call *call, void *io_thread, shoal_message *message)
{
    const Shoal__Tf__CloseContextRequest *request = message->proto;
    shoal_eager_context_table_close(get_context_table(io_thread), request->context_id,
                                    request->context_view_id);
    shoal_reply_with_status(call, SHOAL_OK, nullptr);
}

/* In a replicated job, ClusterCoordinator repeats a step after SHOAL_ABORTED, and would not stop.
 */
shoal_code shoal_get_lost_state_code(const shoal_io_thread *io_thread)
{
    return io_thread->engine_state->shard != nullptr ? SHOAL_DATA_LOSS : SHOAL_ABORTED;
}

shoal_eager_context *shoal_server_request_bind_context(shoal_server_request *request, uint64_t id,
                                                       bool is_native)
{
    shoal_eager_context *context;
    shoal_error error;
    shoal_code code = shoal_eager_context_table_find(get_context_table(request->io_thread), id,
                                                     &context, nullptr, &error);
    if (code != SHOAL_OK && !is_native) {
        code = error.code = shoal_get_lost_state_code(request->io_thread);
    }
    if (!shoal_request_context_check(&request->context, code, &error)) {
        return nullptr;
    }
    request->context.client = &context->client;
    return context;
}

typedef struct component_call {
    shoal_server_request request;
    shoal_eager_operation operation;
} component_call;

void shoal_start_component_function(shoal_call *call, void *io_thread)
{
    shoal_server_request_attach(call, io_thread, sizeof(component_call));
}

static void end_component(shoal_eager_operation *operation)
{
    shoal_server_request *request = operation->request;
    const Shoal__Tf__RunComponentFunctionRequest *proto = request->incoming.proto;
    Shoal__Tf__QueueResponse outputs = SHOAL__TF__QUEUE_RESPONSE__INIT;
    if (operation->proto != nullptr) {
        shoal_eager_operation_end(operation, proto->output_num, proto->n_output_num, &outputs);
    }
    Shoal__Tf__RunComponentFunctionResponse response =
        SHOAL__TF__RUN_COMPONENT_FUNCTION_RESPONSE__INIT;
    response.n_shape = outputs.n_shape;
    response.shape = outputs.shape;
    response.n_tensor = outputs.n_tensor;
    response.tensor = outputs.tensor;
    shoal_server_request_respond(request, &response.base);
    shoal_server_request_finish(request);
}

/* Returns true if the function completed or failed synchronously. */
static bool start_component(component_call *self,
                            const Shoal__Tf__RunComponentFunctionRequest *proto)
{
    shoal_server_request *request = &self->request;
    if (proto->operation == nullptr) {
        shoal_request_context_failf(&request->context, SHOAL_INVALID_ARGUMENT,
                                    "the operation is missing");
        return true;
    }
    if (shoal_server_request_bind_context(request, proto->context_id, false) == nullptr) {
        return true;
    }
    shoal_error error;
    shoal_code code =
        shoal_server_request_enter_step(request, proto->operation->func_step_id, &error);
    return !shoal_request_context_check(&request->context, code, &error) ||
           shoal_eager_operation_start(&self->operation, proto->operation);
}

void shoal_serve_component_function(shoal_call *, void *context, shoal_message *message)
{
    component_call *self = context;
    self->operation.request = &self->request;
    self->operation.on_done = end_component;
    const Shoal__Tf__RunComponentFunctionRequest *proto = shoal_server_request_begin(
        &self->request, &shoal__tf__run_component_function_request__descriptor, message);
    if (proto == nullptr || start_component(self, proto)) {
        end_component(&self->operation);
    }
}
