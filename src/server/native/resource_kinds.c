#include "server/native/resource_kinds.h"

#include "server/kernels/variable.h"
#include "server/tables/replica.h"
#include "server/tensorflow/lookup_table.h"

/* The kinds that need only a kernel environment. */
static const shoal_replicable_ops *const kernel_resources[SHOAL_RESOURCE_KIND_COUNT] = {
    [SHOAL_RESOURCE_VARIABLE] = &shoal_variable_ops,
    [SHOAL_RESOURCE_LOOKUP_TABLE] = &shoal_lookup_table_ops,
    [SHOAL_RESOURCE_EMBEDDING_TABLE] = &shoal_embedding_table_ops,
};

static bool is_client_context(const shoal_replicable *resource)
{
    return resource != nullptr && (resource->ops->kind == SHOAL_RESOURCE_EAGER_CONTEXT ||
                                   resource->ops->kind == SHOAL_RESOURCE_SESSION);
}

shoal_code shoal_create_backup_resource(void *engine_state, uint32_t kind, shoal_replicable *owner,
                                        const shoal_tensor *definition, shoal_replicable **out,
                                        shoal_error *error)
{
    shoal_engine_state *state = engine_state;
    switch (kind) {
    case SHOAL_RESOURCE_EAGER_CONTEXT:
        return shoal_eager_context_table_create_backup(&state->contexts, definition, out, error);
    case SHOAL_RESOURCE_SESSION:
        return shoal_session_table_create_backup(&state->sessions, definition, out, error);
    case SHOAL_RESOURCE_SHARD_IDENTITY:
        return shoal_restart_state_create_backup(&state->restart, definition, out, error);
    default:
        break;
    }
    if (kind >= SHOAL_RESOURCE_KIND_COUNT || kernel_resources[kind] == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "unknown resource kind %u", kind);
    }
    const shoal_kernel_env *env =
        is_client_context(owner)
            ? &SHOAL_CONTAINER_OF(owner, shoal_client_context, replicable)->kernel_env
            : &state->env.kernel_env;
    return kernel_resources[kind]->create(env, definition, out, error);
}
