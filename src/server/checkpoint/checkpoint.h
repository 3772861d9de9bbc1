/* Checkpoints in TensorFlow's tensor bundle format, on local file systems.
 *
 * The checkpoint PREFIX consists of the data files PREFIX.data-00000-of-0000N, which hold the
 * tensors' bytes, and PREFIX.index, which maps each tensor's name to its location. The caller has
 * already checked every prefix against `allowlist`. */
#ifndef SHOAL_SERVER_CHECKPOINT_CHECKPOINT_H
#define SHOAL_SERVER_CHECKPOINT_CHECKPOINT_H

#include "base/tensor.h"
#include "server/core/path_allowlist.h"

/* Saves `tensors`. `names` and `slices` have one string for each tensor. A slice string is empty,
 * or specifies which part of a larger tensor is saved (see shoal_tensor_slice_parse). The save is
 * atomic: even if the process is killed, `prefix` holds either the complete previous checkpoint or
 * the complete new one. */
[[nodiscard]] shoal_code shoal_checkpoint_save(const shoal_path_allowlist *allowlist,
                                               const char *prefix, const shoal_tensor *names,
                                               const shoal_tensor *slices,
                                               shoal_tensor *const *tensors, shoal_error *error);

/* Sets one element of `tensors` for each element of `names`, `slices` and `dtypes`. The caller
 * releases those that were set, even on failure. Fails with SHOAL_DATA_LOSS if the checkpoint is
 * corrupt. */
[[nodiscard]] shoal_code shoal_checkpoint_restore(const shoal_path_allowlist *allowlist,
                                                  const char *prefix, const shoal_tensor *names,
                                                  const shoal_tensor *slices,
                                                  const shoal_dtype *dtypes, shoal_tensor **tensors,
                                                  shoal_error *error);

typedef struct shoal_merge_options {
    bool removes_directories; /* Remove the parts' directories if they end up empty. */
    bool skips_missing;       /* Ignore parts that do not exist. */
} shoal_merge_options;

/* Merges the checkpoints whose prefixes are in `parts` into `prefix`, by renaming their data files.
 * Atomic in the same way as shoal_checkpoint_save. */
[[nodiscard]] shoal_code shoal_checkpoint_merge(const shoal_path_allowlist *allowlist,
                                                const char *prefix, const shoal_tensor *parts,
                                                shoal_merge_options options, shoal_error *error);

#endif
