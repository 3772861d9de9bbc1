/* Groups: collectives that continue when members die, freeze or join.
 *
 * All members call the same collectives in the same order. Each call has the same result on every
 * survivor: the same code, the same bytes and the same contributors. Buffers are host memory with
 * any alignment. Counts are in elements. docs/elastic.md has the full contract.
 *
 * Error codes:
 * - SHOAL_INVALID_ARGUMENT: an argument is invalid, or the members' calls differ. The group
 *    remains usable.
 * - SHOAL_ABORTED: in an elastic job, the root or peer was lost, or the block layout belongs to
 *    an earlier view. Inputs are intact, the outcome is set and the group remains usable.
 * - SHOAL_UNAVAILABLE: in a fixed job, the call needs a member that was lost or has left. In any
 *    job, this member was evicted or lost its connection to the driver.
 * - SHOAL_DEADLINE_EXCEEDED: a member did not make the call within the timeout. The group has
 *    ended.
 * - SHOAL_CANCELLED: this member was removed from the job, or aborted the group.
 * - SHOAL_DATA_LOSS: no member that holds the state survived.
 *
 * Any thread may use a group, but the program must issue collectives in one order. A forked child
 * cannot use its parent's groups. */
#ifndef SHOAL_GROUP_H
#define SHOAL_GROUP_H

#include <shoal/types.h>

typedef struct shoal_group shoal_group;
typedef struct shoal_request shoal_request;

/* A field that is NULL or zero is read from the environment, which `shoal run` sets. */
typedef struct shoal_group_options {
    const char *driver;  /* "host:port"; SHOAL_DRIVER. */
    const char *secret;  /* SHOAL_SECRET. */
    const char *role;    /* SHOAL_ROLE, else "worker". When set, the next two are used as given. */
    uint32_t task_index; /* SHOAL_TASK_INDEX, else RANK. */
    uint32_t attempt;    /* SHOAL_ATTEMPT. */
    const char *interface;     /* Interface, address or CIDR for peers; SHOAL_INTERFACE. */
    const char *transport;     /* "tcp" turns shared memory off; SHOAL_TRANSPORT. */
    uint64_t timeout_ms;       /* How long to wait for a straggler; the job's --timeout. */
    shoal_interrupt interrupt; /* An interrupted call aborts the group. */
} shoal_group_options;

/* The result of a call. `members` and `lost` stay valid until the group is closed. */
typedef struct shoal_outcome {
    uint64_t epoch;
    uint32_t rank;           /* The caller's, in this view. */
    uint32_t size;           /* The number of contributors: the view after the call. */
    const uint32_t *members; /* Their ids, by rank. */
    uint32_t lost_count;
    const uint32_t *lost;  /* Member ids in the previous outcome and not in this one. */
    uint32_t joined_count; /* sync: this many of the highest ranks have just joined. */
    uint32_t source;       /* receive: the sender's rank. */
    size_t count;          /* receive, broadcast_bytes: the elements received. */
    void *bytes;           /* broadcast_bytes, on non-root ranks: the data; free() it. */
} shoal_outcome;

/* Joins the job's group and blocks until a view contains this member: the first view or, for a
 * joining member, the one after the members' next sync. With no driver in `options` (which may be
 * NULL) or in the environment, the process is a group of size 1. */
SHOAL_API shoal_code shoal_group_open(const shoal_group_options *options, shoal_group **out,
                                      shoal_error *error);

/* Creates a group of the `count` members at `ranks`, ranked in that order. Exactly those members
 * call it, and nothing is sent. A subgroup's view never changes: losing a member aborts its
 * calls. */
SHOAL_API shoal_code shoal_group_subgroup(shoal_group *group, const uint32_t *ranks, uint32_t count,
                                          shoal_group **out, shoal_error *error);

/* Sets how long this member's calls on `group` wait for a straggler. */
SHOAL_API void shoal_group_set_timeout(shoal_group *group, uint64_t timeout_ms);
SHOAL_API uint64_t shoal_group_get_timeout(const shoal_group *group);

/* Blocks until one of the `count` members with the ids `members` has departed, for a program that
 * must then stop communication of its own. Returns, with a message that names the member:
 * - SHOAL_UNAVAILABLE if one was lost, or else SHOAL_ABORTED if one has closed the job's group;
 * - the error of the group's calls, once they all fail;
 * - SHOAL_OK after `timeout_ms`, which may be 0.
 *
 * It sends nothing, changes no view and polls no interrupt. Any thread may call it, also during
 * other calls, but it must have returned before the group is closed. */
SHOAL_API shoal_code shoal_group_watch(shoal_group *group, const uint32_t *members, uint32_t count,
                                       uint64_t timeout_ms, shoal_error *error);

/* Fails the calls in progress, and all later ones, with SHOAL_CANCELLED. The other members see this
 * one as lost. May be called from any thread until the group is closed. */
SHOAL_API void shoal_group_abort(shoal_group *group);

/* Prepares to close a group that has requests not yet waited for: blocks until its collectives and
 * sends complete, and then cancels its receives. Messages that match no receive are discarded.
 * Returns the error of the first send that failed. No other thread may be in a call, and the only
 * valid call afterwards is shoal_group_close. */
SHOAL_API shoal_code shoal_group_finish(shoal_group *group, shoal_error *error);

/* Leaves the group and frees it, with any request not yet waited for; an unfinished request is
 * aborted. No other thread may be in a call. Its subgroups stop working, and must be closed too. */
SHOAL_API void shoal_group_close(shoal_group *group);

/* These describe the view of the last outcome returned to the caller. */
SHOAL_API uint32_t shoal_group_rank(const shoal_group *group);
SHOAL_API uint32_t shoal_group_size(const shoal_group *group);
SHOAL_API uint64_t shoal_group_epoch(const shoal_group *group);
SHOAL_API const uint32_t *shoal_group_members(const shoal_group *group);

/* The caller's member id, which never changes. */
SHOAL_API uint32_t shoal_group_member(const shoal_group *group);

/* Whether the job continues after losing a member. */
SHOAL_API bool shoal_group_is_elastic(const shoal_group *group);

/* Declares whether the program can resume from a checkpoint. If it can, an elastic job that loses
 * all its members starts them again while restarts remain, instead of failing with
 * SHOAL_DATA_LOSS. The latest declaration of any member applies. Does not block. */
SHOAL_API void shoal_group_set_resumable(shoal_group *group, bool is_resumable);

/* Whether the job has started again in that way. Its first view must then load a checkpoint or, if
 * there is none, withdraw the declaration and fail. */
SHOAL_API bool shoal_group_must_resume(const shoal_group *group);

/* ---- Blocking calls. `outcome` and `error` may be NULL. ---- */

/* Reduces `in` of all members into `out` of all members. `in` may equal `out`. */
SHOAL_API shoal_code shoal_allreduce(shoal_group *group, const void *in, void *out, size_t count,
                                     shoal_dtype dtype, shoal_op op, shoal_outcome *outcome,
                                     shoal_error *error);

/* Reduces `in` of all members into `out` of rank `root`. Other ranks ignore `out`. */
SHOAL_API shoal_code shoal_reduce(shoal_group *group, const void *in, void *out, size_t count,
                                  shoal_dtype dtype, shoal_op op, uint32_t root,
                                  shoal_outcome *outcome, shoal_error *error);

/* Copies `buffer` from rank `root` to all members. After SHOAL_ABORTED every buffer is
 * unchanged. */
SHOAL_API shoal_code shoal_broadcast(shoal_group *group, void *buffer, size_t size_bytes,
                                     uint32_t root, shoal_outcome *outcome, shoal_error *error);

/* Broadcasts bytes whose length only the root has. On other ranks, sets `*bytes` and `*size_bytes`
 * to a copy, which the caller must free(). */
SHOAL_API shoal_code shoal_broadcast_bytes(shoal_group *group, void **bytes, size_t *size_bytes,
                                           uint32_t root, shoal_outcome *outcome,
                                           shoal_error *error);

SHOAL_API shoal_code shoal_barrier(shoal_group *group, shoal_outcome *outcome, shoal_error *error);

/* One buffer of the state that a joining member receives. */
typedef struct shoal_state {
    void *data;
    size_t size_bytes;
} shoal_state;

/* Marks the start of a step: the only point at which members join, and receive `states` from a
 * survivor. The job's first sync copies rank 0's states to all members. A later one sends nothing
 * unless a member is waiting to join. Below the job's minimum size it blocks until replacements
 * join. It must be a joining member's first call. */
SHOAL_API shoal_code shoal_sync(shoal_group *group, const shoal_state *states, size_t state_count,
                                shoal_outcome *outcome, shoal_error *error);

/* Whether the next sync would send nothing, and so need not be given the states. This saves copying
 * state that is not in host memory. No collective may be in progress or queued. */
SHOAL_API bool shoal_sync_is_idle(const shoal_group *group);

/* In these five calls, `count` elements pass between each pair of members, and a buffer with a
 * block for every member has them in rank order. For unequal blocks, see shoal_group_call. `in` and
 * `out` may overlap only if the single block is exactly the caller's own block of the other buffer
 * or, for all-to-all, if they are equal. */
SHOAL_API shoal_code shoal_allgather(shoal_group *group, const void *in, void *out, size_t count,
                                     shoal_dtype dtype, shoal_outcome *outcome, shoal_error *error);
SHOAL_API shoal_code shoal_reduce_scatter(shoal_group *group, const void *in, void *out,
                                          size_t count, shoal_dtype dtype, shoal_op op,
                                          shoal_outcome *outcome, shoal_error *error);
SHOAL_API shoal_code shoal_gather(shoal_group *group, const void *in, void *out, size_t count,
                                  shoal_dtype dtype, uint32_t root, shoal_outcome *outcome,
                                  shoal_error *error);
SHOAL_API shoal_code shoal_scatter(shoal_group *group, const void *in, void *out, size_t count,
                                   shoal_dtype dtype, uint32_t root, shoal_outcome *outcome,
                                   shoal_error *error);
SHOAL_API shoal_code shoal_alltoall(shoal_group *group, const void *in, void *out, size_t count,
                                    shoal_dtype dtype, shoal_outcome *outcome, shoal_error *error);

#define SHOAL_ANY_SOURCE UINT32_MAX

/* Messages between two members arrive in order for each `tag`, independently of the collectives. A
 * send returns when `buffer` may be reused, which for a large message requires a matching
 * receive. */
SHOAL_API shoal_code shoal_send(shoal_group *group, const void *buffer, size_t size_bytes,
                                uint32_t peer, uint64_t tag, shoal_error *error);

/* A message longer than `size_bytes` gives SHOAL_INVALID_ARGUMENT and remains queued. */
SHOAL_API shoal_code shoal_receive(shoal_group *group, void *buffer, size_t size_bytes,
                                   uint32_t peer, uint64_t tag, shoal_outcome *outcome,
                                   shoal_error *error);

/* ---- Call descriptors: unequal blocks, custom reductions and non-blocking calls. ---- */

typedef enum shoal_call_kind {
    SHOAL_BARRIER,
    SHOAL_ALLREDUCE,
    SHOAL_REDUCE,
    SHOAL_BROADCAST,       /* Of `out`. */
    SHOAL_BROADCAST_BYTES, /* Of the root's `in` and `count`, into the others' outcomes. */
    SHOAL_ALLGATHER,
    SHOAL_REDUCE_SCATTER,
    SHOAL_GATHER,
    SHOAL_SCATTER,
    SHOAL_ALLTOALL,
    SHOAL_SYNC,
    SHOAL_SEND,    /* Of `in`, to `root`. */
    SHOAL_RECEIVE, /* Into `out`, from `root`. */
} shoal_call_kind;

/* A custom reduction: `combine` reduces `count` records of `in` into `inout`. It must be
 * associative and commutative. Both buffers are aligned as by malloc. It may run on Shoal's
 * progress thread. */
typedef struct shoal_reducer {
    void (*combine)(void *inout, const void *in, size_t count, void *context);
    void *context;
    size_t record_bytes; /* The size of an element, up to 4 KiB; 0 for that of the call's dtype. */
} shoal_reducer;

typedef struct shoal_group_call {
    shoal_call_kind kind;
    shoal_dtype dtype;
    shoal_op op;
    uint32_t root; /* The rank of the root or the peer. */
    const void *in;
    void *out;
    size_t count;
    /* Unequal blocks: one count for each rank, for a buffer that holds a block for every member. A
     * buffer that holds a single block has `count` elements. */
    const size_t *in_counts;      /* reduce-scatter, all-to-all, and scatter on the root. */
    const size_t *out_counts;     /* allgather, all-to-all, and gather on the root. */
    uint64_t tag;                 /* send, receive. */
    const shoal_reducer *reducer; /* With SHOAL_CUSTOM. */
    const shoal_state *states;    /* sync: `count` of them. */
} shoal_group_call;

/* "allreduce", "reduce-scatter", ... */
SHOAL_API const char *shoal_call_name(shoal_call_kind kind);

/* Runs `call` and blocks until it completes. With no queued call, it runs on the caller's
 * thread. */
SHOAL_API shoal_code shoal_group_run(shoal_group *group, const shoal_group_call *call,
                                     shoal_outcome *outcome, shoal_error *error);

/* Queues `call` for the progress thread. `call` and its arrays are copied; its buffers are borrowed
 * until shoal_request_wait, which must be called exactly once. */
SHOAL_API shoal_code shoal_group_start(shoal_group *group, const shoal_group_call *call,
                                       shoal_request **out, shoal_error *error);

/* Whether shoal_request_wait would return without blocking. */
SHOAL_API bool shoal_request_test(const shoal_request *request);

/* Blocks until the call completes, sets `outcome` and frees `request`. */
SHOAL_API shoal_code shoal_request_wait(shoal_request *request, shoal_outcome *outcome,
                                        shoal_error *error);

#endif
