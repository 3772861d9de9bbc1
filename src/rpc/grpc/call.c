/* A call's lifetime: its creation, deadline, status and end. call_send.c and call_receive.c handle
 * its messages. Callbacks that a public function triggers are deferred to the call's task; see
 * rpc_context.h. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "rpc/grpc/call_state.h"
#include "rpc/grpc/http2_connection.h"
#include "rpc/net/timeout.h"

/* ---- Ending ---- */

void shoal_call_schedule_task(shoal_call *call)
{
    shoal_rpc_context_defer(call->rpc_context, &call->task);
}

void shoal_call_set_status(shoal_call *call, shoal_code code, const char *status_message)
{
    free(call->status_message);
    call->code = code;
    call->status_message = code != SHOAL_OK ? strdup(status_message) : nullptr;
}

const char *shoal_call_get_status_message(const shoal_call *call)
{
    if (call->status_message != nullptr) {
        return call->status_message;
    }
    return call->code == SHOAL_OK ? "" : "no memory for the status message";
}

void shoal_call_detach(shoal_call *call)
{
    if (call->connection == nullptr) {
        shoal_list_remove(&call->link);
        return;
    }
    shoal_http2_session_detach_call(call);
    shoal_http2_connection_remove_call(call->connection, &call->link);
    call->connection = nullptr;
}

void shoal_call_end_with_stored_status(shoal_call *call)
{
    call->phase = SHOAL_CALL_ENDED;
    shoal_call_detach(call);
    shoal_call_schedule_task(call);
}

void shoal_call_end(shoal_call *call, shoal_code code, const char *status_message)
{
    if (call->phase != SHOAL_CALL_ENDED) {
        shoal_call_set_status(call, code, status_message);
        shoal_call_end_with_stored_status(call);
    }
}

void shoal_call_end_all(shoal_list *calls, shoal_code code, const char *status_message)
{
    while (!shoal_list_is_empty(calls)) {
        shoal_call_end(SHOAL_CONTAINER_OF(calls->next, shoal_call, link), code, status_message);
    }
}

void shoal_call_end_out_of_memory(shoal_call *call)
{
    shoal_call_end(call, SHOAL_RESOURCE_EXHAUSTED, SHOAL_CALL_OUT_OF_MEMORY_MESSAGE);
}

void shoal_call_submit_output(shoal_call *call)
{
    if (call->connection != nullptr && !shoal_http2_session_submit_output(call)) {
        shoal_call_end_out_of_memory(call);
    }
}

static void finish_call(shoal_call *call, shoal_code code, const char *status_message)
{
    if (call->phase != SHOAL_CALL_OPEN) {
        return;
    }
    shoal_call_set_status(call, code, status_message);
    call->phase = SHOAL_CALL_FINISHING;
    shoal_call_submit_output(call);
    if (call->backlog.size_bytes > 0) {
        shoal_call_schedule_task(call);
    }
}

void shoal_call_reject(shoal_call *call, shoal_code code, const char *status_message)
{
    (call->rpc_context->is_service ? finish_call : shoal_call_end)(call, code, status_message);
}

void shoal_call_finish(shoal_call *call, const shoal_error *status)
{
    finish_call(call, status != nullptr ? status->code : SHOAL_OK,
                status != nullptr ? status->message : "");
}

void shoal_call_fail(shoal_call *call, shoal_code code, const char *format, ...)
{
    shoal_error status;
    va_list arguments;
    va_start(arguments, format);
    shoal_error_vset(&status, code, format, arguments);
    va_end(arguments);
    shoal_call_finish(call, &status);
}

void shoal_call_cancel(shoal_call *call)
{
    shoal_call_end(call, SHOAL_CANCELLED, "the call was cancelled");
}

void shoal_call_abandon(shoal_call *call)
{
    static const shoal_call_callbacks no_callbacks;
    call->callbacks = &no_callbacks;
    if (call->phase == SHOAL_CALL_OPEN) {
        shoal_call_cancel(call);
    }
}

void shoal_call_on_end_sent(shoal_call *call)
{
    call->end_sent = true;
    if (call->phase == SHOAL_CALL_FINISHING) {
        shoal_call_end_with_stored_status(call);
    }
}

void shoal_call_on_connect_failed(shoal_call *call, const shoal_error *cause)
{
    if (cause->code == SHOAL_UNAUTHENTICATED) {
        shoal_call_end(call, cause->code, cause->message);
    } else if (call->wait_for_ready) {
        shoal_call_set_status(call, SHOAL_UNAVAILABLE, cause->message);
    } else {
        shoal_call_end(call, SHOAL_UNAVAILABLE, cause->message);
    }
}

static void on_deadline(uv_timer_t *timer)
{
    shoal_call *call = timer->data;
    uint64_t now_ms = shoal_now_ms();
    if (now_ms >= call->deadline_ms) { /* A suspension has extended the timeout. */
        call->deadline_ms = now_ms + call->timer_remaining_ms;
    }
    if (shoal_timeout_continue(timer, on_deadline, &call->timer_remaining_ms)) {
        return;
    }
    /* A call that never connected reports its last connection error too. */
    if (call->code != SHOAL_OK && call->stream_id == 0) {
        shoal_error status;
        shoal_error_set(&status, SHOAL_DEADLINE_EXCEEDED, SHOAL_DEADLINE_MESSAGE ": %s",
                        shoal_call_get_status_message(call));
        shoal_call_end(call, status.code, status.message);
        return;
    }
    /* Behind messages that the client does not read, the status might never be sent, so the stream
     * is reset instead. */
    bool can_send_status = call->phase == SHOAL_CALL_OPEN && call->send_buffer.size_bytes == 0;
    (can_send_status ? shoal_call_reject : shoal_call_end)(call, SHOAL_DEADLINE_EXCEEDED,
                                                           SHOAL_DEADLINE_MESSAGE);
}

void shoal_call_set_timeout(shoal_call *call, uint64_t timeout_ms)
{
    if (timeout_ms == 0 || call->phase == SHOAL_CALL_ENDED) {
        call->deadline_ms = 0;
        if (call->timer != nullptr) {
            uv_timer_stop(call->timer);
        }
        return;
    }

    uv_loop_t *loop = call->rpc_context->idle.loop;
    if (call->timer == nullptr) {
        call->timer = malloc(sizeof *call->timer);
        if (call->timer == nullptr) {
            shoal_call_end_out_of_memory(call);
            return;
        }
        uv_timer_init(loop, call->timer);
        call->timer->data = call;
    }
    uint64_t now_ms = shoal_now_ms();
    call->deadline_ms = now_ms + shoal_min(timeout_ms, UINT64_MAX - now_ms);
    shoal_timeout_start(call->timer, on_deadline, timeout_ms, &call->timer_remaining_ms);
}

static void free_timer(uv_handle_t *timer)
{
    free(timer);
}

/* Releases the call's buffers, runs `on_end`, and frees the call. */
static void complete_call(shoal_call *call)
{
    shoal_call_discard_holds(call);
    shoal_slice_buffer_clear(&call->send_buffer);
    shoal_slice_buffer_clear(&call->sent_copy);
    shoal_slice_buffer_clear(&call->backlog);
    shoal_call_discard_message(call);
    if (call->callbacks->on_end != nullptr) {
        shoal_error status;
        status.code = call->code;
        status.message[0] = '\0';
        if (call->code != SHOAL_OK) {
            shoal_error_set(&status, call->code, "%s", shoal_call_get_status_message(call));
        }
        call->callbacks->on_end(call, call->context, &status);
    }

    if (call->timer != nullptr) {
        uv_close((uv_handle_t *)call->timer, free_timer);
    }
    if (call->admission_timer != nullptr) {
        uv_close((uv_handle_t *)call->admission_timer, free_timer);
    }
    shoal_list_remove(&call->task.link);
    shoal_rpc_context_release(call->rpc_context);
    free(call->status_message);
    free(call);
}

/* ---- Lifetime and accessors ---- */

void shoal_call_deliver_start(shoal_call *call)
{
    if (call->start_pending) {
        call->start_pending = false;
        if (call->callbacks->on_start != nullptr) {
            call->callbacks->on_start(call, call->context);
        }
    }
}

static void run_deferred_callbacks(shoal_deferred_task *task)
{
    shoal_call *call = SHOAL_CONTAINER_OF(task, shoal_call, task);
    shoal_call_deliver_start(call);
    if (call->congested && !shoal_call_is_congested(call)) {
        call->congested = false;
        if (call->phase == SHOAL_CALL_OPEN && !call->rpc_context->closing &&
            call->callbacks->on_drained != nullptr) {
            call->callbacks->on_drained(call, call->context);
        }
    }
    shoal_call_deliver_backlog(call);
    if (call->phase == SHOAL_CALL_ENDED) {
        complete_call(call);
    }
}

shoal_call *shoal_call_new(shoal_rpc_context *rpc_context, const shoal_call_callbacks *callbacks,
                           void *context)
{
    shoal_call *call = malloc(sizeof *call);
    if (call == nullptr) {
        return nullptr;
    }
    *call = (shoal_call){.rpc_context = shoal_rpc_context_retain(rpc_context),
                         .callbacks = callbacks,
                         .context = context,
                         .deframer.message_bytes_max = rpc_context->options.message_bytes_max};
    shoal_list_init(&call->link);
    shoal_deferred_task_init(&call->task, run_deferred_callbacks);
    return call;
}

void shoal_call_attach(shoal_call *call, shoal_http2_connection *connection)
{
    shoal_list_remove(&call->link);
    shoal_http2_connection_add_call(connection, &call->link);
    call->connection = connection;
    call->start_pending |= !call->is_retry;
    shoal_call_schedule_task(call);
}

void shoal_call_set_context(shoal_call *call, void *context)
{
    call->context = context;
}

void shoal_call_set_callbacks(shoal_call *call, const shoal_call_callbacks *callbacks,
                              void *context)
{
    call->callbacks = callbacks;
    call->context = context;
}

const char *shoal_call_get_path(const shoal_call *call)
{
    return call->path;
}

void shoal_call_set_message_limit(shoal_call *call, size_t message_bytes_max)
{
    call->deframer.message_bytes_max = message_bytes_max;
}

int shoal_call_get_socket(const shoal_call *call)
{
    return call->connection != nullptr ? call->connection->fd : -1;
}

bool shoal_call_is_encrypted(const shoal_call *call)
{
    return call->connection != nullptr && call->connection->tls != nullptr;
}
