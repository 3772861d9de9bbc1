/* One copy of a shard as the commit path sees it: the registered resources, and the records that
 * have not been passed to the backups yet. Writers use commit.h, and the replica this header.
 *
 * A log records while its copy is the primary. Otherwise it applies another log's records, and
 * holds a reference to each resource until that log drops it. Resource locks are taken before the
 * log's mutex. */
#ifndef SHOAL_SERVER_COMMIT_LOG_H
#define SHOAL_SERVER_COMMIT_LOG_H

#include <pthread.h>

#include "server/commit/commit.h"
#include "server/commit/record.h"

struct shoal_commit_log {
    /* Called on any thread, with the mutex held, when a record is added to none that were pending.
     */
    void (*on_pending)(shoal_commit_log *log);
    /* Runs `create` of the resource kind `kind`. `owner` may be nullptr. */
    shoal_code (*create_resource)(void *engine, uint32_t kind, shoal_replicable *owner,
                                  const shoal_tensor *definition, shoal_replicable **out,
                                  shoal_error *error);
    void *engine;

    pthread_mutex_t mutex;
    atomic_bool is_recording;
    atomic_uint_fast64_t position; /* Of the last record. */
    shoal_log_record *pending_head, *pending_tail;
    bool is_notified;            /* `on_pending` has run since the last shoal_commit_log_take. */
    shoal_replicable *resources; /* By id, and in the order of their ids. */
    uint64_t last_id;
    bool has_lost_resource; /* One could not be registered, so no copy can be complete. */
};

/* The caller then sets the callbacks. The log does not record. */
void shoal_commit_log_init(shoal_commit_log *log);

/* Stops recording, and releases the log's records and references. Resources may still unregister.
 */
void shoal_commit_log_close(shoal_commit_log *log);

/* The next record has the position after `position`. */
void shoal_commit_log_start_recording(shoal_commit_log *log, uint64_t position);

/* No commit may be in progress. */
void shoal_commit_log_stop_recording(shoal_commit_log *log);

/* Takes ownership of `record`, and returns its position. If it is nullptr, because an allocation
 * failed, the position is left without a record, so no backup can get past it. */
uint64_t shoal_commit_log_append(shoal_commit_log *log, shoal_log_record *record);

/* Returns the list of the records appended since the last call, which the caller releases. Sets
 * `*position` to the log's. */
shoal_log_record *shoal_commit_log_take(shoal_commit_log *log, uint64_t *position);

/* A copy of all resources into the log, in pieces, while writes continue. */
typedef struct shoal_log_copy {
    uint64_t *ids; /* The resources that existed at the start. nullptr after the end. */
    size_t id_count;
    size_t index;
    uint64_t cursor;
} shoal_log_copy;

/* Appends a record that creates every resource, and returns its position. */
uint64_t shoal_commit_log_begin_copy(shoal_commit_log *log, shoal_log_copy *copy);

/* Appends the next piece, or the record with SHOAL_RECORD_COPY_END. Requires `copy->ids`. */
void shoal_commit_log_continue_copy(shoal_commit_log *log, shoal_log_copy *copy);

void shoal_log_copy_clear(shoal_log_copy *copy);

/* Applies a record of the primary's log. After a failure the copy is inconsistent. */
[[nodiscard]] shoal_code shoal_commit_log_apply(shoal_commit_log *log,
                                                const shoal_log_record *record, shoal_error *error);

/* ---- Shared by log.c and apply.c ---- */

/* Returns a new reference to the resource `id`, or nullptr. */
shoal_replicable *shoal_commit_log_find(shoal_commit_log *log, uint64_t id);

/* Registers a resource that the primary created, and takes ownership of the reference to it. */
[[nodiscard]] bool shoal_commit_log_adopt(shoal_commit_log *log, shoal_replicable *resource,
                                          const shoal_record_entry *entry,
                                          shoal_tensor *definition);

#endif
