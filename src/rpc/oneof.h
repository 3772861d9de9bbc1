/* Builds protobuf-c messages that consist of a single oneof, as Shoal's stream messages do. */
#ifndef SHOAL_RPC_ONEOF_H
#define SHOAL_RPC_ONEOF_H

#include <protobuf-c/protobuf-c.h>

/* A compound literal of a message whose oneof, named `message`, holds the last argument in `field`.
 *
 * protobuf-c spells a message's name in three ways, and the preprocessor cannot convert between
 * them: `Type`, `type` and `TYPE` are ToMember, to_member and TO_MEMBER, for example. `FIELD` is
 * `field` in upper case. Use one of the per-message macros below. */
#define SHOAL_ONEOF(Type, type, TYPE, FIELD, field, ...)                            \
    ((Shoal__##Type){.base = PROTOBUF_C_MESSAGE_INIT(&shoal__##type##__descriptor), \
                     .message_case = SHOAL__##TYPE##__MESSAGE_##FIELD,              \
                     .field = (__VA_ARGS__)})

/* Each takes (FIELD, field, value), as in SHOAL_TO_MEMBER(FREEZE, freeze, &request). The caller
 * includes the generated header that declares the message. */
#define SHOAL_FROM_MEMBER(...) SHOAL_ONEOF(FromMember, from_member, FROM_MEMBER, __VA_ARGS__)
#define SHOAL_TO_MEMBER(...) SHOAL_ONEOF(ToMember, to_member, TO_MEMBER, __VA_ARGS__)
#define SHOAL_FROM_AGENT(...) SHOAL_ONEOF(FromAgent, from_agent, FROM_AGENT, __VA_ARGS__)
#define SHOAL_TO_AGENT(...) SHOAL_ONEOF(ToAgent, to_agent, TO_AGENT, __VA_ARGS__)
#define SHOAL_FROM_ANNOUNCER(...) \
    SHOAL_ONEOF(FromAnnouncer, from_announcer, FROM_ANNOUNCER, __VA_ARGS__)
#define SHOAL_FROM_OWNER(...) SHOAL_ONEOF(FromOwner, from_owner, FROM_OWNER, __VA_ARGS__)
#define SHOAL_TO_OWNER(...) SHOAL_ONEOF(ToOwner, to_owner, TO_OWNER, __VA_ARGS__)
#define SHOAL_FROM_READER(...) SHOAL_ONEOF(FromReader, from_reader, FROM_READER, __VA_ARGS__)
#define SHOAL_TO_READER(...) SHOAL_ONEOF(ToReader, to_reader, TO_READER, __VA_ARGS__)
#define SHOAL_FROM_SERVER(...) SHOAL_ONEOF(FromServer, from_server, FROM_SERVER, __VA_ARGS__)
#define SHOAL_TO_SERVER(...) SHOAL_ONEOF(ToServer, to_server, TO_SERVER, __VA_ARGS__)
#define SHOAL_FROM_BACKUP(...) SHOAL_ONEOF(FromBackup, from_backup, FROM_BACKUP, __VA_ARGS__)
#define SHOAL_TO_BACKUP(...) SHOAL_ONEOF(ToBackup, to_backup, TO_BACKUP, __VA_ARGS__)
#define SHOAL_FROM_VOUCHING_CLIENT(...) \
    SHOAL_ONEOF(FromVouchingClient, from_vouching_client, FROM_VOUCHING_CLIENT, __VA_ARGS__)
#define SHOAL_TO_VOUCHING_CLIENT(...) \
    SHOAL_ONEOF(ToVouchingClient, to_vouching_client, TO_VOUCHING_CLIENT, __VA_ARGS__)

#endif
