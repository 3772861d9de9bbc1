#include "server/checkpoint/index.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "rpc/codec/tensor_codec.h"
#include "server/checkpoint/files.h"

constexpr int32_t FORMAT_VERSION = 1;
constexpr size_t HEADER_BYTES_MAX = 32;

static shoal_code unpack_record(const ProtobufCMessageDescriptor *type,
                                const shoal_sstable_record *record, shoal_proto_arena *arena,
                                void *out, shoal_error *error)
{
    shoal_code code =
        shoal_proto_unpack(type, record->value.data, record->value.len, arena, out, error);
    if (code == SHOAL_INVALID_ARGUMENT) {
        return shoal_fail(error, SHOAL_DATA_LOSS, "corrupt index: cannot parse a record");
    }
    return code;
}

static shoal_code read_header(shoal_index *index, shoal_proto_arena *arena, shoal_error *error)
{
    if (index->table.count == 0 || index->table.records[0].key.len != 0) {
        return shoal_fail(error, SHOAL_DATA_LOSS, "corrupt index: the header record is missing");
    }
    Shoal__Tf__BundleHeaderProto *header;
    SHOAL_TRY(unpack_record(&shoal__tf__bundle_header_proto__descriptor, &index->table.records[0],
                            arena, &header, error));
    if (header->endianness != 0 ||
        (header->version != nullptr && header->version->min_consumer > FORMAT_VERSION)) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED,
                          "the checkpoint is big-endian or requires a format version above %d",
                          FORMAT_VERSION);
    }
    if (header->num_shards < 0 || header->num_shards > SHOAL_SHARDS_MAX + 1) {
        return shoal_fail(error, SHOAL_DATA_LOSS, "corrupt index: invalid num_shards %d",
                          header->num_shards);
    }
    index->shard_count = header->num_shards;
    return SHOAL_OK;
}

static shoal_code load_index(const shoal_input_file *file, shoal_index *index,
                             shoal_proto_arena *arena, shoal_error *error)
{
    if (file->size_bytes > SHOAL_SSTABLE_BYTES_MAX) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "an index of %zu bytes exceeds the limit of %zu", file->size_bytes,
                          SHOAL_SSTABLE_BYTES_MAX);
    }
    uint32_t crc;
    SHOAL_TRY(shoal_buffer_new(file->size_bytes, &index->file, error));
    SHOAL_TRY(shoal_input_read(file, 0, index->file->data, file->size_bytes, &crc, error));
    SHOAL_TRY(shoal_sstable_read(index->file->data, file->size_bytes, &index->table, error));
    return read_header(index, arena, error);
}

shoal_code shoal_index_read(const shoal_path_allowlist *allowlist, const char *prefix,
                            shoal_index *out, shoal_error *error)
{
    shoal_file_name name = shoal_format_index_name(prefix);
    shoal_input_file file = {.fd = -1};
    SHOAL_TRY(shoal_input_open(allowlist, name.text, &file, error));

    shoal_index index = {};
    shoal_proto_arena arena = {};
    shoal_code code = load_index(&file, &index, &arena, error);
    shoal_proto_arena_clear(&arena);
    close(file.fd);
    if (code != SHOAL_OK) {
        shoal_index_clear(&index);
        shoal_error_prefix(error, "%s", name.text);
        return code;
    }
    *out = index;
    return SHOAL_OK;
}

void shoal_index_clear(shoal_index *index)
{
    shoal_sstable_clear(&index->table);
    shoal_buffer_release(index->file);
    index->file = nullptr;
}

shoal_code shoal_index_unpack(const shoal_index *index, const shoal_sstable_record *record,
                              shoal_proto_arena *arena, shoal_index_entry **out, shoal_shape *shape,
                              shoal_error *error)
{
    shoal_index_entry *entry;
    size_t count;
    SHOAL_TRY(
        unpack_record(&shoal__tf__bundle_entry_proto__descriptor, record, arena, &entry, error));
    if (entry->shard_id < 0 || entry->shard_id >= index->shard_count || entry->offset < 0 ||
        entry->size < 0 || shoal_shape_decode(entry->shape, shape, nullptr) != SHOAL_OK ||
        shoal_shape_count_elements(shape, &count, nullptr) != SHOAL_OK) {
        return shoal_fail(error, SHOAL_DATA_LOSS,
                          "corrupt index: an entry has an invalid shard_id, offset, size or shape");
    }
    *out = entry;
    return SHOAL_OK;
}

shoal_code shoal_index_add(shoal_index_builder *builder, shoal_sstable_bytes key,
                           const shoal_index_entry *entry, shoal_error *error)
{
    if (!SHOAL_ARRAY_RESERVE(builder->records, builder->capacity, builder->count + 1)) {
        return shoal_fail_memory(error, "an index");
    }

    uint8_t *bytes = malloc(key.len + shoal__tf__bundle_entry_proto__get_packed_size(entry) + 1);
    if (bytes == nullptr) {
        return shoal_fail_memory(error, "an index");
    }
    uint8_t *value = mempcpy(bytes, key.data, key.len);
    builder->records[builder->count++] = (shoal_sstable_record){
        .key = {.data = bytes, .len = key.len},
        .value = {.data = value, .len = shoal__tf__bundle_entry_proto__pack(entry, value)},
    };
    return SHOAL_OK;
}

/* Adds an entry for the whole tensor that lists `slice`. */
static shoal_code add_slice_listing(shoal_index_builder *builder, shoal_sstable_bytes key,
                                    int32_t dtype, const shoal_shape *full_shape,
                                    const shoal_tensor_slice *slice, shoal_error *error)
{
    shoal_tensor_slice_message message;
    shoal_tensor_slice_to_message(slice, &message);
    Shoal__Tf__TensorSliceProto *listed = &message.proto;

    shoal_index_entry entry = SHOAL__TF__BUNDLE_ENTRY_PROTO__INIT;
    entry.dtype = dtype;
    entry.n_slices = 1;
    entry.slices = &listed;
    shoal_outgoing_message shapes = {};
    shoal_code code = shoal_shape_encode(full_shape, &shapes, &entry.shape, error);
    if (code == SHOAL_OK) {
        code = shoal_index_add(builder, key, &entry, error);
    }
    shoal_outgoing_clear(&shapes);
    return code;
}

shoal_code shoal_index_add_slice(shoal_index_builder *builder, shoal_string name,
                                 const shoal_shape *full_shape, const shoal_tensor_slice *slice,
                                 const shoal_index_entry *entry, shoal_error *error)
{
    shoal_sstable_bytes key = {.data = (uint8_t *)name.data, .len = name.size_bytes};
    if (shoal_shape_equal(&slice->shape, full_shape)) {
        return shoal_index_add(builder, key, entry, error);
    }
    SHOAL_TRY(add_slice_listing(builder, key, entry->dtype, full_shape, slice, error));
    SHOAL_TRY(shoal_tensor_slice_encode_key(slice, name, &key, error));
    shoal_code code = shoal_index_add(builder, key, entry, error);
    free(key.data);
    return code;
}

static bool are_slices_of_same_tensor(const shoal_index_entry *a, const shoal_index_entry *b)
{
    shoal_shape shapes[2];
    return a->n_slices > 0 && b->n_slices > 0 && a->dtype == b->dtype &&
           shoal_shape_decode(a->shape, &shapes[0], nullptr) == SHOAL_OK &&
           shoal_shape_decode(b->shape, &shapes[1], nullptr) == SHOAL_OK &&
           shoal_shape_equal(&shapes[0], &shapes[1]);
}

/* Packs `count` records with equal keys into one entry that lists all their slices. This relies on
 * protobuf's rule that concatenating messages concatenates their repeated fields. `out` must have
 * room for all the records' values. */
static shoal_code merge_slice_entries(const shoal_sstable_record *records, size_t count,
                                      shoal_sstable_bytes *out, shoal_proto_arena *arena,
                                      shoal_error *error)
{
    const ProtobufCMessageDescriptor *type = &shoal__tf__bundle_entry_proto__descriptor;
    shoal_index_entry *first;
    SHOAL_TRY(unpack_record(type, &records[0], arena, &first, error));
    out->len = shoal__tf__bundle_entry_proto__pack(first, out->data);

    for (size_t i = 1; i < count; i++) {
        shoal_index_entry *entry;
        SHOAL_TRY(unpack_record(type, &records[i], arena, &entry, error));
        if (!are_slices_of_same_tensor(first, entry)) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "\"%.*s\" is saved twice, and not as different slices of one tensor",
                              (int)records->key.len - (records->key.data[0] == 0),
                              records->key.data + (records->key.data[0] == 0));
        }
        shoal_index_entry extra_slices = SHOAL__TF__BUNDLE_ENTRY_PROTO__INIT;
        extra_slices.n_slices = entry->n_slices;
        extra_slices.slices = entry->slices;
        out->len += shoal__tf__bundle_entry_proto__pack(&extra_slices, out->data + out->len);
    }
    return SHOAL_OK;
}

/* Appends the builder's sorted records to `table`, and merges records with equal keys. Merged
 * values are stored in `scratch`. */
static shoal_code collect_records(const shoal_index_builder *builder, shoal_sstable *table,
                                  uint8_t *scratch, shoal_error *error)
{
    for (size_t first = 0, end; first < builder->count; first = end) {
        const shoal_sstable_record *record = &builder->records[first];
        end = first + 1;
        while (end < builder->count &&
               shoal_sstable_compare_records(record, &builder->records[end]) == 0) {
            end++;
        }

        shoal_sstable_record *collected = &table->records[table->count++];
        *collected = *record;
        if (end - first > 1) {
            shoal_proto_arena arena = {};
            collected->value.data = scratch;
            shoal_code code =
                merge_slice_entries(record, end - first, &collected->value, &arena, error);
            shoal_proto_arena_clear(&arena);
            SHOAL_TRY(code);
            scratch += collected->value.len;
        }
    }
    return SHOAL_OK;
}

static size_t pack_header(int32_t shard_count, uint8_t out[HEADER_BYTES_MAX])
{
    Shoal__Tf__BundleHeaderProto__Version version = SHOAL__TF__BUNDLE_HEADER_PROTO__VERSION__INIT;
    version.producer = FORMAT_VERSION;
    Shoal__Tf__BundleHeaderProto header = SHOAL__TF__BUNDLE_HEADER_PROTO__INIT;
    header.num_shards = shard_count;
    header.version = &version;
    return shoal__tf__bundle_header_proto__pack(&header, out);
}

shoal_code shoal_index_build(shoal_index_builder *builder, int32_t shard_count, shoal_buffer **out,
                             size_t *size_bytes, shoal_error *error)
{
    if (builder->count > 0) {
        qsort(builder->records, builder->count, sizeof(shoal_sstable_record),
              shoal_sstable_compare_records);
    }
    size_t value_bytes = 0;
    for (size_t i = 0; i < builder->count; i++) {
        value_bytes += builder->records[i].value.len;
    }
    size_t max_count = builder->count + 1;
    shoal_sstable table = {.records =
                               malloc(max_count * sizeof(shoal_sstable_record) + value_bytes)};
    if (table.records == nullptr) {
        return shoal_fail_memory(error, "an index");
    }

    uint8_t header[HEADER_BYTES_MAX];
    table.records[table.count++] = (shoal_sstable_record){
        .key = {.data = header, .len = 0},
        .value = {.data = header, .len = pack_header(shard_count, header)},
    };
    shoal_code code =
        collect_records(builder, &table, (uint8_t *)(table.records + max_count), error);
    if (code == SHOAL_OK) {
        code = shoal_sstable_write(table.records, table.count, out, size_bytes, error);
    }
    shoal_sstable_clear(&table);
    return code;
}

void shoal_index_builder_clear(shoal_index_builder *builder)
{
    for (size_t i = 0; i < builder->count; i++) {
        free(builder->records[i].key.data);
    }
    free(builder->records);
    *builder = (shoal_index_builder){};
}
