#include "base/pool.h"

#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <uv.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory_limit.h"

/* Smaller buffers come from malloc, which reuses memory well at these sizes. */
static constexpr size_t MAPPED_BYTES_MIN = 64 * SHOAL_KIB;
static constexpr size_t HUGE_PAGE_BYTES = 2 * SHOAL_MIB;
static constexpr size_t CACHED_BLOCKS_MAX = 256;
static constexpr size_t CACHED_BYTES_MAX = SHOAL_GIB;
static constexpr size_t COUNTED_MESSAGE_BYTES_MIN = 4 * SHOAL_KIB;

/* Allocations below MAPPED_BYTES_MIN are too frequent to commit one by one. The memory limit is
 * checked each time that their total has grown by this much. */
static constexpr size_t SMALL_GROWTH_BYTES = SHOAL_MEMORY_SMALL_BYTES_MAX;

typedef struct cached_block {
    void *data;
    size_t size_bytes;
    size_t committed_bytes;
    uint64_t freed_at_ms;
} cached_block;

static struct {
    pthread_mutex_t mutex;
    cached_block cached_blocks[CACHED_BLOCKS_MAX]; /* Oldest first. */
    size_t cached_count;
    size_t cached_bytes;
    atomic_size_t small_bytes;         /* The total of allocations below MAPPED_BYTES_MIN. */
    atomic_size_t large_bytes;         /* The total of the others. */
    atomic_size_t checked_small_bytes; /* `small_bytes` may reach this without a check. */
    atomic_size_t limit_bytes;         /* 0 until first needed. */
} pool = {.mutex = PTHREAD_MUTEX_INITIALIZER, .checked_small_bytes = SMALL_GROWTH_BYTES};

static size_t get_limit_bytes(void)
{
    size_t limit = atomic_load_explicit(&pool.limit_bytes, memory_order_relaxed);
    if (limit == 0) {
        limit = uv_get_total_memory();
        limit -= limit / 16; /* Headroom, so that allocations fail before the OOM killer runs. */
        atomic_store(&pool.limit_bytes, limit);
    }
    return limit;
}

size_t shoal_pool_set_limit(size_t new_limit_bytes)
{
    size_t previous_bytes = get_limit_bytes();
    atomic_store(&pool.limit_bytes, new_limit_bytes);
    return previous_bytes;
}

size_t shoal_pool_get_used_bytes(void)
{
    return pool.small_bytes + pool.large_bytes;
}

/* There are eight size classes per power of two. Untouched pages use no memory. */
static size_t round_to_size_class(size_t size_bytes)
{
    size_t step = (size_t)1 << (60 - __builtin_clzll(size_bytes));
    return shoal_round_up(size_bytes, shoal_max(step, MAPPED_BYTES_MIN));
}

static cached_block remove_cached_block(size_t index)
{
    cached_block removed = pool.cached_blocks[index];
    pool.cached_count--;
    pool.cached_bytes -= removed.size_bytes;
    memmove(&pool.cached_blocks[index], &pool.cached_blocks[index + 1],
            (pool.cached_count - index) * sizeof(cached_block));
    return removed;
}

/* Unmaps the oldest cached blocks until the rest were freed after `until_ms` and fit in
 * `keep_bytes`. Returns whether any remain. */
static bool evict_blocks(uint64_t until_ms, size_t keep_bytes)
{
    pthread_mutex_lock(&pool.mutex);
    while (pool.cached_count > 0 &&
           (pool.cached_blocks[0].freed_at_ms <= until_ms || pool.cached_bytes > keep_bytes)) {
        cached_block oldest = remove_cached_block(0);
        pthread_mutex_unlock(&pool.mutex);
        munmap(oldest.data, oldest.size_bytes);
        pthread_mutex_lock(&pool.mutex);
    }
    bool has_cached_blocks = pool.cached_count > 0;
    pthread_mutex_unlock(&pool.mutex);
    return has_cached_blocks;
}

bool shoal_pool_trim(uint64_t idle_ms)
{
    /* The memory of freed allocations may since have gone to other uses. */
    pool.checked_small_bytes =
        shoal_min(pool.checked_small_bytes, pool.small_bytes + SMALL_GROWTH_BYTES);
    uint64_t now_ms = shoal_now_ms();
    return evict_blocks(now_ms - shoal_min(idle_ms, now_ms), idle_ms == 0 ? 0 : SIZE_MAX);
}

/* The cache may use a quarter of the memory that live allocations leave. */
static size_t get_cache_budget_bytes(void)
{
    size_t limit = shoal_min(get_limit_bytes(), shoal_memory_get_limit());
    return shoal_min(CACHED_BYTES_MAX,
                     shoal_saturating_subtract(limit, shoal_pool_get_used_bytes()) / 4);
}

/* Returns the free memory of the cache and of malloc() to the kernel. */
static void release_free_memory(void)
{
    shoal_pool_trim(0);
    malloc_trim(0);
}

static shoal_code commit_range(void *memory, size_t size_bytes, shoal_error *error)
{
    if (shoal_memory_commit(memory, size_bytes, nullptr) == SHOAL_OK) {
        return SHOAL_OK;
    }
    release_free_memory();
    return shoal_memory_commit(memory, size_bytes, error);
}

static shoal_code check_small_growth(shoal_error *error)
{
    size_t small_bytes = pool.small_bytes;
    if (SHOAL_LIKELY(small_bytes <= pool.checked_small_bytes)) {
        return SHOAL_OK;
    }
    if (shoal_memory_check_growth(SMALL_GROWTH_BYTES, nullptr) != SHOAL_OK) {
        release_free_memory();
        SHOAL_TRY(shoal_memory_check_growth(SMALL_GROWTH_BYTES, error));
    }
    pool.checked_small_bytes = small_bytes + SMALL_GROWTH_BYTES;
    return SHOAL_OK;
}

static void *map_block(size_t size_bytes)
{
    size_t padding_bytes = size_bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    char *start = mmap(nullptr, size_bytes + padding_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
        return nullptr;
    }
    if (padding_bytes == 0) {
        return start;
    }

    size_t head_bytes = -(uintptr_t)start % HUGE_PAGE_BYTES;
    if (head_bytes > 0) {
        munmap(start, head_bytes);
    }
    munmap(start + head_bytes + size_bytes, padding_bytes - head_bytes);
    madvise(start + head_bytes, size_bytes, MADV_HUGEPAGE); /* Only a hint. */
    return start + head_bytes;
}

/* Returns a cached or new block, whose `data` is nullptr if it cannot be mapped. */
static cached_block acquire_block(size_t size_bytes)
{
    cached_block block = {};
    pthread_mutex_lock(&pool.mutex);
    /* The newest block is the most likely to be in the CPU cache. */
    for (size_t i = pool.cached_count; i-- > 0 && block.data == nullptr;) {
        if (pool.cached_blocks[i].size_bytes == size_bytes) {
            block = remove_cached_block(i);
        }
    }
    pthread_mutex_unlock(&pool.mutex);
    if (block.data != nullptr) {
        return block;
    }
    evict_blocks(0, get_cache_budget_bytes());
    return (cached_block){.data = map_block(size_bytes), .size_bytes = size_bytes};
}

static void release_block(const shoal_buffer *buffer)
{
    size_t budget_bytes = get_cache_budget_bytes();
    cached_block dropped = {buffer->data, buffer->mapped_bytes, buffer->committed_bytes,
                            shoal_now_ms()};
    if (dropped.size_bytes <= budget_bytes) {
        cached_block kept = dropped;
        pthread_mutex_lock(&pool.mutex);
        dropped =
            pool.cached_count == CACHED_BLOCKS_MAX ? remove_cached_block(0) : (cached_block){};
        pool.cached_blocks[pool.cached_count++] = kept;
        pool.cached_bytes += kept.size_bytes;
        pthread_mutex_unlock(&pool.mutex);
    }
    if (dropped.data != nullptr) {
        munmap(dropped.data, dropped.size_bytes);
    }
    evict_blocks(0, budget_bytes);
}

static shoal_code fail_allocation(size_t size_bytes, shoal_error *error)
{
    return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED, "no memory for %zu bytes", size_bytes);
}

/* Gives `buffer` a block of which at least its `size_bytes` are committed. */
static shoal_code attach_block(shoal_buffer *buffer, shoal_error *error)
{
    cached_block block = acquire_block(round_to_size_class(buffer->size_bytes));
    if (block.data == nullptr) {
        return fail_allocation(buffer->size_bytes, error);
    }
    size_t new_bytes = shoal_saturating_subtract(buffer->size_bytes, block.committed_bytes);
    if (new_bytes > 0 &&
        commit_range((char *)block.data + block.committed_bytes, new_bytes, error) != SHOAL_OK) {
        munmap(block.data, block.size_bytes);
        return SHOAL_RESOURCE_EXHAUSTED;
    }
    buffer->data = block.data;
    buffer->mapped_bytes = block.size_bytes;
    buffer->committed_bytes = block.committed_bytes + new_bytes;
    return SHOAL_OK;
}

static bool is_large(size_t size_bytes)
{
    return size_bytes >= MAPPED_BYTES_MIN;
}

static shoal_code allocate_buffer(size_t size_bytes, shoal_buffer **out, shoal_error *error)
{
    shoal_buffer *buffer =
        malloc(sizeof *buffer + (is_large(size_bytes) ? 0 : size_bytes + SHOAL_CACHE_LINE_BYTES));
    if (buffer == nullptr) {
        return fail_allocation(size_bytes, error);
    }
    *buffer = (shoal_buffer){.size_bytes = size_bytes, .reference_count = 1};
    if (!is_large(size_bytes)) {
        uint8_t *header_end = (uint8_t *)(buffer + 1);
        buffer->data = header_end + -(uintptr_t)header_end % SHOAL_CACHE_LINE_BYTES;
    } else if (attach_block(buffer, error) != SHOAL_OK) {
        free(buffer);
        return SHOAL_RESOURCE_EXHAUSTED;
    }
    *out = buffer;
    return SHOAL_OK;
}

static atomic_size_t *get_counter(size_t size_bytes)
{
    return is_large(size_bytes) ? &pool.large_bytes : &pool.small_bytes;
}

static void unreserve_bytes(size_t size_bytes)
{
    *get_counter(size_bytes) -= size_bytes;
}

static shoal_code reserve_bytes(size_t size_bytes, shoal_error *error)
{
    size_t limit = get_limit_bytes();
    atomic_size_t *counter = get_counter(size_bytes);
    size_t other_bytes = is_large(size_bytes) ? pool.small_bytes : pool.large_bytes;
    size_t counted_bytes = atomic_load_explicit(counter, memory_order_relaxed);
    do {
        size_t used_bytes = counted_bytes + other_bytes;
        if (size_bytes > shoal_saturating_subtract(limit, used_bytes)) {
            return shoal_fail(
                error, SHOAL_RESOURCE_EXHAUSTED,
                "no memory for %zu more bytes: tensors use %zu of the limit of %zu bytes%s",
                size_bytes, used_bytes, limit, shoal_memory_get_hint());
        }
    } while (!atomic_compare_exchange_weak(counter, &counted_bytes, counted_bytes + size_bytes));

    if (!is_large(size_bytes) && check_small_growth(error) != SHOAL_OK) {
        unreserve_bytes(size_bytes);
        return SHOAL_RESOURCE_EXHAUSTED;
    }
    return SHOAL_OK;
}

void *shoal_pool_alloc(size_t size_bytes, shoal_error *error)
{
    if (reserve_bytes(size_bytes, error) != SHOAL_OK) {
        return nullptr;
    }
    void *memory = malloc(size_bytes);
    shoal_code code = memory == nullptr      ? fail_allocation(size_bytes, error)
                      : is_large(size_bytes) ? commit_range(memory, size_bytes, error)
                                             : SHOAL_OK;
    if (code != SHOAL_OK) {
        shoal_pool_free(memory, size_bytes);
        return nullptr;
    }
    return memory;
}

void shoal_pool_free(void *memory, size_t size_bytes)
{
    unreserve_bytes(size_bytes);
    free(memory);
}

void *shoal_pool_alloc_message(size_t size_bytes, shoal_error *error)
{
    if (size_bytes >= COUNTED_MESSAGE_BYTES_MIN) {
        return shoal_pool_alloc(size_bytes, error);
    }
    void *memory = malloc(size_bytes);
    if (memory == nullptr) {
        fail_allocation(size_bytes, error);
    }
    return memory;
}

void shoal_pool_free_message(void *memory, size_t size_bytes)
{
    if (size_bytes >= COUNTED_MESSAGE_BYTES_MIN) {
        unreserve_bytes(size_bytes);
    }
    free(memory);
}

shoal_code shoal_buffer_new(size_t size_bytes, shoal_buffer **out, shoal_error *error)
{
    SHOAL_TRY(reserve_bytes(size_bytes, error));
    shoal_code code = allocate_buffer(size_bytes, out, error);
    if (code != SHOAL_OK) {
        unreserve_bytes(size_bytes);
    }
    return code;
}

void shoal_buffer_release(shoal_buffer *buffer)
{
    if (buffer == nullptr || atomic_fetch_sub(&buffer->reference_count, 1) > 1) {
        return;
    }
    unreserve_bytes(buffer->size_bytes);
    if (buffer->mapped_bytes > 0) {
        release_block(buffer);
    }
    free(buffer);
}

static shoal_code check_growth_to(size_t total_bytes, shoal_error *error)
{
    size_t used_bytes = shoal_pool_get_used_bytes();
    return total_bytes > used_bytes ? shoal_memory_check_growth(total_bytes - used_bytes, error)
                                    : SHOAL_OK;
}

shoal_code shoal_pool_check_capacity(size_t total_bytes, shoal_error *error)
{
    if (check_growth_to(total_bytes, nullptr) == SHOAL_OK) {
        return SHOAL_OK;
    }
    shoal_pool_trim(0);
    return check_growth_to(total_bytes, error);
}
