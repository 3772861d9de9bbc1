#include "server/tables/key_index.h"

#include <assert.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/sharding.h"

constexpr size_t BUCKET_SLOT_COUNT = 12;
constexpr size_t SEGMENT_BUCKET_COUNT = 256;

/* Segments fill at the same rate. So that they do not all split at once, their limits are spread
 * over this range of keys. */
constexpr uint32_t SEGMENT_KEYS_MIN = 9 * SEGMENT_BUCKET_COUNT;
constexpr uint32_t SEGMENT_KEYS_MAX = 11 * SEGMENT_BUCKET_COUNT;

/* Suffices for 2^32 keys, unless they were chosen to collide. */
constexpr uint32_t DEPTH_MAX = 24;

/* The number of keys between two stages of shoal_key_index_find_all(). */
constexpr size_t STAGE_DISTANCE = 12;
constexpr size_t PIPELINE_LENGTH = 32;
static_assert(PIPELINE_LENGTH > 2 * STAGE_DISTANCE);

typedef struct bucket {
    uint8_t tags[BUCKET_SLOT_COUNT]; /* 0 for an empty slot. */
    uint32_t overflow_count;         /* Keys that are in a later bucket, as this one was full. */
    uint32_t rows[BUCKET_SLOT_COUNT];
} bucket;
static_assert(sizeof(bucket) == SHOAL_CACHE_LINE_BYTES);

typedef struct key_hash {
    uint32_t bits; /* Selects the segment. */
    uint8_t bucket;
    uint8_t tag;
} key_hash;
static_assert(SEGMENT_BUCKET_COUNT == UINT8_MAX + 1); /* A uint8_t bucket number wraps around. */

/* A slot, or the absence of one if `bucket` is nullptr. */
typedef struct slot_location {
    bucket *bucket;
    unsigned slot;
} slot_location;

static key_hash hash_key(int64_t key)
{
    /* Independent of the hash that selects the shard. */
    uint64_t bits = shoal_mix_bits((uint64_t)key + UINT64_C(0x9E3779B97F4A7C15));
    uint8_t tag = (uint8_t)(bits >> 48);
    return (key_hash){(uint32_t)bits, (uint8_t)(bits >> 32), tag + (tag == 0)};
}

static uint32_t get_segment_number(const shoal_key_index *index, key_hash hash)
{
    return index->directory[hash.bits & ((1U << index->depth) - 1)];
}

static bucket *get_buckets(const shoal_key_index *index, key_hash hash)
{
    return shoal_column_get(&index->buckets, get_segment_number(index, hash));
}

/* Returns a bit for each of the eight bytes of `word` that is zero. */
static unsigned find_zero_bytes(uint64_t word)
{
    constexpr uint64_t low_bits = UINT64_C(0x7F7F7F7F7F7F7F7F);
    uint64_t high_bits = ~(((word & low_bits) + low_bits) | word | low_bits);
    return (unsigned)((high_bits >> 7) * UINT64_C(0x0102040810204080) >> 56);
}

/* Returns a bit for each slot that has `tag`. */
static unsigned match_tag(const bucket *self, uint8_t tag)
{
    uint64_t words[2];
    memcpy(words, self, sizeof words);
    uint64_t pattern = tag * UINT64_C(0x0101010101010101);
    return (find_zero_bytes(words[0] ^ pattern) | find_zero_bytes(words[1] ^ pattern) << 8) &
           ((1U << BUCKET_SLOT_COUNT) - 1);
}

static inline slot_location find_slot(const shoal_key_index *index, int64_t key, key_hash hash)
{
    bucket *buckets = get_buckets(index, hash);
    for (size_t distance = 0; distance < SEGMENT_BUCKET_COUNT; distance++) {
        bucket *current = &buckets[(uint8_t)(hash.bucket + distance)];
        for (unsigned matches = match_tag(current, hash.tag); matches != 0;
             matches &= matches - 1) {
            unsigned slot = (unsigned)__builtin_ctz(matches);
            if (*shoal_column_get_int64(index->keys, current->rows[slot]) == key) {
                return (slot_location){current, slot};
            }
        }
        if (current->overflow_count == 0) {
            break;
        }
    }
    return (slot_location){};
}

static inline uint32_t find_row(const shoal_key_index *index, int64_t key, key_hash hash)
{
    slot_location found = find_slot(index, key, hash);
    return found.bucket != nullptr ? found.bucket->rows[found.slot] : SHOAL_NO_ROW;
}

uint32_t shoal_key_index_find(const shoal_key_index *index, int64_t key)
{
    return index->directory != nullptr ? find_row(index, key, hash_key(key)) : SHOAL_NO_ROW;
}

/* A lookup that is between two stages. */
typedef struct pending_find {
    int64_t key;
    key_hash hash;
    const bucket *buckets;
} pending_find;

static inline pending_find prefetch_bucket(const shoal_key_index *index, int64_t key)
{
    key_hash hash = hash_key(key);
    const bucket *buckets = get_buckets(index, hash);
    __builtin_prefetch(&buckets[hash.bucket]);
    return (pending_find){key, hash, buckets};
}

/* Returns the first row with the key's tag in its probe sequence, or SHOAL_NO_ROW. */
static inline uint32_t prefetch_likely_row(const shoal_key_index *index, const pending_find *find)
{
    for (size_t distance = 0; distance < SEGMENT_BUCKET_COUNT; distance++) {
        const bucket *current = &find->buckets[(uint8_t)(find->hash.bucket + distance)];
        unsigned matches = match_tag(current, find->hash.tag);
        if (matches != 0) {
            uint32_t row = current->rows[__builtin_ctz(matches)];
            __builtin_prefetch(shoal_column_get(index->keys, row));
            return row;
        }
        if (current->overflow_count == 0) {
            break;
        }
    }
    return SHOAL_NO_ROW;
}

/* A software pipeline of three stages: prefetch the bucket, prefetch the key, and compare. */
void shoal_key_index_find_all(const shoal_key_index *index, const void *keys, size_t count,
                              uint32_t *rows)
{
    if (index->directory == nullptr) {
        memset(rows, 0xFF, count * sizeof *rows);
        return;
    }
    pending_find pipeline[PIPELINE_LENGTH] = {};
    for (size_t step = 0; step < count + 2 * STAGE_DISTANCE; step++) {
        if (step < count) {
            pipeline[step % PIPELINE_LENGTH] = prefetch_bucket(index, shoal_load_key(keys, step));
        }
        size_t i = step - STAGE_DISTANCE; /* Wraps around during the first steps. */
        if (i < count) {
            rows[i] = prefetch_likely_row(index, &pipeline[i % PIPELINE_LENGTH]);
        }
        i -= STAGE_DISTANCE;
        if (i < count) {
            const pending_find *find = &pipeline[i % PIPELINE_LENGTH];
            if (rows[i] != SHOAL_NO_ROW &&
                *shoal_column_get_int64(index->keys, rows[i]) != find->key) {
                rows[i] = find_row(index, find->key, find->hash);
            }
            if (rows[i] != SHOAL_NO_ROW) {
                shoal_column_prefetch(index->keys, rows[i]);
            }
        }
    }
}

/* The key's segment must have a free slot. */
static void add_entry(shoal_key_index *index, key_hash hash, uint32_t row)
{
    bucket *buckets = get_buckets(index, hash);
    index->segments[get_segment_number(index, hash)].key_count++;
    for (uint8_t number = hash.bucket;; number++) {
        bucket *current = &buckets[number];
        unsigned free_slots = match_tag(current, 0);
        if (free_slots != 0) {
            current->tags[__builtin_ctz(free_slots)] = hash.tag;
            current->rows[__builtin_ctz(free_slots)] = row;
            return;
        }
        current->overflow_count++;
    }
}

static void prefetch_keys(const shoal_key_index *index, const bucket *source)
{
    for (size_t slot = 0; slot < BUCKET_SLOT_COUNT; slot++) {
        if (source->tags[slot] != 0) {
            __builtin_prefetch(shoal_column_get_int64(index->keys, source->rows[slot]));
        }
    }
}

/* Appends an empty segment, and makes room for a directory of `depth`. */
static shoal_code add_segment(shoal_key_index *index, uint32_t depth, shoal_error *error)
{
    if (depth > DEPTH_MAX) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "too many keys share %u bits of their hash", DEPTH_MAX);
    }
    if (index->buckets.cell_bytes == 0) {
        index->buckets = shoal_column_create(SEGMENT_BUCKET_COUNT * sizeof(bucket));
    }
    SHOAL_TRY(shoal_column_reserve(&index->buckets, index->segment_count + 1, error));
    if (!SHOAL_ARRAY_RESERVE(index->segments, index->segment_capacity, index->segment_count + 1) ||
        !SHOAL_ARRAY_RESERVE(index->directory, index->directory_capacity, (size_t)1 << depth)) {
        return shoal_fail_memory(error, "the index of an embedding table");
    }
    memset(shoal_column_get(&index->buckets, index->segment_count), 0, index->buckets.cell_bytes);
    index->segments[index->segment_count++] = (shoal_key_segment){.depth = depth};
    return SHOAL_OK;
}

/* Splits the segment of `hash` by the next bit of its keys' hashes. */
static shoal_code split_segment(shoal_key_index *index, key_hash hash, shoal_error *error)
{
    uint32_t number = get_segment_number(index, hash);
    uint32_t depth = index->segments[number].depth;
    SHOAL_TRY(add_segment(index, depth + 1, error));
    size_t bit = (size_t)1 << depth;
    if (depth == index->depth) {
        memcpy(index->directory + bit, index->directory, bit * sizeof *index->directory);
        index->depth++;
    }
    for (size_t entry = (hash.bits & (bit - 1)) | bit; entry < (size_t)1 << index->depth;
         entry += 2 * bit) {
        index->directory[entry] = (uint32_t)index->segment_count - 1;
    }

    bucket previous[SEGMENT_BUCKET_COUNT];
    memcpy(previous, shoal_column_get(&index->buckets, number), sizeof previous);
    memset(shoal_column_get(&index->buckets, number), 0, sizeof previous);
    index->segments[number] = (shoal_key_segment){.depth = depth + 1};
    for (size_t i = 0; i < SEGMENT_BUCKET_COUNT; i++) {
        prefetch_keys(index, &previous[(uint8_t)(i + 2)]);
        for (size_t slot = 0; slot < BUCKET_SLOT_COUNT; slot++) {
            if (previous[i].tags[slot] != 0) {
                uint32_t row = previous[i].rows[slot];
                add_entry(index, hash_key(*shoal_column_get_int64(index->keys, row)), row);
            }
        }
    }
    return SHOAL_OK;
}

static bool is_segment_full(const shoal_key_index *index, key_hash hash)
{
    uint32_t number = get_segment_number(index, hash);
    return index->segments[number].key_count >=
           SEGMENT_KEYS_MIN + shoal_mix_bits(number) % (SEGMENT_KEYS_MAX - SEGMENT_KEYS_MIN);
}

shoal_code shoal_key_index_insert(shoal_key_index *index, int64_t key, uint32_t row,
                                  shoal_error *error)
{
    key_hash hash = hash_key(key);
    if (index->directory == nullptr) {
        SHOAL_TRY(add_segment(index, 0, error));
    }
    while (is_segment_full(index, hash)) {
        SHOAL_TRY(split_segment(index, hash, error));
    }
    add_entry(index, hash, row);
    return SHOAL_OK;
}

void shoal_key_index_remove(shoal_key_index *index, int64_t key)
{
    key_hash hash = hash_key(key);
    slot_location found = find_slot(index, key, hash);
    assert(found.bucket != nullptr);
    found.bucket->tags[found.slot] = 0;
    index->segments[get_segment_number(index, hash)].key_count--;
    bucket *buckets = get_buckets(index, hash);
    for (uint8_t number = hash.bucket; &buckets[number] != found.bucket; number++) {
        buckets[number].overflow_count--;
    }
}

void shoal_key_index_move(shoal_key_index *index, int64_t key, uint32_t new_row)
{
    slot_location found = find_slot(index, key, hash_key(key));
    assert(found.bucket != nullptr);
    found.bucket->rows[found.slot] = new_row;
}

void shoal_key_index_clear(shoal_key_index *index)
{
    shoal_column_clear(&index->buckets);
    free(index->segments);
    free(index->directory);
}
