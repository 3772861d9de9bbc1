#include "collective_case.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include <isa-l/crc64.h>

#include "pattern.h"

#define GUARD_BYTES 64
#define FILL_BYTE 0xa5

static bool splits_input(shoal_call_kind kind)
{
    return kind == SHOAL_REDUCE_SCATTER || kind == SHOAL_SCATTER || kind == SHOAL_ALLTOALL;
}

static bool joins_output(shoal_call_kind kind)
{
    return kind == SHOAL_ALLGATHER || kind == SHOAL_GATHER || kind == SHOAL_ALLTOALL;
}

static bool is_reduction(shoal_call_kind kind)
{
    return kind == SHOAL_ALLREDUCE || kind == SHOAL_REDUCE || kind == SHOAL_REDUCE_SCATTER;
}

static bool has_input(const collective_case *self)
{
    shoal_call_kind kind = self->spec.kind;
    if (kind == SHOAL_SCATTER || kind == SHOAL_BROADCAST_BYTES) {
        return self->rank == self->spec.root;
    }
    return kind != SHOAL_BARRIER && kind != SHOAL_RECEIVE;
}

static bool has_output(const collective_case *self)
{
    shoal_call_kind kind = self->spec.kind;
    if (kind == SHOAL_REDUCE || kind == SHOAL_GATHER) {
        return self->rank == self->spec.root;
    }
    return kind != SHOAL_BARRIER && kind != SHOAL_SEND && kind != SHOAL_BROADCAST_BYTES;
}

/* Returns the number of elements that rank `from` sends to rank `to`. */
static size_t get_block_count(const case_spec *spec, uint32_t from, uint32_t to)
{
    bool by_sender = joins_output(spec->kind);
    bool by_receiver = splits_input(spec->kind);
    if (!spec->unequal || (!by_sender && !by_receiver)) {
        return spec->count;
    }
    return spec->count * ((spec->seed + by_sender * from + by_receiver * 3 * to) % 4) / 2;
}

/* Returns the offset of that block in the sender's input, in elements. */
static size_t get_block_offset(const case_spec *spec, uint32_t from, uint32_t to)
{
    size_t start = 0;
    for (uint32_t rank = 0; splits_input(spec->kind) && rank < to; rank++) {
        start += get_block_count(spec, from, rank);
    }
    return start;
}

static size_t sum_counts(const size_t *counts, uint32_t end)
{
    size_t sum = 0;
    for (uint32_t rank = 0; rank < end; rank++) {
        sum += counts[rank];
    }
    return sum;
}

static void allocate_buffer(const collective_case *self, case_buffer *buffer)
{
    size_t prefix_bytes = GUARD_BYTES + self->spec.misalignment;
    size_t size_bytes = prefix_bytes + buffer->count * self->element_bytes + GUARD_BYTES;
    buffer->allocation = malloc(size_bytes);
    assert(buffer->allocation != nullptr);
    memset(buffer->allocation, FILL_BYTE, size_bytes);
    buffer->data = buffer->allocation + prefix_bytes;
}

/* For an in-place call, the single-block buffer is the member's own block of the other buffer. */
static void allocate_buffers(collective_case *self)
{
    shoal_call_kind kind = self->spec.kind;
    bool is_in_place = has_input(self) && has_output(self) &&
                       (self->spec.in_place || kind == SHOAL_BROADCAST || kind == SHOAL_SYNC) &&
                       !(kind == SHOAL_ALLTOALL && self->spec.unequal);
    if (!is_in_place) {
        if (has_input(self)) {
            allocate_buffer(self, &self->in);
        }
        if (has_output(self)) {
            allocate_buffer(self, &self->out);
        }
    } else if (joins_output(kind) && !splits_input(kind)) {
        allocate_buffer(self, &self->out);
        self->in.data =
            self->out.data + sum_counts(self->out_counts, self->rank) * self->element_bytes;
    } else {
        allocate_buffer(self, &self->in);
        size_t start = joins_output(kind) ? 0 : get_block_offset(&self->spec, 0, self->rank);
        self->out.data = self->in.data + start * self->element_bytes;
    }
}

/* The member id that seeds the sync state, so that it is equal on every member that has it. */
#define STATE_SEED_MEMBER UINT16_MAX

static void generate_input(pattern *out, const collective_case *self)
{
    bool holds_state = self->spec.kind == SHOAL_SYNC && !self->spec.lacks_state;
    pattern_generate(out, &self->spec, holds_state ? STATE_SEED_MEMBER : self->members[self->rank]);
}

static void build_call(collective_case *self)
{
    const case_spec *spec = &self->spec;
    self->call = (shoal_group_call){
        .kind = spec->kind,
        .dtype = spec->dtype,
        .op = spec->op,
        .root = spec->root,
        .in = self->in.data,
        .out = self->out.data,
        .count = get_block_count(spec, self->rank, self->rank),
        .tag = spec->tag,
        .reducer = spec->op == SHOAL_CUSTOM ? &pattern_reducer : nullptr,
    };
    if (spec->unequal && splits_input(spec->kind) && has_input(self)) {
        self->call.in_counts = self->in_counts;
    }
    if (spec->unequal && joins_output(spec->kind) && has_output(self)) {
        self->call.out_counts = self->out_counts;
    }
    if (spec->kind == SHOAL_BROADCAST_BYTES && !has_input(self)) {
        self->call.count = 0;
    }
    if (spec->kind == SHOAL_SYNC) {
        size_t size_bytes = spec->count * self->element_bytes;
        self->states[0] = (shoal_state){self->out.data, size_bytes / 3};
        self->states[2] =
            (shoal_state){self->out.data + size_bytes / 3, size_bytes - size_bytes / 3};
        self->call = (shoal_group_call){.kind = SHOAL_SYNC, .states = self->states, .count = 3};
    }
}

collective_case *collective_case_new(const case_spec *spec, const shoal_group *group)
{
    collective_case *self = calloc(1, sizeof *self);
    assert(self != nullptr && shoal_group_size(group) <= CASE_MEMBERS_MAX);
    self->spec = *spec;
    if (spec->kind == SHOAL_BROADCAST_BYTES) {
        self->spec.dtype = SHOAL_UINT8;
    }
    self->element_bytes = pattern_get_element_bytes(&self->spec);
    self->rank = shoal_group_rank(group);
    self->size = shoal_group_size(group);
    memcpy(self->members, shoal_group_members(group), self->size * sizeof self->members[0]);
    for (uint32_t rank = 0; rank < self->size; rank++) {
        self->in_counts[rank] = get_block_count(spec, self->rank, rank);
        self->out_counts[rank] = get_block_count(spec, rank, self->rank);
    }
    self->in.count = sum_counts(self->in_counts, splits_input(spec->kind) ? self->size : 1);
    self->out.count = sum_counts(self->out_counts, joins_output(spec->kind) ? self->size : 1);
    allocate_buffers(self);
    if (has_input(self)) {
        pattern input;
        generate_input(&input, self);
        pattern_write(&input, 0, self->in.count, self->in.data);
    }
    build_call(self);
    return self;
}

void collective_case_free(collective_case *self)
{
    free(self->in.allocation);
    free(self->out.allocation);
    free(self);
}

static shoal_code broadcast_bytes(const shoal_group_call *call, shoal_group *group,
                                  shoal_outcome *outcome, shoal_error *error)
{
    void *bytes = (void *)call->in;
    size_t size_bytes = call->count;
    shoal_code code = shoal_broadcast_bytes(group, &bytes, &size_bytes, call->root, outcome, error);
    outcome->bytes = bytes == call->in ? nullptr : bytes;
    outcome->count = size_bytes;
    return code;
}

shoal_code collective_case_run(collective_case *self, shoal_group *group, shoal_outcome *outcome,
                               shoal_error *error)
{
    const shoal_group_call *call = &self->call;
    size_t size_bytes = call->count * self->element_bytes;
    if (self->spec.unequal || call->op == SHOAL_CUSTOM) {
        return shoal_group_run(group, call, outcome, error);
    }
    switch (call->kind) {
    case SHOAL_ALLREDUCE:
        return shoal_allreduce(group, call->in, call->out, call->count, call->dtype, call->op,
                               outcome, error);
    case SHOAL_REDUCE:
        return shoal_reduce(group, call->in, call->out, call->count, call->dtype, call->op,
                            call->root, outcome, error);
    case SHOAL_BROADCAST:
        return shoal_broadcast(group, call->out, size_bytes, call->root, outcome, error);
    case SHOAL_BROADCAST_BYTES:
        return broadcast_bytes(call, group, outcome, error);
    case SHOAL_ALLGATHER:
        return shoal_allgather(group, call->in, call->out, call->count, call->dtype, outcome,
                               error);
    case SHOAL_REDUCE_SCATTER:
        return shoal_reduce_scatter(group, call->in, call->out, call->count, call->dtype, call->op,
                                    outcome, error);
    case SHOAL_GATHER:
        return shoal_gather(group, call->in, call->out, call->count, call->dtype, call->root,
                            outcome, error);
    case SHOAL_SCATTER:
        return shoal_scatter(group, call->in, call->out, call->count, call->dtype, call->root,
                             outcome, error);
    case SHOAL_ALLTOALL:
        return shoal_alltoall(group, call->in, call->out, call->count, call->dtype, outcome, error);
    case SHOAL_SYNC:
        return shoal_sync(group, call->states, call->count, outcome, error);
    case SHOAL_SEND:
        return shoal_send(group, call->in, size_bytes, call->root, call->tag, error);
    case SHOAL_RECEIVE: {
        shoal_code code =
            shoal_receive(group, call->out, size_bytes, call->root, call->tag, outcome, error);
        outcome->count /= self->element_bytes;
        return code;
    }
    default:
        return shoal_barrier(group, outcome, error);
    }
}

static bool is_unwritten(const uint8_t *from, const uint8_t *end)
{
    return from == end || (*from == FILL_BYTE && memcmp(from, from + 1, end - from - 1) == 0);
}

static bool are_guards_intact(const collective_case *self, const case_buffer *buffer)
{
    if (buffer->allocation == nullptr) {
        return true;
    }
    const uint8_t *end = buffer->data + buffer->count * self->element_bytes;
    return is_unwritten(buffer->allocation, buffer->data) && is_unwritten(end, end + GUARD_BYTES);
}

/* With `excludes_output`, ignores the part of the input that the output overlaps. */
static bool is_input_intact(const collective_case *self, bool excludes_output)
{
    if (!has_input(self) || (excludes_output && self->in.allocation == nullptr)) {
        return true;
    }
    size_t gap_start = 0;
    size_t gap_end = 0;
    if (excludes_output && has_output(self) && self->out.allocation == nullptr) {
        gap_start = (size_t)(self->out.data - self->in.data) / self->element_bytes;
        gap_end = gap_start + self->out.count;
    }
    pattern input;
    generate_input(&input, self);
    return pattern_matches(&input, 0, gap_start, self->in.data) &&
           pattern_matches(&input, gap_end, self->in.count - gap_end,
                           self->in.data + gap_end * self->element_bytes);
}

/* Returns whether `actual` holds the block that rank `from` sends to this member. */
static bool matches_block(const collective_case *self, uint32_t from, size_t count,
                          const uint8_t *actual)
{
    pattern expected;
    pattern_generate(&expected, &self->spec, self->members[from]);
    return pattern_matches(&expected, get_block_offset(&self->spec, from, self->rank), count,
                           actual);
}

static bool is_result_correct(const collective_case *self, const shoal_outcome *outcome)
{
    const case_spec *spec = &self->spec;
    const uint8_t *out = self->out.data;
    pattern expected;
    if (is_reduction(spec->kind)) {
        pattern_reduce(&expected, spec, outcome->members, outcome->size);
        return spec->is_inexact || pattern_matches(&expected, get_block_offset(spec, 0, self->rank),
                                                   self->out.count, out);
    }
    if (spec->kind == SHOAL_SYNC) {
        pattern_generate(&expected, spec, STATE_SEED_MEMBER);
        return spec->is_inexact || pattern_matches(&expected, 0, self->out.count, out);
    }
    if (spec->kind == SHOAL_RECEIVE) {
        size_t element_bytes = self->element_bytes;
        return outcome->count <= spec->count &&
               matches_block(self, outcome->source, outcome->count, out) &&
               is_unwritten(out + outcome->count * element_bytes,
                            out + spec->count * element_bytes);
    }
    if (!joins_output(spec->kind)) {
        return matches_block(self, spec->root, self->out.count, out);
    }
    for (uint32_t from = 0; from < self->size; from++) {
        if (!matches_block(self, from, self->out_counts[from], out)) {
            return false;
        }
        out += self->out_counts[from] * self->element_bytes;
    }
    return true;
}

const char *collective_case_check(collective_case *self, shoal_code code,
                                  const shoal_outcome *outcome)
{
    shoal_call_kind kind = self->spec.kind;
    if (!are_guards_intact(self, &self->in) || !are_guards_intact(self, &self->out)) {
        return "the call wrote outside a buffer";
    }
    if (code != SHOAL_OK) {
        bool must_preserve_input = code == SHOAL_ABORTED || code == SHOAL_INVALID_ARGUMENT;
        return !must_preserve_input || is_input_intact(self, false)
                   ? nullptr
                   : "the call failed and modified its input";
    }
    if ((splits_input(kind) || joins_output(kind)) && outcome->size != self->size) {
        return "the call succeeded although the view's size changed";
    }
    if (!is_input_intact(self, true)) {
        return "the call modified its input";
    }
    if (kind == SHOAL_BROADCAST_BYTES && !has_input(self)) {
        bool is_correct = outcome->count == self->spec.count &&
                          (outcome->count == 0 ||
                           matches_block(self, self->spec.root, outcome->count, outcome->bytes));
        free(outcome->bytes);
        return is_correct ? nullptr : "outcome.bytes differs from the root's input";
    }
    if (has_output(self) && self->spec.is_inexact) {
        self->digest = crc64_ecma_refl(0, self->out.data, self->out.count * self->element_bytes);
    }
    return !has_output(self) || is_result_correct(self, outcome)
               ? nullptr
               : "the output differs from the reference";
}
