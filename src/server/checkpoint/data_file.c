#include "server/checkpoint/data_file.h"

#include <string.h>

#include "base/error.h"
#include "base/variant.h"
#include "base/varint.h"
#include "rpc/codec/tensor_codec.h"
#include "server/checkpoint/checksum.h"

static shoal_code append_bytes(shoal_data_file *file, const void *data, size_t size_bytes,
                               uint32_t *crc, shoal_error *error)
{
    file->size_bytes += size_bytes;
    return shoal_output_write(&file->output, data, size_bytes, crc, error);
}

/* A string tensor is stored as the varint lengths, their masked checksum, and the concatenated
 * bytes. */
static shoal_code append_strings(shoal_data_file *file, const shoal_tensor *tensor, uint32_t *crc,
                                 shoal_error *error)
{
    size_t max_bytes = sizeof *crc;
    for (size_t i = 0; i < tensor->count; i++) {
        max_bytes += SHOAL_VARINT_BYTES_MAX + shoal_tensor_get_string(tensor, i).size_bytes;
    }
    shoal_buffer *stored;
    SHOAL_TRY(shoal_buffer_new(max_bytes, &stored, error));

    uint8_t *next = stored->data;
    for (size_t i = 0; i < tensor->count; i++) {
        size_t length = shoal_tensor_get_string(tensor, i).size_bytes;
        next = shoal_varint_write(next, length);
        *crc = shoal_crc_extend_length(*crc, length);
    }
    const uint8_t *lengths_end = next;
    next = mempcpy(next, &(uint32_t){shoal_crc_mask(*crc)}, sizeof *crc);
    for (size_t i = 0; i < tensor->count; i++) {
        shoal_string string = shoal_tensor_get_string(tensor, i);
        next = mempcpy(next, string.data, string.size_bytes);
    }
    *crc = shoal_crc_extend(*crc, lengths_end, (size_t)(next - lengths_end));

    shoal_code code =
        append_bytes(file, stored->data, (size_t)(next - stored->data), nullptr, error);
    shoal_buffer_release(stored);
    return code;
}

/* A variant is stored as its varint length, its bytes, and the masked checksum of the tensor so
 * far. The checksum covers the length as 8 bytes. */
static shoal_code append_variant(shoal_data_file *file, shoal_string variant, uint32_t *crc,
                                 shoal_error *error)
{
    uint8_t length[SHOAL_VARINT_BYTES_MAX];
    size_t length_bytes = (size_t)(shoal_varint_write(length, variant.size_bytes) - length);
    *crc = shoal_crc_extend(*crc, &(uint64_t){variant.size_bytes}, sizeof(uint64_t));
    SHOAL_TRY(append_bytes(file, length, length_bytes, nullptr, error));
    SHOAL_TRY(append_bytes(file, variant.data, variant.size_bytes, crc, error));
    return append_bytes(file, &(uint32_t){shoal_crc_mask(*crc)}, sizeof *crc, crc, error);
}

static shoal_code append_elements(shoal_data_file *file, const shoal_tensor *tensor, uint32_t *crc,
                                  shoal_error *error)
{
    if (tensor->dtype == SHOAL_STRING) {
        return append_strings(file, tensor, crc, error);
    }
    if (tensor->dtype != SHOAL_VARIANT) {
        return append_bytes(file, tensor->data, shoal_tensor_bytes(tensor), crc, error);
    }
    shoal_tensor *serialized;
    SHOAL_TRY(shoal_tensor_serialize_variants(tensor, &serialized, error));
    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < serialized->count && code == SHOAL_OK; i++) {
        code = append_variant(file, shoal_tensor_get_string(serialized, i), crc, error);
    }
    shoal_tensor_release(serialized);
    return code;
}

shoal_code shoal_data_file_append(shoal_data_file *file, const shoal_tensor *tensor,
                                  shoal_index_entry *entry, shoal_error *error)
{
    size_t offset = file->size_bytes;
    uint32_t crc = 0;
    SHOAL_TRY(append_elements(file, tensor, &crc, error));

    *entry = (shoal_index_entry)SHOAL__TF__BUNDLE_ENTRY_PROTO__INIT;
    entry->dtype = (int32_t)tensor->dtype;
    entry->offset = (int64_t)offset;
    entry->size = (int64_t)(file->size_bytes - offset);
    entry->crc32c = shoal_crc_mask(crc);
    return shoal_shape_encode(&tensor->shape, &file->messages, &entry->shape, error);
}

shoal_code shoal_data_file_copy(shoal_data_file *file, const shoal_input_file *source,
                                const shoal_index_entry *entry, uint32_t *crc, shoal_error *error)
{
    shoal_buffer *chunk;
    SHOAL_TRY(shoal_buffer_new(SHOAL_MIB, &chunk, error));
    shoal_code code = SHOAL_OK;
    uint32_t entry_crc = 0;
    for (size_t done = 0; done < (size_t)entry->size && code == SHOAL_OK;
         done += chunk->size_bytes) {
        size_t size_bytes = shoal_min((size_t)entry->size - done, chunk->size_bytes);
        uint32_t chunk_crc;
        code = shoal_input_read(source, (size_t)entry->offset + done, chunk->data, size_bytes,
                                &chunk_crc, error);
        if (code == SHOAL_OK) {
            entry_crc = shoal_crc_combine(entry_crc, chunk_crc, size_bytes);
            code = append_bytes(file, chunk->data, size_bytes, crc, error);
        }
    }
    shoal_buffer_release(chunk);
    if (code == SHOAL_OK && shoal_crc_mask(entry_crc) != entry->crc32c) {
        return shoal_fail(error, SHOAL_DATA_LOSS,
                          "the checksum of a slice that a shard wrote does not match");
    }
    return code;
}
