/* Coordinates a save or a restore, whose work the servers do. server/checkpoint/cluster_kernels.c
 * describes the ops.
 *
 * Both use a second client. So the caller's other threads are not queued behind the file I/O, and a
 * failure does not drop their updates. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "client/array.h"
#include "client/fanout.h"

/* A concurrent save, a variable that is being created or a failover can spoil an attempt. */
constexpr unsigned ATTEMPTS_MAX = 8;
constexpr uint64_t RETRY_DELAY_MS_MIN = 10; /* Doubles with each attempt. */

typedef struct checkpoint_call {
    shoal_client *caller;
    shoal_client *client;
    const char *directory;
    int64_t number; /* Of the checkpoint that a save writes. */
    bool may_retry; /* Set by an attempt that fails. */
} checkpoint_call;

/* The inputs that name the checkpoint of a save. */
#define CHECKPOINT_INPUTS(batch, call)                                           \
    shoal_batch_add_string(batch, (call)->directory, strlen((call)->directory)), \
        shoal_batch_add_integer(batch, (call)->number)

#define POSITION_INPUTS(batch, client, index) \
    shoal_batch_add_integer(batch, index), shoal_batch_add_integer(batch, (client)->shard_count)

static shoal_code call_and_clear(shoal_fanout *fanout)
{
    shoal_code code = shoal_fanout_call(fanout);
    shoal_fanout_clear(fanout);
    return code;
}

/* Fails with SHOAL_DATA_LOSS if a shard has been lost since `client` connected or was reset. */
static shoal_code check_shards(shoal_client *client, shoal_error *error)
{
    SHOAL_TRY(shoal_client_lock(client, error));
    shoal_code code =
        shoal_client_diagnose_failure(client, shoal_client_synchronize(client, error), error);
    shoal_client_unlock(client);
    return code;
}

/* Runs `op` on the first shard, with the directory as its input. */
static shoal_code query_directory(const checkpoint_call *call, const char *op, shoal_array **out,
                                  shoal_error *error)
{
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, call->client, 1, error));
    shoal_batch *batch = shoal_fanout_add(&fanout, &call->client->shards[0]);
    shoal_batch_run(batch, SHOAL_OP(op, shoal_batch_add_string(batch, call->directory,
                                                               strlen(call->directory))));
    return shoal_fanout_fetch(&fanout, out);
}

/* Saving. */

static shoal_code commit_save(const checkpoint_call *call, shoal_array *const *manifests,
                              shoal_error *error)
{
    /* The second client may have connected after a loss, and so have saved an empty shard. */
    SHOAL_TRY(check_shards(call->caller, error));

    uint32_t shard_count = call->client->shard_count;
    shoal_blob strings[SHOAL_SHARD_COUNT_MAX];
    for (uint32_t i = 0; i < shard_count; i++) {
        strings[i] = shoal_array_get_string(manifests[i]);
    }
    const shoal_array array = {
        .dtype = SHOAL_STRING, .data = strings, .size_bytes = shard_count * sizeof *strings};
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, call->client, 1, error));
    shoal_batch *batch = shoal_fanout_add(&fanout, &call->client->shards[0]);
    shoal_batch_run(batch,
                    SHOAL_OP("ShoalSaveCommit", CHECKPOINT_INPUTS(batch, call),
                             shoal_batch_add_array(batch, &array, SHOAL_VECTOR(shard_count))));
    return call_and_clear(&fanout);
}

static shoal_code save_shards(const checkpoint_call *call, shoal_error *error)
{
    shoal_client *client = call->client;
    uint32_t shard_count = client->shard_count;
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, client, shard_count, error));
    for (uint32_t i = 0; i < shard_count; i++) {
        shoal_batch *batch = shoal_fanout_add(&fanout, &client->shards[i]);
        shoal_batch_run(batch, SHOAL_OP("ShoalSaveShard", CHECKPOINT_INPUTS(batch, call),
                                        POSITION_INPUTS(batch, client, i)));
    }
    shoal_array *manifests[SHOAL_SHARD_COUNT_MAX];
    SHOAL_TRY(shoal_fanout_fetch(&fanout, manifests));
    shoal_code code = commit_save(call, manifests, error);
    for (uint32_t i = 0; i < shard_count; i++) {
        shoal_array_free(manifests[i]);
    }
    return code;
}

/* Best effort: the next save also deletes the files. */
static void abort_save(const checkpoint_call *call)
{
    shoal_fanout fanout;
    if (shoal_fanout_begin(&fanout, call->client, 1, nullptr) == SHOAL_OK) {
        shoal_batch *batch = shoal_fanout_add(&fanout, &call->client->shards[0]);
        shoal_batch_run(batch, SHOAL_OP("ShoalSaveAbort", CHECKPOINT_INPUTS(batch, call)));
        (void)call_and_clear(&fanout);
    }
}

static shoal_code attempt_save(checkpoint_call *call, shoal_error *error)
{
    shoal_array *number;
    shoal_code code = query_directory(call, "ShoalSaveBegin", &number, error);
    if (code == SHOAL_OK) {
        call->number = shoal_array_get_int64(number);
        shoal_array_free(number);
        code = save_shards(call, error);
        if (code != SHOAL_OK && code != SHOAL_CANCELLED && code != SHOAL_DEADLINE_EXCEEDED) {
            abort_save(call);
        }
    }
    call->may_retry = code == SHOAL_ABORTED;
    return code;
}

/* Restoring. */

/* Sets `op_ids` to the ops whose outputs are what each shard has read. */
static shoal_code load_shards(shoal_client *client, shoal_blob prefix, int64_t *op_ids,
                              shoal_error *error)
{
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, client, client->shard_count, error));
    for (uint32_t i = 0; i < client->shard_count; i++) {
        shoal_batch *batch = shoal_fanout_add(&fanout, &client->shards[i]);
        op_ids[i] = shoal_batch_store(
            batch, SHOAL_OP("ShoalRestoreLoad",
                            shoal_batch_add_string(batch, prefix.data, prefix.size_bytes),
                            POSITION_INPUTS(batch, client, i)));
    }
    return call_and_clear(&fanout);
}

static shoal_code install_shards(shoal_client *client, const int64_t *op_ids, shoal_error *error)
{
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, client, client->shard_count, error));
    for (uint32_t i = 0; i < client->shard_count; i++) {
        shoal_batch *batch = shoal_fanout_add(&fanout, &client->shards[i]);
        shoal_batch_run(batch,
                        SHOAL_OP("ShoalRestoreInstall", shoal_batch_get_stored(batch, op_ids[i])));
        shoal_batch_release_output(batch, op_ids[i], 0);
    }
    return call_and_clear(&fanout);
}

static shoal_code attempt_restore(checkpoint_call *call, shoal_error *error)
{
    shoal_array *prefix;
    int64_t op_ids[SHOAL_SHARD_COUNT_MAX] = {};
    SHOAL_TRY(query_directory(call, "ShoalRestoreFind", &prefix, error));
    shoal_code code = load_shards(call->client, shoal_array_get_string(prefix), op_ids, error);
    shoal_array_free(prefix);
    /* A concurrent save may have replaced the files. */
    call->may_retry = code == SHOAL_NOT_FOUND || code == SHOAL_ABORTED;
    SHOAL_TRY(code);

    /* What a shard has read does not survive its failover. */
    code = install_shards(call->client, op_ids, error);
    if (code == SHOAL_OK) {
        SHOAL_TRY(shoal_client_reset(call->caller, error));
        /* The reset would also accept a loss that has followed the installation. */
        code = check_shards(call->client, error);
    }
    call->may_retry =
        code != SHOAL_CANCELLED && code != SHOAL_DEADLINE_EXCEEDED && code != SHOAL_UNAVAILABLE;
    return code;
}

/* Both. */

typedef shoal_code attempt_function(checkpoint_call *call, shoal_error *error);

static shoal_code run_attempts(shoal_client *caller, const char *directory,
                               attempt_function *attempt, shoal_error *error)
{
    const char *targets[SHOAL_SHARD_COUNT_MAX];
    for (uint32_t i = 0; i < caller->shard_count; i++) {
        targets[i] = caller->shards[i].address;
    }
    for (unsigned attempt_count = 1;; attempt_count++) {
        checkpoint_call call = {.caller = caller, .directory = directory};
        SHOAL_TRY(shoal_client_open_internal(targets, caller->shard_count, &caller->options,
                                             attempt == attempt_restore, &call.client, error));
        shoal_code code = attempt(&call, error);
        (void)shoal_client_close(call.client, nullptr); /* It has no queued updates. */
        if (code == SHOAL_OK || !call.may_retry || attempt_count == ATTEMPTS_MAX) {
            return code;
        }
        SHOAL_TRY(shoal_client_sleep(caller, RETRY_DELAY_MS_MIN << (attempt_count - 1), error));
    }
}

static shoal_code check_arguments(shoal_client *client, const char *directory, shoal_error *error)
{
    if (directory == nullptr || *directory == '\0') {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the path of the checkpoint's directory is empty");
    }
    return shoal_client_require_native(client, "a checkpoint", error);
}

shoal_code shoal_client_save(shoal_client *client, const char *directory, shoal_error *error)
{
    SHOAL_TRY(check_arguments(client, directory, error));
    SHOAL_TRY(shoal_client_flush(client, error));
    return run_attempts(client, directory, attempt_save, error);
}

shoal_code shoal_client_restore(shoal_client *client, const char *directory, shoal_error *error)
{
    SHOAL_TRY(check_arguments(client, directory, error));
    /* Waits also for the shards that have not been lost, so that no update follows the restore. */
    shoal_client_loop_lock(&client->loop);
    shoal_code code = shoal_client_wait_for_updates(client, error);
    shoal_client_unlock(client);
    if (code != SHOAL_OK && code != SHOAL_DATA_LOSS) {
        return code;
    }
    return run_attempts(client, directory, attempt_restore, error);
}
