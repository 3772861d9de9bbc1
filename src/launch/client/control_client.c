#include "launch/client/control_client.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "control/auth_client.h"
#include "launch/backends/registry.h"
#include "launch/client/resume.h"
#include "launch/logs/log_client.h"
#include "launch/util/main_loop.h"
#include "proto/control.pb-c.h"
#include "rpc/oneof.h"

constexpr uint64_t RESPONSE_TIMEOUT_MS = 10000;

/* The same for a driver that can be replaced. Replacing one that was only slow does no harm. */
constexpr uint64_t TAKEOVER_TIMEOUT_MS = 3000;
constexpr int TAKEOVER_POLL_INTERVAL_MS = 50;

/* The age at which a status file no longer shows that its driver is alive. A driver rewrites the
 * file every second; the margin allows for the caching and clock skew of shared file systems. */
constexpr uint64_t STATUS_STALE_MS = 5 * 60 * 1000;

typedef struct control_request {
    Shoal__Command command;
    shoal_auth_client stream;
    json_t *status; /* The driver's reply, or nullptr. */
    shoal_error error;
} control_request;

static shoal_code on_authenticated(void *context, ProtobufCBinaryData proof, shoal_error *)
{
    control_request *self = context;
    self->command.proof = proof;
    shoal_auth_client_send(&self->stream, &SHOAL_FROM_OWNER(COMMAND, command, &self->command).base);
    if (self->command.verb == SHOAL__COMMAND__VERB__STOP) {
        /* The reply comes when the job has ended, which may take the whole grace period. */
        shoal_auth_client_set_timeout(&self->stream, 0);
    }
    return SHOAL_OK;
}

static shoal_code on_message(void *context, shoal_message *received, shoal_error *error)
{
    control_request *self = context;
    const Shoal__ToOwner *message = received->proto;
    if (message->message_case != SHOAL__TO_OWNER__MESSAGE_REPLY) {
        return shoal_fail(error, SHOAL_CANCELLED,
                          "protocol error: expected message 'reply', received '%s'",
                          shoal_envelope_get_field_name(&message->base));
    }
    json_decref(self->status);
    self->status = json_loads(message->reply->status, 0, nullptr);
    return SHOAL_OK;
}

static void on_end(void *context, const shoal_error *status)
{
    control_request *self = context;
    self->error = *status;
}

/* Runs `loop` until the stream ends, and leaves the result in `self`. */
static void run_request(control_request *self, const shoal_job_record *job, uv_loop_t *loop)
{
    static const shoal_auth_client_callbacks callbacks = {on_authenticated, on_message, on_end};
    const shoal_auth_client_options options = {
        .protocol = &shoal_owner_protocol,
        .address = job->driver_address,
        .secret = shoal_secret_from_text(job->secret),
        .encryption = job->encryption,
        .timeout_ms = shoal_resume_is_supported(job) ? TAKEOVER_TIMEOUT_MS : RESPONSE_TIMEOUT_MS,
        .callbacks = &callbacks,
        .context = self};
    if (shoal_auth_client_open(&self->stream, loop, &options, &self->error) == SHOAL_OK) {
        uv_run(loop, UV_RUN_DEFAULT);
    }
}

static bool is_on_this_host(const shoal_job_record *job)
{
    char host[sizeof job->host] = "";
    gethostname(host, sizeof host - 1);
    return strcmp(host, job->host) == 0;
}

/* Reads job.json again, since a new driver may have saved another address. */
static void reload_record(shoal_job_record *job)
{
    shoal_job_record current;
    if (shoal_job_record_load(job->directory, &current, nullptr) == SHOAL_OK &&
        strcmp(current.id, job->id) == 0) {
        *job = current;
    }
}

/* Sends one command to the driver of `job` and blocks until it replies. On success the caller
 * releases `*status`. */
static shoal_code send_command(const shoal_job_record *job, Shoal__Command__Verb verb,
                               uint32_t size, json_t **status, shoal_error *error)
{
    if (job->driver_address[0] == '\0') {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "job %s has no driver", job->id);
    }
    uv_loop_t loop;
    SHOAL_TRY(shoal_main_loop_open(&loop, error));
    control_request self = {.command = SHOAL__COMMAND__INIT};
    self.command.verb = verb;
    self.command.size = size;
    run_request(&self, job, &loop);
    shoal_main_loop_close(&loop);

    if (self.status != nullptr) {
        *status = self.status;
        return SHOAL_OK;
    }
    if (self.error.code == SHOAL_OK) {
        shoal_error_set(&self.error, SHOAL_UNAVAILABLE, "the driver's reply has no valid status");
    }
    if (!shoal_auth_client_is_authenticated(&self.stream)) {
        shoal_error_prefix(&self.error, "cannot reach the driver of job %s, launched on %s",
                           job->id, job->host);
    }
    return shoal_error_copy(error, &self.error);
}

/* Sets the state in `status` for a job whose driver failed with `rpc_error` and has written no
 * final status. */
static shoal_code infer_unresponsive_state(shoal_job_record *job, json_t *status,
                                           const shoal_error *rpc_error, shoal_error *error)
{
    const shoal_backend *backend = shoal_backend_find(job->backend);
    if (backend != nullptr && backend->query_status != nullptr && job->backend_job_id[0] != '\0') {
        SHOAL_TRY(backend->query_status(job, status, error));
        shoal_status_apply_driver_deadline(status);
        return SHOAL_OK;
    }

    /* The lock file shows whether the launcher is alive, but not every shared file system supports
     * locks across hosts, and a driver on a loopback address is unreachable from other hosts. In
     * those cases the age of the status file decides. */
    shoal_lock_state lock = shoal_job_record_get_lock_state(job);
    bool is_local = is_on_this_host(job);
    if (shoal_resume_infer_state(job, status, is_local && lock == SHOAL_LOCK_FREE)) {
        return SHOAL_OK;
    }
    bool is_fresh =
        (double)shoal_wall_ms() - shoal_status_get_number(status, "updated_ms") < STATUS_STALE_MS;
    bool is_alive =
        lock == SHOAL_LOCK_HELD || (is_fresh && (!is_local || lock == SHOAL_LOCK_UNKNOWN));
    if (!is_alive) {
        shoal_status_set_state(status, "lost", "the launcher died before the job had ended");
    } else if (job->driver_address[0] != '\0' && (is_local || !is_fresh)) {
        shoal_status_set_state(status, "unreachable", rpc_error->message);
    }
    return SHOAL_OK;
}

bool shoal_control_open_tunnel(shoal_job_record *job)
{
    const shoal_backend *backend = shoal_backend_find(job->backend);
    if (backend == nullptr || backend->connect == nullptr) {
        return false;
    }
    (void)backend->connect(job, nullptr); /* The backend's query_status reports the cause. */
    return true;
}

void shoal_control_release(shoal_job_record *job)
{
    const shoal_backend *backend = shoal_backend_find(job->backend);
    shoal_error error;
    if (backend != nullptr && backend->release != nullptr &&
        backend->release(job, &error) != SHOAL_OK) {
        shoal_log(SHOAL_LOG_WARNING, "job %s: %s", job->id, error.message);
    }
}

shoal_code shoal_control_get_status(shoal_job_record *job, json_t **status, shoal_error *error)
{
    json_t *saved = shoal_status_load(job);
    shoal_error rpc_error;
    if (shoal_resume_is_supported(job)) {
        reload_record(job);
    }
    if (!shoal_status_has_ended(saved)) {
        json_decref(saved);
        shoal_control_open_tunnel(job);
        if (send_command(job, SHOAL__COMMAND__VERB__STATUS, 0, status, &rpc_error) == SHOAL_OK) {
            return SHOAL_OK;
        }
        shoal_log_client_fetch_final_status(job);
        saved = shoal_status_load(job); /* The job may have ended since the first read. */
        if (saved == nullptr) {
            return shoal_fail_memory(error, "a job's status");
        }
        if (!shoal_status_has_ended(saved)) {
            shoal_code code = infer_unresponsive_state(job, saved, &rpc_error, error);
            if (code != SHOAL_OK) {
                json_decref(saved);
                return code;
            }
            if (shoal_status_has_ended(saved)) {
                shoal_status_clear_activity(saved);
            }
        }
    }
    *status = saved;
    return SHOAL_OK;
}

bool shoal_control_has_job_ended(shoal_job_record *job)
{
    json_t *status = nullptr;
    (void)shoal_control_get_status(job, &status, nullptr);
    bool has_ended = shoal_status_has_ended(status);
    json_decref(status);
    return has_ended;
}

shoal_code shoal_control_scale(shoal_job_record *job, uint32_t size, shoal_error *error)
{
    if (shoal_control_has_job_ended(job)) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION, "job %s has ended", job->id);
    }
    json_t *status = nullptr;
    shoal_code code = send_command(job, SHOAL__COMMAND__VERB__SCALE, size, &status, error);
    json_decref(status);
    return code;
}

/* Sets whether a driver replies and, if so, whether it is replaceable. Fails if the job has ended.
 */
static shoal_code probe_driver(shoal_job_record *job, bool *has_driver, bool *is_replaceable,
                               shoal_error *error)
{
    reload_record(job);
    json_t *status = nullptr;
    bool has_replied =
        send_command(job, SHOAL__COMMAND__VERB__STATUS, 0, &status, nullptr) == SHOAL_OK;
    if (!has_replied) {
        status = shoal_status_load(job);
    }
    *has_driver = has_replied;
    *is_replaceable = json_is_true(json_object_get(status, "replaceable"));
    shoal_code code = SHOAL_OK;
    if (shoal_status_has_ended(status)) {
        code = shoal_fail(error, SHOAL_FAILED_PRECONDITION, "it has ended (%s)",
                          shoal_status_get_string(status, "state"));
    }
    json_decref(status);
    return code;
}

static shoal_code check_driver_timeout(const shoal_job_record *job, shoal_error *error)
{
    json_t *status = shoal_status_load(job);
    shoal_code code = SHOAL_OK;
    if (shoal_resume_infer_state(job, status, true) && shoal_status_has_ended(status)) {
        code = shoal_fail(error, SHOAL_FAILED_PRECONDITION, "it has ended: %s",
                          shoal_status_get_string(status, "message"));
    }
    json_decref(status);
    return code;
}

shoal_code shoal_control_prepare_takeover(shoal_job_record *job, shoal_error *error)
{
    /* The holder of the lock may be another new driver that does not listen yet. */
    uint64_t deadline_ms = shoal_now_ms() + TAKEOVER_TIMEOUT_MS;
    for (;;) {
        bool has_driver;
        bool is_replaceable;
        SHOAL_TRY(probe_driver(job, &has_driver, &is_replaceable, error));
        if (has_driver && !is_replaceable) {
            return shoal_fail(error, SHOAL_ALREADY_EXISTS,
                              "it has a driver, on %s; 'shoal logs -f %s' shows its output",
                              job->host, job->id);
        }
        if (!shoal_resume_is_supported(job)) {
            return shoal_fail(
                error, SHOAL_FAILED_PRECONDITION,
                job->backend_job_id[0] != '\0'
                    ? "its cluster starts a new driver by itself"
                    : "it ends with its driver, since it is a local job or has --driver-timeout 0");
        }
        if (shoal_job_record_lock(job, nullptr) != SHOAL_ALREADY_EXISTS || has_driver ||
            shoal_now_ms() >= deadline_ms) {
            return check_driver_timeout(job, error);
        }
        poll(nullptr, 0, TAKEOVER_POLL_INTERVAL_MS);
    }
}

/* Takes over the job in order to stop it. The launcher exits its process if it fails, and has then
 * printed why, so it runs in a child. */
static shoal_code stop_with_new_driver(shoal_job_record *job, shoal_error *error)
{
    pid_t child = fork();
    if (child < 0) {
        return shoal_fail_errno(error, errno, "cannot stop job %s", job->id);
    }
    if (child == 0) {
        (void)shoal_job_record_lock(job, nullptr); /* A frozen driver holds it. */
        const shoal_launcher_options options = {.ready_fd = -1, .stops_job = true};
        int exit_status;
        if (shoal_resume_run(job, "", &options, &exit_status, error) != SHOAL_OK) {
            shoal_log(SHOAL_LOG_ERROR, "%s", error->message);
        }
        _exit(0);
    }
    TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
    return shoal_control_has_job_ended(job)
               ? SHOAL_OK
               : shoal_fail(
                     error, SHOAL_UNAVAILABLE,
                     "cannot stop job %s; without a driver its tasks stop after --driver-timeout",
                     job->id);
}

static shoal_code stop_job(shoal_job_record *job, shoal_error *error)
{
    json_t *status = nullptr;
    (void)shoal_control_get_status(job, &status, nullptr);
    bool has_ended = shoal_status_has_ended(status);
    bool can_take_over = shoal_resume_is_supported(job);
    bool is_driverless = shoal_status_has_state(status, "driverless");
    json_decref(status);
    if (has_ended) {
        return SHOAL_OK;
    }
    if (can_take_over && is_driverless) {
        return stop_with_new_driver(job, error);
    }
    status = nullptr;
    shoal_code code = send_command(job, SHOAL__COMMAND__VERB__STOP, 0, &status, error);
    json_decref(status);
    if (code == SHOAL_OK) {
        shoal_log_client_fetch_final_status(job);
    }
    if (code == SHOAL_OK || shoal_control_has_job_ended(job)) {
        return SHOAL_OK;
    }
    const shoal_backend *backend = shoal_backend_find(job->backend);
    if (backend != nullptr && backend->cancel != nullptr) {
        return backend->cancel(job, error);
    }
    return can_take_over ? stop_with_new_driver(job, error) : code;
}

shoal_code shoal_control_stop(shoal_job_record *job, shoal_error *error)
{
    SHOAL_TRY(stop_job(job, error));
    /* A process that still follows the job releases it after copying the logs. */
    if (shoal_job_record_get_lock_state(job) != SHOAL_LOCK_HELD) {
        shoal_control_release(job);
    }
    return SHOAL_OK;
}

/* The state of shoal_control_find_job(), which visits the jobs from oldest to newest. */
typedef struct job_search {
    const char *key;
    shoal_job_record *found;
    bool found_live;
} job_search;

static shoal_code match_job(void *context, shoal_job_record *job, shoal_error *error)
{
    job_search *self = context;
    if (self->key == nullptr) {
        *self->found = *job;
    }
    if (self->key == nullptr || strcmp(job->name, self->key) != 0) {
        return SHOAL_OK;
    }
    bool is_live = !shoal_control_has_job_ended(job);
    if (is_live && self->found_live) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "jobs %s and %s are both named '%s'; give the id", self->found->id,
                          job->id, self->key);
    }
    if (!self->found_live) {
        *self->found = *job;
        self->found_live = is_live;
    }
    return SHOAL_OK;
}

shoal_code shoal_control_find_job(const char *key, shoal_job_record *out, shoal_error *error)
{
    if (key != nullptr && shoal_job_record_load_by_id(key, out)) {
        return SHOAL_OK;
    }
    *out = (shoal_job_record){};
    SHOAL_TRY(shoal_job_record_for_each(match_job, &(job_search){.key = key, .found = out}, error));
    if (out->id[0] != '\0') {
        return SHOAL_OK;
    }
    if (key == nullptr) {
        return shoal_fail(error, SHOAL_NOT_FOUND, "you have no jobs");
    }
    shoal_code code = shoal_job_record_load(key, out, error);
    return code != SHOAL_NOT_FOUND
               ? code
               : shoal_fail(error, code, "there is no job '%s'; 'shoal list' shows yours", key);
}
