#include "launch/agent/supervisor.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <uv.h>

#include "base/clock.h"
#include "launch/agent/signal_targets.h"

constexpr int CONTROL_FD = 3; /* The control socket's descriptor in the supervisor. */
constexpr int EXIT_CANNOT_RUN = 126;
constexpr int EXIT_NOT_FOUND = 127;

/* Time for the program's remaining descendants, such as a `tee` of its output, to finish. */
constexpr int LINGER_MS = 200;

/* Time for a sender that signals every process, one at a time, to reach the supervisor. */
constexpr long BROADCAST_TIMEOUT_NS = 500'000'000;

/* RLIMIT_NOFILE before shoal_supervisor_prepare_parent raised it. */
static struct rlimit original_fd_limit;

void shoal_supervisor_prepare_parent(void)
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (original_fd_limit.rlim_max == 0 && getrlimit(RLIMIT_NOFILE, &original_fd_limit) == 0) {
        rlim_t hard_limit = original_fd_limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){hard_limit, hard_limit});
    }
}

/* Returns whether an unreaped child matches `id_type` and `pid`, as in waitid(). */
static bool has_child(idtype_t id_type, pid_t pid)
{
    siginfo_t info;
    return waitid(id_type, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

/* Sends SIGKILL to all children and returns their number. This is free of races, because a child's
 * pid cannot be reused until it is reaped. */
static size_t kill_children(void)
{
    DIR *processes = opendir("/proc");
    if (processes == nullptr) {
        return 0;
    }
    size_t killed = 0;
    for (const struct dirent *entry; (entry = readdir(processes)) != nullptr;) {
        pid_t pid = (pid_t)strtol(entry->d_name, nullptr, 10);
        killed += pid > 0 && has_child(P_PID, pid) && kill(pid, SIGKILL) == 0;
    }
    closedir(processes);
    return killed;
}

void shoal_kill_descendants(void)
{
    /* Each generation's children are reparented to this process when it dies. */
    size_t killed;
    while (has_child(P_ALL, 0) && (killed = kill_children()) > 0) {
        while (killed-- > 0) {
            wait(nullptr);
        }
    }
}

/* Describes the errno value from exec, with a hint for common mistakes where strerror() would
 * mislead. */
static const char *describe_exec_error(const char *name, int error_number)
{
    struct stat status;
    bool is_file = stat(name, &status) == 0 && S_ISREG(status.st_mode);
    if (is_file && (error_number == ENOENT || error_number == EACCES) && access(name, X_OK) != 0) {
        return "it is not executable; put its interpreter before it, as in 'python train.py'";
    }
    if (error_number != ENOENT) {
        return strerror(error_number);
    }
    if (is_file) {
        return strchr(name, '/') == nullptr ? "it is not on PATH; put ./ before it"
                                            : "its interpreter is missing; check its #! line, and "
                                              "check for Windows line endings";
    }
    if (strchr(name, '=') != nullptr) {
        return "no such program; variables are set with --env";
    }
    return strchr(name, ' ') != nullptr ? "no such program; a whole command line needs 'sh -c'"
                                        : strerror(error_number);
}

[[noreturn]] static void exit_with_exec_error(const char *name)
{
    int error_number = errno;
    dprintf(STDERR_FILENO, "shoal: cannot run '%s': %s\n", name,
            describe_exec_error(name, error_number));
    _exit(error_number == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

[[noreturn]] static void exec_program(const shoal_program *program, pid_t supervisor_pid)
{
    /* A new process group, not a new session: the kernel's autogroup scheduling treats each session
     * separately, so sched_yield() would no longer yield to other members. */
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != supervisor_pid) {
        _exit(EXIT_CANNOT_RUN);
    }
    if (original_fd_limit.rlim_max != 0) {
        setrlimit(RLIMIT_NOFILE, &original_fd_limit);
    }
    for (int signal_number = 1; signal_number < NSIG; signal_number++) {
        signal(signal_number, SIG_DFL);
    }
    sigset_t empty_set;
    sigemptyset(&empty_set);
    sigprocmask(SIG_SETMASK, &empty_set, nullptr);

    environ = (char **)program->environment;
    if (program->directory != nullptr && chdir(program->directory) == 0) {
        setenv("PWD", program->directory, 1);
    }
    execvp(program->arguments[0], program->arguments);
    exit_with_exec_error(program->arguments[0]);
}

/* Uses vfork() to avoid a second copy of the address space. That is safe because the supervisor has
 * one thread and does not use the environment that the child modifies. */
static pid_t start_program(const shoal_program *program)
{
    pid_t supervisor_pid = getpid();
    /* NOLINTBEGIN(clang-analyzer-*.vfork, clang-analyzer-unix.Vfork, bugprone-unsafe-functions) */
    pid_t pid = vfork();
    if (pid == 0) {
        exec_program(program, supervisor_pid);
    }
    /* NOLINTEND(clang-analyzer-*.vfork, clang-analyzer-unix.Vfork, bugprone-unsafe-functions) */
    return pid;
}

typedef struct supervisor_state {
    pid_t program_pid;
    bool has_exited;
    bool spares_children;
    bool stopping;        /* A stop signal was sent to the program. */
    bool orphaned;        /* The agent has died. */
    uint64_t deadline_ms; /* When all remaining descendants are killed. */
    uint64_t grace_ms;
    bool is_released;
    int output_read_fds[2]; /* The other ends of a releasable program's output pipes, or -1. */
    shoal_signal_targets stop_targets; /* The processes that are handling a stop signal. */
} supervisor_state;

static void send_to_agent(int value)
{
    send(CONTROL_FD, &value, sizeof value, MSG_NOSIGNAL);
}

/* Reaps exited children and reports the program's wait status. Returns false if no child
 * remains. */
static bool reap_children(supervisor_state *state)
{
    int status;
    pid_t pid;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
        if (pid == state->program_pid) {
            send_to_agent(status);
            state->has_exited = true;
            state->deadline_ms = shoal_now_ms() + LINGER_MS;
        }
    }
    return pid == 0;
}

static void signal_program(const supervisor_state *state, int signal_number)
{
    /* The program may have moved to another process group. */
    if (!state->has_exited && getpgid(state->program_pid) != state->program_pid) {
        kill(state->program_pid, signal_number);
    }
    kill(-state->program_pid, signal_number);
}

/* Sends `signal_number` to the processes that are to handle it, and to the program's whole process
 * group if they cannot be determined. */
static void forward_signal(supervisor_state *state, int signal_number)
{
    bool is_stop = shoal_is_stop_signal(signal_number);
    bool is_selective = is_stop || signal_number == SIGUSR1 || signal_number == SIGUSR2;
    shoal_signal_targets user_targets = {};
    if (!state->spares_children || !is_selective ||
        !shoal_signal_targets_send(is_stop ? &state->stop_targets : &user_targets,
                                   state->has_exited ? 0 : state->program_pid, signal_number)) {
        signal_program(state, signal_number);
        state->spares_children &= !is_stop;
    }
    free(user_targets.pids);
    if (is_stop) {
        signal_program(state, SIGCONT);
        state->stopping = true;
    }
}

/* Returns whether `signal_number` is pending or arrives within BROADCAST_TIMEOUT_NS, and consumes
 * it. */
static bool receive_signal(int signal_number)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, signal_number);
    return sigtimedwait(&signals, nullptr, &(struct timespec){.tv_nsec = BROADCAST_TIMEOUT_NS}) > 0;
}

/* Forwards one signal from the agent, or starts the grace period if the control socket has closed.
 * Returns false if all descendants must be killed now. */
static bool handle_agent_message(supervisor_state *state)
{
    int signal_number;
    if (recv(CONTROL_FD, &signal_number, sizeof signal_number, 0) != sizeof signal_number) {
        state->orphaned = true;
        if (state->is_released && !state->stopping) {
            return true;
        }
        state->deadline_ms = shoal_now_ms() + state->grace_ms;
        signal_number = state->grace_ms > 0 ? SIGTERM : SIGKILL;
    }
    if (signal_number == SHOAL_SUPERVISOR_RELEASE) {
        state->is_released = true;
        return true;
    }
    if (signal_number & SHOAL_SIGNAL_UNLESS_BROADCAST) {
        signal_number &= ~SHOAL_SIGNAL_UNLESS_BROADCAST;
        if (receive_signal(signal_number)) {
            return true;
        }
    }
    forward_signal(state, signal_number);
    return signal_number != SIGKILL;
}

/* Once the program and all recipients of the stop signal have exited, sends SIGTERM to the
 * processes that they left behind. These were spared, or are the program of a wrapper that died. */
static void stop_remaining_processes(supervisor_state *state)
{
    shoal_signal_targets_remove_exited(&state->stop_targets);
    if (state->stop_targets.count == 0) {
        forward_signal(state, SIGTERM);
    }
    if (state->stop_targets.count > 0 && !state->orphaned) {
        state->deadline_ms = shoal_now_ms() + LINGER_MS;
    }
}

/* Returns whether the descendants may keep running. A wrapper script exits immediately on SIGTERM,
 * while its child may need the whole grace period. So the recipients of a stop signal may run until
 * the agent sends SIGKILL. */
static bool may_keep_running(const supervisor_state *state)
{
    bool has_recipient =
        state->spares_children ? state->stop_targets.count > 0 : kill(-state->program_pid, 0) == 0;
    return shoal_now_ms() < state->deadline_ms ||
           (state->stopping && !state->orphaned && has_recipient);
}

static void discard_output(int *fd)
{
    char data[PIPE_BUF];
    if (read(*fd, data, sizeof data) == 0) {
        close(*fd);
        *fd = -1;
    }
}

static void supervise_program(supervisor_state *state, int sigchld_fd)
{
    while (reap_children(state) && may_keep_running(state)) {
        if (state->stopping && state->has_exited && state->spares_children) {
            stop_remaining_processes(state);
        }
        struct pollfd ready[] = {
            {.fd = state->orphaned ? -1 : CONTROL_FD, .events = POLLIN},
            {.fd = sigchld_fd, .events = POLLIN},
            {.fd = state->orphaned ? state->output_read_fds[0] : -1, .events = POLLIN},
            {.fd = state->orphaned ? state->output_read_fds[1] : -1, .events = POLLIN}};
        poll(ready, SHOAL_COUNT_OF(ready), state->deadline_ms == UINT64_MAX ? -1 : LINGER_MS / 4);
        for (size_t i = 0; i < SHOAL_COUNT_OF(state->output_read_fds); i++) {
            if (ready[2 + i].revents != 0) {
                discard_output(&state->output_read_fds[i]);
            }
        }
        struct signalfd_siginfo info;
        if ((ready[0].revents != 0 && !handle_agent_message(state)) ||
            (ready[1].revents != 0 && read(sigchld_fd, &info, sizeof info) < 0)) {
            break;
        }
    }

    if (has_child(P_ALL, 0)) {
        signal_program(state, SIGKILL);
    }
    int status;
    if (!state->has_exited && waitpid(state->program_pid, &status, 0) > 0) {
        send_to_agent(status);
    }
    shoal_kill_descendants();
    free(state->stop_targets.pids);
}

/* Reading /dev/tty would stop the program with SIGTTIN. If it cannot be opened, password prompts
 * use stdin instead. */
static void detach_from_controlling_terminal(void)
{
    int fd = open("/dev/tty", O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        ioctl(fd, TIOCNOTTY);
        close(fd);
    }
}

/* Closes all descriptors except the program's standard streams, its inherited one and the control
 * socket. */
static void set_up_descriptors(const shoal_program *program, const int output_fds[2],
                               int control_fd)
{
    if (program->terminal != nullptr) {
        dup2(shoal_terminal_input_get_task_fd(program->terminal), STDIN_FILENO);
    }
    dup2(output_fds[0], STDOUT_FILENO);
    dup2(output_fds[1], STDERR_FILENO);
    /* A duplicate, since the original may have either of the next two numbers. */
    int inherited_fd = program->inherited_fd != 0
                           ? fcntl(program->inherited_fd, F_DUPFD, SHOAL_INHERITED_FD + 1)
                           : -1;
    dup2(control_fd, CONTROL_FD);
    fcntl(CONTROL_FD, F_SETFD, FD_CLOEXEC);
    bool inherits = inherited_fd >= 0 && dup2(inherited_fd, SHOAL_INHERITED_FD) >= 0;
    closefrom((inherits ? SHOAL_INHERITED_FD : CONTROL_FD) + 1);
    if (program->terminal != nullptr) {
        detach_from_controlling_terminal();
    } else if (!program->shares_stdin) {
        close(STDIN_FILENO);
        open("/dev/null", O_RDONLY);
    }
}

/* The supervisor's main function. It keeps all signals blocked, and leaves the agent's process
 * group so that signals to that group do not reach it. */
[[noreturn]] static void run_supervisor(const shoal_program *program, const int output_fds[2],
                                        int control_fd)
{
    if (program->may_be_released) {
        setsid();
    } else {
        setpgid(0, 0);
    }
    /* Killing a job by its command line (pkill -f) must not match the processes that clean up after
     * it. The title is documented, so it must not change. */
    uv_set_process_title("keeper");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    signal(SIGCHLD, SIG_DFL);
    set_up_descriptors(program, output_fds, control_fd);

    sigset_t sigchld_set;
    sigemptyset(&sigchld_set);
    sigaddset(&sigchld_set, SIGCHLD);
    int sigchld_fd = signalfd(-1, &sigchld_set, SFD_CLOEXEC);
    supervisor_state state = {.program_pid = sigchld_fd < 0 ? -1 : start_program(program),
                              .spares_children = program->spares_children,
                              .deadline_ms = UINT64_MAX,
                              .grace_ms = program->grace_ms,
                              .output_read_fds = {-1, -1}};
    if (state.program_pid < 0) {
        exit_with_exec_error(program->arguments[0]);
    }
    if (program->may_be_released) { /* Without a reader, its writes would raise SIGPIPE. */
        state.output_read_fds[0] = open("/proc/self/fd/1", O_RDONLY | O_NONBLOCK);
        state.output_read_fds[1] = open("/proc/self/fd/2", O_RDONLY | O_NONBLOCK);
    }
    for (int fd = 0; fd < CONTROL_FD; fd++) {
        close(fd);
    }
    send_to_agent(state.program_pid);
    supervise_program(&state, sigchld_fd);
    _exit(0);
}

shoal_code shoal_supervisor_start(const shoal_program *program, const int output_fds[2],
                                  shoal_supervisor *out, shoal_error *error)
{
    int control_fds[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, control_fds) != 0) {
        return shoal_fail_errno(error, errno, "cannot start '%s'", program->arguments[0]);
    }

    sigset_t all_signals;
    sigset_t previous;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous);
    pid_t pid = fork();
    if (pid == 0) {
        run_supervisor(program, output_fds, control_fds[1]);
    }
    int error_number = errno;
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);

    close(control_fds[1]);
    if (pid < 0) {
        close(control_fds[0]);
        return shoal_fail_errno(error, error_number, "cannot start '%s'", program->arguments[0]);
    }
    *out = (shoal_supervisor){.pid = pid, .control_fd = control_fds[0]};
    return SHOAL_OK;
}
