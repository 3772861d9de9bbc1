/* The transport of a view whose members are all on one host, over one shared-memory segment.
 *
 * Members advance through numbered rounds in lockstep. In each round a member fills its slot,
 * publishes it, waits until all members have published, and reads their slots. A member that fills
 * a slot has seen all members publish the previous round, so two alternating slots would suffice.
 * Each member has four, so that it can prefetch a slot's cache line from the readers well before
 * writing it.
 *
 * Data for all readers goes into one of the writer's two broadcast buffers. Data for one reader
 * goes into a pair buffer. Each pair of members has two and swaps them every round, so a member
 * writes where it has just read. Those lines are still in its cache, so the data moves between
 * cores once instead of twice.
 *
 * A collective commits when its last round is complete. The segment outlives its writers, so from
 * then on every survivor can finish the collective, and until then none can. A member that abandons
 * a round sets the `aborted` flag and then checks the round once more. Either it sees the round
 * complete, or every member that does also sees the flag and defers to the driver's decision. Each
 * view has a new segment, so an evicted member that resumes cannot affect later views. */
#ifndef SHOAL_GROUP_TRANSPORT_SHM_TRANSPORT_H
#define SHOAL_GROUP_TRANSPORT_SHM_TRANSPORT_H

#include "group/os/adaptive_copy.h"
#include "group/os/cpu_balance.h"
#include "group/transport/transport.h"

extern const shoal_transport_ops shoal_shm_transport_ops;

/* The rest is shared by shm_transport.c (segment and rounds) and shm_collectives.c (algorithms). */

constexpr size_t SHOAL_SHM_INLINE_BYTES = 24;
constexpr uint32_t SHOAL_SHM_SLOTS_PER_MEMBER = 4;

/* One cache line holds an entire small call. The next is padding, since CPUs fetch lines in
 * pairs. */
typedef struct shoal_shm_slot {
    alignas(2 * SHOAL_CACHE_LINE_BYTES) _Atomic uint32_t round;
    _Atomic uint32_t cpu; /* The member's CPU when it published. */
    shoal_call_signature signature;
    char inline_data[SHOAL_SHM_INLINE_BYTES];
} shoal_shm_slot;

typedef struct shoal_shm_transport {
    shoal_transport_context *context;
    struct shoal_shm_header *header;
    size_t mapped_bytes;
    shoal_shm_slot *slots;
    char *broadcast_buffers;
    char *pair_buffers;
    size_t chunk_bytes; /* The capacity of a broadcast or pair buffer. */
    size_t stride;      /* The distance between consecutive buffers, in bytes. */
    uint32_t rank;
    uint32_t size;
    uint32_t round; /* The last round that this member published. */
    shoal_adaptive_copier copier;
    shoal_cpu_balancer balancer;
    const void *inputs[]; /* Scratch array of `size` reduction inputs. */
} shoal_shm_transport;

static inline shoal_shm_slot *shoal_shm_get_slot(const shoal_shm_transport *shm, uint32_t rank,
                                                 uint32_t round)
{
    return &shm->slots[rank * SHOAL_SHM_SLOTS_PER_MEMBER + round % SHOAL_SHM_SLOTS_PER_MEMBER];
}

static inline char *shoal_shm_get_pair_buffer(const shoal_shm_transport *shm, uint32_t writer,
                                              uint32_t reader, uint32_t round)
{
    size_t index = round % 2 ? writer * shm->size + reader : reader * shm->size + writer;
    return shm->pair_buffers + index * shm->stride;
}

/* With two members there is a single reader, so the buffers are swapped like pair buffers. */
static inline char *shoal_shm_get_broadcast_buffer(const shoal_shm_transport *shm, uint32_t writer,
                                                   uint32_t round)
{
    if (shm->size == 2) {
        return shoal_shm_get_pair_buffer(shm, writer ^ round % 2, writer ^ round % 2, 0);
    }
    return shm->broadcast_buffers + (2 * writer + round % 2) * shm->stride;
}

/* Publishes this member's next slot with `signature`, and waits until all members have published.
 * Returns the codes of shoal_transport_ops.run. */
[[nodiscard]] shoal_code shoal_shm_run_round(shoal_shm_transport *shm,
                                             const shoal_call_signature *signature,
                                             shoal_error *error);

/* Returns whether a collective whose last round is complete may commit without the driver. */
bool shoal_shm_can_commit(const shoal_shm_transport *shm);

/* Implements shoal_transport_ops.run. */
[[nodiscard]] shoal_code shoal_shm_run_collective(void *state, shoal_collective *collective,
                                                  shoal_error *error);

#endif
