/* Infers from a survivor's calls whether the work of a lost member was taken over.
 *
 * A collective that finishes over the survivors does not show this: a barrier after rank 0's final
 * save also finishes if that save failed. Let the reporting call be the first call whose outcome
 * lacks the member, and a step be the calls from one sync to the next. The member is covered if:
 *
 *  - the survivors begin another step;
 *  - or they make the reporting call again, as a retry loop does;
 *  - or the reporting call is not a barrier, and the previous step had the same call at the same
 *    index, so that the member was lost within a step;
 *  - or the reporting call is the first other than barriers, so that no step has ended yet;
 *  - or the reporting call is a sync, and any call follows it.
 *
 * A member that was killed, as opposed to one whose program failed, is also covered by a sync that
 * reports it and, while there is no previous step to compare with, by any call but a barrier. */
#ifndef SHOAL_GROUP_CORE_COVERAGE_H
#define SHOAL_GROUP_CORE_COVERAGE_H

#include <shoal/group.h>

/* Later calls of a step are compared with the previous step by their index alone. */
constexpr size_t SHOAL_STEP_SHAPES_MAX = 64;

/* The arguments by which two calls count as the same. */
typedef struct shoal_call_shape {
    shoal_call_kind kind;
    shoal_dtype dtype;
    shoal_op op;
    size_t count; /* 0 for the kinds whose count may vary between ranks. */
} shoal_call_shape;

/* Zero-initialize before use. */
typedef struct shoal_coverage {
    /* The results, as in the Coverage message of proto/member.proto. */
    uint64_t any_failure_epoch;
    uint64_t kill_epoch;

    uint64_t epoch;                  /* Of the last outcome. */
    shoal_call_shape reporting_call; /* Of the earliest loss that is not covered. */

    bool has_begun; /* There was a call other than a barrier. */
    bool has_synced;
    size_t step_call_count;
    size_t previous_step_call_count;
    /* The current step's calls, followed by the remaining calls of the previous step. */
    shoal_call_shape step_calls[SHOAL_STEP_SHAPES_MAX];
} shoal_coverage;

/* Records a collective or sync of the job's group, which returned `code` in the view of `epoch`.
 * Returns whether `any_failure_epoch` or `kill_epoch` increased. */
[[nodiscard]] bool shoal_coverage_record_call(shoal_coverage *coverage,
                                              const shoal_group_call *call, shoal_code code,
                                              uint64_t epoch);

#endif
