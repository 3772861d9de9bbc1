/* Variables, updates and single ops, against any task server. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "server_fixture.h"

constexpr size_t THREAD_COUNT = 4;

TEST(variables_of_every_type_keep_their_values)
{
    const shoal_dtype types[] = {SHOAL_FLOAT16, SHOAL_BFLOAT16,  SHOAL_FLOAT32,   SHOAL_FLOAT64,
                                 SHOAL_INT8,    SHOAL_INT16,     SHOAL_INT32,     SHOAL_INT64,
                                 SHOAL_UINT8,   SHOAL_UINT16,    SHOAL_UINT32,    SHOAL_UINT64,
                                 SHOAL_BOOL,    SHOAL_COMPLEX64, SHOAL_COMPLEX128};
    uint8_t bytes[200];
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = i % 5 < 2;
    }
    for (size_t i = 0; i < SHOAL_COUNT_OF(types); i++) {
        shoal_array value = {types[i], 2, (int64_t[]){2, 3}, bytes, 6 * shoal_dtype_size(types[i])};
        shoal_remote_variable *variable = open_variable(shoal_dtype_name(types[i]), &value);
        assert_variable_equal(variable, &value);
        value.data = bytes + 1;
        OK(shoal_client_assign(variable, &value, &error));
        assert_variable_equal(variable, &value);
    }
}

TEST(strings_may_be_empty_or_hold_any_byte)
{
    const shoal_blob strings[] = {{"", 0}, {"a\0b", 3}, {"\xFF", 1}};
    shoal_remote_variable *variable = open_variable("words", ARRAY(SHOAL_STRING, strings, 3));
    assert_variable_equal(variable, ARRAY(SHOAL_STRING, strings, 3));

    shoal_array *rows;
    OK(shoal_client_gather(variable, (int64_t[]){1, 0}, 2, &rows, &error));
    assert_array_and_free(rows, ARRAY(SHOAL_STRING, ((shoal_blob[]){strings[1], strings[0]}), 2));
    assert_fails(shoal_client_add(variable, ARRAY(SHOAL_STRING, strings, 3), &error),
                 SHOAL_INVALID_ARGUMENT, "cannot add");
}

TEST(an_empty_variable_supports_updates_and_reads)
{
    const shoal_array *empty = ZEROS(SHOAL_FLOAT32, 0, 3);
    shoal_remote_variable *variable = open_variable("empty", empty);
    OK(shoal_client_add(variable, empty, &error));
    OK(shoal_client_scatter_add(variable, nullptr, 0, empty, &error));
    OK(shoal_client_read_into(variable, nullptr, 0, &error));
    assert_variable_equal(open_variable("empty", empty), empty);
}

TEST(updates_retain_no_buffers_and_reads_are_snapshots)
{
    const int64_t counts[] = {1, 4095, 8192, 300001, 6 << 20};
    for (size_t i = 0; i < SHOAL_COUNT_OF(counts); i++) {
        size_t count = (size_t)counts[i];
        int32_t *values = malloc(count * sizeof *values);
        assert_non_null(values);
        for (size_t j = 0; j < count; j++) {
            values[j] = (int32_t)j;
        }
        char name[32];
        snprintf(name, sizeof name, "sized/%zu", count);
        const shoal_array array = {SHOAL_INT32, 1, &counts[i], values, count * sizeof *values};
        shoal_remote_variable *variable = open_variable(name, &array);

        shoal_array *before;
        OK(shoal_client_read(variable, &before, &error));
        OK(shoal_client_add(variable, &array, &error));
        OK(shoal_client_add(variable, &array, &error));
        memset(values, 0xFF, array.size_bytes);
        OK(shoal_client_read_into(variable, values, array.size_bytes, &error));
        size_t mismatch_count = 0;
        for (size_t j = 0; j < count; j++) {
            mismatch_count += values[j] != 3 * (int32_t)j;
            values[j] = (int32_t)j;
        }
        assert_int_equal(mismatch_count, 0);
        assert_array_and_free(before, &array);
        free(values);
    }
}

TEST(gather_returns_rows_updated_by_scatter_add)
{
    shoal_remote_variable *table = open_variable("table", ZEROS(SHOAL_FLOAT32, 200000, 2));
    const float rows[] = {1, 2, 3, 4, 5, 6};
    const int64_t ids[] = {199999, 7, 199999};
    OK(shoal_client_scatter_add(table, ids, 3, ARRAY(SHOAL_FLOAT32, rows, 3, 2), &error));
    OK(shoal_client_scatter_add(table, ids, 3, ARRAY(SHOAL_FLOAT32, rows, 6), &error));

    shoal_array *actual;
    const float expected[] = {6, 8, 0, 0, 12, 16};
    const int64_t gathered_ids[] = {7, 0, 199999};
    OK(shoal_client_gather(table, gathered_ids, 3, &actual, &error));
    assert_array_and_free(actual, ARRAY(SHOAL_FLOAT32, expected, 3, 2));
    float buffer[6];
    OK(shoal_client_gather_into(table, gathered_ids, 3, buffer, sizeof buffer, &error));
    assert_memory_equal(buffer, expected, sizeof buffer);
}

TEST(invalid_arguments_are_rejected_synchronously)
{
    const float four[4] = {};
    shoal_remote_variable *variable = open_variable("square", ARRAY(SHOAL_FLOAT32, four, 2, 2));
    shoal_array *actual;
    assert_fails(shoal_client_add(variable, ARRAY(SHOAL_FLOAT32, four, 4, 1), &error),
                 SHOAL_INVALID_ARGUMENT, "[2,2], not float32 of shape [4,1]");
    assert_fails(shoal_client_assign(variable, ARRAY(SHOAL_INT32, four, 2, 2), &error),
                 SHOAL_INVALID_ARGUMENT, "not int32");
    assert_fails(shoal_client_add(variable, ZEROS(SHOAL_FLOAT32, 2, 2), &error),
                 SHOAL_INVALID_ARGUMENT, "requires 16 bytes, not 0");
    assert_fails(shoal_client_gather(variable, (int64_t[]){0, 2}, 2, &actual, &error),
                 SHOAL_INVALID_ARGUMENT, "ids[1] is 2");
    assert_fails(shoal_client_scatter_add(variable, (int64_t[]){-1, 0}, 2,
                                          ARRAY(SHOAL_FLOAT32, four, 2, 2), &error),
                 SHOAL_INVALID_ARGUMENT, "ids[0] is -1");
    assert_fails(shoal_client_read_into(variable, (float[3]){}, 12, &error), SHOAL_INVALID_ARGUMENT,
                 "16 bytes, not 12");
    assert_fails(shoal_client_variable(client, "", INT64(0), &variable, &error),
                 SHOAL_INVALID_ARGUMENT, "invalid variable name");
    assert_fails(shoal_client_variable(client, "bad", ZEROS(SHOAL_FLOAT32, -1), &variable, &error),
                 SHOAL_INVALID_ARGUMENT, "-1");
    OK(shoal_client_flush(client, &error));
}

TEST(an_existing_variable_must_match_in_dtype_and_shape)
{
    shoal_remote_variable *variable;
    for (int64_t count = 3; count <= 3000000; count *= 1000000) {
        const char *name = count == 3 ? "small" : "large";
        shoal_remote_variable *created = open_variable(name, ZEROS(SHOAL_FLOAT32, count));
        assert_ptr_equal(open_variable(name, ZEROS(SHOAL_FLOAT32, count)), created);
        assert_fails(
            shoal_client_variable(client, name, ZEROS(SHOAL_FLOAT32, 4), &variable, &error),
            SHOAL_INVALID_ARGUMENT, "exists with the shape [3");
        assert_fails(
            shoal_client_variable(client, name, ZEROS(SHOAL_INT32, count), &variable, &error),
            SHOAL_INVALID_ARGUMENT, "exists with a type other than int32");
    }
}

TEST(pipelined_updates_apply_in_order)
{
    shoal_remote_variable *counter = open_variable("counter", INT64(0));
    /* 6000 updates exceed SHOAL_CLIENT_PENDING_BYTES_MAX, but take TensorFlow's server too long. */
    const int64_t last = server != nullptr ? 6000 : 1200;
    for (int64_t i = 1; i <= last; i++) {
        OK((i == 1000 ? shoal_client_assign : shoal_client_add)(counter, INT64(i), &error));
    }
    assert_int_equal(read_int64(counter), (1000 + last) * (last - 999) / 2);
}

TEST(an_update_is_sent_without_a_flush)
{
    shoal_client *other;
    shoal_remote_variable *same;
    shoal_remote_variable *variable = open_variable("unflushed", INT64(5));
    OK(shoal_client_open(target, nullptr, &other, &error));
    OK(shoal_client_variable(other, "unflushed", INT64(99), &same, &error));
    for (int64_t i = 1; i <= 3; i++) {
        OK(shoal_client_add(same, INT64(1), &error));
        while (read_int64(variable) != 5 + i) {
        }
    }
    OK(shoal_client_add(same, INT64(1), &error));
    OK(shoal_client_close(other, &error));
    assert_int_equal(read_int64(variable), 9);
}

constexpr int RACE_COUNT = 30;
static pthread_barrier_t start_barrier;

/* Creates each variable concurrently with the other threads, and immediately adds 1 to it. Returns
 * nullptr on failure. */
static void *create_and_update_variables(void *thread_client)
{
    size_t failures = 0;
    for (int i = 0; i < RACE_COUNT; i++) {
        char name[32];
        snprintf(name, sizeof name, "race/%d", i);
        shoal_remote_variable *variable;
        int64_t value = 0;
        pthread_barrier_wait(&start_barrier);
        failures += shoal_client_variable(thread_client, name, INT64(100), &variable, nullptr) !=
                        SHOAL_OK ||
                    shoal_client_add(variable, INT64(1), nullptr) != SHOAL_OK ||
                    shoal_client_read_into(variable, &value, sizeof value, nullptr) != SHOAL_OK ||
                    value <= 100;
    }
    return failures == 0 ? thread_client : nullptr;
}

TEST(racing_threads_and_clients_lose_no_update)
{
    shoal_client *clients[THREAD_COUNT] = {client, client};
    pthread_t threads[THREAD_COUNT];
    pthread_barrier_init(&start_barrier, nullptr, THREAD_COUNT);
    for (size_t i = 0; i < THREAD_COUNT; i++) {
        if (clients[i] == nullptr) {
            OK(shoal_client_open(target, nullptr, &clients[i], &error));
        }
        assert_int_equal(
            pthread_create(&threads[i], nullptr, create_and_update_variables, clients[i]), 0);
    }
    for (size_t i = 0; i < THREAD_COUNT; i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
        OK(shoal_client_close(clients[i] != client ? clients[i] : nullptr, &error));
    }
    for (int i = 0; i < RACE_COUNT; i++) {
        char name[32];
        snprintf(name, sizeof name, "race/%d", i);
        assert_int_equal(read_int64(open_variable(name, INT64(0))), 100 + THREAD_COUNT);
    }
}

static shoal_array **run_operation(const shoal_operation *operation, size_t expected_count)
{
    shoal_array **outputs = nullptr;
    size_t count = 0;
    OK(shoal_client_run(client, operation, &outputs, &count, &error));
    assert_int_equal(count, expected_count);
    return outputs;
}

#define TYPE(key, dtype)                                                      \
    {                                                                         \
        .name = (key), .kind = SHOAL_ATTRIBUTE_TYPE, .values = &(shoal_dtype) \
        {                                                                     \
            dtype                                                             \
        }                                                                     \
    }

TEST(any_op_can_be_run)
{
    const int64_t ids[] = {7, 3, 7};
    const shoal_input column = {.array = *ARRAY(SHOAL_INT64, ids, 1, 3, 1)};
    const shoal_attribute squeeze[] = {
        TYPE("T", SHOAL_INT64), {"squeeze_dims", SHOAL_ATTRIBUTE_INT, (int64_t[]){0}, true, 1}};
    shoal_array **outputs = run_operation(&(shoal_operation){"Squeeze", &column, 1, squeeze, 2}, 1);
    assert_array_and_free(outputs[0], ARRAY(SHOAL_INT64, ids, 3, 1));
    free(outputs);

    const shoal_input vector = {.array = *ARRAY(SHOAL_INT64, ids, 3)};
    outputs = run_operation(&(shoal_operation){"Unique", &vector, 1, squeeze, 1}, 2);
    assert_array_and_free(outputs[0], ARRAY(SHOAL_INT64, ((int64_t[]){7, 3}), 2));
    assert_array_and_free(outputs[1], ARRAY(SHOAL_INT32, ((int32_t[]){0, 1, 0}), 3));
    free(outputs);

    const shoal_attribute constant[] = {
        TYPE("dtype", SHOAL_INT64),
        {.name = "value", .kind = SHOAL_ATTRIBUTE_TENSOR, .values = &vector.array}};
    outputs = run_operation(&(shoal_operation){"Const", nullptr, 0, constant, 2}, 1);
    assert_array_and_free(outputs[0], &vector.array);
    free(outputs);

    const shoal_input subtract[] = {{.variable = open_variable("operand", INT64(10))},
                                    {.array = *INT64(3)}};
    free(run_operation(&(shoal_operation){"AssignSubVariableOp", subtract, 2, constant, 1}, 0));
    assert_int_equal(read_int64(subtract[0].variable), 7);
}

TEST(a_failed_op_leaves_the_client_usable)
{
    shoal_remote_variable *variable = open_variable("survivor", INT64(1));
    shoal_array **outputs;
    size_t count;
    OK(shoal_client_add(variable, INT64(1), &error));
    const shoal_input absent = {.variable = open_variable("destroyed", INT64(1))};
    free(run_operation(&(shoal_operation){"DestroyResourceOp", &absent, 1, nullptr, 0}, 0));
    const shoal_operation read = {"ReadVariableOp", &absent, 1,
                                  &(shoal_attribute)TYPE("dtype", SHOAL_INT64), 1};
    assert_fails(shoal_client_run(client, &read, &outputs, &count, &error),
                 SHOAL_FAILED_PRECONDITION, "destroyed");
    OK(shoal_client_add(variable, INT64(1), &error));
    assert_int_equal(read_int64(variable), 3);
}

TEST(a_failed_update_is_reported_once_and_drops_later_updates)
{
    shoal_remote_variable *counter = open_variable("dropped", INT64(0));
    const shoal_array *three = ARRAY(SHOAL_INT64, ((int64_t[]){1, 2, 3}), 3);
    const shoal_input reshape[] = {{.variable = open_variable("reshaped", three)},
                                   {.array = *ARRAY(SHOAL_INT64, ((int64_t[]){1, 2}), 2)}};
    free(run_operation(&(shoal_operation){"AssignVariableOp", reshape, 2,
                                          &(shoal_attribute)TYPE("dtype", SHOAL_INT64), 1},
                       0));
    assert_fails(shoal_client_read_into(reshape[0].variable, (int64_t[3]){}, 24, &error),
                 SHOAL_FAILED_PRECONDITION, "has changed");

    OK(shoal_client_add(counter, INT64(1), &error));
    OK(shoal_client_add(reshape[0].variable, three, &error));
    shoal_code code = shoal_client_add(counter, INT64(10), &error);
    assert_fails(code != SHOAL_OK ? code : shoal_client_flush(client, &error),
                 SHOAL_INVALID_ARGUMENT, "not confirmed");
    OK(shoal_client_flush(client, &error));
    assert_int_equal(read_int64(counter), 1);
}

/* TensorFlow's server replies before it has run an op without outputs, unless a sync follows. */
TEST(failure_of_a_final_op_without_outputs_is_reported)
{
    const shoal_array *three = ARRAY(SHOAL_INT64, ((int64_t[]){1, 2, 3}), 3);
    shoal_remote_variable *variable = open_variable("shrunk", three);
    const shoal_input inputs[] = {{.variable = variable},
                                  {.array = *ARRAY(SHOAL_INT64, ((int64_t[]){1, 2}), 2)}};
    shoal_operation operation = {"AssignAddVariableOp", inputs, 2,
                                 &(shoal_attribute)TYPE("dtype", SHOAL_INT64), 1};
    shoal_array **outputs;
    assert_int_equal(shoal_client_run(client, &operation, &outputs, &(size_t){}, &error),
                     SHOAL_INVALID_ARGUMENT);

    operation.name = "AssignVariableOp";
    free(run_operation(&operation, 0));
    OK(shoal_client_add(variable, three, &error));
    assert_fails(shoal_client_flush(client, &error), SHOAL_INVALID_ARGUMENT, "not confirmed");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(variables_of_every_type_keep_their_values),
        cmocka_unit_test(strings_may_be_empty_or_hold_any_byte),
        cmocka_unit_test(an_empty_variable_supports_updates_and_reads),
        cmocka_unit_test(updates_retain_no_buffers_and_reads_are_snapshots),
        cmocka_unit_test(gather_returns_rows_updated_by_scatter_add),
        cmocka_unit_test(invalid_arguments_are_rejected_synchronously),
        cmocka_unit_test(an_existing_variable_must_match_in_dtype_and_shape),
        cmocka_unit_test(pipelined_updates_apply_in_order),
        cmocka_unit_test(an_update_is_sent_without_a_flush),
        cmocka_unit_test(racing_threads_and_clients_lose_no_update),
        cmocka_unit_test(any_op_can_be_run),
        cmocka_unit_test(a_failed_op_leaves_the_client_usable),
        cmocka_unit_test(a_failed_update_is_reported_once_and_drops_later_updates),
        cmocka_unit_test(failure_of_a_final_op_without_outputs_is_reported),
    };
    return cmocka_run_group_tests(tests, setup_fixture, teardown_fixture);
}
