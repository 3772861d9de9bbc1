#include "launch/logs/line_merger.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/array.h"
#include "base/hash_table.h"
#include "launch/logs/console.h"

constexpr size_t BATCH_BYTES = 128 * 1024;
constexpr size_t PREFIX_BYTES = SHOAL_ROLE_BYTES_MAX + 33;

/* How long an unterminated line waits for its end. In a file or pipe an interrupted line leaves a
 * fragment that a parser would see, so it waits longer there, unless it is a progress bar. */
constexpr uint64_t INTERACTIVE_DELAY_MS = 50;
constexpr uint64_t REDIRECTED_DELAY_MS = 1000;

/* A full stdio buffer is written in multiples of this size, and ends anywhere in a line. Such a
 * line, or one of at least this size, is not a prompt and waits for its end. */
constexpr size_t STDIO_BLOCK_BYTES = 4096;

#define ERASE_LINE "\r\033[K"

/* The state of one open stream, including the start of its unterminated last line. */
typedef struct shoal_partial_line {
    shoal_log_stream_id stream;
    int fd;
    bool is_terminal;
    struct shoal_partial_line **displayed; /* The element of `merger->displayed` for `fd`. */
    char prefix[PREFIX_BYTES];
    size_t prefix_bytes;
    char *pending;
    size_t pending_bytes;
    size_t pending_capacity;
    size_t written_bytes;   /* How many of the pending bytes have been displayed. */
    uint64_t display_at_ms; /* When to display the rest, or 0 if that is not scheduled. */
    bool is_progress_bar;   /* The pending bytes contain a carriage return. */
    bool ends_block;        /* They end at a multiple of STDIO_BLOCK_BYTES in the last chunk. */
    bool is_erased;         /* They were displayed and then overwritten by another stream. */
    bool needs_prefix;      /* The last byte written was a carriage return. */
    UT_hash_handle hh;
} partial_line;

/* Coalesces short lines into one write. */
typedef struct batch {
    const shoal_line_merger *merger;
    int fd;
    size_t size_bytes;
    char data[BATCH_BYTES];
} batch;

/* Leaves `out->data` uninitialized: it is too large to zero for every chunk. */
static void init_batch(batch *out, const shoal_line_merger *merger, int fd)
{
    out->merger = merger;
    out->fd = fd;
    out->size_bytes = 0;
}

static void flush_batch(batch *out)
{
    if (out->size_bytes > 0) {
        out->merger->write(out->merger->context, out->fd, out->data, out->size_bytes);
        out->size_bytes = 0;
    }
}

static void append_to_batch(batch *out, const char *data, size_t size_bytes)
{
    if (size_bytes > BATCH_BYTES - out->size_bytes) {
        flush_batch(out);
    }
    if (size_bytes > BATCH_BYTES) {
        out->merger->write(out->merger->context, out->fd, data, size_bytes);
    } else {
        memcpy(out->data + out->size_bytes, data, size_bytes);
        out->size_bytes += size_bytes;
    }
}

/* Appends part of a line, and repeats the prefix where the line is redrawn. */
static void append_text(batch *out, partial_line *line, const char *data, size_t size_bytes)
{
    while (size_bytes > 0) {
        if (line->needs_prefix && data[0] != '\r') {
            append_to_batch(out, line->prefix, line->prefix_bytes);
        }
        const char *carriage_return = memchr(data, '\r', size_bytes);
        line->needs_prefix = carriage_return != nullptr;
        size_t span = line->needs_prefix ? (size_t)(carriage_return - data) + 1 : size_bytes;
        append_to_batch(out, data, span);
        data += span;
        size_bytes -= span;
    }
}

/* Moves the cursor from the displayed line of another stream to the start of an empty line.
 * Progress bars on a terminal are erased, so that those of several tasks do not scroll it. */
static void interrupt_line(batch *out, partial_line *line)
{
    line->is_erased = line->is_terminal && line->is_progress_bar;
    const char *text = line->is_erased ? ERASE_LINE : "\n";
    append_to_batch(out, text, strlen(text));
}

/* Continues `line` if it is displayed, and otherwise starts it again with its prefix. */
static void append_pending(batch *out, partial_line *line)
{
    if (*line->displayed != line) {
        if (*line->displayed != nullptr) {
            interrupt_line(out, *line->displayed);
        }
        *line->displayed = line;
        append_to_batch(out, line->prefix, line->prefix_bytes);
        line->written_bytes = 0;
        line->needs_prefix = false;
    }
    if (line->pending != nullptr) {
        append_text(out, line, line->pending + line->written_bytes,
                    line->pending_bytes - line->written_bytes);
    }
    line->written_bytes = line->pending_bytes;
    line->display_at_ms = 0;
    line->is_erased = false;
}

static void clear_line(partial_line *line)
{
    free(line->pending);
    line->pending = nullptr;
    line->pending_bytes = 0;
    line->pending_capacity = 0;
    line->written_bytes = 0;
    line->is_progress_bar = false;
    if (*line->displayed == line) {
        *line->displayed = nullptr;
    }
}

/* Completes the line with `rest` and a newline. */
static void emit_line(batch *out, partial_line *line, const char *rest, size_t rest_bytes)
{
    append_pending(out, line);
    append_text(out, line, rest, rest_bytes);
    append_to_batch(out, "\n", 1);
    clear_line(line);
}

/* Buffers an unterminated line. If allocation fails, emits it as a complete line instead. */
static void buffer_partial_line(batch *out, partial_line *line, const char *data, size_t size_bytes)
{
    if (!SHOAL_ARRAY_RESERVE(line->pending, line->pending_capacity,
                             line->pending_bytes + size_bytes)) {
        emit_line(out, line, data, size_bytes);
        return;
    }
    memcpy(line->pending + line->pending_bytes, data, size_bytes);
    line->pending_bytes += size_bytes;
    line->is_progress_bar |= memchr(data, '\r', size_bytes) != nullptr;
}

static void split_lines(batch *out, partial_line *line, const char *data, const char *end)
{
    while (data < end) {
        size_t remaining_bytes = SHOAL_LINE_BYTES_MAX - line->pending_bytes;
        size_t size = (size_t)(end - data);
        const char *newline = memchr(data, '\n', shoal_min(size, remaining_bytes + 1));
        if (newline != nullptr) {
            emit_line(out, line, data, (size_t)(newline - data));
            data = newline + 1;
        } else if (size > remaining_bytes) {
            emit_line(out, line, data, remaining_bytes);
            data += remaining_bytes;
        } else {
            buffer_partial_line(out, line, data, size);
            return;
        }
    }
}

/* Keeps only the latest state of a displayed progress bar, from the carriage return before it. */
static void drop_overwritten_text(partial_line *line)
{
    size_t end = line->pending_bytes;
    while (end > 0 && line->pending[end - 1] == '\r') {
        end--;
    }
    const char *start = memrchr(line->pending, '\r', end);
    if (start != nullptr) {
        line->pending_bytes -= (size_t)(start - line->pending);
        line->written_bytes = line->pending_bytes;
        memmove(line->pending, start, line->pending_bytes);
    }
}

/* Returns whether to display the unterminated `line` now, and schedules it if it has new text. */
static bool update_display_schedule(partial_line *line, uint64_t now_ms)
{
    if (line->written_bytes == line->pending_bytes) {
        return line->is_erased && *line->displayed == nullptr;
    }
    if (!line->is_progress_bar && (line->ends_block || line->pending_bytes >= STDIO_BLOCK_BYTES)) {
        return false;
    }
    bool is_interactive = line->is_terminal || line->is_progress_bar;
    if (line->display_at_ms == 0) {
        line->display_at_ms =
            now_ms + (is_interactive ? INTERACTIVE_DELAY_MS : REDIRECTED_DELAY_MS);
    }
    return now_ms >= line->display_at_ms;
}

void shoal_line_merger_display_partial_lines(shoal_line_merger *merger, uint64_t now_ms)
{
    for (partial_line *line = merger->partial_lines; line != nullptr; line = line->hh.next) {
        if (update_display_schedule(line, now_ms)) {
            batch out;
            init_batch(&out, merger, line->fd);
            append_pending(&out, line);
            flush_batch(&out);
            drop_overwritten_text(line);
        }
    }
}

void shoal_line_merger_end_terminal_line(shoal_line_merger *merger)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(merger->displayed); i++) {
        partial_line *line = merger->displayed[i];
        if (line != nullptr && line->is_terminal && line->written_bytes == line->pending_bytes) {
            clear_line(line);
        }
    }
}

static bool is_stderr_same_as_stdout(void)
{
    struct stat out;
    struct stat err;
    return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
           out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

static void format_prefix(partial_line *line)
{
    /* ANSI green to cyan. Red would suggest an error. */
    constexpr unsigned FIRST_COLOR = 32;
    constexpr unsigned COLOR_COUNT = 5;
    const shoal_log_stream_id *stream = &line->stream;
    unsigned color = FIRST_COLOR + (stream->task_index + (uint8_t)stream->role[0]) % COLOR_COUNT;
    int size =
        shoal_is_color_enabled(line->fd)
            ? snprintf(line->prefix, PREFIX_BYTES, "\033[%um[%s %u]\033[0m ", color, stream->role,
                       stream->task_index)
            : snprintf(line->prefix, PREFIX_BYTES, "[%s %u] ", stream->role, stream->task_index);
    line->prefix_bytes = (size_t)size;
}

static partial_line *open_stream(shoal_line_merger *merger, const shoal_log_stream_id *stream)
{
    partial_line *line = calloc(1, sizeof *line);
    if (line == nullptr) {
        return nullptr;
    }
    line->stream = *stream;
    line->fd = stream->is_stderr && !merger->all_to_stdout ? STDERR_FILENO : STDOUT_FILENO;
    line->is_terminal = isatty(line->fd);
    line->displayed = &merger->displayed[line->fd == STDERR_FILENO && !is_stderr_same_as_stdout()];
    if (!merger->no_prefix && stream->role[0] != '\0') {
        format_prefix(line);
    }
    HASH_ADD(hh, merger->partial_lines, stream, sizeof line->stream, line);
    if (HASH_ADD_FAILED(line)) {
        free(line);
        return nullptr;
    }
    return line;
}

static partial_line *find_stream(const shoal_line_merger *merger, const shoal_log_stream_id *stream)
{
    partial_line *line;
    HASH_FIND(hh, merger->partial_lines, stream, sizeof *stream, line);
    return line;
}

bool shoal_line_merger_is_open(const shoal_line_merger *merger, const shoal_log_stream_id *stream)
{
    return find_stream(merger, stream) != nullptr;
}

void shoal_line_merger_add(shoal_line_merger *merger, const shoal_log_stream_id *stream,
                           const char *data, size_t size_bytes)
{
    partial_line *line = find_stream(merger, stream);
    if (line == nullptr && (size_bytes == 0 || (line = open_stream(merger, stream)) == nullptr)) {
        return;
    }

    batch out;
    init_batch(&out, merger, line->fd);
    if (size_bytes > 0) {
        split_lines(&out, line, data, data + size_bytes);
        line->ends_block = size_bytes % STDIO_BLOCK_BYTES == 0;
    } else {
        /* An interrupted line without new text has already got a newline. */
        if (*line->displayed == line || line->is_erased ||
            line->written_bytes < line->pending_bytes) {
            emit_line(&out, line, "", 0);
        }
        clear_line(line);
        HASH_DEL(merger->partial_lines, line);
        free(line);
    }
    flush_batch(&out);
}

void shoal_line_merger_flush(shoal_line_merger *merger)
{
    while (merger->partial_lines != nullptr) {
        shoal_line_merger_add(merger, &merger->partial_lines->stream, nullptr, 0);
    }
}

void shoal_line_merger_write_blocking(void *, int fd, const char *data, size_t size_bytes)
{
    FILE *stream = fd == STDERR_FILENO ? stderr : stdout;
    fwrite(data, 1, size_bytes, stream);
    fflush(stream);
}
