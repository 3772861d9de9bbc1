#include "group/core/call_summary.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/error.h"
#include "group/core/view.h"

constexpr size_t DESCRIPTION_BYTES = 160;

const char *shoal_call_name(shoal_call_kind kind)
{
    static const char *const names[] = {
        [SHOAL_BARRIER] = "barrier",
        [SHOAL_ALLREDUCE] = "allreduce",
        [SHOAL_REDUCE] = "reduce",
        [SHOAL_BROADCAST] = "broadcast",
        [SHOAL_BROADCAST_BYTES] = "broadcast of bytes",
        [SHOAL_ALLGATHER] = "allgather",
        [SHOAL_REDUCE_SCATTER] = "reduce-scatter",
        [SHOAL_GATHER] = "gather",
        [SHOAL_SCATTER] = "scatter",
        [SHOAL_ALLTOALL] = "all-to-all",
        [SHOAL_SYNC] = "sync",
        [SHOAL_SEND] = "send",
        [SHOAL_RECEIVE] = "receive",
    };
    return (size_t)kind < SHOAL_COUNT_OF(names) ? names[kind] : "unknown";
}

void shoal_call_summary_merge(shoal_call_summary *summary, const shoal_call_summary *source)
{
    if (source->first.flags & ~summary->first.flags & SHOAL_FLAGS_REJECTED) {
        summary->rejecting_member = source->rejecting_member;
        summary->first.flags |= source->first.flags;
    }
    shoal_call_summary_add(summary, &source->first, source->first_member);
    if (source->has_mismatch && !summary->has_mismatch) {
        summary->has_mismatch = true;
        summary->mismatched = source->mismatched;
        summary->mismatched_member = source->mismatched_member;
    }
}

bool shoal_call_summary_has_count_mismatch(const shoal_call_summary *summary)
{
    return !summary->has_mismatch && !(summary->first.flags & SHOAL_FLAGS_REJECTED) &&
           summary->first.block_checksum != 0;
}

/* Returns a string such as "reduce(count 10, float32, sum, root member 0)", which may be in
 * `text`. */
static const char *format_signature(const shoal_call_signature *signature,
                                    char text[DESCRIPTION_BYTES])
{
    shoal_call_kind kind = signature->kind;
    if (kind == SHOAL_BARRIER || kind == SHOAL_SYNC || kind == SHOAL_BROADCAST_BYTES) {
        if (signature->root == SHOAL_NO_MEMBER) {
            return shoal_call_name(kind);
        }
    }

    char count[32] = "";
    char op[48] = "";
    char root[32] = "";
    if (!shoal_kind_has_blocks(kind)) {
        snprintf(count, sizeof count, "count %" PRIu64 ", ", signature->count);
    }
    if (signature->op == SHOAL_CUSTOM) {
        snprintf(op, sizeof op, ", custom over %" PRIu32 " bytes", signature->element_bytes);
    } else if (kind == SHOAL_ALLREDUCE || kind == SHOAL_REDUCE || kind == SHOAL_REDUCE_SCATTER) {
        snprintf(op, sizeof op, ", %s", shoal_op_name(signature->op));
    }
    if (signature->root != SHOAL_NO_MEMBER) {
        snprintf(root, sizeof root, ", root member %" PRIu32, signature->root);
    }
    snprintf(text, DESCRIPTION_BYTES, "%s(%s%s%s%s)", shoal_call_name(kind), count,
             shoal_dtype_name(signature->dtype), op, root);
    return text;
}

static shoal_code format_mismatch(const shoal_call_summary *summary, shoal_error *error)
{
    const shoal_call_signature *first = &summary->first;
    const shoal_call_signature *mismatched = &summary->mismatched;
    if (first->kind == mismatched->kind && first->epoch != mismatched->epoch) {
        return shoal_fail(error, SHOAL_ABORTED,
                          "member %" PRIu32 " issued %s with the ranks of view %" PRIu32
                          ", and member %" PRIu32 " with those of view %" PRIu32,
                          summary->first_member, shoal_call_name(first->kind), first->epoch,
                          summary->mismatched_member, mismatched->epoch);
    }

    char first_text[DESCRIPTION_BYTES];
    char other_text[DESCRIPTION_BYTES];
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                      "the members' calls differ: member %" PRIu32 " called %s, and member %" PRIu32
                      " called %s",
                      summary->first_member, format_signature(first, first_text),
                      summary->mismatched_member, format_signature(mismatched, other_text));
}

shoal_code shoal_call_summary_format_error(const shoal_call_summary *summary, unsigned flags,
                                           shoal_error *error)
{
    unsigned all_flags = summary->first.flags;
    if (!(all_flags & SHOAL_FLAGS_REJECTED)) {
        return format_mismatch(summary, error);
    }

    unsigned flag = SHOAL_FLAG_EXHAUSTED;
    shoal_code code = SHOAL_RESOURCE_EXHAUSTED;
    const char *problem = "has no memory for the call";
    if (all_flags & SHOAL_FLAG_STALE_VIEW) {
        flag = SHOAL_FLAG_STALE_VIEW;
        code = SHOAL_ABORTED;
        problem = "submitted the call in a view that has lost a member";
    } else if (all_flags & SHOAL_FLAG_INVALID) {
        flag = SHOAL_FLAG_INVALID;
        code = SHOAL_INVALID_ARGUMENT;
        problem = "passed invalid arguments";
    }

    bool has_own_error = flags & flag;
    if (flag == SHOAL_FLAG_INVALID && summary->has_mismatch && error != nullptr) {
        shoal_error mismatch;
        format_mismatch(summary, &mismatch);
        return has_own_error ? shoal_fail(error, code, "%s; %s", error->message, mismatch.message)
                             : shoal_fail(error, code, "%s", mismatch.message);
    }
    if (has_own_error) {
        return code;
    }
    return shoal_fail(error, code, "%s failed: member %" PRIu32 " %s",
                      shoal_call_name(summary->first.kind), summary->rejecting_member, problem);
}
