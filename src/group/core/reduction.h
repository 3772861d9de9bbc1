/* The reduction operator of one call: a SIMD kernel, or the caller's shoal_reducer. */
#ifndef SHOAL_GROUP_CORE_REDUCTION_H
#define SHOAL_GROUP_CORE_REDUCTION_H

#include <shoal/group.h>

#include "simd/reduce.h"

/* The limit on shoal_reducer.record_bytes. */
constexpr size_t SHOAL_RECORD_BYTES_MAX = 4096;

typedef struct shoal_reduction {
    shoal_reduce_kernel *kernel; /* nullptr if `reducer` is used. */
    shoal_reducer reducer;
    shoal_dtype dtype;
    shoal_op op;
    uint32_t contributor_count;
    size_t element_bytes;
} shoal_reduction;

/* An array of elements. A partial result has the accumulator's type, which may be wider. */
typedef struct shoal_reduction_operand {
    void *data;
    bool is_partial;
} shoal_reduction_operand;

/* Returns SHOAL_INVALID_ARGUMENT if the op, dtype or reducer of `call` is invalid. */
[[nodiscard]] shoal_code shoal_reduction_init(shoal_reduction *reduction,
                                              const shoal_group_call *call,
                                              uint32_t contributor_count, shoal_error *error);

/* Returns the element size of a partial result. */
size_t shoal_reduction_get_partial_bytes(const shoal_reduction *reduction);

void shoal_reduction_apply_custom(const shoal_reduction *reduction,
                                  const shoal_reduce_args *arguments);

/* Reduces the inputs of all contributors in one pass. */
static inline void shoal_reduction_apply(const shoal_reduction *reduction,
                                         const shoal_reduce_args *arguments)
{
    if (reduction->kernel != nullptr) {
        reduction->kernel(arguments);
    } else {
        shoal_reduction_apply_custom(reduction, arguments);
    }
}

/* Reduces `count` elements of one or two operands into `out`, which may alias an operand. If `out`
 * is not partial it receives the final result: an average is divided, and the accumulator is
 * narrowed. */
void shoal_reduction_combine(const shoal_reduction *reduction, shoal_reduction_operand out,
                             const shoal_reduction_operand *operands, uint32_t operand_count,
                             size_t count);

#endif
