#include "server/executor/execution.h"

#include "base/error.h"
#include "server/executor/invoke.h"
#include "server/executor/send_recv.h"

static shoal_code run_kernel(const shoal_operator *op, shoal_tensor **inputs,
                             shoal_tensor **outputs, shoal_error *error)
{
    shoal_code code = shoal_kernel_run(op->kernel, inputs, outputs, error);
    return code == SHOAL_OK ? code : shoal_operator_annotate_error(op, error);
}

bool shoal_op_try_run_inline(const shoal_operator *op, shoal_request_context *request_context,
                             const shoal_op_location *location, shoal_tensor **inputs,
                             shoal_tensor **outputs)
{
    shoal_error error;
    if (op->kind == SHOAL_OPERATOR_SEND) {
        shoal_code code = shoal_send_op_run(op, request_context->step, location, inputs, &error);
        shoal_request_context_check(request_context, code, &error);
        return true;
    }
    size_t cost = op->kind == SHOAL_OPERATOR_KERNEL ? shoal_kernel_estimate_cost(op->kernel, inputs)
                                                    : SHOAL_COST_BLOCKING;
    if (cost > SHOAL_INLINE_COST_MAX) {
        return false;
    }
    request_context->slice_cost += cost;
    shoal_request_context_check(request_context, run_kernel(op, inputs, outputs, &error), &error);
    return true;
}

static shoal_code run_offloaded_kernel(shoal_work_item *work_item, shoal_error *error)
{
    shoal_op_execution *execution = SHOAL_CONTAINER_OF(work_item, shoal_op_execution, work_item);
    return run_kernel(execution->op, execution->inputs, execution->outputs, error);
}

static void on_kernel_done(shoal_work_item *work_item)
{
    shoal_op_execution *execution = SHOAL_CONTAINER_OF(work_item, shoal_op_execution, work_item);
    execution->on_done(execution);
}

bool shoal_op_execution_start(shoal_op_execution *execution)
{
    switch (execution->op->kind) {
    case SHOAL_OPERATOR_KERNEL:
        execution->work_item =
            (shoal_work_item){.run = run_offloaded_kernel, .on_done = on_kernel_done};
        shoal_request_context_offload(execution->request_context, &execution->work_item);
        return false;
    case SHOAL_OPERATOR_RECEIVE:
        return shoal_recv_op_start(execution);
    case SHOAL_OPERATOR_CALL:
    case SHOAL_OPERATOR_IF:
    case SHOAL_OPERATOR_CASE:
    case SHOAL_OPERATOR_WHILE:
        return shoal_invoke_start(execution);
    default:
        shoal_request_context_failf(execution->request_context, SHOAL_INVALID_ARGUMENT,
                                    "a control flow op cannot run outside a graph");
        return true;
    }
}
