/* Valid and invalid server definitions and cluster specs. */
#include <shoal/server.h>

#include "base/macros.h"
#include "check.h"

static const shoal_server_options native = {.engine = SHOAL_ENGINE_NATIVE};

typedef struct test_case {
    const char *spec;
    const char *job_name;
    int32_t task_index;
    const char *expected;
} test_case;

TEST(every_spec_format_selects_the_expected_task)
{
    /* The base64 specs encode {"ps":["a:1"],"~~~?":[]}, with or without a trailing space. */
    static const test_case cases[] = {
        {"{\"ps\": [\"a:1\"]}", nullptr, -1, "grpc://a:1"},
        {"{\"ps\": [\"a:1\", \"b:2\"], \"worker\": [\"c:3\"]}", "ps", 1, "grpc://b:2"},
        {"{\"ps\": [\"a:1\", \"b:2\"], \"worker\": [\"c:3\"]}", "worker", -1, "grpc://c:3"},
        {"{\"ps\": {\"7\": \"a:1\", \"2\": \"[::1]:2\"}}", nullptr, 2, "grpc://[::1]:2"},
        {"{\"ps\": {\"7\": \" grpc://a:1 \"}}", nullptr, -1, "grpc://a:1"},
        {"\xef\xbb\xbf\r\n{\r\n\t\"ps\": [\"a:1\"]\r\n}\r\n\r\n", nullptr, -1, "grpc://a:1"},
        {"{\"cluster\": {\"ps\": [\"a:1\", \"b:2\"], \"chief\": [\"c:3\"]},"
         " \"task\": {\"type\": \"ps\", \"index\": 1}, \"environment\": \"cloud\"}",
         nullptr, -1, "grpc://b:2"},
        {"{\"cluster\": {\"ps\": [\"a:1\", \"b:2\"]}, \"task\": {\"index\": \"1\"}}", nullptr, -1,
         "grpc://b:2"},
        {"{\"cluster\": {\"ps\": [\"a:1\", \"b:2\"], \"chief\": [\"c:3\"]},"
         " \"task\": {\"type\": \"ps\", \"index\": 1}}",
         "chief", -1, "grpc://c:3"},
        {"eyJwcyI6WyJhOjEiXSwifn5+PyI6W119IA==", "ps", -1, "grpc://a:1"},
        {"eyJwcyI6WyJhOjEiXSwifn5-PyI6W119IA", "ps", -1, "grpc://a:1"},
        {"eyJwcyI6WyJhOjEi\r\nXSwifn5+PyI6W119\r\n", "ps", -1, "grpc://a:1"},
    };
    for (const test_case *entry = cases; entry < cases + SHOAL_COUNT_OF(cases); entry++) {
        shoal_server *server = nullptr;
        shoal_error error;
        assert_ok(shoal_server_new_from_json(entry->spec, entry->job_name, entry->task_index,
                                             &native, &server, &error),
                  &error);
        assert_string_equal(shoal_server_target(server), entry->expected);
        shoal_server_free(server);
    }
}

TEST(an_invalid_spec_fails_with_its_cause)
{
    static const test_case cases[] = {
        {" \r\n", nullptr, -1, "is empty"},
        {"cluster.json", nullptr, -1, "neither a JSON object nor base64"},
        {"{\"ps\": [\"a:1\",]}", nullptr, -1, "line 1, column 15"},
        {"{\"ps\": [\"a:1\"], \"ps\": [\"b:2\"]}", nullptr, -1, "duplicate"},
        {"{}", nullptr, -1, "no jobs"},
        {"{\"ps\": []}", nullptr, -1, "no tasks"},
        {"{\"ps\": \"a:1\"}", nullptr, -1, "must be a list"},
        {"{\"ps\": [2222]}", nullptr, -1, "must be a string"},
        {"{\"ps\": {\"first\": \"a:1\"}}", nullptr, -1, "\"first\" in the job \"ps\""},
        {"{\"ps\": {\"1\": \"a:1\", \"01\": \"b:2\"}}", nullptr, 1, "twice"},
        {"{\"ps\": [\"a:1\"], \"worker\": [\"b:2\"]}", nullptr, 0, "--job-name"},
        {"{\"ps\": [\"a:1\", \"b:2\"]}", nullptr, -1, "--task-index"},
        {"{\"ps\": [\"a:1\"]}", "ps", 1, "has no task 1"},
        {"{\"ps\": [\"a:1\"]}", "PS", 0, "no job \"PS\", but has \"ps\""},
        {"{\"p/s\": [\"a:1\"]}", nullptr, 0, "cannot name a device"},
        {"{\"ps\": [\"a:1\", \"b\"]}", nullptr, 0, "task 1 of the job \"ps\""},
        {"{\"ps\": [\"a:65536\"]}", nullptr, 0, "65536"},
        {"{\"cluster\": {\"ps\": [\"a:1\"]}, \"task\": {\"index\": 0.5}}", nullptr, -1,
         "non-negative integer"},
        {"{\"cluster\": {\"ps\": [\"a:1\"]}, \"rpc_layer\": \"grpc+verbs\"}", nullptr, 0,
         "grpc+verbs"},
    };
    for (const test_case *entry = cases; entry < cases + SHOAL_COUNT_OF(cases); entry++) {
        shoal_server *server;
        shoal_error error;
        assert_int_equal(shoal_server_new_from_json(entry->spec, entry->job_name, entry->task_index,
                                                    &native, &server, &error),
                         SHOAL_INVALID_ARGUMENT);
        assert_contains(error.message, entry->expected);
    }
}

TEST(a_serialized_definition_is_rejected_if_truncated)
{
    /* cluster {job {name: "ps" tasks {value: "a:1"}}} protocol: "grpc" job_name: "ps" */
    static const char definition[] = "\x0a\x0d\x0a\x0b\x0a\x02ps\x12\x05\x12\x03"
                                     "a:1\x2a\x04grpc\x12\x02ps";
    shoal_server *server = nullptr;
    shoal_error error;
    for (size_t size_bytes = 0; size_bytes < strlen(definition); size_bytes++) {
        assert_int_equal(shoal_server_new(definition, size_bytes, nullptr, &server, &error),
                         SHOAL_INVALID_ARGUMENT);
    }
    assert_ok(shoal_server_new(definition, strlen(definition), nullptr, &server, &error), &error);
    assert_string_equal(shoal_server_target(server), "grpc://a:1");
    assert_int_equal(shoal_server_engine(server), SHOAL_ENGINE_NATIVE);
    shoal_server_free(server);
}

TEST(an_invalid_cidr_block_error_names_the_allow_flag)
{
    const shoal_server_options options = {.allow = &(const char *){"10.0.0.0/33"},
                                          .allow_count = 1};
    shoal_server *server;
    shoal_error error;
    assert_int_equal(
        shoal_server_new_from_json("{\"ps\": [\"a:1\"]}", nullptr, -1, &options, &server, &error),
        SHOAL_INVALID_ARGUMENT);
    assert_contains(error.message, "--allow");
    assert_contains(error.message, "10.0.0.0/33");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spec_format_selects_the_expected_task),
        cmocka_unit_test(an_invalid_spec_fails_with_its_cause),
        cmocka_unit_test(a_serialized_definition_is_rejected_if_truncated),
        cmocka_unit_test(an_invalid_cidr_block_error_names_the_allow_flag),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
