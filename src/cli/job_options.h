/* The options of `shoal run` and `shoal up`, and their conversion to a job configuration. */
#ifndef SHOAL_CLI_JOB_OPTIONS_H
#define SHOAL_CLI_JOB_OPTIONS_H

#include "cli/command.h"
#include "launch/backend.h"
#include "launch/util/string_list.h"

/* `config` points into the other fields, so the struct must not be moved or copied. */
typedef struct shoal_job_settings {
    shoal_job_config config;
    const shoal_backend *backend;
    const char *directory;
    const char *secret_file;

    /* Option values as given on the command line. */
    shoal_string_list roles;
    shoal_string_list servers;
    shoal_string_list memory;
    shoal_string_list cpus;
    shoal_string_list gpus;
    shoal_string_list environment;
    shoal_string_list files;
    shoal_string_list archives;
    shoal_string_list submit_options;
    shoal_string_list serve_arguments;
    uint32_t restarts;
    uint32_t spare_count;
    uint32_t replica_count; /* 0 unless it was given. */

    /* Storage for `config`. */
    shoal_role_config role_items[SHOAL_ROLES_MAX];
    shoal_role_config *role_list[SHOAL_ROLES_MAX];
    char name[SHOAL_JOB_NAME_BYTES_MAX + 1];
    char listen[SHOAL_HOST_PORT_TEXT_BYTES];
    char working_directory[PATH_MAX];
} shoal_job_settings;

/* The options that apply only to a job with a program. */
extern const shoal_option shoal_program_options[];

/* The options that apply to every job. */
extern const shoal_option shoal_job_options[];

/* Sets the defaults. */
void shoal_job_settings_init(shoal_job_settings *settings);

/* Validates the parsed options and completes `settings->config`, except for its id. Any failure is
 * a usage error. Borrows the `count` arguments in `program`; `count` is 0 for a job that has only
 * servers. */
[[nodiscard]] shoal_code shoal_job_settings_build_config(shoal_job_settings *settings,
                                                         char **program, size_t count,
                                                         shoal_error *error);

void shoal_job_settings_free(shoal_job_settings *settings);

#endif
