#include "group/transport/shm_transport.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "group/os/fork_guard.h"
#include "group/os/shared_memory.h"

/* Bounds the segment's share of a member's resident memory: each member touches two broadcast
 * buffers and two pair buffers per peer. */
constexpr size_t RESIDENT_BYTES_MAX = 12 * SHOAL_MIB;
constexpr size_t CHUNK_BYTES_MAX = 256 * SHOAL_KIB;

constexpr size_t PAGE_BYTES = 4096;

/* Padding that keeps consecutive buffers out of the same cache sets. */
constexpr size_t STAGGER_BYTES = 10 * SHOAL_CACHE_LINE_BYTES;

/* The segment's first page. Slots, broadcast buffers and pair buffers follow, in that order. */
struct shoal_shm_header {
    atomic_uint has_sleepers; /* A futex word: 1 if any member may be asleep. */
    atomic_bool aborted;      /* A member abandoned an incomplete round. */
    atomic_bool closed;       /* A member closed its transport. */
};

/* Passes `memory_fd` from rank 0 to all other ranks. */
static shoal_code send_segment(shoal_transport_context *context, int memory_fd, shoal_error *error)
{
    uint32_t size = context->view->size;
    for (uint32_t rank = 1; rank < size; rank++) {
        shoal_link_key key = shoal_transport_make_link_key(context, SHOAL_LINK_SHM_SETUP, 0, rank);
        SHOAL_TRY(shoal_connector_connect(context->connector, &key,
                                          &shoal_transport_get_peer(context, rank)->peer_address,
                                          memory_fd, error));
    }
    for (uint32_t rank = 1; rank < size; rank++) {
        shoal_link_key key = shoal_transport_make_link_key(context, SHOAL_LINK_SHM_SETUP, 0, rank);
        shoal_peer_connection connection;
        SHOAL_TRY(shoal_transport_wait_for_connection(context, &key, &connection, error));
        SHOAL_TRY(shoal_peer_connection_check(&connection, error));
        shoal_fork_close_fd(connection.socket);
        shoal_fork_close_fd(connection.memory_fd);
        if (connection.socket < 0) {
            return shoal_transport_record_stall(context, SHOAL__REPORT__CAUSE__LINK_FAILED, rank);
        }
    }
    return SHOAL_OK;
}

/* Creates the segment on rank 0, and receives it on other ranks. `*memory_fd` may be set even on
 * failure, and the caller closes it. */
static shoal_code obtain_segment(shoal_transport_context *context, size_t size_bytes,
                                 int *memory_fd, shoal_error *error)
{
    uint32_t rank = context->view->rank;
    if (rank == 0) {
        SHOAL_TRY(shoal_shared_memory_create("shoal-shm", size_bytes, memory_fd, error));
        return send_segment(context, *memory_fd, error);
    }
    shoal_link_key key = shoal_transport_make_link_key(context, SHOAL_LINK_SHM_SETUP, 0, rank);
    shoal_peer_connection connection;
    SHOAL_TRY(shoal_transport_wait_for_connection(context, &key, &connection, error));
    shoal_fork_close_fd(connection.socket);
    *memory_fd = connection.memory_fd;
    return SHOAL_OK;
}

static shoal_code open_transport(shoal_transport_context *context, void **state, shoal_error *error)
{
    uint32_t size = context->view->size;
    shoal_shm_transport *shm = malloc(sizeof *shm + size * sizeof *shm->inputs);
    if (shm == nullptr) {
        return shoal_fail_memory(error, "the shared-memory transport");
    }
    *shm = (shoal_shm_transport){.context = context, .rank = context->view->rank, .size = size};
    shoal_waiter_set_local_size(context->waiter, size);
    size_t page_count = shoal_min(CHUNK_BYTES_MAX, RESIDENT_BYTES_MAX / 4 / size) / PAGE_BYTES;
    shm->chunk_bytes = shoal_max(page_count * PAGE_BYTES, SHOAL_RECORD_BYTES_MAX);
    shm->stride = shm->chunk_bytes + STAGGER_BYTES;
    size_t slots_bytes = size * SHOAL_SHM_SLOTS_PER_MEMBER * sizeof *shm->slots;
    shm->mapped_bytes = PAGE_BYTES + slots_bytes + (2 + (size_t)size) * size * shm->stride;

    int memory_fd = -1;
    void *mapped;
    shoal_code code = obtain_segment(context, shm->mapped_bytes, &memory_fd, error);
    if (code == SHOAL_OK) {
        code = shoal_shared_memory_map(memory_fd, shm->mapped_bytes, &mapped, error);
    }
    shoal_fork_close_fd(memory_fd);
    if (code != SHOAL_OK) {
        free(shm);
        return code;
    }
    shm->header = mapped;
    shm->slots = (void *)((char *)mapped + PAGE_BYTES);
    shm->broadcast_buffers = (char *)shm->slots + slots_bytes;
    shm->pair_buffers = shm->broadcast_buffers + 2 * size * shm->stride;
    *state = shm;
    return SHOAL_OK;
}

static void wake_sleepers(const shoal_shm_transport *shm)
{
    if (shm->header->has_sleepers != 0) {
        shoal_futex_wake(&shm->header->has_sleepers);
    }
}

static void close_transport(void *state)
{
    shoal_shm_transport *shm = state;
    shm->header->closed = true;
    wake_sleepers(shm);
    munmap(shm->header, shm->mapped_bytes);
    free(shm);
}

bool shoal_shm_can_commit(const shoal_shm_transport *shm)
{
    return !shm->header->aborted;
}

/* Returns the first rank at or after `rank` that has not published the current round, or
 * `shm->size` if there is none. */
static uint32_t find_missing_rank(const shoal_shm_transport *shm, uint32_t rank)
{
    while (rank < shm->size &&
           (rank == shm->rank || shoal_shm_get_slot(shm, rank, shm->round)->round == shm->round)) {
        rank++;
    }
    return rank;
}

/* Returns whether a member that has not published last ran on `cpu`, where spinning delays it. */
static bool shares_cpu_with_missing(const shoal_shm_transport *shm, uint32_t missing, uint32_t cpu)
{
    for (; missing < shm->size; missing = find_missing_rank(shm, missing + 1)) {
        const shoal_shm_slot *slot = shoal_shm_get_slot(shm, missing, shm->round);
        if (atomic_load_explicit(&slot->cpu, memory_order_relaxed) == cpu) {
            return true;
        }
    }
    return false;
}

/* Migrates this member off `cpu` if the previous round shows that another CPU has less load. */
static void balance_cpus(shoal_shm_transport *shm, uint32_t cpu)
{
    shoal_cpu_load load = {};
    for (uint32_t rank = 0; rank < shm->size; rank++) {
        const shoal_shm_slot *slot = shoal_shm_get_slot(shm, rank, shm->round - 1);
        uint32_t other = rank == shm->rank ? cpu : slot->cpu;
        /* Only the highest rank on a CPU migrates, so that members move one at a time. */
        if (rank > shm->rank && other == cpu) {
            return;
        }
        shoal_cpu_load_add(&load, other);
    }
    shoal_cpu_migrate_thread(&load, cpu);
}

/* The state of a wait for the current round. */
typedef struct round_wait {
    shoal_shm_transport *shm;
    shoal_wait_timer *timer;
    uint32_t cpu;
    uint32_t missing_rank; /* All lower ranks have published. */
    bool has_yielded;      /* The last iteration yielded the CPU to another member. */
} round_wait;

static inline shoal_code check_round(void *state, shoal_readiness *readiness, shoal_error *)
{
    round_wait *wait = state;
    shoal_shm_transport *shm = wait->shm;
    if (wait->has_yielded && shoal_cpu_balancer_is_due(&shm->balancer, wait->timer->start_ns)) {
        balance_cpus(shm, wait->cpu);
    }
    wait->missing_rank = find_missing_rank(shm, wait->missing_rank);
    if (wait->missing_rank == shm->size) {
        *readiness = SHOAL_READINESS_DONE;
        return SHOAL_OK;
    }
    wait->has_yielded = shares_cpu_with_missing(shm, wait->missing_rank, wait->cpu);
    *readiness = wait->has_yielded ? SHOAL_READINESS_YIELD : SHOAL_READINESS_SPIN;
    return SHOAL_OK;
}

static inline shoal_code sleep_on_round(void *state, shoal_error *error)
{
    round_wait *wait = state;
    shoal_shm_transport *shm = wait->shm;
    shoal_transport_context *context = shm->context;
    wait->has_yielded = false;
    shm->header->has_sleepers = 1;
    if (shm->header->closed || shm->header->aborted) {
        return shoal_transport_record_stall(context, SHOAL__REPORT__CAUSE__BLOCKED, SHOAL_NO_RANK);
    }
    SHOAL_TRY(shoal_transport_check_wait(context, wait->timer, SHOAL_NO_RANK, error));
    if (find_missing_rank(shm, wait->missing_rank) < shm->size) {
        shoal_waiter_wait_futex(context->waiter, wait->timer, &shm->header->has_sleepers,
                                &context->control->events.has_pending);
    }
    return SHOAL_OK;
}

static shoal_code wait_for_round(shoal_shm_transport *shm, uint32_t cpu, shoal_error *error)
{
    shoal_wait_timer timer = {};
    round_wait wait = {.shm = shm, .timer = &timer, .cpu = cpu};
    shoal_code code =
        shoal_waiter_run(shm->context->waiter, &timer, check_round, sleep_on_round, &wait, error);
    if (SHOAL_LIKELY(code != SHOAL_ABORTED)) {
        return code;
    }

    /* The stall may be due to a member that completed the round and then closed, which is no reason
     * to abort. After setting the flag, check once more, as shm_transport.h explains. */
    if (find_missing_rank(shm, wait.missing_rank) < shm->size) {
        shm->header->aborted = true;
    }
    return find_missing_rank(shm, wait.missing_rank) == shm->size ? SHOAL_OK : SHOAL_ABORTED;
}

static void prefetch_for_write(const void *address)
{
#ifdef __x86_64__
    /* Without -mprfchw for the whole build, the builtin emits a read prefetch. */
    __asm__("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

shoal_code shoal_shm_run_round(shoal_shm_transport *shm, const shoal_call_signature *signature,
                               shoal_error *error)
{
    uint32_t cpu = (uint32_t)sched_getcpu();
    shoal_shm_slot *slot = shoal_shm_get_slot(shm, shm->rank, ++shm->round);
    slot->signature = *signature;
    atomic_store_explicit(&slot->cpu, cpu, memory_order_relaxed);
    atomic_store_explicit(&slot->round, shm->round, memory_order_release);

    shoal_code code = wait_for_round(shm, cpu, error);

    /* Orders the store to `slot->round` before the loads of `has_sleepers` and `aborted`. The fence
     * is cheapest here, long after the store has completed. */
    atomic_thread_fence(memory_order_seq_cst);
    wake_sleepers(shm);
    prefetch_for_write(shoal_shm_get_slot(shm, shm->rank, shm->round + 2));
    return code;
}

const shoal_transport_ops shoal_shm_transport_ops = {
    .open = open_transport,
    .run = shoal_shm_run_collective,
    .close = close_transport,
};
