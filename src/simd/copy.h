/* Alternatives to memcpy for data that moves between cores. Pointers may be unaligned. */
#ifndef SHOAL_SIMD_COPY_H
#define SHOAL_SIMD_COPY_H

#include <stddef.h>

/* A memcpy with SIMD loads and stores. For memory that another core has just accessed, these are
 * faster than the string instructions that memcpy uses for all but short copies. */
void shoal_copy(void *out, const void *in, size_t size_bytes);

/* A memcpy with non-temporal stores, for data that will not be read soon. */
void shoal_copy_streaming(void *out, const void *in, size_t size_bytes);

#endif
