#include "server_fixture.h"

#include <stdlib.h>

shoal_server *server;
const char *target;
shoal_client *client;
shoal_error error;

int setup_fixture(void **)
{
    target = getenv("SHOAL_TEST_TARGET");
    if (target == nullptr) {
        OK(shoal_server_new_from_json("{\"ps\": {\"3\": \"127.0.0.1:0\"}}", nullptr, -1, nullptr,
                                      &server, &error));
        OK(shoal_server_start(server, &error));
        target = shoal_server_target(server);
    }
    OK(shoal_client_open(target, nullptr, &client, &error));
    return 0;
}

int teardown_fixture(void **)
{
    OK(shoal_client_close(client, &error));
    shoal_server_free(server);
    return 0;
}

shoal_remote_variable *open_variable(const char *name, const shoal_array *initial)
{
    shoal_remote_variable *variable = nullptr;
    OK(shoal_client_variable(client, name, initial, &variable, &error));
    return variable;
}

int64_t read_int64(shoal_remote_variable *variable)
{
    int64_t value = 0;
    OK(shoal_client_read_into(variable, &value, sizeof value, &error));
    return value;
}

void assert_array_and_free(shoal_array *array, const shoal_array *expected)
{
    assert_int_equal(array->dtype, expected->dtype);
    assert_int_equal(array->rank, expected->rank);
    assert_memory_equal(array->dims, expected->dims, array->rank * sizeof *array->dims);
    assert_int_equal(array->size_bytes, expected->size_bytes);
    if (array->dtype == SHOAL_STRING) {
        const shoal_blob *actual_strings = array->data;
        const shoal_blob *expected_strings = expected->data;
        for (size_t i = 0; i < array->size_bytes / sizeof *actual_strings; i++) {
            assert_int_equal(actual_strings[i].size_bytes, expected_strings[i].size_bytes);
            assert_memory_equal(actual_strings[i].data, expected_strings[i].data,
                                actual_strings[i].size_bytes);
        }
    } else if (array->size_bytes > 0) {
        assert_true(memcmp(array->data, expected->data, array->size_bytes) == 0);
    }
    shoal_array_free(array);
}

void assert_variable_equal(shoal_remote_variable *variable, const shoal_array *expected)
{
    shoal_array *value;
    OK(shoal_client_read(variable, &value, &error));
    assert_array_and_free(value, expected);
}
