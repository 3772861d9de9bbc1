#include "control/driver_location.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

/* A read may overlap with a write, and then finds that the copies differ. */
typedef struct driver_file {
    shoal_driver_location copies[2];
} driver_file;

shoal_code shoal_driver_file_create(int *fd, char path[SHOAL_DRIVER_FILE_PATH_BYTES],
                                    shoal_error *error)
{
    *fd = memfd_create("shoal-driver", MFD_CLOEXEC);
    if (*fd < 0) {
        return shoal_fail_errno(error, errno, "cannot create the file for the driver's address");
    }
    snprintf(path, SHOAL_DRIVER_FILE_PATH_BYTES, "/proc/%d/fd/%d", getpid(), *fd);
    return SHOAL_OK;
}

void shoal_driver_file_write(int fd, const shoal_driver_location *location)
{
    driver_file contents = {{*location, *location}};
    [[maybe_unused]] ssize_t written = pwrite(fd, &contents, sizeof contents, 0);
}

bool shoal_driver_file_read(const char *path, shoal_driver_location *out)
{
    /* In another PID namespace the path may name some other file, such as a pipe. */
    struct stat status;
    driver_file contents;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size != sizeof contents) {
        return false;
    }
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return false;
    }
    bool is_read = read(fd, &contents, sizeof contents) == sizeof contents;
    close(fd);
    const shoal_driver_location *first = &contents.copies[0];
    const shoal_driver_location *second = &contents.copies[1];
    if (!is_read || first->term != second->term ||
        strnlen(first->address, sizeof first->address) == sizeof first->address ||
        strncmp(first->address, second->address, sizeof first->address) != 0) {
        return false;
    }
    *out = *first;
    return true;
}

const char *shoal_driver_file_find(const char *driver_address)
{
    const char *job_driver = getenv("SHOAL_DRIVER");
    return job_driver != nullptr && driver_address != nullptr &&
                   strcmp(job_driver, driver_address) == 0
               ? getenv(SHOAL_DRIVER_FILE_VARIABLE)
               : nullptr;
}
