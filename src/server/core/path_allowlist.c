#include "server/core/path_allowlist.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"

struct shoal_path_allowlist {
    char working_directory[PATH_MAX];
    size_t count;
    shoal_allowed_path allowed[];
};

/* Returns the length of the "scheme://" prefix of `name`, or 0. The grammar must match
 * TensorFlow's: a name that is a URI here and a local path there would bypass the allowlist. */
static size_t get_scheme_length(const char *name)
{
    static const char letters[] = SHOAL_LETTERS "0123456789.";
    size_t length = strspn(name, letters);
    bool is_scheme = isalpha((unsigned char)name[0]) && shoal_starts_with(name + length, "://");
    return is_scheme ? length + 3 : 0;
}

/* Copies `name` to `out`, converting a file: URI to its path. */
static shoal_code parse_path(const char *name, size_t name_bytes, shoal_allowed_path *out,
                             shoal_error *error)
{
    if (name_bytes == 0 || memchr(name, '\0', name_bytes) != nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a path is empty or contains a NUL byte");
    }
    if (name_bytes >= sizeof out->text) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a path of %zu bytes exceeds the limit of %zu", name_bytes,
                          sizeof out->text - 1);
    }
    memcpy(out->text, name, name_bytes);
    out->text[name_bytes] = '\0';

    size_t scheme = get_scheme_length(out->text);
    out->is_uri = scheme > 0 && strncmp(out->text, "file://", scheme) != 0;
    if (scheme > 0 && !out->is_uri) {
        const char *path = strchrnul(out->text + scheme, '/');
        memmove(out->text, path, strlen(path) + 1);
    }
    return SHOAL_OK;
}

/* Appends the component `name` to `path`. Returns false if the result exceeds PATH_MAX. */
static bool append_component(char path[PATH_MAX], const char *name)
{
    size_t length = strlen(path);
    const char *slash = path[length - 1] == '/' ? "" : "/";
    return (size_t)snprintf(path + length, PATH_MAX - length, "%s%s", slash, name) <
           PATH_MAX - length;
}

/* Applies the component `name` to the resolved `path`, following a symbolic link. Returns false and
 * sets errno if the result is too long or the link cannot be resolved. */
static bool resolve_component(char path[PATH_MAX], const char *name)
{
    if (strcmp(name, ".") == 0) {
        return true;
    }
    if (strcmp(name, "..") == 0) {
        char *slash = strrchr(path, '/');
        slash[slash == path] = '\0';
        return true;
    }
    if (!append_component(path, name)) {
        errno = ENAMETOOLONG;
        return false;
    }

    struct stat status;
    if (lstat(path, &status) != 0 || !S_ISLNK(status.st_mode)) {
        return true;
    }
    char target[PATH_MAX];
    if (realpath(path, target) == nullptr) {
        return false;
    }
    memcpy(path, target, strlen(target) + 1);
    return true;
}

/* Like realpath(), but trailing components need not exist. Modifies `name`. */
static bool resolve_path(const char *working_directory, char *name, char out[PATH_MAX])
{
    snprintf(out, PATH_MAX, "%s", name[0] == '/' ? "/" : working_directory);
    char *tokenizer_state = nullptr;
    for (char *component = strtok_r(name, "/", &tokenizer_state); component;
         component = strtok_r(nullptr, "/", &tokenizer_state)) {
        if (!resolve_component(out, component)) {
            return false;
        }
    }
    return true;
}

static bool is_under_directory(const char *path, const char *directory)
{
    size_t length = strlen(directory);
    return strncmp(path, directory, length) == 0 &&
           (directory[length - 1] == '/' || path[length] == '/');
}

/* Returns whether `uri` may contain a ".." component, literal or encoded. Symbolic links on a
 * remote file system cannot be checked. */
static bool may_traverse_upward(const char *uri)
{
    return strstr(uri, "/../") || strcmp(strrchr(uri, '/'), "/..") == 0 || strchr(uri, '\\') ||
           strcasestr(uri, "%2e") || strcasestr(uri, "%2f");
}

static bool is_path_allowed(const shoal_path_allowlist *allowlist, const shoal_allowed_path *path)
{
    if (path->is_uri && may_traverse_upward(path->text)) {
        return false;
    }
    for (size_t i = 0; i < allowlist->count; i++) {
        if (is_under_directory(path->text, allowlist->allowed[i].text)) {
            return true;
        }
    }
    /* "/" is excluded: it is the default working directory of containers and services. */
    return strcmp(allowlist->working_directory, "/") != 0 &&
           is_under_directory(path->text, allowlist->working_directory);
}

static shoal_code check_path(const shoal_path_allowlist *allowlist, const char *name,
                             size_t name_bytes, bool is_prefix, shoal_allowed_path *out,
                             shoal_error *error)
{
    shoal_allowed_path parsed;
    SHOAL_TRY(parse_path(name, name_bytes, &parsed, error));

    bool is_resolved = true;
    out->is_uri = parsed.is_uri;
    if (parsed.is_uri) {
        memcpy(out->text, parsed.text, strlen(parsed.text) + 1);
    } else if (is_prefix) {
        char *slash = strrchr(parsed.text, '/');
        char *last = slash ? slash + 1 : parsed.text;
        char stem[PATH_MAX];
        memcpy(stem, last, strlen(last) + 1);
        *last = '\0';
        is_resolved = resolve_path(allowlist->working_directory, parsed.text, out->text) &&
                      append_component(out->text, stem);
    } else {
        is_resolved = resolve_path(allowlist->working_directory, parsed.text, out->text);
    }

    /* All rejections share one error, so that it reveals nothing about files outside the
     * allowlist. */
    if (!is_resolved || !is_path_allowed(allowlist, out)) {
        return shoal_fail(error, SHOAL_PERMISSION_DENIED,
                          "the path %.*s is outside the directories that this server may use; "
                          "start the server with --allow-dir to add one",
                          (int)name_bytes, name);
    }
    return SHOAL_OK;
}

shoal_code shoal_path_allowlist_check_file(const shoal_path_allowlist *allowlist, const char *name,
                                           size_t name_bytes, shoal_allowed_path *out,
                                           shoal_error *error)
{
    return check_path(allowlist, name, name_bytes, false, out, error);
}

shoal_code shoal_path_allowlist_check_prefix(const shoal_path_allowlist *allowlist,
                                             const char *name, size_t name_bytes,
                                             shoal_allowed_path *out, shoal_error *error)
{
    return check_path(allowlist, name, name_bytes, true, out, error);
}

static shoal_code resolve_allowed_directory(const char *working_directory, const char *name,
                                            shoal_allowed_path *out, shoal_error *error)
{
    shoal_allowed_path parsed;
    SHOAL_TRY(parse_path(name, strlen(name), &parsed, error));
    *out = parsed;
    if (!parsed.is_uri && !resolve_path(working_directory, parsed.text, out->text)) {
        return shoal_fail_errno(error, errno, "cannot resolve %s", name);
    }
    return SHOAL_OK;
}

shoal_code shoal_path_allowlist_new(const char *const *allowed, size_t count,
                                    shoal_path_allowlist **out, shoal_error *error)
{
    shoal_path_allowlist *allowlist =
        calloc(1, sizeof *allowlist + count * sizeof(shoal_allowed_path));
    if (allowlist == nullptr) {
        return shoal_fail_memory(error, "the allowed directories");
    }
    /* Treats a deleted working directory as "/", which allows no path. */
    if (getcwd(allowlist->working_directory, sizeof allowlist->working_directory) == nullptr) {
        memcpy(allowlist->working_directory, "/", sizeof "/");
    }

    allowlist->count = count;
    for (size_t i = 0; i < count; i++) {
        shoal_code code = resolve_allowed_directory(allowlist->working_directory, allowed[i],
                                                    &allowlist->allowed[i], error);
        if (code != SHOAL_OK) {
            shoal_error_prefix(error, "--allow-dir");
            free(allowlist);
            return code;
        }
    }
    *out = allowlist;
    return SHOAL_OK;
}

void shoal_path_allowlist_free(shoal_path_allowlist *allowlist)
{
    free(allowlist);
}
