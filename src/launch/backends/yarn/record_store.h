/* The driver's record on YARN, which dev.shoal.yarn.RecordStore keeps in the application's staging
 * directory. Records pass between this process and the JVM as files in the container's directory.
 */
#ifndef SHOAL_LAUNCH_BACKENDS_YARN_RECORD_STORE_H
#define SHOAL_LAUNCH_BACKENDS_YARN_RECORD_STORE_H

#include "driver/record/store.h"
#include "launch/backends/yarn/jvm.h"
#include "launch/job/job_config.h"
#include "launch/job/job_record.h"

typedef struct shoal_yarn_record_store {
    shoal_record_store base;
    uint64_t stored_event_bytes; /* The size of the event log that earlier attempts left. */
    shoal_jvm *jvm;              /* The ApplicationMaster's, once it has started. */
    shoal_store_callback *on_done;
    void *context;
} shoal_yarn_record_store;

/* Returns the number of this application attempt, from 1. */
uint64_t shoal_yarn_get_attempt(void);

/* Claims this attempt's term. After the first attempt, also blocks to fetch the previous record, if
 * there is one, and the event log of `job`. The caller frees `store->base.previous_record`. */
[[nodiscard]] shoal_code shoal_yarn_record_store_open(shoal_yarn_record_store *store,
                                                      const shoal_job_config *config,
                                                      const shoal_job_record *job,
                                                      shoal_error *error);

/* Completes the write in progress with the JVM's `reply`, "RESULT [TEXT]". */
void shoal_yarn_record_store_handle_reply(shoal_yarn_record_store *store, char *reply);

#endif
