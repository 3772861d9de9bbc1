/* Finds or creates variables on servers, atomically. Each function takes parts on distinct shards
 * of one client, and is called without its mutex. */
#ifndef SHOAL_CLIENT_CREATION_H
#define SHOAL_CLIENT_CREATION_H

#include "client/client.h"

/* The value of a new variable: `data`, which holds the elements of its parts in order or, if that
 * is nullptr, `fill_value` in every element. */
typedef struct shoal_initial_value {
    const void *data;
    double fill_value;
} shoal_initial_value;

/* Sets `exists[i]` for each of `parts`. */
[[nodiscard]] shoal_code shoal_parts_fetch_existence(shoal_remote_part *const *parts, size_t count,
                                                     bool *exists, shoal_error *error);

/* Returns the shape that `part` has on its server. Waits while another client is creating it. */
[[nodiscard]] shoal_code shoal_part_fetch_shape(shoal_remote_part *part, shoal_shape *out,
                                                shoal_error *error);

/* Checks the type and shape of the parts that exist, and then creates the others in parallel. When
 * clients race, exactly one creates each part. Sets `*created_count` to the number that this call
 * has created. */
[[nodiscard]] shoal_code shoal_parts_find_or_create(shoal_remote_part *const *parts, size_t count,
                                                    shoal_initial_value initial,
                                                    size_t *created_count, shoal_error *error);

/* Deletes `parts` from their servers, if possible. */
void shoal_parts_destroy(shoal_remote_part *const *parts, size_t count);

#endif
