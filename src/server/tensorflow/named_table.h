/* Lookup tables that are identified by a container and a name.
 *
 * libtensorflow has one namespace for each eager context, and no way to reset a container. So it
 * creates every table as an anonymous one, and a variable store holds the handle under the table's
 * name. A table therefore follows the same sessions and containers as a variable. */
#ifndef SHOAL_SERVER_TENSORFLOW_NAMED_TABLE_H
#define SHOAL_SERVER_TENSORFLOW_NAMED_TABLE_H

#include "server/kernels/kernel.h"
#include "server/tensorflow/runtime.h"

/* Where a table is stored. */
typedef struct shoal_named_table {
    struct shoal_variable_store *store; /* nullptr if the op does not create a named table. */
    char *container;
    char *name;
} shoal_named_table;

/* If `node` creates a named table, sets `*table`, and rewrites its `op` to create an anonymous one.
 * `instance_name` names a table that is private to its kernel. `*table` must be zeroed, and the
 * caller clears it, on failure too. */
[[nodiscard]] shoal_code shoal_named_table_init(shoal_named_table *table,
                                                const shoal_kernel_env *env,
                                                const shoal_kernel_node *node,
                                                const char *instance_name, shoal_tf_op *op,
                                                shoal_error *error);
void shoal_named_table_clear(shoal_named_table *table);

/* Outputs a handle to `table`. Creates it with the rewritten `op` if it does not exist. */
[[nodiscard]] shoal_code shoal_named_table_open(const shoal_named_table *table,
                                                shoal_tf_runtime *runtime, const shoal_tf_op *op,
                                                shoal_kernel_call *call);

#endif
