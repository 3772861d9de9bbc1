/* Requests one container for each slot that the driver lacks, and reports why containers exit.
 *
 * This process exchanges the following lines with dev.shoal.yarn.ApplicationMaster. ROLE is a
 * role's index, ID a container id, and REQUEST the text from shoal_yarn_format_request.
 *
 *     To the JVM
 *       request ROLE REQUEST           sets the role's outstanding container requests
 *       start ID                       starts an agent in the container
 *       release ID                     releases the container
 *       blacklist NODE                 requests no more containers on the node
 *       unblacklist NODE               reverses that
 *       poll                           polls more often, since a container's exit status is due
 *       store FILE                     stores the record in FILE, or without one discards it
 *       finish STATUS TEXT             unregisters the application
 *     From the JVM
 *       granted ID ROLE NODE           a container was allocated
 *       inherited ID ROLE NODE         an earlier attempt's container is still running
 *       start-failed ID REASON         its agent could not be started
 *       preempting ID                  it is about to be preempted
 *       ended ID STATUS DIAGNOSTICS    it has exited
 *       decommissioning NODE           the node is about to be removed
 *       node-count COUNT               the cluster's size has changed
 *       record RESULT TEXT             the reply to "store"
 *       finished                       the application is unregistered
 *       error TEXT, warning TEXT
 */
#include "launch/backends/yarn/application_master.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/hash_table.h"
#include "launch/backends/container_pool.h"
#include "launch/backends/yarn/container_jvm.h"
#include "launch/backends/yarn/failure_policy.h"
#include "launch/backends/yarn/record_store.h"
#include "launch/backends/yarn/resource_request.h"
#include "launch/launcher.h"

/* After an agent disconnects, how long to wait for its container's exit status before releasing
 * the container. */
constexpr uint64_t EXIT_STATUS_TIMEOUT_MS = 10000;

/* The same wait once the job has failed. */
constexpr uint64_t FINAL_EXIT_STATUS_TIMEOUT_MS = 5000;
constexpr uint64_t RECONCILE_INTERVAL_MS = 1000;

/* Values of Hadoop's ContainerExitStatus. */
enum {
    ABORTED = -100,
    DISKS_FAILED = -101,
    PREEMPTED = -102,
    OVER_VIRTUAL_MEMORY = -103,
    OVER_PHYSICAL_MEMORY = -104,
    KILLED_BY_RESOURCE_MANAGER = -106,
    KILLED_BY_NODE_SCHEDULER = -108,
};

/* What the JVM requests for one role. */
typedef struct role_request {
    uint32_t count; /* The count last sent to the JVM. */
    bool has_grant; /* A grant has since lowered the JVM's count. */
} role_request;

typedef enum container_state {
    CONTAINER_STARTING,
    CONTAINER_JOINED,
    CONTAINER_DISCONNECTED,
    CONTAINER_EXITED
} container_state;

typedef struct container {
    char id[128];
    char node[SHOAL_HOST_PORT_TEXT_BYTES];
    shoal_container_pool *pool;
    container_state state;
    bool is_withdrawn;
    uint64_t release_at_ms; /* Valid in CONTAINER_DISCONNECTED. */
    UT_hash_handle hh;
} container;

typedef struct application_master {
    shoal_launch_context *launch;
    shoal_jvm jvm;
    shoal_yarn_record_store *store; /* nullptr if the job ends with its driver. */
    uv_timer_t timer;
    shoal_container_pool pools[SHOAL_ROLES_MAX];
    role_request requests[SHOAL_ROLES_MAX];
    container *containers; /* Hash table by id of those that have not exited. */
    shoal_node_blacklist blacklist;
    shoal_error memory_kill; /* The latest kill for exceeding a memory limit. */

    const shoal_job_result *result; /* nullptr while the job runs. */
    uint64_t finish_deadline_ms;
    bool is_finishing;
    bool has_finished;
} application_master;

static void on_timer(uv_timer_t *timer);

/* Defers on_timer to the next loop iteration, since one driver event may change several counts. */
static void schedule_reconcile(application_master *self)
{
    uv_timer_start(&self->timer, on_timer, 0, RECONCILE_INTERVAL_MS);
}

static container *find_container(const application_master *self, const char *id)
{
    container *found;
    HASH_FIND_STR(self->containers, id, found);
    return found;
}

/* Updates the container's state and its role's counts. CONTAINER_EXITED frees the container. */
static void set_container_state(application_master *self, container *target, container_state state)
{
    target->pool->starting_count -= target->state == CONTAINER_STARTING;
    target->pool->joined_count -= target->state == CONTAINER_JOINED;
    target->pool->joined_count += state == CONTAINER_JOINED;
    target->state = state;
    if (state == CONTAINER_EXITED) {
        HASH_DEL(self->containers, target);
        free(target);
    }
    schedule_reconcile(self);
}

static void release_container(application_master *self, container *released)
{
    shoal_jvm_send_line(&self->jvm, "release %s", released->id);
    set_container_state(self, released, CONTAINER_EXITED);
}

static void fail_job(const application_master *self, const shoal_error *cause)
{
    if (self->launch->driver != nullptr) {
        shoal_driver_service_fail(self->launch->driver, cause);
    }
}

static uint32_t count_to_request(const application_master *self, const shoal_container_pool *pool)
{
    return shoal_container_pools_count_to_request(self->pools, self->launch->config->n_roles, pool);
}

/* ---- Shutdown ---- */

static void unregister_application(application_master *self)
{
    const shoal_job_result *result = self->result;
    bool has_succeeded = result->error.code == SHOAL_OK;
    bool is_stopped = result->error.code == SHOAL_CANCELLED;
    bool adds_memory_kill = !has_succeeded && self->memory_kill.code != SHOAL_OK &&
                            strcmp(self->memory_kill.message, result->error.message) != 0;
    self->is_finishing = true;
    shoal_jvm_send_line(&self->jvm, "finish %s " SHOAL_YARN_EXIT_PREFIX "%d%s%s%s%s",
                        has_succeeded ? "SUCCEEDED" : (is_stopped ? "KILLED" : "FAILED"),
                        result->exit_status, has_succeeded ? "" : ": ",
                        has_succeeded ? "" : result->error.message, adds_memory_kill ? "; " : "",
                        adds_memory_kill ? self->memory_kill.message : "");
}

static void on_closed(uv_handle_t *handle)
{
    application_master *self = handle->data;
    container *first = self->containers;
    HASH_CLEAR(hh, self->containers);
    for (container *entry = first, *next; entry != nullptr; entry = next) {
        next = entry->hh.next;
        free(entry);
    }
    shoal_node_blacklist_free(&self->blacklist);
    free(self);
}

/* If the JVM exits without unregistering, YARN may start another application attempt. This process
 * then exits without sending a final status, so that the client queries YARN. The agents wait for
 * the next driver. */
static void on_jvm_close(void *context)
{
    application_master *self = context;
    if (!self->has_finished) {
        _exit(EXIT_FAILURE);
    }
    shoal_launcher_finish_logs(self->launch);
    uv_close((uv_handle_t *)&self->timer, on_closed);
}

/* Releases expired containers, brings the JVM's requests up to date, and unregisters once the job
 * has ended. */
static void on_timer(uv_timer_t *timer)
{
    application_master *self = timer->data;
    if (self->is_finishing) {
        return;
    }
    uint64_t now_ms = uv_now(timer->loop);
    for (container *entry = self->containers, *next; entry != nullptr; entry = next) {
        next = entry->hh.next;
        if ((entry->state == CONTAINER_DISCONNECTED && now_ms >= entry->release_at_ms) ||
            (entry->state == CONTAINER_STARTING && self->result != nullptr)) {
            release_container(self, entry);
        }
    }
    shoal_node_blacklist_update(&self->blacklist, now_ms);
    for (size_t i = 0; i < self->launch->config->n_roles; i++) {
        shoal_container_pool *entry = &self->pools[i];
        uint32_t count = count_to_request(self, entry);
        if (count != self->requests[i].count || self->requests[i].has_grant) {
            self->requests[i] = (role_request){.count = count};
            char request[SHOAL_YARN_REQUEST_BYTES];
            shoal_jvm_send_line(&self->jvm, "request %zu %s", i,
                                shoal_yarn_format_request(entry->role, count, request));
        }
    }
    if (self->result != nullptr &&
        (self->containers == nullptr || now_ms >= self->finish_deadline_ms)) {
        unregister_application(self);
    }
}

/* ---- Events from YARN ---- */

/* Removes the ROLE token from `*rest`, and returns that role's pool. */
static shoal_container_pool *parse_pool(application_master *self, char **rest)
{
    return &self->pools[strtoul(shoal_jvm_next_token(rest), nullptr, 10) %
                        self->launch->config->n_roles];
}

/* Adds a starting container if `is_needed`. Otherwise releases it, and returns nullptr. */
static container *add_container(application_master *self, shoal_container_pool *pool,
                                const char *id, const char *node, bool is_needed)
{
    container *added = is_needed ? calloc(1, sizeof *added) : nullptr;
    if (added != nullptr) {
        snprintf(added->id, sizeof added->id, "%s", id);
        snprintf(added->node, sizeof added->node, "%s", node);
        added->pool = pool;
        HASH_ADD_STR(self->containers, id, added);
    }
    if (added == nullptr || HASH_ADD_FAILED(added)) {
        free(added);
        shoal_jvm_send_line(&self->jvm, "release %s", id);
        return nullptr;
    }
    pool->starting_count++;
    return added;
}

static void handle_grant(application_master *self, const char *id, char *rest)
{
    shoal_container_pool *pool = parse_pool(self, &rest);
    self->requests[pool - self->pools].has_grant = true;
    schedule_reconcile(self);
    if (add_container(self, pool, id, rest, count_to_request(self, pool) > 0) != nullptr) {
        shoal_jvm_send_line(&self->jvm, "start %s", id);
    }
}

/* An agent that is not in the record cannot be told of this driver, so its container is released.
 */
static void adopt_container(application_master *self, const char *id, char *rest)
{
    shoal_container_pool *pool = parse_pool(self, &rest);
    const shoal_driver_service *driver = self->launch->driver;
    container *adopted = add_container(
        self, pool, id, rest, driver != nullptr && shoal_driver_service_has_agent(driver, id));
    if (adopted != nullptr) {
        set_container_state(self, adopted, CONTAINER_JOINED);
    }
}

/* Withdraws the container's agent, which sends SIGTERM to its task. A server cannot migrate, so it
 * keeps running in case YARN does not reclaim the container after all. */
static void withdraw_container(const application_master *self, container *target,
                               const char *reason)
{
    if (target->state == CONTAINER_JOINED && !target->is_withdrawn && !target->pool->role->serve &&
        self->launch->driver != nullptr) {
        target->is_withdrawn = true;
        shoal_driver_service_withdraw_agent(self->launch->driver, target->id, reason);
    }
}

static bool is_driver_node(const char *node)
{
    const char *host = getenv("NM_HOST");
    const char *port = getenv("NM_PORT");
    char own_node[SHOAL_HOST_PORT_TEXT_BYTES];
    snprintf(own_node, sizeof own_node, "%s:%s", host != nullptr ? host : "",
             port != nullptr ? port : "");
    return strcmp(node, own_node) == 0;
}

/* Moves the tasks off `node`, and warns about the processes that cannot move. */
static void handle_decommissioning(application_master *self, const char *node)
{
    if (is_driver_node(node)) {
        shoal_launcher_log(
            self->launch, SHOAL_LOG_WARNING,
            "the driver's node %s is being decommissioned; %s when YARN removes it", node,
            self->store != nullptr ? "another driver takes over" : "the job restarts");
    }
    for (container *entry = self->containers, *next; entry != nullptr; entry = next) {
        next = entry->hh.next;
        if (strcmp(entry->node, node) != 0) {
            continue;
        }
        if (entry->state == CONTAINER_STARTING) {
            release_container(self, entry);
        } else if (entry->pool->role->serve) {
            shoal_launcher_log(self->launch, SHOAL_LOG_WARNING,
                               "the node %s of a %s server is being decommissioned; the job fails "
                               "when YARN removes it",
                               node, entry->pool->role->name);
        } else {
            withdraw_container(self, entry, "is on a node that is being decommissioned");
        }
    }
}

static void on_blacklist_change(void *context, const char *node, bool is_blacklisted)
{
    application_master *self = context;
    shoal_jvm_send_line(&self->jvm, "%s %s", is_blacklisted ? "blacklist" : "unblacklist", node);
    if (is_blacklisted) {
        shoal_launcher_log(self->launch, SHOAL_LOG_INFO,
                           "blacklisted the node %s, which failed to launch a container", node);
    }
}

static void record_memory_kill(application_master *self, const container *killed, bool is_virtual)
{
    const shoal_role_config *role = killed->pool->role;
    shoal_error_set(
        &self->memory_kill, SHOAL_RESOURCE_EXHAUSTED,
        "YARN killed %s of %s on %s for exceeding its limit of %s memory; raise --memory "
        "%s=%zuM%s",
        killed->id, role->name, killed->node, is_virtual ? "virtual" : "physical", role->name,
        shoal_yarn_get_memory_mib(role),
        is_virtual ? ", or the nodes' yarn.nodemanager.vmem-pmem-ratio" : "");
    uint64_t now_ms = uv_now(self->launch->loop);
    if (shoal_container_pool_record_memory_kill(killed->pool, now_ms)) {
        fail_job(self, &self->memory_kill);
    }
    /* Logged in any case, since the job may already be failing with a secondary error. */
    shoal_launcher_log(self->launch, SHOAL_LOG_WARNING, "%s", self->memory_kill.message);
}

static void record_failure(application_master *self, const container *failed, const char *reason)
{
    if (self->result != nullptr) {
        return;
    }
    const shoal_role_config *role = failed->pool->role;
    uint64_t now_ms = uv_now(self->launch->loop);
    bool is_counted = failed->state != CONTAINER_STARTING ||
                      shoal_node_blacklist_record_failure(&self->blacklist, failed->node, now_ms);
    if (!is_counted || !shoal_container_pool_record_failure(failed->pool, now_ms)) {
        shoal_launcher_log(self->launch, SHOAL_LOG_WARNING, "%s of %s on %s failed: %s", failed->id,
                           role->name, failed->node, reason);
        return;
    }
    shoal_error cause;
    shoal_error_set(&cause, SHOAL_ABORTED, "%u containers of %s have failed, the last on %s: %s",
                    failed->pool->failures.count, role->name, failed->node, reason);
    fail_job(self, &cause);
}

static void handle_container_exit(application_master *self, container *ended, char *rest)
{
    long status = strtol(shoal_jvm_next_token(&rest), nullptr, 10);
    const char *reason = "has ended";
    switch (status) {
    case 0:
        break;
    case PREEMPTED:
    case KILLED_BY_NODE_SCHEDULER:
    case ABORTED:
    case DISKS_FAILED:
    case KILLED_BY_RESOURCE_MANAGER:
        reason = status == PREEMPTED ? "was preempted" : "was reclaimed";
        shoal_launcher_log(self->launch, SHOAL_LOG_INFO, "%s of %s on %s %s: %s", ended->id,
                           ended->pool->role->name, ended->node, reason, rest);
        break;
    case OVER_VIRTUAL_MEMORY:
    case OVER_PHYSICAL_MEMORY:
        reason = "was killed for exceeding its memory limit";
        record_memory_kill(self, ended, status == OVER_VIRTUAL_MEMORY);
        break;
    case 128 + SIGKILL:
        record_failure(self, ended, "it got SIGKILL; if the kernel sent that, raise --memory");
        break;
    default:
        record_failure(self, ended, rest);
    }
    /* The agent may still be running on a node that YARN considers lost. */
    if (ended->state == CONTAINER_JOINED && self->launch->driver != nullptr) {
        shoal_driver_service_withdraw_agent(self->launch->driver, ended->id, reason);
    }
    set_container_state(self, ended, CONTAINER_EXITED);
}

static void handle_container_event(application_master *self, const char *verb, char *rest)
{
    const char *id = shoal_jvm_next_token(&rest);
    container *target = find_container(self, id);
    if (target == nullptr) {
        if (strcmp(verb, "granted") == 0) {
            handle_grant(self, id, rest);
        } else if (strcmp(verb, "inherited") == 0) {
            adopt_container(self, id, rest);
        }
    } else if (strcmp(verb, "preempting") == 0) {
        withdraw_container(self, target, "is about to be preempted");
    } else if (strcmp(verb, "ended") == 0) {
        handle_container_exit(self, target, rest);
    } else if (strcmp(verb, "start-failed") == 0) {
        record_failure(self, target, rest);
        release_container(self, target);
    }
}

static void on_line(void *context, const char *verb, char *rest)
{
    application_master *self = context;
    if (strcmp(verb, "finished") == 0) {
        self->has_finished = true;
    } else if (strcmp(verb, "record") == 0) {
        shoal_yarn_record_store_handle_reply(self->store, rest);
    } else if (strcmp(verb, "node-count") == 0) {
        self->blacklist.cluster_node_count = (uint32_t)strtoul(rest, nullptr, 10);
    } else if (strcmp(verb, "decommissioning") == 0) {
        handle_decommissioning(self, rest);
    } else if (strcmp(verb, "warning") == 0) {
        shoal_launcher_log(self->launch, SHOAL_LOG_WARNING, "%s", rest);
    } else if (strcmp(verb, "error") == 0) {
        shoal_error cause;
        shoal_error_set(&cause, SHOAL_FAILED_PRECONDITION, "YARN: %s", rest);
        fail_job(self, &cause);
    } else {
        handle_container_event(self, verb, rest);
    }
}

/* ---- Events from the driver ---- */

static void request_slots(void *state, const char *role, uint32_t count)
{
    application_master *self = state;
    shoal_container_pools_set_missing(self->pools, self->launch->config->n_roles, role, count);
    schedule_reconcile(self);
}

static void on_agent_joined(void *state, const char *name)
{
    application_master *self = state;
    container *joined = find_container(self, name);
    if (joined != nullptr && joined->state == CONTAINER_STARTING) {
        shoal_node_blacklist_record_success(&self->blacklist, joined->node);
        set_container_state(self, joined, CONTAINER_JOINED);
    }
}

static void on_agent_left(void *state, const char *name)
{
    application_master *self = state;
    container *left = find_container(self, name);
    if (left != nullptr) {
        left->release_at_ms = uv_now(self->launch->loop) + EXIT_STATUS_TIMEOUT_MS;
        set_container_state(self, left, CONTAINER_DISCONNECTED);
        shoal_jvm_send_line(&self->jvm, "poll");
    }
}

static void close_master(void *state, const shoal_job_result *result)
{
    application_master *self = state;
    self->result = result;
    bool has_failed = result->error.code != SHOAL_OK && result->error.code != SHOAL_CANCELLED;
    self->finish_deadline_ms =
        uv_now(self->launch->loop) + (has_failed ? FINAL_EXIT_STATUS_TIMEOUT_MS : 0);
    for (size_t i = 0; i < self->launch->config->n_roles; i++) {
        request_slots(self, self->pools[i].role->name, 0);
    }
}

/* ---- Startup ---- */

static void warn_if_restarted(const application_master *self)
{
    if (shoal_yarn_get_attempt() > 1 &&
        (self->store == nullptr || self->store->base.previous_record == nullptr)) {
        shoal_launcher_log(self->launch, SHOAL_LOG_WARNING,
                           "the driver's previous container was lost; restarting all tasks");
    }
}

static shoal_code start_jvm(application_master *self, shoal_error *error)
{
    const shoal_job_record *job = self->launch->job;
    const char *label = shoal_yarn_get_option(self->launch->config, "node-label");
    char path[PATH_MAX];
    shoal_string_list arguments = {};
    shoal_string_list_add(&arguments, job->driver_address);
    shoal_string_list_add(&arguments, job->log_service_address);
    shoal_string_list_add(&arguments, shoal_job_record_get_path(job, SHOAL_REPORT_FILE, path));
    shoal_string_list_add(&arguments, label != nullptr ? label : "");
    if (self->store != nullptr) {
        shoal_string_list_add(&arguments, shoal_job_record_get_path(job, SHOAL_EVENTS_FILE, path));
        shoal_string_list_add_format(&arguments, "%" PRIu64, self->store->stored_event_bytes);
    }
    shoal_code code = shoal_container_jvm_start(&self->jvm, self->launch->loop,
                                                self->launch->config, "master", &arguments, error);
    shoal_string_list_free(&arguments);
    return code;
}

/* Clients cannot find the log service until the JVM has registered. So a failure is written to
 * stderr, whose tail YARN includes in the application's diagnostics. */
static shoal_code open_master(shoal_launch_context *launch, void **state, shoal_error *error)
{
    application_master *self = malloc(sizeof *self);
    if (self == nullptr) {
        return shoal_fail_memory(error, "the YARN backend");
    }
    *self =
        (application_master){.launch = launch,
                             .jvm = {.on_line = on_line, .on_close = on_jvm_close, .context = self},
                             .blacklist = {.on_change = on_blacklist_change, .context = self}};
    for (size_t i = 0; i < launch->config->n_roles; i++) {
        self->pools[i].role = launch->config->roles[i];
    }
    if (launch->store != nullptr) {
        self->store = SHOAL_CONTAINER_OF(launch->store, shoal_yarn_record_store, base);
        self->store->jvm = &self->jvm;
    }
    if (start_jvm(self, error) != SHOAL_OK) {
        shoal_log(SHOAL_LOG_ERROR, "%s", error->message);
        _exit(EXIT_FAILURE);
    }
    uv_timer_init(launch->loop, &self->timer);
    self->timer.data = self;
    warn_if_restarted(self);
    *state = self;
    return SHOAL_OK;
}

const shoal_backend shoal_yarn_master_backend = {
    .name = "yarn",
    .slot_supply = SHOAL_SLOTS_MANAGED,
    .serves_logs = true,
    .replaces_driver = true,
    .open = open_master,
    .request_slots = request_slots,
    .on_agent_joined = on_agent_joined,
    .on_agent_left = on_agent_left,
    .close = close_master,
};
