#include "server/executor/step_trace.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/array.h"
#include "base/error.h"
#include "rpc/codec/tensor_codec.h"
#include "server/kernels/variable.h"

constexpr int64_t NS_PER_MICROSECOND = 1000;
constexpr int64_t NS_PER_SECOND = 1000000000;

typedef struct output_record {
    Shoal__Tf__NodeOutput output;
    Shoal__Tf__TensorDescription tensor;
    Shoal__Tf__AllocationDescription allocation;
} output_record;

void shoal_step_trace_clear(shoal_step_trace *trace)
{
    free(trace->nodes);
    shoal_outgoing_clear(&trace->memory);
}

int64_t shoal_step_trace_get_time_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

/* The names are copied, since the step's functions may be removed before the response is sent. */
static shoal_code append_node(shoal_step_trace *trace, const shoal_node *node, int64_t start_ns,
                              int64_t duration_ns, shoal_error *error)
{
    Shoal__Tf__NodeExecStats *stats =
        shoal_proto_arena_allocate(&trace->memory.arena, sizeof *stats + strlen(node->op.name) +
                                                             strlen(node->timeline_label) + 2);
    if (stats == nullptr ||
        !SHOAL_ARRAY_RESERVE(trace->nodes, trace->node_capacity, trace->node_count + 1)) {
        return shoal_fail_memory(error, "step statistics");
    }
    shoal__tf__node_exec_stats__init(stats);
    stats->node_name = (char *)(stats + 1);
    stats->timeline_label = stpcpy(stats->node_name, node->op.name) + 1;
    stpcpy(stats->timeline_label, node->timeline_label);
    stats->all_start_nanos = start_ns;
    stats->all_start_micros = start_ns / NS_PER_MICROSECOND;
    stats->all_end_rel_nanos = stats->op_end_rel_nanos = duration_ns;
    stats->all_end_rel_micros = stats->op_end_rel_micros = duration_ns / NS_PER_MICROSECOND;
    trace->nodes[trace->node_count++] = stats;
    return SHOAL_OK;
}

static shoal_code describe_output(shoal_step_trace *trace, const shoal_tensor *value, size_t slot,
                                  Shoal__Tf__NodeOutput **out, shoal_error *error)
{
    output_record *record = shoal_proto_arena_allocate(&trace->memory.arena, sizeof *record);
    if (record == nullptr) {
        return shoal_fail_memory(error, "step statistics");
    }
    shoal__tf__node_output__init(&record->output);
    shoal__tf__tensor_description__init(&record->tensor);
    shoal__tf__allocation_description__init(&record->allocation);
    record->output.slot = (int32_t)slot;
    record->output.tensor_description = &record->tensor;
    record->tensor.allocation_description = &record->allocation;
    record->allocation.allocator_name = "cpu";
    record->allocation.requested_bytes = (int64_t)shoal_estimate_value_bytes(value);
    record->allocation.allocated_bytes = record->allocation.requested_bytes;
    *out = &record->output;

    const shoal_variable_spec *spec =
        value->is_reference ? &shoal_variable_from_handle(value)->spec : nullptr;
    record->tensor.dtype = (int32_t)(spec != nullptr ? spec->dtype : value->dtype);
    return shoal_shape_encode(spec != nullptr ? &spec->shape : &value->shape, &trace->memory,
                              &record->tensor.shape, error);
}

static shoal_code describe_outputs(shoal_step_trace *trace, Shoal__Tf__NodeExecStats *stats,
                                   shoal_tensor *const *outputs, size_t output_count,
                                   shoal_error *error)
{
    stats->output =
        shoal_proto_arena_allocate(&trace->memory.arena, output_count * sizeof *stats->output);
    if (stats->output == nullptr) {
        return shoal_fail_memory(error, "step statistics");
    }
    for (size_t i = 0; i < output_count; i++) {
        if (outputs[i] != nullptr) {
            SHOAL_TRY(
                describe_output(trace, outputs[i], i, &stats->output[stats->n_output++], error));
        }
    }
    return SHOAL_OK;
}

shoal_code shoal_step_trace_record(shoal_step_trace *trace, const shoal_node *node,
                                   int64_t start_ns, shoal_tensor *const *outputs,
                                   shoal_error *error)
{
    bool is_transfer =
        node->op.kind == SHOAL_OPERATOR_SEND || node->op.kind == SHOAL_OPERATOR_RECEIVE;
    if (is_transfer || node->timeline_label == nullptr ||
        trace->node_count >= SHOAL_TRACED_NODES_MAX) {
        return SHOAL_OK;
    }
    int64_t duration_ns = shoal_step_trace_get_time_ns() - start_ns;
    for (const shoal_node *fused = node->next_fused; fused != nullptr; fused = fused->next_fused) {
        SHOAL_TRY(append_node(trace, fused, start_ns, 0, error));
    }
    SHOAL_TRY(append_node(trace, node, start_ns, duration_ns > 0 ? duration_ns : 0, error));
    return describe_outputs(trace, trace->nodes[trace->node_count - 1], outputs,
                            node->op.output_count, error);
}

char *shoal_format_timeline_label(const Shoal__Tf__NodeDef *definition)
{
    size_t label_bytes = strlen(definition->name) + strlen(definition->op) + sizeof " = ()";
    for (size_t i = 0; i < definition->n_input; i++) {
        label_bytes += strlen(", ") + strlen(definition->input[i]);
    }
    char *label = malloc(label_bytes);
    if (label == nullptr) {
        return nullptr;
    }
    char *end = stpcpy(stpcpy(label, definition->name), " = ");
    end = stpcpy(stpcpy(end, definition->op), "(");
    for (size_t i = 0; i < definition->n_input; i++) {
        end = stpcpy(stpcpy(end, i > 0 ? ", " : ""), definition->input[i]);
    }
    stpcpy(end, ")");
    return label;
}
