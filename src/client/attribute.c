#include "client/attribute.h"

#include "base/error.h"
#include "client/array.h"

static int32_t encode_type(const shoal_attribute *attribute, size_t index)
{
    return (int32_t)((const shoal_dtype *)attribute->values)[index];
}

static ProtobufCBinaryData encode_string(const shoal_attribute *attribute, size_t index)
{
    const shoal_blob *string = (const shoal_blob *)attribute->values + index;
    return (ProtobufCBinaryData){string->size_bytes, (uint8_t *)string->data};
}

static Shoal__Tf__TensorShapeProto *encode_shape(shoal_batch *batch,
                                                 const shoal_attribute *attribute, size_t index)
{
    shoal_shape shape;
    if (batch->code == SHOAL_OK) {
        batch->code = shoal_array_get_shape((const shoal_array *)attribute->values + index, &shape,
                                            batch->error);
    }
    return shoal_batch_encode_shape(batch, &shape);
}

static Shoal__Tf__TensorProto *encode_tensor(shoal_batch *batch, const shoal_attribute *attribute,
                                             size_t index)
{
    shoal_batch_value *value =
        shoal_batch_add_array(batch, (const shoal_array *)attribute->values + index, nullptr);
    return value != nullptr ? value->tensor : nullptr;
}

static void encode_single_value(shoal_batch *batch, const shoal_attribute *attribute,
                                Shoal__Tf__AttrValue *value)
{
    switch (attribute->kind) {
    case SHOAL_ATTRIBUTE_INT:
        value->value_case = SHOAL__TF__ATTR_VALUE__VALUE_I;
        value->i = *(const int64_t *)attribute->values;
        break;
    case SHOAL_ATTRIBUTE_FLOAT:
        value->value_case = SHOAL__TF__ATTR_VALUE__VALUE_F;
        value->f = *(const float *)attribute->values;
        break;
    case SHOAL_ATTRIBUTE_BOOL:
        value->value_case = SHOAL__TF__ATTR_VALUE__VALUE_B;
        value->b = *(const bool *)attribute->values;
        break;
    case SHOAL_ATTRIBUTE_TYPE:
        value->value_case = SHOAL__TF__ATTR_VALUE__VALUE_TYPE;
        value->type = encode_type(attribute, 0);
        break;
    case SHOAL_ATTRIBUTE_STRING:
        value->value_case = SHOAL__TF__ATTR_VALUE__VALUE_S;
        value->s = encode_string(attribute, 0);
        break;
    case SHOAL_ATTRIBUTE_SHAPE:
        value->value_case = SHOAL__TF__ATTR_VALUE__VALUE_SHAPE;
        value->shape = encode_shape(batch, attribute, 0);
        break;
    case SHOAL_ATTRIBUTE_TENSOR:
        value->value_case = SHOAL__TF__ATTR_VALUE__VALUE_TENSOR;
        value->tensor = encode_tensor(batch, attribute, 0);
        break;
    }
}

/* Allocates `list->field`, and fills it with the expression `element` for each index `i`. */
#define ENCODE_LIST_FIELD(field, element)                                             \
    list->field = shoal_batch_allocate(batch, attribute->count, sizeof *list->field); \
    for (size_t i = 0; list->field != nullptr && i < attribute->count; i++) {         \
        list->field[list->n_##field++] = (element);                                   \
    }

static void encode_list(shoal_batch *batch, const shoal_attribute *attribute,
                        Shoal__Tf__AttrValue__ListValue *list)
{
    switch (attribute->kind) {
    case SHOAL_ATTRIBUTE_INT:
        ENCODE_LIST_FIELD(i, ((const int64_t *)attribute->values)[i])
        break;
    case SHOAL_ATTRIBUTE_FLOAT:
        ENCODE_LIST_FIELD(f, ((const float *)attribute->values)[i])
        break;
    case SHOAL_ATTRIBUTE_BOOL:
        ENCODE_LIST_FIELD(b, ((const bool *)attribute->values)[i])
        break;
    case SHOAL_ATTRIBUTE_TYPE:
        ENCODE_LIST_FIELD(type, encode_type(attribute, i))
        break;
    case SHOAL_ATTRIBUTE_STRING:
        ENCODE_LIST_FIELD(s, encode_string(attribute, i))
        break;
    case SHOAL_ATTRIBUTE_SHAPE:
        ENCODE_LIST_FIELD(shape, encode_shape(batch, attribute, i))
        break;
    case SHOAL_ATTRIBUTE_TENSOR:
        ENCODE_LIST_FIELD(tensor, encode_tensor(batch, attribute, i))
        break;
    }
}

Shoal__Tf__AttrEntry *shoal_attribute_encode(shoal_batch *batch, const shoal_attribute *attribute)
{
    struct {
        Shoal__Tf__AttrEntry entry;
        Shoal__Tf__AttrValue value;
    } *parts = shoal_batch_allocate(batch, 1, sizeof *parts);
    if (parts == nullptr) {
        return nullptr;
    }
    if (attribute->name == nullptr || (unsigned)attribute->kind > SHOAL_ATTRIBUTE_TENSOR ||
        (attribute->values == nullptr && (!attribute->is_list || attribute->count > 0))) {
        batch->code = shoal_fail(batch->error, SHOAL_INVALID_ARGUMENT,
                                 "invalid attribute: name or values is null, or kind is unknown");
        return nullptr;
    }

    shoal__tf__attr_entry__init(&parts->entry);
    shoal__tf__attr_value__init(&parts->value);
    parts->entry.key = (char *)attribute->name;
    parts->entry.value = &parts->value;
    if (!attribute->is_list) {
        encode_single_value(batch, attribute, &parts->value);
        return &parts->entry;
    }

    parts->value.value_case = SHOAL__TF__ATTR_VALUE__VALUE_LIST;
    parts->value.list = shoal_batch_allocate(batch, 1, sizeof *parts->value.list);
    if (parts->value.list == nullptr) {
        return nullptr;
    }
    shoal__tf__attr_value__list_value__init(parts->value.list);
    encode_list(batch, attribute, parts->value.list);
    return &parts->entry;
}
