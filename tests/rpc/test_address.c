/* Parsing and classification of addresses, and asynchronous lookups. */
#include "base/macros.h"
#include "check.h"
#include "rpc/net/resolve.h"

static shoal_address make_address(const char *host)
{
    shoal_address address;
    assert_true(shoal_address_from_host(host, 80, &address));
    return address;
}

TEST(host_port_parsing_accepts_common_forms)
{
    const struct {
        const char *text;
        int default_port;
        const char *formatted;
    } cases[] = {
        {"node-1.example:2222", -1, "node-1.example:2222"},
        {" GRPC://ps_0:1\r\n", -1, "ps_0:1"},
        {"[::1]:65535", -1, "[::1]:65535"},
        {"[fe80::1%lo]:7", -1, "[fe80::1%lo]:7"},
        {":0", -1, ":0"},
        {"10.0.0.1", 5, "10.0.0.1:5"},
        {"fd00::2", 5, "[fd00::2]:5"},
        {"[fd00::2]", 5, "[fd00::2]:5"},
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(cases); i++) {
        shoal_error error;
        shoal_host_port parts;
        char text[SHOAL_HOST_PORT_TEXT_BYTES];
        assert_ok(shoal_host_port_parse(cases[i].text, cases[i].default_port, &parts, &error),
                  &error);
        assert_string_equal(shoal_host_port_format(parts.host, parts.port, text),
                            cases[i].formatted);
    }
}

TEST(the_error_for_an_invalid_address_has_the_text_and_cause)
{
    const char *const cases[][2] = {
        {"", "lacks a port"},         {"host", "lacks a port"},
        {"host:", "not a number"},    {"host:65536", "not a number"},
        {"host:-1", "not a number"},  {"host:4294967297", "not a number"},
        {"::1:80", "brackets"},       {"[::1:80", "closing bracket"},
        {"[::1]80", "not a number"},  {"a b:80", "host is not a name"},
        {"http://a:80", "HOST:PORT"},
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(cases); i++) {
        shoal_error error;
        shoal_host_port parts;
        assert_int_equal(shoal_host_port_parse(cases[i][0], -1, &parts, &error),
                         SHOAL_INVALID_ARGUMENT);
        assert_contains(error.message, cases[i][0]);
        assert_contains(error.message, cases[i][1]);
    }
}

TEST(a_mapped_address_equals_its_ipv4_address)
{
    shoal_address mapped = {};
    assert_int_equal(uv_ip6_addr("::ffff:127.0.0.2", 9, &mapped.v6), 0);
    shoal_address ipv4 = make_address("127.0.0.2");
    char text[SHOAL_ADDRESS_TEXT_BYTES];
    assert_string_equal(shoal_address_format(&mapped, text), "127.0.0.2:9");
    assert_true(shoal_address_is_same_host(&mapped, &ipv4));
    assert_true(shoal_address_is_loopback(&mapped));
    assert_true(shoal_address_is_local(&mapped));
}

TEST(loopback_and_wildcard_addresses_are_recognized)
{
    const struct {
        const char *host;
        bool loopback, wildcard;
    } cases[] = {{"::1", true, false},     {"127.0.1.1", true, false},  {"", false, true},
                 {"0.0.0.0", false, true}, {"192.0.2.1", false, false}, {"7f00::", false, false}};
    for (size_t i = 0; i < SHOAL_COUNT_OF(cases); i++) {
        shoal_address address = make_address(cases[i].host);
        assert_int_equal(shoal_address_is_loopback(&address), cases[i].loopback);
        assert_int_equal(shoal_address_is_wildcard(&address), cases[i].wildcard);
    }
}

TEST(a_cidr_contains_exactly_its_addresses)
{
    const char *const cases[][3] = {
        /* A network, an address inside it, and an address outside it. */
        {"10.1.2.3/8", "10.255.255.255", "11.0.0.0"},
        {" 192.168.4.0/23\n", "192.168.5.255", "192.168.6.0"},
        {"0.0.0.0/0", "255.1.1.1", "fd00::1"},
        {"10.0.0.7", "::ffff:10.0.0.7", "10.0.0.6"},
        {"FD00::/7", "fc12::1", "fe00::"},
        {"::1", "::1", "0.0.0.1"},
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(cases); i++) {
        shoal_error error;
        shoal_cidr network;
        shoal_address inside = make_address(cases[i][1]);
        shoal_address outside = make_address(cases[i][2]);
        assert_ok(shoal_cidr_parse(cases[i][0], &network, &error), &error);
        assert_true(shoal_cidr_contains(&network, &inside));
        assert_false(shoal_cidr_contains(&network, &outside));
    }

    const char *const invalid[] = {"",       "/8",     "10.0.0.0/", "10.0.0.0/33",
                                   "10.0/8", "::/129", "host/8"};
    for (size_t i = 0; i < SHOAL_COUNT_OF(invalid); i++) {
        assert_int_equal(shoal_cidr_parse(invalid[i], &(shoal_cidr){}, nullptr),
                         SHOAL_INVALID_ARGUMENT);
    }
}

static void on_resolved(void *context, const shoal_address_list *addresses,
                        const shoal_error *error)
{
    assert_null(error);
    assert_true(shoal_address_is_loopback(&addresses->items[0]));
    assert_int_equal(shoal_address_get_port(&addresses->items[0]), 77);
    ++*(int *)context;
}

TEST(a_lookup_completes_unless_it_is_cancelled)
{
    uv_loop_t loop;
    assert_int_equal(uv_loop_init(&loop), 0);
    int result_count = 0;
    for (int i = 0; i < 4; i++) {
        shoal_error error;
        shoal_lookup *lookup;
        assert_ok(shoal_lookup_start(&loop, i % 2 ? "localhost" : "127.0.0.1", 77, on_resolved,
                                     &result_count, &lookup, &error),
                  &error);
        if (i < 2) {
            shoal_lookup_cancel(lookup);
        }
    }
    assert_int_equal(result_count, 0);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(result_count, 2);
    assert_int_equal(uv_loop_close(&loop), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(host_port_parsing_accepts_common_forms),
        cmocka_unit_test(the_error_for_an_invalid_address_has_the_text_and_cause),
        cmocka_unit_test(a_mapped_address_equals_its_ipv4_address),
        cmocka_unit_test(loopback_and_wildcard_addresses_are_recognized),
        cmocka_unit_test(a_cidr_contains_exactly_its_addresses),
        cmocka_unit_test(a_lookup_completes_unless_it_is_cancelled),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
