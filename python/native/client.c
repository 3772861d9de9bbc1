/* The native base class of shoal.Client, and the native side of shoal.Variable. _client.py
 * normalizes the arguments. */
#include "client.h"

#include <string.h>

#include "module.h"

typedef struct variable_object {
    PyObject base;
    shoal_py_handle *client;
    shoal_remote_variable *variable; /* Owned by `client`. */
} variable_object;

/* Owns an array that the library returned, and exports it through the buffer protocol. */
typedef struct result_object {
    PyObject base;
    shoal_array *array;
} result_object;

static PyTypeObject *variable_type;
static PyTypeObject *result_type;

/* ---- Arguments ---- */

int shoal_py_parse_shape(PyObject *tuple, void *address)
{
    shoal_py_shape *out = address;
    Py_ssize_t rank = PyTuple_Size(tuple);
    if (rank > SHOAL_PY_RANK_MAX) {
        return shoal_py_fail(SHOAL_INVALID_ARGUMENT,
                             "a shape has %zd dimensions, but the limit is %d", rank,
                             SHOAL_PY_RANK_MAX);
    }
    for (Py_ssize_t i = 0; i < rank; i++) {
        out->dims[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
    }
    out->rank = (uint32_t)rank;
    return PyErr_Occurred() == nullptr;
}

bool shoal_py_borrow_numeric(PyObject *object, const char *name, bool writable,
                             shoal_py_memory *out)
{
    if (object == Py_None) {
        return true;
    }
    return shoal_py_borrow(object, name, writable, out) &&
           (!out->is_opaque ||
            shoal_py_fail(SHOAL_INVALID_ARGUMENT, "%s has an unsupported dtype", name));
}

bool shoal_py_parse_optimizer(PyObject *tuple, shoal_optimizer *out)
{
    return tuple == Py_None ||
           PyArg_ParseTuple(tuple, "iddddd:optimizer", &out->kind, &out->learning_rate,
                            &out->epsilon, &out->initial_accumulator, &out->beta1, &out->beta2);
}

/* ---- Variables ---- */

shoal_remote_variable *shoal_py_unwrap_variable(const shoal_py_handle *client, PyObject *object)
{
    if (!Py_IS_TYPE(object, variable_type) || ((variable_object *)object)->client != client) {
        shoal_py_fail(SHOAL_INVALID_ARGUMENT, "the variable belongs to another client");
        return nullptr;
    }
    return ((variable_object *)object)->variable;
}

static shoal_code send_update(shoal_remote_variable *variable, bool is_assignment,
                              const shoal_optimizer *optimizer, const shoal_py_memory *ids,
                              const shoal_array *value, shoal_error *error)
{
    if (ids->view.obj != nullptr) {
        return optimizer != nullptr
                   ? shoal_client_step_rows(variable, optimizer, ids->view.buf, ids->count, value,
                                            error)
                   : shoal_client_scatter_add(variable, ids->view.buf, ids->count, value, error);
    }
    return optimizer != nullptr ? shoal_client_step(variable, optimizer, value, error)
           : is_assignment      ? shoal_client_assign(variable, value, error)
                                : shoal_client_add(variable, value, error);
}

static PyObject *variable_update(variable_object *self, PyObject *arguments)
{
    PyObject *ids_object;
    PyObject *value_object;
    PyObject *optimizer_tuple = Py_None;
    shoal_py_shape dims;
    int is_assignment = false;
    shoal_optimizer optimizer;
    if (!PyArg_ParseTuple(arguments, "OOO&|pO", &ids_object, &value_object, shoal_py_parse_shape,
                          &dims, &is_assignment, &optimizer_tuple) ||
        !shoal_py_parse_optimizer(optimizer_tuple, &optimizer) ||
        !shoal_py_handle_acquire(self->client)) {
        return nullptr;
    }
    shoal_py_memory ids = {};
    shoal_py_memory value = {};
    bool succeeded = shoal_py_borrow_numeric(ids_object, "ids", false, &ids) &&
                     shoal_py_borrow_numeric(value_object, "the update", false, &value);
    if (succeeded) {
        shoal_array array = shoal_py_make_array(&value, &dims);
        shoal_py_wait wait;
        shoal_py_wait_begin(&wait, self->client);
        succeeded =
            shoal_py_wait_end(&wait, send_update(self->variable, is_assignment,
                                                 optimizer_tuple != Py_None ? &optimizer : nullptr,
                                                 &ids, &array, &wait.error));
    }
    shoal_py_memory_release(&value);
    shoal_py_memory_release(&ids);
    shoal_py_handle_release(self->client);
    return succeeded ? Py_NewRef(Py_None) : nullptr;
}

static shoal_code fetch_value(shoal_remote_variable *variable, const shoal_py_memory *ids,
                              const shoal_py_memory *destination, shoal_array **out,
                              shoal_error *error)
{
    bool by_rows = ids->view.obj != nullptr;
    if (destination->view.obj == nullptr) {
        return by_rows ? shoal_client_gather(variable, ids->view.buf, ids->count, out, error)
                       : shoal_client_read(variable, out, error);
    }
    size_t size_bytes = (size_t)destination->view.len;
    return by_rows ? shoal_client_gather_into(variable, ids->view.buf, ids->count,
                                              destination->view.buf, size_bytes, error)
                   : shoal_client_read_into(variable, destination->view.buf, size_bytes, error);
}

static bool check_destination_dtype(const variable_object *self, const shoal_py_memory *destination)
{
    shoal_dtype dtype = shoal_remote_variable_layout(self->variable)->dtype;
    return destination->view.obj == nullptr || destination->dtype == dtype ||
           shoal_py_fail(SHOAL_INVALID_ARGUMENT, "out has dtype %s, but the variable has %s",
                         shoal_dtype_name(destination->dtype), shoal_dtype_name(dtype));
}

static PyObject *variable_fetch(variable_object *self, PyObject *arguments)
{
    PyObject *ids_object;
    PyObject *out_object;
    if (!PyArg_ParseTuple(arguments, "OO", &ids_object, &out_object) ||
        !shoal_py_handle_acquire(self->client)) {
        return nullptr;
    }
    shoal_py_memory ids = {};
    shoal_py_memory destination = {};
    result_object *result = (result_object *)shoal_py_result_new(nullptr);
    bool succeeded = result != nullptr && shoal_py_borrow_numeric(ids_object, "ids", false, &ids) &&
                     shoal_py_borrow_numeric(out_object, "out", true, &destination) &&
                     check_destination_dtype(self, &destination);
    if (succeeded) {
        shoal_py_wait wait;
        shoal_py_wait_begin(&wait, self->client);
        succeeded = shoal_py_wait_end(
            &wait, fetch_value(self->variable, &ids, &destination, &result->array, &wait.error));
    }
    shoal_py_memory_release(&destination);
    shoal_py_memory_release(&ids);
    shoal_py_handle_release(self->client);
    if (!succeeded) {
        Py_CLEAR(result);
    }
    return (PyObject *)result;
}

static void variable_dealloc(variable_object *self)
{
    Py_DECREF(&self->client->base);
    shoal_py_free(&self->base);
}

PyObject *shoal_py_result_new(shoal_array *array)
{
    result_object *result = (result_object *)PyType_GenericAlloc(result_type, 0);
    if (result == nullptr) {
        shoal_array_free(array);
        return nullptr;
    }
    result->array = array;
    return &result->base;
}

static int result_get_buffer(result_object *self, Py_buffer *view, int flags)
{
    const shoal_array *array = self->array != nullptr ? self->array : &(shoal_array){};
    return PyBuffer_FillInfo(view, &self->base, (void *)array->data, (Py_ssize_t)array->size_bytes,
                             false, flags);
}

static void result_dealloc(result_object *self)
{
    shoal_array_free(self->array);
    shoal_py_free(&self->base);
}

/* ---- The client ---- */

static shoal_code close_client(void *client, shoal_error *error)
{
    return shoal_client_close(client, error);
}

static shoal_code flush_client(void *client, shoal_error *error)
{
    return shoal_client_flush(client, error);
}

static shoal_code reset_client(void *client, shoal_error *error)
{
    return shoal_client_reset(client, error);
}

/* `target` is None, a string, or a tuple of strings. */
static shoal_client *open_client(PyObject *target, const shoal_client_options *options)
{
    bool is_list = PyTuple_Check(target);
    Py_ssize_t count = is_list ? PyTuple_Size(target) : target != Py_None;
    const char **addresses = (const char **)PyMem_Calloc((size_t)count + 1, sizeof *addresses);
    if (addresses == nullptr) {
        PyErr_NoMemory();
        return nullptr;
    }
    bool is_valid = true;
    for (Py_ssize_t i = 0; is_valid && i < count; i++) {
        is_valid =
            PyArg_Parse(is_list ? PyTuple_GetItem(target, i) : target, "s:Client", &addresses[i]);
    }
    shoal_client *client = nullptr;
    if (is_valid) {
        shoal_py_wait wait;
        shoal_py_wait_begin(&wait, nullptr);
        shoal_py_wait_end(&wait,
                          is_list ? shoal_client_open_cluster(addresses, (size_t)count, options,
                                                              &client, &wait.error)
                                  : shoal_client_open(addresses[0], options, &client, &wait.error));
    }
    PyMem_Free((void *)addresses);
    return client;
}

static PyObject *client_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static const shoal_py_handle_methods methods = {.type_name = "client", .close = close_client};
    static char *names[] = {"target", "connect_timeout", "timeout", nullptr};
    PyObject *target = Py_None;
    shoal_client_options options = {.interrupt = shoal_py_interrupt};
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|O$O&O&:Client", names, &target,
                                     shoal_py_parse_timeout, &options.connect_timeout_ms,
                                     shoal_py_parse_timeout, &options.timeout_ms)) {
        return nullptr;
    }
    PyObject *targets = PyList_Check(target) ? PyList_AsTuple(target) : Py_NewRef(target);
    shoal_client *client = targets != nullptr ? open_client(targets, &options) : nullptr;
    Py_XDECREF(targets);
    return client != nullptr ? (PyObject *)shoal_py_handle_new(type, &methods, client) : nullptr;
}

static PyObject *client_get_shard_count(shoal_py_handle *self, void *)
{
    if (!shoal_py_handle_acquire(self)) {
        return nullptr;
    }
    uint32_t shard_count = shoal_client_shard_count(self->object);
    shoal_py_handle_release(self);
    return PyLong_FromUnsignedLong(shard_count);
}

static PyObject *use_checkpoint(shoal_py_handle *self, PyObject *directory,
                                shoal_code (*action)(shoal_client *, const char *, shoal_error *))
{
    PyObject *path;
    if (!PyUnicode_FSConverter(directory, (void *)&path)) {
        return nullptr;
    }
    bool succeeded = shoal_py_handle_acquire(self);
    if (succeeded) {
        const char *text = PyBytes_AsString(path);
        shoal_py_wait wait;
        shoal_py_wait_begin(&wait, self);
        succeeded = shoal_py_wait_end(&wait, action(self->object, text, &wait.error));
        shoal_py_handle_release(self);
    }
    Py_DECREF(path);
    return succeeded ? Py_NewRef(Py_None) : nullptr;
}

static PyObject *client_save(shoal_py_handle *self, PyObject *directory)
{
    return use_checkpoint(self, directory, shoal_client_save);
}

static PyObject *client_restore(shoal_py_handle *self, PyObject *directory)
{
    return use_checkpoint(self, directory, shoal_client_restore);
}

static PyObject *client_flush(shoal_py_handle *self, PyObject *)
{
    return shoal_py_handle_invoke(self, flush_client);
}

static PyObject *client_reset(shoal_py_handle *self, PyObject *)
{
    return shoal_py_handle_invoke(self, reset_client);
}

static PyObject *client_get_variable(shoal_py_handle *self, PyObject *arguments)
{
    const char *name;
    PyObject *initial_object; /* None for zeros of `dtype`. */
    int dtype = 0;
    bool created = false;
    shoal_py_shape dims;
    if (!PyArg_ParseTuple(arguments, "sOO&|i", &name, &initial_object, shoal_py_parse_shape, &dims,
                          &dtype) ||
        !shoal_py_handle_acquire(self)) {
        return nullptr;
    }
    shoal_py_memory initial = {};
    variable_object *wrapper = (variable_object *)PyType_GenericAlloc(variable_type, 0);
    bool succeeded = wrapper != nullptr;
    if (succeeded) {
        wrapper->client = (shoal_py_handle *)Py_NewRef(&self->base);
        succeeded = shoal_py_borrow_numeric(initial_object, "the initial value", false, &initial);
    }
    if (succeeded) {
        shoal_array array = shoal_py_make_array(&initial, &dims);
        if (initial_object == Py_None) {
            array.dtype = (shoal_dtype)dtype;
        }
        shoal_py_wait wait;
        shoal_py_wait_begin(&wait, self);
        succeeded = shoal_py_wait_end(
            &wait, shoal_client_find_or_create_variable(self->object, name, &array,
                                                        &wrapper->variable, &created, &wait.error));
    }
    shoal_py_memory_release(&initial);
    uint32_t shard_count = succeeded ? shoal_remote_variable_shard_count(wrapper->variable) : 0;
    shoal_py_handle_release(self);
    if (!succeeded) {
        Py_XDECREF((PyObject *)wrapper);
        return nullptr;
    }
    return Py_BuildValue("NOI", wrapper, created ? Py_True : Py_False, shard_count);
}

static PyObject *get_dtype_number(PyObject *, PyObject *text)
{
    const char *name = PyUnicode_AsUTF8AndSize(text, nullptr);
    if (name == nullptr) {
        return nullptr;
    }
    bool is_string = strcmp(name, shoal_dtype_name(SHOAL_STRING)) == 0;
    shoal_dtype dtype = is_string ? SHOAL_STRING : shoal_py_find_dtype(name);
    return dtype != 0 ? PyLong_FromLong(dtype)
                      : PyErr_Format(PyExc_TypeError, "%s is not a supported type", name);
}

bool shoal_py_client_init_module(PyObject *module)
{
    static PyMethodDef functions[] = {{"get_dtype_number", get_dtype_number, METH_O, nullptr}, {}};
    static PyMethodDef client_methods[] = {
        {"flush", SHOAL_PY_METHOD(client_flush), METH_NOARGS,
         "Waits until the server has applied every queued update."},
        {"reset", SHOAL_PY_METHOD(client_reset), METH_NOARGS,
         "Accepts the loss of a restarted server's variables, which ends DATA_LOSS."},
        {"_save", SHOAL_PY_METHOD(client_save), METH_O, nullptr},
        {"_restore", SHOAL_PY_METHOD(client_restore), METH_O, nullptr},
        {"_get_table", SHOAL_PY_METHOD(shoal_py_get_table), METH_VARARGS, nullptr},
        {"_run", SHOAL_PY_METHOD(shoal_py_run_operation), METH_VARARGS, nullptr},
        {"_get_variable", SHOAL_PY_METHOD(client_get_variable), METH_VARARGS, nullptr},
        {},
    };
    static PyMethodDef variable_methods[] = {
        {"update", SHOAL_PY_METHOD(variable_update), METH_VARARGS, nullptr},
        {"fetch", SHOAL_PY_METHOD(variable_fetch), METH_VARARGS, nullptr},
        {},
    };
    static PyGetSetDef client_properties[] = {
        {"shard_count", (getter)client_get_shard_count, nullptr, "The number of servers.", nullptr},
        {}};
    PyType_Slot client_slots[] = {{Py_tp_new, client_new},
                                  {Py_tp_getset, client_properties},
                                  {Py_tp_methods, client_methods},
                                  {}};
    PyType_Slot variable_slots[] = {
        {Py_tp_dealloc, variable_dealloc}, {Py_tp_methods, variable_methods}, {}};
    PyType_Slot result_slots[] = {
        {Py_tp_dealloc, result_dealloc}, {Py_bf_getbuffer, result_get_buffer}, {}};
    PyType_Spec client = {"shoal._native.Client", sizeof(shoal_py_handle), 0, Py_TPFLAGS_BASETYPE,
                          client_slots};
    PyType_Spec variable = {"shoal._native.Variable", sizeof(variable_object), 0,
                            Py_TPFLAGS_DISALLOW_INSTANTIATION, variable_slots};
    PyType_Spec result = {"shoal._native.Result", sizeof(result_object), 0,
                          Py_TPFLAGS_DISALLOW_INSTANTIATION, result_slots};
    return PyModule_AddFunctions(module, functions) == 0 && shoal_py_table_init_module(module) &&
           shoal_py_add_type(module, &client, shoal_py_handle_type, nullptr) &&
           shoal_py_add_type(module, &variable, nullptr, &variable_type) &&
           shoal_py_add_type(module, &result, nullptr, &result_type);
}
