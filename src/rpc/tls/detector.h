/* Waits for the first byte of accepted connections, to tell TLS from plain text. It consumes
 * nothing. Use a detector only on the thread of its loop, where its callback runs too. */
#ifndef SHOAL_RPC_TLS_DETECTOR_H
#define SHOAL_RPC_TLS_DETECTOR_H

#include <uv.h>

#include "rpc/tls/session.h"

/* Set the first four fields and zero the last. It must stay at one address until it is closed. */
typedef struct shoal_tls_detector {
    uv_loop_t *loop;
    uint64_t timeout_ms;
    /* Takes ownership of `fd`. `detection` is SHOAL_TLS_DETECTION_PENDING if nothing arrived within
     * `timeout_ms`, or if there was no memory to wait. */
    void (*on_detected)(void *context, int fd, shoal_tls_detection detection);
    void *context;
    struct shoal_pending_detection *pending;
} shoal_tls_detector;

/* Takes ownership of `fd`, and passes it to `on_detected` now or later. */
void shoal_tls_detector_add(shoal_tls_detector *detector, int fd);

/* Closes the connections that are still pending. No callback runs afterwards. */
void shoal_tls_detector_close(shoal_tls_detector *detector);

#endif
