/* Reference-counted tensors. Only the holder of an exclusive reference may write a tensor, so any
 * number of threads may share one. Every `out` is set only on success, to a new reference. */
#ifndef SHOAL_BASE_TENSOR_H
#define SHOAL_BASE_TENSOR_H

#include <stdatomic.h>

#include "base/pool.h"
#include "base/shape.h"
#include "base/types.h"

/* The reference-counted header of an element of a string, variant or resource tensor. */
typedef struct shoal_object shoal_object;
struct shoal_object {
    atomic_size_t reference_count;
    void (*destroy)(shoal_object *object); /* Its address also identifies the resource type. */
};

/* Both accept nullptr. */
void shoal_object_retain(shoal_object *object);
void shoal_object_release(shoal_object *object);

/* The header of an object that a resource handle refers to. The object owns the names. */
typedef struct shoal_resource {
    shoal_object object;
    const char *device;
    const char *container;
    const char *name;
    uint64_t replicated_id; /* Identifies it to the server's backups, or is 0. */
} shoal_resource;

typedef struct shoal_string {
    const char *data; /* NUL-terminated, and may contain NULs. */
    size_t size_bytes;
} shoal_string;

typedef struct shoal_tensor shoal_tensor;
struct shoal_tensor {
    /* Row-major. Numeric data may have any alignment, since it may be part of a received message.
     * Strings, variants and resources are pointers to objects; nullptr is the empty string. */
    void *data;
    size_t count;
    shoal_dtype dtype;
    bool is_reference; /* A resource that represents a TF1 reference variable. */
    uint16_t inline_bytes;
    atomic_size_t reference_count;
    shoal_buffer *buffer; /* `data` is in this, in `base`, or inline after the struct. */
    shoal_tensor *base;
    shoal_shape shape;
};

/* Returns the bytes per element of `data`, or 0 for an unsupported type. */
size_t shoal_element_size(shoal_dtype dtype);

static inline bool shoal_dtype_is_object(shoal_dtype dtype)
{
    return dtype == SHOAL_STRING || dtype == SHOAL_VARIANT || dtype == SHOAL_RESOURCE;
}

static inline size_t shoal_tensor_bytes(const shoal_tensor *tensor)
{
    return tensor->count * shoal_element_size(tensor->dtype);
}

/* Allocates a tensor whose numbers are uninitialized or whose strings are empty. Checks the type,
 * the shape and the pool's limit. */
[[nodiscard]] shoal_code shoal_tensor_new(shoal_dtype dtype, const shoal_shape *shape,
                                          shoal_tensor **out, shoal_error *error);

/* Wraps numeric or bool `data` inside `buffer` without copying, and retains `buffer`. Fails unless
 * `size_bytes` matches `dtype` and `shape`. */
[[nodiscard]] shoal_code shoal_tensor_wrap(shoal_dtype dtype, const shoal_shape *shape,
                                           shoal_buffer *buffer, const void *data,
                                           size_t size_bytes, shoal_tensor **out,
                                           shoal_error *error);

/* Creates a view with `shape` of the elements of `source` from index `first`, without copying. The
 * range must be within `source`. */
[[nodiscard]] shoal_code shoal_tensor_view(shoal_tensor *source, size_t first,
                                           const shoal_shape *shape, shoal_tensor **out,
                                           shoal_error *error);

[[nodiscard]] shoal_code shoal_tensor_copy(const shoal_tensor *source, shoal_tensor **out,
                                           shoal_error *error);

/* Creates a scalar handle, which retains `resource`. */
[[nodiscard]] shoal_code shoal_tensor_new_handle(shoal_resource *resource, shoal_tensor **out,
                                                 shoal_error *error);

static inline shoal_tensor *shoal_tensor_retain(shoal_tensor *tensor)
{
    atomic_fetch_add_explicit(&tensor->reference_count, 1, memory_order_relaxed);
    return tensor;
}

/* `tensor` may be nullptr. */
void shoal_tensor_release(shoal_tensor *tensor);

/* Returns `*slot` and sets it to nullptr. */
static inline shoal_tensor *shoal_tensor_take(shoal_tensor **slot)
{
    shoal_tensor *tensor = *slot;
    *slot = nullptr;
    return tensor;
}

/* Releases each of `tensors` and sets it to nullptr. */
static inline void shoal_tensors_release(shoal_tensor **tensors, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (tensors[i] != nullptr) {
            shoal_tensor_release(shoal_tensor_take(&tensors[i]));
        }
    }
}

/* Returns whether the caller holds the only reference to the elements, and so may write them. */
bool shoal_tensor_is_exclusive(const shoal_tensor *tensor);

/* Returns whether `element` is a string, which nullptr is too. */
bool shoal_object_is_string(const shoal_object *element);

/* Returns element `index` of a string tensor, valid for the tensor's lifetime. */
shoal_string shoal_tensor_get_string(const shoal_tensor *tensor, size_t index);

/* Sets element `index` of a string tensor to a copy of `data`. */
[[nodiscard]] shoal_code shoal_tensor_set_string(shoal_tensor *tensor, size_t index,
                                                 const void *data, size_t size_bytes,
                                                 shoal_error *error);

/* Returns a borrowed pointer to a handle's resource, or nullptr for any other tensor. */
shoal_resource *shoal_tensor_get_resource(const shoal_tensor *tensor);

/* Copies `count` elements. For objects, retains the new elements and releases the
 * old. */
void shoal_elements_copy(shoal_dtype dtype, void *out, const void *in, size_t count);

#endif
