#include "server/tensorflow/convert.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/variant.h"
#include "rpc/codec/tensor_codec.h"

/* A resource that only libtensorflow can interpret, such as a hash table. */
typedef struct opaque_resource {
    shoal_resource resource;
    shoal_tf_runtime *runtime;
    TFE_TensorHandle *handle;
} opaque_resource;

/* A scalar variant in libtensorflow. */
typedef struct opaque_variant {
    shoal_live_variant variant;
    shoal_tf_runtime *runtime;
    TFE_TensorHandle *handle;
} opaque_variant;

/* The elements of an exported string tensor, with the alignment that TensorFlow requires. */
typedef struct exported_strings {
    void (*deallocate)(TF_TString *string);
    alignas(SHOAL_CACHE_LINE_BYTES) TF_TString strings[];
} exported_strings;

static void destroy_opaque_resource(shoal_object *object)
{
    opaque_resource *self = SHOAL_CONTAINER_OF(object, opaque_resource, resource.object);
    self->runtime->tf.TFE_DeleteTensorHandle(self->handle);
    shoal_object_release(&self->runtime->object);
    free(self);
}

static void destroy_opaque_variant(shoal_object *object)
{
    opaque_variant *self = SHOAL_CONTAINER_OF(object, opaque_variant, variant.object);
    self->runtime->tf.TFE_DeleteTensorHandle(self->handle);
    shoal_object_release(&self->runtime->object);
    free(self);
}

/* Runs SerializeTensor or ParseTensor, whose `type_attribute` is set to the variant type. */
static shoal_code run_variant_conversion(shoal_tf_runtime *runtime, const char *op_name,
                                         const char *type_attribute, TFE_TensorHandle *input,
                                         TFE_TensorHandle **output, shoal_error *error)
{
    static const uint8_t variant_type[] = {0x30, SHOAL_VARIANT}; /* A serialized AttrValue. */
    const shoal_tf_op op = {
        .name = op_name,
        .attributes = &(shoal_packed_attribute){type_attribute, variant_type, sizeof variant_type},
        .attribute_count = 1,
        .input_count = 1,
        .output_count = 1,
    };
    return shoal_tf_runtime_execute(runtime, &op, &input, output, error);
}

/* Sets `*out` to a scalar string that holds `tensor` as a serialized TensorProto. The caller
 * releases `*out`, on failure too. */
static shoal_code pack_tensor(shoal_tensor *tensor, shoal_tensor **out, shoal_error *error)
{
    shoal_outgoing_message outgoing = {};
    Shoal__Tf__TensorProto *proto;
    shoal_buffer *packed = nullptr;
    shoal_code code = shoal_tensor_encode(tensor, &outgoing, &proto, error);
    if (code == SHOAL_OK) {
        code = shoal_buffer_new(shoal__tf__tensor_proto__get_packed_size(proto), &packed, error);
    }
    if (code == SHOAL_OK) {
        code = shoal_tensor_new(SHOAL_STRING, SHOAL_SCALAR, out, error);
    }
    if (code == SHOAL_OK) {
        code = shoal_tensor_set_string(*out, 0, packed->data,
                                       shoal__tf__tensor_proto__pack(proto, packed->data), error);
    }
    shoal_buffer_release(packed);
    shoal_outgoing_clear(&outgoing);
    return code;
}

/* The inverse of pack_tensor. */
static shoal_code unpack_tensor(const shoal_tensor *packed, shoal_tensor **out, shoal_error *error)
{
    shoal_string bytes = shoal_tensor_get_string(packed, 0);
    shoal_proto_arena arena = {};
    Shoal__Tf__TensorProto *proto;
    shoal_code code = shoal_proto_unpack(&shoal__tf__tensor_proto__descriptor, bytes.data,
                                         bytes.size_bytes, &arena, &proto, error);
    if (code == SHOAL_OK) {
        code = shoal_tensor_decode(proto, nullptr, out, error);
    }
    shoal_proto_arena_clear(&arena);
    return code;
}

static shoal_code export_serialized_variants(shoal_tf_runtime *runtime, shoal_tensor *variants,
                                             TFE_TensorHandle **out, shoal_error *error)
{
    shoal_tensor *packed = nullptr;
    TFE_TensorHandle *exported = nullptr;
    shoal_code code = pack_tensor(variants, &packed, error);
    if (code == SHOAL_OK) {
        code = shoal_tensor_export(runtime, packed, &exported, error);
    }
    if (code == SHOAL_OK) {
        code = run_variant_conversion(runtime, "ParseTensor", "out_type", exported, out, error);
    }
    runtime->tf.TFE_DeleteTensorHandle(exported);
    shoal_tensor_release(packed);
    return code;
}

static shoal_code import_serialized_variants(shoal_tf_runtime *runtime, TFE_TensorHandle *handle,
                                             shoal_tensor **out, shoal_error *error)
{
    TFE_TensorHandle *serialized;
    SHOAL_TRY(run_variant_conversion(runtime, "SerializeTensor", "T", handle, &serialized, error));
    shoal_tensor *packed = nullptr;
    shoal_code code = shoal_tensor_import(runtime, serialized, &packed, error);
    runtime->tf.TFE_DeleteTensorHandle(serialized);
    if (code == SHOAL_OK) {
        code = unpack_tensor(packed, out, error);
    }
    shoal_tensor_release(packed);
    return code;
}

static shoal_code serialize_opaque_variant(const shoal_live_variant *variant, shoal_tensor **out,
                                           shoal_error *error)
{
    const opaque_variant *self = (const opaque_variant *)variant;
    return import_serialized_variants(self->runtime, self->handle, out, error);
}

static shoal_code export_variants(shoal_tf_runtime *runtime, shoal_tensor *variants,
                                  TFE_TensorHandle **out, TF_Status *status, shoal_error *error)
{
    const opaque_variant *opaque =
        variants->shape.rank == 0
            ? (const opaque_variant *)shoal_tensor_get_live_variant(variants, 0)
            : nullptr;
    if (opaque == nullptr || opaque->runtime != runtime) {
        return export_serialized_variants(runtime, variants, out, error);
    }
    *out = runtime->tf.TFE_TensorHandleCopySharingTensor(opaque->handle, status);
    return shoal_tf_check_status(&runtime->tf, status, error);
}

static shoal_code import_variants(shoal_tf_runtime *runtime, TFE_TensorHandle *handle,
                                  shoal_tensor **out, TF_Status *status, shoal_error *error)
{
    if (runtime->tf.TFE_TensorHandleNumDims(handle, status) != 0) {
        return import_serialized_variants(runtime, handle, out, error);
    }
    opaque_variant *opaque = malloc(sizeof *opaque);
    if (opaque == nullptr) {
        return shoal_fail_memory(error, "a variant");
    }
    *opaque = (opaque_variant){
        .variant = {{.reference_count = 1, .destroy = destroy_opaque_variant},
                    serialize_opaque_variant},
        .runtime = runtime,
        .handle = runtime->tf.TFE_TensorHandleCopySharingTensor(handle, status),
    };
    shoal_object_retain(&runtime->object);

    shoal_object *element = &opaque->variant.object;
    shoal_code code = shoal_tf_check_status(&runtime->tf, status, error);
    if (code == SHOAL_OK) {
        code = shoal_tensor_new(SHOAL_VARIANT, SHOAL_SCALAR, out, error);
    }
    if (code == SHOAL_OK) {
        shoal_elements_copy(SHOAL_VARIANT, (*out)->data, &element, 1);
    }
    shoal_object_release(element);
    return code;
}

static void release_exported_tensor(void *, size_t, void *tensor)
{
    shoal_tensor_release(tensor);
}

static void free_strings(void *data, size_t size_bytes, void *context)
{
    exported_strings *exported = context;
    for (size_t i = 0; i < size_bytes / sizeof(TF_TString); i++) {
        exported->deallocate((TF_TString *)data + i);
    }
    free(exported);
}

/* Returns nullptr if an allocation fails. */
static TF_Tensor *export_strings(const shoal_tf_api *tf, const shoal_tensor *tensor)
{
    size_t size_bytes = tensor->count * sizeof(TF_TString);
    exported_strings *exported = aligned_alloc(
        SHOAL_CACHE_LINE_BYTES, sizeof *exported + shoal_round_up(size_bytes, sizeof *exported));
    if (exported == nullptr) {
        return nullptr;
    }
    exported->deallocate = tf->TF_StringDealloc;
    for (size_t i = 0; i < tensor->count; i++) {
        shoal_string string = shoal_tensor_get_string(tensor, i);
        tf->TF_StringInit(&exported->strings[i]);
        tf->TF_StringCopy(&exported->strings[i], string.data, string.size_bytes);
    }
    return tf->TF_NewTensor(SHOAL_STRING, tensor->shape.dims, (int)tensor->shape.rank,
                            exported->strings, size_bytes, free_strings, exported);
}

static shoal_code export_tensor(const shoal_tf_api *tf, shoal_tensor *tensor,
                                TFE_TensorHandle **out, TF_Status *status, shoal_error *error)
{
    if (tensor->dtype == SHOAL_RESOURCE) {
        shoal_resource *resource = shoal_tensor_get_resource(tensor);
        if (resource == nullptr || resource->object.destroy != destroy_opaque_resource) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "a handle does not refer to a resource on this task");
        }
        opaque_resource *opaque = SHOAL_CONTAINER_OF(resource, opaque_resource, resource);
        *out = tf->TFE_TensorHandleCopySharingTensor(opaque->handle, status);
        return shoal_tf_check_status(tf, status, error);
    }

    TF_Tensor *exported =
        tensor->dtype == SHOAL_STRING
            ? export_strings(tf, tensor)
            : tf->TF_NewTensor((int)tensor->dtype, tensor->shape.dims, (int)tensor->shape.rank,
                               tensor->data, shoal_tensor_bytes(tensor), release_exported_tensor,
                               shoal_tensor_retain(tensor));
    if (exported == nullptr) {
        return shoal_fail_memory(error, "a tensor for libtensorflow");
    }
    *out = tf->TFE_NewTensorHandle(exported, status);
    tf->TF_DeleteTensor(exported);
    return shoal_tf_check_status(tf, status, error);
}

shoal_code shoal_tensor_export(shoal_tf_runtime *runtime, shoal_tensor *tensor,
                               TFE_TensorHandle **out, shoal_error *error)
{
    TF_Status *status = runtime->tf.TF_NewStatus();
    shoal_code code = tensor->dtype == SHOAL_VARIANT
                          ? export_variants(runtime, tensor, out, status, error)
                          : export_tensor(&runtime->tf, tensor, out, status, error);
    runtime->tf.TF_DeleteStatus(status);
    return code;
}

static shoal_code import_opaque_resource(shoal_tf_runtime *runtime, TFE_TensorHandle *handle,
                                         shoal_tensor **out, TF_Status *status, shoal_error *error)
{
    opaque_resource *opaque = calloc(1, sizeof *opaque);
    if (opaque == nullptr) {
        return shoal_fail_memory(error, "a handle");
    }
    opaque->resource = (shoal_resource){
        .object = {.reference_count = 1, .destroy = destroy_opaque_resource},
        .device = runtime->device,
        .container = "",
        .name = "libtensorflow",
    };
    opaque->runtime = runtime;
    shoal_object_retain(&runtime->object);
    opaque->handle = runtime->tf.TFE_TensorHandleCopySharingTensor(handle, status);

    shoal_code code = shoal_tf_check_status(&runtime->tf, status, error);
    if (code == SHOAL_OK) {
        code = shoal_tensor_new_handle(&opaque->resource, out, error);
    }
    shoal_object_release(&opaque->resource.object);
    return code;
}

static shoal_code copy_elements(const shoal_tf_api *tf, const TF_Tensor *source,
                                shoal_tensor *target, shoal_error *error)
{
    if (target->dtype != SHOAL_STRING && target->count > 0) {
        memcpy(target->data, tf->TF_TensorData(source), shoal_tensor_bytes(target));
        return SHOAL_OK;
    }
    const TF_TString *strings = tf->TF_TensorData(source);
    for (size_t i = 0; i < target->count; i++) {
        SHOAL_TRY(shoal_tensor_set_string(target, i, tf->TF_StringGetDataPointer(&strings[i]),
                                          tf->TF_StringGetSize(&strings[i]), error));
    }
    return SHOAL_OK;
}

static shoal_code import_value(const shoal_tf_api *tf, const TF_Tensor *source, shoal_dtype dtype,
                               shoal_tensor **out, shoal_error *error)
{
    shoal_shape shape = {};
    for (int axis = 0; axis < tf->TF_NumDims(source); axis++) {
        SHOAL_TRY(shoal_shape_append(&shape, tf->TF_Dim(source, axis), error));
    }
    shoal_tensor *tensor;
    SHOAL_TRY(shoal_tensor_new(dtype, &shape, &tensor, error));
    shoal_code code = copy_elements(tf, source, tensor, error);
    if (code != SHOAL_OK) {
        shoal_tensor_release(tensor);
        return code;
    }
    *out = tensor;
    return SHOAL_OK;
}

shoal_code shoal_tensor_import(shoal_tf_runtime *runtime, TFE_TensorHandle *handle,
                               shoal_tensor **out, shoal_error *error)
{
    const shoal_tf_api *tf = &runtime->tf;
    TF_Status *status = tf->TF_NewStatus();
    int dtype = tf->TFE_TensorHandleDataType(handle);
    shoal_code code;
    if (dtype == SHOAL_VARIANT) {
        code = import_variants(runtime, handle, out, status, error);
    } else if (dtype == SHOAL_RESOURCE) {
        code = import_opaque_resource(runtime, handle, out, status, error);
    } else {
        TF_Tensor *source = tf->TFE_TensorHandleResolve(handle, status);
        code = shoal_tf_check_status(tf, status, error);
        if (code == SHOAL_OK) {
            code = import_value(tf, source, (shoal_dtype)dtype, out, error);
        }
        tf->TF_DeleteTensor(source);
    }
    tf->TF_DeleteStatus(status);
    return code;
}
