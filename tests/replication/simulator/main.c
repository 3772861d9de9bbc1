/* replication_simulator SEED_COUNT [BUG]. Exits with 1 at the first seed that violates an
 * invariant. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "replication/simulator/world.h"

static const char *const BUG_NAMES[] = {
    [BUG_NONE] = "none",
    [BUG_EARLY_ACKNOWLEDGMENT] = "early-acknowledgment",
    [BUG_NO_FENCING] = "no-fencing",
    [BUG_NO_LEASE] = "no-lease",
    [BUG_NO_CHAIN_ORDER] = "no-chain-order",
};

int main(int argument_count, char **arguments)
{
    size_t bug = 0;
    while (argument_count > 2 && bug < SHOAL_COUNT_OF(BUG_NAMES) &&
           strcmp(BUG_NAMES[bug], arguments[2]) != 0) {
        bug++;
    }
    uint64_t seed_count = argument_count > 1 ? strtoull(arguments[1], nullptr, 10) : 0;
    if (seed_count == 0 || bug == SHOAL_COUNT_OF(BUG_NAMES)) {
        fputs("usage: replication_simulator SEED_COUNT [BUG]\n", stderr);
        return 2;
    }
    static model_world world;
    uint64_t update_count = 0, epoch_count = 0;
    for (uint64_t seed = 1; seed <= seed_count; seed++) {
        const char *violation = run_world(&world, seed, (planted_bug)bug);
        if (violation != nullptr) {
            printf("seed %" PRIu64 " violates an invariant: %s\n", seed, violation);
            return 1;
        }
        for (uint32_t i = 0; i < CLIENT_COUNT; i++) {
            update_count += world.clients[i].op_number;
        }
        epoch_count += world.driver_servers[0].shard.epoch;
    }
    printf("%" PRIu64 " seeds passed, with %" PRIu64 " updates and %" PRIu64 " epochs of shard 0\n",
           seed_count, update_count, epoch_count);
    return 0;
}
