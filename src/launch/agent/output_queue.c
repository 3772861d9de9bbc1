#include "launch/agent/output_queue.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>
#include <utlist.h>

#include "base/log.h"
#include "launch/logs/log_writer.h"

void shoal_output_queue_init(shoal_output_queue *queue, const char *directory)
{
    *queue = (shoal_output_queue){.directory = directory, .file_fd = -1};
}

static void close_file(shoal_output_queue *queue)
{
    if (queue->file_fd >= 0) {
        close(queue->file_fd);
    }
    queue->file_fd = -1;
    queue->file_start = queue->file_end = 0;
}

static void remove_oldest(shoal_output_queue *queue)
{
    shoal_output_chunk *chunk = queue->chunks;
    DL_DELETE(queue->chunks, chunk);
    queue->memory_bytes -= sizeof *chunk + chunk->header.size_bytes;
    queue->total_bytes -= chunk->header.size_bytes;
    free(chunk);
}

void shoal_output_queue_destroy(shoal_output_queue *queue)
{
    while (queue->chunks != nullptr) {
        remove_oldest(queue);
    }
    close_file(queue);
}

/* Formats a template for mkostemp() or mkdtemp() in `directory`, or else in TMPDIR. */
static char *format_template(const char *directory, char path[PATH_MAX])
{
    directory = directory != nullptr ? directory : getenv("TMPDIR");
    snprintf(path, PATH_MAX, "%s/shoal-output-XXXXXX",
             directory != nullptr && directory[0] != '\0' ? directory : "/tmp");
    return path;
}

static void warn_of_loss(shoal_output_queue *queue)
{
    if (!queue->has_warned) {
        queue->has_warned = true;
        shoal_log(SHOAL_LOG_WARNING, "cannot keep the tasks' output until a driver returns: %s",
                  strerror(errno));
    }
}

/* Appends a chunk whose data the caller fills in. Returns nullptr if allocation fails. */
static shoal_output_chunk *append_to_memory(shoal_output_queue *queue,
                                            const shoal_output_header *header)
{
    shoal_output_chunk *chunk = malloc(sizeof *chunk + header->size_bytes);
    if (chunk != nullptr) {
        chunk->header = *header;
        DL_APPEND(queue->chunks, chunk);
        queue->memory_bytes += sizeof *chunk + header->size_bytes;
        queue->first_unsent = queue->first_unsent != nullptr ? queue->first_unsent : chunk;
    }
    return chunk;
}

/* Returns false, with errno set, on failure. */
static bool append_to_file(shoal_output_queue *queue, const shoal_output_header *header,
                           const char *data)
{
    if (queue->file_fd < 0) {
        char path[PATH_MAX];
        queue->file_fd = mkostemp(format_template(queue->directory, path), O_CLOEXEC);
        if (queue->file_fd < 0) {
            return false;
        }
        unlink(path);
    }
    struct iovec parts[] = {{(void *)header, sizeof *header}, {(void *)data, header->size_bytes}};
    size_t size_bytes = sizeof *header + header->size_bytes;
    errno = ENOSPC; /* A short write does not set errno. */
    if (queue->file_end + size_bytes > SHOAL_OUTPUT_FILE_BYTES_MAX ||
        pwritev(queue->file_fd, parts, 2, (off_t)queue->file_end) != (ssize_t)size_bytes) {
        return false;
    }
    queue->file_end += size_bytes;
    return true;
}

void shoal_output_queue_add(shoal_output_queue *queue, const shoal_output_header *header,
                            const char *data)
{
    bool fits = queue->file_end == 0 && queue->memory_bytes < SHOAL_OUTPUT_MEMORY_BYTES_MAX;
    shoal_output_chunk *chunk = fits ? append_to_memory(queue, header) : nullptr;
    if (chunk != nullptr && header->size_bytes > 0) {
        memcpy(chunk->data, data, header->size_bytes);
    }
    if (chunk != nullptr || append_to_file(queue, header, data)) {
        queue->total_bytes += header->size_bytes;
    } else {
        warn_of_loss(queue);
    }
}

/* Moves the file's first chunk to memory. If that fails, the rest of the file is lost. */
static void load_from_file(shoal_output_queue *queue)
{
    shoal_output_header header;
    off_t offset = (off_t)queue->file_start;
    shoal_output_chunk *chunk =
        pread(queue->file_fd, &header, sizeof header, offset) == sizeof header
            ? append_to_memory(queue, &header)
            : nullptr;
    if (chunk != nullptr && pread(queue->file_fd, chunk->data, header.size_bytes,
                                  offset + (off_t)sizeof header) == header.size_bytes) {
        queue->file_start += sizeof header + header.size_bytes;
    } else {
        warn_of_loss(queue);
        if (chunk != nullptr) {
            memset(chunk->data, '?', header.size_bytes);
        }
        queue->file_start = queue->file_end;
        queue->total_bytes =
            queue->unacknowledged_bytes + (chunk != nullptr ? header.size_bytes : 0);
    }
    if (queue->file_start == queue->file_end) {
        close_file(queue);
    }
}

bool shoal_output_queue_has_unsent(const shoal_output_queue *queue)
{
    return queue->first_unsent != nullptr || queue->file_end > 0;
}

const shoal_output_chunk *shoal_output_queue_take(shoal_output_queue *queue)
{
    if (queue->first_unsent == nullptr && queue->file_end > 0) {
        load_from_file(queue);
    }
    shoal_output_chunk *chunk = queue->first_unsent;
    if (chunk != nullptr) {
        queue->first_unsent = chunk->next;
        queue->unacknowledged_bytes += chunk->header.size_bytes;
    }
    return chunk;
}

void shoal_output_queue_acknowledge(shoal_output_queue *queue, uint64_t size_bytes)
{
    while (queue->chunks != nullptr && queue->chunks != queue->first_unsent &&
           queue->chunks->header.size_bytes <= size_bytes) {
        size_bytes -= queue->chunks->header.size_bytes;
        queue->unacknowledged_bytes -= queue->chunks->header.size_bytes;
        remove_oldest(queue);
    }
}

void shoal_output_queue_rewind(shoal_output_queue *queue)
{
    queue->first_unsent = queue->chunks;
    queue->unacknowledged_bytes = 0;
}

void shoal_output_queue_save(shoal_output_queue *queue, uint64_t log_bytes_max)
{
    if (queue->total_bytes == 0) {
        return;
    }
    char path[PATH_MAX];
    shoal_log_writer logs = {.bytes_max = log_bytes_max};
    logs.directory =
        queue->directory != nullptr ? queue->directory : mkdtemp(format_template(nullptr, path));
    if (logs.directory == nullptr) {
        warn_of_loss(queue);
        return;
    }
    shoal_output_queue_rewind(queue);
    for (const shoal_output_chunk *chunk; (chunk = shoal_output_queue_take(queue)) != nullptr;) {
        const shoal_output_header *header = &chunk->header;
        size_t written_bytes = shoal_log_writer_count_written(&logs, &header->stream,
                                                              header->offset, header->size_bytes);
        shoal_error error;
        if (shoal_log_writer_append(&logs, &header->stream, chunk->data + written_bytes,
                                    header->size_bytes - written_bytes, &error) != SHOAL_OK) {
            shoal_log(SHOAL_LOG_WARNING, "%s", error.message);
        }
        shoal_output_queue_acknowledge(queue, header->size_bytes);
    }
    shoal_log_writer_close(&logs);
    shoal_log(SHOAL_LOG_INFO, "the output that no driver received is in %s", logs.directory);
}
