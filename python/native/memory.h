/* Zero-copy access to the memory of a buffer-protocol object or a PyTorch tensor. */
#ifndef SHOAL_PY_MEMORY_H
#define SHOAL_PY_MEMORY_H

#include "common.h"

typedef struct shoal_py_memory {
    Py_buffer view; /* For a tensor, only `buf`, `len`, `itemsize` and `obj` are set. */
    shoal_dtype dtype;
    size_t count;   /* In elements of `dtype`. */
    bool is_opaque; /* The element type has no shoal_dtype, and `dtype` is SHOAL_UINT8. */
    bool is_tensor;
} shoal_py_memory;

bool shoal_py_memory_init_module(void);

/* Returns the fixed-size dtype called `name`, or 0 if there is none. */
shoal_dtype shoal_py_find_dtype(const char *name);

/* Borrows the memory of `object`, which must be contiguous in row-major order, in native byte
 * order, free of pointers and, if `writable`, not read-only. `name` appears in error messages.
 * After a failure there is nothing to release. */
bool shoal_py_borrow(PyObject *object, const char *name, bool writable, shoal_py_memory *out);

/* Does nothing if `view.obj` is nullptr. */
void shoal_py_memory_release(shoal_py_memory *memory);

/* Returns the number of `dtype` elements in one element of the Python object: its item size if the
 * type is opaque, otherwise 1. */
static inline size_t shoal_py_memory_get_unit(const shoal_py_memory *memory)
{
    return memory->is_opaque && memory->view.itemsize > 0 ? (size_t)memory->view.itemsize : 1;
}

/* Returns the name of the element type, for error messages. */
static inline const char *shoal_py_memory_get_type_name(const shoal_py_memory *memory)
{
    return memory->is_opaque ? "an unsupported type" : shoal_dtype_name(memory->dtype);
}

#endif
