/* Saves one shard. It takes a snapshot of every variable and table while it holds the read locks of
 * all variables, so a step is in the snapshot with all its optimizer state or not at all. It then
 * writes the snapshots while updates continue. */
#include <stdlib.h>
#include <unistd.h>

#include "base/array.h"
#include "server/checkpoint/cluster.h"
#include "server/checkpoint/data_file.h"
#include "server/checkpoint/table_tensors.h"
#include "server/kernels/variable.h"

/* A table stays locked for the time that it takes to copy this much. */
constexpr size_t LOCKED_COPY_BYTES = 256 * SHOAL_KIB;

typedef struct resource_snapshot {
    shoal_variable *variable;
    shoal_tensor *value; /* nullptr if it is not saved, or has been written. */

    /* Only if `value` is the handle of a table. */
    shoal_table *table;
    Shoal__TableState state;
    shoal_row_snapshot *stores[SHOAL_STORE_END];
} resource_snapshot;

typedef struct shard_save {
    shoal_shard_position position;
    resource_snapshot *resources;
    size_t resource_count;
    shoal_data_file file;
    Shoal__ShardManifest manifest; /* Its messages are in the arena of `file`. */
    size_t slice_capacity;
    size_t table_capacity;
} shard_save;

static bool is_in_container(const shoal_variable *variable, const char *container)
{
    return strcmp(variable->spec.container, container) == 0;
}

/* Taking the snapshots. */

static shoal_code snapshot_table(resource_snapshot *resource, shoal_error *error)
{
    shoal_table *table = resource->table;
    shoal_code code = SHOAL_OK;
    pthread_rwlock_wrlock(&table->lock);
    shoal_table_sweep(table, SIZE_MAX);
    resource->state = table->state;
    for (shoal_store_id store = 0; store < SHOAL_STORE_END && code == SHOAL_OK; store++) {
        shoal_row_format format = shoal_table_get_format(&table->spec, &table->state, store);
        code =
            shoal_row_snapshot_begin(&table->stores[store], &format,
                                     SHOAL_SAVED_SLICE_BYTES / shoal_row_format_get_bytes(&format),
                                     &resource->stores[store], error);
    }
    pthread_rwlock_unlock(&table->lock);
    return code;
}

static shoal_code snapshot_resource(resource_snapshot *resource, shoal_error *error)
{
    const shoal_variable *variable = resource->variable;
    shoal_tensor *value = variable->value;
    if (value == nullptr || variable->spec.is_reference) {
        return SHOAL_OK;
    }
    resource->table = shoal_table_from_handle(value);
    bool is_saved = variable->spec.is_table
                        ? resource->table != nullptr
                        : value->dtype != SHOAL_RESOURCE && value->dtype != SHOAL_VARIANT &&
                              variable->spec.name[0] != '\0' && !shoal_is_claim(&value->shape) &&
                              (is_in_container(variable, SHOAL_DEFAULT_CONTAINER) ||
                               is_in_container(variable, SHOAL_PARTS_CONTAINER));
    if (!is_saved) {
        resource->table = nullptr;
        return SHOAL_OK;
    }
    resource->value = shoal_tensor_retain(value);
    return resource->table != nullptr ? snapshot_table(resource, error) : SHOAL_OK;
}

/* `variables` are in the order of their addresses, in which all code locks them. */
static shoal_code take_snapshots(shard_save *save, shoal_variable *const *variables,
                                 shoal_error *error)
{
    for (size_t i = 0; i < save->resource_count; i++) {
        save->resources[i].variable = variables[i];
        pthread_rwlock_rdlock(&variables[i]->lock);
    }
    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < save->resource_count && code == SHOAL_OK; i++) {
        code = snapshot_resource(&save->resources[i], error);
    }
    for (size_t i = 0; i < save->resource_count; i++) {
        pthread_rwlock_unlock(&variables[i]->lock);
    }
    return code;
}

static void release_snapshot(resource_snapshot *resource)
{
    if (resource->table != nullptr) {
        pthread_rwlock_wrlock(&resource->table->lock);
        for (shoal_store_id store = 0; store < SHOAL_STORE_END; store++) {
            shoal_row_snapshot_end(resource->stores[store]);
        }
        pthread_rwlock_unlock(&resource->table->lock);
    }
    shoal_tensor_release(resource->value);
    *resource = (resource_snapshot){};
}

/* Writing. */

static shoal_code check_position(const shard_save *save, const char *name,
                                 shoal_shard_position actual, shoal_error *error)
{
    if (actual.index != save->position.index || actual.count != save->position.count) {
        return shoal_fail(
            error, SHOAL_FAILED_PRECONDITION,
            "this server has shard %u of %u of %s, but the client lists it as %u of %u: "
            "save through a client of the same servers, in the same order",
            actual.index, actual.count, name, save->position.index, save->position.count);
    }
    return SHOAL_OK;
}

/* `name` must outlive the manifest. It may be nullptr after a failed allocation. */
static shoal_code write_slice(shard_save *save, const char *name, bool is_distributed,
                              const shoal_tensor *tensor, shoal_error *error)
{
    Shoal__ShardManifest *manifest = &save->manifest;
    struct {
        Shoal__SavedSlice slice;
        shoal_index_entry entry;
    } *parts = shoal_proto_arena_allocate(&save->file.messages.arena, sizeof *parts);
    if (name == nullptr || parts == nullptr ||
        !SHOAL_ARRAY_RESERVE(manifest->slices, save->slice_capacity, manifest->n_slices + 1)) {
        return shoal_fail_memory(error, "a manifest");
    }
    shoal__saved_slice__init(&parts->slice);
    parts->slice.name = (char *)name;
    parts->slice.is_distributed = is_distributed;
    parts->slice.entry = &parts->entry;
    manifest->slices[manifest->n_slices++] = &parts->slice;
    return shoal_data_file_append(&save->file, tensor, &parts->entry, error);
}

static shoal_code write_variable(shard_save *save, const resource_snapshot *resource,
                                 shoal_error *error)
{
    const char *name = resource->variable->spec.name;
    const shoal_tensor *value = resource->value;
    int64_t full_row_count;
    shoal_shard_position position;
    if (shoal_parse_marker(&value->shape, &full_row_count, &position)) {
        return check_position(save, name, position, error);
    }
    bool is_part = is_in_container(resource->variable, SHOAL_PARTS_CONTAINER);
    size_t size_bytes = shoal_tensor_bytes(value);
    if (size_bytes <= SHOAL_SAVED_SLICE_BYTES ||
        !shoal_types_contain(SHOAL_TYPES_SLICEABLE, value->dtype)) {
        return write_slice(save, name, is_part, value, error);
    }
    size_t row_count = (size_t)value->shape.dims[0];
    size_t row_bytes = size_bytes / row_count;
    size_t slice_length = shoal_divide_up(SHOAL_SAVED_SLICE_BYTES, row_bytes);
    for (size_t first = 0; first < row_count; first += slice_length) {
        size_t length = shoal_min(slice_length, row_count - first);
        shoal_tensor slice = {.data = (char *)value->data + first * row_bytes,
                              .count = value->count / row_count * length,
                              .dtype = value->dtype,
                              .shape = value->shape};
        slice.shape.dims[0] = (int64_t)length;
        SHOAL_TRY(write_slice(save, name, is_part, &slice, error));
    }
    return SHOAL_OK;
}

static shoal_code take_block(const resource_snapshot *resource, shoal_store_id store,
                             shoal_row_block *block, shoal_error *error)
{
    shoal_table *table = resource->table;
    for (;;) {
        pthread_rwlock_wrlock(&table->lock);
        bool is_complete = shoal_row_snapshot_advance(
            resource->stores[store], shoal_divide_up(LOCKED_COPY_BYTES, table->value_bytes));
        shoal_code code =
            is_complete ? shoal_row_snapshot_take(resource->stores[store], block, error) : SHOAL_OK;
        pthread_rwlock_unlock(&table->lock);
        if (is_complete) {
            return code;
        }
    }
}

/* Ends each column with an empty slice, so that it has one even if there are no rows. */
static shoal_code write_store(shard_save *save, const resource_snapshot *resource,
                              shoal_store_id store, shoal_error *error)
{
    shoal_row_block block;
    do {
        SHOAL_TRY(take_block(resource, store, &block, error));
        shoal_row_block_convert_stamps(&block, resource->state.update_count);
        for (shoal_column_id id = 0; id < SHOAL_COLUMN_END; id++) {
            if (block.format.cell_bytes[id] > 0) {
                shoal_tensor column = shoal_describe_column(&resource->table->spec, id,
                                                            block.row_count, block.columns[id]);
                const char *name =
                    shoal_append_suffix(&save->file.messages.arena, resource->variable->spec.name,
                                        shoal_get_column_suffix(store, id));
                SHOAL_TRY(write_slice(save, name, true, &column, error));
            }
        }
    } while (block.row_count > 0);
    return SHOAL_OK;
}

static shoal_code write_table(shard_save *save, const resource_snapshot *resource,
                              shoal_error *error)
{
    const char *name = resource->variable->spec.name;
    const Shoal__TableSpec *spec = &resource->table->spec;
    SHOAL_TRY(check_position(save, name,
                             (shoal_shard_position){spec->shard_index, spec->shard_count}, error));

    Shoal__ShardManifest *manifest = &save->manifest;
    struct {
        Shoal__SavedTable table;
        Shoal__TableSpec spec;
        Shoal__TableState state;
    } *parts = shoal_proto_arena_allocate(&save->file.messages.arena, sizeof *parts);
    if (parts == nullptr ||
        !SHOAL_ARRAY_RESERVE(manifest->tables, save->table_capacity, manifest->n_tables + 1)) {
        return shoal_fail_memory(error, "a manifest");
    }
    shoal__saved_table__init(&parts->table);
    parts->spec = *spec;
    parts->state = resource->state;
    parts->table.name = (char *)name;
    parts->table.spec = &parts->spec;
    parts->table.state = &parts->state;
    manifest->tables[manifest->n_tables++] = &parts->table;

    SHOAL_TRY(write_store(save, resource, SHOAL_STORE_ROWS, error));
    return spec->admit_after > 1 ? write_store(save, resource, SHOAL_STORE_CANDIDATES, error)
                                 : SHOAL_OK;
}

static shoal_code write_resources(shard_save *save, shoal_error *error)
{
    for (size_t i = 0; i < save->resource_count; i++) {
        resource_snapshot *resource = &save->resources[i];
        if (resource->value != nullptr) {
            SHOAL_TRY(
                (resource->table != nullptr ? write_table : write_variable)(save, resource, error));
            release_snapshot(resource);
        }
    }
    return SHOAL_OK;
}

static shoal_code pack_manifest(shard_save *save, shoal_tensor **out, shoal_error *error)
{
    save->manifest.data_file = strrchr(save->file.output.name.text, '/') + 1;
    size_t size_bytes = shoal__shard_manifest__get_packed_size(&save->manifest);
    uint8_t *packed = shoal_proto_arena_allocate(&save->file.messages.arena, size_bytes);
    if (packed == nullptr) {
        return shoal_fail_memory(error, "a manifest");
    }
    shoal__shard_manifest__pack(&save->manifest, packed);
    SHOAL_TRY(shoal_tensor_new(SHOAL_STRING, SHOAL_SCALAR, out, error));
    return shoal_tensor_set_string(*out, 0, packed, size_bytes, error);
}

static shoal_code write_file(shard_save *save, const char *prefix, shoal_variable *const *variables,
                             shoal_tensor **manifest, shoal_error *error)
{
    SHOAL_TRY(shoal_output_create(prefix, 0, &save->file.output, error));
    shoal_code code = take_snapshots(save, variables, error);
    if (code == SHOAL_OK) {
        code = write_resources(save, error);
    }
    for (size_t i = 0; i < save->resource_count; i++) {
        release_snapshot(&save->resources[i]);
    }
    code = shoal_output_close_durably(&save->file.output, code, error);
    if (code == SHOAL_OK) {
        code = pack_manifest(save, manifest, error);
    }
    if (code != SHOAL_OK) {
        unlink(save->file.output.name.text);
    }
    return code;
}

shoal_code shoal_save_shard(const shoal_kernel_env *env, const char *prefix,
                            shoal_shard_position position, shoal_tensor **manifest,
                            shoal_error *error)
{
    shard_save save = {.position = position, .manifest = SHOAL__SHARD_MANIFEST__INIT};
    shoal_variable **variables;
    SHOAL_TRY(shoal_variable_store_list(env->variables, &variables, &save.resource_count, error));
    save.resources = calloc(save.resource_count + 1, sizeof *save.resources);
    shoal_code code = save.resources != nullptr
                          ? write_file(&save, prefix, variables, manifest, error)
                          : shoal_fail_memory(error, "a snapshot");

    for (size_t i = 0; i < save.resource_count; i++) {
        shoal_object_release(&variables[i]->resource.object);
    }
    free((void *)variables);
    free(save.resources);
    free((void *)save.manifest.slices);
    free((void *)save.manifest.tables);
    shoal_outgoing_clear(&save.file.messages);
    return code;
}
