/* shoal.Driver. */
#include "handle.h"
#include "module.h"

static shoal_code wait_for_members(void *driver, shoal_error *error)
{
    return shoal_driver_wait(driver, &shoal_py_interrupt, error);
}

/* Waits here instead of in shoal_driver_close(), so that Ctrl-C can interrupt the wait. */
static shoal_code close_driver(void *driver, shoal_error *)
{
    shoal_driver_drain(driver);
    if (wait_for_members(driver, nullptr) == SHOAL_CANCELLED) {
        shoal_driver_abort(driver);
    }
    shoal_driver_close(driver);
    return SHOAL_OK;
}

static void abort_driver(void *driver)
{
    shoal_driver_abort(driver);
}

static PyObject *driver_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static const shoal_py_handle_methods methods = {
        .type_name = "driver", .close = close_driver, .abort = abort_driver};
    static char *names[] = {"size",    "min_size",      "listen",
                            "secret",  "directory",     "heartbeat_timeout",
                            "timeout", "start_timeout", nullptr};
    shoal_driver_options options = {};
    if (!PyArg_ParseTupleAndKeywords(
            arguments, keywords, "I|$IzzzO&O&O&:Driver", names, &options.size, &options.min_size,
            &options.listen, &options.secret, &options.directory, shoal_py_parse_timeout,
            &options.heartbeat_timeout_ms, shoal_py_parse_timeout, &options.timeout_ms,
            shoal_py_parse_timeout, &options.start_timeout_ms)) {
        return nullptr;
    }
    shoal_driver *driver = nullptr;
    shoal_py_wait wait;
    shoal_py_wait_begin(&wait, nullptr);
    shoal_py_wait_end(&wait, shoal_driver_open(&options, &driver, &wait.error));
    return driver != nullptr ? (PyObject *)shoal_py_handle_new(type, &methods, driver) : nullptr;
}

static PyObject *driver_wait(shoal_py_handle *self, PyObject *)
{
    return shoal_py_handle_invoke(self, wait_for_members);
}

static PyObject *driver_abort(shoal_py_handle *self, PyObject *)
{
    if (self->object != nullptr) {
        shoal_driver_abort(self->object);
    }
    Py_RETURN_NONE;
}

static const char *get_address(const void *driver)
{
    return shoal_driver_address(driver);
}

static const char *get_secret(const void *driver)
{
    return shoal_driver_secret(driver);
}

bool shoal_py_driver_init_module(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"wait", SHOAL_PY_METHOD(driver_wait), METH_NOARGS,
         "Waits until the members have joined and left. Raises Error if the job failed."},
        {"abort", SHOAL_PY_METHOD(driver_abort), METH_NOARGS, "Ends the job at once."},
        {},
    };
    static PyGetSetDef properties[] = {
        {"address", shoal_py_handle_get_string, nullptr, "The listening address, as 'host:port'.",
         get_address},
        {"secret", shoal_py_handle_get_string, nullptr, "The secret that authenticates members.",
         get_secret},
        {},
    };
    PyType_Slot slots[] = {
        {Py_tp_doc, "A driver for a program that starts its own tasks. close() waits until all "
                    "members have left."},
        {Py_tp_new, driver_new},
        {Py_tp_methods, methods},
        {Py_tp_getset, properties},
        {},
    };
    PyType_Spec spec = {"shoal.Driver", sizeof(shoal_py_handle), 0, 0, slots};
    return shoal_py_add_type(module, &spec, shoal_py_handle_type, nullptr);
}
