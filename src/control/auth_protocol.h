/* The gRPC methods that require the job's secret.
 *
 * Each is a bidirectional stream whose two message types are envelopes: messages that consist of
 * one oneof. All carry the handshake of auth_handshake.h in the same fields, so that one client and
 * one server implement it for every method:
 *
 *   field 1 of the client's envelope   Hello
 *   field 1 of the server's envelope   Challenge
 *   field 2 of the client's envelope   the request, whose own field 1 is `bytes proof` */
#ifndef SHOAL_CONTROL_AUTH_PROTOCOL_H
#define SHOAL_CONTROL_AUTH_PROTOCOL_H

#include "control/auth_handshake.h"
#include "rpc/grpc/call.h"

typedef struct shoal_auth_protocol {
    const char *path; /* "/package.Service/Method". */
    shoal_auth_role role;

    /* The envelope that each side sends, and its maximum size. Until a client is authenticated,
     * the server applies its own `handshake_bytes_max` instead. */
    const ProtobufCMessageDescriptor *client_envelope;
    size_t client_envelope_bytes_max;
    const ProtobufCMessageDescriptor *server_envelope;
    size_t server_envelope_bytes_max;
} shoal_auth_protocol;

extern const shoal_auth_protocol shoal_member_protocol;       /* proto/member.proto */
extern const shoal_auth_protocol shoal_agent_protocol;        /* proto/agent.proto */
extern const shoal_auth_protocol shoal_announcement_protocol; /* proto/agent.proto */
extern const shoal_auth_protocol shoal_owner_protocol;        /* proto/control.proto */
extern const shoal_auth_protocol shoal_log_protocol;          /* proto/log_service.proto */
extern const shoal_auth_protocol shoal_vouching_protocol;     /* proto/vouching.proto */
extern const shoal_auth_protocol shoal_shards_protocol;       /* proto/replication.proto */
extern const shoal_auth_protocol shoal_backup_protocol;       /* proto/replication.proto */

/* Sends `payload`, a Hello or a Challenge, in an envelope of `envelope_type`. */
void shoal_envelope_send_handshake(shoal_call *call,
                                   const ProtobufCMessageDescriptor *envelope_type,
                                   const ProtobufCMessage *payload);

/* Returns the Hello in a client's `envelope` or the Challenge in a server's, or nullptr if it holds
 * another message. */
const void *shoal_envelope_get_handshake(const ProtobufCMessage *envelope);

/* Returns the proof in a client's `envelope`, or nullptr if it does not hold the request. */
const ProtobufCBinaryData *shoal_envelope_get_proof(const ProtobufCMessage *envelope);

/* Returns the name of the field that `envelope` holds, or "none", for error messages. */
const char *shoal_envelope_get_field_name(const ProtobufCMessage *envelope);

#endif
