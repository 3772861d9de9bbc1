/* Renaming the index file is the commit point that switches from the previous checkpoint to the new
 * one. The new data files must exist by then, and must not have overwritten the previous ones. Data
 * file names contain the shard count, so they do not collide if the counts differ.
 *
 * If the counts are equal, there are two commits. The first is an interim checkpoint, which
 * declares one more shard than it uses and whose data files are hard links. That frees the final
 * names for the second commit. The interim checkpoint is valid for any reader, and remains if the
 * second commit fails or the file system has no hard links. */
#include "server/checkpoint/publish.h"

#include <errno.h>
#include <unistd.h>

#include "base/error.h"
#include "server/checkpoint/files.h"

typedef struct publish_state {
    const char *prefix;
    shoal_index_builder *builder;
    char *const *sources;
    int32_t source_count;
} publish_state;

/* Returns the shard count of the checkpoint `prefix`, or 0 if it is absent or unreadable. */
static int32_t read_shard_count(const shoal_path_allowlist *allowlist, const char *prefix)
{
    shoal_index index;
    if (shoal_index_read(allowlist, prefix, &index, nullptr) != SHOAL_OK) {
        return 0;
    }
    shoal_index_clear(&index);
    return index.shard_count;
}

static void remove_data_files(const char *prefix, int32_t shard_count)
{
    for (int32_t shard = 0; shard < shard_count; shard++) {
        unlink(shoal_format_data_name(prefix, shard, shard_count).text);
    }
}

static shoal_code rename_file(const char *from, const char *to, shoal_error *error)
{
    if (rename(from, to) != 0) {
        return shoal_fail_errno(error, errno, "cannot rename %s to %s", from, to);
    }
    return SHOAL_OK;
}

/* Hard-links the sources to their names for `shard_count`. Returns false on failure, as on a file
 * system without hard links. */
static bool link_data_files(const publish_state *self, int32_t shard_count)
{
    remove_data_files(self->prefix, shard_count);
    for (int32_t i = 0; i < self->source_count; i++) {
        if (link(self->sources[i], shoal_format_data_name(self->prefix, i, shard_count).text) !=
            0) {
            remove_data_files(self->prefix, shard_count);
            return false;
        }
    }
    return true;
}

static shoal_code rename_data_files(const publish_state *self, int32_t shard_count,
                                    shoal_error *error)
{
    for (int32_t i = 0; i < self->source_count; i++) {
        SHOAL_TRY(rename_file(self->sources[i],
                              shoal_format_data_name(self->prefix, i, shard_count).text, error));
    }
    return SHOAL_OK;
}

/* Writes an index that declares `shard_count` shards, and commits it by renaming. If
 * `renames_data`, first renames the sources to their names for `shard_count`. */
static shoal_code commit_index(const publish_state *self, int32_t shard_count, bool renames_data,
                               shoal_error *error)
{
    shoal_buffer *index;
    size_t size_bytes;
    SHOAL_TRY(shoal_index_build(self->builder, shard_count, &index, &size_bytes, error));
    shoal_output_file file;
    shoal_code code = shoal_output_create(self->prefix, size_bytes, &file, error);
    if (code != SHOAL_OK) {
        goto release_index;
    }

    code = shoal_output_write(&file, index->data, size_bytes, nullptr, error);
    code = shoal_output_close(&file, code, error);
    if (code == SHOAL_OK && renames_data) {
        code = rename_data_files(self, shard_count, error);
    }
    if (code == SHOAL_OK) {
        code = rename_file(file.name.text, shoal_format_index_name(self->prefix).text, error);
    }
    if (code != SHOAL_OK) {
        unlink(file.name.text);
    }

release_index:
    shoal_buffer_release(index);
    return code;
}

shoal_code shoal_checkpoint_publish(const shoal_path_allowlist *allowlist, const char *prefix,
                                    shoal_index_builder *builder, char *const *sources,
                                    int32_t source_count, shoal_error *error)
{
    publish_state self = {prefix, builder, sources, source_count};
    int32_t previous_count = read_shard_count(allowlist, prefix);

    if (previous_count == source_count) {
        int32_t interim_count = source_count + 1;
        bool is_linked = link_data_files(&self, interim_count);
        shoal_code code = commit_index(&self, interim_count, !is_linked, error);
        if (code != SHOAL_OK || !is_linked) {
            remove_data_files(prefix, code == SHOAL_OK ? previous_count : interim_count);
            return code;
        }
        previous_count = interim_count;
    }

    SHOAL_TRY(commit_index(&self, source_count, true, error));
    remove_data_files(prefix, previous_count);
    return SHOAL_OK;
}
