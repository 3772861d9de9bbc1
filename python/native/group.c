#include "group.h"

#include <stdlib.h>

/* The value of `group.start`: it has the same calls as the group, but they return a Request. */
typedef struct async_proxy {
    PyObject base;
    shoal_py_group *group;
} async_proxy;

static PyTypeObject *group_type;
static PyTypeObject *async_proxy_type;

static PyObject *issue_call(PyObject *self, shoal_call_kind kind,
                            const shoal_py_arguments *arguments)
{
    bool is_async = Py_IS_TYPE(self, async_proxy_type);
    shoal_py_group *group = is_async ? ((async_proxy *)self)->group : (shoal_py_group *)self;
    if (!shoal_py_finish_interrupted_call() || !shoal_py_handle_acquire(&group->handle)) {
        return nullptr;
    }
    PyObject *result = (is_async ? shoal_py_start_call : shoal_py_run_call)(group, kind, arguments);
    shoal_py_handle_release(&group->handle);
    return result;
}

// clang-format off
#define FOR_EACH_CALL(X)                                                                           \
    X(barrier, SHOAL_BARRIER, "", "Blocks until every member has called it.")                      \
    X(allreduce, SHOAL_ALLREDUCE, ", data, op='sum', out=None",                                    \
      "Reduces data across all members, in place or into out.")                                    \
    X(reduce, SHOAL_REDUCE, ", data, root=0, op='sum', out=None",                                  \
      "Reduces data across all members. Only the root gets the result, in place or in out.")       \
    X(broadcast, SHOAL_BROADCAST, ", data, root=0", "Copies the root's data to every member.")     \
    X(broadcast_bytes, SHOAL_BROADCAST_BYTES, ", data, root=0",                                    \
      "Returns the root's data, of any length, to every member as Outcome.data.")                  \
    X(allgather, SHOAL_ALLGATHER, ", data, out, counts=None",                                      \
      "Concatenates the data of all members, in rank order, into every member's out.")             \
    X(reduce_scatter, SHOAL_REDUCE_SCATTER, ", data, out, op='sum', counts=None",                  \
      "Reduces data across all members, and writes block i of the result to out on rank i.")       \
    X(gather, SHOAL_GATHER, ", data, out, root=0, counts=None",                                    \
      "Concatenates the data of all members, in rank order, into the root's out.")                 \
    X(scatter, SHOAL_SCATTER, ", data, out, root=0, counts=None",                                  \
      "Writes block i of the root's data to out on rank i.")                                       \
    X(alltoall, SHOAL_ALLTOALL, ", data, out, counts=None, out_counts=None",                       \
      "Sends block i of data to rank i, and receives block i of out from rank i.")                 \
    X(sync, SHOAL_SYNC, ", *buffers",                                                              \
      "Starts a step: admits joining members, and fills their buffers from an existing member's.") \
    X(send, SHOAL_SEND, ", data, peer, tag=0", "Sends the bytes of data to the rank peer.")        \
    X(receive, SHOAL_RECEIVE, ", out, peer=None, tag=0",                                           \
      "Receives a message into out from the rank peer, or from any rank if peer is None.")
// clang-format on

#define DEFINE_CALL(name, kind, parameters, summary)                                        \
    static PyObject *call_##name(PyObject *self, PyObject *const *values, Py_ssize_t count, \
                                 PyObject *keywords)                                        \
    {                                                                                       \
        return issue_call(self, kind, &(shoal_py_arguments){values, count, keywords});      \
    }
FOR_EACH_CALL(DEFINE_CALL)

#define LIST_CALL(name, kind, parameters, summary)                       \
    {#name, SHOAL_PY_METHOD(call_##name), METH_FASTCALL | METH_KEYWORDS, \
     #name "($self, /" parameters ")\n--\n\n" summary},

static shoal_code close_group(void *group, shoal_error *)
{
    shoal_group_close(group);
    return SHOAL_OK;
}

static shoal_code finish_group(void *group, shoal_error *error)
{
    return shoal_group_finish(group, error);
}

static void on_group_closed(shoal_py_handle *handle)
{
    shoal_py_free_orphans((shoal_py_group *)handle);
}

static void abort_group(void *group)
{
    shoal_group_abort(group);
}

static const shoal_py_handle_methods default_handle_methods = {
    .type_name = "group",
    .close = close_group,
    .on_closed = on_group_closed,
    .finish = finish_group,
    .has_ordered_calls = true,
};

/* For members of an embedded driver. It receives no exit status and treats a close as success, so a
 * failing program must abort the group first. */
static const shoal_py_handle_methods embedded_handle_methods = {
    .type_name = "group",
    .close = close_group,
    .on_closed = on_group_closed,
    .abort = abort_group,
    .finish = finish_group,
    .has_ordered_calls = true,
};

/* Takes ownership of `group`, on failure too. */
static PyObject *wrap_group(PyTypeObject *type, const shoal_py_handle_methods *methods,
                            shoal_group *group, PyObject *parent)
{
    shoal_py_group *self = (shoal_py_group *)shoal_py_handle_new(type, methods, group);
    if (self == nullptr) {
        return nullptr;
    }
    self->parent = Py_XNewRef(parent);
    self->member = shoal_group_member(group);
    self->is_elastic = shoal_group_is_elastic(group);
    self->must_resume = shoal_group_must_resume(group);
    shoal_outcome initial_outcome = {shoal_group_epoch(group), shoal_group_rank(group),
                                     shoal_group_size(group),
                                     .members = shoal_group_members(group)};
    if (!shoal_py_update_view(self, &initial_outcome)) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static PyObject *group_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"driver",    "secret",    "task_index", "attempt",
                            "interface", "transport", "timeout",    nullptr};
    shoal_group_options options = {.interrupt = shoal_py_interrupt};
    int task_index = -1;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|$zziIzzO&:Group", names,
                                     &options.driver, &options.secret, &task_index,
                                     &options.attempt, &options.interface, &options.transport,
                                     shoal_py_parse_timeout, &options.timeout_ms)) {
        return nullptr;
    }
    if (task_index >= 0) {
        options.role = "worker";
        options.task_index = (uint32_t)task_index;
    }
    shoal_group *group = nullptr;
    shoal_py_wait wait;
    shoal_py_wait_begin(&wait, nullptr);
    shoal_py_wait_end(&wait, shoal_group_open(&options, &group, &wait.error));
    bool has_embedded_driver = options.driver != nullptr || getenv("SHOAL_JOB") == nullptr;
    return group != nullptr
               ? wrap_group(
                     type, has_embedded_driver ? &embedded_handle_methods : &default_handle_methods,
                     group, nullptr)
               : nullptr;
}

/* Converts a sequence of ranks or member ids, each called `item_name` in errors, to an array that
 * the caller must PyMem_Free(). Returns nullptr if it raises an exception. */
static uint32_t *parse_indices(PyObject *sequence, const char *item_name, uint32_t *count)
{
    PyObject *tuple = PySequence_Tuple(sequence);
    if (tuple == nullptr) {
        return nullptr;
    }
    *count = (uint32_t)PyTuple_Size(tuple);
    uint32_t *indices = PyMem_Calloc(*count, sizeof *indices);
    if (indices == nullptr) {
        PyErr_NoMemory();
    }
    for (uint32_t i = 0; indices != nullptr && i < *count; i++) {
        uint64_t index;
        if (shoal_py_parse_count(PyTuple_GetItem(tuple, i), item_name, INT32_MAX, &index)) {
            indices[i] = (uint32_t)index;
        } else {
            PyMem_Free(indices);
            indices = nullptr;
        }
    }
    Py_DECREF(tuple);
    return indices;
}

static PyObject *group_watch(shoal_py_handle *self, PyObject *arguments)
{
    PyObject *sequence;
    uint64_t timeout_ms = 0;
    if (!PyArg_ParseTuple(arguments, "O|O&:watch", &sequence, shoal_py_parse_timeout,
                          &timeout_ms)) {
        return nullptr;
    }
    uint32_t count;
    uint32_t *members = parse_indices(sequence, "a member id", &count);
    bool has_succeeded = false;
    if (members != nullptr && shoal_py_handle_acquire(self)) {
        shoal_py_wait wait;
        shoal_py_wait_begin(&wait, self);
        has_succeeded = shoal_py_wait_end(
            &wait, shoal_group_watch(self->object, members, count, timeout_ms, &wait.error));
        shoal_py_handle_release(self);
    }
    PyMem_Free(members);
    return has_succeeded ? Py_NewRef(Py_None) : nullptr;
}

static PyObject *group_subgroup(shoal_py_handle *self, PyObject *sequence)
{
    uint32_t count;
    uint32_t *ranks = parse_indices(sequence, "a rank", &count);
    shoal_group *subgroup = nullptr;
    if (ranks != nullptr && shoal_py_handle_acquire(self)) {
        shoal_py_wait wait;
        shoal_py_wait_begin(&wait, self);
        shoal_py_wait_end(&wait,
                          shoal_group_subgroup(self->object, ranks, count, &subgroup, &wait.error));
        shoal_py_handle_release(self);
    }
    PyMem_Free(ranks);
    return subgroup != nullptr
               ? wrap_group(group_type, &default_handle_methods, subgroup, &self->base)
               : nullptr;
}

static PyObject *group_abort(shoal_py_handle *self, PyObject *)
{
    if (self->object != nullptr) {
        shoal_group_abort(self->object);
    }
    Py_RETURN_NONE;
}

static PyObject *group_set_timeout(shoal_py_handle *self, PyObject *seconds)
{
    uint64_t timeout_ms;
    if (!shoal_py_parse_timeout(seconds, &timeout_ms) || !shoal_py_handle_acquire(self)) {
        return nullptr;
    }
    shoal_group_set_timeout(self->object, timeout_ms);
    shoal_py_handle_release(self);
    Py_RETURN_NONE;
}

static PyObject *group_set_resumable(shoal_py_handle *self, PyObject *flag)
{
    int is_resumable = PyObject_IsTrue(flag);
    if (is_resumable < 0 || !shoal_py_handle_acquire(self)) {
        return nullptr;
    }
    shoal_group_set_resumable(self->object, is_resumable);
    shoal_py_handle_release(self);
    Py_RETURN_NONE;
}

static PyObject *get_timeout(PyObject *object, void *)
{
    shoal_py_handle *self = (shoal_py_handle *)object;
    if (!shoal_py_handle_acquire(self)) {
        return nullptr;
    }
    uint64_t timeout_ms = shoal_group_get_timeout(self->object);
    shoal_py_handle_release(self);
    return PyFloat_FromDouble((double)timeout_ms / 1000);
}

static PyObject *get_view_field(PyObject *self, void *field)
{
    return Py_XNewRef(PyTuple_GetItem(((shoal_py_group *)self)->view, (Py_ssize_t)field));
}

static PyObject *get_async_proxy(PyObject *self, void *)
{
    async_proxy *proxy = (async_proxy *)PyType_GenericAlloc(async_proxy_type, 0);
    if (proxy != nullptr) {
        proxy->group = (shoal_py_group *)Py_NewRef(self);
    }
    return (PyObject *)proxy;
}

static void group_dealloc(shoal_py_group *self)
{
    shoal_py_handle_finalize(&self->handle);
    shoal_py_free_orphans(self);
    Py_XDECREF(self->view);
    Py_XDECREF(self->parent);
    shoal_py_free((PyObject *)self);
}

static void async_proxy_dealloc(async_proxy *self)
{
    Py_DECREF((PyObject *)self->group);
    shoal_py_free(&self->base);
}

static PyMethodDef async_proxy_methods[] = {FOR_EACH_CALL(LIST_CALL){}};

static PyMethodDef group_methods[] = {
    {"subgroup", SHOAL_PY_METHOD(group_subgroup), METH_O,
     "subgroup($self, ranks, /)\n--\n\nReturns a group of the members at ranks. Each of them must "
     "call it."},
    {"abort", SHOAL_PY_METHOD(group_abort), METH_NOARGS,
     "Fails all current and future calls. The other members see this member as lost."},
    {"watch", SHOAL_PY_METHOD(group_watch), METH_VARARGS,
     "watch($self, members, seconds=None, /)\n--\n\nRaises an Error as soon as one of the member "
     "ids has departed. Otherwise returns after seconds, by default at once."},
    {"set_timeout", SHOAL_PY_METHOD(group_set_timeout), METH_O,
     "set_timeout($self, seconds, /)\n--\n\nSets the timeout for waiting on other members."},
    {"set_resumable", SHOAL_PY_METHOD(group_set_resumable), METH_O,
     "set_resumable($self, is_resumable, /)\n--\n\nDeclares whether the program can resume from a "
     "checkpoint after the job loses all its members."},
    FOR_EACH_CALL(LIST_CALL){},
};

static PyGetSetDef group_properties[] = {
    {"epoch", get_view_field, nullptr, "The current view's number.", (void *)SHOAL_PY_EPOCH},
    {"rank", get_view_field, nullptr, "This member's index in the view.", (void *)SHOAL_PY_RANK},
    {"size", get_view_field, nullptr, "The number of members.", (void *)SHOAL_PY_SIZE},
    {"members", get_view_field, nullptr, "The member ids, by rank.", (void *)SHOAL_PY_MEMBERS},
    {"timeout", get_timeout, nullptr, "The seconds that a call waits for other members.", nullptr},
    {"start", get_async_proxy, nullptr, "The same calls, nonblocking: each returns a Request.",
     nullptr},
    {},
};

static PyMemberDef group_fields[] = {
    {"member", Py_T_UINT, offsetof(shoal_py_group, member), Py_READONLY, "This member's id."},
    {"is_elastic", Py_T_BOOL, offsetof(shoal_py_group, is_elastic), Py_READONLY,
     "Whether the job continues after losing a member."},
    {"must_resume", Py_T_BOOL, offsetof(shoal_py_group, must_resume), Py_READONLY,
     "Whether the job has restarted after losing all its members."},
    {},
};

bool shoal_py_group_init_module(PyObject *module)
{
    PyType_Slot group_slots[] = {
        {Py_tp_doc, "Joins the job's group. Outside a job, creates a group of size 1."},
        {Py_tp_new, group_new},
        {Py_tp_dealloc, group_dealloc},
        {Py_tp_methods, group_methods},
        {Py_tp_getset, group_properties},
        {Py_tp_members, group_fields},
        {},
    };
    PyType_Slot async_proxy_slots[] = {
        {Py_tp_dealloc, async_proxy_dealloc}, {Py_tp_methods, async_proxy_methods}, {}};
    PyType_Spec group_spec = {"shoal.Group", sizeof(shoal_py_group), 0, Py_TPFLAGS_BASETYPE,
                              group_slots};
    PyType_Spec async_proxy_spec = {"shoal._native.AsyncProxy", sizeof(async_proxy), 0,
                                    Py_TPFLAGS_DISALLOW_INSTANTIATION, async_proxy_slots};
    return shoal_py_add_type(module, &group_spec, shoal_py_handle_type, &group_type) &&
           shoal_py_add_type(module, &async_proxy_spec, nullptr, &async_proxy_type);
}
