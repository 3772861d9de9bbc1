/* Reads limits from directory trees that imitate /proc and /sys/fs/cgroup. */
#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/cgroup.h"
#include "base/file.h"
#include "check.h"

#define UNIFIED_MOUNT "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

static char root[64];

static int create_root(void **)
{
    snprintf(root, sizeof root, "/tmp/shoal-cgroup-XXXXXX");
    return mkdtemp(root) == nullptr;
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
    return remove(path);
}

static int remove_root(void **)
{
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void write_file(const char *directory, const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, directory);
    assert_int_equal(shoal_make_directories(path, 0700, nullptr), SHOAL_OK);
    snprintf(path, sizeof path, "%s/%s/%s", root, directory, name);
    FILE *stream = assert_stream_opened(fopen(path, "w"));
    fputs(text, stream);
    assert_int_equal(fclose(stream), 0);
}

static void write_process_files(const char *membership, const char *mounts)
{
    write_file("proc/self", "cgroup", membership);
    write_file("proc/self", "mountinfo", mounts);
}

static void assert_memory(size_t expected_limit_bytes, size_t expected_available_bytes)
{
    shoal_cgroup cgroup;
    shoal_cgroup_find(root, "memory", &cgroup);
    assert_int_equal(shoal_cgroup_read_memory_limit(&cgroup), expected_limit_bytes);
    assert_int_equal(shoal_cgroup_read_available_memory(&cgroup), expected_available_bytes);
}

static void assert_cpu_quota(double expected_quota)
{
    shoal_cgroup cgroup;
    shoal_cgroup_find(root, "cpu", &cgroup);
    double quota = shoal_cgroup_read_cpu_quota(&cgroup);
    assert_memory_equal(&quota, &expected_quota, sizeof quota);
}

TEST(version_2_applies_limits_of_ancestors)
{
    write_process_files("0::/job/step/task\n", UNIFIED_MOUNT);
    write_file("cg/job/step/task", "memory.max", "max\n");
    write_file("cg/job/step/task", "cpu.max", "max 100000\n");
    assert_memory(SIZE_MAX, SIZE_MAX);
    assert_cpu_quota((double)INFINITY);

    write_file("cg/job", "memory.max", "9000\n");
    write_file("cg/job", "cpu.max", "25000 100000\n");
    write_file("cg/job/step", "cpu.max", "150000 50000\n");
    assert_memory(9000, 9000);
    assert_cpu_quota(0.25);

    write_file("cg/job/step", "memory.high", "5000\n");
    assert_memory(5000, 5000);
}

TEST(version_2_counts_usage_of_siblings_but_not_caches)
{
    write_process_files("0::/job/task\n", UNIFIED_MOUNT);
    write_file("cg/job/task", "memory.max", "5000\n");
    write_file("cg/job/task", "memory.current", "1000\n");
    write_file("cg/job", "memory.max", "9000\n");
    write_file("cg/job", "memory.current", "8900\n");
    write_file("cg/job", "memory.stat",
               "file 2300\nshmem 2000\ninactive_file 200\nactive_file 100\nslab_reclaimable 30\n");
    assert_memory(5000, 430);

    write_file("cg/job", "memory.current", "9500\n");
    assert_memory(5000, 0);
}

TEST(cgroup_namespace_has_limits_at_mount_point)
{
    write_process_files("0::/\n", UNIFIED_MOUNT);
    write_file("cg", "memory.max", "4096\n");
    write_file("", "memory.max", "1\n");
    assert_memory(4096, 4096);

    write_process_files("0::/../other\n", UNIFIED_MOUNT);
    assert_memory(SIZE_MAX, SIZE_MAX);
}

TEST(version_1_takes_precedence_in_hybrid_hierarchy)
{
    write_process_files("5:cpuset:/\n4:memory:/a:b/c\n3:cpu,cpuacct:/a\n0::/\n", UNIFIED_MOUNT
                        "31 24 0:27 / /v1/cpu\\040time rw - cgroup cgroup rw,cpu,cpuacct\n"
                        "32 24 0:28 / /v1/cpuset rw - cgroup cgroup rw,cpuset\n"
                        "33 24 0:29 / /v1/memory rw - cgroup cgroup rw,memory\n");
    write_file("v1/memory/a:b/c", "memory.limit_in_bytes", "9223372036854771712\n");
    write_file("v1/cpu time/a", "cpu.cfs_quota_us", "-1\n");
    write_file("v1/cpu time/a", "cpu.cfs_period_us", "100000\n");
    assert_memory(SIZE_MAX, SIZE_MAX);
    assert_cpu_quota((double)INFINITY);

    write_file("v1/memory/a:b", "memory.limit_in_bytes", "8000\n");
    write_file("v1/memory/a:b", "memory.usage_in_bytes", "7000\n");
    write_file("v1/memory/a:b", "memory.stat",
               "active_file 1\ntotal_inactive_file 500\ntotal_active_file 40\n");
    write_file("v1/cpu time/a", "cpu.cfs_quota_us", "150000\n");
    assert_memory(8000, 1540);
    assert_cpu_quota(1.5);
}

TEST(version_1_container_mounts_a_subtree)
{
    write_process_files("4:memory:/docker/12/task\n",
                        "33 24 0:29 /docker/12 /memory ro - cgroup cgroup rw,memory\n"
                        "34 24 0:29 /docker/1 /other ro - cgroup cgroup rw,memory\n");
    write_file("memory/task", "memory.limit_in_bytes", "8000\n");
    assert_memory(8000, 8000);

    write_file("memory", "memory.stat", "hierarchical_memory_limit 6000\n");
    assert_memory(6000, 6000);
}

TEST(missing_or_malformed_files_set_no_limit)
{
    assert_memory(SIZE_MAX, SIZE_MAX);

    write_process_files("text\n:\n0::/job\n", " - \n1 2 - cgroup2\n" UNIFIED_MOUNT);
    write_file("cg/job", "memory.max", "");
    write_file("cg/job", "cpu.max", "5000 0\n");
    assert_memory(SIZE_MAX, SIZE_MAX);
    assert_cpu_quota((double)INFINITY);
}

#define TREE_TEST(name) cmocka_unit_test_setup_teardown(name, create_root, remove_root)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TREE_TEST(version_2_applies_limits_of_ancestors),
        TREE_TEST(version_2_counts_usage_of_siblings_but_not_caches),
        TREE_TEST(cgroup_namespace_has_limits_at_mount_point),
        TREE_TEST(version_1_takes_precedence_in_hybrid_hierarchy),
        TREE_TEST(version_1_container_mounts_a_subtree),
        TREE_TEST(missing_or_malformed_files_set_no_limit),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
