#include "group/transport/selection.h"

#include "group/transport/net_transport.h"
#include "group/transport/self_transport.h"
#include "group/transport/shm_transport.h"

static bool is_single_host(const shoal_transport_context *context)
{
    uint64_t host_id = shoal_transport_get_host_id(context, 0);
    for (uint32_t rank = 1; rank < context->view->size; rank++) {
        if (shoal_transport_get_host_id(context, rank) != host_id) {
            return false;
        }
    }
    return true;
}

const shoal_transport_ops *shoal_transport_select(const shoal_transport_context *context)
{
    if (context->view->size == 1) {
        return &shoal_self_transport_ops;
    }
    return is_single_host(context) ? &shoal_shm_transport_ops : &shoal_net_transport_ops;
}
