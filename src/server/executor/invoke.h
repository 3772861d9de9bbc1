/* The operators that call functions: direct calls, If, Case and While. */
#ifndef SHOAL_SERVER_EXECUTOR_INVOKE_H
#define SHOAL_SERVER_EXECUTOR_INVOKE_H

#include "server/executor/execution.h"

/* The maximum nesting depth of function calls. */
constexpr int SHOAL_CALL_DEPTH_MAX = 256;

/* Starts such an operator. Returns as shoal_op_execution_start does. */
bool shoal_invoke_start(shoal_op_execution *execution);

/* Sets `*branch` to the value of the scalar int32 `index`. As in TensorFlow, a value outside [0,
 * `count`) selects the last branch. */
[[nodiscard]] shoal_code shoal_select_branch(const shoal_tensor *index, size_t count,
                                             size_t *branch, shoal_error *error);

#endif
