/* Combines the manifests of all shards into one checkpoint. A further data file, after those of the
 * shards, holds each table's SavedTable, the optimizer state of shards that no step had reached,
 * and split variables of the types that TensorFlow cannot read in slices. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/array.h"
#include "rpc/codec/tensor_codec.h"
#include "server/checkpoint/checksum.h"
#include "server/checkpoint/cluster.h"
#include "server/checkpoint/data_file.h"
#include "server/checkpoint/table_tensors.h"
#include "server/tables/initializer.h"

typedef struct listed_slice {
    const char *name;
    bool is_distributed;
    uint32_t shard;  /* Whose rows it holds. */
    size_t sequence; /* Orders the slices of one shard. */
    shoal_shape shape;
    shoal_index_entry entry;
} listed_slice;

typedef struct assembly {
    const shoal_checkpoint_directory *directory;
    shoal_file_name prefix;
    uint32_t shard_count;
    Shoal__ShardManifest *manifests[SHOAL_SHARD_COUNT_MAX];
    listed_slice *slices;
    size_t slice_count;
    size_t slice_capacity;
    shoal_data_file file; /* Its arena also holds the manifests and names. */
    shoal_index_builder index;
} assembly;

static shoal_code fail_malformed(shoal_error *error)
{
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a shard's manifest is malformed");
}

static shoal_code fail_incomplete(const char *name, uint32_t count, uint32_t shard_count,
                                  shoal_error *error)
{
    return shoal_fail(error, SHOAL_ABORTED,
                      "%s exists on only %u of %u shards: it is still being created, or must be "
                      "created again after a reset",
                      name, count, shard_count);
}

static shoal_file_name get_data_name(const assembly *self, uint32_t shard)
{
    return shoal_format_data_name(self->prefix.text, (int32_t)shard,
                                  (int32_t)self->shard_count + 1);
}

/* Adds `slice`, whose `shape` and `sequence` it sets. */
static shoal_code list_slice(assembly *self, listed_slice slice, shoal_error *error)
{
    size_t element_count;
    slice.sequence = self->slice_count;
    SHOAL_TRY(shoal_shape_decode(slice.entry.shape, &slice.shape, error));
    SHOAL_TRY(shoal_shape_count_elements(&slice.shape, &element_count, error));
    if (!SHOAL_ARRAY_RESERVE(self->slices, self->slice_capacity, self->slice_count + 1)) {
        return shoal_fail_memory(error, "an index");
    }
    self->slices[self->slice_count++] = slice;
    return SHOAL_OK;
}

static shoal_code read_manifest(assembly *self, uint32_t shard, shoal_string packed,
                                shoal_error *error)
{
    SHOAL_TRY(shoal_proto_unpack(&shoal__shard_manifest__descriptor, packed.data, packed.size_bytes,
                                 &self->file.messages.arena, (void *)&self->manifests[shard],
                                 error));
    const Shoal__ShardManifest *manifest = self->manifests[shard];
    /* Only a temporary file of this save may be renamed. */
    const char *base_name = strrchr(self->prefix.text, '/') + 1;
    size_t length = strlen(base_name);
    if (strncmp(manifest->data_file, base_name, length) != 0 ||
        strncmp(manifest->data_file + length, ".tempstate", strlen(".tempstate")) != 0 ||
        strchr(manifest->data_file, '/') != nullptr) {
        return fail_malformed(error);
    }
    for (size_t i = 0; i < manifest->n_tables; i++) {
        if (manifest->tables[i]->spec == nullptr || manifest->tables[i]->state == nullptr) {
            return fail_malformed(error);
        }
        SHOAL_TRY(shoal_table_spec_check(manifest->tables[i]->spec, error));
    }
    for (size_t i = 0; i < manifest->n_slices; i++) {
        const Shoal__SavedSlice *saved = manifest->slices[i];
        if (saved->entry == nullptr || saved->name[0] == '\0') {
            return fail_malformed(error);
        }
        saved->entry->shard_id = (int32_t)shard;
        SHOAL_TRY(list_slice(self,
                             (listed_slice){.name = saved->name,
                                            .is_distributed = saved->is_distributed,
                                            .shard = shard,
                                            .entry = *saved->entry},
                             error));
    }
    return SHOAL_OK;
}

/* Tables. */

/* Writes `tensor` to the assembly's own data file, as `slice`. */
static shoal_code write_tensor(assembly *self, listed_slice slice, const shoal_tensor *tensor,
                               shoal_error *error)
{
    if (slice.name == nullptr) {
        return shoal_fail_memory(error, "an index");
    }
    SHOAL_TRY(shoal_data_file_append(&self->file, tensor, &slice.entry, error));
    slice.entry.shard_id = (int32_t)self->shard_count;
    return list_slice(self, slice, error);
}

static const Shoal__SavedTable *find_table(const Shoal__ShardManifest *manifest, const char *name)
{
    for (size_t i = 0; i < manifest->n_tables; i++) {
        if (strcmp(manifest->tables[i]->name, name) == 0) {
            return manifest->tables[i];
        }
    }
    return nullptr;
}

/* Adds initial values for the columns that `table` has and its shard lacks, beside `keys`. */
static shoal_code fill_missing_slots(assembly *self, const Shoal__SavedTable *table,
                                     listed_slice keys, shoal_error *error)
{
    const Shoal__TableState *own_state =
        find_table(self->manifests[keys.shard], table->name)->state;
    shoal_row_format own = shoal_table_get_format(table->spec, own_state, SHOAL_STORE_ROWS);
    shoal_row_format merged = shoal_table_get_format(table->spec, table->state, SHOAL_STORE_ROWS);
    for (shoal_column_id id = SHOAL_COLUMN_ACCUMULATOR; id < SHOAL_COLUMN_END; id++) {
        if (own.cell_bytes[id] == merged.cell_bytes[id]) {
            continue;
        }
        shoal_tensor layout =
            shoal_describe_column(table->spec, id, (size_t)keys.shape.dims[0], nullptr);
        shoal_tensor *values;
        SHOAL_TRY(shoal_tensor_new(layout.dtype, &layout.shape, &values, error));
        shoal_fill_elements(values->data, values->dtype, values->count,
                            id == SHOAL_COLUMN_ACCUMULATOR ? table->state->initial_accumulator : 0);
        keys.name = shoal_append_suffix(&self->file.messages.arena, table->name,
                                        shoal_get_column_suffix(SHOAL_STORE_ROWS, id));
        shoal_code code = write_tensor(self, keys, values, error);
        shoal_tensor_release(values);
        SHOAL_TRY(code);
    }
    return SHOAL_OK;
}

/* Lists the lengths of the slices of a store's keys. */
static shoal_code collect_store(assembly *self, const Shoal__SavedTable *table,
                                shoal_store_id store, uint64_t **lengths, size_t *length_count,
                                shoal_error *error)
{
    shoal_proto_arena *arena = &self->file.messages.arena;
    size_t slice_count = self->slice_count;
    const char *name =
        shoal_append_suffix(arena, table->name, shoal_get_column_suffix(store, SHOAL_COLUMN_KEY));
    *lengths = shoal_proto_arena_allocate(arena, (slice_count + 1) * sizeof **lengths);
    *length_count = 0;
    if (name == nullptr || *lengths == nullptr) {
        return shoal_fail_memory(error, "an index");
    }
    for (size_t i = 0; i < slice_count; i++) {
        const listed_slice *keys = &self->slices[i];
        if (keys->is_distributed && keys->shape.rank == 1 && strcmp(keys->name, name) == 0) {
            (*lengths)[*length_count] = (uint64_t)keys->shape.dims[0];
            *length_count += keys->shape.dims[0] > 0;
            if (store == SHOAL_STORE_ROWS) {
                SHOAL_TRY(fill_missing_slots(self, table, *keys, error));
            }
        }
    }
    return SHOAL_OK;
}

/* Returns the union of the optimizer state of all shards. Fails if one lacks the table. */
static shoal_code merge_states(const assembly *self, const char *name, Shoal__TableState *merged,
                               shoal_error *error)
{
    uint32_t found_count = 0;
    for (uint32_t shard = 0; shard < self->shard_count; shard++) {
        const Shoal__SavedTable *table = find_table(self->manifests[shard], name);
        if (table == nullptr) {
            continue;
        }
        found_count++;
        if (table->state->has_adagrad) {
            merged->has_adagrad = true;
            merged->initial_accumulator = table->state->initial_accumulator;
        }
        merged->has_adam |= table->state->has_adam;
        merged->adam_step_count = shoal_max(merged->adam_step_count, table->state->adam_step_count);
    }
    return found_count == self->shard_count
               ? SHOAL_OK
               : fail_incomplete(name, found_count, self->shard_count, error);
}

static shoal_code add_table(assembly *self, Shoal__SavedTable table, shoal_error *error)
{
    shoal_proto_arena *arena = &self->file.messages.arena;
    Shoal__TableState state = SHOAL__TABLE_STATE__INIT;
    table.state = &state;
    SHOAL_TRY(merge_states(self, table.name, &state, error));
    SHOAL_TRY(collect_store(self, &table, SHOAL_STORE_ROWS, &table.row_counts, &table.n_row_counts,
                            error));
    SHOAL_TRY(collect_store(self, &table, SHOAL_STORE_CANDIDATES, &table.candidate_counts,
                            &table.n_candidate_counts, error));

    uint8_t *packed =
        shoal_proto_arena_allocate(arena, shoal__saved_table__get_packed_size(&table));
    if (packed == nullptr) {
        return shoal_fail_memory(error, "an index");
    }
    shoal_tensor *scalar;
    SHOAL_TRY(shoal_tensor_new(SHOAL_STRING, SHOAL_SCALAR, &scalar, error));
    shoal_code code =
        shoal_tensor_set_string(scalar, 0, packed, shoal__saved_table__pack(&table, packed), error);
    if (code == SHOAL_OK) {
        code = write_tensor(self,
                            (listed_slice){.name = shoal_append_suffix(arena, table.name,
                                                                       SHOAL_SAVED_TABLE_SUFFIX)},
                            scalar, error);
    }
    shoal_tensor_release(scalar);
    return code;
}

static shoal_code add_tables(assembly *self, shoal_error *error)
{
    for (uint32_t shard = 0; shard < self->shard_count; shard++) {
        const Shoal__ShardManifest *manifest = self->manifests[shard];
        for (size_t i = 0; i < manifest->n_tables; i++) {
            /* Adding a table that the first shard lacks fails. */
            if (shard == 0 ||
                find_table(self->manifests[0], manifest->tables[i]->name) == nullptr) {
                SHOAL_TRY(add_table(self, *manifest->tables[i], error));
            }
        }
    }
    return SHOAL_OK;
}

/* The index. */

static int compare_slices(const void *left, const void *right)
{
    const listed_slice *a = left;
    const listed_slice *b = right;
    int order = strcmp(a->name, b->name);
    if (order == 0) {
        order = (a->shard > b->shard) - (a->shard < b->shard);
    }
    return order != 0 ? order : (a->sequence > b->sequence) - (a->sequence < b->sequence);
}

/* Checks that `slices` are the rows of one tensor, and returns its shape. */
static shoal_code get_full_shape(const assembly *self, const listed_slice *slices, size_t count,
                                 shoal_shape *out, shoal_error *error)
{
    *out = slices[0].shape;
    uint32_t shard_count = 1;
    for (size_t i = 1; i < count; i++) {
        shard_count += slices[i].shard != slices[i - 1].shard;
        shoal_shape row_shape = slices[i].shape;
        row_shape.dims[0] = out->dims[0];
        if (slices[i].is_distributed != slices[0].is_distributed ||
            (shard_count > 1 && !slices[0].is_distributed) ||
            slices[i].entry.dtype != slices[0].entry.dtype || out->rank == 0 ||
            !shoal_shape_equal(&row_shape, out) ||
            slices[i].shape.dims[0] > INT64_MAX - out->dims[0]) {
            return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                              "cannot save two variables or table columns that are both named %s",
                              slices[0].name);
        }
        out->dims[0] += slices[i].shape.dims[0];
    }
    return slices[0].is_distributed && shard_count < self->shard_count
               ? fail_incomplete(slices[0].name, shard_count, self->shard_count, error)
               : SHOAL_OK;
}

/* Copies `slices` to the assembly's own data file, and describes their concatenation in `*entry`.
 */
static shoal_code concatenate_slices(assembly *self, const listed_slice *slices, size_t count,
                                     shoal_index_entry *entry, shoal_error *error)
{
    *entry = slices[0].entry;
    entry->shard_id = (int32_t)self->shard_count;
    entry->offset = (int64_t)self->file.size_bytes;
    uint32_t crc = 0;
    for (size_t i = 0; i < count; i++) {
        shoal_input_file source;
        SHOAL_TRY(shoal_input_open(self->directory->allowlist,
                                   get_data_name(self, slices[i].shard).text, &source, error));
        shoal_code code = shoal_data_file_copy(&self->file, &source, &slices[i].entry, &crc, error);
        close(source.fd);
        SHOAL_TRY(code);
    }
    entry->size = (int64_t)self->file.size_bytes - entry->offset;
    entry->crc32c = shoal_crc_mask(crc);
    return SHOAL_OK;
}

static shoal_code index_tensor(assembly *self, const listed_slice *slices, size_t count,
                               shoal_error *error)
{
    const shoal_string name = {slices[0].name, strlen(slices[0].name)};
    size_t owner_bytes;
    if (slices[0].shape.rank == 0 &&
        shoal_parse_slot_name(name.data, &owner_bytes) == SHOAL_SLOT_STEP_COUNT) {
        count = 1; /* Each shard of a split variable has a copy. */
    }
    shoal_shape full_shape;
    SHOAL_TRY(get_full_shape(self, slices, count, &full_shape, error));
    if (full_shape.rank == 0 || full_shape.dims[0] == 0) {
        return shoal_index_add_slice(&self->index, name, &full_shape,
                                     &(shoal_tensor_slice){.shape = full_shape}, &slices[0].entry,
                                     error);
    }
    if (count > 1 &&
        !shoal_types_contain(SHOAL_TYPES_SLICEABLE, (shoal_dtype)slices[0].entry.dtype)) {
        shoal_index_entry entry;
        SHOAL_TRY(concatenate_slices(self, slices, count, &entry, error));
        SHOAL_TRY(shoal_shape_encode(&full_shape, &self->file.messages, &entry.shape, error));
        return shoal_index_add_slice(&self->index, name, &full_shape,
                                     &(shoal_tensor_slice){.shape = full_shape}, &entry, error);
    }
    int64_t first_row = 0;
    for (size_t i = 0; i < count; first_row += slices[i++].shape.dims[0]) {
        if (slices[i].shape.dims[0] > 0) {
            shoal_tensor_slice slice =
                shoal_tensor_slice_from_rows(&full_shape, first_row, slices[i].shape.dims[0]);
            SHOAL_TRY(shoal_index_add_slice(&self->index, name, &full_shape, &slice,
                                            &slices[i].entry, error));
        }
    }
    return SHOAL_OK;
}

static shoal_code index_tensors(assembly *self, shoal_error *error)
{
    if (self->slice_count > 0) {
        qsort(self->slices, self->slice_count, sizeof *self->slices, compare_slices);
    }
    for (size_t first = 0, end = 0; first < self->slice_count; first = end) {
        while (end < self->slice_count &&
               strcmp(self->slices[end].name, self->slices[first].name) == 0) {
            end++;
        }
        SHOAL_TRY(index_tensor(self, &self->slices[first], end - first, error));
    }
    return SHOAL_OK;
}

/* The files. */

/* Closes `file`, whose writes have returned `code`, and renames or deletes it. */
static shoal_code finish_file(shoal_output_file *file, shoal_code code, shoal_file_name name,
                              shoal_error *error)
{
    code = shoal_output_close_durably(file, code, error);
    if (code == SHOAL_OK && rename(file->name.text, name.text) != 0) {
        code = shoal_fail_errno(error, errno, "cannot rename %s", file->name.text);
    }
    if (code != SHOAL_OK) {
        unlink(file->name.text);
    }
    return code;
}

static shoal_code rename_data_files(const assembly *self, shoal_error *error)
{
    for (uint32_t shard = 0; shard < self->shard_count; shard++) {
        shoal_file_name source =
            shoal_checkpoint_directory_join(self->directory, self->manifests[shard]->data_file);
        shoal_file_name target = get_data_name(self, shard);
        /* An earlier run of this step may have renamed it. */
        if (rename(source.text, target.text) != 0 && access(target.text, F_OK) != 0) {
            return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                              "cannot rename %s, which shard %u has written; all servers must save "
                              "to a file system that they share",
                              source.text, shard);
        }
    }
    return SHOAL_OK;
}

static shoal_code write_index(assembly *self, shoal_error *error)
{
    shoal_buffer *index;
    size_t size_bytes;
    SHOAL_TRY(shoal_index_build(&self->index, (int32_t)self->shard_count + 1, &index, &size_bytes,
                                error));
    shoal_output_file file;
    shoal_code code = shoal_output_create(self->prefix.text, size_bytes, &file, error);
    if (code == SHOAL_OK) {
        code = shoal_output_write(&file, index->data, size_bytes, nullptr, error);
        code = finish_file(&file, code, shoal_format_index_name(self->prefix.text), error);
    }
    shoal_buffer_release(index);
    return code;
}

static shoal_code assemble_files(assembly *self, const shoal_tensor *manifests, shoal_error *error)
{
    for (uint32_t shard = 0; shard < self->shard_count; shard++) {
        SHOAL_TRY(read_manifest(self, shard, shoal_tensor_get_string(manifests, shard), error));
    }
    SHOAL_TRY(rename_data_files(self, error));
    SHOAL_TRY(shoal_output_create(self->prefix.text, 0, &self->file.output, error));
    shoal_code code = add_tables(self, error);
    if (code == SHOAL_OK) {
        code = index_tensors(self, error);
    }
    SHOAL_TRY(finish_file(&self->file.output, code, get_data_name(self, self->shard_count), error));
    return write_index(self, error);
}

shoal_code shoal_assemble_checkpoint(const shoal_checkpoint_directory *directory, int64_t number,
                                     const shoal_tensor *manifests, shoal_error *error)
{
    if (manifests->count == 0 || manifests->count > SHOAL_SHARD_COUNT_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "got %zu manifests, expected 1 to %u",
                          manifests->count, SHOAL_SHARD_COUNT_MAX);
    }
    assembly self = {.directory = directory,
                     .prefix = shoal_checkpoint_directory_get_prefix(directory, number),
                     .shard_count = (uint32_t)manifests->count};
    shoal_code code = assemble_files(&self, manifests, error);
    shoal_index_builder_clear(&self.index);
    shoal_outgoing_clear(&self.file.messages);
    free(self.slices);
    return code;
}
