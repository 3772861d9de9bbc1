/* The dimensions of a tensor, outermost first. */
#ifndef SHOAL_BASE_SHAPE_H
#define SHOAL_BASE_SHAPE_H

#include <stddef.h>
#include <stdint.h>

#include <shoal/error.h>

#define SHOAL_RANK_MAX 16

typedef struct shoal_shape {
    uint32_t rank;
    int64_t dims[SHOAL_RANK_MAX];
} shoal_shape;

#define SHOAL_SCALAR (&(const shoal_shape){.rank = 0})
#define SHOAL_VECTOR(length) (&(const shoal_shape){.rank = 1, .dims = {(int64_t)(length)}})

/* Appends an innermost dimension. Fails if the rank would exceed SHOAL_RANK_MAX. */
[[nodiscard]] shoal_code shoal_shape_append(shoal_shape *shape, int64_t dim, shoal_error *error);

/* Inserts `dim` before `axis`, which is at most the rank. */
[[nodiscard]] shoal_code shoal_shape_insert(shoal_shape *shape, uint32_t axis, int64_t dim,
                                            shoal_error *error);

/* Appends the dimensions [first, end) of `source`. */
[[nodiscard]] shoal_code shoal_shape_extend(shoal_shape *shape, const shoal_shape *source,
                                            uint32_t first, uint32_t end, shoal_error *error);

/* Computes the element count. Fails if a dimension is negative or if the product of the nonzero
 * dimensions exceeds 2^63 - 1, so no product of a valid tensor's dimensions can overflow. */
[[nodiscard]] shoal_code shoal_shape_count_elements(const shoal_shape *shape, size_t *count,
                                                    shoal_error *error);

/* Returns the product of the dimensions [first, end) of a validated shape. */
size_t shoal_shape_multiply_dims(const shoal_shape *shape, uint32_t first, uint32_t end);

bool shoal_shape_equal(const shoal_shape *a, const shoal_shape *b);

/* For messages: shoal_shape_format(shape).text is "[2,3]", valid until the end of the statement. */
typedef struct shoal_shape_string {
    char text[SHOAL_RANK_MAX * 21 + 3];
} shoal_shape_string;
shoal_shape_string shoal_shape_format(const shoal_shape *shape);

#endif
