#include "server/commit/log.h"

#include <stdlib.h>

#include "base/clock.h"

void shoal_commit_log_init(shoal_commit_log *log)
{
    *log = (shoal_commit_log){};
    pthread_mutex_init(&log->mutex, nullptr);
}

/* ---- Records ---- */

static uint64_t append_locked(shoal_commit_log *log, shoal_log_record *record)
{
    if (!log->is_recording) {
        shoal_record_release(record);
        return log->position;
    }
    uint64_t position = ++log->position;
    if (record != nullptr) {
        shoal_record_finish_body(record);
        record->position = position;
        record->created_ms = shoal_now_ms();
        *(log->pending_head != nullptr ? &log->pending_tail->next : &log->pending_head) = record;
        log->pending_tail = record;
    }
    if (!log->is_notified) {
        log->is_notified = true;
        log->on_pending(log);
    }
    return position;
}

uint64_t shoal_commit_log_append(shoal_commit_log *log, shoal_log_record *record)
{
    pthread_mutex_lock(&log->mutex);
    uint64_t position = append_locked(log, record);
    pthread_mutex_unlock(&log->mutex);
    return position;
}

shoal_log_record *shoal_commit_log_take(shoal_commit_log *log, uint64_t *position)
{
    pthread_mutex_lock(&log->mutex);
    shoal_log_record *records = log->pending_head;
    log->pending_head = nullptr;
    log->is_notified = false;
    *position = log->position;
    pthread_mutex_unlock(&log->mutex);
    return records;
}

/* Returns `record`, or releases it and returns nullptr if the entry cannot be added. */
static shoal_log_record *add_lifecycle_entry(shoal_log_record *record,
                                             const shoal_replicable *resource,
                                             shoal_entry_verb verb)
{
    const shoal_record_entry entry = {.resource_id = resource->id,
                                      .owner_id = resource->owner_id,
                                      .verb = verb,
                                      .type = resource->ops->kind,
                                      .tensor_count = verb == SHOAL_ENTRY_CREATE};
    if (record != nullptr && !shoal_record_add_entry(record, &entry, &resource->definition)) {
        shoal_record_release(record);
        return nullptr;
    }
    return record;
}

/* ---- Resources ---- */

void shoal_replicable_init(shoal_replicable *resource, const shoal_replicable_ops *ops,
                           shoal_object *object, shoal_commit_log *log)
{
    *resource = (shoal_replicable){.ops = ops, .object = object, .log = log};
}

/* The caller holds the mutex. Takes ownership of `definition`, which may be nullptr. */
static bool insert_resource(shoal_commit_log *log, shoal_replicable *resource, uint64_t id,
                            uint64_t owner_id, shoal_tensor *definition)
{
    resource->key = id;
    HASH_ADD(hh, log->resources, key, sizeof resource->key, resource);
    if (HASH_ADD_FAILED(resource)) {
        shoal_tensor_release(definition);
        log->has_lost_resource = true;
        return false;
    }
    resource->id = id;
    resource->owner_id = owner_id;
    resource->definition = definition;
    log->last_id = shoal_max(log->last_id, id);
    if (resource->ops->has_handles) {
        SHOAL_CONTAINER_OF(resource->object, shoal_resource, object)->replicated_id = id;
    }
    return true;
}

void shoal_replicable_register(shoal_replicable *resource, const shoal_replicable *owner,
                               const void *definition, size_t size_bytes)
{
    shoal_commit_log *log = resource->log;
    if (log == nullptr || !log->is_recording || resource->id != 0) {
        return;
    }
    shoal_tensor *copy =
        definition != nullptr ? shoal_commit_copy_bytes(definition, size_bytes) : nullptr;
    pthread_mutex_lock(&log->mutex);
    bool is_inserted =
        insert_resource(log, resource, log->last_id + 1, owner != nullptr ? owner->key : 0, copy);
    append_locked(log, add_lifecycle_entry(is_inserted ? shoal_record_new(0) : nullptr, resource,
                                           SHOAL_ENTRY_CREATE));
    pthread_mutex_unlock(&log->mutex);
}

bool shoal_commit_log_adopt(shoal_commit_log *log, shoal_replicable *resource,
                            const shoal_record_entry *entry, shoal_tensor *definition)
{
    pthread_mutex_lock(&log->mutex);
    bool is_inserted = insert_resource(log, resource, entry->resource_id, entry->owner_id,
                                       shoal_tensor_retain(definition));
    resource->is_retained = is_inserted;
    pthread_mutex_unlock(&log->mutex);
    if (!is_inserted) {
        shoal_object_release(resource->object);
    }
    return is_inserted;
}

void shoal_replicable_unregister(shoal_replicable *resource)
{
    shoal_commit_log *log = resource->log;
    if (log == nullptr) {
        return;
    }
    pthread_mutex_lock(&log->mutex);
    if (resource->id != 0) {
        if (log->is_recording) {
            append_locked(log,
                          add_lifecycle_entry(shoal_record_new(0), resource, SHOAL_ENTRY_DROP));
        }
        HASH_DEL(log->resources, resource);
        shoal_tensor_release(shoal_tensor_take(&resource->definition));
        resource->id = 0;
    }
    bool was_retained = resource->is_retained;
    resource->is_retained = false;
    pthread_mutex_unlock(&log->mutex);
    if (was_retained) {
        shoal_object_release(resource->object);
    }
}

/* Fails if the destructor has started, which then waits for the mutex to unregister. */
static bool try_retain(shoal_object *object)
{
    size_t count = atomic_load(&object->reference_count);
    while (count > 0 &&
           !atomic_compare_exchange_weak(&object->reference_count, &count, count + 1)) {
    }
    return count > 0;
}

shoal_replicable *shoal_commit_log_find(shoal_commit_log *log, uint64_t id)
{
    shoal_replicable *resource;
    pthread_mutex_lock(&log->mutex);
    HASH_FIND(hh, log->resources, &id, sizeof id, resource);
    if (resource != nullptr && !try_retain(resource->object)) {
        resource = nullptr;
    }
    pthread_mutex_unlock(&log->mutex);
    return resource;
}

/* ---- Changing roles ---- */

/* Releases outside the mutex, since a destructor unregisters its resource. */
static void release_resources(shoal_commit_log *log)
{
    shoal_replicable *released = nullptr;
    pthread_mutex_lock(&log->mutex);
    for (shoal_replicable *resource = log->resources; resource != nullptr;
         resource = resource->hh.next) {
        if (resource->is_retained) {
            resource->is_retained = false;
            resource->next_released = released;
            released = resource;
        }
    }
    pthread_mutex_unlock(&log->mutex);
    for (shoal_replicable *next; released != nullptr; released = next) {
        next = released->next_released;
        shoal_object_release(released->object);
    }
}

void shoal_commit_log_start_recording(shoal_commit_log *log, uint64_t position)
{
    pthread_mutex_lock(&log->mutex);
    log->position = position;
    log->is_recording = true;
    pthread_mutex_unlock(&log->mutex);
    release_resources(log);
}

void shoal_commit_log_stop_recording(shoal_commit_log *log)
{
    pthread_mutex_lock(&log->mutex);
    log->is_recording = false;
    for (shoal_replicable *resource = log->resources; resource != nullptr;
         resource = resource->hh.next) {
        resource->is_retained = resource->is_retained || try_retain(resource->object);
    }
    pthread_mutex_unlock(&log->mutex);
}

void shoal_commit_log_close(shoal_commit_log *log)
{
    shoal_commit_log_stop_recording(log);
    release_resources(log);
    uint64_t position;
    for (shoal_log_record *record = shoal_commit_log_take(log, &position), *next; record != nullptr;
         record = next) {
        next = record->next;
        shoal_record_release(record);
    }
}

/* ---- Copying ---- */

uint64_t shoal_commit_log_begin_copy(shoal_commit_log *log, shoal_log_copy *copy)
{
    pthread_mutex_lock(&log->mutex);
    *copy = (shoal_log_copy){.ids = calloc(HASH_COUNT(log->resources) + 1, sizeof *copy->ids)};
    shoal_log_record *record = copy->ids != nullptr && !log->has_lost_resource
                                   ? shoal_record_new(SHOAL_RECORD_COPY)
                                   : nullptr;
    for (const shoal_replicable *resource = log->resources;
         resource != nullptr && record != nullptr; resource = resource->hh.next) {
        copy->ids[copy->id_count++] = resource->id;
        record = add_lifecycle_entry(record, resource, SHOAL_ENTRY_CREATE);
    }
    uint64_t position = append_locked(log, record);
    pthread_mutex_unlock(&log->mutex);
    return position;
}

void shoal_commit_log_continue_copy(shoal_commit_log *log, shoal_log_copy *copy)
{
    if (copy->index == copy->id_count) {
        shoal_log_copy_clear(copy);
        shoal_commit_log_append(log, shoal_record_new(SHOAL_RECORD_COPY | SHOAL_RECORD_COPY_END));
        return;
    }
    shoal_replicable *resource = shoal_commit_log_find(log, copy->ids[copy->index]);
    if (resource == nullptr || !resource->ops->copy_piece(resource, &copy->cursor)) {
        copy->index++;
        copy->cursor = 0;
    }
    if (resource != nullptr) {
        shoal_object_release(resource->object);
    }
}

void shoal_log_copy_clear(shoal_log_copy *copy)
{
    free(copy->ids);
    *copy = (shoal_log_copy){};
}
