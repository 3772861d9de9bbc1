/* Fault injection for requests for memory, mappings and threads: Shoal's own, and those that
 * Jansson, libuv and nghttp2 make on its behalf. */
#ifndef SHOAL_TESTS_ALLOCATION_ALLOC_FAULT_H
#define SHOAL_TESTS_ALLOCATION_ALLOC_FAULT_H

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

/* The call stack of the first request that was made to fail. */
typedef struct fault_backtrace {
    void *frames[16];
    int frame_count;
} fault_backtrace;

/* Installs the allocator hooks. Call it before using any of those libraries. */
void alloc_fault_install(void);

/* Lets `budget` requests succeed, fails the next one, and then fails every request for
 * `fault_duration_ms`. Stores the call stack of the first failure in `*first_fault`. */
void alloc_fault_enable(size_t budget, uint64_t fault_duration_ms, fault_backtrace *first_fault);

/* Stops injecting faults. Returns whether any was injected. */
bool alloc_fault_disable(void);

/* Starts a thread for the test itself, bypassing fault injection. */
void alloc_fault_start_exempt_thread(pthread_t *thread, void *(*run)(void *), void *argument);

#endif
