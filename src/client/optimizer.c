/* Optimizer steps. Each is one request, and is atomic with respect to other steps.
 *
 * The native engine runs requests concurrently, so there a single op modifies all the variables of
 * a step. TensorFlow has no such op for Adam. However, its server handles the requests of all
 * streams on one thread, which the sync item of a request blocks until its ops have run. */
#include "client/optimizer.h"

#include <math.h>

#include "base/error.h"
#include "client/registry.h"
#include "client/variable.h"
#include "client/variable_ops.h"

/* The step of one part. */
typedef struct optimizer_step {
    shoal_batch *batch;
    const shoal_optimizer *optimizer;
    shoal_remote_part *variable;
    shoal_dtype dtype;

    shoal_remote_part *second_moment; /* Adagrad's accumulator, or Adam's v. */
    shoal_remote_part *first_moment;  /* Adam's m. */
    shoal_remote_part *step_count;    /* Adam's t. */

    shoal_batch_value *ids; /* nullptr for a dense step. */
    shoal_batch_value *gradient;
} optimizer_step;

shoal_optimizer shoal_optimizer_defaults(shoal_optimizer_kind kind, double learning_rate)
{
    return (shoal_optimizer){.kind = kind,
                             .learning_rate = learning_rate,
                             .epsilon = 1e-7,
                             .initial_accumulator = 0.1,
                             .beta1 = 0.9,
                             .beta2 = 0.999};
}

static shoal_batch_value *add_scalar(optimizer_step *step, double value)
{
    return shoal_batch_add_constant(step->batch, step->dtype, SHOAL_SCALAR, value);
}

static shoal_batch_value *get_handle(optimizer_step *step, shoal_remote_part *variable)
{
    return shoal_batch_get_handle(step->batch, variable);
}

/* Adds an elementwise op. `b` is nullptr for a unary op. */
static shoal_batch_value *add_math_op(optimizer_step *step, const char *op, shoal_batch_value *a,
                                      shoal_batch_value *b)
{
    return shoal_batch_compute(
        step->batch, &(shoal_batch_op){op, (shoal_batch_value *[]){a, b}, b != nullptr ? 2 : 1,
                                       SHOAL_ATTRIBUTES(SHOAL_TYPE("T", step->dtype))});
}

/* Adds a ResourceApply* op, or a ResourceSparseApply* op if the step has ids. */
static void add_apply_op(optimizer_step *step, const char *op, shoal_batch_value *const *inputs,
                         size_t input_count)
{
    const shoal_attribute attributes[] = {SHOAL_TYPE("T", step->dtype),
                                          SHOAL_FLAG("use_locking", true),
                                          SHOAL_TYPE("Tindices", SHOAL_INT64)};
    shoal_batch_run(step->batch, &(shoal_batch_op){op, inputs, input_count, attributes,
                                                   step->ids != nullptr ? 3 : 2});
}

static void step_sgd(optimizer_step *step)
{
    shoal_batch_value *rate = add_scalar(step, step->optimizer->learning_rate);
    if (step->ids == nullptr) {
        add_apply_op(step, "ResourceApplyGradientDescent",
                     SHOAL_INPUTS(get_handle(step, step->variable), rate, step->gradient));
    } else {
        shoal_batch_scatter(step->batch, "ResourceScatterSub", step->variable, step->ids,
                            add_math_op(step, "Mul", step->gradient, rate));
    }
}

static void step_adagrad(optimizer_step *step)
{
    shoal_batch_value *const inputs[] = {get_handle(step, step->variable),
                                         get_handle(step, step->second_moment),
                                         add_scalar(step, step->optimizer->learning_rate),
                                         add_scalar(step, step->optimizer->epsilon),
                                         step->gradient,
                                         step->ids};
    if (step->ids == nullptr) {
        add_apply_op(step, "ResourceApplyAdagradV2", inputs, SHOAL_COUNT_OF(inputs) - 1);
    } else {
        add_apply_op(step, "ResourceSparseApplyAdagradV2", inputs, SHOAL_COUNT_OF(inputs));
    }
}

/* Updates the rows of the exponential moving average `average` with `sample`, and returns them. The
 * rows are assigned instead of incremented, so that concurrent steps cannot make a second moment
 * negative. */
static shoal_batch_value *update_average(optimizer_step *step, shoal_remote_part *average,
                                         double beta, shoal_batch_value *sample)
{
    shoal_batch_value *old = shoal_batch_read(step->batch, average, step->ids);
    shoal_batch_value *delta =
        add_math_op(step, "Mul", add_math_op(step, "Sub", sample, old), add_scalar(step, 1 - beta));
    shoal_batch_value *rows = add_math_op(step, "AddV2", old, delta);
    shoal_batch_scatter(step->batch, "ResourceScatterUpdate", average, step->ids, rows);
    return rows;
}

/* Sparse Adam, built from elementwise ops because TensorFlow has no fused op for it. */
static void step_adam_rows(optimizer_step *step, shoal_batch_value *beta1_power,
                           shoal_batch_value *beta2_power)
{
    const shoal_optimizer *adam = step->optimizer;
    shoal_batch_value *first_moment =
        update_average(step, step->first_moment, adam->beta1, step->gradient);
    shoal_batch_value *second_moment =
        update_average(step, step->second_moment, adam->beta2,
                       add_math_op(step, "Square", step->gradient, nullptr));

    shoal_batch_value *one = add_scalar(step, 1);
    shoal_batch_value *rate =
        add_math_op(step, "Sqrt", add_math_op(step, "Sub", one, beta2_power), nullptr);
    rate = add_math_op(step, "Mul", rate, add_scalar(step, adam->learning_rate));
    rate = add_math_op(step, "RealDiv", rate, add_math_op(step, "Sub", one, beta1_power));

    shoal_batch_value *denominator =
        add_math_op(step, "AddV2", add_math_op(step, "Sqrt", second_moment, nullptr),
                    add_scalar(step, adam->epsilon));
    shoal_batch_value *delta =
        add_math_op(step, "Mul", add_math_op(step, "RealDiv", first_moment, denominator), rate);
    shoal_batch_scatter(step->batch, "ResourceScatterSub", step->variable, step->ids, delta);
}

static void step_adam_native(optimizer_step *step)
{
    const shoal_optimizer *adam = step->optimizer;
    shoal_batch_value *const inputs[] = {get_handle(step, step->variable),
                                         get_handle(step, step->first_moment),
                                         get_handle(step, step->second_moment),
                                         get_handle(step, step->step_count),
                                         add_scalar(step, adam->learning_rate),
                                         add_scalar(step, adam->beta1),
                                         add_scalar(step, adam->beta2),
                                         add_scalar(step, adam->epsilon),
                                         step->gradient,
                                         step->ids};
    if (step->ids == nullptr) {
        add_apply_op(step, "ShoalApplyAdam", inputs, SHOAL_COUNT_OF(inputs) - 1);
    } else {
        add_apply_op(step, "ShoalSparseApplyAdam", inputs, SHOAL_COUNT_OF(inputs));
    }
}

static void step_adam_standard(optimizer_step *step)
{
    const shoal_optimizer *adam = step->optimizer;
    shoal_batch_update(step->batch, "AssignAddVariableOp", step->step_count,
                       shoal_batch_add_constant(step->batch, SHOAL_INT64, SHOAL_SCALAR, 1));
    shoal_batch_value *integer_count = shoal_batch_read(step->batch, step->step_count, nullptr);
    shoal_batch_value *count = shoal_batch_compute(
        step->batch, &(shoal_batch_op){"Cast", SHOAL_INPUTS(integer_count),
                                       SHOAL_ATTRIBUTES(SHOAL_TYPE("SrcT", SHOAL_INT64),
                                                        SHOAL_TYPE("DstT", step->dtype))});
    shoal_batch_value *beta1 = add_scalar(step, adam->beta1);
    shoal_batch_value *beta2 = add_scalar(step, adam->beta2);
    shoal_batch_value *beta1_power = add_math_op(step, "Pow", beta1, count);
    shoal_batch_value *beta2_power = add_math_op(step, "Pow", beta2, count);

    if (step->ids != nullptr) {
        step_adam_rows(step, beta1_power, beta2_power);
        return;
    }
    add_apply_op(step, "ResourceApplyAdam",
                 SHOAL_INPUTS(get_handle(step, step->variable),
                              get_handle(step, step->first_moment),
                              get_handle(step, step->second_moment), beta1_power, beta2_power,
                              add_scalar(step, adam->learning_rate), beta1, beta2,
                              add_scalar(step, adam->epsilon), step->gradient));
}

static void step_adam(optimizer_step *step)
{
    if (step->batch->shard->stream.is_native) {
        step_adam_native(step);
    } else {
        step_adam_standard(step);
    }
}

/* Fails unless the hyperparameter `name` is in [0, `end`). */
static shoal_code check_range(const char *name, double value, double end, shoal_error *error)
{
    if (!(value >= 0 && value < end)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "invalid optimizer: %s is %g, expected a value in [0, %g)", name, value,
                          end);
    }
    return SHOAL_OK;
}

shoal_code shoal_optimizer_check(const shoal_optimizer *optimizer, shoal_error *error)
{
    if (!isfinite(optimizer->learning_rate)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "invalid optimizer: learning_rate is %g, expected a finite value",
                          optimizer->learning_rate);
    }
    switch (optimizer->kind) {
    case SHOAL_SGD:
        return SHOAL_OK;
    case SHOAL_ADAGRAD:
        SHOAL_TRY(check_range("epsilon", optimizer->epsilon, INFINITY, error));
        return check_range("initial_accumulator", optimizer->initial_accumulator, INFINITY, error);
    case SHOAL_ADAM:
        SHOAL_TRY(check_range("epsilon", optimizer->epsilon, INFINITY, error));
        SHOAL_TRY(check_range("beta1", optimizer->beta1, 1, error));
        return check_range("beta2", optimizer->beta2, 1, error);
    }
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "unknown optimizer kind %d",
                      (int)optimizer->kind);
}

/* Deduplicates `step->ids`, and sums the gradient rows of each repeated id. */
static void sum_repeated_ids(optimizer_step *step)
{
    shoal_batch *batch = step->batch;
    const shoal_attribute types[] = {SHOAL_TYPE("T", SHOAL_INT64)};
    step->ids =
        shoal_batch_compute(batch, &(shoal_batch_op){"Unique", SHOAL_INPUTS(step->ids), types, 1});
    shoal_batch_value *positions = shoal_batch_get_next_output(batch);
    shoal_batch_value *count =
        shoal_batch_compute(batch, &(shoal_batch_op){"Size", SHOAL_INPUTS(step->ids), types, 1});
    step->gradient = shoal_batch_compute(
        batch,
        &(shoal_batch_op){
            "UnsortedSegmentSum", SHOAL_INPUTS(step->gradient, positions, count),
            SHOAL_ATTRIBUTES(SHOAL_TYPE("T", step->dtype), SHOAL_TYPE("Tindices", SHOAL_INT32))});
}

/* The step of a whole variable. */
typedef struct variable_step {
    shoal_remote_variable *variable;
    const shoal_optimizer *optimizer;
    shoal_remote_variable *slots[SHOAL_SLOT_END];
} variable_step;

static shoal_code open_slots(void *context, shoal_error *error)
{
    variable_step *step = context;
    const shoal_optimizer *optimizer = step->optimizer;
    if (optimizer->kind == SHOAL_ADAGRAD) {
        return shoal_registry_open_slot(step->variable, SHOAL_SLOT_ACCUMULATOR,
                                        optimizer->initial_accumulator,
                                        &step->slots[SHOAL_SLOT_ACCUMULATOR], error);
    }
    if (optimizer->kind == SHOAL_ADAM) {
        for (shoal_optimizer_slot slot = SHOAL_SLOT_FIRST_MOMENT; slot < SHOAL_SLOT_END; slot++) {
            SHOAL_TRY(shoal_registry_open_slot(step->variable, slot, 0, &step->slots[slot], error));
        }
    }
    return SHOAL_OK;
}

static void add_step(void *context, const shoal_part_update *update)
{
    const variable_step *whole = context;
    uint32_t index = update->part_index;
    optimizer_step step = {.batch = update->batch,
                           .optimizer = whole->optimizer,
                           .variable = update->part,
                           .dtype = update->part->layout.dtype,
                           .ids = update->ids,
                           .gradient = update->value};
    /* SGD is linear in the gradient, so it needs no deduplication. */
    if (step.ids != nullptr && step.optimizer->kind != SHOAL_SGD) {
        sum_repeated_ids(&step);
    }
    switch (step.optimizer->kind) {
    case SHOAL_SGD:
        step_sgd(&step);
        break;
    case SHOAL_ADAGRAD:
        step.second_moment = whole->slots[SHOAL_SLOT_ACCUMULATOR]->parts[index];
        step_adagrad(&step);
        break;
    case SHOAL_ADAM:
        step.first_moment = whole->slots[SHOAL_SLOT_FIRST_MOMENT]->parts[index];
        step.second_moment = whole->slots[SHOAL_SLOT_SECOND_MOMENT]->parts[index];
        step.step_count = whole->slots[SHOAL_SLOT_STEP_COUNT]->parts[index];
        step_adam(&step);
        break;
    }
}

static shoal_code enqueue_step(shoal_remote_variable *variable, const shoal_optimizer *optimizer,
                               shoal_row_selection selection, const shoal_array *gradient,
                               shoal_error *error)
{
    shoal_dtype dtype = variable->layout.dtype;
    if (dtype != SHOAL_FLOAT32 && dtype != SHOAL_FLOAT64) {
        return shoal_fail(
            error, SHOAL_INVALID_ARGUMENT,
            "an optimizer requires float32 or float64, but the variable %s has dtype %s",
            variable->name, shoal_dtype_name(dtype));
    }
    SHOAL_TRY(shoal_optimizer_check(optimizer, error));
    const shoal_variable_update update = {
        .variable = variable,
        .selection = selection,
        .value = gradient,
        .includes_all_parts = optimizer->kind == SHOAL_ADAM, /* Each part counts the steps. */
        .prepare = open_slots,
        .add_ops = add_step,
        .context = &(variable_step){.variable = variable, .optimizer = optimizer},
    };
    return shoal_variable_update_enqueue(&update, error);
}

shoal_code shoal_client_step(shoal_remote_variable *variable, const shoal_optimizer *optimizer,
                             const shoal_array *gradient, shoal_error *error)
{
    return enqueue_step(variable, optimizer, (shoal_row_selection){}, gradient, error);
}

shoal_code shoal_client_step_rows(shoal_remote_variable *variable, const shoal_optimizer *optimizer,
                                  const int64_t *ids, size_t id_count, const shoal_array *gradient,
                                  shoal_error *error)
{
    return enqueue_step(variable, optimizer, (shoal_row_selection){true, ids, id_count}, gradient,
                        error);
}
