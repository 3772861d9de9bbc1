/* The commit path, through which every write to a shard's state passes.
 *
 * State consists of replicable resources. A writer locks its resources, changes them, describes the
 * new values in a commit, ends the commit, and only then unlocks:
 *
 *     shoal_commit commit;
 *     if (shoal_commit_begin(&commit, &table->replicable, env->origin)) {
 *         shoal_commit_add(&commit, &table->replicable, CHANGE_ROWS, SHOAL_TENSORS(keys, rows));
 *         shoal_commit_end(&commit);
 *     }
 *
 * A commit becomes one record of the shard's log, which a backup applies whole or not at all. The
 * engine holds each reply until the backups have the records before it. An op of Shoal's client is
 * applied exactly once if it makes at most one commit. */
#ifndef SHOAL_SERVER_COMMIT_COMMIT_H
#define SHOAL_SERVER_COMMIT_COMMIT_H

#include "base/error.h"
#include "base/hash_table.h"
#include "base/tensor.h"

/* The approximate size of one piece of a resource's copy. */
constexpr size_t SHOAL_COPY_PIECE_BYTES = SHOAL_MIB;

typedef struct shoal_commit_log shoal_commit_log;
typedef struct shoal_replicable shoal_replicable;
struct shoal_kernel_env;
struct ProtobufCMessage;

/* native/resource_kinds.c maps each kind to its operations. */
typedef enum shoal_resource_kind {
    SHOAL_RESOURCE_VARIABLE,
    SHOAL_RESOURCE_LOOKUP_TABLE,
    SHOAL_RESOURCE_EMBEDDING_TABLE,
    SHOAL_RESOURCE_EAGER_CONTEXT,
    SHOAL_RESOURCE_SESSION,
    SHOAL_RESOURCE_SHARD_IDENTITY,
    SHOAL_RESOURCE_KIND_COUNT,
} shoal_resource_kind;

/* New values of part of a resource. */
typedef struct shoal_change {
    uint32_t type; /* Defined by the resource. */
    uint32_t tensor_count;
    shoal_tensor **tensors;
} shoal_change;

typedef struct shoal_replicable_ops {
    shoal_resource_kind kind;
    bool has_handles; /* `object` is that of a shoal_resource, so changes may hold its handles. */

    /* On a backup: creates an empty resource from the `definition` that was registered, and calls
     * shoal_replicable_init. `*out` has one reference. `env` is that of the resource's owner. */
    shoal_code (*create)(const struct shoal_kernel_env *env, const shoal_tensor *definition,
                         shoal_replicable **out, shoal_error *error);

    /* On a backup: validates and applies `change`, whose tensors it may retain. During a copy, a
     * change may concern a part that has not arrived yet; a later piece then overwrites it. */
    shoal_code (*apply)(shoal_replicable *resource, const shoal_change *change, shoal_error *error);

    /* On a primary: locks the resource, commits the piece at `*cursor` (initially 0) with
     * shoal_commit_begin_copy, and advances `*cursor`. Returns whether more pieces follow. Writes
     * continue between calls. Each part that no write touches must be in some piece. */
    bool (*copy_piece)(shoal_replicable *resource, uint64_t *cursor);

    /* Optional. On a backup: the primary has unregistered the resource. */
    void (*drop)(shoal_replicable *resource);
} shoal_replicable_ops;

/* Embedded in a resource. The fields are private. */
struct shoal_replicable {
    const shoal_replicable_ops *ops;
    shoal_object *object;
    shoal_commit_log *log; /* nullptr if the server is not replicated. */

    /* Written under the log's mutex. */
    atomic_uint_fast64_t id; /* 0 while it is not registered. */
    uint64_t key;            /* The last nonzero `id`. */
    uint64_t owner_id;
    shoal_tensor *definition;
    bool is_retained; /* The log holds a reference to `object`, as it does on a backup. */
    shoal_replicable *next_released;
    UT_hash_handle hh;
};

/* `object` is the resource's reference count. `log` is shoal_kernel_env.log, and may be nullptr. */
void shoal_replicable_init(shoal_replicable *resource, const shoal_replicable_ops *ops,
                           shoal_object *object, shoal_commit_log *log);

/* Creates the resource on the backups, from the `size_bytes` of `definition`. Call it before the
 * first commit. `owner` is the client context whose environment it needs, or nullptr for the
 * server's. A `definition` of nullptr stands for a failed allocation. Does nothing if it is
 * registered already, or the server is not a replicated primary. */
void shoal_replicable_register(shoal_replicable *resource, const shoal_replicable *owner,
                               const void *definition, size_t size_bytes);

/* Removes the resource from the backups. Its destructor must call this first. Idempotent. */
void shoal_replicable_unregister(shoal_replicable *resource);

/* Returns whether the server of `resource` is a replicated primary. */
bool shoal_replicable_is_recorded(const shoal_replicable *resource);

/* The op of Shoal's client that is running. */
typedef struct shoal_commit_origin {
    struct shoal_op_history *history; /* nullptr for any other client. */
    uint64_t op_number;

    /* The client has sent the op again after a failover, and its commit, if it made one, is already
     * applied. The engine runs it only if it has outputs and saved no results. It must not write.
     */
    bool is_replay;
} shoal_commit_origin;

/* Fails for a replay. `origin` may be nullptr. */
[[nodiscard]] static inline shoal_code
shoal_commit_origin_check_write(const shoal_commit_origin *origin, shoal_error *error)
{
    return origin != nullptr && origin->is_replay
               ? shoal_fail(error, SHOAL_ABORTED,
                            "the op was applied, but its outputs were lost in a failover")
               : SHOAL_OK;
}

typedef struct shoal_commit {
    shoal_commit_log *log;
    const shoal_commit_origin *origin;
    struct shoal_log_record *record; /* nullptr after an allocation has failed. */
    shoal_tensor *const *results;
    size_t result_count;
} shoal_commit;

/* Returns false, at the cost of one branch, if the server of `resource` is not a replicated
 * primary. Otherwise the caller must call shoal_commit_end. `origin` is shoal_kernel_env.origin, or
 * nullptr for a write that no op requested. */
[[nodiscard]] bool shoal_commit_begin(shoal_commit *commit, const shoal_replicable *resource,
                                      const shoal_commit_origin *origin);

/* As shoal_commit_begin, for `copy_piece`. Only the backup that is being filled applies it. */
[[nodiscard]] bool shoal_commit_begin_copy(shoal_commit *commit, const shoal_replicable *resource);

/* Expands to two arguments: an array of tensors and its length. */
#define SHOAL_TENSORS(...) \
    (shoal_tensor *[]){__VA_ARGS__}, SHOAL_COUNT_OF(((shoal_tensor *[]){__VA_ARGS__}))

/* Adds a change, and takes ownership of the references in `tensors`, which are sent without a copy.
 * A nullptr among them stands for a failed allocation: the backups are then replaced. */
void shoal_commit_add(shoal_commit *commit, shoal_replicable *resource, uint32_t type,
                      shoal_tensor *const *tensors, size_t tensor_count);

/* Saves the outputs of the op, which must be small, so that a replay returns them without running
 * it. `outputs` is borrowed until the commit ends. */
void shoal_commit_save_results(shoal_commit *commit, shoal_tensor *const *outputs,
                               size_t output_count);

/* Appends the commit to the log. Call it before unlocking the resources. */
void shoal_commit_end(shoal_commit *commit);

/* Returns a uint8 vector with a copy of `data`, or nullptr if the allocation fails. */
shoal_tensor *shoal_commit_copy_bytes(const void *data, size_t size_bytes);

/* Returns a uint8 vector with the serialized `message`, or nullptr if the allocation fails. */
shoal_tensor *shoal_commit_pack_message(const struct ProtobufCMessage *message);

/* As shoal_replicable_register, with the serialized `definition` and no owner. */
void shoal_replicable_register_message(shoal_replicable *resource,
                                       const struct ProtobufCMessage *definition);

/* Copies the first tensor of `change`, which shoal_commit_copy_bytes made, to `header`. Fails
 * unless it has `size_bytes`. */
[[nodiscard]] shoal_code shoal_change_read_header(const shoal_change *change, void *header,
                                                  size_t size_bytes, shoal_error *error);

#define shoal_change_fail_malformed(change, error)                                           \
    shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a replicated change of type %u is malformed", \
               (change)->type)

#endif
