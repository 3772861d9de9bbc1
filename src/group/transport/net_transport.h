/* The transport of a multi-host view. It executes the steps of core/schedule.h over a link set.
 *
 * Its result, for a lagging member, is the fully merged agreement message of the last
 * collective. */
#ifndef SHOAL_GROUP_TRANSPORT_NET_TRANSPORT_H
#define SHOAL_GROUP_TRANSPORT_NET_TRANSPORT_H

#include "group/transport/transport.h"

extern const shoal_transport_ops shoal_net_transport_ops;

#endif
