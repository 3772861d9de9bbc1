/* Builds the command line and environment of an attempt. */
#ifndef SHOAL_LAUNCH_AGENT_TASK_COMMAND_H
#define SHOAL_LAUNCH_AGENT_TASK_COMMAND_H

#include "launch/agent/terminal_input.h"
#include "launch/job/job_config.h"
#include "launch/util/string_list.h"
#include "proto/agent.pb-c.h"

/* The "cluster" object of TF_CONFIG for one role, cached to avoid serializing it for each task. */
typedef struct shoal_cluster_json_cache {
    char role[SHOAL_ROLE_BYTES_MAX + 1];
    char *json;
} shoal_cluster_json_cache;

/* Frees the cached JSON. Call it when the cluster changes, and before discarding `cache`. */
void shoal_cluster_json_cache_clear(shoal_cluster_json_cache *cache);

/* A variable in the agent's environment: directories to append to each task's LD_LIBRARY_PATH. */
#define SHOAL_SHIPPED_LIBRARIES "SHOAL_SHIPPED_LIBRARIES"

/* The inputs that the agent provides. */
typedef struct shoal_task_context {
    const shoal_job_config *config;
    const Shoal__Cluster *cluster; /* nullptr until the driver has sent one. */
    shoal_cluster_json_cache *cluster_cache;
    const char *driver_address;
    const char *driver_file; /* See control/driver_location.h. May be nullptr. */
    const char *secret;
    const char *interface;                /* May be nullptr. */
    const char *log_directory;            /* May be nullptr. */
    const shoal_terminal_input *terminal; /* May be nullptr. */
    uint32_t slot_count;
    const char *gpus; /* This task's CUDA_VISIBLE_DEVICES, or nullptr to leave it as inherited. */
} shoal_task_context;

/* Returns whether the task is a replicated server, whose agent holds its listening socket. */
bool shoal_task_has_held_socket(const shoal_job_config *config, const Shoal__Start *start);

typedef struct shoal_task_command {
    shoal_string_list arguments;
    shoal_string_list environment;
} shoal_task_command;

/* The caller frees `out` with shoal_task_command_free, even on failure. */
[[nodiscard]] shoal_code shoal_task_command_build(const shoal_task_context *task_context,
                                                  const Shoal__Start *start,
                                                  shoal_task_command *out, shoal_error *error);
void shoal_task_command_free(shoal_task_command *command);

#endif
