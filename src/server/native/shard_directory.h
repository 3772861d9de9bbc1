/* Where each shard of the job is served, as this server last heard from the driver. Shoal's client
 * asks any server for it, so it needs neither the driver nor the job's secret. Thread-safe. */
#ifndef SHOAL_SERVER_NATIVE_SHARD_DIRECTORY_H
#define SHOAL_SERVER_NATIVE_SHARD_DIRECTORY_H

#include <pthread.h>

#include "base/limits.h"
#include "proto/eager.pb-c.h"
#include "proto/replication.pb-c.h"
#include "rpc/net/address.h"
#include "server/core/cluster.h"

typedef struct shoal_shard_directory {
    const shoal_cluster_task *tasks; /* The ps tasks, by index. */
    uint32_t shard_count;
    pthread_mutex_t mutex;
    struct shoal_directory_entry *entries;
} shoal_shard_directory;

/* `own_task` is one of the tasks of `cluster`, which must outlive `directory`. */
[[nodiscard]] shoal_code shoal_shard_directory_init(shoal_shard_directory *directory,
                                                    const shoal_cluster *cluster,
                                                    const shoal_cluster_task *own_task,
                                                    shoal_error *error);
void shoal_shard_directory_clear(shoal_shard_directory *directory);

void shoal_shard_directory_update(shoal_shard_directory *directory,
                                  const Shoal__ShardConfig *config);

/* Returns the shard of the task at `address`, or `shard_count` if there is none. */
uint32_t shoal_shard_directory_find(const shoal_shard_directory *directory, const char *address);

/* A ShardLocation, and the memory that it points to. */
typedef struct shoal_shard_location {
    Shoal__Tf__ShardLocation message;
    char *peers[SHOAL_SHARD_PEERS_MAX];
    char addresses[1 + SHOAL_SHARD_COPIES_MAX][SHOAL_ADDRESS_TEXT_BYTES];
} shoal_shard_location;

/* Requires `index` < `shard_count`. */
void shoal_shard_directory_locate(shoal_shard_directory *directory, uint32_t index,
                                  shoal_shard_location *out);

#endif
