/* Implements Client._run. _operation.py passes each array as (elements, shape), where `elements` is
 * a buffer, a tensor or a tuple of bytes. The argument tuple keeps them alive during the call. */
#include "client.h"

#include <stdlib.h>
#include <string.h>

/* Returns zeroed memory that is owned by the list `arena`. */
static void *allocate_in_arena(PyObject *arena, Py_ssize_t count, size_t item_bytes)
{
    size_t size_bytes = (size_t)(count + 1) * item_bytes;
    PyObject *block = PyByteArray_FromStringAndSize(nullptr, (Py_ssize_t)size_bytes);
    bool is_appended = block != nullptr && PyList_Append(arena, block) == 0;
    void *memory = is_appended ? memset(PyByteArray_AsString(block), 0, size_bytes) : nullptr;
    Py_XDECREF(block);
    return memory;
}

static bool parse_strings(PyObject *arena, PyObject *tuple, const shoal_py_shape *shape,
                          shoal_array *out)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    shoal_blob *blobs = allocate_in_arena(arena, count, sizeof *blobs);
    for (Py_ssize_t i = 0; blobs != nullptr && i < count; i++) {
        char *text;
        Py_ssize_t size_bytes;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(tuple, i), &text, &size_bytes) < 0) {
            return false;
        }
        blobs[i] = (shoal_blob){text, (size_t)size_bytes};
    }
    *out =
        (shoal_array){SHOAL_STRING, shape->rank, shape->dims, blobs, (size_t)count * sizeof *blobs};
    return blobs != nullptr;
}

static bool parse_array(PyObject *arena, PyObject *pair, shoal_array *out)
{
    PyObject *elements;
    shoal_py_shape *shape = allocate_in_arena(arena, 1, sizeof *shape);
    if (shape == nullptr ||
        !PyArg_ParseTuple(pair, "OO&", &elements, shoal_py_parse_shape, shape)) {
        return false;
    }
    if (PyTuple_Check(elements)) {
        return parse_strings(arena, elements, shape, out);
    }
    shoal_py_memory memory = {};
    bool succeeded = shoal_py_borrow_numeric(elements, "an op's argument", false, &memory);
    *out = shoal_py_make_array(&memory, shape);
    shoal_py_memory_release(&memory);
    return succeeded;
}

static bool parse_inputs(PyObject *arena, const shoal_py_handle *client, PyObject *tuple,
                         shoal_operation *operation)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    shoal_input *inputs = allocate_in_arena(arena, count, sizeof *inputs);
    bool succeeded = inputs != nullptr;
    for (Py_ssize_t i = 0; succeeded && i < count; i++) {
        PyObject *input = PyTuple_GetItem(tuple, i);
        if (PyTuple_Check(input)) {
            succeeded = parse_array(arena, input, &inputs[i].array);
        } else {
            inputs[i].variable = shoal_py_unwrap_variable(client, input);
            succeeded = inputs[i].variable != nullptr;
        }
    }
    operation->inputs = inputs;
    operation->input_count = (size_t)count;
    return succeeded;
}

/* For shapes and tensors, `pairs` has one array per value. For the other kinds, it has one array of
 * all values. */
static bool parse_attribute(PyObject *arena, PyObject *fields, shoal_attribute *out)
{
    int is_list;
    Py_ssize_t value_count;
    PyObject *pairs;
    if (!PyArg_ParseTuple(fields, "sipnO!", &out->name, &out->kind, &is_list, &value_count,
                          &PyTuple_Type, &pairs)) {
        return false;
    }
    shoal_array *arrays = allocate_in_arena(arena, PyTuple_Size(pairs), sizeof *arrays);
    if (arrays == nullptr) {
        return false;
    }
    for (Py_ssize_t i = 0; i < PyTuple_Size(pairs); i++) {
        if (!parse_array(arena, PyTuple_GetItem(pairs, i), &arrays[i])) {
            return false;
        }
    }
    bool are_arrays = out->kind == SHOAL_ATTRIBUTE_SHAPE || out->kind == SHOAL_ATTRIBUTE_TENSOR;
    out->values = are_arrays ? arrays : arrays->data;
    out->is_list = is_list;
    out->count = (size_t)value_count;
    return true;
}

static bool parse_attributes(PyObject *arena, PyObject *tuple, shoal_operation *operation)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    shoal_attribute *attributes = allocate_in_arena(arena, count, sizeof *attributes);
    bool succeeded = attributes != nullptr;
    for (Py_ssize_t i = 0; succeeded && i < count; i++) {
        succeeded = parse_attribute(arena, PyTuple_GetItem(tuple, i), &attributes[i]);
    }
    operation->attributes = attributes;
    operation->attribute_count = (size_t)count;
    return succeeded;
}

/* Steals the reference to `item`, which is nullptr if creating it failed. On failure, releases
 * `*tuple` and sets it to nullptr. */
static void set_tuple_item(PyObject **tuple, size_t index, PyObject *item)
{
    if (item == nullptr || PyTuple_SetItem(*tuple, (Py_ssize_t)index, item) < 0) {
        Py_CLEAR(*tuple);
    }
}

/* Converts a string array to a tuple of bytes, and frees `array`. */
static PyObject *convert_strings(shoal_array *array)
{
    const shoal_blob *blobs = array->data;
    size_t count = array->size_bytes / sizeof *blobs;
    PyObject *strings = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; strings != nullptr && i < count; i++) {
        set_tuple_item(&strings, i,
                       PyBytes_FromStringAndSize(blobs[i].data, (Py_ssize_t)blobs[i].size_bytes));
    }
    shoal_array_free(array);
    return strings;
}

/* Returns (elements, shape, dtype name). Takes ownership of `array`. */
static PyObject *convert_output(shoal_array *array)
{
    PyObject *shape = PyTuple_New(array->rank);
    for (uint32_t i = 0; shape != nullptr && i < array->rank; i++) {
        set_tuple_item(&shape, i, PyLong_FromLongLong(array->dims[i]));
    }
    shoal_dtype dtype = array->dtype;
    PyObject *elements = (dtype == SHOAL_STRING ? convert_strings : shoal_py_result_new)(array);
    return Py_BuildValue("NNs", elements, shape, shoal_dtype_name(dtype));
}

static PyObject *run_operation(shoal_py_handle *client, const shoal_operation *operation)
{
    shoal_array **arrays = nullptr;
    size_t count = 0;
    shoal_py_wait wait;
    shoal_py_wait_begin(&wait, client);
    shoal_code code = shoal_client_run(client->object, operation, &arrays, &count, &wait.error);
    PyObject *outputs = shoal_py_wait_end(&wait, code) ? PyTuple_New((Py_ssize_t)count) : nullptr;
    for (size_t i = 0; i < count; i++) {
        if (outputs != nullptr) {
            set_tuple_item(&outputs, i, convert_output(arrays[i]));
        } else {
            shoal_array_free(arrays[i]);
        }
    }
    free((void *)arrays);
    return outputs;
}

PyObject *shoal_py_run_operation(shoal_py_handle *client, PyObject *arguments)
{
    shoal_operation operation = {};
    PyObject *inputs;
    PyObject *attributes;
    if (!PyArg_ParseTuple(arguments, "sO!O!:run", &operation.name, &PyTuple_Type, &inputs,
                          &PyTuple_Type, &attributes) ||
        !shoal_py_handle_acquire(client)) {
        return nullptr;
    }
    PyObject *arena = PyList_New(0);
    bool is_valid = arena != nullptr && parse_inputs(arena, client, inputs, &operation) &&
                    parse_attributes(arena, attributes, &operation);
    PyObject *outputs = is_valid ? run_operation(client, &operation) : nullptr;
    Py_XDECREF(arena);
    shoal_py_handle_release(client);
    return outputs;
}
