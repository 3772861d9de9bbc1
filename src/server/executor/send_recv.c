#include "server/executor/send_recv.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "rpc/codec/tensor_codec.h"
#include "server/kernels/variable.h"

/* Includes the frame id, the iteration and the NUL. */
constexpr size_t KEY_BYTES = SHOAL_TRANSFER_KEY_BYTES_MAX + 48;

static const char *make_key(const shoal_operator *op, const shoal_op_location *location,
                            char key[KEY_BYTES])
{
    char *end = stpcpy(key, op->transfer.key);
    if (location->frame_id == 0 && location->iteration == 0) {
        stpcpy(end, "0:0");
    } else {
        snprintf(end, (size_t)(key + KEY_BYTES - end), "%" PRIu64 ":%" PRIu64, location->frame_id,
                 location->iteration);
    }
    return key;
}

shoal_code shoal_send_op_run(const shoal_operator *op, shoal_rendezvous_step *step,
                             const shoal_op_location *location, shoal_tensor **value,
                             shoal_error *error)
{
    if (*value != nullptr) {
        SHOAL_TRY(shoal_dereference(value, error));
    }
    char key[KEY_BYTES];
    return shoal_rendezvous_step_send(step, make_key(op, location, key), shoal_tensor_take(value),
                                      error);
}

static void take_local_result(shoal_op_execution *execution)
{
    shoal_error error;
    shoal_code code =
        shoal_recv_waiter_take_result(&execution->receive.waiter, execution->outputs, &error);
    shoal_request_context_check(execution->request_context, code, &error);
}

static void on_local_value(shoal_loop_task *task)
{
    shoal_op_execution *execution =
        SHOAL_CONTAINER_OF(task, shoal_op_execution, receive.waiter.task);
    shoal_request_context_remove_cancellable(execution->request_context,
                                             &execution->receive.cancellable);
    take_local_result(execution);
    execution->on_done(execution);
}

static void cancel_local(shoal_cancellable *cancellable)
{
    shoal_recv_waiter_cancel(
        &SHOAL_CONTAINER_OF(cancellable, shoal_op_execution, receive.cancellable)->receive.waiter);
}

static bool receive_local(shoal_op_execution *execution, const char *key)
{
    shoal_recv_waiter *waiter = &execution->receive.waiter;
    waiter->task.run = on_local_value;
    waiter->loop = execution->request_context->loop;
    if (shoal_recv_waiter_start(waiter, execution->request_context->step, key)) {
        take_local_result(execution);
        return true;
    }
    execution->receive.cancellable.cancel = cancel_local;
    shoal_request_context_add_cancellable(execution->request_context,
                                          &execution->receive.cancellable);
    return false;
}

static void on_remote_value(shoal_call *, void *context, shoal_message *message)
{
    shoal_op_execution *execution = context;
    shoal_incoming_message incoming;
    shoal_error error;
    shoal_code code = shoal_incoming_unpack(&shoal__tf__recv_tensor_response__descriptor, message,
                                            &incoming, &error);
    const Shoal__Tf__RecvTensorResponse *response = incoming.proto;
    if (code == SHOAL_OK && !response->is_dead) {
        code = shoal_tensor_decode(response->tensor, incoming.buffer, execution->outputs, &error);
    }
    shoal_incoming_clear(&incoming);
    shoal_request_context_check(execution->request_context, code, &error);
}

static void on_remote_end(shoal_call *, void *context, const shoal_error *status)
{
    shoal_op_execution *execution = context;
    shoal_cached_channel_release(execution->receive.channel);
    shoal_request_context_remove_cancellable(execution->request_context,
                                             &execution->receive.cancellable);
    if (status->code != SHOAL_OK) {
        const shoal_device_name *sender = execution->op->transfer.sender;
        shoal_request_context_failf(execution->request_context, status->code,
                                    "receiving from /job:%s/task:%d: %s", sender->job, sender->task,
                                    status->message);
    }
    execution->on_done(execution);
}

static void cancel_remote(shoal_cancellable *cancellable)
{
    shoal_call_cancel(
        SHOAL_CONTAINER_OF(cancellable, shoal_op_execution, receive.cancellable)->receive.call);
}

/* Leaves `request_id` unset: senders use it to detect retries, and this call is never retried. */
static shoal_code request_value(shoal_op_execution *execution, const char *key, shoal_error *error)
{
    static const shoal_call_callbacks callbacks = {
        .provide_buffer = shoal_incoming_provide_buffer,
        .on_message = on_remote_value,
        .on_end = on_remote_end,
    };
    shoal_request_context *request_context = execution->request_context;
    char address[SHOAL_HOST_PORT_TEXT_BYTES];
    SHOAL_TRY(shoal_client_context_find_address(request_context->client,
                                                execution->op->transfer.sender, address, error));

    Shoal__Tf__RecvTensorRequest request = SHOAL__TF__RECV_TENSOR_REQUEST__INIT;
    request.step_id = shoal_rendezvous_step_get_id(request_context->step);
    request.rendezvous_key = (char *)key;
    const shoal_call_options options = {
        .path = SHOAL_RECV_TENSOR_PATH, .callbacks = &callbacks, .context = execution};
    SHOAL_TRY(shoal_channel_cache_send_request(
        request_context->channel_cache, shoal_loop_get_uv(request_context->loop), address, &options,
        &request.base, &execution->receive.channel, &execution->receive.call, error));
    execution->receive.cancellable.cancel = cancel_remote;
    shoal_request_context_add_cancellable(request_context, &execution->receive.cancellable);
    return SHOAL_OK;
}

bool shoal_recv_op_start(shoal_op_execution *execution)
{
    char key[KEY_BYTES];
    make_key(execution->op, &execution->location, key);
    if (execution->op->transfer.sender == nullptr) {
        return receive_local(execution, key);
    }
    shoal_error error;
    return !shoal_request_context_check(execution->request_context,
                                        request_value(execution, key, &error), &error);
}
