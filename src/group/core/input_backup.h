/* A copy of the input that a call overwrites, from which an interrupted call is rolled back. The
 * mapping is reused across calls, since page faults cost more than the copy, and is released when
 * unused. */
#ifndef SHOAL_GROUP_CORE_INPUT_BACKUP_H
#define SHOAL_GROUP_CORE_INPUT_BACKUP_H

#include <shoal/types.h>

typedef struct shoal_input_backup {
    char *copy;
    size_t capacity_bytes;
    size_t peak_bytes; /* The largest `size_bytes` since the last trim. */
    char *original;    /* The buffer being saved, or nullptr. */
    size_t size_bytes;
    size_t saved_bytes;
    bool is_non_temporal; /* The copy is written with non-temporal stores. */
} shoal_input_backup;

/* Reserves space for a backup of `original`, without copying. `member_count` members do the same
 * concurrently, which determines whether the copies fit in the cache. */
[[nodiscard]] shoal_code shoal_input_backup_begin(shoal_input_backup *backup, void *original,
                                                  size_t size_bytes, uint32_t member_count,
                                                  shoal_error *error);

/* Saves the first `end_bytes` bytes. Call it just before overwriting them, while they are
 * cached. */
void shoal_input_backup_save_prefix(shoal_input_backup *backup, size_t end_bytes);

/* Copies the saved prefix back to the original buffer. */
void shoal_input_backup_restore(shoal_input_backup *backup);

/* Discards the saved prefix, and keeps the mapping. */
static inline void shoal_input_backup_end(shoal_input_backup *backup)
{
    backup->original = nullptr;
    backup->saved_bytes = 0;
}

/* Unmaps the capacity that no call has used since the last trim. */
void shoal_input_backup_trim(shoal_input_backup *backup);

void shoal_input_backup_free(shoal_input_backup *backup);

#endif
