#include "driver/job/ranks.h"

typedef struct rank_assignment {
    shoal_world_layout layout;
    bool is_group_rank_used[SHOAL_TASKS_MAX];
    uint32_t next_group_rank; /* No lower group rank is free. */
} rank_assignment;

static void clear_agent_ranks(shoal_agent_record *agent)
{
    agent->has_group_rank = false;
    agent->local_size = 0;
    for (uint32_t i = 0; i < agent->slot_count; i++) {
        agent->slots[i].is_local_rank_used = false;
    }
}

static void mark_ranks_used(rank_assignment *assignment, const shoal_task *task)
{
    shoal_agent_record *agent = task->slot->agent;
    agent->slots[task->local_rank].is_local_rank_used = true;
    agent->local_size = shoal_max(agent->local_size, task->local_rank + 1);
    agent->has_group_rank = true;
    assignment->is_group_rank_used[agent->group_rank] = true;
    assignment->layout.agent_count =
        shoal_max(assignment->layout.agent_count, agent->group_rank + 1);
}

static void assign_free_ranks(rank_assignment *assignment, shoal_task *task)
{
    shoal_agent_record *agent = task->slot->agent;
    task->local_rank = 0;
    while (agent->slots[task->local_rank].is_local_rank_used) {
        task->local_rank++;
    }
    if (!agent->has_group_rank) {
        while (assignment->is_group_rank_used[assignment->next_group_rank]) {
            assignment->next_group_rank++;
        }
        agent->group_rank = assignment->next_group_rank;
    }
    mark_ranks_used(assignment, task);
}

static bool needs_ranks(const shoal_task *task, bool include_spares)
{
    return task->slot != nullptr &&
           (include_spares || !task->is_spare || task->state != SHOAL_TASK_PENDING);
}

shoal_world_layout shoal_ranks_assign(shoal_job *job, bool include_spares)
{
    for (shoal_agent_record *agent = job->state.agents; agent != nullptr; agent = agent->next) {
        clear_agent_ranks(agent);
    }
    rank_assignment assignment = {};
    shoal_world_layout *layout = &assignment.layout;
    shoal_task *tasks = job->state.tasks;
    for (uint32_t rank = 0; rank < job->state.task_count && tasks[rank].role->in_group; rank++) {
        if (!needs_ranks(&tasks[rank], include_spares)) {
            continue;
        }
        layout->master = layout->master != nullptr ? layout->master : tasks[rank].slot->agent;
        layout->size = rank + 1;
        if (tasks[rank].state != SHOAL_TASK_PENDING) {
            mark_ranks_used(&assignment, &tasks[rank]);
        }
    }
    for (uint32_t rank = 0; rank < layout->size; rank++) {
        if (needs_ranks(&tasks[rank], include_spares) && tasks[rank].state == SHOAL_TASK_PENDING) {
            assign_free_ranks(&assignment, &tasks[rank]);
        }
    }
    return *layout;
}
