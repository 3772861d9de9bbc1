#include "launch/agent/slot_table.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "launch/agent/port_reservation.h"

constexpr int EXIT_CANNOT_START = 126;

/* One start of a task. It remains in the table until its last descendant has exited, which can be
 * after its slot has been reused. */
typedef struct task_attempt {
    struct task_attempt *prev;
    struct task_attempt *next;
    shoal_slot_table *table;
    uint32_t slot_index;
    shoal_process *process;
    shoal_log_stream_id streams[2];
    uint64_t stream_offsets[2];
    bool stopping;
    bool reported; /* The exit was reported and the slot is free. Only descendants remain. */
    size_t stderr_tail_bytes;
    char stderr_tail[SHOAL_STDERR_TAIL_BYTES_MAX];
} task_attempt;

typedef struct task_slot {
    int port_fd;
    int listen_fd;        /* Held for a replicated server, or 0. */
    task_attempt *latest; /* nullptr after the attempt's last process has exited. */
} task_slot;

struct shoal_slot_table {
    uv_loop_t *loop;
    const shoal_slot_table_callbacks *callbacks;
    void *context;
    bool shares_stdin;
    bool paused;
    task_attempt *attempts;
    uint32_t count;
    uint32_t port_count;
    uint32_t *ports;
    task_slot slots[];
};

shoal_code shoal_slot_table_new(uv_loop_t *loop, uint32_t count, uint16_t first_port,
                                bool shares_stdin, const shoal_slot_table_callbacks *callbacks,
                                void *context, shoal_slot_table **out, shoal_error *error)
{
    shoal_slot_table *table = calloc(1, sizeof *table + (count + 1) * sizeof(task_slot));
    uint32_t *ports = calloc(count + 1, sizeof *ports);
    if (table == nullptr || ports == nullptr) {
        free(table);
        free(ports);
        return shoal_fail_memory(error, "the slot table");
    }
    *table = (shoal_slot_table){.loop = loop,
                                .callbacks = callbacks,
                                .context = context,
                                .shares_stdin = shares_stdin,
                                .count = count,
                                .ports = ports};
    ports[0] = first_port;
    for (uint32_t i = 0; i <= count; i++) {
        shoal_code code = shoal_port_reserve(&table->slots[i].port_fd, &ports[i], error);
        if (code != SHOAL_OK) {
            shoal_slot_table_free(table);
            return code;
        }
        table->port_count++;
    }
    shoal_port_set_exclusive(table->slots[count].port_fd, false); /* MASTER_PORT. */
    *out = table;
    return SHOAL_OK;
}

static void close_listening_socket(task_slot *slot)
{
    if (slot->listen_fd != 0) {
        close(slot->listen_fd);
        slot->listen_fd = 0;
    }
}

void shoal_slot_table_free(shoal_slot_table *table)
{
    for (uint32_t i = 0; i < table->port_count; i++) {
        close(table->slots[i].port_fd);
        close_listening_socket(&table->slots[i]);
    }
    free(table->ports);
    free(table);
}

uint32_t *shoal_slot_table_get_ports(const shoal_slot_table *table)
{
    return table->ports;
}

bool shoal_slot_table_is_empty(const shoal_slot_table *table)
{
    return table->attempts == nullptr;
}

static void report_exit(shoal_slot_table *table, uint32_t index, shoal_exit_info exit_info,
                        const char *stderr_tail, size_t stderr_tail_bytes)
{
    Shoal__Exited exited = SHOAL__EXITED__INIT;
    exited.slot = index;
    exited.status = (uint32_t)exit_info.status;
    exited.signal = (uint32_t)exit_info.signal;
    exited.stderr_tail = (ProtobufCBinaryData){stderr_tail_bytes, (uint8_t *)stderr_tail};
    table->callbacks->on_exit(table->context, &exited);
}

static void report_attempt_exit(task_attempt *attempt, shoal_exit_info exit_info)
{
    if (!attempt->reported) {
        attempt->reported = true;
        report_exit(attempt->table, attempt->slot_index, exit_info, attempt->stderr_tail,
                    attempt->stderr_tail_bytes);
    }
}

static void on_process_start(void *context, pid_t pid)
{
    const task_attempt *attempt = context;
    Shoal__Started started = SHOAL__STARTED__INIT;
    started.slot = attempt->slot_index;
    started.pid = (uint32_t)pid;
    attempt->table->callbacks->on_start(attempt->table->context, &started);
}

static void on_output(void *context, bool is_stderr, const char *data, size_t size_bytes)
{
    task_attempt *attempt = context;
    if (is_stderr) {
        size_t new_bytes = shoal_min(size_bytes, sizeof attempt->stderr_tail);
        size_t kept_bytes =
            shoal_min(attempt->stderr_tail_bytes, sizeof attempt->stderr_tail - new_bytes);
        memmove(attempt->stderr_tail,
                attempt->stderr_tail + attempt->stderr_tail_bytes - kept_bytes, kept_bytes);
        memcpy(attempt->stderr_tail + kept_bytes, data + size_bytes - new_bytes, new_bytes);
        attempt->stderr_tail_bytes = kept_bytes + new_bytes;
    }
    attempt->table->callbacks->on_output(attempt->table->context, &attempt->streams[is_stderr],
                                         attempt->stream_offsets[is_stderr], data, size_bytes);
    attempt->stream_offsets[is_stderr] += size_bytes;
}

/* Reports an unexpected failure immediately. Any other exit is reported by on_process_close,
 * because descendants may still be saving files or writing output. */
static void on_process_exit(void *context, shoal_exit_info exit_info)
{
    task_attempt *attempt = context;
    if ((exit_info.status != 0 || exit_info.signal != 0) && !attempt->stopping) {
        report_attempt_exit(attempt, exit_info);
    }
}

static void on_process_close(void *context, shoal_exit_info exit_info)
{
    task_attempt *attempt = context;
    shoal_slot_table *table = attempt->table;
    DL_DELETE(table->attempts, attempt);
    if (table->slots[attempt->slot_index].latest == attempt) {
        table->slots[attempt->slot_index].latest = nullptr;
    }
    for (size_t i = 0; i < SHOAL_COUNT_OF(attempt->streams); i++) {
        table->callbacks->on_output(table->context, &attempt->streams[i],
                                    attempt->stream_offsets[i], nullptr, 0);
    }
    report_attempt_exit(attempt, exit_info);
    free(attempt);
    if (table->attempts == nullptr) {
        table->callbacks->on_empty(table->context);
    }
}

/* Opens or closes the slot's listening socket, as its next task requires. */
static shoal_code prepare_listening_socket(task_slot *slot, const shoal_task_context *task_context,
                                           const Shoal__Start *start, shoal_error *error)
{
    if (!shoal_task_has_held_socket(task_context->config, start)) {
        close_listening_socket(slot);
        return SHOAL_OK;
    }
    const Shoal__Cluster *cluster = task_context->cluster;
    for (size_t i = 0; slot->listen_fd == 0 && cluster != nullptr && i < cluster->n_roles; i++) {
        const Shoal__Cluster__Role *role = cluster->roles[i];
        if (strcmp(role->name, start->role) == 0 && start->task_index < role->n_addresses) {
            SHOAL_TRY(
                shoal_port_listen(role->addresses[start->task_index], &slot->listen_fd, error));
        }
    }
    return SHOAL_OK;
}

static shoal_code start_process(task_attempt *attempt, const shoal_task_context *task_context,
                                const Shoal__Start *start, shoal_error *error)
{
    static const shoal_process_callbacks callbacks = {on_process_start, on_output, on_process_exit,
                                                      on_process_close};
    const shoal_job_config *config = task_context->config;
    if (config->n_files + config->n_archives > 0 && config->working_directory[0] != '\0' &&
        access(config->working_directory, X_OK) != 0) {
        return shoal_fail_errno(error, errno,
                                "--file and --archive need a --dir that all hosts share: %s",
                                config->working_directory);
    }
    task_slot *slot = &attempt->table->slots[start->slot];
    SHOAL_TRY(prepare_listening_socket(slot, task_context, start, error));
    shoal_task_command command;
    shoal_code code = shoal_task_command_build(task_context, start, &command, error);
    if (code == SHOAL_OK) {
        shoal_program program = {
            .arguments = command.arguments.items,
            .environment = command.environment.items,
            .directory = config->working_directory,
            .inherited_fd = slot->listen_fd,
            .spares_children = true,
            .terminal = start->serve ? nullptr : task_context->terminal,
            .shares_stdin =
                attempt->table->shares_stdin &&
                (isatty(STDIN_FILENO) ? !start->serve : start->world_size > 0 && start->rank == 0),
        };
        code = shoal_process_start(attempt->table->loop, &program, &callbacks, attempt,
                                   &attempt->process, error);
    }
    shoal_task_command_free(&command);
    return code;
}

static shoal_code start_attempt(shoal_slot_table *table, const shoal_task_context *task_context,
                                const Shoal__Start *start, shoal_error *error)
{
    task_attempt *attempt = calloc(1, sizeof *attempt);
    if (attempt == nullptr) {
        return shoal_fail_memory(error, "a task");
    }
    attempt->table = table;
    attempt->slot_index = start->slot;
    for (uint32_t i = 0; i < SHOAL_COUNT_OF(attempt->streams); i++) {
        shoal_log_stream_id *stream = &attempt->streams[i];
        snprintf(stream->role, sizeof stream->role, "%s", start->role);
        stream->task_index = start->task_index;
        stream->attempt = start->attempt;
        stream->is_stderr = i;
    }
    shoal_code code = start_process(attempt, task_context, start, error);
    if (code != SHOAL_OK) {
        free(attempt);
        return code;
    }
    shoal_process_set_output_paused(attempt->process, table->paused);
    DL_APPEND(table->attempts, attempt);
    table->slots[start->slot].latest = attempt;
    return SHOAL_OK;
}

shoal_code shoal_slot_table_start_task(shoal_slot_table *table,
                                       const shoal_task_context *task_context,
                                       const Shoal__Start *start, shoal_error *error)
{
    task_attempt *previous =
        start->slot < table->count ? table->slots[start->slot].latest : nullptr;
    if (start->slot >= table->count || (previous != nullptr && !previous->reported)) {
        return shoal_fail(error, SHOAL_INTERNAL, "slot %u is not free", start->slot);
    }
    if (previous != nullptr) {
        shoal_process_signal(previous->process, SIGKILL);
    }

    shoal_port_set_exclusive(table->slots[start->slot].port_fd, start->serve);
    shoal_error failure;
    if (start_attempt(table, task_context, start, &failure) != SHOAL_OK) {
        report_exit(table, start->slot, (shoal_exit_info){.status = EXIT_CANNOT_START},
                    failure.message, strlen(failure.message));
    }
    return SHOAL_OK;
}

static void stop_attempt(task_attempt *attempt, int signal, uint64_t grace_ms)
{
    if (signal != 0 && (!attempt->stopping || signal == SIGKILL)) {
        shoal_process_signal(attempt->process, signal);
    }
    attempt->stopping = true;
    shoal_process_kill_after(attempt->process, grace_ms);
}

/* Returns nullptr if no task is running in slot `index`. */
static task_attempt *find_running_attempt(const shoal_slot_table *table, uint32_t index)
{
    task_attempt *attempt = index < table->count ? table->slots[index].latest : nullptr;
    return attempt != nullptr && !attempt->reported ? attempt : nullptr;
}

void shoal_slot_table_stop_task(shoal_slot_table *table, uint32_t index, int signal,
                                uint64_t grace_ms)
{
    task_attempt *attempt = find_running_attempt(table, index);
    if (attempt != nullptr) {
        stop_attempt(attempt, signal, grace_ms);
    }
}

void shoal_slot_table_stop_all(shoal_slot_table *table, int signal, uint64_t grace_ms)
{
    for (uint32_t i = 0; i < table->count; i++) {
        shoal_slot_table_stop_task(table, i, signal, grace_ms);
    }
}

void shoal_slot_table_signal_task(shoal_slot_table *table, uint32_t index, int signal)
{
    task_attempt *attempt = find_running_attempt(table, index);
    if (attempt != nullptr) {
        shoal_process_signal(attempt->process, signal);
    }
}

void shoal_slot_table_signal(shoal_slot_table *table, int signal)
{
    for (task_attempt *attempt = table->attempts; attempt != nullptr; attempt = attempt->next) {
        shoal_process_signal(attempt->process, signal);
    }
}

void shoal_slot_table_set_output_paused(shoal_slot_table *table, bool paused)
{
    if (paused != table->paused) {
        table->paused = paused;
        for (task_attempt *attempt = table->attempts; attempt != nullptr; attempt = attempt->next) {
            shoal_process_set_output_paused(attempt->process, paused);
        }
    }
}
