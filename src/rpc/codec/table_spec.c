#include "rpc/codec/table_spec.h"

#include <math.h>

#include <shoal/embedding_table.h>

#include "base/error.h"
#include "base/sharding.h"
#include "rpc/protobuf/unpack.h"

shoal_code shoal_table_spec_check(const Shoal__TableSpec *spec, shoal_error *error)
{
    if (spec->dtype != SHOAL_FLOAT32 && spec->dtype != SHOAL_FLOAT64) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "an embedding table holds float32 or float64, not %s",
                          shoal_dtype_name((shoal_dtype)spec->dtype));
    }
    if (spec->dimension == 0 || spec->dimension > SHOAL_TABLE_DIMENSION_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "dimension is %u, expected 1 to %u",
                          spec->dimension, SHOAL_TABLE_DIMENSION_MAX);
    }
    if ((uint32_t)spec->initializer > SHOAL_INITIALIZER_NORMAL) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "unknown initializer kind %d",
                          spec->initializer);
    }
    if (!isfinite(spec->offset) || !isfinite(spec->scale) || spec->scale < 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "invalid initializer: its offset (%g) and scale (%g) must be finite, and "
                          "its scale must not be negative",
                          spec->offset, spec->scale);
    }
    if (spec->shard_index >= spec->shard_count || spec->shard_count > SHOAL_SHARD_COUNT_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "invalid shard %u of %u",
                          spec->shard_index, spec->shard_count);
    }
    return SHOAL_OK;
}

shoal_code shoal_table_spec_unpack(const void *data, size_t size_bytes, Shoal__TableSpec *out,
                                   shoal_error *error)
{
    shoal_proto_arena arena = {};
    Shoal__TableSpec *spec;
    shoal_code code =
        shoal_proto_unpack(&shoal__table_spec__descriptor, data, size_bytes, &arena, &spec, error);
    if (code == SHOAL_OK) {
        *out = *spec;
        out->base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&shoal__table_spec__descriptor);
        code = shoal_table_spec_check(out, error);
    }
    shoal_proto_arena_clear(&arena);
    return code;
}
