/* A driver for a program that starts its own tasks, as torchrun and Spark do.
 *
 * The program opens a driver and passes its address and secret to each task. The task passes them
 * to shoal_group_open with the role "worker" and a unique task index. The driver runs on its own
 * thread and restarts nothing. A member has finished when it closes its group. */
#ifndef SHOAL_DRIVER_H
#define SHOAL_DRIVER_H

#include <shoal/types.h>

typedef struct shoal_driver shoal_driver;

typedef struct shoal_driver_options {
    uint32_t size;      /* The number of members, or the maximum if elastic. Required. */
    uint32_t min_size;  /* Makes the group elastic. It starts with `size` members, or with at least
                           this many after 2 s without a join. */
    const char *listen; /* "host:port", or port 0 for any. Default: "127.0.0.1:0". */
    const char *secret; /* Default: random. */
    const char *directory; /* An existing directory for events, status and report. Optional. */
    uint64_t heartbeat_timeout_ms; /* Default: 30 s. */
    uint64_t timeout_ms;           /* How long calls wait for a straggler. Default: 10 min. */
    uint64_t start_timeout_ms;     /* How long to wait for enough members. Default: 10 min. */
} shoal_driver_options;

/* Members can connect as soon as this returns. */
SHOAL_API shoal_code shoal_driver_open(const shoal_driver_options *options, shoal_driver **out,
                                       shoal_error *error);

/* The numeric "host:port" on which it listens, and the secret. Valid until the driver is closed. */
SHOAL_API const char *shoal_driver_address(const shoal_driver *driver);
SHOAL_API const char *shoal_driver_secret(const shoal_driver *driver);

/* Blocks until members have joined and all have left. Returns the job's failure if the group did
 * not survive it, SHOAL_DEADLINE_EXCEEDED if no member joins within the start timeout, or
 * SHOAL_CANCELLED if `interrupt` (which may be NULL) fires. */
SHOAL_API shoal_code shoal_driver_wait(shoal_driver *driver, const shoal_interrupt *interrupt,
                                       shoal_error *error);

/* Makes the job end as soon as it has no members, even if none has joined yet. Does not block. */
SHOAL_API void shoal_driver_drain(shoal_driver *driver);

/* Ends the job immediately: its members get SHOAL_CANCELLED. May be called from any thread until
 * the driver is closed. */
SHOAL_API void shoal_driver_abort(shoal_driver *driver);

/* Drains, waits until its members have left, and frees the driver. */
SHOAL_API void shoal_driver_close(shoal_driver *driver);

#endif
