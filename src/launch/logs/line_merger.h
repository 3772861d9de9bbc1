/* Merges the output of many tasks into lines, each prefixed with its task's name.
 *
 * A line that stays unterminated, such as a prompt or a progress bar, is displayed after a delay
 * and then continued. If another stream interrupts it, it is later repeated from its start, so
 * every line appears whole. */
#ifndef SHOAL_LAUNCH_LOGS_LINE_MERGER_H
#define SHOAL_LAUNCH_LOGS_LINE_MERGER_H

#include "launch/job/log_stream_id.h"

/* Longer lines are split at this size. The log files keep them intact. */
constexpr size_t SHOAL_LINE_BYTES_MAX = SHOAL_MIB;

/* How often to call shoal_line_merger_display_partial_lines. */
constexpr uint64_t SHOAL_PARTIAL_LINE_INTERVAL_MS = 50;

/* Set the first four fields, and zero the others. */
typedef struct shoal_line_merger {
    /* Receives text for stdout or stderr. */
    void (*write)(void *context, int fd, const char *data, size_t size_bytes);
    void *context;
    bool no_prefix;
    bool all_to_stdout;
    struct shoal_partial_line *partial_lines;

    /* For stdout and stderr, the stream whose unterminated line was written last, or nullptr. If
     * both are the same file, only the first is used. */
    struct shoal_partial_line *displayed[2];
} shoal_line_merger;

/* Adds output of `stream`. A `size_bytes` of 0 closes the stream and emits its unterminated last
 * line, if any. */
void shoal_line_merger_add(shoal_line_merger *merger, const shoal_log_stream_id *stream,
                           const char *data, size_t size_bytes);

/* Writes the unterminated lines that have waited long enough, by the monotonic time `now_ms`. */
void shoal_line_merger_display_partial_lines(shoal_line_merger *merger, uint64_t now_ms);

/* Records that the terminal has echoed a newline, which completes the line displayed on it. */
void shoal_line_merger_end_terminal_line(shoal_line_merger *merger);

/* Returns whether `stream` has received output and has not been closed. */
bool shoal_line_merger_is_open(const shoal_line_merger *merger, const shoal_log_stream_id *stream);

/* Closes all streams, which frees all of the merger's memory. */
void shoal_line_merger_flush(shoal_line_merger *merger);

/* A `write` callback that writes with stdio and flushes. */
void shoal_line_merger_write_blocking(void *context, int fd, const char *data, size_t size_bytes);

#endif
