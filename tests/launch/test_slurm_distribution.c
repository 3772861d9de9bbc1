#include "check.h"
#include "launch/backends/slurm/distribution.h"
#include "launch/backends/slurm/gres.h"

typedef struct test_request {
    uint32_t min_tasks;
    uint32_t max_tasks;
    uint32_t cpus_per_task;
    const char *task_gpus;
} test_request;

/* A `text` of nullptr gives an empty list. */
static void parse_list(const char *text, shoal_slurm_list *out)
{
    shoal_error error;
    out->count = 0;
    if (text != nullptr) {
        assert_ok(shoal_slurm_list_parse(text, out, &error), &error);
    }
}

static void assert_list_equal(const shoal_slurm_list *actual, const char *expected_text)
{
    static shoal_slurm_list expected;
    parse_list(expected_text, &expected);
    assert_int_equal(actual->count, expected.count);
    assert_memory_equal(actual->items, expected.items, expected.count * sizeof *expected.items);
}

/* `expected` is the slot count of each node, or a substring of the error message. */
static void assert_distribution(test_request tasks, const char *cpus, const char *task_limits,
                                const char *gpus, const char *expected)
{
    shoal_slurm_resource_request request = {.min_tasks = tasks.min_tasks,
                                            .max_tasks = tasks.max_tasks,
                                            .cpus_per_task = tasks.cpus_per_task};
    static shoal_slurm_allocation allocation;
    static shoal_slurm_list slot_counts;
    parse_list(tasks.task_gpus, &request.task_gpus);
    parse_list(cpus, &allocation.cpus);
    parse_list(task_limits, &allocation.task_limits);
    parse_list(gpus, &allocation.gpus);
    shoal_error error;
    if (shoal_slurm_distribute_tasks(&request, &allocation, &slot_counts, &error) == SHOAL_OK) {
        assert_list_equal(&slot_counts, expected);
    } else {
        assert_contains(error.message, expected);
    }
}

TEST(tasks_are_distributed_over_nodes_with_capacity)
{
    assert_distribution((test_request){4, 4, 0, nullptr}, "8(x2)", "1(x2)", nullptr, "2,2");
    assert_distribution((test_request){4, 4, 0, nullptr}, "8(x2)", "3,1", nullptr, "3,1");
    assert_distribution((test_request){1, 1, 0, nullptr}, "4(x3)", "4(x3)", nullptr, "1,0,0");
    assert_distribution((test_request){5, 5, 2, nullptr}, "8,2,3", "1(x3)", nullptr, "3,1,1");
}

TEST(cpus_are_oversubscribed_only_without_a_cpu_request)
{
    assert_distribution((test_request){9, 9, 0, nullptr}, "2,1", "1(x2)", nullptr, "6,3");
    assert_distribution((test_request){2, 8, 2, nullptr}, "4,3", "1(x2)", nullptr, "2,1");
    assert_distribution((test_request){4, 4, 2, nullptr}, "4,3", "1(x2)", nullptr,
                        "room for 3 tasks of 2 CPUs");
}

TEST(nodes_get_only_tasks_whose_gpus_they_have)
{
    assert_distribution((test_request){16, 16, 0, "1(x16)"}, "64(x3)", "6,5,5", "8,4,4", "8,4,4");
    assert_distribution((test_request){4, 4, 0, "2,1,0(x2)"}, "2(x2)", "1(x2)", "1,2", "2,2");
    assert_distribution((test_request){4, 4, 0, "1(x4)"}, "1,8", "1(x2)", "4,0", "4,0");
    assert_distribution((test_request){1, 8, 0, "2(x8)"}, "8(x2)", "1(x2)", "5,3", "2,1");
    assert_distribution((test_request){4, 4, 0, "2(x4)"}, "8(x2)", "1(x2)", "5,3",
                        "8 GPUs and 16 CPUs have room for 3 tasks");
}

TEST(tasks_without_a_gpu_request_follow_the_gpus_if_there_are_enough)
{
    assert_distribution((test_request){16, 16, 0, nullptr}, "64(x3)", "6,5,5", "8,4,4", "8,4,4");
    assert_distribution((test_request){6, 6, 0, nullptr}, "8(x2)", "1(x2)", "3,1", "3,3");
}

TEST(gpus_are_read_from_the_own_job_record)
{
    char details[] = "JobId=71 ArrayJobId=7 JobName=a\n"
                     "     Nodes=x CPU_IDs=0 Mem=1 GRES=gpu:9(IDX:0-8)\n"
                     "JobId=7 ArrayJobId=7 JobName=a\n"
                     "   JOB_GRES=gpu:20\n"
                     "     Nodes=a7,r[1-2]n[08-09,11] CPU_IDs=0-3 Mem=4 GRES=gpu:2(IDX:0,3)\n"
                     "     Nodes=b CPU_IDs=0 Mem=1 GRES=gpu:a100:2(IDX:0-1),gpu:1g.5gb:1(IDX:2)\n"
                     "     Nodes=c CPU_IDs=0 Mem=1 GRES=nic:1(IDX:0),gpu(CNT:4)\n"
                     "     Nodes=d CPU_IDs=0 Mem=1 GRES=\n";
    FILE *stream = fmemopen(details, sizeof details - 1, "r");
    static shoal_slurm_gres gres;
    shoal_error error;
    assert_ok(shoal_slurm_gres_parse(stream, "7", &gres, &error), &error);
    fclose(stream);
    assert_list_equal(&gres.gpus, "2(x7),3,4,0");
    assert_true(gres.has_other_gres);
}

TEST(malformed_or_oversized_list_is_rejected)
{
    static shoal_slurm_list list;
    const char *const invalid[] = {"", "x", "4,", "4(x", "4(x2", "4(x0)", "-1", "4 4", "1(x8193)"};
    for (size_t i = 0; i < SHOAL_COUNT_OF(invalid); i++) {
        assert_int_not_equal(shoal_slurm_list_parse(invalid[i], &list, nullptr), SHOAL_OK);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tasks_are_distributed_over_nodes_with_capacity),
        cmocka_unit_test(cpus_are_oversubscribed_only_without_a_cpu_request),
        cmocka_unit_test(nodes_get_only_tasks_whose_gpus_they_have),
        cmocka_unit_test(tasks_without_a_gpu_request_follow_the_gpus_if_there_are_enough),
        cmocka_unit_test(gpus_are_read_from_the_own_job_record),
        cmocka_unit_test(malformed_or_oversized_list_is_rejected),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
