#include "server/kernels/variable_changes.h"

#include <stdlib.h>
#include <string.h>

#include "base/pool.h"
#include "base/sharding.h"
#include "server/kernels/kernel_util.h"
#include "server/kernels/rows.h"

/* The comments list each change's tensors. */
enum {
    CHANGE_VALUE,    /* The value, or none if the variable is uninitialized. */
    CHANGE_ROWS,     /* The indices, and a matrix with a row for each. */
    CHANGE_RANGE,    /* The index of the first element as a header, and the elements. */
    CHANGE_ALLOCATE, /* A value_layout as a header. Precedes the ranges of a copy. */
};

typedef struct value_layout {
    shoal_dtype dtype;
    shoal_shape shape;
} value_layout;

static shoal_variable *get_variable(shoal_replicable *resource)
{
    return SHOAL_CONTAINER_OF(resource, shoal_variable, replicable);
}

static uint8_t *get_element_address(const shoal_tensor *tensor, size_t index)
{
    return (uint8_t *)tensor->data + index * shoal_element_size(tensor->dtype);
}

/* ---- The primary ---- */

void shoal_variable_mark_rows(shoal_variable *variable, const shoal_tensor *indices,
                              size_t row_length)
{
    if (shoal_replicable_is_recorded(&variable->replicable) && row_length > 0 &&
        variable->changed.indices == nullptr) {
        variable->changed = (shoal_variable_part){
            .indices = shoal_tensor_retain((shoal_tensor *)indices), .count = row_length};
    }
}

void shoal_variable_mark_range(shoal_variable *variable, size_t first, size_t end)
{
    if (shoal_replicable_is_recorded(&variable->replicable)) {
        variable->changed = (shoal_variable_part){.first = first, .count = end - first};
    }
}

static void add_rows(shoal_commit *commit, shoal_variable *variable, shoal_tensor *indices,
                     size_t row_length)
{
    const shoal_tensor *value = variable->value;
    const shoal_shape shape = {2, {(int64_t)indices->count, (int64_t)row_length}};
    shoal_tensor *rows = nullptr;
    if (shoal_tensor_new(value->dtype, &shape, &rows, nullptr) == SHOAL_OK) {
        shoal_rows_gather(&(shoal_gather_args){.out = rows,
                                               .table = value,
                                               .indices = indices,
                                               .batch_count = 1,
                                               .outer_count = 1,
                                               .row_count = value->count / row_length});
        shoal_commit_add(commit, &variable->replicable, CHANGE_ROWS,
                         SHOAL_TENSORS(shoal_tensor_retain(indices), rows));
    } else {
        shoal_variable_add_value(commit, variable); /* Needs no memory. */
    }
}

static void add_range(shoal_commit *commit, shoal_variable *variable, uint64_t first, size_t count)
{
    const shoal_tensor *value = variable->value;
    shoal_tensor *elements = nullptr;
    if (shoal_tensor_new(value->dtype, SHOAL_VECTOR(count), &elements, nullptr) == SHOAL_OK) {
        shoal_elements_copy(value->dtype, elements->data, get_element_address(value, first), count);
        shoal_commit_add(commit, &variable->replicable, CHANGE_RANGE,
                         SHOAL_TENSORS(shoal_commit_copy_bytes(&first, sizeof first), elements));
    } else {
        shoal_variable_add_value(commit, variable); /* Needs no memory. */
    }
}

void shoal_variable_add_value(shoal_commit *commit, shoal_variable *variable)
{
    shoal_variable_part part = variable->changed;
    shoal_tensor *value = variable->value;
    size_t row_count = part.indices != nullptr ? part.indices->count : 1;
    if (part.count > 0) {
        variable->changed = (shoal_variable_part){};
    }
    if (value == nullptr) {
        shoal_commit_add(commit, &variable->replicable, CHANGE_VALUE, nullptr, 0);
    } else if (row_count == 0) {
        /* No row has changed. */
    } else if (part.count == 0 || row_count >= value->count / part.count) {
        shoal_commit_add(commit, &variable->replicable, CHANGE_VALUE,
                         SHOAL_TENSORS(shoal_tensor_retain(value)));
    } else if (part.indices != nullptr) {
        add_rows(commit, variable, part.indices, part.count);
    } else {
        add_range(commit, variable, part.first, part.count);
    }
    shoal_tensor_release(part.indices);
}

static bool is_part(const shoal_variable *variable)
{
    return strcmp(variable->spec.container, SHOAL_PARTS_CONTAINER) == 0;
}

/* The parts of a split variable are equal, so this server's backups need as much memory for each as
 * its own shard does. Without this check a backup would fail, and no client would be told. */
static shoal_code check_memory_for_backups(const shoal_kernel_env *env,
                                           const shoal_variable *new_part,
                                           const shoal_tensor *value, shoal_error *error)
{
    shoal_variable **variables;
    size_t variable_count;
    SHOAL_TRY(shoal_variable_store_list(env->variables, &variables, &variable_count, error));
    size_t shard_bytes = shoal_tensor_bytes(value);
    for (size_t i = 0; i < variable_count; i++) {
        shoal_variable *variable = variables[i];
        if (variable != new_part && is_part(variable)) {
            pthread_rwlock_rdlock(&variable->lock);
            shard_bytes += variable->value != nullptr ? shoal_tensor_bytes(variable->value) : 0;
            pthread_rwlock_unlock(&variable->lock);
        }
        shoal_object_release(&variable->resource.object);
    }
    free((void *)variables);
    return shoal_pool_check_capacity(env->replica_count * shard_bytes, error);
}

shoal_code shoal_variable_initialize(shoal_kernel_call *call, shoal_variable *variable,
                                     shoal_tensor *value)
{
    if (call->kernel->env->replica_count > 1 && is_part(variable)) {
        SHOAL_TRY(check_memory_for_backups(call->kernel->env, variable, value, call->error));
    }
    SHOAL_TRY(shoal_tensor_new(SHOAL_BOOL, SHOAL_SCALAR, call->outputs, call->error));
    pthread_rwlock_wrlock(&variable->lock);
    bool is_new = *(bool *)call->outputs[0]->data = variable->value == nullptr;
    shoal_commit commit;
    if (is_new) {
        shoal_variable_exchange(variable, shoal_tensor_retain(value));
    }
    if (is_new && shoal_commit_begin(&commit, &variable->replicable, call->kernel->env->origin)) {
        shoal_variable_add_value(&commit, variable);
        shoal_commit_save_results(&commit, call->outputs, 1);
        shoal_commit_end(&commit);
    }
    pthread_rwlock_unlock(&variable->lock);
    return SHOAL_OK;
}

void shoal_variable_commit(shoal_variable *variable, const shoal_commit_origin *origin)
{
    shoal_commit commit;
    if (shoal_commit_begin(&commit, &variable->replicable, origin)) {
        shoal_variable_add_value(&commit, variable);
        shoal_commit_end(&commit);
    }
}

/* `*cursor` is the index of the next element. A large value is not sent by reference, since the
 * next write would then have to copy all of it. */
bool shoal_variable_copy_piece(shoal_replicable *resource, uint64_t *cursor)
{
    shoal_variable *variable = get_variable(resource);
    shoal_commit commit;
    pthread_rwlock_rdlock(&variable->lock);
    const shoal_tensor *value = variable->value;
    size_t element_count = value != nullptr ? value->count : 0;
    if (value != nullptr && shoal_commit_begin_copy(&commit, resource)) {
        size_t piece_length = SHOAL_COPY_PIECE_BYTES / shoal_element_size(value->dtype);
        if (element_count <= piece_length || value->dtype == SHOAL_RESOURCE) {
            shoal_variable_add_value(&commit, variable);
            *cursor = element_count;
        } else if (*cursor < element_count) {
            const value_layout layout = {value->dtype, value->shape};
            shoal_commit_add(&commit, resource, CHANGE_ALLOCATE,
                             SHOAL_TENSORS(shoal_commit_copy_bytes(&layout, sizeof layout)));
            add_range(&commit, variable, *cursor, shoal_min(piece_length, element_count - *cursor));
            *cursor += piece_length;
        }
        shoal_commit_end(&commit);
    }
    pthread_rwlock_unlock(&variable->lock);
    return *cursor < element_count;
}

/* ---- A backup ---- */

static shoal_code apply_rows(shoal_variable *variable, const shoal_change *change,
                             shoal_error *error)
{
    const shoal_tensor *indices = change->tensors[0], *rows = change->tensors[1];
    if (!shoal_types_contain(SHOAL_TYPES_INDEX, indices->dtype) || rows->shape.rank != 2 ||
        rows->count == 0 || (size_t)rows->shape.dims[0] != indices->count) {
        return shoal_change_fail_malformed(change, error);
    }
    size_t row_length = (size_t)rows->shape.dims[1];
    SHOAL_TRY(shoal_rows_check(&(shoal_kernel_call){.error = error}, indices, -1,
                               (int64_t)(variable->value->count / row_length)));
    shoal_rows_combine(SHOAL_ROWS_REPLACE, variable->value, row_length, indices, rows);
    return SHOAL_OK;
}

static shoal_code apply_range(shoal_variable *variable, const shoal_change *change,
                              shoal_error *error)
{
    shoal_tensor *value = variable->value;
    const shoal_tensor *elements = change->tensors[1];
    uint64_t first;
    SHOAL_TRY(shoal_change_read_header(change, &first, sizeof first, error));
    if (first > value->count || elements->count > value->count - first) {
        return shoal_change_fail_malformed(change, error);
    }
    shoal_elements_copy(value->dtype, get_element_address(value, first), elements->data,
                        elements->count);
    return SHOAL_OK;
}

/* Does nothing if an earlier piece or an assignment has set the value. */
static shoal_code allocate_value(shoal_variable *variable, const shoal_change *change,
                                 shoal_error *error)
{
    value_layout layout;
    SHOAL_TRY(shoal_change_read_header(change, &layout, sizeof layout, error));
    if (layout.shape.rank > SHOAL_RANK_MAX || layout.dtype == SHOAL_RESOURCE) {
        return shoal_change_fail_malformed(change, error);
    }
    if (variable->value == nullptr) {
        shoal_tensor *value;
        SHOAL_TRY(shoal_tensor_new(layout.dtype, &layout.shape, &value, error));
        shoal_variable_exchange(variable, value);
    }
    return SHOAL_OK;
}

static shoal_code apply_locked(shoal_variable *variable, const shoal_change *change,
                               shoal_error *error)
{
    if (change->type == CHANGE_VALUE) {
        shoal_tensor_release(shoal_variable_exchange(
            variable,
            change->tensor_count > 0 ? shoal_tensor_retain(change->tensors[0]) : nullptr));
        return SHOAL_OK;
    }
    if (change->type == CHANGE_ALLOCATE) {
        return allocate_value(variable, change, error);
    }
    if (variable->value == nullptr) {
        return SHOAL_OK; /* Its copy has not started. */
    }
    if (change->tensor_count != 2 || change->tensors[1]->dtype != variable->value->dtype) {
        return shoal_change_fail_malformed(change, error);
    }
    SHOAL_TRY(shoal_variable_make_writable(variable, error));
    return (change->type == CHANGE_ROWS ? apply_rows : apply_range)(variable, change, error);
}

shoal_code shoal_variable_apply_change(shoal_replicable *resource, const shoal_change *change,
                                       shoal_error *error)
{
    shoal_variable *variable = get_variable(resource);
    pthread_rwlock_wrlock(&variable->lock);
    shoal_code code = apply_locked(variable, change, error);
    pthread_rwlock_unlock(&variable->lock);
    return code;
}
