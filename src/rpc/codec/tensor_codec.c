/* The format of TensorProto.tensor_content: numbers are little-endian and row-major. Strings are
 * all their lengths, as varints, followed by all their bytes. A resource handle is one string that
 * holds a serialized ResourceHandleProto, and each variant is one that holds a serialized
 * VariantTensorDataProto. */
#include "rpc/codec/tensor_codec.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/variant.h"
#include "base/varint.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "tensor_content is copied without byte swapping");

shoal_code shoal_shape_decode(const Shoal__Tf__TensorShapeProto *proto, shoal_shape *out,
                              shoal_error *error)
{
    out->rank = 0;
    if (proto == nullptr) {
        return SHOAL_OK;
    }
    if (proto->unknown_rank) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "TensorShapeProto.unknown_rank is set");
    }
    for (size_t i = 0; i < proto->n_dim; i++) {
        SHOAL_TRY(shoal_shape_append(out, proto->dim[i]->size, error));
    }
    return SHOAL_OK;
}

static shoal_code fail_invalid_content(const shoal_shape *shape,
                                       const Shoal__Tf__TensorProto *proto, shoal_error *error)
{
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                      "tensor_content of %zu bytes is invalid for a %s tensor of shape %s",
                      proto->tensor_content.len, shoal_dtype_name((shoal_dtype)proto->dtype),
                      shoal_shape_format(shape).text);
}

static shoal_code fill_strings_from_content(shoal_tensor *tensor,
                                            const Shoal__Tf__TensorProto *proto, shoal_error *error)
{
    const uint8_t *lengths = proto->tensor_content.data;
    const uint8_t *end = lengths + proto->tensor_content.len;
    const uint8_t *bytes = lengths;
    uint64_t length;
    for (size_t i = 0; i < tensor->count; i++) {
        if (!shoal_varint_read(&bytes, end, &length)) {
            return fail_invalid_content(&tensor->shape, proto, error);
        }
    }
    for (size_t i = 0; i < tensor->count; i++) {
        if (!shoal_varint_read(&lengths, end, &length) || length > (size_t)(end - bytes)) {
            return fail_invalid_content(&tensor->shape, proto, error);
        }
        SHOAL_TRY(shoal_tensor_set_string(tensor, i, bytes, length, error));
        bytes += length;
    }
    return bytes == end ? SHOAL_OK : fail_invalid_content(&tensor->shape, proto, error);
}

static shoal_code fill_strings_from_list(shoal_tensor *tensor, const Shoal__Tf__TensorProto *proto,
                                         shoal_error *error)
{
    size_t value_count = shoal_min(proto->n_string_val, tensor->count);
    for (size_t i = 0; i < value_count; i++) {
        const ProtobufCBinaryData *value = &proto->string_val[i];
        SHOAL_TRY(shoal_tensor_set_string(tensor, i, value->data, value->len, error));
    }
    shoal_object **elements = tensor->data;
    for (size_t i = value_count; value_count > 0 && i < tensor->count; i++) {
        elements[i] = elements[value_count - 1];
        shoal_object_retain(elements[i]);
    }
    return SHOAL_OK;
}

/* Unlike other lists, a short one is padded with empty variants. */
static shoal_code fill_variants_from_list(shoal_tensor *tensor, const Shoal__Tf__TensorProto *proto,
                                          shoal_error *error)
{
    for (size_t i = 0; i < shoal_min(proto->n_variant_val, tensor->count); i++) {
        const ProtobufCMessage *value = &proto->variant_val[i]->base;
        shoal_buffer *packed;
        SHOAL_TRY(shoal_buffer_new(protobuf_c_message_get_packed_size(value), &packed, error));
        shoal_code code = shoal_tensor_set_string(
            tensor, i, packed->data, protobuf_c_message_pack(value, packed->data), error);
        shoal_buffer_release(packed);
        SHOAL_TRY(code);
    }
    return SHOAL_OK;
}

/* The repeated field of TensorProto that holds a dtype's values. A dtype that is narrower than the
 * field's items is in their low bytes. */
typedef struct value_list {
    const void *items;
    size_t count;
    size_t item_bytes;
} value_list;

#define LIST(field) ((value_list){proto->field, proto->n_##field, sizeof *proto->field})
#define PAIRS(field) ((value_list){proto->field, proto->n_##field / 2, 2 * sizeof *proto->field})

static value_list get_value_list(const Shoal__Tf__TensorProto *proto)
{
    switch (proto->dtype) {
    case SHOAL_FLOAT32:
        return LIST(float_val);
    case SHOAL_FLOAT64:
        return LIST(double_val);
    case SHOAL_FLOAT16:
    case SHOAL_BFLOAT16:
        return LIST(half_val);
    case SHOAL_COMPLEX64:
        return PAIRS(scomplex_val);
    case SHOAL_COMPLEX128:
        return PAIRS(dcomplex_val);
    case SHOAL_INT64:
        return LIST(int64_val);
    case SHOAL_UINT32:
        return LIST(uint32_val);
    case SHOAL_UINT64:
        return LIST(uint64_val);
    case SHOAL_BOOL:
        return LIST(bool_val);
    case SHOAL_FLOAT8_E5M2:
    case SHOAL_FLOAT8_E4M3FN:
    case SHOAL_FLOAT8_E4M3FNUZ:
    case SHOAL_FLOAT8_E4M3B11FNUZ:
    case SHOAL_FLOAT8_E5M2FNUZ:
    case SHOAL_FLOAT4_E2M1FN:
        return (value_list){proto->float8_val.data, proto->float8_val.len, 1};
    default:
        return LIST(int_val);
    }
}

/* As in TensorFlow, an empty list means zeros, and a short list repeats its last value. Each copy
 * doubles the repeated range. */
static void fill_numbers_from_list(shoal_tensor *tensor, value_list list)
{
    uint8_t *data = tensor->data;
    size_t element_bytes = shoal_element_size(tensor->dtype);
    size_t total_bytes = shoal_tensor_bytes(tensor);
    size_t value_count = shoal_min(list.count, tensor->count);
    if (value_count == 0) {
        memset(data, 0, total_bytes);
        return;
    }
    for (size_t i = 0; i < value_count; i++) {
        memcpy(data + i * element_bytes, (const uint8_t *)list.items + i * list.item_bytes,
               element_bytes);
    }
    if (tensor->dtype == SHOAL_INT4 || tensor->dtype == SHOAL_INT2) {
        for (size_t i = 0; i < value_count; i++) {
            data[i] &= tensor->dtype == SHOAL_INT4 ? 0xF : 0x3; /* Removes the sign extension. */
        }
    }
    const uint8_t *last = data + (value_count - 1) * element_bytes;
    for (size_t filled_bytes = value_count * element_bytes; filled_bytes < total_bytes;) {
        size_t copy_bytes = (size_t)(data + filled_bytes - last);
        copy_bytes = shoal_min(copy_bytes, total_bytes - filled_bytes);
        memcpy(data + filled_bytes, last, copy_bytes);
        filled_bytes += copy_bytes;
    }
}

static void free_handle(shoal_object *object)
{
    free(object);
}

static shoal_code create_handle(const Shoal__Tf__ResourceHandleProto *handle, shoal_tensor **out,
                                shoal_error *error)
{
    size_t text_bytes =
        strlen(handle->device) + strlen(handle->container) + strlen(handle->name) + 3;
    shoal_resource *resource = malloc(sizeof *resource + text_bytes);
    if (resource == nullptr) {
        return shoal_fail_memory(error, "a resource handle");
    }
    char *device = (char *)(resource + 1);
    char *container = stpcpy(device, handle->device) + 1;
    char *name = stpcpy(container, handle->container) + 1;
    stpcpy(name, handle->name);
    *resource = (shoal_resource){
        .object = {1, free_handle}, .device = device, .container = container, .name = name};
    shoal_code code = shoal_tensor_new_handle(resource, out, error);
    shoal_object_release(&resource->object);
    return code;
}

static shoal_code decode_handle(const Shoal__Tf__TensorProto *proto, const shoal_shape *shape,
                                shoal_tensor **out, shoal_error *error)
{
    if (shape->rank != 0) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED,
                          "a tensor of resource handles must be a scalar");
    }
    if (proto->n_resource_handle_val > 0) {
        return create_handle(proto->resource_handle_val[0], out, error);
    }
    const uint8_t *cursor = proto->tensor_content.data;
    size_t content_bytes = proto->tensor_content.len;
    uint64_t length;
    if (content_bytes == 0 || !shoal_varint_read(&cursor, cursor + content_bytes, &length) ||
        length != content_bytes - (size_t)(cursor - proto->tensor_content.data)) {
        return fail_invalid_content(shape, proto, error);
    }
    shoal_proto_arena arena = {};
    Shoal__Tf__ResourceHandleProto *handle;
    shoal_code code = shoal_proto_unpack(&shoal__tf__resource_handle_proto__descriptor, cursor,
                                         length, &arena, &handle, error);
    if (code == SHOAL_OK) {
        code = create_handle(handle, out, error);
    }
    shoal_proto_arena_clear(&arena);
    return code;
}

static shoal_code fill_tensor(shoal_tensor *tensor, const Shoal__Tf__TensorProto *proto,
                              shoal_error *error)
{
    bool has_content = proto->tensor_content.len > 0;
    if (shoal_dtype_is_object(tensor->dtype)) {
        if (has_content) {
            return fill_strings_from_content(tensor, proto, error);
        }
        return tensor->dtype == SHOAL_VARIANT ? fill_variants_from_list(tensor, proto, error)
                                              : fill_strings_from_list(tensor, proto, error);
    }
    if (has_content) {
        memcpy(tensor->data, proto->tensor_content.data, proto->tensor_content.len);
    } else if (tensor->count > 0) {
        fill_numbers_from_list(tensor, get_value_list(proto));
    }
    return SHOAL_OK;
}

/* Checked before allocation, so that short content cannot claim the memory of a huge shape. */
static bool is_content_size_valid(shoal_dtype dtype, size_t count, size_t content_bytes)
{
    size_t element_bytes = shoal_element_size(dtype);
    return shoal_dtype_is_object(dtype)
               ? count <= content_bytes
               : content_bytes % element_bytes == 0 && content_bytes / element_bytes == count;
}

shoal_code shoal_tensor_decode(const Shoal__Tf__TensorProto *proto, shoal_buffer *buffer,
                               shoal_tensor **out, shoal_error *error)
{
    if (proto == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a required TensorProto is missing");
    }
    shoal_dtype dtype = (shoal_dtype)proto->dtype;
    if (shoal_element_size(dtype) == 0) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED,
                          "tensors of TensorFlow's DataType %d need --engine tensorflow",
                          proto->dtype);
    }
    shoal_shape shape;
    size_t count;
    SHOAL_TRY(shoal_shape_decode(proto->tensor_shape, &shape, error));
    SHOAL_TRY(shoal_shape_count_elements(&shape, &count, error));
    if (dtype == SHOAL_RESOURCE) {
        return decode_handle(proto, &shape, out, error);
    }

    const ProtobufCBinaryData *content = &proto->tensor_content;
    if (content->len > 0 && !is_content_size_valid(dtype, count, content->len)) {
        return fail_invalid_content(&shape, proto, error);
    }
    if (buffer != nullptr && !shoal_dtype_is_object(dtype) &&
        (uintptr_t)content->data - (uintptr_t)buffer->data < buffer->size_bytes) {
        return shoal_tensor_wrap(dtype, &shape, buffer, content->data, content->len, out, error);
    }
    shoal_tensor *tensor;
    SHOAL_TRY(shoal_tensor_new(dtype, &shape, &tensor, error));
    shoal_code code = fill_tensor(tensor, proto, error);
    if (code != SHOAL_OK) {
        shoal_tensor_release(tensor);
        return code;
    }
    *out = tensor;
    return SHOAL_OK;
}

shoal_code shoal_shape_encode(const shoal_shape *shape, shoal_outgoing_message *outgoing,
                              Shoal__Tf__TensorShapeProto **out, shoal_error *error)
{
    Shoal__Tf__TensorShapeProto *proto;
    Shoal__Tf__TensorShapeProto__Dim *dims;
    proto = shoal_proto_arena_allocate(
        &outgoing->arena, sizeof *proto + shape->rank * (sizeof *dims + sizeof *proto->dim));
    if (proto == nullptr) {
        return shoal_fail_memory(error, "a shape");
    }
    shoal__tf__tensor_shape_proto__init(proto);
    dims = (Shoal__Tf__TensorShapeProto__Dim *)(proto + 1);
    proto->dim = (Shoal__Tf__TensorShapeProto__Dim **)(dims + shape->rank);
    proto->n_dim = shape->rank;
    for (uint32_t i = 0; i < shape->rank; i++) {
        shoal__tf__tensor_shape_proto__dim__init(&dims[i]);
        dims[i].size = shape->dims[i];
        proto->dim[i] = &dims[i];
    }
    *out = proto;
    return SHOAL_OK;
}

static shoal_code encode_strings(const shoal_tensor *tensor, shoal_outgoing_message *outgoing,
                                 ProtobufCBinaryData *content, shoal_error *error)
{
    uint8_t scratch[SHOAL_VARINT_BYTES_MAX];
    size_t lengths_bytes = 0;
    size_t text_bytes = 0;
    for (size_t i = 0; i < tensor->count; i++) {
        size_t length = shoal_tensor_get_string(tensor, i).size_bytes;
        lengths_bytes += (size_t)(shoal_varint_write(scratch, length) - scratch);
        text_bytes += length;
        if (lengths_bytes + text_bytes > SHOAL_RPC_MESSAGE_BYTES_MAX) {
            return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                              "a string tensor exceeds the message size limit of %zu bytes",
                              SHOAL_RPC_MESSAGE_BYTES_MAX);
        }
    }
    SHOAL_TRY(shoal_outgoing_allocate(outgoing, lengths_bytes + text_bytes, content, error));
    uint8_t *lengths = content->data;
    uint8_t *bytes = lengths + lengths_bytes;
    for (size_t i = 0; i < tensor->count; i++) {
        shoal_string string = shoal_tensor_get_string(tensor, i);
        lengths = shoal_varint_write(lengths, string.size_bytes);
        bytes = mempcpy(bytes, string.data, string.size_bytes);
    }
    return SHOAL_OK;
}

static shoal_code encode_variants(const shoal_tensor *tensor, shoal_outgoing_message *outgoing,
                                  ProtobufCBinaryData *content, shoal_error *error)
{
    shoal_tensor *serialized;
    SHOAL_TRY(shoal_tensor_serialize_variants(tensor, &serialized, error));
    shoal_code code = encode_strings(serialized, outgoing, content, error);
    shoal_tensor_release(serialized);
    return code;
}

static shoal_code encode_handle(const shoal_tensor *tensor, shoal_proto_arena *arena,
                                ProtobufCBinaryData *content, shoal_error *error)
{
    const shoal_resource *resource = shoal_tensor_get_resource(tensor);
    if (resource == nullptr) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED,
                          "a tensor of resource handles must be a scalar");
    }
    Shoal__Tf__ResourceHandleProto handle = SHOAL__TF__RESOURCE_HANDLE_PROTO__INIT;
    handle.device = (char *)resource->device;
    handle.container = (char *)resource->container;
    handle.name = (char *)resource->name;
    size_t handle_bytes = shoal__tf__resource_handle_proto__get_packed_size(&handle);
    content->data = shoal_proto_arena_allocate(arena, SHOAL_VARINT_BYTES_MAX + handle_bytes);
    if (content->data == nullptr) {
        return shoal_fail_memory(error, "a resource handle");
    }
    content->len = (size_t)(shoal_varint_write(content->data, handle_bytes) - content->data);
    content->len += shoal__tf__resource_handle_proto__pack(&handle, content->data + content->len);
    return SHOAL_OK;
}

static void release_tensor(void *tensor)
{
    shoal_tensor_release(tensor);
}

static shoal_code encode_numbers(shoal_tensor *tensor, shoal_outgoing_message *outgoing,
                                 ProtobufCBinaryData *content, shoal_error *error)
{
    *content = (ProtobufCBinaryData){shoal_tensor_bytes(tensor), tensor->data};
    if (content->len < SHOAL_ZERO_COPY_BYTES_MIN) {
        SHOAL_TRY(shoal_outgoing_allocate(outgoing, content->len, content, error));
        memcpy(content->data, tensor->data, content->len);
        return SHOAL_OK;
    }
    shoal_byte_slice slice = {
        content->data, content->len, {release_tensor, shoal_tensor_retain(tensor)}};
    return shoal_outgoing_borrow(outgoing, slice, error);
}

shoal_code shoal_tensor_encode(shoal_tensor *tensor, shoal_outgoing_message *outgoing,
                               Shoal__Tf__TensorProto **out, shoal_error *error)
{
    Shoal__Tf__TensorProto *proto = shoal_proto_arena_allocate(&outgoing->arena, sizeof *proto);
    if (proto == nullptr) {
        return shoal_fail_memory(error, "a tensor");
    }
    shoal__tf__tensor_proto__init(proto);
    proto->dtype = (int32_t)tensor->dtype;
    SHOAL_TRY(shoal_shape_encode(&tensor->shape, outgoing, &proto->tensor_shape, error));
    if (tensor->dtype == SHOAL_STRING) {
        SHOAL_TRY(encode_strings(tensor, outgoing, &proto->tensor_content, error));
    } else if (tensor->dtype == SHOAL_VARIANT) {
        SHOAL_TRY(encode_variants(tensor, outgoing, &proto->tensor_content, error));
    } else if (tensor->dtype == SHOAL_RESOURCE) {
        SHOAL_TRY(encode_handle(tensor, &outgoing->arena, &proto->tensor_content, error));
    } else {
        SHOAL_TRY(encode_numbers(tensor, outgoing, &proto->tensor_content, error));
    }
    *out = proto;
    return SHOAL_OK;
}
