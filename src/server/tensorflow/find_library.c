#include "server/tensorflow/find_library.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "server/tensorflow/c_api/c_api.h"
#include "server/tensorflow/child/protocol.h"
#include "server/tensorflow/spawn.h"

constexpr int QUERY_TIMEOUT_MS = 30000;

/* Prints the tensorflow package's directory. Imports neither it nor importlib, which would double
 * the interpreter's start time. Excludes the working directory, since clients can write there. */
static const char locate_script[] =
    "import posix, sys\n"
    "sys.path = [entry for entry in sys.path if entry]\n"
    "for finder in sys.meta_path:\n"
    "    spec = hasattr(finder, 'find_spec') and finder.find_spec('tensorflow', None)\n"
    "    if spec:\n"
    "        print(spec.submodule_search_locations[0], end='', flush=True)\n"
    "        break\n"
    "posix._exit(0)\n";

static bool is_file(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

/* Sets `path` to the library's real path. `location` is the library or its directory. */
static bool resolve_location(const char *location, char path[PATH_MAX])
{
    static const char *const names[] = {SHOAL_TF_LIBRARY_NAMES};
    char candidate[PATH_MAX + NAME_MAX];
    snprintf(candidate, sizeof candidate, "%s", location);
    for (size_t i = 0; i < SHOAL_COUNT_OF(names) && !is_file(candidate); i++) {
        snprintf(candidate, sizeof candidate, "%s/%s", location, names[i]);
    }
    return is_file(candidate) && realpath(candidate, path) != nullptr;
}

/* Reads `fd` to EOF into a NUL-terminated `output`. Returns false on a timeout or an error. */
static bool read_output(int fd, char output[PATH_MAX])
{
    struct pollfd readable = {.fd = fd, .events = POLLIN};
    size_t length = 0;
    ssize_t read_bytes = -1;
    while (TEMP_FAILURE_RETRY(poll(&readable, 1, QUERY_TIMEOUT_MS)) == 1 &&
           (read_bytes = read(fd, output + length, PATH_MAX - 1 - length)) > 0) {
        length += (size_t)read_bytes;
    }
    output[length] = '\0';
    return read_bytes == 0;
}

/* Runs the program `arguments`, and resolves the location that it prints. */
static bool query_program(const char *const *arguments, char path[PATH_MAX])
{
    int pipe_fds[2];
    if (pipe2(pipe_fds, O_CLOEXEC) != 0) {
        return false;
    }
    pid_t pid;
    shoal_redirection redirection = {.parent_fd = pipe_fds[1], .child_fd = STDOUT_FILENO};
    shoal_code code = shoal_spawn_program(arguments, &redirection, 1, &pid, nullptr);
    close(pipe_fds[1]);

    char output[PATH_MAX] = "";
    if (code == SHOAL_OK && !read_output(pipe_fds[0], output)) {
        kill(pid, SIGKILL);
    }
    close(pipe_fds[0]);
    if (code == SHOAL_OK) {
        shoal_reap_program(pid);
    }
    return output[0] != '\0' && resolve_location(output, path);
}

static bool query_python(const char *python, char path[PATH_MAX])
{
    return python != nullptr &&
           query_program((const char *[]){python, "-c", locate_script, nullptr}, path);
}

static bool query_virtual_env(const char *variable, char path[PATH_MAX])
{
    const char *root = getenv(variable);
    if (root == nullptr) {
        return false;
    }
    char python[PATH_MAX];
    snprintf(python, sizeof python, "%s/bin/python3", root);
    return query_python(python, path);
}

/* pip installs the command next to its environment's Python, which need not be activated. */
static bool query_sibling_python(char path[PATH_MAX])
{
    char program[PATH_MAX];
    if (realpath("/proc/self/exe", program) == nullptr) {
        return false;
    }
    *strrchr(program, '/') = '\0';
    char python[PATH_MAX + NAME_MAX];
    snprintf(python, sizeof python, "%s/python3", program);
    return is_file(python) && query_python(python, path);
}

static bool search_library(char path[PATH_MAX])
{
    bool is_host_python = shoal_starts_with(program_invocation_short_name, "python");
    return query_python(getenv("SHOAL_PYTHON"), path) ||
           query_python(is_host_python ? program_invocation_name : nullptr, path) ||
           query_virtual_env("VIRTUAL_ENV", path) || query_virtual_env("CONDA_PREFIX", path) ||
           query_sibling_python(path) || query_python("python3", path) ||
           query_program(
               (const char *[]){SHOAL_CHILD_NAME, "locate", SHOAL_TF_LIBRARY_NAMES, nullptr}, path);
}

/* Returns the configured library location, or nullptr. */
static const char *get_configured_location(const char *setting)
{
    const char *location = setting != nullptr ? setting : getenv("SHOAL_LIBTENSORFLOW");
    return location != nullptr && location[0] != '\0' ? location : nullptr;
}

static char cached_path[PATH_MAX];

static void search_and_cache(void)
{
    if (!search_library(cached_path)) {
        cached_path[0] = '\0';
    }
}

bool shoal_libtensorflow_is_available(const char *setting, char path[PATH_MAX])
{
    static pthread_once_t search_once = PTHREAD_ONCE_INIT;
    const char *location = get_configured_location(setting);
    if (location != nullptr) {
        return resolve_location(location, path);
    }
    pthread_once(&search_once, search_and_cache);
    return cached_path[0] != '\0' && resolve_location(cached_path, path);
}

shoal_code shoal_libtensorflow_find(const char *setting, char path[PATH_MAX], shoal_error *error)
{
    const char *location = get_configured_location(setting);
    bool is_configured = location != nullptr;
    if (is_configured ? resolve_location(location, path) : search_library(path)) {
        return SHOAL_OK;
    }
    return shoal_fail(error, SHOAL_NOT_FOUND,
                      "libtensorflow was not found%s%s; install TensorFlow in the server's Python "
                      "environment, or name the file with --libtensorflow or SHOAL_LIBTENSORFLOW",
                      is_configured ? " at " : "", is_configured ? location : "");
}
