/* The reply to a synchronous request. Its outputs are those of the request's last op. */
#ifndef SHOAL_CLIENT_REPLY_H
#define SHOAL_CLIENT_REPLY_H

#include <shoal/client.h>

#include "rpc/codec/zero_copy_codec.h"

/* Initialize with `= {.error = ...}`, and release with shoal_reply_clear(). */
typedef struct shoal_reply {
    shoal_error *error;

    /* Optional buffer for the result, if the request has a single op with one numeric output. */
    void *destination;
    size_t destination_bytes;
    shoal_dtype destination_dtype;

    bool done;
    shoal_code code;
    shoal_incoming_message incoming;
} shoal_reply;

/* Implements a call's `provide_buffer`. If `prefix` shows the expected dtype and size, the tensor
 * content is read from the socket directly into `reply->destination`. */
void shoal_reply_provide_buffer(const shoal_reply *reply,
                                const uint8_t prefix[SHOAL_RPC_PREFIX_BYTES], size_t message_bytes,
                                shoal_receive_buffer *buffer);

/* Implements a call's `on_message`: decodes `message`, and sets `reply->code`. */
void shoal_reply_receive(shoal_reply *reply, const shoal_message *message);

size_t shoal_reply_count_outputs(const shoal_reply *reply);
/* Decodes output `index` into a new array. Errors are written to `reply->error`. */
[[nodiscard]] shoal_code shoal_reply_get_output(const shoal_reply *reply, size_t index,
                                                shoal_array **out);

void shoal_reply_clear(shoal_reply *reply);

#endif
