/* A range of bytes, with an optional callback that releases its memory. */
#ifndef SHOAL_RPC_FRAMING_BYTE_SLICE_H
#define SHOAL_RPC_FRAMING_BYTE_SLICE_H

#include <stddef.h>

/* Returns borrowed memory to its owner. `run` is called exactly once, on the loop's thread. That
 * may be before the function that received it returns, or after the call has ended, so it must not
 * use any shoal_call. */
typedef struct shoal_release_callback {
    void (*run)(void *context);
    void *context;
} shoal_release_callback;

/* Part of an outgoing message. If `release.run` is set, `data` is borrowed until it runs.
 * Otherwise `data` is copied. */
typedef struct shoal_byte_slice {
    const void *data;
    size_t size_bytes;
    shoal_release_callback release;
} shoal_byte_slice;

/* Calls `release.run` if it is set. */
static inline void shoal_release_run(shoal_release_callback release)
{
    if (release.run != nullptr) {
        release.run(release.context);
    }
}

#endif
