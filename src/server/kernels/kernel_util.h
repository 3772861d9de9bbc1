/* Helpers for kernel implementations: input validation, output allocation and cost estimates.
 * Functions that take `call` report errors in `call->error`. */
#ifndef SHOAL_SERVER_KERNELS_KERNEL_UTIL_H
#define SHOAL_SERVER_KERNELS_KERNEL_UTIL_H

#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "server/kernels/registry.h"
#include "server/kernels/variable_changes.h"
#include "simd/elements.h"

/* Unless `condition` holds, returns SHOAL_INVALID_ARGUMENT from the calling function with the
 * printf-style message that follows. */
#define SHOAL_REQUIRE(call, condition, ...)                                        \
    do {                                                                           \
        if (SHOAL_UNLIKELY(!(condition))) {                                        \
            return shoal_fail((call)->error, SHOAL_INVALID_ARGUMENT, __VA_ARGS__); \
        }                                                                          \
    } while (0)

/* The shape of `tensor` as a string, which is valid until the end of the statement. */
#define SHOAL_SHAPE_STRING(tensor) (shoal_shape_format(&(tensor)->shape).text)

/* The attribute `name` of a shoal_kernel_node if its type is `kind` (S, LIST, SHAPE, ...), else
 * nullptr. */
#define SHOAL_ATTRIBUTE(node, name, kind)                                   \
    shoal_attribute_find((node)->attributes, (node)->attribute_count, name, \
                         SHOAL__TF__ATTR_VALUE__VALUE_##kind)

/* Returns the element at `flat_index` of an int32 or int64 tensor. */
static inline int64_t shoal_tensor_get_index(const shoal_tensor *indices, size_t flat_index)
{
    return indices->dtype == SHOAL_INT32 ? ((const element_INT32 *)indices->data)[flat_index]
                                         : ((const element_INT64 *)indices->data)[flat_index];
}

static inline void shoal_tensor_set_index(shoal_tensor *indices, size_t flat_index, int64_t value)
{
    if (indices->dtype == SHOAL_INT32) {
        ((element_INT32 *)indices->data)[flat_index] = (int32_t)value;
    } else {
        ((element_INT64 *)indices->data)[flat_index] = value;
    }
}

static inline char *shoal_tensor_get_element(const shoal_tensor *tensor, size_t flat_index)
{
    return (char *)tensor->data + flat_index * shoal_element_size(tensor->dtype);
}

/* Returns the element at `flat_index` of a real-valued tensor, converted to double. */
double shoal_tensor_get_real(const shoal_tensor *tensor, size_t flat_index);

/* Sets every element of the newly allocated `tensor` to 0, false or the empty string. */
void shoal_tensor_zero(shoal_tensor *tensor);

/* Converts real numbers or bools to `dtype`. If `source` already has that type, `*out` is a new
 * reference to `source`. */
[[nodiscard]] shoal_code shoal_tensor_cast(shoal_tensor *source, shoal_dtype dtype,
                                           shoal_tensor **out, shoal_error *error);

/* Fails unless `tensor` is a scalar. Here and below, `description` names the input in the error
 * message. */
[[nodiscard]] shoal_code shoal_require_scalar(const shoal_kernel_call *call,
                                              const shoal_tensor *tensor, const char *description);

[[nodiscard]] shoal_code shoal_require_shape(const shoal_kernel_call *call,
                                             const shoal_shape *actual, const shoal_shape *expected,
                                             const char *description);

/* Fails if `tensor` has an integer type and contains 0. */
[[nodiscard]] shoal_code shoal_require_nonzero_divisor(const shoal_kernel_call *call,
                                                       const shoal_tensor *tensor);

/* Reads an int32 or int64 vector of at most SHOAL_RANK_MAX elements, such as a shape or a
 * permutation, into `list`. */
[[nodiscard]] shoal_code shoal_read_index_vector(const shoal_kernel_call *call,
                                                 const shoal_tensor *tensor,
                                                 const char *description, shoal_shape *list);

/* Sets `*axis` to `value`, plus `rank` if it is negative. Fails unless `value` is in [-rank,
 * rank). */
[[nodiscard]] shoal_code shoal_resolve_axis(const shoal_kernel_call *call, int64_t value,
                                            uint32_t rank, uint32_t *axis);

/* As shoal_resolve_axis, for the only element of `tensor`. */
[[nodiscard]] shoal_code shoal_read_axis(const shoal_kernel_call *call, const shoal_tensor *tensor,
                                         uint32_t rank, uint32_t *axis);

/* As shoal_resolve_axis, with the rank of input 0. Also adds the axis to the bit set `*seen`, and
 * fails if it was already present. */
[[nodiscard]] shoal_code shoal_resolve_unique_axis(const shoal_kernel_call *call, int64_t value,
                                                   uint32_t *seen, uint32_t *axis);

/* Reads the attribute "shape". An unknown dimension is -1. `*has_rank` is false if the attribute is
 * absent or its rank is unknown. */
[[nodiscard]] shoal_code shoal_read_shape_attribute(const shoal_kernel_node *node,
                                                    shoal_shape *shape, bool *has_rank,
                                                    shoal_error *error);

/* Allocates output 0. */
[[nodiscard]] shoal_code shoal_output_new(shoal_kernel_call *call, shoal_dtype dtype,
                                          const shoal_shape *shape);

/* As shoal_output_new, but reuses an exclusively owned input with the same `dtype` and `shape` if
 * there is one. The kernel must read each input element before it writes that output element. */
[[nodiscard]] shoal_code shoal_output_reuse(shoal_kernel_call *call, shoal_dtype dtype,
                                            const shoal_shape *shape);

[[nodiscard]] shoal_code shoal_output_set_bool(shoal_kernel_call *call, bool value);

/* Allocates output `output_index` with the type of the attribute out_type, and copies `values` to
 * it. */
[[nodiscard]] shoal_code shoal_output_set_indices(shoal_kernel_call *call, size_t output_index,
                                                  const shoal_shape *shape, const int64_t *values);

typedef shoal_code shoal_variable_update_fn(shoal_kernel_call *call, shoal_variable *variable);

/* Calls `update` while holding the write lock of the variable in input 0, and commits the variable.
 * Fails unless it is initialized and has type `dtype`. If the op has an output that `update` leaves
 * unset, it becomes a reference to the variable. */
[[nodiscard]] shoal_code shoal_update_variable(shoal_kernel_call *call, shoal_dtype dtype,
                                               shoal_variable_update_fn *update);

/* Shared `prepare` and `cost` functions for shoal_kernel_def. */

/* Checks that out_type is int32 or int64. It defaults to int32. */
[[nodiscard]] shoal_code
shoal_prepare_index_output(shoal_kernel *kernel, const shoal_kernel_node *node, shoal_error *error);

/* Sets the output count to `attributes.count`. */
[[nodiscard]] shoal_code
shoal_prepare_list_output(shoal_kernel *kernel, const shoal_kernel_node *node, shoal_error *error);

/* For kernels that access no elements. */
size_t shoal_estimate_zero_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs);

/* For kernels whose first or last input, respectively, holds the shape of the output. */
size_t shoal_estimate_first_shape_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs);
size_t shoal_estimate_last_shape_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs);

/* For kernels that broadcast their inputs. */
size_t shoal_estimate_broadcast_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs);

/* For rarely used kernels whose output may be much larger than their inputs. */
size_t shoal_estimate_large_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs);

/* Returns `cost` * `factor`, saturated at a value below SHOAL_COST_BLOCKING. */
size_t shoal_cost_scale(size_t cost, size_t factor);

/* Returns `cost` times the product of `factors`, or `cost` unless `factors` holds at most
 * SHOAL_RANK_MAX int32 or int64 values. */
size_t shoal_cost_scale_by_tensor(size_t cost, const shoal_tensor *factors);

#endif
