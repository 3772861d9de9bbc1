/* The layout of the driver's record: a header, and then a sequence of entries. An entry is three
 * varints (its kind, a reference and a length) and a payload of that length. */
#ifndef SHOAL_DRIVER_RECORD_FORMAT_H
#define SHOAL_DRIVER_RECORD_FORMAT_H

#include <stddef.h>
#include <stdint.h>

#include <shoal/error.h>

#include "base/macros.h"

/* Incremented when a release could not correctly take over from an older record, or the reverse. */
constexpr uint32_t SHOAL_DRIVER_RECORD_VERSION = 1;

constexpr size_t SHOAL_DRIVER_RECORD_BYTES_MAX = 256 * SHOAL_MIB;

typedef struct shoal_driver_record_header {
    char magic[8];
    uint64_t checksum; /* Of the rest of the header, and the entries. */
    uint32_t version;
    uint32_t size_bytes; /* With the header. */
    uint64_t term;
    uint64_t sequence; /* Increases with each record of a term. */
} shoal_driver_record_header;

/* A task as a reference is its index in the job plus one, or 0 for none. A reader ignores unknown
 * kinds. */
typedef enum shoal_record_entry_kind {
    SHOAL_ENTRY_JOB = 1,
    SHOAL_ENTRY_MEMBERSHIP,
    SHOAL_ENTRY_ROLE,        /* The reference is its index. */
    SHOAL_ENTRY_TASK,        /* The reference is the task. */
    SHOAL_ENTRY_STDERR_TAIL, /* The reference is the task. The payload is text. */
    SHOAL_ENTRY_AGENT,       /* The reference is its role's index plus one, or 0 for any role. */
    SHOAL_ENTRY_SLOT_COUNT,  /* Precedes each agent. The reference is the count. */
    SHOAL_ENTRY_SLOT,        /* Follows its agent. The reference is the task in it. */

    /* The reference of a member is the task that holds it. */
    SHOAL_ENTRY_VIEW_MEMBER,
    SHOAL_ENTRY_PENDING_MEMBER,
    SHOAL_ENTRY_UNCOVERED_MEMBER,
    SHOAL_ENTRY_FORMER_MEMBER, /* Only its task still holds it. */

    SHOAL_ENTRY_RESULT,   /* The payload is shoal_max_progress.result. */
    SHOAL_ENTRY_DECISION, /* The payload is a LoggedDecision message. */
    SHOAL_ENTRY_ADMIT,    /* The payload is an Admit message without peers. */
} shoal_record_entry_kind;

/* Fills in the header at the start of the `size_bytes` of `record`. */
void shoal_driver_record_seal(uint8_t *record, size_t size_bytes, uint64_t term, uint64_t sequence);

/* Reads the header of `record`, which may be followed by unused bytes. Fails with SHOAL_DATA_LOSS
 * if the record is truncated or corrupt, and with SHOAL_FAILED_PRECONDITION if it is intact and has
 * another version. */
[[nodiscard]] shoal_code shoal_driver_record_verify(const uint8_t *record, size_t size_bytes,
                                                    shoal_driver_record_header *out,
                                                    shoal_error *error);

#endif
