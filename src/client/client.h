/* The private state of shoal_client, guarded by the mutex of `loop`. */
#ifndef SHOAL_CLIENT_CLIENT_H
#define SHOAL_CLIENT_CLIENT_H

#include <sys/types.h>

#include "base/hash_table.h"
#include "base/sharding.h"
#include "client/client_loop.h"
#include "client/eager_stream.h"

/* Backpressure: a new request blocks while a stream's `pending_bytes` exceeds this. */
constexpr size_t SHOAL_CLIENT_PENDING_BYTES_MAX = 4 * SHOAL_MIB;

constexpr size_t SHOAL_CLIENT_NAME_BYTES_MAX = 1024;

/* The head of an object that a client owns until it is closed. The object is one allocation, and
 * ends with its key. */
typedef struct shoal_client_entry {
    UT_hash_handle hh;
} shoal_client_entry;

/* The connection to the server of one shard. */
typedef struct shoal_client_shard {
    shoal_client *client;
    const char *address; /* As the caller gave it. */
    shoal_eager_stream stream;
    int64_t last_op_id;
    shoal_client_entry *parts; /* Hash table of shoal_remote_part. */
} shoal_client_shard;

struct shoal_client {
    shoal_client_loop loop; /* Serves all shards, so one thread can wait for all of them. */
    shoal_client_options options;
    pid_t owner_pid; /* Detects use from a forked child. */
    bool ignores_data_loss;
    bool has_accepted_data_loss;
    shoal_client_entry *variables; /* Hash table of shoal_remote_variable. */
    shoal_client_entry *tables;    /* Hash table of shoal_embedding_table. */
    uint32_t shard_count;
    shoal_client_shard shards[];
};

/* A variable on one server: a whole shoal_remote_variable, a range of its rows, or its marker. */
typedef struct shoal_remote_part {
    shoal_client_entry entry;

    /* Immutable, and so readable without the mutex. */
    shoal_client_shard *shard;
    const char *container;
    const char *name;
    shoal_shape shape;
    shoal_array layout;
    int64_t handle_id; /* The id of the part's VarHandleOp. */

    uint64_t handle_context_id;   /* The context in which that op last ran. */
    uint64_t verified_context_id; /* The context in which the part was last seen to exist. */
} shoal_remote_part;

/* Immutable. */
struct shoal_remote_variable {
    shoal_client_entry entry;
    shoal_client *client;
    const char *name;
    shoal_shape shape;
    shoal_array layout;
    uint32_t part_count; /* 1, or the client's `shard_count`. */
    shoal_remote_part *parts[];
};

/* Like shoal_client_open_cluster(). If `ignores_data_loss`, the client can use a server that has
 * restarted before it connected, without ending the loss for others. */
[[nodiscard]] shoal_code shoal_client_open_internal(const char *const *targets, size_t target_count,
                                                    const shoal_client_options *options,
                                                    bool ignores_data_loss, shoal_client **out,
                                                    shoal_error *error);

/* Returns the entry with `key` in `*table`, or else inserts a zeroed object of `object_bytes`,
 * which starts with a shoal_client_entry and is followed by a copy of `key`. Sets `*is_new`.
 * Returns nullptr if the allocation fails. Requires the mutex. */
void *shoal_client_intern(shoal_client_entry **table, const void *key, size_t key_bytes,
                          size_t object_bytes, bool *is_new);

/* `kind` is "variable" or "table", for the message. */
[[nodiscard]] shoal_code shoal_client_check_name(const char *kind, const char *name,
                                                 shoal_error *error);

/* Fails unless every server runs the native engine, which `feature` requires. Takes the mutex. */
[[nodiscard]] shoal_code shoal_client_require_native(shoal_client *client, const char *feature,
                                                     shoal_error *error);

/* Fails in a forked child. */
[[nodiscard]] shoal_code shoal_client_check_process(const shoal_client *client, shoal_error *error);

/* Acquires the mutex. Fails, without holding it, in a forked child, if a shard's data is lost, or
 * if a queued update has failed and no call has reported that yet. */
[[nodiscard]] shoal_code shoal_client_lock(shoal_client *client, shoal_error *error);
void shoal_client_unlock(shoal_client *client);

/* Returns SHOAL_DATA_LOSS if a shard's data is known to be lost, or else the failure of a queued
 * update if it has not been reported yet. Marks all such failures reported. */
[[nodiscard]] shoal_code shoal_client_take_failure(shoal_client *client, shoal_error *error);

/* Returns `code`, the result of a call, or SHOAL_DATA_LOSS if the call failed because a server has
 * restarted. May release the mutex while it asks the servers. */
[[nodiscard]] shoal_code shoal_client_diagnose_failure(shoal_client *client, shoal_code code,
                                                       shoal_error *error);

/* Runs the loop until `predicate` is true. On a timeout or an interrupt it disconnects, which must
 * make `predicate` true, so `predicate` holds on failure too. */
[[nodiscard]] shoal_code shoal_client_wait(shoal_client *client, shoal_client_predicate *predicate,
                                           void *context, shoal_error *error);

/* Waits for `duration_ms`, unless the caller interrupts. Takes the mutex. */
[[nodiscard]] shoal_code shoal_client_sleep(shoal_client *client, uint64_t duration_ms,
                                            shoal_error *error);

/* Requires the mutex. Waits for the updates that are queued. Fails only for an update that is
 * pending, or whose failure is unreported. */
[[nodiscard]] shoal_code shoal_client_wait_for_updates(shoal_client *client, shoal_error *error);

/* Requires the mutex. Opens every stream if necessary, and waits for the reply to an empty request
 * on each, which follows those of all earlier requests. */
[[nodiscard]] shoal_code shoal_client_synchronize(shoal_client *client, shoal_error *error);

#endif
