#include "server/checkpoint/directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"

#define STATE_FILE "checkpoint"
#define NAME_PREFIX "shoal-"
#define PENDING_SUFFIX ".pending"
#define PATH_FIELD "model_checkpoint_path: \""

/* Larger numbers in file names are not those of saves. */
constexpr int64_t NUMBER_MAX = (int64_t)1 << 53;

/* An attempt fails only if another save reserves a number at the same time. */
constexpr unsigned RESERVE_ATTEMPTS_MAX = 100;

shoal_code shoal_checkpoint_directory_resolve(const shoal_path_allowlist *allowlist,
                                              const char *name, size_t name_bytes,
                                              shoal_checkpoint_directory *out, shoal_error *error)
{
    if (name_bytes == 0 || name_bytes >= PATH_MAX || strlen(name) != name_bytes) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the directory's name is empty, contains a NUL, or exceeds %d bytes",
                          PATH_MAX - 1);
    }
    shoal_file_name state_file;
    shoal_allowed_path resolved;
    int length = snprintf(state_file.text, sizeof state_file.text, "%s/" STATE_FILE, name);
    SHOAL_TRY(shoal_path_allowlist_check_prefix(allowlist, state_file.text, (size_t)length,
                                                &resolved, error));
    if (resolved.is_uri) {
        return shoal_fail(
            error, SHOAL_UNIMPLEMENTED,
            "%s is a URI, but the client saves and restores only in a mounted file system", name);
    }
    *strrchr(resolved.text, '/') = '\0';
    out->allowlist = allowlist;
    memcpy(out->path, resolved.text, sizeof out->path);
    return SHOAL_OK;
}

shoal_file_name shoal_checkpoint_directory_join(const shoal_checkpoint_directory *directory,
                                                const char *name)
{
    shoal_file_name path;
    int length = snprintf(path.text, sizeof path.text, "%s/", directory->path);
    snprintf(path.text + length, sizeof path.text - (size_t)length, "%s", name);
    return path;
}

static shoal_file_name format_name(const shoal_checkpoint_directory *directory, int64_t number,
                                   const char *suffix)
{
    char name[48];
    snprintf(name, sizeof name, NAME_PREFIX "%" PRId64 "%s", number, suffix);
    return shoal_checkpoint_directory_join(directory, name);
}

shoal_file_name shoal_checkpoint_directory_get_prefix(const shoal_checkpoint_directory *directory,
                                                      int64_t number)
{
    return format_name(directory, number, "");
}

/* Returns the number with which `name` starts, and sets `*suffix` to the rest, or returns 0. */
static int64_t parse_number(const char *name, const char **suffix)
{
    const char *digits = name + strlen(NAME_PREFIX);
    if (strncmp(name, NAME_PREFIX, strlen(NAME_PREFIX)) != 0 || *digits < '1' || *digits > '9') {
        return 0;
    }
    char *end;
    int64_t number = strtoll(digits, &end, 10);
    *suffix = end;
    return number < NUMBER_MAX ? number : 0;
}

/* Returns the number of the save that has written the file `name`, or 0. */
static int64_t parse_file_name(const char *name, bool *is_pending)
{
    const char *suffix = "";
    int64_t number = parse_number(name, &suffix);
    *is_pending = strcmp(suffix, PENDING_SUFFIX) == 0;
    bool is_known = *is_pending || strcmp(suffix, ".index") == 0 ||
                    strncmp(suffix, ".data-", strlen(".data-")) == 0 ||
                    strncmp(suffix, ".tempstate", strlen(".tempstate")) == 0;
    return is_known ? number : 0;
}

/* Sets `*out` to the path in the state file, which is a CheckpointState in text format. */
static shoal_code read_state(const shoal_checkpoint_directory *directory, shoal_file_name *out,
                             shoal_error *error)
{
    shoal_file_name name = shoal_checkpoint_directory_join(directory, STATE_FILE);
    shoal_input_file file;
    SHOAL_TRY(shoal_input_open(directory->allowlist, name.text, &file, error));
    size_t size_bytes = shoal_min(file.size_bytes, sizeof out->text - 1);
    uint32_t crc;
    shoal_code code = shoal_input_read(&file, 0, out->text, size_bytes, &crc, error);
    close(file.fd);
    SHOAL_TRY(code);

    out->text[size_bytes] = '\0';
    const char *start = out->text + strlen(PATH_FIELD);
    const char *end =
        strncmp(out->text, PATH_FIELD, strlen(PATH_FIELD)) == 0 ? strchr(start, '"') : nullptr;
    if (end == nullptr || end == start) {
        return shoal_fail(error, SHOAL_DATA_LOSS, "%s does not start with a model_checkpoint_path",
                          name.text);
    }
    memmove(out->text, start, (size_t)(end - start));
    out->text[end - start] = '\0';
    return SHOAL_OK;
}

shoal_code shoal_checkpoint_directory_find_current(const shoal_checkpoint_directory *directory,
                                                   shoal_file_name *prefix, shoal_error *error)
{
    shoal_file_name path;
    shoal_code code = read_state(directory, &path, error);
    if (code == SHOAL_NOT_FOUND) {
        return shoal_fail(error, SHOAL_NOT_FOUND, "there is no checkpoint in %s", directory->path);
    }
    SHOAL_TRY(code);
    *prefix = path.text[0] == '/' ? path : shoal_checkpoint_directory_join(directory, path.text);
    return SHOAL_OK;
}

int64_t shoal_checkpoint_directory_get_current(const shoal_checkpoint_directory *directory)
{
    shoal_file_name path;
    const char *suffix = "";
    int64_t number =
        read_state(directory, &path, nullptr) == SHOAL_OK ? parse_number(path.text, &suffix) : 0;
    return *suffix == '\0' ? number : 0;
}

/* Selects the files of the saves from `first` to `last`. */
typedef struct file_filter {
    int64_t first;
    int64_t last;
    bool only_pending;
} file_filter;

/* Deletes the files that `deleted` selects, and sets `*highest` to the highest number of any. */
static shoal_code scan_files(const shoal_checkpoint_directory *directory, file_filter deleted,
                             int64_t *highest, shoal_error *error)
{
    DIR *listing = opendir(directory->path);
    if (listing == nullptr) {
        return shoal_fail_errno(error, errno, "cannot list %s", directory->path);
    }
    shoal_code code = SHOAL_OK;
    *highest = 0;
    for (const struct dirent *entry; (entry = readdir(listing)) != nullptr;) {
        bool is_pending;
        int64_t number = parse_file_name(entry->d_name, &is_pending);
        *highest = number > *highest ? number : *highest;
        if (number > 0 && number >= deleted.first && number <= deleted.last &&
            (is_pending || !deleted.only_pending) &&
            unlinkat(dirfd(listing), entry->d_name, 0) != 0 && errno != ENOENT) {
            code = shoal_fail_errno(error, errno, "cannot delete %s/%s", directory->path,
                                    entry->d_name);
        }
    }
    closedir(listing);
    return code;
}

static shoal_code sync_directory(const char *path, shoal_error *error)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some file systems cannot synchronize a directory. */
    bool has_failed = fd < 0 || (fsync(fd) != 0 && errno != EINVAL);
    shoal_code code =
        has_failed ? shoal_fail_errno(error, errno, "cannot synchronize %s", path) : SHOAL_OK;
    if (fd >= 0) {
        close(fd);
    }
    return code;
}

/* Creates the directory, and makes each new path component durable. */
static shoal_code create_directory(const shoal_checkpoint_directory *directory, shoal_error *error)
{
    if (access(directory->path, F_OK) == 0) {
        return SHOAL_OK;
    }
    SHOAL_TRY(shoal_make_directories(directory->path, 0777, error));
    shoal_checkpoint_directory ancestor = *directory;
    for (char *slash; (slash = strrchr(ancestor.path, '/')) != nullptr && slash != ancestor.path;) {
        *slash = '\0';
        (void)sync_directory(ancestor.path, nullptr); /* One that existed may not be readable. */
    }
    return SHOAL_OK;
}

/* Sets `*is_created` unless the pending file of `number` exists. */
static shoal_code create_pending_file(const shoal_checkpoint_directory *directory, int64_t number,
                                      bool *is_created, shoal_error *error)
{
    shoal_file_name name = format_name(directory, number, PENDING_SUFFIX);
    int fd = open(name.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    *is_created = fd >= 0;
    if (fd < 0) {
        return errno == EEXIST ? SHOAL_OK
                               : shoal_fail_errno(error, errno, "cannot create %s", name.text);
    }
    shoal_code code = SHOAL_OK;
    if (dprintf(fd,
                PATH_FIELD NAME_PREFIX "%" PRId64 "\"\nall_model_checkpoint_paths: \"" NAME_PREFIX
                                       "%" PRId64 "\"\n",
                number, number) < 0 ||
        fsync(fd) != 0) {
        code = shoal_fail_errno(error, errno, "cannot write %s", name.text);
        unlink(name.text);
    }
    close(fd);
    return code;
}

shoal_code shoal_checkpoint_directory_reserve(const shoal_checkpoint_directory *directory,
                                              int64_t *number, shoal_error *error)
{
    SHOAL_TRY(create_directory(directory, error));
    for (unsigned attempt = 0; attempt < RESERVE_ATTEMPTS_MAX; attempt++) {
        int64_t highest;
        int64_t current = shoal_checkpoint_directory_get_current(directory);
        bool is_created;
        SHOAL_TRY(scan_files(directory, (file_filter){}, &highest, error));
        *number = (highest > current ? highest : current) + 1;
        SHOAL_TRY(create_pending_file(directory, *number, &is_created, error));
        /* Meanwhile another save may have used this number, or overtaken it. */
        if (is_created && shoal_checkpoint_directory_get_current(directory) < *number) {
            return SHOAL_OK;
        }
        if (is_created) {
            unlink(format_name(directory, *number, PENDING_SUFFIX).text);
        }
    }
    return shoal_fail(error, SHOAL_ABORTED, "too many concurrent saves in %s", directory->path);
}

bool shoal_checkpoint_directory_is_pending(const shoal_checkpoint_directory *directory,
                                           int64_t number)
{
    return access(format_name(directory, number, PENDING_SUFFIX).text, F_OK) == 0;
}

shoal_code shoal_checkpoint_directory_commit(const shoal_checkpoint_directory *directory,
                                             int64_t number, shoal_error *error)
{
    int64_t highest;
    shoal_file_name pending = format_name(directory, number, PENDING_SUFFIX);
    SHOAL_TRY(scan_files(directory, (file_filter){1, number - 1, true}, &highest, error));
    SHOAL_TRY(sync_directory(directory->path, error));
    if (rename(pending.text, shoal_checkpoint_directory_join(directory, STATE_FILE).text) != 0) {
        return shoal_fail_errno(error, errno, "cannot rename %s to " STATE_FILE, pending.text);
    }
    return sync_directory(directory->path, error);
}

void shoal_checkpoint_directory_clean(const shoal_checkpoint_directory *directory)
{
    int64_t highest;
    int64_t current = shoal_checkpoint_directory_get_current(directory);
    /* The server that committed `current` may have died before that was durable. */
    if (sync_directory(directory->path, nullptr) == SHOAL_OK) {
        (void)scan_files(directory, (file_filter){1, current - 1, false}, &highest, nullptr);
    }
}

void shoal_checkpoint_directory_abort(const shoal_checkpoint_directory *directory, int64_t number)
{
    int64_t highest;
    /* If the file is gone already, the save has committed, or a later one deletes its files. */
    if (unlink(format_name(directory, number, PENDING_SUFFIX).text) == 0) {
        (void)scan_files(directory, (file_filter){number, number, false}, &highest, nullptr);
    }
}
