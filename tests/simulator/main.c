/* Runs one simulated job for each seed in a range, and exits with status 1 at the first
 * violation. */
#include <getopt.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "simulator/simulator.h"

static const char USAGE[] =
    "usage: simulator [--first SEED] [--count N] [--verbose]\n"
    "                 [--inject-bug no-freeze|no-adopt-result|no-rollback|\n"
    "                               send-before-store|no-term-check]\n";

static const char *const BUG_NAMES[] = {
    [BUG_NO_FREEZE] = "no-freeze",         [BUG_NO_ADOPT_RESULT] = "no-adopt-result",
    [BUG_NO_ROLLBACK] = "no-rollback",     [BUG_SEND_BEFORE_STORE] = "send-before-store",
    [BUG_NO_TERM_CHECK] = "no-term-check",
};

simulation sim;

/* The size depends only on the seed, so the seed suffices to reproduce a failure. */
static uint32_t generate_size(uint64_t seed)
{
    if (seed % 1000 == 0) {
        return seed % 2000 == 0 ? 1024 : 300 + (uint32_t)get_random_below(724);
    }
    return 2 + (uint32_t)get_random_below(seed % 100 == 0 ? 130 : seed % 10 == 0 ? 24 : 6);
}

static void generate_scenario(scenario *config)
{
    seed_random(config->seed);
    config->size = generate_size(config->seed);
    config->elastic = get_random_below(4) != 0;
    config->min_size = !config->elastic      ? config->size
                       : get_random_below(2) ? 1
                                             : 1 + (uint32_t)get_random_below(config->size);
    config->slots_per_host = 1 + (uint32_t)get_random_below(shoal_min(config->size, 8));
    config->restarts = (uint32_t)get_random_below(4);
    config->steps = 2 + (uint32_t)get_random_below(config->size > 100 ? 5 : STEPS_MAX - 1);
    config->fault_count = (uint32_t)get_random_below(7) + (config->size > 100);
    config->outlives_driver = get_random_below(3) != 0;
    config->driver_fault_count = config->outlives_driver ? (uint32_t)get_random_below(4) : 0;
    bool has_spares = config->elastic && config->size <= 100 && config->seed % 3 == 0;
    config->spare_count = has_spares ? 1 + (uint32_t)get_random_below(3) : 0;
}

static bool parse_number(const char *text, uint64_t *out)
{
    char *end;
    *out = strtoull(text, &end, 10);
    return end != text && *end == '\0';
}

static bool parse_bug(const char *text, injected_bug *out)
{
    for (injected_bug bug = BUG_NO_FREEZE; bug < SHOAL_COUNT_OF(BUG_NAMES); bug++) {
        if (strcmp(text, BUG_NAMES[bug]) == 0) {
            *out = bug;
            return true;
        }
    }
    return false;
}

static bool parse_arguments(int argc, char **argv, scenario *first, uint64_t *count)
{
    static const struct option OPTIONS[] = {{"first", required_argument, nullptr, 'f'},
                                            {"count", required_argument, nullptr, 'c'},
                                            {"inject-bug", required_argument, nullptr, 'b'},
                                            {"verbose", no_argument, nullptr, 'v'},
                                            {0}};
    for (int option; (option = getopt_long(argc, argv, "", OPTIONS, nullptr)) != -1;) {
        first->verbose |= option == 'v';
        if (option == '?' || (option == 'f' && !parse_number(optarg, &first->seed)) ||
            (option == 'c' && !parse_number(optarg, count)) ||
            (option == 'b' && !parse_bug(optarg, &first->bug))) {
            return false;
        }
    }
    return optind == argc;
}

int main(int argc, char **argv)
{
    scenario first = {.seed = 1};
    uint64_t count = 4000;
    if (!parse_arguments(argc, argv, &first, &count)) {
        fputs(USAGE, stderr);
        return 2;
    }
    /* Each view allocates large buffers that are barely used. Keep them in the heap, since mapping
     * them again would dominate the run time. */
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);

    uint64_t fault_count = 0;
    uint64_t driver_fault_count = 0;
    uint64_t outcome_count = 0;
    uint64_t success_count = 0;
    size_t max_size = 0;
    for (uint64_t i = 0; i < count; i++) {
        sim = (simulation){.scenario = first, .now_us = US_PER_MS};
        sim.scenario.seed += i;
        generate_scenario(&sim.scenario);
        log_trace("%s job of %u:%u with %u spares, %u slots per host",
                  sim.scenario.elastic ? "an elastic" : "a fixed", sim.scenario.min_size,
                  sim.scenario.size, sim.scenario.spare_count, sim.scenario.slots_per_host);
        run_job();
        fault_count += sim.faults_injected;
        driver_fault_count += sim.driver_faults_injected;
        outcome_count += sim.calls_checked;
        success_count += sim.has_succeeded;
        max_size = shoal_max(max_size, sim.scenario.size);
    }
    printf("%" PRIu64 " jobs of up to %zu members satisfied the invariants under %" PRIu64
           " faults of members and %" PRIu64 " of drivers: %" PRIu64 " succeeded, and %" PRIu64
           " outcomes agreed\n",
           count, max_size, fault_count, driver_fault_count, success_count, outcome_count);
    return 0;
}
