/* Fuzzes the input as a value of CUDA_VISIBLE_DEVICES, and then as the output of scontrol. */
#include <string.h>

#include "fuzz/fuzz.h"
#include "launch/backends/slurm/gres.h"
#include "launch/util/gpu_pool.h"

/* A slot that holds all devices must get a list that parses to as many. */
static void check_device_list(const char *text)
{
    static shoal_gpu_pool pool;
    static char list[SHOAL_GPU_LIST_BYTES];
    shoal_gpu_pool_parse(&pool, text);
    uint32_t count = pool.count;
    require(shoal_gpu_pool_acquire(&pool, 0, count, nullptr) == SHOAL_OK);
    require(shoal_gpu_pool_acquire(&pool, 1, 1, nullptr) == SHOAL_RESOURCE_EXHAUSTED);
    shoal_gpu_pool_parse(&pool, shoal_gpu_pool_format(&pool, 0, list));
    require(pool.count == count);
}

static void check_job_details(char *text, size_t size_bytes)
{
    static shoal_slurm_gres gres;
    FILE *details = fmemopen(text, size_bytes, "r");
    require(details != nullptr);
    shoal_code code = shoal_slurm_gres_parse(details, "7", &gres, nullptr);
    require(code == SHOAL_OK || code == SHOAL_RESOURCE_EXHAUSTED);
    require(gres.gpus.count <= SHOAL_SLURM_NODES_MAX);
    fclose(details);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    char *text = calloc(1, size_bytes + 1);
    require(text != nullptr);
    memcpy(text, data, size_bytes);
    check_device_list(text);
    check_job_details(text, size_bytes + 1);
    free(text);
    return 0;
}
