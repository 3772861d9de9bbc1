#include "driver/record/directory_store.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "driver/record/format.h"

/* Returns the term of the file `name`, or 0 if it is not a record. */
static uint64_t parse_term(const char *name)
{
    char *end;
    uint64_t term = strtoull(name, &end, 10);
    bool is_record = strcmp(end, ".0") == 0 || strcmp(end, ".1") == 0;
    return isdigit((unsigned char)name[0]) && is_record ? term : 0;
}

/* The listing stays open, so that a driver without free descriptors can still use it. */
static void rewind_listing(const shoal_directory_store *store)
{
    /* Opening a directory makes NFS revalidate its cached entries. */
    int fd = openat(dirfd(store->listing), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0) {
        close(fd);
    }
    rewinddir(store->listing);
}

/* Returns false, with errno set, on failure. A directory that was removed is empty. */
static bool find_highest_term(const shoal_directory_store *store, uint64_t *term)
{
    *term = 0;
    rewind_listing(store);
    errno = 0;
    for (const struct dirent *entry; (entry = readdir(store->listing)) != nullptr; errno = 0) {
        *term = shoal_max(*term, parse_term(entry->d_name));
    }
    return errno == 0 || errno == ENOENT || errno == ESTALE;
}

/* Returns false if a file remains. */
static bool remove_older_terms(shoal_directory_store *store)
{
    if (!store->has_older_terms) {
        return true;
    }
    store->has_older_terms = false;
    rewind_listing(store);
    for (const struct dirent *entry; (entry = readdir(store->listing)) != nullptr;) {
        uint64_t term = parse_term(entry->d_name);
        if (term != 0 && term < store->base.term) {
            store->has_older_terms |=
                unlinkat(dirfd(store->listing), entry->d_name, 0) != 0 && errno != ENOENT;
        }
    }
    return !store->has_older_terms;
}

/* ---- Writing ---- */

/* Returns false, with errno set, on failure. */
static bool overwrite_file(int fd, const uint8_t *record, size_t size_bytes)
{
    for (size_t offset = 0; offset < size_bytes;) {
        ssize_t written =
            TEMP_FAILURE_RETRY(pwrite(fd, record + offset, size_bytes - offset, (off_t)offset));
        if (written < 0) {
            return false;
        }
        offset += (size_t)written;
    }
    return true;
}

/* Returns false on failure. The files remain, since they are the claim. */
static bool discard_records(shoal_directory_store *store)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(store->file_fds); i++) {
        if (ftruncate(store->file_fds[i], 0) != 0) {
            return false;
        }
        fdatasync(store->file_fds[i]); /* It may repeat the error of the failed write. */
    }
    return remove_older_terms(store);
}

static shoal_store_result write_durably(shoal_directory_store *store, const uint8_t *record,
                                        size_t size_bytes, shoal_error *cause)
{
    int first_fd = store->file_fds[store->first_file];
    store->first_file ^= 1;
    if (record != nullptr && overwrite_file(first_fd, record, size_bytes) &&
        fdatasync(first_fd) == 0 &&
        overwrite_file(store->file_fds[store->first_file], record, size_bytes)) {
        return SHOAL_STORE_WRITTEN;
    }
    shoal_fail_errno(cause, record != nullptr ? errno : ENOMEM, "cannot write the driver's record");
    return discard_records(store) ? SHOAL_STORE_DISCARDED : SHOAL_STORE_FAILED;
}

static void write_record(shoal_record_store *base, const uint8_t *record, size_t size_bytes,
                         shoal_store_callback *on_done, void *context)
{
    shoal_directory_store *store = SHOAL_CONTAINER_OF(base, shoal_directory_store, base);
    shoal_error cause = {};
    uint64_t highest_term;
    if (find_highest_term(store, &highest_term) && highest_term > base->term) {
        on_done(context, SHOAL_STORE_SUPERSEDED, &cause);
        return;
    }
    shoal_store_result result = write_durably(store, record, size_bytes, &cause);
    if (!find_highest_term(store, &highest_term)) {
        shoal_fail_errno(&cause, errno, "cannot list the directory of the driver's record");
        result = SHOAL_STORE_FAILED;
    } else if (highest_term > base->term) {
        result = SHOAL_STORE_SUPERSEDED;
    } else if (result == SHOAL_STORE_WRITTEN) {
        (void)remove_older_terms(store);
    }
    on_done(context, result, &cause);
}

static bool is_superseded(shoal_record_store *base)
{
    const shoal_directory_store *store = SHOAL_CONTAINER_OF(base, shoal_directory_store, base);
    uint64_t term;
    if (find_highest_term(store, &term) && term > base->term) {
        return true;
    }
    futimens(dirfd(store->listing), nullptr);
    return false;
}

/* ---- Reading ---- */

static bool is_newer(const shoal_driver_record_header *a, const shoal_driver_record_header *b)
{
    return a->term != b->term ? a->term > b->term : a->sequence > b->sequence;
}

shoal_code shoal_directory_store_load(const char *directory, uint8_t **record, size_t *size_bytes,
                                      shoal_error *error)
{
    DIR *listing = opendir(directory);
    if (listing == nullptr) {
        return shoal_fail_errno(error, errno, "cannot read %s", directory);
    }
    shoal_error failure = {SHOAL_DATA_LOSS, "it has no files"};
    shoal_driver_record_header newest = {};
    uint8_t *newest_record = nullptr;
    for (const struct dirent *entry; (entry = readdir(listing)) != nullptr;) {
        uint8_t *data = nullptr;
        size_t file_bytes;
        shoal_driver_record_header header;
        if (parse_term(entry->d_name) != 0 &&
            shoal_file_read_all(dirfd(listing), entry->d_name, SHOAL_DRIVER_RECORD_BYTES_MAX, &data,
                                &file_bytes, &failure) == SHOAL_OK &&
            shoal_driver_record_verify(data, file_bytes, &header, &failure) == SHOAL_OK &&
            is_newer(&header, &newest)) {
            newest = header;
            free(newest_record);
            newest_record = data;
        } else {
            free(data);
        }
    }
    closedir(listing);
    if (newest_record == nullptr) {
        return shoal_fail(error, failure.code, "%s holds no usable record: %s", directory,
                          failure.message);
    }
    *record = newest_record;
    *size_bytes = newest.size_bytes;
    return SHOAL_OK;
}

/* ---- Claiming ---- */

static shoal_code claim_term(shoal_directory_store *store, const char *directory,
                             size_t reserved_bytes, shoal_error *error)
{
    SHOAL_TRY(shoal_make_directories(directory, 0700, error));
    store->listing = opendir(directory);
    if (store->listing == nullptr || !find_highest_term(store, &store->base.term)) {
        return shoal_fail_errno(error, errno, "cannot read %s", directory);
    }
    store->has_older_terms = store->base.term++ > 0;
    for (size_t i = 0; i < SHOAL_COUNT_OF(store->file_fds); i++) {
        char name[32];
        snprintf(name, sizeof name, "%" PRIu64 ".%zu", store->base.term, i);
        store->file_fds[i] =
            openat(dirfd(store->listing), name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        if (store->file_fds[i] < 0) {
            return errno == EEXIST
                       ? shoal_fail(error, SHOAL_ABORTED, "another driver is taking over")
                       : shoal_fail_errno(error, errno, "cannot create %s/%s", directory, name);
        }
        posix_fallocate(store->file_fds[i], 0, (off_t)reserved_bytes);
    }
    fsync(dirfd(store->listing)); /* Some file systems cannot synchronize a directory. */
    return SHOAL_OK;
}

shoal_code shoal_directory_store_open(shoal_directory_store *store, const char *directory,
                                      size_t reserved_bytes, shoal_error *error)
{
    *store = (shoal_directory_store){
        .base = {.write = write_record, .is_superseded = is_superseded},
        .file_fds = {-1, -1},
    };
    shoal_code code = claim_term(store, directory, reserved_bytes, error);
    if (code == SHOAL_OK && store->has_older_terms) {
        code = shoal_directory_store_load(directory, &store->base.previous_record,
                                          &store->base.previous_record_bytes, error);
    }
    if (code != SHOAL_OK) {
        shoal_directory_store_close(store);
    }
    return code;
}

void shoal_directory_store_close(shoal_directory_store *store)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(store->file_fds); i++) {
        if (store->file_fds[i] >= 0) {
            close(store->file_fds[i]);
        }
    }
    if (store->listing != nullptr) {
        closedir(store->listing);
    }
    free(store->base.previous_record);
}
