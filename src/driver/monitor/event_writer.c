#include "driver/monitor/event_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "driver/monitor/report.h"
#include "rpc/net/loop.h"

/* Limits the disk bandwidth used for the report, so that a large report is written less often. */
static constexpr size_t REPORT_BYTES_PER_MS = 1000;

struct shoal_event_writer {
    shoal_loop *loop;
    atomic_uint backlog;
    _Atomic(json_t *) next_status; /* The newest status that is not yet written, or null. */
    shoal_loop_task status_task;
    shoal_loop_task load_task;
    atomic_bool is_abandoned;
    bool has_dropped_event; /* Belongs to the thread that adds events. */

    /* The remaining fields belong to the writer thread. */
    int directory_fd;
    mode_t file_mode;
    int events_fd;
    size_t events_bytes;
    char *status;
    size_t report_bytes; /* The size of the last report. */
    bool is_report_stale;
    uint64_t report_due_at_ms;
    bool has_warned;
    shoal_report report;
};

typedef struct queued_event {
    shoal_loop_task task;
    shoal_event_writer *writer;
    json_t *event;
} queued_event;

char *shoal_json_serialize(json_t *json)
{
    char *text = json_dumps(json, JSON_COMPACT | JSON_REAL_PRECISION(15));
    json_decref(json);
    return text;
}

static void warn_once(shoal_event_writer *writer, const shoal_error *error)
{
    if (!writer->has_warned) {
        writer->has_warned = true;
        shoal_log(SHOAL_LOG_WARNING, "the job's directory will be incomplete: %s", error->message);
    }
}

/* `flags` is O_TRUNC or 0. Returns false, with errno set, on failure. */
static bool open_event_log(shoal_event_writer *writer, int flags)
{
    writer->events_fd =
        openat(writer->directory_fd, SHOAL_EVENTS_FILE,
               O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC | flags, writer->file_mode);
    writer->events_bytes = 0;
    return writer->events_fd >= 0;
}

/* Renames and closes the event log. If that fails, the log stays open and unchanged. */
static shoal_code rotate_event_log(shoal_event_writer *writer, shoal_error *error)
{
    /* ENOENT means that the log was removed, so there is nothing to keep. */
    if (renameat(writer->directory_fd, SHOAL_EVENTS_FILE, writer->directory_fd,
                 SHOAL_ROTATED_EVENTS_FILE) != 0 &&
        errno != ENOENT) {
        return shoal_fail_errno(error, errno, "cannot rename %s to %s", SHOAL_EVENTS_FILE,
                                SHOAL_ROTATED_EVENTS_FILE);
    }
    close(writer->events_fd);
    writer->events_fd = -1;
    return SHOAL_OK;
}

/* Each line is a single write, and a partial write is truncated away, so only the log's last
 * line can be incomplete. */
static shoal_code append_line(shoal_event_writer *writer, char *text, shoal_error *error)
{
    struct iovec line[] = {{text, strlen(text)}, {"\n", 1}};
    size_t size_bytes = line[0].iov_len + 1;
    if (writer->events_fd >= 0 && writer->events_bytes + size_bytes > SHOAL_EVENTS_BYTES_MAX) {
        SHOAL_TRY(rotate_event_log(writer, error));
    }
    if (writer->events_fd < 0 && !open_event_log(writer, O_TRUNC)) {
        return shoal_fail_errno(error, errno, "cannot create %s", SHOAL_EVENTS_FILE);
    }
    errno = ENOSPC; /* A short write does not set errno. */
    if (writev(writer->events_fd, line, 2) == (ssize_t)size_bytes) {
        writer->events_bytes += size_bytes;
        return SHOAL_OK;
    }
    int errno_value = errno;
    if (ftruncate(writer->events_fd, (off_t)writer->events_bytes) != 0) {
        writer->events_bytes = SHOAL_EVENTS_BYTES_MAX; /* No line may follow the partial one. */
    }
    return shoal_fail_errno(error, errno_value, "cannot write %s", SHOAL_EVENTS_FILE);
}

/* Steals `event`. */
static void add_to_report(shoal_event_writer *writer, json_t *event)
{
    json_int_t time_ms = 0;
    shoal_throughput_sample sample = {};
    if (json_unpack(event, "{sI sf sf}", "time_ms", &time_ms, "calls_per_s", &sample.calls_per_s,
                    "bytes_per_s", &sample.bytes_per_s) == 0) {
        sample.time_ms = (uint64_t)time_ms;
        shoal_report_add_sample(&writer->report, &sample);
        json_decref(event);
        return;
    }
    /* The report omits each event's stderr to stay small; it shows that of the status's failures.
     */
    json_object_del(event, "stderr");
    char *text = shoal_json_serialize(event);
    if (text != nullptr) {
        shoal_report_add_event(&writer->report, text);
    }
}

static void write_event(shoal_loop_task *task)
{
    queued_event *queued = SHOAL_CONTAINER_OF(task, queued_event, task);
    shoal_event_writer *writer = queued->writer;
    char *text = shoal_json_serialize(json_incref(queued->event));
    shoal_error error;
    if (text != nullptr && append_line(writer, text, &error) != SHOAL_OK) {
        warn_once(writer, &error);
    }
    free(text);
    add_to_report(writer, queued->event);
    free(queued);
    atomic_fetch_sub(&writer->backlog, 1);
}

/* Adds the complete lines of the log `name` to the report, and returns their size in bytes, or
 * SIZE_MAX if it cannot be read. */
static size_t load_events(shoal_event_writer *writer, const char *name)
{
    uint8_t *data;
    size_t size_bytes;
    if (shoal_file_read_all(writer->directory_fd, name, 2 * SHOAL_EVENTS_BYTES_MAX, &data,
                            &size_bytes, nullptr) != SHOAL_OK) {
        return SIZE_MAX;
    }
    size_t offset = 0;
    for (const uint8_t *end; (end = memchr(data + offset, '\n', size_bytes - offset)) != nullptr;) {
        size_t length = (size_t)(end - data) - offset;
        add_to_report(writer, json_loadb((const char *)data + offset, length, 0, nullptr));
        offset += length + 1;
    }
    free(data);
    return offset;
}

/* The first task of a writer that continues a log. It removes a line that a crash left incomplete.
 */
static void load_previous_events(shoal_loop_task *task)
{
    shoal_event_writer *writer = SHOAL_CONTAINER_OF(task, shoal_event_writer, load_task);
    load_events(writer, SHOAL_ROTATED_EVENTS_FILE);
    size_t size_bytes = load_events(writer, SHOAL_EVENTS_FILE);
    bool is_intact = size_bytes != SIZE_MAX && ftruncate(writer->events_fd, (off_t)size_bytes) == 0;
    writer->events_bytes = is_intact ? size_bytes : SHOAL_EVENTS_BYTES_MAX;
}

static void print_status(FILE *file, void *context)
{
    const shoal_event_writer *writer = context;
    fprintf(file, "%s\n", writer->status);
}

static void print_report(FILE *file, void *context)
{
    shoal_event_writer *writer = context;
    shoal_report_write(&writer->report, writer->status, file);
    writer->report_bytes = (size_t)ftell(file);
}

/* Atomically replaces the file `name` with the output of `print`. Returns false on failure. */
static bool replace_file(shoal_event_writer *writer, const char *name, shoal_file_write_fn *print)
{
    if (writer->is_abandoned) {
        return false;
    }
    shoal_error error;
    shoal_code code =
        shoal_file_replace(writer->directory_fd, name, writer->file_mode, print, writer, &error);
    if (code != SHOAL_OK) {
        warn_once(writer, &error);
    }
    return code == SHOAL_OK;
}

static void write_report(shoal_event_writer *writer)
{
    bool is_written = replace_file(writer, SHOAL_REPORT_FILE, print_report);
    uint64_t delay_ms = is_written ? writer->report_bytes / REPORT_BYTES_PER_MS : 0;
    writer->report_due_at_ms = shoal_now_ms() + delay_ms;
    writer->is_report_stale = false;
}

static void write_status(shoal_loop_task *task)
{
    shoal_event_writer *writer = SHOAL_CONTAINER_OF(task, shoal_event_writer, status_task);
    char *text = shoal_json_serialize(atomic_exchange(&writer->next_status, nullptr));
    if (text == nullptr) {
        return;
    }
    free(writer->status);
    writer->status = text;
    replace_file(writer, SHOAL_STATUS_FILE, print_status);
    writer->is_report_stale = true;
    if (shoal_now_ms() >= writer->report_due_at_ms) {
        write_report(writer);
    }
}

void shoal_event_writer_add_event(shoal_event_writer *writer, json_t *event)
{
    if (event == nullptr) {
        return;
    }
    bool has_capacity = atomic_load(&writer->backlog) < SHOAL_EVENT_BACKLOG_MAX;
    queued_event *queued = has_capacity ? malloc(sizeof *queued) : nullptr;
    if (queued == nullptr) {
        if (!writer->has_dropped_event) {
            writer->has_dropped_event = true;
            shoal_log(SHOAL_LOG_WARNING, "%s will be incomplete: %s", SHOAL_EVENTS_FILE,
                      has_capacity ? "no memory for an event"
                                   : "the disk is too slow, and the queue of events is full");
        }
        json_decref(event);
        return;
    }
    *queued = (queued_event){.task.run = write_event, .writer = writer, .event = event};
    atomic_fetch_add(&writer->backlog, 1);
    shoal_loop_post(writer->loop, &queued->task);
}

void shoal_event_writer_set_status(shoal_event_writer *writer, json_t *status)
{
    if (status == nullptr) {
        return;
    }
    json_t *unwritten = atomic_exchange(&writer->next_status, status);
    if (unwritten != nullptr) {
        json_decref(unwritten);
    } else {
        shoal_loop_post(writer->loop, &writer->status_task);
    }
}

mode_t shoal_get_job_file_mode(const char *directory)
{
    struct stat status;
    bool is_for_group =
        stat(directory, &status) == 0 && (status.st_mode & (S_IXGRP | S_IRWXO)) == S_IXGRP;
    return is_for_group ? 0640 : 0600;
}

static shoal_code open_writer(const char *directory, int flags, shoal_event_writer **out,
                              shoal_error *error)
{
    shoal_event_writer *writer = calloc(1, sizeof *writer);
    if (writer == nullptr) {
        return shoal_fail_memory(error, "the event writer");
    }
    writer->status_task.run = write_status;
    writer->events_fd = -1;
    writer->file_mode = shoal_get_job_file_mode(directory);
    writer->directory_fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    shoal_code code =
        writer->directory_fd >= 0 && open_event_log(writer, flags)
            ? shoal_loop_start("shoal-events", &writer->loop, error)
            : shoal_fail_errno(error, errno, "cannot create the event log in %s", directory);
    if (code != SHOAL_OK) {
        shoal_event_writer_close(writer);
        return code;
    }
    *out = writer;
    return SHOAL_OK;
}

shoal_code shoal_event_writer_open(const char *directory, shoal_event_writer **out,
                                   shoal_error *error)
{
    return open_writer(directory, O_TRUNC, out, error);
}

shoal_code shoal_event_writer_reopen(const char *directory, shoal_event_writer **out,
                                     shoal_error *error)
{
    SHOAL_TRY(open_writer(directory, 0, out, error));
    (*out)->load_task.run = load_previous_events;
    shoal_loop_post((*out)->loop, &(*out)->load_task);
    return SHOAL_OK;
}

void shoal_event_writer_abandon(shoal_event_writer *writer)
{
    if (writer != nullptr) {
        writer->is_abandoned = true;
        shoal_event_writer_close(writer);
    }
}

void shoal_event_writer_close(shoal_event_writer *writer)
{
    if (writer == nullptr) {
        return;
    }
    if (writer->loop != nullptr) {
        shoal_loop_stop(writer->loop);
    }
    if (writer->is_report_stale) {
        write_report(writer);
    }
    if (writer->events_fd >= 0) {
        close(writer->events_fd);
    }
    if (writer->directory_fd >= 0) {
        close(writer->directory_fd);
    }
    shoal_report_destroy(&writer->report);
    free(writer->status);
    free(writer);
}
