#include <stdlib.h>

#include "check.h"
#include "launch/agent/task_command.h"

TEST(yarn_container_without_cpus_gets_one_openmp_thread)
{
    unsetenv("OMP_NUM_THREADS");
    shoal_job_config config = SHOAL__JOB_CONFIG__INIT;
    config.backend = "yarn";
    config.n_program = 1;
    config.program = (char *[]){"true"};
    shoal_cluster_json_cache cache = {};
    shoal_task_context task_context = {.config = &config,
                                       .cluster_cache = &cache,
                                       .driver_address = "127.0.0.1:1",
                                       .secret = "secret",
                                       .slot_count = 1};
    Shoal__Start start = SHOAL__START__INIT;
    start.role = "worker";

    shoal_task_command command;
    shoal_error error;
    assert_ok(shoal_task_command_build(&task_context, &start, &command, &error), &error);
    const char *thread_count = shoal_string_list_get_env(&command.environment, "OMP_NUM_THREADS");
    assert_non_null(thread_count);
    assert_string_equal(thread_count, "1");
    shoal_task_command_free(&command);
    shoal_cluster_json_cache_clear(&cache);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(yarn_container_without_cpus_gets_one_openmp_thread),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
