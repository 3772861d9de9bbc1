#include "client/fanout.h"

#include <stdlib.h>

#include "base/error.h"

/* While an earlier request has no reply, updates coalesce up to this size before the calling thread
 * writes them. */
constexpr size_t COALESCE_BYTES_MAX = 32 * SHOAL_KIB;

static bool is_below_pending_limit(void *context)
{
    const shoal_client *client = context;
    for (uint32_t i = 0; i < client->shard_count; i++) {
        if (client->shards[i].stream.pending_bytes > SHOAL_CLIENT_PENDING_BYTES_MAX) {
            return false;
        }
    }
    return true;
}

shoal_code shoal_fanout_begin(shoal_fanout *fanout, shoal_client *client, size_t capacity,
                              shoal_error *error)
{
    SHOAL_TRY(shoal_client_lock(client, error));
    shoal_code code = shoal_client_wait(client, is_below_pending_limit, client, error);
    if (code == SHOAL_OK) {
        code = shoal_client_take_failure(client, error);
    }
    if (code == SHOAL_OK) {
        fanout->batches =
            capacity <= 1 ? &fanout->inline_batch : malloc(capacity * sizeof *fanout->batches);
        code = fanout->batches != nullptr ? SHOAL_OK : shoal_fail_memory(error, "a request");
    }
    if (code != SHOAL_OK) {
        shoal_client_unlock(client);
        return code;
    }
    fanout->client = client;
    fanout->error = error;
    fanout->batch_count = 0;
    return SHOAL_OK;
}

shoal_batch *shoal_fanout_add(shoal_fanout *fanout, shoal_client_shard *shard)
{
    shoal_batch *batch = &fanout->batches[fanout->batch_count++];
    shoal_batch_init(batch, shard);
    return batch;
}

static bool is_complete(void *context)
{
    const shoal_fanout *fanout = context;
    for (size_t i = 0; i < fanout->batch_count; i++) {
        if (!shoal_batch_is_complete(&fanout->batches[i])) {
            return false;
        }
    }
    return true;
}

static shoal_code get_first_failure(const shoal_fanout *fanout)
{
    for (size_t i = 0; i < fanout->batch_count; i++) {
        const shoal_batch *batch = &fanout->batches[i];
        if (batch->code != SHOAL_OK || batch->reply.code != SHOAL_OK) {
            return shoal_error_copy(fanout->error, batch->error);
        }
    }
    return SHOAL_OK;
}

static bool should_write_now(const shoal_fanout *fanout)
{
    for (size_t i = 0; i < fanout->batch_count; i++) {
        const shoal_eager_stream *stream = &fanout->batches[i].shard->stream;
        const shoal_request_pipeline *pending = &stream->pipeline;
        bool is_only_request = pending->head != nullptr && pending->head == pending->tail;
        size_t unsent_bytes =
            stream->call != nullptr ? shoal_call_get_unsent_bytes(stream->call) : 0;
        if (unsent_bytes > (is_only_request ? 0 : COALESCE_BYTES_MAX)) {
            return true;
        }
    }
    return false;
}

/* Sends the batches, waits until they are complete, and unlocks the client. */
static shoal_code send_batches(shoal_fanout *fanout, shoal_batch_mode mode)
{
    shoal_client *client = fanout->client;
    for (size_t i = 0; i < fanout->batch_count; i++) {
        shoal_batch_finish(&fanout->batches[i]);
    }
    shoal_code code = get_first_failure(fanout);
    for (size_t i = 0; i < fanout->batch_count; i++) {
        shoal_batch_send(&fanout->batches[i], code == SHOAL_OK ? mode : SHOAL_BATCH_DISCARD);
    }
    if (code == SHOAL_OK) {
        code = shoal_client_wait(client, is_complete, fanout, fanout->error);
    }
    if (should_write_now(fanout)) {
        shoal_client_loop_run_once(&client->loop);
    }
    code = shoal_client_diagnose_failure(
        client, code == SHOAL_OK ? get_first_failure(fanout) : code, fanout->error);
    shoal_client_unlock(client);
    return code;
}

shoal_code shoal_fanout_enqueue(shoal_fanout *fanout)
{
    shoal_code code = send_batches(fanout, SHOAL_BATCH_UPDATE);
    shoal_fanout_clear(fanout);
    return code;
}

shoal_code shoal_fanout_call(shoal_fanout *fanout)
{
    return send_batches(fanout, SHOAL_BATCH_CALL);
}

shoal_code shoal_fanout_call_unary(shoal_fanout *fanout)
{
    return send_batches(fanout, SHOAL_BATCH_UNARY_CALL);
}

shoal_code shoal_fanout_fetch(shoal_fanout *fanout, shoal_array **outputs)
{
    shoal_code code = shoal_fanout_call(fanout);
    for (size_t i = 0; i < fanout->batch_count && code == SHOAL_OK; i++) {
        shoal_reply *reply = &fanout->batches[i].reply;
        reply->error = fanout->error;
        code = shoal_reply_get_output(reply, 0, &outputs[i]);
        for (size_t j = 0; j < i && code != SHOAL_OK; j++) {
            shoal_array_free(outputs[j]);
        }
    }
    shoal_fanout_clear(fanout);
    return code;
}

shoal_code shoal_fanout_fetch_flags(shoal_fanout *fanout, bool *flags)
{
    shoal_code code = shoal_fanout_call(fanout);
    for (size_t i = 0; i < fanout->batch_count && code == SHOAL_OK; i++) {
        shoal_reply *reply = &fanout->batches[i].reply;
        shoal_array *output;
        reply->error = fanout->error;
        code = shoal_reply_get_output(reply, 0, &output);
        if (code == SHOAL_OK) {
            flags[i] = output->size_bytes == 1 && *(const uint8_t *)output->data != 0;
            shoal_array_free(output);
        }
    }
    shoal_fanout_clear(fanout);
    return code;
}

void shoal_fanout_clear(shoal_fanout *fanout)
{
    for (size_t i = 0; i < fanout->batch_count; i++) {
        shoal_reply_clear(&fanout->batches[i].reply);
    }
    if (fanout->batches != &fanout->inline_batch) {
        free(fanout->batches);
    }
}
