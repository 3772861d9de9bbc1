/* A hash index from int64 keys to row numbers. It stores a one-byte tag for each key, and confirms
 * a match in the caller's column of keys, so an entry takes 6 to 13 bytes.
 *
 * It uses extendible hashing: the low bits of a hash select a directory entry, which names a
 * segment. A segment is a fixed array of buckets, of one cache line each, with linear probing. A
 * full segment splits in two, so an insertion rehashes a few thousand keys however large the index
 * is. Not thread-safe, except for concurrent finds. */
#ifndef SHOAL_SERVER_TABLES_KEY_INDEX_H
#define SHOAL_SERVER_TABLES_KEY_INDEX_H

#include "server/tables/column.h"

constexpr uint32_t SHOAL_NO_ROW = UINT32_MAX;

typedef struct shoal_key_segment {
    uint32_t key_count;
    uint32_t depth; /* The number of low bits that the hashes of all its keys share. */
} shoal_key_segment;

/* Zero it, and set `keys`. */
typedef struct shoal_key_index {
    const shoal_column *keys; /* Each cell starts with the key of its row. */
    shoal_column buckets;     /* A cell for each segment, so that a large index has huge pages. */
    shoal_key_segment *segments;
    size_t segment_count;
    size_t segment_capacity;
    uint32_t *directory; /* 2^depth segment numbers. nullptr until the first insertion. */
    size_t directory_capacity;
    uint32_t depth;
} shoal_key_index;

void shoal_key_index_clear(shoal_key_index *index);

/* Returns the row of `key`, or SHOAL_NO_ROW. */
uint32_t shoal_key_index_find(const shoal_key_index *index, int64_t key);

/* Finds `count` keys, which may be unaligned, overlapping their cache misses. Prefetches their
 * cells. */
void shoal_key_index_find_all(const shoal_key_index *index, const void *keys, size_t count,
                              uint32_t *rows);

/* `key` must be absent. */
[[nodiscard]] shoal_code shoal_key_index_insert(shoal_key_index *index, int64_t key, uint32_t row,
                                                shoal_error *error);

/* For both, `key` must be present, and the column of keys must still have it at its old row. */
void shoal_key_index_remove(shoal_key_index *index, int64_t key);
void shoal_key_index_move(shoal_key_index *index, int64_t key, uint32_t new_row);

static inline int64_t shoal_load_key(const void *keys, size_t index)
{
    int64_t key;
    memcpy(&key, (const char *)keys + index * sizeof key, sizeof key);
    return key;
}

#endif
