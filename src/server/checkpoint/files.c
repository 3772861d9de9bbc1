#include "server/checkpoint/files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/cpu_limit.h"
#include "base/error.h"
#include "base/file.h"
#include "base/parallel.h"
#include "base/secret.h"
#include "server/checkpoint/checksum.h"

/* Small enough that a chunk stays in the cache between its copy and its checksum. */
constexpr size_t READ_CHUNK_BYTES = 256 * SHOAL_KIB;
constexpr size_t WRITE_CHUNK_BYTES = 2 * SHOAL_MIB;

/* A read is split into at most RANGES_MAX concurrent ranges of at least RANGE_BYTES_MIN each. */
constexpr size_t RANGE_BYTES_MIN = 2 * SHOAL_MIB;
constexpr size_t RANGES_MAX = 8;

shoal_file_name shoal_format_index_name(const char *prefix)
{
    shoal_file_name name;
    snprintf(name.text, sizeof name.text, "%s.index", prefix);
    return name;
}

shoal_file_name shoal_format_data_name(const char *prefix, int32_t shard, int32_t shard_count)
{
    shoal_file_name name;
    snprintf(name.text, sizeof name.text, "%s.data-%05d-of-%05d", prefix, shard, shard_count);
    return name;
}

shoal_code shoal_input_open(const shoal_path_allowlist *allowlist, const char *name,
                            shoal_input_file *out, shoal_error *error)
{
    shoal_allowed_path path;
    SHOAL_TRY(shoal_path_allowlist_check_file(allowlist, name, strlen(name), &path, error));

    /* Without O_NONBLOCK, opening a FIFO at this path would block the thread indefinitely. */
    int fd = open(path.text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0) {
        return shoal_fail_errno(error, errno, "cannot open %s", name);
    }
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode)) {
        close(fd);
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION, "%s is not a regular file", name);
    }
    *out = (shoal_input_file){.fd = fd, .size_bytes = (size_t)status.st_size};
    return SHOAL_OK;
}

/* The part of a read that one thread performs. */
typedef struct file_range {
    int fd;
    size_t offset;
    size_t size_bytes;
    uint8_t *data;
    uint32_t crc;
    int errno_value; /* 0 on success, or EOF if the file ends early. */
} file_range;

/* A shoal_fork_join_task whose `context` is an array of file_range. */
static void read_range(void *context, size_t index)
{
    file_range *range = (file_range *)context + index;
    for (size_t done = 0; done < range->size_bytes && range->errno_value == 0;) {
        ssize_t read_bytes = pread(range->fd, range->data + done,
                                   shoal_min(range->size_bytes - done, READ_CHUNK_BYTES),
                                   (off_t)(range->offset + done));
        if (read_bytes > 0) {
            range->crc = shoal_crc_extend(range->crc, range->data + done, (size_t)read_bytes);
            done += (size_t)read_bytes;
        } else if (read_bytes == 0 || errno != EINTR) {
            range->errno_value = read_bytes == 0 ? EOF : errno;
        }
    }
}

shoal_code shoal_input_read(const shoal_input_file *file, size_t offset, void *data,
                            size_t size_bytes, uint32_t *crc, shoal_error *error)
{
    size_t count = shoal_min(size_bytes / RANGE_BYTES_MIN, RANGES_MAX);
    count = count > 1 ? shoal_min(count, shoal_get_cpu_count()) : 1;

    file_range ranges[RANGES_MAX];
    for (size_t i = 0; i < count; i++) {
        size_t start = size_bytes / count * i;
        ranges[i] = (file_range){
            .fd = file->fd,
            .offset = offset + start,
            .size_bytes = i + 1 < count ? size_bytes / count : size_bytes - start,
            .data = (uint8_t *)data + start,
        };
    }
    shoal_fork_join(count, read_range, ranges);

    for (size_t i = 0; i < count; i++) {
        const file_range *range = &ranges[i];
        if (range->errno_value == EOF) {
            return shoal_fail(error, SHOAL_DATA_LOSS,
                              "unexpected end of file while reading %zu bytes at offset %zu",
                              size_bytes, offset);
        }
        if (range->errno_value != 0) {
            return shoal_fail_errno(error, range->errno_value,
                                    "cannot read %zu bytes at offset %zu", size_bytes, offset);
        }
        *crc = i == 0 ? range->crc : shoal_crc_combine(*crc, range->crc, range->size_bytes);
    }
    return SHOAL_OK;
}

static int create_file(const char *name)
{
    return open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
}

/* Ignores errors, which the subsequent create_file() call reports. */
static void make_parent_directories(shoal_file_name name)
{
    char *last_slash = strrchr(name.text, '/');
    if (last_slash != nullptr) {
        *last_slash = '\0';
        (void)shoal_make_directories(name.text, 0777, nullptr);
    }
}

shoal_code shoal_output_create(const char *prefix, size_t size_bytes, shoal_output_file *out,
                               shoal_error *error)
{
    uint64_t suffix;
    shoal_random_bytes(&suffix, sizeof suffix);
    snprintf(out->name.text, sizeof out->name.text, "%s.tempstate%" PRIx64, prefix, suffix);

    int fd = create_file(out->name.text);
    if (fd < 0 && errno == ENOENT) {
        make_parent_directories(out->name);
        fd = create_file(out->name.text);
    }
    if (fd < 0) {
        return shoal_fail_errno(error, errno, "cannot create a file for %s", prefix);
    }
    /* Best effort: writes are faster if the blocks are preallocated. */
    if (size_bytes >= WRITE_CHUNK_BYTES) {
        fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)size_bytes);
    }

    out->stream = fdopen(fd, "w");
    if (out->stream == nullptr) {
        close(fd);
        unlink(out->name.text);
        return shoal_fail_memory(error, "a file stream");
    }
    setvbuf(out->stream, out->buffer, _IOFBF, sizeof out->buffer);
    return SHOAL_OK;
}

shoal_code shoal_output_write(shoal_output_file *file, const void *data, size_t size_bytes,
                              uint32_t *crc, shoal_error *error)
{
    for (size_t done = 0; done < size_bytes; done += WRITE_CHUNK_BYTES) {
        const uint8_t *chunk = (const uint8_t *)data + done;
        size_t chunk_bytes = shoal_min(size_bytes - done, WRITE_CHUNK_BYTES);
        if (crc != nullptr) {
            *crc = shoal_crc_extend(*crc, chunk, chunk_bytes);
        }
        if (fwrite_unlocked(chunk, 1, chunk_bytes, file->stream) != chunk_bytes) {
            return shoal_fail_errno(error, errno, "cannot write %s", file->name.text);
        }
    }
    return SHOAL_OK;
}

shoal_code shoal_output_close(shoal_output_file *file, shoal_code code, shoal_error *error)
{
    if (fclose(file->stream) != 0 && code == SHOAL_OK) {
        return shoal_fail_errno(error, errno, "cannot write %s", file->name.text);
    }
    return code;
}

shoal_code shoal_output_close_durably(shoal_output_file *file, shoal_code code, shoal_error *error)
{
    if (code == SHOAL_OK && (fflush(file->stream) != 0 || fsync(fileno(file->stream)) != 0)) {
        code = shoal_fail_errno(error, errno, "cannot write %s", file->name.text);
    }
    return shoal_output_close(file, code, error);
}
