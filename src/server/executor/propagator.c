#include "server/executor/propagator.h"

#include <stdlib.h>

#include <utlist.h>

#include "base/array.h"

constexpr size_t READY_CAPACITY_MIN = 32;

typedef struct node_state {
    uint32_t arrived_count;
    uint32_t dead_value_count; /* Used only by Merge, as is `has_selected_input`. */
    bool has_selected_input;
    bool is_dead;
} node_state;

struct shoal_iteration {
    struct shoal_loop_frame *frame;
    shoal_iteration *next;
    struct shoal_loop_frame *entering_frames; /* Child frames with Enter nodes still to run. */
    uint64_t number;
    size_t outstanding_count; /* Ready or running nodes, plus child frames. */
    node_state *states;
    shoal_tensor *slots[];
};

/* The output of an Enter or NextIteration, kept for an iteration that has not begun. */
typedef struct saved_value {
    const shoal_node *node;
    shoal_tensor *value;
} saved_value;

typedef struct shoal_loop_frame {
    struct shoal_loop_frame *prev, *next;
    struct shoal_loop_frame *next_entering;
    const shoal_frame_plan *plan;
    shoal_iteration *parent; /* nullptr at the top level. */
    uint64_t id;
    size_t missing_enter_count;

    shoal_iteration *oldest;
    shoal_iteration *newest;
    uint64_t iteration_count;

    saved_value *constants;
    size_t constant_count;
    saved_value *deferred;
    size_t deferred_count;
    bool *has_exited; /* Indexed by the Exit's `index_in_frame`. */
} shoal_loop_frame;

static void make_ready(shoal_propagator *propagator, shoal_iteration *iteration,
                       const shoal_node *node, bool is_dead)
{
    if (!SHOAL_ARRAY_RESERVE(propagator->ready, propagator->ready_capacity,
                             shoal_max(propagator->ready_count + 1, READY_CAPACITY_MIN))) {
        shoal_request_context_fail_memory(propagator->request_context, "a run's ready nodes");
        return;
    }
    propagator->ready[propagator->ready_count++] = (shoal_node_instance){node, iteration, is_dead};
    iteration->outstanding_count++;
}

/* Returns whether `value` determines the Merge's output: it is the first live input, a dead Enter,
 * or the last dead input. */
static bool select_merge_input(const shoal_node *merge, node_state *state, const shoal_node *source,
                               const shoal_tensor *value)
{
    if (state->has_selected_input) {
        return false;
    }
    state->has_selected_input = value != nullptr || source->op.kind == SHOAL_OPERATOR_ENTER ||
                                ++state->dead_value_count == merge->op.input_count;
    return state->has_selected_input;
}

/* Delivers `outputs`, whose ownership it takes, to the consumers of `source` in `iteration`. */
static void deliver_outputs(shoal_propagator *propagator, shoal_iteration *iteration,
                            const shoal_node *source, shoal_tensor **outputs, bool is_dead)
{
    for (const shoal_edge *edge = source->edges; edge < source->edges + source->edge_count;
         edge++) {
        const shoal_node *target = edge->target;
        node_state *state = &iteration->states[target->index_in_frame];
        bool is_merge = target->op.kind == SHOAL_OPERATOR_MERGE;
        if (edge->output == SHOAL_CONTROL_EDGE) {
            state->is_dead |= is_dead && !is_merge;
        } else if (is_merge && !select_merge_input(target, state, source, outputs[edge->output])) {
            continue;
        } else if (outputs[edge->output] == nullptr) {
            state->is_dead = true;
        } else {
            iteration->slots[target->first_slot + edge->input] =
                edge->is_last_use ? shoal_tensor_take(&outputs[edge->output])
                                  : shoal_tensor_retain(outputs[edge->output]);
        }
        if (++state->arrived_count == target->pending_count) {
            make_ready(propagator, iteration, target, state->is_dead);
        }
    }
    shoal_tensors_release(outputs, source->op.output_count);
}

static void deliver_constant(shoal_propagator *propagator, shoal_iteration *iteration,
                             saved_value constant)
{
    shoal_tensor *value = constant.value != nullptr ? shoal_tensor_retain(constant.value) : nullptr;
    deliver_outputs(propagator, iteration, constant.node, &value, value == nullptr);
}

static bool begin_iteration(shoal_propagator *propagator, shoal_loop_frame *frame)
{
    const shoal_frame_plan *plan = frame->plan;
    shoal_iteration *iteration = shoal_request_context_allocate(
        propagator->request_context, sizeof *iteration +
                                         plan->slot_count * sizeof iteration->slots[0] +
                                         plan->node_count * sizeof iteration->states[0]);
    if (iteration == nullptr) {
        return false;
    }
    iteration->frame = frame;
    iteration->number = frame->iteration_count++;
    iteration->states = (node_state *)(iteration->slots + plan->slot_count);
    *(frame->oldest != nullptr ? &frame->newest->next : &frame->oldest) = iteration;
    frame->newest = iteration;

    for (size_t i = 0; i < frame->constant_count; i++) {
        deliver_constant(propagator, iteration, frame->constants[i]);
    }
    for (size_t i = 0; i < frame->deferred_count; i++) {
        deliver_outputs(propagator, iteration, frame->deferred[i].node, &frame->deferred[i].value,
                        false);
    }
    frame->deferred_count = 0;
    return true;
}

static void free_oldest_iteration(shoal_propagator *propagator, shoal_loop_frame *frame)
{
    shoal_iteration *oldest = frame->oldest;
    frame->oldest = oldest->next;
    shoal_tensors_release(oldest->slots, frame->plan->slot_count);
    shoal_request_context_free(propagator->request_context, oldest);
}

/* TensorFlow's Hash64Combine. */
static uint64_t combine_hashes(uint64_t a, uint64_t b)
{
    return a ^ (b + UINT64_C(0x9e3779b97f4a7800) + (a << 10) + (a >> 4));
}

/* Creates a frame and its first iteration. Returns nullptr if the request has failed. */
static shoal_loop_frame *begin_frame(shoal_propagator *propagator, const shoal_frame_plan *plan,
                                     shoal_iteration *parent)
{
    size_t saved_count = plan->enter_count + plan->next_iteration_count;
    size_t flag_count = plan->exits != nullptr ? plan->node_count : 0;
    shoal_loop_frame *frame = shoal_request_context_allocate(
        propagator->request_context,
        sizeof *frame + saved_count * sizeof(saved_value) + flag_count);
    if (frame == nullptr) {
        return nullptr;
    }
    frame->plan = plan;
    frame->parent = parent;
    frame->missing_enter_count = plan->enter_count;
    frame->constants = (saved_value *)(frame + 1);
    frame->deferred = frame->constants + plan->enter_count;
    frame->has_exited = (bool *)(frame->constants + saved_count);
    if (parent != nullptr) {
        frame->id =
            combine_hashes(parent->frame->id, combine_hashes(parent->number, plan->name_hash));
        parent->outstanding_count++;
        LL_PREPEND2(parent->entering_frames, frame, next_entering);
    }
    DL_PREPEND(propagator->frames, frame);
    return begin_iteration(propagator, frame) ? frame : nullptr;
}

static void free_frame(shoal_propagator *propagator, shoal_loop_frame *frame)
{
    while (frame->oldest != nullptr) {
        free_oldest_iteration(propagator, frame);
    }
    for (size_t i = 0; i < frame->constant_count; i++) {
        shoal_tensor_release(frame->constants[i].value);
    }
    for (size_t i = 0; i < frame->deferred_count; i++) {
        shoal_tensor_release(frame->deferred[i].value);
    }
    DL_DELETE(propagator->frames, frame);
    shoal_request_context_free(propagator->request_context, frame);
}

/* Frees the completed iterations of `frame` in order. Returns whether any iteration remains. */
static bool retire_iterations(shoal_propagator *propagator, shoal_loop_frame *frame)
{
    while (frame->missing_enter_count == 0 && frame->oldest != nullptr &&
           frame->oldest->outstanding_count == 0) {
        free_oldest_iteration(propagator, frame);
        if (frame->deferred_count > 0) {
            begin_iteration(propagator, frame);
        }
    }
    return frame->oldest != nullptr;
}

/* Retires the completed iterations of `frame`, then the frame and its ancestors as they
 * complete. */
static void retire_frames(shoal_propagator *propagator, shoal_loop_frame *frame)
{
    while (frame->parent != nullptr && !retire_iterations(propagator, frame)) {
        shoal_iteration *parent = frame->parent;
        for (const shoal_node *exit = frame->plan->exits; exit != nullptr; exit = exit->next_exit) {
            if (!frame->has_exited[exit->index_in_frame]) {
                deliver_outputs(propagator, parent, exit, &(shoal_tensor *){nullptr}, true);
            }
        }
        free_frame(propagator, frame);
        parent->outstanding_count--;
        frame = parent->frame;
    }
}

static shoal_loop_frame *find_or_begin_frame(shoal_propagator *propagator,
                                             const shoal_frame_plan *plan, shoal_iteration *parent)
{
    shoal_loop_frame *frame;
    LL_SEARCH_SCALAR2(parent->entering_frames, frame, plan, plan, next_entering);
    return frame != nullptr ? frame : begin_frame(propagator, plan, parent);
}

static void propagate_enter(shoal_propagator *propagator, const shoal_node_instance *enter,
                            shoal_tensor **value)
{
    shoal_loop_frame *frame =
        find_or_begin_frame(propagator, enter->node->entered_frame, enter->iteration);
    if (frame == nullptr) {
        return;
    }
    if (enter->node->op.enter.is_constant) {
        saved_value constant = {enter->node, shoal_tensor_take(value)};
        frame->constants[frame->constant_count++] = constant;
        for (shoal_iteration *iteration = frame->oldest; iteration != nullptr;
             iteration = iteration->next) {
            deliver_constant(propagator, iteration, constant);
        }
    } else {
        deliver_outputs(propagator, frame->oldest, enter->node, value, enter->is_dead);
    }
    if (--frame->missing_enter_count == 0) {
        LL_DELETE2(enter->iteration->entering_frames, frame, next_entering);
    }
    retire_frames(propagator, frame);
}

static void propagate_next_iteration(shoal_propagator *propagator,
                                     const shoal_node_instance *next_iteration,
                                     shoal_tensor **value)
{
    shoal_iteration *iteration = next_iteration->iteration;
    shoal_loop_frame *frame = iteration->frame;
    if (iteration->next != nullptr) {
        deliver_outputs(propagator, iteration->next, next_iteration->node, value, false);
        return;
    }
    frame->deferred[frame->deferred_count++] =
        (saved_value){next_iteration->node, shoal_tensor_take(value)};
    if (frame->iteration_count - frame->oldest->number <
        (uint64_t)frame->plan->parallel_iterations) {
        begin_iteration(propagator, frame);
    }
}

static void propagate_exit(shoal_propagator *propagator, const shoal_node_instance *exit,
                           shoal_tensor **value)
{
    shoal_loop_frame *frame = exit->iteration->frame;
    if (frame->has_exited[exit->node->index_in_frame]) {
        shoal_request_context_failf(propagator->request_context, SHOAL_INVALID_ARGUMENT,
                                    "node \"%s\" leaves its loop more than once",
                                    exit->node->op.name);
        return;
    }
    frame->has_exited[exit->node->index_in_frame] = true;
    deliver_outputs(propagator, frame->parent, exit->node, value, false);
}

static void propagate_outputs(shoal_propagator *propagator, const shoal_node_instance *instance,
                              shoal_tensor **outputs)
{
    shoal_operator_kind kind = instance->node->op.kind;
    if (kind == SHOAL_OPERATOR_ENTER) {
        propagate_enter(propagator, instance, outputs);
    } else if (kind != SHOAL_OPERATOR_NEXT_ITERATION && kind != SHOAL_OPERATOR_EXIT) {
        deliver_outputs(propagator, instance->iteration, instance->node, outputs,
                        instance->is_dead);
    } else if (!instance->is_dead) {
        (kind == SHOAL_OPERATOR_EXIT ? propagate_exit
                                     : propagate_next_iteration)(propagator, instance, outputs);
    }
}

void shoal_propagator_finish_node(shoal_propagator *propagator, const shoal_node_instance *instance,
                                  shoal_tensor **outputs)
{
    shoal_tensors_release(shoal_node_instance_get_inputs(instance), instance->node->op.input_count);
    if (!propagator->request_context->has_failed) {
        propagate_outputs(propagator, instance, outputs);
    }
    if (propagator->request_context->has_failed) {
        shoal_tensors_release(outputs, instance->node->op.output_count);
    } else if (--instance->iteration->outstanding_count == 0) {
        retire_frames(propagator, instance->iteration->frame);
    }
}

void shoal_propagator_start(shoal_propagator *propagator, shoal_request_context *request_context,
                            const shoal_graph_plan *plan, shoal_tensor **arguments)
{
    *propagator = (shoal_propagator){.request_context = request_context};
    const shoal_node *source = &plan->nodes[SHOAL_ARGUMENTS_NODE];
    const shoal_loop_frame *top = begin_frame(propagator, plan->frames, nullptr);
    if (top == nullptr) {
        shoal_tensors_release(arguments, source->op.output_count);
        return;
    }
    for (const shoal_node *root = plan->roots; root != nullptr; root = root->next_root) {
        make_ready(propagator, top->oldest, root, false);
    }
    deliver_outputs(propagator, top->oldest, source, arguments, false);
}

void shoal_propagator_clear(shoal_propagator *propagator)
{
    while (propagator->frames != nullptr) {
        free_frame(propagator, propagator->frames);
    }
    free(propagator->ready);
}

shoal_tensor **shoal_node_instance_get_inputs(const shoal_node_instance *instance)
{
    return &instance->iteration->slots[instance->node->first_slot];
}

void shoal_node_instance_get_location(const shoal_node_instance *instance,
                                      shoal_op_location *location)
{
    location->frame_id = instance->iteration->frame->id;
    location->iteration = instance->iteration->number;
}
