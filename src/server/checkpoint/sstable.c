#include "server/checkpoint/sstable.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/varint.h"
#include "server/checkpoint/checksum.h"

constexpr uint64_t MAGIC = 0xDB4775248B80FB57;
constexpr size_t BLOCK_RECORDS = 256;
constexpr size_t RESTART_INTERVAL = 16;

/* A block handle holds the block's offset and size. */
constexpr size_t HANDLE_BYTES_MAX = (size_t)2 * SHOAL_VARINT_BYTES_MAX;

/* A block trailer holds the compression type and the checksum. */
constexpr size_t TRAILER_BYTES = 5;
constexpr size_t FOOTER_BYTES = 2 * HANDLE_BYTES_MAX + sizeof MAGIC;

/* An upper bound on the size of a record or a block, excluding keys and values. */
constexpr size_t OVERHEAD_BYTES = 64;

/* Limits the total size of the decoded keys, as a multiple of the table's size. Restart points keep
 * that ratio below RESTART_INTERVAL in a valid table. */
constexpr size_t KEY_GROWTH_MAX = 2 * RESTART_INTERVAL;

int shoal_sstable_compare_records(const void *a, const void *b)
{
    const shoal_sstable_bytes *left = &((const shoal_sstable_record *)a)->key;
    const shoal_sstable_bytes *right = &((const shoal_sstable_record *)b)->key;
    int order = memcmp(left->data, right->data, shoal_min(left->len, right->len));
    return order != 0 ? order : (left->len > right->len) - (left->len < right->len);
}

/* Writing */

typedef struct writer {
    uint8_t *start;
    uint8_t *next;
    uint32_t *restarts; /* Scratch space for the restart offsets of one block. */
} writer;

static void write_bytes(writer *out, const void *data, size_t size_bytes)
{
    out->next = mempcpy(out->next, data, size_bytes);
}

static void write_record(writer *out, const shoal_sstable_record *record,
                         const shoal_sstable_record *previous)
{
    size_t shared_bytes = 0;
    size_t max_shared_bytes = previous ? shoal_min(previous->key.len, record->key.len) : 0;
    while (shared_bytes < max_shared_bytes &&
           previous->key.data[shared_bytes] == record->key.data[shared_bytes]) {
        shared_bytes++;
    }
    out->next = shoal_varint_write(out->next, shared_bytes);
    out->next = shoal_varint_write(out->next, record->key.len - shared_bytes);
    out->next = shoal_varint_write(out->next, record->value.len);
    write_bytes(out, record->key.data + shared_bytes, record->key.len - shared_bytes);
    write_bytes(out, record->value.data, record->value.len);
}

/* Writes a block to `out`, and its handle to `handle`. Returns the end of the handle. */
static uint8_t *write_block(writer *out, const shoal_sstable_record *records, size_t count,
                            uint8_t *handle)
{
    uint8_t *block = out->next;
    uint32_t restart_count = 1;
    out->restarts[0] = 0;
    for (size_t i = 0; i < count; i++) {
        bool is_restart = i % RESTART_INTERVAL == 0;
        if (is_restart && i > 0) {
            out->restarts[restart_count++] = (uint32_t)(out->next - block);
        }
        write_record(out, &records[i], is_restart ? nullptr : &records[i - 1]);
    }
    write_bytes(out, out->restarts, restart_count * sizeof(uint32_t));
    write_bytes(out, &restart_count, sizeof restart_count);

    size_t size_bytes = (size_t)(out->next - block);
    *out->next++ = 0; /* No compression. */
    uint32_t crc = shoal_crc_mask(shoal_crc_extend(0, block, size_bytes + 1));
    write_bytes(out, &crc, sizeof crc);
    return shoal_varint_write(shoal_varint_write(handle, (size_t)(block - out->start)), size_bytes);
}

/* `blocks` and `handles` are scratch space, with one element for each data block. */
static void write_table(writer *out, const shoal_sstable_record *records, size_t count,
                        shoal_sstable_record *blocks, uint8_t *handles)
{
    size_t block_count = 0;
    for (size_t first = 0; first < count; first += BLOCK_RECORDS) {
        size_t length = shoal_min(count - first, BLOCK_RECORDS);
        uint8_t *end = write_block(out, records + first, length, handles);
        blocks[block_count++] = (shoal_sstable_record){
            .key = records[first + length - 1].key,
            .value = {.data = handles, .len = (size_t)(end - handles)},
        };
        handles = end;
    }

    uint8_t footer[2 * HANDLE_BYTES_MAX] = {};
    write_block(out, blocks, block_count, write_block(out, nullptr, 0, footer));
    write_bytes(out, footer, sizeof footer);
    write_bytes(out, &MAGIC, sizeof MAGIC);
}

shoal_code shoal_sstable_write(const shoal_sstable_record *records, size_t count,
                               shoal_buffer **out, size_t *size_bytes, shoal_error *error)
{
    size_t block_count = count / BLOCK_RECORDS + 1;
    size_t max_bytes = 2 * (block_count + 1) * OVERHEAD_BYTES + FOOTER_BYTES;
    for (size_t i = 0; i < count; i++) {
        bool ends_block = (i + 1) % BLOCK_RECORDS == 0 || i + 1 == count;
        max_bytes += (ends_block + 1) * records[i].key.len + records[i].value.len + OVERHEAD_BYTES;
    }
    if (max_bytes > SHOAL_SSTABLE_BYTES_MAX) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "the index would exceed the limit of %zu bytes", SHOAL_SSTABLE_BYTES_MAX);
    }

    shoal_sstable_record *blocks = calloc(block_count, sizeof *blocks);
    uint8_t *handles = calloc(block_count, HANDLE_BYTES_MAX);
    uint32_t *restarts = calloc(count / RESTART_INTERVAL + 1, sizeof *restarts);
    shoal_code code = blocks && handles && restarts ? shoal_buffer_new(max_bytes, out, error)
                                                    : shoal_fail_memory(error, "an index");
    if (code == SHOAL_OK) {
        writer table = {.start = (*out)->data, .next = (*out)->data, .restarts = restarts};
        write_table(&table, records, count, blocks, handles);
        *size_bytes = (size_t)(table.next - table.start);
    }
    free(restarts);
    free(handles);
    free(blocks);
    return code;
}

/* Reading */

typedef struct cursor {
    const uint8_t *next;
    const uint8_t *end;
} cursor;

/* A prefix-compressed record. `shared_bytes` of its key come from the previous key. */
typedef struct stored_record {
    uint64_t shared_bytes;
    shoal_sstable_bytes key_suffix;
    shoal_sstable_bytes value;
} stored_record;

/* A table is scanned twice: first with `records` null, to compute `count` and `key_bytes`, and then
 * to fill `records` and `keys`. */
typedef struct reader {
    const uint8_t *data;
    size_t blocks_bytes;
    shoal_sstable_record *records;
    uint8_t *keys;
    size_t count;
    size_t key_bytes;
} reader;

static shoal_code fail_corrupt(shoal_error *error, const char *reason)
{
    return shoal_fail(error, SHOAL_DATA_LOSS, "corrupt index: %s", reason);
}

static bool read_varint(cursor *in, uint64_t *value)
{
    return shoal_varint_read(&in->next, in->end, value);
}

static bool read_bytes(cursor *in, uint64_t size_bytes, shoal_sstable_bytes *out)
{
    if (size_bytes > (size_t)(in->end - in->next)) {
        return false;
    }
    *out = (shoal_sstable_bytes){.data = (uint8_t *)in->next, .len = size_bytes};
    in->next += size_bytes;
    return true;
}

static shoal_code read_record(cursor *in, stored_record *out, shoal_error *error)
{
    uint64_t key_bytes;
    uint64_t value_bytes;
    if (!read_varint(in, &out->shared_bytes) || !read_varint(in, &key_bytes) ||
        !read_varint(in, &value_bytes) || !read_bytes(in, key_bytes, &out->key_suffix) ||
        !read_bytes(in, value_bytes, &out->value)) {
        return fail_corrupt(error, "a record extends past the end of its block");
    }
    return SHOAL_OK;
}

/* Reads a block handle from `handle`, validates the block, and sets `out` to its records. The block
 * must start at or after `*min_offset`, which is advanced past it so that no byte is parsed
 * twice. */
static shoal_code read_block(const reader *table, cursor *handle, size_t *min_offset, cursor *out,
                             shoal_error *error)
{
    uint64_t offset;
    uint64_t size_bytes;
    uint32_t restart_count;
    if (!read_varint(handle, &offset) || !read_varint(handle, &size_bytes) ||
        offset < *min_offset || offset > table->blocks_bytes || size_bytes > table->blocks_bytes ||
        offset + size_bytes + TRAILER_BYTES > table->blocks_bytes ||
        size_bytes < sizeof restart_count) {
        return fail_corrupt(error, "a block has an invalid offset or size");
    }
    *min_offset = offset + size_bytes + TRAILER_BYTES;

    const uint8_t *block = table->data + offset;
    uint32_t crc = shoal_crc_mask(shoal_crc_extend(0, block, size_bytes + 1));
    if (!shoal_crc_matches(crc, block + size_bytes + 1)) {
        return fail_corrupt(error, "a block's checksum does not match");
    }
    if (block[size_bytes] != 0) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED,
                          "reading a compressed index requires --engine tensorflow");
    }

    size_bytes -= sizeof restart_count;
    memcpy(&restart_count, block + size_bytes, sizeof restart_count);
    if (restart_count > size_bytes / sizeof(uint32_t)) {
        return fail_corrupt(error, "a block's restart count exceeds its size");
    }
    *out = (cursor){block, block + size_bytes - restart_count * sizeof(uint32_t)};
    return SHOAL_OK;
}

/* Decodes `stored` into the next element of `table->records`. `previous_bytes` is the size of the
 * previous key. */
static shoal_code decode_record(reader *table, const stored_record *stored, size_t previous_bytes,
                                shoal_error *error)
{
    uint8_t *key = table->keys + table->key_bytes;
    memcpy(mempcpy(key, key - previous_bytes, stored->shared_bytes), stored->key_suffix.data,
           stored->key_suffix.len);

    shoal_sstable_record *record = &table->records[table->count];
    record->key =
        (shoal_sstable_bytes){.data = key, .len = stored->shared_bytes + stored->key_suffix.len};
    record->value = stored->value;
    if (table->count > 0 && shoal_sstable_compare_records(record - 1, record) >= 0) {
        return fail_corrupt(error, "the keys are not in ascending order");
    }
    return SHOAL_OK;
}

static shoal_code scan_block(reader *table, cursor block, shoal_error *error)
{
    for (size_t previous_bytes = 0; block.next < block.end; table->count++) {
        stored_record stored;
        SHOAL_TRY(read_record(&block, &stored, error));
        if (stored.shared_bytes > previous_bytes ||
            table->key_bytes > KEY_GROWTH_MAX * table->blocks_bytes) {
            return fail_corrupt(error, "a key's shared prefix is too long");
        }
        if (table->records != nullptr) {
            SHOAL_TRY(decode_record(table, &stored, previous_bytes, error));
        }
        previous_bytes = stored.shared_bytes + stored.key_suffix.len;
        table->key_bytes += previous_bytes;
    }
    return SHOAL_OK;
}

static shoal_code scan_table(reader *table, shoal_error *error)
{
    const uint8_t *handles = table->data + table->blocks_bytes;
    cursor footer = {handles, handles + 2 * HANDLE_BYTES_MAX};
    cursor metadata;
    cursor index;
    size_t min_offset = 0;
    SHOAL_TRY(read_block(table, &footer, &min_offset, &metadata, error));
    SHOAL_TRY(read_block(table, &footer, &min_offset, &index, error));

    for (min_offset = 0; index.next < index.end;) {
        stored_record stored;
        SHOAL_TRY(read_record(&index, &stored, error));
        cursor handle = {stored.value.data, stored.value.data + stored.value.len};
        cursor block;
        SHOAL_TRY(read_block(table, &handle, &min_offset, &block, error));
        SHOAL_TRY(scan_block(table, block, error));
    }
    return SHOAL_OK;
}

shoal_code shoal_sstable_read(const uint8_t *data, size_t size_bytes, shoal_sstable *out,
                              shoal_error *error)
{
    if (size_bytes < FOOTER_BYTES ||
        memcmp(data + size_bytes - sizeof MAGIC, &MAGIC, sizeof MAGIC) != 0) {
        return fail_corrupt(error, "the footer is missing or has the wrong magic number");
    }
    reader measured = {.data = data, .blocks_bytes = size_bytes - FOOTER_BYTES};
    reader filled = measured;
    SHOAL_TRY(scan_table(&measured, error));

    filled.records =
        malloc((measured.count + 1) * sizeof(shoal_sstable_record) + measured.key_bytes);
    if (filled.records == nullptr) {
        return shoal_fail_memory(error, "an index");
    }
    filled.keys = (uint8_t *)(filled.records + measured.count);
    shoal_code code = scan_table(&filled, error);
    if (code != SHOAL_OK) {
        free(filled.records);
        return code;
    }
    *out = (shoal_sstable){.records = filled.records, .count = filled.count};
    return SHOAL_OK;
}

const shoal_sstable_record *shoal_sstable_find(const shoal_sstable *table, shoal_sstable_bytes key)
{
    shoal_sstable_record target = {.key = key};
    return bsearch(&target, table->records, table->count, sizeof target,
                   shoal_sstable_compare_records);
}

void shoal_sstable_clear(shoal_sstable *table)
{
    free(table->records);
    *table = (shoal_sstable){};
}
