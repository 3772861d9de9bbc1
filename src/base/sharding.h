/* How variables and embedding tables are distributed over the shards of a cluster. Clients create
 * them by these rules, and servers restore them by the same.
 *
 * A small variable is stored whole on its home shard. A large one is split into one range of rows
 * for each shard, its parts, which are in SHOAL_PARTS_CONTAINER. Its name in the default container
 * then holds a marker on every shard: an empty tensor whose shape describes the split. */
#ifndef SHOAL_BASE_SHARDING_H
#define SHOAL_BASE_SHARDING_H

#include <shoal/types.h>

#include "base/macros.h"
#include "base/shape.h"

constexpr uint32_t SHOAL_SHARD_COUNT_MAX = 1024;

/* A variable is split if each part has at least this size. */
constexpr size_t SHOAL_PART_BYTES_MIN = 256 * SHOAL_KIB;

#define SHOAL_PARTS_CONTAINER "shoal-parts"

/* Holds the initial value of each Adagrad accumulator, as a float64 scalar of the same name. */
#define SHOAL_INITIAL_VALUES_CONTAINER "shoal-initial-values"

typedef struct shoal_shard_position {
    uint32_t index;
    uint32_t count;
} shoal_shard_position;

/* The optimizer state of a variable or a table. */
typedef enum shoal_optimizer_slot {
    SHOAL_SLOT_ACCUMULATOR,
    SHOAL_SLOT_FIRST_MOMENT,
    SHOAL_SLOT_SECOND_MOMENT,
    SHOAL_SLOT_STEP_COUNT, /* A scalar, of which each part of the variable has a copy. */
    SHOAL_SLOT_END,
} shoal_optimizer_slot;

/* A slot's variable is named "NAME/SUFFIX". */
extern const char *const shoal_slot_suffixes[SHOAL_SLOT_END];

/* Returns the slot that `name` denotes, or SHOAL_SLOT_END. Sets `*owner_bytes` to the length of the
 * name without the slot's suffix. */
shoal_optimizer_slot shoal_parse_slot_name(const char *name, size_t *owner_bytes);

/* A slot has the home shard of its variable. */
uint32_t shoal_get_home_shard(const char *name, uint32_t shard_count);

/* `shape` must be valid. */
bool shoal_should_split(shoal_dtype dtype, const shoal_shape *shape, uint32_t shard_count);

/* Returns the first row of part `index`, or `row_count` if `index` equals `shard_count`. */
static inline int64_t shoal_get_first_row(int64_t row_count, uint32_t index, uint32_t shard_count)
{
    int64_t remainder = row_count % shard_count;
    return row_count / shard_count * index + (index < remainder ? index : remainder);
}

/* Returns the shape of a part of a variable with `shape`. */
shoal_shape shoal_get_part_shape(const shoal_shape *shape, shoal_shard_position position);

/* The finalizer of SplitMix64: a bijection in which each output bit depends on all input bits. */
static inline uint64_t shoal_mix_bits(uint64_t bits)
{
    bits = (bits ^ bits >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94D049BB133111EB);
    return bits ^ bits >> 31;
}

/* Each shard owns a range of hashes, so the keys of one shard belong to few shards of a cluster of
 * another size. */
static inline uint32_t shoal_get_key_shard(int64_t key, uint32_t shard_count)
{
    return (uint32_t)((shoal_mix_bits((uint64_t)key) >> 32) * shard_count >> 32);
}

shoal_shape shoal_format_marker(int64_t row_count, shoal_shard_position position);

/* Returns false unless `shape` is that of a marker. */
bool shoal_parse_marker(const shoal_shape *shape, int64_t *row_count,
                        shoal_shard_position *position);

/* A claim is the empty tensor that a variable holds while a client creates it. Its shape is [0, N],
 * where SHOAL_CLAIM_DIM_MIN <= N < 2 * SHOAL_CLAIM_DIM_MIN. */
constexpr int64_t SHOAL_CLAIM_DIM_MIN = (int64_t)1 << 56;

bool shoal_is_claim(const shoal_shape *shape);

#endif
