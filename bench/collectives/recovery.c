/* Allreduces 1 MiB until the last rank has been killed, and prints on the monotonic clock
 * "killed NS" and, from each survivor after its first allreduce without it, "recovered NS". */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>

#include <shoal/shoal.h>

#include "base/clock.h"
#include "base/macros.h"

#define KILL_STEP 50

static float buffer[SHOAL_MIB / sizeof(float)];

static void print_time(const char *event)
{
    printf("%s %" PRIu64 "\n", event, shoal_now_ns());
    fflush(stdout);
}

int main(void)
{
    shoal_error error;
    shoal_group *group = nullptr;
    shoal_outcome outcome = {};
    shoal_code code = shoal_group_open(nullptr, &group, &error);
    for (int step = 0; code == SHOAL_OK && outcome.lost_count == 0; step++) {
        if (step == KILL_STEP && outcome.rank == outcome.size - 1) {
            print_time("killed");
            raise(SIGKILL);
        }
        code = shoal_allreduce(group, buffer, buffer, SHOAL_COUNT_OF(buffer), SHOAL_FLOAT32,
                               SHOAL_SUM, &outcome, &error);
    }
    if (code != SHOAL_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    print_time("recovered");
    shoal_group_close(group);
    return 0;
}
