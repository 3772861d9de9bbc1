#include "driver/record/fields.h"

#include <string.h>

#include "base/varint.h"
#include "driver/job/job_state.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "integers are copied bytewise");

#define FIELD(number, type, name)              \
    {(number),                                 \
     _Generic(((type *)nullptr)->name,         \
         bool: SHOAL_RECORD_FIELD_BOOLEAN,     \
         char *: SHOAL_RECORD_FIELD_TEXT,      \
         default: SHOAL_RECORD_FIELD_INTEGER), \
     offsetof(type, name), sizeof(((type *)nullptr)->name)}

#define SHARD_COPY_FIELDS(first, index)                                         \
    FIELD(first, shoal_task, server.shard.copies[index].id),                    \
        FIELD((first) + 1, shoal_task, server.shard.copies[index].server),      \
        FIELD((first) + 2, shoal_task, server.shard.copies[index].is_complete), \
        FIELD((first) + 3, shoal_task, server.shard.copies[index].client_port), \
        FIELD((first) + 4, shoal_task, server.shard.copies[index].replication_port)
static_assert(SHOAL_SHARD_COPIES_MAX == 5, "shoal_task_fields must list each copy of a shard");

/* clang-format off */
const shoal_record_field shoal_job_fields[] = {
    FIELD(1, shoal_job, now_ms),
    FIELD(2, shoal_job, state.term),
    FIELD(3, shoal_job, state.started_wall_ms),
    FIELD(4, shoal_job, state.phase),
    FIELD(5, shoal_job, state.phase_at_ms),
    FIELD(6, shoal_job, state.has_started),
    FIELD(7, shoal_job, state.has_completed_member),
    FIELD(8, shoal_job, state.slots_changed_at_ms),
    FIELD(9, shoal_job, state.cluster_version),
    FIELD(10, shoal_job, state.stop_requested),
    FIELD(11, shoal_job, state.stop_signal),
    FIELD(12, shoal_job, state.program_stop_at_ms),
    FIELD(13, shoal_job, state.evaluator_deadline_ms),
    FIELD(14, shoal_job, state.first_failure.failure.summary),
    FIELD(15, shoal_job, state.first_failure.failure.stderr_tail),
    FIELD(16, shoal_job, state.first_failure.failure.exit_status),
    FIELD(17, shoal_job, state.first_failure.order),
    FIELD(18, shoal_job, state.first_failure.is_preemption),
    FIELD(19, shoal_job, state.first_failure.was_killed),
    FIELD(20, shoal_job, state.latest_failure.failure.summary),
    FIELD(21, shoal_job, state.latest_failure.failure.stderr_tail),
    FIELD(22, shoal_job, state.latest_failure.failure.exit_status),
    FIELD(23, shoal_job, state.latest_failure.order),
    FIELD(24, shoal_job, state.latest_failure.is_preemption),
    FIELD(25, shoal_job, state.latest_failure.was_killed),
    FIELD(26, shoal_job, state.result.error.code),
    FIELD(27, shoal_job, state.result.error.message),
    FIELD(28, shoal_job, state.result.exit_status),
    FIELD(29, shoal_job, state.result.first_failure.summary),
    FIELD(30, shoal_job, state.result.first_failure.stderr_tail),
    FIELD(31, shoal_job, state.result.first_failure.exit_status),
    FIELD(32, shoal_job, state.result.final_failure.summary),
    FIELD(33, shoal_job, state.result.final_failure.stderr_tail),
    FIELD(34, shoal_job, state.result.final_failure.exit_status),
    FIELD(35, shoal_job, notices.ps_warning_at_ms),
    FIELD(36, shoal_job, notices.running_announced),
    FIELD(37, shoal_job, notices.initial_task_count),
    FIELD(38, shoal_job, notices.started_count),
    {},
};

const shoal_record_field shoal_membership_fields[] = {
    FIELD(1, shoal_membership, last_join_ms),
    FIELD(2, shoal_membership, formed),
    FIELD(3, shoal_membership, epoch),
    FIELD(4, shoal_membership, next_id),
    FIELD(5, shoal_membership, sync_requested),
    FIELD(6, shoal_membership, kill_covered_epoch),
    FIELD(7, shoal_membership, max_progress.finished),
    FIELD(8, shoal_membership, max_progress.out_of_memory),
    FIELD(9, shoal_membership, failure_count),
    FIELD(10, shoal_membership, join_error.code),
    FIELD(11, shoal_membership, join_error.message),
    FIELD(12, shoal_membership, group_error.code),
    FIELD(13, shoal_membership, group_error.message),
    FIELD(14, shoal_membership, timed_out_at_ms),
    FIELD(15, shoal_membership, timed_out_wait_ms),
    FIELD(16, shoal_membership, decision_log.last_sequence),
    FIELD(17, shoal_membership, is_resumable),
    FIELD(18, shoal_membership, must_resume),
    {},
};

const shoal_record_field shoal_role_fields[] = {
    FIELD(1, shoal_role, target_count),
    {},
};

const shoal_record_field shoal_task_fields[] = {
    FIELD(1, shoal_task, state),
    FIELD(2, shoal_task, desired),
    FIELD(3, shoal_task, local_rank),
    FIELD(4, shoal_task, host_name),
    FIELD(5, shoal_task, address),
    FIELD(6, shoal_task, start_count),
    FIELD(7, shoal_task, restarts_used),
    FIELD(8, shoal_task, quick_failures),
    FIELD(9, shoal_task, start_at_ms),
    FIELD(10, shoal_task, past_counters.calls),
    FIELD(11, shoal_task, past_counters.bytes),
    FIELD(12, shoal_task, past_counters.waited_ms),
    FIELD(13, shoal_task, past_counters.active_ms),
    FIELD(14, shoal_task, attempt.number),
    FIELD(15, shoal_task, attempt.pid),
    FIELD(16, shoal_task, attempt.gpus),
    FIELD(17, shoal_task, attempt.started_at_ms),
    FIELD(18, shoal_task, attempt.cancelled),
    FIELD(19, shoal_task, attempt.stop_at_ms),
    FIELD(20, shoal_task, attempt.signalled),
    FIELD(21, shoal_task, attempt.killed),
    FIELD(22, shoal_task, attempt.preemption_reason),
    FIELD(23, shoal_task, attempt.exited),
    FIELD(24, shoal_task, attempt.exited_at_ms),
    FIELD(25, shoal_task, attempt.status),
    FIELD(26, shoal_task, attempt.signal),
    FIELD(27, shoal_task, attempt.saw_failure),
    FIELD(28, shoal_task, attempt.stop_signal),
    FIELD(29, shoal_task, is_spare),
    FIELD(30, shoal_task, has_stable_address),
    FIELD(64, shoal_task, attempt.has_reported),
    FIELD(65, shoal_task, has_lost_address),
    FIELD(66, shoal_task, server.shard.epoch),
    FIELD(67, shoal_task, server.shard.last_copy_id),
    FIELD(68, shoal_task, server.shard.loss_count),
    FIELD(69, shoal_task, server.shard.is_draining),
    FIELD(70, shoal_task, server.shard.copy_count),
    SHARD_COPY_FIELDS(80, 0),
    SHARD_COPY_FIELDS(88, 1),
    SHARD_COPY_FIELDS(96, 2),
    SHARD_COPY_FIELDS(104, 3),
    SHARD_COPY_FIELDS(112, 4),
    {},
};

const shoal_record_field shoal_agent_fields[] = {
    FIELD(1, shoal_agent_record, instance_id),
    FIELD(2, shoal_agent_record, host_name),
    FIELD(3, shoal_agent_record, address),
    FIELD(4, shoal_agent_record, name),
    FIELD(5, shoal_agent_record, withdraw_reason),
    FIELD(6, shoal_agent_record, master_port),
    FIELD(7, shoal_agent_record, announcement_port),
    FIELD(8, shoal_agent_record, has_group_rank),
    FIELD(9, shoal_agent_record, group_rank),
    FIELD(10, shoal_agent_record, local_size),
    FIELD(11, shoal_agent_record, gpu_count),
    FIELD(12, shoal_agent_record, has_unsent_output),
    FIELD(13, shoal_agent_record, stable_host),
    FIELD(14, shoal_agent_record, stable_task_index),
    {},
};

const shoal_record_field shoal_slot_fields[] = {
    FIELD(1, shoal_agent_slot, port),
    FIELD(2, shoal_agent_slot, start_count),
    {},
};

const shoal_record_field shoal_member_fields[] = {
    FIELD(1, shoal_member_record, instance_id),
    FIELD(2, shoal_member_record, state),
    FIELD(3, shoal_member_record, task_rank),
    FIELD(4, shoal_member_record, peer.member),
    FIELD(5, shoal_member_record, peer_address.host_id),
    FIELD(6, shoal_member_record, peer_address.pid),
    FIELD(7, shoal_member_record, is_remote),
    FIELD(8, shoal_member_record, is_loopback),
    FIELD(9, shoal_member_record, task_name),
    FIELD(10, shoal_member_record, tcp_address),
    FIELD(11, shoal_member_record, unix_socket),
    FIELD(12, shoal_member_record, host_name),
    FIELD(13, shoal_member_record, description),
    FIELD(14, shoal_member_record, admitted),
    FIELD(15, shoal_member_record, joined_later),
    FIELD(16, shoal_member_record, admitted_after),
    FIELD(17, shoal_member_record, rank),
    FIELD(18, shoal_member_record, removal_requested),
    FIELD(19, shoal_member_record, reason),
    FIELD(20, shoal_member_record, end_code),
    FIELD(21, shoal_member_record, dropped_epoch),
    FIELD(22, shoal_member_record, failure_order),
    FIELD(23, shoal_member_record, departed_after_failure),
    FIELD(24, shoal_member_record, aborted_by_program),
    FIELD(25, shoal_member_record, failed),
    FIELD(26, shoal_member_record, was_killed),
    FIELD(27, shoal_member_record, failure_summary),
    FIELD(28, shoal_member_record, activity.updated_at_ms),
    FIELD(29, shoal_member_record, activity.totals.calls),
    FIELD(30, shoal_member_record, activity.totals.bytes),
    FIELD(31, shoal_member_record, activity.totals.waited_ms),
    FIELD(32, shoal_member_record, activity.totals.active_ms),
    FIELD(33, shoal_member_record, is_spare),
    {},
};

/* clang-format on */

size_t shoal_record_fields_get_bytes_max(const shoal_record_field *table)
{
    size_t size_bytes = 0;
    for (const shoal_record_field *field = table; field->number != 0; field++) {
        size_bytes += 1 + SHOAL_VARINT_BYTES_MAX + field->size_bytes;
    }
    return size_bytes;
}

/* Returns the length of `value` without the zeros at its end. */
static size_t get_value_length(const shoal_record_field *field, const uint8_t *value)
{
    if (field->kind == SHOAL_RECORD_FIELD_TEXT) {
        return strnlen((const char *)value, field->size_bytes - 1);
    }
    size_t length = field->size_bytes;
    while (length > 0 && value[length - 1] == 0) {
        length--;
    }
    return length;
}

uint8_t *shoal_record_fields_write(const shoal_record_field *table, const void *object,
                                   uint8_t *out)
{
    for (const shoal_record_field *field = table; field->number != 0; field++) {
        const uint8_t *value = (const uint8_t *)object + field->offset;
        size_t length = get_value_length(field, value);
        if (length > 0) {
            *out++ = field->number;
            out = mempcpy(shoal_varint_write(out, length), value, length);
        }
    }
    return out;
}

static bool is_valid_value(const shoal_record_field *field, const uint8_t *value, size_t length)
{
    if (field->kind == SHOAL_RECORD_FIELD_BOOLEAN) {
        return length == 1 && value[0] == 1;
    }
    return length <= field->size_bytes - (field->kind == SHOAL_RECORD_FIELD_TEXT);
}

bool shoal_record_fields_read(const shoal_record_field *table, const uint8_t *data,
                              size_t size_bytes, void *object)
{
    for (const shoal_record_field *field = table; field->number != 0; field++) {
        memset((uint8_t *)object + field->offset, 0, field->size_bytes);
    }
    const shoal_record_field *field = table;
    for (const uint8_t *end = data + size_bytes; data < end;) {
        uint8_t number = *data++;
        uint64_t length;
        if (!shoal_varint_read(&data, end, &length) || length > (size_t)(end - data)) {
            return false;
        }
        while (field->number != 0 && field->number < number) {
            field++;
        }
        if (field->number != 0 && field->number == number) {
            if (!is_valid_value(field, data, length)) {
                return false;
            }
            memcpy((uint8_t *)object + field->offset, data, length);
        }
        data += length;
    }
    return true;
}
