/* Faults of the driver. They occur at the protocol steps of members and of the driver itself,
 * independently of the faults of members, and by themselves must not affect the job. */
#include "simulator/simulator.h"

constexpr uint64_t HEARTBEAT_TIMEOUT_US = HEARTBEAT_TIMEOUT_MS * US_PER_MS;

/* Returns a duration that is often shorter than a step, and otherwise up to twice the heartbeat
 * timeout. */
static uint64_t get_outage_us(void)
{
    return 1 + get_random_below(get_random_below(2) ? 5 * US_PER_MS : 2 * HEARTBEAT_TIMEOUT_US);
}

static void on_resume(void *target, void *)
{
    if (sim.driver == target) {
        start_driver();
    }
}

static void schedule_successor(uint64_t delay_us)
{
    schedule_event(sim.now_us + delay_us, nullptr, on_resume, sim.driver, nullptr);
}

/* An elastic group must also survive an outage that exceeds the timeout of its calls. */
static void kill_current(driver *victim)
{
    bool is_long = sim.scenario.elastic && get_random_below(8) == 0;
    kill_driver(victim);
    schedule_successor(is_long ? 3 * TIMEOUT_MS * US_PER_MS / 2 : get_outage_us());
}

static void freeze_current(driver *victim)
{
    victim->stopped_until_us = shoal_max(victim->stopped_until_us, sim.now_us + get_outage_us());
    if (get_random_below(3) != 0) {
        schedule_successor(get_outage_us());
    }
}

static void on_tcp_timeout(void *target, void *)
{
    time_out_streams(target);
}

/* The driver keeps running, and can still reach its storage. */
static void partition_current(driver *victim)
{
    if (victim->unreachable_until_us > sim.now_us) {
        return;
    }
    victim->unreachable_until_us = sim.now_us + get_outage_us();
    if (victim->unreachable_until_us > sim.now_us + HEARTBEAT_TIMEOUT_US) {
        schedule_event(sim.now_us + HEARTBEAT_TIMEOUT_US, nullptr, on_tcp_timeout, victim, nullptr);
    }
    if (get_random_below(3) != 0) {
        schedule_successor(get_outage_us());
    }
}

static void replace_current(driver *)
{
    schedule_successor(0);
}

static const struct {
    const char *name;
    void (*inject)(driver *victim);
} FAULTS[] = {
    {"is killed", kill_current},      {"is killed", kill_current},
    {"is frozen", freeze_current},    {"is partitioned", partition_current},
    {"is replaced", replace_current},
};

void schedule_driver_fault(void)
{
    /* An estimate of the protocol steps in a run without faults, or else in one recovery. */
    uint64_t run_steps = (uint64_t)sim.scenario.size * sim.scenario.steps * 14;
    bool is_burst = sim.driver_faults_injected > 0 && get_random_below(2);
    sim.steps_to_driver_fault = 1 + get_random_below(is_burst ? 8 * sim.scenario.size : run_steps);
}

void hasten_driver_fault(void)
{
    if (get_random_below(2)) {
        sim.steps_to_driver_fault = 1 + get_random_below(12 * (uint64_t)sim.scenario.size);
    }
}

void run_driver_fault_point(void)
{
    if (sim.driver_faults_injected == sim.scenario.driver_fault_count ||
        !is_driver_running(sim.driver) || --sim.steps_to_driver_fault > 0) {
        return;
    }
    sim.driver_faults_injected++;
    schedule_driver_fault();
    size_t index = get_random_below(SHOAL_COUNT_OF(FAULTS));
    log_trace("fault: driver %lu %s", sim.driver->term, FAULTS[index].name);
    FAULTS[index].inject(sim.driver);
}
