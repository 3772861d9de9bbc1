/* An element of a variant tensor has one of two forms. The serialized form is a string that holds a
 * VariantTensorDataProto, so it can be stored, sent and saved without libtensorflow. The live form
 * is an object in libtensorflow, so that a loop over a tensor list does not serialize it for each
 * op. */
#ifndef SHOAL_BASE_VARIANT_H
#define SHOAL_BASE_VARIANT_H

#include "base/tensor.h"

typedef struct shoal_live_variant shoal_live_variant;
struct shoal_live_variant {
    shoal_object object;
    /* Sets `*out` to a variant tensor whose one element is the serialized form of `self`. */
    shoal_code (*serialize)(const shoal_live_variant *self, shoal_tensor **out, shoal_error *error);
};

/* Returns element `index` of a variant tensor, borrowed, or nullptr if it is serialized. */
const shoal_live_variant *shoal_tensor_get_live_variant(const shoal_tensor *variants, size_t index);

/* Sets `*out` to a new tensor with the values of `variants`, all in the serialized form. */
[[nodiscard]] shoal_code shoal_tensor_serialize_variants(const shoal_tensor *variants,
                                                         shoal_tensor **out, shoal_error *error);

#endif
