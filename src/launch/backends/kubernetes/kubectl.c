#include "launch/backends/kubernetes/kubectl.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/text.h"
#include "launch/util/string_list.h"

constexpr int EXIT_CANNOT_EXECUTE = 127;
constexpr size_t STDERR_BYTES_MAX = 16 * SHOAL_KIB;

static void build_arguments(const shoal_kubectl_command *command, shoal_string_list *arguments)
{
    shoal_string_list_add(arguments, "kubectl");
    int namespace_length = (int)strcspn(command->scope, "/");
    const char *context = shoal_skip_prefix(command->scope + namespace_length, "/");
    if (namespace_length > 0) {
        shoal_string_list_add_format(arguments, "--namespace=%.*s", namespace_length,
                                     command->scope);
    }
    if (context[0] != '\0') {
        shoal_string_list_add_format(arguments, "--context=%s", context);
    }
    for (const char *const *argument = command->arguments; *argument != nullptr; argument++) {
        shoal_string_list_add(arguments, *argument);
    }
}

/* Runs in the child, of a process that may have threads. */
[[noreturn]] static void execute_kubectl(char **arguments, int stdin_fd,
                                         const shoal_kubectl *process, bool is_background,
                                         pid_t parent)
{
    if (is_background &&
        (setsid() < 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)) {
        _exit(1);
    }
    if (dup2(stdin_fd, STDIN_FILENO) >= 0 && dup2(process->stdout_fd, STDOUT_FILENO) >= 0 &&
        dup2(process->stderr_fd, STDERR_FILENO) >= 0) {
        execvp(arguments[0], arguments);
    }
    _exit(EXIT_CANNOT_EXECUTE);
}

shoal_code shoal_kubectl_start(const shoal_kubectl_command *command, shoal_kubectl *process,
                               shoal_error *error)
{
    shoal_string_list arguments = {};
    build_arguments(command, &arguments);
    *process = (shoal_kubectl){.stdout_fd = memfd_create("kubectl-stdout", MFD_CLOEXEC),
                               .stderr_fd = memfd_create("kubectl-stderr", MFD_CLOEXEC)};
    int stdin_fd = memfd_create("kubectl-stdin", MFD_CLOEXEC);
    bool is_prepared =
        !arguments.allocation_failed && stdin_fd >= 0 && process->stdout_fd >= 0 &&
        process->stderr_fd >= 0 &&
        (command->input == nullptr || json_dumpfd(command->input, stdin_fd, JSON_COMPACT) == 0) &&
        lseek(stdin_fd, 0, SEEK_SET) == 0;
    pid_t parent = getpid();
    pid_t child = is_prepared ? fork() : -1;
    if (child == 0) {
        execute_kubectl(arguments.items, stdin_fd, process, command->is_background, parent);
    }
    shoal_code code = SHOAL_OK;
    if (child < 0) {
        code = shoal_fail_errno(error, errno, "cannot start kubectl");
        shoal_kubectl_close(process);
    } else {
        process->pid = child;
    }
    if (stdin_fd >= 0) {
        close(stdin_fd);
    }
    shoal_string_list_free(&arguments);
    return code;
}

/* `options` are those of waitpid. */
static void reap_process(shoal_kubectl *process, int options)
{
    int status = -1;
    if (process->pid != 0 && TEMP_FAILURE_RETRY(waitpid(process->pid, &status, options)) != 0) {
        process->pid = 0;
        process->exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
    }
}

bool shoal_kubectl_is_running(shoal_kubectl *process)
{
    reap_process(process, WNOHANG);
    return process->pid != 0;
}

shoal_code shoal_kubectl_get_error(const shoal_kubectl *process, shoal_error *error)
{
    char text[STDERR_BYTES_MAX];
    ssize_t size_bytes = pread(process->stderr_fd, text, sizeof text - 1, 0);
    text[size_bytes > 0 ? size_bytes : 0] = '\0';
    if (process->exit_status == EXIT_CANNOT_EXECUTE && text[0] == '\0') {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "--on kubernetes needs kubectl on PATH");
    }
    /* Warnings, and log lines such as "E0102 15:04:05.000000 ...", precede the first error. */
    const char *message = "it printed no error";
    for (char *rest = text, *line; (line = strsep(&rest, "\n")) != nullptr;) {
        bool is_log = line[0] != '\0' && strspn(line + 1, "0123456789") == strlen("0102");
        message = line[0] != '\0' ? line : message;
        if (line[0] != '\0' && !is_log && !shoal_starts_with(line, "Warning: ")) {
            break;
        }
    }
    bool is_forbidden = strstr(message, "(Forbidden)") != nullptr;
    const char *cause = strstr(message, "\"STDIN\": ");
    return shoal_fail(
        error, is_forbidden ? SHOAL_PERMISSION_DENIED : SHOAL_UNAVAILABLE, "kubectl: %s",
        cause != nullptr ? cause + strlen("\"STDIN\": ") : shoal_skip_prefix(message, "error: "));
}

void shoal_kubectl_close(shoal_kubectl *process)
{
    if (shoal_kubectl_is_running(process)) {
        kill(process->pid, SIGKILL);
        reap_process(process, 0);
    }
    const int fds[] = {process->stdout_fd, process->stderr_fd};
    for (size_t i = 0; i < SHOAL_COUNT_OF(fds); i++) {
        if (fds[i] >= 0) {
            close(fds[i]);
        }
    }
}

shoal_code shoal_kubectl_run(const shoal_kubectl_command *command, json_t **output,
                             shoal_error *error)
{
    shoal_kubectl process;
    SHOAL_TRY(shoal_kubectl_start(command, &process, error));
    reap_process(&process, 0);
    shoal_code code =
        process.exit_status == 0 ? SHOAL_OK : shoal_kubectl_get_error(&process, error);
    if (code == SHOAL_OK && output != nullptr) {
        lseek(process.stdout_fd, 0, SEEK_SET);
        *output = json_loadfd(process.stdout_fd, 0, nullptr);
        if (*output == nullptr) {
            code = shoal_fail(error, SHOAL_UNAVAILABLE, "the output of 'kubectl %s' is not JSON",
                              command->arguments[0]);
        }
    }
    shoal_kubectl_close(&process);
    return code;
}
