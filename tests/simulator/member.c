/* A simulated member process, with fakes of the driver client, the peer table and the waiter. */
#include <stdlib.h>

#include "base/error.h"
#include "group/transport/net_transport.h"
#include "group/transport/self_transport.h"
#include "rpc/oneof.h"
#include "simulator/simulator.h"

constexpr uint64_t HEARTBEAT_INTERVAL_US = 400 * US_PER_MS;

/* shoal_driver_client is opaque to the runner, so the process itself is passed as one. */
static process *get_process(shoal_driver_client *driver_client)
{
    return (process *)driver_client;
}

static void send_to_driver(process *self, const Shoal__FromMember *message)
{
    if (self->is_dead || self->has_left || self->is_stream_ended) {
        return;
    }
    if (message->message_case != SHOAL__FROM_MEMBER__MESSAGE_HEARTBEAT &&
        !shoal_driver_session_retain(&self->session, message)) {
        fail_invariant("cannot retain a message");
    }
    if (self->stream->is_confirmed) {
        send_on_stream(self->stream, &message->base);
    }
}

static void send_heartbeat(process *self)
{
    Shoal__Heartbeat *heartbeat =
        shoal_heartbeat_build(&self->heartbeat, &self->control, sim.now_us / US_PER_MS);
    heartbeat->decision_sequence = self->session.decision_sequence;
    send_to_driver(self, &SHOAL_FROM_MEMBER(HEARTBEAT, heartbeat, heartbeat));
}

void member_connect(process *self)
{
    if (self->is_stream_ended) {
        return;
    }
    self->has_reconnected = self->stream != nullptr;
    self->sync_requested = false;
    close_stream(self->stream);
    self->stream = open_stream(self->host->stream->driver, self->host, self);

    Shoal__PeerAddress address = SHOAL__PEER_ADDRESS__INIT;
    address.tcp_address = "10.0.0.1:1";
    address.pid = self->pid;
    Shoal__Join request = SHOAL__JOIN__INIT;
    request.role = "worker";
    request.task_index = self->task_index;
    request.attempt = self->attempt;
    request.address = &address;
    request.instance_id = self->pid + 1;
    request.admitted = self->admit != nullptr;
    request.decision_sequence = self->session.decision_sequence;
    send_on_stream(self->stream, &SHOAL_FROM_MEMBER(JOIN, join, &request).base);
}

static void receive_join_ack(process *self)
{
    self->stream->is_confirmed = true;
    send_heartbeat(self);
    for (size_t i = 0; i < self->session.retained_count; i++) {
        send_on_stream(self->stream, &self->session.retained[i]->base);
    }
}

/* ---- The driver client ---- */

void shoal_driver_client_send_report(shoal_driver_client *self, const Shoal__Report *message)
{
    process *sender = get_process(self);
    log_trace("member %u reports cause %d in epoch %lu, with %lu calls finished%s", sender->id,
              message->cause, message->epoch, message->finished,
              message->has_result ? " and an uncommitted result" : "");
    if (sim.scenario.bug == BUG_NO_ROLLBACK) {
        shoal_input_backup_end(&sender->runner.backup);
    }
    run_fault_point(sender, nullptr);
    send_to_driver(sender, &SHOAL_FROM_MEMBER(REPORT, report, (Shoal__Report *)message));
    run_fault_point(sender, nullptr);
}

void shoal_driver_client_send_coverage(shoal_driver_client *self, const Shoal__Coverage *message)
{
    send_to_driver(get_process(self),
                   &SHOAL_FROM_MEMBER(COVERAGE, coverage, (Shoal__Coverage *)message));
}

void shoal_driver_client_leave(shoal_driver_client *self, const Shoal__Report *final_report,
                               const shoal_error *failure)
{
    Shoal__Leave leave = SHOAL__LEAVE__INIT;
    leave.report = (Shoal__Report *)final_report;
    if (failure != nullptr) {
        leave.code = failure->code;
        leave.message = (char *)failure->message;
    }
    run_fault_point(get_process(self), nullptr);
    send_to_driver(get_process(self), &SHOAL_FROM_MEMBER(LEAVE, leave, &leave));
    get_process(self)->has_left = true;
}

bool shoal_driver_client_outlives_driver(const shoal_driver_client *)
{
    return sim.scenario.outlives_driver;
}

/* Events are delivered on arrival, so none can be pending. */
void shoal_driver_client_check_lease(shoal_driver_client *)
{
}

static void reply_without_freezing(process *self)
{
    shoal_recovery copy = self->runner.recovery;
    Shoal__Report report;
    if (shoal_recovery_freeze(&copy, SHOAL__REPORT__CAUSE__FREEZE_REPLY, &report)) {
        send_to_driver(self, &SHOAL_FROM_MEMBER(REPORT, report, &report));
    }
}

static void receive_decision(process *self, Shoal__Decision *decision, shoal_proto_arena *arena)
{
    log_trace("member %u receives the decision for epoch %lu with code %u: %lu calls committed",
              self->id, decision->epoch, decision->code, decision->finished);
    check_decision(self, decision);
    shoal_driver_session_record_decision(&self->session, decision);
    if (sim.scenario.bug == BUG_NO_ADOPT_RESULT && decision->result.len > 0) {
        decision->finished--;
    }
    if (decision->at_sync) {
        self->sync_requested = false;
    }
    shoal_control_state_post_decision(&self->control, decision, arena);
}

static void receive_departure(process *self, const Shoal__Departure *departure)
{
    shoal_peer_state state = departure->evicted    ? SHOAL_PEER_EVICTED
                             : departure->graceful ? SHOAL_PEER_LEFT
                                                   : SHOAL_PEER_DISCONNECTED;
    if (self->peer_states[departure->member] != SHOAL_PEER_ALIVE) {
        if (self->has_reconnected) {
            return;
        }
        fail_invariant("member %u received a second Departure for member %u", self->id,
                       departure->member);
    }
    self->peer_states[departure->member] = (uint8_t)state;
    if (state > self->cached_worst_state) {
        self->cached_members = nullptr;
    }
    shoal_control_state_signal(&self->control);
}

void member_receive(process *self, const Shoal__ToMember *message, shoal_proto_arena *arena)
{
    if (!self->is_stream_ended && message->message_case == SHOAL__TO_MEMBER__MESSAGE_JOIN_ACK) {
        receive_join_ack(self);
    }
    if (self->is_stream_ended || self->has_left) {
        return;
    }
    switch (message->message_case) {
    case SHOAL__TO_MEMBER__MESSAGE_DEPARTURE:
        receive_departure(self, message->departure);
        break;
    case SHOAL__TO_MEMBER__MESSAGE_FREEZE:
        if (sim.scenario.bug == BUG_NO_FREEZE && self->runner.recovery.in_call &&
            self->runner.recovery.epoch == message->freeze->epoch) {
            reply_without_freezing(self);
        } else {
            shoal_control_state_request_freeze(&self->control);
        }
        break;
    case SHOAL__TO_MEMBER__MESSAGE_DECISION:
        receive_decision(self, message->decision, arena);
        break;
    case SHOAL__TO_MEMBER__MESSAGE_SYNC_REQUEST:
        self->sync_requested = true;
        break;
    default:
        break;
    }
    run_fault_point(self, nullptr);
}

void member_halt(process *self, shoal_code code, const char *reason)
{
    self->is_stream_ended = true;
    if (self->control.notify != nullptr) {
        shoal_error cause;
        shoal_error_set(&cause, code != SHOAL_OK ? code : SHOAL_CANCELLED, "%s", reason);
        shoal_control_state_halt(&self->control, &cause);
    }
}

/* ---- The peer table. Real tables for 1,024 members would hold a million entries. ---- */

static bool is_on_one_host(const shoal_view *view)
{
    const host *first = sim.members[view->members[0]]->host;
    for (uint32_t rank = view->size; rank-- > 0;) {
        if (sim.members[view->members[rank]]->host != first) {
            return false;
        }
    }
    return true;
}

/* Shared memory is not simulated, so the members of a single-host view get distinct host ids, as
 * with SHOAL_TRANSPORT=tcp. */
const shoal_peer *shoal_peer_table_find(shoal_peer_table *peer_table, uint32_t member)
{
    process *self = SHOAL_CONTAINER_OF(peer_table, process, peer_table);
    self->found_peer.member = member;
    self->found_peer.state = self->peer_states[member];
    self->found_peer.peer_address.host_id =
        is_on_one_host(self->runner.view) ? member : sim.members[member]->host->number;
    return &self->found_peer;
}

shoal_peer_state shoal_peer_table_get_worst_state(shoal_peer_table *peer_table,
                                                  const uint32_t *members, uint32_t count)
{
    process *self = SHOAL_CONTAINER_OF(peer_table, process, peer_table);
    if (self->cached_members != members) {
        self->cached_members = members;
        self->cached_worst_state = SHOAL_PEER_ALIVE;
        for (uint32_t i = 0; i < count; i++) {
            self->cached_worst_state = (shoal_peer_state)shoal_max(self->cached_worst_state,
                                                                   self->peer_states[members[i]]);
        }
    }
    return self->cached_worst_state;
}

/* ---- The waiter. Each heartbeat wakes the fiber, which bounds its sleeps. ---- */

void shoal_waiter_poll(shoal_waiter *waiter, shoal_wait_timer *wait, struct pollfd *, size_t)
{
    process *self = SHOAL_CONTAINER_OF(waiter, process, waiter);
    if (wait->start_ns == 0) {
        wait->start_ns = sim.now_us * 1000;
        self->control.stats.collectives.waiting_since_ms = sim.now_us / US_PER_MS;
    }
    fiber_suspend(self);
    wait->elapsed_ns = sim.now_us * 1000 - wait->start_ns;
}

void shoal_waiter_record_wait(shoal_waiter *waiter, const shoal_wait_timer *wait)
{
    shoal_counter_add(&waiter->stats->waited_ns, wait->elapsed_ns);
    waiter->stats->waiting_since_ms = 0;
}

shoal_code shoal_waiter_check_interrupt(shoal_waiter *, shoal_wait_timer *, shoal_error *)
{
    return SHOAL_OK;
}

static void on_heartbeat_timer(void *target, void *)
{
    process *self = target;
    if (self->is_dead) {
        return;
    }
    send_heartbeat(self);
    fiber_wake(self);
    schedule_event(sim.now_us + HEARTBEAT_INTERVAL_US, self, on_heartbeat_timer, self, nullptr);
}

static void on_compute_done(void *target, void *)
{
    fiber_wake(target);
}

void member_compute(process *self, uint64_t duration_us)
{
    uint64_t end_us = sim.now_us + duration_us;
    schedule_event(end_us, self, on_compute_done, self, nullptr);
    while (sim.now_us < end_us && !self->is_dead) {
        fiber_suspend(self);
        if (self->runner.view != nullptr && self->control.events.has_pending) {
            shoal_runner_process_events(&self->runner);
        }
    }
}

/* ---- The process lifecycle ---- */

static void on_wakeup(shoal_control_state *control, shoal_wakeup_reason)
{
    fiber_wake(SHOAL_CONTAINER_OF(control, process, control));
}

void member_admit(process *self, const Shoal__Admit *admit, uint32_t id)
{
    check_admit(admit);
    if (self->admit != nullptr || self->id != id) {
        fail_invariant("member %u received a second Admit, or that of member %u", self->id, id);
    }
    self->admit = admit;
    fiber_wake(self);
}

static void join_job(process *self)
{
    run_fault_point(self, nullptr);
    member_connect(self);
    schedule_event(sim.now_us + HEARTBEAT_INTERVAL_US, self, on_heartbeat_timer, self, nullptr);
    run_fault_point(self, nullptr);
    while (self->admit == nullptr && !self->control.events.halted) {
        fiber_suspend(self);
    }
}

static const shoal_transport_ops *select_transport(const shoal_transport_context *context)
{
    return context->view->size == 1 ? &shoal_self_transport_ops : &shoal_net_transport_ops;
}

static void init_runner(process *self)
{
    const Shoal__Admit *admit = self->admit;
    uint32_t *members = allocate_zeroed(admit->n_peers, sizeof *members);
    for (size_t rank = 0; rank < admit->n_peers; rank++) {
        members[rank] = admit->peers[rank]->member;
    }
    shoal_view *view =
        shoal_view_new(admit->epoch, members, (uint32_t)admit->n_peers, self->id, nullptr);
    free(members);
    self->runner = (shoal_collective_runner){
        .control = &self->control,
        .driver_client = (shoal_driver_client *)self,
        .sync_requested = &self->sync_requested,
        .elastic = sim.scenario.elastic,
        .view = view,
        .outcome_view = view,
        .recovery = {.epoch = admit->epoch, .finished = admit->finished},
        .select_transport = select_transport,
        .transport_context = {.control = &self->control,
                              .driver_client = (shoal_driver_client *)self,
                              .waiter = &self->waiter,
                              .heartbeat_timeout_ms = HEARTBEAT_TIMEOUT_MS},
    };
    self->control.stats.collectives.entered = admit->finished;
    self->sync.min_size = sim.scenario.elastic ? sim.scenario.min_size : 0;
    self->sync.pending_admit = admit->joined_count > 0 ? admit : nullptr;
}

static int run_in_group(process *self)
{
    init_runner(self);
    shoal_error error;
    shoal_code code = run_program(self, &error);
    check_program_result(self, code, &error);
    const shoal_error *terminal_error = &self->runner.terminal_error;
    shoal_runner_leave(&self->runner, terminal_error->code != SHOAL_OK ? terminal_error : nullptr);
    /* Half of the members exit without waiting for the driver, so the exit may be reported
     * first. In a job that outlives its driver, the exit always waits. */
    for (bool waits_for_driver = sim.scenario.outlives_driver || get_random_below(2);
         waits_for_driver && !self->is_stream_ended;) {
        fiber_suspend(self);
    }
    return code != SHOAL_OK;
}

void member_main(process *self)
{
    self->peer_states = allocate_zeroed(sim.member_capacity, sizeof *self->peer_states);
    self->control.peer_table = &self->peer_table;
    self->control.notify = on_wakeup;
    self->control.timeout_ms = TIMEOUT_MS;
    pthread_mutex_init(&self->control.events.lock, nullptr);
    self->waiter.stats = &self->control.stats.collectives;

    member_compute(self, get_random_below(20 * US_PER_MS));
    if (!self->is_dead) {
        join_job(self);
    }
    end_process(self, self->admit != nullptr && !self->is_dead ? run_in_group(self) : 1);

    shoal_runner_clear(&self->runner);
    shoal_control_state_clear_decision(&self->control);
    shoal_heartbeat_clear(&self->heartbeat);
    shoal_driver_session_clear(&self->session);
    free(self->peer_states);
}
