/* The steps in which the shards of a cluster save and restore all their variables and tables.
 *
 * Each shard writes one data file, and returns a manifest of it. One shard then combines the
 * manifests into the index, in which a split variable or a table's column is one tensor. */
#ifndef SHOAL_SERVER_CHECKPOINT_CLUSTER_H
#define SHOAL_SERVER_CHECKPOINT_CLUSTER_H

#include "base/sharding.h"
#include "server/checkpoint/directory.h"
#include "server/kernels/kernel.h"

/* Tensors are saved in slices of about this size, which bounds the memory that a restore needs
 * besides the values, and what it reads of other shards' rows. */
constexpr size_t SHOAL_SAVED_SLICE_BYTES = 32 * SHOAL_MIB;

/* The types that TensorFlow's reader can assemble from slices. */
#define SHOAL_TYPES_SLICEABLE                                                               \
    (SHOAL_TYPES_SIGNED | SHOAL_TYPES_COMPLEX | SHOAL_TYPE(FLOAT32) | SHOAL_TYPE(FLOAT64) | \
     SHOAL_TYPE(BFLOAT16) | SHOAL_TYPE(UINT8) | SHOAL_TYPE(BOOL))

/* Writes a snapshot of this shard to a temporary file beside `prefix`, durably. Sets `*manifest` to
 * a string scalar with the packed ShardManifest. */
[[nodiscard]] shoal_code shoal_save_shard(const shoal_kernel_env *env, const char *prefix,
                                          shoal_shard_position position, shoal_tensor **manifest,
                                          shoal_error *error);

/* Gives the data files of `manifests` their final names, and writes the index of the save `number`.
 * Fails with SHOAL_ABORTED if a variable or table is missing on some shard. May be repeated. */
[[nodiscard]] shoal_code shoal_assemble_checkpoint(const shoal_checkpoint_directory *directory,
                                                   int64_t number, const shoal_tensor *manifests,
                                                   shoal_error *error);

/* Reads what belongs to this shard, and returns a handle to it. Changes nothing. */
[[nodiscard]] shoal_code shoal_load_shard(const shoal_kernel_env *env, const char *prefix,
                                          shoal_shard_position position, shoal_tensor **handle,
                                          shoal_error *error);

/* Replaces the variables and tables with those that `handle` has loaded, atomically. */
[[nodiscard]] shoal_code shoal_install_shard(const shoal_kernel_env *env,
                                             const shoal_tensor *handle, shoal_error *error);

#endif
