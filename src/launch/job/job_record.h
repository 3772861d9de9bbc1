/* A job's directory, and the record (job.json) in it from which the owner finds the driver.
 *
 * Each job has an entry in $XDG_STATE_HOME/shoal, named by its id: the job directory itself, or a
 * symbolic link to the one given with --dir. Only the owner can read the files. */
#ifndef SHOAL_LAUNCH_JOB_JOB_RECORD_H
#define SHOAL_LAUNCH_JOB_JOB_RECORD_H

#include <limits.h>
#include <sys/types.h>

#include "base/error.h"
#include "launch/job/secret_file.h"
#include "rpc/net/address.h"
#include "rpc/tls/policy.h"

#define SHOAL_JOB_FILE "job.json"
#define SHOAL_SECRET_FILE "secret"
#define SHOAL_LOGS_DIRECTORY "logs"
#define SHOAL_RECORD_DIRECTORY "driver-record"
#define SHOAL_CONFIG_FILE SHOAL_RECORD_DIRECTORY "/config"

/* Holds disk space for the final status while the job runs. If even that space cannot be written,
 * the file is renamed to one of the three markers, by the job's final state. */
#define SHOAL_STATUS_RESERVE_FILE "status.reserve"
#define SHOAL_SUCCEEDED_MARKER_FILE "status.succeeded"
#define SHOAL_FAILED_MARKER_FILE "status.failed"
#define SHOAL_STOPPED_MARKER_FILE "status.stopped"

/* The mode of the directories that Shoal creates for a job. */
constexpr mode_t SHOAL_JOB_DIRECTORY_MODE = 0700;

constexpr int SHOAL_JOB_NAME_BYTES_MAX = 127;

/* Leaves room in PATH_MAX for a subdirectory and a file name. */
constexpr size_t SHOAL_JOB_DIRECTORY_BYTES = PATH_MAX - 2 * NAME_MAX;

typedef struct shoal_job_record {
    char id[16];
    char name[SHOAL_JOB_NAME_BYTES_MAX + 1];
    char backend[16];
    char host[SHOAL_HOST_TEXT_BYTES]; /* The host on which the job was launched. */
    uint64_t started_ms;
    char driver_address[SHOAL_HOST_PORT_TEXT_BYTES]; /* Empty until the driver listens. */

    /* Set only for a remote driver. `backend_job_id` is, for example, a YARN application id. */
    char log_service_address[SHOAL_HOST_PORT_TEXT_BYTES];
    char backend_job_id[512];

    /* These are not stored in job.json. */
    shoal_encryption encryption; /* For the two addresses: "always" if they are forwarded ports. */
    char directory[SHOAL_JOB_DIRECTORY_BYTES];
    char secret[SHOAL_SECRET_BYTES_MAX + 1];
} shoal_job_record;

/* Initializes `job` with a random id and secret, this host's name and the current time. Does no
 * file I/O. */
void shoal_job_record_init(shoal_job_record *job, const char *name, const char *backend);

/* Creates the job directory (`directory`, or the default if that is nullptr), and writes the secret
 * and the record. The job stays locked until this process and its forks have exited. */
[[nodiscard]] shoal_code shoal_job_record_create(shoal_job_record *job, const char *directory,
                                                 shoal_error *error);

/* Acquires the same lock for a new launcher. Fails with SHOAL_ALREADY_EXISTS if it is held. */
[[nodiscard]] shoal_code shoal_job_record_lock(const shoal_job_record *job, shoal_error *error);

typedef enum shoal_lock_state {
    SHOAL_LOCK_FREE,
    SHOAL_LOCK_HELD,
    SHOAL_LOCK_UNKNOWN, /* The file system has no locks, or the lock file cannot be opened. */
} shoal_lock_state;

/* Tests the lock that shoal_job_record_create acquired. */
shoal_lock_state shoal_job_record_get_lock_state(const shoal_job_record *job);

/* Atomically replaces the file `name` in the job directory with `line` and a newline. */
[[nodiscard]] shoal_code shoal_job_record_write_file(const shoal_job_record *job, const char *name,
                                                     const char *line, shoal_error *error);

/* Atomically replaces job.json. */
[[nodiscard]] shoal_code shoal_job_record_save(const shoal_job_record *job, shoal_error *error);

/* Loads the job in `directory`. Returns SHOAL_NOT_FOUND if there is none. */
[[nodiscard]] shoal_code shoal_job_record_load(const char *directory, shoal_job_record *out,
                                               shoal_error *error);

/* Loads the user's job with `id`. Returns false if there is none. */
bool shoal_job_record_load_by_id(const char *id, shoal_job_record *out);

typedef shoal_code shoal_job_visitor(void *context, shoal_job_record *job, shoal_error *error);

/* Calls `visit` for each of the user's jobs, oldest first. Stops at the first error. */
[[nodiscard]] shoal_code shoal_job_record_for_each(shoal_job_visitor *visit, void *context,
                                                   shoal_error *error);

/* Moves the files of an ended job into a subdirectory named by its id, so that its directory can be
 * reused. */
[[nodiscard]] shoal_code shoal_job_record_archive(const shoal_job_record *job, shoal_error *error);

/* Removes the files that Shoal wrote, and then the directory if it is empty. */
[[nodiscard]] shoal_code shoal_job_record_remove(const shoal_job_record *job, shoal_error *error);

/* Formats the path of `name` in the job directory. Returns `path`. */
const char *shoal_job_record_get_path(const shoal_job_record *job, const char *name,
                                      char path[PATH_MAX]);

#endif
