/* Validates the shoal_arrays that a caller passes in, and creates those that are returned. */
#ifndef SHOAL_CLIENT_ARRAY_H
#define SHOAL_CLIENT_ARRAY_H

#include <shoal/client.h>

#include "base/tensor.h"

/* Copies the rank and dims of `array`. Checks only that the rank is within SHOAL_RANK_MAX. */
[[nodiscard]] shoal_code shoal_array_get_shape(const shoal_array *array, shoal_shape *out,
                                               shoal_error *error);

/* Computes the data size of an array. Fails if `dtype` or `shape` is invalid, or on overflow. */
[[nodiscard]] shoal_code shoal_array_compute_bytes(shoal_dtype dtype, const shoal_shape *shape,
                                                   size_t *out, shoal_error *error);

/* Checks that `array` has data of exactly the size that its dtype and `shape` require. */
[[nodiscard]] shoal_code shoal_array_check(const shoal_array *array, const shoal_shape *shape,
                                           shoal_error *error);

/* Checks that `array` has `dtype`, and is of `shape` or a vector of as many elements. The message
 * names the `kind` and `name` of the object that it updates. */
[[nodiscard]] shoal_code shoal_array_check_update(const shoal_array *array, shoal_dtype dtype,
                                                  const shoal_shape *shape, const char *kind,
                                                  const char *name, shoal_error *error);

/* Return the only element of an array, or an empty string or 0 if it has another type or size. */
shoal_blob shoal_array_get_string(const shoal_array *array);
int64_t shoal_array_get_int64(const shoal_array *array);

/* Wraps `tensor` in an array, to be freed with shoal_array_free(). Takes ownership of the reference
 * to `tensor`, on failure too. */
[[nodiscard]] shoal_code shoal_array_from_tensor(shoal_tensor *tensor, shoal_array **out,
                                                 shoal_error *error);

#endif
