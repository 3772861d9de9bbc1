/* A loop of allreduce calls in C, which numpy_member.py times as the baseline for the Python
 * binding. */
#include <shoal/shoal.h>

SHOAL_API shoal_group *c_loop_open(const char *driver, const char *secret, uint32_t task_index);
SHOAL_API shoal_code c_loop_run(shoal_group *group, float *data, size_t count, size_t call_count);
SHOAL_API void c_loop_close(shoal_group *group);

shoal_group *c_loop_open(const char *driver, const char *secret, uint32_t task_index)
{
    shoal_group_options options = {driver, secret, "worker", .task_index = task_index};
    shoal_group *group = nullptr;
    shoal_group_open(&options, &group, nullptr);
    return group;
}

shoal_code c_loop_run(shoal_group *group, float *data, size_t count, size_t call_count)
{
    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < call_count && code == SHOAL_OK; i++) {
        code =
            shoal_allreduce(group, data, data, count, SHOAL_FLOAT32, SHOAL_SUM, nullptr, nullptr);
    }
    return code;
}

void c_loop_close(shoal_group *group)
{
    shoal_group_close(group);
}
