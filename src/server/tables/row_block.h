/* Rows of a table outside its storage: what a snapshot yields, and what a backup receives. */
#ifndef SHOAL_SERVER_TABLES_ROW_BLOCK_H
#define SHOAL_SERVER_TABLES_ROW_BLOCK_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef enum shoal_column_id {
    SHOAL_COLUMN_KEY,   /* int64. */
    SHOAL_COLUMN_STAMP, /* int64: the table's update count when the key was last updated. */
    SHOAL_COLUMN_COUNT, /* int64: the occurrences of a key that is not yet admitted. */
    SHOAL_COLUMN_VALUE,
    SHOAL_COLUMN_ACCUMULATOR,
    SHOAL_COLUMN_FIRST_MOMENT,
    SHOAL_COLUMN_SECOND_MOMENT,
    SHOAL_COLUMN_END,
} shoal_column_id;

/* The size of a cell of each column, or 0 if the column is absent. */
typedef struct shoal_row_format {
    size_t cell_bytes[SHOAL_COLUMN_END];
} shoal_row_format;

/* Does not own its arrays, which may be unaligned. */
typedef struct shoal_row_block {
    shoal_row_format format;
    size_t row_count;
    char *columns[SHOAL_COLUMN_END];
} shoal_row_block;

static inline size_t shoal_row_format_get_bytes(const shoal_row_format *format)
{
    size_t size_bytes = 0;
    for (shoal_column_id id = 0; id < SHOAL_COLUMN_END; id++) {
        size_bytes += format->cell_bytes[id];
    }
    return size_bytes;
}

/* Returns an empty block whose columns, of `capacity` rows each, follow each other in `memory`. */
static inline shoal_row_block shoal_row_block_wrap(const shoal_row_format *format, void *memory,
                                                   size_t capacity)
{
    shoal_row_block block = {.format = *format};
    char *next = memory;
    for (shoal_column_id id = 0; id < SHOAL_COLUMN_END; id++) {
        block.columns[id] = next;
        next += capacity * format->cell_bytes[id];
    }
    return block;
}

/* Converts the stamps of `block`, if it has any, to ages or back. */
static inline void shoal_row_block_convert_stamps(const shoal_row_block *block,
                                                  uint64_t update_count)
{
    for (size_t i = 0; i < block->row_count && block->format.cell_bytes[SHOAL_COLUMN_STAMP] > 0;
         i++) {
        uint64_t value;
        char *cell = block->columns[SHOAL_COLUMN_STAMP] + i * sizeof value;
        memcpy(&value, cell, sizeof value);
        value = update_count - value;
        memcpy(cell, &value, sizeof value);
    }
}

#endif
