#include "server/checkpoint/checksum.h"

#include <string.h>

#include <isa-l/crc.h>

#include "base/macros.h"

/* Polynomials over GF(2), with the coefficient of x^0 in the highest bit. */
constexpr uint32_t POLYNOMIAL = 0x82F63B78;
constexpr uint32_t X_TO_THE_0 = 0x80000000;
constexpr uint32_t X_TO_THE_8 = X_TO_THE_0 >> 8;

uint32_t shoal_crc_extend(uint32_t crc, const void *data, size_t size_bytes)
{
    /* ISA-L takes the size as an int, and omits the initial and final inversion. */
    for (size_t done = 0; done < size_bytes; done += SHOAL_GIB) {
        int chunk_bytes = (int)shoal_min(size_bytes - done, SHOAL_GIB);
        crc = ~crc32_iscsi((unsigned char *)data + done, chunk_bytes, ~crc);
    }
    return crc;
}

/* Returns a * b modulo POLYNOMIAL. */
static uint32_t multiply_polynomials(uint32_t a, uint32_t b)
{
    uint32_t product = 0;
    for (uint32_t term = X_TO_THE_0; term != 0; term >>= 1) {
        product ^= (a & term) ? b : 0;
        b = (b >> 1) ^ ((b & 1) ? POLYNOMIAL : 0);
    }
    return product;
}

uint32_t shoal_crc_combine(uint32_t first, uint32_t second, size_t second_bytes)
{
    /* Each appended byte multiplies `first` by x^8. The power is computed by repeated squaring. */
    for (uint32_t power = X_TO_THE_8; second_bytes != 0; second_bytes >>= 1) {
        first = (second_bytes & 1) ? multiply_polynomials(first, power) : first;
        power = multiply_polynomials(power, power);
    }
    return first ^ second;
}

uint32_t shoal_crc_extend_length(uint32_t crc, uint64_t length)
{
    return shoal_crc_extend(crc, &length, length > UINT32_MAX ? sizeof length : sizeof(uint32_t));
}

uint32_t shoal_crc_mask(uint32_t crc)
{
    return ((crc >> 15) | (crc << 17)) + 0xA282EAD8U;
}

bool shoal_crc_matches([[maybe_unused]] uint32_t masked, const void *stored)
{
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
    /* A fuzzer cannot generate valid checksums, so it would never reach the code after them. */
    return stored != nullptr;
#else
    return memcmp(&masked, stored, sizeof masked) == 0;
#endif
}
