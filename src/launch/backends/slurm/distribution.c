#include "launch/backends/slurm/distribution.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/* Advances `*text` past `expected` and returns true if it starts with that string. */
static bool consume_prefix(const char **text, const char *expected)
{
    bool matches = shoal_starts_with(*text, expected);
    *text += matches ? strlen(expected) : 0;
    return matches;
}

static bool parse_number(const char **text, uint32_t *out)
{
    char *end;
    unsigned long long number = strtoull(*text, &end, 10);
    bool is_number = isdigit((unsigned char)**text) && number <= UINT32_MAX;
    *out = (uint32_t)number;
    *text = end;
    return is_number;
}

shoal_code shoal_slurm_list_parse(const char *text, shoal_slurm_list *out, shoal_error *error)
{
    const char *rest = text;
    out->count = 0;
    do {
        uint32_t number;
        uint32_t repeats = 1;
        if (!parse_number(&rest, &number) ||
            (consume_prefix(&rest, "(x") &&
             !(parse_number(&rest, &repeats) && consume_prefix(&rest, ")"))) ||
            repeats == 0 || (*rest != ',' && *rest != '\0')) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "'%s' is not a list like 4(x2),1",
                              text);
        }
        if (repeats > SHOAL_SLURM_NODES_MAX - out->count) {
            return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                              "the allocation has more than %d nodes", SHOAL_SLURM_NODES_MAX);
        }
        while (repeats-- > 0) {
            out->items[out->count++] = number;
        }
    } while (consume_prefix(&rest, ","));
    return SHOAL_OK;
}

uint64_t shoal_slurm_list_sum(const shoal_slurm_list *list)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < list->count; i++) {
        sum += list->items[i];
    }
    return sum;
}

/* One attempt to distribute the tasks. */
typedef struct distribution {
    const shoal_slurm_resource_request *request;
    const shoal_slurm_allocation *allocation;
    bool applies_task_limits;
    uint32_t default_gpus; /* For a task that requests none. */

    shoal_slurm_list *slot_counts;
    shoal_slurm_list free_gpus;
    uint32_t oversubscription; /* The tasks that may share a CPU. */
    size_t next_node;
} distribution;

/* Returns whether `node` can take a task with `gpu_count` GPUs, leaving its CPUs aside. */
static bool is_eligible(const distribution *self, size_t node, uint32_t gpu_count)
{
    return (self->free_gpus.count == 0 || self->free_gpus.items[node] >= gpu_count) &&
           (!self->applies_task_limits ||
            self->slot_counts->items[node] < self->allocation->task_limits.items[node]);
}

/* Assigns one task to the next node that has capacity. If tasks may share CPUs, the
 * oversubscription grows whenever all eligible nodes are full. */
static bool assign_task(distribution *self, uint32_t gpu_count)
{
    const shoal_slurm_list *cpus = &self->allocation->cpus;
    for (;; self->oversubscription++, self->next_node = 0) {
        bool lacks_only_cpus = false;
        for (size_t i = 0; i < cpus->count; i++) {
            size_t node = (self->next_node + i) % cpus->count;
            if (cpus->items[node] == 0 || !is_eligible(self, node, gpu_count)) {
                continue;
            }
            uint64_t capacity = (uint64_t)self->oversubscription * cpus->items[node] /
                                shoal_max(self->request->cpus_per_task, 1);
            if (self->slot_counts->items[node] < capacity) {
                self->slot_counts->items[node]++;
                self->free_gpus.items[node] -= self->free_gpus.count > 0 ? gpu_count : 0;
                self->next_node = node + 1;
                return true;
            }
            lacks_only_cpus = true;
        }
        if (!lacks_only_cpus || self->request->cpus_per_task > 0) {
            return false;
        }
    }
}

/* Assigns tasks in order until one does not fit, and returns their number. */
static uint32_t assign_tasks(distribution *self)
{
    *self->slot_counts = (shoal_slurm_list){.count = self->allocation->cpus.count};
    self->free_gpus = self->allocation->gpus;
    self->oversubscription = 1;
    self->next_node = 0;
    const shoal_slurm_list *task_gpus = &self->request->task_gpus;
    uint32_t task = 0;
    while (
        task < self->request->max_tasks &&
        assign_task(self, (uint32_t)shoal_max(task < task_gpus->count ? task_gpus->items[task] : 0,
                                              self->default_gpus))) {
        task++;
    }
    return task;
}

/* Assigns the tasks within the allocation's task limits if all fit, and else without them. */
static uint32_t assign_tasks_preferring_limits(distribution *self)
{
    self->applies_task_limits = self->allocation->task_limits.count == self->allocation->cpus.count;
    if (self->applies_task_limits && assign_tasks(self) == self->request->max_tasks) {
        return self->request->max_tasks;
    }
    self->applies_task_limits = false;
    return assign_tasks(self);
}

shoal_code shoal_slurm_distribute_tasks(const shoal_slurm_resource_request *request,
                                        const shoal_slurm_allocation *allocation,
                                        shoal_slurm_list *slot_counts, shoal_error *error)
{
    distribution self = {.request = request, .allocation = allocation, .slot_counts = slot_counts};
    bool requests_gpus = shoal_slurm_list_sum(&request->task_gpus) > 0;
    self.default_gpus = 1;
    if (!requests_gpus && assign_tasks_preferring_limits(&self) == request->max_tasks) {
        return SHOAL_OK;
    }
    self.default_gpus = 0;
    uint32_t task_count = assign_tasks_preferring_limits(&self);
    if (task_count >= request->min_tasks) {
        return SHOAL_OK;
    }
    if (requests_gpus && allocation->gpus.count > 0) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "the allocation's %" PRIu64 " GPUs and %" PRIu64 " CPUs have room for %u "
                          "tasks (see --gpus and --cpus), and the job needs %u",
                          shoal_slurm_list_sum(&allocation->gpus),
                          shoal_slurm_list_sum(&allocation->cpus), task_count, request->min_tasks);
    }
    return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                      "the allocation has room for %u tasks of %u CPUs, and the job needs %u",
                      task_count, request->cpus_per_task, request->min_tasks);
}
