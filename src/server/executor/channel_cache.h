/* An event loop's gRPC channels to other tasks, keyed by address. Used only on the loop's
 * thread. */
#ifndef SHOAL_SERVER_EXECUTOR_CHANNEL_CACHE_H
#define SHOAL_SERVER_EXECUTOR_CHANNEL_CACHE_H

#include "rpc/grpc/channel.h"

/* Initialize with `= {}`. */
typedef struct shoal_channel_cache {
    struct shoal_cached_channel *by_address;
} shoal_channel_cache;

typedef struct shoal_cached_channel shoal_cached_channel;

/* Starts a call to `address`, like shoal_channel_send_request. The caller passes `*entry` to
 * shoal_cached_channel_release when the call has ended. */
[[nodiscard]] shoal_code shoal_channel_cache_send_request(shoal_channel_cache *cache,
                                                          uv_loop_t *loop, const char *address,
                                                          const shoal_call_options *options,
                                                          const ProtobufCMessage *request,
                                                          shoal_cached_channel **entry,
                                                          shoal_call **call, shoal_error *error);
void shoal_cached_channel_release(shoal_cached_channel *entry);

/* Closes all channels. No call may be in progress. */
void shoal_channel_cache_close(shoal_channel_cache *cache);

#endif
