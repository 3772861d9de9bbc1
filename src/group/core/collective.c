#include "group/core/collective.h"

#include <inttypes.h>
#include <stdckdint.h>
#include <stdlib.h>

#include "base/error.h"

/* Which ranks use a buffer, and for which peers. */
typedef enum buffer_pattern {
    UNUSED,
    ALL_WITH_ALL,   /* Every rank has one block, shared by all peers. */
    ALL_WITH_EACH,  /* Every rank has one block per peer. */
    ALL_WITH_ROOT,  /* Every rank has one block, sent to or received from the root. */
    ROOT_WITH_ALL,  /* Only the root has a block, shared by all peers. */
    ROOT_WITH_EACH, /* Only the root has blocks, one per peer. */
} buffer_pattern;

static const struct {
    buffer_pattern sent;
    buffer_pattern received;
    bool reduces;
} kind_patterns[] = {
    [SHOAL_BARRIER] = {UNUSED, UNUSED, false},
    [SHOAL_ALLREDUCE] = {ALL_WITH_ALL, ALL_WITH_ALL, true},
    [SHOAL_REDUCE] = {ALL_WITH_ROOT, ROOT_WITH_ALL, true},
    [SHOAL_BROADCAST] = {ROOT_WITH_ALL, ALL_WITH_ROOT, false},
    [SHOAL_ALLGATHER] = {ALL_WITH_ALL, ALL_WITH_EACH, false},
    [SHOAL_REDUCE_SCATTER] = {ALL_WITH_EACH, ALL_WITH_ALL, true},
    [SHOAL_GATHER] = {ALL_WITH_ROOT, ROOT_WITH_EACH, false},
    [SHOAL_SCATTER] = {ROOT_WITH_EACH, ALL_WITH_ROOT, false},
    [SHOAL_ALLTOALL] = {ALL_WITH_EACH, ALL_WITH_EACH, false},
};

static const shoal_block_layout unused_layout = {.only_rank = SHOAL_NO_RANK};

static bool kind_has_root(shoal_call_kind kind)
{
    return kind < SHOAL_COUNT_OF(kind_patterns) && (kind_patterns[kind].sent == ALL_WITH_ROOT ||
                                                    kind_patterns[kind].received == ALL_WITH_ROOT);
}

static shoal_code fail_too_large(size_t count, size_t element_bytes, shoal_error *error)
{
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                      "count %zu with element size %zu exceeds the maximum buffer size", count,
                      element_bytes);
}

/* Sets `layout->offsets` to the prefix sums of the `size` elements of `counts`. */
static shoal_code sum_counts(shoal_block_layout *layout, const size_t *counts, uint32_t size,
                             shoal_error *error)
{
    layout->offsets = malloc((size + 1) * sizeof *layout->offsets);
    if (layout->offsets == nullptr) {
        return shoal_fail_memory(error, "the block offsets");
    }
    layout->offsets[0] = 0;
    for (uint32_t rank = 0; rank < size; rank++) {
        if (ckd_add(&layout->offsets[rank + 1], layout->offsets[rank], counts[rank])) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "the sum of the counts up to rank %" PRIu32
                              " exceeds the maximum buffer size",
                              rank);
        }
    }
    return SHOAL_OK;
}

/* Initializes `layout`, and sets `*bytes` to the size of its buffer. If `counts` is not nullptr, it
 * overrides `count` for per-rank blocks. */
static inline shoal_code init_layout(const shoal_collective *collective, buffer_pattern pattern,
                                     size_t count, const size_t *counts, shoal_block_layout *layout,
                                     size_t *bytes, shoal_error *error)
{
    *bytes = 0;
    if (pattern == UNUSED || (pattern >= ROOT_WITH_ALL && collective->rank != collective->root)) {
        return SHOAL_OK;
    }
    layout->only_rank = pattern == ALL_WITH_ROOT ? collective->root : SHOAL_NO_RANK;
    layout->per_rank = pattern == ALL_WITH_EACH || pattern == ROOT_WITH_EACH;
    layout->count = count;

    if (layout->per_rank && counts != nullptr) {
        SHOAL_TRY(sum_counts(layout, counts, collective->size, error));
        count = layout->offsets[collective->size];
    } else if (layout->per_rank && ckd_mul(&count, layout->count, collective->size)) {
        return fail_too_large(layout->count, collective->element_bytes, error);
    }
    if (ckd_mul(bytes, count, collective->element_bytes) || *bytes > PTRDIFF_MAX) {
        return fail_too_large(count, collective->element_bytes, error);
    }
    return SHOAL_OK;
}

/* Returns a pseudorandom weight for an ordered pair of ranks. It is odd, so a single wrong count
 * always changes the checksum. */
static uint64_t get_pair_weight(uint32_t from, uint32_t to)
{
    uint64_t mixed = ((uint64_t)from << 32 | to) * 0x9E3779B97F4A7C15 + 0x2545F4914F6CDD1D;
    mixed = (mixed ^ mixed >> 29) * 0xD6E8FEB86659FD93;
    return (mixed ^ mixed >> 32) | 1;
}

static void hash_block_counts(shoal_collective *collective)
{
    shoal_call_signature *signature = &collective->signature;
    signature->count = 0;
    for (uint32_t peer = 0; peer < collective->size; peer++) {
        size_t sent = shoal_layout_get_block(&collective->sent, peer).count;
        size_t received = shoal_layout_get_block(&collective->received, peer).count;
        signature->count = shoal_max(signature->count, sent);
        signature->block_checksum += sent * get_pair_weight(collective->rank, peer) -
                                     received * get_pair_weight(peer, collective->rank);
    }
}

/* Returns whether the buffers overlap only in the member's own block, which is copied onto
 * itself. */
static bool own_block_is_in_place(const shoal_collective *collective)
{
    size_t sent = shoal_layout_get_block(&collective->sent, collective->rank).first;
    size_t received = shoal_layout_get_block(&collective->received, collective->rank).first;
    return !collective->reduces && collective->kind != SHOAL_ALLTOALL &&
           collective->in + sent * collective->element_bytes ==
               collective->out + received * collective->element_bytes;
}

/* Sets up the backup of input that the output overwrites. An in-place allreduce, reduce or
 * broadcast overwrites its buffer front to back, so the transport saves it incrementally, and only
 * if `keeps_backup`. Any other overlap requires a full copy first. */
static shoal_code protect_input(shoal_collective *collective, size_t in_bytes, size_t out_bytes,
                                bool keeps_backup, shoal_error *error)
{
    uintptr_t in = (uintptr_t)collective->in;
    uintptr_t out = (uintptr_t)collective->out;
    bool overlaps = in_bytes > 0 && out_bytes > 0 && in < out + out_bytes && out < in + in_bytes;
    bool overwrites_in_order =
        collective->kind == SHOAL_BROADCAST
            ? in_bytes < out_bytes
            : overlaps && in == out && !shoal_kind_has_blocks(collective->kind);
    if (overwrites_in_order) {
        return keeps_backup ? shoal_input_backup_begin(collective->backup, collective->out,
                                                       out_bytes, collective->size, error)
                            : SHOAL_OK;
    }
    if (overlaps && !own_block_is_in_place(collective)) {
        /* The output may overwrite input that is not yet sent, so send from the copy. */
        SHOAL_TRY(shoal_input_backup_begin(collective->backup, (void *)collective->in, in_bytes,
                                           collective->size, error));
        shoal_input_backup_save_prefix(collective->backup, in_bytes);
        collective->in = collective->backup->copy;
    }
    return SHOAL_OK;
}

static shoal_code check_view(shoal_collective *collective, const shoal_group_call *call,
                             const shoal_call_context *call_context, const shoal_view *view,
                             shoal_error *error)
{
    if (kind_has_root(call->kind)) {
        if (call_context->root == SHOAL_NO_MEMBER) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "the root is rank %" PRIu32 ", which is not in the view", call->root);
        }
        collective->root = shoal_view_find_rank(view, call_context->root);
        if (collective->root == SHOAL_NO_RANK) {
            return shoal_fail(error, SHOAL_ABORTED, "the root of %s, member %" PRIu32 ", was lost",
                              shoal_call_name(call_context->kind), call_context->root);
        }
    }
    if (shoal_kind_has_blocks(call->kind) && call_context->epoch != view->epoch) {
        return shoal_fail(error, SHOAL_ABORTED,
                          "%s was issued with the blocks of view %" PRIu64
                          ", and the view has since changed to %" PRIu32 " members",
                          shoal_call_name(call_context->kind), call_context->epoch, view->size);
    }
    return SHOAL_OK;
}

static shoal_code check_element_type(shoal_collective *collective, const shoal_group_call *call,
                                     shoal_error *error)
{
    if (collective->reduces) {
        SHOAL_TRY(shoal_reduction_init(&collective->reduction, call, collective->size, error));
    }
    size_t element_bytes =
        collective->reduces ? collective->reduction.element_bytes : shoal_dtype_size(call->dtype);
    if (element_bytes == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s does not support the type %s (%d)",
                          shoal_call_name(call->kind), shoal_dtype_name(call->dtype), call->dtype);
    }
    collective->element_bytes = element_bytes;
    collective->signature.element_bytes = (uint32_t)element_bytes;
    return SHOAL_OK;
}

static shoal_code prepare_collective(shoal_collective *collective, const shoal_group_call *call,
                                     const shoal_call_context *call_context, const shoal_view *view,
                                     bool keeps_backup, shoal_error *error)
{
    SHOAL_TRY(check_element_type(collective, call, error));
    SHOAL_TRY(check_view(collective, call, call_context, view, error));
    if (call_context->is_out_of_memory) {
        return shoal_fail_memory(error, shoal_call_name(call_context->kind));
    }

    size_t in_bytes;
    size_t out_bytes;
    SHOAL_TRY(init_layout(collective, kind_patterns[call->kind].sent, call->count, call->in_counts,
                          &collective->sent, &in_bytes, error));
    SHOAL_TRY(init_layout(
        collective, call_context->discards_output ? UNUSED : kind_patterns[call->kind].received,
        call->count, call->out_counts, &collective->received, &out_bytes, error));
    if ((in_bytes > 0 && collective->in == nullptr) ||
        (out_bytes > 0 && collective->out == nullptr)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a buffer of %s is NULL",
                          shoal_call_name(call_context->kind));
    }
    if (shoal_kind_has_blocks(call->kind)) {
        hash_block_counts(collective);
    }
    return protect_input(collective, in_bytes, out_bytes,
                         keeps_backup && !call_context->has_internal_buffers, error);
}

/* Turns `collective` into a barrier whose signature carries the flag for `code`. */
static void reject_collective(shoal_collective *collective, shoal_code code)
{
    shoal_collective_clear(collective);
    collective->kind = SHOAL_BARRIER;
    collective->reduces = false;
    collective->signature.flags = code == SHOAL_ABORTED            ? SHOAL_FLAG_STALE_VIEW
                                  : code == SHOAL_INVALID_ARGUMENT ? SHOAL_FLAG_INVALID
                                                                   : SHOAL_FLAG_EXHAUSTED;
}

void shoal_collective_init(shoal_collective *collective, const shoal_group_call *call,
                           const shoal_call_context *call_context, const shoal_view *view,
                           shoal_input_backup *backup, bool keeps_backup, shoal_error *error)
{
    collective->kind = call->kind;
    collective->rank = view->rank;
    collective->size = view->size;
    collective->root = SHOAL_NO_RANK;
    collective->in = call->kind == SHOAL_BROADCAST ? call->out : call->in;
    collective->out = call->out;
    collective->element_bytes = 1;
    collective->sent = unused_layout;
    collective->received = unused_layout;
    collective->reduces = kind_patterns[call->kind].reduces;
    collective->backup = backup;

    bool has_root = kind_has_root(call->kind);
    bool has_blocks = shoal_kind_has_blocks(call->kind);
    collective->signature = (shoal_call_signature){
        .root = has_root ? call_context->root : SHOAL_NO_MEMBER,
        .epoch = has_root || has_blocks ? (uint32_t)call_context->epoch : 0,
        .kind = (uint8_t)call_context->kind,
    };
    if (call->kind == SHOAL_BARRIER) {
        if (call_context->is_out_of_memory) {
            reject_collective(collective,
                              shoal_fail_memory(error, shoal_call_name(call_context->kind)));
        }
        return;
    }

    collective->signature.count = call->count;
    collective->signature.dtype = (uint8_t)call->dtype;
    collective->signature.op = collective->reduces ? (uint8_t)call->op : 0;
    shoal_code code = prepare_collective(collective, call, call_context, view, keeps_backup, error);
    if (SHOAL_UNLIKELY(code != SHOAL_OK)) {
        reject_collective(collective, code);
    }
}

void shoal_collective_clear(shoal_collective *collective)
{
    if (collective->sent.offsets != nullptr || collective->received.offsets != nullptr) {
        free(collective->sent.offsets);
        free(collective->received.offsets);
    }
    collective->sent = unused_layout;
    collective->received = unused_layout;
    shoal_input_backup_end(collective->backup);
}
