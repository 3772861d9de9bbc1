#include "driver/job/slots.h"

#include "driver/common/text.h"

void shoal_slots_release(shoal_job *job, shoal_task *task)
{
    if (task->slot != nullptr) {
        task->slot->agent->used_count--;
        task->slot->agent->used_gpu_count -= task->role->spec.gpus;
        task->slot->task = nullptr;
        task->slot = nullptr;
        job->state.cluster_version++;
    }
}

static bool needs_slot(const shoal_job *job, const shoal_task *task)
{
    return task->state == SHOAL_TASK_PENDING && task->slot == nullptr &&
           job->state.phase < SHOAL_PHASE_STOPPING;
}

/* In a fixed-size job, a task keeps its slot after it exits, because all tasks may restart. */
static bool can_keep_slot(const shoal_job *job, const shoal_task *task)
{
    if (task->state == SHOAL_TASK_RUNNING) {
        return true;
    }
    return task->slot->agent->withdraw_reason[0] == '\0' &&
           (task->state == SHOAL_TASK_PENDING || !job->config.spec.elastic);
}

static void assign_slot(shoal_job *job, shoal_task *task, shoal_agent_slot *slot)
{
    task->slot = slot;
    slot->task = task;
    slot->agent->used_count++;
    slot->agent->used_gpu_count += task->role->spec.gpus;
    task->has_stable_address = slot->agent->stable_host[0] != '\0';
    const char *host = task->has_stable_address ? slot->agent->stable_host : slot->agent->address;
    char address[SHOAL_HOST_PORT_TEXT_BYTES];
    shoal_text_copy(task->address, sizeof task->address,
                    shoal_host_port_format(host, slot->port, address));
    shoal_text_copy(task->host_name, sizeof task->host_name, slot->agent->host_name);
    job->state.cluster_version++;
}

/* Which agents may take a task. */
typedef enum agent_filter {
    AGENTS_OF_ROLE,          /* Those that are restricted to its role. */
    AGENTS_WITH_GPU_SURPLUS, /* Unrestricted ones with enough GPUs for it in every free slot. */
    AGENTS_UNRESTRICTED,
} agent_filter;

static bool accepts_task(const shoal_agent_record *agent, const shoal_role *role,
                         agent_filter filter)
{
    uint32_t free_slot_count = agent->slot_count - agent->used_count;
    uint64_t task_count = filter == AGENTS_WITH_GPU_SURPLUS ? free_slot_count : 1;
    return agent->role == (filter == AGENTS_OF_ROLE ? role : nullptr) &&
           agent->stable_host[0] == '\0' && agent->withdraw_reason[0] == '\0' &&
           free_slot_count > 0 &&
           agent->gpu_count - agent->used_gpu_count >= task_count * role->spec.gpus;
}

/* Assigns free slots to the first `count` tasks of `role`. */
static void assign_role_slots(shoal_job *job, shoal_role *role, uint32_t count, agent_filter filter)
{
    shoal_agent_record *agent = job->state.agents;
    uint32_t slot = 0;
    for (shoal_task *task = role->tasks; task < role->tasks + count; task++) {
        if (!needs_slot(job, task)) {
            continue;
        }
        while (agent != nullptr && !accepts_task(agent, role, filter)) {
            agent = agent->next;
            slot = 0;
        }
        if (agent == nullptr) {
            return;
        }
        while (agent->slots[slot].task != nullptr) {
            slot++;
        }
        assign_slot(job, task, &agent->slots[slot]);
    }
}

/* Gives each agent with a stable host name the task that the name stands for. */
static void assign_stable_slots(shoal_job *job)
{
    for (shoal_agent_record *agent = job->state.agents; agent != nullptr; agent = agent->next) {
        const shoal_role *role = agent->role;
        if (agent->stable_host[0] != '\0' && agent->withdraw_reason[0] == '\0' &&
            agent->used_count == 0 && role != nullptr &&
            agent->stable_task_index < role->task_count &&
            needs_slot(job, &role->tasks[agent->stable_task_index])) {
            assign_slot(job, &role->tasks[agent->stable_task_index], &agent->slots[0]);
        }
    }
}

/* Sorts the roles by descending GPUs per task, so that no task takes a slot that only another could
 * use. The sort is stable. */
static void sort_roles(shoal_job *job, shoal_role *sorted[SHOAL_ROLES_MAX])
{
    for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
        shoal_role *role = &job->state.roles[i];
        uint32_t index = i;
        for (; index > 0 && sorted[index - 1]->spec.gpus < role->spec.gpus; index--) {
            sorted[index] = sorted[index - 1];
        }
        sorted[index] = role;
    }
}

/* Satisfies the minimum of every role before giving any role more of the unrestricted slots. */
static void assign_free_slots(shoal_job *job)
{
    shoal_role *roles[SHOAL_ROLES_MAX];
    sort_roles(job, roles);
    uint32_t role_count = job->config.spec.role_count;
    for (uint32_t i = 0; i < role_count; i++) {
        assign_role_slots(job, roles[i], roles[i]->task_count, AGENTS_OF_ROLE);
        assign_role_slots(job, roles[i], roles[i]->spec.min_count, AGENTS_WITH_GPU_SURPLUS);
        assign_role_slots(job, roles[i], roles[i]->spec.min_count, AGENTS_UNRESTRICTED);
    }
    for (uint32_t i = 0; i < role_count; i++) {
        assign_role_slots(job, roles[i], roles[i]->task_count, AGENTS_UNRESTRICTED);
    }
}

static void count_role_slots(shoal_job *job, shoal_role *role)
{
    role->desired_count = role->assigned_count = role->missing_count = role->missing_spare_count =
        0;
    for (const shoal_task *task = role->tasks; task < role->tasks + role->task_count; task++) {
        bool is_counted = task->desired && !task->is_spare;
        role->desired_count += is_counted;
        role->assigned_count += is_counted && task->slot != nullptr;
        role->missing_count += needs_slot(job, task);
        role->missing_spare_count += needs_slot(job, task) && task->is_spare;
    }
    /* A task that has failed permanently remains desired after a spare has replaced it. */
    if (role->spec.spare_count > 0) {
        role->desired_count = shoal_min(role->desired_count, role->target_count);
        role->assigned_count = shoal_min(role->assigned_count, role->target_count);
    }
}

void shoal_slots_assign(shoal_job *job)
{
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        shoal_task *task = &job->state.tasks[i];
        if (task->slot != nullptr && !can_keep_slot(job, task)) {
            shoal_slots_release(job, task);
        }
    }
    assign_stable_slots(job);
    assign_free_slots(job);
}

void shoal_slots_update_counts(shoal_job *job)
{
    for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
        count_role_slots(job, &job->state.roles[i]);
    }
}

bool shoal_slots_describe_missing(const shoal_job *job, char *text, size_t capacity)
{
    shoal_name_list missing = {};
    for (uint32_t i = 0; i < job->config.spec.role_count; i++) {
        const shoal_role *role = &job->state.roles[i];
        uint32_t missing_count = role->missing_count - role->missing_spare_count;
        if (missing_count > 0) {
            shoal_text_format(text, capacity, "%s has %u of %u", role->spec.name,
                              role->assigned_count, role->assigned_count + missing_count);
            shoal_name_list_add(&missing, text);
        }
        if (role->missing_spare_count > 0) {
            shoal_text_format(text, capacity, "%u for spares", role->missing_spare_count);
            shoal_name_list_add(&missing, text);
        }
    }
    shoal_text_copy(text, capacity, shoal_name_list_format(&missing));
    return missing.count > 0;
}
