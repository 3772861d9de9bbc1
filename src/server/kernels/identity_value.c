#include "server/kernels/identity_value.h"

#include <math.h>

#include "server/kernels/kernel_util.h"
#include "simd/cast.h"

/* Returns the maximum or minimum value of `dtype` in the low bytes of the result. The bit pattern
 * just below an infinity's is the finite value of largest magnitude. */
static uint64_t get_limit_bits(shoal_dtype dtype, bool is_maximum, bool finite)
{
    if (shoal_types_contain(SHOAL_TYPES_FLOAT, dtype)) {
        uint64_t bits = 0;
        shoal_cast(&bits, dtype, &(double){is_maximum ? INFINITY : -INFINITY}, SHOAL_FLOAT64, 1);
        return bits - finite;
    }
    bool is_signed = shoal_types_contain(SHOAL_TYPES_SIGNED, dtype);
    uint64_t minimum = is_signed ? UINT64_C(1) << (8 * shoal_dtype_size(dtype) - 1) : 0;
    return minimum - is_maximum;
}

void shoal_fill_identity_value(shoal_tensor *tensor, shoal_map_op op, bool finite)
{
    uint64_t bits = 0;
    if (op == SHOAL_MAP_MINIMUM || op == SHOAL_MAP_MAXIMUM) {
        bits = get_limit_bits(tensor->dtype, op == SHOAL_MAP_MINIMUM, finite);
    } else if (op == SHOAL_MAP_MULTIPLY || op == SHOAL_MAP_AND) {
        shoal_cast(&bits, tensor->dtype, &(int32_t){1}, SHOAL_INT32, 1);
    }
    shoal_fill(tensor->data, &bits, shoal_dtype_size(tensor->dtype), tensor->count);
}
