/* shoal logs. */
#include <ctype.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "cli/option_parsers.h"
#include "launch/backends/registry.h"
#include "launch/client/control_client.h"
#include "launch/logs/line_merger.h"
#include "launch/logs/log_client.h"
#include "launch/logs/log_reader.h"

constexpr uint32_t PASSES_PER_STATUS = 5;

constexpr uint32_t ANY_ATTEMPT = UINT32_MAX;

typedef struct logs_settings {
    shoal_string_list tasks;
    uint32_t attempt;
    bool follow;
    shoal_line_merger merger;
} logs_settings;

/* Returns whether `selector` matches the task. It may be a role ("worker"), a role and an index
 * ("worker:2", also separated by - / . or a space), or a worker's index alone ("2"). */
static bool matches_task(const char *selector, const char *role, uint32_t index)
{
    size_t length = strlen(role);
    if (strcmp(selector, role) == 0) {
        return true;
    }
    if (strncmp(selector, role, length) == 0 && strchr(":-/. ", selector[length]) != nullptr) {
        selector += length + 1;
    } else if (strcmp(role, "worker") != 0) {
        return false;
    }
    uint32_t number;
    return shoal_option_parse_count(selector, &number, nullptr) == SHOAL_OK && number == index;
}

static bool is_selected(void *context, const shoal_log_stream_id *stream)
{
    const logs_settings *settings = context;
    if (stream->role[0] == '\0') {
        return settings->tasks.count == 0 && settings->attempt == ANY_ATTEMPT &&
               !settings->merger.no_prefix;
    }
    bool is_named = settings->tasks.count == 0;
    for (size_t i = 0; i < settings->tasks.count; i++) {
        is_named |= matches_task(settings->tasks.items[i], stream->role, stream->task_index);
    }
    return is_named && (settings->attempt == ANY_ATTEMPT || settings->attempt == stream->attempt);
}

static bool has_task(const json_t *status, const char *selector)
{
    size_t i;
    const json_t *role;
    json_array_foreach(json_object_get(status, "roles"), i, role)
    {
        for (uint32_t index = 0; index < shoal_status_get_number(role, "max"); index++) {
            if (matches_task(selector, shoal_status_get_string(role, "name"), index)) {
                return true;
            }
        }
    }
    return json_array_size(json_object_get(status, "roles")) == 0;
}

static bool has_attempt(const json_t *status, uint32_t attempt)
{
    size_t i;
    const json_t *task;
    json_array_foreach(json_object_get(status, "tasks"), i, task)
    {
        if (shoal_status_get_number(task, "attempt") >= attempt) {
            return true;
        }
    }
    return false;
}

static shoal_code check_filters(const logs_settings *settings, const json_t *status,
                                shoal_error *error)
{
    for (size_t i = 0; i < settings->tasks.count; i++) {
        if (!has_task(status, settings->tasks.items[i])) {
            return shoal_fail(error, SHOAL_NOT_FOUND,
                              "job %s has no task '%s'; write ROLE or ROLE:INDEX, as in worker:0",
                              shoal_status_get_string(status, "id"), settings->tasks.items[i]);
        }
    }
    if (settings->attempt != ANY_ATTEMPT && !settings->follow &&
        !has_attempt(status, settings->attempt)) {
        return shoal_fail(error, SHOAL_NOT_FOUND,
                          "no task of job %s has an attempt %u; attempts count from 0",
                          shoal_status_get_string(status, "id"), settings->attempt);
    }
    return SHOAL_OK;
}

static void print_output(void *context, const shoal_log_stream_id *stream, const char *data,
                         size_t size_bytes)
{
    logs_settings *settings = context;
    if (!is_selected(settings, stream)) {
        return;
    }
    /* Unless following, a stream is complete when the next one starts, so its unterminated last
     * line is emitted first. */
    if (!settings->follow && !shoal_line_merger_is_open(&settings->merger, stream)) {
        shoal_line_merger_flush(&settings->merger);
    }
    shoal_line_merger_add(&settings->merger, stream, data, size_bytes);
}

static void print_partial_lines(void *context, uint64_t now_ms)
{
    logs_settings *settings = context;
    shoal_line_merger_display_partial_lines(&settings->merger, now_ms);
}

static shoal_code print_log_files(shoal_job_record *job, logs_settings *settings,
                                  shoal_error *error)
{
    shoal_log_reader reader = {.job = job, .filter = is_selected, .context = settings};
    shoal_code code = SHOAL_OK;
    /* The launcher logs its last messages after it writes the final status, so one extra pass
     * follows the end of the job. */
    unsigned passes_left = settings->follow ? UINT32_MAX : 1;
    for (unsigned pass = 0; code == SHOAL_OK && passes_left > 0; pass++) {
        if (passes_left == UINT32_MAX && pass % PASSES_PER_STATUS == 0 &&
            shoal_control_has_job_ended(job)) {
            passes_left = 2;
        }
        poll(nullptr, 0, pass > 0 ? SHOAL_LOG_PASS_INTERVAL_MS : 0);
        code = shoal_log_reader_begin_pass(&reader, error);
        for (shoal_log_chunk chunk; shoal_log_reader_next(&reader, &chunk);) {
            print_output(settings, chunk.stream, chunk.data, chunk.size_bytes);
        }
        print_partial_lines(settings, shoal_now_ms());
        passes_left -= passes_left != UINT32_MAX;
    }
    shoal_log_reader_close(&reader);
    return code;
}

/* A driver behind a tunnel keeps its logs after the job has ended, but lacks those of earlier
 * drivers. So the copy in the job's directory is better, as long as a process keeps it current. */
static bool must_read_remotely(shoal_job_record *job, bool has_ended)
{
    bool is_remote = !has_ended;
    const shoal_backend *backend = shoal_backend_find(job->backend);
    if (backend != nullptr && backend->connect != nullptr) {
        is_remote = shoal_job_record_get_lock_state(job) != SHOAL_LOCK_HELD &&
                    shoal_control_open_tunnel(job);
    }
    return is_remote && job->log_service_address[0] != '\0';
}

static shoal_code print_logs(const char *key, logs_settings *settings, shoal_error *error)
{
    shoal_job_record job;
    json_t *status;
    SHOAL_TRY(shoal_string_list_check(&settings->tasks, error));
    SHOAL_TRY(shoal_control_find_job(key, &job, error));
    SHOAL_TRY(shoal_control_get_status(&job, &status, error));
    bool has_ended = shoal_status_has_ended(status);
    shoal_code code = check_filters(settings, status, error);
    json_decref(status);
    SHOAL_TRY(code);

    settings->follow &= !has_ended;
    if (must_read_remotely(&job, has_ended)) {
        shoal_log_client_options options = {.follow = settings->follow,
                                            .on_output = print_output,
                                            .on_tick = print_partial_lines,
                                            .context = settings};
        return shoal_log_client_read(&job, &options, error);
    }
    return print_log_files(&job, settings, error);
}

static int run_logs(const shoal_command *command, char **arguments)
{
    logs_settings settings = {
        .attempt = ANY_ATTEMPT,
        .merger = {.write = shoal_line_merger_write_blocking, .all_to_stdout = true}};
    size_t count = shoal_command_parse(command, arguments, &settings);
    shoal_string_list_add_all(&settings.tasks, arguments + 1, count > 0 ? count - 1 : 0);
    shoal_error error;
    shoal_code code = print_logs(arguments[0], &settings, &error);
    shoal_line_merger_flush(&settings.merger);
    shoal_string_list_free(&settings.tasks);
    return code == SHOAL_OK ? 0 : shoal_command_report_error(&error);
}

const shoal_command shoal_logs_command = {
    .name = "logs",
    .operands = "[JOB [TASK...]]",
    .operands_max = SIZE_MAX,
    .summary = "Show or follow a job's output",
    .description = "Prints what a job's tasks wrote to stdout and stderr, attempt by attempt, and "
                   "then Shoal's own messages. A TASK is ROLE or ROLE:INDEX.",
    .options =
        (const shoal_option[]){
            {"--follow", nullptr, shoal_option_parse_flag, offsetof(logs_settings, follow),
             "Keep printing until the job ends.", "-f"},
            {"--task", "TASK", shoal_option_parse_list, offsetof(logs_settings, tasks),
             "Only this task or role; the same as naming it after JOB.", nullptr},
            {"--attempt", "N", shoal_option_parse_count, offsetof(logs_settings, attempt),
             "Only this attempt, counting from 0.", nullptr},
            {"--no-prefix", nullptr, shoal_option_parse_flag,
             offsetof(logs_settings, merger.no_prefix),
             "Omit the tasks' names and Shoal's messages.", nullptr},
            {},
        },
    .examples =
        (const shoal_example[]){
            {"Follow one worker", "shoal logs -f train.py worker:2"},
            {"The output of its first attempt", "shoal logs train.py worker:2 --attempt 0"},
            {},
        },
    .run = run_logs,
};
