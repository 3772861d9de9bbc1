/* Human-readable tables, sizes and durations. */
#ifndef SHOAL_CLI_TABLE_H
#define SHOAL_CLI_TABLE_H

#include "launch/util/string_list.h"

constexpr size_t SHOAL_TABLE_COLUMNS_MAX = 12;
constexpr size_t SHOAL_QUANTITY_TEXT_BYTES = 32;

/* Prints `cells` as rows of `column_count` cells, of which the first row has the headings. Omits
 * columns whose other cells are all empty. Cells in `state_column` are printed with
 * shoal_print_state. */
[[nodiscard]] shoal_code shoal_table_print(const shoal_string_list *cells, size_t column_count,
                                           size_t state_column, shoal_error *error);

/* Prints the state of a job or a task to stdout, in color if that is enabled. */
void shoal_print_state(const char *state);

/* These format values such as "1.5 GiB" and "3m 20s", and return `text`. */
const char *shoal_format_size(double size_bytes, char text[SHOAL_QUANTITY_TEXT_BYTES]);
const char *shoal_format_duration(double duration_ms, char text[SHOAL_QUANTITY_TEXT_BYTES]);

#endif
