#include "launch/job/job_status.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "driver/monitor/event_writer.h"

/* The space reserved for the final status. The fixed part holds two failures with their stderr. */
constexpr size_t RESERVE_FIXED_BYTES = 16 * SHOAL_KIB;
constexpr size_t RESERVE_BYTES_PER_TASK = 512;

static const char DEADLINE_KEY[] = "driver_deadline_ms";

static const struct {
    const char *state;
    const char *file;
} markers[] = {
    {"succeeded", SHOAL_SUCCEEDED_MARKER_FILE},
    {"failed", SHOAL_FAILED_MARKER_FILE},
    {"stopped", SHOAL_STOPPED_MARKER_FILE},
};

const char *shoal_status_get_string(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text != nullptr ? text : "";
}

double shoal_status_get_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

bool shoal_status_has_state(const json_t *status, const char *state)
{
    return strcmp(shoal_status_get_string(status, "state"), state) == 0;
}

bool shoal_status_has_ended(const json_t *status)
{
    return shoal_status_has_state(status, "succeeded") ||
           shoal_status_has_state(status, "failed") || shoal_status_has_state(status, "stopped") ||
           shoal_status_has_state(status, "lost");
}

static json_t *load_status_file(const shoal_job_record *job)
{
    char path[PATH_MAX];
    json_t *status =
        json_load_file(shoal_job_record_get_path(job, SHOAL_STATUS_FILE, path), 0, nullptr);
    if (json_is_object(status)) {
        return status;
    }
    json_decref(status);
    return json_pack("{s:i, s:s, s:s, s:s, s:s, s:I, s:I, s:[], s:[]}", "version", 1, "id", job->id,
                     "name", job->name, "back_end", job->backend, "state", "pending", "started_ms",
                     (json_int_t)job->started_ms, "updated_ms", (json_int_t)job->started_ms,
                     "roles", "tasks");
}

/* If the job left a marker, changes the outdated `status` to show the marker's state. */
static void apply_marker(const shoal_job_record *job, json_t *status)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(markers); i++) {
        char path[PATH_MAX];
        struct stat marker;
        if (stat(shoal_job_record_get_path(job, markers[i].file, path), &marker) != 0) {
            continue;
        }
        shoal_status_set_state(status, markers[i].state, "the final status could not be written");
        json_object_set_new(
            status, "updated_ms",
            json_integer(marker.st_ctim.tv_sec * 1000 + marker.st_ctim.tv_nsec / 1'000'000));
        json_object_set_new(status, "tasks", json_array());
        shoal_status_clear_activity(status);
        if (shoal_status_has_state(status, "succeeded")) {
            json_object_set_new(status, "exit_status", json_integer(0));
        }
    }
}

json_t *shoal_status_load(const shoal_job_record *job)
{
    json_t *status = load_status_file(job);
    if (!shoal_status_has_ended(status)) {
        apply_marker(job, status);
    }
    return status;
}

void shoal_status_set_state(json_t *status, const char *state, const char *message)
{
    json_object_set_new(status, "state", json_string(state));
    json_object_set_new(status, "message", json_string(message));
}

json_t *shoal_status_new_unreachable(const shoal_job_record *job, const shoal_error *cause)
{
    json_t *status = shoal_status_load(job);
    shoal_status_set_state(status, "unreachable", cause->message);
    return status;
}

static void clear_rates(json_t *status)
{
    json_object_set_new(status, "waiting_for", json_array());
    json_object_set_new(status, "calls_per_s", json_real(0));
    json_object_set_new(status, "bytes_per_s", json_real(0));
}

void shoal_status_set_driverless(json_t *status, uint64_t remaining_ms, const char *advice)
{
    char message[256];
    snprintf(message, sizeof message,
             "the driver is missing, and the tasks continue for %zu s more%s",
             shoal_divide_up(remaining_ms, 1000), advice);
    shoal_status_set_state(status, "driverless", message);
    json_object_set_new(status, "remaining_ms", json_integer((json_int_t)remaining_ms));
    clear_rates(status);
}

void shoal_status_save_driver_deadline(const shoal_job_record *job, uint64_t deadline_ms)
{
    json_t *status = shoal_status_load(job);
    if (shoal_status_has_ended(status) ||
        shoal_status_get_number(status, DEADLINE_KEY) == (double)deadline_ms) {
        json_decref(status);
        return;
    }
    json_object_set_new(status, DEADLINE_KEY, json_integer((json_int_t)deadline_ms));
    char *text = shoal_json_serialize(status);
    if (text != nullptr) {
        (void)shoal_job_record_write_file(job, SHOAL_STATUS_FILE, text, nullptr);
    }
    free(text);
}

void shoal_status_apply_driver_deadline(json_t *status)
{
    uint64_t remaining_ms = shoal_saturating_subtract(
        (uint64_t)shoal_status_get_number(status, DEADLINE_KEY), shoal_wall_ms());
    json_object_del(status, DEADLINE_KEY);
    if (remaining_ms > 0 && !shoal_status_has_ended(status)) {
        shoal_status_set_driverless(status, remaining_ms, "; the cluster starts a new one");
    }
}

void shoal_status_clear_activity(json_t *status)
{
    clear_rates(status);
    size_t i;
    json_t *task;
    json_array_foreach(json_object_get(status, "tasks"), i, task)
    {
        if (shoal_status_has_state(task, "running") || shoal_status_has_state(task, "pending")) {
            json_object_set_new(task, "state", json_string("lost"));
        }
    }
}

void shoal_status_reserve_space(const shoal_job_record *job, uint32_t task_count)
{
    char path[PATH_MAX];
    int fd = open(shoal_job_record_get_path(job, SHOAL_STATUS_RESERVE_FILE, path),
                  O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, shoal_get_job_file_mode(job->directory));
    if (fd >= 0) {
        posix_fallocate(fd, 0, (off_t)(RESERVE_FIXED_BYTES + task_count * RESERVE_BYTES_PER_TASK));
        close(fd);
    }
}

/* Overwrites the reserved blocks with `text`, and renames their file to the status file. */
static bool write_to_reserve(const shoal_job_record *job, const char *reserve_path,
                             const char *text)
{
    int fd = open(reserve_path, O_WRONLY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0) {
        return false;
    }
    int size_bytes = dprintf(fd, "%s\n", text);
    bool is_written = size_bytes >= 0 && ftruncate(fd, size_bytes) == 0;
    char path[PATH_MAX];
    return close(fd) == 0 && is_written &&
           rename(reserve_path, shoal_job_record_get_path(job, SHOAL_STATUS_FILE, path)) == 0;
}

/* Tries the methods in order of the disk space that they need. On a copy-on-write file system even
 * reserved blocks cannot be overwritten, but a rename needs no data block. */
static void write_final_status(const shoal_job_record *job, const char *reserve_path,
                               const json_t *status)
{
    char *text = shoal_json_serialize(json_deep_copy(status));
    bool is_written = text != nullptr && (shoal_job_record_write_file(job, SHOAL_STATUS_FILE, text,
                                                                      nullptr) == SHOAL_OK ||
                                          write_to_reserve(job, reserve_path, text));
    free(text);
    for (size_t i = 0; !is_written && i < SHOAL_COUNT_OF(markers); i++) {
        char path[PATH_MAX];
        if (shoal_status_has_state(status, markers[i].state)) {
            rename(reserve_path, shoal_job_record_get_path(job, markers[i].file, path));
        }
    }
}

/* Writes `status` unless a final status is already saved, and releases the reserved space. */
static void save_final_once(const shoal_job_record *job, const json_t *status)
{
    char reserve_path[PATH_MAX];
    shoal_job_record_get_path(job, SHOAL_STATUS_RESERVE_FILE, reserve_path);
    json_t *saved = shoal_status_load(job);
    if (!shoal_status_has_ended(saved)) {
        write_final_status(job, reserve_path, status);
    }
    json_decref(saved);
    unlink(reserve_path);
}

void shoal_status_save_final(const shoal_job_record *job, json_t *status)
{
    shoal_status_clear_activity(status);
    save_final_once(job, status);
}

void shoal_status_save_from_driver(const shoal_job_record *job, const char *text)
{
    json_t *status = text != nullptr ? json_loads(text, 0, nullptr) : nullptr;
    if (shoal_status_has_ended(status)) {
        save_final_once(job, status);
    }
    json_decref(status);
}

static void save_status_without_driver(const shoal_job_record *job, const char *state,
                                       const char *message, int exit_status)
{
    json_t *status = shoal_status_load(job);
    shoal_status_set_state(status, state, message);
    json_object_set_new(status, "exit_status", json_integer(exit_status));
    shoal_status_save_final(job, status);
    json_decref(status);
}

void shoal_status_save_failed(const shoal_job_record *job, const shoal_error *cause)
{
    save_status_without_driver(job, "failed", cause->message, EXIT_FAILURE);
}

void shoal_status_save_stopped(const shoal_job_record *job, int signal)
{
    save_status_without_driver(job, "stopped", "the job was stopped", 128 + signal);
}
