/* Compares every reduction kernel with the scalar reference, on every instruction set that this CPU
 * supports. */
#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "check.h"
#include "reference_reduce.h"
#include "simd/copy.h"
#include "simd/loops.h"

constexpr uint32_t INPUTS_MAX = 9;
constexpr size_t GUARD_BYTES = 64;
constexpr uint8_t GUARD = 0xa5;
constexpr size_t POOL_BYTES = 8192;

static unsigned short seed[3] = {1, 2, 3};

static size_t draw_below(size_t end)
{
    return (size_t)(erand48(seed) * (double)end);
}

/* Writes a typical value, an edge case of `dtype`, or random bits. */
static void draw_component(uint8_t *out, shoal_dtype dtype)
{
    static const double edges[] = {0.0,   -0.0,    INFINITY, -INFINITY, NAN,       -NAN,
                                   65504, 0x1p-24, 0x1p-133, 0x1p-149,  0x1p-1074, 3.4e38};
    size_t size_bytes = shoal_dtype_size(dtype);
    size_t kind = draw_below(8);
    if (is_float(dtype) && kind > 0) {
        double typical = 8 * erand48(seed) - 4;
        store_float(out, dtype, kind > 1 ? typical : edges[draw_below(SHOAL_COUNT_OF(edges))]);
    } else if (kind >= 4) { /* 0, -1, or the minimum or maximum signed integer. */
        memset(out, kind & 1 ? 0xff : 0, size_bytes);
        out[size_bytes - 1] ^= kind & 2 ? 0x80 : 0;
    } else {
        for (size_t i = 0; i < size_bytes; i++) {
            out[i] = (uint8_t)draw_below(256);
        }
    }
}

/* Random elements of the type under test. Inputs are slices of it. */
static uint8_t pool[POOL_BYTES];

static void fill_pool(shoal_dtype dtype)
{
    shoal_dtype component = get_component_dtype(dtype);
    for (size_t offset = 0; offset < sizeof pool; offset += shoal_dtype_size(component)) {
        draw_component(pool + offset, component);
    }
}

static const uint8_t *draw_slice(shoal_dtype dtype, size_t count)
{
    size_t element_bytes = shoal_dtype_size(dtype);
    return pool + draw_below(sizeof pool / element_bytes - count) * element_bytes;
}

/* Misaligned memory between guard bytes. Inputs have no trailing guard, so that AddressSanitizer
 * detects a read past their end. */
typedef struct buffer {
    uint8_t *start;
    uint8_t *data;
    uint8_t *data_end;
    uint8_t *end;
} buffer;

static buffer buffer_new(size_t size_bytes, size_t guard_after_bytes)
{
    size_t before_bytes = 1 + draw_below(GUARD_BYTES);
    size_t total_bytes = before_bytes + size_bytes + guard_after_bytes;
    uint8_t *start = malloc(total_bytes);
    assert_non_null(start);
    memset(start, GUARD, total_bytes);
    uint8_t *data = start + before_bytes;
    return (buffer){start, data, data + size_bytes, start + total_bytes};
}

static void buffer_check_and_free(buffer checked)
{
    uint8_t guard[GUARD_BYTES];
    memset(guard, GUARD, sizeof guard);
    assert_true(memcmp(checked.start, guard, checked.data - checked.start) == 0);
    assert_true(memcmp(checked.data_end, guard, checked.end - checked.data_end) == 0);
    free(checked.start);
}

static void assert_matches_reference(const void *actual, const shoal_reduce_args *reference,
                                     shoal_dtype dtype, shoal_op op)
{
    if (memcmp(actual, reference->out, reference->count * shoal_dtype_size(dtype)) != 0) {
        fail_msg("%s %s on %s is wrong for %zu elements, %u inputs, divisor %u",
                 shoal_dtype_name(dtype), shoal_op_name(op),
                 shoal_isa_get_name(shoal_isa_get_current()), reference->count,
                 reference->input_count, reference->divisor);
    }
}

/* Computes the reference result into `reference.out`, and runs `check` on each instruction set. */
static void check_on_each_isa(void (*check)(const shoal_reduce_args *reference, shoal_dtype dtype,
                                            shoal_op op),
                              shoal_reduce_args reference, shoal_dtype dtype, shoal_op op)
{
    static uint8_t expected[POOL_BYTES];
    reference.out = expected;
    reference_reduce(&reference, dtype, op);
    shoal_isa best = shoal_isa_detect();
    for (shoal_isa isa = SHOAL_ISA_BASELINE; isa <= best; isa++) {
        shoal_isa_override(isa);
        check(&reference, dtype, op);
    }
}

static void check_direct(const shoal_reduce_args *reference, shoal_dtype dtype, shoal_op op)
{
    size_t size_bytes = reference->count * shoal_dtype_size(dtype);
    buffer out = buffer_new(size_bytes, GUARD_BYTES);
    buffer second_output = buffer_new(size_bytes, GUARD_BYTES);
    shoal_reduce_args args = *reference;
    args.out = out.data;
    args.second_output = draw_below(2) ? second_output.data : nullptr;
    shoal_find_reduce_kernel(dtype, op)(&args);
    assert_matches_reference(out.data, reference, dtype, op);
    if (args.second_output != nullptr) {
        assert_matches_reference(second_output.data, reference, dtype, op);
    }
    buffer_check_and_free(second_output);
    buffer_check_and_free(out);
}

static void check_in_place(const shoal_reduce_args *reference, shoal_dtype dtype, shoal_op op)
{
    size_t size_bytes = reference->count * shoal_dtype_size(dtype);
    buffer copies[INPUTS_MAX] = {};
    const void *inputs[INPUTS_MAX];
    for (uint32_t i = 0; i < reference->input_count; i++) {
        copies[i] = buffer_new(size_bytes, 0);
        inputs[i] = memcpy(copies[i].data, reference->inputs[i], size_bytes);
    }
    shoal_reduce_args args = *reference;
    args.inputs = inputs;
    args.out = copies[draw_below(args.input_count)].data;
    args.second_output = copies[draw_below(args.input_count)].data;
    shoal_find_reduce_kernel(dtype, op)(&args);
    assert_matches_reference(args.out, reference, dtype, op);
    assert_matches_reference(args.second_output, reference, dtype, op);
    for (uint32_t i = 0; i < reference->input_count; i++) {
        buffer_check_and_free(copies[i]);
    }
}

static void check_through_accumulators(const shoal_reduce_args *reference, shoal_dtype dtype,
                                       shoal_op op)
{
    shoal_dtype accumulator = shoal_get_accumulator_dtype(dtype, op);
    if (accumulator == dtype) {
        return;
    }
    buffer wide[INPUTS_MAX] = {};
    const void *inputs[INPUTS_MAX];
    for (uint32_t i = 0; i < reference->input_count; i++) {
        wide[i] = buffer_new(reference->count * shoal_dtype_size(accumulator), GUARD_BYTES);
        shoal_widen_elements(wide[i].data, reference->inputs[i], reference->count, dtype);
        inputs[i] = wide[i].data;
    }
    shoal_reduce_args args = *reference;
    args.inputs = inputs;
    args.out = wide[0].data;
    shoal_find_reduce_kernel(accumulator, op)(&args);

    buffer out = buffer_new(reference->count * shoal_dtype_size(dtype), GUARD_BYTES);
    shoal_narrow_elements(out.data, args.out, reference->count, dtype);
    assert_matches_reference(out.data, reference, dtype, op);
    buffer_check_and_free(out);
    for (uint32_t i = 0; i < reference->input_count; i++) {
        buffer_check_and_free(wide[i]);
    }
}

static void check_all_modes(const shoal_reduce_args *reference, shoal_dtype dtype, shoal_op op)
{
    check_direct(reference, dtype, op);
    check_in_place(reference, dtype, op);
    check_through_accumulators(reference, dtype, op);
}

static void check_random_reduction(shoal_dtype dtype, shoal_op op, size_t count)
{
    const void *inputs[INPUTS_MAX];
    uint32_t input_count = 1 + draw_below(INPUTS_MAX);
    for (uint32_t i = 0; i < input_count; i++) {
        inputs[i] = draw_slice(dtype, count);
    }
    uint32_t divisors[] = {input_count, input_count, 1, 1 + draw_below(70000), UINT32_MAX};
    shoal_reduce_args args = {
        .inputs = inputs,
        .input_count = input_count,
        .divisor = op == SHOAL_AVG ? divisors[draw_below(SHOAL_COUNT_OF(divisors))] : 0,
        .count = count,
    };
    check_on_each_isa(check_all_modes, args, dtype, op);
}

TEST(kernels_exist_exactly_for_defined_reductions)
{
    for (shoal_dtype dtype = 0; dtype <= SHOAL_DTYPE_END; dtype++) {
        for (shoal_op op = 0; op <= SHOAL_CUSTOM + 1; op++) {
            assert_int_equal(shoal_find_reduce_kernel(dtype, op) != nullptr,
                             is_reduction_defined(dtype, op));
        }
    }
    assert_null(shoal_find_reduce_kernel((shoal_dtype)-1, SHOAL_SUM));
    assert_null(shoal_find_reduce_kernel(SHOAL_INT32, (shoal_op)-1));
}

TEST(kernels_match_the_reference)
{
    for (shoal_dtype dtype = 0; dtype < SHOAL_DTYPE_END; dtype++) {
        if (shoal_dtype_size(dtype) == 0) {
            continue;
        }
        fill_pool(dtype);
        for (shoal_op op = 0; op < SHOAL_CUSTOM; op++) {
            for (size_t count = 0; count < 400 && is_reduction_defined(dtype, op);) {
                check_random_reduction(dtype, op, count);
                count += 1 + (count < 70 ? 0 : draw_below(40));
            }
        }
    }
}

/* Integer averages switch algorithms at the input count where a float can no longer represent the
 * sum exactly. */
TEST(averages_of_many_integers_are_exact)
{
    static const struct {
        shoal_dtype dtype;
        uint32_t input_count;
        size_t count;
    } cases[] = {
        {SHOAL_INT8, 257, 300},   {SHOAL_UINT8, 257, 300},   {SHOAL_INT16, 256, 300},
        {SHOAL_INT16, 1001, 300}, {SHOAL_UINT16, 256, 300},  {SHOAL_UINT16, 257, 300},
        {SHOAL_INT32, 1001, 300}, {SHOAL_UINT32, 1001, 300}, {SHOAL_UINT32, (1 << 20) + 1, 1},
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(cases); i++) {
        uint32_t input_count = cases[i].input_count;
        const void **inputs = calloc(input_count, sizeof *inputs);
        assert_non_null(inputs);
        /* Repeating one input makes the sums extreme, and close to a multiple of the divisor. */
        fill_pool(cases[i].dtype);
        memset(pool, 0xff, shoal_dtype_size(cases[i].dtype));
        for (uint32_t input = 0; input < input_count; input++) {
            inputs[input] = pool;
        }
        inputs[0] = draw_slice(cases[i].dtype, cases[i].count);
        shoal_reduce_args args = {.inputs = inputs,
                                  .input_count = input_count,
                                  .divisor = input_count,
                                  .count = cases[i].count};
        check_on_each_isa(check_direct, args, cases[i].dtype, SHOAL_AVG);
        free(inputs);
    }
}

TEST(streaming_copy_writes_only_the_requested_bytes)
{
    fill_pool(SHOAL_UINT8);
    for (size_t size_bytes = 0; size_bytes < 600; size_bytes++) {
        const uint8_t *in = draw_slice(SHOAL_UINT8, size_bytes);
        buffer out = buffer_new(size_bytes, GUARD_BYTES);
        shoal_copy_streaming(out.data, in, size_bytes);
        assert_memory_equal(out.data, in, size_bytes);
        buffer_check_and_free(out);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_exist_exactly_for_defined_reductions),
        cmocka_unit_test(kernels_match_the_reference),
        cmocka_unit_test(averages_of_many_integers_are_exact),
        cmocka_unit_test(streaming_copy_writes_only_the_requested_bytes),
    };
    print_message("instruction sets up to %s\n", shoal_isa_get_name(shoal_isa_detect()));
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
