#include "driver/shards/shard_table.h"

#include <stdio.h>
#include <string.h>

static constexpr uint32_t NO_SERVER = UINT32_MAX;

/* After a copy has run out of memory or stalled, the next attempt would probably do so too. */
static constexpr uint64_t COPY_RETRY_DELAY_MS = 5000;

#define RECORD_EVENT(table, index, kind, level, ...)                                    \
    shoal_actions_record_event((table)->actions, SHOAL_EVENT_##kind, SHOAL_LOG_##level, \
                               (table)->servers[index]->task, __VA_ARGS__)

static shoal_shard *get_shard(const shoal_shard_table *table, uint32_t index)
{
    return &table->servers[index]->shard;
}

/* Returns the index in the chain of the copy on `server`, or `copy_count`. */
static uint32_t find_copy(const shoal_shard *shard, uint32_t server)
{
    uint32_t index = 0;
    while (index < shard->copy_count && shard->copies[index].server != server) {
        index++;
    }
    return index;
}

static bool is_copying(const shoal_shard *shard)
{
    return shard->copy_count > 0 && !shard->copies[shard->copy_count - 1].is_complete;
}

static void begin_epoch(shoal_shard *shard)
{
    shard->epoch++;
    shard->has_changed = true;
}

/* ---- Removing copies ---- */

/* An incomplete copy cannot continue with another primary, so it is removed along with its own. */
static void remove_copy(shoal_shard_table *table, uint32_t index, uint32_t copy_index)
{
    shoal_shard *shard = get_shard(table, index);
    memmove(&shard->copies[copy_index], &shard->copies[copy_index + 1],
            (--shard->copy_count - copy_index) * sizeof *shard->copies);
    shard->copy_count -= copy_index == 0 && is_copying(shard);
    shard->is_draining = false;
    begin_epoch(shard);
    if (shard->copy_count == 0) {
        shard->loss_count++;
        RECORD_EVENT(
            table, index, DATA_LOST, WARNING,
            "ps %u has lost its variables and optimizer state with the last of their copies; "
            "Shoal's clients of it get DATA_LOSS until they are reset",
            index);
    } else if (copy_index == 0) {
        RECORD_EVENT(table, index, PROMOTED, INFO,
                     "the backup on ps %u now serves the shard of ps %u", shard->copies[0].server,
                     index);
    }
}

static bool has_responsive_copy(const shoal_shard_table *table, const shoal_shard *shard)
{
    for (uint32_t i = 0; i < shard->copy_count; i++) {
        if (shard->copies[i].is_complete &&
            table->servers[shard->copies[i].server]->status == SHOAL_SERVER_UP) {
            return true;
        }
    }
    return false;
}

/* Starts at the end of the chain, so that no lost copy is promoted. */
static void remove_lost_copies(shoal_shard_table *table, uint32_t index)
{
    shoal_shard *shard = get_shard(table, index);
    for (uint32_t i = shard->copy_count; i-- > 0;) {
        shoal_server_status status = table->servers[shard->copies[i].server]->status;
        if (status != SHOAL_SERVER_UP &&
            (status != SHOAL_SERVER_UNRESPONSIVE || has_responsive_copy(table, shard))) {
            remove_copy(table, index, i);
        }
    }
}

static void remove_failed_copy(shoal_shard_table *table, uint32_t index, uint32_t copy_index,
                               const char *cause, uint64_t now_ms)
{
    shoal_shard *shard = get_shard(table, index);
    RECORD_EVENT(table, index, COPY_FAILED, WARNING,
                 "the shard of ps %u has lost its copy on ps %u: %s", index,
                 shard->copies[copy_index].server, cause);
    shard->retry_at_ms = now_ms + COPY_RETRY_DELAY_MS;
    remove_copy(table, index, copy_index);
}

/* ---- Reports ---- */

static void handle_primary_report(shoal_shard_table *table, const Shoal__CopyReport *report,
                                  uint64_t now_ms)
{
    shoal_shard *shard = get_shard(table, report->shard);
    shard->drained_epoch = report->drained_epoch;
    for (size_t i = 0; i < report->n_stalled_copy_ids; i++) {
        for (uint32_t copy_index = 1; copy_index < shard->copy_count; copy_index++) {
            if (shard->copies[copy_index].id == report->stalled_copy_ids[i]) {
                remove_failed_copy(table, report->shard, copy_index, "its primary cannot update it",
                                   now_ms);
            }
        }
    }
}

static bool handle_copy_report(shoal_shard_table *table, uint32_t server,
                               const Shoal__CopyReport *report, uint64_t now_ms)
{
    shoal_shard *shard = get_shard(table, report->shard);
    uint32_t copy_index = find_copy(shard, server);
    if (copy_index == shard->copy_count || shard->copies[copy_index].id != report->copy_id) {
        return false;
    }
    if (report->failure[0] != '\0') {
        remove_failed_copy(table, report->shard, copy_index, report->failure, now_ms);
        return true;
    }
    shoal_shard_copy *copy = &shard->copies[copy_index];
    if (copy->client_port == 0 || (report->is_complete && !copy->is_complete)) {
        copy->client_port = (uint16_t)report->client_port;
        copy->replication_port = (uint16_t)report->replication_port;
        copy->is_complete |= report->is_complete;
        begin_epoch(shard);
    }
    if (copy_index != 0) {
        return shard->has_changed;
    }
    bool has_new_clients = shard->has_tensorflow_clients != report->has_tensorflow_clients;
    shard->has_tensorflow_clients = report->has_tensorflow_clients;
    handle_primary_report(table, report, now_ms);
    return shard->has_changed || has_new_clients || shard->drained_epoch == shard->epoch;
}

bool shoal_shard_table_handle_report(shoal_shard_table *table, uint32_t server,
                                     const Shoal__ServerReport *report, uint64_t now_ms)
{
    bool has_news = false;
    for (size_t i = 0; i < report->n_copies; i++) {
        if (report->copies[i]->shard < table->server_count) {
            has_news |= handle_copy_report(table, server, report->copies[i], now_ms);
        }
    }
    return has_news;
}

/* ---- Adding copies ---- */

/* Returns the length of `address` up to and including the colon before its port. */
static size_t measure_host(const char *address)
{
    const char *colon = strrchr(address, ':');
    return colon != nullptr ? (size_t)(colon - address) + 1 : 0;
}

static bool has_copy_on_host(const shoal_shard_table *table, const shoal_shard *shard,
                             const char *address)
{
    for (uint32_t i = 0; i < shard->copy_count; i++) {
        if (strncmp(table->servers[shard->copies[i].server]->address, address,
                    measure_host(address)) == 0) {
            return true;
        }
    }
    return false;
}

/* Prefers the home, then another host, then the server with the fewest copies of other shards. A
 * server that is starting is a candidate, since it has the most room. */
static uint32_t choose_server(const shoal_shard_table *table, uint32_t index)
{
    const shoal_shard *shard = get_shard(table, index);
    uint32_t best = NO_SERVER, best_cost = UINT32_MAX;
    for (uint32_t offset = 0; offset < table->server_count && best_cost > 0; offset++) {
        uint32_t candidate = (index + offset) % table->server_count;
        const shoal_shard_server *server = table->servers[candidate];
        if ((server->status != SHOAL_SERVER_UP && server->status != SHOAL_SERVER_STARTING) ||
            find_copy(shard, candidate) < shard->copy_count) {
            continue;
        }
        uint32_t cost =
            server->copy_count - (find_copy(&server->shard, candidate) < server->shard.copy_count);
        cost += has_copy_on_host(table, shard, server->address) ? table->server_count : 0;
        if (offset == 0 || cost < best_cost) {
            best = candidate;
            best_cost = offset == 0 ? 0 : cost;
        }
    }
    return best;
}

/* Returns false if the copy is not needed, or has to wait for its server. */
static bool append_copy(shoal_shard_table *table, uint32_t index, bool is_complete)
{
    shoal_shard *shard = get_shard(table, index);
    bool lacks_home = table->servers[index]->status == SHOAL_SERVER_UP &&
                      find_copy(shard, index) == shard->copy_count;
    if (shard->copy_count >= table->replica_count + lacks_home) {
        return false;
    }
    uint32_t server = choose_server(table, index);
    if (server == NO_SERVER || table->servers[server]->status != SHOAL_SERVER_UP) {
        return false;
    }
    shard->copies[shard->copy_count++] = (shoal_shard_copy){
        .id = ++shard->last_copy_id, .server = server, .is_complete = is_complete};
    table->servers[server]->copy_count++;
    begin_epoch(shard);
    return true;
}

/* ---- Reconciliation ---- */

/* Moves the home's copy to the front, in two steps. */
static void hand_over(shoal_shard *shard, uint32_t home_index)
{
    if (!shard->is_draining) {
        shard->is_draining = true;
        begin_epoch(shard);
    } else if (shard->drained_epoch == shard->epoch) {
        shoal_shard_copy home = shard->copies[home_index];
        memmove(&shard->copies[1], &shard->copies[0], home_index * sizeof home);
        shard->copies[0] = home;
        shard->is_draining = false;
        shard->has_returned = true;
        begin_epoch(shard);
    }
}

/* Removes the copy that the home's return has made surplus: one that shares a host with an earlier
 * copy if there is one, and otherwise the last. */
static void remove_surplus_copy(shoal_shard_table *table, uint32_t index)
{
    shoal_shard earlier = *get_shard(table, index);
    for (earlier.copy_count = 1; earlier.copy_count < table->replica_count; earlier.copy_count++) {
        if (has_copy_on_host(table, &earlier,
                             table->servers[earlier.copies[earlier.copy_count].server]->address)) {
            break;
        }
    }
    remove_copy(table, index, earlier.copy_count);
}

static void advance_shard(shoal_shard_table *table, uint32_t index, uint64_t now_ms)
{
    shoal_shard *shard = get_shard(table, index);
    uint32_t home_index = find_copy(shard, index);
    if (shard->copy_count == 0) {
        /* Empty copies are equal, so they are all complete. */
        while (append_copy(table, index, true)) {
        }
    } else if (is_copying(shard)) {
        return;
    } else if (home_index > 0 && home_index < shard->copy_count) {
        hand_over(shard, home_index);
    } else if (shard->copy_count > table->replica_count) {
        remove_surplus_copy(table, index);
    } else if (now_ms >= shard->retry_at_ms) {
        append_copy(table, index, false);
    }
}

bool shoal_shard_table_is_replicated(const shoal_shard_table *table, uint32_t index)
{
    const shoal_shard *shard = get_shard(table, index);
    return shard->copy_count >= table->replica_count && shard->copies[0].server == index &&
           !is_copying(shard);
}

static void count_copies(shoal_shard_table *table)
{
    for (uint32_t i = 0; i < table->server_count; i++) {
        table->servers[i]->copy_count = 0;
    }
    for (uint32_t i = 0; i < table->server_count; i++) {
        const shoal_shard *shard = get_shard(table, i);
        for (uint32_t j = 0; j < shard->copy_count; j++) {
            table->servers[shard->copies[j].server]->copy_count++;
        }
    }
}

void shoal_shard_table_reconcile(shoal_shard_table *table, uint64_t now_ms)
{
    bool is_any_starting = false;
    for (uint32_t i = 0; i < table->server_count; i++) {
        remove_lost_copies(table, i);
        is_any_starting |= table->servers[i]->status == SHOAL_SERVER_STARTING;
    }
    count_copies(table);
    for (uint32_t i = 0; i < table->server_count; i++) {
        shoal_shard *shard = get_shard(table, i);
        /* A job's first update already has its backups. */
        if (shard->epoch > 0 || !is_any_starting) {
            advance_shard(table, i, now_ms);
        }
        bool is_replicated = shoal_shard_table_is_replicated(table, i);
        if (is_replicated && !shard->was_replicated) {
            RECORD_EVENT(table, i, REPLICATED, DEBUG, "ps %u serves its shard, which has %u copies",
                         i, table->replica_count);
        }
        shard->was_replicated = is_replicated;
    }
}

/* ---- Messages ---- */

static char *format_address(const char *server_address, uint16_t port,
                            char text[SHOAL_ADDRESS_TEXT_BYTES])
{
    text[0] = '\0';
    if (port != 0) {
        snprintf(text, SHOAL_ADDRESS_TEXT_BYTES, "%.*s%u", (int)measure_host(server_address),
                 server_address, port);
    }
    return text;
}

void shoal_shard_table_describe(const shoal_shard_table *table, uint32_t index,
                                shoal_shard_description *out)
{
    const shoal_shard *shard = get_shard(table, index);
    shoal__shard_config__init(&out->message);
    out->message.index = index;
    out->message.epoch = shard->epoch;
    out->message.is_draining = shard->is_draining;
    out->message.loss_count = shard->loss_count;
    out->message.n_copies = shard->copy_count;
    out->message.copies = out->pointers;
    for (uint32_t i = 0; i < shard->copy_count; i++) {
        const shoal_shard_copy *copy = &shard->copies[i];
        const char *address = table->servers[copy->server]->address;
        Shoal__ShardCopy *message = out->pointers[i] = &out->copies[i];
        shoal__shard_copy__init(message);
        message->id = copy->id;
        message->server = copy->server;
        message->is_complete = copy->is_complete;
        message->server_address = (char *)address;
        message->client_address = format_address(address, copy->client_port, out->addresses[i][0]);
        message->replication_address =
            format_address(address, copy->replication_port, out->addresses[i][1]);
    }
}
