#include "base/cgroup.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/macros.h"
#include "base/text.h"

constexpr size_t VALUE_TEXT_BYTES = 64;
constexpr size_t STATISTICS_TEXT_BYTES = 8 * SHOAL_KIB;

/* Version 1 reports the absence of a limit as a number close to 2^63. */
constexpr size_t UNLIMITED_BYTES_MIN = (size_t)1 << 62;

/* ---- Finding the cgroup ---- */

static FILE *open_process_file(const char *root, const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/proc/self/%s", root, name);
    return fopen(path, "re");
}

/* Returns whether the comma-separated `list` contains `item`. Modifies `list`. */
static bool has_item(char *list, const char *item)
{
    while (list != nullptr) {
        if (strcmp(strsep(&list, ","), item) == 0) {
            return true;
        }
    }
    return false;
}

/* Sets `path` to the cgroup's path in its hierarchy, and returns the hierarchy's version or 0. Each
 * line is "ID:CONTROLLERS:PATH". Version 2 has the controllers that no other line lists. */
static int read_membership(FILE *stream, const char *controller, char path[PATH_MAX])
{
    int version = 0;
    char *line = nullptr;
    size_t capacity = 0;
    while (version != 1 && getline(&line, &capacity, stream) > 0) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (rest == nullptr) {
            continue;
        }
        bool is_unified = *controllers == '\0';
        if (is_unified || has_item(controllers, controller)) {
            version = is_unified ? 2 : 1;
            snprintf(path, PATH_MAX, "%s", strsep(&rest, "\n"));
        }
    }
    free(line);
    return version;
}

/* Decodes in place the octal escapes, such as \040, of a path in mountinfo. */
static void unescape_path(char *path)
{
    char *out = path;
    while (*path != '\0') {
        if (*path == '\\' && strspn(path + 1, "01234567") >= 3) {
            *out++ = (char)strtol((char[]){path[1], path[2], path[3], '\0'}, nullptr, 8);
            path += 4;
        } else {
            *out++ = *path++;
        }
    }
    *out = '\0';
}

typedef struct mount_entry {
    char *root; /* The path in the hierarchy that is mounted. */
    char *mount_point;
    char *type;
    char *options;
} mount_entry;

/* Splits "ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS" in place. */
static bool parse_mount_entry(char *line, mount_entry *out)
{
    char *tail = strstr(line, " - ");
    if (tail == nullptr) {
        return false;
    }
    *tail = '\0';
    tail += strlen(" - ");
    for (int field = 0; field < 4; field++) {
        out->root = strsep(&line, " ");
    }
    out->mount_point = strsep(&line, " ");
    out->type = strsep(&tail, " ");
    strsep(&tail, " ");
    out->options = strsep(&tail, "\n");
    if (out->root == nullptr || out->mount_point == nullptr || out->options == nullptr) {
        return false;
    }
    unescape_path(out->root);
    unescape_path(out->mount_point);
    return true;
}

/* Returns the part of `path` below `ancestor`, which is empty or starts with a slash. Returns
 * nullptr if `path` is outside `ancestor`. */
static const char *get_relative_path(const char *path, const char *ancestor)
{
    size_t length = strcmp(ancestor, "/") == 0 ? 0 : strlen(ancestor);
    if (strncmp(path, ancestor, length) != 0) {
        return nullptr;
    }
    const char *rest = path + length;
    if (*rest == '\0' || strcmp(rest, "/") == 0) {
        return "";
    }
    bool is_outside_namespace = strcmp(rest, "/..") == 0 || shoal_starts_with(rest, "/../");
    return *rest == '/' && !is_outside_namespace ? rest : nullptr;
}

/* Sets `out` from the last mount that contains `path`, since a later mount hides an earlier one. */
static void find_directory(FILE *stream, const char *root, const char *controller, int version,
                           const char *path, shoal_cgroup *out)
{
    char *line = nullptr;
    size_t capacity = 0;
    while (getline(&line, &capacity, stream) > 0) {
        mount_entry entry;
        if (!parse_mount_entry(line, &entry) ||
            strcmp(entry.type, version == 1 ? "cgroup" : "cgroup2") != 0 ||
            (version == 1 && !has_item(entry.options, controller))) {
            continue;
        }
        const char *relative_path = get_relative_path(path, entry.root);
        if (relative_path != nullptr) {
            int length = snprintf(out->directory, sizeof out->directory, "%s%s%s", root,
                                  entry.mount_point, relative_path);
            out->version = (size_t)length < sizeof out->directory ? version : 0;
            out->mount_point_length = strlen(root) + strlen(entry.mount_point);
        }
    }
    free(line);
}

void shoal_cgroup_find(const char *root, const char *controller, shoal_cgroup *out)
{
    *out = (shoal_cgroup){};
    FILE *membership = open_process_file(root, "cgroup");
    if (membership == nullptr) {
        return;
    }
    char path[PATH_MAX];
    int version = read_membership(membership, controller, path);
    fclose(membership);

    FILE *mounts = version != 0 ? open_process_file(root, "mountinfo") : nullptr;
    if (mounts != nullptr) {
        find_directory(mounts, root, controller, version, path, out);
        fclose(mounts);
    }
}

/* ---- Reading its files ---- */

/* The cgroup or one of its ancestors: the first `length` bytes of its directory. A `length` of 0
 * ends the iteration. */
typedef struct cgroup_level {
    const shoal_cgroup *cgroup;
    size_t length;
} cgroup_level;

static cgroup_level get_leaf(const shoal_cgroup *cgroup)
{
    return (cgroup_level){cgroup, cgroup->version != 0 ? strlen(cgroup->directory) : 0};
}

static cgroup_level get_parent(cgroup_level level)
{
    if (level.length <= level.cgroup->mount_point_length) {
        return (cgroup_level){};
    }
    const char *last_slash = memrchr(level.cgroup->directory, '/', level.length);
    return (cgroup_level){level.cgroup, (size_t)(last_slash - level.cgroup->directory)};
}

static void read_text(cgroup_level level, const char *name, char *text, size_t capacity_bytes)
{
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof path, "%.*s/%s", (int)level.length, level.cgroup->directory, name);
    shoal_file_read_text(path, text, capacity_bytes);
}

/* Returns `fallback` unless `text` starts with a digit, which excludes "max" and "-1". */
static size_t parse_number(const char *text, size_t fallback)
{
    return *text >= '0' && *text <= '9' ? strtoull(text, nullptr, 10) : fallback;
}

static size_t read_number(cgroup_level level, const char *name, size_t fallback)
{
    char text[VALUE_TEXT_BYTES];
    read_text(level, name, text, sizeof text);
    return parse_number(text, fallback);
}

/* Returns the value in the line "KEY VALUE" of `text`, or `fallback`. */
static size_t find_statistic(const char *text, const char *key, size_t fallback)
{
    size_t key_length = strlen(key);
    for (const char *match = text; (match = strstr(match, key)) != nullptr; match += key_length) {
        if ((match == text || match[-1] == '\n') && match[key_length] == ' ') {
            return parse_number(match + key_length + 1, fallback);
        }
    }
    return fallback;
}

static double read_level_cpu_quota(cgroup_level level)
{
    size_t quota_us;
    size_t period_us;
    if (level.cgroup->version == 1) {
        quota_us = read_number(level, "cpu.cfs_quota_us", 0);
        period_us = read_number(level, "cpu.cfs_period_us", 0);
    } else {
        char text[VALUE_TEXT_BYTES];
        read_text(level, "cpu.max", text, sizeof text);
        const char *space = strchr(text, ' ');
        quota_us = parse_number(text, 0);
        period_us = space != nullptr ? parse_number(space + 1, 0) : 0;
    }
    return quota_us > 0 && period_us > 0 ? (double)quota_us / (double)period_us : (double)INFINITY;
}

double shoal_cgroup_read_cpu_quota(const shoal_cgroup *cgroup)
{
    double quota = (double)INFINITY;
    for (cgroup_level level = get_leaf(cgroup); level.length > 0; level = get_parent(level)) {
        double level_quota = read_level_cpu_quota(level);
        quota = level_quota < quota ? level_quota : quota;
    }
    return quota;
}

static size_t read_level_memory_limit(cgroup_level level)
{
    size_t limit_bytes;
    if (level.cgroup->version == 2) {
        limit_bytes = shoal_min(read_number(level, "memory.max", SIZE_MAX),
                                read_number(level, "memory.high", SIZE_MAX));
    } else {
        limit_bytes = read_number(level, "memory.limit_in_bytes", SIZE_MAX);
        if (level.length == level.cgroup->mount_point_length) {
            /* This statistic includes the ancestors that a container cannot see. */
            char text[STATISTICS_TEXT_BYTES];
            read_text(level, "memory.stat", text, sizeof text);
            limit_bytes =
                shoal_min(limit_bytes, find_statistic(text, "hierarchical_memory_limit", SIZE_MAX));
        }
    }
    return limit_bytes < UNLIMITED_BYTES_MIN ? limit_bytes : SIZE_MAX;
}

size_t shoal_cgroup_read_memory_limit(const shoal_cgroup *cgroup)
{
    size_t limit_bytes = SIZE_MAX;
    for (cgroup_level level = get_leaf(cgroup); level.length > 0; level = get_parent(level)) {
        limit_bytes = shoal_min(limit_bytes, read_level_memory_limit(level));
    }
    return limit_bytes;
}

/* Shared memory and tmpfs are not on the kernel's file lists, so they count as used. Version 1 does
 * not say how much kernel memory is reclaimable; when it is large, it is mostly cached inodes. */
static size_t read_unreclaimable_bytes(cgroup_level level)
{
    char text[STATISTICS_TEXT_BYTES];
    read_text(level, "memory.stat", text, sizeof text);
    if (level.cgroup->version == 1) {
        size_t cache_bytes = find_statistic(text, "total_active_file", 0) +
                             find_statistic(text, "total_inactive_file", 0) +
                             read_number(level, "memory.kmem.usage_in_bytes", 0);
        return shoal_saturating_subtract(read_number(level, "memory.usage_in_bytes", 0),
                                         cache_bytes);
    }
    size_t cache_bytes = find_statistic(text, "active_file", 0) +
                         find_statistic(text, "inactive_file", 0) +
                         find_statistic(text, "slab_reclaimable", 0);
    return shoal_saturating_subtract(read_number(level, "memory.current", 0), cache_bytes);
}

size_t shoal_cgroup_read_available_memory(const shoal_cgroup *cgroup)
{
    size_t available_bytes = SIZE_MAX;
    for (cgroup_level level = get_leaf(cgroup); level.length > 0; level = get_parent(level)) {
        size_t limit_bytes = read_level_memory_limit(level);
        if (limit_bytes != SIZE_MAX) {
            available_bytes =
                shoal_min(available_bytes,
                          shoal_saturating_subtract(limit_bytes, read_unreclaimable_bytes(level)));
        }
    }
    return available_bytes;
}
