/* The simulated agents and their processes, and one run of a job. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "rpc/oneof.h"
#include "simulator/simulator.h"

constexpr uint64_t HEARTBEAT_INTERVAL_US = 400 * US_PER_MS;
constexpr uint64_t RUN_US_MAX = 1000 * TIMEOUT_MS * US_PER_MS;

/* ---- Agents ---- */

static void send_to_driver(const host *agent, const Shoal__FromAgent *message)
{
    if (agent->stream->is_confirmed) {
        send_on_stream(agent->stream, &message->base);
    }
}

static void send_started(const host *agent, uint32_t slot)
{
    Shoal__Started started = SHOAL__STARTED__INIT;
    started.slot = slot;
    started.pid = 1;
    send_to_driver(agent, &SHOAL_FROM_AGENT(STARTED, started, &started));
}

static void send_exited(const host *agent, uint32_t slot)
{
    int status = agent->slots[slot].exit_status;
    Shoal__Exited exited = SHOAL__EXITED__INIT;
    exited.slot = slot;
    exited.status = status > 0 ? (uint32_t)status : 0;
    exited.signal = status < 0 ? (uint32_t)-status : 0;
    send_to_driver(agent, &SHOAL_FROM_AGENT(EXITED, exited, &exited));
}

static void send_heartbeat(const host *agent)
{
    Shoal__AgentHeartbeat heartbeat = SHOAL__AGENT_HEARTBEAT__INIT;
    send_to_driver(agent, &SHOAL_FROM_AGENT(HEARTBEAT, heartbeat, &heartbeat));
}

void end_process(process *self, int status)
{
    if (self->is_dead) {
        return;
    }
    log_trace("worker %u (attempt %u) exits with status %d", self->task_index, self->attempt,
              status);
    self->is_dead = true;
    self->stopped_until_us = 0;
    self->host->slots[self->slot].process = nullptr;
    self->host->slots[self->slot].exit_status = status;
    member_halt(self, SHOAL_UNAVAILABLE, "the process has exited");
    close_process_links(self);
    close_stream(self->stream);
    send_exited(self->host, self->slot);
}

static void check_start(const host *agent, const Shoal__Start *start)
{
    if (agent->slots[start->slot].process != nullptr) {
        fail_invariant("worker %u was started in an occupied slot", start->task_index);
    }
    if (sim.process_count == sim.member_capacity ||
        (start->attempt > 0 && sim.faults_injected == 0)) {
        fail_invariant("worker %u was restarted without a cause", start->task_index);
    }
    for (uint32_t slot = 0; slot < sim.scenario.slots_per_host; slot++) {
        const process *other = agent->slots[slot].process;
        if (other != nullptr && other->local_rank == start->local_rank) {
            fail_invariant("two live tasks of a host have LOCAL_RANK %u", start->local_rank);
        }
    }
}

static void start_process(host *agent, const Shoal__Start *start)
{
    check_start(agent, start);
    process *self = allocate_zeroed(1, sizeof *self);
    self->host = agent;
    self->slot = start->slot;
    self->task_index = start->task_index;
    self->local_rank = start->local_rank;
    self->attempt = start->attempt;
    self->pid = sim.process_count++;
    self->next = sim.processes;
    sim.processes = sim.processes_by_pid[self->pid] = agent->slots[start->slot].process = self;
    agent->slots[start->slot].start_count++;
    fiber_start(self);
    send_started(agent, start->slot);
}

static void handle_accept(host *agent, const Shoal__Accept *accept)
{
    agent->stream->is_confirmed = true;
    agent->term = accept->term;
    send_heartbeat(agent);
    for (size_t i = 0; i < accept->n_adopted_slots; i++) {
        uint32_t slot = accept->adopted_slots[i];
        send_started(agent, slot);
        if (agent->slots[slot].process == nullptr) {
            send_exited(agent, slot);
        }
    }
}

void agent_receive(host *agent, const Shoal__ToAgent *message)
{
    if (message->message_case == SHOAL__TO_AGENT__MESSAGE_ACCEPT) {
        handle_accept(agent, message->accept);
    } else if (message->message_case == SHOAL__TO_AGENT__MESSAGE_START) {
        start_process(agent, message->start);
    } else if (message->message_case == SHOAL__TO_AGENT__MESSAGE_STOP &&
               agent->slots[message->stop->slot].process != nullptr) {
        end_process(agent->slots[message->stop->slot].process, -(int)message->stop->signal);
    }
}

static void on_heartbeat_timer(void *target, void *)
{
    host *agent = target;
    if (!agent->is_down) {
        send_heartbeat(agent);
        schedule_event(sim.now_us + HEARTBEAT_INTERVAL_US, nullptr, on_heartbeat_timer, agent,
                       nullptr);
    }
}

void connect_agent(host *agent, driver *target)
{
    close_stream(agent->stream);
    agent->stream = open_stream(target, agent, nullptr);

    uint32_t count = sim.scenario.slots_per_host;
    char name[32];
    snprintf(name, sizeof name, "host%u", agent->number);
    Shoal__Offer offer = SHOAL__OFFER__INIT;
    offer.host_name = name;
    offer.address = "10.0.0.1";
    offer.ports = allocate_zeroed(2 * (size_t)count, sizeof *offer.ports);
    offer.start_counts = offer.ports + count;
    offer.n_ports = offer.n_start_counts = count;
    offer.master_port = 1999;
    offer.instance_id = agent->number + 1;
    offer.term = agent->term;
    for (uint32_t slot = 0; slot < count; slot++) {
        offer.ports[slot] = 2000 + slot;
        offer.start_counts[slot] = agent->slots[slot].start_count;
    }
    send_on_stream(agent->stream, &SHOAL_FROM_AGENT(OFFER, offer, &offer).base);
    free(offer.ports);
}

void add_host(void)
{
    host *agent = allocate_zeroed(1, sizeof *agent);
    agent->number = sim.host_count++;
    agent->slots = allocate_zeroed(sim.scenario.slots_per_host, sizeof *agent->slots);
    agent->next = sim.hosts;
    sim.hosts = agent;
    connect_agent(agent, sim.driver);
    on_heartbeat_timer(agent, nullptr);
}

void fail_host(host *failed_host)
{
    /* Stands for the TCP timeout that the driver's service sets on an agent's connection. */
    schedule_driver_event(sim.now_us + 2 * HEARTBEAT_TIMEOUT_MS * US_PER_MS,
                          failed_host->stream->driver, on_driver_receive, failed_host->stream,
                          nullptr);
    failed_host->is_down = true;
    for (uint32_t slot = 0; slot < sim.scenario.slots_per_host; slot++) {
        if (failed_host->slots[slot].process != nullptr) {
            end_process(failed_host->slots[slot].process, -SIGKILL);
        }
    }
}

/* ---- One run ---- */

/* Returns the job's result once the current driver has stored it, or nullptr. */
static const shoal_job_result *get_stored_result(void)
{
    const driver *current = sim.driver;
    return is_driver_running(current) && shoal_outbox_is_idle(&current->outbox)
               ? shoal_job_get_result(current->job)
               : nullptr;
}

static void tear_down_job(void)
{
    for (host *agent = sim.hosts; agent != nullptr; agent = agent->next) {
        fail_host(agent);
    }
    for (process *self = sim.processes; self != nullptr; self = self->next) {
        while (self->stack != nullptr) {
            fiber_resume(self);
        }
    }
    drop_events();
    free_links();
    for (process *self = sim.processes, *next; self != nullptr; self = next) {
        next = self->next;
        free(self);
    }
    for (host *agent = sim.hosts, *next; agent != nullptr; agent = next) {
        next = agent->next;
        free(agent->slots);
        free(agent);
    }
    free_drivers();
    free_streams();
    free(sim.processes_by_pid);
    free(sim.decision_digests);
    shoal_proto_arena_clear(&sim.admits);
    free(sim.members);
    free(sim.outcome_tables);
}

void run_job(void)
{
    const scenario *config = &sim.scenario;
    uint32_t task_count = config->size + config->spare_count;
    /* Each fault causes at most one more start of each task. */
    sim.member_capacity = task_count * (config->fault_count + config->restarts + 2);
    sim.members = allocate_zeroed(sim.member_capacity, sizeof *sim.members);
    sim.outcome_tables =
        allocate_zeroed(config->fault_count + config->restarts + 2, sizeof *sim.outcome_tables);
    sim.processes_by_pid = allocate_zeroed(sim.member_capacity, sizeof *sim.processes_by_pid);
    sim.decision_digests =
        allocate_zeroed(config->fault_count + config->restarts + 2, sizeof *sim.decision_digests);
    start_driver();
    schedule_faults();
    while (sim.host_count * config->slots_per_host < task_count) {
        add_host();
    }
    while (get_stored_result() == nullptr) {
        if (!run_next_event() || sim.now_us > RUN_US_MAX) {
            fail_invariant("the job did not terminate");
        }
        check_spares();
    }
    check_job_result(get_stored_result());
    tear_down_job();
}
