/* Assigns each node to the frame of its inputs. The output of an Enter is in the loop that it
 * names, that of an Exit is in the parent frame, and any other output is in its node's frame. Nodes
 * are visited in topological order, ignoring edges from NextIteration, the only legal back
 * edges. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash_table.h"
#include "server/executor/plan.h"

typedef struct named_frame {
    UT_hash_handle hh;
    shoal_frame_plan *frame;
} named_frame;

typedef struct traversal {
    shoal_graph_plan *plan;
    size_t *unvisited_inputs; /* Indexed by node. */
    shoal_node **order;
    size_t ordered_count;
    named_frame *names; /* Storage for the entries of `by_name`. */
    named_frame *by_name;
    size_t frame_count;
    shoal_error *error;
} traversal;

/* MurmurHash64A with TensorFlow's seed. The frame id is part of rendezvous keys, so it must match
 * TensorFlow's. */
static uint64_t hash_name(const char *name)
{
    const uint64_t multiplier = UINT64_C(0xc6a4a7935bd1e995);
    size_t remaining_bytes = strlen(name);
    uint64_t hash = UINT64_C(0xDECAFCAFFE) ^ (remaining_bytes * multiplier);
    for (; remaining_bytes >= 8; name += 8, remaining_bytes -= 8) {
        uint64_t word;
        memcpy(&word, name, 8);
        word *= multiplier;
        hash = (hash ^ (word ^ word >> 47) * multiplier) * multiplier;
    }
    if (remaining_bytes > 0) {
        uint64_t tail = 0;
        memcpy(&tail, name, remaining_bytes);
        hash = (hash ^ tail) * multiplier;
    }
    hash = (hash ^ hash >> 47) * multiplier;
    return hash ^ hash >> 47;
}

static shoal_code fail_node(const traversal *state, const shoal_node *node, const char *message)
{
    shoal_error_set(state->error, SHOAL_INVALID_ARGUMENT, "%s", message);
    return shoal_operator_annotate_error(&node->op, state->error);
}

static shoal_code enter_frame(traversal *state, shoal_node *enter)
{
    const char *name = enter->op.enter.frame_name;
    named_frame *named;
    HASH_FIND_STR(state->by_name, name, named);
    if (named == nullptr) {
        if (enter->frame->depth == SHOAL_FRAME_DEPTH_MAX) {
            return shoal_fail(state->error, SHOAL_INVALID_ARGUMENT,
                              "loops are nested deeper than the limit of %d",
                              SHOAL_FRAME_DEPTH_MAX);
        }
        named = &state->names[state->frame_count];
        named->frame = &state->plan->frames[state->frame_count++];
        *named->frame = (shoal_frame_plan){
            .parent = enter->frame,
            .depth = enter->frame->depth + 1,
            .name_hash = hash_name(name),
            .parallel_iterations = enter->op.enter.parallel_iterations,
        };
        HASH_ADD_KEYPTR(hh, state->by_name, name, strlen(name), named);
        if (HASH_ADD_FAILED(named)) {
            return shoal_fail_memory(state->error, "a plan");
        }
    }
    if (named->frame->parent != enter->frame) {
        return fail_node(state, enter, "its loop is also entered from another frame");
    }
    enter->entered_frame = named->frame;
    named->frame->enter_count++;
    return SHOAL_OK;
}

/* Assigns `node` its index and input slots in its frame, and sets the frame of its outputs. */
static shoal_code assign_node(traversal *state, shoal_node *node, shoal_frame_plan **output_frame)
{
    shoal_frame_plan *frame = *output_frame = node->frame;
    node->index_in_frame = frame->node_count++;
    node->first_slot = frame->slot_count;
    frame->slot_count += node->op.input_count;

    shoal_operator_kind kind = node->op.kind;
    if ((kind == SHOAL_OPERATOR_EXIT || kind == SHOAL_OPERATOR_NEXT_ITERATION) &&
        frame->parent == nullptr) {
        return fail_node(state, node, "it is not in a loop");
    }
    if (kind == SHOAL_OPERATOR_RESULTS && frame->parent != nullptr) {
        return fail_node(state, node, "a result is inside a loop");
    }
    if (kind == SHOAL_OPERATOR_ENTER) {
        SHOAL_TRY(enter_frame(state, node));
        *output_frame = node->entered_frame;
    } else if (kind == SHOAL_OPERATOR_EXIT) {
        node->next_exit = frame->exits;
        frame->exits = node;
        *output_frame = frame->parent;
    }
    frame->next_iteration_count += kind == SHOAL_OPERATOR_NEXT_ITERATION;
    return SHOAL_OK;
}

static shoal_code visit_node(traversal *state, shoal_node *node)
{
    shoal_frame_plan *output_frame;
    SHOAL_TRY(assign_node(state, node, &output_frame));
    for (size_t i = 0; i < node->edge_count; i++) {
        shoal_node *target = node->edges[i].target;
        if (target->frame != nullptr && target->frame != output_frame) {
            return fail_node(state, target, "its inputs come from different frames");
        }
        target->frame = output_frame;
        if (node->op.kind != SHOAL_OPERATOR_NEXT_ITERATION &&
            --state->unvisited_inputs[target - state->plan->nodes] == 0) {
            state->order[state->ordered_count++] = target;
        }
    }
    return SHOAL_OK;
}

static void find_roots(traversal *state)
{
    shoal_graph_plan *plan = state->plan;
    for (const shoal_node *node = plan->nodes; node < plan->nodes + plan->node_count; node++) {
        for (size_t i = 0; i < node->edge_count; i++) {
            state->unvisited_inputs[node->edges[i].target - plan->nodes] +=
                node->op.kind != SHOAL_OPERATOR_NEXT_ITERATION;
        }
    }
    for (shoal_node *node = plan->nodes; node < plan->nodes + plan->node_count; node++) {
        if (node->pending_count > 0) {
            continue;
        }
        node->frame = plan->frames;
        state->order[state->ordered_count++] = node;
        if (node->op.kind != SHOAL_OPERATOR_ARGUMENTS && !node->is_fused) {
            node->next_root = plan->roots;
            plan->roots = node;
        }
    }
}

static shoal_code visit_nodes(traversal *state)
{
    find_roots(state);
    for (size_t i = 0; i < state->ordered_count; i++) {
        SHOAL_TRY(visit_node(state, state->order[i]));
    }
    if (state->ordered_count < state->plan->node_count) {
        return shoal_fail(state->error, SHOAL_INVALID_ARGUMENT,
                          "%zu nodes depend on a cycle that is not a loop",
                          state->plan->node_count - state->ordered_count);
    }
    return SHOAL_OK;
}

shoal_code shoal_graph_plan_assign_frames(shoal_graph_plan *plan, shoal_error *error)
{
    size_t frames_max = 1;
    for (size_t i = 0; i < plan->node_count; i++) {
        frames_max += plan->nodes[i].op.kind == SHOAL_OPERATOR_ENTER;
    }
    plan->frames = calloc(frames_max, sizeof *plan->frames);
    traversal state = {
        .plan = plan,
        .unvisited_inputs = calloc(plan->node_count + 1, sizeof *state.unvisited_inputs),
        .order = calloc(plan->node_count + 1, sizeof *state.order),
        .names = calloc(frames_max, sizeof *state.names),
        .frame_count = 1,
        .error = error,
    };
    bool has_memory = plan->frames != nullptr && state.unvisited_inputs != nullptr &&
                      state.order != nullptr && state.names != nullptr;
    shoal_code code = has_memory ? visit_nodes(&state) : shoal_fail_memory(error, "a plan");
    HASH_CLEAR(hh, state.by_name);
    free(state.names);
    free(state.order);
    free(state.unvisited_inputs);
    return code;
}
