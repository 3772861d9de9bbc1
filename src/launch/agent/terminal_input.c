#include "launch/agent/terminal_input.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

/* The kernel reports neither a change of the foreground group nor a new reader, so both are polled.
 */
constexpr uint64_t POLL_INTERVAL_MS = 25;

/* An unfinished line is a prompt if it ends in one of these characters, apart from spaces, and no
 * output follows for PROMPT_DELAY_MS. Any other output must not consume input typed for the shell.
 */
#define PROMPT_TERMINATORS ":?>])$#"
constexpr uint64_t PROMPT_DELAY_MS = 100;

/* The kernel's limit for a line in canonical mode. */
constexpr size_t LINE_BYTES_MAX = 4096;

/* The local modes that a task may turn off on the real terminal, as getpass and readline do. ISIG
 * is not among them, so Ctrl-C always works. */
constexpr tcflag_t MIRRORED_MODES = ECHO | ICANON;

constexpr int OPEN_FLAGS = O_RDWR | O_NOCTTY | O_CLOEXEC;

struct shoal_terminal_input {
    uv_timer_t timer;
    shoal_line_entered_fn *on_line_entered;
    void *context;

    /* All but `task_fd` are nonblocking, each through a file description of its own. */
    int terminal_fd;
    int master_fd;
    int task_fd;
    int probe_fd; /* The same device as `task_fd`. */

    tcflag_t disabled_modes; /* Turned off on the terminal for a task. */
    bool has_prompt;
    uint64_t output_at_ms; /* The loop's time at the last output. */
};

/* Job control applies only to the controlling terminal; on any other, tcgetpgrp() fails. */
static bool is_in_foreground(const shoal_terminal_input *input)
{
    pid_t foreground_group = tcgetpgrp(input->terminal_fd);
    return foreground_group <= 0 || foreground_group == getpgrp();
}

/* A blocked read() holds the terminal's read lock. A nonblocking read of zero bytes fails with
 * EAGAIN if it cannot take that lock. */
static bool has_blocked_reader(const shoal_terminal_input *input)
{
    char unused;
    return read(input->probe_fd, &unused, 0) < 0 && errno == EAGAIN;
}

static bool has_unread_input(const shoal_terminal_input *input)
{
    int size_bytes = 0;
    return ioctl(input->probe_fd, FIONREAD, &size_bytes) == 0 && size_bytes > 0;
}

/* Turns off the MIRRORED_MODES that are not in `task_modes`, and turns on again those that are.
 * Returns the terminal's resulting local modes, or `task_modes` if it has hung up. */
static tcflag_t mirror_modes(shoal_terminal_input *input, tcflag_t task_modes)
{
    struct termios settings;
    if (tcgetattr(input->terminal_fd, &settings) != 0) {
        return task_modes;
    }
    tcflag_t original_modes = settings.c_lflag | input->disabled_modes;
    input->disabled_modes = original_modes & MIRRORED_MODES & ~task_modes;
    if (settings.c_lflag != (original_modes & ~input->disabled_modes)) {
        settings.c_lflag = original_modes & ~input->disabled_modes;
        tcsetattr(input->terminal_fd, TCSANOW, &settings);
    }
    return settings.c_lflag;
}

/* Relays one line, or the available bytes if the terminal is not in canonical mode. */
static void relay_input(shoal_terminal_input *input, tcflag_t terminal_modes,
                        const struct termios *task_settings)
{
    char data[LINE_BYTES_MAX + 1];
    ssize_t size = read(input->terminal_fd, data, LINE_BYTES_MAX);
    bool is_canonical = (terminal_modes & ICANON) != 0;
    if (size < 0 || (size == 0 && !is_canonical)) {
        return;
    }
    bool has_newline = size > 0 && data[size - 1] == '\n';
    if (is_canonical && !has_newline) { /* Ctrl-D ended the read, or the terminal has hung up. */
        data[size++] = (char)task_settings->c_cc[VEOF];
    }
    input->has_prompt = false;
    if (write(input->master_fd, data, (size_t)size) == size && has_newline &&
        (terminal_modes & ECHO) != 0) {
        input->on_line_entered(input->context);
    }
}

static void poll_terminal(shoal_terminal_input *input)
{
    /* Discards the pseudoterminal's echo, since the real terminal has already shown the input. */
    tcflush(input->master_fd, TCIFLUSH);

    struct termios task_settings;
    if (!is_in_foreground(input) || tcgetattr(input->probe_fd, &task_settings) != 0) {
        return;
    }
    tcflag_t terminal_modes = mirror_modes(input, task_settings.c_lflag);

    /* A prompt does not count while a pager has taken the terminal out of canonical mode. */
    bool is_prompting = input->has_prompt && (terminal_modes & ICANON) != 0 &&
                        uv_now(input->timer.loop) - input->output_at_ms >= PROMPT_DELAY_MS;
    bool is_task_waiting =
        is_prompting || has_blocked_reader(input) || (task_settings.c_lflag & ICANON) == 0;
    if (is_task_waiting && !has_unread_input(input)) {
        relay_input(input, terminal_modes, &task_settings);
    }
}

static void on_timer(uv_timer_t *timer)
{
    /* The job may move to the background after the check. With SIGTTIN blocked, a read then fails
     * instead of stopping the process. */
    sigset_t blocked;
    sigset_t previous;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGTTIN);
    sigaddset(&blocked, SIGTTOU);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous);
    poll_terminal(timer->data);
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

/* Returns false and sets errno on failure. */
static bool open_descriptors(shoal_terminal_input *input)
{
    /* After `su`, the device belongs to another user, and only /dev/tty can be opened. */
    input->terminal_fd = open("/proc/self/fd/0", OPEN_FLAGS | O_NONBLOCK);
    if (input->terminal_fd < 0) {
        input->terminal_fd = open("/dev/tty", OPEN_FLAGS | O_NONBLOCK);
    }
    if (input->terminal_fd < 0) {
        return false;
    }
    input->master_fd = posix_openpt(OPEN_FLAGS | O_NONBLOCK);
    char path[64];
    if (input->master_fd < 0 || unlockpt(input->master_fd) != 0 ||
        ptsname_r(input->master_fd, path, sizeof path) != 0) {
        return false;
    }
    input->task_fd = open(path, OPEN_FLAGS);
    input->probe_fd = open(path, OPEN_FLAGS | O_NONBLOCK);
    return input->task_fd >= 0 && input->probe_fd >= 0;
}

static void free_input(shoal_terminal_input *input)
{
    const int fds[] = {input->probe_fd, input->task_fd, input->master_fd, input->terminal_fd};
    for (size_t i = 0; i < SHOAL_COUNT_OF(fds); i++) {
        if (fds[i] >= 0) {
            close(fds[i]);
        }
    }
    free(input);
}

shoal_code shoal_terminal_input_open(uv_loop_t *loop, shoal_line_entered_fn *on_line_entered,
                                     void *context, shoal_terminal_input **out, shoal_error *error)
{
    shoal_terminal_input *input = malloc(sizeof *input);
    if (input == nullptr) {
        return shoal_fail_memory(error, "the terminal's input");
    }
    *input = (shoal_terminal_input){.on_line_entered = on_line_entered,
                                    .context = context,
                                    .terminal_fd = -1,
                                    .master_fd = -1,
                                    .task_fd = -1,
                                    .probe_fd = -1};
    if (!open_descriptors(input)) {
        shoal_code code = shoal_fail_errno(error, errno, "cannot relay the terminal to the tasks");
        free_input(input);
        return code;
    }
    struct winsize window;
    if (ioctl(input->terminal_fd, TIOCGWINSZ, &window) == 0) {
        ioctl(input->master_fd, TIOCSWINSZ, &window);
    }

    uv_timer_init(loop, &input->timer);
    input->timer.data = input;
    uv_timer_start(&input->timer, on_timer, POLL_INTERVAL_MS, POLL_INTERVAL_MS);
    uv_unref((uv_handle_t *)&input->timer);
    *out = input;
    return SHOAL_OK;
}

int shoal_terminal_input_get_task_fd(const shoal_terminal_input *input)
{
    return input->task_fd;
}

void shoal_terminal_input_observe_output(shoal_terminal_input *input, const char *data,
                                         size_t size_bytes)
{
    size_t end = size_bytes;
    while (end > 0 && data[end - 1] == ' ') {
        end--;
    }
    input->has_prompt = end > 0 && data[end - 1] != '\0' &&
                        strchr(PROMPT_TERMINATORS, data[end - 1]) != nullptr &&
                        memchr(data, '\r', size_bytes) == nullptr;
    input->output_at_ms = uv_now(input->timer.loop);
}

static void on_closed(uv_handle_t *handle)
{
    free_input(handle->data);
}

void shoal_terminal_input_close(shoal_terminal_input *input)
{
    if (is_in_foreground(input)) {
        mirror_modes(input, MIRRORED_MODES);
    }
    uv_close((uv_handle_t *)&input->timer, on_closed);
}
