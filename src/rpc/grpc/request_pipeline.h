/* Pipelines requests over a stream that returns one reply for each request, in order.
 *
 * Requests may be queued before the stream is open. Each completes exactly once: with its reply, or
 * with the stream's error, after which the next request opens a new stream. No request is sent
 * twice, except after an interruption. The pipeline does no I/O, allocates nothing, and takes
 * constant time for each request. */
#ifndef SHOAL_RPC_GRPC_REQUEST_PIPELINE_H
#define SHOAL_RPC_GRPC_REQUEST_PIPELINE_H

#include "rpc/grpc/call.h"

/* Embedded in a request, which must stay valid until it completes. */
typedef struct shoal_pipeline_entry {
    struct shoal_pipeline_entry *next;
} shoal_pipeline_entry;

typedef struct shoal_request_pipeline shoal_request_pipeline;

/* The I/O operations that the owner provides. Only `complete` may re-enter the pipeline, and only
 * through shoal_pipeline_push(). */
typedef struct shoal_pipeline_ops {
    /* Starts a stream. The owner later calls shoal_pipeline_on_open() or
     * shoal_pipeline_on_failure(). */
    void (*open)(shoal_request_pipeline *pipeline);
    void (*send)(shoal_request_pipeline *pipeline, shoal_pipeline_entry *entry);
    /* Exactly one of `reply` and `failure` is nullptr. */
    void (*complete)(shoal_request_pipeline *pipeline, shoal_pipeline_entry *entry,
                     shoal_message *reply, const shoal_error *failure);
} shoal_pipeline_ops;

typedef enum shoal_pipeline_state {
    SHOAL_PIPELINE_CLOSED,  /* No request is pending. */
    SHOAL_PIPELINE_OPENING, /* No pending request has been sent on this stream. */
    SHOAL_PIPELINE_OPEN,    /* Every pending request has been sent. */
} shoal_pipeline_state;

/* Initialize with `{.ops = ...}`. */
struct shoal_request_pipeline {
    const shoal_pipeline_ops *ops;
    shoal_pipeline_state state;
    shoal_pipeline_entry *head;
    shoal_pipeline_entry *tail;
};

/* Queues `entry`. Sends it if the stream is open, and opens a stream if there is none. */
void shoal_pipeline_push(shoal_request_pipeline *pipeline, shoal_pipeline_entry *entry);

/* The first sends the queued requests, and the second completes them all with `failure`. */
void shoal_pipeline_on_open(shoal_request_pipeline *pipeline);
void shoal_pipeline_on_failure(shoal_request_pipeline *pipeline, const shoal_error *failure);

/* The stream has ended, and the owner is opening another, on which the pending requests are sent
 * again. */
void shoal_pipeline_on_interruption(shoal_request_pipeline *pipeline);

/* Completes the oldest request with `reply`. Returns false, with no effect, if no request is
 * waiting for a reply. */
bool shoal_pipeline_on_reply(shoal_request_pipeline *pipeline, shoal_message *reply);

#endif
