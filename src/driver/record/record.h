/* The driver's record: a snapshot of a job's recoverable state (driver/job/job_state.h), from which
 * a new driver takes over. It omits the configuration, and open recovery rounds, which members
 * rebuild by repeating their Reports. No I/O is done here. */
#ifndef SHOAL_DRIVER_RECORD_RECORD_H
#define SHOAL_DRIVER_RECORD_RECORD_H

#include "driver/job/job.h"

/* Holds the last record, and is reused for the next. Initialize it with `{}`, and free `data`. */
typedef struct shoal_driver_record_buffer {
    uint8_t *data;
    size_t size_bytes;
    size_t capacity_bytes;
    uint64_t sequence;
} shoal_driver_record_buffer;

/* Replaces the contents of `buffer` with the record of `job`, which must have agents rather than
 * external tasks. Fails with SHOAL_RESOURCE_EXHAUSTED. */
[[nodiscard]] shoal_code shoal_driver_record_encode(const shoal_job *job,
                                                    shoal_driver_record_buffer *buffer,
                                                    shoal_error *error);

/* Sets the state of `job`, which is new and has the specification of the recorded one. Its agents
 * and members have no streams. Call shoal_job_begin_term next.
 *
 * Fails as shoal_driver_record_verify does, or with SHOAL_DATA_LOSS if `record` is inconsistent.
 * `job` can then only be freed. */
[[nodiscard]] shoal_code shoal_driver_record_restore(shoal_job *job, const uint8_t *record,
                                                     size_t size_bytes, shoal_error *error);

#endif
