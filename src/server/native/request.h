/* The state of a call that completes asynchronously. If the call is cancelled, the request lives
 * until its pending work has finished. A method embeds it as the first member of its own state. */
#ifndef SHOAL_SERVER_NATIVE_REQUEST_H
#define SHOAL_SERVER_NATIVE_REQUEST_H

#include "rpc/codec/zero_copy_codec.h"
#include "server/executor/request_context.h"
#include "server/native/io_thread.h"

typedef struct shoal_server_request {
    shoal_io_thread *io_thread;
    shoal_call *call;   /* nullptr after the call has ended. */
    bool is_processing; /* A message is being processed. */
    bool is_stateless;  /* It accesses no replicated state, so its reply is never held. */
    bool is_in_gate;    /* The message has entered the shard's gate. */
    shoal_incoming_message incoming;
    shoal_outgoing_message outgoing;
    shoal_rendezvous_step *owned_step;
    shoal_request_context context; /* The request holds a reference to its `client`. */
} shoal_server_request;

/* Called from `on_start`. Allocates `size_bytes` that begin with a request, zeroes the remainder,
 * and makes it the context of the call's later callbacks. Fails `call` if that is not possible. */
void shoal_server_request_attach(shoal_call *call, shoal_io_thread *io_thread, size_t size_bytes);

/* The `on_end` callback of a call that has a request. */
void shoal_server_request_on_end(shoal_call *call, void *context, const shoal_error *status);

/* Begins processing `message`. Returns it unpacked, or fails the request and returns nullptr. */
void *shoal_server_request_begin(shoal_server_request *request,
                                 const ProtobufCMessageDescriptor *type,
                                 const shoal_message *message);

/* Returns zeroed memory that is valid until shoal_server_request_respond, or fails the request and
 * returns nullptr. */
void *shoal_server_request_allocate(shoal_server_request *request, size_t count, size_t size_bytes);

/* Opens the step `id` as the request's step. Leaving the step after a failure aborts it, which
 * propagates the failure to the tasks that wait for its values. */
[[nodiscard]] shoal_code shoal_server_request_enter_step(shoal_server_request *request, int64_t id,
                                                         shoal_error *error);
void shoal_server_request_leave_step(shoal_server_request *request);

/* Ends the processing of the message, and sends `response` unless the request has failed. */
void shoal_server_request_respond(shoal_server_request *request, const ProtobufCMessage *response);

/* Finishes the call with the request's status, and frees `request`. */
void shoal_server_request_finish(shoal_server_request *request);

#endif
