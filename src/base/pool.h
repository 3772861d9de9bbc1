/* The process-wide allocator for tensors and messages. Large blocks are mapped on huge pages and
 * cached for reuse, since faulting in fresh pages costs several times more than filling them. Every
 * function is thread-safe. */
#ifndef SHOAL_BASE_POOL_H
#define SHOAL_BASE_POOL_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include <shoal/error.h>

/* Reference-counted bytes. */
typedef struct shoal_buffer {
    uint8_t *data; /* Aligned to a cache line. */
    size_t size_bytes;
    atomic_size_t reference_count;
    size_t mapped_bytes;    /* Private to the pool; 0 if `data` is not a mapping. */
    size_t committed_bytes; /* Private to the pool; the committed prefix of the mapping. */
} shoal_buffer;

/* Allocates an uninitialized buffer with one reference. Fails with SHOAL_RESOURCE_EXHAUSTED if the
 * total of live allocations would exceed the pool's limit, or the process one of the limits in
 * memory_limit.h. */
[[nodiscard]] shoal_code shoal_buffer_new(size_t size_bytes, shoal_buffer **out,
                                          shoal_error *error);

static inline shoal_buffer *shoal_buffer_retain(shoal_buffer *buffer)
{
    atomic_fetch_add_explicit(&buffer->reference_count, 1, memory_order_relaxed);
    return buffer;
}

/* `buffer` may be nullptr. */
void shoal_buffer_release(shoal_buffer *buffer);

/* malloc() counted against the same limits, for small objects whose number a client controls.
 * Returns nullptr and sets SHOAL_RESOURCE_EXHAUSTED on failure. Free with the same `size_bytes`. */
void *shoal_pool_alloc(size_t size_bytes, shoal_error *error);
void shoal_pool_free(void *memory, size_t size_bytes);

/* The same for the bytes of messages, except that an allocation of less than a page is not counted,
 * so that a full server can still receive short requests and send errors. */
void *shoal_pool_alloc_message(size_t size_bytes, shoal_error *error);
void shoal_pool_free_message(void *memory, size_t size_bytes);

/* Unmaps the cached blocks that have been unused for `idle_ms`; 0 unmaps all. Returns whether any
 * remain, in which case the caller's timer should call it again. */
bool shoal_pool_trim(uint64_t idle_ms);

/* The bytes that count toward the limit. */
size_t shoal_pool_get_used_bytes(void);

/* Fails with SHOAL_RESOURCE_EXHAUSTED unless the limits in memory_limit.h let the live allocations
 * grow to `total_bytes`. Reserves nothing. */
[[nodiscard]] shoal_code shoal_pool_check_capacity(size_t total_bytes, shoal_error *error);

/* Sets the pool's limit and returns the previous one. The default is 15/16 of physical memory. */
size_t shoal_pool_set_limit(size_t limit_bytes);

#endif
