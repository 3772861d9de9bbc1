#include "rpc/grpc/call_retry.h"

void shoal_call_record_sent(shoal_call *call, size_t size_bytes)
{
    if (call->retry_channel != nullptr &&
        (call->sent_copy.size_bytes + size_bytes > SHOAL_RETRY_BYTES_MAX ||
         !shoal_slice_buffer_copy(&call->sent_copy, &call->send_buffer, size_bytes))) {
        shoal_call_commit(call);
    }
}

void shoal_call_commit(shoal_call *call)
{
    call->retry_channel = nullptr;
    shoal_slice_buffer_clear(&call->sent_copy);
}

bool shoal_call_retry(shoal_call *call)
{
    struct shoal_channel *channel = call->retry_channel;
    if (channel == nullptr || call->rpc_context->closing ||
        !shoal_slice_buffer_move(&call->sent_copy, &call->send_buffer,
                                 call->send_buffer.size_bytes)) {
        return false;
    }
    shoal_slice_buffer_clear(&call->send_buffer);
    call->send_buffer = call->sent_copy;
    call->sent_copy = (shoal_slice_buffer){};
    shoal_call_commit(call);

    call->stream_closed = true; /* So that detaching does not reset the stream. */
    shoal_call_detach(call);
    call->stream_id = 0;
    call->headers_sent = call->end_sent = call->stream_closed = false;
    call->is_retry = true;

    /* The caller has seen `on_start`, so it expects an error if the server is gone. */
    call->wait_for_ready = false;
    shoal_channel_requeue_call(channel, call);
    return true;
}
