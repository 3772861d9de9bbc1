/* Tests what the differential test cannot observe: aliasing, copy-on-write, variable names, limits
 * and concurrency. */
#include <stdio.h>

#include "base/thread.h"
#include "check.h"
#include "server/kernels/kernel_util.h"
#include "simd/cast.h"

constexpr int THREAD_COUNT = 4;
constexpr int ROUND_COUNT = 300;

static shoal_kernel_env env = {.device = "/job:ps/replica:0/task:0/device:CPU:0"};
static thread_local shoal_error error;

static shoal_tensor *make_filled(shoal_dtype dtype, const shoal_shape *shape, double value)
{
    shoal_tensor *tensor;
    assert_ok(shoal_tensor_new(dtype, shape, &tensor, &error), &error);
    uint64_t element;
    shoal_cast(&element, dtype, &value, SHOAL_FLOAT64, 1);
    shoal_fill(tensor->data, &element, shoal_dtype_size(dtype), tensor->count);
    return tensor;
}

static shoal_tensor *make_matrix(int64_t rows, int64_t columns, double value)
{
    return make_filled(SHOAL_FLOAT32, &(shoal_shape){2, {rows, columns}}, value);
}

static shoal_tensor *make_scalar(double value)
{
    return make_filled(SHOAL_FLOAT32, SHOAL_SCALAR, value);
}

static shoal_tensor *make_indices(size_t count)
{
    shoal_tensor *indices = make_filled(SHOAL_INT64, SHOAL_VECTOR(count), 0);
    for (size_t i = 0; i < count; i++) {
        shoal_tensor_set_index(indices, i, (int64_t)i);
    }
    return indices;
}

static shoal_code try_op(const char *op, shoal_tensor **inputs, size_t count, shoal_tensor **output)
{
    shoal_kernel *kernel;
    shoal_kernel_node node = {.op = op, .input_count = count};
    assert_ok(shoal_kernel_new(&env, &node, &kernel, &error), &error);
    shoal_code code = shoal_kernel_run(kernel, inputs, output, &error);
    shoal_kernel_free(kernel);
    return code;
}

static shoal_tensor *run_op(const char *op, shoal_tensor **inputs, size_t count)
{
    shoal_tensor *output = nullptr;
    assert_ok(try_op(op, inputs, count, &output), &error);
    return output;
}

/* RUN and TRY consume the references to their inputs. */
#define INPUTS(...) \
    (shoal_tensor *[]){__VA_ARGS__}, SHOAL_COUNT_OF(((shoal_tensor *[]){__VA_ARGS__}))
#define RUN(op, ...) run_op(op, INPUTS(__VA_ARGS__))
#define TRY(op, ...) try_op(op, INPUTS(__VA_ARGS__), &(shoal_tensor *){nullptr})
#define RETAIN shoal_tensor_retain

static shoal_tensor *open_variable(const char *name, bool is_reference)
{
    shoal_tensor *handle;
    shoal_variable_spec spec = {.container = "", .name = name, .is_reference = is_reference};
    assert_ok(shoal_variable_open(env.variables, &spec, &handle, &error), &error);
    return handle;
}

static shoal_tensor *new_variable(shoal_tensor *value)
{
    shoal_tensor *handle = open_variable(nullptr, false);
    RUN("AssignVariableOp", RETAIN(handle), value);
    return handle;
}

static const void *get_data_address(const shoal_tensor *handle)
{
    return shoal_variable_from_handle(handle)->value->data;
}

/* Returns the value of all elements of `tensor`, or -1 if they differ. Releases `tensor`. */
static int get_uniform_value(shoal_tensor *tensor)
{
    const element_FLOAT32 *values = tensor->data;
    bool is_uniform = memcmp(values, values + 1, (tensor->count - 1) * sizeof *values) == 0;
    int value = is_uniform ? (int)values[0] : -1;
    shoal_tensor_release(tensor);
    return value;
}

static int read_uniform_value(shoal_tensor *handle)
{
    return get_uniform_value(RUN("ReadVariableOp", RETAIN(handle)));
}

TEST(update_copies_only_while_a_snapshot_exists)
{
    shoal_tensor *initial = make_matrix(100, 8, 1);
    const void *address = initial->data;
    shoal_tensor *table = new_variable(initial);
    assert_int_equal(read_uniform_value(table), 1);
    RUN("AssignAddVariableOp", RETAIN(table), make_matrix(100, 8, 1));
    shoal_tensor *rows = RUN("ResourceGather", RETAIN(table), make_indices(100));
    RUN("ResourceScatterAdd", RETAIN(table), make_indices(100), RETAIN(rows));
    assert_ptr_equal(get_data_address(table), address);

    shoal_tensor *snapshot = RUN("ReadVariableOp", RETAIN(table));
    assert_ptr_equal(snapshot->data, address);
    RUN("ResourceScatterAdd", RETAIN(table), make_indices(100), rows);
    assert_int_equal(get_uniform_value(snapshot), 4);
    assert_int_equal(read_uniform_value(table), 6);
    shoal_tensor_release(table);
}

TEST(exclusive_input_is_reused_as_output)
{
    shoal_tensor *shared = make_matrix(50, 50, 2);
    shoal_tensor *exclusive = make_matrix(50, 50, 3);
    const void *address = exclusive->data;
    shoal_tensor *product = RUN("Mul", RETAIN(shared), exclusive);
    assert_ptr_equal(product->data, address);
    assert_int_equal(get_uniform_value(product), 6);

    shoal_tensor *view =
        RUN("Reshape", RETAIN(shared), make_filled(SHOAL_INT32, SHOAL_VECTOR(1), -1));
    assert_int_equal(get_uniform_value(RUN("Square", view)), 4);
    assert_int_equal(get_uniform_value(shared), 2);
}

TEST(variable_does_not_retain_a_larger_buffer)
{
    shoal_buffer *message;
    shoal_tensor *part;
    assert_ok(shoal_buffer_new(SHOAL_MIB, &message, &error), &error);
    memset(message->data, 0, 4000);
    assert_ok(shoal_tensor_wrap(SHOAL_FLOAT32, SHOAL_VECTOR(1000), message, message->data, 4000,
                                &part, &error),
              &error);
    shoal_buffer_release(message);
    shoal_tensor *handle = new_variable(part);
    assert_in_range(shoal_pool_get_used_bytes(), 4000, 5000);
    shoal_tensor_release(handle);
}

TEST(update_with_invalid_index_has_no_effect)
{
    shoal_tensor *table = new_variable(make_matrix(4, 2, 1));
    shoal_tensor *slot = new_variable(make_matrix(4, 2, 1));
    assert_int_equal(
        TRY("ResourceScatterAdd", RETAIN(table), make_indices(5), make_matrix(5, 2, 1)),
        SHOAL_INVALID_ARGUMENT);
    assert_contains(error.message, "ResourceScatterAdd: indices[4] = 4 is not in [0, 4)");
    assert_int_equal(TRY("ResourceSparseApplyAdagrad", RETAIN(table), RETAIN(slot), make_scalar(1),
                         make_matrix(5, 2, 1), make_indices(5)),
                     SHOAL_INVALID_ARGUMENT);
    assert_int_equal(read_uniform_value(table) + read_uniform_value(slot), 2);
    shoal_tensor_release(table);
    shoal_tensor_release(slot);
}

TEST(named_variable_persists_until_destroyed)
{
    RUN("AssignVariableOp", open_variable("kept", false), make_matrix(1, 2, 7));
    for (int i = 0; i < 5000; i++) {
        char name[32];
        snprintf(name, sizeof name, "unused %d", i);
        shoal_tensor_release(open_variable(name, false));
    }
    assert_int_equal(get_uniform_value(RUN("ReadVariableOp", open_variable("kept", false))), 7);
    assert_int_equal(TRY("Neg", open_variable("kept", true)), SHOAL_FAILED_PRECONDITION);
    assert_contains(error.message, "uninitialized value kept");
    RUN("DestroyResourceOp", open_variable("kept", false));
    assert_int_equal(TRY("ReadVariableOp", open_variable("kept", false)),
                     SHOAL_FAILED_PRECONDITION);
}

TEST(identity_of_a_reference_aliases_the_variable)
{
    shoal_tensor *reference = RUN("Assign", open_variable("old", true), make_matrix(3, 2, 1));
    shoal_tensor *alias = RUN("Identity", RETAIN(reference));
    shoal_tensor *snapshot = RUN("Snapshot", RETAIN(reference));
    shoal_tensor_release(RUN("AssignAdd", reference, make_matrix(3, 2, 1)));
    assert_int_equal(get_uniform_value(RUN("Gather", alias, make_indices(2))), 2);
    assert_int_equal(get_uniform_value(snapshot), 1);
}

TEST(unsupported_ops_and_invalid_inputs_are_rejected)
{
    shoal_kernel *kernel;
    assert_int_equal(shoal_kernel_new(&env, &(shoal_kernel_node){.op = "Qr"}, &kernel, &error),
                     SHOAL_UNIMPLEMENTED);
    assert_int_equal(shoal_kernel_new(&env, &(shoal_kernel_node){.op = "Mul"}, &kernel, &error),
                     SHOAL_INVALID_ARGUMENT);
    assert_contains(error.message, "Mul: expected 2 inputs, got 0");
    assert_int_equal(TRY("Mul", make_scalar(1), make_indices(1)), SHOAL_INVALID_ARGUMENT);
    assert_int_equal(TRY("ReadVariableOp", make_scalar(1)), SHOAL_INVALID_ARGUMENT);
    assert_int_equal(TRY("Fill", make_filled(SHOAL_INT64, SHOAL_VECTOR(2), 1e8), make_scalar(1)),
                     SHOAL_RESOURCE_EXHAUSTED);
    assert_int_equal(TRY("Fill", make_filled(SHOAL_INT64, SHOAL_VECTOR(3), 1e8), make_scalar(1)),
                     SHOAL_INVALID_ARGUMENT);
    assert_int_equal(TRY("Fill", make_filled(SHOAL_INT64, SHOAL_VECTOR(17), 1), make_scalar(1)),
                     SHOAL_INVALID_ARGUMENT);
    assert_contains(error.message, "at most 16 dimensions");
}

typedef struct worker {
    pthread_t thread;
    shoal_tensor *variable;
    shoal_tensor *slot;
    int torn_count;
} worker;

/* Each round adds 3 to the variable. With no momentum, the step subtracts the gradient. */
static void *run_worker(void *argument)
{
    worker *self = argument;
    for (int round = 0; round < ROUND_COUNT; round++) {
        RUN("AssignAddVariableOp", RETAIN(self->variable), make_matrix(40, 25, 1));
        shoal_tensor *snapshot = RUN("ReadVariableOp", RETAIN(self->variable));
        RUN("ResourceScatterAdd", RETAIN(self->variable), make_indices(40), make_matrix(40, 25, 1));
        self->torn_count += get_uniform_value(snapshot) < 0;
        RUN("ResourceApplyMomentum", RETAIN(self->variable), RETAIN(self->slot), make_scalar(1),
            make_matrix(40, 25, -1), make_scalar(0));
        self->torn_count +=
            get_uniform_value(RUN("ResourceGather", RETAIN(self->variable), make_indices(40))) < 0;
        /* Takes the same two locks, with the inputs in the opposite order. */
        RUN("ResourceApplyProximalAdagrad", RETAIN(self->slot), RETAIN(self->variable),
            make_scalar(1), make_scalar(0), make_scalar(0), make_matrix(40, 25, 0));
    }
    return nullptr;
}

TEST(concurrent_updates_are_neither_lost_nor_torn)
{
    shoal_tensor *variable = new_variable(make_matrix(40, 25, 0));
    shoal_tensor *slot = new_variable(make_matrix(40, 25, 0));
    worker workers[THREAD_COUNT];
    for (int i = 0; i < THREAD_COUNT; i++) {
        workers[i] = (worker){.variable = variable, .slot = slot};
        assert_ok(shoal_thread_start(&workers[i].thread, "worker", run_worker, &workers[i], &error),
                  &error);
    }
    for (int i = 0; i < THREAD_COUNT; i++) {
        pthread_join(workers[i].thread, nullptr);
        assert_int_equal(workers[i].torn_count, 0);
    }
    assert_int_equal(read_uniform_value(variable), 3 * THREAD_COUNT * ROUND_COUNT);
    shoal_tensor_release(variable);
    shoal_tensor_release(slot);
}

static int open_store(void **)
{
    return shoal_variable_store_new(env.device, &env.variables, nullptr);
}

static int close_store(void **)
{
    shoal_variable_store_free(env.variables);
    return shoal_pool_get_used_bytes() == 0 ? 0 : -1;
}

#define WITH_STORE(test) cmocka_unit_test_setup_teardown(test, open_store, close_store)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_STORE(update_copies_only_while_a_snapshot_exists),
        WITH_STORE(exclusive_input_is_reused_as_output),
        WITH_STORE(variable_does_not_retain_a_larger_buffer),
        WITH_STORE(update_with_invalid_index_has_no_effect),
        WITH_STORE(named_variable_persists_until_destroyed),
        WITH_STORE(identity_of_a_reference_aliases_the_variable),
        WITH_STORE(unsupported_ops_and_invalid_inputs_are_rejected),
        WITH_STORE(concurrent_updates_are_neither_lost_nor_torn),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
