/* Optimizers on float64. Built once per instruction set. */
#include "simd/elements.h"

typedef element_FLOAT64 real;
#define RULES shoal_optimizer_loops_float64

#include "simd/optimizer_rules.h"
