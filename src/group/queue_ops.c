/* The operations of a group's two progress queues. */
#include "group/group.h"

#include "base/error.h"
#include "group/progress/composite.h"

static const shoal_error interrupt_error = {SHOAL_CANCELLED, "the call was interrupted"};

static shoal_group *get_collective_queue_group(shoal_progress_queue *queue)
{
    return SHOAL_CONTAINER_OF(queue, shoal_group, collective_queue);
}

static shoal_group *get_p2p_queue_group(shoal_progress_queue *queue)
{
    return SHOAL_CONTAINER_OF(queue, shoal_group, p2p_queue);
}

static shoal_code run_collective_request(shoal_group *group, shoal_request *request, bool *was_idle)
{
    shoal_collective_runner *runner = &group->runner;
    if (request->call->kind == SHOAL_SYNC || group->sync.pending_admit != nullptr) {
        return shoal_sync_run(runner, &group->sync, request, was_idle);
    }
    if (request->call->kind == SHOAL_BROADCAST_BYTES) {
        return shoal_composite_broadcast_bytes(runner, request);
    }
    shoal_code code =
        shoal_runner_run(runner, request->call, &request->call_context, request->error);
    return runner->has_count_mismatch ? shoal_composite_diagnose_count_mismatch(runner, request)
                                      : code;
}

/* Runs the first active request to completion. */
static void advance_collectives(shoal_progress_queue *queue, const shoal_request *)
{
    shoal_group *group = get_collective_queue_group(queue);
    shoal_collective_runner *runner = &group->runner;
    shoal_request *request = queue->active;
    bool was_idle = false;
    shoal_code code = run_collective_request(group, request, &was_idle);

    request->is_first_in_view = !was_idle && runner->outcome_view != runner->view;
    if (!was_idle) {
        runner->outcome_view = runner->view;
    }
    request->view = runner->outcome_view;
    if (runner->elastic) {
        shoal_runner_record_outcome(runner, request->call, code);
    }
    shoal_queue_finish_request(queue, request, code);
}

static void run_collective_deferred_work(shoal_progress_queue *queue)
{
    shoal_group *group = get_collective_queue_group(queue);
    shoal_collective_runner *runner = &group->runner;
    if (group->aborted) {
        shoal_runner_leave(runner, &group->control.events.halt_error);
    }
    shoal_runner_process_events(runner);
    if (atomic_exchange(&group->cleanup_due, false)) {
        shoal_input_backup_trim(&runner->backup);
    }
}

static void interrupt_collectives(shoal_progress_queue *queue)
{
    shoal_group_fail(get_collective_queue_group(queue), &interrupt_error);
}

const shoal_progress_queue_ops shoal_collective_queue_ops = {
    .thread_name = "shoal-group",
    .advance = advance_collectives,
    .run_deferred_work = run_collective_deferred_work,
    .on_interrupt = interrupt_collectives,
};

static void advance_p2p(shoal_progress_queue *queue, const shoal_request *awaited_request)
{
    shoal_group *group = get_p2p_queue_group(queue);
    shoal_error failure;
    if (shoal_p2p_advance(&group->p2p, awaited_request, &failure) != SHOAL_OK) {
        shoal_group_fail(group, &failure);
    }
}

/* Returns the view of the first of `requests` that may refer to a member outside `visible_view`, or
 * nullptr if there is none. */
static const shoal_view *find_pinned_view(const shoal_request *requests,
                                          const shoal_view *visible_view)
{
    while (requests != nullptr &&
           shoal_view_find_rank(visible_view, requests->call_context.root) != SHOAL_NO_RANK) {
        requests = requests->next;
    }
    return requests != nullptr ? requests->view : nullptr;
}

static void run_p2p_deferred_work(shoal_progress_queue *queue)
{
    shoal_group *group = get_p2p_queue_group(queue);
    pthread_mutex_lock(&group->lock);
    const shoal_view *visible_view = group->visible_view;
    const shoal_view *pinned_view = find_pinned_view(queue->active, visible_view);
    pinned_view =
        pinned_view != nullptr ? pinned_view : find_pinned_view(queue->submitted, visible_view);
    pthread_mutex_unlock(&group->lock);
    shoal_p2p_release_departed(&group->p2p, pinned_view != nullptr ? pinned_view : visible_view);
}

static void interrupt_p2p(shoal_progress_queue *queue)
{
    shoal_group_fail(get_p2p_queue_group(queue), &interrupt_error);
}

const shoal_progress_queue_ops shoal_p2p_queue_ops = {
    .thread_name = "shoal-p2p",
    .interleaves = true,
    .advance = advance_p2p,
    .run_deferred_work = run_p2p_deferred_work,
    .on_interrupt = interrupt_p2p,
};
