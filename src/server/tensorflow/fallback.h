/* Runs ops that have no native kernel in libtensorflow, which is loaded on first use. */
#ifndef SHOAL_SERVER_TENSORFLOW_FALLBACK_H
#define SHOAL_SERVER_TENSORFLOW_FALLBACK_H

#include "server/kernels/kernel.h"
#include "server/tensorflow/runtime.h"

/* An eager context in libtensorflow, created on first use. Thread-safe. */
typedef struct shoal_fallback shoal_fallback;

/* `library` is the --libtensorflow setting or nullptr, and must outlive the fallback. */
[[nodiscard]] shoal_code shoal_fallback_new(const char *library, shoal_fallback **out,
                                            shoal_error *error);

/* `fallback` may be nullptr. */
void shoal_fallback_free(shoal_fallback *fallback);

/* Returns the `library` that shoal_fallback_new was given. */
const char *shoal_fallback_get_library(const shoal_fallback *fallback);

/* Like shoal_kernel_new. Returns SHOAL_NOT_FOUND if the op or libtensorflow does not exist. */
[[nodiscard]] shoal_code shoal_fallback_kernel_new(const shoal_kernel_env *env,
                                                   const shoal_kernel_node *node,
                                                   shoal_kernel **out, shoal_error *error);

/* Copies the op name and attributes of `node`, without loading libtensorflow. The caller sets
 * `output_count` and `is_stateful`, and releases `*out` with free(). */
[[nodiscard]] shoal_code shoal_fallback_op_new(const shoal_kernel_node *node, shoal_tf_op **out,
                                               shoal_error *error);

/* Runs `call` in libtensorflow, bypassing the allowlists. The calling kernel must have checked the
 * paths among the inputs. */
[[nodiscard]] shoal_code shoal_fallback_delegate(const shoal_tf_op *op, shoal_kernel_call *call);

#endif
