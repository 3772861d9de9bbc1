#include "server/native/shard_gate.h"

#include <stdlib.h>

#include "base/clock.h"

typedef struct waiting_call {
    shoal_list link;
    shoal_call *call;
    void (*admit)(shoal_call *call, void *context);
    void *context;
} waiting_call;

void shoal_shard_gate_init(shoal_shard_gate *gate, uint32_t index, shoal_shard_directory *directory)
{
    *gate = (shoal_shard_gate){.index = index, .directory = directory};
    shoal_commit_log_init(&gate->log);
}

/* `needs_wakeup` is set before the shard's state is read, and the replica does the reverse, so no
 * change is missed. */
static void advance_gate(shoal_thread_gate *gate)
{
    gate->needs_wakeup = true;
    shoal_output_gate_open(&gate->output, gate->shard->committed_position);
    while (!shoal_list_is_empty(&gate->waiting_calls) && gate->shard->is_serving) {
        waiting_call *waiting = SHOAL_CONTAINER_OF(gate->waiting_calls.next, waiting_call, link);
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed call has left the list. */
        shoal_list_remove(&waiting->link);
        shoal_call_resume(waiting->call);
        waiting->admit(waiting->call, waiting->context);
        free(waiting);
    }
    if (shoal_output_gate_is_empty(&gate->output) && shoal_list_is_empty(&gate->waiting_calls)) {
        gate->needs_wakeup = false;
    }
}

static void on_wakeup(shoal_loop_task *task)
{
    shoal_thread_gate *gate = SHOAL_CONTAINER_OF(task, shoal_thread_gate, wakeup_task);
    gate->is_wakeup_posted = false;
    advance_gate(gate);
}

void shoal_shard_gate_notify(shoal_shard_gate *gate)
{
    for (shoal_thread_gate *thread = gate->threads; thread != nullptr; thread = thread->next) {
        if (!thread->needs_wakeup) {
            continue;
        }
        if (shoal_loop_is_current(thread->loop)) {
            advance_gate(thread);
        } else if (!atomic_exchange(&thread->is_wakeup_posted, true)) {
            shoal_loop_post(thread->loop, &thread->wakeup_task);
        }
    }
}

void shoal_thread_gate_init(shoal_thread_gate *gate, shoal_shard_gate *shard, shoal_loop *loop)
{
    *gate = (shoal_thread_gate){.shard = shard, .loop = loop, .wakeup_task.run = on_wakeup};
    shoal_output_gate_init(&gate->output);
    shoal_list_init(&gate->waiting_calls);
    if (shard != nullptr) {
        gate->next = shard->threads;
        shard->threads = gate;
    }
}

shoal_code shoal_thread_gate_enter(shoal_thread_gate *gate, shoal_error *error)
{
    gate->shard->active_count++;
    if (!gate->shard->is_serving) {
        gate->shard->active_count--;
        return shoal_fail(error, SHOAL_UNAVAILABLE, "shard %u is moving to another server",
                          gate->shard->index);
    }
    return SHOAL_OK;
}

void shoal_thread_gate_leave(shoal_thread_gate *gate)
{
    gate->shard->active_count--;
}

static uint64_t get_reply_position(shoal_shard_gate *shard)
{
    return shoal_now_ms() < shard->lease_end_ms
               ? shard->log.position
               : shoal_commit_log_append(&shard->log, shoal_record_new(0));
}

void shoal_thread_gate_hold_reply(shoal_thread_gate *gate, shoal_call *call)
{
    uint64_t position = get_reply_position(gate->shard);
    if (position > gate->shard->committed_position) {
        gate->needs_wakeup = true;
        if (position > gate->shard->committed_position) {
            shoal_output_gate_hold(&gate->output, call, position);
        }
    }
}

void shoal_thread_gate_run_handler(shoal_thread_gate *gate, const shoal_call_callbacks *callbacks,
                                   shoal_call *call, void *context, shoal_message *message)
{
    shoal_error error;
    if (shoal_thread_gate_enter(gate, &error) != SHOAL_OK) {
        shoal_call_finish(call, &error);
        return;
    }
    shoal_output_hold *hold = shoal_output_gate_hold(&gate->output, call, UINT64_MAX);
    callbacks->on_message(call, context, message);
    shoal_output_hold_set_position(hold, get_reply_position(gate->shard));
    shoal_thread_gate_leave(gate);
    advance_gate(gate);
}

static void on_waiting_call_end(shoal_call *, void *context, const shoal_error *)
{
    waiting_call *waiting = context;
    shoal_list_remove(&waiting->link);
    free(waiting);
}

void shoal_thread_gate_wait(shoal_thread_gate *gate, shoal_call *call,
                            void (*admit)(shoal_call *call, void *context), void *context)
{
    static const shoal_call_callbacks callbacks = {.on_end = on_waiting_call_end};
    if (gate->shard->is_serving) {
        admit(call, context);
        return;
    }
    waiting_call *waiting = malloc(sizeof *waiting);
    if (waiting == nullptr) {
        shoal_call_fail(call, SHOAL_RESOURCE_EXHAUSTED, "no memory for a request");
        return;
    }
    *waiting = (waiting_call){.call = call, .admit = admit, .context = context};
    shoal_list_append(&gate->waiting_calls, &waiting->link);
    shoal_call_set_callbacks(call, &callbacks, waiting);
    shoal_call_pause(call);
    advance_gate(gate);
}
