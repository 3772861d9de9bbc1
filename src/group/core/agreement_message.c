#include "group/core/agreement_message.h"

#include <string.h>

/* Returns the payload size of the fully merged message. */
static size_t get_payload_bytes(const shoal_collective *collective)
{
    if (!shoal_schedule_is_inline(collective) || collective->kind == SHOAL_BARRIER) {
        return 0;
    }
    return collective->signature.count * shoal_collective_get_partial_bytes(collective);
}

void shoal_agreement_init(shoal_agreement_message *message, const shoal_collective *collective,
                          uint32_t member)
{
    shoal_call_summary_init(&message->summary, &collective->signature, member);
    message->payload_bytes = collective->sent.count > 0 ? get_payload_bytes(collective) : 0;
    if (message->payload_bytes == 0) {
        return;
    }
    if (collective->reduces) {
        shoal_reduction_operand input = {(void *)collective->in, false};
        shoal_reduction_combine(&collective->reduction,
                                (shoal_reduction_operand){message->payload, true}, &input, 1,
                                collective->signature.count);
    } else {
        memcpy(message->payload, collective->in, message->payload_bytes);
    }
}

static void swap_messages(shoal_agreement_message **own, shoal_agreement_message **peer)
{
    shoal_agreement_message *swapped = *own;
    *own = *peer;
    *peer = swapped;
}

void shoal_agreement_merge(shoal_agreement_message **own, shoal_agreement_message **peer,
                           const shoal_agreement_step *step, const shoal_collective *collective)
{
    if (step->merge != SHOAL_MERGE_APPEND) {
        swap_messages(own, peer);
    }
    if (step->merge == SHOAL_MERGE_REPLACE) {
        return;
    }

    shoal_agreement_message *first = *own;
    shoal_agreement_message *second = *peer;
    shoal_call_summary_merge(&first->summary, &second->summary);
    if (!shoal_call_summary_is_valid(&first->summary)) {
        first->payload_bytes = 0;
    } else if (first->payload_bytes < second->payload_bytes) {
        /* In a broadcast only one side has the root's data. Keep that side's buffer. */
        second->summary = first->summary;
        swap_messages(own, peer);
    } else if (collective->reduces && second->payload_bytes > 0 &&
               get_payload_bytes(collective) > 0) {
        shoal_reduction_operand operands[] = {{first->payload, true}, {second->payload, true}};
        shoal_reduction_combine(&collective->reduction, operands[0], operands, 2,
                                collective->signature.count);
    }
}

bool shoal_agreement_apply(const shoal_agreement_message *message, shoal_collective *collective)
{
    collective->summary = message->summary;
    if (!shoal_call_summary_is_valid(&message->summary)) {
        return true;
    }
    if (message->payload_bytes != get_payload_bytes(collective)) {
        return false;
    }
    if (message->payload_bytes == 0 || collective->received.count == 0) {
        return true;
    }

    if (collective->reduces) {
        shoal_reduction_operand total = {(void *)message->payload, true};
        shoal_reduction_combine(&collective->reduction,
                                (shoal_reduction_operand){collective->out, false}, &total, 1,
                                collective->signature.count);
    } else if (collective->rank != collective->root) {
        memcpy(collective->out, message->payload, message->payload_bytes);
    }
    return true;
}
