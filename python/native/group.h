/* Declarations shared by the implementations of shoal.Group, Outcome and Request. */
#ifndef SHOAL_PY_GROUP_H
#define SHOAL_PY_GROUP_H

#include "call.h"
#include "handle.h"

typedef struct shoal_py_async_operation shoal_py_async_operation;

typedef struct shoal_py_group {
    shoal_py_handle handle;
    PyObject *parent; /* A subgroup's reference, which keeps the parent from being finalized. */
    uint32_t member;
    bool is_elastic;
    bool must_resume;
    uint64_t epoch;
    PyObject *view;                    /* The cached Outcome of `epoch`; see outcome.c. */
    shoal_py_async_operation *orphans; /* Operations whose Request was freed without a wait. */
} shoal_py_group;

bool shoal_py_group_init_module(PyObject *module);
bool shoal_py_request_init_module(PyObject *module);

/* Indices of the Outcome fields that are also attributes of Group. */
typedef enum shoal_py_view_field {
    SHOAL_PY_EPOCH,
    SHOAL_PY_RANK,
    SHOAL_PY_SIZE,
    SHOAL_PY_MEMBERS,
} shoal_py_view_field;

/* Sets `group->view` and `group->epoch` from `outcome`. */
bool shoal_py_update_view(shoal_py_group *group, const shoal_outcome *outcome);

/* What the library returns for `call`. */
typedef struct shoal_py_call_result {
    const shoal_py_call *call;
    shoal_code code;
    shoal_outcome outcome; /* Must be zeroed before the library call. */
    shoal_py_wait wait;
} shoal_py_call_result;

/* Returns the Outcome of the call, or raises its error. */
PyObject *shoal_py_convert_result(const shoal_py_call_result *result);

/* Ends `result->wait`, converts the result, and frees `result->outcome.bytes`. */
PyObject *shoal_py_finish_call(shoal_py_call_result *result);

/* Issue a call on `group`, which the caller has acquired. The first blocks and returns an Outcome;
 * the second returns a Request. A collective with invalid arguments is still issued, so that it
 * fails on all members. */
PyObject *shoal_py_run_call(shoal_py_group *group, shoal_call_kind kind,
                            const shoal_py_arguments *arguments);
PyObject *shoal_py_start_call(shoal_py_group *group, shoal_call_kind kind,
                              const shoal_py_arguments *arguments);

/* Frees `group->orphans`. The shoal_group must have been closed. */
void shoal_py_free_orphans(shoal_py_group *group);

#endif
