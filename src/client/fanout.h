/* One call of a client: a batch for each shard that it involves. All batches are sent before any
 * reply is awaited, so the servers work in parallel. If building one fails, none is sent.
 *
 * The client's mutex is held from shoal_fanout_begin() until the function that sends the batches
 * returns, except while waiting. So all shards receive the calls of a client in the same order. */
#ifndef SHOAL_CLIENT_FANOUT_H
#define SHOAL_CLIENT_FANOUT_H

#include "client/batch.h"

typedef struct shoal_fanout {
    shoal_client *client;
    shoal_error *error;
    size_t batch_count;
    shoal_batch *batches;
    shoal_batch inline_batch; /* Avoids an allocation if only one shard is involved. */
} shoal_fanout;

/* Locks the client, and blocks while a shard has more than SHOAL_CLIENT_PENDING_BYTES_MAX pending.
 * `capacity` is the most batches that will be added. On success the caller must call one of
 * enqueue, call, call_unary and fetch. */
[[nodiscard]] shoal_code shoal_fanout_begin(shoal_fanout *fanout, shoal_client *client,
                                            size_t capacity, shoal_error *error);

shoal_batch *shoal_fanout_add(shoal_fanout *fanout, shoal_client_shard *shard);

/* Sends the batches as an asynchronous update, and frees them. Returns once no buffer of the caller
 * is borrowed; a failure on a server is reported by a later call. */
[[nodiscard]] shoal_code shoal_fanout_enqueue(shoal_fanout *fanout);

/* Sends the batches, and waits for the `reply` of each. Returns the first failure. The caller must
 * then call shoal_fanout_clear(), on failure too. */
[[nodiscard]] shoal_code shoal_fanout_call(shoal_fanout *fanout);

/* Like shoal_fanout_call(), but uses unary RPCs, whose failure does not close a stream. The replies
 * receive only the status. */
[[nodiscard]] shoal_code shoal_fanout_call_unary(shoal_fanout *fanout);

/* Sends the batches, and frees them. Sets `outputs[i]` to the first output of the last op of batch
 * `i`, or none on failure. */
[[nodiscard]] shoal_code shoal_fanout_fetch(shoal_fanout *fanout, shoal_array **outputs);

/* Like shoal_fanout_fetch(), for outputs that are bool scalars. */
[[nodiscard]] shoal_code shoal_fanout_fetch_flags(shoal_fanout *fanout, bool *flags);

void shoal_fanout_clear(shoal_fanout *fanout);

#endif
