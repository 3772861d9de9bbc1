/* Creates a server from a JSON cluster spec. shoal_server_new_from_json documents the formats.
 *
 * The launcher may add the member "client_job" to a server's TF_CONFIG. It names a job that runs
 * the user's program, and so may have no server. A Session's master waits for every task that its
 * device filters admit, so the server's default filters then admit only the other jobs. */
#ifndef SHOAL_SERVER_CLUSTER_SPEC_H
#define SHOAL_SERVER_CLUSTER_SPEC_H

#include <shoal/server.h>

#include "base/macros.h"

constexpr size_t SHOAL_CLUSTER_SPEC_BYTES_MAX = 16 * SHOAL_MIB;

typedef struct shoal_cluster_spec {
    const char *text;
    const char *job_name;  /* nullptr if unspecified. */
    int32_t task_index;    /* Negative if unspecified. */
    const char *tf_config; /* A TF_CONFIG value that supplies an unspecified task, or nullptr. */
} shoal_cluster_spec;

[[nodiscard]] shoal_code shoal_server_new_from_spec(const shoal_cluster_spec *spec,
                                                    const shoal_server_options *options,
                                                    shoal_server **out, shoal_error *error);

#endif
