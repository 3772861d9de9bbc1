#include "launch/job/job_record.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/secret.h"
#include "driver/monitor/event_writer.h"
#include "launch/job/log_stream_id.h"

constexpr int RECORD_VERSION = 1;

/* The files that Shoal creates in a job directory. The record is last, so that an interrupted
 * removal can be resumed. */
static const char *const job_files[] = {
    SHOAL_EVENTS_FILE,
    SHOAL_ROTATED_EVENTS_FILE,
    SHOAL_STATUS_FILE,
    SHOAL_STATUS_RESERVE_FILE,
    SHOAL_SUCCEEDED_MARKER_FILE,
    SHOAL_FAILED_MARKER_FILE,
    SHOAL_STOPPED_MARKER_FILE,
    SHOAL_REPORT_FILE,
    SHOAL_RECORD_DIRECTORY,
    SHOAL_SECRET_FILE,
    SHOAL_JOB_FILE,
};

/* The files that are written with shoal_file_replace. */
static const char *const replaced_files[] = {SHOAL_STATUS_FILE, SHOAL_REPORT_FILE, SHOAL_JOB_FILE};

#define STRING_FIELD(json_key, field)             \
    {.key = (json_key),                           \
     .offset = offsetof(shoal_job_record, field), \
     .size_bytes = sizeof(((shoal_job_record *)nullptr)->field)}

/* The keys are part of the on-disk format and do not follow the names of the fields. */
static const struct {
    const char *key;
    size_t offset;
    size_t size_bytes;
} string_fields[] = {
    STRING_FIELD("id", id),
    STRING_FIELD("name", name),
    STRING_FIELD("back_end", backend),
    STRING_FIELD("host", host),
    STRING_FIELD("driver", driver_address),
    STRING_FIELD("feed", log_service_address),
    STRING_FIELD("handle", backend_job_id),
};

const char *shoal_job_record_get_path(const shoal_job_record *job, const char *name,
                                      char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/%.*s", job->directory, NAME_MAX, name);
    return path;
}

/* Formats the path of the entry `id` in the user's state directory. Returns `path`. */
static const char *get_entry_path(const char *id, char path[PATH_MAX])
{
    const char *state = getenv("XDG_STATE_HOME");
    const char *home = getenv("HOME");
    if (state != nullptr && state[0] == '/') {
        snprintf(path, PATH_MAX, "%s/shoal/%s", state, id);
        return path;
    }
    if (home == nullptr || home[0] == '\0') {
        const struct passwd *user = getpwuid(geteuid());
        home = user != nullptr ? user->pw_dir : "";
    }
    snprintf(path, PATH_MAX, "%s/.local/state/shoal/%s", home, id);
    return path;
}

void shoal_job_record_init(shoal_job_record *job, const char *name, const char *backend)
{
    *job = (shoal_job_record){.started_ms = shoal_wall_ms()};
    uint32_t random_id;
    shoal_random_bytes(&random_id, sizeof random_id);
    snprintf(job->id, sizeof job->id, "%08x", random_id);
    snprintf(job->name, sizeof job->name, "%s", name);
    snprintf(job->backend, sizeof job->backend, "%s", backend);
    gethostname(job->host, sizeof job->host - 1);
    shoal_secret_generate(job->secret);
}

static shoal_code set_directory(shoal_job_record *job, const char *directory, shoal_error *error)
{
    char path[PATH_MAX];
    if (realpath(directory, path) == nullptr) {
        return shoal_fail_errno(error, errno, "cannot use the directory %s", directory);
    }
    if (strlen(path) >= sizeof job->directory) {
        return shoal_fail_errno(error, ENAMETOOLONG, "cannot use the job directory");
    }
    memcpy(job->directory, path, strlen(path) + 1);
    return SHOAL_OK;
}

/* Links `directory` into the state directory. Failure is only a warning, since the job can still be
 * selected by its directory. */
static void link_entry(const char *id, const char *directory)
{
    char entry[PATH_MAX];
    (void)shoal_make_directories(get_entry_path("", entry), SHOAL_JOB_DIRECTORY_MODE, nullptr);
    unlink(get_entry_path(id, entry));
    if (symlink(directory, entry) != 0) {
        shoal_log(SHOAL_LOG_WARNING, "'shoal list' will not show job %s: cannot create %s: %s", id,
                  entry, strerror(errno));
    }
}

/* Locks the file `path` until this process and its forks have exited, by leaving a descriptor open.
 * A file system without locks is not an error, since shoal_job_record_get_lock_state detects it. */
static shoal_code lock_until_exit(const char *path, shoal_error *error)
{
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) {
        return shoal_fail_errno(error, errno, "cannot lock %s", path);
    }
    if (flock(fd, LOCK_EX | LOCK_NB) == 0) {
        return SHOAL_OK;
    }
    int lock_errno = errno;
    close(fd);
    if (lock_errno == EWOULDBLOCK) {
        return shoal_fail(error, SHOAL_ALREADY_EXISTS, "cannot lock %s: another process holds it",
                          path);
    }
    bool is_unsupported = lock_errno == ENOSYS || lock_errno == EOPNOTSUPP || lock_errno == ENOLCK;
    if (!is_unsupported) {
        return shoal_fail_errno(error, lock_errno, "cannot lock %s", path);
    }
    shoal_log(SHOAL_LOG_WARNING,
              "cannot lock %s: %s; if the job is killed, 'shoal status' will notice only after "
              "some minutes",
              path, strerror(lock_errno));
    return SHOAL_OK;
}

shoal_code shoal_job_record_create(shoal_job_record *job, const char *directory, shoal_error *error)
{
    char path[PATH_MAX];
    const char *job_directory = directory != nullptr ? directory : get_entry_path(job->id, path);
    shoal_code code = shoal_make_directories(job_directory, SHOAL_JOB_DIRECTORY_MODE, error);
    if (code != SHOAL_OK) {
        shoal_error_prefix(error, "cannot create the job directory (set --dir)");
        return code;
    }
    SHOAL_TRY(set_directory(job, job_directory, error));
    for (size_t i = 0; i < SHOAL_COUNT_OF(job_files); i++) {
        if (access(shoal_job_record_get_path(job, job_files[i], path), F_OK) == 0) {
            return shoal_fail(error, SHOAL_ALREADY_EXISTS,
                              "%s already exists and would be overwritten; choose another --dir",
                              path);
        }
    }

    /* O_EXCL on the secret file decides between two jobs that race for one directory. */
    SHOAL_TRY(shoal_secret_write_file(shoal_job_record_get_path(job, SHOAL_SECRET_FILE, path),
                                      job->secret, error));
    code = lock_until_exit(path, error);
    if (code == SHOAL_OK) {
        code = shoal_job_record_save(job, error);
    }
    if (code != SHOAL_OK) {
        unlink(
            path); /* Without a record, nothing would remove it or allow reusing the directory. */
        return code;
    }
    if (directory != nullptr) {
        link_entry(job->id, job->directory);
    }
    return SHOAL_OK;
}

shoal_code shoal_job_record_lock(const shoal_job_record *job, shoal_error *error)
{
    char path[PATH_MAX];
    return lock_until_exit(shoal_job_record_get_path(job, SHOAL_SECRET_FILE, path), error);
}

shoal_lock_state shoal_job_record_get_lock_state(const shoal_job_record *job)
{
    char path[PATH_MAX];
    int fd = open(shoal_job_record_get_path(job, SHOAL_SECRET_FILE, path), O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return SHOAL_LOCK_UNKNOWN;
    }
    int lock_errno = flock(fd, LOCK_SH | LOCK_NB) == 0 ? 0 : errno;
    close(fd);
    if (lock_errno == 0) {
        return SHOAL_LOCK_FREE;
    }
    return lock_errno == EWOULDBLOCK ? SHOAL_LOCK_HELD : SHOAL_LOCK_UNKNOWN;
}

static void write_line(FILE *stream, void *line)
{
    fprintf(stream, "%s\n", (const char *)line);
}

shoal_code shoal_job_record_write_file(const shoal_job_record *job, const char *name,
                                       const char *line, shoal_error *error)
{
    char path[PATH_MAX];
    return shoal_file_replace(AT_FDCWD, shoal_job_record_get_path(job, name, path),
                              shoal_get_job_file_mode(job->directory), write_line, (void *)line,
                              error);
}

shoal_code shoal_job_record_save(const shoal_job_record *job, shoal_error *error)
{
    json_t *record = json_pack("{s:i, s:I}", "version", RECORD_VERSION, "started_ms",
                               (json_int_t)job->started_ms);
    int failed = 0;
    for (size_t i = 0; i < SHOAL_COUNT_OF(string_fields); i++) {
        failed |= json_object_set_new(record, string_fields[i].key,
                                      json_string((const char *)job + string_fields[i].offset));
    }

    char *text = failed ? nullptr : json_dumps(record, 0);
    shoal_code code = text != nullptr
                          ? shoal_job_record_write_file(job, SHOAL_JOB_FILE, text, error)
                          : shoal_fail_memory(error, "the job's record");
    free(text);
    json_decref(record);
    return code;
}

shoal_code shoal_job_record_load(const char *directory, shoal_job_record *out, shoal_error *error)
{
    *out = (shoal_job_record){};
    SHOAL_TRY(set_directory(out, directory, error));
    char path[PATH_MAX];
    if (access(shoal_job_record_get_path(out, SHOAL_JOB_FILE, path), R_OK) != 0) {
        return shoal_fail_errno(error, errno == ENOTDIR ? ENOENT : errno, "cannot read %s", path);
    }

    json_t *record = json_load_file(path, 0, nullptr);
    out->started_ms = (uint64_t)json_integer_value(json_object_get(record, "started_ms"));
    bool is_valid = json_integer_value(json_object_get(record, "version")) == RECORD_VERSION;
    for (size_t i = 0; is_valid && i < SHOAL_COUNT_OF(string_fields); i++) {
        const char *text = json_string_value(json_object_get(record, string_fields[i].key));
        is_valid = text != nullptr && strlen(text) < string_fields[i].size_bytes;
        if (is_valid) {
            memcpy((char *)out + string_fields[i].offset, text, strlen(text) + 1);
        }
    }
    json_decref(record);
    if (!is_valid || out->id[0] == '\0' || strpbrk(out->id, "/.") != nullptr) {
        return shoal_fail(error, SHOAL_DATA_LOSS, "%s is not a valid job record", path);
    }
    /* A missing secret is not an error: reading the logs does not need it. */
    (void)shoal_secret_read_file(shoal_job_record_get_path(out, SHOAL_SECRET_FILE, path),
                                 out->secret, nullptr);
    return SHOAL_OK;
}

typedef struct listed_job {
    uint64_t started_ms;
    const char *id;
} listed_job;

static int compare_start_times(const void *a, const void *b)
{
    uint64_t first = ((const listed_job *)a)->started_ms;
    uint64_t second = ((const listed_job *)b)->started_ms;
    return (first > second) - (first < second);
}

/* The entry may be a dangling link, or point to a directory that a later job has reused. */
bool shoal_job_record_load_by_id(const char *id, shoal_job_record *out)
{
    char path[PATH_MAX];
    return shoal_job_record_load(get_entry_path(id, path), out, nullptr) == SHOAL_OK &&
           strcmp(out->id, id) == 0;
}

shoal_code shoal_job_record_for_each(shoal_job_visitor *visit, void *context, shoal_error *error)
{
    char path[PATH_MAX];
    struct dirent **entries;
    int entry_count = scandir(get_entry_path("", path), &entries, nullptr, nullptr);
    if (entry_count < 0) {
        return errno == ENOENT ? SHOAL_OK : shoal_fail_errno(error, errno, "cannot read %s", path);
    }

    shoal_job_record job;
    size_t count = 0;
    listed_job *jobs = calloc((size_t)entry_count + 1, sizeof *jobs);
    shoal_code code = jobs != nullptr ? SHOAL_OK : shoal_fail_memory(error, "the list of jobs");
    if (jobs != nullptr) {
        for (int i = 0; i < entry_count; i++) {
            if (shoal_job_record_load_by_id(entries[i]->d_name, &job)) {
                jobs[count++] = (listed_job){job.started_ms, entries[i]->d_name};
            }
        }
        qsort(jobs, count, sizeof *jobs, compare_start_times);
    }
    for (size_t i = 0; i < count && code == SHOAL_OK; i++) {
        code =
            shoal_job_record_load_by_id(jobs[i].id, &job) ? visit(context, &job, error) : SHOAL_OK;
    }

    free(jobs);
    for (int i = 0; i < entry_count; i++) {
        free(entries[i]);
    }
    free(entries);
    return code;
}

static bool is_log_file(const char *file)
{
    char name[NAME_MAX + 1];
    const char *extension = strrchr(file, '.');
    bool has_suffix = extension != nullptr && (strcmp(extension, SHOAL_ROTATED_LOG_SUFFIX) == 0 ||
                                               strcmp(extension, SHOAL_ERROR_FILE_SUFFIX) == 0);
    snprintf(name, sizeof name, "%.*s", has_suffix ? (int)(extension - file) : NAME_MAX, file);
    shoal_log_stream_id stream;
    return shoal_log_stream_parse_name(name, &stream);
}

/* Moves the job's file `name` to the same relative path in `destination`, or removes it if
 * `destination` is nullptr. */
static shoal_code move_or_remove_file(const shoal_job_record *job,
                                      const shoal_job_record *destination, const char *name,
                                      shoal_error *error)
{
    char path[PATH_MAX];
    char target[PATH_MAX];
    shoal_job_record_get_path(job, name, path);
    int result = destination != nullptr
                     ? rename(path, shoal_job_record_get_path(destination, name, target))
                     : unlink(path);
    return result == 0 || errno == ENOENT ? SHOAL_OK
                                          : shoal_fail_errno(error, errno, "cannot %s %s",
                                                             destination ? "move" : "remove", path);
}

/* Removes the temporary files of a launcher that was killed while it replaced a file. */
static void remove_temporary_files(const shoal_job_record *job)
{
    DIR *directory = opendir(job->directory);
    if (directory == nullptr) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(directory)) != nullptr;) {
        for (size_t i = 0; i < SHOAL_COUNT_OF(replaced_files); i++) {
            if (shoal_file_is_temporary(entry->d_name, replaced_files[i])) {
                unlinkat(dirfd(directory), entry->d_name, 0);
            }
        }
    }
    closedir(directory);
}

static void remove_record_directory(const shoal_job_record *job)
{
    char path[PATH_MAX];
    DIR *directory = opendir(shoal_job_record_get_path(job, SHOAL_RECORD_DIRECTORY, path));
    if (directory == nullptr) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(directory)) != nullptr;) {
        unlinkat(dirfd(directory), entry->d_name, 0);
    }
    closedir(directory);
    rmdir(path);
}

/* Applies move_or_remove_file to Shoal's files only: a directory given with --dir may also contain
 * the user's. */
static shoal_code move_or_remove_files(const shoal_job_record *job,
                                       const shoal_job_record *destination, shoal_error *error)
{
    remove_temporary_files(job);
    if (destination == nullptr) {
        remove_record_directory(job);
    }
    char path[PATH_MAX];
    shoal_code code = SHOAL_OK;
    DIR *logs = opendir(shoal_job_record_get_path(job, SHOAL_LOGS_DIRECTORY, path));
    if (logs != nullptr) {
        for (const struct dirent *entry; code == SHOAL_OK && (entry = readdir(logs)) != nullptr;) {
            char name[sizeof SHOAL_LOGS_DIRECTORY + NAME_MAX + 1];
            snprintf(name, sizeof name, SHOAL_LOGS_DIRECTORY "/%s", entry->d_name);
            code = is_log_file(entry->d_name) ? move_or_remove_file(job, destination, name, error)
                                              : SHOAL_OK;
        }
        closedir(logs);
        rmdir(path);
    }
    for (size_t i = 0; code == SHOAL_OK && i < SHOAL_COUNT_OF(job_files); i++) {
        code = move_or_remove_file(job, destination, job_files[i], error);
    }
    return code;
}

shoal_code shoal_job_record_archive(const shoal_job_record *job, shoal_error *error)
{
    char path[PATH_MAX];
    shoal_job_record destination = *job;
    SHOAL_TRY(shoal_make_directories(shoal_job_record_get_path(job, job->id, path),
                                     SHOAL_JOB_DIRECTORY_MODE, error));
    SHOAL_TRY(set_directory(&destination, path, error));
    SHOAL_TRY(
        shoal_make_directories(shoal_job_record_get_path(&destination, SHOAL_LOGS_DIRECTORY, path),
                               SHOAL_JOB_DIRECTORY_MODE, error));
    SHOAL_TRY(move_or_remove_files(job, &destination, error));
    link_entry(destination.id, destination.directory);
    return SHOAL_OK;
}

shoal_code shoal_job_record_remove(const shoal_job_record *job, shoal_error *error)
{
    SHOAL_TRY(move_or_remove_files(job, nullptr, error));
    char entry[PATH_MAX];
    unlink(get_entry_path(job->id, entry));
    rmdir(job->directory);
    return SHOAL_OK;
}
