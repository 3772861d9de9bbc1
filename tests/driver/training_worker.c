/* driver_training_worker END_FILE: runs short training steps until END_FILE exists. Worker 1's
 * steps are slower. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <shoal/shoal.h>

static constexpr size_t GRADIENT_COUNT = 65536;
static constexpr int STEP_MS = 2;
static constexpr int SLOW_STEP_MS = 40;

static shoal_code train(shoal_group *group, const char *end_file, int step_ms, shoal_error *error)
{
    static float gradient[GRADIENT_COUNT];
    shoal_code code = SHOAL_OK;
    while (code == SHOAL_OK && gradient[0] == 0) {
        code = shoal_sync(group, nullptr, 0, nullptr, error);
        if (code == SHOAL_OK) {
            poll(nullptr, 0, step_ms);
            gradient[0] = (float)(access(end_file, F_OK) == 0);
            code = shoal_allreduce(group, gradient, gradient, GRADIENT_COUNT, SHOAL_FLOAT32,
                                   SHOAL_SUM, nullptr, error);
        }
    }
    return code;
}

int main(int argc, char **argv)
{
    const char *task = getenv("SHOAL_TASK_INDEX");
    if (argc != 2 || task == nullptr) {
        fputs("usage: shoal run -- driver_training_worker END_FILE\n", stderr);
        return 2;
    }
    shoal_group *group = nullptr;
    shoal_error error;
    shoal_code code = shoal_group_open(nullptr, &group, &error);
    if (code == SHOAL_OK) {
        code = train(group, argv[1], strcmp(task, "1") == 0 ? SLOW_STEP_MS : STEP_MS, &error);
    }
    shoal_group_close(group);
    if (code != SHOAL_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    return code != SHOAL_OK;
}
