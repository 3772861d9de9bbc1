/* A validated copy of a server's definition and options. It is constant across restarts, except
 * that `user_allowlist` may grow. */
#ifndef SHOAL_SERVER_CORE_SETTINGS_H
#define SHOAL_SERVER_CORE_SETTINGS_H

#include <shoal/server.h>

#include "base/secret.h"
#include "rpc/tls/policy.h"
#include "server/core/address_allowlist.h"
#include "server/core/path_allowlist.h"
#include "server/core/user_allowlist.h"

typedef struct shoal_server_settings {
    uint8_t *definition; /* The serialized ServerDef. */
    size_t definition_bytes;
    shoal_cluster *cluster;
    const shoal_cluster_task *task;
    shoal_host_port address; /* The task's address in the cluster. */
    uint16_t listen_port;    /* ServerDef.port if set, otherwise `address.port`. */
    shoal_address_allowlist address_allowlist;
    shoal_user_allowlist user_allowlist;
    shoal_path_allowlist *path_allowlist;
    shoal_engine engine; /* shoal_server_new resolves SHOAL_ENGINE_AUTO. */
    char *libtensorflow; /* The library's path, or nullptr to search for it. */

    /* The job of which this process is a task. `driver_address` is empty if there is none. */
    char driver_address[SHOAL_HOST_PORT_TEXT_BYTES];
    shoal_secret job_secret;
    bool has_secret; /* `job_secret` is set, as it may be outside a job, so TLS is accepted. */
    shoal_encryption encryption; /* For the connections that this server opens. */

    /* For a replicated ps task. `replica_count` is 0 for any other server. */
    uint32_t replica_count;
    uint32_t attempt;
    int listen_fd; /* Its agent's listening socket, which the server borrows. */
} shoal_server_settings;

/* Validates and copies the serialized ServerDef `definition` and `options`, except for
 * `options->libtensorflow`, and reads the job from the environment. The caller clears `settings`,
 * on failure too. */
[[nodiscard]] shoal_code shoal_server_settings_init(shoal_server_settings *settings,
                                                    const void *definition, size_t size_bytes,
                                                    const shoal_server_options *options,
                                                    shoal_error *error);
void shoal_server_settings_clear(shoal_server_settings *settings);

/* Reads the fields of a replicated ps task from the environment, if this process is one. */
[[nodiscard]] shoal_code shoal_server_settings_read_replication(shoal_server_settings *settings,
                                                                shoal_error *error);

bool shoal_server_settings_is_in_job(const shoal_server_settings *settings);

#endif
