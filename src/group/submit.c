/* Submits calls to the progress queues, and returns their outcomes. */
#include "group/group.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "base/error.h"
#include "base/limits.h"

/* A non-blocking call. It owns copies of all arguments except the data buffers. */
typedef struct shoal_async_request {
    shoal_request request;
    shoal_group_call call;
    shoal_reducer reducer;
    struct shoal_async_request *prev, *next;
    shoal_error error;
    size_t arrays[]; /* Storage for `in_counts` and `out_counts`, or for `states`. */
} async_request;

static bool is_p2p(shoal_call_kind kind)
{
    return kind == SHOAL_SEND || kind == SHOAL_RECEIVE;
}

static shoal_code check_call(const shoal_group *group, const shoal_group_call *call,
                             shoal_error *error)
{
    SHOAL_TRY(shoal_group_check_process(group, error));
    if (call == nullptr || (unsigned)call->kind > SHOAL_RECEIVE) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the call is NULL or has an unknown kind");
    }
    return SHOAL_OK;
}

/* Initializes `request`, and selects its queue. Requires `group->lock`. */
static inline shoal_code init_request(shoal_request *request, shoal_group *group,
                                      const shoal_group_call *call, shoal_error *error)
{
    const shoal_view *view = group->visible_view;
    *request = (shoal_request){
        .group = group,
        .queue = &group->collective_queue,
        .call = call,
        .call_context = {.kind = call->kind,
                         .epoch = view->epoch,
                         .root =
                             call->root < view->size ? view->members[call->root] : SHOAL_NO_MEMBER},
        .error = error,
        .view = view,
    };
    /* A joining member's first call always takes the collective queue, where shoal_sync_run rejects
     * any call other than a sync. */
    if (!is_p2p(call->kind) || group->is_joining) {
        group->is_joining = false;
        return SHOAL_OK;
    }
    request->queue = &group->p2p_queue;
    return shoal_p2p_check_call(call, view, error);
}

/* Fills in `outcome`, which may be nullptr, and returns the code. Requires the group's lock. */
static inline shoal_code fill_outcome(shoal_request *request, shoal_outcome *outcome)
{
    shoal_group *group = request->group;
    const shoal_view *view = request->view;
    /* Requests may be waited for in any order, but the visible epoch never decreases. */
    if (view->epoch > group->visible_view->epoch) {
        group->visible_view = view;
    }
    if (outcome == nullptr) {
        free(request->bytes);
        return request->code;
    }
    *outcome = (shoal_outcome){
        .epoch = view->epoch,
        .rank = view->rank,
        .size = view->size,
        .members = view->members,
        .lost_count = request->is_first_in_view ? view->lost_count : 0,
        .lost = view->lost,
        .joined_count = request->joined_count,
        .source = request->source,
        .count = request->count,
        .bytes = request->bytes,
    };
    return request->code;
}

shoal_code shoal_group_run(shoal_group *group, const shoal_group_call *call, shoal_outcome *outcome,
                           shoal_error *error)
{
    SHOAL_TRY(check_call(group, call, error));
    shoal_request request;

    pthread_mutex_lock(&group->lock);
    shoal_code code = init_request(&request, group, call, error);
    if (code == SHOAL_OK) {
        shoal_queue_push(request.queue, &request);
        shoal_queue_wait(request.queue, &request);
        code = fill_outcome(&request, outcome);
    }
    pthread_mutex_unlock(&group->lock);
    return code;
}

/* Copies `size_bytes` of `array` to `*cursor`, and advances it. Returns the copy, or nullptr if
 * `array` is nullptr. */
static const void *copy_array(const void *array, size_t size_bytes, char **cursor)
{
    if (array == nullptr) {
        return nullptr;
    }
    void *copy = memcpy(*cursor, array, size_bytes);
    *cursor += size_bytes;
    return copy;
}

static async_request *copy_call(const shoal_group_call *call, uint32_t size, uint32_t rank)
{
    /* An array that this rank does not use in the call may be an invalid pointer. */
    bool is_root = rank == call->root;
    bool has_in_counts = call->kind == SHOAL_REDUCE_SCATTER || call->kind == SHOAL_ALLTOALL ||
                         (call->kind == SHOAL_SCATTER && is_root);
    bool has_out_counts = call->kind == SHOAL_ALLGATHER || call->kind == SHOAL_ALLTOALL ||
                          (call->kind == SHOAL_GATHER && is_root);
    size_t in_bytes = has_in_counts ? size * sizeof *call->in_counts : 0;
    size_t out_bytes = has_out_counts ? size * sizeof *call->out_counts : 0;
    size_t state_bytes = call->kind == SHOAL_SYNC && call->count <= SHOAL_STATES_MAX
                             ? call->count * sizeof *call->states
                             : 0;

    async_request *copy = malloc(sizeof *copy + in_bytes + out_bytes + state_bytes);
    if (copy == nullptr) {
        return nullptr;
    }
    char *cursor = (char *)copy->arrays;
    copy->call = *call;
    copy->call.in_counts = copy_array(call->in_counts, in_bytes, &cursor);
    copy->call.out_counts = copy_array(call->out_counts, out_bytes, &cursor);
    copy->call.states = copy_array(call->states, state_bytes, &cursor);
    if (call->op == SHOAL_CUSTOM && call->reducer != nullptr) {
        copy->reducer = *call->reducer;
        copy->call.reducer = &copy->reducer;
    }
    return copy;
}

/* Requires `group->lock`. */
static shoal_code start_request(shoal_group *group, const shoal_group_call *call,
                                shoal_request **out, shoal_error *error)
{
    async_request *copy = copy_call(call, group->visible_view->size, group->visible_view->rank);
    if (copy == nullptr) {
        return shoal_fail_memory(error, "a request");
    }
    shoal_request *request = &copy->request;
    shoal_code code = init_request(request, group, &copy->call, error);
    request->error = &copy->error;
    if (code == SHOAL_OK) {
        code = shoal_queue_push_async(request->queue, request, error);
    }
    if (code != SHOAL_OK) {
        free(copy);
        return code;
    }
    DL_APPEND(group->async_requests, copy);
    *out = request;
    return SHOAL_OK;
}

shoal_code shoal_group_start(shoal_group *group, const shoal_group_call *call, shoal_request **out,
                             shoal_error *error)
{
    SHOAL_TRY(check_call(group, call, error));
    pthread_mutex_lock(&group->lock);
    shoal_code code = start_request(group, call, out, error);
    pthread_mutex_unlock(&group->lock);
    return code;
}

bool shoal_request_test(const shoal_request *request)
{
    return request->done || shoal_group_check_process(request->group, nullptr) != SHOAL_OK;
}

shoal_code shoal_request_wait(shoal_request *request, shoal_outcome *outcome, shoal_error *error)
{
    shoal_group *group = request->group;
    SHOAL_TRY(shoal_group_check_process(group, error));
    async_request *copy = SHOAL_CONTAINER_OF(request, async_request, request);

    pthread_mutex_lock(&group->lock);
    shoal_queue_wait(request->queue, request);
    shoal_code code = fill_outcome(request, outcome);
    DL_DELETE(group->async_requests, copy);
    pthread_mutex_unlock(&group->lock);

    if (code != SHOAL_OK) {
        shoal_error_copy(error, &copy->error);
    }
    free(copy);
    return code;
}

shoal_code shoal_group_finish(shoal_group *group, shoal_error *error)
{
    SHOAL_TRY(shoal_group_check_process(group, error));
    shoal_code code = SHOAL_OK;
    pthread_mutex_lock(&group->lock);

    group->p2p.context.phase = SHOAL_P2P_FLUSHING;
    shoal_queue_request_yield(&group->p2p_queue);
    for (async_request *copy = group->async_requests; copy != nullptr; copy = copy->next) {
        if (copy->call.kind != SHOAL_RECEIVE) {
            shoal_queue_wait(copy->request.queue, &copy->request);
        }
        if (copy->call.kind == SHOAL_SEND && copy->request.code != SHOAL_OK && code == SHOAL_OK) {
            code = shoal_error_copy(error, &copy->error);
        }
    }

    group->p2p.context.phase = SHOAL_P2P_FINISHED;
    for (async_request *copy = group->async_requests; copy != nullptr; copy = copy->next) {
        shoal_queue_wait(copy->request.queue, &copy->request);
    }
    pthread_mutex_unlock(&group->lock);
    return code;
}

bool shoal_group_has_unfinished(shoal_group *group)
{
    for (const async_request *copy = group->async_requests; copy != nullptr; copy = copy->next) {
        if (!copy->request.done) {
            return true;
        }
    }
    return false;
}

void shoal_group_free_requests(shoal_group *group)
{
    for (async_request *next, *copy = group->async_requests; copy != nullptr; copy = next) {
        next = copy->next;
        free(copy->request.bytes);
        free(copy);
    }
}
