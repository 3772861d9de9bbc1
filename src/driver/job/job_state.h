/* The data that the modules of the job's state machine share. */
#ifndef SHOAL_DRIVER_JOB_JOB_STATE_H
#define SHOAL_DRIVER_JOB_JOB_STATE_H

#include "driver/job/job.h"
#include "driver/members/membership.h"
#include "driver/shards/shard_table.h"
#include "rpc/net/address.h"

/* A deadline that never expires. */
constexpr uint64_t SHOAL_NEVER = UINT64_MAX;

/* The delay between a failure and SIGTERM, in which the other members can print their own error. */
constexpr uint64_t SHOAL_FAILURE_REPORT_GRACE_MS = 1000;

typedef struct shoal_role {
    shoal_role_spec spec;
    bool in_group;
    bool is_evaluator;
    shoal_task *tasks; /* A slice of the job's tasks. */
    uint32_t task_count;
    uint32_t target_count; /* The size that the last scaling set, without spares. */

    /* As of the last reconciliation. */
    uint32_t desired_count;  /* Desired tasks other than spares. */
    uint32_t assigned_count; /* Those of them that have a slot. */
    uint32_t missing_count;  /* Pending tasks that have none, including spares. */
    uint32_t missing_spare_count;
} shoal_role;

/* An agent's capacity for one task. */
typedef struct shoal_agent_slot {
    shoal_agent_record *agent;
    uint16_t port;
    shoal_task *task;        /* Null while the slot is free. */
    uint32_t start_count;    /* The number of attempts that were started in it. */
    bool is_local_rank_used; /* A task of the agent has this slot's index as its LOCAL_RANK. */
} shoal_agent_slot;

struct shoal_agent_record {
    void *stream; /* Null while the agent is detached. */
    uint64_t instance_id;
    bool may_reconnect; /* The end of its stream only detaches it. Cleared by its next message. */
    uint64_t reconnect_by_ms; /* If not 0, when it is removed unless it has reconnected. */
    bool has_refused;         /* Its host refused this driver's announcement. Not stored. */
    bool has_unsent_output;
    uint16_t announcement_port;
    char host_name[SHOAL_HOST_TEXT_BYTES];
    char address[SHOAL_ADDRESS_TEXT_BYTES];
    char name[128];
    char stable_host[SHOAL_ADDRESS_TEXT_BYTES]; /* These two are as in Offer. */
    uint32_t stable_task_index;
    char withdraw_reason[256]; /* Empty unless the agent has withdrawn. */
    const shoal_role *role;    /* The only role that its slots accept, or null for any. */
    uint16_t master_port;
    uint64_t last_message_ms;
    uint64_t cluster_version; /* Of the last Cluster sent to it. */
    bool has_group_rank;
    uint32_t group_rank; /* torchrun's GROUP_RANK. */
    uint32_t local_size; /* torchrun's LOCAL_WORLD_SIZE. */
    struct shoal_agent_record *prev, *next;
    uint32_t gpu_count;
    uint32_t used_gpu_count; /* By the tasks that have a slot here. */
    uint32_t used_count;
    uint32_t slot_count;
    shoal_agent_slot slots[];
};

typedef enum shoal_task_state {
    SHOAL_TASK_PENDING,
    SHOAL_TASK_RUNNING,
    SHOAL_TASK_COMPLETED,
    SHOAL_TASK_FAILED,
    SHOAL_TASK_STOPPED, /* Signalled or cancelled by the driver; its exit status is ignored. */
} shoal_task_state;

/* One start of a task. */
typedef struct shoal_attempt {
    uint32_t number;
    uint32_t pid;
    char gpus[768]; /* For display; fits 16 UUIDs. */
    uint64_t started_at_ms;
    shoal_member_record *member; /* The latest member that it opened, or null. */

    bool cancelled;      /* The job no longer needs it; its exit status is ignored. */
    uint64_t stop_at_ms; /* When to send SIGTERM, or SHOAL_NEVER. */
    bool signalled;
    int stop_signal; /* Of the last Stop, or 0. */
    bool killed;
    char preemption_reason[384]; /* Empty unless it lost its slot, which counts as no restart. */

    bool exited;
    uint64_t exited_at_ms;
    int status;
    int signal;
    char *stderr_tail; /* Owned until the exit is classified. May be null. */
    bool saw_failure;  /* It exited 0, but only after the group had failed. */

    /* Of a replicated server. */
    bool has_reported;
    uint64_t reported_at_ms; /* Not stored. */
} shoal_attempt;

struct shoal_task {
    shoal_role *role;
    uint32_t index;
    shoal_task_state state;
    bool desired;  /* Within the job's current scale. */
    bool is_spare; /* See driver/job/spares.h. */
    shoal_agent_slot *slot;
    uint32_t local_rank;

    /* Of the latest slot; retained after it is released. */
    char host_name[SHOAL_HOST_TEXT_BYTES];
    char address[SHOAL_ADDRESS_TEXT_BYTES + 8];
    bool has_stable_address; /* It keeps `address` in the slot that replaces this one. */

    uint32_t start_count;
    uint32_t restarts_used;              /* Since its last attempt that ran for long. */
    uint32_t quick_failures;             /* Consecutive early failures: the backoff's exponent. */
    uint64_t start_at_ms;                /* The end of the backoff. */
    shoal_attempt attempt;               /* The latest attempt. */
    shoal_member_counters past_counters; /* The sum over its earlier members. */

    /* Of a replicated server. */
    shoal_shard_server server;
    void *server_stream;
    bool has_lost_address; /* Since it last served its shard. */
};

typedef enum shoal_job_phase {
    SHOAL_PHASE_ALLOCATING, /* Waiting for enough slots to start the tasks together. */
    SHOAL_PHASE_RUNNING,
    SHOAL_PHASE_HALTING,  /* A fixed-size job is stopping its tasks, to restart them or fail. */
    SHOAL_PHASE_STOPPING, /* The result is decided, and tasks are being stopped. */
    SHOAL_PHASE_ENDED,
} shoal_job_phase;

typedef struct shoal_failure_record {
    shoal_failure failure;
    uint64_t order;     /* Lower for a cause than for its effects. 0 if there is no failure. */
    bool is_preemption; /* The task lost its slot. */
    bool was_killed;    /* The cause was outside the task's program. */
} shoal_failure_record;

/* Immutable after shoal_job_new. */
typedef struct shoal_driver_config {
    shoal_job_spec spec; /* Its strings point to the three buffers below. */
    char id[128];
    char name[256];
    char backend[32];
    uint64_t heartbeat_interval_ms;
} shoal_driver_config;

/* The recoverable state: everything besides the configuration that determines the job's future
 * decisions, and that a new driver therefore restores. driver/record/fields.c lists the fields that
 * are stored. Times are on the job's clock. */
typedef struct shoal_job_state {
    uint64_t term;
    uint64_t started_wall_ms; /* For display; set by the service. */
    shoal_job_phase phase;
    uint64_t phase_at_ms;
    bool has_started;          /* The job has reached its first start of tasks. */
    bool has_completed_member; /* A member has left gracefully and its task has exited 0. */

    /* The group's roles come first, so the index of a group task in `tasks` is its RANK. */
    shoal_role roles[SHOAL_ROLES_MAX];
    shoal_task *tasks;
    uint32_t task_count;
    shoal_membership membership;

    shoal_agent_record *agents;
    uint32_t agent_count;
    uint64_t slots_changed_at_ms; /* When an agent was last added, withdrawn or removed. */
    uint64_t cluster_version;     /* Incremented when a slot is assigned or released. */

    bool draining;         /* Set by shoal_job_drain. */
    bool may_finish_drain; /* A member has joined, or the drain does not wait for one. */
    bool stop_requested;
    int stop_signal;
    uint64_t program_stop_at_ms; /* When to send `stop_signal` to the program's tasks. */
    uint64_t evaluator_deadline_ms;

    shoal_failure_record first_failure;
    shoal_failure_record latest_failure; /* While halting: the root cause of the halt. */
    shoal_job_result result;
} shoal_job_state;

/* Keeps warnings and announcements from repeating. It affects no decision. */
typedef struct shoal_job_notices {
    bool missing_slots_warned; /* Cleared when the agents or the scale change. */
    bool slow_join_warned;     /* Cleared when all tasks restart. */
    bool slow_halt_warned;     /* Cleared by each halt. */
    bool suspension_announced; /* Cleared by the next message. */
    uint64_t ps_warning_at_ms; /* When to warn that only ps tasks remain; SHOAL_NEVER once done. */

    /* SHOAL_EVENT_RUNNING is recorded when `started_count` reaches `initial_task_count`. */
    bool running_announced;
    uint32_t initial_task_count;
    uint32_t started_count;
} shoal_job_notices;

struct shoal_job {
    shoal_driver_config config;
    shoal_job_state state;
    shoal_job_notices notices;

    /* The remaining fields are local to this driver process. */
    shoal_actions actions;
    shoal_shard_table shards; /* Points to the ps tasks, which hold its state. */
    uint64_t now_ms;          /* The job's clock; see driver/job/clock.h. */
    uint64_t monotonic_ms;    /* The caller's time that corresponds to `now_ms`. */
    uint64_t silence_ms;      /* The time since the last message from any agent or member. */
    /* The silence began with a takeover, or is long enough for peers to give up their streams. */
    bool may_be_cut_off;
    /* Until then, the end of any stream only detaches its peer. */
    uint64_t reconnection_ends_at_ms;
    uint64_t wake_at_ms; /* The earliest deadline seen by the last reconciliation. */
    uint64_t timeout_check_at_ms;
    bool changed;             /* A reconciliation pass is needed. */
    char **cluster_addresses; /* Scratch array for a Cluster message; one element per task. */
};

/* Returns whether the job's clock has reached `at_ms`. If not, schedules a tick for that time. */
bool shoal_job_is_due(shoal_job *job, uint64_t at_ms);

void shoal_job_set_phase(shoal_job *job, shoal_job_phase phase);

/* Returns null if the job has no role called `name`. */
shoal_role *shoal_job_find_role(shoal_job *job, const char *name);

/* Returns whether any role runs the program, as opposed to a task server. */
bool shoal_job_has_program_tasks(const shoal_job *job);

void shoal_job_send_to_agent(const shoal_job *job, const shoal_agent_record *agent,
                             const Shoal__ToAgent *message);

#endif
