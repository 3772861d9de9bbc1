#include "server/commit/op_history.h"

#include "base/error.h"
#include "server/commit/context_changes.h"
#include "server/commit/log.h"

void shoal_op_history_init(shoal_op_history *history, shoal_replicable *context)
{
    *history = (shoal_op_history){.context = context};
    pthread_mutex_init(&history->mutex, nullptr);
}

void shoal_op_history_clear(shoal_op_history *history)
{
    for (size_t i = 0; i < SHOAL_SAVED_RESULTS_MAX; i++) {
        shoal_tensors_release(history->results[i].outputs, history->results[i].output_count);
    }
    pthread_mutex_destroy(&history->mutex);
}

/* The caller holds the mutex. */
static void note_op(shoal_op_history *history, uint64_t op_number, shoal_tensor *const *outputs,
                    size_t output_count)
{
    history->last_op_number = shoal_max((uint64_t)history->last_op_number, op_number);
    if (output_count == 0) {
        return;
    }
    shoal_saved_result *result =
        &history->results[history->result_count++ % SHOAL_SAVED_RESULTS_MAX];
    shoal_tensors_release(result->outputs, result->output_count);
    *result = (shoal_saved_result){.op_number = op_number, .output_count = output_count};
    for (size_t i = 0; i < output_count; i++) {
        result->outputs[i] = shoal_tensor_retain(outputs[i]);
    }
}

static void add_op(shoal_commit *commit, const shoal_op_history *history, uint64_t op_number,
                   shoal_tensor *const *outputs, size_t output_count)
{
    shoal_tensor *tensors[1 + SHOAL_SAVED_OUTPUTS_MAX] = {
        shoal_commit_copy_bytes(&op_number, sizeof op_number)};
    for (size_t i = 0; i < output_count; i++) {
        tensors[1 + i] = shoal_tensor_retain(outputs[i]);
    }
    shoal_commit_add(commit, history->context, SHOAL_CHANGE_OP_HISTORY, tensors, 1 + output_count);
}

void shoal_op_history_end_commit(shoal_commit *commit)
{
    shoal_op_history *history = commit->origin->history;
    uint64_t op_number = commit->origin->op_number;
    size_t output_count =
        commit->result_count <= SHOAL_SAVED_OUTPUTS_MAX ? commit->result_count : 0;
    add_op(commit, history, op_number, commit->results, output_count);
    pthread_mutex_lock(&history->mutex);
    note_op(history, op_number, commit->results, output_count);
    shoal_commit_log_append(commit->log, commit->record);
    pthread_mutex_unlock(&history->mutex);
}

bool shoal_op_history_find_results(shoal_op_history *history, uint64_t op_number,
                                   shoal_tensor **outputs, size_t output_count)
{
    bool is_found = false;
    pthread_mutex_lock(&history->mutex);
    for (size_t i = 0; i < SHOAL_SAVED_RESULTS_MAX && !is_found; i++) {
        const shoal_saved_result *result = &history->results[i];
        is_found = result->op_number == op_number && result->output_count == output_count;
        for (size_t j = 0; is_found && j < output_count; j++) {
            outputs[j] = shoal_tensor_retain(result->outputs[j]);
        }
    }
    pthread_mutex_unlock(&history->mutex);
    return is_found;
}

void shoal_op_history_copy(shoal_op_history *history)
{
    shoal_commit commit;
    pthread_mutex_lock(&history->mutex);
    if (history->last_op_number != 0 && shoal_commit_begin_copy(&commit, history->context)) {
        for (size_t age = shoal_min(history->result_count, SHOAL_SAVED_RESULTS_MAX); age > 0;
             age--) {
            const shoal_saved_result *result =
                &history->results[(history->result_count - age) % SHOAL_SAVED_RESULTS_MAX];
            add_op(&commit, history, result->op_number, result->outputs, result->output_count);
        }
        add_op(&commit, history, history->last_op_number, nullptr, 0);
        shoal_commit_end(&commit);
    }
    pthread_mutex_unlock(&history->mutex);
}

shoal_code shoal_op_history_apply(shoal_op_history *history, const shoal_change *change,
                                  shoal_error *error)
{
    uint64_t op_number;
    SHOAL_TRY(shoal_change_read_header(change, &op_number, sizeof op_number, error));
    pthread_mutex_lock(&history->mutex);
    note_op(history, op_number, change->tensors + 1,
            shoal_min((size_t)change->tensor_count - 1, SHOAL_SAVED_OUTPUTS_MAX));
    pthread_mutex_unlock(&history->mutex);
    return SHOAL_OK;
}
