#include "launch/agent/signal_targets.h"

#include <dirent.h>
#include <limits.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/array.h"
#include "base/text.h"

constexpr size_t PROC_PATH_BYTES = 32;

typedef struct process_info {
    pid_t pid;
    pid_t parent_pid;
    uint64_t ignored_signals; /* Bit N - 1 is signal N. */
    uint64_t caught_signals;
    bool is_zombie;
} process_info;

/* The live processes of the caller's session. A process that has left it is a daemon, and gets only
 * the final SIGKILL. */
typedef struct process_table {
    process_info *items;
    size_t count;
    size_t capacity;
} process_table;

bool shoal_is_stop_signal(int signal_number)
{
    return signal_number == SIGINT || signal_number == SIGTERM || signal_number == SIGHUP ||
           signal_number == SIGQUIT;
}

/* Returns false if the process no longer exists. */
static bool read_process_info(pid_t pid, process_info *out)
{
    char path[PROC_PATH_BYTES];
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    FILE *status = fopen(path, "re");
    if (status == nullptr) {
        return false;
    }
    *out = (process_info){.pid = pid};
    for (char line[128]; fgets(line, sizeof line, status) != nullptr;) {
        const char *value = line + strcspn(line, "\t");
        if (shoal_starts_with(line, "State:")) {
            out->is_zombie = shoal_starts_with(value, "\tZ");
        } else if (shoal_starts_with(line, "Threads:")) {
            /* The state is that of the main thread, which may exit before the others. */
            out->is_zombie &= strtol(value, nullptr, 10) == 1;
        } else if (shoal_starts_with(line, "PPid:")) {
            out->parent_pid = (pid_t)strtol(value, nullptr, 10);
        } else if (shoal_starts_with(line, "SigIgn:")) {
            out->ignored_signals = strtoull(value, nullptr, 16);
        } else if (shoal_starts_with(line, "SigCgt:")) {
            out->caught_signals = strtoull(value, nullptr, 16);
        }
    }
    fclose(status);
    return true;
}

/* Includes `program_pid` even if it has left the session. Fails if /proc does not list the caller,
 * as when it belongs to another pid namespace. */
static bool read_process_table(process_table *table, pid_t program_pid)
{
    DIR *directory = opendir("/proc");
    if (directory == nullptr) {
        return false;
    }
    pid_t own_session = getsid(0);
    bool has_caller = false;
    bool has_memory = true;
    for (const struct dirent *entry; has_memory && (entry = readdir(directory)) != nullptr;) {
        pid_t pid = (pid_t)strtol(entry->d_name, nullptr, 10);
        process_info info;
        if (pid > 0 && (pid == program_pid || getsid(pid) == own_session) &&
            read_process_info(pid, &info) && !info.is_zombie) {
            has_caller |= pid == getpid() && info.parent_pid == getppid();
            has_memory = SHOAL_ARRAY_RESERVE(table->items, table->capacity, table->count + 1);
            if (has_memory) {
                table->items[table->count++] = info;
            }
        }
    }
    closedir(directory);
    return has_caller && has_memory;
}

static bool has_signal(uint64_t signals, int signal_number)
{
    return (signals >> (signal_number - 1) & 1) != 0;
}

/* A shell ignores both signals in its background commands. system() and time(1) ignore both while
 * they wait for a child. */
static bool ignores_keyboard_signals(const process_info *process)
{
    return has_signal(process->ignored_signals, SIGINT) &&
           has_signal(process->ignored_signals, SIGQUIT);
}

/* Returns whether the executable's file name is in the null-terminated `names`. The command name
 * would not do: for a script with a #! line it is the script's. */
static bool runs_executable(const process_info *process, const char *const *names)
{
    char link_path[PROC_PATH_BYTES];
    char executable[PATH_MAX] = "";
    snprintf(link_path, sizeof link_path, "/proc/%d/exe", process->pid);
    if (readlink(link_path, executable, sizeof executable - 1) < 0) {
        return false;
    }
    /* Drops a version, as in "ksh93" and "zsh-5.9", and the suffix " (deleted)". */
    char *name = basename(executable);
    name[strspn(name, SHOAL_LETTERS)] = '\0';
    while (*names != nullptr && strcmp(*names, name) != 0) {
        names++;
    }
    return *names != nullptr;
}

static bool is_shell(const process_info *process)
{
    static const char *const names[] = {"sh",   "ash", "bash", "busybox", "csh", "dash",
                                        "fish", "ksh", "mksh", "tcsh",    "zsh", nullptr};
    return runs_executable(process, names);
}

/* These forward neither SIGINT nor SIGQUIT reliably, because they assume that the terminal has sent
 * it to their children too. */
static bool is_command_runner(const process_info *process)
{
    return runs_executable(process, (const char *const[]){"go", "make", "uv", "uvx", nullptr});
}

/* Returns the inode number of the process's stdin, or 0 if that is not a pipe. */
static ino_t get_stdin_pipe(pid_t pid)
{
    char path[PROC_PATH_BYTES];
    snprintf(path, sizeof path, "/proc/%d/fd/0", pid);
    struct stat status;
    return stat(path, &status) == 0 && S_ISFIFO(status.st_mode) ? status.st_ino : 0;
}

/* A filter in a pipeline exits at the end of its input. Stopping it earlier would break the output
 * of the program that is saving. */
static bool is_output_filter(const process_info *process)
{
    static const char *const names[] = {"awk",  "cat", "cut", "gawk", "grep", "gzip",
                                        "mawk", "sed", "tee", "tr",   nullptr};
    if (!runs_executable(process, names)) {
        return false;
    }
    ino_t stdin_pipe = get_stdin_pipe(process->pid);
    return stdin_pipe != 0 && stdin_pipe != get_stdin_pipe(process->parent_pid);
}

static bool has_child(const process_table *table, pid_t pid)
{
    for (size_t i = 0; i < table->count; i++) {
        if (table->items[i].parent_pid == pid) {
            return true;
        }
    }
    return false;
}

/* Appends `process` and the commands that it wraps to `targets`, which has capacity for the whole
 * table. */
static void select_targets(const process_table *table, const process_info *process,
                           int signal_number, shoal_signal_targets *targets)
{
    bool is_parent = has_child(table, process->pid);
    bool is_discarded =
        (signal_number == SIGINT || signal_number == SIGQUIT) &&
        (ignores_keyboard_signals(process) || (is_parent && is_command_runner(process)));
    bool is_caught = has_signal(process->caught_signals, signal_number);
    bool is_wrapper = is_parent && (is_discarded || is_shell(process));

    /* SIGUSR1 would terminate a shell without a trap, and with it the task. */
    bool is_exempt = is_wrapper && !is_caught && !shoal_is_stop_signal(signal_number);
    if (!is_discarded && !is_exempt && targets->count < table->count) {
        targets->pids[targets->count++] = process->pid;
    }
    for (size_t i = 0; is_wrapper && i < table->count; i++) {
        /* A trap decides about background commands, but runs only after a foreground command. */
        const process_info *child = &table->items[i];
        if (child->parent_pid == process->pid && !is_output_filter(child) &&
            !(is_caught && ignores_keyboard_signals(child))) {
            select_targets(table, child, signal_number, targets);
        }
    }
}

bool shoal_signal_targets_send(shoal_signal_targets *targets, pid_t program_pid, int signal_number)
{
    process_table table = {};
    targets->count = 0;
    bool is_ready = read_process_table(&table, program_pid) &&
                    SHOAL_ARRAY_RESERVE(targets->pids, targets->capacity, table.count);
    for (size_t i = 0; is_ready && i < table.count; i++) {
        const process_info *process = &table.items[i];
        if (program_pid != 0 ? process->pid == program_pid
                             : process->parent_pid == getpid() && !is_output_filter(process)) {
            select_targets(&table, process, signal_number, targets);
        }
    }
    free(table.items);

    for (size_t i = 0; i < targets->count; i++) {
        kill(targets->pids[i], signal_number);
    }
    return is_ready;
}

void shoal_signal_targets_remove_exited(shoal_signal_targets *targets)
{
    size_t live_count = 0;
    for (size_t i = 0; i < targets->count; i++) {
        if (kill(targets->pids[i], 0) == 0) {
            targets->pids[live_count++] = targets->pids[i];
        }
    }
    targets->count = live_count;
}
