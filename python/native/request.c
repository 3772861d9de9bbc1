/* Issues blocking and nonblocking group calls, and implements shoal.Request. */
#include "group.h"

#include <utlist.h>

/* A nonblocking call, and the buffers that it borrows until shoal_request_wait() returns. */
struct shoal_py_async_operation {
    shoal_request *request;
    shoal_py_call call;
    shoal_py_async_operation *prev, *next;
};

typedef struct request_object {
    PyObject base;
    shoal_py_group *group;
    shoal_py_async_operation *operation; /* nullptr once a thread has called wait(). */
    PyThread_type_lock wait_lock;        /* Held by that thread; other waiters block on it. */
    const shoal_py_call_result *result;  /* On that thread's stack, while it waits. */
    PyObject *outcome;
    PyObject *exception;
} request_object;

static PyTypeObject *request_type;

/* Releases the GIL for `call`. Leaves the large `result->wait.error` uninitialized. */
static void begin_call(shoal_py_call_result *result, shoal_py_group *group,
                       const shoal_py_call *call)
{
    result->call = call;
    result->outcome = (shoal_outcome){};
    shoal_py_wait_begin(&result->wait, &group->handle);
}

static PyObject *run_blocking(shoal_py_group *group, const shoal_py_call *call)
{
    shoal_py_call_result result;
    begin_call(&result, group, call);
    result.code =
        shoal_group_run(group->handle.object, &call->call, &result.outcome, &result.wait.error);
    return shoal_py_finish_call(&result);
}

/* Issues a collective that the library also rejects, after this member's arguments failed
 * validation. Otherwise the other members would block, and then match their call with this member's
 * next collective. Keeps the validation error as the current exception, unless a signal handler
 * raises another. */
static void issue_invalid_call(shoal_py_group *group, shoal_call_kind kind)
{
    if (kind == SHOAL_SEND || kind == SHOAL_RECEIVE ||
        !PyErr_ExceptionMatches(shoal_py_error_class)) {
        return;
    }
    PyObject *validation_error = PyErr_GetRaisedException();
    shoal_py_call invalid_call = {.call = {.kind = kind, .root = UINT32_MAX, .count = 1}};
    Py_XDECREF(run_blocking(group, &invalid_call));
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(shoal_py_error_class)) {
        Py_DECREF(validation_error);
    } else {
        PyErr_SetRaisedException(validation_error);
    }
}

static bool prepare_call(shoal_py_group *group, shoal_py_call *call, shoal_call_kind kind,
                         const shoal_py_arguments *arguments)
{
    if (shoal_py_call_init(call, group->handle.object, kind, arguments)) {
        return true;
    }
    issue_invalid_call(group, kind);
    return false;
}

PyObject *shoal_py_run_call(shoal_py_group *group, shoal_call_kind kind,
                            const shoal_py_arguments *arguments)
{
    shoal_py_call call;
    PyObject *outcome =
        prepare_call(group, &call, kind, arguments) ? run_blocking(group, &call) : nullptr;
    shoal_py_call_clear(&call);
    return outcome;
}

static void free_operation(shoal_py_async_operation *operation)
{
    shoal_py_call_clear(&operation->call);
    PyMem_Free(operation);
}

/* Waits for `operation` and frees it. Returns its Outcome. `result` is scratch memory. */
static PyObject *finish_operation(shoal_py_group *group, shoal_py_async_operation *operation,
                                  shoal_py_call_result *result)
{
    begin_call(result, group, &operation->call);
    result->code = shoal_request_wait(operation->request, &result->outcome, &result->wait.error);
    PyObject *outcome = shoal_py_finish_call(result);
    free_operation(operation);
    return outcome;
}

/* Frees finished orphans up to the first unfinished one, which moves to the end of the list so that
 * it does not block the others forever. */
static void reap_orphans(shoal_py_group *group)
{
    while (group->orphans != nullptr) {
        shoal_py_async_operation *orphan = group->orphans;
        DL_DELETE(group->orphans, orphan);
        if (!shoal_request_test(orphan->request)) {
            DL_APPEND(group->orphans, orphan);
            return;
        }
        shoal_py_call_result result;
        PyObject *outcome = finish_operation(group, orphan, &result);
        if (outcome == nullptr) {
            PyErr_WriteUnraisable((PyObject *)request_type);
        }
        Py_XDECREF(outcome);
    }
}

void shoal_py_free_orphans(shoal_py_group *group)
{
    while (group->orphans != nullptr) {
        shoal_py_async_operation *orphan = group->orphans;
        DL_DELETE(group->orphans, orphan);
        free_operation(orphan);
    }
}

static bool start_operation(request_object *self, shoal_call_kind kind,
                            const shoal_py_arguments *arguments)
{
    self->wait_lock = PyThread_allocate_lock();
    shoal_py_async_operation *operation =
        self->wait_lock != nullptr ? PyMem_Malloc(sizeof *operation) : nullptr;
    if (operation == nullptr) {
        PyErr_NoMemory();
        return false;
    }
    shoal_error error;
    if (prepare_call(self->group, &operation->call, kind, arguments) &&
        (shoal_group_start(self->group->handle.object, &operation->call.call, &operation->request,
                           &error) == SHOAL_OK ||
         shoal_py_raise(&error, Py_None))) {
        self->operation = operation;
        return true;
    }
    free_operation(operation);
    return false;
}

PyObject *shoal_py_start_call(shoal_py_group *group, shoal_call_kind kind,
                              const shoal_py_arguments *arguments)
{
    reap_orphans(group);
    PyObject *self = PyType_GenericAlloc(request_type, 0);
    if (self == nullptr) {
        return nullptr;
    }
    ((request_object *)self)->group = (shoal_py_group *)Py_NewRef((PyObject *)group);
    if (!start_operation((request_object *)self, kind, arguments)) {
        Py_CLEAR(self);
    }
    return self;
}

static bool has_result(const request_object *self)
{
    return self->outcome != nullptr || self->exception != nullptr;
}

static void wait_and_store_result(request_object *self)
{
    shoal_py_async_operation *operation = self->operation;
    self->operation = nullptr;
    PyThread_acquire_lock(self->wait_lock, WAIT_LOCK);
    shoal_py_call_result result;
    self->result = &result;
    self->outcome = finish_operation(self->group, operation, &result);
    self->result = nullptr;
    self->exception = PyErr_GetRaisedException();
    PyThread_release_lock(self->wait_lock);
}

/* Blocks until the thread that is in shoal_request_wait() has stored the result. */
static bool wait_for_stored_result(request_object *self)
{
    constexpr int SIGNAL_CHECK_INTERVAL_US = 50000;
    while (!has_result(self)) {
        PyThreadState *thread = PyEval_SaveThread();
        if (PyThread_acquire_lock_timed(self->wait_lock, SIGNAL_CHECK_INTERVAL_US, true) ==
            PY_LOCK_ACQUIRED) {
            PyThread_release_lock(self->wait_lock);
        }
        PyEval_RestoreThread(thread);
        if (PyErr_CheckSignals() < 0) {
            return false;
        }
    }
    return true;
}

static PyObject *request_wait(request_object *self, PyObject *)
{
    shoal_py_handle *handle = &self->group->handle;
    if (!has_result(self)) {
        if (!shoal_py_finish_interrupted_call()) {
            return nullptr;
        }
        if (self->result != nullptr && self->result->wait.thread == PyThreadState_Get() &&
            self->result->wait.interruption != nullptr) {
            /* This is a signal handler, and the wait() that it interrupted stores the result. */
            return shoal_py_convert_result(self->result);
        }
        if (!shoal_py_handle_acquire(handle)) {
            return nullptr;
        }
        if (self->operation != nullptr) {
            wait_and_store_result(self);
        }
        shoal_py_handle_release(handle);
    }
    if (!wait_for_stored_result(self)) {
        return nullptr;
    }
    if (self->outcome == nullptr) {
        PyErr_SetObject((PyObject *)Py_TYPE(self->exception), self->exception);
    }
    return Py_XNewRef(self->outcome);
}

static PyObject *request_done(request_object *self, PyObject *)
{
    return PyBool_FromLong(
        has_result(self) || self->group->handle.closing ||
        (self->operation != nullptr && shoal_request_test(self->operation->request)));
}

static void request_dealloc(request_object *self)
{
    shoal_py_group *group = self->group;
    if (self->operation != nullptr) {
        DL_APPEND(group->orphans, self->operation);
    }
    if (self->wait_lock != nullptr) {
        PyThread_free_lock(self->wait_lock);
    }
    Py_XDECREF(self->outcome);
    Py_XDECREF(self->exception);
    Py_DECREF((PyObject *)group);
    shoal_py_free(&self->base);
}

bool shoal_py_request_init_module(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"wait", SHOAL_PY_METHOD(request_wait), METH_NOARGS,
         "Blocks until the call ends, and returns its Outcome or raises its error. Repeatable."},
        {"done", SHOAL_PY_METHOD(request_done), METH_NOARGS,
         "Returns whether wait() would return without blocking."},
        {},
    };
    PyType_Slot slots[] = {{Py_tp_doc, "A nonblocking call, returned by Group.start."},
                           {Py_tp_methods, methods},
                           {Py_tp_dealloc, request_dealloc},
                           {}};
    PyType_Spec spec = {"shoal.Request", sizeof(request_object), 0,
                        Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return shoal_py_add_type(module, &spec, nullptr, &request_type);
}
