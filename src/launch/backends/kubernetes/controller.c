/* The controller alternates between a batch of API requests, which ends with a list of the agents'
 * Jobs and pods, and a reconciliation of that list with the driver, which plans the next batch. A
 * Job's name follows from its role and index, so a new driver needs no state but the list. */
#include "launch/backends/kubernetes/controller.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "launch/backends/container_pool.h"
#include "launch/backends/kubernetes/agent_jobs.h"
#include "launch/backends/kubernetes/diagnosis.h"
#include "launch/backends/kubernetes/object.h"
#include "launch/backends/kubernetes/state_secret.h"
#include "launch/launcher.h"

/* The interval between batches doubles while nothing changes. */
constexpr uint64_t POLL_INTERVAL_MS_MIN = 100;
constexpr uint64_t WAITING_POLL_INTERVAL_MS_MAX = 2000;
constexpr uint64_t IDLE_POLL_INTERVAL_MS_MAX = 30000;

/* After an agent disconnects, how long to wait for its pod's exit status before replacing it. */
constexpr uint64_t EXIT_STATUS_TIMEOUT_MS = 10000;

/* How long to keep trying to delete the agents of an ended job. */
constexpr uint64_t CLOSE_TIMEOUT_MS = 60000;

typedef struct pod_controller {
    shoal_backend backend;
    shoal_launch_context *launch;
    shoal_kubernetes_api api;
    shoal_state_secret store;
    shoal_kubernetes_job job;
    shoal_container_pool pools[SHOAL_ROLES_MAX];

    uv_timer_t timer;
    uv_work_t work;
    shoal_agent_batch batch; /* Belongs to the pool's thread while `is_batch_running`. */
    bool is_batch_running;
    uint64_t interval_ms;

    json_t *departures;   /* By the name of each pod whose agent has left: when to stop waiting. */
    json_t *deleted_uids; /* The keys are the Jobs whose end has already been reported. */
    shoal_error obstacle; /* Why an agent cannot start; SHOAL_OK if none is known. */
    char reported_obstacle[SHOAL_ERROR_BYTES_MAX];
    uint64_t close_deadline_ms; /* 0 while the job runs. */
    bool delays_logs;           /* The logs end only when the agents have been deleted. */
} pod_controller;

/* One agent, for the duration of a reconciliation. */
typedef struct listed_agent {
    shoal_container_pool *pool;
    json_t *job;
    const json_t *pod; /* May be nullptr. */
    const char *pod_name;
    bool has_joined;
} listed_agent;

static void on_timer(uv_timer_t *timer);

static void fail_job(const pod_controller *self, const shoal_error *cause)
{
    if (self->launch->driver != nullptr) {
        shoal_driver_service_fail(self->launch->driver, cause);
    }
}

/* ---- Reconciliation ---- */

static void report_exit(pod_controller *self, const listed_agent *agent, shoal_pod_problem problem,
                        const shoal_error *description)
{
    uint64_t now_ms = uv_now(self->launch->loop);
    shoal_error cause;
    shoal_error_set(&cause, SHOAL_ABORTED, "the pod %s %s", agent->pod_name, description->message);
    bool is_fatal =
        problem == SHOAL_POD_CANNOT_RUN ||
        (problem == SHOAL_POD_OUT_OF_MEMORY &&
         shoal_container_pool_record_memory_kill(agent->pool, now_ms)) ||
        (problem == SHOAL_POD_FAILED && shoal_container_pool_record_failure(agent->pool, now_ms));
    /* Logged even if it is fatal, since the job may already be failing with a secondary error. */
    if (problem == SHOAL_POD_OUT_OF_MEMORY || self->close_deadline_ms == 0) {
        shoal_launcher_log(self->launch,
                           problem == SHOAL_POD_DISRUPTED ? SHOAL_LOG_INFO : SHOAL_LOG_WARNING,
                           "%s", cause.message);
    }
    if (is_fatal) {
        fail_job(self, &cause);
    }
}

static void delete_agent(pod_controller *self, const listed_agent *agent, shoal_pod_problem problem,
                         const shoal_error *description)
{
    const char *uid = shoal_kubernetes_get_string(agent->job, "metadata.uid");
    if (problem > SHOAL_POD_DELAYED && json_object_get(self->deleted_uids, uid) == nullptr) {
        json_object_set_new(self->deleted_uids, uid, json_true());
        report_exit(self, agent, problem, description);
    }
    json_object_del(self->departures, agent->pod_name);
    json_array_append(self->batch.deletions, agent->job);
}

static void record_obstacle(pod_controller *self, const listed_agent *agent,
                            const shoal_error *description)
{
    if (self->obstacle.code == SHOAL_OK) {
        shoal_error_set(&self->obstacle, SHOAL_UNAVAILABLE, "a pod of %s %s",
                        agent->pool->role->name, description->message);
    }
}

/* Counts `agent` in its pool, or plans its deletion. Returns whether it is between the two: its
 * agent has left, and its pod has yet to report why. */
static bool reconcile_agent(pod_controller *self, const listed_agent *agent, const char *refusal)
{
    shoal_container_pool *pool = agent->pool;
    shoal_error description = {};
    shoal_pod_problem problem =
        shoal_kubernetes_diagnose_pod(agent->pod, pool->role->name, &description);
    bool has_ended = problem > SHOAL_POD_DELAYED || shoal_kubernetes_has_pod_exited(agent->pod) ||
                     shoal_kubernetes_find_condition(agent->job, "Failed", "True") != nullptr ||
                     shoal_kubernetes_find_condition(agent->job, "Complete", "True") != nullptr;
    if (agent->has_joined) {
        /* The agent may still be running on a node that Kubernetes considers lost. */
        if (problem == SHOAL_POD_DISRUPTED) {
            shoal_driver_service_withdraw_agent(self->launch->driver, agent->pod_name,
                                                "is in a pod that is being deleted");
        }
        pool->joined_count++;
        return false;
    }
    const json_t *departure = json_object_get(self->departures, agent->pod_name);
    if (!has_ended && uv_now(self->launch->loop) < (uint64_t)json_integer_value(departure)) {
        pool->starting_count++; /* Its index is about to be free for its replacement. */
        return true;
    }
    bool is_surplus = pool->starting_count >= pool->missing_count &&
                      (self->close_deadline_ms != 0 ||
                       !shoal_kubernetes_has_string(agent->pod, "status.phase", "Running"));
    if (has_ended || departure != nullptr || is_surplus) {
        delete_agent(self, agent, problem, &description);
        return false;
    }
    pool->starting_count++;
    if (agent->pod == nullptr && refusal[0] != '\0') {
        shoal_kubernetes_describe_refusal(refusal, &description);
    }
    if (description.code != SHOAL_OK) {
        record_obstacle(self, agent, &description);
    }
    return false;
}

/* Removes the deleted agents of the role from the list. Returns whether any awaits its status. */
static bool reconcile_role(pod_controller *self, size_t role_index)
{
    shoal_container_pool *pool = &self->pools[role_index];
    pool->starting_count = pool->joined_count = 0;
    bool awaits_status = false;
    for (uint32_t index = 0; index < shoal_role_config_count_tasks(pool->role); index++) {
        char name[SHOAL_KUBERNETES_NAME_BYTES];
        shoal_kubernetes_format_agent_name(self->job.config, role_index, index, name);
        const json_t *entry = json_object_get(self->batch.agents, name);
        if (entry == nullptr) {
            continue;
        }
        listed_agent agent = {.pool = pool,
                              .job = json_object_get(entry, "job"),
                              .pod = json_object_get(entry, "pod"),
                              .pod_name = shoal_kubernetes_get_string(entry, "pod.metadata.name")};
        agent.has_joined = self->launch->driver != nullptr && agent.pod != nullptr &&
                           shoal_driver_service_has_agent(self->launch->driver, agent.pod_name);
        size_t deletion_count = json_array_size(self->batch.deletions);
        awaits_status |=
            reconcile_agent(self, &agent, shoal_kubernetes_get_string(entry, "refusal"));
        if (json_array_size(self->batch.deletions) > deletion_count) {
            json_object_del(self->batch.agents, name);
        }
    }
    return awaits_status;
}

/* Plans Jobs for the role's missing slots, at the lowest free indexes. */
static void create_agents(pod_controller *self, size_t role_index)
{
    const shoal_container_pool *pool = &self->pools[role_index];
    uint32_t count =
        shoal_container_pools_count_to_request(self->pools, self->job.config->n_roles, pool);
    for (uint32_t index = 0; count > 0 && index < shoal_role_config_count_tasks(pool->role);
         index++) {
        char name[SHOAL_KUBERNETES_NAME_BYTES];
        shoal_kubernetes_format_agent_name(self->job.config, role_index, index, name);
        if (json_object_get(self->batch.agents, name) == nullptr) {
            json_array_append_new(self->batch.creations,
                                  shoal_kubernetes_build_agent(&self->job, role_index, index));
            count--;
        }
    }
}

static void report_obstacle(pod_controller *self)
{
    const char *message = self->obstacle.message;
    if (self->launch->driver != nullptr) {
        shoal_driver_service_set_message(self->launch->driver, message);
    }
    if (message[0] != '\0' && strcmp(message, self->reported_obstacle) != 0) {
        memcpy(self->reported_obstacle, message, sizeof self->reported_obstacle);
        shoal_launcher_log(self->launch, SHOAL_LOG_WARNING, "%s", message);
    }
}

/* Plans the next batch. Returns whether the job's agents are not yet as the driver needs them. */
static bool reconcile(pod_controller *self)
{
    self->obstacle = (shoal_error){};
    if (self->batch.error.code != SHOAL_OK) {
        shoal_error_set(&self->obstacle, SHOAL_UNAVAILABLE, "the driver cannot manage its pods: %s",
                        self->batch.error.message);
    }
    bool is_waiting = self->batch.agents == nullptr;
    size_t role_count = self->batch.agents != nullptr ? self->job.config->n_roles : 0;
    for (size_t i = 0; i < role_count; i++) {
        is_waiting |= reconcile_role(self, i) || self->pools[i].missing_count > 0;
    }
    for (size_t i = 0; i < role_count; i++) {
        create_agents(self, i);
    }
    if (self->batch.agents != nullptr && json_array_size(self->batch.deletions) == 0) {
        json_object_clear(self->deleted_uids);
    }
    report_obstacle(self);
    return is_waiting;
}

/* ---- Batches ---- */

static void run_batch(uv_work_t *work)
{
    pod_controller *self = work->data;
    shoal_agent_batch_run(&self->batch, &self->api, self->job.config->id);
}

static void on_batch_done(uv_work_t *work, int)
{
    pod_controller *self = work->data;
    bool is_waiting = reconcile(self);
    self->is_batch_running = false;
    bool has_changes =
        json_array_size(self->batch.deletions) + json_array_size(self->batch.creations) > 0;
    if (self->close_deadline_ms != 0 &&
        (!(is_waiting || has_changes) || uv_now(work->loop) >= self->close_deadline_ms)) {
        if (self->delays_logs) {
            shoal_launcher_finish_logs(self->launch);
        }
        uv_close((uv_handle_t *)&self->timer, nullptr);
        return;
    }
    bool is_urgent = has_changes && self->batch.error.code == SHOAL_OK;
    if (is_urgent) {
        self->interval_ms = POLL_INTERVAL_MS_MIN;
    }
    uv_timer_start(&self->timer, on_timer, is_urgent ? 0 : self->interval_ms, 0);
    self->interval_ms =
        shoal_min(2 * self->interval_ms, is_waiting || has_changes ? WAITING_POLL_INTERVAL_MS_MAX
                                                                   : IDLE_POLL_INTERVAL_MS_MAX);
}

static void on_timer(uv_timer_t *timer)
{
    pod_controller *self = timer->data;
    self->is_batch_running = true;
    uv_queue_work(timer->loop, &self->work, run_batch, on_batch_done);
}

static void schedule_batch(pod_controller *self)
{
    self->interval_ms = POLL_INTERVAL_MS_MIN;
    if (!self->is_batch_running) {
        uv_timer_start(&self->timer, on_timer, 0, 0);
    }
}

/* ---- Events from the driver ---- */

static void request_slots(void *state, const char *role, uint32_t count)
{
    pod_controller *self = state;
    shoal_container_pools_set_missing(self->pools, self->job.config->n_roles, role, count);
    schedule_batch(self);
}

static void on_agent_left(void *state, const char *name)
{
    pod_controller *self = state;
    uint64_t deadline_ms = uv_now(self->launch->loop) + EXIT_STATUS_TIMEOUT_MS;
    json_object_set_new(self->departures, name, json_integer((json_int_t)deadline_ms));
    schedule_batch(self);
}

static void close_controller(void *state, const shoal_job_result *result)
{
    pod_controller *self = state;
    self->store.loop = nullptr;
    self->close_deadline_ms = uv_now(self->launch->loop) + CLOSE_TIMEOUT_MS;
    if (result->error.code == SHOAL_DEADLINE_EXCEEDED && self->obstacle.code != SHOAL_OK) {
        shoal_launcher_log(self->launch, SHOAL_LOG_ERROR, "%s", self->obstacle.message);
    }
    for (size_t i = 0; i < self->job.config->n_roles; i++) {
        request_slots(self, self->pools[i].role->name, 0);
    }
    /* The pods of a failed job may yet report that they ran out of memory. */
    self->delays_logs = result->error.code != SHOAL_OK && result->error.code != SHOAL_CANCELLED;
    if (!self->delays_logs) {
        shoal_launcher_finish_logs(self->launch);
    }
}

static shoal_code open_controller(shoal_launch_context *launch, void **state, shoal_error *error)
{
    pod_controller *self = SHOAL_CONTAINER_OF(launch->backend, pod_controller, backend);
    self->launch = launch;
    self->store.loop = launch->loop;
    for (size_t i = 0; i < launch->config->n_roles; i++) {
        self->pools[i].role = launch->config->roles[i];
    }
    uv_timer_init(launch->loop, &self->timer);
    self->timer.data = self->work.data = self;
    schedule_batch(self);
    *state = self;
    if (self->store.base.term > 1 && launch->store == nullptr) {
        return shoal_fail(error, SHOAL_ABORTED,
                          "the driver's pod was lost, and the job has --driver-timeout 0");
    }
    return SHOAL_OK;
}

/* ---- The process ---- */

static shoal_code run_launcher(pod_controller *self, const char *secret, shoal_error *error)
{
    const shoal_job_config *config = self->job.config;
    SHOAL_TRY(shoal_state_secret_open(&self->store, &self->api, config, error));
    self->job.owner_uid = self->store.owner_uid;

    shoal_job_record job;
    shoal_job_record_init(&job, config->name, config->backend);
    snprintf(job.id, sizeof job.id, "%s", config->id);
    snprintf(job.secret, sizeof job.secret, "%s", secret);
    /* A restarted container keeps its volume, and a client must not read the old logs twice. */
    snprintf(job.directory, sizeof job.directory,
             SHOAL_KUBERNETES_SCRATCH_DIRECTORY "/term-%" PRIu64, self->store.base.term);

    char listen[SHOAL_HOST_PORT_TEXT_BYTES];
    self->backend = (shoal_backend){
        .name = "kubernetes",
        .slot_supply = SHOAL_SLOTS_MANAGED,
        .default_listen_address = shoal_host_port_format("", SHOAL_KUBERNETES_DRIVER_PORT, listen),
        .replaces_driver = true,
        .serves_logs = true,
        .log_service = {SHOAL_KUBERNETES_LOG_PORT, SHOAL_KUBERNETES_RETENTION_MS},
        .open = open_controller,
        .request_slots = request_slots,
        .on_agent_left = on_agent_left,
        .close = close_controller,
    };
    const shoal_launcher_options options = {
        .ready_fd = -1, .store = config->driver_timeout_ms > 0 ? &self->store.base : nullptr};
    shoal_launcher_run(config, &job, &self->backend, &options);
    if (self->launch == nullptr) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "the driver of job %s did not start", job.id);
    }
    const shoal_kubernetes_request request = {.method = "DELETE", .group = SHOAL_KUBERNETES_CORE};
    return shoal_kubernetes_api_call(&self->api, &request, error, "services/" SHOAL_KUBERNETES_NAME,
                                     config->id);
}

shoal_code shoal_kubernetes_run_driver(const shoal_kubernetes_bundle *bundle, shoal_error *error)
{
    pod_controller self = {.job = {.config = bundle->config,
                                   .pod_template = json_loads(bundle->pod_template, 0, nullptr)},
                           .batch = {.deletions = json_array(), .creations = json_array()},
                           .departures = json_object(),
                           .deleted_uids = json_object()};
    bool is_allocated = self.job.pod_template != nullptr && self.batch.deletions != nullptr &&
                        self.batch.creations != nullptr && self.departures != nullptr &&
                        self.deleted_uids != nullptr;
    shoal_code code = is_allocated ? shoal_kubernetes_api_open(&self.api, error)
                                   : shoal_fail_memory(error, "the Kubernetes backend");
    if (code == SHOAL_OK) {
        code = run_launcher(&self, bundle->secret, error);
    }
    free(self.store.base.previous_record);
    shoal_kubernetes_api_close(&self.api);
    shoal_agent_batch_free(&self.batch);
    json_decref(self.job.pod_template);
    json_decref(self.departures);
    json_decref(self.deleted_uids);
    return code;
}
