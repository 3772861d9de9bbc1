#include "launch/util/gpu_pool.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

#define DIGITS "0123456789"

static void add_gpu(shoal_gpu_pool *pool, const char *id)
{
    for (uint32_t i = 0; i < pool->count; i++) {
        if (strcmp(pool->gpus[i].id, id) == 0) {
            return;
        }
    }
    if (pool->count < SHOAL_GPUS_MAX) {
        shoal_gpu *gpu = &pool->gpus[pool->count++];
        *gpu = (shoal_gpu){.slot = UINT32_MAX};
        snprintf(gpu->id, sizeof gpu->id, "%s", id);
    }
}

void shoal_gpu_pool_parse(shoal_gpu_pool *pool, const char *list)
{
    pool->count = 0;
    do {
        list += strspn(list, " ");
        bool is_uuid = shoal_starts_with(list, "GPU-") || shoal_starts_with(list, "MIG-");
        size_t length = strspn(list, is_uuid ? SHOAL_LETTERS DIGITS "-/" : DIGITS);
        if (length == 0 || length >= SHOAL_GPU_ID_BYTES) {
            return;
        }
        char id[SHOAL_GPU_ID_BYTES] = "";
        memcpy(id, list, length);
        add_gpu(pool, id);
        list += length + strspn(list + length, " ");
    } while (*list++ == ',');
}

void shoal_gpu_pool_discover(shoal_gpu_pool *pool)
{
    const char *list = getenv(SHOAL_GPU_VARIABLE);
    shoal_gpu_pool_parse(pool, list != nullptr ? list : "");
    glob_t files;
    if (list != nullptr || glob("/dev/nvidia[0-9]*", GLOB_NOSORT, nullptr, &files) != 0) {
        return;
    }
    for (size_t i = 0; i < files.gl_pathc; i++) {
        /* access() honours the devices cgroup, and CUDA numbers the usable devices from 0. */
        if (access(files.gl_pathv[i], R_OK | W_OK) == 0) {
            char id[SHOAL_GPU_ID_BYTES];
            snprintf(id, sizeof id, "%u", pool->count);
            add_gpu(pool, id);
        }
    }
    globfree(&files);
}

/* Returns the order in which `slot` takes free devices: its own first, then those that other slots
 * have freed, then the unused ones. */
static int get_preference(const shoal_gpu *gpu, uint32_t slot)
{
    return gpu->slot == slot ? 0 : gpu->slot != UINT32_MAX ? 1 : 2;
}

shoal_code shoal_gpu_pool_acquire(shoal_gpu_pool *pool, uint32_t slot, uint32_t count,
                                  shoal_error *error)
{
    shoal_gpu *end = pool->gpus + pool->count;
    uint32_t free_count = 0;
    for (const shoal_gpu *gpu = pool->gpus; gpu < end; gpu++) {
        free_count += !gpu->is_held;
    }
    if (free_count < count) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "a task needs %u GPUs, but %u of this agent's %u are free", count,
                          free_count, pool->count);
    }
    for (int preference = 0; count > 0; preference++) {
        for (shoal_gpu *gpu = pool->gpus; gpu < end && count > 0; gpu++) {
            if (!gpu->is_held && get_preference(gpu, slot) == preference) {
                gpu->is_held = true;
                gpu->slot = slot;
                count--;
            }
        }
    }
    return SHOAL_OK;
}

void shoal_gpu_pool_release(shoal_gpu_pool *pool, uint32_t slot)
{
    for (uint32_t i = 0; i < pool->count; i++) {
        pool->gpus[i].is_held &= pool->gpus[i].slot != slot;
    }
}

char *shoal_gpu_pool_format(const shoal_gpu_pool *pool, uint32_t slot,
                            char list[SHOAL_GPU_LIST_BYTES])
{
    char *end = list;
    *end = '\0';
    for (const shoal_gpu *gpu = pool->gpus; gpu < pool->gpus + pool->count; gpu++) {
        if (gpu->is_held && gpu->slot == slot) {
            end = stpcpy(stpcpy(end, end > list ? "," : ""), gpu->id);
        }
    }
    return list;
}
