/* Writes each stream unmodified to its own log file, and rotates the file to bound its size. */
#ifndef SHOAL_LAUNCH_LOGS_LOG_WRITER_H
#define SHOAL_LAUNCH_LOGS_LOG_WRITER_H

#include "launch/job/log_stream_id.h"

constexpr size_t SHOAL_LOG_BYTES_DEFAULT = 256 * SHOAL_MIB;
constexpr size_t SHOAL_LOG_BYTES_MIN = 4 * SHOAL_KIB;

/* Set the first three fields, and zero `open_logs`. */
typedef struct shoal_log_writer {
    const char *directory;
    uint64_t bytes_max; /* Per stream. At least the newest `bytes_max / 2` bytes are kept. */

    /* A task's output is written at its offset and not appended, so that a write which a frozen
     * driver completes late repeats bytes that are already there. */
    bool writes_in_place;
    struct shoal_open_log *open_logs;
} shoal_log_writer;

/* Appends `data` to the log of `stream`. A `size_bytes` of 0 closes the stream. Data that cannot
 * be written is dropped, and only the stream's first error is returned. */
[[nodiscard]] shoal_code shoal_log_writer_append(shoal_log_writer *writer,
                                                 const shoal_log_stream_id *stream,
                                                 const char *data, size_t size_bytes,
                                                 shoal_error *error);

/* Returns how many of the `size_bytes` at `offset` in `stream` another writer has already written,
 * for output that is repeated after a change of driver. */
size_t shoal_log_writer_count_written(const shoal_log_writer *writer,
                                      const shoal_log_stream_id *stream, uint64_t offset,
                                      size_t size_bytes);

/* Closes all streams. */
void shoal_log_writer_close(shoal_log_writer *writer);

#endif
