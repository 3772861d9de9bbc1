#include "client/array.h"

#include <stdckdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* A returned array, and the tensor that owns its data. */
typedef struct owned_array {
    shoal_array array;
    shoal_tensor *tensor;
    shoal_blob strings[];
} owned_array;

shoal_code shoal_array_get_shape(const shoal_array *array, shoal_shape *out, shoal_error *error)
{
    out->rank = 0;
    for (uint32_t i = 0; i < array->rank; i++) {
        SHOAL_TRY(shoal_shape_append(out, array->dims[i], error));
    }
    return SHOAL_OK;
}

shoal_code shoal_array_compute_bytes(shoal_dtype dtype, const shoal_shape *shape, size_t *out,
                                     shoal_error *error)
{
    size_t element_bytes = dtype == SHOAL_STRING ? sizeof(shoal_blob) : shoal_dtype_size(dtype);
    if (element_bytes == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "unsupported array dtype %s (%d)",
                          shoal_dtype_name(dtype), (int)dtype);
    }
    size_t count;
    SHOAL_TRY(shoal_shape_count_elements(shape, &count, error));
    if (ckd_mul(out, count, element_bytes)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the shape %s is too large",
                          shoal_shape_format(shape).text);
    }
    return SHOAL_OK;
}

shoal_code shoal_array_check(const shoal_array *array, const shoal_shape *shape, shoal_error *error)
{
    size_t expected_bytes;
    SHOAL_TRY(shoal_array_compute_bytes(array->dtype, shape, &expected_bytes, error));
    size_t actual_bytes = array->data != nullptr ? array->size_bytes : 0;
    if (actual_bytes != expected_bytes) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a %s array of shape %s requires %zu bytes, not %zu",
                          shoal_dtype_name(array->dtype), shoal_shape_format(shape).text,
                          expected_bytes, actual_bytes);
    }
    return SHOAL_OK;
}

shoal_code shoal_array_check_update(const shoal_array *array, shoal_dtype dtype,
                                    const shoal_shape *shape, const char *kind, const char *name,
                                    shoal_error *error)
{
    shoal_shape actual_shape;
    size_t count;
    SHOAL_TRY(shoal_array_get_shape(array, &actual_shape, error));
    SHOAL_TRY(shoal_shape_count_elements(shape, &count, error));
    bool is_flat = actual_shape.rank == 1 && actual_shape.dims[0] == (int64_t)count;
    if (array->dtype != dtype || !(is_flat || shoal_shape_equal(&actual_shape, shape))) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the %s %s requires %s of shape %s, not %s of shape %s", kind, name,
                          shoal_dtype_name(dtype), shoal_shape_format(shape).text,
                          shoal_dtype_name(array->dtype), shoal_shape_format(&actual_shape).text);
    }
    return shoal_array_check(array, shape, error);
}

shoal_blob shoal_array_get_string(const shoal_array *array)
{
    bool is_string = array->dtype == SHOAL_STRING && array->size_bytes == sizeof(shoal_blob);
    return is_string ? *(const shoal_blob *)array->data : (shoal_blob){"", 0};
}

int64_t shoal_array_get_int64(const shoal_array *array)
{
    int64_t value = 0;
    if (array->dtype == SHOAL_INT64 && array->size_bytes == sizeof value) {
        memcpy(&value, array->data, sizeof value);
    }
    return value;
}

shoal_code shoal_array_from_tensor(shoal_tensor *tensor, shoal_array **out, shoal_error *error)
{
    shoal_dtype dtype = tensor->dtype;
    if (dtype != SHOAL_STRING && shoal_dtype_size(dtype) == 0) {
        shoal_tensor_release(tensor);
        return shoal_fail(error, SHOAL_UNIMPLEMENTED, "an array cannot hold a %s handle or value",
                          shoal_dtype_name(dtype));
    }
    size_t string_count = tensor->dtype == SHOAL_STRING ? tensor->count : 0;
    owned_array *owned = malloc(sizeof *owned + string_count * sizeof *owned->strings);
    if (owned == nullptr) {
        shoal_tensor_release(tensor);
        return shoal_fail_memory(error, "an array");
    }

    owned->tensor = tensor;
    owned->array = (shoal_array){tensor->dtype, tensor->shape.rank, tensor->shape.dims,
                                 tensor->data, shoal_tensor_bytes(tensor)};
    if (tensor->dtype == SHOAL_STRING) {
        for (size_t i = 0; i < string_count; i++) {
            shoal_string string = shoal_tensor_get_string(tensor, i);
            owned->strings[i] = (shoal_blob){string.data, string.size_bytes};
        }
        owned->array.data = owned->strings;
        owned->array.size_bytes = string_count * sizeof *owned->strings;
    }
    *out = &owned->array;
    return SHOAL_OK;
}

void shoal_array_free(shoal_array *array)
{
    if (array != nullptr) {
        owned_array *owned = SHOAL_CONTAINER_OF(array, owned_array, array);
        shoal_tensor_release(owned->tensor);
        free(owned);
    }
}
