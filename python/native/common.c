#include "common.h"

#include <math.h>

/* Timeouts are clamped to one year, so that a deadline cannot overflow. */
static constexpr double TIMEOUT_SECONDS_MAX = 365 * 86400.0;

PyObject *shoal_py_error_class;
PyObject *shoal_py_outcome_class;

/* Steals the reference to `message`, which is nullptr if creating it failed. */
static bool raise_error(shoal_code code, PyObject *message, PyObject *outcome)
{
    PyObject *error = PyObject_CallFunction(shoal_py_error_class, "iNO", code, message, outcome);
    if (error != nullptr) {
        PyErr_SetObject(shoal_py_error_class, error);
        Py_DECREF(error);
    }
    return false;
}

bool shoal_py_fail(shoal_code code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    PyObject *message = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    return raise_error(code, message, Py_None);
}

bool shoal_py_raise(const shoal_error *error, PyObject *outcome)
{
    return raise_error(error->code, PyUnicode_FromFormat("%s", error->message), outcome);
}

bool shoal_py_reraise_invalid_argument(const char *name)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception)) {
        return false;
    }
    PyObject *cause = PyErr_GetRaisedException();
    shoal_py_fail(SHOAL_INVALID_ARGUMENT, "%s: %S", name, cause);
    Py_DECREF(cause);
    return false;
}

bool shoal_py_parse_count(PyObject *object, const char *name, uint64_t max_value, uint64_t *out)
{
    long long value = PyLong_AsLongLong(object);
    if (value < 0 || (uint64_t)value > max_value) {
        PyErr_Clear();
        return shoal_py_fail(SHOAL_INVALID_ARGUMENT,
                             "%s is %R, and must be an integer from 0 to %llu", name, object,
                             (unsigned long long)max_value);
    }
    *out = (uint64_t)value;
    return true;
}

int shoal_py_parse_timeout(PyObject *object, void *milliseconds)
{
    double seconds = object == Py_None ? 0 : PyFloat_AsDouble(object);
    if (object != Py_None && !(seconds > 0)) {
        PyErr_Clear();
        return shoal_py_fail(SHOAL_INVALID_ARGUMENT,
                             "timeout is %R, and must be a positive number of seconds", object);
    }
    *(uint64_t *)milliseconds = (uint64_t)ceil(fmin(seconds, TIMEOUT_SECONDS_MAX) * 1000);
    return true;
}

bool shoal_py_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base, PyTypeObject **out)
{
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpecWithBases(spec, (PyObject *)base);
    if (out != nullptr) {
        *out = type;
    }
    return type != nullptr && PyModule_AddType(module, type) == 0;
}

void shoal_py_free(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}
