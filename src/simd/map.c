/* There is one loop for each op and compute type, and it takes full-length arrays. A scalar
 * operand, or an operand of a narrower type, is first staged in a block that stays in the L1
 * cache. */
#include "simd/map.h"

#include <assert.h>

#include "base/macros.h"
#include "simd/cast.h"

constexpr size_t BLOCK_BYTES = 4096;

shoal_map shoal_map_find(shoal_map_op op, shoal_dtype dtype)
{
    shoal_dtype compute_dtype = shoal_get_compute_dtype(dtype);
    shoal_map map = {
        .loop = SHOAL_ISA_SELECT(shoal_map_loops)->loops[compute_dtype][op],
        .dtype = dtype,
        .compute_dtype = compute_dtype,
        .result_dtype = op >= SHOAL_MAP_IS_NAN ? SHOAL_BOOL : dtype,
    };
    assert(map.loop != nullptr);
    if (compute_dtype != dtype && op == SHOAL_MAP_ADD) {
        map.reduce = shoal_find_reduce_kernel(dtype, SHOAL_SUM);
    }
    return map;
}

/* Returns `count` elements of `operand` from index `first` in the compute type, using `block` as
 * scratch space if needed. A scalar is broadcast only for the first block. */
static const void *stage_operand(const shoal_map *map, shoal_map_operand operand, size_t first,
                                 size_t count, void *block)
{
    if (!operand.is_scalar) {
        const char *data = (const char *)operand.data + first * shoal_dtype_size(map->dtype);
        if (map->dtype == map->compute_dtype) {
            return data;
        }
        shoal_widen_elements(block, data, count, map->dtype);
    } else if (first == 0) {
        uint64_t wide;
        if (map->dtype != map->compute_dtype) {
            shoal_widen_elements(&wide, operand.data, 1, map->dtype);
            operand.data = &wide;
        }
        shoal_fill(block, operand.data, shoal_dtype_size(map->compute_dtype), count);
    }
    return block;
}

static __attribute__((noinline)) void run_staged(const shoal_map *map, char *out,
                                                 shoal_map_operand left, shoal_map_operand right,
                                                 size_t count)
{
    alignas(SHOAL_CACHE_LINE_BYTES) char blocks[3][BLOCK_BYTES];
    size_t block_length = BLOCK_BYTES / shoal_dtype_size(map->compute_dtype);
    size_t result_bytes = shoal_dtype_size(map->result_dtype);
    bool narrows = map->result_dtype != SHOAL_BOOL && map->dtype != map->compute_dtype;
    bool is_same_operand = left.data == right.data && left.is_scalar == right.is_scalar;
    for (size_t done = 0; done < count; done += block_length) {
        size_t length = shoal_min(block_length, count - done);
        const void *a = stage_operand(map, left, done, length, blocks[0]);
        const void *b = is_same_operand ? a : stage_operand(map, right, done, length, blocks[1]);
        map->loop(narrows ? blocks[2] : out + done * result_bytes, a, b, length);
        if (narrows) {
            shoal_narrow_elements(out + done * result_bytes, blocks[2], length, map->dtype);
        }
    }
}

void shoal_map_run(const shoal_map *map, void *out, shoal_map_operand left, shoal_map_operand right,
                   size_t count)
{
    bool needs_no_broadcast = count == 1 || !(left.is_scalar || right.is_scalar);
    if (needs_no_broadcast && map->dtype == map->compute_dtype) {
        map->loop(out, left.data, right.data, count);
    } else if (needs_no_broadcast && map->reduce != nullptr) {
        const void *inputs[] = {left.data, right.data};
        map->reduce(
            &(shoal_reduce_args){.out = out, .inputs = inputs, .input_count = 2, .count = count});
    } else {
        run_staged(map, out, left, right, count);
    }
}
