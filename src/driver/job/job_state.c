#include "driver/job/job_state.h"

#include <string.h>

bool shoal_job_is_due(shoal_job *job, uint64_t at_ms)
{
    if (job->now_ms < at_ms) {
        job->wake_at_ms = shoal_min(job->wake_at_ms, at_ms);
    }
    return job->now_ms >= at_ms;
}

void shoal_job_set_phase(shoal_job *job, shoal_job_phase phase)
{
    job->state.phase = phase;
    job->state.phase_at_ms = job->now_ms;
    job->changed = true;
}

shoal_role *shoal_job_find_role(shoal_job *job, const char *name)
{
    for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
        if (strcmp(job->state.roles[i].spec.name, name) == 0) {
            return &job->state.roles[i];
        }
    }
    return nullptr;
}

bool shoal_job_has_program_tasks(const shoal_job *job)
{
    bool found = false;
    for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
        found |= !job->state.roles[i].spec.serve;
    }
    return found;
}

void shoal_job_send_to_agent(const shoal_job *job, const shoal_agent_record *agent,
                             const Shoal__ToAgent *message)
{
    job->actions.send(job->actions.context, agent->stream, &message->base);
}
