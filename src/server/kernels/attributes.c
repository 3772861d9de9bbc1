#include "server/kernels/attributes.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"

typedef struct field {
    const char *name;
    Shoal__Tf__AttrValue__ValueCase kind;
    size_t offset;
} field;

#define FIELD(name, kind, member) \
    {name, SHOAL__TF__ATTR_VALUE__VALUE_##kind, offsetof(shoal_attributes, member)}

/* Sorted by name in strcmp order, for bsearch. */
static const field fields[] = {
    FIELD("DstT", TYPE, out_type),
    FIELD("SrcT", TYPE, dtype),
    FIELD("Tout", TYPE, dtype),
    FIELD("Tparams", TYPE, dtype),
    FIELD("Truncate", B, truncate),
    FIELD("axis", I, axis),
    FIELD("bad_indices_policy", S, ignore_bad_indices),
    FIELD("batch_dims", I, batch_dims),
    FIELD("begin_mask", I, begin_mask),
    FIELD("dtype", TYPE, dtype),
    FIELD("ellipsis_mask", I, ellipsis_mask),
    FIELD("end_mask", I, end_mask),
    FIELD("ignore_lookup_error", B, ignore_lookup_error),
    FIELD("incompatible_shape_error", B, incompatible_shape_error),
    FIELD("keep_dims", B, keep_dims),
    FIELD("limit", I, limit),
    FIELD("multiply_linear_by_lr", B, multiply_linear_by_lr),
    FIELD("new_axis_mask", I, new_axis_mask),
    FIELD("num", I, count),
    FIELD("num_partitions", I, count),
    FIELD("num_split", I, count),
    FIELD("out_idx", TYPE, out_type),
    FIELD("out_type", TYPE, out_type),
    FIELD("seed", I, seed),
    FIELD("seed2", I, seed2),
    FIELD("shrink_axis_mask", I, shrink_axis_mask),
    FIELD("type", TYPE, out_type),
    FIELD("update_slots", B, update_slots),
    FIELD("use_nesterov", B, use_nesterov),
    FIELD("validate_shape", B, validate_shape),
};

static int compare_field(const void *name, const void *entry)
{
    return strcmp(name, ((const field *)entry)->name);
}

static void store_field(void *member, const Shoal__Tf__AttrValue *value)
{
    switch (value->value_case) {
    case SHOAL__TF__ATTR_VALUE__VALUE_TYPE:
        *(shoal_dtype *)member = (shoal_dtype)value->type;
        break;
    case SHOAL__TF__ATTR_VALUE__VALUE_I:
        *(int64_t *)member = value->i;
        break;
    case SHOAL__TF__ATTR_VALUE__VALUE_B:
        *(bool *)member = value->b;
        break;
    default: /* The only string attribute is bad_indices_policy. */
        *(bool *)member = shoal_attribute_equals(value, "IGNORE");
    }
}

shoal_code shoal_attributes_parse(const char *op, Shoal__Tf__AttrEntry *const *entries,
                                  size_t entry_count, shoal_attributes *out, shoal_error *error)
{
    /* In stateless random ops, T is the type of the shape input, and dtype may be absent. */
    bool is_stateless = shoal_starts_with(op, "Stateless");
    const Shoal__Tf__AttrValue *type =
        shoal_attribute_find(entries, entry_count, "T", SHOAL__TF__ATTR_VALUE__VALUE_TYPE);
    *out = (shoal_attributes){
        .dtype = type == nullptr || is_stateless ? 0 : (shoal_dtype)type->type,
        .incompatible_shape_error = true,
        .validate_shape = strcmp(op, "Assign") == 0,
        .update_slots = true,
        .ignore_lookup_error = true,
    };
    for (size_t i = 0; i < entry_count; i++) {
        const field *match =
            bsearch(entries[i]->key, fields, SHOAL_COUNT_OF(fields), sizeof *fields, compare_field);
        if (match == nullptr) {
            continue;
        }
        if (entries[i]->value == nullptr || entries[i]->value->value_case != match->kind) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "attribute %s has the wrong value type", match->name);
        }
        store_field((char *)out + match->offset, entries[i]->value);
    }
    return SHOAL_OK;
}

const Shoal__Tf__AttrValue *shoal_attribute_find(Shoal__Tf__AttrEntry *const *entries,
                                                 size_t entry_count, const char *name,
                                                 Shoal__Tf__AttrValue__ValueCase kind)
{
    for (size_t i = 0; i < entry_count; i++) {
        const Shoal__Tf__AttrValue *value = entries[i]->value;
        if (value != nullptr && value->value_case == kind && strcmp(entries[i]->key, name) == 0) {
            return value;
        }
    }
    return nullptr;
}

bool shoal_attribute_equals(const Shoal__Tf__AttrValue *value, const char *text)
{
    return value != nullptr && value->s.len == strlen(text) &&
           memcmp(value->s.data, text, value->s.len) == 0;
}

char *shoal_attribute_copy_string(const Shoal__Tf__AttrValue *value, const char *default_value)
{
    bool is_empty = value == nullptr || value->s.len == 0;
    return is_empty ? strdup(default_value) : strndup((const char *)value->s.data, value->s.len);
}
