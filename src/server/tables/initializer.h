/* The initial values of rows. */
#ifndef SHOAL_SERVER_TABLES_INITIALIZER_H
#define SHOAL_SERVER_TABLES_INITIALIZER_H

#include <shoal/types.h>

#include "proto/tables.pb-c.h"

/* Sets `count` elements of `dtype`, which is float32 or float64, to `value`. */
void shoal_fill_elements(void *elements, shoal_dtype dtype, size_t count, double value);

/* Writes the initial value of the row of `key`. It is derived from the Philox stream whose key is
 * the seed and whose counter starts at `key` * 2^64, so it does not depend on any other row. */
void shoal_initialize_row(const Shoal__TableSpec *spec, int64_t key, void *row);

#endif
