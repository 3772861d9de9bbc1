#include "launch/logs/log_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/hash_table.h"
#include "driver/monitor/event_writer.h"

/* More than an agent sends without an acknowledgement. */
constexpr uint64_t REPEATED_BYTES_MAX = 4 * SHOAL_MIB;

typedef struct shoal_open_log {
    shoal_log_stream_id stream;
    int fd; /* -1 until the first write. */
    uint64_t size_bytes;
    bool has_reported_error;
    UT_hash_handle hh;
} open_log;

static open_log *open_stream(shoal_log_writer *writer, const shoal_log_stream_id *stream)
{
    open_log *log = malloc(sizeof *log);
    if (log == nullptr) {
        return nullptr;
    }
    *log = (open_log){.stream = *stream, .fd = -1};
    HASH_ADD(hh, writer->open_logs, stream, sizeof log->stream, log);
    if (HASH_ADD_FAILED(log)) {
        free(log);
        return nullptr;
    }
    return log;
}

static void close_stream(shoal_log_writer *writer, open_log *log)
{
    if (log->fd >= 0) {
        close(log->fd);
    }
    HASH_DEL(writer->open_logs, log);
    free(log);
}

static void format_path(const shoal_log_writer *writer, const shoal_log_stream_id *stream,
                        char path[PATH_MAX])
{
    char name[SHOAL_LOG_FILE_NAME_BYTES];
    snprintf(path, PATH_MAX, "%s/%s", writer->directory,
             shoal_log_stream_format_name(stream, name));
}

/* Rotates the stream's file if one is open, and opens a new one. Returns false and sets errno on
 * failure. */
static bool open_next_file(const shoal_log_writer *writer, open_log *log)
{
    char path[PATH_MAX];
    format_path(writer, &log->stream, path);
    if (log->fd >= 0) {
        char rotated_path[sizeof path + sizeof SHOAL_ROTATED_LOG_SUFFIX];
        snprintf(rotated_path, sizeof rotated_path, "%s" SHOAL_ROTATED_LOG_SUFFIX, path);
        if (rename(path, rotated_path) != 0 && errno != ENOENT) {
            return false;
        }
        close(log->fd);
    }
    int append_flag = writer->writes_in_place && log->stream.role[0] != '\0' ? 0 : O_APPEND;
    log->fd = open(path, O_WRONLY | O_CREAT | append_flag | O_NOFOLLOW | O_CLOEXEC,
                   shoal_get_job_file_mode(writer->directory));
    off_t end = log->fd >= 0 ? lseek(log->fd, 0, SEEK_END) : 0;
    log->size_bytes = end > 0 ? (uint64_t)end : 0;
    return log->fd >= 0;
}

static bool write_log(const shoal_log_writer *writer, open_log *log, const char *data, size_t size)
{
    uint64_t file_bytes_max = writer->bytes_max / 2;
    while (size > 0) {
        while (log->fd < 0 || log->size_bytes >= file_bytes_max) {
            if (!open_next_file(writer, log)) {
                return false;
            }
        }
        ssize_t written = write(log->fd, data, shoal_min(size, file_bytes_max - log->size_bytes));
        if (written < 0) {
            return false;
        }
        log->size_bytes += (size_t)written;
        data += written;
        size -= (size_t)written;
    }
    return true;
}

shoal_code shoal_log_writer_append(shoal_log_writer *writer, const shoal_log_stream_id *stream,
                                   const char *data, size_t size_bytes, shoal_error *error)
{
    open_log *log;
    HASH_FIND(hh, writer->open_logs, stream, sizeof *stream, log);
    if (size_bytes == 0) {
        if (log != nullptr) {
            close_stream(writer, log);
        }
        return SHOAL_OK;
    }
    if (log == nullptr && (log = open_stream(writer, stream)) == nullptr) {
        return shoal_fail_memory(error, "a log");
    }
    if (write_log(writer, log, data, size_bytes) || log->has_reported_error) {
        return SHOAL_OK;
    }

    int error_number = errno;
    log->has_reported_error = true;
    char name[SHOAL_LOG_FILE_NAME_BYTES];
    return shoal_fail_errno(error, error_number, "cannot write log file %s/%s", writer->directory,
                            shoal_log_stream_format_name(stream, name));
}

size_t shoal_log_writer_count_written(const shoal_log_writer *writer,
                                      const shoal_log_stream_id *stream, uint64_t offset,
                                      size_t size_bytes)
{
    open_log *log;
    HASH_FIND(hh, writer->open_logs, stream, sizeof *stream, log);
    if (log != nullptr) {
        return 0;
    }
    char path[PATH_MAX];
    struct stat status;
    format_path(writer, stream, path);
    if (stat(path, &status) != 0) {
        return 0;
    }
    /* Files are rotated at multiples of one size, so the last one's size gives the stream's length
     * modulo that. A larger difference is from output that could not be written. */
    uint64_t file_bytes_max = writer->bytes_max / 2;
    uint64_t written_bytes =
        ((uint64_t)status.st_size + file_bytes_max - offset % file_bytes_max) % file_bytes_max;
    return written_bytes <= REPEATED_BYTES_MAX ? shoal_min(written_bytes, size_bytes) : 0;
}

void shoal_log_writer_close(shoal_log_writer *writer)
{
    while (writer->open_logs != nullptr) {
        /* NOLINTNEXTLINE(*.Malloc): close_stream advances the head of the table. */
        close_stream(writer, writer->open_logs);
    }
}
