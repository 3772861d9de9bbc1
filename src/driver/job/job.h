/* The driver as a state machine: it takes events and a time, and emits actions. It does no I/O,
 * reads no clock and is not thread-safe. `now_ms` is monotonic time, and each call has emitted
 * all of its actions when it returns. */
#ifndef SHOAL_DRIVER_JOB_JOB_H
#define SHOAL_DRIVER_JOB_JOB_H

#include "driver/common/actions.h"
#include "driver/common/spec.h"
#include "proto/replication.pb-c.h"

typedef struct shoal_job shoal_job;
typedef struct shoal_agent_record shoal_agent_record;

/* Validates `spec`, and copies it and `actions`. */
[[nodiscard]] shoal_code shoal_job_new(const shoal_job_spec *spec, const shoal_actions *actions,
                                       uint64_t now_ms, shoal_job **out, shoal_error *error);
void shoal_job_free(shoal_job *job);

/* Makes this the driver of `term`, which is 1 for a new job and otherwise higher than that of the
 * record that was restored. Call it before any event, if `driver_timeout_ms` is not 0. */
void shoal_job_begin_term(shoal_job *job, uint64_t term);

/* Returns the time at which shoal_job_tick is next due. Any other call may make it earlier. */
uint64_t shoal_job_get_deadline_ms(const shoal_job *job);
void shoal_job_tick(shoal_job *job, uint64_t now_ms);

/* Returns null until the job and all of its streams have ended. The job owns the result. */
const shoal_job_result *shoal_job_get_result(const shoal_job *job);

/* ---- Events from authenticated members and agents. ----
 *
 * The job owns `*out`, which is valid until the `end_stream` action for `stream`. `is_remote` is
 * whether the peer connected from another host. On failure, the caller ends the stream. A
 * peer that reconnects gets its existing record. One that has seen a higher term must not be passed
 * in: the driver is then superseded. */

[[nodiscard]] shoal_code shoal_job_on_member_join(shoal_job *job, uint64_t now_ms,
                                                  const Shoal__Join *join, void *stream,
                                                  bool is_remote, shoal_member_record **out,
                                                  shoal_error *error);
void shoal_job_on_member_message(shoal_job *job, uint64_t now_ms, shoal_member_record *member,
                                 const Shoal__FromMember *message);
void shoal_job_on_member_disconnect(shoal_job *job, uint64_t now_ms, shoal_member_record *member);

/* The caller sets `program` and `output_window_bytes` in `accept`; the job completes and sends
 * it. */
[[nodiscard]] shoal_code shoal_job_on_agent_offer(shoal_job *job, uint64_t now_ms,
                                                  const Shoal__Offer *offer, Shoal__Accept *accept,
                                                  void *stream, bool is_remote,
                                                  shoal_agent_record **out, shoal_error *error);
void shoal_job_on_agent_message(shoal_job *job, uint64_t now_ms, shoal_agent_record *agent,
                                const Shoal__FromAgent *message);
void shoal_job_on_agent_disconnect(shoal_job *job, uint64_t now_ms, shoal_agent_record *agent);

/* Shortens the wait for a detached agent, whose host has refused a connection to its port. */
void shoal_job_on_agent_refusal(shoal_job *job, uint64_t now_ms, uint64_t instance_id);

/* A replicated server. `*out` is valid until the `detach_stream` action for `stream`, or the
 * disconnection. */
[[nodiscard]] shoal_code shoal_job_on_server_open(shoal_job *job, uint64_t now_ms,
                                                  const Shoal__ServerReport *report, void *stream,
                                                  shoal_task **out, shoal_error *error);
void shoal_job_on_server_report(shoal_job *job, uint64_t now_ms, shoal_task *server,
                                const Shoal__ServerReport *report);
void shoal_job_on_server_disconnect(shoal_task *server);

/* ---- Job control. driver/service/service.h documents the first four functions. ---- */

void shoal_job_stop(shoal_job *job, uint64_t now_ms, int signal);
void shoal_job_fail(shoal_job *job, uint64_t now_ms, const shoal_error *cause);
void shoal_job_signal(shoal_job *job, int signal);
void shoal_job_withdraw_agent(shoal_job *job, uint64_t now_ms, const char *name,
                              const char *reason);

/* Sets the desired number of workers of an elastic job. */
[[nodiscard]] shoal_code shoal_job_scale(shoal_job *job, uint64_t now_ms, uint32_t count,
                                         shoal_error *error);

/* Makes a job without agents end once it has no members. With `awaits_first`, it first waits up
 * to `start_timeout_ms` for a member to join. */
void shoal_job_drain(shoal_job *job, uint64_t now_ms, bool awaits_first);

#endif
