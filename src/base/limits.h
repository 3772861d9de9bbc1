/* Limits that more than one module enforces. docs/limits.md lists all limits. */
#ifndef SHOAL_BASE_LIMITS_H
#define SHOAL_BASE_LIMITS_H

#include <stdint.h>

#include "base/macros.h"

/* Members in one view. */
#define SHOAL_MEMBERS_MAX 4096

/* State buffers in one sync. */
#define SHOAL_STATES_MAX 65536

/* The size of a message between the driver and a member. */
#define SHOAL_MEMBER_MESSAGE_BYTES_MAX (2 * SHOAL_MIB)

/* The limit of `--replicas`. A shard has one more copy while it returns to its own server. */
constexpr uint32_t SHOAL_REPLICAS_MAX = 4;
constexpr size_t SHOAL_SHARD_COPIES_MAX = SHOAL_REPLICAS_MAX + 1;

/* The servers that a client may ask for a shard's primary. */
constexpr size_t SHOAL_SHARD_PEERS_MAX = 16;

/* In a job with replication, an agent gives each task `--replicas`. It gives a ps task the
 * descriptor of its listening socket, which the agent keeps open between attempts. */
#define SHOAL_REPLICAS_VARIABLE "SHOAL_REPLICAS"
#define SHOAL_LISTEN_FD_VARIABLE "SHOAL_LISTEN_FD"

#endif
