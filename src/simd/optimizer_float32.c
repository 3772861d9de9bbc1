/* Optimizers on float32. Built once per instruction set. */
#include "simd/elements.h"

typedef element_FLOAT32 real;
#define RULES shoal_optimizer_loops_float32

#include "simd/optimizer_rules.h"
