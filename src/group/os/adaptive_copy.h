/* Copies into shared memory that another CPU read last.
 *
 * A regular store must first acquire its cache line, which is cheap between cores that share a
 * cache. Between chiplets or sockets it dominates the cost, and non-temporal stores are over twice
 * as fast. A virtual machine cannot detect which case applies, and its CPUs migrate, so the copier
 * times both methods and uses the faster. */
#ifndef SHOAL_GROUP_OS_ADAPTIVE_COPY_H
#define SHOAL_GROUP_OS_ADAPTIVE_COPY_H

#include <stddef.h>
#include <stdint.h>

/* Zero-initialize before use. Not thread-safe. */
typedef struct shoal_adaptive_copier {
    uint64_t cached_ns_per_mib;
    uint64_t non_temporal_ns_per_mib;
    uint32_t copy_count;
} shoal_adaptive_copier;

/* Copies like memcpy, and updates the timing estimates in `copier`. */
void shoal_adaptive_copy(shoal_adaptive_copier *copier, void *out, const void *in,
                         size_t size_bytes);

#endif
