/* Runs a group's collectives so that each has the same outcome on every survivor. It attempts a
 * collective on the view's transport and, if that stalls, reports to the driver and applies its
 * Decision. Only the owner of the collective queue may use it. */
#ifndef SHOAL_GROUP_PROGRESS_COLLECTIVE_RUNNER_H
#define SHOAL_GROUP_PROGRESS_COLLECTIVE_RUNNER_H

#include "group/control/driver_client.h"
#include "group/core/coverage.h"
#include "group/core/recovery.h"
#include "group/transport/transport.h"

typedef struct shoal_collective_runner {
    shoal_control_state *control;
    shoal_driver_client *driver_client; /* nullptr in a standalone group. */
    const atomic_bool *sync_requested;  /* nullptr in a standalone group or a subgroup. */
    bool elastic;

    shoal_view *view;
    const shoal_view *outcome_view; /* The view of the last outcome. */
    shoal_recovery recovery;
    shoal_input_backup backup;
    bool has_left;
    shoal_error terminal_error; /* Unless its code is SHOAL_OK, all collectives fail with it. */

    /* The transport is selected and opened by the first collective of each epoch. */
    const shoal_transport_ops *(*select_transport)(const shoal_transport_context *context);
    shoal_transport_context transport_context;
    const shoal_transport_ops *transport_ops; /* nullptr while no transport is open. */
    void *transport_state;

    bool sync_due;           /* A call summary had SHOAL_FLAG_SYNC_REQUESTED, on all members. */
    bool has_count_mismatch; /* The last collective failed only on mismatched block counts. */
    uint32_t joined_count;   /* The number of members that the last Decision added. */
    bool was_sync_decision;  /* The last Decision had `at_sync` set. */

    shoal_coverage coverage;
} shoal_collective_runner;

/* Runs one collective, retrying it in each new view until it finishes or the group ends. Afterwards
 * `runner->view` is the view in which it finished. If it sets `runner->has_count_mismatch`, it
 * returns SHOAL_INVALID_ARGUMENT without setting `error`. */
[[nodiscard]] shoal_code shoal_runner_run(shoal_collective_runner *runner,
                                          const shoal_group_call *call,
                                          const shoal_call_context *call_context,
                                          shoal_error *error);

/* Returns whether the group has neither ended nor halted. */
static inline bool shoal_runner_is_usable(const shoal_collective_runner *runner)
{
    return runner->terminal_error.code == SHOAL_OK && !runner->control->events.halted;
}

/* Reports that this member is at a sync, with `state_count` buffers of `state_sizes` bytes, and
 * blocks until the driver has decided the next view. */
[[nodiscard]] shoal_code shoal_runner_change_view(shoal_collective_runner *runner,
                                                  uint64_t *state_sizes, size_t state_count,
                                                  shoal_error *error);

/* Records that the program's `call` returned `code` in `runner->outcome_view`, and tells the driver
 * if that covers a lost member. Needed only in an elastic job. */
void shoal_runner_record_outcome(shoal_collective_runner *runner, const shoal_group_call *call,
                                 shoal_code code);

/* Applies a pending Decision, and replies to a pending Freeze. Called between collectives. */
void shoal_runner_process_events(shoal_collective_runner *runner);

/* Leaves the group and notifies the driver; both happen at most once. `failure` is nullptr for a
 * normal exit, and otherwise also halts the group. */
void shoal_runner_leave(shoal_collective_runner *runner, const shoal_error *failure);

/* Leaves the group with `failure`, copies it to `error`, and returns its code. */
[[nodiscard]] shoal_code shoal_runner_fail(shoal_collective_runner *runner,
                                           const shoal_error *failure, shoal_error *error);

void shoal_runner_clear(shoal_collective_runner *runner);

#endif
