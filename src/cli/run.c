/* shoal run and shoal up. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/detach.h"
#include "cli/job_options.h"
#include "launch/client/attach.h"
#include "launch/client/control_client.h"
#include "launch/job/record_directory.h"
#include "launch/job/staging.h"
#include "launch/launcher.h"
#include "rpc/net/socket.h"

constexpr int POLL_INTERVAL_MS = 20;
constexpr int PROBE_TIMEOUT_MS = 2000;

/* Selects the job's secret. Agents that start before the driver need to have it in advance, so the
 * "hosts" backend accepts one. Every other job keeps its random secret, even if it is launched by a
 * task that has SHOAL_SECRET set. */
static shoal_code choose_secret(const shoal_job_settings *settings, shoal_job_record *job,
                                shoal_error *error)
{
    const char *path = settings->secret_file;
    if (path != nullptr) {
        bool is_missing = strcmp(path, "-") != 0 && access(path, F_OK) != 0;
        return is_missing ? shoal_secret_write_file(path, job->secret, error)
                          : shoal_secret_read_file(path, job->secret, error);
    }
    return strcmp(job->backend, "hosts") == 0 && getenv("SHOAL_SECRET") != nullptr
               ? shoal_secret_read_environment(job->secret, error)
               : SHOAL_OK;
}

/* Archives the files of an ended job in `directory`, so that the same --dir can be reused without
 * losing them. */
static shoal_code archive_previous_job(const char *directory, shoal_error *error)
{
    shoal_job_record previous;
    if (directory == nullptr || shoal_job_record_load(directory, &previous, nullptr) != SHOAL_OK) {
        return SHOAL_OK;
    }
    if (!shoal_control_has_job_ended(&previous)) {
        return shoal_fail(error, SHOAL_ALREADY_EXISTS, "job %s is still using %s", previous.id,
                          directory);
    }
    shoal_staging_remove(&previous);
    return shoal_job_record_archive(&previous, error);
}

static shoal_code create_job(shoal_job_settings *settings, shoal_job_record *job,
                             shoal_error *error)
{
    shoal_job_record_init(job, settings->config.name, settings->config.backend);
    settings->config.id = job->id;
    SHOAL_TRY(choose_secret(settings, job, error));
    signal(SIGXFSZ, SIG_IGN); /* A write past RLIMIT_FSIZE then fails as on a full disk. */
    if (settings->config.detach) {
        closefrom(STDERR_FILENO + 1); /* The job must not keep its caller's pipes open. */
    }
    SHOAL_TRY(archive_previous_job(settings->directory, error));
    SHOAL_TRY(shoal_job_record_create(job, settings->directory, error));
    shoal_status_reserve_space(job, shoal_job_config_count_tasks(&settings->config));
    return SHOAL_OK;
}

typedef struct launch_request {
    shoal_job_settings *settings;
    shoal_job_record *job;
} launch_request;

/* Runs the launcher, with a record if the job can outlive it. */
static shoal_code run_with_store(const launch_request *request, int ready_fd, int *exit_status,
                                 shoal_error *error)
{
    const shoal_job_config *config = &request->settings->config;
    shoal_launcher_options options = {.ready_fd = ready_fd};
    shoal_directory_store store;
    if (config->driver_timeout_ms > 0) {
        SHOAL_TRY(shoal_record_directory_create(request->job, config, error));
        SHOAL_TRY(shoal_record_directory_open_store(request->job, config, &store, error));
        options.store = &store.base;
    }
    *exit_status = shoal_launcher_run(config, request->job, request->settings->backend, &options);
    if (options.store != nullptr) {
        shoal_record_directory_retire(request->job, options.store);
        shoal_directory_store_close(&store);
    }
    return SHOAL_OK;
}

static int run_launcher(void *context, int ready_fd)
{
    const launch_request *request = context;
    shoal_job_settings *settings = request->settings;
    shoal_error error;
    int status;
    if (shoal_staging_create(&settings->config, request->job, settings->working_directory,
                             &error) != SHOAL_OK ||
        run_with_store(request, ready_fd, &status, &error) != SHOAL_OK) {
        shoal_status_save_failed(request->job, &error);
        status = shoal_command_report_error(&error);
    }
    shoal_staging_remove(request->job);
    return status;
}

/* Returns 0 once the driver listens, or else the exit status. */
static int launch_detached(shoal_job_settings *settings, shoal_job_record *job)
{
    shoal_error error;
    bool is_ready;
    if (shoal_detach_launcher(run_launcher, &(launch_request){settings, job}, &is_ready, &error) !=
        SHOAL_OK) {
        shoal_status_save_failed(job, &error);
        return shoal_command_report_error(&error);
    }
    if (!is_ready) {
        return SHOAL_EXIT_FAILURE;
    }
    shoal_job_record created = *job;
    return shoal_job_record_load(created.directory, job, &error) == SHOAL_OK
               ? 0
               : shoal_command_report_error(&error);
}

/* Submits the job to a backend whose driver runs on the cluster. Returns the exit status. */
static int submit_job(const shoal_job_settings *settings, shoal_job_record *job)
{
    int stop_signal = 0;
    shoal_error error;
    shoal_code code = settings->backend->submit(&settings->config, job, &stop_signal, &error);
    if (code == SHOAL_OK && stop_signal != 0) {
        /* The signal arrived too late to cancel the submission. */
        code = shoal_control_stop(job, &error);
        if (code == SHOAL_OK) {
            shoal_control_release(job);
            code = shoal_fail(&error, SHOAL_CANCELLED, "the job was stopped");
        }
    }
    if (code == SHOAL_CANCELLED) {
        stop_signal = stop_signal != 0 ? stop_signal : SIGTERM;
        shoal_log(SHOAL_LOG_INFO, "job %s: %s", job->id, error.message);
        shoal_status_save_stopped(job, stop_signal);
        return 128 + stop_signal;
    }
    if (code != SHOAL_OK || shoal_job_record_save(job, &error) != SHOAL_OK) {
        shoal_status_save_failed(job, &error);
        return shoal_command_report_error(&error);
    }
    if (!settings->config.detach) {
        return shoal_attach(&settings->config, job);
    }
    shoal_attach_in_background(&settings->config, job);
    return 0;
}

/* Prints what would be submitted. No job is created, so none is detached. */
static int print_submission(shoal_job_settings *settings, shoal_job_record *job)
{
    shoal_job_record_init(job, settings->config.name, settings->config.backend);
    settings->config.id = job->id;
    settings->config.detach = false;
    shoal_error error;
    return settings->backend->print_submission(&settings->config, job, &error) == SHOAL_OK
               ? 0
               : shoal_command_report_error(&error);
}

/* Returns the job's exit status or, for a detached job, 0 as soon as its driver listens. */
static int launch_job(const shoal_command *command, char **arguments, shoal_job_settings *settings,
                      shoal_job_record *job)
{
    size_t count = shoal_command_parse(command, arguments, settings);
    shoal_error error;
    if (shoal_job_settings_build_config(settings, arguments, count, &error) != SHOAL_OK) {
        return shoal_command_report_usage_error(command, "%s", error.message);
    }
    if (settings->backend->is_dry_run != nullptr &&
        settings->backend->is_dry_run(&settings->config)) {
        return print_submission(settings, job);
    }
    if (create_job(settings, job, &error) != SHOAL_OK) {
        return shoal_command_report_error(&error);
    }
    if (settings->backend->submit != nullptr) {
        return submit_job(settings, job);
    }
    return settings->config.detach ? launch_detached(settings, job)
                                   : run_launcher(&(launch_request){settings, job}, -1);
}

static int run_run(const shoal_command *command, char **arguments)
{
    shoal_job_settings settings;
    shoal_job_settings_init(&settings);
    shoal_job_record job;
    int status = launch_job(command, arguments, &settings, &job);
    if (status == 0 && settings.config.detach) {
        printf("%s\n", job.id);
    }
    shoal_job_settings_free(&settings);
    return status;
}

/* Probes whether the server at the address `text` is still starting. A server listens before its
 * engine has started, which may still fail. Once started, it answers the end of the probe's input
 * with its HTTP/2 settings, or by closing the connection. An unreachable server may be behind a
 * firewall, and counts as started. */
static bool is_starting(const char *text)
{
    shoal_address address;
    int fd;
    if (shoal_address_parse(text, &address, nullptr) != SHOAL_OK) {
        return false; /* A host name, which resolves only on the cluster. */
    }
    if (shoal_socket_connect(&address, &fd, nullptr) != SHOAL_OK) {
        return errno == ECONNREFUSED;
    }
    bool is_connected =
        poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, PROBE_TIMEOUT_MS) > 0;
    bool is_silent = is_connected && shutdown(fd, SHUT_WR) == 0 &&
                     poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, PROBE_TIMEOUT_MS) == 0;
    int socket_errno = shoal_socket_get_error(fd);
    close(fd);
    return is_silent || socket_errno == ECONNREFUSED || socket_errno == ECONNRESET;
}

static bool are_servers_ready(const json_t *status)
{
    bool are_ready = shoal_status_has_state(status, "running");
    const json_t *tasks = json_object_get(status, "tasks");
    for (size_t i = 0; are_ready && i < json_array_size(tasks); i++) {
        const json_t *task = json_array_get(tasks, i);
        are_ready = shoal_status_has_state(task, "running") &&
                    !is_starting(shoal_status_get_string(task, "address"));
    }
    return are_ready;
}

static int print_cluster(shoal_job_record *job)
{
    shoal_error error;
    json_t *status = nullptr;
    do {
        poll(nullptr, 0, status != nullptr ? POLL_INTERVAL_MS : 0);
        json_decref(status);
        if (shoal_control_get_status(job, &status, &error) != SHOAL_OK) {
            return shoal_command_report_error(&error);
        }
    } while (!shoal_status_has_ended(status) && !are_servers_ready(status));

    int exit_status = 0;
    if (shoal_status_has_ended(status)) {
        const char *tail =
            shoal_status_get_string(json_object_get(status, "first_failure"), "stderr");
        shoal_log(SHOAL_LOG_ERROR, "job %s ended before its servers were up: %s", job->id,
                  shoal_status_get_string(status, "message"));
        fputs(tail, stderr);
        exit_status = SHOAL_EXIT_FAILURE;
    } else {
        printf("{\"job\": \"%s\", \"cluster\": ", job->id);
        json_dumpf(json_object_get(status, "cluster"), stdout, 0);
        printf("}\n");
    }
    json_decref(status);
    return exit_status;
}

static int run_up(const shoal_command *command, char **arguments)
{
    shoal_job_settings settings;
    shoal_job_settings_init(&settings);
    settings.config.detach = true;
    shoal_job_record job;
    int status = launch_job(command, arguments, &settings, &job);
    shoal_job_settings_free(&settings);
    return status == 0 && settings.config.detach ? print_cluster(&job) : status;
}

const shoal_command shoal_run_command = {
    .name = "run",
    .operands = "-- PROGRAM [ARG...]",
    .operands_min = 1,
    .operands_max = SIZE_MAX,
    .takes_program = true,
    .summary = "Run a job and wait for it",
    .description = "Starts PROGRAM as a job's tasks, shows their output, and replaces those that "
                   "fail. Tasks get SHOAL_ROLE, SHOAL_TASK_INDEX, SHOAL_ATTEMPT, TF_CONFIG and "
                   "torchrun's variables.\n"
                   "Exits 0 on success, and otherwise with the status of the first task to fail.",
    .options = shoal_program_options,
    .shared_options = shoal_job_options,
    .examples =
        (const shoal_example[]){
            {"Four workers on this machine", "shoal run -n 4 -- python train.py"},
            {"Continue while at least two remain, and replace failed workers",
             "shoal run -n 2:4 -- python train.py"},
            {"TensorFlow with parameter servers",
             "shoal run --role chief=1 --serve worker=2 --serve ps=2 -- python fit.py"},
            {"On hosts where you start 'shoal agent'", "shoal run -n 8 --listen :7000 -- ./train"},
            {"On Slurm", "shoal run --on slurm -n 16 --gpus 1 --queue gpu -- python train.py"},
            {"On Kubernetes",
             "shoal run --on kubernetes --image trainer:1 -n 2:4 -- python train.py"},
            {},
        },
    .run = run_run,
};

const shoal_command shoal_up_command = {
    .name = "up",
    .summary = "Start servers, print their cluster and return",
    .description = "Starts a job of only TensorFlow servers, for a client that runs elsewhere. "
                   "Once they respond, prints {\"job\": ID, \"cluster\": {...}} and returns. The "
                   "servers admit you from this host, and run until 'shoal stop'.",
    .options = shoal_job_options,
    .examples =
        (const shoal_example[]){
            {"A cluster for a notebook", "shoal up --name lab --serve worker=2 --serve ps=1"},
            {},
        },
    .run = run_up,
};
