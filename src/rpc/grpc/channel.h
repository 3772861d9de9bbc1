/* The gRPC client: calls to one target, over a connection that is established on demand and
 * re-established when lost. A call is retried only if the server refused it
 * unprocessed. See call.h for the threading rules. */
#ifndef SHOAL_RPC_GRPC_CHANNEL_H
#define SHOAL_RPC_GRPC_CHANNEL_H

#include <uv.h>

#include "base/secret.h"
#include "rpc/grpc/call.h"
#include "rpc/tls/policy.h"

typedef struct shoal_channel shoal_channel;

typedef struct shoal_call_options {
    /* `path` and `callbacks` must outlive the call. */
    const char *path; /* "/package.Service/Method". */
    const shoal_call_callbacks *callbacks;
    void *context;
    uint64_t timeout_ms; /* Also sent as grpc-timeout. 0 means no deadline. */

    /* Retry the connection with backoff. If false, the call ends with SHOAL_UNAVAILABLE once each
     * of the target's addresses has failed one attempt. */
    bool wait_for_ready;
} shoal_call_options;

/* `target` is "host:port", and is resolved again for each connection. `message_bytes_max` limits
 * incoming messages; 0 means SHOAL_RPC_MESSAGE_BYTES_DEFAULT. */
[[nodiscard]] shoal_code shoal_channel_new(uv_loop_t *loop, const char *target,
                                           size_t message_bytes_max, shoal_channel **out,
                                           shoal_error *error);

/* Makes the channel use TLS with `secret`, which is copied, wherever `encryption` calls for it. If
 * the server does not prove the secret, calls end with SHOAL_UNAUTHENTICATED, even those with
 * `wait_for_ready`. Call it before the first call starts. */
void shoal_channel_set_encryption(shoal_channel *channel, const shoal_secret *secret,
                                  shoal_encryption encryption);

/* The same for a channel to the task server at `port`, or to one that took over its shard, as
 * job_servers.h decides from the environment. Where TLS is not required, the channel connects in
 * plain text. If the server's SETTINGS then offer TLS with the same secret, it reconnects before it
 * sends any call, and requires TLS from then on. */
void shoal_channel_set_encryption_for_server(shoal_channel *channel, uint16_t port);

/* Writes as much queued data as the socket accepts without blocking, and ends all calls with
 * SHOAL_CANCELLED. Their `on_end` runs, and the memory is freed, in later loop iterations.
 * `channel` may be nullptr. */
void shoal_channel_close(shoal_channel *channel);

/* Starts a call, on which messages can be queued immediately. Fails only if an allocation fails. */
[[nodiscard]] shoal_code shoal_channel_start_call(shoal_channel *channel,
                                                  const shoal_call_options *options,
                                                  shoal_call **out, shoal_error *error);

/* Starts a call, sends `request` and half-closes. `out` may be nullptr. */
[[nodiscard]] shoal_code shoal_channel_send_request(shoal_channel *channel,
                                                    const shoal_call_options *options,
                                                    const ProtobufCMessage *request,
                                                    shoal_call **out, shoal_error *error);

#endif
