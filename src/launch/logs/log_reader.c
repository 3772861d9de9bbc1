#include "launch/logs/log_reader.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash_table.h"

/* Log files are identified by inode, since rotation renames them. */
typedef struct log_file {
    int fd; /* -1 if the file is missing or has been read to its end. */
    ino_t inode;
    off_t size_bytes;
    uint64_t id; /* Includes the creation time, since the inode of a removed file is reused. */
} log_file;

enum {
    ROTATED,
    ACTIVE,
    FILE_COUNT
};

/* The read position in one stream. */
typedef struct shoal_log_cursor {
    shoal_log_stream_id stream;
    ino_t inode;
    off_t offset;
    bool is_open; /* True only for the reader's current cursor. */
    log_file files[FILE_COUNT];
    UT_hash_handle hh;
} log_cursor;

static int compare_cursors(const log_cursor *a, const log_cursor *b)
{
    const shoal_log_stream_id *first = &a->stream;
    const shoal_log_stream_id *second = &b->stream;
    const int64_t differences[] = {
        (first->role[0] == '\0') - (second->role[0] == '\0'),
        strcmp(first->role, second->role),
        (int64_t)first->task_index - second->task_index,
        (int64_t)first->attempt - second->attempt,
        (int64_t)first->is_stderr - second->is_stderr,
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(differences); i++) {
        if (differences[i] != 0) {
            return differences[i] < 0 ? -1 : 1;
        }
    }
    return 0;
}

static shoal_code add_cursor(shoal_log_reader *reader, const shoal_log_stream_id *stream,
                             shoal_error *error)
{
    log_cursor *found;
    HASH_FIND(hh, reader->cursors, stream, sizeof *stream, found);
    if (found != nullptr) {
        return SHOAL_OK;
    }
    log_cursor *added = calloc(1, sizeof *added);
    if (added != nullptr) {
        added->stream = *stream;
        HASH_ADD(hh, reader->cursors, stream, sizeof *stream, added);
    }
    if (added == nullptr || HASH_ADD_FAILED(added)) {
        free(added);
        return shoal_fail_memory(error, "the list of logs");
    }
    return SHOAL_OK;
}

shoal_code shoal_log_reader_begin_pass(shoal_log_reader *reader, shoal_error *error)
{
    char path[PATH_MAX];
    DIR *logs = opendir(shoal_job_record_get_path(reader->job, SHOAL_LOGS_DIRECTORY, path));
    if (logs == nullptr) {
        return errno == ENOENT ? SHOAL_OK : shoal_fail_errno(error, errno, "cannot read %s", path);
    }
    shoal_code code = SHOAL_OK;
    for (const struct dirent *entry; code == SHOAL_OK && (entry = readdir(logs)) != nullptr;) {
        shoal_log_stream_id stream;
        if (shoal_log_stream_parse_name(entry->d_name, &stream) &&
            (reader->filter == nullptr || reader->filter(reader->context, &stream))) {
            code = add_cursor(reader, &stream, error);
        }
    }
    closedir(logs);
    HASH_SORT(reader->cursors, compare_cursors);
    reader->current = reader->cursors;
    return code;
}

static log_file open_file(const shoal_job_record *job, const shoal_log_stream_id *stream,
                          const char *suffix)
{
    char name[SHOAL_LOG_FILE_NAME_BYTES];
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" SHOAL_LOGS_DIRECTORY "/%s%s", job->directory,
             shoal_log_stream_format_name(stream, name), suffix);
    struct statx status = {};
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        statx(fd, "", AT_EMPTY_PATH, STATX_INO | STATX_SIZE | STATX_BTIME, &status);
    }
    uint64_t created_ns =
        (uint64_t)status.stx_btime.tv_sec * 1'000'000'000 + status.stx_btime.tv_nsec;
    return (log_file){.fd = fd,
                      .inode = status.stx_ino,
                      .size_bytes = (off_t)status.stx_size,
                      .id = created_ns ^ (status.stx_ino << 32)};
}

static void close_file(log_file *file)
{
    if (file->fd >= 0) {
        close(file->fd);
        file->fd = -1;
    }
}

/* Opens the stream's active file, and its rotated file unless the cursor is already past it. The
 * sizes are sampled here, which bounds the pass. */
static void open_cursor(const shoal_job_record *job, log_cursor *cursor)
{
    cursor->is_open = true;
    cursor->files[ACTIVE] = open_file(job, &cursor->stream, "");
    cursor->files[ROTATED] =
        cursor->files[ACTIVE].fd >= 0 && cursor->files[ACTIVE].inode == cursor->inode
            ? (log_file){.fd = -1}
            : open_file(job, &cursor->stream, SHOAL_ROTATED_LOG_SUFFIX);
}

static bool read_cursor(log_cursor *cursor, shoal_log_chunk *chunk)
{
    for (log_file *file = cursor->files; file < cursor->files + FILE_COUNT; close_file(file++)) {
        if (file->fd < 0) {
            continue;
        }
        if (file->inode != cursor->inode || file->size_bytes < cursor->offset) {
            cursor->inode = file->inode;
            cursor->offset = 0;
        }
        size_t read_bytes =
            shoal_min(sizeof chunk->data, (size_t)(file->size_bytes - cursor->offset));
        ssize_t size = pread(file->fd, chunk->data, read_bytes, cursor->offset);
        if (size > 0) {
            chunk->file_id = file->id;
            chunk->offset = (uint64_t)cursor->offset;
            cursor->offset += size;
            chunk->stream = &cursor->stream;
            chunk->size_bytes = (size_t)size;
            return true;
        }
    }
    cursor->is_open = false;
    return false;
}

bool shoal_log_reader_next(shoal_log_reader *reader, shoal_log_chunk *chunk)
{
    for (; reader->current != nullptr; reader->current = reader->current->hh.next) {
        if (!reader->current->is_open) {
            open_cursor(reader->job, reader->current);
        }
        if (read_cursor(reader->current, chunk)) {
            return true;
        }
    }
    return false;
}

void shoal_log_reader_close(shoal_log_reader *reader)
{
    if (reader->current != nullptr && reader->current->is_open) {
        close_file(&reader->current->files[ROTATED]);
        close_file(&reader->current->files[ACTIVE]);
    }
    log_cursor *next = reader->cursors;
    HASH_CLEAR(hh, reader->cursors);
    while (next != nullptr) {
        log_cursor *previous = next;
        next = next->hh.next;
        free(previous);
    }
    reader->current = nullptr;
}
