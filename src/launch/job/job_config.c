#include "launch/job/job_config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"

shoal_role_config *shoal_job_config_find_role(const shoal_job_config *config, const char *name)
{
    for (size_t i = 0; i < config->n_roles; i++) {
        if (strcmp(config->roles[i]->name, name) == 0) {
            return config->roles[i];
        }
    }
    return nullptr;
}

uint32_t shoal_role_config_count_tasks(const shoal_role_config *role)
{
    return role->count + role->spare_count;
}

uint32_t shoal_job_config_count_tasks(const shoal_job_config *config)
{
    uint32_t count = 0;
    for (size_t i = 0; i < config->n_roles; i++) {
        count += shoal_role_config_count_tasks(config->roles[i]);
    }
    return count;
}

uint64_t shoal_job_config_count_gpus(const shoal_job_config *config)
{
    uint64_t count = 0;
    for (size_t i = 0; i < config->n_roles; i++) {
        count += (uint64_t)shoal_role_config_count_tasks(config->roles[i]) * config->roles[i]->gpus;
    }
    return count;
}

bool shoal_job_config_get_gpu_pool(const shoal_job_config *config, shoal_gpu_pool *pool)
{
    for (size_t i = config->n_environment; i-- > 0;) {
        if (shoal_starts_with(config->environment[i], SHOAL_GPU_VARIABLE "=")) {
            shoal_gpu_pool_parse(pool, config->environment[i] + strlen(SHOAL_GPU_VARIABLE "="));
            return true;
        }
    }
    return false;
}

bool shoal_job_config_needs_scheduler(const shoal_job_config *config)
{
    return config->queue[0] != '\0' || config->n_submit_options > 0;
}

shoal_job_spec shoal_job_config_to_spec(const shoal_job_config *config,
                                        shoal_slot_supply slot_supply)
{
    shoal_gpu_pool pool;
    shoal_job_spec spec = {
        .id = config->id,
        .name = config->name,
        .backend = config->backend,
        .role_count = (uint32_t)shoal_min(config->n_roles, SHOAL_ROLES_MAX),
        .elastic = config->elastic,
        .slot_supply = slot_supply,
        .gpus_per_agent = shoal_job_config_get_gpu_pool(config, &pool) ? pool.count : 0,
        .heartbeat_timeout_ms = config->heartbeat_timeout_ms,
        .timeout_ms = config->timeout_ms,
        .start_timeout_ms = config->start_timeout_ms,
        .grace_ms = config->grace_ms,
        .driver_timeout_ms = config->driver_timeout_ms,
        .gather_ms = SHOAL_GATHER_MS,
    };
    for (size_t i = 0; i < spec.role_count; i++) {
        const shoal_role_config *role = config->roles[i];
        spec.roles[i] = (shoal_role_spec){.min_count = role->min_count,
                                          .count = role->count,
                                          .spare_count = role->spare_count,
                                          .replica_count = role->replica_count,
                                          .restarts = role->restarts,
                                          .gpus = role->gpus,
                                          .serve = role->serve};
        snprintf(spec.roles[i].name, sizeof spec.roles[i].name, "%s", role->name);
    }
    return spec;
}

shoal_code shoal_job_config_pack(const shoal_job_config *config, ProtobufCBinaryData *out,
                                 shoal_error *error)
{
    uint8_t *data = malloc(shoal__job_config__get_packed_size(config));
    if (data == nullptr) {
        return shoal_fail_memory(error, "the job configuration");
    }
    *out = (ProtobufCBinaryData){shoal__job_config__pack(config, data), data};
    return SHOAL_OK;
}

shoal_code shoal_job_config_unpack(ProtobufCBinaryData packed, shoal_job_config **out,
                                   shoal_error *error)
{
    shoal_job_config *config = shoal__job_config__unpack(nullptr, packed.len, packed.data);
    if (config == nullptr || config->n_roles == 0) {
        shoal_job_config_free(config);
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "cannot parse the job configuration (%zu bytes)", packed.len);
    }
    *out = config;
    return SHOAL_OK;
}

void shoal_job_config_free(shoal_job_config *config)
{
    shoal__job_config__free_unpacked(config, nullptr);
}
