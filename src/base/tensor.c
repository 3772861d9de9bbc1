#include "base/tensor.h"

#include <assert.h>
#include <stdckdint.h>
#include <string.h>

#include "base/error.h"

/* Elements of up to this total size are stored inline, in the tensor's own allocation. */
static constexpr size_t INLINE_BYTES_MAX = 512;

typedef struct string_object {
    shoal_object object;
    size_t size_bytes;
    char data[];
} string_object;

void shoal_object_retain(shoal_object *object)
{
    if (object != nullptr) {
        atomic_fetch_add_explicit(&object->reference_count, 1, memory_order_relaxed);
    }
}

void shoal_object_release(shoal_object *object)
{
    if (object != nullptr && atomic_fetch_sub(&object->reference_count, 1) == 1) {
        object->destroy(object);
    }
}

size_t shoal_element_size(shoal_dtype dtype)
{
    return shoal_dtype_is_object(dtype) ? sizeof(shoal_object *)
                                        : shoal_dtype_get_stored_size(dtype);
}

static shoal_code compute_size(shoal_dtype dtype, const shoal_shape *shape, size_t *count,
                               size_t *size_bytes, shoal_error *error)
{
    size_t element_bytes = shoal_element_size(dtype);
    if (element_bytes == 0) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED,
                          "tensors of TensorFlow's type number %d are not supported", (int)dtype);
    }
    SHOAL_TRY(shoal_shape_count_elements(shape, count, error));
    if (ckd_mul(size_bytes, *count, element_bytes)) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED, "no memory for a tensor of shape %s",
                          shoal_shape_format(shape).text);
    }
    return SHOAL_OK;
}

static shoal_tensor *allocate_tensor(shoal_dtype dtype, const shoal_shape *shape, size_t count,
                                     size_t inline_bytes, shoal_error *error)
{
    shoal_tensor *tensor = shoal_pool_alloc(sizeof *tensor + inline_bytes, error);
    if (tensor != nullptr) {
        tensor->data = tensor + 1;
        tensor->count = count;
        tensor->dtype = dtype;
        tensor->is_reference = false;
        tensor->inline_bytes = (uint16_t)inline_bytes;
        atomic_init(&tensor->reference_count, 1);
        tensor->buffer = nullptr;
        tensor->base = nullptr;
        tensor->shape = *shape;
    }
    return tensor;
}

shoal_code shoal_tensor_new(shoal_dtype dtype, const shoal_shape *shape, shoal_tensor **out,
                            shoal_error *error)
{
    size_t count;
    size_t size_bytes;
    SHOAL_TRY(compute_size(dtype, shape, &count, &size_bytes, error));
    shoal_buffer *buffer = nullptr;
    if (size_bytes > INLINE_BYTES_MAX) {
        SHOAL_TRY(shoal_buffer_new(size_bytes, &buffer, error));
    }
    shoal_tensor *tensor =
        allocate_tensor(dtype, shape, count, buffer == nullptr ? size_bytes : 0, error);
    if (tensor == nullptr) {
        shoal_buffer_release(buffer);
        return SHOAL_RESOURCE_EXHAUSTED;
    }
    if (buffer != nullptr) {
        tensor->buffer = buffer;
        tensor->data = buffer->data;
    }
    if (shoal_dtype_is_object(dtype)) {
        memset(tensor->data, 0, size_bytes);
    }
    *out = tensor;
    return SHOAL_OK;
}

shoal_code shoal_tensor_wrap(shoal_dtype dtype, const shoal_shape *shape, shoal_buffer *buffer,
                             const void *data, size_t size_bytes, shoal_tensor **out,
                             shoal_error *error)
{
    assert(!shoal_dtype_is_object(dtype));
    size_t count;
    size_t expected_bytes;
    SHOAL_TRY(compute_size(dtype, shape, &count, &expected_bytes, error));
    if (size_bytes != expected_bytes) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a %s tensor of shape %s has %zu bytes, not %zu", shoal_dtype_name(dtype),
                          shoal_shape_format(shape).text, expected_bytes, size_bytes);
    }
    shoal_tensor *tensor = allocate_tensor(dtype, shape, count, 0, error);
    if (tensor == nullptr) {
        return SHOAL_RESOURCE_EXHAUSTED;
    }
    if (size_bytes > 0) {
        tensor->buffer = shoal_buffer_retain(buffer);
        tensor->data = (void *)data;
    }
    *out = tensor;
    return SHOAL_OK;
}

shoal_code shoal_tensor_view(shoal_tensor *source, size_t first, const shoal_shape *shape,
                             shoal_tensor **out, shoal_error *error)
{
    size_t count;
    SHOAL_TRY(shoal_shape_count_elements(shape, &count, error));
    assert(first + count <= source->count);
    shoal_tensor *view = allocate_tensor(source->dtype, shape, count, 0, error);
    if (view == nullptr) {
        return SHOAL_RESOURCE_EXHAUSTED;
    }
    view->base = shoal_tensor_retain(source->base != nullptr ? source->base : source);
    view->data = (char *)source->data + first * shoal_element_size(source->dtype);
    *out = view;
    return SHOAL_OK;
}

shoal_code shoal_tensor_copy(const shoal_tensor *source, shoal_tensor **out, shoal_error *error)
{
    SHOAL_TRY(shoal_tensor_new(source->dtype, &source->shape, out, error));
    shoal_elements_copy(source->dtype, (*out)->data, source->data, source->count);
    return SHOAL_OK;
}

shoal_code shoal_tensor_new_handle(shoal_resource *resource, shoal_tensor **out, shoal_error *error)
{
    SHOAL_TRY(shoal_tensor_new(SHOAL_RESOURCE, SHOAL_SCALAR, out, error));
    shoal_object_retain(&resource->object);
    *(shoal_object **)(*out)->data = &resource->object;
    return SHOAL_OK;
}

void shoal_tensor_release(shoal_tensor *tensor)
{
    if (tensor == nullptr || atomic_fetch_sub(&tensor->reference_count, 1) > 1) {
        return;
    }
    if (tensor->base != nullptr) {
        shoal_tensor_release(tensor->base);
    } else if (shoal_dtype_is_object(tensor->dtype)) {
        shoal_object **objects = tensor->data;
        for (size_t i = 0; i < tensor->count; i++) {
            shoal_object_release(objects[i]);
        }
    }
    shoal_buffer_release(tensor->buffer);
    shoal_pool_free(tensor, sizeof *tensor + tensor->inline_bytes);
}

bool shoal_tensor_is_exclusive(const shoal_tensor *tensor)
{
    return atomic_load(&tensor->reference_count) == 1 &&
           (tensor->base == nullptr || shoal_tensor_is_exclusive(tensor->base)) &&
           (tensor->buffer == nullptr || atomic_load(&tensor->buffer->reference_count) == 1);
}

shoal_string shoal_tensor_get_string(const shoal_tensor *tensor, size_t index)
{
    const string_object *string = (const string_object *)((shoal_object **)tensor->data)[index];
    return string == nullptr ? (shoal_string){"", 0}
                             : (shoal_string){string->data, string->size_bytes};
}

static void destroy_string(shoal_object *object)
{
    shoal_pool_free(object, sizeof(string_object) + ((string_object *)object)->size_bytes + 1);
}

bool shoal_object_is_string(const shoal_object *element)
{
    return element == nullptr || element->destroy == destroy_string;
}

shoal_code shoal_tensor_set_string(shoal_tensor *tensor, size_t index, const void *data,
                                   size_t size_bytes, shoal_error *error)
{
    string_object *string = nullptr;
    if (size_bytes > 0) {
        string = shoal_pool_alloc(sizeof *string + size_bytes + 1, error);
        if (string == nullptr) {
            return SHOAL_RESOURCE_EXHAUSTED;
        }
        string->object = (shoal_object){.reference_count = 1, .destroy = destroy_string};
        string->size_bytes = size_bytes;
        memcpy(string->data, data, size_bytes);
        string->data[size_bytes] = '\0';
    }
    shoal_object **element = (shoal_object **)tensor->data + index;
    shoal_object_release(*element);
    *element = (shoal_object *)string;
    return SHOAL_OK;
}

shoal_resource *shoal_tensor_get_resource(const shoal_tensor *tensor)
{
    bool is_handle = tensor->dtype == SHOAL_RESOURCE && tensor->count > 0;
    return is_handle ? (shoal_resource *)*(shoal_object **)tensor->data : nullptr;
}

void shoal_elements_copy(shoal_dtype dtype, void *out, const void *in, size_t count)
{
    if (!shoal_dtype_is_object(dtype)) {
        memcpy(out, in, count * shoal_dtype_get_stored_size(dtype));
        return;
    }
    shoal_object **targets = out;
    shoal_object *const *sources = in;
    for (size_t i = 0; i < count; i++) {
        shoal_object_retain(sources[i]);
        shoal_object_release(targets[i]);
        targets[i] = sources[i];
    }
}
