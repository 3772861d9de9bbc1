#include "server/kernels/random_positions.h"

#include <string.h>

#include "base/error.h"
#include "base/hash_table.h"

typedef struct key_prefix {
    const shoal_kernel_def *def;
    int64_t seed, seed2;
    int64_t dtype;
} key_prefix;

typedef struct shoal_random_position {
    UT_hash_handle hh;
    atomic_uint_fast64_t used_blocks;
    size_t key_bytes;
    char key[]; /* A key_prefix, then the node's name. */
} shoal_random_position;

static void free_entry(shoal_random_position *entry)
{
    shoal_pool_free(entry, sizeof *entry + entry->key_bytes);
}

void shoal_random_positions_init(shoal_random_positions *positions)
{
    pthread_mutex_init(&positions->mutex, nullptr);
    positions->entries = nullptr;
}

void shoal_random_positions_clear(shoal_random_positions *positions)
{
    shoal_random_position *next = positions->entries;
    HASH_CLEAR(hh, positions->entries);
    while (next != nullptr) {
        shoal_random_position *current = next;
        next = current->hh.next;
        free_entry(current);
    }
    pthread_mutex_destroy(&positions->mutex);
}

/* Takes ownership of `candidate`. Returns the entry for its key, or nullptr if out of memory. */
static shoal_random_position *find_or_insert_entry(shoal_random_positions *positions,
                                                   shoal_random_position *candidate)
{
    shoal_random_position *found;
    pthread_mutex_lock(&positions->mutex);
    HASH_FIND(hh, positions->entries, candidate->key, candidate->key_bytes, found);
    if (found == nullptr) {
        HASH_ADD_KEYPTR(hh, positions->entries, candidate->key, candidate->key_bytes, candidate);
        found = HASH_ADD_FAILED(candidate) ? nullptr : candidate;
    }
    pthread_mutex_unlock(&positions->mutex);
    if (found != candidate) {
        free_entry(candidate);
    }
    return found;
}

shoal_code shoal_random_positions_find(shoal_random_positions *positions,
                                       const shoal_kernel *kernel, const char *node_name,
                                       atomic_uint_fast64_t **out, shoal_error *error)
{
    const shoal_attributes *attributes = &kernel->attributes;
    const key_prefix prefix = {kernel->def, attributes->seed, attributes->seed2, attributes->dtype};
    const char *name = node_name != nullptr ? node_name : "";
    size_t key_bytes = sizeof prefix + strlen(name) + 1;
    shoal_random_position *entry = shoal_pool_alloc(sizeof *entry + key_bytes, error);
    if (entry == nullptr) {
        return SHOAL_RESOURCE_EXHAUSTED;
    }
    *entry = (shoal_random_position){.key_bytes = key_bytes};
    stpcpy(mempcpy(entry->key, &prefix, sizeof prefix), name);

    entry = find_or_insert_entry(positions, entry);
    if (entry == nullptr) {
        return shoal_fail_memory(error, "a generator");
    }
    *out = &entry->used_blocks;
    return SHOAL_OK;
}
