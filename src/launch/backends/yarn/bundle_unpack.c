/* The functions of bundle.h that run in a container. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "launch/agent/task_command.h"
#include "launch/backends/yarn/bundle.h"

/* A subdirectory, so that the user's file names cannot collide with YARN's. */
#define WORK_DIRECTORY "work"

shoal_code shoal_bundle_read(shoal_job_config **config, char secret[SHOAL_SECRET_BYTES_MAX + 1],
                             shoal_error *error)
{
    SHOAL_TRY(shoal_secret_read_file(SHOAL_BUNDLE_SECRET, secret, error));
    int fd = open(SHOAL_BUNDLE_CONFIG, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return shoal_fail_errno(error, errno, "cannot read " SHOAL_BUNDLE_CONFIG);
    }
    struct stat status = {};
    fstat(fd, &status);
    size_t size_bytes = (size_t)status.st_size;
    void *data = mmap(nullptr, size_bytes, PROT_READ, MAP_PRIVATE, fd, 0);
    close(fd);
    if (data == MAP_FAILED) {
        return shoal_fail_errno(error, errno, "cannot read " SHOAL_BUNDLE_CONFIG);
    }
    shoal_code code =
        shoal_job_config_unpack((ProtobufCBinaryData){size_bytes, data}, config, error);
    munmap(data, size_bytes);
    return code;
}

/* Prepends `directory`, if it exists, to the search path in the environment `variable`. */
static shoal_code prepend_search_path(const char *variable, const char *directory,
                                      shoal_error *error)
{
    char path[PATH_MAX];
    if (realpath(directory, path) == nullptr) {
        return SHOAL_OK;
    }
    const char *others = getenv(variable);
    bool has_others = others != nullptr && others[0] != '\0';
    char *list;
    if (asprintf(&list, "%s%s%s", path, has_others ? ":" : "", has_others ? others : "") < 0) {
        return shoal_fail_memory(error, variable);
    }
    int result = setenv(variable, list, true);
    free(list);
    return result == 0 ? SHOAL_OK : shoal_fail_memory(error, variable);
}

static shoal_code add_libraries(const char *directory, shoal_error *error)
{
    return prepend_search_path(SHOAL_SHIPPED_LIBRARIES, directory, error);
}

static shoal_code create_link(const char *target, const char *name, shoal_error *error)
{
    return symlink(target, name) == 0 ? SHOAL_OK
                                      : shoal_fail_errno(error, errno, "cannot create %s", name);
}

static shoal_code unpack_archive(size_t index, const char *name, shoal_error *error)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "../" SHOAL_BUNDLE_ARCHIVE, index);
    SHOAL_TRY(create_link(path, name, error));
    SHOAL_TRY(add_libraries(path, error));

    /* A Conda environment's programs locate their own libraries, which would break the node's
     * programs if they were on the search path. */
    snprintf(path, sizeof path, "%s/conda-meta", name);
    if (access(path, F_OK) == 0) {
        return SHOAL_OK;
    }
    snprintf(path, sizeof path, "%s/lib", name);
    return add_libraries(path, error);
}

static shoal_code unpack_runtime(shoal_error *error)
{
    /* Removes the first entry, which has the libraries that the agent needed to start. Tasks get
     * them last, through SHOAL_SHIPPED_LIBRARIES. */
    const char *others = getenv("LD_LIBRARY_PATH");
    others = others != nullptr ? strchrnul(others, ':') : "";
    if (setenv("LD_LIBRARY_PATH", others + (others[0] == ':'), true) != 0) {
        return shoal_fail_memory(error, "LD_LIBRARY_PATH");
    }
    SHOAL_TRY(prepend_search_path("PATH", SHOAL_BUNDLE_BIN, error));
    SHOAL_TRY(add_libraries(SHOAL_BUNDLE_LIB, error));
    SHOAL_TRY(add_libraries(SHOAL_BUNDLE_TENSORFLOW, error));
    char path[PATH_MAX];
    if (realpath(SHOAL_BUNDLE_TENSORFLOW "/" SHOAL_BUNDLE_LIBTENSORFLOW, path) != nullptr &&
        setenv("SHOAL_LIBTENSORFLOW", path, true) != 0) {
        return shoal_fail_memory(error, "SHOAL_LIBTENSORFLOW");
    }
    return SHOAL_OK;
}

shoal_code shoal_bundle_unpack(const shoal_job_config *config, shoal_error *error)
{
    SHOAL_TRY(unpack_runtime(error));
    char path[PATH_MAX];
    SHOAL_TRY(shoal_make_directories(WORK_DIRECTORY, SHOAL_JOB_DIRECTORY_MODE, error));
    if (chdir(WORK_DIRECTORY) != 0 || getcwd(path, sizeof path) == nullptr ||
        setenv("PWD", path, true) != 0) {
        return shoal_fail_errno(error, errno, "cannot enter the tasks' directory");
    }
    for (size_t i = config->n_archives; i > 0; i--) {
        SHOAL_TRY(unpack_archive(i - 1, config->archives[i - 1], error));
    }
    for (size_t i = 0; i < config->n_files; i++) {
        snprintf(path, sizeof path, "../" SHOAL_BUNDLE_FILES "/%s", config->files[i]);
        SHOAL_TRY(create_link(path, config->files[i], error));
    }
    return add_libraries("../" SHOAL_BUNDLE_FILES, error);
}
