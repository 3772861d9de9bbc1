/* Converts the arguments of a Group method into a shoal_group_call. */
#ifndef SHOAL_PY_CALL_H
#define SHOAL_PY_CALL_H

#include "memory.h"

/* A method's arguments as METH_FASTCALL passes them. */
typedef struct shoal_py_arguments {
    PyObject *const *values;
    Py_ssize_t positional_count;
    PyObject *keywords; /* Tuple of the names of the remaining `values`, or nullptr. */
} shoal_py_arguments;

/* A shoal_group_call and the buffers that it borrows. Must not be moved while it borrows any. */
typedef struct shoal_py_call {
    shoal_group_call call;
    shoal_py_memory data;
    shoal_py_memory out;
    shoal_py_memory *states;
    size_t state_count;
    void *arrays; /* Storage for the block counts, or for the shoal_state array of a sync. */
} shoal_py_call;

bool shoal_py_call_init_module(void);

/* Validates `arguments` and borrows their buffers. Call shoal_py_call_clear() afterwards, on
 * failure too. An invalid value raises shoal.Error; arguments that do not match the method's
 * signature raise TypeError. */
bool shoal_py_call_init(shoal_py_call *call, const shoal_group *group, shoal_call_kind kind,
                        const shoal_py_arguments *arguments);
void shoal_py_call_clear(shoal_py_call *call);

#endif
