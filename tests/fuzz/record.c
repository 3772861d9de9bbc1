/* Feeds the input to a backup as its primary's stream of records. The first byte sets the size of
 * the chunks. Every resource is created as a variable. */
#include "fuzz/fuzz.h"
#include "server/commit/log.h"
#include "server/commit/record_stream.h"
#include "server/kernels/kernel.h"
#include "server/kernels/variable.h"

constexpr size_t POOL_LIMIT_BYTES = 64 * SHOAL_MIB;

static shoal_code create_variable(void *env, uint32_t, shoal_replicable *,
                                  const shoal_tensor *definition, shoal_replicable **out,
                                  shoal_error *error)
{
    return shoal_variable_ops.create(env, definition, out, error);
}

static void apply_stream(shoal_commit_log *log, const uint8_t *data, size_t size_bytes,
                         size_t chunk_bytes)
{
    shoal_record_parser parser = {};
    shoal_error error;
    shoal_code code = SHOAL_OK;
    for (size_t offset = 0; offset < size_bytes && code == SHOAL_OK; offset += chunk_bytes) {
        struct iovec input = {(void *)(data + offset), shoal_min(chunk_bytes, size_bytes - offset)};
        while (input.iov_len > 0 && code == SHOAL_OK) {
            shoal_log_record *record;
            code = shoal_record_parser_consume(&parser, &input, &record, &error);
            if (record != nullptr) {
                code = shoal_commit_log_apply(log, record, &error);
                shoal_record_release(record);
            }
        }
    }
    shoal_record_parser_reset(&parser);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    if (size_bytes == 0) {
        return 0;
    }
    shoal_pool_set_limit(POOL_LIMIT_BYTES);
    shoal_commit_log log;
    shoal_kernel_env env = {.device = "", .log = &log};
    shoal_commit_log_init(&log);
    log.create_resource = create_variable;
    log.engine = &env;
    require(shoal_variable_store_new(env.device, &env.variables, nullptr) == SHOAL_OK);
    shoal_variable_store_replicate(env.variables, &log, nullptr, false);
    apply_stream(&log, data + 1, size_bytes - 1, 1 + (size_t)data[0]);

    /* Dropping a variable frees its value, which breaks any cycle of handles. */
    while (log.resources != nullptr) {
        shoal_replicable *resource = log.resources;
        resource->ops->drop(resource);
        shoal_replicable_unregister(resource);
    }
    shoal_variable_store_free(env.variables);
    require(shoal_pool_get_used_bytes() == 0);
    return 0;
}
