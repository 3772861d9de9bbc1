/* The driver on a libuv loop. It serves members, agents and the job's owner over gRPC, and
 * writes the job's events, status and report. All functions and callbacks run on the loop's
 * thread. */
#ifndef SHOAL_DRIVER_SERVICE_SERVICE_H
#define SHOAL_DRIVER_SERVICE_SERVICE_H

#include <uv.h>

#include "base/log.h"
#include "base/secret.h"
#include "driver/common/spec.h"
#include "driver/monitor/event_writer.h"
#include "driver/record/store.h"
#include "proto/agent.pb-c.h"
#include "rpc/tls/policy.h"

typedef struct shoal_driver_service shoal_driver_service;

/* Each callback may be null, and may call any function below. Pointer arguments are valid only
 * during the call. */
typedef struct shoal_driver_callbacks {
    /* A message for the user, such as a failure, a restart, a straggler or missing slots. */
    void (*on_notice)(void *context, shoal_log_level level, const char *text);

    /* The number of slots missing for `role` has changed to `count`. It is initially 0. */
    void (*on_missing_slots)(void *context, const char *role, uint32_t count);

    /* The Offer of the agent `name` was accepted. */
    void (*on_agent_joined)(void *context, const char *name);

    /* The agent `name` disconnected, timed out or was released. */
    void (*on_agent_departed)(void *context, const char *name);

    /* The initial tasks have all started. `cluster` is JSON, such as {"ps": ["host:port"]}. */
    void (*on_running)(void *context, const char *cluster);

    /* Output of a task. Its role, index and attempt have been validated. */
    void (*on_output)(void *context, const Shoal__Output *output);

    /* Called once, when no task is running and the job's files are final. */
    void (*on_ended)(void *context, const shoal_job_result *result);

    /* Called instead of `on_ended` if this driver is superseded or cannot store its record. It has
     * stopped acting and must be closed. The job continues, and its files must be left alone. */
    void (*on_deposed)(void *context, const shoal_error *cause);
} shoal_driver_callbacks;

typedef struct shoal_driver_service_options {
    const shoal_job_spec *spec;
    const char *listen; /* "host:port"; port 0 selects a free port. */
    shoal_secret secret;
    shoal_encryption encryption;
    const char *directory; /* An existing directory, or null to write no files. */
    const void *program;   /* Opaque data for Accept.program. */
    size_t program_bytes;

    /* Required if `spec->driver_timeout_ms` is not 0, and must outlive the service, and must not
     * complete a write after it is closed. If it has a previous record, the driver takes over that
     * job. */
    shoal_record_store *store;
    shoal_driver_callbacks callbacks;
    void *context;
} shoal_driver_service_options;

/* Starts listening before it returns, and copies what it keeps of `options`. No callback runs
 * before control returns to the loop. */
[[nodiscard]] shoal_code shoal_driver_service_open(uv_loop_t *loop,
                                                   const shoal_driver_service_options *options,
                                                   shoal_driver_service **out, shoal_error *error);

/* Returns the numeric "host:port" on which `service` listens. */
const char *shoal_driver_service_get_address(const shoal_driver_service *service);

/* Returns whether the job has an agent called `name`, which may be detached. */
bool shoal_driver_service_has_agent(const shoal_driver_service *service, const char *name);

/* Returns the number of the job's agents, including detached ones. */
uint32_t shoal_driver_service_count_agents(const shoal_driver_service *service);

/* Adds "replaceable" to the status: nobody watches this driver, so `shoal resume` may replace it.
 */
void shoal_driver_service_mark_replaceable(shoal_driver_service *service);

/* Sets the "message" of the status while the job has none of its own, such as why slots are
 * missing. An empty `text` removes it. */
void shoal_driver_service_set_message(shoal_driver_service *service, const char *text);

/* Returns the job's status as JSON text that the caller frees, or null if allocation fails. */
char *shoal_driver_service_serialize_status(const shoal_driver_service *service);

/* Sends `signal` to the tasks and ends the job with exit status 128 + `signal`, or 0 if the job
 * has only servers. A second call sends SIGKILL without waiting for the grace period. */
void shoal_driver_service_stop(shoal_driver_service *service, int signal);

/* Fails the job with `cause`, an error that the backend has detected. */
void shoal_driver_service_fail(shoal_driver_service *service, const shoal_error *cause);

/* Forwards `signal` to every task other than spares, without stopping the job. */
void shoal_driver_service_signal(shoal_driver_service *service, int signal);

/* Acts as if the agent `name` had sent Withdraw, for a backend that is about to lose that agent. */
void shoal_driver_service_withdraw_agent(shoal_driver_service *service, const char *name,
                                         const char *reason);

/* Makes a job without agents end once it has no members. See shoal_job_drain. */
void shoal_driver_service_drain(shoal_driver_service *service, bool awaits_first);

/* While `paused`, output is not acknowledged, so each agent sends at most one more window of it. */
void shoal_driver_service_pause_output(shoal_driver_service *service, bool paused);

/* Ends all streams; no callback follows. The memory is freed on a later iteration of the loop.
 * Accepts null. */
void shoal_driver_service_close(shoal_driver_service *service);

#endif
