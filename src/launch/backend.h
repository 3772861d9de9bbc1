/* The backend interface. A backend obtains resources and starts agents on them, and nothing else.
 * backends/registry.h lists the implementations.
 *
 * Most backends run with the driver inside `shoal run`, and implement `open`. A backend whose
 * driver runs on the cluster implements `submit` instead, which ships the serialized configuration
 * and the secret. On the cluster, a hidden command then calls shoal_launcher_run with a second
 * backend that has `open` and `serves_logs`. */
#ifndef SHOAL_LAUNCH_BACKEND_H
#define SHOAL_LAUNCH_BACKEND_H

#include <jansson.h>

#include "driver/service/service.h"
#include "launch/job/job_config.h"
#include "launch/job/job_record.h"
#include "launch/logs/log_service.h"

/* The launcher's state that a backend may use. Valid until the loop has finished. */
typedef struct shoal_launch_context {
    uv_loop_t *loop;
    const struct shoal_backend *backend;
    const shoal_job_config *config;
    const shoal_job_record *job;
    shoal_driver_service *driver; /* nullptr once the job has ended. */
    shoal_record_store *store;    /* nullptr if the job ends with its driver. */
} shoal_launch_context;

/* `open` or `submit` is required, and `close` if `open` sets `*state`. All other functions may be
 * nullptr. */
typedef struct shoal_backend {
    const char *name;
    bool is_implicit; /* Selected by other options, and not a valid value of --on. */
    shoal_slot_supply slot_supply;
    const char *default_listen_address; /* Used if `config->listen` is empty. */
    size_t default_memory_bytes;        /* For a role without --memory; 0 if there is no default. */
    bool ends_with_driver;              /* Its jobs have no driver timeout. */
    bool replaces_driver; /* SIGTERM reclaims the driver's container, and another driver follows. */
    bool serves_logs;     /* The owner cannot access the driver's job directory. */
    shoal_log_service_options log_service; /* With `serves_logs`. */
    bool uses_image;                       /* It accepts --image. */

    /* Validates `config` for this backend, before the job is created. */
    shoal_code (*check)(const shoal_job_config *config, shoal_error *error);

    /* ---- In the driver's process, on its loop ---- */

    /* Called once the driver listens and `launch->job` has its address. `*state` is passed to the
     * functions below, which are not called if it stays nullptr. After a takeover the driver
     * already has agents, which the backend must adopt rather than start again. */
    shoal_code (*open)(shoal_launch_context *launch, void **state, shoal_error *error);

    /* The driver's on_missing_slots, on_agent_joined and on_agent_departed callbacks. */
    void (*request_slots)(void *state, const char *role, uint32_t count);
    void (*on_agent_joined)(void *state, const char *name);
    void (*on_agent_left)(void *state, const char *name);

    /* Called when the job has ended. The launcher returns after the backend's handles have closed.
     * A backend with `serves_logs` calls shoal_launcher_finish_logs once the cluster manager has
     * recorded the result. */
    void (*close)(void *state, const shoal_job_result *result);

    /* ---- In the submitting process, for a remote driver ---- */

    /* Whether the options only ask to print what would be submitted, and how to print it. */
    bool (*is_dry_run)(const shoal_job_config *config);
    shoal_code (*print_submission)(const shoal_job_config *config, const shoal_job_record *job,
                                   shoal_error *error);

    /* Submits the job and blocks until its driver listens. Sets `driver_address`,
     * `log_service_address` and `backend_job_id` in `job`. Returns SHOAL_CANCELLED if the job was
     * stopped before that.
     *
     * If a stop signal arrives meanwhile, stores it in `*signal`. If the submission nevertheless
     * succeeded, the caller stops the job. */
    shoal_code (*submit)(const shoal_job_config *config, shoal_job_record *job, int *signal,
                         shoal_error *error);

    /* For a driver that is reachable only through a tunnel. Sets the two addresses in `job`, which
     * are valid in this process until the next call, or clears them if it fails. */
    shoal_code (*connect)(shoal_job_record *job, shoal_error *error);

    /* Called when the driver does not respond. Queries the cluster manager, and updates "state",
     * "exit_status" and "message" in `status`, or the addresses in `job` if the driver has
     * moved. */
    shoal_code (*query_status)(shoal_job_record *job, json_t *status, shoal_error *error);

    /* Kills a job whose driver does not respond. */
    shoal_code (*cancel)(const shoal_job_record *job, shoal_error *error);

    /* Removes an ended job from the cluster, with the logs that are kept there. */
    shoal_code (*release)(shoal_job_record *job, shoal_error *error);
} shoal_backend;

#endif
