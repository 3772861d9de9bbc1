/* failover_timed_steps END_FILE: trains with steps of 1 ms of waiting and a 64 KiB allreduce until
 * END_FILE exists. Rank 0 prints the monotonic time at the end of each, as "step NS". */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include <shoal/shoal.h>

#include "base/clock.h"
#include "base/macros.h"

static float gradient[64 * SHOAL_KIB / sizeof(float)];

int main(int, char **argv)
{
    setlinebuf(stdout);
    shoal_error error;
    shoal_group *group = nullptr;
    shoal_outcome outcome = {};
    shoal_code code = shoal_group_open(nullptr, &group, &error);
    while (code == SHOAL_OK && gradient[0] == 0) {
        code = shoal_sync(group, nullptr, 0, &outcome, &error);
        poll(nullptr, 0, 1);
        gradient[0] = access(argv[1], F_OK) == 0 ? 1 : 0;
        if (code == SHOAL_OK) {
            code = shoal_allreduce(group, gradient, gradient, SHOAL_COUNT_OF(gradient),
                                   SHOAL_FLOAT32, SHOAL_SUM, &outcome, &error);
        }
        if (outcome.rank == 0) {
            printf("step %" PRIu64 "\n", shoal_now_ns());
        }
    }
    if (code != SHOAL_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    shoal_group_close(group);
    return code != SHOAL_OK;
}
