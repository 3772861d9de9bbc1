#include "server/native/shard_directory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

typedef struct shoal_directory_entry {
    uint64_t epoch;
    size_t copy_count;
    /* The primary's client address, and then the address of each copy's server. */
    char addresses[1 + SHOAL_SHARD_COPIES_MAX][SHOAL_ADDRESS_TEXT_BYTES];
} shoal_directory_entry;

shoal_code shoal_shard_directory_init(shoal_shard_directory *directory,
                                      const shoal_cluster *cluster,
                                      const shoal_cluster_task *own_task, shoal_error *error)
{
    const shoal_cluster_task *first = shoal_cluster_find_task(cluster, own_task->job, 0);
    uint32_t count = 0;
    while (shoal_cluster_find_task(cluster, own_task->job, (int32_t)count) != nullptr) {
        count++;
    }
    if (count <= (uint32_t)own_task->index) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "replication needs consecutive task indexes, but %s %u is missing",
                          own_task->job, count);
    }
    *directory = (shoal_shard_directory){.tasks = first,
                                         .shard_count = count,
                                         .mutex = PTHREAD_MUTEX_INITIALIZER,
                                         .entries = calloc(count, sizeof *directory->entries)};
    return directory->entries != nullptr ? SHOAL_OK
                                         : shoal_fail_memory(error, "the shard directory");
}

void shoal_shard_directory_clear(shoal_shard_directory *directory)
{
    free(directory->entries);
}

void shoal_shard_directory_update(shoal_shard_directory *directory,
                                  const Shoal__ShardConfig *config)
{
    shoal_directory_entry entry = {
        .epoch = config->epoch, .copy_count = shoal_min(config->n_copies, SHOAL_SHARD_COPIES_MAX)};
    for (size_t i = 0; i < entry.copy_count; i++) {
        snprintf(entry.addresses[1 + i], SHOAL_ADDRESS_TEXT_BYTES, "%s",
                 config->copies[i]->server_address);
    }
    snprintf(entry.addresses[0], SHOAL_ADDRESS_TEXT_BYTES, "%s",
             entry.copy_count > 0 ? config->copies[0]->client_address : "");
    pthread_mutex_lock(&directory->mutex);
    directory->entries[config->index] = entry;
    pthread_mutex_unlock(&directory->mutex);
}

uint32_t shoal_shard_directory_find(const shoal_shard_directory *directory, const char *address)
{
    uint32_t index = 0;
    while (index < directory->shard_count &&
           strcmp(directory->tasks[index].address, address) != 0) {
        index++;
    }
    return index;
}

static void add_peer(Shoal__Tf__ShardLocation *message, char *address)
{
    for (size_t i = 0; i < message->n_peers; i++) {
        if (strcmp(message->peers[i], address) == 0) {
            return;
        }
    }
    message->peers[message->n_peers++] = address;
}

void shoal_shard_directory_locate(shoal_shard_directory *directory, uint32_t index,
                                  shoal_shard_location *out)
{
    pthread_mutex_lock(&directory->mutex);
    const shoal_directory_entry entry = directory->entries[index];
    pthread_mutex_unlock(&directory->mutex);

    Shoal__Tf__ShardLocation *message = &out->message;
    shoal__tf__shard_location__init(message);
    memcpy(out->addresses, entry.addresses, sizeof entry.addresses);
    message->shard = index;
    message->epoch = entry.epoch;
    message->primary_address = out->addresses[0];
    message->peers = out->peers;
    for (size_t i = 1; i <= entry.copy_count; i++) {
        add_peer(message, out->addresses[1 + i % entry.copy_count]);
    }
    for (uint32_t i = 1; i <= directory->shard_count && message->n_peers < SHOAL_SHARD_PEERS_MAX;
         i++) {
        add_peer(message, directory->tasks[(index + i) % directory->shard_count].address);
    }
}
