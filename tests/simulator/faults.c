/* Fault injection. Faults occur after a random number of protocol steps, and often in bursts, so
 * that they also interrupt the recovery from earlier faults. */
#include <signal.h>

#include "simulator/simulator.h"

constexpr uint64_t HEARTBEAT_TIMEOUT_US = HEARTBEAT_TIMEOUT_MS * US_PER_MS;

typedef void fault_injector(process *victim, process *peer);

static void mark_host_faulted(const host *faulted_host)
{
    for (uint32_t slot = 0; slot < sim.scenario.slots_per_host; slot++) {
        if (faulted_host->slots[slot].process != nullptr) {
            faulted_host->slots[slot].process->is_faulted = true;
        }
    }
}

static void kill_process(process *victim, process *)
{
    end_process(victim, -SIGKILL);
}

static void fail_process(process *victim, process *)
{
    victim->fails_next_step = true;
}

/* Half of the stops exceed the heartbeat timeout. */
static void stop_process(process *victim, process *)
{
    victim->stopped_until_us = shoal_max(victim->stopped_until_us,
                                         sim.now_us + get_random_below(2 * HEARTBEAT_TIMEOUT_US));
}

static void make_straggler(process *victim, process *)
{
    victim->straggle_us = get_random_below(2 * TIMEOUT_MS * US_PER_MS);
    sim.may_end_group = true;
}

static void delay_stream(process *victim, process *)
{
    stream *delayed = victim->stream;
    if (delayed == nullptr) {
        return;
    }
    uint64_t *due_us =
        get_random_below(2) ? &delayed->to_driver_due_us : &delayed->from_driver_due_us;
    *due_us = shoal_max(*due_us, sim.now_us + get_random_below(HEARTBEAT_TIMEOUT_US / 2));
}

static void partition_link(process *victim, process *peer)
{
    if (peer != nullptr) {
        peer->is_faulted = true;
        partition_links(victim, peer);
    }
}

static void partition_host_temporarily(process *victim, process *)
{
    host *partitioned = victim->host;
    mark_host_faulted(partitioned);
    partitioned->unreachable_until_us = shoal_max(
        partitioned->unreachable_until_us, sim.now_us + get_random_below(HEARTBEAT_TIMEOUT_US / 2));
}

static void on_agent_timeout(void *target, void *)
{
    fail_host(target);
}

static void on_host_replaced(void *, void *)
{
    add_host();
}

/* The host's processes keep running until their agent's connection to the driver times out. */
static void partition_host_permanently(process *victim, process *)
{
    mark_host_faulted(victim->host);
    victim->host->unreachable_until_us = NEVER;
    schedule_event(sim.now_us + HEARTBEAT_TIMEOUT_US + get_random_below(HEARTBEAT_TIMEOUT_US),
                   nullptr, on_agent_timeout, victim->host, nullptr);
    if (get_random_below(4) != 0) {
        schedule_event(sim.now_us + get_random_below(2 * HEARTBEAT_TIMEOUT_US), nullptr,
                       on_host_replaced, nullptr, nullptr);
    }
}

static void on_scale(void *, void *)
{
    const scenario *config = &sim.scenario;
    uint32_t count =
        config->min_size + (uint32_t)get_random_below(config->size - config->min_size + 1);
    if (is_driver_running(sim.driver)) {
        (void)shoal_job_scale(sim.driver->job, sim.now_us / US_PER_MS, count, nullptr);
        update_driver(sim.driver);
    }
}

static void scale_twice(process *, process *)
{
    schedule_event(sim.now_us, nullptr, on_scale, nullptr, nullptr);
    schedule_event(sim.now_us + get_random_below(100 * US_PER_MS), nullptr, on_scale, nullptr,
                   nullptr);
}

static const struct {
    const char *name;
    fault_injector *inject;
} FAULTS[] = {
    {"is killed", kill_process},
    {"is killed", kill_process},
    {"is killed", kill_process},
    {"is killed", kill_process},
    {"will fail", fail_process},
    {"is stopped", stop_process},
    {"is stopped", stop_process},
    {"will straggle", make_straggler},
    {"has its stream delayed", delay_stream},
    {"has a link partitioned", partition_link},
    {"has a link partitioned", partition_link},
    {"has its host partitioned temporarily", partition_host_temporarily},
    {"has its host partitioned permanently", partition_host_permanently},
    {"triggers two scale requests", scale_twice},
};

static void schedule_next_fault(bool may_burst)
{
    /* An estimate of the protocol steps in a run without faults. */
    uint64_t run_steps = (uint64_t)sim.scenario.size * sim.scenario.steps * 12;
    uint64_t max_steps = may_burst && get_random_below(2)
                             ? 4 * (uint64_t)sim.scenario.size
                             : run_steps / shoal_max(sim.faults_remaining, 1);
    sim.steps_to_fault = 1 + get_random_below(max_steps + 1);
}

void schedule_faults(void)
{
    sim.faults_remaining = sim.scenario.fault_count;
    schedule_next_fault(false);
    schedule_driver_fault();
}

void run_fault_point(process *self, process *peer)
{
    run_driver_fault_point();
    if (sim.faults_remaining == 0 || self->is_dead || --sim.steps_to_fault > 0) {
        return;
    }
    sim.faults_remaining--;
    sim.faults_injected++;
    schedule_next_fault(true);
    hasten_driver_fault();
    size_t fault_index = get_random_below(SHOAL_COUNT_OF(FAULTS));
    log_trace("fault: worker %u %s", self->task_index, FAULTS[fault_index].name);
    self->is_faulted = true;
    FAULTS[fault_index].inject(self, peer);
}
