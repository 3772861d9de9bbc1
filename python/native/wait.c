/* Python's signal handlers run inside a blocked library call, from its interrupt callback. A
 * handler that issues a collective needs the interrupted one to finish first, but the state of that
 * call is in stack frames older than the handler's. Running every call on a progress thread would
 * avoid this at several times the latency, so the two share the main thread as coroutines:
 *
 *   the caller | the library call | RESERVED_STACK_BYTES | the signal handler
 *
 * The handler switches to the call, which continues into the reserved stack. The call switches back
 * at each interrupt check, and when the library has returned. When the handler ends, it jumps to
 * that last point. Python code never runs in the reserved stack, nor on any stack other than the
 * thread's own, whose bounds the interpreter checks. */
#include "wait.h"

#include <ucontext.h>
#include <unistd.h>

#include "handle.h"

/* The stack that a resumed group call may use, including the frames of C signal handlers. */
static constexpr size_t RESERVED_STACK_BYTES = 256 * 1024;

/* A group call that is suspended while signal handlers run. */
typedef struct shoal_py_interruption {
    ucontext_t *call; /* Where the call continues: check_interrupt(), and later `saved_call`. */
    ucontext_t saved_call; /* Where the resumed call last switched to the handler. */
    ucontext_t handler;    /* Where the handler continues, while the call runs. */
    bool has_returned;     /* A handler has resumed the call, and the library has returned. */
    bool is_cancelled;     /* A further handler raised an exception while the call was resumed. */
} interruption;

static thread_local shoal_py_wait *current_wait;

[[gnu::cold]] static void switch_to_handler(interruption *suspended)
{
    suspended->call = &suspended->saved_call;
    swapcontext(suspended->call, &suspended->handler);
}

static void switch_to_call(shoal_py_wait *wait)
{
    shoal_py_wait *innermost_wait = current_wait;
    current_wait = wait;
    PyEval_SaveThread();
    swapcontext(&wait->interruption->handler, wait->interruption->call);
    PyEval_RestoreThread(wait->thread);
    current_wait = innermost_wait;
}

void shoal_py_wait_begin(shoal_py_wait *wait, shoal_py_handle *handle)
{
    wait->handle = handle;
    wait->outer = current_wait;
    wait->interruption = nullptr;
    current_wait = wait;
    wait->thread = PyEval_SaveThread();
}

bool shoal_py_wait_resume(shoal_py_wait *wait)
{
    if (wait->interruption != nullptr) {
        wait->interruption->has_returned = true;
        switch_to_handler(wait->interruption);
    }
    PyEval_RestoreThread(wait->thread);
    current_wait = wait->outer;
    return PyErr_Occurred() == nullptr;
}

bool shoal_py_wait_end(shoal_py_wait *wait, shoal_code code)
{
    return shoal_py_wait_resume(wait) &&
           (code == SHOAL_OK || shoal_py_raise(&wait->error, Py_None));
}

/* Runs the pending signal handlers. Returns whether this or an earlier one raised an exception. */
static bool run_handlers(void)
{
    return PyErr_Occurred() != nullptr || PyErr_CheckSignals() < 0;
}

bool shoal_py_finish_interrupted_call(void)
{
    for (shoal_py_wait *wait = current_wait; wait != nullptr; wait = wait->outer) {
        interruption *suspended = wait->interruption;
        while (suspended != nullptr && !suspended->has_returned) {
            switch_to_call(wait);
            suspended->is_cancelled = run_handlers();
        }
        if (PyErr_Occurred() != nullptr) {
            return false;
        }
    }
    return true;
}

/* The next four functions are called without the GIL, and return whether to cancel the call. */

static bool run_handlers_with_gil(const shoal_py_wait *wait)
{
    PyEval_RestoreThread(wait->thread);
    bool has_raised = run_handlers();
    PyEval_SaveThread();
    return has_raised;
}

/* Does not return if a handler has resumed `call`, since the calling frames are then overwritten.
 */
[[gnu::noinline]] static bool suspend_call(shoal_py_wait *wait, ucontext_t *call)
{
    interruption suspended = {.call = call};
    wait->interruption = &suspended;
    bool has_raised = run_handlers_with_gil(wait);
    wait->interruption = nullptr;
    if (suspended.has_returned) {
        setcontext(suspended.call);
    }
    return has_raised;
}

[[gnu::noinline]] static bool reserve_stack_and_suspend_call(shoal_py_wait *wait, ucontext_t *call)
{
    char reserved[RESERVED_STACK_BYTES];
    bool has_raised = suspend_call(wait, call);
    __asm__ volatile("" : : "r"(reserved) : "memory"); /* Keeps `reserved` allocated until here. */
    return has_raised;
}

static bool check_interrupt(void *)
{
    shoal_py_wait *wait = current_wait;
    if (wait == nullptr) {
        return false;
    }
    if (wait->handle != nullptr && wait->handle->closing) {
        return true;
    }
    if (wait->interruption != nullptr) {
        switch_to_handler(wait->interruption);
        return wait->interruption->is_cancelled;
    }
    /* Only the main thread runs handlers, and other threads may have small stacks. */
    if (wait->handle == nullptr || !wait->handle->methods->has_ordered_calls ||
        gettid() != getpid()) {
        return run_handlers_with_gil(wait);
    }
    ucontext_t call = {};
    getcontext(&call); /* Returns a second time, with `interruption` set, if the call is resumed. */
    return current_wait->interruption == nullptr &&
           reserve_stack_and_suspend_call(current_wait, &call);
}

const shoal_interrupt shoal_py_interrupt = {.check = check_interrupt};
