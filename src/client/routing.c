#include "client/routing.h"

#include <string.h>

#include "base/error.h"
#include "base/sharding.h"

/* The inverse of shoal_get_first_row(). The first parts have one row more than the others. */
static uint32_t get_row_part(int64_t row, int64_t rows_per_part, int64_t longer_part_count)
{
    return (uint32_t)(row < (rows_per_part + 1) * longer_part_count
                          ? row / (rows_per_part + 1)
                          : (row - longer_part_count) / rows_per_part);
}

/* A counting sort. */
static void sort_ids(shoal_route *route)
{
    bool is_hashed = route->row_count == SHOAL_ROUTE_BY_HASH;
    int64_t rows_per_part = route->row_count / route->part_count;
    int64_t longer_part_count = route->row_count % route->part_count;
    size_t *cursors = memset(route->part_ends, 0, route->part_count * sizeof *cursors);
    for (size_t i = 0; i < route->id_count; i++) {
        route->positions[i] = is_hashed
                                  ? shoal_get_key_shard(route->ids[i], route->part_count)
                                  : get_row_part(route->ids[i], rows_per_part, longer_part_count);
        cursors[route->positions[i]]++;
    }
    for (size_t part = 0, start = 0; part < route->part_count; part++) {
        start += cursors[part];
        cursors[part] = start - cursors[part];
    }
    for (size_t i = 0; i < route->id_count; i++) {
        uint32_t part = (uint32_t)route->positions[i];
        int64_t first_row =
            is_hashed ? 0 : shoal_get_first_row(route->row_count, part, route->part_count);
        route->positions[i] = cursors[part]++;
        route->grouped_ids[route->positions[i]] = route->ids[i] - first_row;
    }
}

shoal_code shoal_route_group(shoal_route *route, bool is_update, shoal_error *error)
{
    if (route->part_count == 1) {
        return SHOAL_OK;
    }
    size_t id_count = route->id_count;
    size_t row_bytes = route->row_bytes;
    SHOAL_TRY(shoal_buffer_new(route->part_count * sizeof(size_t) +
                                   id_count * (sizeof(size_t) + sizeof(int64_t) + row_bytes),
                               &route->buffer, error));
    route->part_ends = (size_t *)(void *)route->buffer->data;
    route->positions = route->part_ends + route->part_count;
    route->grouped_ids = (int64_t *)(route->positions + id_count);
    route->grouped_rows = (char *)(route->grouped_ids + id_count);
    sort_ids(route);
    for (size_t i = 0; is_update && i < id_count; i++) {
        memcpy(route->grouped_rows + route->positions[i] * row_bytes,
               (const char *)route->rows + i * row_bytes, row_bytes);
    }
    return SHOAL_OK;
}

shoal_route_part shoal_route_get_part(const shoal_route *route, uint32_t index)
{
    if (route->part_count == 1) {
        return (shoal_route_part){route->ids, route->id_count, route->rows,
                                  route->id_count * route->row_bytes};
    }
    size_t start = index > 0 ? route->part_ends[index - 1] : 0;
    size_t id_count = route->part_ends[index] - start;
    return (shoal_route_part){route->grouped_ids + start, id_count,
                              route->grouped_rows + start * route->row_bytes,
                              id_count * route->row_bytes};
}

void shoal_route_collect_rows(const shoal_route *route)
{
    size_t row_bytes = route->row_bytes;
    for (size_t i = 0; route->part_count > 1 && i < route->id_count; i++) {
        memcpy((char *)route->rows + i * row_bytes,
               route->grouped_rows + route->positions[i] * row_bytes, row_bytes);
    }
}

void shoal_route_clear(shoal_route *route)
{
    shoal_buffer_release(route->buffer);
}
