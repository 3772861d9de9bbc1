#include "client/shard_locator.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"

constexpr size_t PEERS_PER_POLL = 3;
constexpr uint64_t LOCATE_TIMEOUT_MS = 5000;

void shoal_shard_locator_init(shoal_shard_locator *locator, uv_loop_t *loop, const char *target,
                              void (*on_reply)(shoal_shard_locator *locator, bool has_moved))
{
    *locator = (shoal_shard_locator){.loop = loop, .target = target, .on_reply = on_reply};
    snprintf(locator->address, sizeof locator->address, "%s", target);
}

void shoal_shard_locator_stop(shoal_shard_locator *locator)
{
    for (shoal_locator_peer *peer = locator->peers; peer < locator->peers + locator->peer_count;
         peer++) {
        if (peer->call != nullptr) {
            shoal_call_abandon(peer->call);
        }
        shoal_channel_close(peer->channel);
        peer->call = nullptr;
        peer->channel = nullptr;
    }
    locator->next_peer = 0;
}

void shoal_shard_locator_set_peers(shoal_shard_locator *locator, const char *const *addresses,
                                   size_t count, size_t first)
{
    shoal_shard_locator_stop(locator);
    locator->peer_count = shoal_min(count, SHOAL_SHARD_PEERS_MAX);
    for (size_t i = 0; i < locator->peer_count; i++) {
        shoal_locator_peer *peer = &locator->peers[i];
        peer->locator = locator;
        snprintf(peer->address, sizeof peer->address, "%s", addresses[(first + i) % count]);
    }
}

void shoal_shard_locator_learn(shoal_shard_locator *locator,
                               const Shoal__Tf__ShardLocation *location)
{
    locator->shard = location->shard;
    locator->epoch = shoal_max(locator->epoch, location->epoch);
    shoal_shard_locator_set_peers(locator, (const char *const *)location->peers, location->n_peers,
                                  0);
}

shoal_code shoal_shard_locator_open_channel(const shoal_shard_locator *locator, const char *address,
                                            shoal_channel **out, shoal_error *error)
{
    shoal_host_port target;
    SHOAL_TRY(shoal_host_port_parse(locator->target, -1, &target, error));
    SHOAL_TRY(shoal_channel_new(locator->loop, address, SHOAL_RPC_MESSAGE_BYTES_MAX, out, error));
    shoal_channel_set_encryption_for_server(*out, target.port);
    return SHOAL_OK;
}

static void on_location(shoal_call *, void *context, shoal_message *message)
{
    shoal_shard_locator *locator = ((shoal_locator_peer *)context)->locator;
    const Shoal__Tf__ShardLocation *location = message->proto;
    bool has_moved = location->epoch > locator->epoch && location->primary_address[0] != '\0' &&
                     strcmp(location->primary_address, locator->address) != 0;
    if (has_moved) {
        snprintf(locator->address, sizeof locator->address, "%s", location->primary_address);
        shoal_shard_locator_learn(locator, location);
    }
    locator->on_reply(locator, has_moved);
}

static void on_end(shoal_call *, void *peer, const shoal_error *)
{
    ((shoal_locator_peer *)peer)->call = nullptr;
}

static void ask_peer(shoal_locator_peer *peer)
{
    static const shoal_call_callbacks callbacks = {.type = &shoal__tf__shard_location__descriptor,
                                                   .on_message = on_location,
                                                   .on_end = on_end};
    const shoal_shard_locator *locator = peer->locator;
    Shoal__Tf__LocateRequest request = SHOAL__TF__LOCATE_REQUEST__INIT;
    if (locator->epoch != 0) {
        request.target_case = SHOAL__TF__LOCATE_REQUEST__TARGET_SHARD;
        request.shard = locator->shard;
    } else if (strcmp(peer->address, locator->target) != 0) {
        request.target_case = SHOAL__TF__LOCATE_REQUEST__TARGET_ADDRESS;
        request.address = (char *)locator->target;
    }
    const shoal_call_options options = {.path = "/shoal.Shards/Locate",
                                        .callbacks = &callbacks,
                                        .context = peer,
                                        .timeout_ms = LOCATE_TIMEOUT_MS};
    /* A failure is harmless: the next poll tries again. */
    if (peer->channel != nullptr ||
        shoal_shard_locator_open_channel(locator, peer->address, &peer->channel, nullptr) ==
            SHOAL_OK) {
        (void)shoal_channel_send_request(peer->channel, &options, &request.base, &peer->call,
                                         nullptr);
    }
}

void shoal_shard_locator_poll(shoal_shard_locator *locator)
{
    for (size_t i = 0; i < shoal_min(locator->peer_count, PEERS_PER_POLL); i++) {
        shoal_locator_peer *peer = &locator->peers[locator->next_peer++ % locator->peer_count];
        if (peer->call == nullptr) {
            ask_peer(peer);
        }
    }
}
