#include "group/transport/self_transport.h"

#include <string.h>

/* The context is this transport's only state. */
static shoal_code open_transport(shoal_transport_context *context, void **out, shoal_error *)
{
    *out = context;
    return SHOAL_OK;
}

static shoal_code run_collective(void *transport, shoal_collective *collective, shoal_error *)
{
    const shoal_transport_context *context = transport;
    shoal_call_summary_init(&collective->summary, &collective->signature,
                            context->view->members[0]);
    size_t count = shoal_layout_get_block(&collective->received, 0).count;
    if (!shoal_call_summary_is_valid(&collective->summary) || count == 0) {
        return SHOAL_OK;
    }
    if (collective->reduces) {
        const void *input = collective->in;
        shoal_reduce_args arguments = {.out = collective->out,
                                       .inputs = &input,
                                       .input_count = 1,
                                       .divisor = 1,
                                       .count = count};
        shoal_reduction_apply(&collective->reduction, &arguments);
    } else if (collective->out != collective->in) {
        memcpy(collective->out, collective->in, count * collective->element_bytes);
    }
    return SHOAL_OK;
}

static void close_transport(void *)
{
}

const shoal_transport_ops shoal_self_transport_ops = {
    .open = open_transport,
    .run = run_collective,
    .close = close_transport,
};
