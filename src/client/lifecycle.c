/* Opens and closes clients. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <jansson.h>

#include "base/error.h"
#include "client/client.h"

constexpr uint64_t CONNECT_TIMEOUT_MS_DEFAULT = 20000;
constexpr uint64_t TIMEOUT_MS_DEFAULT = 600000;

/* After this timeout, close stops waiting and relies on the servers to expire the contexts. */
constexpr uint64_t CLOSE_CONTEXT_TIMEOUT_MS = 500;

static bool are_contexts_closed(void *context)
{
    const shoal_client *client = context;
    for (uint32_t i = 0; i < client->shard_count; i++) {
        if (client->shards[i].stream.closing_context) {
            return false;
        }
    }
    return true;
}

static void free_entries(shoal_client_entry **table)
{
    shoal_client_entry *entry = *table;
    HASH_CLEAR(hh, *table);
    while (entry != nullptr) {
        shoal_client_entry *next = entry->hh.next;
        free(entry);
        entry = next;
    }
}

static void free_client(shoal_client *client)
{
    shoal_client_loop_lock(&client->loop);
    for (uint32_t i = 0; i < client->shard_count; i++) {
        shoal_eager_stream_close_context(&client->shards[i].stream);
    }
    (void)shoal_client_loop_wait(&client->loop, are_contexts_closed, client,
                                 CLOSE_CONTEXT_TIMEOUT_MS, nullptr);
    for (uint32_t i = 0; i < client->shard_count; i++) {
        shoal_eager_stream_close(&client->shards[i].stream);
        free_entries(&client->shards[i].parts);
    }
    shoal_client_loop_unlock(&client->loop);
    shoal_client_loop_stop(&client->loop);

    free_entries(&client->variables);
    free_entries(&client->tables);
    free(client);
    shoal_pool_trim(0);
}

/* Requires the mutex. `address` must outlive the client. */
static shoal_code add_shard(shoal_client *client, const char *address, shoal_error *error)
{
    shoal_client_shard *shard = &client->shards[client->shard_count];
    shard->client = client;
    shard->address = address;
    SHOAL_TRY(shoal_eager_stream_init(&shard->stream, &client->loop.uv_loop, address,
                                      client->options.connect_timeout_ms, error));
    shard->stream.ignores_data_loss = client->ignores_data_loss;
    client->shard_count++;
    for (const shoal_client_shard *other = client->shards; other != shard; other++) {
        if (strcmp(other->stream.target, shard->stream.target) == 0) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the server %s is listed twice",
                              address);
        }
    }
    return SHOAL_OK;
}

/* Copies `targets` to `text`, and connects to them. */
static shoal_code connect_shards(shoal_client *client, const char *const *targets,
                                 size_t target_count, char *text, shoal_error *error)
{
    for (size_t i = 0; i < target_count; i++) {
        const char *address = text;
        text = stpcpy(text, targets[i]) + 1;
        SHOAL_TRY(add_shard(client, address, error));
        client->shards[i].stream.has_several_shards = target_count > 1;
        shoal_eager_stream_set_peers(&client->shards[i].stream, targets, target_count, i);
    }
    /* Obtains the device names that all later requests need. A data loss is left for later calls to
     * report, since only an open client can be reset. */
    shoal_code code = shoal_client_synchronize(client, error);
    return code == SHOAL_DATA_LOSS ? SHOAL_OK : code;
}

shoal_code shoal_client_open_internal(const char *const *targets, size_t target_count,
                                      const shoal_client_options *options, bool ignores_data_loss,
                                      shoal_client **out, shoal_error *error)
{
    if (target_count == 0 || target_count > SHOAL_SHARD_COUNT_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a client requires 1 to %u servers, not %zu", SHOAL_SHARD_COUNT_MAX,
                          target_count);
    }
    size_t text_bytes = 0;
    for (size_t i = 0; i < target_count; i++) {
        if (targets[i] == nullptr) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "server %zu has no address", i);
        }
        text_bytes += strlen(targets[i]) + 1;
    }
    shoal_client *client =
        calloc(1, sizeof *client + target_count * sizeof *client->shards + text_bytes);
    if (client == nullptr) {
        return shoal_fail_memory(error, "a client");
    }
    client->owner_pid = getpid();
    client->ignores_data_loss = ignores_data_loss;
    if (options != nullptr) {
        client->options = *options;
    }
    if (client->options.connect_timeout_ms == 0) {
        client->options.connect_timeout_ms = CONNECT_TIMEOUT_MS_DEFAULT;
    }
    if (client->options.timeout_ms == 0) {
        client->options.timeout_ms = TIMEOUT_MS_DEFAULT;
    }

    shoal_code code = shoal_client_loop_start(&client->loop, error);
    if (code != SHOAL_OK) {
        free(client);
        return code;
    }
    shoal_client_loop_lock(&client->loop);
    code =
        connect_shards(client, targets, target_count, (char *)&client->shards[target_count], error);
    shoal_client_unlock(client);
    if (code != SHOAL_OK) {
        free_client(client);
        return code;
    }
    *out = client;
    return SHOAL_OK;
}

shoal_code shoal_client_open_cluster(const char *const *targets, size_t target_count,
                                     const shoal_client_options *options, shoal_client **out,
                                     shoal_error *error)
{
    return shoal_client_open_internal(targets, target_count, options, false, out, error);
}

/* `tasks` is a list of addresses, or an object that maps each task index to one. */
static const char *get_task_address(const json_t *tasks, size_t index)
{
    char key[24];
    snprintf(key, sizeof key, "%zu", index);
    return json_string_value(json_is_array(tasks) ? json_array_get(tasks, index)
                                                  : json_object_get(tasks, key));
}

static shoal_code open_ps_tasks(const json_t *config, const shoal_client_options *options,
                                shoal_client **out, shoal_error *error)
{
    const json_t *tasks = json_object_get(json_object_get(config, "cluster"), "ps");
    size_t task_count = json_is_array(tasks) ? json_array_size(tasks) : json_object_size(tasks);
    if (task_count == 0) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "TF_CONFIG lists no ps task: start the job with `shoal run --serve "
                          "ps=N`, or pass the servers' addresses");
    }
    const char *targets[SHOAL_SHARD_COUNT_MAX];
    for (size_t i = 0; i < shoal_min(task_count, SHOAL_SHARD_COUNT_MAX); i++) {
        targets[i] = get_task_address(tasks, i);
    }
    return shoal_client_open_cluster(targets, task_count, options, out, error);
}

shoal_code shoal_client_open(const char *target, const shoal_client_options *options,
                             shoal_client **out, shoal_error *error)
{
    if (target != nullptr) {
        return shoal_client_open_cluster(&target, 1, options, out, error);
    }
    const char *text = getenv("TF_CONFIG");
    if (text == nullptr) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "TF_CONFIG is not set: start the job with `shoal run --serve ps=N`, or "
                          "pass the servers' addresses");
    }
    json_error_t json_error;
    json_t *config = json_loads(text, 0, &json_error);
    if (config == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "TF_CONFIG is not valid JSON: %s",
                          json_error.text);
    }
    shoal_code code = open_ps_tasks(config, options, out, error);
    json_decref(config);
    return code;
}

uint32_t shoal_client_shard_count(const shoal_client *client)
{
    return client->shard_count;
}

shoal_code shoal_client_close(shoal_client *client, shoal_error *error)
{
    /* In a forked child the mutex may be locked forever, and the loop's descriptors are shared with
     * the parent. */
    if (client == nullptr || client->owner_pid != getpid()) {
        return SHOAL_OK;
    }
    shoal_client_loop_lock(&client->loop);
    shoal_code code = shoal_client_wait_for_updates(client, error);
    shoal_client_unlock(client);
    free_client(client);
    return code;
}
