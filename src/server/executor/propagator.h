/* Propagates values through one run of a plan, and tracks which nodes are ready. It executes
 * nothing: the function run pops a ready node, executes it and passes its outputs back.
 *
 * A node is ready when all its data and control inputs have arrived. A dead value is nullptr, and a
 * node with a dead input is dead. Merge is the exception: it takes its first live input, and is
 * dead only if all its inputs are dead or its loop is.
 *
 * Each execution of a loop has a frame, and each iteration in the frame has its own node states.
 * Enter feeds the first iteration, or all if it is constant; a live NextIteration feeds the next; a
 * live Exit feeds the iteration that entered the loop. Iterations overlap, but retire in order. The
 * frame retires with its last iteration, and each Exit that was never live then outputs a dead
 * value. */
#ifndef SHOAL_SERVER_EXECUTOR_PROPAGATOR_H
#define SHOAL_SERVER_EXECUTOR_PROPAGATOR_H

#include "server/executor/execution.h"
#include "server/executor/plan.h"

typedef struct shoal_iteration shoal_iteration;

/* A node in an iteration. */
typedef struct shoal_node_instance {
    const shoal_node *node;
    shoal_iteration *iteration;
    bool is_dead;
} shoal_node_instance;

typedef struct shoal_propagator {
    shoal_request_context *request_context; /* Failed on an allocation failure or invalid plan. */
    struct shoal_loop_frame *frames;

    /* A stack, so that a value is consumed while it is in the CPU cache, and is freed early. */
    shoal_node_instance *ready;
    size_t ready_count;
    size_t ready_capacity;
} shoal_propagator;

/* Makes the plan's roots ready, and takes ownership of `arguments` and delivers them to their
 * consumers. The caller clears `propagator`, on failure too. */
void shoal_propagator_start(shoal_propagator *propagator, shoal_request_context *request_context,
                            const shoal_graph_plan *plan, shoal_tensor **arguments);
void shoal_propagator_clear(shoal_propagator *propagator);

/* Returns the input array of `instance`, which is valid until shoal_propagator_finish_node. */
shoal_tensor **shoal_node_instance_get_inputs(const shoal_node_instance *instance);

/* Sets the `frame_id` and `iteration` of `location`. */
void shoal_node_instance_get_location(const shoal_node_instance *instance,
                                      shoal_op_location *location);

/* Releases the inputs of `instance`, takes ownership of `outputs`, and delivers them. */
void shoal_propagator_finish_node(shoal_propagator *propagator, const shoal_node_instance *instance,
                                  shoal_tensor **outputs);

#endif
