/* Error handling and argument conversion for all files of the extension.
 *
 * Throughout the extension, a function that returns false or nullptr has set a Python exception,
 * and every function requires the GIL unless its comment says otherwise. */
#ifndef SHOAL_PY_COMMON_H
#define SHOAL_PY_COMMON_H

#include <Python.h>

#include <shoal/shoal.h>

/* The stable ABI is forward compatible only, so the headers must define all of the version that
 * the wheel is tagged with. */
#if defined(Py_LIMITED_API) && PY_VERSION_HEX < Py_LIMITED_API
#error "Python.h is older than Py_LIMITED_API"
#endif

/* Casts a function of any calling convention to the type of PyMethodDef.ml_meth. */
#define SHOAL_PY_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* shoal.Error and shoal.Outcome, which _results.py defines. */
extern PyObject *shoal_py_error_class;
extern PyObject *shoal_py_outcome_class;

/* Raises shoal.Error and returns false. `format` follows PyUnicode_FromFormat(). */
[[gnu::cold]] bool shoal_py_fail(shoal_code code, const char *format, ...);

/* Raises `error` as a shoal.Error with the attribute `outcome`, and returns false. */
[[gnu::cold]] bool shoal_py_raise(const shoal_error *error, PyObject *outcome);

/* Replaces the current exception with SHOAL_INVALID_ARGUMENT and the message "`name`: original
 * message", unless it is not an Exception (KeyboardInterrupt, for example). Returns false. */
[[gnu::cold]] bool shoal_py_reraise_invalid_argument(const char *name);

/* Converts `object` to an integer from 0 to `max_value`. `name` appears in the error message. */
bool shoal_py_parse_count(PyObject *object, const char *name, uint64_t max_value, uint64_t *out);

/* An "O&" converter from seconds to uint64_t milliseconds. None converts to 0. */
int shoal_py_parse_timeout(PyObject *object, void *milliseconds);

/* Creates a type from `spec` and adds it to `module`. `base` and `out` may be nullptr. */
bool shoal_py_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base, PyTypeObject **out);

/* Frees an instance of a heap type. The last step of a tp_dealloc. */
void shoal_py_free(PyObject *self);

#endif
