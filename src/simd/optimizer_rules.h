/* A template of the rules in optimizer.h. The including source first defines the element type
 * `real` and the dispatch table's name RULES. The order of operations is TensorFlow's, so that
 * results round identically. */
#include <tgmath.h>

#include "simd/optimizer.h"

#define RULE(name)                                                            \
    static void name(void *const *arrays, const void *gradient, size_t count, \
                     const shoal_optimizer_params *params)

/* Defines a rule whose body is specialized for both values of the boolean `flag`, so that both
 * versions vectorize. `condition` selects the version. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `flag` is a declarator. */
#define SPECIALIZED_RULE(name, flag, condition)                                             \
    static inline __attribute__((always_inline)) void name##_body(                          \
        void *const *arrays, const void *gradient, size_t count,                            \
        const shoal_optimizer_params *params, bool flag);                                   \
    RULE(name)                                                                              \
    {                                                                                       \
        if (condition) {                                                                    \
            name##_body(arrays, gradient, count, params, true);                             \
        } else {                                                                            \
            name##_body(arrays, gradient, count, params, false);                            \
        }                                                                                   \
    }                                                                                       \
    static inline void name##_body(void *const *arrays, const void *gradient, size_t count, \
                                   const shoal_optimizer_params *params, bool flag)
/* NOLINTEND(bugprone-macro-parentheses) */

RULE(descent)
{
    real *var = arrays[0];
    const real *g = gradient;
    real lr = (real)params->lr;
    SHOAL_SIMD_FOR (i, count) {
        var[i] -= g[i] * lr;
    }
}

/* The proximal operator of the L1 and L2 penalties for step size `lr`, which shrinks `value` toward
 * zero. */
static inline real apply_proximal_operator(real value, real lr, real l1, real l2)
{
    real magnitude = fabs(value) - lr * l1;
    return (l1 > 0 ? copysign(magnitude < 0 ? 0 : magnitude, value) : value) / (1 + l2 * lr);
}

RULE(proximal_descent)
{
    real *var = arrays[0];
    const real *g = gradient;
    real lr = (real)params->lr, l1 = (real)params->l1, l2 = (real)params->l2;
    SHOAL_SIMD_FOR (i, count) {
        var[i] = apply_proximal_operator(var[i] - g[i] * lr, lr, l1, l2);
    }
}

SPECIALIZED_RULE(momentum, nesterov, params->use_nesterov)
{
    real *var = arrays[0], *accumulator = arrays[1];
    const real *g = gradient;
    real lr = (real)params->lr, decay = (real)params->momentum;
    SHOAL_SIMD_FOR (i, count) {
        real sum = accumulator[i] * decay + g[i];
        accumulator[i] = sum;
        var[i] -= nesterov ? g[i] * lr + sum * decay * lr : sum * lr;
    }
}

SPECIALIZED_RULE(keras_momentum, nesterov, params->use_nesterov)
{
    real *var = arrays[0], *accumulator = arrays[1];
    const real *g = gradient;
    real lr = (real)params->lr, decay = (real)params->momentum;
    SHOAL_SIMD_FOR (i, count) {
        real step = g[i] * lr;
        real sum = accumulator[i] * decay - step;
        accumulator[i] = sum;
        var[i] += nesterov ? sum * decay - step : sum;
    }
}

SPECIALIZED_RULE(adagrad, accumulates, params->update_slots)
{
    real *var = arrays[0], *accumulator = arrays[1];
    const real *g = gradient;
    real lr = (real)params->lr, epsilon = (real)params->epsilon;
    SHOAL_SIMD_FOR (i, count) {
        real sum = accumulates ? accumulator[i] + g[i] * g[i] : accumulator[i];
        accumulator[i] = sum;
        var[i] -= g[i] * lr / (sqrt(sum) + epsilon);
    }
}

RULE(proximal_adagrad)
{
    real *var = arrays[0], *accumulator = arrays[1];
    const real *g = gradient;
    real lr = (real)params->lr, l1 = (real)params->l1, l2 = (real)params->l2;
    SHOAL_SIMD_FOR (i, count) {
        accumulator[i] += g[i] * g[i];
        real rate = lr / sqrt(accumulator[i]);
        var[i] = apply_proximal_operator(var[i] - g[i] * rate, rate, l1, l2);
    }
}

RULE(adadelta)
{
    real *var = arrays[0], *accumulator = arrays[1], *updates = arrays[2];
    const real *g = gradient;
    real lr = (real)params->lr, rho = (real)params->rho, epsilon = (real)params->epsilon;
    SHOAL_SIMD_FOR (i, count) {
        accumulator[i] = accumulator[i] * rho + g[i] * g[i] * (1 - rho);
        real update = sqrt(updates[i] + epsilon) / sqrt(accumulator[i] + epsilon) * g[i];
        var[i] -= update * lr;
        updates[i] = updates[i] * rho + update * update * (1 - rho);
    }
}

/* One step of an exponential moving average. */
static inline real update_average(real average, real value, real decay)
{
    return average + (value - average) * (1 - decay);
}

RULE(rmsprop)
{
    real *var = arrays[0], *square = arrays[1], *step = arrays[2];
    const real *g = gradient;
    real lr = (real)params->lr, rho = (real)params->rho;
    real decay = (real)params->momentum, epsilon = (real)params->epsilon;
    SHOAL_SIMD_FOR (i, count) {
        square[i] = update_average(square[i], g[i] * g[i], rho);
        step[i] = step[i] * decay + g[i] * lr / sqrt(square[i] + epsilon);
        var[i] -= step[i];
    }
}

RULE(centered_rmsprop)
{
    real *var = arrays[0], *mean = arrays[1], *square = arrays[2], *step = arrays[3];
    const real *g = gradient;
    real lr = (real)params->lr, rho = (real)params->rho;
    real decay = (real)params->momentum, epsilon = (real)params->epsilon;
    SHOAL_SIMD_FOR (i, count) {
        square[i] = update_average(square[i], g[i] * g[i], rho);
        mean[i] = update_average(mean[i], g[i], rho);
        step[i] = step[i] * decay + g[i] * lr / sqrt(square[i] - mean[i] * mean[i] + epsilon);
        var[i] -= step[i];
    }
}

/* Returns the learning rate with Adam's bias correction. */
static real compute_adam_rate(const shoal_optimizer_params *params)
{
    return (real)params->lr * sqrt(1 - (real)params->beta2_power) / (1 - (real)params->beta1_power);
}

SPECIALIZED_RULE(adam, nesterov, params->use_nesterov)
{
    real *var = arrays[0], *m = arrays[1], *v = arrays[2];
    const real *g = gradient;
    real rate = compute_adam_rate(params), epsilon = (real)params->epsilon;
    real beta1 = (real)params->beta1, beta2 = (real)params->beta2;
    SHOAL_SIMD_FOR (i, count) {
        real mean = update_average(m[i], g[i], beta1);
        real nesterov_mean = g[i] * (1 - beta1) + beta1 * mean;
        m[i] = mean;
        v[i] = update_average(v[i], g[i] * g[i], beta2);
        var[i] -= (nesterov ? nesterov_mean : mean) * rate / (sqrt(v[i]) + epsilon);
    }
}

static inline real max_real(real a, real b)
{
    return a < b ? b : a;
}

RULE(amsgrad)
{
    real *var = arrays[0], *m = arrays[1], *v = arrays[2], *v_max = arrays[3];
    const real *g = gradient;
    real rate = compute_adam_rate(params), epsilon = (real)params->epsilon;
    real beta1 = (real)params->beta1, beta2 = (real)params->beta2;
    SHOAL_SIMD_FOR (i, count) {
        m[i] = update_average(m[i], g[i], beta1);
        v[i] = update_average(v[i], g[i] * g[i], beta2);
        v_max[i] = max_real(v_max[i], v[i]);
        var[i] -= m[i] * rate / (sqrt(v_max[i]) + epsilon);
    }
}

RULE(adamax)
{
    real *var = arrays[0], *m = arrays[1], *v = arrays[2];
    const real *g = gradient;
    real rate = compute_adam_rate(params), epsilon = (real)params->epsilon;
    real beta1 = (real)params->beta1, beta2 = (real)params->beta2;
    SHOAL_SIMD_FOR (i, count) {
        m[i] = update_average(m[i], g[i], beta1);
        v[i] = max_real(beta2 * v[i], fabs(g[i]));
        var[i] -= rate * (m[i] / (v[i] + epsilon));
    }
}

/* The default lr_power of -0.5 uses sqrt() instead of pow(). */
SPECIALIZED_RULE(ftrl, uses_sqrt, params->lr_power == -0.5)
{
    real *var = arrays[0], *accumulator = arrays[1], *linear = arrays[2];
    const real *g = gradient;
    /* The learning rate either multiplies the gradient terms or divides the accumulator terms. */
    real factor = params->multiply_linear_by_lr ? (real)params->lr : 1;
    real inverse = params->multiply_linear_by_lr ? 1 : 1 / (real)params->lr;
    real l1 = (real)params->l1 * factor, l2 = 2 * (real)params->l2 * factor;
    real shrinkage = 2 * (real)params->l2_shrinkage, power = -(real)params->lr_power;
    SHOAL_SIMD_FOR (i, count) {
        real sum = accumulator[i] + g[i] * g[i];
        real old_power = uses_sqrt ? sqrt(accumulator[i]) : pow(accumulator[i], power);
        real new_power = uses_sqrt ? sqrt(sum) : pow(sum, power);
        real total = linear[i] + ((g[i] + shrinkage * var[i]) * factor -
                                  (new_power - old_power) * inverse * var[i]);
        real weight = (copysign(l1, total) - total) / (new_power * inverse + l2);
        linear[i] = total;
        accumulator[i] = sum;
        var[i] = fabs(total) > l1 ? weight : 0;
    }
}

const shoal_optimizer_loops SHOAL_ISA_NAME(RULES) = {{
    [SHOAL_RULE_DESCENT] = descent,
    [SHOAL_RULE_PROXIMAL_DESCENT] = proximal_descent,
    [SHOAL_RULE_MOMENTUM] = momentum,
    [SHOAL_RULE_KERAS_MOMENTUM] = keras_momentum,
    [SHOAL_RULE_ADAGRAD] = adagrad,
    [SHOAL_RULE_PROXIMAL_ADAGRAD] = proximal_adagrad,
    [SHOAL_RULE_ADADELTA] = adadelta,
    [SHOAL_RULE_RMSPROP] = rmsprop,
    [SHOAL_RULE_CENTERED_RMSPROP] = centered_rmsprop,
    [SHOAL_RULE_ADAM] = adam,
    [SHOAL_RULE_AMSGRAD] = amsgrad,
    [SHOAL_RULE_ADAMAX] = adamax,
    [SHOAL_RULE_FTRL] = ftrl,
}};
