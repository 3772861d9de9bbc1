/* Library calls that block with the GIL released, and the signal handlers that interrupt them. */
#ifndef SHOAL_PY_WAIT_H
#define SHOAL_PY_WAIT_H

#include "common.h"

typedef struct shoal_py_handle shoal_py_handle;

/* The state of one library call that runs with the GIL released. */
typedef struct shoal_py_wait {
    shoal_py_handle *handle;
    struct shoal_py_wait *outer; /* The enclosing wait, if a signal handler makes this call. */
    struct shoal_py_interruption *interruption; /* Set while signal handlers run in a group call. */
    PyThreadState *thread;
    shoal_error error; /* The output parameter for the library call. */
} shoal_py_wait;

/* Releases the GIL. `handle` is nullptr, or has been acquired by the caller. */
void shoal_py_wait_begin(shoal_py_wait *wait, shoal_py_handle *handle);

/* Reacquires the GIL. Returns false if a signal handler raised an exception during the wait. */
bool shoal_py_wait_resume(shoal_py_wait *wait);

/* Like shoal_py_wait_resume(), and also raises `wait->error` unless `code` is SHOAL_OK. */
bool shoal_py_wait_end(shoal_py_wait *wait, shoal_code code);

/* In a signal handler that has interrupted a group call, blocks until the library has returned from
 * that call, so that the handler's own calls are ordered after it. The interrupted caller continues
 * when the handler returns. Does nothing elsewhere. Fails if another handler raises an exception,
 * which cancels the interrupted call. */
[[nodiscard]] bool shoal_py_finish_interrupted_call(void);

/* Runs Python's signal handlers during a wait. Interrupts the call if one raises an exception or
 * the handle is closing. */
extern const shoal_interrupt shoal_py_interrupt;

#endif
