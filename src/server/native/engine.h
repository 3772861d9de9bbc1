/* The native engine, which serves TensorFlow's protocol with Shoal's own executor and kernels. */
#ifndef SHOAL_SERVER_NATIVE_ENGINE_H
#define SHOAL_SERVER_NATIVE_ENGINE_H

#include "server/core/engine.h"
#include "server/native/shard_gate.h"

extern const shoal_engine_ops shoal_native_engine;

/* As `start`, for an engine that holds a copy of the shard of `gate`, which must outlive it. Sets
 * `create_resource` in the gate's log. The functions below take such an engine. */
[[nodiscard]] shoal_code shoal_native_engine_start_shard(const shoal_engine_config *config,
                                                         shoal_shard_gate *gate, void **instance,
                                                         shoal_error *error);

/* Returns the loop of the first I/O thread. */
shoal_loop *shoal_native_engine_get_loop(void *instance);

/* Called when the log has started recording. Replicates the state that a shard starts with, and
 * returns true, unless an earlier primary has done so. */
bool shoal_native_engine_register_shard(void *instance, bool has_data_loss);

bool shoal_native_engine_has_tensorflow_clients(void *instance);

#endif
