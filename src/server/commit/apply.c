/* Applies the primary's records to a backup's resources. */
#include <stdlib.h>

#include "base/error.h"
#include "server/commit/log.h"

constexpr size_t INLINE_TENSORS_MAX = 8;

/* The result is borrowed: the log of a backup retains every resource. */
static shoal_replicable *find_replicable(shoal_commit_log *log, uint64_t id)
{
    shoal_replicable *resource = shoal_commit_log_find(log, id);
    if (resource != nullptr) {
        shoal_object_release(resource->object);
    }
    return resource;
}

static shoal_resource *find_handle_target(void *log, uint64_t id)
{
    const shoal_replicable *resource = find_replicable(log, id);
    return resource != nullptr && resource->ops->has_handles
               ? SHOAL_CONTAINER_OF(resource->object, shoal_resource, object)
               : nullptr;
}

static shoal_code create_resource(shoal_commit_log *log, const shoal_record_entry *entry,
                                  shoal_tensor **tensors, shoal_error *error)
{
    if (entry->tensor_count != 1 || tensors[0]->dtype != SHOAL_UINT8 || entry->resource_id == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a resource's definition is malformed");
    }
    shoal_replicable *resource;
    SHOAL_TRY(log->create_resource(log->engine, entry->type, find_replicable(log, entry->owner_id),
                                   tensors[0], &resource, error));
    return shoal_commit_log_adopt(log, resource, entry, tensors[0])
               ? SHOAL_OK
               : shoal_fail_memory(error, "a resource");
}

/* An entry may follow the removal of its resource, if a request was still using that. */
static shoal_code apply_entry(shoal_commit_log *log, const shoal_record_entry *entry,
                              shoal_tensor **tensors, shoal_error *error)
{
    shoal_replicable *resource = find_replicable(log, entry->resource_id);
    if (resource == nullptr) {
        return entry->verb == SHOAL_ENTRY_CREATE ? create_resource(log, entry, tensors, error)
                                                 : SHOAL_OK;
    }
    if (entry->verb == SHOAL_ENTRY_CHANGE) {
        const shoal_change change = {entry->type, (uint32_t)entry->tensor_count, tensors};
        return resource->ops->apply(resource, &change, error);
    }
    if (entry->verb == SHOAL_ENTRY_DROP) {
        shoal_object_retain(resource->object);
        shoal_replicable_unregister(resource);
        if (resource->ops->drop != nullptr) {
            resource->ops->drop(resource);
        }
        shoal_object_release(resource->object);
    }
    return SHOAL_OK;
}

static shoal_code apply_next_entry(shoal_commit_log *log, shoal_record_reader *reader,
                                   shoal_error *error)
{
    shoal_record_entry entry;
    SHOAL_TRY(shoal_record_read_entry(reader, &entry, error));
    shoal_tensor *inline_tensors[INLINE_TENSORS_MAX] = {};
    shoal_tensor **tensors = entry.tensor_count <= INLINE_TENSORS_MAX
                                 ? inline_tensors
                                 : calloc(entry.tensor_count, sizeof *tensors);
    if (tensors == nullptr) {
        return shoal_fail_memory(error, "a log entry");
    }
    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < entry.tensor_count && code == SHOAL_OK; i++) {
        code = shoal_record_read_tensor(reader, &tensors[i], error);
    }
    if (code == SHOAL_OK) {
        code = apply_entry(log, &entry, tensors, error);
    }
    shoal_tensors_release(tensors, entry.tensor_count);
    if (tensors != inline_tensors) {
        free(tensors);
    }
    return code;
}

shoal_code shoal_commit_log_apply(shoal_commit_log *log, const shoal_log_record *record,
                                  shoal_error *error)
{
    shoal_record_reader reader = {
        .record = record, .find_resource = find_handle_target, .context = log};
    while (!shoal_record_reader_is_done(&reader)) {
        SHOAL_TRY(apply_next_entry(log, &reader, error));
    }
    return SHOAL_OK;
}
