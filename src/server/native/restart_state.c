#include "server/native/restart_state.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static shoal_restart_state *get_state(shoal_replicable *resource)
{
    return SHOAL_CONTAINER_OF(resource, shoal_restart_state, replicable);
}

/* The caller holds the mutex. The change's type is `has_data_loss`. */
static void commit_state(shoal_restart_state *state)
{
    shoal_commit commit;
    if (shoal_commit_begin(&commit, &state->replicable, nullptr)) {
        shoal_commit_add(&commit, &state->replicable, state->has_data_loss, nullptr, 0);
        shoal_commit_end(&commit);
    }
}

static shoal_code apply_change(shoal_replicable *resource, const shoal_change *change,
                               shoal_error *)
{
    get_state(resource)->has_data_loss = change->type != 0;
    return SHOAL_OK;
}

static bool copy_state(shoal_replicable *resource, uint64_t *)
{
    shoal_restart_state *state = get_state(resource);
    pthread_mutex_lock(&state->mutex);
    commit_state(state);
    pthread_mutex_unlock(&state->mutex);
    return false;
}

void shoal_restart_state_init(shoal_restart_state *state, shoal_worker_env *env, const char *role)
{
    static const shoal_replicable_ops ops = {
        .kind = SHOAL_RESOURCE_SHARD_IDENTITY, .apply = apply_change, .copy_piece = copy_state};
    const char *job_id = getenv("SHOAL_JOB");
    const char *task_role = getenv("SHOAL_ROLE");
    const char *attempt = getenv("SHOAL_ATTEMPT");
    *state = (shoal_restart_state){.object.reference_count = 1, .env = env};
    shoal_replicable_init(&state->replicable, &ops, &state->object, env->kernel_env.log);
    pthread_mutex_init(&state->mutex, nullptr);
    snprintf(state->job_id, sizeof state->job_id, "%s", job_id != nullptr ? job_id : "");
    state->has_data_loss = state->job_id[0] != '\0' && task_role != nullptr &&
                           strcmp(task_role, role) == 0 && attempt != nullptr &&
                           strcmp(attempt, "0") != 0;
}

void shoal_restart_state_clear(shoal_restart_state *state)
{
    shoal_replicable_unregister(&state->replicable);
    pthread_mutex_destroy(&state->mutex);
}

Shoal__Tf__NativeContextResponse
shoal_restart_state_handle_request(shoal_restart_state *state,
                                   const Shoal__Tf__NativeContextRequest *request)
{
    pthread_mutex_lock(&state->mutex);
    if (request->accepts_data_loss) {
        state->has_data_loss = false;
        commit_state(state);
    }
    Shoal__Tf__NativeContextResponse response = SHOAL__TF__NATIVE_CONTEXT_RESPONSE__INIT;
    bool is_replicated = state->replicable.id != 0;
    response.has_data_loss =
        state->has_data_loss && (is_replicated || request->has_several_shards ||
                                 strcmp(request->job_id, state->job_id) == 0);
    pthread_mutex_unlock(&state->mutex);
    return response;
}

bool shoal_restart_state_register(shoal_restart_state *state, bool has_data_loss)
{
    bool is_new = state->replicable.id == 0;
    if (is_new) {
        const uint64_t definition[] = {state->env->incarnation, has_data_loss};
        state->has_data_loss = has_data_loss;
        shoal_replicable_register(&state->replicable, nullptr, definition, sizeof definition);
    }
    return is_new;
}

shoal_code shoal_restart_state_create_backup(shoal_restart_state *state,
                                             const shoal_tensor *definition, shoal_replicable **out,
                                             shoal_error *error)
{
    uint64_t fields[2];
    if (definition->count != sizeof fields || state->replicable.id != 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a shard's identity is malformed");
    }
    memcpy(fields, definition->data, sizeof fields);
    state->env->incarnation = fields[0];
    state->has_data_loss = fields[1] != 0;
    shoal_object_retain(&state->object);
    *out = &state->replicable;
    return SHOAL_OK;
}
