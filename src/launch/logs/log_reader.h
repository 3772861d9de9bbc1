/* Reads a job's log files in passes. Each pass yields the data appended since the previous one. */
#ifndef SHOAL_LAUNCH_LOGS_LOG_READER_H
#define SHOAL_LAUNCH_LOGS_LOG_READER_H

#include "launch/job/job_record.h"
#include "launch/job/log_stream_id.h"

/* The interval between passes when following the logs. */
constexpr int SHOAL_LOG_PASS_INTERVAL_MS = 100;

/* Set `job`, `filter` and `context`, and zero the other fields. */
typedef struct shoal_log_reader {
    const shoal_job_record *job;
    bool (*filter)(void *context, const shoal_log_stream_id *stream); /* nullptr selects all. */
    void *context;
    struct shoal_log_cursor *cursors;
    struct shoal_log_cursor *current;
} shoal_log_reader;

typedef struct shoal_log_chunk {
    const shoal_log_stream_id *stream;
    uint64_t file_id; /* Unchanged by rotation. */
    uint64_t offset;  /* Of `data` in that file. */
    size_t size_bytes;
    char data[64 * SHOAL_KIB];
} shoal_log_chunk;

/* Starts a pass. Streams are read in order of role, task and attempt, and the launcher's stream
 * last. */
[[nodiscard]] shoal_code shoal_log_reader_begin_pass(shoal_log_reader *reader, shoal_error *error);

/* Reads the next chunk. Returns false at the end of the pass, which is reached even if the logs
 * grow faster than they are read. `chunk->stream` is valid until the reader is closed. */
bool shoal_log_reader_next(shoal_log_reader *reader, shoal_log_chunk *chunk);

void shoal_log_reader_close(shoal_log_reader *reader);

#endif
