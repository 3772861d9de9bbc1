/* A stream to a job's driver that outlives the driver: an authenticated client (auth_client.h) that
 * connects again, with backoff, whenever its stream ends without a Dismissal.
 *
 * Each connection runs `on_authenticated`, where the owner sends its whole state, and is complete
 * once the owner passes the driver's reply to shoal_reconnector_confirm. A host name is resolved
 * for each attempt. Use it only on the thread of its loop, where its callbacks run too. */
#ifndef SHOAL_CONTROL_RECONNECTOR_H
#define SHOAL_CONTROL_RECONNECTOR_H

#include "control/auth_client.h"

constexpr uint64_t SHOAL_RECONNECT_BACKOFF_MS_MIN = 10;
constexpr uint64_t SHOAL_RECONNECT_BACKOFF_MS_MAX = 250;

/* A `driver_timeout_ms` for an owner that its agent stops. */
constexpr uint64_t SHOAL_RECONNECT_FOREVER = UINT64_MAX;

typedef struct shoal_reconnector shoal_reconnector;

typedef struct shoal_reconnector_options {
    /* For the first connection. Its `on_end` runs only when the reconnector gives up, which the
     * owner must then close. An error from one of its other callbacks is final too. */
    shoal_auth_client_options stream;

    /* Called when a connection that was authenticated is dropped. May be null. */
    void (*on_disconnect)(void *context);

    /* How long to continue without a driver, or 0 to end with the first stream. */
    uint64_t driver_timeout_ms;

    /* The agent's file (driver_location.h), or null. It overrides the address, and a
     * `driver_timeout_ms` of 0. */
    const char *driver_file;
} shoal_reconnector_options;

/* Copies the strings of `options`, and starts to connect. Runs no callback before it returns. */
[[nodiscard]] shoal_code shoal_reconnector_open(uv_loop_t *loop,
                                                const shoal_reconnector_options *options,
                                                shoal_reconnector **out, shoal_error *error);

/* Returns the current connection, on which the owner sends. It is closed between attempts. */
shoal_auth_client *shoal_reconnector_get_stream(shoal_reconnector *self);

/* Records that the driver of `term` has accepted this connection. If a higher term is known, drops
 * the connection instead and returns false. An owner that cannot learn the term passes
 * shoal_reconnector_get_term(). */
[[nodiscard]] bool shoal_reconnector_confirm(shoal_reconnector *self, uint64_t term);

bool shoal_reconnector_is_confirmed(const shoal_reconnector *self);

/* Returns the highest term that is known, or 0. */
uint64_t shoal_reconnector_get_term(const shoal_reconnector *self);

void shoal_reconnector_set_driver_timeout(shoal_reconnector *self, uint64_t driver_timeout_ms);

/* Makes the status in `dismissal` final when the stream ends. */
void shoal_reconnector_dismiss(shoal_reconnector *self, const Shoal__Dismissal *dismissal);

/* Connects to the driver of `term` at the numeric `address`, unless that term is not new. */
void shoal_reconnector_redirect(shoal_reconnector *self, uint64_t term, const char *address);

/* Drops the connection because of `cause`, as if it had been lost. */
void shoal_reconnector_drop(shoal_reconnector *self, const shoal_error *cause);

/* Accepts null. No callback runs afterwards, and the memory is freed in a later loop iteration. */
void shoal_reconnector_close(shoal_reconnector *self);

#endif
