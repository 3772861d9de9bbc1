/* The child program that hosts TensorFlow's server. protocol.h documents its arguments. */
#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "server/tensorflow/c_api/c_api.h"
#include "server/tensorflow/child/protocol.h"
#include "server/tensorflow/child/sockets.h"

static int locate_library(char **names)
{
    for (; *names != nullptr; names++) {
        void *library = dlopen(*names, RTLD_LAZY);
        struct link_map *map;
        if (library != nullptr && dlinfo(library, RTLD_DI_LINKMAP, &map) == 0) {
            return dprintf(STDOUT_FILENO, "%s", map->l_name) > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
        }
    }
    return EXIT_FAILURE;
}

static shoal_code start_server(const char *library, uint16_t port, shoal_error *error)
{
    struct stat input;
    void *definition = fstat(STDIN_FILENO, &input) == 0
                           ? mmap(nullptr, input.st_size, PROT_READ, MAP_PRIVATE, STDIN_FILENO, 0)
                           : MAP_FAILED;
    if (definition == MAP_FAILED) {
        return shoal_fail(error, SHOAL_INTERNAL, "cannot read the server's definition");
    }

    shoal_tf_api tf;
    SHOAL_TRY(shoal_tf_load(library, &tf, error));
    TF_Status *status = tf.TF_NewStatus();
    shoal_sockets_begin_capture(port);
    TF_Server *server = tf.TF_NewServer(definition, input.st_size, status);
    bool is_captured = shoal_sockets_end_capture();
    SHOAL_TRY(shoal_tf_check_status(&tf, status, error));
    if (!is_captured) {
        return shoal_fail(
            error, SHOAL_UNIMPLEMENTED,
            "the server in %s did not call bind(), so Shoal cannot apply its address allowlist",
            library);
    }
    tf.TF_ServerStart(server, status);
    return shoal_tf_check_status(&tf, status, error);
}

static int run_server(const char *library, uint16_t port)
{
    /* SIGKILL arrives when the parent's monitor thread exits, and that thread waits for this
     * process. If the parent has already exited, send() below fails. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, SHOAL_CHILD_NAME);
    closefrom(SHOAL_CHILD_CHANNEL_FD + 1);

    shoal_error start_result = {.code = SHOAL_OK};
    start_server(library, port, &start_result);
    if (send(SHOAL_CHILD_CHANNEL_FD, &start_result, sizeof start_result, MSG_NOSIGNAL) < 0 ||
        start_result.code != SHOAL_OK) {
        return EXIT_FAILURE;
    }
    for (;;) {
        pause();
    }
}

int main(int argc, char **argv)
{
    /* Uses _exit(), since TensorFlow's threads may still use objects that exit() would destroy. */
    if (argc > 2 && strcmp(argv[1], "locate") == 0) {
        _exit(locate_library(argv + 2));
    }
    if (argc == 5 && strcmp(argv[1], "serve") == 0) {
        /* TensorFlow's defaults follow the affinity mask, and ignore a CPU quota. */
        setenv("TF_NUM_INTRAOP_THREADS", argv[4], false);
        _exit(run_server(argv[2], (uint16_t)strtoul(argv[3], nullptr, 10)));
    }
    return EXIT_FAILURE;
}
