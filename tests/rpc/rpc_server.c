/* Runs the test service for a grpcio client. Prints its address, and stops when stdin is closed. */
#include <stdio.h>
#include <unistd.h>

#include "test_service.h"

static test_service server;

static void on_input(uv_poll_t *input, int /* status */, int /* events */)
{
    uv_close((uv_handle_t *)input, nullptr);
    test_service_stop(&server);
}

int main(void)
{
    uv_loop_t *loop = uv_default_loop();
    const shoal_service_options limits = {.message_bytes_max = 32 * SHOAL_MIB, .calls_max = 5000};
    shoal_error error;
    if (test_service_start(&server, loop, "127.0.0.1:0", limits, &error) != SHOAL_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    puts(server.target);
    fflush(stdout);

    uv_poll_t input;
    uv_poll_init(loop, &input, STDIN_FILENO);
    uv_poll_start(&input, UV_READABLE, on_input);
    uv_run(loop, UV_RUN_DEFAULT);
    return uv_loop_close(loop) != 0;
}
