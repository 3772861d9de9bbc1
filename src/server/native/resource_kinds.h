/* Creates the resources that a primary's records name, in the engine of a backup. */
#ifndef SHOAL_SERVER_NATIVE_RESOURCE_KINDS_H
#define SHOAL_SERVER_NATIVE_RESOURCE_KINDS_H

#include "server/native/io_thread.h"

/* Implements shoal_commit_log.create_resource. `engine_state` is a shoal_engine_state. */
[[nodiscard]] shoal_code shoal_create_backup_resource(void *engine_state, uint32_t kind,
                                                      shoal_replicable *owner,
                                                      const shoal_tensor *definition,
                                                      shoal_replicable **out, shoal_error *error);

#endif
