/* The statistics of one traced step, from which TensorFlow draws its timeline. Confined to the
 * request's event loop. */
#ifndef SHOAL_SERVER_EXECUTOR_STEP_TRACE_H
#define SHOAL_SERVER_EXECUTOR_STEP_TRACE_H

#include "proto/worker.pb-c.h"
#include "rpc/codec/zero_copy_codec.h"
#include "server/executor/plan.h"

/* Further node executions of a step are not recorded. */
constexpr size_t SHOAL_TRACED_NODES_MAX = 131072;

/* Initialize it with `{}`. */
typedef struct shoal_step_trace {
    Shoal__Tf__NodeExecStats **nodes;
    size_t node_count;
    size_t node_capacity;
    shoal_outgoing_message memory; /* Backs the elements of `nodes`. */
} shoal_step_trace;

void shoal_step_trace_clear(shoal_step_trace *trace);

/* Returns nanoseconds since the Unix epoch, the clock that all tasks of a timeline share. */
int64_t shoal_step_trace_get_time_ns(void);

/* Records that `node` ran from `start_ns` until now and produced `outputs`. The nodes that were
 * fused into it are recorded with no duration. As in TensorFlow, sends and receives are omitted. */
[[nodiscard]] shoal_code shoal_step_trace_record(shoal_step_trace *trace, const shoal_node *node,
                                                 int64_t start_ns, shoal_tensor *const *outputs,
                                                 shoal_error *error);

/* Returns "name = Op(input, ...)", which the caller frees, or nullptr if out of memory. */
char *shoal_format_timeline_label(const Shoal__Tf__NodeDef *definition);

#endif
