#include "base/sharding.h"

#include <string.h>

#include "base/types.h"

/* A marker has the shape [0, 0, 0, 0, row count, shard index, shard count]. */
constexpr uint32_t MARKER_ZERO_COUNT = 4;
constexpr uint32_t MARKER_RANK = MARKER_ZERO_COUNT + 3;

const char *const shoal_slot_suffixes[SHOAL_SLOT_END] = {
    [SHOAL_SLOT_ACCUMULATOR] = "adagrad/accumulator",
    [SHOAL_SLOT_FIRST_MOMENT] = "adam/m",
    [SHOAL_SLOT_SECOND_MOMENT] = "adam/v",
    [SHOAL_SLOT_STEP_COUNT] = "adam/step",
};

shoal_optimizer_slot shoal_parse_slot_name(const char *name, size_t *owner_bytes)
{
    size_t name_bytes = strlen(name);
    for (shoal_optimizer_slot slot = 0; slot < SHOAL_SLOT_END; slot++) {
        size_t suffix_bytes = strlen(shoal_slot_suffixes[slot]);
        if (name_bytes > suffix_bytes + 1 && name[name_bytes - suffix_bytes - 1] == '/' &&
            strcmp(name + name_bytes - suffix_bytes, shoal_slot_suffixes[slot]) == 0) {
            *owner_bytes = name_bytes - suffix_bytes - 1;
            return slot;
        }
    }
    *owner_bytes = name_bytes;
    return SHOAL_SLOT_END;
}

uint32_t shoal_get_home_shard(const char *name, uint32_t shard_count)
{
    size_t owner_bytes;
    shoal_parse_slot_name(name, &owner_bytes);
    uint64_t hash = 0;
    for (size_t i = 0; i < owner_bytes; i++) {
        hash = shoal_mix_bits(hash + (uint8_t)name[i]);
    }
    return (uint32_t)(hash % shard_count);
}

bool shoal_should_split(shoal_dtype dtype, const shoal_shape *shape, uint32_t shard_count)
{
    size_t element_bytes = dtype != SHOAL_STRING ? shoal_dtype_size(dtype) : 0;
    return shard_count > 1 && element_bytes > 0 && shape->rank > 0 &&
           shape->dims[0] >= shard_count &&
           shoal_shape_multiply_dims(shape, 0, shape->rank) / shard_count >=
               SHOAL_PART_BYTES_MIN / element_bytes;
}

shoal_shape shoal_get_part_shape(const shoal_shape *shape, shoal_shard_position position)
{
    shoal_shape part = *shape;
    part.dims[0] = shoal_get_first_row(shape->dims[0], position.index + 1, position.count) -
                   shoal_get_first_row(shape->dims[0], position.index, position.count);
    return part;
}

shoal_shape shoal_format_marker(int64_t row_count, shoal_shard_position position)
{
    return (shoal_shape){MARKER_RANK, {0, 0, 0, 0, row_count, position.index, position.count}};
}

bool shoal_parse_marker(const shoal_shape *shape, int64_t *row_count,
                        shoal_shard_position *position)
{
    static const int64_t zeros[MARKER_ZERO_COUNT];
    const int64_t *fields = shape->dims + MARKER_ZERO_COUNT;
    if (shape->rank != MARKER_RANK || memcmp(shape->dims, zeros, sizeof zeros) != 0 ||
        fields[1] >= fields[2] || fields[2] > SHOAL_SHARD_COUNT_MAX) {
        return false;
    }
    *row_count = fields[0];
    *position = (shoal_shard_position){(uint32_t)fields[1], (uint32_t)fields[2]};
    return true;
}

bool shoal_is_claim(const shoal_shape *shape)
{
    return shape->rank == 2 && shape->dims[0] == 0 && shape->dims[1] >= SHOAL_CLAIM_DIM_MIN;
}
