/* Distributes the ids of a call, and their rows, to the parts of a variable or a table. */
#ifndef SHOAL_CLIENT_ROUTING_H
#define SHOAL_CLIENT_ROUTING_H

#include <shoal/client.h>

#include "base/pool.h"

/* As the `row_count` of a route: the ids are the keys of an embedding table. */
constexpr int64_t SHOAL_ROUTE_BY_HASH = -1;

typedef struct shoal_route {
    /* Set by the caller. */
    uint32_t part_count;
    int64_t row_count; /* Of the variable. */
    size_t row_bytes;
    const int64_t *ids;
    size_t id_count;
    void *rows; /* One for each id: the data of an update, or the destination of a read. */

    /* Grouped by part, and otherwise in the caller's order. With one part nothing is copied. */
    shoal_buffer *buffer;
    size_t *part_ends;
    size_t *positions; /* For each of the caller's ids, its index in `grouped_ids`. */
    int64_t *grouped_ids;
    char *grouped_rows;
} shoal_route;

/* The ids and rows of one part. A variable's ids are relative to the part's first row. */
typedef struct shoal_route_part {
    const int64_t *ids;
    size_t id_count;
    void *rows;
    size_t size_bytes; /* Of `rows`. */
} shoal_route_part;

/* Groups the ids and, if `is_update`, the rows. On success call shoal_route_clear(). */
[[nodiscard]] shoal_code shoal_route_group(shoal_route *route, bool is_update, shoal_error *error);

shoal_route_part shoal_route_get_part(const shoal_route *route, uint32_t index);

/* Copies the rows that were read into the parts to `route->rows`, in the caller's order. */
void shoal_route_collect_rows(const shoal_route *route);

void shoal_route_clear(shoal_route *route);

#endif
