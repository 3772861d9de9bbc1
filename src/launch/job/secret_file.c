#include "launch/job/secret_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

#define WHITESPACE " \t\r\n"

/* Validates `line` and copies the secret in it to `text`. `source` is for the error message. */
static shoal_code parse_secret(const char *source, const char *line,
                               char text[SHOAL_SECRET_BYTES_MAX + 1], shoal_error *error)
{
    const char *start = line + strspn(line, WHITESPACE);
    size_t length = strcspn(start, "\r\n");
    if (length == 0 || strlen(line) > SHOAL_SECRET_BYTES_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "%s contains no secret: expected one line of 1 to %d bytes", source,
                          SHOAL_SECRET_BYTES_MAX);
    }
    snprintf(text, SHOAL_SECRET_BYTES_MAX + 1, "%.*s", (int)length, start);
    return SHOAL_OK;
}

shoal_code shoal_secret_read_environment(char text[SHOAL_SECRET_BYTES_MAX + 1], shoal_error *error)
{
    const char *value = getenv("SHOAL_SECRET");
    return parse_secret("SHOAL_SECRET", value != nullptr ? value : "", text, error);
}

shoal_code shoal_secret_read_file(const char *path, char text[SHOAL_SECRET_BYTES_MAX + 1],
                                  shoal_error *error)
{
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    if (file == nullptr) {
        return shoal_fail_errno(error, errno, "cannot read the secret in %s", path);
    }
    char buffer[SHOAL_SECRET_BYTES_MAX + sizeof SHOAL_BYTE_ORDER_MARK + 1] = "";
    const char *line = buffer;
    while (line[strspn(line, WHITESPACE)] == '\0' &&
           fgets(buffer, sizeof buffer, file) != nullptr) {
        line = shoal_skip_prefix(buffer, SHOAL_BYTE_ORDER_MARK);
    }
    if (file != stdin) {
        fclose(file);
    }
    return parse_secret(path, line, text, error);
}

shoal_code shoal_secret_write_file(const char *path, const char *text, shoal_error *error)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) {
        return shoal_fail_errno(error, errno, "cannot create %s", path);
    }
    bool written = dprintf(fd, "%s\n", text) > 0;
    if (close(fd) != 0 || !written) {
        shoal_code code = shoal_fail_errno(error, errno, "cannot write %s", path);
        unlink(path);
        return code;
    }
    return SHOAL_OK;
}
