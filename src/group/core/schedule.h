/* Computes what one member sends and receives in a multi-host collective. No I/O is done here.
 *
 * A collective has up to three phases:
 *  1. The agreement gives every member the same call summary in O(log n) steps. The data of a small
 *     allreduce, reduce or broadcast is sent inline, and such a collective ends here.
 *  2. Other data is transferred in segments, each a list of steps.
 *  3. A second agreement, without payload, confirms that every member has its output. */
#ifndef SHOAL_GROUP_CORE_SCHEDULE_H
#define SHOAL_GROUP_CORE_SCHEDULE_H

#include "group/core/collective.h"
#include "group/core/topology.h"

constexpr size_t SHOAL_INLINE_PAYLOAD_BYTES_MAX = 64 * SHOAL_KIB;

/* The size of SHOAL_BUFFER_SCRATCH. */
constexpr size_t SHOAL_SCRATCH_BYTES = 4 * SHOAL_MIB;

/* One step of the agreement. A step that both sends and merges sends the unmerged message. */
typedef struct shoal_agreement_step {
    uint32_t peer;
    bool sends;
    enum {
        SHOAL_MERGE_NONE,    /* Receive nothing. */
        SHOAL_MERGE_APPEND,  /* own = own op peer */
        SHOAL_MERGE_PREPEND, /* own = peer op own, so that both sides get identical bits. */
        SHOAL_MERGE_REPLACE, /* own = peer, which is fully merged. */
    } merge;
} shoal_agreement_step;

constexpr uint32_t SHOAL_AGREEMENT_STEPS_MAX = 2 * SHOAL_CHILDREN_MAX;

/* Writes the agreement steps of `rank` to `steps`, and returns their count. */
uint32_t shoal_schedule_build_agreement(const shoal_topology *topology, uint32_t rank,
                                        shoal_agreement_step steps[SHOAL_AGREEMENT_STEPS_MAX]);

/* Returns whether the data of `collective` is sent inline in its agreement. */
bool shoal_schedule_is_inline(const shoal_collective *collective);

/* A position in one of the three buffers. */
typedef struct shoal_buffer_ref {
    enum {
        SHOAL_BUFFER_IN,
        SHOAL_BUFFER_OUT,
        SHOAL_BUFFER_SCRATCH
    } buffer;
    bool is_partial; /* The elements are partial results, in the accumulator's type. */
    size_t first;    /* Offset, in elements of that type. */
} shoal_buffer_ref;

/* Steps run in order. A send is only queued; the segment ends when all sends are flushed. */
typedef struct shoal_schedule_step {
    enum {
        SHOAL_STEP_SEND,    /* Send `source` to `peer`. */
        SHOAL_STEP_RECEIVE, /* Receive from `peer` into `target`. */
        SHOAL_STEP_COMBINE, /* `target` = `source` op the data from `peer`. */
        SHOAL_STEP_COPY,    /* Copy `source` to `target`. */
    } action;
    uint32_t peer;
    bool is_peer_partial; /* The data from `peer` is a partial result. */
    size_t count;
    shoal_buffer_ref source;
    shoal_buffer_ref target;
} shoal_schedule_step;

typedef struct shoal_pipeline_segment {
    shoal_schedule_step *steps; /* Caller-allocated; see shoal_schedule_get_max_steps. */
    size_t step_count;
    size_t end; /* No step writes to `out` at or beyond this element index. */
} shoal_pipeline_segment;

/* Returns an upper bound on the step count of any segment. */
size_t shoal_schedule_get_max_steps(const shoal_topology *topology);

/* Builds segment `index` of `collective`, whose summary must be valid. Returns false if `index` is
 * past the last segment. */
bool shoal_schedule_build_segment(const shoal_topology *topology,
                                  const shoal_collective *collective, size_t index,
                                  shoal_pipeline_segment *segment);

#endif
