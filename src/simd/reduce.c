#include "simd/reduce.h"

#include "simd/loops.h"

shoal_reduce_kernel *shoal_find_reduce_kernel(shoal_dtype dtype, shoal_op op)
{
    if ((unsigned)dtype >= SHOAL_DTYPE_END || (unsigned)op >= SHOAL_CUSTOM) {
        return nullptr;
    }
    return SHOAL_ISA_SELECT(shoal_reduce_loops)->kernels[dtype][op];
}

shoal_dtype shoal_get_accumulator_dtype(shoal_dtype dtype, shoal_op op)
{
    switch (dtype) {
    case SHOAL_FLOAT16:
    case SHOAL_BFLOAT16:
        return op == SHOAL_SUM || op == SHOAL_AVG || op == SHOAL_PRODUCT ? SHOAL_FLOAT32 : dtype;
    case SHOAL_INT8:
    case SHOAL_INT16:
    case SHOAL_INT32:
        return op == SHOAL_AVG ? SHOAL_INT64 : dtype;
    case SHOAL_UINT8:
    case SHOAL_UINT16:
    case SHOAL_UINT32:
        return op == SHOAL_AVG ? SHOAL_UINT64 : dtype;
    default:
        return dtype;
    }
}

void shoal_widen_elements(void *out, const void *in, size_t count, shoal_dtype dtype)
{
    SHOAL_ISA_SELECT(shoal_convert_loops)->dtypes[dtype].widen(out, in, count);
}

void shoal_narrow_elements(void *out, const void *in, size_t count, shoal_dtype dtype)
{
    SHOAL_ISA_SELECT(shoal_convert_loops)->dtypes[dtype].narrow(out, in, count);
}
