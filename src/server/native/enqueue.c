/* Enqueue and StreamingEnqueue. Items are processed one at a time, in order. The call is paused
 * while an item is pending, so HTTP/2 flow control throttles a fast client. The first failure ends
 * the call.
 *
 * TensorFlow's client can lose the failure of an op that has no outputs. Such a failure is
 * therefore deferred to the call's next op with outputs, sync or half-close. The ops in between are
 * acknowledged but not executed.
 *
 * On a replicated server, Shoal's client numbers its items, and sends the unanswered ones again on
 * a new stream after a failover. Only the newest stream of a context may run, one message at a
 * time. */
#include "base/error.h"
#include "rpc/codec/tensor_codec.h"
#include "server/native/eager_operation.h"
#include "server/native/methods.h"

typedef struct enqueue_call {
    shoal_server_request request;
    shoal_eager_context *eager_context;
    Shoal__Tf__EnqueueResponse response; /* `n_queue_response` counts the started items. */
    shoal_eager_operation operation;
    shoal_loop_task resume_task;
    uint64_t stream_number; /* 0 unless the client numbers its items. */
} enqueue_call;

/* Returns whether the client could lose a failure of the current op: it was prepared, has no
 * outputs, involves no other task, and is the last item of its message. */
static bool is_failure_unobservable(const enqueue_call *self)
{
    const shoal_server_request *request = &self->request;
    const shoal_eager_operation *operation = &self->operation;
    const Shoal__Tf__EnqueueRequest *proto = request->incoming.proto;
    bool was_prepared = operation->outputs != nullptr;
    return request->call != nullptr && self->stream_number == 0 && was_prepared &&
           operation->op.output_count == 0 && operation->op.kind != SHOAL_OPERATOR_SEND &&
           request->owned_step == nullptr && self->response.n_queue_response == proto->n_queue;
}

/* Fails the request with the deferred failure, if any. */
static void raise_deferred_failure(enqueue_call *self)
{
    self->request.context.has_failed |= self->request.context.has_deferred_failure;
}

static void end_operation(enqueue_call *self)
{
    Shoal__Tf__EnqueueResponse *response = &self->response;
    shoal_request_context *request_context = &self->request.context;
    raise_deferred_failure(self);
    if (request_context->has_failed && is_failure_unobservable(self)) {
        request_context->has_failed = false;
        request_context->has_deferred_failure = true;
    }
    shoal_eager_operation_end(&self->operation, nullptr, 0,
                              response->queue_response[response->n_queue_response - 1]);
    shoal_server_request_leave_step(&self->request);
}

/* Makes the call its context's only running stream until the current message ends. */
static void claim_context(enqueue_call *self, const Shoal__Tf__NativeEnqueueRequest *numbers)
{
    shoal_eager_context *context = self->eager_context;
    self->stream_number = shoal_max(self->stream_number, numbers->stream_number);
    if (!atomic_exchange(&context->is_busy, true)) {
        if (self->stream_number >= context->stream_number) {
            context->stream_number = self->stream_number;
            self->operation.origin = &context->origin;
            return;
        }
        context->is_busy = false;
    }
    shoal_request_context_failf(&self->request.context, SHOAL_UNAVAILABLE,
                                "another stream of this context is running");
}

static void release_context(enqueue_call *self)
{
    if (self->operation.origin != nullptr) {
        self->operation.origin = nullptr;
        self->eager_context->origin = (shoal_commit_origin){};
        self->eager_context->is_busy = false;
    }
}

static void set_origin(enqueue_call *self)
{
    const Shoal__Tf__EnqueueRequest *proto = self->request.incoming.proto;
    shoal_op_history *history = &self->eager_context->history;
    uint64_t op_number = proto->native->first_op_number + self->response.n_queue_response - 1;
    self->eager_context->origin =
        (shoal_commit_origin){.history = history,
                              .op_number = op_number,
                              .is_replay = op_number <= history->last_op_number};
}

/* Returns true if the operation completed synchronously. */
static bool start_operation(enqueue_call *self, const Shoal__Tf__Operation *proto)
{
    shoal_server_request *request = &self->request;
    shoal_error error;
    request->context.step = self->eager_context->step;
    if (proto->is_component_function) {
        shoal_request_context_check(
            &request->context,
            shoal_server_request_enter_step(request, proto->func_step_id, &error), &error);
    }
    if (self->operation.origin != nullptr) {
        set_origin(self);
    }
    self->operation.is_dry_run = request->context.has_deferred_failure;
    if (!shoal_eager_operation_start(&self->operation, proto)) {
        return false;
    }
    end_operation(self);
    return true;
}

static shoal_code store_tensors(enqueue_call *self, const Shoal__Tf__SendTensorOp *sent,
                                shoal_error *error)
{
    for (size_t i = 0; i < sent->n_tensors; i++) {
        shoal_tensor *tensor;
        SHOAL_TRY(
            shoal_tensor_decode(sent->tensors[i], self->request.incoming.buffer, &tensor, error));
        SHOAL_TRY(shoal_handle_table_put(&self->eager_context->handles, sent->op_id, (int32_t)i,
                                         tensor, error));
    }
    return SHOAL_OK;
}

static shoal_code remove_handle(enqueue_call *self, const Shoal__Tf__RemoteTensorHandle *handle,
                                shoal_error *error)
{
    shoal_code code = shoal_handle_table_remove(&self->eager_context->handles, handle->op_id,
                                                handle->output_num, error);
    /* An item that is sent again may have removed it already. */
    return self->stream_number != 0 ? SHOAL_OK : code;
}

/* Processes an item other than an operation. */
static shoal_code process_item(enqueue_call *self, const Shoal__Tf__QueueItem *item,
                               shoal_error *error)
{
    shoal_client_context *client = &self->eager_context->client;
    switch (item->item_case) {
    case SHOAL__TF__QUEUE_ITEM__ITEM_HANDLE_TO_DECREF:
        return remove_handle(self, item->handle_to_decref, error);
    case SHOAL__TF__QUEUE_ITEM__ITEM_SEND_TENSOR:
        return store_tensors(self, item->send_tensor, error);
    case SHOAL__TF__QUEUE_ITEM__ITEM_REGISTER_FUNCTION:
        return shoal_function_library_add(&client->library, item->register_function->function_def,
                                          item->register_function->library, false, error);
    case SHOAL__TF__QUEUE_ITEM__ITEM_REMOVE_FUNCTION:
        return shoal_function_library_remove(&client->library, item->remove_function->function_name,
                                             error);
    case SHOAL__TF__QUEUE_ITEM__ITEM_CLEANUP_FUNCTION:
        shoal_rendezvous_clean_up_step(client->env->rendezvous, item->cleanup_function->step_id);
        return SHOAL_OK;
    case SHOAL__TF__QUEUE_ITEM__ITEM_SYNC_REMOTE_EXECUTOR_FOR_STREAM:
        raise_deferred_failure(self);
        return SHOAL_OK;
    default:
        return shoal_fail(
            error, SHOAL_UNIMPLEMENTED,
            "the native engine does not support this kind of queue item, which may be a "
            "packed handle" SHOAL_USE_TENSORFLOW_HINT);
    }
}

/* Processes the message's items. Returns false if it has to wait for an item or yield. */
static bool process_items(enqueue_call *self)
{
    shoal_request_context *request_context = &self->request.context;
    const Shoal__Tf__EnqueueRequest *proto = self->request.incoming.proto;
    while (!request_context->has_failed && self->response.n_queue_response < proto->n_queue) {
        if (shoal_request_context_should_yield(request_context)) {
            shoal_loop_post(request_context->loop, &self->resume_task);
            return false;
        }
        request_context->slice_cost += SHOAL_NODE_COST;
        const Shoal__Tf__QueueItem *item = proto->queue[self->response.n_queue_response++];
        shoal_error error;
        if (item->item_case != SHOAL__TF__QUEUE_ITEM__ITEM_OPERATION) {
            shoal_request_context_check(request_context, process_item(self, item, &error), &error);
        } else if (!start_operation(self, item->operation)) {
            return false;
        }
    }
    return true;
}

static void process_message(enqueue_call *self)
{
    shoal_server_request *request = &self->request;
    if (!process_items(self)) {
        shoal_call_pause(request->call);
        return;
    }
    release_context(self);
    shoal_server_request_respond(request, &self->response.base);
    if (request->context.has_failed) {
        shoal_server_request_finish(request);
    } else {
        shoal_call_resume(request->call);
    }
}

static void on_operation_done(shoal_eager_operation *operation)
{
    enqueue_call *self = SHOAL_CONTAINER_OF(operation, enqueue_call, operation);
    end_operation(self);
    process_message(self);
}

static void on_resume(shoal_loop_task *task)
{
    enqueue_call *self = SHOAL_CONTAINER_OF(task, enqueue_call, resume_task);
    self->request.context.slice_cost = 0;
    process_message(self);
}

static void prepare_response(enqueue_call *self, size_t count)
{
    shoal__tf__enqueue_response__init(&self->response);
    Shoal__Tf__QueueResponse *responses =
        shoal_server_request_allocate(&self->request, count, sizeof *responses);
    Shoal__Tf__QueueResponse **pointers =
        shoal_server_request_allocate(&self->request, count, sizeof *pointers);
    for (size_t i = 0; i < count && !self->request.context.has_failed; i++) {
        shoal__tf__queue_response__init(&responses[i]);
        pointers[i] = &responses[i];
    }
    self->response.queue_response = pointers;
}

void shoal_start_enqueue(shoal_call *call, void *io_thread)
{
    shoal_server_request_attach(call, io_thread, sizeof(enqueue_call));
}

void shoal_serve_enqueue(shoal_call *, void *context, shoal_message *message)
{
    enqueue_call *self = context;
    self->operation.request = &self->request;
    self->operation.on_done = on_operation_done;
    self->resume_task.run = on_resume;
    const Shoal__Tf__EnqueueRequest *proto = shoal_server_request_begin(
        &self->request, &shoal__tf__enqueue_request__descriptor, message);
    if (proto != nullptr) {
        self->eager_context = shoal_server_request_bind_context(&self->request, proto->context_id,
                                                                proto->native != nullptr);
        if (self->eager_context != nullptr && proto->native != nullptr) {
            claim_context(self, proto->native);
        }
        prepare_response(self, proto->n_queue);
    }
    process_message(self);
}

/* A paused call does not deliver the half-close, so every earlier message has its response. */
void shoal_close_enqueue(shoal_call *, void *request)
{
    raise_deferred_failure(request);
    shoal_server_request_finish(request);
}
