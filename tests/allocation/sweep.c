/* Runs each scenario repeatedly, exhausting a resource at each successive point. A run may
 * return an error, but must not crash, hang, leak or compute a wrong result.
 *
 * Usage, in a writable directory: allocation_sweep [SCENARIO [FAULT_MODE]]
 *
 * SHOW_ERRORS=1 prints the errors that the calls return. */
#include <dirent.h>
#include <execinfo.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "alloc_fault.h"
#include "base/clock.h"
#include "base/macros.h"
#include "base/pool.h"
#include "scenarios.h"

/* Many runs mostly sleep, so there are more workers than cores. */
static constexpr size_t WORKER_COUNT = 16;
static constexpr size_t SPARE_DESCRIPTORS_MAX = 64;
static constexpr unsigned RUN_TIMEOUT_SECONDS = 60;

/* Faults are temporary. After one, every wait must end long before the default timeouts. */
static constexpr uint64_t MEMORY_FAULT_MS = 20;
static constexpr uint64_t DESCRIPTOR_FAULT_MS = 500;

/* The state of a worker process, in memory shared with its parent. */
typedef struct worker {
    pid_t pid;
    size_t budget;
    size_t run_count;
    size_t failure_count;
    fault_backtrace first_fault;
} worker;

typedef struct fault_mode {
    const char *name;
    size_t worker_count;
    size_t step; /* The difference between the budgets of consecutive runs. */
    /* Runs the scenario once. Returns whether the worker should continue with a larger budget. */
    bool (*run_once)(const scenario_definition *scenario, worker *self);
} fault_mode;

static size_t count_entries(const char *path)
{
    DIR *directory = opendir(path);
    EXPECT(directory != nullptr);
    size_t count = 0;
    for (struct dirent *entry; (entry = readdir(directory)) != nullptr;) {
        count += entry->d_name[0] != '.';
    }
    closedir(directory);
    return count;
}

static size_t count_descriptors(void)
{
    return count_entries("/proc/self/fd") - 1;
}

static bool run_with_alloc_fault(const scenario_definition *scenario, worker *self,
                                 uint64_t fault_duration_ms)
{
    alloc_fault_enable(self->budget, fault_duration_ms, &self->first_fault);
    bool succeeded = scenario->run();
    bool was_injected = alloc_fault_disable();
    EXPECT(succeeded || was_injected);
    self->failure_count += !succeeded;
    return was_injected;
}

static bool fail_one_allocation(const scenario_definition *scenario, worker *self)
{
    return run_with_alloc_fault(scenario, self, 0);
}

static bool fail_allocations_temporarily(const scenario_definition *scenario, worker *self)
{
    return run_with_alloc_fault(scenario, self, MEMORY_FAULT_MS);
}

static void *restore_fd_limit(void *original_limit)
{
    usleep(DESCRIPTOR_FAULT_MS * 1000);
    EXPECT(setrlimit(RLIMIT_NOFILE, original_limit) == 0);
    return nullptr;
}

/* One run per process, because libraries open descriptors on first use. */
static bool limit_descriptors(const scenario_definition *scenario, worker *self)
{
    struct rlimit original_limit;
    EXPECT(getrlimit(RLIMIT_NOFILE, &original_limit) == 0);
    struct rlimit reduced_limit = {count_descriptors() + self->budget, original_limit.rlim_max};
    EXPECT(setrlimit(RLIMIT_NOFILE, &reduced_limit) == 0);
    pthread_t restorer;
    alloc_fault_start_exempt_thread(&restorer, restore_fd_limit, &original_limit);
    bool succeeded = scenario->run();
    pthread_join(restorer, nullptr);
    EXPECT(succeeded || self->budget < SPARE_DESCRIPTORS_MAX - 1);
    self->failure_count += !succeeded;
    return false;
}

static const fault_mode fault_modes[] = {
    {"one-allocation", WORKER_COUNT, 1, fail_one_allocation},
    {"memory", WORKER_COUNT, 3, fail_allocations_temporarily},
    {"descriptors", SPARE_DESCRIPTORS_MAX, 1, limit_descriptors},
};

/* Ends with exit(), at which LeakSanitizer checks for leaks. */
[[noreturn]] static void run_worker(const scenario_definition *scenario, const fault_mode *mode,
                                    worker *self)
{
    char directory[] = "worker-XXXXXX";
    EXPECT(mkdtemp(directory) != nullptr && chdir(directory) == 0);
    /* libuv opens a pipe on first use and never closes it. */
    size_t descriptors_max = count_descriptors() + 2;
    size_t stride = mode->worker_count * mode->step;
    for (bool has_more = true; has_more; self->budget += has_more ? stride : 0) {
        alarm(RUN_TIMEOUT_SECONDS);
        self->run_count++;
        has_more = mode->run_once(scenario, self);
        EXPECT(shoal_pool_get_used_bytes() == 0);
        /* A DNS lookup's thread may outlive its caller. */
        while (count_descriptors() > descriptors_max) {
            usleep(1000);
        }
    }
    exit(0);
}

static bool wait_for_worker(const worker *self)
{
    int status;
    EXPECT(waitpid(self->pid, &status, 0) == self->pid);
    if (status != 0) {
        bool hung = WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM;
        fprintf(stderr, "the run with a budget of %zu %s\n", self->budget,
                hung ? "hung, or leaked a descriptor" : "failed");
        backtrace_symbols_fd(self->first_fault.frames, self->first_fault.frame_count,
                             STDERR_FILENO);
    }
    return status == 0;
}

static bool run_sweep(const scenario_definition *scenario, const fault_mode *mode)
{
    uint64_t start_ms = shoal_now_ms();
    size_t size_bytes = mode->worker_count * sizeof(worker);
    worker *workers =
        mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(workers != MAP_FAILED);
    for (size_t i = 0; i < mode->worker_count; i++) {
        workers[i].budget = i * mode->step;
        pid_t pid = fork();
        EXPECT(pid >= 0);
        if (pid == 0) {
            run_worker(scenario, mode, &workers[i]);
        }
        workers[i].pid = pid;
    }

    bool passed = true;
    size_t run_count = 0;
    size_t failure_count = 0;
    for (size_t i = 0; i < mode->worker_count; i++) {
        passed &= wait_for_worker(&workers[i]);
        run_count += workers[i].run_count;
        failure_count += workers[i].failure_count;
    }
    munmap(workers, size_bytes);
    passed &= failure_count > 0;
    printf("%s, fault mode %s: %s; %zu of %zu runs returned an error (%.1f s)\n", scenario->name,
           mode->name, passed ? "passed" : "FAILED", failure_count, run_count,
           (double)(shoal_now_ms() - start_ms) / 1000);
    fflush(stdout);
    return passed;
}

int main(int argc, char **argv)
{
    alloc_fault_install();
    size_t sweep_count = 0;
    bool passed = true;
    for (const scenario_definition *scenario = scenarios; scenario->name != nullptr; scenario++) {
        for (size_t i = 0; i < SHOAL_COUNT_OF(fault_modes); i++) {
            if ((argc < 2 || strcmp(argv[1], scenario->name) == 0) &&
                (argc < 3 || strcmp(argv[2], fault_modes[i].name) == 0)) {
                passed &= run_sweep(scenario, &fault_modes[i]);
                sweep_count++;
            }
        }
    }
    return passed && sweep_count > 0 ? 0 : 1;
}
