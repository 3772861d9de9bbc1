#include "group/transport/net_transport.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "group/core/agreement_message.h"
#include "group/transport/link_set.h"

/* Received data is reduced in chunks of this size, while it is still in the cache. */
constexpr size_t STAGING_BYTES = 128 * SHOAL_KIB;

typedef struct shoal_net_transport {
    shoal_transport_context *context;
    shoal_topology *topology;
    shoal_link_set *links;
    shoal_agreement_step agreement_steps[SHOAL_AGREEMENT_STEPS_MAX];
    uint32_t agreement_step_count;

    /* Three buffers of SHOAL_AGREEMENT_MESSAGE_BYTES_MAX, which are swapped instead of copied. */
    shoal_agreement_message *own_message;
    shoal_agreement_message *peer_message;
    shoal_agreement_message *result; /* The fully merged message of the last collective. */

    shoal_schedule_step *steps;
    char *scratch;
    char *staging;
} shoal_net_transport;

/* Returns nullptr if allocation fails. */
static shoal_topology *build_topology(const shoal_transport_context *context)
{
    uint32_t size = context->view->size;
    uint64_t *host_ids = malloc(size * sizeof *host_ids);
    if (host_ids == nullptr) {
        return nullptr;
    }
    for (uint32_t rank = 0; rank < size; rank++) {
        host_ids[rank] = shoal_transport_get_host_id(context, rank);
    }
    shoal_topology *topology = shoal_topology_new(host_ids, size);
    free(host_ids);
    return topology;
}

static void close_transport(void *state)
{
    shoal_net_transport *net = state;
    shoal_link_set_free(net->links);
    free(net->topology);
    free(net->own_message);
    free(net->peer_message);
    free(net->result);
    free(net->steps);
    free(net->scratch);
    free(net->staging);
    free(net);
}

static shoal_code open_transport(shoal_transport_context *context, void **state, shoal_error *error)
{
    shoal_topology *topology = build_topology(context);
    shoal_net_transport *net = topology != nullptr ? malloc(sizeof *net) : nullptr;
    if (net == nullptr) {
        free(topology);
        return shoal_fail_memory(error, "the network transport");
    }
    uint32_t host = topology->host_of[context->view->rank];
    shoal_waiter_set_local_size(context->waiter, shoal_topology_get_local_size(topology, host));
    size_t steps_max = shoal_schedule_get_max_steps(topology);
    *net = (shoal_net_transport){
        .context = context,
        .topology = topology,
        .links = shoal_link_set_new(context, steps_max),
        .own_message = malloc(SHOAL_AGREEMENT_MESSAGE_BYTES_MAX),
        .peer_message = malloc(SHOAL_AGREEMENT_MESSAGE_BYTES_MAX),
        .result = malloc(SHOAL_AGREEMENT_MESSAGE_BYTES_MAX),
        .steps = malloc(steps_max * sizeof(shoal_schedule_step)),
        .scratch = malloc(SHOAL_SCRATCH_BYTES),
        .staging = aligned_alloc(SHOAL_CACHE_LINE_BYTES, STAGING_BYTES),
    };
    if (net->links == nullptr || net->own_message == nullptr || net->peer_message == nullptr ||
        net->result == nullptr || net->steps == nullptr || net->scratch == nullptr ||
        net->staging == nullptr) {
        close_transport(net);
        return shoal_fail_memory(error, "the network transport's buffers");
    }
    net->agreement_step_count =
        shoal_schedule_build_agreement(topology, context->view->rank, net->agreement_steps);
    *state = net;
    return SHOAL_OK;
}

static shoal_code receive_agreement_message(shoal_net_transport *net, uint32_t rank,
                                            shoal_error *error)
{
    shoal_agreement_message *message = net->peer_message;
    SHOAL_TRY(shoal_link_set_receive(net->links, rank, message, sizeof *message, error));
    if (message->payload_bytes > SHOAL_INLINE_PAYLOAD_BYTES_MAX) {
        return shoal_transport_record_stall(net->context, SHOAL__REPORT__CAUSE__LINK_FAILED, rank);
    }
    return shoal_link_set_receive(net->links, rank, message->payload, message->payload_bytes,
                                  error);
}

/* On success, `net->own_message` is the fully merged message. */
static shoal_code run_agreement(shoal_net_transport *net, const shoal_collective *collective,
                                shoal_error *error)
{
    const shoal_view *view = net->context->view;
    for (uint32_t i = 0; i < net->agreement_step_count; i++) {
        SHOAL_TRY(shoal_link_set_request(net->links, net->agreement_steps[i].peer, error));
    }
    SHOAL_TRY(shoal_link_set_connect(net->links, error));

    shoal_agreement_init(net->own_message, collective, view->members[view->rank]);
    for (uint32_t i = 0; i < net->agreement_step_count; i++) {
        const shoal_agreement_step *step = &net->agreement_steps[i];
        if (step->sends) {
            SHOAL_TRY(shoal_link_set_send(net->links, step->peer, net->own_message,
                                          shoal_agreement_get_size(net->own_message)));
        }
        if (step->merge != SHOAL_MERGE_NONE) {
            SHOAL_TRY(receive_agreement_message(net, step->peer, error));
            SHOAL_TRY(shoal_link_set_flush(net->links, error));
            shoal_agreement_merge(&net->own_message, &net->peer_message, step, collective);
        }
    }
    return shoal_link_set_flush(net->links, error);
}

static size_t get_element_bytes(const shoal_collective *collective, bool is_partial)
{
    return is_partial ? shoal_collective_get_partial_bytes(collective) : collective->element_bytes;
}

static shoal_reduction_operand resolve_buffer(const shoal_net_transport *net,
                                              const shoal_collective *collective,
                                              shoal_buffer_ref ref, size_t offset_count)
{
    char *buffers[] = {[SHOAL_BUFFER_IN] = (char *)collective->in,
                       [SHOAL_BUFFER_OUT] = collective->out,
                       [SHOAL_BUFFER_SCRATCH] = net->scratch};
    size_t offset = (ref.first + offset_count) * get_element_bytes(collective, ref.is_partial);
    return (shoal_reduction_operand){buffers[ref.buffer] + offset, ref.is_partial};
}

static shoal_code receive_and_reduce(shoal_net_transport *net, const shoal_collective *collective,
                                     const shoal_schedule_step *step, shoal_error *error)
{
    size_t element_bytes = get_element_bytes(collective, step->is_peer_partial);
    for (size_t done = 0; done < step->count; done += STAGING_BYTES / element_bytes) {
        size_t count = shoal_min(STAGING_BYTES / element_bytes, step->count - done);
        SHOAL_TRY(shoal_link_set_receive(net->links, step->peer, net->staging,
                                         count * element_bytes, error));
        shoal_reduction_operand operands[] = {resolve_buffer(net, collective, step->source, done),
                                              {net->staging, step->is_peer_partial}};
        shoal_reduction_combine(&collective->reduction,
                                resolve_buffer(net, collective, step->target, done), operands, 2,
                                count);
    }
    return SHOAL_OK;
}

static shoal_code run_step(shoal_net_transport *net, const shoal_collective *collective,
                           const shoal_schedule_step *step, shoal_error *error)
{
    switch (step->action) {
    case SHOAL_STEP_SEND:
        return shoal_link_set_send(
            net->links, step->peer, resolve_buffer(net, collective, step->source, 0).data,
            step->count * get_element_bytes(collective, step->source.is_partial));
    case SHOAL_STEP_RECEIVE:
        return shoal_link_set_receive(net->links, step->peer,
                                      resolve_buffer(net, collective, step->target, 0).data,
                                      step->count * collective->element_bytes, error);
    case SHOAL_STEP_COMBINE:
        return receive_and_reduce(net, collective, step, error);
    case SHOAL_STEP_COPY:
        memmove(resolve_buffer(net, collective, step->target, 0).data,
                resolve_buffer(net, collective, step->source, 0).data,
                step->count * collective->element_bytes);
    }
    return SHOAL_OK;
}

static shoal_code run_segments(shoal_net_transport *net, const shoal_collective *collective,
                               shoal_error *error)
{
    shoal_pipeline_segment segment = {.steps = net->steps};
    for (size_t index = 0; shoal_schedule_build_segment(net->topology, collective, index, &segment);
         index++) {
        for (size_t i = 0; i < segment.step_count; i++) {
            SHOAL_TRY(shoal_link_set_request(net->links, segment.steps[i].peer, error));
        }
        SHOAL_TRY(shoal_link_set_connect(net->links, error));

        shoal_input_backup_save_prefix(collective->backup, segment.end * collective->element_bytes);
        for (size_t i = 0; i < segment.step_count; i++) {
            SHOAL_TRY(run_step(net, collective, &segment.steps[i], error));
        }
        SHOAL_TRY(shoal_link_set_flush(net->links, error));
    }
    return SHOAL_OK;
}

/* Completes `collective` from `net->own_message`, which then becomes `net->result`. */
static shoal_code commit_result(shoal_net_transport *net, shoal_collective *collective,
                                shoal_error *error)
{
    shoal_agreement_message *message = net->own_message;
    if (!shoal_agreement_apply(message, collective)) {
        return shoal_fail(error, SHOAL_INTERNAL,
                          "protocol error: a peer's result of %" PRIu64
                          " bytes does not match %s with count %" PRIu64,
                          message->payload_bytes, shoal_call_name(collective->kind),
                          collective->signature.count);
    }
    net->own_message = net->result;
    net->result = message;
    return SHOAL_OK;
}

static shoal_code run_collective(void *state, shoal_collective *collective, shoal_error *error)
{
    shoal_net_transport *net = state;
    SHOAL_TRY(run_agreement(net, collective, error));
    collective->summary = net->own_message->summary;

    if (shoal_call_summary_is_valid(&collective->summary) &&
        !shoal_schedule_is_inline(collective)) {
        SHOAL_TRY(run_segments(net, collective, error));
        /* The second agreement has no payload, and yields the same summary as the first. */
        shoal_code code = run_agreement(net, collective, error);
        if (code != SHOAL_OK) {
            net->context->stall.has_result = true;
            return code;
        }
    }

    /* A member that was evicted while suspended can still read buffered data from its sockets, and
     * compute a result that the survivors discarded. It must not commit that result. */
    shoal_driver_client_check_lease(net->context->driver_client);
    const shoal_driver_events *events = &net->context->control->events;
    if (events->halted) {
        return shoal_error_copy(error, &events->halt_error);
    }
    return commit_result(net, collective, error);
}

static ProtobufCBinaryData get_result(const void *state)
{
    const shoal_net_transport *net = state;
    return (ProtobufCBinaryData){shoal_agreement_get_size(net->result), (uint8_t *)net->result};
}

static shoal_code adopt_result(void *state, shoal_collective *collective,
                               ProtobufCBinaryData result, shoal_error *error)
{
    shoal_net_transport *net = state;
    constexpr size_t header_bytes = sizeof(shoal_agreement_message);
    if (result.len < header_bytes || result.len > SHOAL_AGREEMENT_MESSAGE_BYTES_MAX) {
        return shoal_fail(error, SHOAL_INTERNAL,
                          "invalid Decision.result: %zu bytes, expected %zu to %zu", result.len,
                          header_bytes, SHOAL_AGREEMENT_MESSAGE_BYTES_MAX);
    }
    memcpy(net->own_message, result.data, result.len);
    net->own_message->payload_bytes = result.len - header_bytes;
    return commit_result(net, collective, error);
}

const shoal_transport_ops shoal_net_transport_ops = {
    .open = open_transport,
    .run = run_collective,
    .get_result = get_result,
    .adopt_result = adopt_result,
    .close = close_transport,
};
