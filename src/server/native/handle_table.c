#include "server/native/handle_table.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/hash_table.h"
#include "server/commit/context_changes.h"

typedef struct handle_key {
    int64_t op_id;
    int64_t output;
} handle_key;

typedef struct shoal_handle_entry {
    UT_hash_handle hh;
    handle_key key;
    shoal_tensor *tensor;
} shoal_handle_entry;

void shoal_handle_table_init(shoal_handle_table *table, shoal_replicable *context,
                             bool replicates_values)
{
    *table = (shoal_handle_table){.context = context, .replicates_values = replicates_values};
    pthread_mutex_init(&table->mutex, nullptr);
}

static bool is_replicated(const shoal_handle_table *table, const shoal_handle_entry *handle)
{
    return table->replicates_values || handle->tensor->dtype == SHOAL_RESOURCE;
}

/* The change has the key as its header, and then the tensor unless the handle was removed. */
static void add_to_commit(shoal_commit *commit, const shoal_handle_table *table,
                          const shoal_handle_entry *handle, bool is_removed)
{
    shoal_tensor *tensors[] = {shoal_commit_copy_bytes(&handle->key, sizeof handle->key),
                               is_removed ? nullptr : shoal_tensor_retain(handle->tensor)};
    shoal_commit_add(commit, table->context, SHOAL_CHANGE_HANDLE, tensors, is_removed ? 1 : 2);
}

/* The caller holds the mutex. */
static void commit_handle(const shoal_handle_table *table, const shoal_handle_entry *handle,
                          bool is_removed)
{
    shoal_commit commit;
    if (is_replicated(table, handle) && shoal_commit_begin(&commit, table->context, nullptr)) {
        add_to_commit(&commit, table, handle, is_removed);
        shoal_commit_end(&commit);
    }
}

static void free_handle(shoal_handle_entry *handle)
{
    if (handle != nullptr) {
        shoal_tensor_release(handle->tensor);
        free(handle);
    }
}

void shoal_handle_table_clear(shoal_handle_table *table)
{
    shoal_handle_entry *handle = table->by_key;
    HASH_CLEAR(hh, table->by_key);
    for (shoal_handle_entry *next; handle != nullptr; handle = next) {
        next = handle->hh.next;
        free_handle(handle);
    }
    pthread_mutex_destroy(&table->mutex);
}

shoal_code shoal_handle_table_put(shoal_handle_table *table, int64_t op_id, int32_t output,
                                  shoal_tensor *tensor, shoal_error *error)
{
    shoal_handle_entry *handle = malloc(sizeof *handle);
    if (handle == nullptr) {
        shoal_tensor_release(tensor);
        return shoal_fail_memory(error, "a handle");
    }
    *handle = (shoal_handle_entry){.key = {op_id, output}, .tensor = tensor};
    shoal_handle_entry *previous;
    pthread_mutex_lock(&table->mutex);
    HASH_REPLACE(hh, table->by_key, key, sizeof handle->key, handle, previous);
    bool is_added = !HASH_ADD_FAILED(handle);
    commit_handle(table, handle, !is_added);
    pthread_mutex_unlock(&table->mutex);
    free_handle(previous);
    if (!is_added) {
        free_handle(handle);
        return shoal_fail_memory(error, "a handle");
    }
    return SHOAL_OK;
}

static shoal_handle_entry *find_handle(const shoal_handle_table *table, int64_t op_id,
                                       int32_t output)
{
    const handle_key key = {op_id, output};
    shoal_handle_entry *handle;
    /* NOLINTNEXTLINE(clang-analyzer-core.Undefined*): the analyzer cannot track the key's bytes. */
    HASH_FIND(hh, table->by_key, &key, sizeof key, handle);
    return handle;
}

/* ClusterCoordinator matches the start of this message to detect a restarted task. */
static shoal_code fail_unknown_handle(int64_t op_id, int32_t output, shoal_error *error)
{
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                      "Unable to find the relevant tensor remote_handle: output %d of op %" PRId64,
                      output, op_id);
}

shoal_code shoal_handle_table_get(shoal_handle_table *table, int64_t op_id, int32_t output,
                                  shoal_tensor **out, shoal_error *error)
{
    pthread_mutex_lock(&table->mutex);
    const shoal_handle_entry *handle = find_handle(table, op_id, output);
    if (handle != nullptr) {
        *out = shoal_tensor_retain(handle->tensor);
    }
    pthread_mutex_unlock(&table->mutex);
    return handle != nullptr ? SHOAL_OK : fail_unknown_handle(op_id, output, error);
}

shoal_code shoal_handle_table_remove(shoal_handle_table *table, int64_t op_id, int32_t output,
                                     shoal_error *error)
{
    pthread_mutex_lock(&table->mutex);
    shoal_handle_entry *handle = find_handle(table, op_id, output);
    if (handle != nullptr) {
        HASH_DEL(table->by_key, handle);
        commit_handle(table, handle, true);
    }
    pthread_mutex_unlock(&table->mutex);
    if (handle == nullptr) {
        return fail_unknown_handle(op_id, output, error);
    }
    free_handle(handle);
    return SHOAL_OK;
}

void shoal_handle_table_copy(shoal_handle_table *table)
{
    shoal_commit commit;
    pthread_mutex_lock(&table->mutex);
    if (shoal_commit_begin_copy(&commit, table->context)) {
        for (const shoal_handle_entry *handle = table->by_key; handle != nullptr;
             handle = handle->hh.next) {
            if (is_replicated(table, handle)) {
                add_to_commit(&commit, table, handle, false);
            }
        }
        shoal_commit_end(&commit);
    }
    pthread_mutex_unlock(&table->mutex);
}

shoal_code shoal_handle_table_apply(shoal_handle_table *table, const shoal_change *change,
                                    shoal_error *error)
{
    handle_key key;
    SHOAL_TRY(shoal_change_read_header(change, &key, sizeof key, error));
    if (change->tensor_count > 1) {
        return shoal_handle_table_put(table, key.op_id, (int32_t)key.output,
                                      shoal_tensor_retain(change->tensors[1]), error);
    }
    /* During a copy the handle may not have arrived. */
    (void)shoal_handle_table_remove(table, key.op_id, (int32_t)key.output, nullptr);
    return SHOAL_OK;
}
