/* A libuv loop on a dedicated thread, to which any thread can post tasks. */
#ifndef SHOAL_RPC_NET_LOOP_H
#define SHOAL_RPC_NET_LOOP_H

#include <uv.h>

#include <shoal/error.h>

/* A wrapper of uv_loop_init(), which on its own aborts or leaks a file descriptor when the process
 * is out of descriptors. */
[[nodiscard]] shoal_code shoal_uv_loop_init(uv_loop_t *loop, shoal_error *error);

typedef struct shoal_loop shoal_loop;

/* Embedded in the object that it operates on. It may be freed or posted again once `run` has
 * started. */
typedef struct shoal_loop_task {
    void (*run)(struct shoal_loop_task *task);
    struct shoal_loop_task *next;
} shoal_loop_task;

/* Starts the loop's thread. `name` is the thread's name, of at most 15 characters. */
[[nodiscard]] shoal_code shoal_loop_start(const char *name, shoal_loop **out, shoal_error *error);

/* The result may be used only on the loop's thread. */
uv_loop_t *shoal_loop_get_uv(shoal_loop *loop);

/* Returns whether the caller is on the loop's thread. */
bool shoal_loop_is_current(const shoal_loop *loop);

/* Runs `task` on the loop's thread, after the tasks posted before it. Never blocks or fails. */
void shoal_loop_post(shoal_loop *loop, shoal_loop_task *task);

/* Runs `function` on the loop's thread and waits for it. On that thread it is a direct call. */
void shoal_loop_call(shoal_loop *loop, void (*function)(void *context), void *context);

/* Runs the posted tasks, waits until every handle on the loop has closed, and frees `loop`, which
 * may be nullptr. The caller must first post a task that closes the handles. Once this is called,
 * only the loop's own thread may post. */
void shoal_loop_stop(shoal_loop *loop);

#endif
