/* Access to the attributes of a node. TensorFlow omits attributes that have their default value. */
#ifndef SHOAL_SERVER_KERNELS_ATTRIBUTES_H
#define SHOAL_SERVER_KERNELS_ATTRIBUTES_H

#include <shoal/types.h>

#include "base/shape.h"
#include "proto/graph.pb-c.h"

/* The scalar attributes that native kernels read, under TensorFlow's names. An absent attribute has
 * its default value. An absent type is 0, since its default depends on the op. */
typedef struct shoal_attributes {
    shoal_dtype dtype;    /* From dtype, Tout, SrcT or Tparams; otherwise from T. */
    shoal_dtype out_type; /* From out_type, out_idx, DstT or type. */
    int64_t axis;
    int64_t batch_dims;
    int64_t count; /* num, num_split or num_partitions. */
    int64_t limit;
    int64_t seed, seed2;
    int64_t begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask;
    bool keep_dims;
    bool incompatible_shape_error;
    bool validate_shape;
    bool use_nesterov;
    bool update_slots;
    bool multiply_linear_by_lr;
    bool truncate;
    bool ignore_lookup_error;
    bool ignore_bad_indices; /* bad_indices_policy is "IGNORE". */
} shoal_attributes;

/* Fills `out` from `entries`, with the defaults of `op`. Fails with SHOAL_INVALID_ARGUMENT if an
 * attribute has the wrong value type. */
[[nodiscard]] shoal_code shoal_attributes_parse(const char *op,
                                                Shoal__Tf__AttrEntry *const *entries,
                                                size_t entry_count, shoal_attributes *out,
                                                shoal_error *error);

/* Returns the value of the attribute `name`, or nullptr if it is absent or is not of type `kind`
 * (such as SHOAL__TF__ATTR_VALUE__VALUE_LIST). */
const Shoal__Tf__AttrValue *shoal_attribute_find(Shoal__Tf__AttrEntry *const *entries,
                                                 size_t entry_count, const char *name,
                                                 Shoal__Tf__AttrValue__ValueCase kind);

/* Whether the string attribute `value` equals the non-empty `text`. `value` may be nullptr. */
bool shoal_attribute_equals(const Shoal__Tf__AttrValue *value, const char *text);

/* Returns a copy of the string attribute `value`, or of `default_value` if `value` is nullptr or
 * empty. The caller frees it. Returns nullptr if the allocation fails. */
char *shoal_attribute_copy_string(const Shoal__Tf__AttrValue *value, const char *default_value);

#endif
