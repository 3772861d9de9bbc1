#include "base/parallel.h"

#include <assert.h>
#include <stdatomic.h>

#include "base/cpu_limit.h"
#include "base/macros.h"
#include "base/thread.h"

/* The least work that justifies starting a thread. */
constexpr size_t TASK_COST_BYTES_MIN = 16 * SHOAL_MIB;

typedef struct forked_task {
    shoal_fork_join_task *task;
    void *context;
    size_t index;
    pthread_t thread;
    bool has_thread;
} forked_task;

static void *run_task(void *argument)
{
    const forked_task *forked = argument;
    forked->task(forked->context, forked->index);
    return nullptr;
}

void shoal_fork_join(size_t task_count, shoal_fork_join_task *task, void *context)
{
    assert(task_count <= SHOAL_FORK_JOIN_TASKS_MAX);
    forked_task tasks[SHOAL_FORK_JOIN_TASKS_MAX];
    for (size_t i = 0; i < task_count; i++) {
        tasks[i] = (forked_task){.task = task, .context = context, .index = i};
        tasks[i].has_thread = i > 0 && shoal_thread_start(&tasks[i].thread, "shoal-parallel",
                                                          run_task, &tasks[i], nullptr) == SHOAL_OK;
    }
    for (size_t i = 0; i < task_count; i++) {
        if (tasks[i].has_thread) {
            pthread_join(tasks[i].thread, nullptr);
        } else {
            task(context, i);
        }
    }
}

/* The number of threads in this process that are running a split shoal_parallel_for loop. */
static atomic_size_t busy_thread_count;

/* Reserves up to `desired_count` idle cores. Returns at least 1, for the calling thread. */
static size_t reserve_threads(size_t desired_count)
{
    size_t core_count = shoal_get_cpu_count();
    size_t busy_count = atomic_load(&busy_thread_count);
    size_t count;
    do {
        count = busy_count < core_count ? shoal_min(desired_count, core_count - busy_count) : 1;
    } while (!atomic_compare_exchange_weak(&busy_thread_count, &busy_count, busy_count + count));
    return count;
}

typedef struct parallel_loop {
    shoal_range_body *body;
    void *context;
    size_t count;
    size_t range_length;
} parallel_loop;

static void run_range(void *context, size_t task_index)
{
    const parallel_loop *loop = context;
    loop->body(loop->context, shoal_min(task_index * loop->range_length, loop->count),
               shoal_min((task_index + 1) * loop->range_length, loop->count));
}

void shoal_parallel_for(size_t count, size_t cost_bytes, shoal_range_body *body, void *context)
{
    size_t desired_count =
        shoal_min(shoal_min(cost_bytes / TASK_COST_BYTES_MIN, count), SHOAL_FORK_JOIN_TASKS_MAX);
    if (desired_count < 2) {
        body(context, 0, count);
        return;
    }

    size_t task_count = reserve_threads(desired_count);
    parallel_loop loop = {.body = body,
                          .context = context,
                          .count = count,
                          .range_length = shoal_divide_up(count, task_count)};
    shoal_fork_join(task_count, run_range, &loop);
    atomic_fetch_sub(&busy_thread_count, task_count);
}
