#include "base/memory_limit.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/cgroup.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/fd_limit.h"
#include "base/file.h"
#include "base/parallel.h"

/* The headroom is 1/HEADROOM_DIVISOR of the limit, within these bounds. */
constexpr size_t HEADROOM_DIVISOR = 16;
constexpr size_t HEADROOM_BYTES_MIN = 8 * SHOAL_MIB;
constexpr size_t HEADROOM_BYTES_MAX = 256 * SHOAL_MIB;

/* A process may be moved to another cgroup, and a limit may be changed. */
constexpr uint64_t REFRESH_PERIOD_MS = 1000;

constexpr size_t PAGE_BYTES_MIN = 4 * SHOAL_KIB;

static struct {
    pthread_mutex_t mutex;
    atomic_size_t limit_bytes; /* 0 until first needed. Read without the mutex. */

    shoal_cgroup cgroup;
    size_t cgroup_limit_bytes;
    size_t task_limit_bytes;
    uint64_t refresh_at_ms;

    size_t available_bytes; /* As last measured, less all that was granted and not yet resident. */
    size_t credit_bytes;    /* How much may be granted before the next measurement. */
    size_t pending_bytes;   /* Granted to commits that have yet to write it. */
} state = {.mutex = PTHREAD_MUTEX_INITIALIZER,
           .cgroup_limit_bytes = SIZE_MAX,
           .task_limit_bytes = SIZE_MAX};

static const char *_Atomic current_hint = "";

void shoal_memory_set_hint(const char *hint)
{
    current_hint = hint;
}

const char *shoal_memory_get_hint(void)
{
    return current_hint;
}

/* Another thread may have been measuring or committing, and does not exist in the child. */
static void reset_state_in_child(void)
{
    pthread_mutex_init(&state.mutex, nullptr);
    state.refresh_at_ms = 0;
    state.pending_bytes = 0;
}

[[gnu::constructor]] static void register_fork_handler(void)
{
    pthread_atfork(nullptr, nullptr, reset_state_in_child);
}

/* ---- Measuring. These functions require the mutex. ---- */

/* Without a free descriptor, every file would appear to be missing. */
static bool can_open_files(void)
{
    return shoal_fd_probe(1) == 0;
}

static void refresh_limit(void)
{
    uint64_t now_ms = shoal_now_ms();
    if (now_ms >= state.refresh_at_ms && can_open_files()) {
        state.refresh_at_ms = now_ms + REFRESH_PERIOD_MS;
        shoal_cgroup_find("", "memory", &state.cgroup);
        state.cgroup_limit_bytes = shoal_cgroup_read_memory_limit(&state.cgroup);
        state.credit_bytes = 0;
    }
    state.limit_bytes = shoal_max(1, shoal_min(state.cgroup_limit_bytes, state.task_limit_bytes));
}

static size_t get_headroom_bytes(void)
{
    return shoal_min(shoal_max(state.limit_bytes / HEADROOM_DIVISOR, HEADROOM_BYTES_MIN),
                     HEADROOM_BYTES_MAX);
}

typedef struct process_usage {
    size_t resident_bytes;
    size_t anonymous_bytes;
} process_usage;

static process_usage read_process_usage(void)
{
    char text[128]; /* "SIZE RESIDENT SHARED ...", in pages. */
    shoal_file_read_text("/proc/self/statm", text, sizeof text);
    char *cursor = text + strcspn(text, " ");
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    size_t resident_bytes = strtoull(cursor, &cursor, 10) * page_bytes;
    size_t shared_bytes = strtoull(cursor, nullptr, 10) * page_bytes;
    return (process_usage){resident_bytes, shoal_saturating_subtract(resident_bytes, shared_bytes)};
}

static void measure_available_bytes(void)
{
    if (!can_open_files()) {
        return;
    }
    /* Schedulers that poll a task count all of its resident pages. The anonymous ones are compared
     * with the cgroup's limit too, since some sandboxes report a limit but no usage. */
    process_usage usage = read_process_usage();
    size_t process_bytes =
        shoal_min(shoal_saturating_subtract(state.task_limit_bytes, usage.resident_bytes),
                  shoal_saturating_subtract(state.cgroup_limit_bytes, usage.anonymous_bytes));
    size_t cgroup_bytes = shoal_cgroup_read_available_memory(&state.cgroup);
    state.available_bytes =
        shoal_saturating_subtract(shoal_min(process_bytes, cgroup_bytes), state.pending_bytes);
    state.credit_bytes = get_headroom_bytes() / 4;
}

static shoal_code fail_over_limit(size_t size_bytes, shoal_error *error)
{
    bool is_task_limit = state.task_limit_bytes <= state.cgroup_limit_bytes;
    return shoal_fail(
        error, SHOAL_RESOURCE_EXHAUSTED,
        "no memory for %zu more bytes: %zu can be allocated within the limit of %zu bytes that %s "
        "sets%s",
        size_bytes, shoal_saturating_subtract(state.available_bytes, get_headroom_bytes()),
        state.limit_bytes, is_task_limit ? "--memory" : "the process's cgroup",
        shoal_memory_get_hint());
}

static shoal_code grant_bytes(size_t size_bytes, shoal_error *error)
{
    size_t headroom_bytes =
        get_headroom_bytes() / (size_bytes <= SHOAL_MEMORY_SMALL_BYTES_MAX ? 2 : 1);
    if (size_bytes > shoal_min(state.credit_bytes,
                               shoal_saturating_subtract(state.available_bytes, headroom_bytes))) {
        measure_available_bytes();
    }
    if (size_bytes > shoal_saturating_subtract(state.available_bytes, headroom_bytes)) {
        return fail_over_limit(size_bytes, error);
    }
    state.available_bytes -= size_bytes;
    state.credit_bytes = shoal_saturating_subtract(state.credit_bytes, size_bytes);
    return SHOAL_OK;
}

/* ---- Committing ---- */

static void touch_pages(void *memory, size_t begin, size_t end)
{
    volatile char *bytes = memory;
    for (size_t offset = begin; offset < end; offset += PAGE_BYTES_MIN) {
        bytes[offset] = 0;
    }
}

/* Writes the granted range in chunks, with the mutex released. Other processes may allocate in the
 * meantime, so a chunk is a small part of what is available, and a measurement follows it. */
static shoal_code commit_granted_range(char *memory, size_t size_bytes, shoal_error *error)
{
    state.pending_bytes += size_bytes;
    for (size_t remaining_bytes = size_bytes; remaining_bytes > 0;) {
        size_t chunk_bytes = shoal_min(remaining_bytes, state.available_bytes / 8 + SHOAL_MIB);
        pthread_mutex_unlock(&state.mutex);
        shoal_parallel_for(chunk_bytes, chunk_bytes, touch_pages, memory);
        pthread_mutex_lock(&state.mutex);
        memory += chunk_bytes;
        remaining_bytes -= chunk_bytes;
        state.pending_bytes -= chunk_bytes;

        if (remaining_bytes > 0) {
            measure_available_bytes();
            if (state.available_bytes < get_headroom_bytes() / 2) {
                state.pending_bytes -= remaining_bytes;
                return fail_over_limit(size_bytes, error);
            }
        }
    }
    return SHOAL_OK;
}

/* `memory` is nullptr for growth that is checked but not committed. */
static shoal_code grow_process(void *memory, size_t size_bytes, shoal_error *error)
{
    shoal_code code = SHOAL_OK;
    pthread_mutex_lock(&state.mutex);
    refresh_limit();
    if (state.limit_bytes != SIZE_MAX) {
        code = grant_bytes(size_bytes, error);
        if (code == SHOAL_OK && memory != nullptr) {
            code = commit_granted_range(memory, size_bytes, error);
        }
    }
    pthread_mutex_unlock(&state.mutex);
    return code;
}

shoal_code shoal_memory_check_growth(size_t size_bytes, shoal_error *error)
{
    return grow_process(nullptr, size_bytes, error);
}

shoal_code shoal_memory_commit(void *memory, size_t size_bytes, shoal_error *error)
{
    return grow_process(memory, size_bytes, error);
}

size_t shoal_memory_get_limit(void)
{
    if (state.limit_bytes == 0) {
        pthread_mutex_lock(&state.mutex);
        refresh_limit();
        pthread_mutex_unlock(&state.mutex);
    }
    return state.limit_bytes;
}

shoal_code shoal_memory_apply_task_limit(shoal_error *error)
{
    const char *text = getenv(SHOAL_MEMORY_LIMIT_VARIABLE);
    if (text == nullptr || *text == '\0') {
        return SHOAL_OK;
    }
    errno = 0;
    size_t limit_bytes = strtoull(text, nullptr, 10);
    if (text[strspn(text, "0123456789")] != '\0' || limit_bytes == 0 || errno != 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          SHOAL_MEMORY_LIMIT_VARIABLE "=%s is not a positive number of bytes",
                          text);
    }
    pthread_mutex_lock(&state.mutex);
    state.task_limit_bytes = limit_bytes;
    state.credit_bytes = 0;
    refresh_limit();
    pthread_mutex_unlock(&state.mutex);
    return SHOAL_OK;
}
