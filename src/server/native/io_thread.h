/* An event loop thread that serves a set of connections and runs their requests. The native engine
 * has at most one for each core. */
#ifndef SHOAL_SERVER_NATIVE_IO_THREAD_H
#define SHOAL_SERVER_NATIVE_IO_THREAD_H

#include <semaphore.h>

#include "rpc/grpc/service.h"
#include "server/executor/channel_cache.h"
#include "server/native/eager_context.h"
#include "server/native/restart_state.h"
#include "server/native/session_table.h"
#include "server/native/shard_gate.h"

/* State shared by all I/O threads of a server. */
typedef struct shoal_engine_state {
    shoal_worker_env env;
    shoal_eager_context_table contexts;
    shoal_session_table sessions;
    shoal_restart_state restart;
    shoal_shard_gate *shard;        /* nullptr unless the engine is replicated. */
    const shoal_secret *tls_secret; /* nullptr if the server accepts only plain text. */
} shoal_engine_state;

typedef struct shoal_io_thread {
    shoal_engine_state *engine_state;
    shoal_loop *loop;
    atomic_size_t pending_connection_count; /* Posted to the loop, but not yet adopted. */

    /* Accessed only on the loop's thread. */
    shoal_service *service; /* nullptr once it is closing. */
    shoal_thread_gate gate;
    shoal_channel_cache channel_cache;
    size_t request_count;
    sem_t drained;
} shoal_io_thread;

[[nodiscard]] shoal_code shoal_io_thread_start(shoal_engine_state *engine_state,
                                               shoal_io_thread **out, shoal_error *error);

/* Takes ownership of the connection `fd`. Thread-safe. */
void shoal_io_thread_adopt_connection(shoal_io_thread *io_thread, int fd);

/* Returns the number of open and pending connections. Thread-safe until shoal_io_thread_close. */
size_t shoal_io_thread_get_connection_count(const shoal_io_thread *io_thread);

/* I/O threads post tasks to each other, so all must be closed before any is freed. Closing cancels
 * the thread's calls without waiting for them. Freeing waits for their requests to finish. */
void shoal_io_thread_close(shoal_io_thread *io_thread);
void shoal_io_thread_free(shoal_io_thread *io_thread);

/* Decrements `request_count`. Called on the loop's thread. */
void shoal_io_thread_end_request(shoal_io_thread *io_thread);

#endif
