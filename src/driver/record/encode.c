#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/varint.h"
#include "driver/job/job_state.h"
#include "driver/record/fields.h"
#include "driver/record/format.h"
#include "driver/record/record.h"

constexpr size_t ENTRY_HEADER_BYTES_MAX = 3 * SHOAL_VARINT_BYTES_MAX;

typedef struct record_encoder {
    const shoal_job *job;
    shoal_driver_record_buffer *buffer;
    bool has_failed;
} record_encoder;

/* Returns where to write a payload of at most `bytes_max`, or null if allocation fails. */
static uint8_t *reserve_payload(record_encoder *self, size_t bytes_max)
{
    shoal_driver_record_buffer *buffer = self->buffer;
    size_t offset = buffer->size_bytes + ENTRY_HEADER_BYTES_MAX;
    self->has_failed |=
        offset + bytes_max > SHOAL_DRIVER_RECORD_BYTES_MAX ||
        !SHOAL_ARRAY_RESERVE(buffer->data, buffer->capacity_bytes, offset + bytes_max);
    return self->has_failed ? nullptr : buffer->data + offset;
}

/* Appends an entry whose payload was written at the result of reserve_payload. */
static void finish_entry(record_encoder *self, shoal_record_entry_kind kind, size_t reference,
                         size_t length)
{
    shoal_driver_record_buffer *buffer = self->buffer;
    uint8_t *start = buffer->data + buffer->size_bytes;
    uint8_t *payload =
        shoal_varint_write(shoal_varint_write(shoal_varint_write(start, kind), reference), length);
    memmove(payload, start + ENTRY_HEADER_BYTES_MAX, length);
    buffer->size_bytes = (size_t)(payload - buffer->data) + length;
}

static void add_object(record_encoder *self, shoal_record_entry_kind kind, size_t reference,
                       const shoal_record_field *table, const void *object)
{
    uint8_t *payload = reserve_payload(self, shoal_record_fields_get_bytes_max(table));
    if (payload != nullptr) {
        uint8_t *end = shoal_record_fields_write(table, object, payload);
        finish_entry(self, kind, reference, (size_t)(end - payload));
    }
}

static void add_bytes(record_encoder *self, shoal_record_entry_kind kind, size_t reference,
                      const void *bytes, size_t size_bytes)
{
    uint8_t *payload = reserve_payload(self, size_bytes);
    if (payload != nullptr) {
        memcpy(payload, size_bytes > 0 ? bytes : "", size_bytes);
        finish_entry(self, kind, reference, size_bytes);
    }
}

static void add_message(record_encoder *self, shoal_record_entry_kind kind,
                        const ProtobufCMessage *message)
{
    uint8_t *payload = reserve_payload(self, protobuf_c_message_get_packed_size(message));
    if (payload != nullptr) {
        finish_entry(self, kind, 0, protobuf_c_message_pack(message, payload));
    }
}

static size_t get_task_reference(const record_encoder *self, const shoal_task *task)
{
    return task != nullptr ? (size_t)(task - self->job->state.tasks) + 1 : 0;
}

static void add_tasks(record_encoder *self)
{
    const shoal_job_state *state = &self->job->state;
    for (uint32_t i = 0; i < self->job->config.spec.role_count; i++) {
        add_object(self, SHOAL_ENTRY_ROLE, i, shoal_role_fields, &state->roles[i]);
    }
    for (uint32_t i = 0; i < state->task_count; i++) {
        const char *tail = state->tasks[i].attempt.stderr_tail;
        add_object(self, SHOAL_ENTRY_TASK, i + 1, shoal_task_fields, &state->tasks[i]);
        if (tail != nullptr) {
            add_bytes(self, SHOAL_ENTRY_STDERR_TAIL, i + 1, tail, strlen(tail));
        }
    }
}

static void add_agents(record_encoder *self)
{
    const shoal_job_state *state = &self->job->state;
    for (const shoal_agent_record *agent = state->agents; agent != nullptr; agent = agent->next) {
        add_bytes(self, SHOAL_ENTRY_SLOT_COUNT, agent->slot_count, nullptr, 0);
        add_object(self, SHOAL_ENTRY_AGENT,
                   agent->role != nullptr ? (size_t)(agent->role - state->roles) + 1 : 0,
                   shoal_agent_fields, agent);
        for (uint32_t i = 0; i < agent->slot_count; i++) {
            add_object(self, SHOAL_ENTRY_SLOT, get_task_reference(self, agent->slots[i].task),
                       shoal_slot_fields, &agent->slots[i]);
        }
    }
}

static void add_member(record_encoder *self, shoal_record_entry_kind kind,
                       const shoal_member_record *member)
{
    add_object(self, kind, get_task_reference(self, member->task), shoal_member_fields, member);
}

static void add_members(record_encoder *self)
{
    const shoal_job_state *state = &self->job->state;
    const shoal_membership *membership = &state->membership;
    for (uint32_t rank = 0; rank < membership->size; rank++) {
        add_member(self, SHOAL_ENTRY_VIEW_MEMBER, membership->view[rank]);
    }
    const shoal_member_record *member;
    for (member = membership->pending; member != nullptr; member = member->next) {
        add_member(self, SHOAL_ENTRY_PENDING_MEMBER, member);
    }
    for (member = membership->uncovered_members; member != nullptr; member = member->next) {
        add_member(self, SHOAL_ENTRY_UNCOVERED_MEMBER, member);
    }
    for (uint32_t i = 0; i < state->task_count; i++) {
        member = state->tasks[i].attempt.member;
        if (member != nullptr && !member->in_membership) {
            add_member(self, SHOAL_ENTRY_FORMER_MEMBER, member);
        }
    }
}

static void add_decisions(record_encoder *self)
{
    const shoal_membership *membership = &self->job->state.membership;
    const ProtobufCBinaryData *result = &membership->max_progress.result;
    if (result->len > 0) {
        add_bytes(self, SHOAL_ENTRY_RESULT, 0, result->data, result->len);
    }
    const shoal_decision_log *log = &membership->decision_log;
    for (size_t i = 0; i < log->count; i++) {
        add_message(self, SHOAL_ENTRY_DECISION, &log->entries[i]->base);
    }
    if (log->last_admit != nullptr) {
        add_message(self, SHOAL_ENTRY_ADMIT, &log->last_admit->base);
    }
    self->has_failed |= log->is_incomplete;
}

shoal_code shoal_driver_record_encode(const shoal_job *job, shoal_driver_record_buffer *buffer,
                                      shoal_error *error)
{
    record_encoder self = {.job = job, .buffer = buffer};
    buffer->size_bytes = sizeof(shoal_driver_record_header);
    add_object(&self, SHOAL_ENTRY_JOB, 0, shoal_job_fields, job);
    add_object(&self, SHOAL_ENTRY_MEMBERSHIP, 0, shoal_membership_fields, &job->state.membership);
    add_tasks(&self);
    add_agents(&self);
    add_members(&self);
    add_decisions(&self);
    if (self.has_failed) {
        return shoal_fail_memory(error, "the driver's record");
    }
    shoal_driver_record_seal(buffer->data, buffer->size_bytes, job->state.term, ++buffer->sequence);
    return SHOAL_OK;
}
