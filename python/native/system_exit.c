/* Records the SystemExit that ends the program, which the interpreter discards before it runs exit
 * handlers. _exit.py registers the callback with sys.monitoring. It is written in C because it runs
 * for every frame that any exception unwinds. */
#include "module.h"

#include <unistd.h>

static PyObject *system_exit;

/* The callback of the event PY_UNWIND, whose arguments are (code, offset, exception). */
static PyObject *record_system_exit(PyObject *, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 3 || system_exit != nullptr ||
        !PyErr_GivenExceptionMatches(arguments[2], PyExc_SystemExit) || gettid() != getpid()) {
        Py_RETURN_NONE;
    }
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    PyObject *caller = frame != nullptr ? PyObject_GetAttrString(frame, "f_back") : nullptr;
    if (caller == Py_None) {
        system_exit = Py_NewRef(arguments[2]);
    }
    Py_XDECREF(caller);
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *take_system_exit(PyObject *, PyObject *)
{
    PyObject *exception = system_exit != nullptr ? system_exit : Py_NewRef(Py_None);
    system_exit = nullptr;
    return exception;
}

bool shoal_py_system_exit_init_module(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"record_system_exit", SHOAL_PY_METHOD(record_system_exit), METH_FASTCALL,
         "Records a SystemExit that unwinds the outermost frame of the main thread."},
        {"take_system_exit", take_system_exit, METH_NOARGS,
         "Returns and clears the recorded SystemExit, or returns None."},
        {},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
