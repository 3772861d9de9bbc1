#include "base/types.h"

#include "base/macros.h"

static const struct {
    const char *name;
    size_t size_bytes;
    bool is_storage_type;
} dtypes[] = {
    [SHOAL_FLOAT32] = {"float32", 4, false},
    [SHOAL_FLOAT64] = {"float64", 8, false},
    [SHOAL_FLOAT16] = {"float16", 2, false},
    [SHOAL_BFLOAT16] = {"bfloat16", 2, false},
    [SHOAL_COMPLEX64] = {"complex64", 8, false},
    [SHOAL_COMPLEX128] = {"complex128", 16, false},
    [SHOAL_INT8] = {"int8", 1, false},
    [SHOAL_INT16] = {"int16", 2, false},
    [SHOAL_INT32] = {"int32", 4, false},
    [SHOAL_INT64] = {"int64", 8, false},
    [SHOAL_UINT8] = {"uint8", 1, false},
    [SHOAL_UINT16] = {"uint16", 2, false},
    [SHOAL_UINT32] = {"uint32", 4, false},
    [SHOAL_UINT64] = {"uint64", 8, false},
    [SHOAL_BOOL] = {"bool", 1, false},
    [SHOAL_STRING] = {"string", 0, false},
    [SHOAL_RESOURCE] = {"resource", 0, false},
    [SHOAL_VARIANT] = {"variant", 0, false},
    [SHOAL_QINT8] = {"qint8", 1, true},
    [SHOAL_QUINT8] = {"quint8", 1, true},
    [SHOAL_QINT16] = {"qint16", 2, true},
    [SHOAL_QUINT16] = {"quint16", 2, true},
    [SHOAL_QINT32] = {"qint32", 4, true},
    [SHOAL_FLOAT8_E5M2] = {"float8_e5m2", 1, true},
    [SHOAL_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1, true},
    [SHOAL_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1, true},
    [SHOAL_FLOAT8_E4M3B11FNUZ] = {"float8_e4m3b11fnuz", 1, true},
    [SHOAL_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1, true},
    [SHOAL_FLOAT4_E2M1FN] = {"float4_e2m1fn", 1, true},
    [SHOAL_INT4] = {"int4", 1, true},
    [SHOAL_UINT4] = {"uint4", 1, true},
    [SHOAL_INT2] = {"int2", 1, true},
    [SHOAL_UINT2] = {"uint2", 1, true},
};

static bool is_known_dtype(shoal_dtype dtype)
{
    return (size_t)dtype < SHOAL_COUNT_OF(dtypes) && dtypes[dtype].name != nullptr;
}

size_t shoal_dtype_size(shoal_dtype dtype)
{
    return is_known_dtype(dtype) && !dtypes[dtype].is_storage_type ? dtypes[dtype].size_bytes : 0;
}

size_t shoal_dtype_get_stored_size(shoal_dtype dtype)
{
    return is_known_dtype(dtype) ? dtypes[dtype].size_bytes : 0;
}

const char *shoal_dtype_name(shoal_dtype dtype)
{
    return is_known_dtype(dtype) ? dtypes[dtype].name : "unknown";
}

const char *shoal_op_name(shoal_op op)
{
    static const char *const names[] = {
        [SHOAL_SUM] = "sum", [SHOAL_AVG] = "avg", [SHOAL_PRODUCT] = "product",
        [SHOAL_MIN] = "min", [SHOAL_MAX] = "max", [SHOAL_AND] = "and",
        [SHOAL_OR] = "or",   [SHOAL_XOR] = "xor", [SHOAL_CUSTOM] = "custom",
    };
    return (size_t)op < SHOAL_COUNT_OF(names) ? names[op] : "unknown";
}
