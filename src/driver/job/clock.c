#include "driver/job/clock.h"

#include "driver/common/text.h"

/* After a partition heals, old messages may arrive before the ends of their streams do. */
static constexpr uint64_t RECONNECTION_INTERVALS = 5;

/* The longest gap between events, and the longest silence, that the clock counts. */
static uint64_t get_gap_limit_ms(const shoal_job *job)
{
    return 2 * job->config.heartbeat_interval_ms;
}

static bool has_attached_agent(const shoal_job *job)
{
    const shoal_agent_record *agent = job->state.agents;
    while (agent != nullptr && agent->stream == nullptr) {
        agent = agent->next;
    }
    return agent != nullptr;
}

/* A refusal shows that the agent is gone, and not that the network is. */
static bool may_have_live_agent(const shoal_job *job)
{
    const shoal_agent_record *agent = job->state.agents;
    while (agent != nullptr && agent->has_refused) {
        agent = agent->next;
    }
    return agent != nullptr;
}

/* A stopping job does not wait for suspended agents, so that it always ends. */
static bool may_be_suspended(const shoal_job *job)
{
    bool awaits_reconnection = job->may_be_cut_off && may_have_live_agent(job) &&
                               job->silence_ms < job->config.spec.driver_timeout_ms;
    return job->state.phase < SHOAL_PHASE_STOPPING &&
           (awaits_reconnection || has_attached_agent(job));
}

/* Peers give up their connections after the heartbeat timeout, so this must be sooner. */
static void detect_cut_off(shoal_job *job)
{
    const shoal_job_spec *spec = &job->config.spec;
    if (spec->driver_timeout_ms > 0 && !job->may_be_cut_off &&
        job->silence_ms >= spec->heartbeat_timeout_ms / 2 && has_attached_agent(job)) {
        job->may_be_cut_off = true;
        job->reconnection_ends_at_ms =
            job->now_ms + RECONNECTION_INTERVALS * job->config.heartbeat_interval_ms;
    }
}

/* Returns how much further the clock may advance without a message. */
static uint64_t get_remaining_ms(const shoal_job *job)
{
    uint64_t limit_ms = get_gap_limit_ms(job);
    return may_be_suspended(job) ? limit_ms - shoal_min(job->silence_ms, limit_ms) : limit_ms;
}

static void announce_suspension(shoal_job *job)
{
    uint64_t timeout_ms = job->config.spec.heartbeat_timeout_ms;
    if (may_be_suspended(job) && job->silence_ms >= timeout_ms &&
        !job->notices.suspension_announced) {
        job->notices.suspension_announced = true;
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_SUSPENDED, SHOAL_LOG_WARNING, nullptr,
                                   "the job appears to be suspended: no agent or member has sent a "
                                   "heartbeat for %g s; waiting for it to resume",
                                   shoal_to_display_seconds(timeout_ms));
    }
}

void shoal_job_clock_advance(shoal_job *job, uint64_t monotonic_ms)
{
    if (monotonic_ms > job->monotonic_ms) {
        uint64_t gap_ms = shoal_min(monotonic_ms - job->monotonic_ms, get_gap_limit_ms(job));
        job->now_ms += shoal_min(gap_ms, get_remaining_ms(job));
        job->silence_ms += gap_ms;
        job->monotonic_ms = monotonic_ms;
        detect_cut_off(job);
        announce_suspension(job);
    }
    job->state.membership.now_ms = job->now_ms;
}

void shoal_job_clock_advance_on_message(shoal_job *job, uint64_t monotonic_ms)
{
    shoal_job_clock_advance(job, monotonic_ms);
    job->silence_ms = 0;
    job->may_be_cut_off = false;
    if (job->notices.suspension_announced) {
        job->notices.suspension_announced = false;
        shoal_actions_record_event(&job->actions, SHOAL_EVENT_RESUMED, SHOAL_LOG_INFO, nullptr,
                                   "the job has resumed");
    }
}

uint64_t shoal_job_clock_to_monotonic_ms(const shoal_job *job, uint64_t at_ms)
{
    if (at_ms <= job->now_ms) {
        return job->monotonic_ms;
    }
    bool is_stopped = get_remaining_ms(job) == 0;
    return job->monotonic_ms +
           (is_stopped ? job->config.heartbeat_interval_ms : at_ms - job->now_ms);
}
