#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/memory_limit.h"
#include "base/parallel.h"
#include "base/pool.h"
#include "base/tensor.h"
#include "check.h"

static shoal_buffer *allocate_buffer(size_t size_bytes)
{
    shoal_buffer *buffer;
    shoal_error error;
    assert_ok(shoal_buffer_new(size_bytes, &buffer, &error), &error);
    return buffer;
}

TEST(buffers_are_aligned_and_counted)
{
    for (size_t size_bytes = 1; size_bytes < 20 * SHOAL_MIB; size_bytes = 3 * size_bytes + 1) {
        shoal_buffer *buffer = allocate_buffer(size_bytes);
        assert_int_equal((uintptr_t)buffer->data % SHOAL_CACHE_LINE_BYTES, 0);
        buffer->data[0] = buffer->data[size_bytes - 1] = 1;
        shoal_buffer_release(shoal_buffer_retain(buffer));
        assert_int_equal(shoal_pool_get_used_bytes(), size_bytes);
        shoal_buffer_release(buffer);
    }
    assert_int_equal(shoal_pool_get_used_bytes(), 0);
}

/* Fresh pages are zero, so a nonzero byte shows that the block was reused. */
static bool is_reused(size_t size_bytes)
{
    shoal_buffer *buffer = allocate_buffer(size_bytes);
    bool was_written = buffer->data[0] != 0;
    buffer->data[0] = 1;
    shoal_buffer_release(buffer);
    return was_written;
}

TEST(a_large_block_is_reused_until_it_is_trimmed)
{
    assert_false(shoal_pool_trim(0));
    assert_false(is_reused(5 * SHOAL_MIB));
    assert_true(is_reused(5 * SHOAL_MIB - 100));
    assert_true(shoal_pool_trim(UINT64_C(3600) * 1000));
    assert_true(is_reused(5 * SHOAL_MIB));
    assert_false(shoal_pool_trim(0));
    assert_false(is_reused(5 * SHOAL_MIB));
}

TEST(the_limit_bounds_small_tensors_and_strings)
{
    size_t previous_limit = shoal_pool_set_limit(8 * SHOAL_KIB);
    shoal_tensor *tensors[100];
    size_t count = 0;
    shoal_error error;
    while (shoal_tensor_new(SHOAL_STRING, SHOAL_SCALAR, &tensors[count], &error) == SHOAL_OK) {
        assert_true(++count < SHOAL_COUNT_OF(tensors));
    }
    assert_contains(error.message, "limit of 8192");
    static const char text[SHOAL_KIB];
    assert_int_equal(shoal_tensor_set_string(tensors[0], 0, text, sizeof text, &error),
                     SHOAL_RESOURCE_EXHAUSTED);
    while (count > 0) {
        shoal_tensor_release(tensors[--count]);
    }
    assert_int_equal(shoal_pool_get_used_bytes(), 0);
    shoal_pool_set_limit(previous_limit);
}

TEST(the_limit_bounds_live_buffers_and_the_cache)
{
    shoal_pool_trim(0);
    size_t previous_limit = shoal_pool_set_limit(8 * SHOAL_MIB);
    shoal_buffer *first = allocate_buffer(6 * SHOAL_MIB);
    shoal_buffer *second;
    shoal_error error;
    assert_int_equal(shoal_buffer_new(3 * SHOAL_MIB, &second, &error), SHOAL_RESOURCE_EXHAUSTED);
    assert_int_equal(shoal_buffer_new(SIZE_MAX, &second, &error), SHOAL_RESOURCE_EXHAUSTED);
    assert_contains(error.message, "6291456 of the limit of 8388608");
    shoal_buffer_release(first);
    assert_false(shoal_pool_trim(UINT64_C(3600) * 1000));
    shoal_pool_set_limit(previous_limit);
}

static void count_visits(void *context, size_t begin, size_t end)
{
    for (size_t i = begin; i < end; i++) {
        ((int *)context)[i]++;
    }
}

TEST(a_parallel_loop_visits_each_index_once)
{
    for (size_t count = 0; count < 70; count++) {
        int visits[70] = {};
        shoal_parallel_for(count, SIZE_MAX, count_visits, visits);
        for (size_t i = 0; i < SHOAL_COUNT_OF(visits); i++) {
            assert_int_equal(visits[i], i < count);
        }
    }
}

/* Each refused request measures the memory, during which it holds the mutex of memory_limit.c. */
static void *request_growth_until_stopped(void *is_stopped)
{
    while (!*(atomic_bool *)is_stopped) {
        (void)shoal_memory_check_growth(SIZE_MAX, nullptr);
    }
    return nullptr;
}

TEST(a_child_forked_during_a_measurement_can_allocate)
{
    shoal_error error;
    setenv(SHOAL_MEMORY_LIMIT_VARIABLE, "1000000000000000", true);
    assert_ok(shoal_memory_apply_task_limit(&error), &error);
    atomic_bool is_stopped = false;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, nullptr, request_growth_until_stopped, &is_stopped),
                     0);
    int status = 0;
    for (int i = 0; i < 50 && status == 0; i++) {
        pid_t pid = fork();
        if (pid == 0) {
            alarm(10);
            _exit(shoal_memory_check_growth(1, nullptr) != SHOAL_OK);
        }
        if (pid < 0 || waitpid(pid, &status, 0) != pid) {
            status = -1;
        }
    }
    is_stopped = true;
    pthread_join(thread, nullptr);
    assert_int_equal(status, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(buffers_are_aligned_and_counted),
        cmocka_unit_test(a_large_block_is_reused_until_it_is_trimmed),
        cmocka_unit_test(the_limit_bounds_live_buffers_and_the_cache),
        cmocka_unit_test(the_limit_bounds_small_tensors_and_strings),
        cmocka_unit_test(a_parallel_loop_visits_each_index_once),
        cmocka_unit_test(a_child_forked_during_a_measurement_can_allocate),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
