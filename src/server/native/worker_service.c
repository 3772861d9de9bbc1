/* The WorkerService methods that all clients use: GetStatus and RecvTensor. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "rpc/codec/tensor_codec.h"
#include "server/native/methods.h"

/* The memory limit that TensorFlow's CPU devices report. It is not enforced. */
constexpr int64_t NOMINAL_MEMORY_BYTES = 256 * SHOAL_MIB;

/* Values that wait to be received are not replicated. A RecvTensor call that arrives this soon
 * after a takeover may be for such a value, so it is checked periodically instead of waiting
 * forever. */
constexpr uint64_t TAKEOVER_WINDOW_MS = 10000;
constexpr uint64_t LOST_VALUE_CHECK_MS = 2000;

Shoal__Tf__DeviceAttributes shoal_make_device_attributes(const shoal_worker_env *env,
                                                         const char *name)
{
    Shoal__Tf__DeviceAttributes device = SHOAL__TF__DEVICE_ATTRIBUTES__INIT;
    device.name = (char *)name;
    device.device_type = "CPU";
    device.memory_limit = NOMINAL_MEMORY_BYTES;
    device.incarnation = env->incarnation;
    device.xla_global_id = -1;
    return device;
}

void shoal_serve_get_status(shoal_call *call, void *io_thread, shoal_message *)
{
    const shoal_worker_env *env = &((shoal_io_thread *)io_thread)->engine_state->env;
    Shoal__Tf__DeviceAttributes device = shoal_make_device_attributes(env, env->kernel_env.device);
    Shoal__Tf__GetStatusResponse response = SHOAL__TF__GET_STATUS_RESPONSE__INIT;
    response.n_device_attributes = 1;
    response.device_attributes = &(Shoal__Tf__DeviceAttributes *){&device};
    shoal_call_reply(call, &response.base);
}

typedef struct recv_tensor_call {
    shoal_server_request request;
    /* Not the request's `owned_step`, since a failed RecvTensor must not abort the step. */
    shoal_rendezvous_step *step;
    shoal_recv_waiter waiter;
    shoal_cancellable cancellable;
    uv_timer_t *lost_value_timer; /* May be nullptr. */
} recv_tensor_call;

static void check_for_lost_value(uv_timer_t *timer)
{
    recv_tensor_call *self = timer->data;
    if (!shoal_rendezvous_step_has_owner(self->step) ||
        self->request.io_thread->gate.shard->active_count == 0) {
        shoal_request_context_failf(&self->request.context, SHOAL_UNAVAILABLE,
                                    "the value was lost in a failover of %s",
                                    self->request.io_thread->engine_state->env.kernel_env.device);
    }
}

static void start_lost_value_timer(recv_tensor_call *self)
{
    const shoal_shard_gate *shard = self->request.io_thread->gate.shard;
    if (shard == nullptr || shard->takeover_ms == 0 ||
        shoal_now_ms() > shard->takeover_ms + TAKEOVER_WINDOW_MS) {
        return;
    }
    uv_timer_t *timer = self->lost_value_timer = malloc(sizeof *timer);
    if (timer == nullptr) {
        shoal_request_context_fail_memory(&self->request.context, "a request");
        return;
    }
    uv_timer_init(shoal_loop_get_uv(self->request.context.loop), timer);
    timer->data = self;
    uv_timer_start(timer, check_for_lost_value, LOST_VALUE_CHECK_MS, LOST_VALUE_CHECK_MS);
}

static void free_timer(uv_handle_t *timer)
{
    free(timer);
}

static void finish_recv(recv_tensor_call *self, const Shoal__Tf__RecvTensorResponse *response)
{
    if (self->lost_value_timer != nullptr) {
        uv_close((uv_handle_t *)self->lost_value_timer, free_timer);
    }
    shoal_rendezvous_step_close(self->step);
    shoal_server_request_respond(&self->request, &response->base);
    shoal_server_request_finish(&self->request);
}

static void respond_with_value(recv_tensor_call *self)
{
    Shoal__Tf__RecvTensorResponse response = SHOAL__TF__RECV_TENSOR_RESPONSE__INIT;
    shoal_tensor *value = nullptr;
    shoal_error error;
    shoal_code code = shoal_recv_waiter_take_result(&self->waiter, &value, &error);
    response.is_dead = value == nullptr;
    if (value != nullptr) {
        code = shoal_tensor_encode(value, &self->request.outgoing, &response.tensor, &error);
        shoal_tensor_release(value);
    }
    shoal_request_context_check(&self->request.context, code, &error);
    finish_recv(self, &response);
}

static void on_value(shoal_loop_task *task)
{
    recv_tensor_call *self = SHOAL_CONTAINER_OF(task, recv_tensor_call, waiter.task);
    shoal_request_context_remove_cancellable(&self->request.context, &self->cancellable);
    respond_with_value(self);
}

static void cancel_recv(shoal_cancellable *cancellable)
{
    shoal_recv_waiter_cancel(
        &SHOAL_CONTAINER_OF(cancellable, recv_tensor_call, cancellable)->waiter);
}

static shoal_code open_step(recv_tensor_call *self, const Shoal__Tf__RecvTensorRequest *proto,
                            shoal_error *error)
{
    const shoal_worker_env *env = &self->request.io_thread->engine_state->env;
    const char *incarnation = strchr(proto->rendezvous_key, ';');
    if (incarnation == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "\"%s\" is not a rendezvous key",
                          proto->rendezvous_key);
    }
    if (strtoull(incarnation + 1, nullptr, 16) != env->incarnation) {
        return shoal_fail(error, shoal_get_lost_state_code(self->request.io_thread),
                          "%s has restarted: its incarnation is %016" PRIx64 ", not the one in %s",
                          env->kernel_env.device, env->incarnation, proto->rendezvous_key);
    }
    return shoal_rendezvous_step_open(env->rendezvous, proto->step_id, nullptr, &self->step, error);
}

void shoal_start_recv_tensor(shoal_call *call, void *io_thread)
{
    shoal_server_request_attach(call, io_thread, sizeof(recv_tensor_call));
}

void shoal_serve_recv_tensor(shoal_call *, void *context, shoal_message *message)
{
    recv_tensor_call *self = context;
    shoal_request_context *request_context = &self->request.context;
    self->request.is_stateless = true;
    const Shoal__Tf__RecvTensorRequest *proto = shoal_server_request_begin(
        &self->request, &shoal__tf__recv_tensor_request__descriptor, message);
    shoal_error error;
    if (proto == nullptr ||
        !shoal_request_context_check(request_context, open_step(self, proto, &error), &error)) {
        finish_recv(self, &(Shoal__Tf__RecvTensorResponse)SHOAL__TF__RECV_TENSOR_RESPONSE__INIT);
        return;
    }
    self->waiter.task.run = on_value;
    self->waiter.loop = request_context->loop;
    if (shoal_recv_waiter_start(&self->waiter, self->step, proto->rendezvous_key)) {
        respond_with_value(self);
    } else {
        self->cancellable.cancel = cancel_recv;
        shoal_request_context_add_cancellable(request_context, &self->cancellable);
        start_lost_value_timer(self);
    }
}
