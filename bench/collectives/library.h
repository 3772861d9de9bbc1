/* The library that the harness is linked with. */
#ifndef SHOAL_BENCH_LIBRARY_H
#define SHOAL_BENCH_LIBRARY_H

#include "cli/measure.h"

shoal_code library_open(shoal_benchmark_target *out, shoal_error *error);
void library_close(shoal_benchmark_target *target);

#endif
