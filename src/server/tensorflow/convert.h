/* Conversion between shoal_tensor and libtensorflow's tensor handles. */
#ifndef SHOAL_SERVER_TENSORFLOW_CONVERT_H
#define SHOAL_SERVER_TENSORFLOW_CONVERT_H

#include "server/tensorflow/runtime.h"

/* Numeric data is shared, not copied: TensorFlow does not write to memory that it does not own. A
 * resource `tensor` must come from shoal_tensor_import. The caller deletes `*out`. */
[[nodiscard]] shoal_code shoal_tensor_export(shoal_tf_runtime *runtime, shoal_tensor *tensor,
                                             TFE_TensorHandle **out, shoal_error *error);

/* Copies the value of `handle` into a new tensor. A resource or a scalar variant stays in
 * libtensorflow, and `*out` refers to it. */
[[nodiscard]] shoal_code shoal_tensor_import(shoal_tf_runtime *runtime, TFE_TensorHandle *handle,
                                             shoal_tensor **out, shoal_error *error);

#endif
