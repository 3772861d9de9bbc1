#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/secret.h"

/* A temporary file has its target's name, a dot and this many hexadecimal digits. */
constexpr int SUFFIX_DIGIT_COUNT = 8;

/* Fills and closes `fd`. Returns false and leaves the cause in errno on failure. */
static bool write_and_close(int fd, shoal_file_write_fn *write_contents, void *context)
{
    FILE *stream = fdopen(fd, "w");
    if (stream == nullptr) {
        close(fd);
        return false;
    }
    write_contents(stream, context);
    bool has_failed = ferror(stream) != 0;
    return fclose(stream) == 0 && !has_failed;
}

shoal_code shoal_file_replace(int directory_fd, const char *path, mode_t mode,
                              shoal_file_write_fn *write_contents, void *context,
                              shoal_error *error)
{
    uint32_t suffix;
    shoal_random_bytes(&suffix, sizeof suffix);
    char temporary_path[PATH_MAX + 1 + SUFFIX_DIGIT_COUNT];
    snprintf(temporary_path, sizeof temporary_path, "%s.%0*" PRIx32, path, SUFFIX_DIGIT_COUNT,
             suffix);

    int fd = openat(directory_fd, temporary_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd < 0) {
        return shoal_fail_errno(error, errno, "cannot write %s", path);
    }
    fchmod(fd, mode); /* Some network file systems reject this; the umask then applies. */
    if (!write_and_close(fd, write_contents, context) ||
        renameat(directory_fd, temporary_path, directory_fd, path) != 0) {
        shoal_code code = shoal_fail_errno(error, errno, "cannot write %s", path);
        unlinkat(directory_fd, temporary_path, 0);
        return code;
    }
    return SHOAL_OK;
}

static void write_bytes(FILE *stream, void *context)
{
    const struct iovec *bytes = context;
    fwrite(bytes->iov_base, 1, bytes->iov_len, stream);
}

shoal_code shoal_file_replace_with_bytes(int directory_fd, const char *path, mode_t mode,
                                         const void *data, size_t size_bytes, shoal_error *error)
{
    return shoal_file_replace(directory_fd, path, mode, write_bytes,
                              &(struct iovec){(void *)data, size_bytes}, error);
}

void shoal_file_read_text(const char *path, char *text, size_t capacity_bytes)
{
    ssize_t length = 0;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        length = TEMP_FAILURE_RETRY(read(fd, text, capacity_bytes - 1));
        close(fd);
    }
    text[length > 0 ? length : 0] = '\0';
}

static shoal_code read_contents(int fd, const char *path, size_t bytes_max, uint8_t **data,
                                size_t *size_bytes, shoal_error *error)
{
    struct stat status;
    if (fstat(fd, &status) != 0) {
        return shoal_fail_errno(error, errno, "cannot read %s", path);
    }
    size_t capacity = (size_t)status.st_size;
    uint8_t *contents = capacity <= bytes_max ? malloc(capacity + 1) : nullptr;
    if (contents == nullptr) {
        return shoal_fail_errno(error, capacity <= bytes_max ? ENOMEM : EFBIG, "cannot read %s",
                                path);
    }
    size_t length = 0;
    for (ssize_t count = 1; count > 0 && length < capacity; length += (size_t)count) {
        count = TEMP_FAILURE_RETRY(read(fd, contents + length, capacity - length));
        if (count < 0) {
            shoal_code code = shoal_fail_errno(error, errno, "cannot read %s", path);
            free(contents);
            return code;
        }
    }
    *data = contents;
    *size_bytes = length;
    return SHOAL_OK;
}

shoal_code shoal_file_read_all(int directory_fd, const char *path, size_t bytes_max, uint8_t **data,
                               size_t *size_bytes, shoal_error *error)
{
    int fd = openat(directory_fd, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return shoal_fail_errno(error, errno, "cannot read %s", path);
    }
    shoal_code code = read_contents(fd, path, bytes_max, data, size_bytes, error);
    close(fd);
    return code;
}

bool shoal_file_is_temporary(const char *name, const char *target_name)
{
    size_t length = strlen(target_name);
    return strncmp(name, target_name, length) == 0 && name[length] == '.' &&
           strlen(name + length + 1) == SUFFIX_DIGIT_COUNT &&
           strspn(name + length + 1, "0123456789abcdef") == SUFFIX_DIGIT_COUNT;
}

shoal_code shoal_make_directories(const char *path, mode_t mode, shoal_error *error)
{
    char prefix[PATH_MAX];
    for (size_t end = 1; path[end - 1] != '\0'; end++) {
        if (path[end] == '/' || path[end] == '\0') {
            snprintf(prefix, sizeof prefix, "%.*s", (int)end, path);
            if (access(prefix, F_OK) != 0 && mkdir(prefix, mode) != 0 && errno != EEXIST) {
                return shoal_fail_errno(error, errno, "cannot create directory %s", prefix);
            }
        }
    }
    struct stat status;
    if (path[0] != '\0' && (stat(path, &status) != 0 || !S_ISDIR(status.st_mode))) {
        return shoal_fail_errno(error, ENOTDIR, "cannot create directory %s", path);
    }
    return SHOAL_OK;
}

void shoal_redirect_stdio_to_null(void)
{
    int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (null_fd < 0) {
        return;
    }
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        dup2(null_fd, fd);
    }
    if (null_fd > STDERR_FILENO) {
        close(null_fd);
    }
}
