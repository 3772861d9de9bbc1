/* The transport of a view with one member. It copies or reduces the input into the output, and
 * never stalls. */
#ifndef SHOAL_GROUP_TRANSPORT_SELF_TRANSPORT_H
#define SHOAL_GROUP_TRANSPORT_SELF_TRANSPORT_H

#include "group/transport/transport.h"

extern const shoal_transport_ops shoal_self_transport_ops;

#endif
