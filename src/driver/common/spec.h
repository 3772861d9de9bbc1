/* A job's specification and its result. */
#ifndef SHOAL_DRIVER_COMMON_SPEC_H
#define SHOAL_DRIVER_COMMON_SPEC_H

#include <stddef.h>
#include <stdint.h>

#include <shoal/error.h>

#include "base/macros.h"

constexpr uint32_t SHOAL_ROLES_MAX = 64;
constexpr uint32_t SHOAL_ROLE_BYTES_MAX = 63;
constexpr uint32_t SHOAL_TASKS_MAX = 8192;
constexpr size_t SHOAL_FAILURE_SUMMARY_BYTES = 512;
constexpr size_t SHOAL_STDERR_TAIL_BYTES_MAX = 4 * SHOAL_KIB;
constexpr uint64_t SHOAL_TIMEOUT_MS_MAX = UINT64_C(100) * 366 * 24 * 3600 * 1000;

/* Defaults of the command-line options. */
constexpr uint64_t SHOAL_HEARTBEAT_TIMEOUT_MS = 30000;
constexpr uint64_t SHOAL_TIMEOUT_MS = 600000;
constexpr uint64_t SHOAL_START_TIMEOUT_MS = 600000;
constexpr uint64_t SHOAL_GRACE_MS = 30000;
constexpr uint64_t SHOAL_DRIVER_TIMEOUT_MS = 300000;
constexpr uint64_t SHOAL_GATHER_MS = 2000;

/* Three role names are special. The `chief` and `worker` tasks that run the program form the
 * group. An `evaluator` has the job's `timeout_ms` to finish after the other program tasks have. */
typedef struct shoal_role_spec {
    char name[SHOAL_ROLE_BYTES_MAX + 1];
    uint32_t min_count; /* Less than `count` only for the workers of an elastic job. */
    uint32_t count;
    uint32_t restarts;      /* The restart limit of each task. */
    bool serve;             /* Its tasks are task servers, and do not run the program. */
    uint32_t gpus;          /* The GPUs that each task needs for itself. */
    uint32_t spare_count;   /* Tasks beyond `count`; only for the workers of an elastic job. */
    uint32_t replica_count; /* The copies of each task's shard. Above 1 only for ps servers. */
} shoal_role_spec;

/* Returns whether the tasks of `role` are members of the job's group. */
bool shoal_role_is_in_group(const shoal_role_spec *role);

/* How the job gets slots, which determines its response to a missing slot. */
typedef enum shoal_slot_supply {
    SHOAL_SLOTS_STATIC,  /* No agents connect after the initial ones. */
    SHOAL_SLOTS_DYNAMIC, /* Agents may connect at any time. */
    SHOAL_SLOTS_MANAGED, /* The backend replaces lost agents, so a fixed-size job restarts after
                            losing a slot even if its restart limit is 0. */
    SHOAL_SLOTS_NONE,    /* No agents: another program starts the tasks. */
} shoal_slot_supply;

/* All values are used as given: zero does not select a default. */
typedef struct shoal_job_spec {
    const char *id;
    const char *name;
    const char *backend; /* Such as "local"; for display only. */
    shoal_role_spec roles[SHOAL_ROLES_MAX];
    uint32_t role_count;
    bool elastic;
    shoal_slot_supply slot_supply;
    uint32_t gpus_per_agent; /* Unless 0, overrides the GPU count that each agent offers. */
    uint64_t heartbeat_timeout_ms;
    uint64_t timeout_ms;
    uint64_t start_timeout_ms; /* The limit on waiting for slots or the minimum size. */
    uint64_t grace_ms;
    uint64_t driver_timeout_ms; /* How long agents and members continue without a driver. */
    uint64_t gather_ms; /* An elastic job with at least its minimum of slots starts once no agent
                           has connected for this long. */
} shoal_job_spec;

/* Returns SHOAL_INVALID_ARGUMENT if a role, count or timeout of `spec` is invalid. */
[[nodiscard]] shoal_code shoal_job_spec_check(const shoal_job_spec *spec, shoal_error *error);

/* A failed attempt of a task. */
typedef struct shoal_failure {
    /* "worker 2 (attempt 0, pid 7 on a) was killed by SIGKILL". */
    char summary[SHOAL_FAILURE_SUMMARY_BYTES];
    char stderr_tail[SHOAL_STDERR_TAIL_BYTES_MAX + 1]; /* UTF-8. */
    int exit_status; /* 128 + the signal number if it was killed; 0 if there is no failure. */
} shoal_failure;

typedef struct shoal_job_result {
    shoal_error error;           /* SHOAL_OK, SHOAL_CANCELLED if it was stopped, or its failure. */
    int exit_status;             /* The exit status of `shoal run`. */
    shoal_failure first_failure; /* May be set even if the job succeeded. */
    shoal_failure final_failure; /* The failure that ended the job, unless it was the first. */
} shoal_job_result;

#endif
