/* LevelDB's sorted string table format, in memory and uncompressed.
 *
 * A table consists of data blocks, an empty metadata block, an index block with one record for each
 * data block, and a footer with the handles (offset and size) of the last two. Within a block, a
 * key omits the prefix that it shares with the previous key, except at restart points. The offsets
 * of the restart points end the block. */
#ifndef SHOAL_SERVER_CHECKPOINT_SSTABLE_H
#define SHOAL_SERVER_CHECKPOINT_SSTABLE_H

#include <protobuf-c/protobuf-c.h>

#include "base/macros.h"
#include "base/pool.h"

constexpr size_t SHOAL_SSTABLE_BYTES_MAX = SHOAL_GIB;

typedef ProtobufCBinaryData shoal_sstable_bytes;

typedef struct shoal_sstable_record {
    shoal_sstable_bytes key;
    shoal_sstable_bytes value;
} shoal_sstable_record;

typedef struct shoal_sstable {
    shoal_sstable_record *records; /* The keys follow the records in the same allocation. */
    size_t count;
} shoal_sstable;

/* Compares the keys of two shoal_sstable_record values, for qsort and bsearch. */
int shoal_sstable_compare_records(const void *a, const void *b);

/* Serializes `records`, whose keys must be in ascending order, into the first `*size_bytes` bytes
 * of the new buffer `*out`. */
[[nodiscard]] shoal_code shoal_sstable_write(const shoal_sstable_record *records, size_t count,
                                             shoal_buffer **out, size_t *size_bytes,
                                             shoal_error *error);

/* Parses and validates every block, and fails with SHOAL_DATA_LOSS on corruption. The values in
 * `out` point into `data`. On success the caller must call shoal_sstable_clear. */
[[nodiscard]] shoal_code shoal_sstable_read(const uint8_t *data, size_t size_bytes,
                                            shoal_sstable *out, shoal_error *error);

/* Returns the record with `key`, or nullptr if there is none. */
const shoal_sstable_record *shoal_sstable_find(const shoal_sstable *table, shoal_sstable_bytes key);

void shoal_sstable_clear(shoal_sstable *table);

#endif
