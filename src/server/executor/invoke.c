/* Each of these operators is a sequence of function calls: one for a call, If or Case, and
 * alternating condition and body calls for a While. Between calls, a While keeps its loop variables
 * in `execution->inputs`. */
#include "server/executor/invoke.h"

#include <string.h>

#include "base/error.h"
#include "server/executor/function_run.h"
#include "server/kernels/variable.h"

/* Indices into the `functions.names` of a While. */
constexpr size_t CONDITION_INDEX = 0;
constexpr size_t BODY_INDEX = 1;

/* TensorFlow's truth test: a scalar is true unless it is zero or "", and any other tensor is true
 * unless it is empty. */
static bool is_true(const shoal_tensor *value)
{
    if (value->shape.rank > 0) {
        return value->count > 0;
    }
    if (value->dtype == SHOAL_STRING) {
        return shoal_tensor_get_string(value, 0).size_bytes > 0;
    }
    const uint8_t *bytes = value->data;
    size_t last = shoal_element_size(value->dtype) - 1;
    uint8_t bits =
        bytes[last] & (shoal_types_contain(SHOAL_TYPES_FLOAT, value->dtype) ? 0x7F : 0xFF);
    for (size_t i = 0; i < last; i++) {
        bits |= bytes[i];
    }
    return bits != 0;
}

shoal_code shoal_select_branch(const shoal_tensor *index, size_t count, size_t *branch,
                               shoal_error *error)
{
    if (index->dtype != SHOAL_INT32 || index->shape.rank != 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a branch's index must be a scalar int32, not %s of shape %s",
                          shoal_dtype_name(index->dtype), shoal_shape_format(&index->shape).text);
    }
    uint32_t number;
    memcpy(&number, index->data, sizeof number);
    *branch = shoal_min(number, count - 1);
    return SHOAL_OK;
}

/* Returns whether input 0 selects the branch instead of being passed to the function. */
static bool has_selector(const shoal_operator *op)
{
    return op->kind == SHOAL_OPERATOR_IF || op->kind == SHOAL_OPERATOR_CASE;
}

static shoal_code prepare_invocation(shoal_op_execution *execution, shoal_error *error)
{
    const shoal_operator *op = execution->op;
    for (size_t i = 0; i < op->input_count; i++) {
        SHOAL_TRY(shoal_dereference(&execution->inputs[i], error));
    }
    if (op->kind == SHOAL_OPERATOR_IF) {
        execution->invoke.branch = is_true(execution->inputs[0]);
    } else if (op->kind == SHOAL_OPERATOR_CASE) {
        return shoal_select_branch(execution->inputs[0], op->functions.count,
                                   &execution->invoke.branch, error);
    } else if (op->kind == SHOAL_OPERATOR_WHILE) {
        execution->invoke.phase = SHOAL_INVOKE_CONDITION;
    }
    return SHOAL_OK;
}

static shoal_code find_callee(shoal_op_execution *execution, shoal_error *error)
{
    const shoal_operator *op = execution->op;
    const char *name = op->functions.names[execution->invoke.branch];
    if (execution->location.call_depth == SHOAL_CALL_DEPTH_MAX) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "calls of \"%s\" are nested deeper than the limit of %d", name,
                          SHOAL_CALL_DEPTH_MAX);
    }
    const shoal_function *callee = execution->invoke.callee = shoal_function_library_find(
        &execution->request_context->client->library, execution->location.function, name);
    if (callee == nullptr) {
        return shoal_fail(error, SHOAL_NOT_FOUND, "the function \"%s\" is not registered", name);
    }
    size_t input_count = op->input_count - has_selector(op);
    size_t output_count = execution->invoke.phase == SHOAL_INVOKE_CONDITION ? 1 : op->output_count;
    if (callee->input_count != input_count || callee->output_count != output_count) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "\"%s\" has %zu inputs and %zu outputs, but is called with %zu and %zu",
                          name, callee->input_count, callee->output_count, input_count,
                          output_count);
    }
    return SHOAL_OK;
}

/* Runs `action`, and on failure fails the request and returns false. Not inlined, so that nested
 * calls do not each keep a shoal_error on the stack. */
__attribute__((noinline)) static bool
try_action(shoal_op_execution *execution, shoal_code (*action)(shoal_op_execution *, shoal_error *))
{
    shoal_error error;
    if (action(execution, &error) == SHOAL_OK) {
        return true;
    }
    (void)shoal_operator_annotate_error(execution->op, &error);
    shoal_request_context_fail(execution->request_context, &error);
    return false;
}

/* Consumes the results of the completed call, and selects the next phase. */
static void finish_call(shoal_op_execution *execution)
{
    shoal_function_release(execution->invoke.callee);
    execution->invoke.callee = nullptr;
    if (execution->request_context->has_failed || execution->invoke.phase == SHOAL_INVOKE_ONCE) {
        execution->invoke.phase = SHOAL_INVOKE_DONE;
    } else if (execution->invoke.phase == SHOAL_INVOKE_BODY) {
        execution->invoke.phase = SHOAL_INVOKE_CONDITION;
        execution->invoke.branch = CONDITION_INDEX;
    } else if (is_true(execution->invoke.condition)) {
        execution->invoke.phase = SHOAL_INVOKE_BODY;
        execution->invoke.branch = BODY_INDEX;
    } else {
        execution->invoke.phase = SHOAL_INVOKE_DONE;
        for (size_t i = 0; i < execution->op->output_count; i++) {
            execution->outputs[i] = shoal_tensor_take(&execution->inputs[i]);
        }
    }
    shoal_tensors_release(&execution->invoke.condition, 1);
}

static bool run_calls(shoal_op_execution *execution);

static void resume_invocation(shoal_op_execution *execution)
{
    if (run_calls(execution)) {
        execution->on_done(execution);
    }
}

static void on_run_done(void *execution)
{
    finish_call(execution);
    resume_invocation(execution);
}

static shoal_code compile_callee(shoal_work_item *work_item, shoal_error *error)
{
    shoal_op_execution *execution =
        SHOAL_CONTAINER_OF(work_item, shoal_op_execution, invoke.compile_work);
    return shoal_graph_plan_compile(execution->invoke.callee, execution->request_context->client,
                                    error);
}

static void on_compiled(shoal_work_item *work_item)
{
    resume_invocation(SHOAL_CONTAINER_OF(work_item, shoal_op_execution, invoke.compile_work));
}

static bool run_callee(shoal_op_execution *execution)
{
    shoal_function_run_options options = {
        .request_context = execution->request_context,
        .function = execution->invoke.callee,
        .call_depth = execution->location.call_depth + 1,
        .inputs = execution->inputs + has_selector(execution->op),
        .outputs = execution->outputs,
        .on_done = on_run_done,
        .context = execution,
    };
    if (execution->invoke.phase == SHOAL_INVOKE_CONDITION) {
        options.borrows_inputs = true;
        options.outputs = &execution->invoke.condition;
    } else if (execution->invoke.phase == SHOAL_INVOKE_BODY) {
        options.outputs = execution->inputs;
    }
    return shoal_function_run_start(&options);
}

/* Runs calls until the operator completes (returns true) or a call is pending (returns false). */
static bool run_calls(shoal_op_execution *execution)
{
    while (execution->invoke.phase != SHOAL_INVOKE_DONE) {
        bool can_call = !execution->request_context->has_failed &&
                        (execution->invoke.callee != nullptr || try_action(execution, find_callee));
        if (can_call && execution->invoke.callee->plan == nullptr) {
            execution->invoke.compile_work =
                (shoal_work_item){.run = compile_callee, .on_done = on_compiled};
            shoal_request_context_offload(execution->request_context,
                                          &execution->invoke.compile_work);
            return false;
        }
        if (can_call && !run_callee(execution)) {
            return false;
        }
        finish_call(execution);
    }
    return true;
}

bool shoal_invoke_start(shoal_op_execution *execution)
{
    execution->invoke.callee = nullptr;
    execution->invoke.phase = SHOAL_INVOKE_ONCE;
    execution->invoke.branch = 0;
    execution->invoke.condition = nullptr;
    return !try_action(execution, prepare_invocation) || run_calls(execution);
}
