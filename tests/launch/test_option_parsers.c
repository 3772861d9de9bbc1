#include "check.h"
#include "cli/option_parsers.h"

typedef struct parse_case {
    const char *text;
    uint64_t value;
} parse_case;

static void assert_parses(shoal_option_parser *parse, const parse_case *cases, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t value = 0;
        shoal_error error;
        assert_ok(parse(cases[i].text, &value, &error), &error);
        assert_int_equal(value, cases[i].value);
    }
}

static void assert_rejects(shoal_option_parser *parse, const char *const *texts, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t value;
        shoal_error error;
        assert_int_equal(parse(texts[i], &value, &error), SHOAL_INVALID_ARGUMENT);
        assert_contains(error.message, texts[i]);
    }
}

TEST(sizes_accept_units_and_reject_malformed_input)
{
    const parse_case cases[] = {
        {"4096", 4096},           {"2G", 2 * SHOAL_GIB},  {"2g", 2 * SHOAL_GIB},
        {"2GB", 2 * SHOAL_GIB},   {"2Gi", 2 * SHOAL_GIB}, {"512MiB", 512 * SHOAL_MIB},
        {" 1.5 gb ", 3 << 29},    {".5k", 512},           {"10B", 10},
        {"1T", 1024 * SHOAL_GIB},
    };
    assert_parses(shoal_option_parse_size, cases, SHOAL_COUNT_OF(cases));
    const char *const invalid[] = {"",    "G",    "-1G", "2X",   "1,5G",
                                   "1e3", "0x10", "inf", "1G 5", "9999999T"};
    assert_rejects(shoal_option_parse_size, invalid, SHOAL_COUNT_OF(invalid));
}

TEST(durations_accept_units_and_reject_malformed_input)
{
    const parse_case cases[] = {
        {"0", 0},
        {"30", 30000},
        {"30s", 30000},
        {"250ms", 250},
        {"0.3s", 300},
        {"10m", 600000},
        {"10 min", 600000},
        {"1h30m", 5400000},
        {"1H 30M", 5400000},
        {"2 days", 172800000},
    };
    assert_parses(shoal_option_parse_duration, cases, SHOAL_COUNT_OF(cases));
    const char *const invalid[] = {"", "s", "-1s", "soon", "1:30", "1h30", "1..5s", "nan"};
    assert_rejects(shoal_option_parse_duration, invalid, SHOAL_COUNT_OF(invalid));
}

TEST(counts_must_be_integers_within_uint32)
{
    uint32_t count;
    shoal_error error;
    assert_ok(shoal_option_parse_count(" 010 ", &count, &error), &error);
    assert_int_equal(count, 10);
    const char *const invalid[] = {"", "-1", "1.5", "4x", "4294967296", "99999999999999999999999"};
    assert_rejects(shoal_option_parse_count, invalid, SHOAL_COUNT_OF(invalid));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_accept_units_and_reject_malformed_input),
        cmocka_unit_test(durations_accept_units_and_reject_malformed_input),
        cmocka_unit_test(counts_must_be_integers_within_uint32),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
