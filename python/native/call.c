#include "call.h"

typedef enum parameter {
    END,
    DATA,
    OUT,
    OP,
    ROOT,
    PEER,
    TAG,
    COUNTS,
    OUT_COUNTS,
    PARAMETER_COUNT
} parameter;

static const char *const parameter_names[PARAMETER_COUNT] = {
    "", "data", "out", "op", "root", "peer", "tag", "counts", "out_counts",
};

static const struct {
    Py_ssize_t required_count;
    parameter parameters[5];
} signatures[] = {
    [SHOAL_BARRIER] = {0, {END}},
    [SHOAL_ALLREDUCE] = {1, {DATA, OP, OUT}},
    [SHOAL_REDUCE] = {1, {DATA, ROOT, OP, OUT}},
    [SHOAL_BROADCAST] = {1, {DATA, ROOT}},
    [SHOAL_BROADCAST_BYTES] = {1, {DATA, ROOT}},
    [SHOAL_ALLGATHER] = {2, {DATA, OUT, COUNTS}},
    [SHOAL_REDUCE_SCATTER] = {2, {DATA, OUT, OP, COUNTS}},
    [SHOAL_GATHER] = {2, {DATA, OUT, ROOT, COUNTS}},
    [SHOAL_SCATTER] = {2, {DATA, OUT, ROOT, COUNTS}},
    [SHOAL_ALLTOALL] = {2, {DATA, OUT, COUNTS, OUT_COUNTS}},
    [SHOAL_SEND] = {2, {DATA, PEER, TAG}},
    [SHOAL_RECEIVE] = {1, {OUT, PEER, TAG}},
};

/* Interned, so that a string literal in the caller's source matches by pointer comparison. */
static PyObject *keywords[PARAMETER_COUNT];
static PyObject *ops[SHOAL_CUSTOM];

bool shoal_py_call_init_module(void)
{
    for (parameter i = END; i < PARAMETER_COUNT; i++) {
        keywords[i] = PyUnicode_InternFromString(parameter_names[i]);
    }
    for (shoal_op op = SHOAL_SUM; op < SHOAL_CUSTOM; op++) {
        ops[op] = PyUnicode_InternFromString(shoal_op_name(op));
    }
    return PyErr_Occurred() == nullptr;
}

/* Returns the index of `text` in `strings`, or `count` if it is absent. */
static int find_string(PyObject *text, PyObject *const *strings, int count)
{
    for (int i = 0; i < count; i++) {
        if (text == strings[i]) {
            return i;
        }
    }
    for (int i = 0; i < count && PyUnicode_Check(text); i++) {
        if (PyUnicode_Compare(text, strings[i]) == 0) {
            return i;
        }
    }
    return count;
}

static bool raise_type_error(shoal_call_kind kind, const char *reason, PyObject *keyword)
{
    PyErr_Format(PyExc_TypeError, "%s %s%V", shoal_call_name(kind), reason, keyword, "");
    return false;
}

/* Stores each argument in `values`, indexed by parameter. Omitted ones stay nullptr. */
static bool bind_arguments(shoal_call_kind kind, const shoal_py_arguments *arguments,
                           PyObject **values)
{
    const parameter *parameters = signatures[kind].parameters;
    for (Py_ssize_t i = 0; i < arguments->positional_count; i++) {
        if (parameters[i] == END) {
            return raise_type_error(kind, "got too many positional arguments", nullptr);
        }
        values[parameters[i]] = arguments->values[i];
    }
    Py_ssize_t keyword_count = arguments->keywords ? PyTuple_Size(arguments->keywords) : 0;
    for (Py_ssize_t i = 0; i < keyword_count; i++) {
        PyObject *keyword = PyTuple_GetItem(arguments->keywords, i);
        parameter keyword_parameter = find_string(keyword, keywords, PARAMETER_COUNT);
        const parameter *candidate = parameters + arguments->positional_count;
        while (*candidate != END && *candidate != keyword_parameter) {
            candidate++;
        }
        if (*candidate == END) {
            return raise_type_error(kind, "got an unknown or repeated argument: ", keyword);
        }
        values[keyword_parameter] = arguments->values[arguments->positional_count + i];
    }
    for (Py_ssize_t i = 0; i < signatures[kind].required_count; i++) {
        if (values[parameters[i]] == nullptr) {
            return raise_type_error(kind,
                                    "is missing a required argument: ", keywords[parameters[i]]);
        }
    }
    return true;
}

static bool is_given(PyObject *value)
{
    return value != nullptr && value != Py_None;
}

static bool parse_scalars(shoal_group_call *call, PyObject *const *values)
{
    if (values[OP] != nullptr) {
        call->op = find_string(values[OP], ops, SHOAL_CUSTOM);
        if (call->op == SHOAL_CUSTOM) {
            return shoal_py_fail(SHOAL_INVALID_ARGUMENT,
                                 "op is %R, and must be 'sum', 'avg', 'product', 'min', 'max', "
                                 "'and', 'or' or 'xor'",
                                 values[OP]);
        }
    }
    parameter rank = values[ROOT] != nullptr ? ROOT : PEER;
    uint64_t root = 0;
    if (call->kind == SHOAL_RECEIVE && !is_given(values[PEER])) {
        root = SHOAL_ANY_SOURCE;
    } else if (values[rank] != nullptr &&
               !shoal_py_parse_count(values[rank], parameter_names[rank], INT32_MAX, &root)) {
        return false;
    }
    call->root = (uint32_t)root;
    return values[TAG] == nullptr ||
           shoal_py_parse_count(values[TAG], "tag", INT64_MAX, &call->tag);
}

/* Borrows the input buffer `data` and the output buffer `out`. Either may be nullptr, and both may
 * be the same object. */
static bool borrow_buffers(shoal_py_call *self, PyObject *data, PyObject *out)
{
    if ((data != nullptr && !shoal_py_borrow(data, "data", data == out, &self->data)) ||
        (out != nullptr && out != data && !shoal_py_borrow(out, "out", true, &self->out))) {
        return false;
    }
    const shoal_py_memory *input = data != nullptr ? &self->data : &self->out;
    const shoal_py_memory *output = out != nullptr && out != data ? &self->out : input;
    if (input->dtype != output->dtype || input->view.itemsize != output->view.itemsize ||
        input->is_opaque != output->is_opaque) {
        return shoal_py_fail(SHOAL_INVALID_ARGUMENT, "data has dtype %s, but out has dtype %s",
                             shoal_py_memory_get_type_name(input),
                             shoal_py_memory_get_type_name(output));
    }
    self->call.in = data != nullptr ? input->view.buf : nullptr;
    self->call.out = out != nullptr ? output->view.buf : nullptr;
    self->call.dtype = input->dtype;
    self->call.count = input->count;
    return true;
}

static bool check_count(const char *name, const shoal_py_memory *memory, size_t expected_count)
{
    size_t unit = shoal_py_memory_get_unit(memory);
    return memory->count == expected_count ||
           shoal_py_fail(SHOAL_INVALID_ARGUMENT, "%s has %zu elements, and must have %zu", name,
                         memory->count / unit, expected_count / unit);
}

static bool check_reducible(const shoal_py_call *self)
{
    return !self->data.is_opaque || shoal_py_fail(SHOAL_INVALID_ARGUMENT,
                                                  "data has an unsupported dtype: %s requires "
                                                  "integers, bool, or floats of up to 64 bits",
                                                  shoal_call_name(self->call.kind));
}

static bool prepare_reduction(shoal_py_call *self, PyObject *const *values, bool has_result)
{
    PyObject *out = is_given(values[OUT]) ? values[OUT] : values[DATA];
    return borrow_buffers(self, values[DATA], has_result ? out : nullptr) &&
           check_reducible(self) &&
           (self->out.view.obj == nullptr || check_count("out", &self->out, self->data.count));
}

/* Prepares a call that treats its buffer as raw bytes. */
static bool prepare_bytes(shoal_py_call *self, PyObject *data, PyObject *out)
{
    if ((data != nullptr || out != nullptr) && !borrow_buffers(self, data, out)) {
        return false;
    }
    self->call.count *= shoal_dtype_size(self->call.dtype);
    self->call.dtype = SHOAL_UINT8;
    return true;
}

/* A buffer that holds one block per rank. */
typedef struct block_buffer {
    const char *name;
    const shoal_py_memory *memory;
    PyObject *counts;          /* The sequence of block sizes; nullptr or None if all are equal. */
    size_t *count_storage;     /* Receives the converted `counts`. */
    const size_t **counts_out; /* The field of the call to point at `count_storage`. */
} block_buffer;

/* Converts the block counts of `buffer`, and checks that they add up to its element count.
 * `equal_count` is the size of each block if there are no counts. */
static bool parse_block_counts(const block_buffer *buffer, uint32_t size, size_t equal_count)
{
    if (!is_given(buffer->counts)) {
        return check_count(buffer->name, buffer->memory, equal_count * size);
    }
    if (PySequence_Size(buffer->counts) != size) {
        PyErr_Clear();
        return shoal_py_fail(
            SHOAL_INVALID_ARGUMENT,
            "the counts of %s are %R, but must have one entry for each of %u members", buffer->name,
            buffer->counts, size);
    }
    size_t unit = shoal_py_memory_get_unit(buffer->memory);
    size_t total = 0;
    for (uint32_t rank = 0; rank < size; rank++) {
        PyObject *item = PySequence_GetItem(buffer->counts, rank);
        uint64_t count = 0;
        bool is_valid =
            item != nullptr && shoal_py_parse_count(item, "the count of a block",
                                                    buffer->memory->count / unit, &count);
        Py_XDECREF(item);
        if (!is_valid) {
            return false;
        }
        buffer->count_storage[rank] = count * unit;
        total += count * unit;
    }
    *buffer->counts_out = buffer->count_storage;
    return check_count(buffer->name, buffer->memory, total);
}

static bool prepare_blocks(shoal_py_call *self, PyObject *const *values, uint32_t size,
                           bool is_root)
{
    shoal_group_call *call = &self->call;
    shoal_call_kind kind = call->kind;
    PyObject *data = kind != SHOAL_SCATTER || is_root ? values[DATA] : nullptr;
    PyObject *out = kind != SHOAL_GATHER || is_root ? values[OUT] : nullptr;
    if (!borrow_buffers(self, data, out) ||
        (kind == SHOAL_REDUCE_SCATTER && !check_reducible(self))) {
        return false;
    }
    if (data == nullptr || out == nullptr) {
        return true;
    }
    size_t *count_storage = self->arrays = PyMem_Malloc(2 * (size_t)size * sizeof *count_storage);
    if (count_storage == nullptr) {
        return shoal_py_fail(SHOAL_RESOURCE_EXHAUSTED, "cannot allocate the block counts");
    }
    block_buffer sent = {"data", &self->data, values[COUNTS], count_storage, &call->in_counts};
    block_buffer received = {"out", out == data ? &self->data : &self->out, values[COUNTS],
                             count_storage + size, &call->out_counts};
    if (kind == SHOAL_ALLGATHER || kind == SHOAL_GATHER) {
        return parse_block_counts(&received, size, call->count);
    }
    if (kind != SHOAL_ALLTOALL) {
        call->count = received.memory->count;
        return parse_block_counts(&sent, size, call->count);
    }
    received.counts = values[OUT_COUNTS];
    const block_buffer *uniform_buffer = is_given(sent.counts) ? &received : &sent;
    size_t unit = shoal_py_memory_get_unit(uniform_buffer->memory);
    call->count = uniform_buffer->memory->count / unit / size * unit;
    return parse_block_counts(&sent, size, call->count) &&
           parse_block_counts(&received, size, call->count);
}

static bool prepare_sync(shoal_py_call *self, const shoal_py_arguments *arguments)
{
    if (arguments->keywords != nullptr) {
        return raise_type_error(SHOAL_SYNC, "takes no keyword arguments", nullptr);
    }
    size_t count = (size_t)arguments->positional_count;
    shoal_state *states = self->arrays = PyMem_Malloc(count * sizeof *states);
    self->states = PyMem_Malloc(count * sizeof *self->states);
    if (states == nullptr || self->states == nullptr) {
        return shoal_py_fail(SHOAL_RESOURCE_EXHAUSTED, "cannot allocate the buffer list of sync");
    }
    for (size_t i = 0; i < count; i++) {
        shoal_py_memory *memory = &self->states[i];
        if (!shoal_py_borrow(arguments->values[i], "an argument of sync", true, memory)) {
            return false;
        }
        self->state_count++;
        states[i] = (shoal_state){memory->view.buf, (size_t)memory->view.len};
    }
    self->call.states = states;
    self->call.count = count;
    return true;
}

bool shoal_py_call_init(shoal_py_call *call, const shoal_group *group, shoal_call_kind kind,
                        const shoal_py_arguments *arguments)
{
    call->call = (shoal_group_call){.kind = kind};
    call->data.view.obj = call->out.view.obj = nullptr;
    call->states = call->arrays = nullptr;
    call->state_count = 0;
    if (kind == SHOAL_SYNC) {
        return prepare_sync(call, arguments);
    }

    PyObject *values[PARAMETER_COUNT] = {};
    if (!bind_arguments(kind, arguments, values) || !parse_scalars(&call->call, values)) {
        return false;
    }
    bool is_root = call->call.root == shoal_group_rank(group);
    switch (kind) {
    case SHOAL_BARRIER:
        return true;
    case SHOAL_ALLREDUCE:
    case SHOAL_REDUCE:
        return prepare_reduction(call, values, kind == SHOAL_ALLREDUCE || is_root);
    case SHOAL_BROADCAST:
        /* The root's buffer is only read, so it may be read-only. */
        if (!borrow_buffers(call, values[DATA], is_root ? nullptr : values[DATA])) {
            return false;
        }
        call->call.out = call->data.view.buf;
        return true;
    case SHOAL_BROADCAST_BYTES:
        return prepare_bytes(call, is_root ? values[DATA] : nullptr, nullptr);
    case SHOAL_SEND:
    case SHOAL_RECEIVE:
        return prepare_bytes(call, values[DATA], values[OUT]);
    default:
        return prepare_blocks(call, values, shoal_group_size(group), is_root);
    }
}

void shoal_py_call_clear(shoal_py_call *call)
{
    shoal_py_memory_release(&call->data);
    shoal_py_memory_release(&call->out);
    for (size_t i = 0; i < call->state_count; i++) {
        shoal_py_memory_release(&call->states[i]);
    }
    if (call->arrays != nullptr || call->states != nullptr) {
        PyMem_Free(call->states);
        PyMem_Free(call->arrays);
    }
}
