/* The identity values with which reductions start. */
#ifndef SHOAL_SERVER_KERNELS_IDENTITY_VALUE_H
#define SHOAL_SERVER_KERNELS_IDENTITY_VALUE_H

#include "base/tensor.h"
#include "simd/map.h"

/* Fills `tensor`, of real numbers or bool, with the identity value of `op`: ADD, MULTIPLY, MINIMUM,
 * MAXIMUM, AND or OR. If `finite`, the finite value of largest magnitude replaces infinity. */
void shoal_fill_identity_value(shoal_tensor *tensor, shoal_map_op op, bool finite);

#endif
