/* Compares optimizer steps on any task server with a reference implementation. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "server_fixture.h"

constexpr int ROW_COUNT = 5;
constexpr int COLUMN_COUNT = 2;
constexpr int ELEMENT_COUNT = ROW_COUNT * COLUMN_COUNT;
constexpr int STEP_COUNT = 4;

typedef struct element_state {
    double value;
    double first_moment;
    double second_moment;
} element_state;

static void step_element(element_state *element, const shoal_optimizer *optimizer, double gradient,
                         int step)
{
    if (optimizer->kind == SHOAL_SGD) {
        element->value -= optimizer->learning_rate * gradient;
    } else if (optimizer->kind == SHOAL_ADAGRAD) {
        element->second_moment += gradient * gradient;
        element->value -=
            optimizer->learning_rate * gradient /
            (sqrt(optimizer->initial_accumulator + element->second_moment) + optimizer->epsilon);
    } else {
        element->first_moment =
            optimizer->beta1 * element->first_moment + (1 - optimizer->beta1) * gradient;
        element->second_moment = optimizer->beta2 * element->second_moment +
                                 (1 - optimizer->beta2) * gradient * gradient;
        double rate = optimizer->learning_rate * sqrt(1 - pow(optimizer->beta2, step)) /
                      (1 - pow(optimizer->beta1, step));
        element->value -=
            rate * element->first_moment / (sqrt(element->second_moment) + optimizer->epsilon);
    }
}

/* Applies a sparse step to the reference model, summing the gradients of repeated ids. */
static void step_model(element_state model[ELEMENT_COUNT], const shoal_optimizer *optimizer,
                       const int64_t ids[ROW_COUNT], const double gradient[ELEMENT_COUNT], int step)
{
    for (int i = 0; i < ELEMENT_COUNT; i++) {
        double sum = 0;
        bool touched = false;
        for (int k = 0; k < ROW_COUNT; k++) {
            if (ids[k] == i / COLUMN_COUNT) {
                sum += gradient[k * COLUMN_COUNT + i % COLUMN_COUNT];
                touched = true;
            }
        }
        if (touched) {
            step_element(&model[i], optimizer, sum, step);
        }
    }
}

static void check_steps(shoal_optimizer_kind kind, shoal_dtype dtype, bool by_rows)
{
    char name[32];
    snprintf(name, sizeof name, "weights/%d/%d/%d", kind, dtype, by_rows);
    shoal_remote_variable *weights = open_variable(name, ZEROS(dtype, ROW_COUNT, COLUMN_COUNT));
    const shoal_optimizer optimizer = shoal_optimizer_defaults(kind, 0.25);
    element_state model[ELEMENT_COUNT] = {};
    double doubles[ELEMENT_COUNT];
    float floats[ELEMENT_COUNT];
    const shoal_array *gradient = dtype == SHOAL_FLOAT32
                                      ? ARRAY(dtype, floats, ROW_COUNT, COLUMN_COUNT)
                                      : ARRAY(dtype, doubles, ROW_COUNT, COLUMN_COUNT);

    for (int step = 1; step <= STEP_COUNT; step++) {
        int64_t ids[ROW_COUNT];
        for (int i = 0; i < ELEMENT_COUNT; i++) {
            ids[i / COLUMN_COUNT] =
                by_rows ? (i / COLUMN_COUNT % 3 + step) % ROW_COUNT : i / COLUMN_COUNT;
            doubles[i] = floats[i] = sinf((float)(i * 7 + step));
        }
        OK(by_rows ? shoal_client_step_rows(weights, &optimizer, ids, ROW_COUNT, gradient, &error)
                   : shoal_client_step(weights, &optimizer, gradient, &error));
        step_model(model, &optimizer, ids, doubles, step);
    }

    OK(shoal_client_read_into(weights, (void *)gradient->data, gradient->size_bytes, &error));
    for (int i = 0; i < ELEMENT_COUNT; i++) {
        double actual = dtype == SHOAL_FLOAT32 ? floats[i] : doubles[i];
        if (!(fabs(actual - model[i].value) < (dtype == SHOAL_FLOAT32 ? 1e-4 : 1e-12))) {
            fail_msg("%s[%d] is %.15g, not %.15g", name, i, actual, model[i].value);
        }
    }
}

TEST(steps_match_the_reference_implementation)
{
    for (shoal_optimizer_kind kind = SHOAL_SGD; kind <= SHOAL_ADAM; kind++) {
        for (int by_rows = 0; by_rows <= 1; by_rows++) {
            check_steps(kind, SHOAL_FLOAT32, by_rows);
            check_steps(kind, SHOAL_FLOAT64, by_rows);
        }
    }
}

TEST(clients_share_optimizer_slot_variables)
{
    const shoal_optimizer adam = shoal_optimizer_defaults(SHOAL_ADAM, 0.1);
    const float one[] = {1};
    for (int i = 0; i < 2; i++) {
        shoal_client *other;
        shoal_remote_variable *weights;
        OK(shoal_client_open(target, nullptr, &other, &error));
        OK(shoal_client_variable(other, "shared", ZEROS(SHOAL_FLOAT32, 1), &weights, &error));
        OK(shoal_client_step(weights, &adam, ARRAY(SHOAL_FLOAT32, one, 1), &error));
        OK(shoal_client_close(other, &error));
    }
    assert_int_equal(read_int64(open_variable("shared/adam/step", INT64(0))), 2);
}

/* All clients step one row with the same gradient, so every serial order has the same result. */
static void check_concurrent_steps(shoal_optimizer_kind kind, bool by_rows)
{
    constexpr int client_count = 4;
    constexpr int steps_per_client = 200;
    char name[32];
    snprintf(name, sizeof name, "concurrent/%d/%d", kind, by_rows);
    const shoal_optimizer optimizer = shoal_optimizer_defaults(kind, 0.25);
    const double one[] = {1};
    const shoal_array *gradient = ARRAY(SHOAL_FLOAT64, one, 1);
    shoal_client *clients[client_count];
    shoal_remote_variable *weights[client_count];
    for (int i = 0; i < client_count; i++) {
        OK(shoal_client_open(target, nullptr, &clients[i], &error));
        OK(shoal_client_variable(clients[i], name, ZEROS(SHOAL_FLOAT64, 1), &weights[i], &error));
    }

    element_state model = {};
    for (int step = 1; step <= client_count * steps_per_client; step++) {
        shoal_remote_variable *variable = weights[step % client_count];
        OK(by_rows
               ? shoal_client_step_rows(variable, &optimizer, (int64_t[]){0}, 1, gradient, &error)
               : shoal_client_step(variable, &optimizer, gradient, &error));
        step_element(&model, &optimizer, 1, step);
    }
    for (int i = 0; i < client_count; i++) {
        OK(shoal_client_close(clients[i], &error));
    }

    double actual;
    OK(shoal_client_read_into(open_variable(name, gradient), &actual, sizeof actual, &error));
    if (!(fabs(actual - model.value) < 1e-9)) {
        fail_msg("%s is %.15g, not %.15g", name, actual, model.value);
    }
}

TEST(concurrent_steps_are_atomic)
{
    for (shoal_optimizer_kind kind = SHOAL_SGD; kind <= SHOAL_ADAM; kind++) {
        check_concurrent_steps(kind, false);
        check_concurrent_steps(kind, true);
    }
}

TEST(a_failed_adam_step_does_not_advance_the_counter)
{
    const shoal_optimizer adam = shoal_optimizer_defaults(SHOAL_ADAM, 0.1);
    const float one[] = {1};
    const shoal_array *gradient = ARRAY(SHOAL_FLOAT32, one, 1);
    shoal_remote_variable *weights = open_variable("destroyed", gradient);
    const shoal_operation destroy = {.name = "DestroyResourceOp",
                                     .inputs = &(shoal_input){.variable = weights},
                                     .input_count = 1};
    shoal_array **outputs;
    OK(shoal_client_run(client, &destroy, &outputs, &(size_t){}, &error));
    free(outputs);
    OK(shoal_client_step(weights, &adam, gradient, &error));
    assert_fails(shoal_client_flush(client, &error), SHOAL_NOT_FOUND, "destroyed");
    assert_int_equal(read_int64(open_variable("destroyed/adam/step", INT64(0))), 0);
}

TEST(unused_hyperparameters_are_ignored)
{
    const shoal_optimizer optimizers[] = {
        {SHOAL_SGD, 1, .epsilon = -1, .initial_accumulator = NAN, .beta1 = 1, .beta2 = 2},
        {SHOAL_ADAGRAD, 1, .beta1 = 1, .beta2 = NAN},
        {SHOAL_ADAM, 1, .initial_accumulator = -1},
    };
    const float one[] = {1};
    const shoal_array *gradient = ARRAY(SHOAL_FLOAT32, one, 1);
    shoal_remote_variable *weights = open_variable("unused", gradient);
    for (size_t i = 0; i < SHOAL_COUNT_OF(optimizers); i++) {
        OK(shoal_client_step(weights, &optimizers[i], gradient, &error));
    }
    const float expected[] = {-2};
    assert_variable_equal(weights, ARRAY(SHOAL_FLOAT32, expected, 1));
}

TEST(a_step_over_no_rows_changes_nothing)
{
    const float values[] = {1, 2};
    shoal_remote_variable *weights = open_variable("still", ARRAY(SHOAL_FLOAT32, values, 2));
    for (shoal_optimizer_kind kind = SHOAL_SGD; kind <= SHOAL_ADAM; kind++) {
        const shoal_optimizer optimizer = shoal_optimizer_defaults(kind, 1);
        OK(shoal_client_step_rows(weights, &optimizer, nullptr, 0, ZEROS(SHOAL_FLOAT32, 0),
                                  &error));
    }
    assert_variable_equal(weights, ARRAY(SHOAL_FLOAT32, values, 2));
}

TEST(an_invalid_dtype_or_hyperparameter_is_rejected)
{
    shoal_optimizer adam = shoal_optimizer_defaults(SHOAL_ADAM, 0.1);
    assert_fails(shoal_client_step(open_variable("whole", INT64(0)), &adam, INT64(1), &error),
                 SHOAL_INVALID_ARGUMENT, "float32 or float64");

    const float one[] = {1};
    const shoal_array *gradient = ARRAY(SHOAL_FLOAT32, one, 1);
    adam.beta2 = 1;
    assert_fails(shoal_client_step(open_variable("real", gradient), &adam, gradient, &error),
                 SHOAL_INVALID_ARGUMENT, "beta2 is 1");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steps_match_the_reference_implementation),
        cmocka_unit_test(clients_share_optimizer_slot_variables),
        cmocka_unit_test(concurrent_steps_are_atomic),
        cmocka_unit_test(unused_hyperparameters_are_ignored),
        cmocka_unit_test(a_step_over_no_rows_changes_nothing),
        cmocka_unit_test(an_invalid_dtype_or_hyperparameter_is_rejected),
    };
    const struct CMUnitTest own_server[] = {
        cmocka_unit_test(a_failed_adam_step_does_not_advance_the_counter),
    };
    int failures = cmocka_run_group_tests(tests, setup_fixture, teardown_fixture);
    if (getenv("SHOAL_TEST_TARGET") == nullptr) {
        failures += cmocka_run_group_tests(own_server, setup_fixture, teardown_fixture);
    }
    return failures;
}
