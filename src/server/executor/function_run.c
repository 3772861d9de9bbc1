/* A run executes the nodes that its propagator makes ready. A node that waits for a peer, the
 * thread pool or a callee becomes an async_node, so that it does not block the other nodes. */
#include "server/executor/function_run.h"

#include <string.h>

#include "base/error.h"
#include "server/executor/invoke.h"
#include "server/executor/propagator.h"
#include "server/executor/step_trace.h"
#include "server/kernels/variable.h"

typedef struct function_run {
    shoal_function_run_options options;
    shoal_propagator propagator;
    shoal_op_location location;
    size_t async_count;
    bool has_results;
    bool has_yielded;
    shoal_loop_task resume_task;
    shoal_tensor *outputs[]; /* Of the current node; all nullptr between nodes. */
} function_run;

typedef struct async_node {
    shoal_op_execution execution;
    function_run *owner;
    shoal_node_instance instance;
    int64_t start_ns;
    shoal_tensor *outputs[];
} async_node;

static shoal_code read_predicate(const shoal_tensor *predicate, size_t *output_index,
                                 shoal_error *error)
{
    if (predicate->dtype != SHOAL_BOOL || predicate->shape.rank != 0) {
        return shoal_fail(
            error, SHOAL_INVALID_ARGUMENT, "a predicate must be a scalar bool, not %s of shape %s",
            shoal_dtype_name(predicate->dtype), shoal_shape_format(&predicate->shape).text);
    }
    *output_index = *(const uint8_t *)predicate->data != 0;
    return SHOAL_OK;
}

static shoal_code run_merge(shoal_tensor **inputs, shoal_tensor **outputs, shoal_error *error)
{
    int32_t index = 0;
    while (inputs[index] == nullptr) {
        index++;
    }
    outputs[0] = shoal_tensor_take(&inputs[index]);
    SHOAL_TRY(shoal_tensor_new(SHOAL_INT32, SHOAL_SCALAR, &outputs[1], error));
    memcpy(outputs[1]->data, &index, sizeof index);
    return SHOAL_OK;
}

/* Executes a control flow or results operator, which only forwards its inputs. */
static shoal_code run_control_op(function_run *self, const shoal_operator *op,
                                 shoal_tensor **inputs, shoal_error *error)
{
    bool is_switch = op->kind == SHOAL_OPERATOR_SWITCH || op->kind == SHOAL_OPERATOR_SWITCH_N;
    for (size_t i = 0; i < op->input_count; i++) {
        if (inputs[i] != nullptr && (!op->forwards_references || (is_switch && i == 1))) {
            SHOAL_TRY(shoal_dereference(&inputs[i], error));
        }
    }
    size_t output_index = 0;
    switch (op->kind) {
    case SHOAL_OPERATOR_TRIGGER:
        return SHOAL_OK;
    case SHOAL_OPERATOR_MERGE:
        return run_merge(inputs, self->outputs, error);
    case SHOAL_OPERATOR_RESULTS:
        for (size_t i = 0; i < op->input_count; i++) {
            self->options.outputs[i] = shoal_tensor_take(&inputs[i]);
        }
        self->has_results = true;
        return SHOAL_OK;
    case SHOAL_OPERATOR_SWITCH:
        SHOAL_TRY(read_predicate(inputs[1], &output_index, error));
        break;
    case SHOAL_OPERATOR_SWITCH_N:
        SHOAL_TRY(shoal_select_branch(inputs[1], op->output_count, &output_index, error));
        break;
    default:
        break;
    }
    self->outputs[output_index] = shoal_tensor_take(&inputs[0]);
    return SHOAL_OK;
}

/* Not inlined, so that nested calls do not each keep a shoal_error on the stack. */
__attribute__((noinline)) static void
run_control_op_or_fail(function_run *self, const shoal_operator *op, shoal_tensor **inputs)
{
    shoal_error error;
    if (run_control_op(self, op, inputs, &error) != SHOAL_OK) {
        (void)shoal_operator_annotate_error(op, &error);
        shoal_request_context_fail(self->options.request_context, &error);
    }
}

/* Not inlined, for the same reason. */
__attribute__((noinline)) static void trace_node(shoal_request_context *request_context,
                                                 const shoal_node *node, int64_t start_ns,
                                                 shoal_tensor *const *outputs)
{
    shoal_error error;
    shoal_code code =
        shoal_step_trace_record(request_context->trace, node, start_ns, outputs, &error);
    shoal_request_context_check(request_context, code, &error);
}

/* `start_ns` is 0 unless the step is traced. */
static void finish_node(function_run *self, const shoal_node_instance *instance, int64_t start_ns,
                        shoal_tensor **outputs)
{
    if (instance->is_dead) {
        shoal_tensors_release(outputs, instance->node->op.output_count);
    } else if (SHOAL_UNLIKELY(start_ns != 0)) {
        trace_node(self->options.request_context, instance->node, start_ns, outputs);
    }
    shoal_propagator_finish_node(&self->propagator, instance, outputs);
}

static void resume_run(function_run *self);

static void on_async_node_done(shoal_op_execution *execution)
{
    async_node *node = SHOAL_CONTAINER_OF(execution, async_node, execution);
    function_run *self = node->owner;
    finish_node(self, &node->instance, node->start_ns, node->outputs);
    shoal_request_context_free(self->options.request_context, node);
    self->async_count--;
    resume_run(self);
}

static void start_async_node(function_run *self, const shoal_node_instance *instance,
                             int64_t start_ns)
{
    const shoal_operator *op = &instance->node->op;
    /* A receive is also charged for the rendezvous's copy of its key. */
    size_t key_bytes = op->kind == SHOAL_OPERATOR_RECEIVE ? strlen(op->transfer.key) : 0;
    async_node *node = shoal_request_context_allocate(
        self->options.request_context,
        sizeof *node + op->output_count * sizeof node->outputs[0] + key_bytes);
    if (node == nullptr) {
        return;
    }
    node->owner = self;
    node->instance = *instance;
    node->start_ns = start_ns;
    node->execution = (shoal_op_execution){
        .op = op,
        .request_context = self->options.request_context,
        .location = self->location,
        .inputs = shoal_node_instance_get_inputs(instance),
        .outputs = node->outputs,
        .on_done = on_async_node_done,
    };
    if (shoal_op_execution_start(&node->execution)) {
        finish_node(self, instance, start_ns, node->outputs);
        shoal_request_context_free(self->options.request_context, node);
    } else {
        self->async_count++;
    }
}

static void execute_node(function_run *self, shoal_node_instance instance)
{
    const shoal_operator *op = &instance.node->op;
    shoal_tensor **inputs = shoal_node_instance_get_inputs(&instance);
    instance.is_dead &= op->kind != SHOAL_OPERATOR_TRIGGER;
    bool is_traced = self->options.request_context->trace != nullptr;
    int64_t start_ns = SHOAL_UNLIKELY(is_traced) ? shoal_step_trace_get_time_ns() : 0;

    /* A dead send or receive still runs, since the other task waits for it. */
    bool is_transfer = op->kind == SHOAL_OPERATOR_SEND || op->kind == SHOAL_OPERATOR_RECEIVE;
    if (!instance.is_dead && op->kind >= SHOAL_OPERATOR_SWITCH) {
        run_control_op_or_fail(self, op, inputs);
    } else if (!instance.is_dead || is_transfer) {
        shoal_node_instance_get_location(&instance, &self->location);
        if (!shoal_op_try_run_inline(op, self->options.request_context, &self->location, inputs,
                                     self->outputs)) {
            start_async_node(self, &instance, start_ns);
            return;
        }
    }
    finish_node(self, &instance, start_ns, self->outputs);
}

static void on_resume(shoal_loop_task *task)
{
    function_run *self = SHOAL_CONTAINER_OF(task, function_run, resume_task);
    self->has_yielded = false;
    self->options.request_context->slice_cost = 0;
    resume_run(self);
}

/* Executes ready nodes. If the run is then complete, frees it and returns true. */
static bool execute_ready_nodes(function_run *self)
{
    shoal_request_context *request_context = self->options.request_context;
    shoal_propagator *propagator = &self->propagator;
    while (propagator->ready_count > 0 && !request_context->has_failed && !self->has_yielded) {
        if (shoal_request_context_should_yield(request_context)) {
            self->has_yielded = true;
            self->resume_task.run = on_resume;
            shoal_loop_post(request_context->loop, &self->resume_task);
        } else {
            request_context->slice_cost += SHOAL_NODE_COST;
            execute_node(self, propagator->ready[--propagator->ready_count]);
        }
    }
    if (self->has_yielded || self->async_count > 0) {
        return false;
    }
    if (!self->has_results && !request_context->has_failed) {
        shoal_request_context_failf(request_context, SHOAL_INVALID_ARGUMENT,
                                    "a result of \"%s\" has no value",
                                    self->options.function->name);
    }
    shoal_propagator_clear(propagator);
    shoal_request_context_free(request_context, self);
    return true;
}

static void resume_run(function_run *self)
{
    void (*on_done)(void *context) = self->options.on_done;
    void *context = self->options.context;
    if (execute_ready_nodes(self)) {
        on_done(context);
    }
}

bool shoal_function_run_start(const shoal_function_run_options *options)
{
    const shoal_graph_plan *plan = options->function->plan;
    function_run *self = shoal_request_context_allocate(
        options->request_context, sizeof *self + plan->output_count_max * sizeof self->outputs[0]);
    if (self == nullptr) {
        return true;
    }
    self->options = *options;
    self->location =
        (shoal_op_location){.function = options->function, .call_depth = options->call_depth};
    for (size_t i = 0; i < options->function->input_count; i++) {
        self->outputs[i] = options->borrows_inputs ? shoal_tensor_retain(options->inputs[i])
                                                   : shoal_tensor_take(&options->inputs[i]);
    }
    shoal_propagator_start(&self->propagator, options->request_context, plan, self->outputs);
    return execute_ready_nodes(self);
}
