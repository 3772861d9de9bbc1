/* The CRC32C checksums of the checkpoint format. */
#ifndef SHOAL_SERVER_CHECKPOINT_CHECKSUM_H
#define SHOAL_SERVER_CHECKPOINT_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* Returns the checksum of a byte sequence with checksum `crc`, followed by `data`. The checksum of
 * the empty sequence is 0. */
uint32_t shoal_crc_extend(uint32_t crc, const void *data, size_t size_bytes);

/* Returns the checksum of the concatenation of two byte sequences with the checksums `first` and
 * `second`. `second_bytes` is the size of the second. */
uint32_t shoal_crc_combine(uint32_t first, uint32_t second, size_t second_bytes);

/* Extends `crc` with the `length` of a string element, as 4 bytes if it fits and otherwise as 8. */
uint32_t shoal_crc_extend_length(uint32_t crc, uint64_t length);

/* Returns `crc` in LevelDB's masked form, in which the files store it. */
uint32_t shoal_crc_mask(uint32_t crc);

/* Whether the four bytes at `stored` equal `masked`. */
bool shoal_crc_matches(uint32_t masked, const void *stored);

#endif
