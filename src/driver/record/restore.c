/* Rebuilds a job from its record. The checksum detects damage, and the checks here keep a record of
 * another job or of a faulty driver from causing an invalid memory access. */
#include <stdlib.h>
#include <string.h>

#include <utlist.h>

#include "base/error.h"
#include "base/varint.h"
#include "driver/job/job_state.h"
#include "driver/record/fields.h"
#include "driver/record/format.h"
#include "driver/record/record.h"

typedef struct record_entry {
    uint64_t kind;
    uint64_t reference;
    const uint8_t *payload;
    uint64_t length;
} record_entry;

typedef struct record_decoder {
    shoal_job *job;
    shoal_agent_record *agent; /* The last one added. */
    uint32_t slot_count;       /* The number of its slots that were read. */
} record_decoder;

static bool read_object(const record_entry *entry, const shoal_record_field *table, void *object)
{
    return shoal_record_fields_read(table, entry->payload, entry->length, object);
}

/* Returns null if the reference is 0 or out of range. */
static shoal_task *find_task(const shoal_job *job, const record_entry *entry)
{
    return entry->reference - 1 < job->state.task_count ? &job->state.tasks[entry->reference - 1]
                                                        : nullptr;
}

static bool read_stderr_tail(shoal_task *task, const record_entry *entry)
{
    if (task == nullptr || task->attempt.stderr_tail != nullptr) {
        return false;
    }
    task->attempt.stderr_tail = strndup((const char *)entry->payload, entry->length);
    return task->attempt.stderr_tail != nullptr;
}

static bool add_agent(record_decoder *self, uint64_t slot_count)
{
    shoal_agent_record *agent = slot_count - 1 < SHOAL_TASKS_MAX
                                    ? calloc(1, sizeof *agent + slot_count * sizeof *agent->slots)
                                    : nullptr;
    if (agent == nullptr) {
        return false;
    }
    agent->slot_count = (uint32_t)slot_count;
    for (uint32_t i = 0; i < agent->slot_count; i++) {
        agent->slots[i].agent = agent;
    }
    DL_APPEND(self->job->state.agents, agent);
    self->job->state.agent_count++;
    self->agent = agent;
    self->slot_count = 0;
    return true;
}

static bool read_agent(record_decoder *self, const record_entry *entry)
{
    if (self->agent == nullptr || entry->reference > self->job->config.spec.role_count) {
        return false;
    }
    self->agent->role =
        entry->reference > 0 ? &self->job->state.roles[entry->reference - 1] : nullptr;
    return read_object(entry, shoal_agent_fields, self->agent) &&
           self->agent->group_rank < SHOAL_TASKS_MAX;
}

static bool read_slot(record_decoder *self, const record_entry *entry)
{
    shoal_agent_record *agent = self->agent;
    shoal_task *task = find_task(self->job, entry);
    if (agent == nullptr || self->slot_count == agent->slot_count ||
        (task != nullptr && task->slot != nullptr)) {
        return false;
    }
    shoal_agent_slot *slot = &agent->slots[self->slot_count++];
    if (task != nullptr) {
        slot->task = task;
        task->slot = slot;
        agent->used_count++;
        agent->used_gpu_count += task->role->spec.gpus;
    }
    return read_object(entry, shoal_slot_fields, slot);
}

/* Returns whether `member` can be listed under `kind`, and be held by `task`, which may be null. */
static bool is_consistent_member(const shoal_membership *membership, uint64_t kind,
                                 const shoal_member_record *member, const shoal_task *task)
{
    bool has_departed = shoal_member_has_departed(member);
    if (member->state > SHOAL_MEMBER_CANCELLED ||
        (task != nullptr ? task->attempt.member != nullptr : !has_departed)) {
        return false;
    }
    uint32_t size = membership->size;
    switch (kind) {
    case SHOAL_ENTRY_VIEW_MEMBER:
        return member->admitted && member->state != SHOAL_MEMBER_PENDING && member->rank == size &&
               size < membership->options.max_size && member->peer.member < membership->next_id &&
               (size == 0 || membership->view[size - 1]->peer.member < member->peer.member);
    case SHOAL_ENTRY_PENDING_MEMBER:
        return !member->admitted && member->state == SHOAL_MEMBER_PENDING;
    case SHOAL_ENTRY_UNCOVERED_MEMBER:
        return has_departed;
    default:
        return has_departed && task != nullptr;
    }
}

static bool read_member(shoal_job *job, const record_entry *entry)
{
    shoal_membership *membership = &job->state.membership;
    shoal_task *task = find_task(job, entry);
    shoal_member_record *member = shoal_member_record_allocate();
    if (member == nullptr || !read_object(entry, shoal_member_fields, member) ||
        !is_consistent_member(membership, entry->kind, member, task)) {
        free(member);
        return false;
    }
    member->task = task;
    if (task != nullptr) {
        task->attempt.member = member;
    }
    member->in_membership = entry->kind != SHOAL_ENTRY_FORMER_MEMBER;
    if (entry->kind == SHOAL_ENTRY_VIEW_MEMBER) {
        membership->view[membership->size++] = member;
        membership->active_count += member->state == SHOAL_MEMBER_ACTIVE;
    } else if (entry->kind == SHOAL_ENTRY_PENDING_MEMBER) {
        DL_APPEND(membership->pending, member);
        membership->pending_count++;
    } else if (entry->kind == SHOAL_ENTRY_UNCOVERED_MEMBER) {
        DL_APPEND(membership->uncovered_members, member);
    }
    return true; /* NOLINT(*.Malloc): is_consistent_member has checked that it has an owner. */
}

static bool read_result(shoal_max_progress *max_progress, const record_entry *entry)
{
    uint8_t *copy = malloc(shoal_max(entry->length, 1));
    if (copy == nullptr) {
        return false;
    }
    free(max_progress->result.data);
    max_progress->result = (ProtobufCBinaryData){entry->length, copy};
    memcpy(copy, entry->payload, entry->length);
    return true;
}

static bool read_entry(record_decoder *self, const record_entry *entry)
{
    shoal_job *job = self->job;
    shoal_membership *membership = &job->state.membership;
    shoal_task *task = find_task(job, entry);
    switch (entry->kind) {
    case SHOAL_ENTRY_JOB:
        return read_object(entry, shoal_job_fields, job) && job->state.phase <= SHOAL_PHASE_ENDED;
    case SHOAL_ENTRY_MEMBERSHIP:
        return read_object(entry, shoal_membership_fields, membership);
    case SHOAL_ENTRY_ROLE:
        return entry->reference < job->config.spec.role_count &&
               read_object(entry, shoal_role_fields, &job->state.roles[entry->reference]);
    case SHOAL_ENTRY_TASK:
        return task != nullptr && read_object(entry, shoal_task_fields, task) &&
               task->state <= SHOAL_TASK_STOPPED;
    case SHOAL_ENTRY_STDERR_TAIL:
        return read_stderr_tail(task, entry);
    case SHOAL_ENTRY_SLOT_COUNT:
        return add_agent(self, entry->reference);
    case SHOAL_ENTRY_AGENT:
        return read_agent(self, entry);
    case SHOAL_ENTRY_SLOT:
        return read_slot(self, entry);
    case SHOAL_ENTRY_VIEW_MEMBER:
    case SHOAL_ENTRY_PENDING_MEMBER:
    case SHOAL_ENTRY_UNCOVERED_MEMBER:
    case SHOAL_ENTRY_FORMER_MEMBER:
        return read_member(job, entry);
    case SHOAL_ENTRY_RESULT:
        return read_result(&membership->max_progress, entry);
    case SHOAL_ENTRY_DECISION:
        return shoal_decision_log_restore_entry(&membership->decision_log, entry->payload,
                                                entry->length);
    case SHOAL_ENTRY_ADMIT:
        return shoal_decision_log_restore_admit(&membership->decision_log, entry->payload,
                                                entry->length);
    default:
        return true;
    }
}

static bool is_consistent_task(const shoal_task *task)
{
    if (task->slot == nullptr) {
        return task->state != SHOAL_TASK_RUNNING || task->attempt.exited;
    }
    return task->state == SHOAL_TASK_PENDING || task->local_rank < task->slot->agent->slot_count;
}

shoal_code shoal_driver_record_restore(shoal_job *job, const uint8_t *record, size_t size_bytes,
                                       shoal_error *error)
{
    shoal_driver_record_header header;
    SHOAL_TRY(shoal_driver_record_verify(record, size_bytes, &header, error));
    record_decoder self = {.job = job};
    const uint8_t *end = record + header.size_bytes;
    for (const uint8_t *next = record + sizeof header; next < end;) {
        size_t offset = (size_t)(next - record);
        record_entry entry;
        bool is_valid = shoal_varint_read(&next, end, &entry.kind) &&
                        shoal_varint_read(&next, end, &entry.reference) &&
                        shoal_varint_read(&next, end, &entry.length) &&
                        entry.length <= (size_t)(end - next);
        entry.payload = next;
        if (!is_valid || !read_entry(&self, &entry)) {
            return shoal_fail(error, SHOAL_DATA_LOSS,
                              "cannot restore the entry at byte %zu of the record", offset);
        }
        next += entry.length;
    }
    for (uint32_t i = 0; i < job->state.task_count; i++) {
        if (!is_consistent_task(&job->state.tasks[i])) {
            return shoal_fail(error, SHOAL_DATA_LOSS,
                              "task %u of the record is inconsistent with its slot", i);
        }
    }
    return SHOAL_OK;
}
