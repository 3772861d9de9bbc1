/* Builds Outcome tuples. Nearly all calls in a view have the same outcome, so it is created once
 * per view and cached in `group->view`. */
#include "group.h"

#include <stdlib.h>

static PyObject *make_member_tuple(const uint32_t *members, uint32_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (uint32_t i = 0; tuple != nullptr && i < count; i++) {
        PyObject *member = PyLong_FromUnsignedLong(members[i]);
        if (member == nullptr || PyTuple_SetItem(tuple, i, member) < 0) {
            Py_CLEAR(tuple);
        }
    }
    return tuple;
}

bool shoal_py_update_view(shoal_py_group *group, const shoal_outcome *outcome)
{
    PyObject *view = PyObject_CallFunction(
        shoal_py_outcome_class, "KIIN", (unsigned long long)outcome->epoch, outcome->rank,
        outcome->size, make_member_tuple(outcome->members, outcome->size));
    if (view == nullptr) {
        return false;
    }
    Py_XDECREF(group->view);
    group->view = view;
    group->epoch = outcome->epoch;
    return true;
}

/* Returns Outcome.data for broadcast_bytes: the bytes received or, on the root, those sent. */
static PyObject *get_broadcast_data(const shoal_py_call *call, const shoal_outcome *outcome)
{
    const Py_buffer *sent = &call->data.view;
    if (sent->obj == nullptr) {
        return PyBytes_FromStringAndSize(outcome->bytes, (Py_ssize_t)outcome->count);
    }
    return PyBytes_CheckExact(sent->obj) ? Py_NewRef(sent->obj)
                                         : PyBytes_FromStringAndSize(sent->buf, sent->len);
}

static PyObject *make_outcome(shoal_py_group *group, const shoal_py_call *call,
                              const shoal_outcome *outcome)
{
    if (outcome->members == nullptr) {
        Py_RETURN_NONE;
    }
    if (outcome->epoch > group->epoch && !shoal_py_update_view(group, outcome)) {
        return nullptr;
    }
    bool has_data = call->call.kind == SHOAL_BROADCAST_BYTES;
    if (outcome->epoch == group->epoch && outcome->lost_count == 0 && outcome->joined_count == 0 &&
        call->call.kind != SHOAL_RECEIVE && !has_data) {
        return Py_NewRef(group->view);
    }
    const uint32_t *joined = outcome->members + (outcome->size - outcome->joined_count);
    return PyObject_CallFunction(
        shoal_py_outcome_class, "KIINNNIKN", (unsigned long long)outcome->epoch, outcome->rank,
        outcome->size, make_member_tuple(outcome->members, outcome->size),
        make_member_tuple(outcome->lost, outcome->lost_count),
        make_member_tuple(joined, outcome->joined_count), outcome->source,
        (unsigned long long)outcome->count,
        has_data ? get_broadcast_data(call, outcome) : PyBytes_FromString(""));
}

PyObject *shoal_py_convert_result(const shoal_py_call_result *result)
{
    PyObject *outcome =
        make_outcome((shoal_py_group *)result->wait.handle, result->call, &result->outcome);
    if (outcome != nullptr && result->code != SHOAL_OK) {
        shoal_py_raise(&result->wait.error, outcome);
        Py_CLEAR(outcome);
    }
    return outcome;
}

PyObject *shoal_py_finish_call(shoal_py_call_result *result)
{
    PyObject *outcome =
        shoal_py_wait_resume(&result->wait) ? shoal_py_convert_result(result) : nullptr;
    free(result->outcome.bytes);
    return outcome;
}
