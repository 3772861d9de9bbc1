/* Whether a server has lost the variables of an earlier attempt of its task.
 *
 * A client that was connected to the earlier attempt detects the loss from the incarnation. This
 * state is for one that connects later, such as a restarted worker, which would otherwise create
 * the variables again from their initial values, or save an empty shard over a checkpoint. Only a
 * client from outside the job that uses this one unreplicated server is not told.
 *
 * With replication, both the incarnation and this state belong to the shard, and pass from each
 * primary to the next. */
#ifndef SHOAL_SERVER_NATIVE_RESTART_STATE_H
#define SHOAL_SERVER_NATIVE_RESTART_STATE_H

#include "proto/eager.pb-c.h"
#include "server/executor/client_context.h"

typedef struct shoal_restart_state {
    shoal_object object; /* The engine's reference is never released. */
    shoal_replicable replicable;
    shoal_worker_env *env;
    char job_id[128];
    pthread_mutex_t mutex;
    bool has_data_loss; /* Until a client accepts the loss. */
} shoal_restart_state;

/* Reads the task's environment. `role` is the server's TensorFlow job name. A server that a task of
 * another role runs in its own process does not count as restarted. */
void shoal_restart_state_init(shoal_restart_state *state, shoal_worker_env *env, const char *role);
void shoal_restart_state_clear(shoal_restart_state *state);

/* Applies `request->accepts_data_loss`, and returns the response for that client. Thread-safe. */
Shoal__Tf__NativeContextResponse
shoal_restart_state_handle_request(shoal_restart_state *state,
                                   const Shoal__Tf__NativeContextRequest *request);

/* On a new primary: replicates the state and the incarnation, and returns true, unless an earlier
 * primary has done so. */
bool shoal_restart_state_register(shoal_restart_state *state, bool has_data_loss);

/* On a backup: adopts the incarnation in `definition`. */
[[nodiscard]] shoal_code shoal_restart_state_create_backup(shoal_restart_state *state,
                                                           const shoal_tensor *definition,
                                                           shoal_replicable **out,
                                                           shoal_error *error);

#endif
