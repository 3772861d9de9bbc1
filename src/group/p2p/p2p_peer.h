/* The sends to and receives from one member. Each direction has its own link, which the sender
 * opens. A message is an envelope followed by its payload. No function blocks. */
#ifndef SHOAL_GROUP_P2P_P2P_PEER_H
#define SHOAL_GROUP_P2P_P2P_PEER_H

#include "group/connect/link.h"
#include "group/progress/progress_queue.h"

/* The limit on a group's unexpected messages: those that are buffered because a receive is waiting
 * for a later message on the same link. */
constexpr size_t SHOAL_UNEXPECTED_BYTES_MAX = SHOAL_GIB;

/* shoal_group_finish advances a group through these phases. */
typedef enum shoal_p2p_phase {
    SHOAL_P2P_OPEN,
    /* Sends complete, and messages that match no receive are buffered. Otherwise members
     * that flush unmatched sends to each other would deadlock. */
    SHOAL_P2P_FLUSHING,
    SHOAL_P2P_FINISHED, /* The remaining requests are cancelled. */
} shoal_p2p_phase;

/* The state that all peers of a group share. */
typedef struct shoal_p2p_context {
    shoal_progress_queue *queue;
    shoal_connector *connector;
    uint64_t group;
    const shoal_peer *self;
    uint64_t heartbeat_timeout_ms;
    _Atomic shoal_p2p_phase phase;
    size_t unexpected_bytes;
    bool made_progress; /* Set whenever bytes are transferred or a link opens. */
} shoal_p2p_context;

typedef struct shoal_envelope {
    uint64_t tag;
    uint64_t size_bytes;
} shoal_envelope;

typedef struct shoal_p2p_peer {
    shoal_p2p_context *context;
    const shoal_peer *peer;

    bool has_connected; /* Opening `out` has been started. */
    bool out_broken;
    shoal_link *out;

    bool in_broken;
    shoal_link *in;
    shoal_envelope envelope;
    size_t received_bytes; /* Progress of the current message, including its envelope. */

    /* The destination of the current message. At most one is set. */
    shoal_request *current_receive;
    struct shoal_unexpected_message *current_unexpected;

    struct shoal_unexpected_message *unexpected_messages; /* Complete, in order of arrival. */

    uint64_t blocked_pass; /* The last pass in which a send to this peer was incomplete. */
    uint64_t read_pass;    /* The last pass in which a receive needed data from this peer. */
} shoal_p2p_peer;

/* These functions finish the requests that they complete, with or without an error. They return an
 * error only if this member cannot continue. */

/* Writes as much of the send `request` as possible. Sets `*sent` to whether it is complete. */
[[nodiscard]] shoal_code shoal_p2p_peer_send(shoal_p2p_peer *self, shoal_request *request,
                                             bool *sent, shoal_error *error);

/* Reads messages into the queue's active receives. Stops after a message that matches none. */
[[nodiscard]] shoal_code shoal_p2p_peer_read(shoal_p2p_peer *self, shoal_error *error);

/* Finishes the receive `request` with the first unexpected message that has its tag. Returns false
 * if there is none. */
bool shoal_p2p_peer_match_unexpected(shoal_p2p_peer *self, shoal_request *request);

/* Closes the links, and discards unreceived messages. */
void shoal_p2p_peer_clear(shoal_p2p_peer *self);

#endif
