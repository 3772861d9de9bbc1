/* A plan is a compiled function or graph: nodes with their outgoing edges, and frames with the
 * storage size of one iteration. It is immutable, so any number of runs may share it. */
#ifndef SHOAL_SERVER_EXECUTOR_PLAN_H
#define SHOAL_SERVER_EXECUTOR_PLAN_H

#include "server/executor/operator.h"

/* The maximum nesting depth of loops. */
constexpr int SHOAL_FRAME_DEPTH_MAX = 256;

/* The `output` of a control edge, which carries no value. */
constexpr uint32_t SHOAL_CONTROL_EDGE = UINT32_MAX;

typedef struct shoal_node shoal_node;

typedef struct shoal_edge {
    shoal_node *target;
    uint32_t output;
    uint32_t input;
    bool is_last_use; /* The output's reference is moved along this edge instead of retained. */
} shoal_edge;

/* An edge with its source, used during compilation before edges are grouped by source. */
typedef struct shoal_source_edge {
    shoal_node *source;
    shoal_edge edge;
} shoal_source_edge;

/* The body of a loop, or the top level of the function. */
typedef struct shoal_frame_plan {
    struct shoal_frame_plan *parent;
    unsigned depth;
    uint64_t name_hash;
    int64_t parallel_iterations;
    size_t node_count;
    size_t slot_count; /* One for each input of each node. */
    size_t enter_count;
    size_t next_iteration_count;
    shoal_node *exits;
} shoal_frame_plan;

struct shoal_node {
    shoal_operator op;
    shoal_edge *edges;
    size_t edge_count;
    uint32_t pending_count; /* Inputs to wait for. A Merge's data inputs count as one. */
    bool is_fused;          /* Merged into another node. It has no edges and never runs. */

    shoal_frame_plan *frame;
    shoal_frame_plan *entered_frame; /* Set only for an Enter. */
    size_t index_in_frame;
    size_t first_slot; /* The index of input 0 in an iteration's slots. */
    shoal_node *next_root;
    shoal_node *next_exit;

    char *timeline_label;   /* nullptr for the arguments and results nodes. */
    shoal_node *next_fused; /* Lists the nodes that were fused into this one. */
};

typedef struct shoal_graph_plan {
    shoal_node *nodes; /* The arguments node, the results node, then the body's nodes. */
    size_t node_count;
    shoal_edge *edges;
    shoal_frame_plan *frames; /* The top level is first. */
    shoal_node *roots;        /* A list of the nodes without inputs, except the arguments node. */
    size_t output_count_max;
} shoal_graph_plan;

/* Indices into shoal_graph_plan.nodes. */
constexpr size_t SHOAL_ARGUMENTS_NODE = 0;
constexpr size_t SHOAL_RESULTS_NODE = 1;
constexpr size_t SHOAL_FIRST_BODY_NODE = 2;

/* Compiles `function` and sets `function->plan`, unless another thread sets it first. May block to
 * load libtensorflow. */
[[nodiscard]] shoal_code shoal_graph_plan_compile(shoal_function *function,
                                                  shoal_client_context *client, shoal_error *error);

/* `plan` may be nullptr. */
void shoal_graph_plan_free(shoal_graph_plan *plan);

/* The fusion pass: replaces each tree of element-wise ops with one node. `source_edges` are ordered
 * by target and input. Afterwards, those whose source `is_fused` must be ignored. */
[[nodiscard]] shoal_code shoal_graph_plan_fuse(shoal_graph_plan *plan,
                                               shoal_source_edge *source_edges, size_t count,
                                               shoal_error *error);

/* The last pass: assigns each node to a frame. Fails on a cycle that is not a loop. */
[[nodiscard]] shoal_code shoal_graph_plan_assign_frames(shoal_graph_plan *plan, shoal_error *error);

#endif
