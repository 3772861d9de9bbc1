#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/files.h"
#include "server/checkpoint/publish.h"

typedef struct merge_state {
    const shoal_path_allowlist *allowlist;
    shoal_index_builder index;
    char **sources; /* The paths of the parts' data files, indexed by new shard number. */
    size_t source_capacity;
    int32_t source_count;
} merge_state;

/* Appends the data file `name` to `merge->sources`. Opens it first, so that an incomplete part
 * fails the merge before any file is renamed. */
static shoal_code add_source(merge_state *merge, const char *name, shoal_error *error)
{
    if (merge->source_count == SHOAL_SHARDS_MAX) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "the parts exceed the limit of %d data files", SHOAL_SHARDS_MAX);
    }
    shoal_input_file file = {.fd = -1};
    SHOAL_TRY(shoal_input_open(merge->allowlist, name, &file, error));
    close(file.fd);

    size_t index = (size_t)merge->source_count;
    if (!SHOAL_ARRAY_RESERVE(merge->sources, merge->source_capacity, index + 1) ||
        (merge->sources[index] = strdup(name)) == nullptr) {
        return shoal_fail_memory(error, "the list of data files");
    }
    merge->source_count++;
    return SHOAL_OK;
}

/* Adds the entry in `record` to the merged index with its new shard number. Sets `*shard` to its
 * shard number in `part`. */
static shoal_code add_entry(merge_state *merge, const shoal_index *part,
                            const shoal_sstable_record *record, int32_t *shard, shoal_error *error)
{
    shoal_proto_arena arena = {};
    shoal_index_entry *entry;
    shoal_shape shape;
    shoal_code code = shoal_index_unpack(part, record, &arena, &entry, &shape, error);
    if (code == SHOAL_OK) {
        *shard = entry->shard_id;
        entry->shard_id += merge->source_count;
        code = shoal_index_add(&merge->index, record->key, entry, error);
    }
    shoal_proto_arena_clear(&arena);
    return code;
}

static shoal_code add_part(merge_state *merge, const char *prefix, const shoal_index *part,
                           shoal_error *error)
{
    int32_t used_count = 0; /* An interim checkpoint has no file for its last shard. */
    for (size_t i = 1; i < part->table.count; i++) {
        int32_t shard;
        SHOAL_TRY(add_entry(merge, part, &part->table.records[i], &shard, error));
        used_count = shard < used_count ? used_count : shard + 1;
    }
    for (int32_t shard = 0; shard < part->shard_count; shard++) {
        shoal_file_name name = shoal_format_data_name(prefix, shard, part->shard_count);
        if (shard < used_count || access(name.text, F_OK) == 0) {
            SHOAL_TRY(add_source(merge, name.text, error));
        }
    }
    return SHOAL_OK;
}

static shoal_code add_parts(merge_state *merge, const char *prefix, const shoal_tensor *parts,
                            bool skips_missing, shoal_error *error)
{
    for (size_t i = 0; i < parts->count; i++) {
        const char *part_prefix = shoal_tensor_get_string(parts, i).data;
        if (strcmp(part_prefix, prefix) == 0) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "cannot merge %s into itself", prefix);
        }
        shoal_index part;
        shoal_error read_error;
        shoal_code code = shoal_index_read(merge->allowlist, part_prefix, &part, &read_error);
        if (code == SHOAL_OK) {
            code = add_part(merge, part_prefix, &part, error);
            shoal_index_clear(&part);
            SHOAL_TRY(code);
        } else if (code != SHOAL_NOT_FOUND) {
            return shoal_error_copy(error, &read_error);
        } else if (!skips_missing) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "%s; all tasks must save to a file system that they share",
                              read_error.message);
        }
    }
    if (merge->source_count == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "none of the parts of %s exists", prefix);
    }
    return SHOAL_OK;
}

static void remove_part(const shoal_path_allowlist *allowlist, const char *prefix,
                        bool removes_directory)
{
    unlink(shoal_format_index_name(prefix).text);

    /* The allowlist accepts only paths below an allowed directory, so an allowed directory itself
     * is never removed. */
    shoal_allowed_path directory;
    size_t length = (size_t)(strrchr(prefix, '/') - prefix);
    if (removes_directory && shoal_path_allowlist_check_file(allowlist, prefix, length, &directory,
                                                             nullptr) == SHOAL_OK) {
        rmdir(directory.text);
    }
}

shoal_code shoal_checkpoint_merge(const shoal_path_allowlist *allowlist, const char *prefix,
                                  const shoal_tensor *parts, shoal_merge_options options,
                                  shoal_error *error)
{
    merge_state merge = {.allowlist = allowlist};
    shoal_code code = add_parts(&merge, prefix, parts, options.skips_missing, error);
    if (code == SHOAL_OK) {
        code = shoal_checkpoint_publish(allowlist, prefix, &merge.index, merge.sources,
                                        merge.source_count, error);
    }
    for (size_t i = 0; i < parts->count && code == SHOAL_OK; i++) {
        remove_part(allowlist, shoal_tensor_get_string(parts, i).data, options.removes_directories);
    }

    for (int32_t i = 0; i < merge.source_count; i++) {
        free(merge.sources[i]);
    }
    free(merge.sources);
    shoal_index_builder_clear(&merge.index);
    return code;
}
