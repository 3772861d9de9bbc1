/* Growth of heap-allocated arrays. */
#ifndef SHOAL_BASE_ARRAY_H
#define SHOAL_BASE_ARRAY_H

#include <stddef.h>

/* Ensures that the array `items` has a `capacity` of at least `count` elements. Both `items` and
 * `capacity` (a size_t) are lvalues, initially nullptr and 0. Growth is geometric, and added
 * elements are zeroed. Evaluates to false, with both unchanged, if the size overflows or the
 * allocation fails. Release the array with free(). */
#define SHOAL_ARRAY_RESERVE(items, capacity, count)   \
    (((items) != nullptr && (count) <= (capacity)) || \
     shoal_grow_array(&(items), &(capacity), count, sizeof *(items)))

/* The slow path of SHOAL_ARRAY_RESERVE. `items_address` points to a pointer of any object type. */
[[nodiscard]] bool shoal_grow_array(void *items_address, size_t *capacity, size_t count,
                                    size_t item_bytes);

#endif
