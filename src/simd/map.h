/* Element-wise arithmetic. Pointers may be unaligned, and an output may alias an input. Integer
 * arithmetic wraps, and integer division by zero yields zero. */
#ifndef SHOAL_SIMD_MAP_H
#define SHOAL_SIMD_MAP_H

#include <shoal/types.h>

#include "simd/loops.h"

typedef enum shoal_map_op {
    SHOAL_MAP_ADD,
    SHOAL_MAP_SUBTRACT,
    SHOAL_MAP_MULTIPLY,
    SHOAL_MAP_DIVIDE,
    SHOAL_MAP_FLOOR_DIVIDE,
    SHOAL_MAP_DIVIDE_OR_ZERO,
    SHOAL_MAP_MULTIPLY_OR_ZERO,
    SHOAL_MAP_SQUARED_DIFFERENCE,
    SHOAL_MAP_MINIMUM, /* MINIMUM and MAXIMUM propagate NaN. */
    SHOAL_MAP_MAXIMUM,
    SHOAL_MAP_AND,
    SHOAL_MAP_OR,
    SHOAL_MAP_XOR,

    /* Unary ops. The caller passes the operand as both `left` and `right`. */
    SHOAL_MAP_NOT,
    SHOAL_MAP_NEGATE,
    SHOAL_MAP_ABSOLUTE,
    SHOAL_MAP_SIGN,
    SHOAL_MAP_RELU,
    SHOAL_MAP_SQUARE,
    SHOAL_MAP_SQRT,
    SHOAL_MAP_HALF_POWER, /* Differs from SQRT at -0 and -infinity. */
    SHOAL_MAP_RSQRT,
    SHOAL_MAP_RECIPROCAL,
    SHOAL_MAP_FLOOR,
    SHOAL_MAP_CEIL,
    SHOAL_MAP_ROUND,

    /* Compute-bound ops. The last three are binary. */
    SHOAL_MAP_EXP,
    SHOAL_MAP_EXPM1,
    SHOAL_MAP_LOG,
    SHOAL_MAP_LOG1P,
    SHOAL_MAP_SIN,
    SHOAL_MAP_COS,
    SHOAL_MAP_TANH,
    SHOAL_MAP_SIGMOID,
    SHOAL_MAP_POWER,
    SHOAL_MAP_REMAINDER,
    SHOAL_MAP_FLOOR_REMAINDER,

    /* The remaining ops return bool. */
    SHOAL_MAP_IS_NAN,
    SHOAL_MAP_IS_INFINITE,
    SHOAL_MAP_IS_FINITE,
    SHOAL_MAP_EQUAL,
    SHOAL_MAP_NOT_EQUAL,
    SHOAL_MAP_LESS,
    SHOAL_MAP_LESS_EQUAL,
    SHOAL_MAP_GREATER,
    SHOAL_MAP_GREATER_EQUAL,
    SHOAL_MAP_END,
} shoal_map_op;

/* Returns the approximate time of `op`, in units of one memory pass over an operand. */
static inline size_t shoal_map_get_cost_factor(shoal_map_op op)
{
    return op >= SHOAL_MAP_EXP && op < SHOAL_MAP_IS_NAN ? 32 : 3;
}

typedef void shoal_map_loop(void *out, const void *left, const void *right, size_t count);

/* The loops selected for one op and one type. */
typedef struct shoal_map {
    shoal_map_loop *loop; /* Operates on `compute_dtype`. */
    /* An equivalent reduction kernel that operates directly on a narrower `dtype`, or nullptr. */
    shoal_reduce_kernel *reduce;
    shoal_dtype dtype;
    shoal_dtype compute_dtype;
    shoal_dtype result_dtype;
} shoal_map;

typedef struct shoal_map_operand {
    const void *data;
    bool is_scalar; /* `data` is a single element, which is broadcast. */
} shoal_map_operand;

/* Selects the loops for `op` on `dtype`. map_loops.c must define `op` for the compute type of
 * `dtype`. */
shoal_map shoal_map_find(shoal_map_op op, shoal_dtype dtype);

/* Computes out[i] = left[i] op right[i] for `count` elements. */
void shoal_map_run(const shoal_map *map, void *out, shoal_map_operand left, shoal_map_operand right,
                   size_t count);

/* Sums each row of `length` elements. The summation order depends on the instruction set. */
typedef void shoal_row_sum_loop(void *out, const void *in, size_t row_count, size_t length);

typedef void shoal_select_loop(void *out, const void *condition, const void *if_true,
                               const void *if_false, size_t count);

/* Undefined combinations are nullptr. */
typedef struct shoal_map_loops {
    shoal_map_loop *loops[SHOAL_DTYPE_END][SHOAL_MAP_END];
    shoal_row_sum_loop *row_sums[SHOAL_DTYPE_END];
    shoal_select_loop *selects[16 + 1]; /* Indexed by element size. */
} shoal_map_loops;

SHOAL_ISA_DECLARE(shoal_map_loops, shoal_map_loops);

#endif
