#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <uv.h>

#include "cli/command.h"
#include "cli/help.h"

/* Opens /dev/null on any closed standard descriptor. Otherwise a file or socket could be assigned
 * that number, and receive the stream's output. */
static void fill_closed_streams(void)
{
    int fd;
    do {
        fd = open("/dev/null", O_RDWR);
    } while (fd >= 0 && fd <= STDERR_FILENO);
    if (fd >= 0) {
        close(fd);
    }
}

int main(int argc, char **argv)
{
    fill_closed_streams();
    argv =
        uv_setup_args(argc, argv); /* Copies argv, because supervisors overwrite it with a title. */
    if (argc < 2) {
        shoal_help_print_overview(stderr);
        return SHOAL_EXIT_USAGE;
    }

    const char *name = argv[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0) {
        name = "help";
    } else if (strcmp(name, "--version") == 0) {
        name = "version";
    }
    const shoal_command *command;
    shoal_error error;
    if (shoal_command_find(name, &command, &error) != SHOAL_OK) {
        return shoal_command_report_usage_error(nullptr, "%s", error.message);
    }

    int status = command->run(command, argv + 2);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == 0) {
        shoal_fail_errno(&error, errno, "cannot write the output");
        return shoal_command_report_error(&error);
    }
    return status;
}
