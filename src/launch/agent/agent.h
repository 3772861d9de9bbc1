/* The agent: offers slots to a driver, and runs the tasks that the driver assigns to them. All
 * functions and callbacks run on the loop's thread. */
#ifndef SHOAL_LAUNCH_AGENT_AGENT_H
#define SHOAL_LAUNCH_AGENT_AGENT_H

#include <uv.h>

#include "launch/agent/terminal_input.h"
#include "launch/job/log_stream_id.h"
#include "rpc/tls/policy.h"

typedef struct shoal_agent shoal_agent;

/* An address that the agent's replacement will have too. See Offer.stable_host. */
typedef struct shoal_stable_address {
    const char *host; /* nullptr if the agent has no such address. */
    uint16_t port;
    uint32_t task_index;
} shoal_stable_address;

/* The strings must outlive the agent. */
typedef struct shoal_agent_options {
    const char *driver_address; /* "host:port". */
    const char *secret;
    shoal_encryption encryption; /* For the connection to the driver. Tasks get the job's. */
    uint32_t slot_count;
    const char *name;          /* The backend's id for the agent, or nullptr. */
    const char *host_name;     /* The backend's name for the host, or nullptr for gethostname(). */
    const char *role;          /* The only role that the slots accept, or nullptr for any. */
    const char *interface;     /* For task addresses, or nullptr for the route to the driver. */
    const char *log_directory; /* Where this host keeps the tasks' logs, or nullptr. */
    uint64_t connect_timeout_ms;
    shoal_stable_address stable_address; /* Only for one slot and one role. */

    /* The scheduler has chosen the GPUs of the agent's only slot, and may not have hidden the
     * host's other GPUs, so the agent must not choose among them. */
    bool has_scheduled_gpus;

    /* The agent runs inside the launcher: output is not sent to the driver. */
    bool in_launcher;

    /* Rank 0 inherits stdin. If it is a terminal, which must not be the controlling one, all tasks
     * that run the program do. */
    bool shares_stdin;

    /* If not nullptr, the stdin of all tasks that run the program. It must outlive the agent. */
    const shoal_terminal_input *terminal;

    /* May be nullptr. A `size_bytes` of 0 marks the end of `stream`. */
    void (*on_output)(void *context, const shoal_log_stream_id *stream, const char *data,
                      size_t size_bytes);

    /* Called once, after the driver stream has closed and all processes have exited. The agent then
     * frees itself. `status` is SHOAL_OK if the job ended or the driver released the agent. */
    void (*on_end)(void *context, const shoal_error *status);
    void *context;
} shoal_agent_options;

/* Reserves the slots' ports and starts connecting to the driver. */
[[nodiscard]] shoal_code shoal_agent_open(uv_loop_t *loop, const shoal_agent_options *options,
                                          shoal_agent **out, shoal_error *error);

/* Sends Withdraw, so that the driver stops this agent's tasks and releases it. `signal` is reported
 * as the reason. Without a driver it stops them itself. A second call is equivalent to
 * shoal_agent_close. */
void shoal_agent_withdraw(shoal_agent *agent, int signal);

/* Drops the driver stream without sending Withdraw, and kills all tasks. `on_end` may be called
 * before this returns. */
void shoal_agent_close(shoal_agent *agent);

/* Sends `signal` to all tasks. */
void shoal_agent_signal(shoal_agent *agent, int signal);

/* Stops or continues the tasks, and with them the agent's heartbeats, so that the driver sees all
 * of them fall silent together. */
void shoal_agent_set_suspended(shoal_agent *agent, bool suspended);

/* Applies backpressure to an agent with `in_launcher`. Other agents are paused by the driver's
 * output window. */
void shoal_agent_set_output_paused(shoal_agent *agent, bool paused);

#endif
