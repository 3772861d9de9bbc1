/* Matches sent values with receivers, by step id and key. A send never blocks; a receive waits
 * until the value has been sent. A dead value is nullptr. All functions are thread-safe.
 *
 * A key is "SEND_DEVICE;INCARNATION;RECEIVE_DEVICE;NAME;FRAME:ITERATION". */
#ifndef SHOAL_SERVER_EXECUTOR_RENDEZVOUS_H
#define SHOAL_SERVER_EXECUTOR_RENDEZVOUS_H

#include "base/tensor.h"
#include "rpc/net/loop.h"

typedef struct shoal_rendezvous shoal_rendezvous;
typedef struct shoal_rendezvous_step shoal_rendezvous_step;

[[nodiscard]] shoal_code shoal_rendezvous_new(shoal_rendezvous **out, shoal_error *error);

/* No step may still be open. `rendezvous` may be nullptr. */
void shoal_rendezvous_free(shoal_rendezvous *rendezvous);

/* Finds or creates the step `id`, which exists while it is open or has values or a failure.
 * `owner`, unless nullptr, identifies the sending client for shoal_rendezvous_clean_up_owner. */
[[nodiscard]] shoal_code shoal_rendezvous_step_open(shoal_rendezvous *rendezvous, int64_t id,
                                                    const void *owner, shoal_rendezvous_step **out,
                                                    shoal_error *error);

/* `step` may be nullptr. */
void shoal_rendezvous_step_close(shoal_rendezvous_step *step);

int64_t shoal_rendezvous_step_get_id(const shoal_rendezvous_step *step);

/* Returns whether a client has started the step on this server. */
bool shoal_rendezvous_step_has_owner(const shoal_rendezvous_step *step);

/* Takes ownership of `value`, on failure too. */
[[nodiscard]] shoal_code shoal_rendezvous_step_send(shoal_rendezvous_step *step, const char *key,
                                                    shoal_tensor *value, shoal_error *error);

/* Removes the value for `key` without waiting. Returns SHOAL_NOT_FOUND if none was sent. */
[[nodiscard]] shoal_code shoal_rendezvous_step_take(shoal_rendezvous_step *step, const char *key,
                                                    shoal_tensor **value, shoal_error *error);

/* Releases the step's values, and fails all current and future sends and waits with `failure`. */
void shoal_rendezvous_step_abort(shoal_rendezvous_step *step, const shoal_error *failure);

/* Aborts the step `id`, if it exists, and removes it, so that the id can be reused. */
void shoal_rendezvous_clean_up_step(shoal_rendezvous *rendezvous, int64_t id);

/* Cleans up the steps of `owner`. If `receiver` is not nullptr, cleans up only those that are not
 * open and have a value for that device. */
void shoal_rendezvous_clean_up_owner(shoal_rendezvous *rendezvous, const void *owner,
                                     const char *receiver);

/* Cleans up the steps that failed over a minute ago and that no client has cleaned up. */
void shoal_rendezvous_expire_steps(shoal_rendezvous *rendezvous);

/* A pending receive. */
typedef struct shoal_recv_waiter {
    shoal_loop_task task; /* The caller sets `task.run` and `loop`. */
    shoal_loop *loop;

    shoal_rendezvous_step *step;
    struct shoal_rendezvous_slot *slot; /* nullptr unless it is waiting. */
    struct shoal_recv_waiter *prev, *next;
    shoal_tensor *value;
    enum {
        SHOAL_RECV_DELIVERED,
        SHOAL_RECV_CANCELLED,
        SHOAL_RECV_ABORTED,
        SHOAL_RECV_NO_MEMORY,
    } result;
} shoal_recv_waiter;

/* Returns true if the receive completed synchronously. Otherwise `waiter->task` is posted on
 * completion. `step` must stay open until shoal_recv_waiter_take_result. */
bool shoal_recv_waiter_start(shoal_recv_waiter *waiter, shoal_rendezvous_step *step,
                             const char *key);

/* Cancels the receive if it is pending. `waiter->task` is still posted exactly once. */
void shoal_recv_waiter_cancel(shoal_recv_waiter *waiter);

/* Returns the status of a completed receive. On success the caller owns `*value`. */
[[nodiscard]] shoal_code shoal_recv_waiter_take_result(shoal_recv_waiter *waiter,
                                                       shoal_tensor **value, shoal_error *error);

#endif
