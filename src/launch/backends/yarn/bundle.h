/* The bundle: the files that a job ships to YARN's nodes. The submitting process assembles it in a
 * staging directory, mostly from symbolic links, and YARN recreates the layout in every container:
 *
 *     runtime/      the command, its libraries, the jar, the job configuration and the secret
 *     files/        each --file, under the name that the user chose
 *     archive-N/    each --archive
 *     tensorflow/   --libtensorflow
 *
 * YARN writes the top-level names into a shell script, so the agent applies the user's names only
 * later. The ApplicationMaster receives only runtime/. */
#ifndef SHOAL_LAUNCH_BACKENDS_YARN_BUNDLE_H
#define SHOAL_LAUNCH_BACKENDS_YARN_BUNDLE_H

#include "launch/job/job_config.h"
#include "launch/job/job_record.h"

#define SHOAL_BUNDLE_JAR "runtime/shoal-yarn.jar"
#define SHOAL_BUNDLE_CONFIG "runtime/job-config"
#define SHOAL_BUNDLE_SECRET "runtime/secret"
#define SHOAL_BUNDLE_BIN "runtime/bin"
#define SHOAL_BUNDLE_LIB "runtime/lib"
#define SHOAL_BUNDLE_CONF "runtime/conf"
#define SHOAL_BUNDLE_FILES "files"
#define SHOAL_BUNDLE_ARCHIVE "archive-%zu"
#define SHOAL_BUNDLE_TENSORFLOW "tensorflow"
#define SHOAL_BUNDLE_LIBTENSORFLOW "libtensorflow.so"

/* ---- In the submitting process ---- */

/* Fails if YARN cannot unpack an archive, or if the program is a relative path outside the
 * bundle. */
[[nodiscard]] shoal_code shoal_bundle_check(const shoal_job_config *config, shoal_error *error);

/* Assembles the bundle inside the job directory, and writes its path to `staging_directory`. The
 * caller removes it with shoal_bundle_remove, even on failure. In the bundled configuration, files
 * and archives are reduced to their names. */
[[nodiscard]] shoal_code shoal_bundle_pack(const shoal_job_config *config,
                                           const shoal_job_record *job, const char *jar,
                                           char staging_directory[PATH_MAX], shoal_error *error);
void shoal_bundle_remove(const char *staging_directory);

/* ---- In a container, with its directory as the current one ---- */

/* Reads the job configuration and the secret. The caller frees `*config`. */
[[nodiscard]] shoal_code shoal_bundle_read(shoal_job_config **config,
                                           char secret[SHOAL_SECRET_BYTES_MAX + 1],
                                           shoal_error *error);

/* Creates the tasks' working directory and changes to it. Sets this process's environment so that
 * tasks find the bundled programs and libraries. */
[[nodiscard]] shoal_code shoal_bundle_unpack(const shoal_job_config *config, shoal_error *error);

#endif
