#include "server/executor/client_context.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "server/commit/context_changes.h"
#include "server/kernels/variable.h"
#include "server/tensorflow/fallback.h"

static bool has_cluster(const Shoal__Tf__ServerDef *definition)
{
    return definition != nullptr && definition->cluster != nullptr &&
           definition->cluster->n_job > 0;
}

static shoal_code init_kernel_env(shoal_client_context *client, bool is_isolated,
                                  shoal_error *error)
{
    shoal_kernel_env *kernel_env = &client->kernel_env;
    kernel_env->device = client->device_name;
    kernel_env->random_positions = &client->random_positions;
    kernel_env->seeded_ops = &client->seeded_ops;
    if (is_isolated) {
        SHOAL_TRY(
            shoal_variable_store_new(client->device_name, &client->isolated_variables, error));
        kernel_env->variables = client->isolated_variables;
        shoal_variable_store_replicate(kernel_env->variables, kernel_env->log, &client->replicable,
                                       false);
    }
    SHOAL_TRY(shoal_variable_store_new(client->device_name, &kernel_env->private_tables, error));
    shoal_variable_store_replicate(kernel_env->private_tables, kernel_env->log, &client->replicable,
                                   true);
    return shoal_fallback_new(shoal_fallback_get_library(kernel_env->fallback),
                              &kernel_env->seeded_fallback, error);
}

shoal_code shoal_client_context_init(shoal_client_context *client, const shoal_worker_env *env,
                                     const Shoal__Tf__ServerDef *definition, bool is_isolated,
                                     shoal_error *error)
{
    *client =
        (shoal_client_context){.env = env, .device = env->device, .kernel_env = env->kernel_env};
    if (has_cluster(definition)) {
        SHOAL_TRY(shoal_cluster_new(definition->cluster, &client->cluster, error));
        const shoal_cluster_task *self =
            shoal_cluster_find_task(client->cluster, definition->job_name, definition->task_index);
        if (self != nullptr) {
            snprintf(client->device.job, sizeof client->device.job, "%s", self->job);
            client->device.task = self->index;
        }
    }
    shoal_device_name_format(&client->device, client->device_name);
    shoal_random_positions_init(&client->random_positions);
    shoal_replicable_init(&client->replicable, nullptr, &client->object, env->kernel_env.log);
    shoal_seeded_ops_init(&client->seeded_ops, &client->replicable);
    shoal_function_library_init(&client->library, &client->replicable);
    pthread_mutex_init(&client->mutex, nullptr);
    shoal_code code = init_kernel_env(client, is_isolated, error);
    if (code != SHOAL_OK) {
        shoal_client_context_clear(client);
    }
    return code;
}

void shoal_client_context_clear(shoal_client_context *client)
{
    shoal_rendezvous_clean_up_owner(client->env->rendezvous, client, nullptr);
    shoal_function_library_clear(&client->library);
    shoal_fallback_free(client->kernel_env.seeded_fallback);
    shoal_variable_store_free(client->kernel_env.private_tables);
    shoal_variable_store_free(client->isolated_variables);
    shoal_seeded_ops_clear(&client->seeded_ops);
    shoal_random_positions_clear(&client->random_positions);
    shoal_cluster_free(client->cluster);
    pthread_mutex_destroy(&client->mutex);
}

shoal_code shoal_client_context_set_cluster(shoal_client_context *client,
                                            const Shoal__Tf__ServerDef *definition,
                                            shoal_error *error)
{
    if (!has_cluster(definition)) {
        return SHOAL_OK;
    }
    shoal_cluster *cluster;
    SHOAL_TRY(shoal_cluster_new(definition->cluster, &cluster, error));
    pthread_mutex_lock(&client->mutex);
    shoal_cluster_free(client->cluster);
    client->cluster = cluster;
    pthread_mutex_unlock(&client->mutex);
    return SHOAL_OK;
}

shoal_code shoal_client_context_find_address(shoal_client_context *client,
                                             const shoal_device_name *device,
                                             char address[SHOAL_HOST_PORT_TEXT_BYTES],
                                             shoal_error *error)
{
    pthread_mutex_lock(&client->mutex);
    const shoal_cluster *cluster =
        client->cluster != nullptr ? client->cluster : client->env->cluster;
    const shoal_cluster_task *task = shoal_cluster_find_task(cluster, device->job, device->task);
    bool is_known = task != nullptr && strlen(task->address) < SHOAL_HOST_PORT_TEXT_BYTES;
    if (is_known) {
        stpcpy(address, task->address);
    }
    pthread_mutex_unlock(&client->mutex);
    if (!is_known) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the cluster has no address for /job:%s/task:%d", device->job,
                          device->task);
    }
    return SHOAL_OK;
}

bool shoal_client_context_copy(shoal_replicable *resource, uint64_t *)
{
    shoal_client_context *client = SHOAL_CONTAINER_OF(resource, shoal_client_context, replicable);
    shoal_function_library_copy(&client->library);
    shoal_seeded_ops_copy(&client->seeded_ops);
    return false;
}

shoal_code shoal_client_context_apply(shoal_replicable *resource, const shoal_change *change,
                                      shoal_error *error)
{
    shoal_client_context *client = SHOAL_CONTAINER_OF(resource, shoal_client_context, replicable);
    return change->type == SHOAL_CHANGE_FUNCTION
               ? shoal_function_library_apply(&client->library, change, error)
               : shoal_seeded_ops_apply(&client->seeded_ops, change, error);
}
