/* The part of the YARN backend that runs in the submitting process. A job consists of:
 *
 *     shoal run            submits the job with dev.shoal.yarn.Client, and then streams its logs
 *     shoal yarn-master    the ApplicationMaster: the driver, and a child JVM that talks to YARN
 *     shoal yarn-agent     an agent with one slot, in each other container
 *
 * The hidden commands are in cli/yarn.c, and the driver's part in application_master.c. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/text.h"
#include "launch/backends/yarn/application_master.h"
#include "launch/backends/yarn/bundle.h"
#include "launch/backends/yarn/client.h"
#include "launch/backends/yarn/jvm.h"
#include "launch/backends/yarn/resource_request.h"
#include "launch/job/job_status.h"

static shoal_code check_config(const shoal_job_config *config, shoal_error *error)
{
    SHOAL_TRY(shoal_yarn_check_options(config, error));
    return shoal_bundle_check(config, error);
}

/* Parses "LOG_SERVICE_ADDRESS DRIVER_PORT" into `job`. Returns whether the addresses changed. */
static bool parse_addresses(shoal_job_record *job, char **rest)
{
    const char *log_service_address = shoal_jvm_next_token(rest);
    uint16_t port = (uint16_t)strtoul(shoal_jvm_next_token(rest), nullptr, 10);
    shoal_host_port address;
    if (strcmp(log_service_address, job->log_service_address) == 0 ||
        shoal_host_port_parse(log_service_address, -1, &address, nullptr) != SHOAL_OK) {
        return false;
    }
    shoal_host_port_format(address.host, address.port, job->log_service_address);
    shoal_host_port_format(address.host, port, job->driver_address);
    return true;
}

/* ---- Submission ---- */

static bool on_submit_line(void *context, const char *verb, char *rest)
{
    shoal_job_record *job = context;
    if (strcmp(verb, "submitted") == 0) {
        /* Saved now, so that `shoal stop` can kill a job that is still queued. The caller saves the
         * record again and reports any error. */
        snprintf(job->backend_job_id, sizeof job->backend_job_id, "%s", rest);
        (void)shoal_job_record_save(job, nullptr);
        shoal_log(SHOAL_LOG_INFO, "job %s (%s) is %s", job->id, job->name, job->backend_job_id);
    } else if (strcmp(verb, "running") == 0 && parse_addresses(job, &rest)) {
        shoal_log(SHOAL_LOG_INFO, "the job report is at %s", rest);
        return true;
    }
    return false;
}

static shoal_code submit_bundle(const shoal_yarn_client *client, const shoal_job_config *config,
                                shoal_job_record *job, int *signal, shoal_error *error)
{
    char staging_directory[PATH_MAX];
    shoal_code code = shoal_bundle_pack(config, job, client->jar, staging_directory, error);
    if (code == SHOAL_OK) {
        shoal_string_list arguments = {};
        shoal_string_list_add(&arguments, "submit");
        shoal_string_list_add_format(&arguments, "upload-directory=%s", staging_directory);
        shoal_string_list_add_format(&arguments, "hadoop-class-path=%s", client->hadoop_class_path);
        shoal_yarn_add_submit_arguments(config, &arguments);
        if (config->driver_timeout_ms > 0) {
            shoal_string_list_add(&arguments, "keep-containers=true");
        }
        code = shoal_yarn_client_run(client, &arguments, on_submit_line, job, signal, error);
        shoal_string_list_free(&arguments);
    }
    shoal_bundle_remove(staging_directory);
    return code;
}

static shoal_code submit_job(const shoal_job_config *config, shoal_job_record *job, int *signal,
                             shoal_error *error)
{
    shoal_yarn_client client;
    shoal_code code = shoal_yarn_client_open(&client, error);
    if (code == SHOAL_OK) {
        code = submit_bundle(&client, config, job, signal, error);
    }
    shoal_yarn_client_close(&client);
    return code;
}

/* ---- ResourceManager queries ---- */

typedef struct status_query {
    shoal_job_record *job;
    json_t *status; /* May be nullptr, which Jansson ignores. */
} status_query;

/* Parses "FINAL_STATUS DIAGNOSTICS" and saves the final status. If YARN terminated the application,
 * the diagnostics contain no exit status. */
static void handle_application_end(const status_query *self, char *rest)
{
    const char *final_status = shoal_jvm_next_token(&rest);
    bool is_stopped = strcmp(final_status, "KILLED") == 0;
    bool has_succeeded = strcmp(final_status, "SUCCEEDED") == 0;
    long exit_status = is_stopped ? 128 + SIGTERM : !has_succeeded;
    if (shoal_starts_with(rest, SHOAL_YARN_EXIT_PREFIX)) {
        exit_status = strtol(rest + strlen(SHOAL_YARN_EXIT_PREFIX), &rest, 10);
        rest += strspn(rest, ": ");
    }
    const char *state = has_succeeded ? "succeeded" : is_stopped ? "stopped" : "failed";
    shoal_status_set_state(self->status, state, rest);
    json_object_set_new(self->status, "exit_status", json_integer(exit_status));
    json_object_set_new(self->status, "updated_ms", json_integer((json_int_t)shoal_wall_ms()));
    shoal_status_save_final(self->job, self->status);
}

static bool on_query_line(void *context, const char *verb, char *rest)
{
    const status_query *self = context;
    if (strcmp(verb, "ended") == 0) {
        handle_application_end(self, rest);
    } else if (strcmp(verb, "pending") == 0) {
        shoal_status_set_state(self->status, "pending", rest);
    } else if (strcmp(verb, "not-found") == 0) {
        /* This state is not saved, since HADOOP_CONF_DIR may now refer to another cluster. */
        shoal_status_set_state(self->status, "lost", "YARN has no record of the application");
    } else if (strcmp(verb, "running") != 0) {
        return false;
    } else if (parse_addresses(self->job, &rest)) {
        (void)shoal_job_record_save(self->job, nullptr);
        shoal_status_set_state(self->status, "pending", "the driver has just started");
    } else {
        shoal_status_set_state(self->status, "unreachable",
                               "YARN runs the application, but its driver does not respond");
    }
    return true;
}

static shoal_code run_client_command(const char *verb, shoal_job_record *job, json_t *status,
                                     shoal_error *error)
{
    shoal_string_list arguments = {};
    shoal_string_list_add(&arguments, verb);
    shoal_string_list_add(&arguments, job->backend_job_id);
    shoal_yarn_client client;
    shoal_code code = shoal_yarn_client_open(&client, error);
    if (code == SHOAL_OK) {
        status_query query = {job, status};
        code = shoal_yarn_client_run(&client, &arguments, on_query_line, &query, nullptr, error);
    }
    shoal_yarn_client_close(&client);
    shoal_string_list_free(&arguments);
    return code;
}

static shoal_code query_status(shoal_job_record *job, json_t *status, shoal_error *error)
{
    shoal_code code = run_client_command("status", job, status, error);
    if (code != SHOAL_OK) {
        shoal_error_prefix(error, "the driver of job %s does not respond", job->id);
    }
    return code;
}

static shoal_code cancel_job(const shoal_job_record *job, shoal_error *error)
{
    if (job->backend_job_id[0] == '\0') {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "job %s is still being submitted", job->id);
    }
    shoal_job_record job_copy = *job;
    return run_client_command("kill", &job_copy, nullptr, error);
}

const shoal_backend shoal_yarn_backend = {
    .name = "yarn",
    .slot_supply = SHOAL_SLOTS_MANAGED,
    .default_memory_bytes = SHOAL_GIB,
    .check = check_config,
    .submit = submit_job,
    .query_status = query_status,
    .cancel = cancel_job,
};
