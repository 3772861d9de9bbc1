/* The streams between drivers and their peers, and the peers' reconnection. */
#include <stdlib.h>

#include "simulator/simulator.h"

/* Bounds the time for an agent to learn of a new driver, and then for its tasks. */
constexpr uint64_t ANNOUNCEMENT_DELAY_US_MAX = 300 * US_PER_MS;

packet *pack_message(const ProtobufCMessage *message)
{
    packet *packed =
        allocate_zeroed(1, sizeof *packed + protobuf_c_message_get_packed_size(message));
    packed->size_bytes = protobuf_c_message_pack(message, packed->bytes);
    return packed;
}

void *unpack_message(const ProtobufCMessageDescriptor *type, const packet *packed,
                     shoal_proto_arena *arena)
{
    void *message;
    shoal_error error;
    if (shoal_proto_unpack(type, packed->bytes, packed->size_bytes, arena, &message, &error) !=
        SHOAL_OK) {
        fail_invariant("%s", error.message);
    }
    return message;
}

static uint64_t reserve_arrival_us(const stream *channel, uint64_t *last_due_us)
{
    uint64_t reachable_us =
        shoal_max(channel->host->unreachable_until_us, channel->driver->unreachable_until_us);
    *last_due_us =
        shoal_max(*last_due_us, shoal_max(sim.now_us + get_random_delay_us(), reachable_us));
    return *last_due_us;
}

/* ---- The peers' side ---- */

void send_on_stream(stream *sender, const ProtobufCMessage *message)
{
    schedule_driver_event(reserve_arrival_us(sender, &sender->to_driver_due_us), sender->driver,
                          on_driver_receive, sender,
                          message != nullptr ? pack_message(message) : nullptr);
}

void close_stream(stream *connection)
{
    if (connection != nullptr && !connection->is_closed) {
        send_on_stream(connection, nullptr);
        connection->is_closed = true;
        connection->is_confirmed = false;
    }
}

stream *open_stream(driver *target, host *owner, process *member)
{
    stream *connection = allocate_zeroed(1, sizeof *connection);
    *connection = (stream){.driver = target, .host = owner, .process = member, .next = sim.streams};
    sim.streams = connection;
    return connection;
}

static void on_member_redirected(void *target, void *)
{
    process *self = target;
    if (self->stream != nullptr && self->stream->driver != self->host->stream->driver) {
        member_connect(self);
    }
}

static void on_agent_redirected(void *target, void *payload)
{
    host *agent = target;
    driver *announced = *(driver **)payload;
    if (agent->is_down || announced->term <= agent->stream->driver->term) {
        return;
    }
    connect_agent(agent, announced);
    for (uint32_t slot = 0; slot < sim.scenario.slots_per_host; slot++) {
        process *member = agent->slots[slot].process;
        if (member != nullptr) {
            schedule_event(sim.now_us + get_random_below(ANNOUNCEMENT_DELAY_US_MAX), member,
                           on_member_redirected, member, nullptr);
        }
    }
}

void announce_driver(driver *announced)
{
    for (host *agent = sim.hosts; agent != nullptr; agent = agent->next) {
        driver **payload = allocate_zeroed(1, sizeof *payload);
        *payload = announced;
        schedule_event(shoal_max(sim.now_us + get_random_below(ANNOUNCEMENT_DELAY_US_MAX),
                                 agent->unreachable_until_us),
                       nullptr, on_agent_redirected, agent, payload);
    }
}

void time_out_streams(const driver *unreachable)
{
    for (host *agent = sim.hosts; agent != nullptr; agent = agent->next) {
        if (!agent->is_down && agent->stream->driver == unreachable) {
            connect_agent(agent, agent->stream->driver);
        }
    }
    for (process *self = sim.processes; self != nullptr; self = self->next) {
        if (self->stream != nullptr && self->stream->driver == unreachable) {
            member_connect(self);
        }
    }
}

/* ---- The drivers' side ---- */

void deliver_to_peer(stream *receiver, event_handler *handle, void *payload)
{
    if (handle == on_peer_dismissed && receiver->process != nullptr &&
        ((const shoal_error *)payload)->code == SHOAL_OK) {
        confirm_outcome(receiver->process);
    }
    schedule_event(reserve_arrival_us(receiver, &receiver->from_driver_due_us), receiver->process,
                   handle, receiver, payload);
}

void lose_messages_in_flight(const driver *killed)
{
    for (stream *connection = sim.streams; connection != nullptr; connection = connection->next) {
        if (connection->driver == killed && get_random_below(2) == 0) {
            connection->is_closed = true;
        }
    }
}

void on_peer_message(void *target, void *payload)
{
    stream *receiver = target;
    shoal_proto_arena arena = {};
    if (receiver->is_closed) {
        return;
    }
    if (receiver->process == nullptr && !receiver->host->is_down) {
        agent_receive(receiver->host,
                      unpack_message(&shoal__to_agent__descriptor, payload, &arena));
    } else if (receiver->process != nullptr && !receiver->process->is_dead) {
        member_receive(receiver->process,
                       unpack_message(&shoal__to_member__descriptor, payload, &arena), &arena);
    }
    shoal_proto_arena_clear(&arena);
}

void on_peer_admitted(void *target, void *payload)
{
    const stream *receiver = target;
    const admit_payload *admitted = payload;
    if (!receiver->is_closed) {
        member_admit(receiver->process, admitted->admit, admitted->id);
    }
}

void on_peer_dismissed(void *target, void *payload)
{
    stream *ended = target;
    const shoal_error *status = payload;
    if (ended->is_closed) {
        return;
    }
    if (ended->process == nullptr) {
        fail_host(ended->host);
    } else {
        member_halt(ended->process, status->code, status->message);
    }
}

void free_streams(void)
{
    for (stream *connection = sim.streams, *next; connection != nullptr; connection = next) {
        next = connection->next;
        free(connection);
    }
}
