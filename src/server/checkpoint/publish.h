/* Atomic replacement of a checkpoint. */
#ifndef SHOAL_SERVER_CHECKPOINT_PUBLISH_H
#define SHOAL_SERVER_CHECKPOINT_PUBLISH_H

#include "server/checkpoint/index.h"

/* Creates the checkpoint `prefix` from the entries in `builder` and the data files `sources`, which
 * it renames. At every moment `prefix` holds either the complete previous checkpoint or the
 * complete new one. */
[[nodiscard]] shoal_code shoal_checkpoint_publish(const shoal_path_allowlist *allowlist,
                                                  const char *prefix, shoal_index_builder *builder,
                                                  char *const *sources, int32_t source_count,
                                                  shoal_error *error);

#endif
