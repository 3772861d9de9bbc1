/* The tensorflow engine. TensorFlow's server cannot be stopped, so it runs in a child process. */
#ifndef SHOAL_SERVER_TENSORFLOW_ENGINE_H
#define SHOAL_SERVER_TENSORFLOW_ENGINE_H

#include "server/core/engine.h"

extern const shoal_engine_ops shoal_tensorflow_engine;

#endif
