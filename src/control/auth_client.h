/* The client side of an authenticated stream: one gRPC call on a channel of its own.
 *
 * The client connects, runs the handshake, and delivers no message until the server has proved
 * that it has the job's secret. Its users never hold the channel or the call. Use it only on the
 * thread of its loop, where its callbacks run too. */
#ifndef SHOAL_CONTROL_AUTH_CLIENT_H
#define SHOAL_CONTROL_AUTH_CLIENT_H

#include <uv.h>

#include "control/auth_protocol.h"
#include "rpc/grpc/channel.h"

/* All are required. A callback that returns an error ends the stream with `*error`. */
typedef struct shoal_auth_client_callbacks {
    /* The server is authenticated. Must send the protocol's request with `proof` in it, which is
     * empty under TLS. */
    shoal_code (*on_authenticated)(void *context, ProtobufCBinaryData proof, shoal_error *error);

    /* Receives each later message. `message->proto` is the protocol's `server_envelope`. */
    shoal_code (*on_message)(void *context, shoal_message *message, shoal_error *error);

    /* Runs once, last, unless shoal_auth_client_close() is called first. The client is already
     * closed. `status` is the call's, a callback's error, or SHOAL_UNAUTHENTICATED if the
     * handshake failed. */
    void (*on_end)(void *context, const shoal_error *status);
} shoal_auth_client_callbacks;

typedef struct shoal_auth_client_options {
    const shoal_auth_protocol *protocol;
    const char *address; /* "host:port". */
    shoal_secret secret;
    shoal_encryption encryption;
    uint64_t timeout_ms; /* The initial value for shoal_auth_client_set_timeout(). */
    bool wait_for_ready; /* Retry a failed connection attempt until the timeout. */
    const shoal_auth_client_callbacks *callbacks; /* Must outlive the client. */
    void *context;
} shoal_auth_client_options;

/* Embed it in its owner. It must stay at one address while it is open or a callback is running.
 * The fields are private. A zeroed client is closed. */
typedef struct shoal_auth_client {
    shoal_auth_client_options options;
    shoal_call_callbacks call_callbacks;
    shoal_channel *channel;
    shoal_call *call;
    shoal_auth_handshake handshake;
    bool is_authenticated;
} shoal_auth_client;

/* Starts to connect, and runs no callback before it returns. Fails, leaving `client` closed, if
 * the address is invalid or an allocation fails. */
[[nodiscard]] shoal_code shoal_auth_client_open(shoal_auth_client *client, uv_loop_t *loop,
                                                const shoal_auth_client_options *options,
                                                shoal_error *error);

bool shoal_auth_client_is_open(const shoal_auth_client *client);

/* Returns whether the server's proof was verified. The value persists after the client closes. */
bool shoal_auth_client_is_authenticated(const shoal_auth_client *client);

/* Returns the connection's socket, or -1 if there is none. */
int shoal_auth_client_get_socket(const shoal_auth_client *client);

/* The functions below do nothing if `client` is closed. */

/* Queues `envelope`, which has the protocol's `client_envelope` type. */
void shoal_auth_client_send(shoal_auth_client *client, const ProtobufCMessage *envelope);

/* Ends the stream with SHOAL_DEADLINE_EXCEEDED after `timeout_ms`, replacing the previous timeout.
 * 0 disables the timeout. */
void shoal_auth_client_set_timeout(shoal_auth_client *client, uint64_t timeout_ms);

/* Suspend and resume the delivery of messages and of the server's status. */
void shoal_auth_client_pause(shoal_auth_client *client);
void shoal_auth_client_resume(shoal_auth_client *client);

/* Cancels the stream and discards unsent messages. No callback runs afterwards. The connection is
 * freed in a later loop iteration. */
void shoal_auth_client_close(shoal_auth_client *client);

#endif
