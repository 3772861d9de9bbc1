/* Decides when a large request waits for memory. Under a memory limit, concurrent requests may not
 * fit together though each fits alone. A request then waits for the others, held back by flow
 * control, instead of failing. The state is shared by all services of the process, and every
 * function is thread-safe. */
#ifndef SHOAL_RPC_GRPC_MESSAGE_ADMISSION_H
#define SHOAL_RPC_GRPC_MESSAGE_ADMISSION_H

#include <stddef.h>
#include <stdint.h>

/* How often a waiting request is retried, and how long it waits at most. */
constexpr uint64_t SHOAL_ADMISSION_RETRY_MS = 20;
constexpr uint64_t SHOAL_ADMISSION_TIMEOUT_MS = 20000;

/* Record that a large request has been allocated, and that it has been delivered or discarded. */
void shoal_admission_begin_message(void);
void shoal_admission_end_message(void);

/* Returns whether there is a memory limit, and other requests hold memory that they will free. */
[[nodiscard]] bool shoal_admission_expects_free_memory(void);

/* Returns whether a request of `message_bytes` should wait even if it fits, because it would leave
 * the requests before it no memory to run, for example to copy a variable that is being read. */
[[nodiscard]] bool shoal_admission_should_defer(size_t message_bytes);

#endif
