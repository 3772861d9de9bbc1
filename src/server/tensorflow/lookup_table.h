/* TensorFlow's lookup tables on a replicated server.
 *
 * A table's contents are in libtensorflow, which a backup should not have to load. So each copy
 * keeps a journal: the op that created the table, and the ops that have changed it, with their
 * inputs. A new primary replays the journal on the table's first use. A journal that has doubled in
 * size is replaced by one import of the table's contents. */
#ifndef SHOAL_SERVER_TENSORFLOW_LOOKUP_TABLE_H
#define SHOAL_SERVER_TENSORFLOW_LOOKUP_TABLE_H

#include "server/commit/commit.h"
#include "server/kernels/kernel.h"
#include "server/tensorflow/runtime.h"

extern const shoal_replicable_ops shoal_lookup_table_ops;

/* As shoal_tf_runtime_run_op on the inputs of `call`. On a replicated server, an op that creates a
 * table outputs the handle of a journaled one, and an op on such a table updates its journal. */
[[nodiscard]] shoal_code shoal_lookup_table_run_op(shoal_tf_runtime *runtime, const shoal_tf_op *op,
                                                   const shoal_kernel_call *call,
                                                   shoal_tensor **outputs);

#endif
