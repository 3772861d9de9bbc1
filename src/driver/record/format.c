#include "driver/record/format.h"

#include <string.h>

#include "base/error.h"

static constexpr char MAGIC[8] = {'S', 'H', 'O', 'A', 'L', 'D', 'R', 'V'};

/* A multiplicative hash of 64-bit words. It detects damage, and does not resist an attacker: only
 * the job's owner can write the record. */
static uint64_t compute_checksum(const uint8_t *record, size_t size_bytes)
{
    uint64_t hash = size_bytes;
    for (size_t offset = offsetof(shoal_driver_record_header, version); offset < size_bytes;
         offset += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, record + offset, shoal_min(sizeof word, size_bytes - offset));
        hash = (hash ^ word) * 0x9E3779B97F4A7C15;
        hash ^= hash >> 32;
    }
    return hash;
}

void shoal_driver_record_seal(uint8_t *record, size_t size_bytes, uint64_t term, uint64_t sequence)
{
    shoal_driver_record_header header = {.version = SHOAL_DRIVER_RECORD_VERSION,
                                         .size_bytes = (uint32_t)size_bytes,
                                         .term = term,
                                         .sequence = sequence};
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    memcpy(record, &header, sizeof header);
    header.checksum = compute_checksum(record, size_bytes);
    memcpy(record, &header, sizeof header);
}

shoal_code shoal_driver_record_verify(const uint8_t *record, size_t size_bytes,
                                      shoal_driver_record_header *out, shoal_error *error)
{
    shoal_driver_record_header header = {};
    if (size_bytes >= sizeof header) {
        memcpy(&header, record, sizeof header);
    }
    if (memcmp(header.magic, MAGIC, sizeof MAGIC) != 0 || header.size_bytes < sizeof header) {
        return shoal_fail(error, SHOAL_DATA_LOSS, "the record has no valid header");
    }
    if (header.size_bytes > size_bytes) {
        return shoal_fail(error, SHOAL_DATA_LOSS, "the record is truncated to %zu of %u bytes",
                          size_bytes, header.size_bytes);
    }
    if (header.checksum != compute_checksum(record, header.size_bytes)) {
        return shoal_fail(error, SHOAL_DATA_LOSS, "the record's checksum is wrong");
    }
    if (header.version != SHOAL_DRIVER_RECORD_VERSION) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "the record has version %u, and this release of Shoal reads version %u",
                          header.version, SHOAL_DRIVER_RECORD_VERSION);
    }
    *out = header;
    return SHOAL_OK;
}
