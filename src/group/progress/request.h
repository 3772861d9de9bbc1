/* A submitted call and its result. */
#ifndef SHOAL_GROUP_PROGRESS_REQUEST_H
#define SHOAL_GROUP_PROGRESS_REQUEST_H

#include <stdatomic.h>

#include "group/core/collective.h"

struct shoal_request {
    shoal_group *group;
    struct shoal_progress_queue *queue;
    const shoal_group_call *call;
    shoal_call_context call_context;
    shoal_error *error; /* May be nullptr. */

    /* The result. */
    shoal_code code;
    const shoal_view *view; /* The view in which a collective finished, or p2p was submitted. */
    bool is_first_in_view;  /* Only the first outcome in a view reports its lost members. */
    uint32_t joined_count;
    uint32_t source; /* The sender's rank, for a receive. */
    size_t count;    /* Elements received, by a receive or a broadcast of bytes. */
    void *bytes;     /* The buffer that a broadcast of bytes allocated. */

    size_t sent_bytes; /* Progress of a send, including its envelope. */
    bool is_receiving; /* A message has been matched to this receive. */
    atomic_bool done;
    shoal_request *prev, *next; /* Links in one of the queue's lists. */
};

#endif
