/* shoal status and shoal list. */
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/option_parsers.h"
#include "cli/table.h"
#include "driver/service/service.h"
#include "launch/client/control_client.h"

constexpr int WATCH_INTERVAL_MS = 1000;

typedef struct status_settings {
    bool json;
    bool watch;
} status_settings;

static const char *format_elapsed(const json_t *status, char text[SHOAL_QUANTITY_TEXT_BYTES])
{
    double end_ms = shoal_status_has_ended(status) ? shoal_status_get_number(status, "updated_ms")
                                                   : (double)shoal_wall_ms();
    return shoal_format_duration(end_ms - shoal_status_get_number(status, "started_ms"), text);
}

static void print_heading(const json_t *status)
{
    char text[SHOAL_QUANTITY_TEXT_BYTES];
    bool has_ended = shoal_status_has_ended(status);
    printf("job %s (%s) on %s: ", shoal_status_get_string(status, "id"),
           shoal_status_get_string(status, "name"), shoal_status_get_string(status, "back_end"));
    shoal_print_state(shoal_status_get_string(status, "state"));
    printf(" %s %s", has_ended ? "after" : "for", format_elapsed(status, text));
    if (shoal_status_get_number(status, "exit_status") != 0) {
        printf(", exit status %.0f", shoal_status_get_number(status, "exit_status"));
    }
    putchar('\n');
    if (*shoal_status_get_string(status, "message") != '\0') {
        puts(shoal_status_get_string(status, "message"));
    }

    if (json_object_get(status, "epoch") != nullptr) {
        printf("view %.0f", shoal_status_get_number(status, "epoch"));
        if (!has_ended) {
            double rate = shoal_status_get_number(status, "calls_per_s");
            printf(", size %.0f, %.*f collectives/s, %s/s", shoal_status_get_number(status, "size"),
                   rate < 1 ? 2 : 1, rate,
                   shoal_format_size(shoal_status_get_number(status, "bytes_per_s"), text));
        }
        putchar('\n');
    }
}

static void print_names(const char *label, const json_t *names)
{
    for (size_t i = 0; i < json_array_size(names); i++) {
        printf("%s%s%s", i == 0 ? label : ", ", json_string_value(json_array_get(names, i)),
               i + 1 == json_array_size(names) ? "\n" : "");
    }
}

static void print_bottlenecks(const json_t *status)
{
    print_names("the others wait for ", json_object_get(status, "waiting_for"));
    print_names("slowest over the whole run: ", json_object_get(status, "slowest"));
    size_t i;
    const json_t *item;
    json_array_foreach(json_object_get(status, "roles"), i, item)
    {
        double assigned_count = shoal_status_get_number(item, "placed");
        double desired_count = shoal_status_get_number(item, "wanted");
        if (assigned_count < desired_count && !shoal_status_has_ended(status)) {
            printf("%s has %.0f of %.0f slots\n", shoal_status_get_string(item, "name"),
                   assigned_count, desired_count);
        }
        double spare_count = shoal_status_get_number(item, "spares");
        if (spare_count > 0 && !shoal_status_has_ended(status)) {
            printf("spares: %.0f of %.0f ready\n", shoal_status_get_number(item, "spares_ready"),
                   spare_count);
        }
    }
}

static void print_degraded_shards(const json_t *status)
{
    size_t i;
    const json_t *shard;
    json_array_foreach(json_object_get(status, "shards"), i, shard)
    {
        const json_t *copies = json_object_get(shard, "copies");
        size_t count = json_array_size(copies);
        if (!json_is_true(json_object_get(shard, "replicated")) && count > 0 &&
            !shoal_status_has_ended(status)) {
            printf("the shard of ps %zu has %zu %s, and is served by ps %.0f\n", i, count,
                   count == 1 ? "copy" : "copies", json_number_value(json_array_get(copies, 0)));
        }
    }
}

static void add_number(shoal_string_list *cells, const json_t *object, const char *key)
{
    const json_t *number = json_object_get(object, key);
    if (number != nullptr) {
        shoal_string_list_add_format(cells, "%.0f", json_number_value(number));
    } else {
        shoal_string_list_add(cells, "");
    }
}

static shoal_code print_tasks(const json_t *tasks, shoal_error *error)
{
    static char *const headings[] = {"TASK", "STATE",       "HOST", "GPUS",   "PID", "ATTEMPT",
                                     "RANK", "COLLECTIVES", "DATA", "WAITED", "EXIT"};
    shoal_string_list cells = {};
    shoal_string_list_add_all(&cells, headings, SHOAL_COUNT_OF(headings));
    size_t i;
    const json_t *task;
    json_array_foreach(tasks, i, task)
    {
        char text[SHOAL_QUANTITY_TEXT_BYTES];
        bool has_counters = json_object_get(task, "calls") != nullptr;
        shoal_string_list_add_format(&cells, "%s %.0f", shoal_status_get_string(task, "role"),
                                     shoal_status_get_number(task, "index"));
        shoal_string_list_add(&cells, shoal_status_get_string(task, "state"));
        shoal_string_list_add(&cells, shoal_status_get_string(task, "host"));
        shoal_string_list_add(&cells, shoal_status_get_string(task, "gpus"));
        add_number(&cells, task, "pid");
        add_number(&cells, task, "attempt");
        if (json_is_true(json_object_get(task, "spare"))) {
            shoal_string_list_add(&cells, "spare");
        } else {
            add_number(&cells, task, "rank");
        }
        add_number(&cells, task, "calls");
        shoal_string_list_add(
            &cells,
            has_counters ? shoal_format_size(shoal_status_get_number(task, "bytes"), text) : "");
        shoal_string_list_add(
            &cells, has_counters
                        ? shoal_format_duration(shoal_status_get_number(task, "waited_ms"), text)
                        : "");
        add_number(&cells, task, "exit_status");
    }
    shoal_code code = shoal_table_print(&cells, SHOAL_COUNT_OF(headings), 1, error);
    shoal_string_list_free(&cells);
    return code;
}

static void print_failure(const json_t *failure)
{
    printf("\nfirst failure: %s\n", shoal_status_get_string(failure, "summary"));
    for (const char *line = shoal_status_get_string(failure, "stderr"); *line != '\0';) {
        int length = (int)strcspn(line, "\n");
        printf("  | %.*s\n", length, line);
        line += length + (line[length] == '\n');
    }
}

static shoal_code print_status(const shoal_job_record *job, const json_t *status,
                               shoal_error *error)
{
    print_heading(status);
    print_bottlenecks(status);
    print_degraded_shards(status);
    const json_t *tasks = json_object_get(status, "tasks");
    if (json_array_size(tasks) > 0) {
        putchar('\n');
        SHOAL_TRY(print_tasks(tasks, error));
    }
    if (json_object_get(status, "first_failure") != nullptr) {
        print_failure(json_object_get(status, "first_failure"));
    }
    printf("\nfiles: %s\n", job->directory);
    if (job->backend_job_id[0] != '\0') {
        printf("on the cluster: %s\n", job->backend_job_id);
    }
    char report[PATH_MAX];
    if (access(shoal_job_record_get_path(job, SHOAL_REPORT_FILE, report), R_OK) == 0) {
        printf("report: %s\n", report);
    }
    return SHOAL_OK;
}

static void print_json(const json_t *document, bool on_one_line)
{
    json_dumpf(document, stdout, JSON_REAL_PRECISION(6) | (on_one_line ? 0 : JSON_INDENT(2)));
    putchar('\n');
}

static shoal_code show_status(const char *key, const status_settings *settings, shoal_error *error)
{
    shoal_job_record job;
    SHOAL_TRY(shoal_control_find_job(key, &job, error));
    for (;;) {
        json_t *status;
        SHOAL_TRY(shoal_control_get_status(&job, &status, error));
        shoal_code code = SHOAL_OK;
        if (settings->json) {
            json_object_set_new(status, "directory", json_string(job.directory));
            print_json(status, settings->watch);
        } else {
            if (settings->watch) {
                fputs(isatty(STDOUT_FILENO) ? "\033[H\033[J" : "\n", stdout);
            }
            code = print_status(&job, status, error);
        }
        bool is_last = code != SHOAL_OK || !settings->watch || shoal_status_has_ended(status);
        json_decref(status);
        if (is_last) {
            return code;
        }
        fflush(stdout);
        poll(nullptr, 0, WATCH_INTERVAL_MS);
    }
}

static int run_status(const shoal_command *command, char **arguments)
{
    status_settings settings = {};
    shoal_command_parse(command, arguments, &settings);
    shoal_error error;
    return show_status(arguments[0], &settings, &error) == SHOAL_OK
               ? 0
               : shoal_command_report_error(&error);
}

/* Appends the job's status to the JSON array `context`, without the per-task fields. */
static shoal_code append_summary(void *context, shoal_job_record *job, shoal_error *error)
{
    json_t *status;
    if (shoal_control_get_status(job, &status, error) != SHOAL_OK) {
        /* An unreachable cluster must not prevent listing the other jobs. */
        status = shoal_status_new_unreachable(job, error);
    }
    json_int_t task_count = (json_int_t)json_array_size(json_object_get(status, "tasks"));
    json_object_del(status, "tasks");
    json_object_del(status, "cluster");
    json_object_set_new(status, "task_count", json_integer(task_count));
    json_object_set_new(status, "directory", json_string(job->directory));
    return json_array_append_new(context, status) == 0
               ? SHOAL_OK
               : shoal_fail_memory(error, "the list of jobs");
}

static shoal_code print_jobs(const json_t *jobs, shoal_error *error)
{
    static char *const headings[] = {"JOB", "NAME", "STATE", "ON", "TASKS", "STARTED", "TIME"};
    shoal_string_list cells = {};
    shoal_string_list_add_all(&cells, headings, SHOAL_COUNT_OF(headings));
    size_t i;
    const json_t *status;
    json_array_foreach(jobs, i, status)
    {
        const char *const keys[] = {"id", "name", "state", "back_end"};
        for (size_t k = 0; k < SHOAL_COUNT_OF(keys); k++) {
            shoal_string_list_add(&cells, shoal_status_get_string(status, keys[k]));
        }
        add_number(&cells, status, "task_count");

        char text[SHOAL_QUANTITY_TEXT_BYTES] = "";
        time_t started = (time_t)(shoal_status_get_number(status, "started_ms") / 1e3);
        struct tm local = {};
        localtime_r(&started, &local);
        strftime(text, sizeof text, "%F %R", &local);
        shoal_string_list_add(&cells, text);
        shoal_string_list_add(&cells, format_elapsed(status, text));
    }
    shoal_code code = shoal_table_print(&cells, SHOAL_COUNT_OF(headings), 2, error);
    shoal_string_list_free(&cells);
    return code;
}

static int run_list(const shoal_command *command, char **arguments)
{
    status_settings settings = {};
    shoal_command_parse(command, arguments, &settings);
    shoal_error error;
    json_t *jobs = json_array();
    shoal_code code = shoal_job_record_for_each(append_summary, jobs, &error);
    if (code == SHOAL_OK && settings.json) {
        print_json(jobs, false);
    } else if (code == SHOAL_OK && json_array_size(jobs) > 0) {
        code = print_jobs(jobs, &error);
    } else if (code == SHOAL_OK) {
        fputs("shoal: you have no jobs\n", stderr);
    }
    json_decref(jobs);
    return code == SHOAL_OK ? 0 : shoal_command_report_error(&error);
}

const shoal_command shoal_status_command = {
    .name = "status",
    .operands = "[JOB]",
    .operands_max = 1,
    .summary = "Show what a job is doing, or how it ended",
    .description = "Shows each task's state, host, attempt and rank, the group's view and "
                   "throughput, the stragglers, and the first failure. JOB is an id, a "
                   "name or a directory; by default the latest job.",
    .options =
        (const shoal_option[]){
            {"--watch", nullptr, shoal_option_parse_flag, offsetof(status_settings, watch),
             "Refresh every second, until the job ends.", "-w"},
            {"--json", nullptr, shoal_option_parse_flag, offsetof(status_settings, json),
             "Print JSON; with --watch, one document per line.", nullptr},
            {},
        },
    .examples =
        (const shoal_example[]){
            {"Monitor a job", "shoal status --watch train.py"},
            {"Find its stragglers", "shoal status --json train.py | jq .waiting_for"},
            {},
        },
    .run = run_status,
};

const shoal_command shoal_list_command = {
    .name = "list",
    .summary = "List your jobs",
    .description =
        "Lists your jobs on every backend, oldest first. 'shoal prune' removes old ones.",
    .options =
        (const shoal_option[]){
            {"--json", nullptr, shoal_option_parse_flag, offsetof(status_settings, json),
             "Print JSON.", nullptr},
            {},
        },
    .examples = (const shoal_example[]){{"The last five", "shoal list | tail -n 5"}, {}},
    .run = run_list,
};
