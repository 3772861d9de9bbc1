/* The receiving half of a call. Received bytes go through the deframer to `on_message`, or into
 * `backlog` while delivery is suspended. The flow control window is returned only for bytes that
 * the deframer has consumed, which bounds the backlog. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "rpc/grpc/call_state.h"
#include "rpc/grpc/http2_connection.h"
#include "rpc/grpc/message_admission.h"

void shoal_call_discard_message(shoal_call *call)
{
    shoal_deframer_reset(&call->deframer);
    call->admission_deadline_ms = 0;
    if (call->is_admitted) {
        call->is_admitted = false;
        shoal_admission_end_message();
    }
}

static bool can_receive(const shoal_call *call)
{
    return call->phase == SHOAL_CALL_OPEN && !call->start_pending && !call->rpc_context->closing &&
           !(call->congested && call->rpc_context->is_service);
}

static bool can_deliver(const shoal_call *call)
{
    return can_receive(call) && !call->paused;
}

/* Returns how many bytes the deframer may consume now. A paused call with `provide_buffer` reads
 * the next message except for its last byte, which avoids a copy through the backlog. */
static size_t get_receive_capacity(const shoal_call *call)
{
    if (call->awaits_buffer || call->input_lost) {
        return 0;
    }
    if (can_deliver(call)) {
        return SIZE_MAX;
    }
    bool reads_ahead = can_receive(call) && call->callbacks->provide_buffer != nullptr;
    return reads_ahead ? shoal_deframer_get_read_ahead_bytes(&call->deframer) : 0;
}

static void on_admission_timer(uv_timer_t *timer)
{
    shoal_call_schedule_task(timer->data);
}

/* Server only: schedules another attempt to allocate the current message. Returns false if the
 * message may not wait any longer. */
static bool schedule_admission_retry(shoal_call *call)
{
    uint64_t now_ms = shoal_now_ms();
    if (call->admission_deadline_ms == 0) {
        call->admission_deadline_ms = now_ms + SHOAL_ADMISSION_TIMEOUT_MS;
    }
    if (now_ms >= call->admission_deadline_ms) {
        return false;
    }
    if (call->admission_timer == nullptr) {
        call->admission_timer = malloc(sizeof *call->admission_timer);
        if (call->admission_timer == nullptr) {
            return false;
        }
        uv_timer_init(call->rpc_context->idle.loop, call->admission_timer);
        call->admission_timer->data = call;
    }
    uv_timer_start(call->admission_timer, on_admission_timer, SHOAL_ADMISSION_RETRY_MS, 0);
    return true;
}

static void request_receive_buffer(shoal_call *call)
{
    if (call->callbacks->provide_buffer != nullptr &&
        call->deframer.receive_buffer.size_bytes == 0) {
        shoal_receive_buffer receive_buffer = {};
        call->callbacks->provide_buffer(call, call->context, call->deframer.buffer,
                                        call->deframer.message_bytes, &receive_buffer);
        shoal_deframer_set_receive_buffer(&call->deframer, &receive_buffer);
    }
}

/* Obtains the memory for the rest of a large message, or sets `awaits_buffer` if it may become
 * available. A paused call tries again when it resumes, once its previous message is freed. */
static shoal_code allocate_message(shoal_call *call, shoal_error *error)
{
    bool is_service = call->rpc_context->is_service;
    call->awaits_buffer = is_service &&
                          shoal_admission_should_defer(call->deframer.message_bytes) &&
                          schedule_admission_retry(call);
    if (call->awaits_buffer) {
        return SHOAL_OK;
    }

    request_receive_buffer(call);
    shoal_code code = shoal_deframer_reserve(&call->deframer, error);
    if (code != SHOAL_OK) {
        call->awaits_buffer =
            call->paused ||
            (is_service && shoal_admission_expects_free_memory() && schedule_admission_retry(call));
        return call->awaits_buffer ? SHOAL_OK : code;
    }
    if (is_service) {
        call->is_admitted = true;
        shoal_admission_begin_message();
    }
    return SHOAL_OK;
}

/* Handles an allocation that failed while delivery was suspended. Failing the call earlier would
 * report an error for the message that its owner was still processing. */
static void handle_deferred_failure(shoal_call *call)
{
    if (!can_deliver(call)) {
        return;
    }
    shoal_error error;
    if (call->input_lost) {
        shoal_call_reject(call, SHOAL_RESOURCE_EXHAUSTED, SHOAL_CALL_OUT_OF_MEMORY_MESSAGE);
    } else if (call->awaits_buffer && allocate_message(call, &error) != SHOAL_OK) {
        shoal_call_reject(call, error.code, error.message);
    }
}

static shoal_code deliver_message(shoal_call *call, shoal_error *error)
{
    const shoal_call_callbacks *callbacks = call->callbacks;
    if (call->has_received && !callbacks->streaming) {
        return shoal_fail(error, SHOAL_INTERNAL, "expected one message, received a second");
    }
    call->has_received = true;

    shoal_message message = shoal_deframer_get_message(&call->deframer);
    shoal_code code = callbacks->type == nullptr
                          ? SHOAL_OK
                          : shoal_proto_unpack(callbacks->type, message.data, message.size_bytes,
                                               &message.arena, &message.proto, error);
    if (code == SHOAL_OK && callbacks->on_message != nullptr) {
        callbacks->on_message(call, call->context, &message);
    }
    shoal_proto_arena_clear(&message.arena);
    shoal_call_discard_message(call);
    return code;
}

/* Delivers the messages in `input` until delivery is suspended, and returns the number of bytes
 * consumed. A call that is no longer open discards all input, so that flow control does not block
 * the peer. */
static size_t deliver_input(shoal_call *call, struct iovec input)
{
    size_t consumed_bytes = 0;
    size_t chunk_bytes;
    while ((chunk_bytes = shoal_min(input.iov_len - consumed_bytes, get_receive_capacity(call))) >
           0) {
        struct iovec chunk = {(uint8_t *)input.iov_base + consumed_bytes, chunk_bytes};
        shoal_error error;
        shoal_deframer_event event;
        shoal_code code = shoal_deframer_parse(&call->deframer, &chunk, &event, &error);
        consumed_bytes += chunk_bytes - chunk.iov_len;
        if (code == SHOAL_OK && event == SHOAL_DEFRAMER_PREFIX) {
            code = allocate_message(call, &error);
        } else if (code == SHOAL_OK && event == SHOAL_DEFRAMER_MESSAGE) {
            code = deliver_message(call, &error);
        }
        if (code != SHOAL_OK) {
            shoal_call_reject(call, code, error.message);
        }
    }

    if (call->phase != SHOAL_CALL_OPEN) {
        consumed_bytes = input.iov_len;
    }
    if (call->connection != nullptr && consumed_bytes > 0) {
        shoal_http2_session_consume(call, consumed_bytes);
    }
    return consumed_bytes;
}

/* Delivers the end of the peer's stream, once all messages before it have been delivered. */
static void deliver_end(shoal_call *call)
{
    if (!call->end_received || call->end_delivered || call->backlog.size_bytes > 0 ||
        call->input_lost || !can_deliver(call)) {
        return;
    }
    call->end_delivered = true;

    if (call->code == SHOAL_OK && call->deframer.header_bytes > 0) {
        shoal_call_reject(call, SHOAL_INTERNAL, "the stream ended in the middle of a message");
    } else if (call->code == SHOAL_OK && !call->has_received && !call->callbacks->streaming) {
        shoal_call_reject(call, SHOAL_INTERNAL, "expected one message, received none");
    } else if (!call->rpc_context->is_service) {
        shoal_call_end_with_stored_status(call);
    } else if (call->callbacks->on_half_close != nullptr) {
        call->callbacks->on_half_close(call, call->context);
    }
}

void shoal_call_deliver_backlog(shoal_call *call)
{
    handle_deferred_failure(call);
    struct iovec chunk;
    while (shoal_slice_buffer_peek(&call->backlog, &chunk, 1) == 1) {
        size_t consumed_bytes = deliver_input(call, chunk);
        shoal_slice_buffer_consume(&call->backlog, consumed_bytes);
        if (consumed_bytes < chunk.iov_len) {
            return;
        }
    }
    deliver_end(call);
}

void shoal_call_receive(shoal_call *call, const uint8_t *data, size_t size_bytes)
{
    size_t consumed_bytes = call->backlog.size_bytes > 0
                                ? 0
                                : deliver_input(call, (struct iovec){(void *)data, size_bytes});
    size_t remaining_bytes = size_bytes - consumed_bytes;
    if (call->input_lost ||
        !shoal_slice_buffer_write(&call->backlog, data + consumed_bytes, remaining_bytes)) {
        call->input_lost = true;
        shoal_call_schedule_task(call);
    }
}

void shoal_call_receive_end(shoal_call *call, shoal_code code, const char *status_message)
{
    call->end_received = true;
    /* The calls of a closing channel stay attached, and end with their connection. */
    if (!call->rpc_context->is_service && !call->rpc_context->closing &&
        call->phase == SHOAL_CALL_OPEN) {
        /* The call no longer needs its connection, even if its backlog is not empty. */
        shoal_call_set_status(call, code, status_message);
        shoal_call_detach(call);
        shoal_list_append(&call->rpc_context->detached_calls, &call->link);
    }
    deliver_end(call);
}

struct iovec shoal_call_get_read_target(const shoal_call *call)
{
    bool direct = call->backlog.size_bytes == 0 && get_receive_capacity(call) > 0;
    return direct ? shoal_deframer_get_read_target(&call->deframer) : (struct iovec){};
}

void shoal_call_pause(shoal_call *call)
{
    call->paused = true;
}

void shoal_call_resume(shoal_call *call)
{
    if (call->paused) {
        call->paused = false;
        shoal_call_schedule_task(call);
    }
}
