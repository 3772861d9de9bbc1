/* The index of a checkpoint: a header under the empty key, followed by one entry for each tensor.
 * If a tensor was saved in slices, its entry lists the slices, and each slice has an entry of its
 * own. */
#ifndef SHOAL_SERVER_CHECKPOINT_INDEX_H
#define SHOAL_SERVER_CHECKPOINT_INDEX_H

#include "base/shape.h"
#include "proto/bundle.pb-c.h"
#include "rpc/protobuf/unpack.h"
#include "server/checkpoint/slice.h"
#include "server/core/path_allowlist.h"

typedef Shoal__Tf__BundleEntryProto shoal_index_entry;

typedef struct shoal_index {
    shoal_buffer *file;
    shoal_sstable table; /* Its first record is the header. */
    int32_t shard_count;
} shoal_index;

/* Reads and validates PREFIX.index. On success the caller must call shoal_index_clear. */
[[nodiscard]] shoal_code shoal_index_read(const shoal_path_allowlist *allowlist, const char *prefix,
                                          shoal_index *out, shoal_error *error);
void shoal_index_clear(shoal_index *index);

/* Unpacks the entry in `record` into `arena`, validates its location and shape, and sets `*out` and
 * `*shape`. */
[[nodiscard]] shoal_code shoal_index_unpack(const shoal_index *index,
                                            const shoal_sstable_record *record,
                                            shoal_proto_arena *arena, shoal_index_entry **out,
                                            shoal_shape *shape, shoal_error *error);

/* Collects entries in any order. Initialize it with `= {}`. */
typedef struct shoal_index_builder {
    shoal_sstable_record *records; /* Each key and its value share one allocation. */
    size_t count;
    size_t capacity;
} shoal_index_builder;

[[nodiscard]] shoal_code shoal_index_add(shoal_index_builder *builder, shoal_sstable_bytes key,
                                         const shoal_index_entry *entry, shoal_error *error);

/* Adds `entry`, which holds `slice` of the tensor `name` or all of it. */
[[nodiscard]] shoal_code shoal_index_add_slice(shoal_index_builder *builder, shoal_string name,
                                               const shoal_shape *full_shape,
                                               const shoal_tensor_slice *slice,
                                               const shoal_index_entry *entry, shoal_error *error);

/* Serializes the index; the outputs are those of shoal_sstable_write. Fails if a key was added more
 * than once, unless all its entries list slices of the same tensor. */
[[nodiscard]] shoal_code shoal_index_build(shoal_index_builder *builder, int32_t shard_count,
                                           shoal_buffer **out, size_t *size_bytes,
                                           shoal_error *error);

void shoal_index_builder_clear(shoal_index_builder *builder);

#endif
