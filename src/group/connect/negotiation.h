/* The I/O that turns a connected socket into an authenticated connection: the TLS handshake, if the
 * connection is encrypted, and then the link handshake of handshake.h. No function blocks. */
#ifndef SHOAL_GROUP_CONNECT_NEGOTIATION_H
#define SHOAL_GROUP_CONNECT_NEGOTIATION_H

#include "group/connect/handshake.h"
#include "group/connect/peer_connection.h"

typedef enum shoal_negotiation_stage {
    SHOAL_NEGOTIATION_DETECT_TLS,
    SHOAL_NEGOTIATION_TLS_HANDSHAKE,
    SHOAL_NEGOTIATION_LINK_HANDSHAKE,
} shoal_negotiation_stage;

typedef struct shoal_negotiation {
    shoal_peer_connection *connection;
    shoal_handshake handshake;
    shoal_negotiation_stage stage;
    bool requires_tls;
} shoal_negotiation;

typedef enum shoal_negotiation_status {
    SHOAL_NEGOTIATION_COMPLETE, /* An acceptor has yet to send its ACK. */
    SHOAL_NEGOTIATION_AWAITS_READABLE,
    SHOAL_NEGOTIATION_AWAITS_WRITABLE,
    SHOAL_NEGOTIATION_FAILED,
} shoal_negotiation_status;

/* Prepares a negotiation in plain text. `connection` and `secret` are borrowed. `key` is nullptr on
 * the accepting side. */
void shoal_negotiation_init(shoal_negotiation *negotiation, shoal_peer_connection *connection,
                            const shoal_secret *secret, const shoal_link_key *key);

/* The first makes an initiator start TLS. The second makes an acceptor accept it, and refuse plain
 * text if `is_required`. Call them before shoal_negotiation_advance. */
void shoal_negotiation_request_tls(shoal_negotiation *negotiation);
void shoal_negotiation_accept_tls(shoal_negotiation *negotiation, bool is_required);

/* Continues until the socket would block. May set the connection's `tls`, `memory_fd` and
 * `is_exhausted`. */
shoal_negotiation_status shoal_negotiation_advance(shoal_negotiation *negotiation);

/* Returns whether the initiator's first message was made with the secret. */
bool shoal_negotiation_has_valid_hello(const shoal_negotiation *negotiation);

#endif
