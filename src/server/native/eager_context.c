#include "server/native/eager_context.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "server/commit/context_changes.h"
#include "server/kernels/variable.h"

static const shoal_replicable_ops context_ops;

void shoal_eager_context_table_init(shoal_eager_context_table *table, const shoal_worker_env *env)
{
    *table = (shoal_eager_context_table){.env = env};
    pthread_mutex_init(&table->mutex, nullptr);
}

static void destroy_context(shoal_object *object)
{
    shoal_eager_context *context = SHOAL_CONTAINER_OF(object, shoal_eager_context, client.object);
    shoal_handle_table_clear(&context->handles);
    shoal_op_history_clear(&context->history);
    shoal_tensor_release(context->last_update);
    shoal_rendezvous_step_close(context->step);
    shoal_client_context_clear(&context->client);
    shoal_proto_arena_clear(&context->devices_arena);
    free(context);
}

/* Requests in progress keep `context` alive, but their pending receives are aborted. */
static void remove_context(shoal_eager_context_table *table, shoal_eager_context *context)
{
    HASH_DEL(table->by_id, context);
    shoal_replicable_unregister(&context->client.replicable);
    shoal_rendezvous_clean_up_owner(table->env->rendezvous, &context->client, nullptr);
    shoal_eager_context_release(context);
}

static void remove_all_contexts(shoal_eager_context_table *table)
{
    shoal_eager_context *context, *next;
    HASH_ITER(hh, table->by_id, context, next)
    {
        remove_context(table, context);
    }
}

void shoal_eager_context_table_clear(shoal_eager_context_table *table)
{
    remove_all_contexts(table);
    pthread_mutex_destroy(&table->mutex);
}

static shoal_eager_context *find_context(const shoal_eager_context_table *table, uint64_t id)
{
    shoal_eager_context *context;
    HASH_FIND(hh, table->by_id, &id, sizeof id, context);
    return context;
}

static int compare_incarnations(const void *left, const void *right)
{
    uint64_t a = (*(Shoal__Tf__DeviceAttributes *const *)left)->incarnation;
    uint64_t b = (*(Shoal__Tf__DeviceAttributes *const *)right)->incarnation;
    return (a > b) - (a < b);
}

/* Replaces the context's device list. Cleans up the steps with values for a device whose
 * incarnation is no longer listed, since that task will never fetch them. */
static void set_devices(shoal_eager_context *context, Shoal__Tf__DeviceAttributes **devices,
                        size_t count, shoal_proto_arena *arena)
{
    if (count == 0) {
        return;
    }
    qsort(devices, count, sizeof *devices, compare_incarnations);
    for (size_t i = 0; i < context->device_count; i++) {
        if (!bsearch(&context->devices[i], devices, count, sizeof *devices, compare_incarnations)) {
            shoal_rendezvous_clean_up_owner(context->client.env->rendezvous, &context->client,
                                            context->devices[i]->name);
        }
    }
    shoal_proto_arena_clear(&context->devices_arena);
    context->devices = devices;
    context->device_count = count;
    context->devices_arena = *arena;
    *arena = (shoal_proto_arena){};
}

static shoal_code insert_context(shoal_eager_context_table *table, shoal_eager_context *context,
                                 bool replaces_all, shoal_error *error)
{
    shoal_eager_context *previous = find_context(table, context->id);
    if (replaces_all) {
        remove_all_contexts(table);
        shoal_variable_store_reset(table->env->kernel_env.variables, nullptr);
    } else if (previous != nullptr && context->view_id < previous->view_id) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "context %" PRIu64 " already exists with a view newer than %" PRIu64,
                          context->id, context->view_id);
    } else if (previous != nullptr) {
        remove_context(table, previous);
    }
    SHOAL_TRY(shoal_rendezvous_step_open(table->env->rendezvous, (int64_t)context->id,
                                         &context->client, &context->step, error));
    HASH_ADD(hh, table->by_id, id, sizeof context->id, context);
    if (HASH_ADD_FAILED(context)) {
        return shoal_fail_memory(error, "a context");
    }
    shoal_object_retain(&context->client.object);
    return SHOAL_OK;
}

static bool is_isolated(const Shoal__Tf__CreateContextRequest *request)
{
    const Shoal__Tf__ServerDef *definition = request->server_def;
    return definition != nullptr && definition->default_session_config != nullptr &&
           definition->default_session_config->isolate_session_state;
}

shoal_code shoal_eager_context_table_create(shoal_eager_context_table *table,
                                            const Shoal__Tf__CreateContextRequest *request,
                                            shoal_proto_arena *arena, shoal_eager_context **out,
                                            shoal_error *error)
{
    shoal_eager_context *context = calloc(1, sizeof *context);
    if (context == nullptr) {
        return shoal_fail_memory(error, "a context");
    }
    shoal_code code = shoal_client_context_init(&context->client, table->env, request->server_def,
                                                is_isolated(request), error);
    if (code != SHOAL_OK) {
        free(context);
        return code;
    }
    context->client.object = (shoal_object){1, destroy_context};
    context->client.replicable.ops = &context_ops;
    context->client.kernel_env.origin = &context->origin;
    context->table = table;
    context->is_native = request->native != nullptr;
    /* The other tensors of Shoal's client last only for one request. */
    shoal_handle_table_init(&context->handles, &context->client.replicable, !context->is_native);
    shoal_op_history_init(&context->history, &context->client.replicable);
    context->id = request->context_id;
    context->view_id = request->context_view_id;
    context->keep_alive_s = request->keep_alive_secs;
    context->last_used_ms = shoal_now_ms();
    set_devices(context, request->cluster_device_attributes, request->n_cluster_device_attributes,
                arena);

    pthread_mutex_lock(&table->mutex);
    code = insert_context(table, context, request->clear_existing_contexts, error);
    if (code == SHOAL_OK) {
        shoal_replicable_register_message(&context->client.replicable, &request->base);
    }
    pthread_mutex_unlock(&table->mutex);
    if (code != SHOAL_OK) {
        shoal_eager_context_release(context);
        return code;
    }
    *out = context;
    return SHOAL_OK;
}

/* The change has the view's id as its header, and then `last_update` if there is one. */
static void commit_view(shoal_commit *commit, shoal_eager_context *context)
{
    bool has_update = context->last_update != nullptr;
    shoal_tensor *tensors[] = {shoal_commit_copy_bytes(&context->view_id, sizeof context->view_id),
                               has_update ? shoal_tensor_retain(context->last_update) : nullptr};
    shoal_commit_add(commit, &context->client.replicable, SHOAL_CHANGE_VIEW, tensors,
                     1 + has_update);
    shoal_commit_end(commit);
}

static shoal_code adopt_cluster(shoal_eager_context *context,
                                const Shoal__Tf__UpdateContextRequest *request,
                                shoal_proto_arena *arena, shoal_error *error)
{
    if (context->client.kernel_env.log != nullptr && request->n_cluster_device_attributes > 0) {
        shoal_tensor *packed = shoal_commit_pack_message(&request->base);
        if (packed == nullptr) {
            return shoal_fail_memory(error, "a context");
        }
        shoal_tensor_release(context->last_update);
        context->last_update = packed;
    }
    SHOAL_TRY(shoal_client_context_set_cluster(&context->client, request->server_def, error));
    set_devices(context, request->cluster_device_attributes, request->n_cluster_device_attributes,
                arena);
    return SHOAL_OK;
}

static shoal_code update_context(shoal_eager_context *context,
                                 const Shoal__Tf__UpdateContextRequest *request,
                                 shoal_proto_arena *arena, shoal_error *error)
{
    if (request->context_view_id != context->view_id + 1) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "view %" PRIu64 " does not follow the context's view %" PRIu64,
                          request->context_view_id, context->view_id);
    }
    SHOAL_TRY(adopt_cluster(context, request, arena, error));
    context->view_id++;
    shoal_commit commit;
    if (shoal_commit_begin(&commit, &context->client.replicable, nullptr)) {
        commit_view(&commit, context);
    }
    return SHOAL_OK;
}

shoal_code shoal_eager_context_table_update(shoal_eager_context_table *table,
                                            shoal_eager_context *context,
                                            const Shoal__Tf__UpdateContextRequest *request,
                                            shoal_proto_arena *arena, shoal_error *error)
{
    pthread_mutex_lock(&table->mutex);
    shoal_code code = update_context(context, request, arena, error);
    pthread_mutex_unlock(&table->mutex);
    return code;
}

shoal_code shoal_eager_context_table_find(shoal_eager_context_table *table, uint64_t id,
                                          shoal_eager_context **out, uint64_t *view_id,
                                          shoal_error *error)
{
    pthread_mutex_lock(&table->mutex);
    shoal_eager_context *context = find_context(table, id);
    if (context != nullptr) {
        shoal_object_retain(&context->client.object);
        context->last_used_ms = shoal_now_ms();
        *out = context;
        if (view_id != nullptr) {
            *view_id = context->view_id;
        }
    }
    pthread_mutex_unlock(&table->mutex);
    if (context == nullptr) {
        return shoal_fail(error, SHOAL_ABORTED,
                          "there is no context_id %" PRIu64 ": this task has restarted, or the "
                          "context was closed or has expired",
                          id);
    }
    return SHOAL_OK;
}

void shoal_eager_context_table_close(shoal_eager_context_table *table, uint64_t id,
                                     uint64_t view_id)
{
    pthread_mutex_lock(&table->mutex);
    shoal_eager_context *context = find_context(table, id);
    if (context != nullptr && view_id >= context->view_id) {
        remove_context(table, context);
    }
    pthread_mutex_unlock(&table->mutex);
}

void shoal_eager_context_table_expire(shoal_eager_context_table *table)
{
    pthread_mutex_lock(&table->mutex);
    uint64_t now_ms = shoal_now_ms();
    /* Clients that were suspended along with this server could not keep their contexts alive. */
    uint64_t suspended_ms = shoal_measure_suspension_ms(&table->expiry_checked_ms, now_ms);
    shoal_eager_context *context, *next;
    HASH_ITER(hh, table->by_id, context, next)
    {
        context->last_used_ms = shoal_min(context->last_used_ms + suspended_ms, now_ms);
        if (context->client.object.reference_count > 1) {
            context->last_used_ms = now_ms;
        } else if (context->keep_alive_s > 0 &&
                   (now_ms - context->last_used_ms) / 1000 >= (uint64_t)context->keep_alive_s) {
            remove_context(table, context);
        }
    }
    pthread_mutex_unlock(&table->mutex);
}

/* ---- Replication ---- */

bool shoal_eager_context_table_has_tensorflow(shoal_eager_context_table *table)
{
    pthread_mutex_lock(&table->mutex);
    const shoal_eager_context *context = table->by_id;
    while (context != nullptr && context->is_native) {
        context = context->hh.next;
    }
    pthread_mutex_unlock(&table->mutex);
    return context != nullptr;
}

shoal_code shoal_eager_context_table_create_backup(shoal_eager_context_table *table,
                                                   const shoal_tensor *definition,
                                                   shoal_replicable **out, shoal_error *error)
{
    shoal_proto_arena arena = {};
    Shoal__Tf__CreateContextRequest *request;
    shoal_eager_context *context;
    shoal_code code =
        shoal_proto_unpack(&shoal__tf__create_context_request__descriptor, definition->data,
                           definition->count, &arena, &request, error);
    if (code == SHOAL_OK) {
        request->clear_existing_contexts = false; /* Its effects have their own records. */
        code = shoal_eager_context_table_create(table, request, &arena, &context, error);
    }
    if (code == SHOAL_OK) {
        *out = &context->client.replicable;
    }
    shoal_proto_arena_clear(&arena);
    return code;
}

static shoal_eager_context *get_context(shoal_replicable *resource)
{
    return SHOAL_CONTAINER_OF(resource, shoal_eager_context, client.replicable);
}

static shoal_code apply_view(shoal_eager_context *context, const shoal_change *change,
                             shoal_error *error)
{
    SHOAL_TRY(shoal_change_read_header(change, &context->view_id, sizeof context->view_id, error));
    if (change->tensor_count < 2) {
        return SHOAL_OK;
    }
    shoal_proto_arena arena = {};
    Shoal__Tf__UpdateContextRequest *request;
    shoal_code code =
        shoal_proto_unpack(&shoal__tf__update_context_request__descriptor, change->tensors[1]->data,
                           change->tensors[1]->count, &arena, &request, error);
    if (code == SHOAL_OK) {
        code = adopt_cluster(context, request, &arena, error);
    }
    shoal_proto_arena_clear(&arena);
    return code;
}

static shoal_code apply_change(shoal_replicable *resource, const shoal_change *change,
                               shoal_error *error)
{
    shoal_eager_context *context = get_context(resource);
    switch (change->type) {
    case SHOAL_CHANGE_VIEW:
        return apply_view(context, change, error);
    case SHOAL_CHANGE_HANDLE:
        return shoal_handle_table_apply(&context->handles, change, error);
    case SHOAL_CHANGE_OP_HISTORY:
        return shoal_op_history_apply(&context->history, change, error);
    default:
        return shoal_client_context_apply(resource, change, error);
    }
}

static bool copy_context(shoal_replicable *resource, uint64_t *cursor)
{
    shoal_eager_context *context = get_context(resource);
    shoal_commit commit;
    pthread_mutex_lock(&context->table->mutex);
    if (shoal_commit_begin_copy(&commit, resource)) {
        commit_view(&commit, context);
    }
    pthread_mutex_unlock(&context->table->mutex);
    shoal_handle_table_copy(&context->handles);
    shoal_op_history_copy(&context->history);
    return shoal_client_context_copy(resource, cursor);
}

static void drop_context(shoal_replicable *resource)
{
    const shoal_eager_context *context = get_context(resource);
    shoal_eager_context_table_close(context->table, context->id, UINT64_MAX);
}

static const shoal_replicable_ops context_ops = {.kind = SHOAL_RESOURCE_EAGER_CONTEXT,
                                                 .apply = apply_change,
                                                 .copy_piece = copy_context,
                                                 .drop = drop_context};
