#include "control/auth_protocol.h"

#include <assert.h>
#include <string.h>

#include "base/limits.h"
#include "proto/agent.pb-c.h"
#include "proto/control.pb-c.h"
#include "proto/log_service.pb-c.h"
#include "proto/replication.pb-c.h"
#include "proto/vouching.pb-c.h"

/* The limit for messages between the driver and an agent or the job's owner. */
constexpr size_t CONTROL_MESSAGE_BYTES_MAX = 16 * SHOAL_MIB;
constexpr size_t LOG_REQUEST_BYTES_MAX = 1024;
constexpr size_t ANNOUNCEMENT_BYTES_MAX = 1024;
constexpr size_t VOUCHING_MESSAGE_BYTES_MAX = 64 * SHOAL_KIB;

constexpr unsigned HANDSHAKE_FIELD = 1;
constexpr unsigned REQUEST_FIELD = 2;
constexpr unsigned PROOF_FIELD = 1;

const shoal_auth_protocol shoal_member_protocol = {
    .path = "/shoal.Members/Connect",
    .role = SHOAL_AUTH_MEMBER,
    .client_envelope = &shoal__from_member__descriptor,
    .client_envelope_bytes_max = SHOAL_MEMBER_MESSAGE_BYTES_MAX,
    .server_envelope = &shoal__to_member__descriptor,
    .server_envelope_bytes_max = SHOAL_MEMBER_MESSAGE_BYTES_MAX,
};

const shoal_auth_protocol shoal_agent_protocol = {
    .path = "/shoal.Agents/Connect",
    .role = SHOAL_AUTH_AGENT,
    .client_envelope = &shoal__from_agent__descriptor,
    .client_envelope_bytes_max = CONTROL_MESSAGE_BYTES_MAX,
    .server_envelope = &shoal__to_agent__descriptor,
    .server_envelope_bytes_max = CONTROL_MESSAGE_BYTES_MAX,
};

const shoal_auth_protocol shoal_announcement_protocol = {
    .path = "/shoal.Announcements/Announce",
    .role = SHOAL_AUTH_OWNER,
    .client_envelope = &shoal__from_announcer__descriptor,
    .client_envelope_bytes_max = ANNOUNCEMENT_BYTES_MAX,
    .server_envelope = &shoal__to_announcer__descriptor,
    .server_envelope_bytes_max = ANNOUNCEMENT_BYTES_MAX,
};

const shoal_auth_protocol shoal_owner_protocol = {
    .path = "/shoal.Control/Run",
    .role = SHOAL_AUTH_OWNER,
    .client_envelope = &shoal__from_owner__descriptor,
    .client_envelope_bytes_max = CONTROL_MESSAGE_BYTES_MAX,
    .server_envelope = &shoal__to_owner__descriptor,
    .server_envelope_bytes_max = CONTROL_MESSAGE_BYTES_MAX,
};

const shoal_auth_protocol shoal_log_protocol = {
    .path = "/shoal.Logs/Read",
    .role = SHOAL_AUTH_OWNER,
    .client_envelope = &shoal__from_reader__descriptor,
    .client_envelope_bytes_max = LOG_REQUEST_BYTES_MAX,
    .server_envelope = &shoal__to_reader__descriptor,
    .server_envelope_bytes_max = CONTROL_MESSAGE_BYTES_MAX,
};

const shoal_auth_protocol shoal_vouching_protocol = {
    .path = "/shoal.Vouching/Connect",
    .role = SHOAL_AUTH_VOUCHING,
    .client_envelope = &shoal__from_vouching_client__descriptor,
    .client_envelope_bytes_max = VOUCHING_MESSAGE_BYTES_MAX,
    .server_envelope = &shoal__to_vouching_client__descriptor,
    .server_envelope_bytes_max = VOUCHING_MESSAGE_BYTES_MAX,
};

const shoal_auth_protocol shoal_shards_protocol = {
    .path = "/shoal.Shards/Connect",
    .role = SHOAL_AUTH_SERVER,
    .client_envelope = &shoal__from_server__descriptor,
    .client_envelope_bytes_max = CONTROL_MESSAGE_BYTES_MAX,
    .server_envelope = &shoal__to_server__descriptor,
    .server_envelope_bytes_max = CONTROL_MESSAGE_BYTES_MAX,
};

const shoal_auth_protocol shoal_backup_protocol = {
    .path = "/shoal.Replication/Follow",
    .role = SHOAL_AUTH_BACKUP,
    .client_envelope = &shoal__from_backup__descriptor,
    .client_envelope_bytes_max = LOG_REQUEST_BYTES_MAX,
    .server_envelope = &shoal__to_backup__descriptor,
    .server_envelope_bytes_max = CONTROL_MESSAGE_BYTES_MAX,
};

/* The struct that protobuf-c generates for a oneof whose fields are all messages or strings. It
 * lets one function handle the envelopes of every protocol. */
typedef struct generic_envelope {
    ProtobufCMessage base;
    uint32_t field_number; /* 0 if no field is set. */
    const ProtobufCMessage *payload;
} generic_envelope;

[[maybe_unused]] static bool has_envelope_layout(const ProtobufCMessageDescriptor *type)
{
    return type->sizeof_message == sizeof(generic_envelope) &&
           type->fields[0].quantifier_offset == offsetof(generic_envelope, field_number) &&
           type->fields[0].offset == offsetof(generic_envelope, payload);
}

static generic_envelope read_envelope(const ProtobufCMessage *envelope)
{
    assert(has_envelope_layout(envelope->descriptor));
    generic_envelope copy;
    memcpy(&copy, envelope, sizeof copy);
    return copy;
}

void shoal_envelope_send_handshake(shoal_call *call,
                                   const ProtobufCMessageDescriptor *envelope_type,
                                   const ProtobufCMessage *payload)
{
    assert(has_envelope_layout(envelope_type));
    generic_envelope envelope = {PROTOBUF_C_MESSAGE_INIT(envelope_type), HANDSHAKE_FIELD, payload};
    shoal_call_send(call, &envelope.base);
}

const void *shoal_envelope_get_handshake(const ProtobufCMessage *envelope)
{
    generic_envelope contents = read_envelope(envelope);
    return contents.field_number == HANDSHAKE_FIELD ? contents.payload : nullptr;
}

const ProtobufCBinaryData *shoal_envelope_get_proof(const ProtobufCMessage *envelope)
{
    generic_envelope contents = read_envelope(envelope);
    if (contents.field_number != REQUEST_FIELD) {
        return nullptr;
    }
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field(contents.payload->descriptor, PROOF_FIELD);
    return (const void *)((const uint8_t *)contents.payload + field->offset);
}

const char *shoal_envelope_get_field_name(const ProtobufCMessage *envelope)
{
    const ProtobufCFieldDescriptor *field = protobuf_c_message_descriptor_get_field(
        envelope->descriptor, read_envelope(envelope).field_number);
    return field != nullptr ? field->name : "none";
}
