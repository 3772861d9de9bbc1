#include "launch/job/log_stream_id.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LAUNCHER_LOG_NAME "shoal.log"

const shoal_log_stream_id shoal_launcher_log_stream = {.is_stderr = true};

shoal_log_stream_id shoal_log_stream_from_output(const Shoal__Output *output)
{
    shoal_log_stream_id stream = {.task_index = output->task_index,
                                  .attempt = output->attempt,
                                  .is_stderr = output->is_stderr != 0};
    snprintf(stream.role, sizeof stream.role, "%s", output->role);
    return stream;
}

Shoal__Output shoal_log_stream_to_output(const shoal_log_stream_id *stream, const char *data,
                                         size_t size_bytes)
{
    Shoal__Output output = SHOAL__OUTPUT__INIT;
    output.role = (char *)stream->role;
    output.task_index = stream->task_index;
    output.attempt = stream->attempt;
    output.is_stderr = stream->is_stderr != 0;
    output.data = (ProtobufCBinaryData){size_bytes, (uint8_t *)data};
    return output;
}

const char *shoal_log_stream_format_name(const shoal_log_stream_id *stream,
                                         char name[SHOAL_LOG_FILE_NAME_BYTES])
{
    if (stream->role[0] == '\0') {
        snprintf(name, SHOAL_LOG_FILE_NAME_BYTES, LAUNCHER_LOG_NAME);
    } else {
        snprintf(name, SHOAL_LOG_FILE_NAME_BYTES, "%s-%u.%u.%s", stream->role, stream->task_index,
                 stream->attempt, stream->is_stderr ? "stderr" : "stdout");
    }
    return name;
}

bool shoal_log_stream_parse_name(const char *name, shoal_log_stream_id *out)
{
    *out = shoal_launcher_log_stream;
    const char *dash = strrchr(name, '-');
    if (dash != nullptr) {
        char *end;
        snprintf(out->role, sizeof out->role, "%.*s", (int)(dash - name), name);
        out->task_index = (uint32_t)strtoul(dash + 1, &end, 10);
        out->attempt = (uint32_t)strtoul(end + (*end == '.'), &end, 10);
        out->is_stderr = strcmp(end, ".stderr") == 0;
    }
    char canonical_name[SHOAL_LOG_FILE_NAME_BYTES];
    return strcmp(name, shoal_log_stream_format_name(out, canonical_name)) == 0;
}
