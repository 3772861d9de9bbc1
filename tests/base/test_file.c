#include "check.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

static char directory[] = "/tmp/shoal-test-XXXXXX";

static int enter_directory(void **)
{
    return mkdtemp(directory) != nullptr ? chdir(directory) : -1;
}

/* Fails if a test left a temporary file behind. */
static int remove_directory(void **)
{
    return rmdir(directory);
}

static void write_text(FILE *stream, void *text)
{
    fputs(text, stream);
}

static struct stat get_status(const char *path)
{
    struct stat status = {};
    assert_int_equal(stat(path, &status), 0);
    return status;
}

TEST(a_failed_replacement_keeps_the_old_file)
{
    shoal_error error;
    mode_t previous_umask = umask(0077);
    assert_ok(shoal_file_replace(AT_FDCWD, "file", 0640, write_text, "old", &error), &error);
    umask(previous_umask);
    assert_int_equal(get_status("file").st_mode & 0777, 0640);

    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4, limit.rlim_max});
    shoal_code code = shoal_file_replace(AT_FDCWD, "file", 0640, write_text, "too long", &error);
    setrlimit(RLIMIT_FSIZE, &limit);

    assert_int_equal(code, SHOAL_RESOURCE_EXHAUSTED);
    assert_string_equal(error.message, "cannot write file: File too large");
    assert_int_equal(get_status("file").st_size, strlen("old"));
    assert_int_equal(unlink("file"), 0);
}

TEST(missing_parent_directories_are_created)
{
    shoal_error error;
    for (int i = 0; i < 2; i++) {
        assert_ok(shoal_make_directories("a//b/", 0700, &error), &error);
    }
    assert_int_equal(get_status("a/b").st_mode, S_IFDIR | 0700);
    assert_int_equal(rmdir("a/b") | rmdir("a"), 0);
    assert_int_equal(shoal_make_directories("/dev/null/a", 0700, &error),
                     SHOAL_FAILED_PRECONDITION);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_replacement_keeps_the_old_file),
        cmocka_unit_test(missing_parent_directories_are_created),
    };
    return cmocka_run_group_tests(tests, enter_directory, remove_directory);
}
