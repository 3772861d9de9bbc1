#include "memory.h"

#include <string.h>

/* Tensors are accessed through these Python attributes, so the extension does not link PyTorch. */
enum {
    DATA_PTR,
    DTYPE,
    NBYTES,
    ITEMSIZE,
    IS_CPU,
    IS_CONTIGUOUS,
    IS_NEG,
    IS_CONJ,
    IS_QUANTIZED,
    UNTYPED_STORAGE,
    STORAGE_OFFSET,
    ATTRIBUTE_COUNT
};

static PyObject *attributes[ATTRIBUTE_COUNT];

/* A dict that caches the shoal_dtype of each torch.dtype, or 0 if it has none. */
static PyObject *tensor_dtypes;

bool shoal_py_memory_init_module(void)
{
    static const char *const names[ATTRIBUTE_COUNT] = {
        "data_ptr", "dtype",   "nbytes",       "itemsize",        "is_cpu",         "is_contiguous",
        "is_neg",   "is_conj", "is_quantized", "untyped_storage", "storage_offset",
    };
    for (int i = 0; i < ATTRIBUTE_COUNT; i++) {
        attributes[i] = PyUnicode_InternFromString(names[i]);
        if (attributes[i] == nullptr) {
            return false;
        }
    }
    tensor_dtypes = PyDict_New();
    return tensor_dtypes != nullptr;
}

shoal_dtype shoal_py_find_dtype(const char *name)
{
    for (shoal_dtype dtype = SHOAL_FLOAT32; dtype <= SHOAL_UINT64; dtype++) {
        if (shoal_dtype_size(dtype) > 0 && strcmp(name, shoal_dtype_name(dtype)) == 0) {
            return dtype;
        }
    }
    return 0;
}

static void set_dtype(shoal_py_memory *memory, shoal_dtype dtype)
{
    memory->is_opaque = dtype == 0;
    memory->dtype = dtype == 0 ? SHOAL_UINT8 : dtype;
    memory->count = (size_t)memory->view.len / shoal_dtype_size(memory->dtype);
}

static bool reject_argument(const char *name, const char *reason)
{
    return shoal_py_fail(SHOAL_INVALID_ARGUMENT, "%s %s", name, reason);
}

/* ---- Buffers ---- */

/* Returns the dtype for a `struct` module format string, or 0 if there is none. */
static shoal_dtype parse_format(const char *format, Py_ssize_t item_bytes)
{
    static const shoal_dtype signed_types[] = {
        [1] = SHOAL_INT8, [2] = SHOAL_INT16, [4] = SHOAL_INT32, [8] = SHOAL_INT64};
    static const shoal_dtype unsigned_types[] = {
        [1] = SHOAL_UINT8, [2] = SHOAL_UINT16, [4] = SHOAL_UINT32, [8] = SHOAL_UINT64};
    static const shoal_dtype float_types[] = {
        [2] = SHOAL_FLOAT16, [4] = SHOAL_FLOAT32, [8] = SHOAL_FLOAT64};

    format += strspn(format, "@=<^");
    if (format[0] == '\0' || format[1] != '\0' || item_bytes > 8) {
        return strcmp(format, "Zf") == 0   ? SHOAL_COMPLEX64
               : strcmp(format, "Zd") == 0 ? SHOAL_COMPLEX128
                                           : 0;
    }
    return strchr("fde", format[0])      ? float_types[item_bytes]
           : strchr("bhilqn", format[0]) ? signed_types[item_bytes]
           : strchr("BHILQN", format[0]) ? unsigned_types[item_bytes]
           : format[0] == '?'            ? SHOAL_BOOL
                                         : 0;
}

/* Returns why data in this format cannot be sent to another process, or nullptr if it can. */
static const char *check_format(const char *format)
{
    bool in_field_name = false;
    for (const char *cursor = format; *cursor != '\0'; cursor++) {
        in_field_name ^= *cursor == ':';
        bool is_complex = cursor[0] == 'Z' && cursor[1] != '\0' && strchr("fdg", cursor[1]);
        if (in_field_name || is_complex) {
            continue;
        }
        if (strchr(">!", *cursor)) {
            return "is byte-swapped: convert it to native byte order";
        }
        if (strchr("OP&XzZ", *cursor)) {
            return "holds objects or pointers instead of numbers";
        }
    }
    return nullptr;
}

static bool borrow_buffer(PyObject *object, const char *name, bool writable, shoal_py_memory *out)
{
    Py_buffer *view = &out->view;
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) < 0) {
        view->obj = nullptr;
        return shoal_py_reraise_invalid_argument(name);
    }
    const char *format = view->format != nullptr ? view->format : "B";
    set_dtype(out, parse_format(format, view->itemsize));
    const char *reason = writable && view->readonly ? "is read-only"
                         : !PyBuffer_IsContiguous(view, 'C')
                             ? "is not contiguous in row-major order"
                         : out->is_opaque ? check_format(format)
                                          : nullptr;
    if (reason != nullptr) {
        PyBuffer_Release(view);
        return reject_argument(name, reason);
    }
    return true;
}

/* ---- Tensors ---- */

/* Converts `value`, an int or a bool, and steals the reference. `value` is nullptr if the call that
 * produced it raised. */
static bool consume_integer(PyObject *value, size_t *out)
{
    *out = value != nullptr ? PyLong_AsSize_t(value) : (size_t)-1;
    Py_XDECREF(value);
    return *out != (size_t)-1;
}

static bool get_integer_attribute(PyObject *tensor, int attribute, size_t *out)
{
    return consume_integer(PyObject_GetAttr(tensor, attributes[attribute]), out);
}

static PyObject *call_method(PyObject *object, int method)
{
    return PyObject_VectorcallMethod(attributes[method], &object, 1, nullptr);
}

static bool call_integer_method(PyObject *tensor, int method, size_t *out)
{
    return consume_integer(call_method(tensor, method), out);
}

/* Adds `torch_dtype` to `tensor_dtypes`. Returns a borrowed reference to its shoal_dtype. */
static PyObject *cache_dtype(PyObject *torch_dtype)
{
    PyObject *text = PyObject_Str(torch_dtype);
    const char *name = text != nullptr ? PyUnicode_AsUTF8AndSize(text, nullptr) : nullptr;
    const char *dot = name != nullptr ? strchr(name, '.') : nullptr;
    PyObject *number = name != nullptr
                           ? PyLong_FromLong(dot != nullptr ? shoal_py_find_dtype(dot + 1) : 0)
                           : nullptr;
    bool stored = number != nullptr && PyDict_SetItem(tensor_dtypes, torch_dtype, number) == 0;
    Py_XDECREF(number);
    Py_XDECREF(text);
    return stored ? number : nullptr;
}

static bool get_dtype(PyObject *tensor, size_t *out)
{
    PyObject *torch_dtype = PyObject_GetAttr(tensor, attributes[DTYPE]);
    if (torch_dtype == nullptr) {
        return false;
    }
    PyObject *number = PyDict_GetItem(tensor_dtypes, torch_dtype);
    number = number != nullptr ? number : cache_dtype(torch_dtype);
    Py_DECREF(torch_dtype);
    return consume_integer(Py_XNewRef(number), out);
}

static bool reject_device(PyObject *tensor, const char *name)
{
    PyObject *device = PyObject_GetAttrString(tensor, "device");
    if (device != nullptr) {
        shoal_py_fail(SHOAL_INVALID_ARGUMENT,
                      "%s is on the device %S, but Shoal supports only CPU tensors", name, device);
        Py_DECREF(device);
    }
    return false;
}

static bool get_storage_bytes(PyObject *tensor, size_t *out)
{
    PyObject *storage = call_method(tensor, UNTYPED_STORAGE);
    bool succeeded = storage != nullptr && call_integer_method(storage, NBYTES, out);
    Py_XDECREF(storage);
    return succeeded;
}

/* Checks that the storage of a contiguous tensor holds all its elements. A storage can be resized
 * while its views keep their shapes, which is how FSDP frees parameters. */
static bool check_storage(PyObject *tensor, const char *name, size_t size_bytes, size_t item_bytes)
{
    size_t storage_bytes;
    size_t offset;
    if (!get_storage_bytes(tensor, &storage_bytes) ||
        !call_integer_method(tensor, STORAGE_OFFSET, &offset)) {
        return shoal_py_reraise_invalid_argument(name);
    }
    size_t required_bytes = offset * item_bytes + size_bytes;
    return size_bytes == 0 || required_bytes <= storage_bytes ||
           shoal_py_fail(SHOAL_INVALID_ARGUMENT,
                         "%s is a view of storage that was freed or shrunk: it requires %zu bytes, "
                         "and the storage has %zu",
                         name, required_bytes, storage_bytes);
}

static bool reject_noncontiguous(PyObject *tensor, const char *name)
{
    size_t storage_bytes;
    bool is_freed = get_storage_bytes(tensor, &storage_bytes) && storage_bytes == 0;
    PyErr_Clear(); /* A sparse tensor has no storage. */
    return reject_argument(name, is_freed ? "is a view of storage that was freed"
                                          : "is not a dense, contiguous tensor");
}

/* Checks that the tensor's memory holds exactly its element values, in row-major order. */
static bool check_layout(PyObject *tensor, const char *name, shoal_dtype dtype)
{
    size_t is_contiguous;
    size_t is_neg;
    size_t is_conj = false;
    size_t is_quantized = false;
    bool is_complex = dtype == SHOAL_COMPLEX64 || dtype == SHOAL_COMPLEX128;
    if (!call_integer_method(tensor, IS_CONTIGUOUS, &is_contiguous) ||
        !call_integer_method(tensor, IS_NEG, &is_neg) ||
        ((is_complex || dtype == 0) && !call_integer_method(tensor, IS_CONJ, &is_conj)) ||
        (dtype == 0 && !get_integer_attribute(tensor, IS_QUANTIZED, &is_quantized))) {
        return shoal_py_reraise_invalid_argument(name);
    }
    if (!is_contiguous) {
        return reject_noncontiguous(tensor, name);
    }
    const char *reason = is_neg || is_conj ? "is a negated or conjugated view: resolve it first"
                         : is_quantized    ? "is a quantized tensor"
                                           : nullptr;
    return reason == nullptr || reject_argument(name, reason);
}

static bool borrow_tensor(PyObject *tensor, const char *name, shoal_py_memory *out)
{
    size_t is_cpu;
    size_t dtype;
    if (!get_integer_attribute(tensor, IS_CPU, &is_cpu) || !get_dtype(tensor, &dtype)) {
        PyErr_Clear();
        return shoal_py_fail(SHOAL_INVALID_ARGUMENT, "%s is a %S, not a buffer or a tensor", name,
                             Py_TYPE(tensor));
    }
    if (!is_cpu) {
        return reject_device(tensor, name);
    }
    if (!check_layout(tensor, name, dtype)) {
        return false;
    }
    size_t address;
    size_t size_bytes;
    size_t item_bytes = shoal_dtype_size(dtype);
    if (!call_integer_method(tensor, DATA_PTR, &address) ||
        !get_integer_attribute(tensor, NBYTES, &size_bytes) ||
        (dtype == 0 && !get_integer_attribute(tensor, ITEMSIZE, &item_bytes))) {
        return shoal_py_reraise_invalid_argument(name);
    }
    if (!check_storage(tensor, name, size_bytes, item_bytes)) {
        return false;
    }
    if (address == 0 && size_bytes > 0) {
        return reject_argument(name, "is a tensor with no storage of its own, such as a DTensor");
    }
    out->view.obj = Py_NewRef(tensor);
    out->view.buf = (void *)address;
    out->view.len = (Py_ssize_t)size_bytes;
    out->view.itemsize = (Py_ssize_t)item_bytes;
    set_dtype(out, dtype);
    return true;
}

bool shoal_py_borrow(PyObject *object, const char *name, bool writable, shoal_py_memory *out)
{
    out->view.obj = nullptr;
    out->is_tensor = !PyObject_CheckBuffer(object);
    return out->is_tensor ? borrow_tensor(object, name, out)
                          : borrow_buffer(object, name, writable, out);
}

void shoal_py_memory_release(shoal_py_memory *memory)
{
    if (memory->view.obj == nullptr) {
        return;
    }
    if (memory->is_tensor) {
        Py_CLEAR(memory->view.obj);
    } else {
        PyBuffer_Release(&memory->view);
    }
}
