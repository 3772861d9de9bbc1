/* The ops that the native engine may run in libtensorflow, where the path allowlist is not
 * enforced. */
#ifndef SHOAL_SERVER_TENSORFLOW_OP_ALLOWLIST_H
#define SHOAL_SERVER_TENSORFLOW_OP_ALLOWLIST_H

#include <shoal/error.h>

#include "proto/graph.pb-c.h"

constexpr size_t SHOAL_NO_PATH_INPUT = SIZE_MAX;

/* Fails unless `op` is allowed. Sets `*path_input` to the index of an input that the caller must
 * check against the path allowlist, or to SHOAL_NO_PATH_INPUT. */
[[nodiscard]] shoal_code shoal_op_allowlist_check(const Shoal__Tf__OpDef *op, size_t *path_input,
                                                  shoal_error *error);

#endif
