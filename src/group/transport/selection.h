/* Selects the transport for a view. A new transport is added here. */
#ifndef SHOAL_GROUP_TRANSPORT_SELECTION_H
#define SHOAL_GROUP_TRANSPORT_SELECTION_H

#include "group/transport/transport.h"

/* Returns the self transport if `context->view` has one member, the shared-memory transport if all
 * its members have the same host id, and the network transport otherwise. */
const shoal_transport_ops *shoal_transport_select(const shoal_transport_context *context);

#endif
