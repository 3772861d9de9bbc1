/* The state shared by agent.c, which runs the tasks, and agent_stream.c, which keeps the agent
 * connected to a driver. */
#ifndef SHOAL_LAUNCH_AGENT_AGENT_STATE_H
#define SHOAL_LAUNCH_AGENT_AGENT_STATE_H

#include "control/driver_location.h"
#include "control/reconnector.h"
#include "launch/agent/agent.h"
#include "launch/agent/announcement_listener.h"
#include "launch/agent/output_queue.h"
#include "launch/agent/slot_history.h"
#include "launch/agent/slot_table.h"

struct shoal_agent {
    shoal_agent_options options;
    shoal_slot_table *slots;
    shoal_slot_history history;
    shoal_gpu_pool gpus;
    shoal_error status;
    bool was_released;        /* The driver ended the stream with SHOAL_OK. */
    char withdraw_reason[32]; /* Empty unless the agent is withdrawing. */
    bool suspended;

    uint64_t instance_id;
    shoal_reconnector *driver; /* nullptr once the agent has left the job. */
    shoal_announcement_listener announcements;
    shoal_driver_location location; /* Of the latest driver, for the tasks. */
    int driver_file_fd;             /* -1 unless the job can outlive its driver. */
    char driver_file_path[SHOAL_DRIVER_FILE_PATH_BYTES];

    /* Received from the driver. */
    shoal_job_config *config; /* nullptr until the agent is accepted. */
    Shoal__Cluster *cluster;
    shoal_proto_arena cluster_arena;
    shoal_cluster_json_cache cluster_cache;
    uint64_t output_window_bytes;

    shoal_output_queue output;
    uint64_t backlog_bytes; /* What remains of the output that accumulated without a driver. */
    bool reported_unsent_output;

    /* The time since the driver's last message is counted in timer ticks, not by the clock, so that
     * a suspension of this process does not count against the driver. */
    uv_timer_t heartbeat_timer;
    uint64_t heartbeat_timeout_ms;
    uint64_t idle_ms;
    bool has_announced_loss;
};

/* ---- agent.c ---- */

/* Applies a message that starts, stops or signals tasks. Ignores others. */
[[nodiscard]] shoal_code shoal_agent_handle_command(shoal_agent *agent, shoal_message *message,
                                                    shoal_error *error);

/* Leaves the job, sends SIGTERM to the tasks, and frees the agent once they have exited. */
void shoal_agent_leave_job(shoal_agent *agent, uint64_t grace_ms);

/* ---- agent_stream.c ---- */

[[nodiscard]] shoal_code shoal_agent_stream_open(shoal_agent *agent, uv_loop_t *loop,
                                                 shoal_error *error);
void shoal_agent_stream_close(shoal_agent *agent);

/* Returns whether the agent is connected to a driver that has recently sent a message. */
bool shoal_agent_stream_is_responsive(const shoal_agent *agent);

/* Each does nothing unless the agent is connected. */
void shoal_agent_stream_send(shoal_agent *agent, const Shoal__FromAgent *message);
void shoal_agent_stream_send_exited(shoal_agent *agent, Shoal__Exited *exited);
void shoal_agent_stream_send_withdraw(shoal_agent *agent);

/* Sends queued output as the window allows, and pauses or resumes the tasks' output. */
void shoal_agent_stream_flush_output(shoal_agent *agent);

#endif
