#include "server/core/cluster.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static int compare_tasks(const void *left, const void *right)
{
    const shoal_cluster_task *a = left;
    const shoal_cluster_task *b = right;
    int order = strcmp(a->job, b->job);
    return order != 0 ? order : (a->index > b->index) - (a->index < b->index);
}

static shoal_code add_job(shoal_cluster *cluster, const Shoal__Tf__JobDef *job, shoal_error *error)
{
    for (size_t i = 0; i < job->n_tasks; i++) {
        shoal_cluster_task *task = &cluster->tasks[cluster->task_count++];
        *task = (shoal_cluster_task){
            .job = strdup(job->name),
            .index = job->tasks[i]->key,
            .address = strdup(job->tasks[i]->value),
        };
        if (task->job == nullptr || task->address == nullptr) {
            return shoal_fail_memory(error, "a cluster");
        }
    }
    return SHOAL_OK;
}

static shoal_code add_jobs(shoal_cluster *cluster, const Shoal__Tf__ClusterDef *definition,
                           shoal_error *error)
{
    for (size_t i = 0; i < definition->n_job; i++) {
        SHOAL_TRY(add_job(cluster, definition->job[i], error));
    }
    qsort(cluster->tasks, cluster->task_count, sizeof cluster->tasks[0], compare_tasks);
    for (size_t i = 1; i < cluster->task_count; i++) {
        const shoal_cluster_task *task = &cluster->tasks[i];
        if (compare_tasks(task - 1, task) == 0) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "the cluster defines task %d of the job \"%s\" twice", task->index,
                              task->job);
        }
    }
    return SHOAL_OK;
}

shoal_code shoal_cluster_new(const Shoal__Tf__ClusterDef *definition, shoal_cluster **out,
                             shoal_error *error)
{
    static const Shoal__Tf__ClusterDef empty = SHOAL__TF__CLUSTER_DEF__INIT;
    if (definition == nullptr) {
        definition = &empty;
    }
    size_t task_count = 0;
    for (size_t i = 0; i < definition->n_job; i++) {
        if (strlen(definition->job[i]->name) > SHOAL_TF_JOB_NAME_BYTES_MAX) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "the job name \"%.32s...\" exceeds the limit of %d bytes",
                              definition->job[i]->name, SHOAL_TF_JOB_NAME_BYTES_MAX);
        }
        task_count += definition->job[i]->n_tasks;
    }
    shoal_cluster *cluster = calloc(1, sizeof *cluster + task_count * sizeof cluster->tasks[0]);
    if (cluster == nullptr) {
        return shoal_fail_memory(error, "a cluster");
    }
    shoal_code code = add_jobs(cluster, definition, error);
    if (code != SHOAL_OK) {
        shoal_cluster_free(cluster);
        return code;
    }
    *out = cluster;
    return SHOAL_OK;
}

void shoal_cluster_free(shoal_cluster *cluster)
{
    if (cluster == nullptr) {
        return;
    }
    for (size_t i = 0; i < cluster->task_count; i++) {
        free(cluster->tasks[i].job);
        free(cluster->tasks[i].address);
    }
    free(cluster);
}

const shoal_cluster_task *shoal_cluster_find_task(const shoal_cluster *cluster, const char *job,
                                                  int32_t index)
{
    const shoal_cluster_task key_task = {.job = (char *)job, .index = index};
    return bsearch(&key_task, cluster->tasks, cluster->task_count, sizeof key_task, compare_tasks);
}
