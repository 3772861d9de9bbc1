/* Eager contexts. All connections that use a context id share the context, so workers can use the
 * handles that their coordinator created. All functions are thread-safe. */
#ifndef SHOAL_SERVER_NATIVE_EAGER_CONTEXT_H
#define SHOAL_SERVER_NATIVE_EAGER_CONTEXT_H

#include "base/hash_table.h"
#include "proto/eager.pb-c.h"
#include "rpc/protobuf/unpack.h"
#include "server/commit/op_history.h"
#include "server/executor/client_context.h"
#include "server/native/handle_table.h"

typedef struct shoal_eager_context {
    shoal_client_context client;
    shoal_rendezvous_step *step; /* For eager _Send and _Recv. Its id is the context's id. */
    shoal_handle_table handles;
    struct shoal_eager_context_table *table;
    bool is_native; /* Shoal's client created it. */

    /* For Shoal's client on a replicated server. The call that has set `is_busy` may access the two
     * fields after it. */
    shoal_op_history history;
    atomic_bool is_busy;
    uint64_t stream_number;
    shoal_commit_origin origin;

    /* The remaining fields are guarded by the table's mutex. */
    UT_hash_handle hh;
    uint64_t id;
    uint64_t view_id;
    int64_t keep_alive_s;
    uint64_t last_used_ms;
    Shoal__Tf__DeviceAttributes *
        *devices; /* The cluster's devices, allocated in `devices_arena`. */
    size_t device_count;
    shoal_proto_arena devices_arena;
    shoal_tensor *last_update; /* If replicated: the last UpdateContextRequest with devices. */
} shoal_eager_context;

typedef struct shoal_eager_context_table {
    const shoal_worker_env *env;
    pthread_mutex_t mutex;
    shoal_eager_context *by_id;
    uint64_t expiry_checked_ms;
} shoal_eager_context_table;

void shoal_eager_context_table_init(shoal_eager_context_table *table, const shoal_worker_env *env);
void shoal_eager_context_table_clear(shoal_eager_context_table *table);

/* Both functions may take ownership of `arena`, which holds `request`, and then leave it empty.
 * `*out` is a new reference. */
[[nodiscard]] shoal_code shoal_eager_context_table_create(
    shoal_eager_context_table *table, const Shoal__Tf__CreateContextRequest *request,
    shoal_proto_arena *arena, shoal_eager_context **out, shoal_error *error);
[[nodiscard]] shoal_code
shoal_eager_context_table_update(shoal_eager_context_table *table, shoal_eager_context *context,
                                 const Shoal__Tf__UpdateContextRequest *request,
                                 shoal_proto_arena *arena, shoal_error *error);

/* Sets `*out` to a new reference and resets the context's idle time. Sets `*view_id` unless that is
 * nullptr. Returns SHOAL_ABORTED for an unknown `id`. */
[[nodiscard]] shoal_code shoal_eager_context_table_find(shoal_eager_context_table *table,
                                                        uint64_t id, shoal_eager_context **out,
                                                        uint64_t *view_id, shoal_error *error);

/* Removes the context `id`, unless its view is newer than `view_id`: a reconnecting client closes
 * its old view after creating the new one. */
void shoal_eager_context_table_close(shoal_eager_context_table *table, uint64_t id,
                                     uint64_t view_id);

/* Removes the contexts that have been idle for their `keep_alive_s`. Clients exit without calling
 * CloseContext, so this is what frees their tensors. */
void shoal_eager_context_table_expire(shoal_eager_context_table *table);

/* On a backup: creates a context from the serialized CreateContextRequest `definition`. */
[[nodiscard]] shoal_code shoal_eager_context_table_create_backup(shoal_eager_context_table *table,
                                                                 const shoal_tensor *definition,
                                                                 shoal_replicable **out,
                                                                 shoal_error *error);

/* Returns whether any context is TensorFlow's. */
bool shoal_eager_context_table_has_tensorflow(shoal_eager_context_table *table);

static inline void shoal_eager_context_release(shoal_eager_context *context)
{
    shoal_object_release(&context->client.object);
}

#endif
