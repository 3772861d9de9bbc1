#include "launch/job/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "launch/util/string_list.h"

/* Created last. Its timestamp separates the staged files from those that the tasks wrote. */
#define STAMP_FILE ".staged"

shoal_code shoal_staged_file_parse(const char *text, shoal_staged_file *out, shoal_error *error)
{
    const char *separator = access(text, F_OK) == 0 ? nullptr : strrchr(text, '#');
    size_t length = separator != nullptr ? (size_t)(separator - text) : strlen(text);
    while (length > 1 && text[length - 1] == '/') {
        length--;
    }
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s", (int)length, text);
    if (realpath(path, out->path) == nullptr) {
        return shoal_fail_errno(error, errno, "cannot use %s", path);
    }

    const char *name = separator != nullptr ? separator + 1 : basename(path);
    if (name[strspn(name, ".")] == '\0' || strchr(name, '/') != nullptr ||
        strlen(name) > NAME_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "'%s' needs a plain file name in the tasks' directory; use PATH#NAME",
                          text);
    }
    memcpy(out->name, name, strlen(name) + 1);
    return SHOAL_OK;
}

/* Staged files are indexed with `config->files` first, followed by `config->archives`. */
static size_t count_staged_files(const shoal_job_config *config)
{
    return config->n_files + config->n_archives;
}

static shoal_code get_staged_file(const shoal_job_config *config, size_t index,
                                  shoal_staged_file *out, shoal_error *error)
{
    return shoal_staged_file_parse(
        index < config->n_files ? config->files[index] : config->archives[index - config->n_files],
        out, error);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

shoal_code shoal_staging_check(const shoal_job_config *config, shoal_error *error)
{
    shoal_string_list names = {};
    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < count_staged_files(config) && code == SHOAL_OK; i++) {
        shoal_staged_file staged_file = {};
        code = get_staged_file(config, i, &staged_file, error);
        shoal_string_list_add(&names, staged_file.name);
    }
    if (names.count > 1) {
        qsort(names.items, names.count, sizeof *names.items, compare_names);
    }
    for (size_t i = 1; i < names.count && code == SHOAL_OK; i++) {
        if (strcmp(names.items[i - 1], names.items[i]) == 0) {
            code =
                shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                           "two files are named %s; rename one, as in PATH#NAME", names.items[i]);
        }
    }
    shoal_string_list_free(&names);
    return code;
}

/* Returns whether there are no archives and every file is in the current directory under its staged
 * name. */
static bool can_skip_staging(const shoal_job_config *config)
{
    bool can_skip = config->n_archives == 0;
    for (size_t i = 0; i < config->n_files && can_skip; i++) {
        shoal_staged_file file;
        char local_path[PATH_MAX];
        can_skip = get_staged_file(config, i, &file, nullptr) == SHOAL_OK &&
                   realpath(file.name, local_path) != nullptr && strcmp(local_path, file.path) == 0;
    }
    return can_skip;
}

/* Formats the path of `name` in the staging directory, whose name includes the job id to make it
 * unique. Returns `path`. */
static char *get_staged_path(const shoal_job_record *job, const char *name, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/work-%s/%.*s", job->directory, job->id, NAME_MAX, name);
    return path;
}

shoal_code shoal_staging_unpack_archive(char *path, char *target, shoal_error *error)
{
    SHOAL_TRY(shoal_make_directories(target, SHOAL_JOB_DIRECTORY_MODE, error));
    const char *extension = strrchr(path, '.');
    char *unzip[] = {"unzip", "-qo", path, "-d", target, nullptr};
    char *tar[] = {"tar", "--no-same-owner", "-xf", path, "-C", target, nullptr};
    bool is_zip = extension && (!strcasecmp(extension, ".zip") || !strcasecmp(extension, ".jar"));
    char **command = is_zip ? unzip : tar;

    pid_t pid;
    int spawn_errno = posix_spawnp(&pid, command[0], nullptr, nullptr, command, environ);
    if (spawn_errno != 0) {
        return shoal_fail_errno(error, spawn_errno, "cannot run %s", command[0]);
    }
    int status = -1;
    waitpid(pid, &status, 0);
    return status == 0
               ? SHOAL_OK
               : shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s cannot unpack %s", command[0], path);
}

static shoal_code stage_files(const shoal_job_config *config, const shoal_job_record *job,
                              shoal_error *error)
{
    for (size_t i = 0; i < count_staged_files(config); i++) {
        shoal_staged_file staged_file;
        char target[PATH_MAX];
        SHOAL_TRY(get_staged_file(config, i, &staged_file, error));
        get_staged_path(job, staged_file.name, target);
        if (i >= config->n_files) {
            SHOAL_TRY(shoal_staging_unpack_archive(staged_file.path, target, error));
        } else if (symlink(staged_file.path, target) != 0) {
            return shoal_fail_errno(error, errno, "cannot create %s", target);
        }
    }
    return SHOAL_OK;
}

static bool is_before(struct timespec a, struct timespec b)
{
    return a.tv_sec != b.tv_sec ? a.tv_sec < b.tv_sec : a.tv_nsec < b.tv_nsec;
}

/* Returns whether `entry` is unmodified since staging. A ctime cannot be set back, so a file that a
 * task created, moved or modified has a ctime no earlier than `stamp`. If the two fall in the same
 * clock tick, an unpacked file is recognized by the older mtime from its archive. */
static bool is_unmodified(const struct stat *entry, struct timespec stamp)
{
    return !is_before(stamp, entry->st_ctim) &&
           (S_ISLNK(entry->st_mode) || is_before(entry->st_mtim, stamp));
}

/* Removes the staged files that are unmodified since `*stamp`, or all if `stamp` is nullptr, and
 * then the empty directories. */
static void remove_staged_files(const shoal_job_record *job, const struct timespec *stamp)
{
    char path[PATH_MAX];
    FTS *walk = fts_open((char *[]){get_staged_path(job, "", path), nullptr},
                         FTS_PHYSICAL | FTS_XDEV | FTS_NOCHDIR, nullptr);
    if (walk == nullptr) {
        return;
    }
    for (const FTSENT *entry; (entry = fts_read(walk)) != nullptr;) {
        bool is_file = entry->fts_info == FTS_F || entry->fts_info == FTS_SL;
        if (entry->fts_info == FTS_DP ||
            (is_file && (stamp == nullptr || is_unmodified(entry->fts_statp, *stamp)))) {
            remove(entry->fts_path); /* Fails for a directory that is not empty. */
        }
    }
    fts_close(walk);
}

static shoal_code create_stamp(const shoal_job_record *job, shoal_error *error)
{
    char path[PATH_MAX];
    int fd =
        open(get_staged_path(job, STAMP_FILE, path), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) {
        return shoal_fail_errno(error, errno, "cannot create %s", path);
    }
    close(fd);
    return SHOAL_OK;
}

shoal_code shoal_staging_create(const shoal_job_config *config, const shoal_job_record *job,
                                char directory[PATH_MAX], shoal_error *error)
{
    if (can_skip_staging(config)) {
        return SHOAL_OK;
    }
    SHOAL_TRY(shoal_make_directories(get_staged_path(job, "", directory), SHOAL_JOB_DIRECTORY_MODE,
                                     error));
    shoal_log(SHOAL_LOG_INFO,
              "the tasks run in %s, which contains only the --file and --archive inputs",
              directory);
    shoal_code code = stage_files(config, job, error);
    if (code == SHOAL_OK) {
        code = create_stamp(job, error);
    }
    if (code != SHOAL_OK) {
        remove_staged_files(job, nullptr);
    }
    return code;
}

void shoal_staging_remove(const shoal_job_record *job)
{
    char path[PATH_MAX];
    struct stat stamp;
    if (lstat(get_staged_path(job, STAMP_FILE, path), &stamp) != 0 || unlink(path) != 0) {
        return;
    }
    remove_staged_files(job, &stamp.st_ctim);
    if (access(get_staged_path(job, "", path), F_OK) == 0) {
        shoal_log(SHOAL_LOG_INFO, "the files that the tasks wrote are in %s", path);
    }
}
