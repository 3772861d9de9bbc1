#include "server/replication/protocol.h"

/* Allows for the granularity of two hosts' clocks, and for a difference in their rates. */
constexpr uint64_t LEASE_MARGIN_MS = 2;

bool shoal_replica_protocol_is_primary(const shoal_replica_protocol *protocol)
{
    return protocol->copy_id != 0 && protocol->primary_id == protocol->copy_id;
}

bool shoal_replica_protocol_may_serve(const shoal_replica_protocol *protocol, uint64_t now_ms)
{
    return shoal_replica_protocol_is_primary(protocol) && !protocol->is_draining &&
           now_ms >= protocol->serve_at_ms;
}

static void advance_commit(shoal_replica_protocol *protocol)
{
    uint64_t position = protocol->position;
    for (size_t i = 0; i < protocol->follower_count; i++) {
        if (protocol->followers[i].is_counted) {
            position = shoal_min(position, protocol->followers[i].acknowledged_position);
        }
    }
    protocol->committed_position = shoal_max(protocol->committed_position, position);
}

void shoal_replica_protocol_configure(shoal_replica_protocol *protocol, uint64_t copy_id,
                                      const Shoal__ShardConfig *config)
{
    if (config->epoch < protocol->epoch) {
        return;
    }
    shoal_replica_protocol previous = *protocol;
    protocol->copy_id = copy_id;
    protocol->epoch = config->epoch;
    protocol->primary_id = config->copies[0]->id;
    protocol->is_draining = config->is_draining;
    protocol->follower_count = 0;
    for (size_t i = 0; i < config->n_copies; i++) {
        const Shoal__ShardCopy *copy = config->copies[i];
        protocol->is_complete |= copy->id == copy_id && copy->is_complete;
        if (i > 0 && shoal_replica_protocol_is_primary(protocol)) {
            const shoal_follower *known = shoal_replica_protocol_find_follower(&previous, copy->id);
            protocol->followers[protocol->follower_count++] =
                known != nullptr
                    ? *known
                    : (shoal_follower){.copy_id = copy->id, .is_counted = copy->is_complete};
        }
    }
    if (shoal_replica_protocol_is_primary(protocol)) {
        advance_commit(protocol);
    }
}

void shoal_replica_protocol_on_append(shoal_replica_protocol *protocol, uint64_t position)
{
    protocol->position = position;
    advance_commit(protocol);
}

shoal_follower *shoal_replica_protocol_find_follower(shoal_replica_protocol *protocol,
                                                     uint64_t copy_id)
{
    for (size_t i = 0; i < protocol->follower_count; i++) {
        if (protocol->followers[i].copy_id == copy_id) {
            return &protocol->followers[i];
        }
    }
    return nullptr;
}

void shoal_replica_protocol_on_copy_start(shoal_follower *follower, uint64_t position)
{
    follower->is_counted = true;
    follower->acknowledged_position = position - 1;
}

void shoal_replica_protocol_on_ack(shoal_replica_protocol *protocol, shoal_follower *follower,
                                   uint64_t position)
{
    follower->silence_ms = 0;
    follower->acknowledged_position =
        shoal_max(follower->acknowledged_position, shoal_min(position, protocol->position));
    advance_commit(protocol);
}

uint64_t shoal_replica_protocol_get_send_limit(const shoal_replica_protocol *protocol,
                                               const shoal_follower *follower)
{
    return follower == protocol->followers ? protocol->position
                                           : follower[-1].acknowledged_position;
}

uint64_t shoal_replica_protocol_get_discard_position(const shoal_replica_protocol *protocol,
                                                     const shoal_follower *follower)
{
    bool is_last = follower == &protocol->followers[protocol->follower_count - 1];
    return is_last ? UINT64_MAX : protocol->committed_position;
}

void shoal_replica_protocol_on_tick(shoal_replica_protocol *protocol, uint64_t elapsed_ms)
{
    for (size_t i = 0; i < protocol->follower_count; i++) {
        shoal_follower *follower = &protocol->followers[i];
        if (!follower->is_counted ||
            follower->acknowledged_position <
                shoal_replica_protocol_get_send_limit(protocol, follower)) {
            follower->silence_ms += elapsed_ms;
        }
    }
}

bool shoal_replica_protocol_is_drained(const shoal_replica_protocol *protocol)
{
    return shoal_replica_protocol_is_primary(protocol) && protocol->is_draining &&
           protocol->committed_position == protocol->position;
}

bool shoal_replica_protocol_accepts(const shoal_replica_protocol *protocol, uint64_t primary_id)
{
    return primary_id == protocol->primary_id && !shoal_replica_protocol_is_primary(protocol);
}

void shoal_replica_protocol_on_apply(shoal_replica_protocol *protocol, uint64_t position,
                                     bool ends_copy, uint64_t now_ms)
{
    protocol->position = position;
    protocol->is_complete |= ends_copy;
    protocol->serve_at_ms = now_ms + SHOAL_LEASE_MS + LEASE_MARGIN_MS;
}
