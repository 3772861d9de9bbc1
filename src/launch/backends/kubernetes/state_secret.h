/* The driver's record on Kubernetes: the keys "term" and "record" of the job's state Secret. Each
 * change requires the resourceVersion that its driver last saw, which fences a replaced driver. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_STATE_SECRET_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_STATE_SECRET_H

#include <uv.h>

#include "driver/record/store.h"
#include "launch/backends/kubernetes/api.h"

typedef struct shoal_state_secret {
    shoal_record_store base;
    const shoal_kubernetes_api *api;
    const shoal_job_config *config;
    char owner_uid[SHOAL_KUBERNETES_NAME_BYTES]; /* Of the job's Service, or empty. */

    /* The driver's loop. Set it before the first write, and clear it when the driver closes. */
    uv_loop_t *loop;

    /* The write in progress. These belong to a thread of libuv's pool until it ends. */
    uv_work_t work;
    char resource_version[SHOAL_KUBERNETES_NAME_BYTES];
    json_t *encoded_record; /* nullptr to discard the stored one. */
    shoal_store_result result;
    shoal_error cause;
    shoal_store_callback *on_done;
    void *context;
} shoal_state_secret;

/* Blocks to claim the next term and to read the previous record. `api` and `config` must outlive
 * `store`. The caller frees `store->base.previous_record`. */
[[nodiscard]] shoal_code shoal_state_secret_open(shoal_state_secret *store,
                                                 const shoal_kubernetes_api *api,
                                                 const shoal_job_config *config,
                                                 shoal_error *error);

#endif
