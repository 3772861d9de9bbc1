/* Handle, the base class of every Python object that owns a library object.
 *
 * A handle is closed by close(), the end of a `with` block, garbage collection or interpreter exit,
 * whichever comes first. Calls in progress on other threads are interrupted, and the last one to
 * return closes the library object. In a forked child all inherited handles are unusable, and their
 * library objects are never touched. */
#ifndef SHOAL_PY_HANDLE_H
#define SHOAL_PY_HANDLE_H

#include "wait.h"

#include <stdatomic.h>

typedef struct shoal_py_handle_methods {
    const char *type_name;                                 /* For error messages. */
    shoal_code (*close)(void *object, shoal_error *error); /* Called without the GIL. */
    void (*on_closed)(shoal_py_handle *handle); /* Optional; called after `close`, with the GIL. */
    void (*abort)(void *object); /* Optional; called before `close` if the program has failed. */
    /* Optional; called before `close`, without the GIL, unless the program has failed. Completes
     * unfinished operations. Its error becomes a warning. */
    shoal_code (*finish)(void *object, shoal_error *error);
    bool has_ordered_calls; /* See shoal_py_finish_interrupted_call(). */
} shoal_py_handle_methods;

struct shoal_py_handle {
    PyObject base;
    const shoal_py_handle_methods *methods;
    void *object;       /* nullptr once closed. */
    unsigned use_count; /* Calls in progress. */
    atomic_bool closing;
    bool has_failed; /* An exception is ending the program, or the handle's `with` block. */
    bool inherited;  /* Opened by the parent of this forked process. */
    shoal_py_handle *prev, *next;
};

extern PyTypeObject *shoal_py_handle_type;

bool shoal_py_handle_init_module(PyObject *module);

/* Creates an instance of `type` that owns `object`. Closes `object` on failure. */
shoal_py_handle *shoal_py_handle_new(PyTypeObject *type, const shoal_py_handle_methods *methods,
                                     void *object);

/* Closes the handle, reporting a failure as an unraisable exception and preserving the current
 * exception. The first step of a tp_dealloc. */
void shoal_py_handle_finalize(shoal_py_handle *handle);

/* Defers closing of `handle->object` until the matching release. Raises if the handle is closed or
 * inherited. */
bool shoal_py_handle_acquire(shoal_py_handle *handle);
void shoal_py_handle_release(shoal_py_handle *handle);

/* Implements a method that returns None: acquires `handle` and calls `action` on its object without
 * the GIL. */
PyObject *shoal_py_handle_invoke(shoal_py_handle *handle,
                                 shoal_code (*action)(void *, shoal_error *));

/* A PyGetSetDef getter for a string property. The closure `getter` is a
 * `const char *(*)(const void *object)`. */
PyObject *shoal_py_handle_get_string(PyObject *handle, void *getter);

#endif
