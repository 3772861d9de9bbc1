/* Applies the driver's commands to the agent's slot table, and reports task events and output.
 * agent_stream.c has the connection to the driver. */
#include "launch/agent/agent.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launch/agent/agent_state.h"
#include "rpc/oneof.h"

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

/* Returns whether output that no driver has received would be lost unless it is saved. */
static bool must_save_output(const shoal_agent *agent)
{
    return agent->location.driver_timeout_ms > 0 && agent->options.on_output == nullptr &&
           !agent->was_released;
}

/* Frees the agent and calls `on_end` once it has left the job and no task is running. */
static void free_if_done(void *context)
{
    shoal_agent *agent = context;
    if (agent->driver != nullptr || !shoal_slot_table_is_empty(agent->slots)) {
        return;
    }
    if (must_save_output(agent)) {
        shoal_output_queue_save(&agent->output, agent->config->log_bytes_max);
    }
    shoal_output_queue_destroy(&agent->output);
    shoal_slot_table_free(agent->slots);
    shoal_slot_history_destroy(&agent->history);
    shoal_job_config_free(agent->config);
    shoal_proto_arena_clear(&agent->cluster_arena);
    shoal_cluster_json_cache_clear(&agent->cluster_cache);
    if (agent->driver_file_fd >= 0) {
        close(agent->driver_file_fd);
    }
    uv_close((uv_handle_t *)&agent->heartbeat_timer, on_closed);
    agent->options.on_end(agent->options.context, &agent->status);
}

/* The tasks are stopped because without a driver nothing else would stop them. */
void shoal_agent_leave_job(shoal_agent *agent, uint64_t grace_ms)
{
    shoal_agent_stream_close(agent);
    shoal_slot_table_set_output_paused(agent->slots, false);
    shoal_slot_table_stop_all(agent->slots, SIGTERM, grace_ms);
    free_if_done(agent);
}

/* ---- Task events ---- */

static void on_started(void *context, Shoal__Started *started)
{
    shoal_agent *agent = context;
    char gpus[SHOAL_GPU_LIST_BYTES];
    started->gpus = shoal_gpu_pool_format(&agent->gpus, started->slot, gpus);
    shoal_slot_history_add_started(&agent->history, started);
    shoal_agent_stream_send(agent, &SHOAL_FROM_AGENT(STARTED, started, started));
}

static void on_exited(void *context, Shoal__Exited *exited)
{
    shoal_agent *agent = context;
    shoal_gpu_pool_release(&agent->gpus, exited->slot);
    shoal_slot_history_add_exited(&agent->history, exited);
    shoal_agent_stream_send_exited(agent, exited);
}

static void on_output(void *context, const shoal_log_stream_id *stream, uint64_t offset,
                      const char *data, size_t size_bytes)
{
    shoal_agent *agent = context;
    if (agent->options.on_output != nullptr) {
        agent->options.on_output(agent->options.context, stream, data, size_bytes);
    }
    if (!agent->options.in_launcher && (agent->driver != nullptr || must_save_output(agent))) {
        shoal_output_queue_add(&agent->output,
                               &(shoal_output_header){*stream, (uint32_t)size_bytes, offset}, data);
        shoal_agent_stream_flush_output(agent);
    }
}

/* ---- Commands ---- */

/* Returns whether the agent sets the devices of a task that needs `gpu_count` GPUs. */
static bool assigns_gpus(const shoal_agent *agent, uint32_t gpu_count)
{
    if (gpu_count == 0) {
        return shoal_job_config_count_gpus(agent->config) > 0;
    }
    return !agent->options.has_scheduled_gpus || gpu_count == agent->gpus.count;
}

static shoal_code start_task(shoal_agent *agent, const Shoal__Start *start, shoal_error *error)
{
    shoal_task_context task_context = {
        .config = agent->config,
        .cluster = agent->cluster,
        .cluster_cache = &agent->cluster_cache,
        .driver_address = agent->location.address,
        .driver_file = agent->driver_file_fd >= 0 ? agent->driver_file_path : nullptr,
        .secret = agent->options.secret,
        .interface = agent->options.interface,
        .log_directory = agent->options.log_directory,
        .terminal = agent->options.terminal,
        .slot_count = agent->options.slot_count,
    };
    const shoal_role_config *role = shoal_job_config_find_role(agent->config, start->role);
    char gpus[SHOAL_GPU_LIST_BYTES];
    if (role != nullptr && assigns_gpus(agent, role->gpus)) {
        SHOAL_TRY(shoal_gpu_pool_acquire(&agent->gpus, start->slot, role->gpus, error));
        task_context.gpus = shoal_gpu_pool_format(&agent->gpus, start->slot, gpus);
    }
    shoal_slot_history_begin_attempt(&agent->history, start->slot);
    return shoal_slot_table_start_task(agent->slots, &task_context, start, error);
}

shoal_code shoal_agent_handle_command(shoal_agent *agent, shoal_message *message,
                                      shoal_error *error)
{
    const Shoal__ToAgent *command = message->proto;
    switch (command->message_case) {
    case SHOAL__TO_AGENT__MESSAGE_CLUSTER:
        shoal_proto_arena_clear(&agent->cluster_arena);
        shoal_cluster_json_cache_clear(&agent->cluster_cache);
        agent->cluster = command->cluster;
        agent->cluster_arena = message->arena;
        message->arena = (shoal_proto_arena){};
        break;
    case SHOAL__TO_AGENT__MESSAGE_START:
        return start_task(agent, command->start, error);
    case SHOAL__TO_AGENT__MESSAGE_STOP:
        shoal_slot_table_stop_task(agent->slots, command->stop->slot, (int)command->stop->signal,
                                   command->stop->grace_ms);
        break;
    case SHOAL__TO_AGENT__MESSAGE_SIGNAL:
        shoal_slot_table_signal_task(agent->slots, command->signal->slot,
                                     (int)command->signal->signal);
        break;
    default:
        break;
    }
    return SHOAL_OK;
}

/* ---- The public functions ---- */

shoal_code shoal_agent_open(uv_loop_t *loop, const shoal_agent_options *options, shoal_agent **out,
                            shoal_error *error)
{
    static const shoal_slot_table_callbacks callbacks = {on_started, on_output, on_exited,
                                                         free_if_done};
    shoal_agent *agent = calloc(1, sizeof *agent);
    if (agent == nullptr) {
        return shoal_fail_memory(error, "an agent");
    }
    agent->options = *options;
    shoal_gpu_pool_discover(&agent->gpus);
    agent->driver_file_fd = -1;
    shoal_output_queue_init(&agent->output, options->log_directory);

    shoal_code code = shoal_slot_history_init(&agent->history, options->slot_count, error);
    if (code != SHOAL_OK) {
        goto free_agent;
    }
    code = shoal_slot_table_new(loop, options->slot_count, options->stable_address.port,
                                options->shares_stdin, &callbacks, agent, &agent->slots, error);
    if (code != SHOAL_OK) {
        goto free_agent;
    }
    code = shoal_agent_stream_open(agent, loop, error);
    if (code != SHOAL_OK) {
        goto free_slots;
    }
    uv_timer_init(loop, &agent->heartbeat_timer);
    agent->heartbeat_timer.data = agent;
    *out = agent;
    return SHOAL_OK;

free_slots:
    shoal_slot_table_free(agent->slots);
free_agent:
    shoal_slot_history_destroy(&agent->history);
    free(agent);
    return code;
}

void shoal_agent_withdraw(shoal_agent *agent, int signal)
{
    if (agent->withdraw_reason[0] != '\0' || agent->config == nullptr || agent->driver == nullptr) {
        shoal_agent_close(agent);
        return;
    }
    snprintf(agent->withdraw_reason, sizeof agent->withdraw_reason, "got SIG%s",
             sigabbrev_np(signal));
    if (shoal_agent_stream_is_responsive(agent)) {
        shoal_agent_stream_send_withdraw(agent);
    } else {
        shoal_agent_leave_job(agent, agent->config->grace_ms);
    }
}

void shoal_agent_close(shoal_agent *agent)
{
    shoal_agent_leave_job(agent, 0);
}

void shoal_agent_signal(shoal_agent *agent, int signal)
{
    shoal_slot_table_signal(agent->slots, signal);
}

void shoal_agent_set_suspended(shoal_agent *agent, bool suspended)
{
    agent->suspended = suspended;
    shoal_slot_table_signal(agent->slots, suspended ? SIGSTOP : SIGCONT);
}

void shoal_agent_set_output_paused(shoal_agent *agent, bool paused)
{
    shoal_slot_table_set_output_paused(agent->slots, paused);
}
