/* The adoption of running agents and members, after a change of driver or the loss of their
 * connections. One without a stream is detached: messages to it are dropped, and it is removed
 * unless it reconnects within the heartbeat timeout. */
#ifndef SHOAL_DRIVER_JOB_TAKEOVER_H
#define SHOAL_DRIVER_JOB_TAKEOVER_H

#include "driver/job/job_state.h"

/* Starts the timeouts of the agents and members that were restored from a record. */
void shoal_takeover_begin(shoal_job *job);

/* Each returns the record of the process that sent the message, or null if there is none. */
shoal_agent_record *shoal_takeover_find_agent(const shoal_job *job, uint64_t instance_id);
shoal_member_record *shoal_takeover_find_member(shoal_job *job, const Shoal__Join *join);

/* Makes `stream` that of `agent`, sends `accept`, and repeats the commands that `offer` shows it to
 * have missed. */
[[nodiscard]] shoal_code shoal_takeover_attach_agent(shoal_job *job, shoal_agent_record *agent,
                                                     const Shoal__Offer *offer,
                                                     Shoal__Accept *accept, void *stream,
                                                     shoal_error *error);

/* The same for `member`. If it has departed, ends `stream` with its final status instead, and
 * returns false. */
bool shoal_takeover_attach_member(shoal_job *job, shoal_member_record *member,
                                  const Shoal__Join *join, void *stream);

/* Passes `*stream`, unless it is null, to the `detach_stream` action, and clears it. */
void shoal_takeover_detach(const shoal_job *job, void **stream);

#endif
