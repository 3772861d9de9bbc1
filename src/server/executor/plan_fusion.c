/* An element-wise node whose only outgoing edge leads to another element-wise node is fused into
 * it. A node that is not itself fused is the root of such a tree, and receives all the tree's
 * external inputs. No other node depends on a fused node, so the resulting order is a valid
 * schedule. */
#include <stdlib.h>

#include "base/error.h"
#include "server/executor/plan.h"
#include "server/kernels/fusion.h"

typedef struct node_inputs {
    shoal_source_edge *first; /* The node's incoming edges are [first, end). */
    shoal_source_edge *end;
    bool is_fusable;
} node_inputs;

typedef struct fusion_tree {
    const shoal_graph_plan *plan;
    const node_inputs *inputs; /* Indexed by node. */
    shoal_node *root;
    size_t node_count;
    shoal_fusion fusion;
} fusion_tree;

static bool can_fuse_edge(const shoal_source_edge *input)
{
    const shoal_operator *producer = &input->source->op;
    const shoal_operator *consumer = &input->edge.target->op;
    return input->source->edge_count == 1 && input->edge.output != SHOAL_CONTROL_EDGE &&
           producer->kind == SHOAL_OPERATOR_KERNEL && consumer->kind == SHOAL_OPERATOR_KERNEL &&
           shoal_can_fuse(producer->kernel, consumer->kernel);
}

/* Moves the kernels of `node` and its fusable producers into `self->fusion`. Returns the operand
 * index of the node's result. */
static size_t add_steps(fusion_tree *self, shoal_node *node)
{
    shoal_fusion *fusion = &self->fusion;
    shoal_fusion_step step = {.kernel = node->op.kernel};
    node->op.kernel = nullptr;
    node->op.input_count = node->pending_count = 0;
    self->node_count++;

    const node_inputs *own_inputs = &self->inputs[node - self->plan->nodes];
    for (shoal_source_edge *input = own_inputs->first; input != own_inputs->end; input++) {
        shoal_node *source = input->source;
        if (self->inputs[source - self->plan->nodes].is_fusable &&
            self->node_count < SHOAL_FUSION_STEPS_MAX) {
            step.operands[input->edge.input] = add_steps(self, source);
            source->is_fused = true;
            source->next_fused = self->root->next_fused;
            self->root->next_fused = source;
            source->edge_count = 0;
            continue;
        }
        if (input->edge.output != SHOAL_CONTROL_EDGE) {
            step.operands[input->edge.input] = fusion->input_count;
            input->edge.input = (uint32_t)fusion->input_count++;
        }
        input->edge.target = self->root;
        self->root->pending_count++;
    }
    fusion->steps[fusion->step_count] = step;
    return SHOAL_FUSION_FIRST_RESULT + fusion->step_count++;
}

static shoal_code fuse_tree(const shoal_graph_plan *plan, const node_inputs *inputs, size_t root,
                            shoal_error *error)
{
    bool has_fusable_input = false;
    for (const shoal_source_edge *input = inputs[root].first; input != inputs[root].end; input++) {
        has_fusable_input |= inputs[input->source - plan->nodes].is_fusable;
    }
    if (!has_fusable_input || inputs[root].is_fusable) {
        return SHOAL_OK;
    }
    fusion_tree self = {.plan = plan, .inputs = inputs, .root = &plan->nodes[root]};
    add_steps(&self, self.root);
    self.root->op.input_count = self.fusion.input_count;
    return shoal_fusion_kernel_new(&self.fusion, &self.root->op.kernel, error);
}

shoal_code shoal_graph_plan_fuse(shoal_graph_plan *plan, shoal_source_edge *source_edges,
                                 size_t count, shoal_error *error)
{
    node_inputs *inputs = calloc(plan->node_count, sizeof *inputs);
    if (inputs == nullptr) {
        return shoal_fail_memory(error, "a plan");
    }
    for (shoal_source_edge *input = source_edges; input < source_edges + count; input++) {
        node_inputs *target = &inputs[input->edge.target - plan->nodes];
        target->first = target->first != nullptr ? target->first : input;
        target->end = input + 1;
        inputs[input->source - plan->nodes].is_fusable = can_fuse_edge(input);
    }
    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < plan->node_count && code == SHOAL_OK; i++) {
        code = fuse_tree(plan, inputs, i, error);
    }
    free(inputs);
    return code;
}
