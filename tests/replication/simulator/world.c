/* The scheduler, the driver's side of the simulation, and the failures. */
#include "replication/simulator/world.h"

#include <string.h>

constexpr uint32_t FAILING_STEP_COUNT = 12000;
constexpr uint32_t ENDING_STEPS_MAX = 200000;
constexpr uint64_t DRIVER_TICK_MS = 20;
constexpr uint32_t BUSY_SHARD_COUNT = 2;

uint32_t draw_below(model_world *world, uint32_t end)
{
    world->random_state = world->random_state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)((world->random_state >> 32) * end >> 32);
}

void require_invariant(model_world *world, bool holds, const char *violation)
{
    if (!holds && world->violation == nullptr) {
        world->violation = violation;
    }
}

bool is_active(const model_world *world, uint32_t server)
{
    return world->servers[server].is_alive && !world->servers[server].is_frozen;
}

/* ---- The driver ---- */

static void on_event(void *world, const shoal_event *event)
{
    require_invariant(world, event->kind != SHOAL_EVENT_DATA_LOST,
                      "a shard was lost although a complete copy survived");
}

/* A full inbox stands for a reconnection, which resends every shard. */
static void send_shard(model_world *world, model_server *server, uint32_t index)
{
    if (server->inbox_end - server->inbox_first < INBOX_MAX) {
        server->inbox[server->inbox_end++ % INBOX_MAX] =
            (shard_snapshot){index, world->driver_servers[index].shard};
        return;
    }
    server->inbox_first = 0;
    for (uint32_t i = 0; i < world->table.server_count; i++) {
        server->inbox[i] = (shard_snapshot){i, world->driver_servers[i].shard};
    }
    server->inbox_end = world->table.server_count;
}

static void reconcile_driver(model_world *world)
{
    shoal_shard_table_reconcile(&world->table, world->now_ms);
    for (uint32_t index = 0; index < world->table.server_count; index++) {
        shoal_shard_server *record = &world->driver_servers[index];
        for (uint32_t i = 0; i < world->table.server_count && record->shard.has_changed; i++) {
            send_shard(world, &world->servers[i], index);
        }
        record->shard.has_changed = false;
        if (record->status == SHOAL_SERVER_UNRESPONSIVE && record->copy_count == 0) {
            world->servers[index].is_kill_requested = true;
            record->status = SHOAL_SERVER_STARTING;
        }
    }
}

static void send_report(model_world *world, uint32_t server)
{
    Shoal__CopyReport copies[SERVERS_MAX], *pointers[SERVERS_MAX];
    Shoal__ServerReport report = {.copies = pointers, .n_copies = world->table.server_count};
    for (uint32_t shard = 0; shard < report.n_copies; shard++) {
        const shoal_replica_protocol *protocol = &world->servers[server].copies[shard].protocol;
        pointers[shard] = &copies[shard];
        copies[shard] = (Shoal__CopyReport){
            .shard = shard,
            .copy_id = protocol->copy_id,
            .client_port = 1,
            .is_complete = protocol->is_complete,
            .failure = "",
            .drained_epoch = shoal_replica_protocol_is_drained(protocol) ? protocol->epoch : 0};
    }
    bool was_up = world->driver_servers[server].status == SHOAL_SERVER_UP;
    world->driver_servers[server].status = SHOAL_SERVER_UP;
    if (shoal_shard_table_handle_report(&world->table, server, &report, world->now_ms) || !was_up) {
        reconcile_driver(world);
    }
}

/* ---- Failures ---- */

static void kill_server(model_world *world, uint32_t index)
{
    model_server *server = &world->servers[index];
    server->is_alive = server->is_frozen = server->is_cut_off = server->is_kill_requested = false;
    for (uint32_t shard = 0; shard < SERVERS_MAX; shard++) {
        server->copies[shard].protocol = (shoal_replica_protocol){};
    }
}

/* Returns whether each shard has a complete copy on another server that the driver will not remove.
 */
static bool may_fail(const model_world *world, uint32_t victim)
{
    for (uint32_t index = 0; index < world->table.server_count; index++) {
        const shoal_shard *shard = &world->driver_servers[index].shard;
        bool has_survivor = false;
        for (const shoal_shard_copy *copy = shard->copies; copy < shard->copies + shard->copy_count;
             copy++) {
            const model_server *server = &world->servers[copy->server];
            has_survivor |= copy->server != victim && copy->is_complete && server->is_alive &&
                            !server->is_frozen && !server->is_cut_off &&
                            world->driver_servers[copy->server].status == SHOAL_SERVER_UP;
        }
        /* The surplus copy of a returning shard is about to be removed. */
        if (!has_survivor || shard->copy_count > world->table.replica_count) {
            return false;
        }
    }
    return true;
}

static void inject_failure(model_world *world, uint32_t index)
{
    model_server *server = &world->servers[index];
    if (world->is_ending || !is_active(world, index) || !may_fail(world, index)) {
        return;
    }
    uint32_t kind = draw_below(world, 3);
    server->is_frozen = kind == 0;
    server->is_cut_off |= kind == 1;
    if (kind == 2) {
        kill_server(world, index);
    }
}

/* The driver's timeouts and its agents' reports, and the ends of freezes and partitions. */
static void advance_lifecycle(model_world *world, uint32_t index)
{
    model_server *server = &world->servers[index];
    shoal_server_status *status = &world->driver_servers[index].status;
    if (!server->is_alive && *status != SHOAL_SERVER_STARTING && *status != SHOAL_SERVER_GONE) {
        *status = draw_below(world, 4) == 0 ? SHOAL_SERVER_GONE : SHOAL_SERVER_STARTING;
        reconcile_driver(world);
    } else if (!server->is_alive &&
               (*status == SHOAL_SERVER_STARTING || draw_below(world, 16) == 0)) {
        server->is_alive = true;
        server->inbox_end = server->inbox_first + INBOX_MAX;
        send_shard(world, server, 0);
    } else if ((server->is_frozen || server->is_cut_off) && *status == SHOAL_SERVER_UP &&
               draw_below(world, 2) == 0) {
        *status = SHOAL_SERVER_UNRESPONSIVE;
        reconcile_driver(world);
    } else if (server->is_kill_requested && draw_below(world, 12) == 0) {
        kill_server(world, index);
    } else if (draw_below(world, 4) == 0) {
        server->is_frozen = false;
        server->is_cut_off &= server->is_kill_requested;
    }
}

/* ---- Scheduling ---- */

static void take_step(model_world *world)
{
    uint32_t index = draw_below(world, world->table.server_count);
    uint32_t shard = draw_below(world, world->table.server_count);
    model_server *server = &world->servers[index];
    bool reaches_driver =
        is_active(world, index) && !server->is_cut_off && !server->is_kill_requested;
    uint32_t choice = draw_below(world, 1000);
    if (choice < 560) {
        if (server->copies[shard].protocol.copy_id != 0) {
            advance_link(world, &server->copies[shard], shard);
        }
    } else if (choice < 720) {
        advance_client(world, draw_below(world, CLIENT_COUNT));
    } else if (choice < 840) {
        if (is_active(world, index)) {
            continue_copy(world, &server->copies[shard]);
        }
    } else if (choice < 920) {
        if (reaches_driver && server->inbox_first < server->inbox_end) {
            configure_copy(world, index, &server->inbox[server->inbox_first++ % INBOX_MAX]);
        }
    } else if (choice < 945) {
        if (reaches_driver) {
            send_report(world, index);
        }
    } else if (choice < 980) {
        if (++world->now_ms % DRIVER_TICK_MS == 0) {
            reconcile_driver(world);
        }
    } else if (choice < 997) {
        advance_lifecycle(world, index);
    } else {
        inject_failure(world, index);
    }
}

static bool is_settled(const model_world *world)
{
    bool result = true;
    for (uint32_t i = 0; i < world->table.server_count; i++) {
        result &= shoal_shard_table_is_replicated(&world->table, i) && is_active(world, i) &&
                  world->driver_servers[i].status == SHOAL_SERVER_UP;
    }
    for (uint32_t i = 0; i < CLIENT_COUNT; i++) {
        result &= !world->clients[i].is_pending;
    }
    return result;
}

static void check_copies(model_world *world, uint32_t index)
{
    uint64_t expected_total = 0;
    for (uint32_t i = 0; i < CLIENT_COUNT; i++) {
        expected_total += world->clients[i].shard == index ? world->clients[i].op_number : 0;
    }
    const shoal_shard *shard = &world->driver_servers[index].shard;
    for (const shoal_shard_copy *copy = shard->copies; copy < shard->copies + shard->copy_count;
         copy++) {
        require_invariant(world, world->servers[copy->server].copies[index].total == expected_total,
                          "a complete copy has the wrong total");
    }
}

const char *run_world(model_world *world, uint64_t seed, planted_bug bug)
{
    static const char *const addresses[SERVERS_MAX] = {"a:1", "a:2", "b:1", "c:1"};
    const shoal_actions actions = {.record_event = on_event, .context = world};
    shoal_shard_server *servers[SERVERS_MAX];
    memset(world, 0, sizeof *world);
    world->random_state = seed * 0x9E3779B97F4A7C15;
    world->now_ms = 1;
    world->bug = bug;
    uint32_t server_count = 2 + draw_below(world, SERVERS_MAX - 1);
    world->table = (shoal_shard_table){.actions = &actions,
                                       .server_count = server_count,
                                       .servers = servers,
                                       .replica_count = 2 + draw_below(world, server_count - 1)};
    for (uint32_t i = 0; i < SERVERS_MAX; i++) {
        servers[i] = &world->driver_servers[i];
        servers[i]->address = addresses[i];
    }
    for (uint32_t i = 0; i < CLIENT_COUNT; i++) {
        world->clients[i].shard = i % BUSY_SHARD_COUNT;
    }

    for (uint32_t step = 0; step < FAILING_STEP_COUNT && world->violation == nullptr; step++) {
        take_step(world);
    }
    world->is_ending = true;
    for (uint32_t step = 0; !is_settled(world) && world->violation == nullptr; step++) {
        require_invariant(world, step < ENDING_STEPS_MAX, "the job did not recover");
        take_step(world);
    }
    for (uint32_t index = 0; index < server_count; index++) {
        check_copies(world, index);
    }
    world->table = (shoal_shard_table){};
    return world->violation;
}
