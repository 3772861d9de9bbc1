/* A libuv loop that runs on the command's main thread. */
#ifndef SHOAL_LAUNCH_UTIL_MAIN_LOOP_H
#define SHOAL_LAUNCH_UTIL_MAIN_LOOP_H

#include <uv.h>

#include "base/error.h"
#include "rpc/net/loop.h"

[[nodiscard]] static inline shoal_code shoal_main_loop_open(uv_loop_t *loop, shoal_error *error)
{
    return shoal_uv_loop_init(loop, error);
}

/* Runs `loop` until its pending close callbacks have been called, and then closes it. */
static inline void shoal_main_loop_close(uv_loop_t *loop)
{
    uv_run(loop, UV_RUN_DEFAULT);
    uv_loop_close(loop);
}

#endif
