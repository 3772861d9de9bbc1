#include "driver/job/task_start.h"

#include "driver/job/ranks.h"
#include "driver/job/task.h"

uint32_t shoal_role_count_cluster_tasks(const shoal_role *role)
{
    uint32_t count = role->task_count;
    while (count > 0 &&
           (!role->tasks[count - 1].desired || role->tasks[count - 1].address[0] == '\0')) {
        count--;
    }
    return count;
}

static void send_cluster(shoal_job *job, shoal_agent_record *agent)
{
    Shoal__Cluster__Role roles[SHOAL_ROLES_MAX];
    Shoal__Cluster__Role *pointers[SHOAL_ROLES_MAX];
    for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
        shoal_role *role = &job->state.roles[i];
        pointers[i] = &roles[i];
        shoal__cluster__role__init(&roles[i]);
        roles[i].name = role->spec.name;
        roles[i].addresses = job->cluster_addresses + (role->tasks - job->state.tasks);
        roles[i].n_addresses = shoal_role_count_cluster_tasks(role);
        for (size_t index = 0; index < roles[i].n_addresses; index++) {
            roles[i].addresses[index] = role->tasks[index].address;
        }
    }
    Shoal__Cluster cluster = SHOAL__CLUSTER__INIT;
    cluster.roles = pointers;
    cluster.n_roles = job->config.spec.role_count;
    shoal_job_send_to_agent(job, agent, &SHOAL_TO_AGENT(CLUSTER, cluster, &cluster));
    agent->cluster_version = job->state.cluster_version;
}

static void send_start(shoal_job *job, shoal_task *task, const shoal_world_layout *layout)
{
    shoal_agent_record *agent = task->slot->agent;
    if (agent->cluster_version != job->state.cluster_version) {
        send_cluster(job, agent);
    }

    Shoal__Start start = SHOAL__START__INIT;
    start.slot = (uint32_t)(task->slot - agent->slots);
    start.role = task->role->spec.name;
    start.task_index = task->index;
    start.attempt = task->attempt.number;
    start.serve = task->role->spec.serve;
    start.restarts = task->role->spec.restarts;
    start.role_size = shoal_role_count_cluster_tasks(task->role);
    if (task->role->in_group && layout->master != nullptr) {
        start.rank = (uint32_t)(task - job->state.tasks);
        start.world_size = layout->size;
        if (task->role->spec.spare_count > 0) {
            start.role_size = layout->size - (start.rank - task->index);
        }
        start.local_rank = task->local_rank;
        start.local_world_size = agent->local_size;
        start.group_rank = agent->group_rank;
        start.group_world_size = layout->agent_count;
        start.master_address = layout->master->address;
        start.master_port = layout->master->master_port;
    }
    shoal_job_send_to_agent(job, agent, &SHOAL_TO_AGENT(START, start, &start));
}

/* Starts either the spares or the other tasks, as `spares` selects. Returns how many it started. */
static uint32_t start_due_tasks(shoal_job *job, bool include_group_tasks, bool spares)
{
    shoal_world_layout layout = {};
    uint32_t count = 0;
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (task->state == SHOAL_TASK_PENDING && task->slot != nullptr &&
            task->is_spare == spares && (include_group_tasks || !task->role->in_group) &&
            shoal_job_is_due(job, task->start_at_ms)) {
            if (count++ == 0) {
                layout = shoal_ranks_assign(job, spares);
            }
            shoal_task_begin_attempt(job, task, task->start_count);
            task->slot->start_count++;
            send_start(job, task, &layout);
        }
    }
    return count;
}

/* The spares start last, so that the sizes that the first workers get do not count them. */
void shoal_tasks_start(shoal_job *job, bool include_group_tasks)
{
    uint32_t count = start_due_tasks(job, include_group_tasks, false);
    count += start_due_tasks(job, include_group_tasks, true);
    if (!job->state.has_started) {
        job->state.has_started = true;
        job->notices.initial_task_count = count;
    }
}

void shoal_task_repeat_start(shoal_job *job, shoal_task *task)
{
    shoal_world_layout layout = shoal_ranks_assign(job, task->is_spare);
    send_start(job, task, &layout);
}
