/* Runs one op in libtensorflow on Shoal's tensors. */
#ifndef SHOAL_SERVER_TENSORFLOW_RUN_OP_H
#define SHOAL_SERVER_TENSORFLOW_RUN_OP_H

#include "server/commit/commit.h"
#include "server/tensorflow/runtime.h"

/* Borrows `inputs`. Variables among them are locked and updated as by a native kernel. The caller
 * releases the `outputs` that were set, on failure too. */
[[nodiscard]] shoal_code shoal_tf_runtime_run_op(shoal_tf_runtime *runtime, const shoal_tf_op *op,
                                                 const shoal_commit_origin *origin,
                                                 shoal_tensor *const *inputs,
                                                 shoal_tensor **outputs, shoal_error *error);

#endif
