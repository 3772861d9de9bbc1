/* Implements --file and --archive for backends whose tasks share the launcher's file system. The
 * tasks get a working directory laid out like a YARN container's, so that the same command line
 * works on every backend. */
#ifndef SHOAL_LAUNCH_JOB_STAGING_H
#define SHOAL_LAUNCH_JOB_STAGING_H

#include "launch/job/job_config.h"
#include "launch/job/job_record.h"

/* A file or archive, and its name in the tasks' working directory. */
typedef struct shoal_staged_file {
    char path[PATH_MAX]; /* Absolute. */
    char name[NAME_MAX + 1];
} shoal_staged_file;

/* Parses "PATH#NAME", or "PATH" to keep the base name. Fails if the file does not exist. */
[[nodiscard]] shoal_code shoal_staged_file_parse(const char *text, shoal_staged_file *out,
                                                 shoal_error *error);

/* Fails if a file or archive in `config` is missing, or if two have the same name. */
[[nodiscard]] shoal_code shoal_staging_check(const shoal_job_config *config, shoal_error *error);

/* Creates and fills the staging directory inside the job directory, and writes its path to
 * `directory`. Does nothing, and leaves `directory` unchanged, if there are no archives and all
 * files are already in the current directory. */
[[nodiscard]] shoal_code shoal_staging_create(const shoal_job_config *config,
                                              const shoal_job_record *job, char directory[PATH_MAX],
                                              shoal_error *error);

/* Unpacks the archive at `path` into the new directory `target`, with unzip or tar. */
[[nodiscard]] shoal_code shoal_staging_unpack_archive(char *path, char *target, shoal_error *error);

/* Removes the staged files that are unmodified, and then the staging directory if it is empty. */
void shoal_staging_remove(const shoal_job_record *job);

#endif
