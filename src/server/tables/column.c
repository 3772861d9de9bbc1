#include "server/tables/column.h"

#include <stdlib.h>

#include "base/array.h"

/* The size of a huge page. */
constexpr size_t CHUNK_BYTES_MIN = 2 * SHOAL_MIB;

shoal_column shoal_column_create(size_t cell_bytes)
{
    shoal_column column = {.cell_bytes = cell_bytes};
    while (cell_bytes << column.chunk_shift < CHUNK_BYTES_MIN) {
        column.chunk_shift++;
    }
    return column;
}

/* Doubles the first chunk until it has the full size, and then adds a chunk. */
static shoal_code grow_column(shoal_column *column, shoal_error *error)
{
    size_t chunk_length = (size_t)1 << column->chunk_shift;
    bool is_first = column->capacity < chunk_length;
    size_t length = is_first ? shoal_max(2 * column->capacity, 1) : chunk_length;
    if (!SHOAL_ARRAY_RESERVE(column->chunks, column->chunk_capacity, column->chunk_count + 1)) {
        return shoal_fail_memory(error, "an embedding table");
    }
    shoal_buffer *buffer;
    SHOAL_TRY(shoal_buffer_new(length * column->cell_bytes, &buffer, error));
    if (is_first && column->chunk_count == 1) {
        memcpy(buffer->data, column->chunks[0].data, column->capacity * column->cell_bytes);
        shoal_buffer_release(column->chunks[0].buffer);
        column->chunk_count = 0;
        column->capacity = 0;
    }
    column->chunks[column->chunk_count++] = (shoal_column_chunk){(char *)buffer->data, buffer};
    column->capacity += length;
    return SHOAL_OK;
}

shoal_code shoal_column_reserve(shoal_column *column, size_t cell_count, shoal_error *error)
{
    while (column->capacity < cell_count) {
        SHOAL_TRY(grow_column(column, error));
    }
    return SHOAL_OK;
}

void shoal_column_shrink(shoal_column *column, size_t cell_count)
{
    while (column->chunk_count > (cell_count >> column->chunk_shift) + 2) {
        shoal_buffer_release(column->chunks[--column->chunk_count].buffer);
        column->capacity -= (size_t)1 << column->chunk_shift;
    }
}

void shoal_column_clear(shoal_column *column)
{
    for (size_t i = 0; i < column->chunk_count; i++) {
        shoal_buffer_release(column->chunks[i].buffer);
    }
    free(column->chunks);
    *column = (shoal_column){};
}
