#include "base/shape.h"

#include <inttypes.h>
#include <stdckdint.h>
#include <stdio.h>

#include "base/error.h"

shoal_code shoal_shape_append(shoal_shape *shape, int64_t dim, shoal_error *error)
{
    if (shape->rank == SHOAL_RANK_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a tensor has at most %d dimensions",
                          SHOAL_RANK_MAX);
    }
    shape->dims[shape->rank++] = dim;
    return SHOAL_OK;
}

shoal_code shoal_shape_insert(shoal_shape *shape, uint32_t axis, int64_t dim, shoal_error *error)
{
    SHOAL_TRY(shoal_shape_append(shape, dim, error));
    for (uint32_t i = shape->rank - 1; i > axis; i--) {
        shape->dims[i] = shape->dims[i - 1];
    }
    shape->dims[axis] = dim;
    return SHOAL_OK;
}

shoal_code shoal_shape_extend(shoal_shape *shape, const shoal_shape *source, uint32_t first,
                              uint32_t end, shoal_error *error)
{
    for (uint32_t i = first; i < end; i++) {
        SHOAL_TRY(shoal_shape_append(shape, source->dims[i], error));
    }
    return SHOAL_OK;
}

shoal_code shoal_shape_count_elements(const shoal_shape *shape, size_t *count, shoal_error *error)
{
    int64_t product = 1;
    bool is_empty = false;
    for (uint32_t i = 0; i < shape->rank; i++) {
        int64_t dim = shape->dims[i];
        is_empty |= dim == 0;
        if (dim < 0 || (dim > 0 && ckd_mul(&product, product, dim))) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the shape %s has %s",
                              shoal_shape_format(shape).text,
                              dim < 0 ? "a negative dimension" : "too many elements");
        }
    }
    *count = is_empty ? 0 : (size_t)product;
    return SHOAL_OK;
}

size_t shoal_shape_multiply_dims(const shoal_shape *shape, uint32_t first, uint32_t end)
{
    size_t product = 1;
    for (uint32_t i = first; i < end; i++) {
        product *= (size_t)shape->dims[i];
    }
    return product;
}

bool shoal_shape_equal(const shoal_shape *a, const shoal_shape *b)
{
    bool equal = a->rank == b->rank;
    for (uint32_t i = 0; equal && i < a->rank; i++) {
        equal = a->dims[i] == b->dims[i];
    }
    return equal;
}

shoal_shape_string shoal_shape_format(const shoal_shape *shape)
{
    shoal_shape_string string = {"["};
    size_t length = 1;
    for (uint32_t i = 0; i < shape->rank; i++) {
        length += (size_t)snprintf(string.text + length, sizeof string.text - length, "%s%" PRId64,
                                   i == 0 ? "" : ",", shape->dims[i]);
    }
    string.text[length] = ']';
    return string;
}
