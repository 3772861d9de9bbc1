/* Tests conversions of every 16-bit float, and of every rounding boundary. */
#include <math.h>

#include "base/macros.h"
#include "check.h"
#include "simd/half.h"
#include "simd/isa.h"
#include "simd/reduce.h"

constexpr unsigned HALF_COUNT = 1 << 16;
constexpr unsigned SIGN = 0x8000;

typedef struct format {
    shoal_dtype dtype;
    int fraction_bits;
    int bias;
    uint16_t infinity;
    float (*to_float)(uint16_t half);
    uint16_t (*from_float)(float value);
} format;

static const format formats[] = {
    {SHOAL_FLOAT16, 10, 15, 0x7c00, shoal_float16_to_float, shoal_float16_from_float},
    {SHOAL_BFLOAT16, 7, 127, 0x7f80, shoal_bfloat16_to_float, shoal_bfloat16_from_float},
};

/* Decodes `half` from the format's definition. The bits of infinity decode to the power of two
 * above the largest finite value. */
static double decode_half(const format *type, unsigned half)
{
    int exponent = (int)(half & ~SIGN) >> type->fraction_bits;
    unsigned one = 1U << type->fraction_bits;
    double fraction = (double)(half % one) / one;
    double magnitude = exponent == 0 ? ldexp(fraction, 1 - type->bias)
                                     : ldexp(1 + fraction, exponent - type->bias);
    return half & SIGN ? -magnitude : magnitude;
}

static void check_finite_value(const format *type, unsigned half)
{
    float value = (float)decode_half(type, half);
    assert_int_equal(shoal_float_to_bits(type->to_float(half)), shoal_float_to_bits(value));
    assert_int_equal(type->from_float(value), half);

    float tie = (float)((decode_half(type, half) + decode_half(type, half + 1)) / 2);
    assert_int_equal(type->from_float(nextafterf(tie, 0)), half);
    assert_int_equal(type->from_float(tie), half + half % 2);
    assert_int_equal(type->from_float(nextafterf(tie, 2 * tie)), half + 1);
}

TEST(scalar_conversions_follow_the_definition)
{
    for (const format *type = formats; type < formats + SHOAL_COUNT_OF(formats); type++) {
        for (unsigned half = 0; half < HALF_COUNT; half++) {
            if ((half & ~SIGN) < type->infinity) {
                check_finite_value(type, half);
            } else if ((half & ~SIGN) == type->infinity) {
                assert_true(type->to_float(half) == (half & SIGN ? -INFINITY : INFINITY));
                assert_int_equal(type->from_float(type->to_float(half)), half);
            } else {
                assert_true(isnan(type->to_float(half)));
            }
        }
        /* Truncating the first NaN gives infinity, and rounding the second gives zero. */
        assert_true(isnan(type->to_float(type->from_float(shoal_float_from_bits(0x7f800001)))));
        assert_true(isnan(type->to_float(type->from_float(shoal_float_from_bits(0xffffffff)))));
    }
}

static void check_arrays(const format *type)
{
    static uint16_t halves[HALF_COUNT];
    static float floats[HALF_COUNT];
    for (unsigned i = 0; i < HALF_COUNT; i++) {
        halves[i] = (uint16_t)i;
    }
    shoal_widen_elements(floats, halves, HALF_COUNT, type->dtype);
    for (unsigned i = 0; i < HALF_COUNT; i++) {
        assert_int_equal(shoal_float_to_bits(floats[i]), shoal_float_to_bits(type->to_float(i)));
    }

    static const uint16_t low_bits[] = {0, 1, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0xffff};
    for (size_t low = 0; low < SHOAL_COUNT_OF(low_bits); low++) {
        for (unsigned i = 0; i < HALF_COUNT; i++) {
            floats[i] = shoal_float_from_bits(i << 16 | low_bits[low]);
        }
        shoal_narrow_elements(halves, floats, HALF_COUNT, type->dtype);
        for (unsigned i = 0; i < HALF_COUNT; i++) {
            assert_int_equal(halves[i], type->from_float(floats[i]));
        }
    }
}

TEST(array_conversions_match_scalar_conversions)
{
    for (shoal_isa isa = SHOAL_ISA_BASELINE; isa <= shoal_isa_detect(); isa++) {
        shoal_isa_override(isa);
        for (size_t i = 0; i < SHOAL_COUNT_OF(formats); i++) {
            check_arrays(&formats[i]);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scalar_conversions_follow_the_definition),
        cmocka_unit_test(array_conversions_match_scalar_conversions),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
