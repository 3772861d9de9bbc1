/* Per-client state, embedded in an eager context or a TF1 session: the client's name for this task,
 * its cluster, its functions, and the state of its kernels. Thread-safe. */
#ifndef SHOAL_SERVER_EXECUTOR_CLIENT_CONTEXT_H
#define SHOAL_SERVER_EXECUTOR_CLIENT_CONTEXT_H

#include "rpc/codec/device_name.h"
#include "rpc/net/address.h"
#include "server/core/cluster.h"
#include "server/executor/function_library.h"
#include "server/executor/rendezvous.h"
#include "server/kernels/kernel.h"
#include "server/kernels/random_positions.h"
#include "server/kernels/seeded_ops.h"

/* State shared by all clients of a server. It outlives them. */
typedef struct shoal_worker_env {
    shoal_kernel_env kernel_env;
    shoal_device_name device;
    uint64_t incarnation; /* Random. It changes whenever the variables are lost. */
    const shoal_cluster *cluster;
    shoal_rendezvous *rendezvous;
    struct shoal_thread_pool *thread_pool;
} shoal_worker_env;

typedef struct shoal_client_context {
    shoal_object object;         /* The embedding struct initializes it. */
    shoal_replicable replicable; /* The embedding struct sets its `ops`, and registers it. */
    const shoal_worker_env *env;
    shoal_device_name device;
    char device_name[SHOAL_DEVICE_NAME_BYTES];
    shoal_kernel_env kernel_env;
    shoal_random_positions random_positions;
    shoal_seeded_ops seeded_ops;
    struct shoal_variable_store *isolated_variables; /* nullptr if it uses the server's store. */
    shoal_function_library library;

    pthread_mutex_t mutex;
    shoal_cluster *cluster; /* Guarded by `mutex`. nullptr if the client defined none. */
} shoal_client_context;

/* If `definition` is nullptr or omits the cluster or this task, the values in `env` apply. If
 * `is_isolated`, the client shares no variables or tables with others. */
[[nodiscard]] shoal_code shoal_client_context_init(shoal_client_context *client,
                                                   const shoal_worker_env *env,
                                                   const Shoal__Tf__ServerDef *definition,
                                                   bool is_isolated, shoal_error *error);
void shoal_client_context_clear(shoal_client_context *client);

/* Replaces the cluster. Does nothing if `definition` is nullptr or has no jobs. */
[[nodiscard]] shoal_code shoal_client_context_set_cluster(shoal_client_context *client,
                                                          const Shoal__Tf__ServerDef *definition,
                                                          shoal_error *error);

/* Copies the HOST:PORT of the task `device` to `address`. */
[[nodiscard]] shoal_code shoal_client_context_find_address(shoal_client_context *client,
                                                           const shoal_device_name *device,
                                                           char address[SHOAL_HOST_PORT_TEXT_BYTES],
                                                           shoal_error *error);

/* The `copy_piece` and `apply` operations for the parts that all client contexts have. */
bool shoal_client_context_copy(shoal_replicable *resource, uint64_t *cursor);
[[nodiscard]] shoal_code shoal_client_context_apply(shoal_replicable *resource,
                                                    const shoal_change *change, shoal_error *error);

#endif
