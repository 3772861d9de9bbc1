/* Variables on the commit path (server/commit/commit.h). A writer holds the variable's write lock,
 * changes the value, optionally marks the part that it changed, and commits. */
#ifndef SHOAL_SERVER_KERNELS_VARIABLE_CHANGES_H
#define SHOAL_SERVER_KERNELS_VARIABLE_CHANGES_H

#include "server/kernels/kernel.h"
#include "server/kernels/variable.h"

/* Limit the next commit of `variable` to the rows of `row_length` elements at `indices`, of which
 * negative ones are skipped, or to the elements [first, end). */
void shoal_variable_mark_rows(shoal_variable *variable, const shoal_tensor *indices,
                              size_t row_length);
void shoal_variable_mark_range(shoal_variable *variable, size_t first, size_t end);

/* Adds the marked part of `variable` to `commit`, or its whole value if no part is marked. */
void shoal_variable_add_value(shoal_commit *commit, shoal_variable *variable);

/* Commits `variable` alone. `origin` may be nullptr. */
void shoal_variable_commit(shoal_variable *variable, const shoal_commit_origin *origin);

/* Gives `variable` a new reference to `value` unless it has a value, and commits that. Takes the
 * lock. Sets output 0 of `call` to whether it did, which a replay of the op returns too. */
[[nodiscard]] shoal_code shoal_variable_initialize(shoal_kernel_call *call,
                                                   shoal_variable *variable, shoal_tensor *value);

/* The `apply` and `copy_piece` operations of shoal_variable_ops. */
[[nodiscard]] shoal_code shoal_variable_apply_change(shoal_replicable *resource,
                                                     const shoal_change *change,
                                                     shoal_error *error);
bool shoal_variable_copy_piece(shoal_replicable *resource, uint64_t *cursor);

#endif
