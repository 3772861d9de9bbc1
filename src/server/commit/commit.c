#include "server/commit/commit.h"

#include <string.h>

#include <protobuf-c/protobuf-c.h>

#include "base/error.h"
#include "server/commit/log.h"
#include "server/commit/op_history.h"

static bool begin_record(shoal_commit *commit, const shoal_replicable *resource,
                         const shoal_commit_origin *origin, uint32_t flags)
{
    if (!shoal_replicable_is_recorded(resource)) {
        return false;
    }
    *commit =
        (shoal_commit){.log = resource->log, .origin = origin, .record = shoal_record_new(flags)};
    return true;
}

bool shoal_replicable_is_recorded(const shoal_replicable *resource)
{
    return resource->log != nullptr && resource->log->is_recording;
}

bool shoal_commit_begin(shoal_commit *commit, const shoal_replicable *resource,
                        const shoal_commit_origin *origin)
{
    return begin_record(commit, resource, origin, 0);
}

bool shoal_commit_begin_copy(shoal_commit *commit, const shoal_replicable *resource)
{
    return begin_record(commit, resource, nullptr, SHOAL_RECORD_COPY);
}

void shoal_commit_add(shoal_commit *commit, shoal_replicable *resource, uint32_t type,
                      shoal_tensor *const *tensors, size_t tensor_count)
{
    const shoal_record_entry entry = {.resource_id = resource->id,
                                      .verb = SHOAL_ENTRY_CHANGE,
                                      .type = type,
                                      .tensor_count = tensor_count};
    if (commit->record != nullptr && !shoal_record_add_entry(commit->record, &entry, tensors)) {
        shoal_record_release(commit->record);
        commit->record = nullptr;
    }
    for (size_t i = 0; i < tensor_count; i++) {
        shoal_tensor_release(tensors[i]);
    }
}

void shoal_commit_save_results(shoal_commit *commit, shoal_tensor *const *outputs,
                               size_t output_count)
{
    commit->results = outputs;
    commit->result_count = output_count;
}

void shoal_commit_end(shoal_commit *commit)
{
    if (commit->origin != nullptr && commit->origin->history != nullptr) {
        shoal_op_history_end_commit(commit);
    } else {
        shoal_commit_log_append(commit->log, commit->record);
    }
}

shoal_tensor *shoal_commit_copy_bytes(const void *data, size_t size_bytes)
{
    shoal_tensor *tensor;
    if (shoal_tensor_new(SHOAL_UINT8, SHOAL_VECTOR(size_bytes), &tensor, nullptr) != SHOAL_OK) {
        return nullptr;
    }
    if (size_bytes > 0) {
        memcpy(tensor->data, data, size_bytes);
    }
    return tensor;
}

shoal_tensor *shoal_commit_pack_message(const ProtobufCMessage *message)
{
    size_t size_bytes = protobuf_c_message_get_packed_size(message);
    shoal_tensor *tensor;
    if (shoal_tensor_new(SHOAL_UINT8, SHOAL_VECTOR(size_bytes), &tensor, nullptr) != SHOAL_OK) {
        return nullptr;
    }
    protobuf_c_message_pack(message, tensor->data);
    return tensor;
}

void shoal_replicable_register_message(shoal_replicable *resource,
                                       const ProtobufCMessage *definition)
{
    if (shoal_replicable_is_recorded(resource)) {
        shoal_tensor *packed = shoal_commit_pack_message(definition);
        shoal_replicable_register(resource, nullptr, packed != nullptr ? packed->data : nullptr,
                                  packed != nullptr ? packed->count : 0);
        shoal_tensor_release(packed);
    }
}

shoal_code shoal_change_read_header(const shoal_change *change, void *header, size_t size_bytes,
                                    shoal_error *error)
{
    if (change->tensor_count == 0 || change->tensors[0]->dtype != SHOAL_UINT8 ||
        change->tensors[0]->count != size_bytes) {
        return shoal_change_fail_malformed(change, error);
    }
    memcpy(header, change->tensors[0]->data, size_bytes);
    return SHOAL_OK;
}
