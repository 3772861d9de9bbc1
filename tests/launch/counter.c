/* A minimal elastic training loop: launch_counter END_FILE [SLOW_TASK]
 *
 * At each step the members partition the numbers 1 to 100 and add them to a total, so a lost or
 * repeated partition changes the result. The loop ends when END_FILE exists. After closing its
 * group, a member creates END_FILE.closed.PID. */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <shoal/shoal.h>

constexpr uint32_t NUMBER_COUNT = 100;
constexpr int STEP_MS = 5;
constexpr int SLOW_STEP_MS = 1500;

static shoal_code run_steps(shoal_group *group, const char *end_file, int step_ms,
                            shoal_error *error)
{
    struct {
        uint64_t steps;
        uint64_t total;
    } model = {};
    for (uint32_t printed_size = 0;;) {
        shoal_outcome outcome;
        shoal_code code =
            shoal_sync(group, &(shoal_state){&model, sizeof model}, 1, &outcome, error);
        if (code != SHOAL_OK) {
            return code;
        }
        uint32_t size = outcome.size;
        if (size != printed_size) {
            printf("size %u\n", printed_size = size);
        }

        poll(nullptr, 0, step_ms);
        uint64_t sums[2] = {0, access(end_file, F_OK) == 0};
        for (uint32_t number = outcome.rank + 1; number <= NUMBER_COUNT; number += size) {
            sums[0] += number;
        }
        code = shoal_allreduce(group, sums, sums, 2, SHOAL_UINT64, SHOAL_SUM, &outcome, error);
        if (code != SHOAL_OK) {
            return code;
        }
        if (sums[1] > 0) {
            printf("steps %" PRIu64 " total %" PRIu64 "\n", model.steps, model.total);
            return SHOAL_OK;
        }
        if (outcome.size == size) {
            model.steps++;
            model.total += sums[0];
        }
    }
}

static void mark_closed(const char *end_file)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.closed.%d", end_file, getpid());
    close(creat(path, 0600));
}

int main(int argc, char **argv)
{
    setlinebuf(stdout);
    const char *task = getenv("SHOAL_TASK_INDEX");
    int step_ms =
        argc > 2 && task != nullptr && strcmp(argv[2], task) == 0 ? SLOW_STEP_MS : STEP_MS;

    shoal_group *group = nullptr;
    shoal_error error;
    shoal_code code = shoal_group_open(nullptr, &group, &error);
    if (code == SHOAL_OK) {
        code = run_steps(group, argv[1], step_ms, &error);
        shoal_group_close(group);
        mark_closed(argv[1]);
    }
    if (code != SHOAL_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    return code != SHOAL_OK;
}
