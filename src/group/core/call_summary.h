/* Detects members that make different calls.
 *
 * Every collective starts the same way, whatever its kind and size: each member contributes a
 * signature, and all members compute the same summary of the signatures. A mismatch is therefore
 * detected before any output is written. */
#ifndef SHOAL_GROUP_CORE_CALL_SUMMARY_H
#define SHOAL_GROUP_CORE_CALL_SUMMARY_H

#include <shoal/group.h>

#include "base/macros.h"

/* Bits of shoal_call_signature.flags. */
enum {
    SHOAL_FLAG_SYNC_REQUESTED = 1, /* The driver requests a view change at the next sync. */
    SHOAL_FLAG_STALE_VIEW = 2,     /* The root was lost, or the blocks are for an earlier view. */
    SHOAL_FLAG_INVALID = 4,        /* The member's arguments are invalid. */
    SHOAL_FLAG_EXHAUSTED = 8,      /* The member could not allocate memory for the call. */
    SHOAL_FLAGS_REJECTED = SHOAL_FLAG_STALE_VIEW | SHOAL_FLAG_INVALID | SHOAL_FLAG_EXHAUSTED,
};

/* The arguments of one member's call that must match on all members. */
typedef struct shoal_call_signature {
    uint64_t count; /* Element count; with blocks, that of the largest block sent. */

    /* The weighted sum of the counts sent minus that of the counts expected. The checksums of all
     * members sum to 0 if every block has the count that its receiver expects. */
    uint64_t block_checksum;

    uint32_t root;  /* Member id, or SHOAL_NO_MEMBER. */
    uint32_t epoch; /* Epoch at submission if the call depends on ranks, else 0. */
    uint32_t element_bytes;
    uint8_t kind;
    uint8_t dtype;
    uint8_t op;
    uint8_t flags;
} shoal_call_signature;

typedef struct shoal_call_summary {
    /* The first signature, with the maximum count, summed checksum and ORed flags of all. */
    shoal_call_signature first;
    shoal_call_signature mismatched; /* A signature that differs from `first`, if `has_mismatch`. */
    uint32_t first_member;
    uint32_t mismatched_member;
    uint32_t rejecting_member; /* A member that set one of SHOAL_FLAGS_REJECTED. */
    uint32_t has_mismatch;     /* Not bool, since any value may arrive from a peer. */
} shoal_call_summary;

/* Returns whether `kind` transfers a block per pair of ranks, so that counts may differ by
 * member. */
static inline bool shoal_kind_has_blocks(unsigned kind)
{
    return kind >= SHOAL_ALLGATHER && kind <= SHOAL_ALLTOALL;
}

static inline void shoal_call_summary_init(shoal_call_summary *summary,
                                           const shoal_call_signature *signature, uint32_t member)
{
    summary->first = *signature;
    summary->mismatched = (shoal_call_signature){};
    summary->first_member = member;
    summary->mismatched_member = member;
    summary->rejecting_member = member;
    summary->has_mismatch = false;
}

/* Adds the `signature` of `member` to `summary`. */
static inline void shoal_call_summary_add(shoal_call_summary *summary,
                                          const shoal_call_signature *signature, uint32_t member)
{
    shoal_call_signature *first = &summary->first;
    bool has_blocks = shoal_kind_has_blocks(first->kind);
    bool matches = first->kind == signature->kind && first->dtype == signature->dtype &&
                   first->op == signature->op && first->root == signature->root &&
                   first->epoch == signature->epoch &&
                   first->element_bytes == signature->element_bytes &&
                   (has_blocks || first->count == signature->count);
    if (SHOAL_UNLIKELY(!matches && !summary->has_mismatch)) {
        summary->has_mismatch = true;
        summary->mismatched = *signature;
        summary->mismatched_member = member;
    }
    if (has_blocks) {
        first->count = shoal_max(first->count, signature->count);
    }
    if (SHOAL_UNLIKELY(signature->flags & ~first->flags & SHOAL_FLAGS_REJECTED)) {
        summary->rejecting_member = member;
    }
    first->block_checksum += signature->block_checksum;
    first->flags |= signature->flags;
}

/* Adds all signatures in `source` to `summary`. */
void shoal_call_summary_merge(shoal_call_summary *summary, const shoal_call_summary *source);

/* Returns whether all signatures match and no member rejected the call. */
static inline bool shoal_call_summary_is_valid(const shoal_call_summary *summary)
{
    return !summary->has_mismatch && summary->first.block_checksum == 0 &&
           !(summary->first.flags & SHOAL_FLAGS_REJECTED);
}

/* Returns whether the only error is a block whose sender and receiver disagree on its count. */
bool shoal_call_summary_has_count_mismatch(const shoal_call_summary *summary);

/* Describes the invalid `summary` in `error`, and returns a code that is the same on every member.
 * `flags` are those of the local signature; if they reject the call, `error` must already hold the
 * local cause. */
[[nodiscard]] shoal_code shoal_call_summary_format_error(const shoal_call_summary *summary,
                                                         unsigned flags, shoal_error *error);

#endif
