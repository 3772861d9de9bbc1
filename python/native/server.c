/* The native base class of shoal.Server. _server.py normalizes the arguments. */
#include "handle.h"
#include "module.h"

static shoal_code close_server(void *server, shoal_error *)
{
    shoal_server_free(server);
    return SHOAL_OK;
}

/* Returns the contents of a tuple of bytes objects as C strings, which the tuple keeps alive. Free
 * the array with PyMem_Free(). */
static const char **get_c_strings(PyObject *tuple, size_t *count)
{
    *count = (size_t)PyTuple_Size(tuple);
    const char **strings = PyMem_Calloc(*count, sizeof *strings);
    if (strings == nullptr) {
        PyErr_NoMemory();
        return nullptr;
    }
    for (size_t i = 0; i < *count; i++) {
        PyObject *item = PyTuple_GetItem(tuple, (Py_ssize_t)i);
        if (PyBytes_AsStringAndSize(item, (char **)&strings[i], nullptr) < 0) {
            PyMem_Free(strings);
            return nullptr;
        }
    }
    return strings;
}

/* A serialized ServerDef or, if `is_json`, a JSON cluster spec and a task in it. */
typedef struct server_definition {
    const char *text;
    Py_ssize_t size_bytes;
    int is_json;
    const char *job_name;
    int task_index;
} server_definition;

static shoal_code create_server(const server_definition *definition, const char *engine,
                                shoal_server_options *options, shoal_server **out,
                                shoal_error *error)
{
    shoal_code code = shoal_engine_parse(engine, &options->engine, error);
    if (code != SHOAL_OK) {
        return code;
    }
    return definition->is_json
               ? shoal_server_new_from_json(definition->text, definition->job_name,
                                            definition->task_index, options, out, error)
               : shoal_server_new(definition->text, (size_t)definition->size_bytes, options, out,
                                  error);
}

/* Frees `*server` and sets it to nullptr on failure. */
static shoal_code allow_users(shoal_server **server, const char *const *users, size_t user_count,
                              shoal_error *error)
{
    for (size_t i = 0; i < user_count; i++) {
        shoal_code code = shoal_server_allow_user(*server, users[i], error);
        if (code != SHOAL_OK) {
            shoal_server_free(*server);
            *server = nullptr;
            return code;
        }
    }
    return SHOAL_OK;
}

static PyObject *server_new(PyTypeObject *type, PyObject *arguments, PyObject *)
{
    static const shoal_py_handle_methods methods = {.type_name = "server", .close = close_server};
    server_definition definition;
    const char *engine;
    PyObject *allow;
    PyObject *allow_dirs;
    PyObject *user_tuple;
    shoal_server_options options = {};
    if (!PyArg_ParseTuple(arguments, "s#pziszO!O!O!:Server", &definition.text,
                          &definition.size_bytes, &definition.is_json, &definition.job_name,
                          &definition.task_index, &engine, &options.libtensorflow, &PyTuple_Type,
                          &allow, &PyTuple_Type, &allow_dirs, &PyTuple_Type, &user_tuple)) {
        return nullptr;
    }
    options.allow = get_c_strings(allow, &options.allow_count);
    options.allow_dirs =
        options.allow ? get_c_strings(allow_dirs, &options.allow_dir_count) : nullptr;
    size_t user_count = 0;
    const char **users = options.allow_dirs ? get_c_strings(user_tuple, &user_count) : nullptr;
    shoal_server *server = nullptr;
    if (users != nullptr) {
        shoal_py_wait wait;
        shoal_py_wait_begin(&wait, nullptr);
        shoal_code code = create_server(&definition, engine, &options, &server, &wait.error);
        if (code == SHOAL_OK) {
            code = allow_users(&server, users, user_count, &wait.error);
        }
        shoal_py_wait_end(&wait, code);
    }
    PyMem_Free((void *)users);
    PyMem_Free((void *)options.allow);
    PyMem_Free((void *)options.allow_dirs);
    return server != nullptr ? (PyObject *)shoal_py_handle_new(type, &methods, server) : nullptr;
}

static shoal_code start_server(void *server, shoal_error *error)
{
    return shoal_server_start(server, error);
}

static shoal_code stop_server(void *server, shoal_error *error)
{
    return shoal_server_stop(server, error);
}

static shoal_code join_server(void *server, shoal_error *error)
{
    return shoal_server_join(server, &shoal_py_interrupt, error);
}

static PyObject *server_start(shoal_py_handle *self, PyObject *)
{
    return shoal_py_handle_invoke(self, start_server);
}

/* A closed server is already stopped, so stop() and join() succeed on it. */
static PyObject *server_stop(shoal_py_handle *self, PyObject *)
{
    return self->closing ? Py_NewRef(Py_None) : shoal_py_handle_invoke(self, stop_server);
}

static PyObject *server_join(shoal_py_handle *self, PyObject *)
{
    PyObject *result = shoal_py_handle_invoke(self, join_server);
    /* close() may interrupt the wait before the wait observes the stop. */
    if (result == nullptr && self->closing && PyErr_ExceptionMatches(shoal_py_error_class)) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    return result;
}

/* Stopping first releases the port at once, and lets other threads return from join(). */
static PyObject *server_close(shoal_py_handle *self, PyObject *)
{
    PyObject *stopped = server_stop(self, nullptr);
    shoal_py_handle_finalize(self);
    return stopped;
}

static const char *get_engine(const void *server)
{
    return shoal_engine_name(shoal_server_engine(server));
}

static const char *get_target(const void *server)
{
    return shoal_server_target(server);
}

bool shoal_py_server_init_module(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"start", SHOAL_PY_METHOD(server_start), METH_NOARGS,
         "Starts serving. A stopped server starts again with no variables."},
        {"stop", SHOAL_PY_METHOD(server_stop), METH_NOARGS,
         "Cancels the calls in flight, releases the port and frees the variables."},
        {"join", SHOAL_PY_METHOD(server_join), METH_NOARGS, "Waits until the server has stopped."},
        {"close", SHOAL_PY_METHOD(server_close), METH_NOARGS, "Stops the server permanently."},
        {},
    };
    static PyGetSetDef properties[] = {
        {"target", shoal_py_handle_get_string, nullptr, "'grpc://HOST:PORT'.", get_target},
        {"engine", shoal_py_handle_get_string, nullptr, "'native' or 'tensorflow'.", get_engine},
        {},
    };
    PyType_Slot slots[] = {
        {Py_tp_new, server_new}, {Py_tp_methods, methods}, {Py_tp_getset, properties}, {}};
    PyType_Spec spec = {"shoal._native.Server", sizeof(shoal_py_handle), 0, Py_TPFLAGS_BASETYPE,
                        slots};
    return shoal_py_add_type(module, &spec, shoal_py_handle_type, nullptr);
}
