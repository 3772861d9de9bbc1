/* The native side of shoal.EmbeddingTable. _embedding_table.py normalizes the arguments. */
#include "client.h"
#include "module.h"

typedef struct table_object {
    PyObject base;
    shoal_py_handle *client;
    shoal_embedding_table *table; /* Owned by `client`. */
} table_object;

/* Mirrors _Access. */
typedef enum table_access {
    GATHER,
    LOOKUP,
    ASSIGN,
    SCATTER_ADD,
    STEP,
} table_access;

static PyTypeObject *table_type;

static shoal_code access_rows(shoal_embedding_table *table, table_access access,
                              const shoal_optimizer *optimizer, const shoal_py_memory *ids,
                              const shoal_array *rows, shoal_error *error)
{
    switch (access) {
    case GATHER:
        return shoal_embedding_table_gather(table, ids->view.buf, ids->count, (void *)rows->data,
                                            rows->size_bytes, error);
    case LOOKUP:
        return shoal_embedding_table_lookup(table, ids->view.buf, ids->count, (void *)rows->data,
                                            rows->size_bytes, error);
    case ASSIGN:
        return shoal_embedding_table_assign(table, ids->view.buf, ids->count, rows, error);
    case SCATTER_ADD:
        return shoal_embedding_table_scatter_add(table, ids->view.buf, ids->count, rows, error);
    default:
        return shoal_embedding_table_step(table, optimizer, ids->view.buf, ids->count, rows, error);
    }
}

static bool check_destination_dtype(const table_object *self, const shoal_py_memory *destination)
{
    shoal_dtype dtype = shoal_embedding_table_get_options(self->table)->dtype;
    return destination->dtype == dtype ||
           shoal_py_fail(SHOAL_INVALID_ARGUMENT, "out has dtype %s, but the table has %s",
                         shoal_dtype_name(destination->dtype), shoal_dtype_name(dtype));
}

static PyObject *table_access_rows(table_object *self, PyObject *arguments)
{
    int access;
    PyObject *ids_object;
    PyObject *rows_object;
    PyObject *optimizer_tuple = Py_None;
    shoal_py_shape dims;
    shoal_optimizer optimizer = {};
    if (!PyArg_ParseTuple(arguments, "iOOO&|O", &access, &ids_object, &rows_object,
                          shoal_py_parse_shape, &dims, &optimizer_tuple) ||
        !shoal_py_parse_optimizer(optimizer_tuple, &optimizer) ||
        !shoal_py_handle_acquire(self->client)) {
        return nullptr;
    }
    bool is_read = access == GATHER || access == LOOKUP;
    shoal_py_memory ids = {};
    shoal_py_memory rows = {};
    bool succeeded =
        shoal_py_borrow_numeric(ids_object, "ids", false, &ids) &&
        shoal_py_borrow_numeric(rows_object, is_read ? "out" : "the update", is_read, &rows) &&
        (!is_read || check_destination_dtype(self, &rows));
    if (succeeded) {
        shoal_array array = shoal_py_make_array(&rows, &dims);
        shoal_py_wait wait;
        shoal_py_wait_begin(&wait, self->client);
        succeeded = shoal_py_wait_end(&wait, access_rows(self->table, (table_access)access,
                                                         &optimizer, &ids, &array, &wait.error));
    }
    shoal_py_memory_release(&rows);
    shoal_py_memory_release(&ids);
    shoal_py_handle_release(self->client);
    return succeeded ? Py_NewRef(Py_None) : nullptr;
}

static PyObject *table_count_rows(table_object *self, PyObject *)
{
    if (!shoal_py_handle_acquire(self->client)) {
        return nullptr;
    }
    uint64_t row_count = 0;
    shoal_py_wait wait;
    shoal_py_wait_begin(&wait, self->client);
    bool succeeded = shoal_py_wait_end(
        &wait, shoal_embedding_table_count_rows(self->table, &row_count, &wait.error));
    shoal_py_handle_release(self->client);
    return succeeded ? PyLong_FromUnsignedLongLong(row_count) : nullptr;
}

static void table_dealloc(table_object *self)
{
    Py_DECREF(&self->client->base);
    shoal_py_free(&self->base);
}

PyObject *shoal_py_get_table(shoal_py_handle *client, PyObject *arguments)
{
    const char *name;
    unsigned long long seed;
    shoal_embedding_table_options options = {.struct_size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "sIi(iddK)II", &name, &options.dimension, &options.dtype,
                          &options.initializer, &options.offset, &options.scale, &seed,
                          &options.admit_after, &options.expire_after) ||
        !shoal_py_handle_acquire(client)) {
        return nullptr;
    }
    options.seed = seed;
    shoal_embedding_table *table = nullptr;
    bool created = false;
    shoal_py_wait wait;
    shoal_py_wait_begin(&wait, client);
    bool succeeded =
        shoal_py_wait_end(&wait, shoal_client_embedding_table(client->object, name, &options,
                                                              &table, &created, &wait.error));
    const char *dtype =
        succeeded ? shoal_dtype_name(shoal_embedding_table_get_options(table)->dtype) : nullptr;
    shoal_py_handle_release(client);
    table_object *wrapper =
        succeeded ? (table_object *)PyType_GenericAlloc(table_type, 0) : nullptr;
    if (wrapper == nullptr) {
        return nullptr;
    }
    wrapper->client = (shoal_py_handle *)Py_NewRef(&client->base);
    wrapper->table = table;
    return Py_BuildValue("NOs", wrapper, created ? Py_True : Py_False, dtype);
}

bool shoal_py_table_init_module(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"access_rows", SHOAL_PY_METHOD(table_access_rows), METH_VARARGS, nullptr},
        {"count_rows", SHOAL_PY_METHOD(table_count_rows), METH_NOARGS, nullptr},
        {},
    };
    PyType_Slot slots[] = {{Py_tp_dealloc, table_dealloc}, {Py_tp_methods, methods}, {}};
    PyType_Spec spec = {"shoal._native.EmbeddingTable", sizeof(table_object), 0,
                        Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return shoal_py_add_type(module, &spec, nullptr, &table_type);
}
