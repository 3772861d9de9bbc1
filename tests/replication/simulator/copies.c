/* What src/server/replication and the shard gate do around the protocol, and the clients. */
#include "replication/simulator/world.h"

void configure_copy(model_world *world, uint32_t server, const shard_snapshot *snapshot)
{
    /* Describes the shard as it was when the driver sent it. */
    shoal_shard *current = &world->driver_servers[snapshot->index].shard;
    shoal_shard saved = *current;
    shoal_shard_description config;
    *current = snapshot->shard;
    shoal_shard_table_describe(&world->table, snapshot->index, &config);
    *current = saved;

    uint64_t copy_id = 0;
    for (size_t i = 0; i < config.message.n_copies; i++) {
        copy_id = config.copies[i].server == server ? config.copies[i].id : copy_id;
    }
    model_copy *copy = &world->servers[server].copies[snapshot->index];
    if (copy->protocol.copy_id != copy_id) {
        *copy = (model_copy){.server = server};
    }
    if (copy_id != 0) {
        shoal_replica_protocol_configure(&copy->protocol, copy_id, &config.message);
        copy->primary_server = config.copies[0].server;
    }
}

/* ---- The primary ---- */

static void publish_commit(model_copy *primary)
{
    while (primary->discarded_position < primary->protocol.committed_position) {
        uint64_t created_ms = primary->log[++primary->discarded_position % LOG_WINDOW].created_ms;
        primary->lease_end_ms =
            created_ms != 0 ? created_ms + SHOAL_LEASE_MS : primary->lease_end_ms;
    }
}

static uint64_t append_record(const model_world *world, model_copy *primary, model_record record)
{
    record.position = primary->protocol.position + 1;
    record.created_ms = world->now_ms;
    if (record.has_values) {
        record.entry = primary->entries[record.client];
        record.total = primary->total;
    }
    primary->log[record.position % LOG_WINDOW] = record;
    shoal_replica_protocol_on_append(&primary->protocol, record.position);
    publish_commit(primary);
    return record.position;
}

/* Stands in for flow control. */
static bool has_room(const model_copy *primary)
{
    return primary->protocol.position < primary->protocol.committed_position + LOG_WINDOW / 2;
}

void continue_copy(model_world *world, model_copy *primary)
{
    if (shoal_replica_protocol_find_follower(&primary->protocol, primary->copy_follower_id) !=
            nullptr &&
        primary->next_piece <= CLIENT_COUNT && has_room(primary)) {
        bool is_last = primary->next_piece == CLIENT_COUNT;
        append_record(world, primary,
                      (model_record){.has_values = !is_last,
                                     .is_piece = true,
                                     .ends_copy = is_last,
                                     .client = primary->next_piece});
        primary->next_piece++;
    }
}

/* ---- Links ---- */

static shoal_follower *find_follower(const model_world *world, model_copy *primary,
                                     uint64_t primary_id, const model_copy *backup)
{
    return is_active(world, primary->server) && primary->protocol.copy_id == primary_id
               ? shoal_replica_protocol_find_follower(&primary->protocol, backup->protocol.copy_id)
               : nullptr;
}

static void subscribe_backup(model_world *world, model_copy *backup, uint32_t shard)
{
    model_copy *primary = &world->servers[backup->primary_server].copies[shard];
    shoal_follower *follower = find_follower(world, primary, backup->protocol.primary_id, backup);
    if (follower == nullptr || (!follower->is_counted && !shoal_replica_protocol_may_serve(
                                                             &primary->protocol, world->now_ms))) {
        return;
    }
    require_invariant(world, backup->protocol.position <= primary->protocol.position,
                      "a backup is ahead of its primary");
    if (!follower->is_counted) {
        shoal_replica_protocol_on_copy_start(follower, primary->protocol.position + 1);
        append_record(world, primary, (model_record){.is_piece = true});
        primary->copy_follower_id = follower->copy_id;
        primary->next_piece = 0;
    }
    shoal_replica_protocol_on_ack(&primary->protocol, follower, backup->protocol.position);
    publish_commit(primary);
    backup->link = (model_link){.primary = primary,
                                .primary_id = primary->protocol.copy_id,
                                .sent_position = follower->acknowledged_position};
}

static void apply_frame(model_world *world, model_copy *backup)
{
    model_link *link = &backup->link;
    model_record record = link->frame;
    if (record.has_values && !(record.is_piece && backup->protocol.is_complete)) {
        backup->entries[record.client] = record.entry;
        backup->total = record.total;
    }
    record.created_ms = 0;
    backup->log[record.position % LOG_WINDOW] = record;
    backup->discarded_position =
        shoal_max(backup->discarded_position, shoal_min(link->discard_position, record.position));
    shoal_replica_protocol_on_apply(&backup->protocol, record.position, record.ends_copy,
                                    world->now_ms);
    link->has_frame = false;
    link->has_ack = true;
    link->ack_position = record.position;
}

static void run_primary_side(model_world *world, model_link *link, shoal_follower *follower)
{
    model_copy *primary = link->primary;
    shoal_replica_protocol *protocol = &primary->protocol;
    if (link->has_ack) {
        link->has_ack = false;
        shoal_replica_protocol_on_ack(protocol, follower, link->ack_position);
        publish_commit(primary);
    }
    uint64_t limit = world->bug == BUG_NO_CHAIN_ORDER
                         ? protocol->position
                         : shoal_replica_protocol_get_send_limit(protocol, follower);
    if (!link->has_frame && link->sent_position < limit) {
        require_invariant(world, link->sent_position >= primary->discarded_position,
                          "a record that a backup needs was discarded");
        link->has_frame = true;
        link->frame = primary->log[++link->sent_position % LOG_WINDOW];
        link->discard_position = shoal_replica_protocol_get_discard_position(protocol, follower);
    }
}

void advance_link(model_world *world, model_copy *backup, uint32_t shard)
{
    model_link *link = &backup->link;
    bool is_backup_active = is_active(world, backup->server);
    if (link->primary == nullptr) {
        if (is_backup_active &&
            shoal_replica_protocol_accepts(&backup->protocol, backup->protocol.primary_id)) {
            subscribe_backup(world, backup, shard);
        }
    } else if (draw_below(world, 2) == 0) {
        shoal_follower *follower = find_follower(world, link->primary, link->primary_id, backup);
        if (follower != nullptr) {
            run_primary_side(world, link, follower);
        }
    } else if (is_backup_active) {
        bool is_fenced = !shoal_replica_protocol_accepts(&backup->protocol, link->primary_id);
        if (world->bug == BUG_NO_FENCING) {
            is_fenced &= find_follower(world, link->primary, link->primary_id, backup) == nullptr;
        }
        if (is_fenced || draw_below(world, 200) == 0) {
            link->primary = nullptr;
        } else if (link->has_frame) {
            apply_frame(world, backup);
        }
    }
}

/* ---- Clients ---- */

static void send_request(model_world *world, uint32_t index, model_copy *primary)
{
    model_client *client = &world->clients[index];
    client_entry *entry = &primary->entries[index];
    if (!client->is_read && client->op_number > entry->last_op_number) {
        *entry = (client_entry){entry->count + 1, client->op_number};
        primary->total++;
        append_record(world, primary, (model_record){.has_values = true, .client = index});
    }
    if (world->now_ms >= primary->lease_end_ms && world->bug != BUG_NO_LEASE) {
        append_record(world, primary, (model_record){});
    }
    client->copy = primary;
    client->copy_id = primary->protocol.copy_id;
    client->reply_position =
        world->bug == BUG_EARLY_ACKNOWLEDGMENT ? 0 : primary->protocol.position;
    client->reply_total = primary->total;
    client->reply_count = entry->count;
}

static void receive_reply(model_world *world, model_client *client)
{
    require_invariant(world, client->reply_count == client->op_number,
                      "an update was lost or applied twice");
    require_invariant(world, client->reply_total >= client->total_min,
                      "a client saw a total decrease");
    world->seen_totals[client->shard] =
        shoal_max(world->seen_totals[client->shard], client->reply_total);
    client->is_pending = false;
    client->copy = nullptr;
}

/* A client tries any server that takes itself for the primary, and may give up on it at any time.
 */
void advance_client(model_world *world, uint32_t index)
{
    model_client *client = &world->clients[index];
    if (!client->is_pending) {
        client->is_pending = !world->is_ending;
        client->is_read = world->is_ending || draw_below(world, 2) == 0;
        client->op_number += !client->is_read;
        client->total_min = world->seen_totals[client->shard];
    } else if (client->copy == nullptr) {
        uint32_t server = draw_below(world, world->table.server_count);
        model_copy *copy = &world->servers[server].copies[client->shard];
        if (is_active(world, server) &&
            shoal_replica_protocol_may_serve(&copy->protocol, world->now_ms) && has_room(copy)) {
            send_request(world, index, copy);
        }
    } else if (client->copy->protocol.copy_id != client->copy_id || draw_below(world, 30) == 0) {
        client->copy = nullptr;
    } else if (is_active(world, client->copy->server) &&
               client->copy->protocol.committed_position >= client->reply_position) {
        receive_reply(world, client);
    }
}
