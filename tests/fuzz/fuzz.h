/* The entry point of a fuzz target. It returns 0, and aborts if a property does not hold. */
#ifndef SHOAL_TESTS_FUZZ_H
#define SHOAL_TESTS_FUZZ_H

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes);

#define require(condition) ((condition) ? (void)0 : abort())

#endif
