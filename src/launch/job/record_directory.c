#include "launch/job/record_directory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

constexpr size_t CONFIG_BYTES_MAX = 16 * SHOAL_MIB;

/* The space for a record. The fixed part holds four failures with their stderr. */
constexpr size_t RESERVE_FIXED_BYTES = 24 * SHOAL_KIB;
constexpr size_t RESERVE_BYTES_PER_TASK = SHOAL_KIB;

/* Errors are ignored, since some file systems cannot synchronize a directory. */
static void synchronize_file(const shoal_job_record *job, const char *name)
{
    char path[PATH_MAX];
    int fd = open(shoal_job_record_get_path(job, name, path), O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        fsync(fd);
        close(fd);
    }
}

shoal_code shoal_record_directory_create(const shoal_job_record *job,
                                         const shoal_job_config *config, shoal_error *error)
{
    char path[PATH_MAX];
    SHOAL_TRY(shoal_make_directories(shoal_job_record_get_path(job, SHOAL_RECORD_DIRECTORY, path),
                                     SHOAL_JOB_DIRECTORY_MODE, error));
    ProtobufCBinaryData packed;
    SHOAL_TRY(shoal_job_config_pack(config, &packed, error));
    shoal_code code = shoal_file_replace_with_bytes(
        AT_FDCWD, shoal_job_record_get_path(job, SHOAL_CONFIG_FILE, path), 0600, packed.data,
        packed.len, error);
    free(packed.data);
    const char *const names[] = {SHOAL_CONFIG_FILE, SHOAL_SECRET_FILE, SHOAL_JOB_FILE, "."};
    for (size_t i = 0; i < SHOAL_COUNT_OF(names); i++) {
        synchronize_file(job, names[i]);
    }
    return code;
}

shoal_code shoal_record_directory_load_config(const shoal_job_record *job, shoal_job_config **out,
                                              shoal_error *error)
{
    char path[PATH_MAX];
    ProtobufCBinaryData packed;
    SHOAL_TRY(shoal_file_read_all(AT_FDCWD, shoal_job_record_get_path(job, SHOAL_CONFIG_FILE, path),
                                  CONFIG_BYTES_MAX, &packed.data, &packed.len, error));
    shoal_code code = shoal_job_config_unpack(packed, out, error);
    free(packed.data);
    /* The field is serialized last, so a truncated file lacks it. */
    if (code == SHOAL_OK && (*out)->driver_timeout_ms == 0) {
        shoal_job_config_free(*out);
        code = shoal_fail(error, SHOAL_DATA_LOSS, "%s is truncated", path);
    }
    return code;
}

shoal_code shoal_record_directory_check(const shoal_job_record *job, shoal_error *error)
{
    char path[PATH_MAX];
    uint8_t *record;
    size_t size_bytes;
    SHOAL_TRY(shoal_directory_store_load(
        shoal_job_record_get_path(job, SHOAL_RECORD_DIRECTORY, path), &record, &size_bytes, error));
    free(record);
    return SHOAL_OK;
}

shoal_code shoal_record_directory_open_store(const shoal_job_record *job,
                                             const shoal_job_config *config,
                                             shoal_directory_store *store, shoal_error *error)
{
    char path[PATH_MAX];
    size_t reserved_bytes =
        RESERVE_FIXED_BYTES + shoal_job_config_count_tasks(config) * RESERVE_BYTES_PER_TASK;
    return shoal_directory_store_open(
        store, shoal_job_record_get_path(job, SHOAL_RECORD_DIRECTORY, path), reserved_bytes, error);
}

uint64_t shoal_record_directory_get_used_ms(const shoal_job_record *job)
{
    char path[PATH_MAX];
    struct stat status;
    if (stat(shoal_job_record_get_path(job, SHOAL_RECORD_DIRECTORY, path), &status) != 0) {
        return 0;
    }
    return (uint64_t)(status.st_mtim.tv_sec * 1000 + status.st_mtim.tv_nsec / 1'000'000);
}

static void ignore_result(void *, shoal_store_result, const shoal_error *)
{
}

void shoal_record_directory_retire(const shoal_job_record *job, shoal_record_store *store)
{
    char path[PATH_MAX];
    unlink(shoal_job_record_get_path(job, SHOAL_CONFIG_FILE, path));
    store->write(store, nullptr, 0, ignore_result, nullptr);
}
