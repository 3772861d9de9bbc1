#include "group/connect/handshake.h"

#define OFFSET_OF(field) offsetof(struct shoal_handshake_transcript, field)

/* The purpose strings include the version of the link protocol. Increment it when that changes. */
static const struct {
    size_t proof_offset; /* The HMAC covers the transcript before this offset. */
    size_t end_offset;
    const char *purpose;
} phases[] = {
    [SHOAL_HANDSHAKE_HELLO] = {OFFSET_OF(hello_proof), OFFSET_OF(acceptor_nonce), "link 2 hello"},
    [SHOAL_HANDSHAKE_CHALLENGE] = {OFFSET_OF(challenge_proof), OFFSET_OF(response_proof),
                                   "link 2 challenge"},
    [SHOAL_HANDSHAKE_RESPONSE] = {OFFSET_OF(response_proof), OFFSET_OF(ack), "link 2 answer"},
    [SHOAL_HANDSHAKE_ACK] = {0, OFFSET_OF(ack) + 1, nullptr},
};

static uint8_t *get_transcript_bytes(shoal_handshake *handshake)
{
    return (uint8_t *)&handshake->transcript;
}

static void write_proof(shoal_handshake *handshake)
{
    size_t proof_offset = phases[handshake->phase].proof_offset;
    shoal_secret_compute_proof(handshake->secret, phases[handshake->phase].purpose,
                               get_transcript_bytes(handshake), proof_offset,
                               get_transcript_bytes(handshake) + proof_offset);
}

static bool verify_proof(shoal_handshake *handshake)
{
    size_t proof_offset = phases[handshake->phase].proof_offset;
    return shoal_secret_verify_proof(
        handshake->secret, phases[handshake->phase].purpose, get_transcript_bytes(handshake),
        proof_offset, get_transcript_bytes(handshake) + proof_offset, SHOAL_PROOF_BYTES);
}

void shoal_handshake_init(shoal_handshake *handshake, const shoal_secret *secret,
                          const shoal_link_key *key)
{
    *handshake = (shoal_handshake){.secret = secret, .is_initiator = key != nullptr};
    if (key == nullptr) {
        shoal_random_bytes(handshake->transcript.acceptor_nonce, SHOAL_NONCE_BYTES);
        return;
    }
    handshake->transcript.key = *key;
    shoal_random_bytes(handshake->transcript.initiator_nonce, SHOAL_NONCE_BYTES);
    write_proof(handshake);
}

void shoal_handshake_set_encrypted(shoal_handshake *handshake)
{
    handshake->is_encrypted = true;
}

static size_t get_end_offset(const shoal_handshake *handshake)
{
    return handshake->is_encrypted && handshake->phase == SHOAL_HANDSHAKE_HELLO
               ? OFFSET_OF(initiator_nonce)
               : phases[handshake->phase].end_offset;
}

bool shoal_handshake_is_sending(const shoal_handshake *handshake)
{
    return handshake->is_initiator == (handshake->phase % 2 == 0);
}

uint8_t *shoal_handshake_get_buffer(shoal_handshake *handshake, size_t *size_bytes)
{
    *size_bytes = get_end_offset(handshake) - handshake->transferred_bytes;
    return get_transcript_bytes(handshake) + handshake->transferred_bytes;
}

bool shoal_handshake_advance(shoal_handshake *handshake, size_t size_bytes)
{
    handshake->transferred_bytes += size_bytes;
    if (handshake->transferred_bytes < get_end_offset(handshake)) {
        return true;
    }
    if (handshake->is_encrypted && handshake->phase == SHOAL_HANDSHAKE_HELLO) {
        handshake->phase = SHOAL_HANDSHAKE_ACK;
        handshake->transferred_bytes = OFFSET_OF(ack);
        return true;
    }
    bool received = !shoal_handshake_is_sending(handshake);
    if (received && handshake->phase < SHOAL_HANDSHAKE_ACK && !verify_proof(handshake)) {
        return false;
    }
    handshake->phase++;
    if (received && handshake->phase < SHOAL_HANDSHAKE_ACK) {
        write_proof(handshake);
    }
    return true;
}
