/* The GPUs of one agent, and the slots that hold them. Devices are identified as in
 * CUDA_VISIBLE_DEVICES, so no GPU library is needed. */
#ifndef SHOAL_LAUNCH_UTIL_GPU_POOL_H
#define SHOAL_LAUNCH_UTIL_GPU_POOL_H

#include <stdint.h>

#include "base/error.h"

#define SHOAL_GPU_VARIABLE "CUDA_VISIBLE_DEVICES"

constexpr uint32_t SHOAL_GPUS_MAX = 256;
constexpr size_t SHOAL_GPU_ID_BYTES = 64;
constexpr size_t SHOAL_GPU_LIST_BYTES = SHOAL_GPUS_MAX * SHOAL_GPU_ID_BYTES;

typedef struct shoal_gpu {
    char id[SHOAL_GPU_ID_BYTES]; /* An index or a UUID. */
    uint32_t slot;               /* The slot that holds it or last held it, or UINT32_MAX. */
    bool is_held;
} shoal_gpu;

typedef struct shoal_gpu_pool {
    uint32_t count;
    shoal_gpu gpus[SHOAL_GPUS_MAX];
} shoal_gpu_pool;

/* Initializes `pool` with the devices in `list`, a value of CUDA_VISIBLE_DEVICES. As in CUDA, the
 * list ends at its first invalid entry, such as "-1". A repeated device counts once. */
void shoal_gpu_pool_parse(shoal_gpu_pool *pool, const char *list);

/* Initializes `pool` with the devices that CUDA would give this process: those in its
 * CUDA_VISIBLE_DEVICES, or if that is unset, one for each /dev/nvidiaN that it may use. */
void shoal_gpu_pool_discover(shoal_gpu_pool *pool);

/* Gives `count` free devices to `slot`, preferring those that it held last. Returns
 * SHOAL_RESOURCE_EXHAUSTED and changes nothing if fewer are free. */
[[nodiscard]] shoal_code shoal_gpu_pool_acquire(shoal_gpu_pool *pool, uint32_t slot, uint32_t count,
                                                shoal_error *error);

/* Frees the devices that `slot` holds, if any. */
void shoal_gpu_pool_release(shoal_gpu_pool *pool, uint32_t slot);

/* Formats the devices that `slot` holds as a value of CUDA_VISIBLE_DEVICES. Returns `list`. */
char *shoal_gpu_pool_format(const shoal_gpu_pool *pool, uint32_t slot,
                            char list[SHOAL_GPU_LIST_BYTES]);

#endif
