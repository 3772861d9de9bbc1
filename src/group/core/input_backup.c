#include "group/core/input_backup.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "simd/copy.h"

/* A multiple of every supported page size. */
constexpr size_t GRANULARITY_BYTES = 64 * SHOAL_KIB;

/* If the backups of all members total more than this, they would evict the data from the cache. */
constexpr size_t CACHED_BYTES_MAX = 9 * SHOAL_MIB / 2;

static shoal_code grow_mapping(shoal_input_backup *backup, size_t size_bytes, shoal_error *error)
{
    shoal_input_backup_free(backup);
    size_t capacity_bytes = shoal_round_up(size_bytes, GRANULARITY_BYTES);
    void *copy =
        mmap(nullptr, capacity_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) {
        return shoal_fail_errno(error, errno, "cannot allocate a backup of %zu bytes of input",
                                size_bytes);
    }
    madvise(copy, capacity_bytes, MADV_HUGEPAGE);
    madvise(copy, capacity_bytes, MADV_DONTFORK);
    backup->copy = copy;
    backup->capacity_bytes = capacity_bytes;
    return SHOAL_OK;
}

shoal_code shoal_input_backup_begin(shoal_input_backup *backup, void *original, size_t size_bytes,
                                    uint32_t member_count, shoal_error *error)
{
    if (size_bytes > backup->capacity_bytes) {
        SHOAL_TRY(grow_mapping(backup, size_bytes, error));
    }
    backup->peak_bytes = shoal_max(backup->peak_bytes, size_bytes);
    backup->original = original;
    backup->size_bytes = size_bytes;
    backup->saved_bytes = 0;
    backup->is_non_temporal = size_bytes * member_count > CACHED_BYTES_MAX;
    return SHOAL_OK;
}

void shoal_input_backup_save_prefix(shoal_input_backup *backup, size_t end_bytes)
{
    size_t start = backup->saved_bytes;
    size_t end = shoal_min(end_bytes, backup->size_bytes);
    if (backup->original == nullptr || end <= start) {
        return;
    }
    if (backup->is_non_temporal) {
        shoal_copy_streaming(backup->copy + start, backup->original + start, end - start);
    } else {
        shoal_copy(backup->copy + start, backup->original + start, end - start);
    }
    backup->saved_bytes = end;
}

void shoal_input_backup_restore(shoal_input_backup *backup)
{
    if (backup->saved_bytes > 0) {
        memcpy(backup->original, backup->copy, backup->saved_bytes);
    }
}

void shoal_input_backup_trim(shoal_input_backup *backup)
{
    size_t needed_bytes = shoal_round_up(backup->peak_bytes, GRANULARITY_BYTES);
    if (needed_bytes < backup->capacity_bytes) {
        munmap(backup->copy + needed_bytes, backup->capacity_bytes - needed_bytes);
        backup->capacity_bytes = needed_bytes;
    }
    backup->peak_bytes = 0;
}

void shoal_input_backup_free(shoal_input_backup *backup)
{
    backup->peak_bytes = 0;
    shoal_input_backup_trim(backup);
}
