/* Times collectives with the library that it is linked with.
 *
 * Each case is five arguments: COLLECTIVE TYPE OP BYTES in-place|out-of-place. For each, rank 0
 * prints "time MICROSECONDS", the median over batches of COLLECTIVES_BATCH_MS (10), and "mean
 * MICROSECONDS". Finally it prints "peak BYTES": the highest resident memory of any member,
 * including its buffers and the shared pages that it touched.
 *
 * A machine's speed drifts, so the libraries are interleaved case by case. If COLLECTIVES_SCHEDULER
 * names a Unix socket, each member writes a byte to it between cases, and blocks until it reads
 * one. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "library.h"

constexpr int CASE_ARGUMENT_COUNT = 5;

static uint64_t get_batch_ms(void)
{
    const char *text = getenv("COLLECTIVES_BATCH_MS");
    return text != nullptr ? strtoull(text, nullptr, 10) : 10;
}

static shoal_code time_case(const shoal_benchmark_target *target, char **arguments,
                            shoal_error *error)
{
    shoal_workload_spec spec = {
        .size_bytes = strtoull(arguments[3], nullptr, 10),
        .in_place = strcmp(arguments[4], "in-place") == 0,
    };
    SHOAL_TRY(shoal_workload_spec_parse(&spec, arguments[0], arguments[1], arguments[2], error));
    shoal_measurement measurement;
    SHOAL_TRY(shoal_measure_workload(target, &spec, get_batch_ms(), &measurement, error));
    if (measurement.mismatch_count > 0) {
        return shoal_fail(error, SHOAL_DATA_LOSS, "%s of %s bytes has %" PRIu64 " wrong elements",
                          arguments[0], arguments[3], measurement.mismatch_count);
    }
    if (target->rank == 0) {
        printf("time %.4f\nmean %.4f\n", measurement.time_us, measurement.mean_us);
    }
    return SHOAL_OK;
}

static shoal_code print_peak_memory(const shoal_benchmark_target *target, shoal_error *error)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    uint64_t bytes = (uint64_t)usage.ru_maxrss * SHOAL_KIB;
    shoal_group_call max_call = {SHOAL_ALLREDUCE, SHOAL_UINT64,  SHOAL_MAX,
                                 .in = &bytes,    .out = &bytes, .count = 1};
    SHOAL_TRY(target->run(target, &max_call, error));
    if (target->rank == 0) {
        printf("peak %" PRIu64 "\n", bytes);
    }
    return SHOAL_OK;
}

/* Sets `*scheduler_fd` to -1 if COLLECTIVES_SCHEDULER is not set. */
static shoal_code connect_to_scheduler(int *scheduler_fd, shoal_error *error)
{
    const char *path = getenv("COLLECTIVES_SCHEDULER");
    *scheduler_fd = -1;
    if (path == nullptr) {
        return SHOAL_OK;
    }
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    *scheduler_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (*scheduler_fd < 0 ||
        connect(*scheduler_fd, (struct sockaddr *)&address, sizeof address) != 0) {
        return shoal_fail_errno(error, errno, "cannot connect to %s", path);
    }
    return SHOAL_OK;
}

/* Reports the previous case as finished, and blocks until the scheduler starts the next. */
static shoal_code wait_for_scheduler(int scheduler_fd, shoal_error *error)
{
    char token = 0;
    if (scheduler_fd >= 0 &&
        (write(scheduler_fd, &token, 1) != 1 || read(scheduler_fd, &token, 1) != 1)) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "the scheduler closed the connection");
    }
    return SHOAL_OK;
}

static shoal_code time_cases(int argc, char **argv, shoal_error *error)
{
    shoal_benchmark_target target;
    SHOAL_TRY(library_open(&target, error));
    int scheduler_fd;
    SHOAL_TRY(connect_to_scheduler(&scheduler_fd, error));
    SHOAL_TRY(wait_for_scheduler(scheduler_fd, error));
    for (int i = 1; i + CASE_ARGUMENT_COUNT <= argc; i += CASE_ARGUMENT_COUNT) {
        SHOAL_TRY(time_case(&target, &argv[i], error));
        SHOAL_TRY(wait_for_scheduler(scheduler_fd, error));
    }
    SHOAL_TRY(print_peak_memory(&target, error));
    library_close(&target);
    return SHOAL_OK;
}

int main(int argc, char **argv)
{
    shoal_error error;
    if (time_cases(argc, argv, &error) != SHOAL_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    return 0;
}
