/* Locking, waiting and failure reporting, across all the shards of a client. */
#include "client/client.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

void *shoal_client_intern(shoal_client_entry **table, const void *key, size_t key_bytes,
                          size_t object_bytes, bool *is_new)
{
    shoal_client_entry *entry;
    HASH_FIND(hh, *table, key, key_bytes, entry);
    *is_new = entry == nullptr;
    if (entry != nullptr) {
        return entry;
    }
    entry = calloc(1, object_bytes + key_bytes);
    if (entry == nullptr) {
        return nullptr;
    }
    const char *key_copy = memcpy((char *)entry + object_bytes, key, key_bytes);
    HASH_ADD_KEYPTR(hh, *table, key_copy, key_bytes, entry);
    if (HASH_ADD_FAILED(entry)) {
        free(entry);
        return nullptr;
    }
    return entry;
}

shoal_code shoal_client_check_name(const char *kind, const char *name, shoal_error *error)
{
    /* TensorFlow's ANONYMOUS_NAME, which creates a new variable on each use. */
    static const char anonymous[] = "cd2c89b7-88b7-44c8-ad83-06c2a9158347";
    if (name == nullptr || *name == '\0' || *name == '_' || strcmp(name, anonymous) == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "invalid %s name \"%.64s\": it is empty, starts with \"_\", or is "
                          "TensorFlow's anonymous name",
                          kind, name != nullptr ? name : "");
    }
    if (strlen(name) > SHOAL_CLIENT_NAME_BYTES_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a %s name of %zu bytes exceeds the limit of %zu", kind, strlen(name),
                          SHOAL_CLIENT_NAME_BYTES_MAX);
    }
    return SHOAL_OK;
}

/* Returns the error of the first shard whose data is lost, or nullptr. */
static const shoal_error *find_data_loss(const shoal_client *client)
{
    for (uint32_t i = 0; i < client->shard_count; i++) {
        if (client->shards[i].stream.data_loss.code != SHOAL_OK) {
            return &client->shards[i].stream.data_loss;
        }
    }
    return nullptr;
}

/* Marks all failures of updates reported. Returns the first that was not, or nullptr. */
static const shoal_error *take_update_failure(shoal_client *client)
{
    const shoal_error *failure = nullptr;
    for (uint32_t i = client->shard_count; i-- > 0;) {
        shoal_eager_stream *stream = &client->shards[i].stream;
        failure = stream->failure_unreported ? &stream->update_failure : failure;
        stream->failure_unreported = false;
    }
    return failure;
}

shoal_code shoal_client_take_failure(shoal_client *client, shoal_error *error)
{
    const shoal_error *update_failure = take_update_failure(client);
    const shoal_error *data_loss = find_data_loss(client);
    const shoal_error *failure = data_loss != nullptr ? data_loss : update_failure;
    return failure != nullptr ? shoal_error_copy(error, failure) : SHOAL_OK;
}

static bool are_probes_done(void *context)
{
    const shoal_client *client = context;
    for (uint32_t i = 0; i < client->shard_count; i++) {
        if (client->shards[i].stream.probe != nullptr) {
            return false;
        }
    }
    return true;
}

/* Asks the server of each closed stream whether it has restarted. Does not wait for a server that
 * refuses the connection. */
static shoal_code probe_servers(shoal_client *client, shoal_error *error)
{
    for (uint32_t i = 0; i < client->shard_count; i++) {
        shoal_eager_stream_probe(&client->shards[i].stream);
    }
    return shoal_client_wait(client, are_probes_done, client, error);
}

shoal_code shoal_client_diagnose_failure(shoal_client *client, shoal_code code, shoal_error *error)
{
    /* A restart breaks the connection, or makes the context unknown. */
    if (code != SHOAL_UNAVAILABLE && code != SHOAL_ABORTED) {
        return code;
    }
    SHOAL_TRY(probe_servers(client, error));
    return find_data_loss(client) != nullptr ? shoal_client_take_failure(client, error) : code;
}

shoal_code shoal_client_check_process(const shoal_client *client, shoal_error *error)
{
    if (client->owner_pid != getpid()) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "a forked child cannot use its parent's client: open another");
    }
    return SHOAL_OK;
}

shoal_code shoal_client_lock(shoal_client *client, shoal_error *error)
{
    SHOAL_TRY(shoal_client_check_process(client, error));
    shoal_client_loop_lock(&client->loop);
    shoal_code code = probe_servers(client, error);
    if (code == SHOAL_OK) {
        code = shoal_client_take_failure(client, error);
    }
    if (code != SHOAL_OK) {
        shoal_client_unlock(client);
    }
    return code;
}

void shoal_client_unlock(shoal_client *client)
{
    shoal_client_loop_unlock(&client->loop);
}

shoal_code shoal_client_require_native(shoal_client *client, const char *feature,
                                       shoal_error *error)
{
    SHOAL_TRY(shoal_client_check_process(client, error));
    shoal_code code = SHOAL_OK;
    shoal_client_loop_lock(&client->loop);
    for (uint32_t i = 0; i < client->shard_count && code == SHOAL_OK; i++) {
        if (!client->shards[i].stream.is_native) {
            code = shoal_fail(
                error, SHOAL_UNIMPLEMENTED,
                "%s requires Shoal's native engine, but the server at %s is TensorFlow's", feature,
                client->shards[i].address);
        }
    }
    shoal_client_unlock(client);
    return code;
}

/* Returns the target of the first shard with a request that has no reply. */
static const char *find_busy_target(const shoal_client *client)
{
    for (uint32_t i = 0; i < client->shard_count; i++) {
        if (client->shards[i].stream.pending_bytes > 0) {
            return client->shards[i].stream.target;
        }
    }
    return client->shards[0].stream.target;
}

shoal_code shoal_client_wait(shoal_client *client, shoal_client_predicate *predicate, void *context,
                             shoal_error *error)
{
    const shoal_client_options *options = &client->options;
    shoal_code code = shoal_client_loop_wait(&client->loop, predicate, context, options->timeout_ms,
                                             &options->interrupt);
    if (code == SHOAL_OK) {
        return SHOAL_OK;
    }

    shoal_error cause;
    if (code == SHOAL_CANCELLED) {
        shoal_error_set(&cause, code, "interrupted while waiting for %s", find_busy_target(client));
    } else {
        shoal_error_set(&cause, code, "the server at %s did not reply within %g s",
                        find_busy_target(client), (double)options->timeout_ms / 1000);
    }
    for (uint32_t i = 0; i < client->shard_count; i++) {
        shoal_eager_stream_disconnect(&client->shards[i].stream, &cause);
    }
    take_update_failure(client);
    /* Cannot fail: there is no timeout and no interrupt. */
    (void)shoal_client_loop_wait(&client->loop, predicate, context, UINT64_MAX, nullptr);
    return shoal_error_copy(error, &cause);
}

static bool is_never_done(void *)
{
    return false;
}

shoal_code shoal_client_sleep(shoal_client *client, uint64_t duration_ms, shoal_error *error)
{
    shoal_client_loop_lock(&client->loop);
    (void)shoal_client_loop_wait(&client->loop, is_never_done, nullptr, duration_ms, nullptr);
    shoal_client_unlock(client);
    const shoal_interrupt *interrupt = &client->options.interrupt;
    return interrupt->check != nullptr && interrupt->check(interrupt->context)
               ? shoal_fail(error, SHOAL_CANCELLED, "interrupted while waiting to retry")
               : SHOAL_OK;
}

/* Flushing. */

/* The counters of each stream when a flush began. */
typedef struct flush_state {
    const shoal_client *client;
    struct {
        uint64_t update_count;
        uint64_t failure_count;
    } shards[SHOAL_SHARD_COUNT_MAX];
} flush_state;

static bool is_flushed(void *context)
{
    const flush_state *flush = context;
    for (uint32_t i = 0; i < flush->client->shard_count; i++) {
        if (flush->client->shards[i].stream.updates_completed < flush->shards[i].update_count) {
            return false;
        }
    }
    return true;
}

shoal_code shoal_client_wait_for_updates(shoal_client *client, shoal_error *error)
{
    flush_state flush;
    flush.client = client;
    uint32_t shard_count = client->shard_count;
    for (uint32_t i = 0; i < shard_count; i++) {
        const shoal_eager_stream *stream = &client->shards[i].stream;
        flush.shards[i].update_count = stream->updates_queued;
        flush.shards[i].failure_count = stream->update_failures - stream->failure_unreported;
    }
    shoal_code code = shoal_client_wait(client, is_flushed, &flush, error);
    /* Compares the counters, because another thread may already have cleared
     * `failure_unreported`. */
    for (uint32_t i = 0; i < shard_count && code == SHOAL_OK; i++) {
        const shoal_eager_stream *stream = &client->shards[i].stream;
        if (stream->update_failures != flush.shards[i].failure_count) {
            const shoal_error *data_loss = find_data_loss(client);
            code =
                shoal_error_copy(error, data_loss != nullptr ? data_loss : &stream->update_failure);
            take_update_failure(client);
        }
    }
    return shoal_client_diagnose_failure(client, code, error);
}

shoal_code shoal_client_flush(shoal_client *client, shoal_error *error)
{
    SHOAL_TRY(shoal_client_lock(client, error));
    shoal_code code = shoal_client_wait_for_updates(client, error);
    shoal_client_unlock(client);
    return code;
}

/* Synchronizing and resetting. */

typedef struct empty_request {
    shoal_reply reply;
    shoal_error error;
} empty_request;

static bool is_reply_done(void *reply)
{
    return ((const shoal_reply *)reply)->done;
}

static void send_empty_request(shoal_eager_stream *stream, empty_request *out)
{
    Shoal__Tf__EnqueueRequest message = SHOAL__TF__ENQUEUE_REQUEST__INIT;
    shoal_outgoing_message outgoing = {};
    out->reply = (shoal_reply){.error = &out->error};
    const shoal_eager_request request = {
        .message = &message, .outgoing = &outgoing, .reply = &out->reply};
    shoal_code code = shoal_eager_stream_enqueue(stream, &request, &out->error);
    if (code != SHOAL_OK) {
        out->reply.code = code;
        out->reply.done = true;
    }
    shoal_outgoing_clear(&outgoing);
}

shoal_code shoal_client_synchronize(shoal_client *client, shoal_error *error)
{
    uint32_t shard_count = client->shard_count;
    empty_request *requests = calloc(shard_count, sizeof *requests);
    if (requests == nullptr) {
        return shoal_fail_memory(error, "a request");
    }
    for (uint32_t i = 0; i < shard_count; i++) {
        send_empty_request(&client->shards[i].stream, &requests[i]);
    }
    shoal_code code = SHOAL_OK;
    for (uint32_t i = 0; i < shard_count; i++) {
        shoal_reply *reply = &requests[i].reply;
        shoal_code wait_code = shoal_client_wait(client, is_reply_done, reply, reply->error);
        /* Any other failure takes precedence, since callers may tolerate a data loss. */
        if ((wait_code != SHOAL_OK || reply->code != SHOAL_OK) &&
            (code == SHOAL_OK || code == SHOAL_DATA_LOSS)) {
            code = shoal_error_copy(error, reply->error);
        }
        shoal_reply_clear(reply);
    }
    free(requests);
    return code;
}

static void set_accepts_data_loss(shoal_client *client, bool accepts_data_loss)
{
    for (uint32_t i = 0; i < client->shard_count; i++) {
        client->shards[i].stream.accepts_data_loss = accepts_data_loss;
    }
}

/* Requires the mutex. */
static shoal_code reset_locked(shoal_client *client, shoal_error *error)
{
    if (find_data_loss(client) == nullptr) {
        /* Detects a restart that no call has seen yet, and fails the updates queued before it. */
        shoal_code code =
            shoal_client_diagnose_failure(client, shoal_client_synchronize(client, error), error);
        if (code != SHOAL_DATA_LOSS) {
            return code == SHOAL_OK ? shoal_client_take_failure(client, error) : code;
        }
    }
    /* Also fails the updates for any other shard whose restart has not been seen yet. */
    shoal_code code = shoal_client_synchronize(client, error);
    if (code == SHOAL_CANCELLED || code == SHOAL_DEADLINE_EXCEEDED) {
        return code;
    }
    take_update_failure(client);
    client->has_accepted_data_loss = true;
    set_accepts_data_loss(client, true);
    code = shoal_client_synchronize(client, error);
    set_accepts_data_loss(client, false);
    return code;
}

shoal_code shoal_client_reset(shoal_client *client, shoal_error *error)
{
    SHOAL_TRY(shoal_client_check_process(client, error));
    shoal_client_loop_lock(&client->loop);
    shoal_code code = reset_locked(client, error);
    shoal_client_unlock(client);
    return code;
}
