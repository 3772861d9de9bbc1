/* The mutual authentication of a link between two members. No I/O is done here.
 *
 *   HELLO      initiator: link key, nonce and HMAC; a peer without the secret gets no reply
 *   CHALLENGE  acceptor:  nonce and HMAC of the transcript
 *   RESPONSE   initiator: HMAC of the transcript, which a replayed handshake cannot supply
 *   ACK        acceptor:  one byte; the initiator may then exit without its data being lost
 *
 * Under TLS, which has proved the secret, HELLO is only the link key, and ACK follows it.
 *
 * Both sides build the same transcript, and each phase sends or receives its next part. */
#ifndef SHOAL_GROUP_CONNECT_HANDSHAKE_H
#define SHOAL_GROUP_CONNECT_HANDSHAKE_H

#include "base/secret.h"

typedef enum shoal_link_purpose {
    SHOAL_LINK_SHM_SETUP = 1, /* Only passes the segment of the shared-memory transport. */
    SHOAL_LINK_COLLECTIVE,    /* Collectives in both directions, for one epoch. */
    SHOAL_LINK_P2P,           /* The initiator's sends, across all epochs. */
} shoal_link_purpose;

/* Identifies a link. It has no padding, since it is sent and compared as bytes. */
typedef struct shoal_link_key {
    uint64_t group;
    uint64_t epoch;
    uint64_t purpose;   /* A shoal_link_purpose. */
    uint32_t initiator; /* Member id. */
    uint32_t acceptor;  /* Member id. */
} shoal_link_key;

typedef enum shoal_handshake_phase {
    SHOAL_HANDSHAKE_HELLO,
    SHOAL_HANDSHAKE_CHALLENGE,
    SHOAL_HANDSHAKE_RESPONSE,
    SHOAL_HANDSHAKE_ACK,
    SHOAL_HANDSHAKE_DONE,
} shoal_handshake_phase;

typedef struct shoal_handshake {
    struct shoal_handshake_transcript {
        uint64_t zero; /* Distinguishes plain text from TLS, whose first byte is not 0. */
        shoal_link_key key;
        uint8_t initiator_nonce[SHOAL_NONCE_BYTES];
        uint8_t hello_proof[SHOAL_PROOF_BYTES];
        uint8_t acceptor_nonce[SHOAL_NONCE_BYTES];
        uint8_t challenge_proof[SHOAL_PROOF_BYTES];
        uint8_t response_proof[SHOAL_PROOF_BYTES];
        uint8_t ack;
    } transcript;
    const shoal_secret *secret;
    bool is_initiator;
    bool is_encrypted;
    shoal_handshake_phase phase;
    size_t transferred_bytes;
} shoal_handshake;

/* `key` is nullptr on the accepting side. `secret` is borrowed. */
void shoal_handshake_init(shoal_handshake *handshake, const shoal_secret *secret,
                          const shoal_link_key *key);

/* Selects the form for TLS. Call it before any byte is transferred. */
void shoal_handshake_set_encrypted(shoal_handshake *handshake);

/* Returns whether the local side sends in the current phase. */
bool shoal_handshake_is_sending(const shoal_handshake *handshake);

/* Returns the remainder of the current phase, as bytes to send or a buffer to receive into, and
 * sets `*size_bytes` to its size. */
uint8_t *shoal_handshake_get_buffer(shoal_handshake *handshake, size_t *size_bytes);

/* Records that `size_bytes` of that buffer were transferred. Returns false if the peer's HMAC is
 * invalid. */
bool shoal_handshake_advance(shoal_handshake *handshake, size_t size_bytes);

#endif
