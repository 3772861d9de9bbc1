/* The job's agents: registration, withdrawal, removal and heartbeat timeouts. */
#ifndef SHOAL_DRIVER_JOB_AGENTS_H
#define SHOAL_DRIVER_JOB_AGENTS_H

#include "driver/job/job_state.h"

/* Validates `offer` and registers its agent, which the job then owns. `is_remote` is whether the
 * agent connected from another host. */
[[nodiscard]] shoal_code shoal_agents_add(shoal_job *job, const Shoal__Offer *offer, bool is_remote,
                                          shoal_agent_record **out, shoal_error *error);

/* Ends the agent's stream with `code`, records its running tasks as preempted, and frees `agent`.
 * `reason` is the predicate of "its agent ...". */
void shoal_agents_remove(shoal_job *job, shoal_agent_record *agent, shoal_code code,
                         const char *reason);

/* Sends SIGTERM to the agent's tasks and assigns it no more. `reason` is as above, or empty. */
void shoal_agents_withdraw(shoal_job *job, shoal_agent_record *agent, const char *reason);

/* Removes agents with no task that have withdrawn or that the backend can release. */
void shoal_agents_remove_idle(shoal_job *job);

/* Removes agents that have sent nothing for the heartbeat timeout. */
void shoal_agents_check_timeouts(shoal_job *job);

#endif
