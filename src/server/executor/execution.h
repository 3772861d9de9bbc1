/* Executes one operator, as an eager op or as a node of a plan.
 *
 * An operator takes ownership of an input by setting its array element to nullptr. Outputs must
 * initially be nullptr. Afterwards the caller releases the remaining tensors in both arrays, and
 * checks the request context for a failure. */
#ifndef SHOAL_SERVER_EXECUTOR_EXECUTION_H
#define SHOAL_SERVER_EXECUTOR_EXECUTION_H

#include "server/executor/operator.h"
#include "server/executor/request_context.h"

/* The function, frame and iteration in which an operator runs. All zeros for an eager op. */
typedef struct shoal_op_location {
    const shoal_function *function;
    unsigned call_depth;
    uint64_t frame_id;
    uint64_t iteration;
} shoal_op_location;

/* An operator that may complete asynchronously. */
typedef struct shoal_op_execution shoal_op_execution;
struct shoal_op_execution {
    const shoal_operator *op;
    shoal_request_context *request_context;
    shoal_op_location location;
    shoal_tensor **inputs;
    shoal_tensor **outputs;
    void (*on_done)(shoal_op_execution *execution);

    /* Private state, depending on `op->kind`. */
    union {
        shoal_work_item work_item;
        struct {
            shoal_cancellable cancellable;
            shoal_recv_waiter waiter;      /* Used if the sender is this task. */
            shoal_cached_channel *channel; /* With `call`, used if the sender is remote. */
            shoal_call *call;
        } receive;
        struct {
            shoal_work_item compile_work;
            shoal_function *callee;
            enum {
                SHOAL_INVOKE_ONCE,
                SHOAL_INVOKE_CONDITION,
                SHOAL_INVOKE_BODY,
                SHOAL_INVOKE_DONE,
            } phase;
            size_t branch;
            shoal_tensor *condition;
        } invoke;
    };
};

/* Runs `op` synchronously and returns true if it is a send, or a kernel whose cost is at most
 * SHOAL_INLINE_COST_MAX. Otherwise does nothing and returns false. */
bool shoal_op_try_run_inline(const shoal_operator *op, shoal_request_context *request_context,
                             const shoal_op_location *location, shoal_tensor **inputs,
                             shoal_tensor **outputs);

/* Starts an operator that shoal_op_try_run_inline did not run. Returns true if it completed
 * synchronously; otherwise `on_done` runs later on the event loop. */
bool shoal_op_execution_start(shoal_op_execution *execution);

#endif
