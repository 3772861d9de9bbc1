/* The update rules of optimizers. Each makes one pass over a variable and its slot variables. */
#ifndef SHOAL_SIMD_OPTIMIZER_H
#define SHOAL_SIMD_OPTIMIZER_H

#include <shoal/types.h>

#include "simd/isa.h"

/* The comments list the slot variables, which follow the variable in `arrays`. */
typedef enum shoal_optimizer_rule {
    SHOAL_RULE_DESCENT,
    SHOAL_RULE_PROXIMAL_DESCENT,
    SHOAL_RULE_MOMENTUM,         /* accumulator */
    SHOAL_RULE_KERAS_MOMENTUM,   /* accumulator */
    SHOAL_RULE_ADAGRAD,          /* accumulator */
    SHOAL_RULE_PROXIMAL_ADAGRAD, /* accumulator */
    SHOAL_RULE_ADADELTA,         /* accumulator, accumulated update */
    SHOAL_RULE_RMSPROP,          /* mean square, momentum */
    SHOAL_RULE_CENTERED_RMSPROP, /* mean, mean square, momentum */
    SHOAL_RULE_ADAM,             /* m, v */
    SHOAL_RULE_AMSGRAD,          /* m, v, maximum v */
    SHOAL_RULE_ADAMAX,           /* m, v */
    SHOAL_RULE_FTRL,             /* accumulator, linear */
    SHOAL_RULE_END,
} shoal_optimizer_rule;

constexpr size_t SHOAL_RULE_ARRAYS_MAX = 4;

/* Hyperparameters, under TensorFlow's names. Those that an op does not have are 0. */
typedef struct shoal_optimizer_params {
    double lr, momentum, rho, epsilon;
    double beta1, beta2, beta1_power, beta2_power;
    double l1, l2, l2_shrinkage, lr_power;
    bool use_nesterov, update_slots, multiply_linear_by_lr;
} shoal_optimizer_params;

/* `arrays` holds the variable and its slot variables. Pointers may be unaligned. */
typedef void shoal_optimizer_loop(void *const *arrays, const void *gradient, size_t count,
                                  const shoal_optimizer_params *params);

typedef struct shoal_optimizer_loops {
    shoal_optimizer_loop *rules[SHOAL_RULE_END];
} shoal_optimizer_loops;

SHOAL_ISA_DECLARE(shoal_optimizer_loops, shoal_optimizer_loops_float32);
SHOAL_ISA_DECLARE(shoal_optimizer_loops, shoal_optimizer_loops_float64);

#endif
