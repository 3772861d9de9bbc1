/* Restores one shard. Loading lists the new value of each variable that the restore changes, which
 * includes removing those that now belong to another shard. Installing exchanges them all. */
#include <stdlib.h>

#include "base/array.h"
#include "server/checkpoint/cluster.h"
#include "server/checkpoint/table_tensors.h"
#include "server/kernels/kernel_util.h"
#include "server/kernels/variable_changes.h"
#include "server/tables/catalog.h"
#include "server/tables/initializer.h"

typedef struct replacement {
    shoal_variable *variable; /* A reference. */
    shoal_tensor *value;      /* nullptr to remove the variable. */
} replacement;

typedef struct loaded_shard {
    shoal_resource resource;
    replacement *replacements; /* In the order of the variables' addresses. */
    size_t count;
    size_t capacity;
    atomic_bool is_installed;
} loaded_shard;

typedef struct shard_load {
    const shoal_kernel_env *env;
    shoal_shard_position position;
    shoal_checkpoint_reader reader;
    shoal_proto_arena arena;
    bool *is_table_tensor; /* For each record of the index. */
    loaded_shard *loaded;
} shard_load;

/* A variable of the whole cluster. */
typedef struct variable_layout {
    const char *name;
    shoal_dtype dtype;
    shoal_shape shape;
} variable_layout;

static void destroy_loaded_shard(shoal_object *object)
{
    loaded_shard *loaded = SHOAL_CONTAINER_OF(object, loaded_shard, resource.object);
    for (size_t i = 0; i < loaded->count; i++) {
        shoal_tensor_release(loaded->replacements[i].value);
        shoal_object_release(&loaded->replacements[i].variable->resource.object);
    }
    free(loaded->replacements);
    free(loaded);
}

/* Takes ownership of `value`, which may be nullptr, on failure too. */
static shoal_code add_replacement(shard_load *self, const char *container, const char *name,
                                  shoal_tensor *value, shoal_error *error)
{
    loaded_shard *loaded = self->loaded;
    const shoal_variable_spec spec = {.container = container,
                                      .name = name,
                                      .is_table = strcmp(container, SHOAL_TABLES_CONTAINER) == 0};
    shoal_tensor *handle = nullptr;
    shoal_code code = SHOAL_ARRAY_RESERVE(loaded->replacements, loaded->capacity, loaded->count + 1)
                          ? shoal_variable_open(self->env->variables, &spec, &handle, error)
                          : shoal_fail_memory(error, "a restore");
    if (code != SHOAL_OK) {
        shoal_tensor_release(value);
        return code;
    }
    shoal_variable *variable = spec.is_table ? shoal_variable_from_table_handle(handle)
                                             : shoal_variable_from_handle(handle);
    shoal_object_retain(&variable->resource.object);
    shoal_tensor_release(handle);
    loaded->replacements[loaded->count++] = (replacement){variable, value};
    return SHOAL_OK;
}

static const shoal_sstable_record *find_record(const shard_load *self, const char *name,
                                               size_t name_bytes)
{
    return shoal_sstable_find(&self->reader.index.table,
                              (shoal_sstable_bytes){.data = (uint8_t *)name, .len = name_bytes});
}

static shoal_code describe_record(shard_load *self, const shoal_sstable_record *record,
                                  variable_layout *out, shoal_error *error)
{
    char *name = shoal_proto_arena_allocate(&self->arena, record->key.len + 1);
    if (name == nullptr) {
        return shoal_fail_memory(error, "a tensor's name");
    }
    *(char *)mempcpy(name, record->key.data, record->key.len) = '\0';
    shoal_index_entry *entry;
    SHOAL_TRY(
        shoal_index_unpack(&self->reader.index, record, &self->arena, &entry, &out->shape, error));
    out->name = name;
    out->dtype = (shoal_dtype)entry->dtype;
    return SHOAL_OK;
}

/* Tables. */

static shoal_code mark_table_tensors(shard_load *self, const Shoal__SavedTable *saved,
                                     shoal_error *error)
{
    for (shoal_store_id store = 0;
         store < (saved->spec->admit_after > 1 ? SHOAL_STORE_END : SHOAL_STORE_CANDIDATES);
         store++) {
        shoal_row_format format = shoal_table_get_format(saved->spec, saved->state, store);
        for (shoal_column_id id = 0; id < SHOAL_COLUMN_END; id++) {
            if (format.cell_bytes[id] == 0) {
                continue;
            }
            const char *name =
                shoal_append_suffix(&self->arena, saved->name, shoal_get_column_suffix(store, id));
            if (name == nullptr) {
                return shoal_fail_memory(error, "a tensor's name");
            }
            const shoal_sstable_record *record = find_record(self, name, strlen(name));
            if (record != nullptr) {
                self->is_table_tensor[record - self->reader.index.table.records] = true;
            }
        }
    }
    return SHOAL_OK;
}

/* Restores the table that `layout` describes, if it is a SavedTable. */
static shoal_code load_table(shard_load *self, const variable_layout *layout, bool *is_table,
                             shoal_error *error)
{
    size_t name_bytes = strlen(layout->name);
    size_t stem_bytes = shoal_saturating_subtract(name_bytes, strlen(SHOAL_SAVED_TABLE_SUFFIX));
    if (layout->dtype != SHOAL_STRING || layout->shape.rank != 0 ||
        strcmp(layout->name + stem_bytes, SHOAL_SAVED_TABLE_SUFFIX) != 0) {
        return SHOAL_OK;
    }
    shoal_tensor *scalar;
    SHOAL_TRY(shoal_checkpoint_reader_read(&self->reader, (shoal_string){layout->name, name_bytes},
                                           SHOAL_STRING, nullptr, nullptr, &scalar, error));
    shoal_string packed = shoal_tensor_get_string(scalar, 0);
    Shoal__SavedTable *saved;
    shoal_code code = shoal_proto_unpack(&shoal__saved_table__descriptor, packed.data,
                                         packed.size_bytes, &self->arena, (void *)&saved, error);
    shoal_tensor_release(scalar);
    SHOAL_TRY(code);
    if (saved->spec == nullptr || saved->state == nullptr || strlen(saved->name) != stem_bytes ||
        memcmp(saved->name, layout->name, stem_bytes) != 0) {
        return shoal_fail(error, SHOAL_DATA_LOSS,
                          "corrupt checkpoint: %s does not describe that table", layout->name);
    }

    *is_table = true;
    shoal_tensor *handle;
    SHOAL_TRY(shoal_restore_table(self->env, &self->reader, saved, self->position, &handle, error));
    SHOAL_TRY(add_replacement(self, SHOAL_TABLES_CONTAINER, saved->name, handle, error));
    return mark_table_tensors(self, saved, error);
}

/* Variables. */

/* Reads `slice`, or the whole variable if it is nullptr. If `fill_value` is not nullptr, fills the
 * tensor with that instead. */
static shoal_code produce_value(shard_load *self, const variable_layout *layout,
                                const shoal_tensor_slice *slice, const double *fill_value,
                                shoal_tensor **out, shoal_error *error)
{
    if (fill_value == nullptr) {
        return shoal_checkpoint_reader_read(&self->reader,
                                            (shoal_string){layout->name, strlen(layout->name)},
                                            layout->dtype, &layout->shape, slice, out, error);
    }
    SHOAL_TRY(shoal_tensor_new(layout->dtype, slice != nullptr ? &slice->shape : &layout->shape,
                               out, error));
    if (*fill_value == 0) {
        shoal_tensor_zero(*out);
    } else {
        shoal_fill_elements((*out)->data, layout->dtype, (*out)->count, *fill_value);
    }
    return SHOAL_OK;
}

static shoal_code remove_variable(shard_load *self, const char *name, shoal_error *error)
{
    SHOAL_TRY(add_replacement(self, SHOAL_DEFAULT_CONTAINER, name, nullptr, error));
    return add_replacement(self, SHOAL_PARTS_CONTAINER, name, nullptr, error);
}

/* `is_on_all_shards` is for the step counter of a split variable. */
static shoal_code place_variable(shard_load *self, const variable_layout *layout,
                                 bool is_on_all_shards, const double *fill_value,
                                 shoal_error *error)
{
    shoal_shard_position position = self->position;
    shoal_tensor *value;
    if (shoal_should_split(layout->dtype, &layout->shape, position.count)) {
        int64_t row_count = layout->shape.dims[0];
        shoal_shape marker = shoal_format_marker(row_count, position);
        SHOAL_TRY(shoal_tensor_new(layout->dtype, &marker, &value, error));
        SHOAL_TRY(add_replacement(self, SHOAL_DEFAULT_CONTAINER, layout->name, value, error));
        shoal_tensor_slice slice = shoal_tensor_slice_from_rows(
            &layout->shape, shoal_get_first_row(row_count, position.index, position.count),
            shoal_get_part_shape(&layout->shape, position).dims[0]);
        SHOAL_TRY(produce_value(self, layout, &slice, fill_value, &value, error));
        return add_replacement(self, SHOAL_PARTS_CONTAINER, layout->name, value, error);
    }
    if (!is_on_all_shards && shoal_get_home_shard(layout->name, position.count) != position.index) {
        return remove_variable(self, layout->name, error);
    }
    SHOAL_TRY(produce_value(self, layout, nullptr, fill_value, &value, error));
    SHOAL_TRY(add_replacement(self, SHOAL_DEFAULT_CONTAINER, layout->name, value, error));
    return add_replacement(self, SHOAL_PARTS_CONTAINER, layout->name, nullptr, error);
}

/* Sets `*value` to a snapshot of a variable of this server, or to nullptr. */
static shoal_code read_current_value(const shard_load *self, const char *container,
                                     const char *name, shoal_tensor **value, shoal_error *error)
{
    shoal_tensor *handle;
    SHOAL_TRY(shoal_variable_open(self->env->variables,
                                  &(shoal_variable_spec){.container = container, .name = name},
                                  &handle, error));
    if (shoal_variable_read(shoal_variable_from_handle(handle), value, nullptr) != SHOAL_OK) {
        *value = nullptr;
    }
    shoal_tensor_release(handle);
    return SHOAL_OK;
}

/* Returns a slot that was created after the checkpoint to its initial value. It is not removed if
 * that can be avoided, since clients assume that a slot they have seen still exists. */
static shoal_code reset_slot(shard_load *self, const variable_layout *owner,
                             shoal_optimizer_slot slot, const char *name, shoal_error *error)
{
    shoal_tensor *value;
    SHOAL_TRY(read_current_value(self, SHOAL_DEFAULT_CONTAINER, name, &value, error));
    bool exists = value != nullptr;
    shoal_tensor_release(value);
    if (!exists) {
        return SHOAL_OK;
    }
    double fill_value = 0;
    if (slot == SHOAL_SLOT_ACCUMULATOR) {
        SHOAL_TRY(read_current_value(self, SHOAL_INITIAL_VALUES_CONTAINER, name, &value, error));
        bool is_known = value != nullptr && value->dtype == SHOAL_FLOAT64 && value->count == 1;
        fill_value = is_known ? shoal_tensor_get_real(value, 0) : 0;
        shoal_tensor_release(value);
        if (!is_known) {
            return remove_variable(self, name, error);
        }
    }
    bool is_counter = slot == SHOAL_SLOT_STEP_COUNT;
    const variable_layout layout = {name, is_counter ? SHOAL_INT64 : owner->dtype,
                                    is_counter ? *SHOAL_SCALAR : owner->shape};
    return place_variable(self, &layout,
                          shoal_should_split(owner->dtype, &owner->shape, self->position.count),
                          &fill_value, error);
}

static shoal_code reset_unsaved_slots(shard_load *self, const variable_layout *owner,
                                      shoal_error *error)
{
    const char *stem = shoal_append_suffix(&self->arena, owner->name, "/");
    for (shoal_optimizer_slot slot = 0; slot < SHOAL_SLOT_END; slot++) {
        const char *name = stem != nullptr
                               ? shoal_append_suffix(&self->arena, stem, shoal_slot_suffixes[slot])
                               : nullptr;
        if (name == nullptr) {
            return shoal_fail_memory(error, "a variable's name");
        }
        if (find_record(self, name, strlen(name)) == nullptr) {
            SHOAL_TRY(reset_slot(self, owner, slot, name, error));
        }
    }
    return SHOAL_OK;
}

static shoal_code load_variable(shard_load *self, const variable_layout *layout, shoal_error *error)
{
    size_t owner_bytes;
    shoal_optimizer_slot slot = shoal_parse_slot_name(layout->name, &owner_bytes);
    const shoal_sstable_record *record =
        slot == SHOAL_SLOT_STEP_COUNT ? find_record(self, layout->name, owner_bytes) : nullptr;
    bool is_on_all_shards = false;
    if (record != nullptr) {
        variable_layout owner;
        SHOAL_TRY(describe_record(self, record, &owner, error));
        is_on_all_shards = shoal_should_split(owner.dtype, &owner.shape, self->position.count);
    }
    SHOAL_TRY(place_variable(self, layout, is_on_all_shards, nullptr, error));
    bool has_slots = slot == SHOAL_SLOT_END &&
                     (layout->dtype == SHOAL_FLOAT32 || layout->dtype == SHOAL_FLOAT64);
    return has_slots ? reset_unsaved_slots(self, layout, error) : SHOAL_OK;
}

/* Loading. */

/* Loads the tables, or else the tensors that belong to no table. */
static shoal_code load_records(shard_load *self, bool loads_tables, shoal_error *error)
{
    const shoal_sstable *table = &self->reader.index.table;
    for (size_t i = 0; i < table->count; i++) {
        shoal_sstable_bytes key = table->records[i].key;
        /* Skips the header, slices, and TensorFlow's metadata. */
        if (key.len == 0 || key.data[0] == '_' || memchr(key.data, '\0', key.len) != nullptr ||
            self->is_table_tensor[i]) {
            continue;
        }
        variable_layout layout;
        SHOAL_TRY(describe_record(self, &table->records[i], &layout, error));
        if (loads_tables) {
            SHOAL_TRY(load_table(self, &layout, &self->is_table_tensor[i], error));
        } else if (layout.dtype != SHOAL_VARIANT) {
            SHOAL_TRY(load_variable(self, &layout, error));
        }
        shoal_proto_arena_clear(&self->arena);
    }
    return SHOAL_OK;
}

static int compare_replacements(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t)((const replacement *)left)->variable;
    uintptr_t b = (uintptr_t)((const replacement *)right)->variable;
    return (a > b) - (a < b);
}

static shoal_code load_all(shard_load *self, shoal_tensor **handle, shoal_error *error)
{
    self->is_table_tensor = calloc(self->reader.index.table.count, sizeof *self->is_table_tensor);
    loaded_shard *loaded = self->loaded = calloc(1, sizeof *loaded);
    if (loaded != nullptr) {
        loaded->resource =
            (shoal_resource){.object = {.reference_count = 1, .destroy = destroy_loaded_shard},
                             .device = "",
                             .container = "",
                             .name = "loaded checkpoint"};
    }
    if (loaded == nullptr || self->is_table_tensor == nullptr) {
        return shoal_fail_memory(error, "a restore");
    }
    SHOAL_TRY(load_records(self, true, error));
    SHOAL_TRY(load_records(self, false, error));
    if (loaded->count > 0) {
        qsort(loaded->replacements, loaded->count, sizeof *loaded->replacements,
              compare_replacements);
    }
    return shoal_tensor_new_handle(&loaded->resource, handle, error);
}

shoal_code shoal_load_shard(const shoal_kernel_env *env, const char *prefix,
                            shoal_shard_position position, shoal_tensor **handle,
                            shoal_error *error)
{
    shard_load self = {.env = env, .position = position};
    SHOAL_TRY(shoal_checkpoint_reader_open(env->directories, prefix, &self.reader, error));
    shoal_code code = load_all(&self, handle, error);
    shoal_object_release(self.loaded != nullptr ? &self.loaded->resource.object : nullptr);
    free(self.is_table_tensor);
    shoal_proto_arena_clear(&self.arena);
    shoal_checkpoint_reader_close(&self.reader);
    return code;
}

/* Installing. */

shoal_code shoal_install_shard(const shoal_kernel_env *env, const shoal_tensor *handle,
                               shoal_error *error)
{
    shoal_resource *resource = shoal_tensor_get_resource(handle);
    loaded_shard *loaded = resource != nullptr && resource->object.destroy == destroy_loaded_shard
                               ? SHOAL_CONTAINER_OF(resource, loaded_shard, resource)
                               : nullptr;
    if (loaded == nullptr || atomic_exchange(&loaded->is_installed, true)) {
        return shoal_fail(error, SHOAL_ABORTED,
                          "the loaded checkpoint was lost, or is already installed");
    }
    replacement *replacements = loaded->replacements;
    for (size_t i = 0; i < loaded->count; i++) {
        pthread_rwlock_wrlock(&replacements[i].variable->lock);
    }
    shoal_commit commit;
    bool is_recorded =
        loaded->count > 0 &&
        shoal_commit_begin(&commit, &replacements[0].variable->replicable, env->origin);
    for (size_t i = 0; i < loaded->count; i++) {
        /* The previous values are released with the handle. */
        replacements[i].value =
            shoal_variable_exchange(replacements[i].variable, replacements[i].value);
        if (is_recorded) {
            shoal_variable_add_value(&commit, replacements[i].variable);
        }
    }
    if (is_recorded) {
        shoal_commit_end(&commit);
    }
    for (size_t i = 0; i < loaded->count; i++) {
        pthread_rwlock_unlock(&replacements[i].variable->lock);
    }
    return SHOAL_OK;
}
