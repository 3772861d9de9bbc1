/* An agent's slots: the port reserved for each, and the attempts that run in them. */
#ifndef SHOAL_LAUNCH_AGENT_SLOT_TABLE_H
#define SHOAL_LAUNCH_AGENT_SLOT_TABLE_H

#include "launch/agent/process.h"
#include "launch/agent/task_command.h"
#include "launch/job/log_stream_id.h"

typedef struct shoal_slot_table shoal_slot_table;

typedef struct shoal_slot_table_callbacks {
    void (*on_start)(void *context, Shoal__Started *started);

    /* A `size_bytes` of 0 marks the end of `stream`. `offset` is that of `data` in it. */
    void (*on_output)(void *context, const shoal_log_stream_id *stream, uint64_t offset,
                      const char *data, size_t size_bytes);

    /* Called once per started task, possibly before shoal_slot_table_start_task returns. The slot
     * is then free. */
    void (*on_exit)(void *context, Shoal__Exited *exited);

    /* The last process has exited. The callback may free the table. */
    void (*on_empty)(void *context);
} shoal_slot_table_callbacks;

/* Creates `count` slots and reserves `count` + 1 ports; the last is for MASTER_PORT. The first is
 * `first_port` unless that is 0. With `shares_stdin`, rank 0 inherits this process's stdin, or all
 * program tasks if it is a terminal. `callbacks` must outlive the table. */
[[nodiscard]] shoal_code shoal_slot_table_new(uv_loop_t *loop, uint32_t count, uint16_t first_port,
                                              bool shares_stdin,
                                              const shoal_slot_table_callbacks *callbacks,
                                              void *context, shoal_slot_table **out,
                                              shoal_error *error);

/* The table must be empty. */
void shoal_slot_table_free(shoal_slot_table *table);

/* Returns the `count` + 1 reserved ports, which the table owns. */
uint32_t *shoal_slot_table_get_ports(const shoal_slot_table *table);

/* Returns whether all processes of all attempts have exited. */
bool shoal_slot_table_is_empty(const shoal_slot_table *table);

/* Starts an attempt in `start->slot`. Fails only if that slot is out of range or occupied. If the
 * process cannot be started, reports exit status 126 through `on_exit`. */
[[nodiscard]] shoal_code shoal_slot_table_start_task(shoal_slot_table *table,
                                                     const shoal_task_context *task_context,
                                                     const Shoal__Start *start, shoal_error *error);

/* Sends `signal` to the task in slot `index`, or to all tasks, and kills the remaining processes
 * after `grace_ms`. Sends nothing if `signal` is 0, and only SIGKILL to a task that is already
 * stopping. */
void shoal_slot_table_stop_task(shoal_slot_table *table, uint32_t index, int signal,
                                uint64_t grace_ms);
void shoal_slot_table_stop_all(shoal_slot_table *table, int signal, uint64_t grace_ms);

/* Sends `signal` to the task in slot `index` if there is one, or to every attempt. */
void shoal_slot_table_signal_task(shoal_slot_table *table, uint32_t index, int signal);
void shoal_slot_table_signal(shoal_slot_table *table, int signal);
void shoal_slot_table_set_output_paused(shoal_slot_table *table, bool paused);

#endif
