/* The job's drivers, one for each term, and the storage of their record. Each runs the production
 * state machine, record and outbox. A write takes time, so a fault can interrupt it. */
#include <stdlib.h>
#include <string.h>

#include "driver/members/member_record.h"
#include "rpc/oneof.h"
#include "simulator/simulator.h"

typedef struct held_delivery {
    shoal_held_action action;
    event_handler *handle;
    void *payload;
} held_delivery;

static uint64_t get_now_ms(void)
{
    return sim.now_us / US_PER_MS;
}

bool is_driver_running(const driver *self)
{
    return !self->is_dead && self->stopped_until_us <= sim.now_us;
}

/* ---- Storage ---- */

/* Ends `self` and returns false if a higher term is claimed. */
static bool check_term(driver *self)
{
    if (sim.driver == self || sim.scenario.bug == BUG_NO_TERM_CHECK) {
        return true;
    }
    log_trace("driver %lu finds that it is superseded", self->term);
    kill_driver(self);
    return false;
}

static void on_written(void *target, void *)
{
    driver *self = target;
    run_driver_fault_point();
    if (self->is_dead || !check_term(self)) {
        return;
    }
    shoal_outbox_end_store(&self->outbox);
    update_driver(self);
    run_driver_fault_point();
}

/* A successor reads the record of the highest term. */
static void on_write_durable(void *target, void *)
{
    driver *self = target;
    if (self->is_dead) {
        return;
    }
    if (self->term >= sim.record_term) {
        free(sim.record);
        sim.record = memcpy(allocate_zeroed(1, self->record.size_bytes), self->record.data,
                            self->record.size_bytes);
        sim.record_bytes = self->record.size_bytes;
        sim.record_term = self->term;
    }
    schedule_driver_event(sim.now_us + get_random_delay_us(), self, on_written, self, nullptr);
}

static void store_record(driver *self)
{
    if (!check_term(self)) {
        return;
    }
    shoal_error error;
    if (shoal_driver_record_encode(self->job, &self->record, &error) != SHOAL_OK) {
        fail_invariant("%s", error.message);
    }
    schedule_driver_event(sim.now_us + get_random_delay_us(), self, on_write_durable, self,
                          nullptr);
}

/* ---- Actions ---- */

static void release_delivery(shoal_held_action *action, bool is_cancelled)
{
    held_delivery *held = SHOAL_CONTAINER_OF(action, held_delivery, action);
    if (is_cancelled) {
        free(held->payload);
    } else {
        deliver_to_peer(action->stream, held->handle, held->payload);
    }
    free(held);
}

static void hold_delivery(stream *receiver, event_handler *handle, void *payload)
{
    if (!sim.scenario.outlives_driver || sim.scenario.bug == BUG_SEND_BEFORE_STORE) {
        receiver->driver->outbox.is_stale = sim.scenario.outlives_driver;
        deliver_to_peer(receiver, handle, payload);
        return;
    }
    held_delivery *held = allocate_zeroed(1, sizeof *held);
    *held = (held_delivery){{.run = release_delivery, .stream = receiver}, handle, payload};
    shoal_outbox_add(&receiver->driver->outbox, &held->action);
}

static void on_send(void *, void *receiver, const ProtobufCMessage *message)
{
    bool is_agent = message->descriptor == &shoal__to_agent__descriptor;
    int type = is_agent ? (int)((const Shoal__ToAgent *)message)->message_case : 0;
    if (receiver != nullptr && type != SHOAL__TO_AGENT__MESSAGE_CLUSTER &&
        type != SHOAL__TO_AGENT__MESSAGE_HEARTBEAT) {
        hold_delivery(receiver, on_peer_message, pack_message(message));
    }
}

static void on_admit(void *, shoal_member_record *const *records, size_t count,
                     const Shoal__Admit *admit)
{
    packet *packed = pack_message(&admit->base);
    const Shoal__Admit *shared = unpack_message(&shoal__admit__descriptor, packed, &sim.admits);
    free(packed);
    for (size_t i = 0; i < count; i++) {
        if (records[i]->stream != nullptr) {
            admit_payload *admitted = allocate_zeroed(1, sizeof *admitted);
            *admitted = (admit_payload){shared, records[i]->peer.member};
            hold_delivery(records[i]->stream, on_peer_admitted, admitted);
        }
    }
}

static void on_detach(void *, void *detached)
{
    stream *connection = detached;
    connection->member_record = nullptr;
    connection->agent_record = nullptr;
}

static void on_end(void *context, void *ended, const shoal_error *status)
{
    if (ended != nullptr) {
        on_detach(context, ended);
        shoal_error *copy = allocate_zeroed(1, sizeof *copy);
        *copy = *status;
        hold_delivery(ended, on_peer_dismissed, copy);
    }
}

static void on_record(void *context, const shoal_event *event)
{
    driver *self = context;
    self->outbox.is_stale = sim.scenario.outlives_driver;
    log_trace("driver %lu: %s", self->term, event->text);
}

/* ---- Events ---- */

static void on_tick(void *target, void *)
{
    driver *self = target;
    if (!self->is_dead && sim.now_us >= self->tick_us) {
        self->tick_us = NEVER;
        shoal_job_tick(self->job, get_now_ms());
        update_driver(self);
    }
}

void update_driver(driver *self)
{
    if (shoal_outbox_begin_store(&self->outbox)) {
        store_record(self);
    }
    uint64_t due_us = shoal_max(shoal_job_get_deadline_ms(self->job) * US_PER_MS, sim.now_us + 1);
    if (due_us < self->tick_us) {
        self->tick_us = due_us;
        schedule_driver_event(due_us, self, on_tick, self, nullptr);
    }
}

static void receive_from_member(stream *sender, const Shoal__FromMember *message)
{
    shoal_job *job = sender->driver->job;
    shoal_error error;
    if (sender->member_record != nullptr) {
        shoal_job_on_member_message(job, get_now_ms(), sender->member_record, message);
    } else if (message->message_case == SHOAL__FROM_MEMBER__MESSAGE_JOIN &&
               shoal_job_on_member_join(job, get_now_ms(), message->join, sender, true,
                                        &sender->member_record, &error) != SHOAL_OK) {
        on_end(nullptr, sender, &error);
    }
}

static void receive_from_agent(stream *sender, const Shoal__FromAgent *message)
{
    shoal_job *job = sender->driver->job;
    shoal_error error;
    if (sender->agent_record != nullptr) {
        shoal_job_on_agent_message(job, get_now_ms(), sender->agent_record, message);
    } else if (message->message_case == SHOAL__FROM_AGENT__MESSAGE_OFFER &&
               shoal_job_on_agent_offer(job, get_now_ms(), message->offer,
                                        &(Shoal__Accept)SHOAL__ACCEPT__INIT, sender, true,
                                        &sender->agent_record, &error) != SHOAL_OK) {
        on_end(nullptr, sender, &error);
    }
}

void on_driver_receive(void *target, void *payload)
{
    stream *sender = target;
    driver *self = sender->driver;
    if (self->is_dead) {
        return;
    }
    shoal_proto_arena arena = {};
    if (payload == nullptr && sender->member_record != nullptr) {
        shoal_job_on_member_disconnect(self->job, get_now_ms(), sender->member_record);
    } else if (payload == nullptr && sender->agent_record != nullptr) {
        shoal_job_on_agent_disconnect(self->job, get_now_ms(), sender->agent_record);
    } else if (payload != nullptr && sender->process == nullptr) {
        receive_from_agent(sender, unpack_message(&shoal__from_agent__descriptor, payload, &arena));
    } else if (payload != nullptr) {
        receive_from_member(sender,
                            unpack_message(&shoal__from_member__descriptor, payload, &arena));
    }
    shoal_proto_arena_clear(&arena);
    update_driver(self);
    run_driver_fault_point();
}

/* ---- Lifecycle ---- */

static shoal_job_spec make_spec(void)
{
    const scenario *config = &sim.scenario;
    return (shoal_job_spec){.roles = {{.name = "worker",
                                       .min_count = config->min_size,
                                       .count = config->size,
                                       .restarts = config->restarts,
                                       .spare_count = config->spare_count}},
                            .role_count = 1,
                            .elastic = config->elastic,
                            .slot_supply = SHOAL_SLOTS_DYNAMIC,
                            .heartbeat_timeout_ms = HEARTBEAT_TIMEOUT_MS,
                            .timeout_ms = TIMEOUT_MS,
                            .start_timeout_ms = TIMEOUT_MS,
                            .grace_ms = 1000,
                            .driver_timeout_ms = config->outlives_driver ? DRIVER_TIMEOUT_MS : 0,
                            .gather_ms = 100};
}

void start_driver(void)
{
    driver *self = allocate_zeroed(1, sizeof *self);
    self->previous = sim.driver;
    self->term = sim.driver != nullptr ? sim.driver->term + 1 : 1;
    self->tick_us = NEVER;
    sim.driver = self;

    const shoal_actions actions = {on_send, on_admit, on_end, on_record, self, on_detach};
    shoal_job_spec spec = make_spec();
    shoal_error error;
    if (shoal_job_new(&spec, &actions, get_now_ms(), &self->job, &error) != SHOAL_OK ||
        (sim.record != nullptr &&
         shoal_driver_record_restore(self->job, sim.record, sim.record_bytes, &error) !=
             SHOAL_OK)) {
        fail_invariant("%s", error.message);
    }
    if (sim.scenario.outlives_driver) {
        shoal_job_begin_term(self->job, self->term);
    }
    update_driver(self);
    announce_driver(self);
}

void kill_driver(driver *self)
{
    self->is_dead = true;
    shoal_outbox_cancel_all(&self->outbox);
    lose_messages_in_flight(self);
}

void free_drivers(void)
{
    for (driver *self = sim.driver, *previous; self != nullptr; self = previous) {
        previous = self->previous;
        shoal_outbox_cancel_all(&self->outbox);
        shoal_job_free(self->job);
        free(self->record.data);
        free(self);
    }
    free(sim.record);
}
