/* Fuzzes the input as the NUL-separated contents of a process's cgroup files. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/cgroup.h"
#include "base/file.h"
#include "base/macros.h"
#include "fuzz/fuzz.h"

static const char *const FILE_NAMES[] = {
    "proc/self/cgroup", "proc/self/mountinfo", "cpu.max",          "memory.max",
    "memory.current",   "memory.stat",         "cpu.cfs_quota_us", "memory.limit_in_bytes",
};

static char root[] = "/tmp/shoal-fuzz-cgroup-XXXXXX";

static const char *format_path(const char *name)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    return path;
}

static void remove_tree(void)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(FILE_NAMES); i++) {
        unlink(format_path(FILE_NAMES[i]));
    }
    rmdir(format_path("proc/self"));
    rmdir(format_path("proc"));
    rmdir(root);
}

static void write_tree(const char *text, size_t size_bytes)
{
    static bool is_created;
    if (!is_created) {
        require(mkdtemp(root) != nullptr && atexit(remove_tree) == 0);
        require(shoal_make_directories(format_path("proc/self"), 0700, nullptr) == SHOAL_OK);
        is_created = true;
    }
    for (size_t i = 0; i < SHOAL_COUNT_OF(FILE_NAMES); i++) {
        size_t length = strnlen(text, size_bytes);
        FILE *stream = fopen(format_path(FILE_NAMES[i]), "w");
        require(stream != nullptr && fwrite(text, 1, length, stream) == length);
        require(fclose(stream) == 0);
        size_t consumed_bytes = shoal_min(length + 1, size_bytes);
        text += consumed_bytes;
        size_bytes -= consumed_bytes;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    write_tree((const char *)data, size_bytes);
    shoal_cgroup cgroup;
    shoal_cgroup_find(root, "cpu", &cgroup);
    require(shoal_cgroup_read_cpu_quota(&cgroup) > 0);
    shoal_cgroup_find(root, "memory", &cgroup);
    require(shoal_cgroup_read_available_memory(&cgroup) <= shoal_cgroup_read_memory_limit(&cgroup));
    return 0;
}
