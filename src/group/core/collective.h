/* One attempt at a collective: the caller's arguments, validated and resolved against a view.
 *
 * Every collective is described by the blocks transferred between pairs of ranks. In a broadcast
 * the root sends all of `in` to every rank; in a reduce every rank sends all of `in` to the root,
 * which reduces the blocks. Transports depend on little else. */
#ifndef SHOAL_GROUP_CORE_COLLECTIVE_H
#define SHOAL_GROUP_CORE_COLLECTIVE_H

#include "group/core/call_summary.h"
#include "group/core/input_backup.h"
#include "group/core/reduction.h"
#include "group/core/view.h"

/* The properties of a call that are fixed at submission and apply to every attempt. */
typedef struct shoal_call_context {
    shoal_call_kind kind;      /* The public call, which may consist of several collectives. */
    uint64_t epoch;            /* The view that the caller's ranks refer to. */
    uint32_t root;             /* Member id, or SHOAL_NO_MEMBER if the rank was out of range. */
    bool discards_output;      /* This member forwards a broadcast without storing it. */
    bool has_internal_buffers; /* The buffers need no backup, since they are not the caller's. */
    bool is_out_of_memory;     /* This member participates only to report an allocation failure. */
} shoal_call_context;

/* A range of elements in a buffer. */
typedef struct shoal_block {
    size_t first;
    size_t count;
} shoal_block;

/* The division of the input or output buffer into blocks. */
typedef struct shoal_block_layout {
    uint32_t only_rank; /* The only destination or source, or SHOAL_NO_RANK for all ranks. */
    bool per_rank;      /* One block per rank, instead of one block shared by all. */
    size_t count;       /* Elements per block, or 0 if the buffer is unused. */
    size_t *offsets;    /* For unequal blocks, `size` + 1 offsets that override `count`. */
} shoal_block_layout;

typedef struct shoal_collective {
    shoal_call_kind kind;
    uint32_t rank;
    uint32_t size;
    uint32_t root;
    const char *in;
    char *out;
    size_t element_bytes;
    shoal_block_layout sent;
    shoal_block_layout received;
    bool reduces;
    shoal_reduction reduction;
    shoal_input_backup *backup;
    shoal_call_signature signature;
    shoal_call_summary summary; /* Filled in by the transport. */
} shoal_collective;

/* Validates `call` against `view`. A member with invalid arguments must still participate, or the
 * others would wait for it, so this never fails: it sets `error`, flags the signature, and produces
 * a collective that transfers no data. If `keeps_backup`, input that the call overwrites is saved
 * in `backup`. */
void shoal_collective_init(shoal_collective *collective, const shoal_group_call *call,
                           const shoal_call_context *call_context, const shoal_view *view,
                           shoal_input_backup *backup, bool keeps_backup, shoal_error *error);
void shoal_collective_clear(shoal_collective *collective);

/* Returns the size of an element in transit. A partial reduction may be wider than the input. */
static inline size_t shoal_collective_get_partial_bytes(const shoal_collective *collective)
{
    return collective->reduces ? shoal_reduction_get_partial_bytes(&collective->reduction)
                               : collective->element_bytes;
}

/* Returns the block sent to or received from `rank`. Its count is 0 if there is none. */
static inline shoal_block shoal_layout_get_block(const shoal_block_layout *layout, uint32_t rank)
{
    if (layout->offsets != nullptr) {
        return (shoal_block){layout->offsets[rank],
                             layout->offsets[rank + 1] - layout->offsets[rank]};
    }
    if (layout->only_rank != SHOAL_NO_RANK && layout->only_rank != rank) {
        return (shoal_block){0, 0};
    }
    return (shoal_block){layout->per_rank ? rank * layout->count : 0, layout->count};
}

/* Returns at most `count` elements of `block`, starting `offset_count` elements into it. */
static inline shoal_block shoal_block_slice(shoal_block block, size_t offset_count, size_t count)
{
    size_t start = shoal_min(offset_count, block.count);
    return (shoal_block){block.first + start, shoal_min(count, block.count - start)};
}

#endif
