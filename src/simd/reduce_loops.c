/* The reduction kernels. Built once per instruction set.
 *
 * All kernels are instances of one loop. It loads a vector of stored elements from each input,
 * unpacks it into one or more accumulator vectors ("parts"), combines those across the inputs,
 * finalizes them, and packs them for storing. A block of accumulators stays in registers during the
 * iteration over the inputs. Any number of inputs therefore takes one pass, and a result is stored
 * only after all its inputs have been read, which allows aliasing. */
#include "simd/loops.h"
#include "simd/reduce_ops.h"

/* Enough accumulators to hide the latency of an op and the overhead of the loop over the inputs. */
constexpr unsigned BLOCK_PARTS = 4;

typedef struct kernel_ops {
    size_t element_bytes;
    unsigned part_count; /* Accumulator vectors per stored vector: 1, 2 or 4. */
    vec (*unpack)(const char *stored, unsigned part);
    vec (*pack)(const vec *parts);
    vec (*combine)(vec left, vec right);
    vec (*finalize)(vec total, uint32_t divisor);
} kernel_ops;

VEC_TEMPLATE void reduce_block(const kernel_ops *ops, const shoal_reduce_args *args, size_t offset)
{
    const unsigned parts = ops->part_count;
    const unsigned stored_count = BLOCK_PARTS / parts;
    vec totals[BLOCK_PARTS];
    const char *in = (const char *)args->inputs[0] + offset;
    VEC_UNROLLED
    for (unsigned i = 0; i < BLOCK_PARTS; i++) {
        totals[i] = ops->unpack(in + i / parts * sizeof(vec), i % parts);
    }
    for (size_t input = 1; input < args->input_count; input++) {
        in = (const char *)args->inputs[input] + offset;
        VEC_UNROLLED
        for (unsigned i = 0; i < BLOCK_PARTS; i++) {
            vec next = ops->unpack(in + i / parts * sizeof(vec), i % parts);
            totals[i] = ops->combine(totals[i], next);
        }
    }
    VEC_UNROLLED
    for (unsigned i = 0; i < BLOCK_PARTS; i++) {
        totals[i] = ops->finalize(totals[i], args->divisor);
    }
    VEC_UNROLLED
    for (unsigned i = 0; i < stored_count; i++) {
        totals[i] = ops->pack(&totals[i * parts]);
        vec_store((char *)args->out + offset + i * sizeof(vec), totals[i]);
    }
    if (args->second_output != nullptr) {
        VEC_UNROLLED
        for (unsigned i = 0; i < stored_count; i++) {
            vec_store((char *)args->second_output + offset + i * sizeof(vec), totals[i]);
        }
    }
}

/* These two are not inlined, because their copies would be half of the kernels' code size. */
static __attribute__((noinline)) vec load_any_short(const char *in, size_t size_bytes)
{
    return vec_load_short(in, size_bytes);
}

static __attribute__((noinline)) void store_short(const shoal_reduce_args *args, vec result,
                                                  size_t offset, size_t size_bytes)
{
    vec_store_short((char *)args->out + offset, result, size_bytes);
    if (args->second_output != nullptr) {
        vec_store_short((char *)args->second_output + offset, result, size_bytes);
    }
}

/* Inlines the common sizes, one scalar or one full vector, for which a call would double the
 * cost. */
static inline vec load_short(const void *input, size_t offset, size_t size_bytes)
{
    const char *in = (const char *)input + offset;
    return size_bytes == 8             ? vec_load_short(in, 8)
           : size_bytes == 4           ? vec_load_short(in, 4)
           : size_bytes == sizeof(vec) ? vec_load(in)
                                       : load_any_short(in, size_bytes);
}

/* Reduces a tail of at most one stored vector. */
VEC_TEMPLATE void reduce_tail(const kernel_ops *ops, const shoal_reduce_args *args, size_t offset,
                              size_t size_bytes)
{
    const unsigned parts = ops->part_count;
    vec totals[BLOCK_PARTS];
    vec stored = load_short(args->inputs[0], offset, size_bytes);
    VEC_UNROLLED
    for (unsigned part = 0; part < parts; part++) {
        totals[part] = ops->unpack((const char *)&stored, part);
    }
    for (size_t input = 1; input < args->input_count; input++) {
        stored = load_short(args->inputs[input], offset, size_bytes);
        VEC_UNROLLED
        for (unsigned part = 0; part < parts; part++) {
            totals[part] = ops->combine(totals[part], ops->unpack((const char *)&stored, part));
        }
    }
    VEC_UNROLLED
    for (unsigned part = 0; part < parts; part++) {
        totals[part] = ops->finalize(totals[part], args->divisor);
    }
    store_short(args, ops->pack(totals), offset, size_bytes);
}

VEC_TEMPLATE void reduce_array(const kernel_ops *ops, const shoal_reduce_args *args)
{
    const size_t size_bytes = args->count * ops->element_bytes;
    const size_t block_bytes = BLOCK_PARTS / ops->part_count * sizeof(vec);
    size_t offset = 0;
    if (size_bytes >= block_bytes) {
        /* Stores cannot alias a local copy, so its fields stay in registers. */
        const shoal_reduce_args copy = *args;
        for (; offset + block_bytes <= size_bytes; offset += block_bytes) {
            reduce_block(ops, &copy, offset);
        }
    }
    for (; offset < size_bytes; offset += sizeof(vec)) {
        reduce_tail(ops, args, offset, shoal_min(size_bytes - offset, sizeof(vec)));
    }
    vec_zero_upper();
}

#define KERNEL(name, ...)                            \
    static void name(const shoal_reduce_args *args)  \
    {                                                \
        static const kernel_ops ops = {__VA_ARGS__}; \
        reduce_array(&ops, args);                    \
    }

/* The leading kernel_ops fields for a type that is its own accumulator. */
#define AS_STORED(element_bytes) element_bytes, 1, unpack_identity, pack_identity

#define SUM_KERNELS(type, lanes, ...)                              \
    KERNEL(sum_##type, __VA_ARGS__, add_##lanes, finalize_##lanes) \
    KERNEL(avg_##type, __VA_ARGS__, add_##lanes, divide_##lanes)

#define FLOAT_KERNELS(type, lanes, ...)                                     \
    SUM_KERNELS(type, lanes, __VA_ARGS__)                                   \
    KERNEL(product_##type, __VA_ARGS__, multiply_##lanes, finalize_##lanes) \
    KERNEL(min_##type, __VA_ARGS__, minimum_##lanes, finalize_##lanes)      \
    KERNEL(max_##type, __VA_ARGS__, maximum_##lanes, finalize_##lanes)

#define BIT_KERNELS(type, ...)                                   \
    KERNEL(and_##type, __VA_ARGS__, bits_and, finalize_identity) \
    KERNEL(or_##type, __VA_ARGS__, bits_or, finalize_identity)   \
    KERNEL(xor_##type, __VA_ARGS__, bits_xor, finalize_identity)

#define INTEGER_KERNELS(bits)                                                            \
    BIT_KERNELS(bits, AS_STORED((bits) / 8))                                             \
    KERNEL(sum_##bits, AS_STORED((bits) / 8), add_##bits, finalize_identity)             \
    KERNEL(product_##bits, AS_STORED((bits) / 8), multiply_##bits, finalize_identity)    \
    KERNEL(min_int##bits, AS_STORED((bits) / 8), minimum_int##bits, finalize_identity)   \
    KERNEL(max_int##bits, AS_STORED((bits) / 8), maximum_int##bits, finalize_identity)   \
    KERNEL(min_uint##bits, AS_STORED((bits) / 8), minimum_uint##bits, finalize_identity) \
    KERNEL(max_uint##bits, AS_STORED((bits) / 8), maximum_uint##bits, finalize_identity)

FLOAT_KERNELS(float16, float32, 2, 2, unpack_float16, vec_narrow_float16)
FLOAT_KERNELS(bfloat16, float32, 2, 2, unpack_bfloat16, pack_bfloat16)
FLOAT_KERNELS(float32, float32, AS_STORED(4))
FLOAT_KERNELS(float64, float64, AS_STORED(8))
SUM_KERNELS(complex64, float32, AS_STORED(8))
SUM_KERNELS(complex128, float64, AS_STORED(16))
BIT_KERNELS(boolean, 1, 1, unpack_bool, pack_bool)
INTEGER_KERNELS(8)
INTEGER_KERNELS(16)
INTEGER_KERNELS(32)
INTEGER_KERNELS(64)
KERNEL(avg_int64, AS_STORED(8), add_64, divide_int64)
KERNEL(avg_uint64, AS_STORED(8), add_64, divide_uint64)

/* Averages any number of narrow integers, using 64-bit totals in memory. */
static void average_widened(const shoal_reduce_args *args, shoal_dtype dtype)
{
    constexpr size_t BATCH = 256;
    const size_t element_bytes = shoal_dtype_size(dtype);
    shoal_reduce_kernel *divide =
        shoal_get_accumulator_dtype(dtype, SHOAL_AVG) == SHOAL_INT64 ? avg_int64 : avg_uint64;
    for (size_t done = 0; done < args->count; done += BATCH) {
        const size_t offset = done * element_bytes;
        uint64_t totals[BATCH] = {};
        uint64_t next[BATCH];
        shoal_reduce_args step = {
            .out = totals,
            .inputs = (const void *[]){totals, next},
            .input_count = 2,
            .divisor = args->divisor,
            .count = shoal_min(args->count - done, BATCH),
        };
        for (size_t input = 0; input < args->input_count; input++) {
            shoal_widen_elements(next, (const char *)args->inputs[input] + offset, step.count,
                                 dtype);
            (input + 1 < args->input_count ? sum_64 : divide)(&step);
        }
        shoal_narrow_elements((char *)args->out + offset, totals, step.count, dtype);
        if (args->second_output != nullptr) {
            shoal_narrow_elements((char *)args->second_output + offset, totals, step.count, dtype);
        }
    }
}

#define AVERAGE_KERNEL(type, dtype, inputs_max, ...)      \
    static void avg_##type(const shoal_reduce_args *args) \
    {                                                     \
        static const kernel_ops ops = {__VA_ARGS__};      \
        if (args->input_count <= (inputs_max)) {          \
            reduce_array(&ops, args);                     \
        } else {                                          \
            average_widened(args, dtype);                 \
        }                                                 \
    }

#define SMALL_AVERAGE_KERNEL(type, dtype, bits)                                                   \
    AVERAGE_KERNEL(type, dtype, FLOAT32_EXACT_INPUTS_MAX, (bits) / 8, 32 / (bits), unpack_##type, \
                   pack_##bits, add_32, divide_small)

SMALL_AVERAGE_KERNEL(int8, SHOAL_INT8, 8)
SMALL_AVERAGE_KERNEL(uint8, SHOAL_UINT8, 8)
SMALL_AVERAGE_KERNEL(int16, SHOAL_INT16, 16)
SMALL_AVERAGE_KERNEL(uint16, SHOAL_UINT16, 16)
AVERAGE_KERNEL(int32, SHOAL_INT32, FLOAT64_EXACT_INPUTS_MAX, 4, 2, unpack_int32, pack_32, add_64,
               divide_int32)
AVERAGE_KERNEL(uint32, SHOAL_UINT32, FLOAT64_EXACT_INPUTS_MAX, 4, 2, unpack_uint32, pack_32, add_64,
               divide_uint32)

#define SUM_OPS(type) [SHOAL_SUM] = sum_##type, [SHOAL_AVG] = avg_##type
#define ORDER_OPS(type) [SHOAL_MIN] = min_##type, [SHOAL_MAX] = max_##type
#define BIT_OPS(type) [SHOAL_AND] = and_##type, [SHOAL_OR] = or_##type, [SHOAL_XOR] = xor_##type
#define FLOAT_OPS(type) SUM_OPS(type), [SHOAL_PRODUCT] = product_##type, ORDER_OPS(type)
#define INTEGER_OPS(type, bits)                                                           \
    [SHOAL_SUM] = sum_##bits, [SHOAL_AVG] = avg_##type, [SHOAL_PRODUCT] = product_##bits, \
    ORDER_OPS(type), BIT_OPS(bits)

const shoal_reduce_loops SHOAL_ISA_NAME(shoal_reduce_loops) = {{
    [SHOAL_FLOAT16] = {FLOAT_OPS(float16)},
    [SHOAL_BFLOAT16] = {FLOAT_OPS(bfloat16)},
    [SHOAL_FLOAT32] = {FLOAT_OPS(float32)},
    [SHOAL_FLOAT64] = {FLOAT_OPS(float64)},
    [SHOAL_COMPLEX64] = {SUM_OPS(complex64)},
    [SHOAL_COMPLEX128] = {SUM_OPS(complex128)},
    [SHOAL_INT8] = {INTEGER_OPS(int8, 8)},
    [SHOAL_INT16] = {INTEGER_OPS(int16, 16)},
    [SHOAL_INT32] = {INTEGER_OPS(int32, 32)},
    [SHOAL_INT64] = {INTEGER_OPS(int64, 64)},
    [SHOAL_UINT8] = {INTEGER_OPS(uint8, 8)},
    [SHOAL_UINT16] = {INTEGER_OPS(uint16, 16)},
    [SHOAL_UINT32] = {INTEGER_OPS(uint32, 32)},
    [SHOAL_UINT64] = {INTEGER_OPS(uint64, 64)},
    [SHOAL_BOOL] = {[SHOAL_MIN] = and_boolean, [SHOAL_MAX] = or_boolean, BIT_OPS(boolean)},
}};
