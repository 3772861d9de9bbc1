#include "handle.h"

#include <pthread.h>
#include <utlist.h>

PyTypeObject *shoal_py_handle_type;

/* Newest first. Guarded by the GIL. */
static shoal_py_handle *open_handles;

static bool close_object(const shoal_py_handle_methods *methods, void *object)
{
    shoal_py_wait wait;
    shoal_py_wait_begin(&wait, nullptr);
    return shoal_py_wait_end(&wait, methods->close(object, &wait.error));
}

/* Fails if a signal handler raises an exception, or if the warning is turned into one. */
static bool finish_object(const shoal_py_handle_methods *methods, void *object)
{
    shoal_py_wait wait;
    shoal_py_wait_begin(&wait, nullptr);
    shoal_code code = methods->finish(object, &wait.error);
    return shoal_py_wait_resume(&wait) &&
           (code == SHOAL_OK || code == SHOAL_CANCELLED ||
            PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "a call that was not waited for failed: %s",
                             wait.error.message) == 0);
}

static bool close_handle(shoal_py_handle *handle)
{
    handle->closing = true;
    void *object = handle->object;
    if (object == nullptr || handle->use_count > 0) {
        return true;
    }
    handle->object = nullptr;
    DL_DELETE(open_handles, handle);
    bool finished = handle->methods->finish == nullptr || handle->has_failed ||
                    finish_object(handle->methods, object);
    bool closed = close_object(handle->methods, object);
    if (handle->methods->on_closed != nullptr) {
        handle->methods->on_closed(handle);
    }
    return finished && closed;
}

void shoal_py_handle_finalize(shoal_py_handle *handle)
{
    PyObject *exception = PyErr_GetRaisedException();
    if (!close_handle(handle)) {
        PyErr_WriteUnraisable((PyObject *)Py_TYPE(&handle->base));
    }
    PyErr_SetRaisedException(exception);
}

shoal_py_handle *shoal_py_handle_new(PyTypeObject *type, const shoal_py_handle_methods *methods,
                                     void *object)
{
    /* A signal handler may have raised an exception although the open succeeded. */
    shoal_py_handle *handle =
        PyErr_Occurred() ? nullptr : (shoal_py_handle *)PyType_GenericAlloc(type, 0);
    if (handle == nullptr) {
        close_object(methods, object);
        return nullptr;
    }
    handle->methods = methods;
    handle->object = object;
    DL_PREPEND(open_handles, handle);
    return handle;
}

bool shoal_py_handle_acquire(shoal_py_handle *handle)
{
    if (handle->closing) {
        return shoal_py_fail(SHOAL_FAILED_PRECONDITION,
                             handle->inherited ? "a forked child cannot use its parent's %s"
                                               : "the %s is closed",
                             handle->methods->type_name);
    }
    handle->use_count++;
    return true;
}

void shoal_py_handle_release(shoal_py_handle *handle)
{
    if (--handle->use_count == 0 && handle->closing) {
        shoal_py_handle_finalize(handle);
    }
}

PyObject *shoal_py_handle_invoke(shoal_py_handle *handle,
                                 shoal_code (*action)(void *, shoal_error *))
{
    if (!shoal_py_handle_acquire(handle)) {
        return nullptr;
    }
    shoal_py_wait wait;
    shoal_py_wait_begin(&wait, handle);
    bool succeeded = shoal_py_wait_end(&wait, action(handle->object, &wait.error));
    shoal_py_handle_release(handle);
    return succeeded ? Py_NewRef(Py_None) : nullptr;
}

PyObject *shoal_py_handle_get_string(PyObject *handle, void *getter)
{
    shoal_py_handle *self = (shoal_py_handle *)handle;
    if (!shoal_py_handle_acquire(self)) {
        return nullptr;
    }
    PyObject *text = PyUnicode_FromString(((const char *(*)(const void *))getter)(self->object));
    shoal_py_handle_release(self);
    return text;
}

/* The child handler for pthread_atfork(). */
static void invalidate_inherited_handles(void)
{
    for (shoal_py_handle *handle = open_handles; handle != nullptr; handle = handle->next) {
        handle->object = nullptr;
        handle->closing = true;
        handle->inherited = true;
    }
    open_handles = nullptr;
}

static shoal_py_handle *find_newest_open_handle(void)
{
    shoal_py_handle *handle = open_handles;
    while (handle != nullptr && handle->closing) {
        handle = handle->next;
    }
    return handle;
}

static void abort_handle(shoal_py_handle *handle)
{
    handle->has_failed = true;
    if (handle->object != nullptr && handle->methods->abort != nullptr) {
        handle->methods->abort(handle->object);
    }
}

/* Returns whether `exception` means that the program failed. None, GeneratorExit and a SystemExit
 * with status 0 or None do not. */
static bool is_failure(PyObject *exception)
{
    if (!PyErr_GivenExceptionMatches(exception, PyExc_SystemExit)) {
        return exception != Py_None && !PyErr_GivenExceptionMatches(exception, PyExc_GeneratorExit);
    }
    PyObject *status = PyObject_GetAttrString(exception, "code");
    bool is_success = status == Py_None ||
                      (status != nullptr && PyLong_Check(status) && PyObject_Not(status) == 1);
    Py_XDECREF(status);
    PyErr_Clear();
    return !is_success;
}

static PyObject *abort_all_on_failure(PyObject *, PyObject *exception)
{
    bool has_failed = is_failure(exception);
    for (shoal_py_handle *handle = open_handles; has_failed && handle; handle = handle->next) {
        abort_handle(handle);
    }
    return PyBool_FromLong(has_failed);
}

static PyObject *close_all(PyObject *, PyObject *)
{
    for (shoal_py_handle *handle; (handle = find_newest_open_handle()) != nullptr;) {
        Py_INCREF(&handle->base);
        shoal_py_handle_finalize(handle);
        Py_DECREF(&handle->base);
    }
    Py_RETURN_NONE;
}

static PyObject *finish_interrupted_call(PyObject *, PyObject *)
{
    return shoal_py_finish_interrupted_call() ? Py_NewRef(Py_None) : nullptr;
}

static PyObject *handle_close(shoal_py_handle *self, PyObject *)
{
    return close_handle(self) ? Py_NewRef(Py_None) : nullptr;
}

static PyObject *handle_enter(PyObject *self, PyObject *)
{
    return Py_NewRef(self);
}

static PyObject *handle_exit(PyObject *self, PyObject *arguments)
{
    PyObject *type;
    PyObject *exception;
    PyObject *traceback;
    if (!PyArg_UnpackTuple(arguments, "__exit__", 3, 3, &type, &exception, &traceback)) {
        return nullptr;
    }
    if (is_failure(exception)) {
        abort_handle((shoal_py_handle *)self);
    }
    return PyObject_CallMethod(self, "close", nullptr);
}

static void handle_dealloc(shoal_py_handle *self)
{
    shoal_py_handle_finalize(self);
    shoal_py_free(&self->base);
}

bool shoal_py_handle_init_module(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"abort_all_on_failure", abort_all_on_failure, METH_O,
         "If the exception is a failure, aborts every abortable handle and returns True."},
        {"close_all", close_all, METH_NOARGS, "Closes every open handle, newest first."},
        {"finish_interrupted_call", finish_interrupted_call, METH_NOARGS,
         "In a signal handler, blocks until the group call that it interrupted has finished."},
        {},
    };
    static PyMethodDef methods[] = {
        {"close", SHOAL_PY_METHOD(handle_close), METH_NOARGS,
         "Closes the object, interrupting calls on other threads. Idempotent."},
        {"__enter__", handle_enter, METH_NOARGS, nullptr},
        {"__exit__", handle_exit, METH_VARARGS, nullptr},
        {},
    };
    PyType_Slot slots[] = {{Py_tp_methods, methods}, {Py_tp_dealloc, handle_dealloc}, {}};
    PyType_Spec spec = {"shoal._native.Handle", sizeof(shoal_py_handle), 0,
                        Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    if (pthread_atfork(nullptr, nullptr, invalidate_inherited_handles) != 0) {
        PyErr_NoMemory();
        return false;
    }
    return PyModule_AddFunctions(module, functions) == 0 &&
           shoal_py_add_type(module, &spec, nullptr, &shoal_py_handle_type);
}
