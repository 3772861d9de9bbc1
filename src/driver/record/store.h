/* The durable storage of the driver's record, which also fences a driver that has a successor.
 *
 * A new driver first claims a term that is higher than any before it, and then reads the newest
 * record. A driver first writes a record, and then checks that no higher term is claimed. So either
 * the successor reads that record, or its writer learns that it must not act on it.
 *
 * It checks before the write too. Peers that leave for a successor look lost to their old driver,
 * and if that successor dies before its first write, the next one would read their eviction.
 *
 * Claiming and reading happen before the driver starts, and are specific to each implementation. */
#ifndef SHOAL_DRIVER_RECORD_STORE_H
#define SHOAL_DRIVER_RECORD_STORE_H

#include <stddef.h>
#include <stdint.h>

#include <shoal/error.h>

typedef enum shoal_store_result {
    SHOAL_STORE_WRITTEN,

    /* The record could not be written, and the older ones were removed. The driver may act, since
     * nobody can take over from outdated state. */
    SHOAL_STORE_DISCARDED,

    /* The driver must not act any more. */
    SHOAL_STORE_SUPERSEDED, /* A higher term is claimed. */
    SHOAL_STORE_FAILED,     /* An outdated record may remain. */
} shoal_store_result;

/* `cause` explains SHOAL_STORE_DISCARDED and SHOAL_STORE_FAILED. */
typedef void shoal_store_callback(void *context, shoal_store_result result,
                                  const shoal_error *cause);

typedef struct shoal_record_store shoal_record_store;

/* Embedded in the implementation's state. The functions are called on the driver's loop. */
struct shoal_record_store {
    uint64_t term; /* The one that this driver has claimed, from 1. */

    /* The newest record of an earlier term, from malloc, or null for a new job. */
    uint8_t *previous_record;
    size_t previous_record_bytes;

    /* Stores `record`, or only removes the older ones if it is null. Calls `on_done` once, possibly
     * before it returns. `record` is valid until then, and no other write starts before. */
    void (*write)(shoal_record_store *store, const uint8_t *record, size_t size_bytes,
                  shoal_store_callback *on_done, void *context);

    /* Returns whether a higher term is claimed. Null if that cannot be checked quickly. */
    bool (*is_superseded)(shoal_record_store *store);
};

#endif
