/* The collective algorithms of the shared-memory transport. Data passes through the segment one
 * chunk at a time, so that it stays in the cache. */
#include "group/transport/shm_transport.h"

#include "base/error.h"
#include "simd/copy.h"

/* If a member reads less than this in total, sharding a reduction saves less than its extra round
 * costs. */
constexpr size_t SHARDED_BYTES_MIN = 64 * SHOAL_KIB;

/* Two members transfer the same bytes either way, so sharding helps only beyond the cache size. */
constexpr size_t PAIR_SHARDED_BYTES_MIN = 2 * SHOAL_MIB;

/* A shard is read three times, so several must fit in the L2 cache. */
constexpr size_t SHARD_BYTES_MAX = 64 * SHOAL_KIB;

/* An output of this size is evicted from the cache before it is used, so it bypasses the cache. */
constexpr size_t NON_TEMPORAL_BYTES_MIN = 8 * SHOAL_MIB;

/* Returns the chunk length that divides `count` elements into the fewest chunks of at most
 * `max_count`, all of similar length. After a short chunk, a member would have to write to cache
 * lines that it has not just read. */
static size_t get_even_chunk_count(size_t count, size_t max_count)
{
    size_t even_count = shoal_divide_up(count, shoal_divide_up(count, max_count));
    return shoal_min(max_count, shoal_round_up(even_count, SHOAL_CACHE_LINE_BYTES));
}

/* A member never reads its own slot, whose cache line has moved to a reader and is slow to
 * fetch. */
static const shoal_call_signature *get_signature(const shoal_shm_transport *shm,
                                                 const shoal_collective *collective, uint32_t rank)
{
    return rank == shm->rank ? &collective->signature
                             : &shoal_shm_get_slot(shm, rank, shm->round)->signature;
}

/* Merges the signatures of the current round. Returns whether the summary is valid. */
static bool summarize_round(const shoal_shm_transport *shm, shoal_collective *collective)
{
    const uint32_t *members = shm->context->view->members;
    shoal_call_summary_init(&collective->summary, get_signature(shm, collective, 0), members[0]);
    for (uint32_t rank = 1; rank < shm->size; rank++) {
        shoal_call_summary_add(&collective->summary, get_signature(shm, collective, rank),
                               members[rank]);
    }
    return shoal_call_summary_is_valid(&collective->summary);
}

/* Ends a collective whose output is complete. Unless `can_commit`, the driver must commit it. */
static shoal_code complete_collective(const shoal_shm_transport *shm, bool can_commit)
{
    if (SHOAL_LIKELY(can_commit)) {
        return SHOAL_OK;
    }
    shm->context->stall = (shoal_stall){.cause = SHOAL__REPORT__CAUSE__BLOCKED, .has_result = true};
    return SHOAL_ABORTED;
}

/* ---- Block exchange, for any collective ----
 *
 * In each round every member writes the next chunk of the blocks that it sends, and then copies or
 * reduces the chunks addressed to it. */

typedef struct block_exchange {
    shoal_shm_transport *shm;
    shoal_collective *collective;
    bool is_per_reader; /* Each reader receives a different block. */
    size_t chunk_count; /* Elements of each block per round. */
    size_t done_count;  /* Elements of each block already transferred. */
} block_exchange;

/* Returns the location of the chunk from `writer` to `reader` in `round`: in the slot if it fits,
 * and otherwise in a buffer. `max_count` is the count in the writer's signature. */
static inline char *get_shared_buffer(const block_exchange *exchange, uint32_t writer,
                                      uint32_t reader, uint32_t round, size_t max_count)
{
    const shoal_shm_transport *shm = exchange->shm;
    size_t part_bytes = max_count * exchange->collective->element_bytes;
    if (part_bytes * (exchange->is_per_reader ? shm->size : 1) <= SHOAL_SHM_INLINE_BYTES) {
        return shoal_shm_get_slot(shm, writer, round)->inline_data +
               (exchange->is_per_reader ? reader * part_bytes : 0);
    }
    return exchange->is_per_reader ? shoal_shm_get_pair_buffer(shm, writer, reader, round)
                                   : shoal_shm_get_broadcast_buffer(shm, writer, round);
}

static inline shoal_block get_chunk(const block_exchange *exchange,
                                    const shoal_block_layout *layout, uint32_t rank)
{
    return shoal_block_slice(shoal_layout_get_block(layout, rank), exchange->done_count,
                             exchange->chunk_count);
}

static inline const char *get_input(const block_exchange *exchange, shoal_block chunk)
{
    return exchange->collective->in + chunk.first * exchange->collective->element_bytes;
}

static inline void write_chunk(const block_exchange *exchange, uint32_t reader)
{
    shoal_shm_transport *shm = exchange->shm;
    const shoal_collective *collective = exchange->collective;
    shoal_block chunk = get_chunk(exchange, &collective->sent, reader);
    if (chunk.count == 0 || reader == shm->rank) {
        return;
    }
    char *buffer =
        get_shared_buffer(exchange, shm->rank, reader, shm->round + 1, collective->signature.count);
    /* In a symmetric exchange, this member read the same buffer in the previous round. */
    bool is_cached =
        collective->root == SHOAL_NO_RANK && (exchange->is_per_reader || shm->size == 2);
    if (is_cached) {
        shoal_copy(buffer, get_input(exchange, chunk), chunk.count * collective->element_bytes);
    } else {
        shoal_adaptive_copy(&shm->copier, buffer, get_input(exchange, chunk),
                            chunk.count * collective->element_bytes);
    }
}

static inline void write_chunks(const block_exchange *exchange)
{
    uint32_t only_rank = exchange->collective->sent.only_rank;
    if (!exchange->is_per_reader) {
        /* All readers share one chunk, so write it once, for any rank other than this one. */
        write_chunk(exchange, only_rank != SHOAL_NO_RANK ? only_rank : exchange->shm->rank == 0);
        return;
    }
    for (uint32_t reader = 0; reader < exchange->shm->size; reader++) {
        write_chunk(exchange, reader);
    }
}

static inline const char *get_chunk_from(const block_exchange *exchange, uint32_t writer)
{
    const shoal_shm_transport *shm = exchange->shm;
    if (writer == shm->rank) {
        return get_input(exchange, get_chunk(exchange, &exchange->collective->sent, writer));
    }
    return get_shared_buffer(exchange, writer, shm->rank, shm->round,
                             shoal_shm_get_slot(shm, writer, shm->round)->signature.count);
}

static inline void reduce_chunks(const block_exchange *exchange)
{
    shoal_shm_transport *shm = exchange->shm;
    shoal_collective *collective = exchange->collective;
    shoal_block chunk = get_chunk(exchange, &collective->received, 0);
    if (chunk.count == 0) {
        return;
    }
    for (uint32_t writer = 0; writer < shm->size; writer++) {
        shm->inputs[writer] = get_chunk_from(exchange, writer);
    }
    char *out = collective->out + chunk.first * collective->element_bytes;
    shoal_reduction_apply(
        &collective->reduction,
        &(shoal_reduce_args){out, nullptr, shm->inputs, shm->size, shm->size, chunk.count});
}

static void copy_chunks(const block_exchange *exchange)
{
    const shoal_collective *collective = exchange->collective;
    size_t block_count = collective->received.per_rank ? exchange->shm->size : 1;
    bool is_non_temporal =
        block_count * collective->summary.first.count * collective->element_bytes >=
        NON_TEMPORAL_BYTES_MIN;

    for (uint32_t writer = 0; writer < exchange->shm->size; writer++) {
        shoal_block chunk = get_chunk(exchange, &collective->received, writer);
        if (chunk.count == 0) {
            continue;
        }
        char *out = collective->out + chunk.first * collective->element_bytes;
        const char *in = get_chunk_from(exchange, writer);
        if (out != in && is_non_temporal) {
            shoal_copy_streaming(out, in, chunk.count * collective->element_bytes);
        } else if (out != in) {
            shoal_copy(out, in, chunk.count * collective->element_bytes);
        }
    }
}

static size_t choose_chunk_count(const block_exchange *exchange)
{
    const shoal_collective *collective = exchange->collective;
    size_t count = collective->signature.count;
    size_t chunk_bytes = exchange->shm->chunk_bytes;
    /* All members must choose the same length, and with blocks their counts may differ. */
    if (shoal_kind_has_blocks(collective->kind)) {
        return chunk_bytes / collective->element_bytes;
    }
    return count * collective->element_bytes <= chunk_bytes
               ? count
               : get_even_chunk_count(count, chunk_bytes / collective->element_bytes);
}

static shoal_code run_block_exchange(shoal_shm_transport *shm, shoal_collective *collective,
                                     shoal_error *error)
{
    shoal_call_kind kind = collective->kind;
    block_exchange exchange = {
        shm, collective,
        kind == SHOAL_REDUCE_SCATTER || kind == SHOAL_SCATTER || kind == SHOAL_ALLTOALL, 0, 0};
    exchange.chunk_count = choose_chunk_count(&exchange);

    for (;; exchange.done_count += exchange.chunk_count) {
        write_chunks(&exchange);
        SHOAL_TRY(shoal_shm_run_round(shm, &collective->signature, error));
        if (exchange.done_count == 0 && !summarize_round(shm, collective)) {
            return complete_collective(shm, shoal_shm_can_commit(shm));
        }

        size_t end = exchange.done_count + exchange.chunk_count;
        bool is_last = end >= collective->summary.first.count;
        bool can_commit = is_last && shoal_shm_can_commit(shm);
        if (!can_commit) {
            shoal_input_backup_save_prefix(collective->backup, end * collective->element_bytes);
        }
        if (collective->reduces) {
            reduce_chunks(&exchange);
        } else {
            copy_chunks(&exchange);
        }
        if (is_last) {
            return complete_collective(shm, can_commit);
        }
    }
}

/* ---- Sharded reduction, for a large allreduce or reduce ----
 *
 * The buffer is divided into stripes, and each stripe into one shard per member. Inputs reach the
 * owner of their shard through pair buffers. The owner reduces them into its broadcast buffer,
 * which is published in the same round as the inputs of the next stripe, so each stripe costs one
 * round. */

typedef struct sharded_reduction {
    shoal_shm_transport *shm;
    shoal_collective *collective;
    size_t shard_count; /* Elements per shard. */
} sharded_reduction;

/* Returns the shard of `owner` in `stripe`, as a range of bytes in the caller's buffers. */
static shoal_block get_shard(const sharded_reduction *sharded, size_t stripe, uint32_t owner)
{
    size_t element_bytes = sharded->collective->element_bytes;
    size_t shard_bytes = sharded->shard_count * element_bytes;
    shoal_block all = {0, sharded->collective->signature.count * element_bytes};
    return shoal_block_slice(all, (stripe * sharded->shm->size + owner) * shard_bytes, shard_bytes);
}

static void write_shards(const sharded_reduction *sharded, size_t stripe)
{
    const shoal_shm_transport *shm = sharded->shm;
    for (uint32_t owner = 0; owner < shm->size; owner++) {
        shoal_block shard = get_shard(sharded, stripe, owner);
        if (owner != shm->rank) {
            shoal_copy(shoal_shm_get_pair_buffer(shm, shm->rank, owner, shm->round + 1),
                       sharded->collective->in + shard.first, shard.count);
        }
    }
}

static void reduce_own_shard(const sharded_reduction *sharded, size_t stripe)
{
    shoal_shm_transport *shm = sharded->shm;
    shoal_collective *collective = sharded->collective;
    shoal_block shard = get_shard(sharded, stripe, shm->rank);
    for (uint32_t writer = 0; writer < shm->size; writer++) {
        shm->inputs[writer] = shoal_shm_get_pair_buffer(shm, writer, shm->rank, shm->round);
    }
    shm->inputs[shm->rank] = collective->in + shard.first;

    char *broadcast_buffer = shoal_shm_get_broadcast_buffer(shm, shm->rank, shm->round + 1);
    char *out = collective->received.count > 0 ? collective->out + shard.first : nullptr;
    shoal_reduce_args arguments = {.out = broadcast_buffer,
                                   .second_output = out,
                                   .inputs = shm->inputs,
                                   .input_count = shm->size,
                                   .divisor = shm->size,
                                   .count = shard.count / collective->element_bytes};
    if (shm->size == 2 || out == nullptr) {
        shoal_reduction_apply(&collective->reduction, &arguments);
        return;
    }
    arguments.out = out;
    arguments.second_output = nullptr;
    shoal_reduction_apply(&collective->reduction, &arguments);
    shoal_adaptive_copy(&shm->copier, broadcast_buffer, out, shard.count);
}

static void copy_shards(const sharded_reduction *sharded, size_t stripe)
{
    const shoal_shm_transport *shm = sharded->shm;
    for (uint32_t owner = 0; owner < shm->size && sharded->collective->received.count > 0;
         owner++) {
        shoal_block shard = get_shard(sharded, stripe, owner);
        if (owner != shm->rank) {
            shoal_copy(sharded->collective->out + shard.first,
                       shoal_shm_get_broadcast_buffer(shm, owner, shm->round), shard.count);
        }
    }
}

static shoal_code run_sharded_reduction(shoal_shm_transport *shm, shoal_collective *collective,
                                        shoal_error *error)
{
    size_t count = collective->signature.count;
    size_t max_count = shoal_min(shm->chunk_bytes, SHARD_BYTES_MAX) / collective->element_bytes;
    sharded_reduction sharded = {
        shm, collective, get_even_chunk_count(shoal_divide_up(count, shm->size), max_count)};
    size_t stripe_count = shoal_divide_up(count, sharded.shard_count * shm->size);

    for (size_t stripe = 0;; stripe++) {
        write_shards(&sharded, stripe);
        SHOAL_TRY(shoal_shm_run_round(shm, &collective->signature, error));
        if (stripe == 0 && !summarize_round(shm, collective)) {
            return complete_collective(shm, shoal_shm_can_commit(shm));
        }
        if (stripe > 0) {
            copy_shards(&sharded, stripe - 1);
        }
        if (stripe == stripe_count) {
            return complete_collective(shm, shoal_shm_can_commit(shm));
        }
        shoal_input_backup_save_prefix(collective->backup,
                                       get_shard(&sharded, stripe + 1, 0).first);
        reduce_own_shard(&sharded, stripe);
    }
}

static bool should_shard(const shoal_shm_transport *shm, const shoal_collective *collective)
{
    size_t bytes = collective->signature.count * collective->element_bytes;
    if (collective->kind == SHOAL_ALLREDUCE && shm->size == 2) {
        return bytes > PAIR_SHARDED_BYTES_MIN;
    }
    return (collective->kind == SHOAL_ALLREDUCE ||
            (collective->kind == SHOAL_REDUCE && shm->size > 4)) &&
           bytes >= SHARDED_BYTES_MIN / shm->size;
}

shoal_code shoal_shm_run_collective(void *state, shoal_collective *collective, shoal_error *error)
{
    shoal_shm_transport *shm = state;
    return should_shard(shm, collective) ? run_sharded_reduction(shm, collective, error)
                                         : run_block_exchange(shm, collective, error);
}
