#include <sys/stat.h>

#include "base/macros.h"
#include "checkpoint/temp_directory.h"
#include "server/core/path_allowlist.h"

typedef struct path_case {
    const char *name;
    const char *as_file; /* The suffix of the resolved path, or nullptr if denied. */
    const char *as_prefix;
} path_case;

static void check_result(shoal_code code, const shoal_allowed_path *path, const shoal_error *error,
                         const char *name, const char *expected_suffix)
{
    if (code != (expected_suffix != nullptr ? SHOAL_OK : SHOAL_PERMISSION_DENIED)) {
        fail_msg("path %s: unexpected code %s", name, shoal_code_name(code));
    }
    if (expected_suffix != nullptr) {
        assert_string_equal(path->text + strlen(path->text) - strlen(expected_suffix),
                            expected_suffix);
    } else {
        assert_contains(error->message, "--allow-dir");
    }
}

static void check_cases(const char *const *allowed, size_t allowed_count, const path_case *cases,
                        size_t count)
{
    shoal_path_allowlist *allowlist;
    shoal_error error;
    shoal_allowed_path path;
    assert_ok(shoal_path_allowlist_new(allowed, allowed_count, &allowlist, &error), &error);
    for (const path_case *current = cases; current < cases + count; current++) {
        size_t length = strlen(current->name);
        check_result(
            shoal_path_allowlist_check_file(allowlist, current->name, length, &path, &error), &path,
            &error, current->name, current->as_file);
        check_result(
            shoal_path_allowlist_check_prefix(allowlist, current->name, length, &path, &error),
            &path, &error, current->name, current->as_prefix);
    }
    shoal_path_allowlist_free(allowlist);
}

TEST(dot_components_and_symlinks_are_resolved)
{
    assert_false(mkdir("work", 0700) || mkdir("outside", 0700) || mkdir("shared", 0700));
    assert_false(chdir("work") || symlink("../outside", "out") || symlink("../shared", "in") ||
                 symlink("../outside/new", "dangling") || symlink("loop", "loop"));
    static const path_case cases[] = {
        {"a", "/work/a", "/work/a"},         {"./new//deep/../a", "/work/new/a", "/work/new/a"},
        {"new/", "/work/new", "/work/new/"}, {"../work/a", "/work/a", "/work/a"},
        {"in/a", "/shared/a", "/shared/a"},  {"../later/a", "/later/a", "/later/a"},
        {"out", nullptr, "/work/out"},       {"..", nullptr, "/work/.."},
        {"../a", nullptr, nullptr},          {"../work", nullptr, nullptr},
        {"../work-2/a", nullptr, nullptr},   {"out/a", nullptr, nullptr},
        {"in/../a", nullptr, nullptr},       {"new/../out/a", nullptr, nullptr},
        {"dangling/a", nullptr, nullptr},    {"loop/a", nullptr, nullptr},
        {"/../a", nullptr, nullptr},         {"file:///a", nullptr, nullptr},
    };
    check_cases((const char *[]){"in/", "../later"}, 2, cases, SHOAL_COUNT_OF(cases));
}

TEST(uri_requires_an_allowed_prefix)
{
    static const path_case cases[] = {
        {"hdfs://name/jobs/a", "hdfs://name/jobs/a", "hdfs://name/jobs/a"},
        {"gs://any/a", "gs://any/a", "gs://any/a"},
        {"file://host/data/a", "/data/a", "/data/a"},
        {"not-a-scheme://a", "/not-a-scheme:/a", "/not-a-scheme:/a"},
        {"hdfs://name/jobs", nullptr, nullptr},
        {"hdfs://name/jobs-2/a", nullptr, nullptr},
        {"hdfs://name/jobs/../a", nullptr, nullptr},
        {"hdfs://name/jobs/%2E%2E/a", nullptr, nullptr},
        {"hdfs://other/jobs/a", nullptr, nullptr},
        {"s3://name/jobs/a", nullptr, nullptr},
    };
    check_cases((const char *[]){"hdfs://name/jobs", "gs://", "file:///data"}, 3, cases,
                SHOAL_COUNT_OF(cases));
}

TEST(root_directory_must_be_allowed_explicitly)
{
    assert_false(chdir("/"));
    check_cases(nullptr, 0, &(path_case){.name = "a"}, 1);
    check_cases((const char *[]){"/"}, 1, &(path_case){"a", "/a", "/a"}, 1);
}

TEST(malformed_paths_are_invalid)
{
    shoal_path_allowlist *allowlist;
    shoal_allowed_path path;
    char overlong_path[PATH_MAX];
    memset(overlong_path, 'a', sizeof overlong_path);
    assert_int_equal(shoal_path_allowlist_new((const char *[]){""}, 1, &allowlist, nullptr),
                     SHOAL_INVALID_ARGUMENT);
    assert_int_equal(shoal_path_allowlist_new(nullptr, 0, &allowlist, nullptr), SHOAL_OK);
    assert_int_equal(shoal_path_allowlist_check_file(allowlist, "a\0b", 3, &path, nullptr),
                     SHOAL_INVALID_ARGUMENT);
    assert_int_equal(
        shoal_path_allowlist_check_file(allowlist, overlong_path, PATH_MAX, &path, nullptr),
        SHOAL_INVALID_ARGUMENT);
    shoal_path_allowlist_free(allowlist);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        temp_directory_test(dot_components_and_symlinks_are_resolved),
        temp_directory_test(uri_requires_an_allowed_prefix),
        temp_directory_test(root_directory_must_be_allowed_explicitly),
        temp_directory_test(malformed_paths_are_invalid),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
