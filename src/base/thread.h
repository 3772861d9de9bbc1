/* Thread helpers. */
#ifndef SHOAL_BASE_THREAD_H
#define SHOAL_BASE_THREAD_H

#include <pthread.h>
#include <stdint.h>

#include <shoal/error.h>

/* Starts a thread with all signals blocked, so that the host program's signals are delivered to its
 * own threads and a write to a closed socket cannot raise SIGPIPE. `name` has at most 15
 * characters. */
[[nodiscard]] shoal_code shoal_thread_start(pthread_t *thread, const char *name,
                                            void *(*run)(void *), void *argument,
                                            shoal_error *error);

/* Waits on `condition` for at most `timeout_ms` of monotonic time. Returns false on timeout. */
bool shoal_condition_wait_ms(pthread_cond_t *condition, pthread_mutex_t *mutex,
                             uint64_t timeout_ms);

#endif
