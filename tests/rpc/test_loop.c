/* Posting tasks to a shoal_loop, and stopping it. */
#include <stdlib.h>

#include "base/macros.h"
#include "check.h"
#include "rpc/net/loop.h"

constexpr size_t THREAD_COUNT = 4;
constexpr size_t TASK_COUNT = 2000;

static shoal_loop *loop;

typedef struct producer {
    pthread_t thread;
    size_t completed_count; /* Written on the loop's thread. */
    bool in_order;
    struct numbered_task {
        shoal_loop_task task;
        struct producer *producer;
    } tasks[TASK_COUNT];
} producer;

static void run_numbered_task(shoal_loop_task *task)
{
    struct numbered_task *numbered = SHOAL_CONTAINER_OF(task, struct numbered_task, task);
    producer *source = numbered->producer;
    source->in_order &=
        numbered == &source->tasks[source->completed_count++] && shoal_loop_is_current(loop);
}

static void *post_tasks(void *argument)
{
    producer *source = argument;
    for (size_t i = 0; i < TASK_COUNT; i++) {
        source->tasks[i] = (struct numbered_task){{.run = run_numbered_task}, source};
        shoal_loop_post(loop, &source->tasks[i].task);
    }
    return nullptr;
}

TEST(tasks_from_many_threads_all_run_in_order)
{
    static producer producers[THREAD_COUNT];
    assert_int_equal(shoal_loop_start("test", &loop, nullptr), SHOAL_OK);
    assert_false(shoal_loop_is_current(loop));
    for (size_t i = 0; i < THREAD_COUNT; i++) {
        producers[i].in_order = true;
        assert_int_equal(pthread_create(&producers[i].thread, nullptr, post_tasks, &producers[i]),
                         0);
    }
    for (size_t i = 0; i < THREAD_COUNT; i++) {
        pthread_join(producers[i].thread, nullptr);
    }
    shoal_loop_stop(loop);
    for (size_t i = 0; i < THREAD_COUNT; i++) {
        assert_int_equal(producers[i].completed_count, TASK_COUNT);
        assert_true(producers[i].in_order);
    }
}

static bool last_task_ran;

static void run_last_task(shoal_loop_task *)
{
    last_task_ran = true;
}

static void on_closed(uv_handle_t *)
{
    static shoal_loop_task last = {.run = run_last_task};
    shoal_loop_post(loop, &last);
}

static void on_timer(uv_timer_t *timer)
{
    uv_close((uv_handle_t *)timer, on_closed);
}

static void start_timer(void *timer)
{
    uv_timer_init(shoal_loop_get_uv(loop), timer);
    uv_timer_start(timer, on_timer, 20, 0);
}

static void call_nested(void *timer)
{
    shoal_loop_call(loop, start_timer, timer);
}

TEST(stop_waits_for_handles_and_the_tasks_they_post)
{
    uv_timer_t timer;
    assert_int_equal(shoal_loop_start("test", &loop, nullptr), SHOAL_OK);
    shoal_loop_call(loop, call_nested, &timer);
    shoal_loop_stop(loop);
    assert_true(last_task_ran);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tasks_from_many_threads_all_run_in_order),
        cmocka_unit_test(stop_waits_for_handles_and_the_tasks_they_post),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
