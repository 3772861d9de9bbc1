/* Writes the event log, the status and the report in the job's directory. It uses its own
 * thread, so that a slow disk never delays a Decision. A write error causes one warning and does
 * not affect the job. */
#ifndef SHOAL_DRIVER_MONITOR_EVENT_WRITER_H
#define SHOAL_DRIVER_MONITOR_EVENT_WRITER_H

#include <stdint.h>
#include <sys/types.h>

#include <jansson.h>

#include <shoal/error.h>

#include "base/macros.h"

#define SHOAL_EVENTS_FILE "events.jsonl"
#define SHOAL_ROTATED_EVENTS_FILE "events.1.jsonl"

/* These two are replaced atomically, about once per second and when the job ends. */
#define SHOAL_STATUS_FILE "status.json"
#define SHOAL_REPORT_FILE "report.html"

/* The event log is rotated before it exceeds this size. */
constexpr size_t SHOAL_EVENTS_BYTES_MAX = 32 * SHOAL_MIB;

/* The limit on queued events; further ones are dropped, with one warning. */
constexpr uint32_t SHOAL_EVENT_BACKLOG_MAX = 65536;

/* Returns the mode for a job's files in `directory`: 0640 if the directory is accessible to its
 * group but not to others, and otherwise 0600. YARN's NodeManager runs as another user, and
 * reads a container's logs through that group. */
mode_t shoal_get_job_file_mode(const char *directory);

typedef struct shoal_event_writer shoal_event_writer;

/* Creates the event log in `directory`, which must exist, and starts the writer thread. */
[[nodiscard]] shoal_code shoal_event_writer_open(const char *directory, shoal_event_writer **out,
                                                 shoal_error *error);

/* Like shoal_event_writer_open, but continues the log that a previous driver left, if any. */
[[nodiscard]] shoal_code shoal_event_writer_reopen(const char *directory, shoal_event_writer **out,
                                                   shoal_error *error);

/* Each queues a write and steals the JSON reference, which may be null and must be the only one.
 * A status replaces any that is still queued. */
void shoal_event_writer_add_event(shoal_event_writer *writer, json_t *event);
void shoal_event_writer_set_status(shoal_event_writer *writer, json_t *status);

/* Waits for the queued writes, and frees `writer`. Accepts null. */
void shoal_event_writer_close(shoal_event_writer *writer);

/* Like shoal_event_writer_close, but leaves the status and the report to another driver. */
void shoal_event_writer_abandon(shoal_event_writer *writer);

/* Returns `json` as compact text that the caller frees, or null on failure. Steals the
 * reference, which may be null. */
char *shoal_json_serialize(json_t *json);

#endif
