/* Stands between the clients of a replicated engine and its copy of a shard.
 *
 * A call that arrives while the copy is not the serving primary waits. A reply is held until the
 * backups have every record that precedes it, so a client sees nothing that a failover could undo.
 * A reply also needs the primary's lease, and renews it with an empty record if it has expired, so
 * a primary that has been replaced answers nothing. */
#ifndef SHOAL_SERVER_NATIVE_SHARD_GATE_H
#define SHOAL_SERVER_NATIVE_SHARD_GATE_H

#include "rpc/grpc/output_gate.h"
#include "rpc/grpc/service.h"
#include "rpc/net/loop.h"
#include "server/commit/log.h"
#include "server/native/shard_directory.h"

/* The part of a gate that belongs to one I/O thread. */
typedef struct shoal_thread_gate {
    struct shoal_shard_gate *shard; /* nullptr if the engine is not replicated. */
    shoal_loop *loop;
    shoal_output_gate output;
    shoal_list waiting_calls;
    shoal_loop_task wakeup_task;
    atomic_bool needs_wakeup;
    atomic_bool is_wakeup_posted;
    struct shoal_thread_gate *next;
} shoal_thread_gate;

typedef struct shoal_shard_gate {
    uint32_t index;
    shoal_shard_directory *directory;
    shoal_commit_log log;

    /* The replica writes these, and then calls shoal_shard_gate_notify. */
    atomic_bool is_serving;
    atomic_uint_fast64_t committed_position;
    atomic_uint_fast64_t lease_end_ms;
    atomic_uint_fast64_t takeover_ms; /* When it began to serve another primary's clients, or 0. */

    atomic_size_t active_count; /* Messages that are being processed, and may write. */
    shoal_thread_gate *_Atomic threads;
} shoal_shard_gate;

void shoal_shard_gate_init(shoal_shard_gate *gate, uint32_t index,
                           shoal_shard_directory *directory);

/* Wakes the I/O threads that have waiting calls or held replies. Thread-safe. */
void shoal_shard_gate_notify(shoal_shard_gate *gate);

/* `shard` may be nullptr. Otherwise `gate` must stay valid while `shard` may be notified. */
void shoal_thread_gate_init(shoal_thread_gate *gate, shoal_shard_gate *shard, shoal_loop *loop);

/* The remaining functions run on the gate's thread, and require a `shard`. */

/* Brackets the processing of a message. Entering fails with SHOAL_UNAVAILABLE if the copy has
 * stopped serving. */
[[nodiscard]] shoal_code shoal_thread_gate_enter(shoal_thread_gate *gate, shoal_error *error);
void shoal_thread_gate_leave(shoal_thread_gate *gate);

/* Holds whatever is queued on `call` next, until all that precedes it is committed. */
void shoal_thread_gate_hold_reply(shoal_thread_gate *gate, shoal_call *call);

/* Runs the handler of a unary call that replies before it returns, and holds that reply. */
void shoal_thread_gate_run_handler(shoal_thread_gate *gate, const shoal_call_callbacks *callbacks,
                                   shoal_call *call, void *context, shoal_message *message);

/* Calls `admit` with `call` and `context` as soon as the copy is serving, unless `call` ends first.
 * `admit` must set the call's callbacks. */
void shoal_thread_gate_wait(shoal_thread_gate *gate, shoal_call *call,
                            void (*admit)(shoal_call *call, void *context), void *context);

#endif
