/* The message exchanged in an agreement (see schedule.h): the call summary merged so far, and the
 * inline payload of a small collective. The fully merged message is sufficient to complete such a
 * collective. No I/O is done here. */
#ifndef SHOAL_GROUP_CORE_AGREEMENT_MESSAGE_H
#define SHOAL_GROUP_CORE_AGREEMENT_MESSAGE_H

#include "group/core/schedule.h"

typedef struct shoal_agreement_message {
    shoal_call_summary summary;
    uint64_t payload_bytes;
    alignas(16) char payload[]; /* A partial reduction, or the root's data once received. */
} shoal_agreement_message;

constexpr size_t SHOAL_AGREEMENT_MESSAGE_BYTES_MAX =
    sizeof(shoal_agreement_message) + SHOAL_INLINE_PAYLOAD_BYTES_MAX;

static inline size_t shoal_agreement_get_size(const shoal_agreement_message *message)
{
    return sizeof *message + message->payload_bytes;
}

/* Initializes `message` with the signature and inline input of `member`, the local member. */
void shoal_agreement_init(shoal_agreement_message *message, const shoal_collective *collective,
                          uint32_t member);

/* Merges `*peer` into `*own` as `step->merge` specifies. May swap the two pointers. */
void shoal_agreement_merge(shoal_agreement_message **own, shoal_agreement_message **peer,
                           const shoal_agreement_step *step, const shoal_collective *collective);

/* Copies the summary of the fully merged `message` to `collective` and, if the collective is
 * inline, writes its output. Returns false if the payload size does not match the collective. */
bool shoal_agreement_apply(const shoal_agreement_message *message, shoal_collective *collective);

#endif
