/* Identifies one attempt's stdout or stderr, and maps it to and from the name of its log file. */
#ifndef SHOAL_LAUNCH_JOB_LOG_STREAM_ID_H
#define SHOAL_LAUNCH_JOB_LOG_STREAM_ID_H

#include <stdint.h>

#include "driver/common/spec.h"
#include "proto/agent.pb-c.h"

constexpr size_t SHOAL_LOG_FILE_NAME_BYTES = SHOAL_ROLE_BYTES_MAX + 48;

/* Appended to the name of a log file when it is rotated, at half the stream's size limit. */
#define SHOAL_ROTATED_LOG_SUFFIX ".old"

/* Appended to the name of an attempt's stderr log for its TORCHELASTIC_ERROR_FILE. */
#define SHOAL_ERROR_FILE_SUFFIX ".json"

/* Used as a hash key: it has no padding, and the unused bytes of `role` must be zero. */
typedef struct shoal_log_stream_id {
    char role[SHOAL_ROLE_BYTES_MAX + 1]; /* Empty for the launcher's messages. */
    uint32_t task_index;
    uint32_t attempt;
    uint32_t is_stderr;
} shoal_log_stream_id;

/* The stream of the launcher's own messages. */
extern const shoal_log_stream_id shoal_launcher_log_stream;

shoal_log_stream_id shoal_log_stream_from_output(const Shoal__Output *output);

/* The result borrows `stream` and `data`. */
Shoal__Output shoal_log_stream_to_output(const shoal_log_stream_id *stream, const char *data,
                                         size_t size_bytes);

/* Formats the file name of `stream`, such as "worker-2.0.stdout" or "shoal.log". Returns `name`. */
const char *shoal_log_stream_format_name(const shoal_log_stream_id *stream,
                                         char name[SHOAL_LOG_FILE_NAME_BYTES]);

/* The inverse of shoal_log_stream_format_name. Returns false if `name` is not a log file name. */
bool shoal_log_stream_parse_name(const char *name, shoal_log_stream_id *out);

#endif
