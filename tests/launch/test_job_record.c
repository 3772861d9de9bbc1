/* Job creation when flock() fails. */
#include <errno.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "check.h"
#include "launch/job/job_record.h"

static int flock_errno;

/* Replaces the C library's function in this program. */
int flock(int, int)
{
    errno = flock_errno;
    return -1;
}

TEST(lock_failure_is_an_error_unless_locks_are_unsupported)
{
    char template[] = "test_job_record.XXXXXX";
    char directory[PATH_MAX];
    assert_non_null(realpath(mkdtemp(template), directory));
    setenv("XDG_STATE_HOME", directory, 1);
    shoal_job_record job;
    shoal_job_record_init(&job, "name", "local");
    shoal_error error;

    flock_errno = EIO;
    assert_int_not_equal(shoal_job_record_create(&job, nullptr, &error), SHOAL_OK);
    assert_non_null(strstr(error.message, "cannot lock"));

    flock_errno = ENOLCK;
    assert_ok(shoal_job_record_create(&job, nullptr, &error), &error);
    assert_int_equal(shoal_job_record_get_lock_state(&job), SHOAL_LOCK_UNKNOWN);

    assert_ok(shoal_job_record_remove(&job, &error), &error);
    assert_int_equal(chdir(directory), 0);
    assert_int_equal(rmdir("shoal"), 0);
    assert_int_equal(rmdir(directory), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lock_failure_is_an_error_unless_locks_are_unsupported),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
