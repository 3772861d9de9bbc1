#include "reference_reduce.h"

#include <math.h>
#include <string.h>

#include "simd/half.h"

shoal_dtype get_component_dtype(shoal_dtype dtype)
{
    return dtype == SHOAL_COMPLEX64    ? SHOAL_FLOAT32
           : dtype == SHOAL_COMPLEX128 ? SHOAL_FLOAT64
                                       : dtype;
}

bool is_float(shoal_dtype dtype)
{
    return dtype == SHOAL_FLOAT16 || dtype == SHOAL_BFLOAT16 || dtype == SHOAL_FLOAT32 ||
           dtype == SHOAL_FLOAT64;
}

bool is_reduction_defined(shoal_dtype dtype, shoal_op op)
{
    if (shoal_dtype_size(dtype) == 0 || op >= SHOAL_CUSTOM) {
        return false;
    }
    if (get_component_dtype(dtype) != dtype) {
        return op <= SHOAL_AVG;
    }
    return is_float(dtype) ? op <= SHOAL_MAX : dtype != SHOAL_BOOL || op >= SHOAL_MIN;
}

typedef union element {
    uint16_t half;
    float float32;
    double float64;
} element;

static double load_float(const void *in, shoal_dtype dtype)
{
    element stored;
    memcpy(&stored, in, shoal_dtype_size(dtype));
    return dtype == SHOAL_FLOAT16    ? shoal_float16_to_float(stored.half)
           : dtype == SHOAL_BFLOAT16 ? shoal_bfloat16_to_float(stored.half)
           : dtype == SHOAL_FLOAT32  ? stored.float32
                                     : stored.float64;
}

void store_float(void *out, shoal_dtype dtype, double value)
{
    element stored = {.float64 = value};
    if (dtype == SHOAL_FLOAT16) {
        stored.half = shoal_float16_from_float((float)value);
    } else if (dtype == SHOAL_BFLOAT16) {
        stored.half = shoal_bfloat16_from_float((float)value);
    } else if (dtype == SHOAL_FLOAT32) {
        stored.float32 = (float)value;
    }
    memcpy(out, &stored, shoal_dtype_size(dtype));
}

static double combine_floats(double a, double b, shoal_op op)
{
    if (op != SHOAL_MIN && op != SHOAL_MAX) {
        return op == SHOAL_PRODUCT ? a * b : a + b;
    }
    if (isnan(a) || isnan(b)) {
        return NAN;
    }
    bool a_is_less = a < b || (a == b && signbit(a));
    return a_is_less == (op == SHOAL_MIN) ? a : b;
}

/* One operation in double, rounded to float, has the same result as that operation in float. */
static void reduce_float(const shoal_reduce_args *args, size_t offset, shoal_dtype dtype,
                         shoal_op op)
{
    double total = 0;
    for (uint32_t input = 0; input < args->input_count; input++) {
        double next = load_float((const char *)args->inputs[input] + offset, dtype);
        total = input == 0 ? next : combine_floats(total, next, op);
        total = dtype == SHOAL_FLOAT64 ? total : (float)total;
    }
    if (op == SHOAL_AVG) {
        total /= dtype == SHOAL_FLOAT64 ? (double)args->divisor : (float)args->divisor;
    }
    store_float((char *)args->out + offset, dtype, isnan(total) ? NAN : total);
}

static uint64_t combine_integers(uint64_t a, uint64_t b, bool is_signed, shoal_op op)
{
    switch (op) {
    case SHOAL_PRODUCT:
        return a * b;
    case SHOAL_MIN:
    case SHOAL_MAX:
        return (is_signed ? (int64_t)a < (int64_t)b : a < b) == (op == SHOAL_MIN) ? a : b;
    case SHOAL_AND:
        return a & b;
    case SHOAL_OR:
        return a | b;
    case SHOAL_XOR:
        return a ^ b;
    default:
        return a + b;
    }
}

static void reduce_integer(const shoal_reduce_args *args, size_t offset, shoal_dtype dtype,
                           shoal_op op)
{
    bool is_signed =
        dtype == SHOAL_INT8 || dtype == SHOAL_INT16 || dtype == SHOAL_INT32 || dtype == SHOAL_INT64;
    size_t size_bytes = shoal_dtype_size(dtype);
    size_t unused_bits = 64 - 8 * size_bytes;
    uint64_t total = 0;
    for (uint32_t input = 0; input < args->input_count; input++) {
        uint64_t next = 0;
        memcpy(&next, (const char *)args->inputs[input] + offset, size_bytes);
        if (is_signed) {
            next = (uint64_t)((int64_t)(next << unused_bits) >> unused_bits);
        } else if (dtype == SHOAL_BOOL) {
            next = next != 0;
        }
        total = input == 0 ? next : combine_integers(total, next, is_signed, op);
    }
    if (op == SHOAL_AVG) {
        total = is_signed ? (uint64_t)((int64_t)total / args->divisor) : total / args->divisor;
    }
    memcpy((char *)args->out + offset, &total, size_bytes);
}

void reference_reduce(const shoal_reduce_args *args, shoal_dtype dtype, shoal_op op)
{
    shoal_dtype component = get_component_dtype(dtype);
    size_t size_bytes = args->count * shoal_dtype_size(dtype);
    for (size_t offset = 0; offset < size_bytes; offset += shoal_dtype_size(component)) {
        (is_float(component) ? reduce_float : reduce_integer)(args, offset, component, op);
    }
}
