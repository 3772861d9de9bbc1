#include "base/array.h"

#include <stdckdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

static constexpr size_t CAPACITY_MIN = 8;

bool shoal_grow_array(void *items_address, size_t *capacity, size_t count, size_t item_bytes)
{
    size_t new_capacity;
    if (ckd_mul(&new_capacity, *capacity, 2)) {
        return false;
    }
    new_capacity = shoal_max(new_capacity, shoal_max(count, CAPACITY_MIN));

    /* memcpy, because the caller's pointer has another type than `char *`. */
    char *items;
    memcpy(&items, items_address, sizeof items);
    items = reallocarray(items, new_capacity, item_bytes);
    if (items == nullptr) {
        return false;
    }
    memset(items + *capacity * item_bytes, 0, (new_capacity - *capacity) * item_bytes);
    memcpy(items_address, &items, sizeof items);
    *capacity = new_capacity;
    return true;
}
