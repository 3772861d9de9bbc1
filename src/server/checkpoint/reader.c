#include "server/checkpoint/reader.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/varint.h"
#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/checksum.h"

/* Limits the saved slices that one restored tensor is read from, since the overlap check is
 * quadratic. */
constexpr size_t SLICES_MAX = 16384;

static shoal_code fail_corrupt(shoal_error *error, const char *reason)
{
    return shoal_fail(error, SHOAL_DATA_LOSS, "corrupt checkpoint: %s", reason);
}

static void close_shard(shoal_open_data_file *shard)
{
    if (shard->is_open) {
        close(shard->file.fd);
        shard->is_open = false;
    }
}

/* Sets `*out` to the open data file of `entry`. Checks that the entry lies within the file, and
 * that its size matches `shape`. */
static shoal_code open_entry_file(shoal_checkpoint_reader *reader, const shoal_index_entry *entry,
                                  const shoal_shape *shape, const shoal_input_file **out,
                                  shoal_error *error)
{
    shoal_open_data_file *shard = &reader->shards[entry->shard_id % SHOAL_READER_FILE_CACHE_SIZE];
    if (!shard->is_open || shard->number != entry->shard_id) {
        close_shard(shard);
        shoal_file_name name =
            shoal_format_data_name(reader->prefix, entry->shard_id, reader->index.shard_count);
        SHOAL_TRY(shoal_input_open(reader->allowlist, name.text, &shard->file, error));
        shard->is_open = true;
        shard->number = entry->shard_id;
    }

    size_t size_bytes = (size_t)entry->size;
    if ((size_t)entry->offset + size_bytes > shard->file.size_bytes) {
        return fail_corrupt(error, "a data file is truncated");
    }
    size_t count = shoal_shape_multiply_dims(shape, 0, shape->rank);
    size_t element_bytes = shoal_element_size((shoal_dtype)entry->dtype);
    bool matches_shape =
        shoal_dtype_is_object((shoal_dtype)entry->dtype)
            ? count <= size_bytes
            : size_bytes % element_bytes == 0 && size_bytes / element_bytes == count;
    if (!matches_shape) {
        return fail_corrupt(error, "a tensor's size does not match its shape");
    }
    *out = &shard->file;
    return SHOAL_OK;
}

/* Decodes `stored` into `tensor`, and sets `*crc`. The checksum covers the lengths as fixed-width
 * integers, not in their stored varint form. */
static shoal_code decode_strings(const shoal_buffer *stored, shoal_tensor *tensor, uint32_t *crc,
                                 shoal_error *error)
{
    const uint8_t *end = stored->data + stored->size_bytes;
    const uint8_t *bytes = stored->data;
    uint64_t length;
    *crc = 0;
    for (size_t i = 0; i < tensor->count; i++) {
        if (!shoal_varint_read(&bytes, end, &length)) {
            return fail_corrupt(error, "a string's length is malformed");
        }
        *crc = shoal_crc_extend_length(*crc, length);
    }
    if ((size_t)(end - bytes) < sizeof *crc || !shoal_crc_matches(shoal_crc_mask(*crc), bytes)) {
        return fail_corrupt(error, "the checksum of the string lengths does not match");
    }
    *crc = shoal_crc_extend(*crc, bytes, (size_t)(end - bytes));
    bytes += sizeof *crc;

    const uint8_t *lengths = stored->data;
    for (size_t i = 0; i < tensor->count; i++, bytes += length) {
        shoal_varint_read(&lengths, end, &length);
        if (length > (size_t)(end - bytes)) {
            return fail_corrupt(error, "a string length exceeds the stored size of its tensor");
        }
        SHOAL_TRY(shoal_tensor_set_string(tensor, i, bytes, length, error));
    }
    return SHOAL_OK;
}

/* As decode_strings, for the format that append_variant() in data_file.c describes. */
static shoal_code decode_variants(const shoal_buffer *stored, shoal_tensor *tensor, uint32_t *crc,
                                  shoal_error *error)
{
    const uint8_t *end = stored->data + stored->size_bytes;
    const uint8_t *bytes = stored->data;
    *crc = 0;
    for (size_t i = 0; i < tensor->count; i++) {
        uint64_t length;
        if (!shoal_varint_read(&bytes, end, &length) || length > (size_t)(end - bytes) ||
            (size_t)(end - bytes) - length < sizeof *crc) {
            return fail_corrupt(error, "a variant's length exceeds the stored size of its tensor");
        }
        SHOAL_TRY(shoal_tensor_set_string(tensor, i, bytes, length, error));
        *crc = shoal_crc_extend(*crc, &length, sizeof length);
        *crc = shoal_crc_extend(*crc, bytes, length + sizeof *crc);
        bytes += length + sizeof *crc;
    }
    return SHOAL_OK;
}

static shoal_code check_crc(const shoal_index_entry *entry, uint32_t crc, shoal_error *error)
{
    return shoal_crc_matches(shoal_crc_mask(crc), &entry->crc32c)
               ? SHOAL_OK
               : fail_corrupt(error, "the tensor's checksum does not match");
}

static shoal_code read_numbers(const shoal_input_file *file, const shoal_index_entry *entry,
                               void *data, shoal_error *error)
{
    uint32_t crc;
    SHOAL_TRY(shoal_input_read(file, entry->offset, data, entry->size, &crc, error));
    return check_crc(entry, crc, error);
}

static shoal_code read_objects(const shoal_input_file *file, const shoal_index_entry *entry,
                               shoal_tensor *tensor, shoal_error *error)
{
    shoal_buffer *stored;
    uint32_t crc;
    SHOAL_TRY(shoal_buffer_new(entry->size, &stored, error));
    shoal_code code = shoal_input_read(file, entry->offset, stored->data, entry->size, &crc, error);
    if (code == SHOAL_OK) {
        code = tensor->dtype == SHOAL_VARIANT ? decode_variants(stored, tensor, &crc, error)
                                              : decode_strings(stored, tensor, &crc, error);
    }
    shoal_buffer_release(stored);
    return code == SHOAL_OK ? check_crc(entry, crc, error) : code;
}

/* `*out` may be set even on failure. */
static shoal_code read_tensor(shoal_checkpoint_reader *reader, const shoal_index_entry *entry,
                              const shoal_shape *shape, shoal_tensor **out, shoal_error *error)
{
    const shoal_input_file *file;
    SHOAL_TRY(open_entry_file(reader, entry, shape, &file, error));
    SHOAL_TRY(shoal_tensor_new((shoal_dtype)entry->dtype, shape, out, error));
    return shoal_dtype_is_object((*out)->dtype) ? read_objects(file, entry, *out, error)
                                                : read_numbers(file, entry, (*out)->data, error);
}

/* Copies the intersection of the slices `stored` and `requested` to `target`, which holds the
 * elements of `requested`. */
static shoal_code read_part(shoal_checkpoint_reader *reader, const shoal_index_entry *entry,
                            const shoal_tensor_slice *stored, shoal_tensor *target,
                            const shoal_tensor_slice *requested, shoal_error *error)
{
    size_t first;
    if (!shoal_dtype_is_object(target->dtype) &&
        shoal_tensor_slice_is_contiguous(stored, requested, &first)) {
        const shoal_input_file *file;
        SHOAL_TRY(open_entry_file(reader, entry, &stored->shape, &file, error));
        char *destination = (char *)target->data + first * shoal_element_size(target->dtype);
        return read_numbers(file, entry, destination, error);
    }

    /* The checksum covers the entire stored slice, so all of it must be read. */
    shoal_tensor *source = nullptr;
    shoal_code code = read_tensor(reader, entry, &stored->shape, &source, error);
    if (code == SHOAL_OK) {
        shoal_tensor_slice_copy(source, stored, target, requested);
    }
    shoal_tensor_release(source);
    return code;
}

static shoal_code find_slice(shoal_checkpoint_reader *reader, shoal_string name, shoal_dtype dtype,
                             const shoal_tensor_slice *slice, shoal_index_entry **out,
                             shoal_error *error)
{
    shoal_sstable_bytes key;
    SHOAL_TRY(shoal_tensor_slice_encode_key(slice, name, &key, error));
    const shoal_sstable_record *record = shoal_sstable_find(&reader->index.table, key);
    free(key.data);
    if (record == nullptr) {
        return fail_corrupt(error, "a listed slice has no index entry");
    }
    shoal_shape shape;
    SHOAL_TRY(shoal_index_unpack(&reader->index, record, &reader->arena, out, &shape, error));
    if ((*out)->dtype != (int32_t)dtype || !shoal_shape_equal(&shape, &slice->shape)) {
        return fail_corrupt(error, "a slice's entry does not match its listed type and shape");
    }
    return SHOAL_OK;
}

/* Stores in `selected` the slices of `entry` that intersect `requested`, and checks that they cover
 * each of its elements exactly once. */
static shoal_code select_slices(const shoal_index_entry *entry, const shoal_shape *full_shape,
                                const shoal_tensor_slice *requested, shoal_tensor_slice *selected,
                                size_t *count, shoal_error *error)
{
    size_t missing_count = shoal_shape_multiply_dims(&requested->shape, 0, full_shape->rank);
    for (size_t i = 0; i < entry->n_slices; i++) {
        shoal_tensor_slice slice;
        shoal_tensor_slice intersection;
        if (!shoal_tensor_slice_from_proto(entry->slices[i], full_shape, &slice)) {
            return fail_corrupt(error, "a slice is out of bounds for its tensor");
        }
        if (!shoal_tensor_slice_intersect(&slice, requested, &intersection)) {
            continue;
        }
        if (*count == SLICES_MAX) {
            return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                              "the requested range exceeds the limit of %zu saved slices",
                              SLICES_MAX);
        }
        missing_count -= shoal_shape_multiply_dims(&intersection.shape, 0, full_shape->rank);
        for (size_t j = 0; j < *count; j++) {
            if (shoal_tensor_slice_intersect(&slice, &selected[j], &intersection)) {
                return fail_corrupt(error, "two slices overlap");
            }
        }
        selected[(*count)++] = slice;
    }
    if (missing_count > 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the saved slices do not cover %zu of the requested elements",
                          missing_count);
    }
    return SHOAL_OK;
}

static shoal_code assemble_from_slices(shoal_checkpoint_reader *reader, shoal_string name,
                                       const shoal_index_entry *entry,
                                       const shoal_shape *full_shape,
                                       const shoal_tensor_slice *requested, shoal_tensor **out,
                                       shoal_error *error)
{
    shoal_tensor_slice *selected = calloc(shoal_min(entry->n_slices, SLICES_MAX), sizeof *selected);
    if (selected == nullptr) {
        return shoal_fail_memory(error, "a list of slices");
    }
    size_t count = 0;
    shoal_code code = select_slices(entry, full_shape, requested, selected, &count, error);
    if (code == SHOAL_OK) {
        code = shoal_tensor_new((shoal_dtype)entry->dtype, &requested->shape, out, error);
    }
    for (size_t i = 0; i < count && code == SHOAL_OK; i++) {
        shoal_index_entry *part;
        code = find_slice(reader, name, (*out)->dtype, &selected[i], &part, error);
        if (code == SHOAL_OK) {
            code = read_part(reader, part, &selected[i], *out, requested, error);
        }
    }
    free(selected);
    return code;
}

static shoal_code find_tensor(shoal_checkpoint_reader *reader, shoal_string name, shoal_dtype dtype,
                              shoal_index_entry **out, shoal_shape *shape, shoal_error *error)
{
    if (shoal_element_size(dtype) == 0 || dtype == SHOAL_RESOURCE) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED,
                          "restoring dtype %d requires --engine tensorflow", dtype);
    }
    shoal_sstable_bytes key = {.data = (uint8_t *)name.data, .len = name.size_bytes};
    const shoal_sstable_record *record =
        key.len > 0 ? shoal_sstable_find(&reader->index.table, key) : nullptr;
    if (record == nullptr) {
        return shoal_fail(error, SHOAL_NOT_FOUND, "Key %s not found in checkpoint", name.data);
    }
    SHOAL_TRY(shoal_index_unpack(&reader->index, record, &reader->arena, out, shape, error));
    if ((*out)->dtype != (int32_t)dtype) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "saved type %s does not match requested type %s",
                          shoal_dtype_name((shoal_dtype)(*out)->dtype), shoal_dtype_name(dtype));
    }
    return SHOAL_OK;
}

/* Reads `requested` of the tensor, or all of it if `requested` is nullptr. */
static shoal_code restore_tensor(shoal_checkpoint_reader *reader, shoal_string name,
                                 shoal_dtype dtype, const shoal_shape *full_shape,
                                 const shoal_tensor_slice *requested, shoal_tensor **out,
                                 shoal_error *error)
{
    shoal_index_entry *entry;
    shoal_tensor_slice full_slice = {};
    SHOAL_TRY(find_tensor(reader, name, dtype, &entry, &full_slice.shape, error));
    if (requested == nullptr) {
        requested = &full_slice;
    } else if (!shoal_shape_equal(full_shape, &full_slice.shape)) {
        return shoal_fail(
            error, SHOAL_INVALID_ARGUMENT, "saved shape %s does not match requested shape %s",
            shoal_shape_format(&full_slice.shape).text, shoal_shape_format(full_shape).text);
    }

    if (entry->n_slices > 0) {
        return assemble_from_slices(reader, name, entry, &full_slice.shape, requested, out, error);
    }
    if (shoal_shape_equal(&requested->shape, &full_slice.shape)) {
        return read_tensor(reader, entry, &full_slice.shape, out, error);
    }
    SHOAL_TRY(shoal_tensor_new(dtype, &requested->shape, out, error));
    return read_part(reader, entry, &full_slice, *out, requested, error);
}

shoal_code shoal_checkpoint_reader_open(const shoal_path_allowlist *allowlist, const char *prefix,
                                        shoal_checkpoint_reader *out, shoal_error *error)
{
    *out = (shoal_checkpoint_reader){.allowlist = allowlist, .prefix = prefix};
    return shoal_index_read(allowlist, prefix, &out->index, error);
}

void shoal_checkpoint_reader_close(shoal_checkpoint_reader *reader)
{
    for (int32_t i = 0; i < SHOAL_READER_FILE_CACHE_SIZE; i++) {
        close_shard(&reader->shards[i]);
    }
    shoal_index_clear(&reader->index);
}

shoal_code shoal_checkpoint_reader_read(shoal_checkpoint_reader *reader, shoal_string name,
                                        shoal_dtype dtype, const shoal_shape *full_shape,
                                        const shoal_tensor_slice *slice, shoal_tensor **out,
                                        shoal_error *error)
{
    shoal_tensor *tensor = nullptr;
    shoal_code code = restore_tensor(reader, name, dtype, full_shape, slice, &tensor, error);
    shoal_proto_arena_clear(&reader->arena);
    if (code != SHOAL_OK) {
        shoal_tensor_release(tensor);
        shoal_error_prefix(error, "cannot restore \"%s\" from %s", name.data, reader->prefix);
        return code;
    }
    *out = tensor;
    return SHOAL_OK;
}

shoal_code shoal_checkpoint_restore(const shoal_path_allowlist *allowlist, const char *prefix,
                                    const shoal_tensor *names, const shoal_tensor *slices,
                                    const shoal_dtype *dtypes, shoal_tensor **tensors,
                                    shoal_error *error)
{
    shoal_checkpoint_reader reader;
    SHOAL_TRY(shoal_checkpoint_reader_open(allowlist, prefix, &reader, error));
    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < names->count && code == SHOAL_OK; i++) {
        shoal_string name = shoal_tensor_get_string(names, i);
        shoal_string slice_text = shoal_tensor_get_string(slices, i);
        bool is_sliced = slice_text.size_bytes > 0;
        shoal_shape full_shape;
        shoal_tensor_slice slice;
        code =
            is_sliced ? shoal_tensor_slice_parse(slice_text, &full_shape, &slice, error) : SHOAL_OK;
        if (code == SHOAL_OK) {
            code = shoal_checkpoint_reader_read(&reader, name, dtypes[i],
                                                is_sliced ? &full_shape : nullptr,
                                                is_sliced ? &slice : nullptr, &tensors[i], error);
        } else {
            shoal_error_prefix(error, "cannot restore \"%s\" from %s", name.data, prefix);
        }
    }
    shoal_checkpoint_reader_close(&reader);
    return code;
}
