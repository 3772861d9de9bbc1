/* Declarations shared by client.c (variables), embedding_table.c and operation.c (Client.run). */
#ifndef SHOAL_PY_CLIENT_H
#define SHOAL_PY_CLIENT_H

#include "handle.h"
#include "memory.h"

#define SHOAL_PY_RANK_MAX 16

typedef struct shoal_py_shape {
    uint32_t rank;
    int64_t dims[SHOAL_PY_RANK_MAX];
} shoal_py_shape;

/* An "O&" converter from a tuple to a shoal_py_shape. */
int shoal_py_parse_shape(PyObject *tuple, void *address);

/* Like shoal_py_borrow(), but rejects element types that have no shoal_dtype. If `object` is None,
 * succeeds and leaves `out` unchanged. */
bool shoal_py_borrow_numeric(PyObject *object, const char *name, bool writable,
                             shoal_py_memory *out);

static inline shoal_array shoal_py_make_array(const shoal_py_memory *memory,
                                              const shoal_py_shape *shape)
{
    return (shoal_array){memory->dtype, shape->rank, shape->dims, memory->view.buf,
                         (size_t)memory->view.len};
}

/* Parses a tuple of the fields of shoal_optimizer, in declaration order. Accepts None. */
bool shoal_py_parse_optimizer(PyObject *tuple, shoal_optimizer *out);

/* Implements Client._get_table. */
PyObject *shoal_py_get_table(shoal_py_handle *client, PyObject *arguments);

bool shoal_py_table_init_module(PyObject *module);

/* Returns the variable that `object` wraps. Raises unless it is a Variable of `client`. */
shoal_remote_variable *shoal_py_unwrap_variable(const shoal_py_handle *client, PyObject *object);

/* Wraps `array` in an object that exports its bytes through the buffer protocol. Takes ownership of
 * `array`, on failure too. */
PyObject *shoal_py_result_new(shoal_array *array);

/* Implements Client._run. */
PyObject *shoal_py_run_operation(shoal_py_handle *client, PyObject *arguments);

#endif
