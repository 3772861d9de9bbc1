#include "launch/agent/process.h"
#include "rpc/net/timeout.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* Indexes of the descriptors that a process polls. */
enum {
    SOURCE_STDOUT,
    SOURCE_STDERR,
    SOURCE_CONTROL,
    SOURCE_COUNT
};

constexpr size_t READ_BYTES = 64 * SHOAL_KIB;

struct shoal_process {
    const shoal_process_callbacks *callbacks;
    void *context;
    pid_t supervisor_pid;
    int fds[SOURCE_COUNT];
    uv_poll_t polls[SOURCE_COUNT];
    bool at_eof[SOURCE_COUNT];
    uv_timer_t kill_timer;
    uint64_t kill_remaining_ms;
    unsigned open_handles;
    bool started;
    bool exited;
    shoal_exit_info exit_info;
};

/* Reads once from `source` and calls on_output. Returns the number of bytes read. */
static size_t read_output(shoal_process *process, int source)
{
    char data[READ_BYTES];
    ssize_t size = read(process->fds[source], data, sizeof data);
    if (size > 0) {
        process->callbacks->on_output(process->context, source == SOURCE_STDERR, data,
                                      (size_t)size);
        return (size_t)size;
    }
    if (size == 0 || (errno != EAGAIN && errno != EINTR)) {
        process->at_eof[source] = true;
        uv_poll_stop(&process->polls[source]);
    }
    return 0;
}

/* Reads only the bytes that are in the pipes now, since a descendant may never stop writing. */
static void drain_output(shoal_process *process)
{
    for (int source = SOURCE_STDOUT; source <= SOURCE_STDERR; source++) {
        int available_bytes = 0;
        ioctl(process->fds[source], FIONREAD, &available_bytes);
        for (size_t size = 1; available_bytes > 0 && size > 0; available_bytes -= (int)size) {
            size = read_output(process, source);
        }
    }
}

static void on_output(uv_poll_t *poll, int, int)
{
    shoal_process *process = poll->data;
    read_output(process, (int)(poll - process->polls));
}

static void on_handle_closed(uv_handle_t *handle)
{
    shoal_process *process = handle->data;
    if (--process->open_handles == 0) {
        free(process);
    }
}

static void report_exit(shoal_process *process, int wait_status)
{
    process->exited = true;
    process->exit_info = WIFSIGNALED(wait_status)
                             ? (shoal_exit_info){.signal = WTERMSIG(wait_status)}
                             : (shoal_exit_info){.status = WEXITSTATUS(wait_status)};
    drain_output(process);
    if (process->callbacks->on_exit != nullptr) {
        process->callbacks->on_exit(process->context, process->exit_info);
    }
}

static void close_process(shoal_process *process)
{
    int wait_status = 0;
    while (waitpid(process->supervisor_pid, &wait_status, 0) < 0 && errno == EINTR) {
    }
    /* A supervisor that was killed or could not start the program has sent no wait status. */
    if (!process->exited) {
        report_exit(process, wait_status);
    }
    drain_output(process);

    for (int source = 0; source < SOURCE_COUNT; source++) {
        uv_close((uv_handle_t *)&process->polls[source], on_handle_closed);
        close(process->fds[source]);
    }
    uv_close((uv_handle_t *)&process->kill_timer, on_handle_closed);
    process->callbacks->on_close(process->context, process->exit_info);
}

static void on_control_message(uv_poll_t *poll, int, int)
{
    shoal_process *process = poll->data;
    for (;;) {
        int value;
        ssize_t size = recv(process->fds[SOURCE_CONTROL], &value, sizeof value, MSG_DONTWAIT);
        if (size == 0) {
            close_process(process);
            return;
        }
        if (size < 0) {
            /* ECONNRESET only means that the supervisor exited with an unread signal message. */
            if (errno != ECONNRESET) {
                return;
            }
        } else if (process->started) {
            report_exit(process, value);
        } else {
            process->started = true;
            if (process->callbacks->on_start != nullptr) {
                process->callbacks->on_start(process->context, value);
            }
        }
    }
}

static shoal_code start_supervisor(shoal_process *process, const shoal_program *program,
                                   shoal_error *error)
{
    int out[2] = {-1, -1};
    int err[2] = {-1, -1};
    shoal_supervisor supervisor = {};
    shoal_code code =
        pipe2(out, O_CLOEXEC) != 0 || pipe2(err, O_CLOEXEC) != 0
            ? shoal_fail_errno(error, errno, "cannot start '%s'", program->arguments[0])
            : shoal_supervisor_start(program, (int[]){out[1], err[1]}, &supervisor, error);
    close(out[1]);
    close(err[1]);
    if (code != SHOAL_OK) {
        close(out[0]);
        close(err[0]);
        return code;
    }
    process->supervisor_pid = supervisor.pid;
    process->fds[SOURCE_STDOUT] = out[0];
    process->fds[SOURCE_STDERR] = err[0];
    process->fds[SOURCE_CONTROL] = supervisor.control_fd;
    return SHOAL_OK;
}

shoal_code shoal_process_start(uv_loop_t *loop, const shoal_program *program,
                               const shoal_process_callbacks *callbacks, void *context,
                               shoal_process **out, shoal_error *error)
{
    shoal_process *process = calloc(1, sizeof *process);
    if (process == nullptr) {
        return shoal_fail_memory(error, "a process");
    }
    shoal_code code = start_supervisor(process, program, error);
    if (code != SHOAL_OK) {
        free(process);
        return code;
    }

    process->callbacks = callbacks;
    process->context = context;
    process->open_handles = SOURCE_COUNT + 1;
    uv_timer_init(loop, &process->kill_timer);
    process->kill_timer.data = process;
    for (int source = 0; source < SOURCE_COUNT; source++) {
        uv_poll_init(loop, &process->polls[source], process->fds[source]);
        process->polls[source].data = process;
        uv_poll_start(&process->polls[source], UV_READABLE,
                      source == SOURCE_CONTROL ? on_control_message : on_output);
    }
    *out = process;
    return SHOAL_OK;
}

void shoal_process_signal(shoal_process *process, int signal)
{
    send(process->fds[SOURCE_CONTROL], &signal, sizeof signal, MSG_NOSIGNAL | MSG_DONTWAIT);
    /* The supervisor may have been suspended along with the task. */
    kill(process->supervisor_pid, SIGCONT);
}

static void on_kill_timer(uv_timer_t *timer)
{
    shoal_process *process = timer->data;
    if (!shoal_timeout_continue(timer, on_kill_timer, &process->kill_remaining_ms)) {
        shoal_process_signal(process, SIGKILL);
    }
}

void shoal_process_kill_after(shoal_process *process, uint64_t delay_ms)
{
    uv_timer_t *timer = &process->kill_timer;
    if (!uv_is_active((uv_handle_t *)timer) ||
        delay_ms < uv_timer_get_due_in(timer) + process->kill_remaining_ms) {
        shoal_timeout_start(timer, on_kill_timer, delay_ms, &process->kill_remaining_ms);
    }
}

void shoal_process_set_output_paused(shoal_process *process, bool paused)
{
    for (int source = SOURCE_STDOUT; source <= SOURCE_STDERR; source++) {
        if (paused || process->at_eof[source]) {
            uv_poll_stop(&process->polls[source]);
        } else {
            uv_poll_start(&process->polls[source], UV_READABLE, on_output);
        }
    }
}

const char *shoal_get_executable_path(void)
{
    static char path[PATH_MAX];
    size_t size = sizeof path;
    return path[0] != '\0' || uv_exepath(path, &size) == 0 ? path : "shoal";
}
