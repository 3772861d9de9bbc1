#include "server/kernels/seeded_ops.h"

#include <stdio.h>
#include <string.h>

#include "server/commit/context_changes.h"
#include "server/kernels/kernel_util.h"

/* Zero-padded. `names` is truncated, which at worst makes an unused op fail too. */
typedef struct op_key {
    int64_t seeds[2];
    char names[176];
} op_key;

typedef struct shoal_seeded_op {
    UT_hash_handle hh;
    op_key key;
    bool is_lost;
} shoal_seeded_op;

void shoal_seeded_ops_init(shoal_seeded_ops *ops, shoal_replicable *context)
{
    *ops = (shoal_seeded_ops){.context = context};
    pthread_mutex_init(&ops->mutex, nullptr);
}

void shoal_seeded_ops_clear(shoal_seeded_ops *ops)
{
    shoal_seeded_op *entry = ops->entries;
    HASH_CLEAR(hh, ops->entries);
    for (shoal_seeded_op *next; entry != nullptr; entry = next) {
        next = entry->hh.next;
        shoal_pool_free(entry, sizeof *entry);
    }
    pthread_mutex_destroy(&ops->mutex);
}

static void add_key(shoal_commit *commit, const shoal_seeded_ops *ops, const op_key *key)
{
    shoal_commit_add(commit, ops->context, SHOAL_CHANGE_SEEDED_OP,
                     SHOAL_TENSORS(shoal_commit_copy_bytes(key, sizeof *key)));
}

/* The caller holds the mutex. Returns nullptr if out of memory. */
static shoal_seeded_op *find_or_insert(shoal_seeded_ops *ops, const op_key *key)
{
    shoal_seeded_op *entry;
    HASH_FIND(hh, ops->entries, key, sizeof *key, entry);
    if (entry != nullptr || (entry = shoal_pool_alloc(sizeof *entry, nullptr)) == nullptr) {
        return entry;
    }
    *entry = (shoal_seeded_op){.key = *key};
    HASH_ADD(hh, ops->entries, key, sizeof *key, entry);
    if (HASH_ADD_FAILED(entry)) {
        shoal_pool_free(entry, sizeof *entry);
        return nullptr;
    }
    shoal_commit commit;
    if (shoal_commit_begin(&commit, ops->context, nullptr)) {
        add_key(&commit, ops, key);
        shoal_commit_end(&commit);
    }
    return entry;
}

static int64_t get_seed(const shoal_kernel_node *node, const char *name)
{
    const Shoal__Tf__AttrValue *value = SHOAL_ATTRIBUTE(node, name, I);
    return value != nullptr ? value->i : 0;
}

shoal_code shoal_seeded_ops_claim(shoal_seeded_ops *ops, const shoal_kernel_node *node,
                                  shoal_error *error)
{
    if (ops == nullptr || !shoal_replicable_is_recorded(ops->context)) {
        return SHOAL_OK;
    }
    op_key key = {.seeds = {get_seed(node, "seed"), get_seed(node, "seed2")}};
    snprintf(key.names, sizeof key.names, "%s %s", node->op,
             node->name != nullptr ? node->name : "");
    pthread_mutex_lock(&ops->mutex);
    const shoal_seeded_op *entry = find_or_insert(ops, &key);
    bool is_lost = entry != nullptr && entry->is_lost;
    pthread_mutex_unlock(&ops->mutex);
    if (is_lost) {
        return shoal_fail(error, SHOAL_DATA_LOSS,
                          "the position of this seeded op in its random sequence was lost in a "
                          "failover: use a stateless op or a tf.random.Generator");
    }
    return entry != nullptr ? SHOAL_OK : shoal_fail_memory(error, "a generator");
}

void shoal_seeded_ops_copy(shoal_seeded_ops *ops)
{
    shoal_commit commit;
    pthread_mutex_lock(&ops->mutex);
    if (ops->entries != nullptr && shoal_commit_begin_copy(&commit, ops->context)) {
        for (const shoal_seeded_op *entry = ops->entries; entry != nullptr;
             entry = entry->hh.next) {
            add_key(&commit, ops, &entry->key);
        }
        shoal_commit_end(&commit);
    }
    pthread_mutex_unlock(&ops->mutex);
}

shoal_code shoal_seeded_ops_apply(shoal_seeded_ops *ops, const shoal_change *change,
                                  shoal_error *error)
{
    op_key key;
    SHOAL_TRY(shoal_change_read_header(change, &key, sizeof key, error));
    pthread_mutex_lock(&ops->mutex);
    shoal_seeded_op *entry = find_or_insert(ops, &key);
    if (entry != nullptr) {
        entry->is_lost = true;
    }
    pthread_mutex_unlock(&ops->mutex);
    return entry != nullptr ? SHOAL_OK : shoal_fail_memory(error, "a generator");
}
