/* An array of fixed-size cells in chunks, so that it grows without moving more than one chunk. */
#ifndef SHOAL_SERVER_TABLES_COLUMN_H
#define SHOAL_SERVER_TABLES_COLUMN_H

#include <string.h>

#include "base/error.h"
#include "base/pool.h"

typedef struct shoal_column_chunk {
    char *data;
    shoal_buffer *buffer;
} shoal_column_chunk;

typedef struct shoal_column {
    size_t cell_bytes;
    unsigned chunk_shift; /* A chunk has 2^chunk_shift cells. The first starts smaller. */
    size_t capacity;      /* In cells. */
    shoal_column_chunk *chunks;
    size_t chunk_count;
    size_t chunk_capacity;
} shoal_column;

shoal_column shoal_column_create(size_t cell_bytes);

/* Ensures room for `cell_count` cells. New cells are uninitialized. */
[[nodiscard]] shoal_code shoal_column_reserve(shoal_column *column, size_t cell_count,
                                              shoal_error *error);

/* Frees the chunks beyond the first `cell_count` cells, except for one. */
void shoal_column_shrink(shoal_column *column, size_t cell_count);

/* Frees all chunks, and zeroes `column`. */
void shoal_column_clear(shoal_column *column);

static inline void *shoal_column_get(const shoal_column *column, size_t row)
{
    size_t offset = row & (((size_t)1 << column->chunk_shift) - 1);
    return column->chunks[row >> column->chunk_shift].data + offset * column->cell_bytes;
}

static inline int64_t *shoal_column_get_int64(const shoal_column *column, size_t row)
{
    return shoal_column_get(column, row);
}

/* Prefetches the start of a cell. The hardware continues a longer one. */
static inline void shoal_column_prefetch(const shoal_column *column, size_t row)
{
    const char *cell = shoal_column_get(column, row);
    size_t size_bytes = shoal_min(column->cell_bytes, (size_t)4 * SHOAL_CACHE_LINE_BYTES);
    for (size_t offset = 0; offset < size_bytes; offset += SHOAL_CACHE_LINE_BYTES) {
        __builtin_prefetch(cell + offset);
    }
    __builtin_prefetch(cell + size_bytes - 1);
}

#endif
