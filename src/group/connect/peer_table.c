#include "group/connect/peer_table.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/error.h"

static shoal_peer *find_peer(const shoal_peer_table *table, uint32_t member)
{
    return member < table->capacity ? table->peers[member] : nullptr;
}

static shoal_code add_peer(shoal_peer_table *table, const Shoal__Peer *message, shoal_error *error)
{
    if (find_peer(table, message->member) != nullptr) {
        return SHOAL_OK;
    }
    shoal_peer_address peer_address;
    SHOAL_TRY(shoal_peer_address_parse(message->address, &peer_address, error));
    bool has_capacity =
        SHOAL_ARRAY_RESERVE(table->peers, table->capacity, (size_t)message->member + 1);
    shoal_peer *peer = has_capacity ? calloc(1, sizeof *peer) : nullptr;
    if (peer == nullptr) {
        return shoal_fail_memory(error, "the peer table");
    }
    peer->member = message->member;
    peer->peer_address = peer_address;
    snprintf(peer->name, sizeof peer->name, "member %" PRIu32 " (%s, pid %" PRIu32 " on %s)",
             message->member, message->task, message->address->pid, message->address->host_name);
    table->peers[message->member] = peer;
    return SHOAL_OK;
}

shoal_code shoal_peer_table_add(shoal_peer_table *table, Shoal__Peer *const *peers, size_t count,
                                shoal_error *error)
{
    shoal_code code = SHOAL_OK;
    pthread_mutex_lock(&table->lock);
    for (size_t i = 0; i < count && code == SHOAL_OK; i++) {
        code = add_peer(table, peers[i], error);
    }
    pthread_mutex_unlock(&table->lock);
    return code;
}

void shoal_peer_table_mark_departed(shoal_peer_table *table, const Shoal__Departure *departure)
{
    pthread_mutex_lock(&table->lock);
    shoal_peer *peer = find_peer(table, departure->member);
    if (peer != nullptr && peer->state == SHOAL_PEER_ALIVE) {
        snprintf(peer->reason, sizeof peer->reason, "%s", departure->reason);
        peer->state = departure->evicted    ? SHOAL_PEER_EVICTED
                      : departure->graceful ? SHOAL_PEER_LEFT
                                            : SHOAL_PEER_DISCONNECTED;
    }
    pthread_mutex_unlock(&table->lock);
}

const shoal_peer *shoal_peer_table_find(shoal_peer_table *table, uint32_t member)
{
    pthread_mutex_lock(&table->lock);
    const shoal_peer *peer = find_peer(table, member);
    pthread_mutex_unlock(&table->lock);
    return peer;
}

shoal_peer_state shoal_peer_table_get_worst_state(shoal_peer_table *table, const uint32_t *members,
                                                  uint32_t count)
{
    shoal_peer_state worst = SHOAL_PEER_ALIVE;
    pthread_mutex_lock(&table->lock);
    for (uint32_t i = 0; i < count; i++) {
        const shoal_peer *peer = find_peer(table, members[i]);
        if (peer != nullptr && peer->state > worst) {
            worst = peer->state;
        }
    }
    pthread_mutex_unlock(&table->lock);
    return worst;
}

void shoal_peer_table_clear(shoal_peer_table *table)
{
    for (size_t member = 0; member < table->capacity; member++) {
        free(table->peers[member]);
    }
    free(table->peers);
}
