/* Dense and sparse optimizer steps. A step locks its variable and all its slot variables, so it is
 * atomic with respect to other threads. */
#include <assert.h>
#include <math.h>

#include "base/parallel.h"
#include "server/kernels/kernel_util.h"
#include "server/kernels/rows.h"
#include "simd/cast.h"
#include "simd/optimizer.h"

constexpr size_t ARGUMENTS_MAX = 7;
constexpr size_t WIDENED_BLOCK_LENGTH = 512;

/* One input of type T: a hyperparameter at `offset` in shoal_optimizer_params, or the gradient if
 * `name` is nullptr. */
typedef struct argument {
    const char *name;
    size_t offset;
} argument;

#define GRADIENT {nullptr, 0}
#define PARAM(field) {.name = #field, .offset = offsetof(shoal_optimizer_params, field)}

/* The update rule of an op, and its inputs of type T in order. */
typedef struct signature {
    shoal_optimizer_rule rule;
    argument arguments[ARGUMENTS_MAX];
    /* The last variable is an int64 step counter, which the op increments. It replaces the inputs
     * beta1_power and beta2_power. */
    bool has_counter;
} signature;

/* Kernel variants: indices into `signatures`. */
enum {
    DESCENT,
    PROXIMAL_DESCENT,
    MOMENTUM,
    KERAS_MOMENTUM,
    ADAGRAD,
    ADAGRAD_V2,
    PROXIMAL_ADAGRAD,
    ADADELTA,
    RMSPROP,
    CENTERED_RMSPROP,
    ADAM,
    ADAM_WITH_COUNTER,
    AMSGRAD,
    ADAMAX,
    FTRL,
    FTRL_V2,
};

#define MOMENTUM_ARGUMENTS PARAM(lr), GRADIENT, PARAM(momentum)
#define PROXIMAL_ARGUMENTS PARAM(lr), PARAM(l1), PARAM(l2), GRADIENT
#define RMSPROP_ARGUMENTS PARAM(lr), PARAM(rho), PARAM(momentum), PARAM(epsilon), GRADIENT
#define ADAM_ARGUMENTS PARAM(lr), PARAM(beta1), PARAM(beta2), PARAM(epsilon), GRADIENT
#define FTRL_ARGUMENTS GRADIENT, PARAM(lr), PARAM(l1), PARAM(l2)

static const signature signatures[] = {
    [DESCENT] = {SHOAL_RULE_DESCENT, {PARAM(lr), GRADIENT}},
    [PROXIMAL_DESCENT] = {SHOAL_RULE_PROXIMAL_DESCENT, {PROXIMAL_ARGUMENTS}},
    [MOMENTUM] = {SHOAL_RULE_MOMENTUM, {MOMENTUM_ARGUMENTS}},
    [KERAS_MOMENTUM] = {SHOAL_RULE_KERAS_MOMENTUM, {MOMENTUM_ARGUMENTS}},
    [ADAGRAD] = {SHOAL_RULE_ADAGRAD, {PARAM(lr), GRADIENT}},
    [ADAGRAD_V2] = {SHOAL_RULE_ADAGRAD, {PARAM(lr), PARAM(epsilon), GRADIENT}},
    [PROXIMAL_ADAGRAD] = {SHOAL_RULE_PROXIMAL_ADAGRAD, {PROXIMAL_ARGUMENTS}},
    [ADADELTA] = {SHOAL_RULE_ADADELTA, {PARAM(lr), PARAM(rho), PARAM(epsilon), GRADIENT}},
    [RMSPROP] = {SHOAL_RULE_RMSPROP, {RMSPROP_ARGUMENTS}},
    [CENTERED_RMSPROP] = {SHOAL_RULE_CENTERED_RMSPROP, {RMSPROP_ARGUMENTS}},
    [ADAM] = {SHOAL_RULE_ADAM, {PARAM(beta1_power), PARAM(beta2_power), ADAM_ARGUMENTS}},
    [ADAM_WITH_COUNTER] = {SHOAL_RULE_ADAM, {ADAM_ARGUMENTS}, .has_counter = true},
    [AMSGRAD] = {SHOAL_RULE_AMSGRAD, {PARAM(beta1_power), PARAM(beta2_power), ADAM_ARGUMENTS}},
    [ADAMAX] = {SHOAL_RULE_ADAMAX, {PARAM(beta1_power), ADAM_ARGUMENTS}},
    [FTRL] = {SHOAL_RULE_FTRL, {FTRL_ARGUMENTS, PARAM(lr_power)}},
    [FTRL_V2] = {SHOAL_RULE_FTRL, {FTRL_ARGUMENTS, PARAM(l2_shrinkage), PARAM(lr_power)}},
};

typedef struct step {
    shoal_optimizer_loop *loop;
    shoal_optimizer_params params;
    const shoal_tensor *gradient;
    const shoal_tensor *indices; /* nullptr for a dense step. */
    shoal_dtype dtype;
    size_t element_bytes;
    size_t row_length;
    size_t variable_count; /* Excludes `counter`. */
    shoal_variable *variables[SHOAL_RULE_ARRAYS_MAX];
    shoal_variable *counter; /* nullptr unless the signature has one. */
    void *arrays[SHOAL_RULE_ARRAYS_MAX];
} step;

/* Validates the hyperparameters, for only those ops in which TensorFlow does. */
static shoal_code check_params(const shoal_kernel_call *call, const step *self)
{
    shoal_optimizer_rule rule = signatures[call->variant].rule;
    const shoal_optimizer_params *params = &self->params;
    if (rule == SHOAL_RULE_PROXIMAL_ADAGRAD ||
        (rule == SHOAL_RULE_FTRL && self->indices != nullptr)) {
        SHOAL_REQUIRE(call, params->lr > 0 || (params->lr == 0 && params->multiply_linear_by_lr),
                      "lr must be positive, not %g", params->lr);
        SHOAL_REQUIRE(call, params->l1 >= 0 && params->l2 >= 0 && params->l2_shrinkage >= 0,
                      "l1 (%g), l2 (%g) and l2_shrinkage (%g) must not be negative", params->l1,
                      params->l2, params->l2_shrinkage);
        SHOAL_REQUIRE(call, params->lr_power <= 0, "lr_power must not be positive, but is %g",
                      params->lr_power);
    }
    return SHOAL_OK;
}

/* Reads the inputs that follow the variables. */
static shoal_code read_inputs(const shoal_kernel_call *call, step *self)
{
    const signature *op = &signatures[call->variant];
    const argument *next = op->arguments;
    self->params = (shoal_optimizer_params){
        .use_nesterov = call->attributes->use_nesterov,
        .update_slots = call->attributes->update_slots,
        .multiply_linear_by_lr = call->attributes->multiply_linear_by_lr,
    };
    for (size_t i = self->variable_count + op->has_counter; i < call->input_count; i++) {
        const shoal_tensor *input = call->inputs[i];
        if (call->kernel->def->inputs[i] == 'i') {
            self->indices = input;
        } else if (next->name == nullptr) {
            self->gradient = input;
            next++;
        } else {
            SHOAL_TRY(shoal_require_scalar(call, input, next->name));
            *(double *)((char *)&self->params + next->offset) = shoal_tensor_get_real(input, 0);
            next++;
        }
    }
    self->loop = self->dtype == SHOAL_FLOAT64
                     ? SHOAL_ISA_SELECT(shoal_optimizer_loops_float64)->rules[op->rule]
                     : SHOAL_ISA_SELECT(shoal_optimizer_loops_float32)->rules[op->rule];
    return check_params(call, self);
}

/* Applies the rule to 16-bit floats by widening one block at a time to float32. */
static __attribute__((noinline)) void apply_widened(const step *self, char *const *arrays,
                                                    const char *gradient, size_t count)
{
    float blocks[SHOAL_RULE_ARRAYS_MAX + 1][WIDENED_BLOCK_LENGTH];
    void *wide[SHOAL_RULE_ARRAYS_MAX] = {blocks[1], blocks[2], blocks[3], blocks[4]};
    shoal_dtype dtype = self->dtype;
    for (size_t start = 0; start < count; start += WIDENED_BLOCK_LENGTH) {
        size_t block_length = shoal_min(WIDENED_BLOCK_LENGTH, count - start);
        /* NOLINTBEGIN(clang-analyzer-core.NullPointerArithm): `variable_count` arrays are set. */
        size_t offset = start * self->element_bytes;
        shoal_widen_elements(blocks[0], gradient + offset, block_length, dtype);
        for (size_t i = 0; i < self->variable_count; i++) {
            shoal_widen_elements(wide[i], arrays[i] + offset, block_length, dtype);
        }
        self->loop(wide, blocks[0], block_length, &self->params);
        for (size_t i = 0; i < self->variable_count; i++) {
            shoal_narrow_elements(arrays[i] + offset, wide[i], block_length, dtype);
        }
        /* NOLINTEND(clang-analyzer-core.NullPointerArithm) */
    }
}

static void apply_rule(const step *self, size_t first, size_t first_gradient, size_t count)
{
    void *arrays[SHOAL_RULE_ARRAYS_MAX] = {};
    for (size_t i = 0; i < self->variable_count; i++) {
        arrays[i] = (char *)self->arrays[i] + first * self->element_bytes;
    }
    const char *gradient = (char *)self->gradient->data + first_gradient * self->element_bytes;
    if (self->element_bytes < sizeof(float)) {
        apply_widened(self, (char *const *)arrays, gradient, count);
    } else {
        self->loop(arrays, gradient, count, &self->params);
    }
}

static void apply_range(void *context, size_t begin, size_t end)
{
    apply_rule(context, begin, begin, end - begin);
}

static void apply_row(void *context, size_t row, size_t position)
{
    const step *self = context;
    apply_rule(self, row * self->row_length, position * self->row_length, self->row_length);
}

static shoal_code check_shapes(const shoal_kernel_call *call, const step *self)
{
    assert(self->variable_count > 0 && self->gradient != nullptr);
    for (size_t i = 1; i < self->variable_count; i++) {
        SHOAL_TRY(shoal_require_shape(call, &self->variables[i]->value->shape,
                                      &self->variables[0]->value->shape, "a slot variable"));
    }
    shoal_shape shape = self->variables[0]->value->shape;
    if (self->indices != nullptr) {
        SHOAL_REQUIRE(call, shape.rank > 0, "the variable must have rank at least 1, not 0");
        SHOAL_REQUIRE(call, self->indices->shape.rank == 1,
                      "the indices must be a vector, but have shape %s",
                      SHOAL_SHAPE_STRING(self->indices));
        SHOAL_TRY(shoal_rows_check(call, self->indices, 0, shape.dims[0]));
        shape.dims[0] = (int64_t)self->indices->count;
    }
    return shoal_require_shape(call, &self->gradient->shape, &shape, "the gradient");
}

/* Increments the step counter, if there is one, and derives the bias corrections from it. */
static shoal_code advance_counter(const shoal_kernel_call *call, step *self)
{
    shoal_variable *counter = self->counter;
    if (counter == nullptr) {
        return SHOAL_OK;
    }
    SHOAL_TRY(shoal_variable_check(counter, SHOAL_INT64, call->error));
    SHOAL_TRY(shoal_require_scalar(call, counter->value, "the step counter"));
    int64_t count = shoal_tensor_get_index(counter->value, 0);
    SHOAL_REQUIRE(call, count >= 0 && count < INT64_MAX,
                  "the step counter is %" PRId64 ", expected a value in [0, 2^63 - 1)", count);
    SHOAL_TRY(shoal_variable_make_writable(counter, call->error));
    shoal_tensor_set_index(counter->value, 0, ++count);
    self->params.beta1_power = pow(self->params.beta1, (double)count);
    self->params.beta2_power = pow(self->params.beta2, (double)count);
    return SHOAL_OK;
}

static shoal_code run_locked_step(const shoal_kernel_call *call, step *self)
{
    for (size_t i = 0; i < self->variable_count; i++) {
        SHOAL_TRY(shoal_variable_check(self->variables[i], self->dtype, call->error));
    }
    SHOAL_TRY(read_inputs(call, self));
    SHOAL_TRY(check_shapes(call, self));
    if (self->gradient->count == 0) {
        return advance_counter(call, self);
    }
    for (size_t i = 0; i < self->variable_count; i++) {
        SHOAL_TRY(shoal_variable_make_writable(self->variables[i], call->error));
        self->arrays[i] = self->variables[i]->value->data;
    }
    SHOAL_TRY(advance_counter(call, self)); /* Nothing after this can fail. */
    if (self->indices == nullptr) {
        size_t cost_bytes = shoal_tensor_bytes(self->gradient) * (2 * self->variable_count + 1);
        shoal_parallel_for(self->gradient->count, cost_bytes, apply_range, self);
        return SHOAL_OK;
    }
    self->row_length = self->gradient->count / self->indices->count;
    shoal_rows_visit(&(shoal_row_visitor){
        .indices = self->indices,
        .tables = self->arrays,
        .table_count = self->variable_count,
        .row_count = (size_t)self->variables[0]->value->shape.dims[0],
        .row_bytes = self->row_length * self->element_bytes,
        .visit = apply_row,
        .context = self,
    });
    return SHOAL_OK;
}

/* Returns the variable of `self` with the lowest address above `after`, or nullptr. Locking in
 * address order prevents deadlock, and locks a variable that is passed twice only once. */
static shoal_variable *get_next_variable(const step *self, const shoal_variable *after)
{
    shoal_variable *next = (uintptr_t)self->counter > (uintptr_t)after ? self->counter : nullptr;
    for (size_t i = 0; i < self->variable_count; i++) {
        uintptr_t address = (uintptr_t)self->variables[i];
        if (address > (uintptr_t)after && (next == nullptr || address < (uintptr_t)next)) {
            next = self->variables[i];
        }
    }
    return next;
}

/* Commits the variable, its slots and the counter as one record. */
static void commit_step(const shoal_kernel_call *call, const step *self)
{
    shoal_commit commit;
    if (!shoal_commit_begin(&commit, &self->variables[0]->replicable, call->kernel->env->origin)) {
        return;
    }
    for (size_t i = 0; i < self->variable_count && self->gradient->count > 0; i++) {
        if (self->indices != nullptr) {
            shoal_variable_mark_rows(self->variables[i], self->indices, self->row_length);
        }
        shoal_variable_add_value(&commit, self->variables[i]);
    }
    if (self->counter != nullptr) {
        shoal_variable_add_value(&commit, self->counter);
    }
    shoal_commit_end(&commit);
}

static shoal_code run_step(shoal_kernel_call *call)
{
    size_t handle_count = strspn(call->kernel->def->inputs, "v");
    step self = {.variable_count = handle_count, .dtype = call->inputs[handle_count]->dtype};
    if (signatures[call->variant].has_counter) {
        self.counter = shoal_variable_from_handle(call->inputs[--self.variable_count]);
    }
    self.element_bytes = shoal_dtype_size(self.dtype);
    for (size_t i = 0; i < self.variable_count; i++) {
        self.variables[i] = shoal_variable_from_handle(call->inputs[i]);
    }
    for (shoal_variable *variable = nullptr;
         (variable = get_next_variable(&self, variable)) != nullptr;) {
        pthread_rwlock_wrlock(&variable->lock);
    }
    shoal_code code = run_locked_step(call, &self);
    if (code == SHOAL_OK) {
        commit_step(call, &self);
    }
    for (shoal_variable *variable = nullptr;
         (variable = get_next_variable(&self, variable)) != nullptr;) {
        pthread_rwlock_unlock(&variable->lock);
    }
    if (call->kernel->output_count == 1) {
        call->outputs[0] = shoal_tensor_retain(call->inputs[0]);
    }
    return code;
}

/* Approximately the size of the gradient, times the number of arrays that the step accesses. */
static size_t estimate_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs)
{
    size_t variable_count = strspn(kernel->def->inputs, "v");
    size_t size_bytes = 0;
    for (size_t i = variable_count; i < kernel->input_count; i++) {
        size_bytes += shoal_estimate_value_bytes(inputs[i]);
    }
    return size_bytes * (variable_count + 1);
}

#define STEP(op, inputs, outputs, signature)                                               \
    SHOAL_KERNEL(op, inputs, outputs, SHOAL_TYPES_FLOAT, run_step, .variant = (signature), \
                 .cost = estimate_cost)
#define RESOURCE_STEP(name, inputs, signature) STEP("Resource" name, inputs, "", signature)
#define RESOURCE_AND_REF_STEPS(name, inputs, signature) \
    RESOURCE_STEP(name, inputs, signature), STEP(name, inputs, "out", signature)

static const shoal_kernel_def defs[] = {
    RESOURCE_AND_REF_STEPS("ApplyGradientDescent", "vTT", DESCENT),
    RESOURCE_AND_REF_STEPS("ApplyProximalGradientDescent", "vTTTT", PROXIMAL_DESCENT),
    RESOURCE_AND_REF_STEPS("SparseApplyProximalGradientDescent", "vTTTTi", PROXIMAL_DESCENT),
    RESOURCE_AND_REF_STEPS("ApplyMomentum", "vvTTT", MOMENTUM),
    RESOURCE_AND_REF_STEPS("SparseApplyMomentum", "vvTTiT", MOMENTUM),
    RESOURCE_STEP("ApplyKerasMomentum", "vvTTT", KERAS_MOMENTUM),
    RESOURCE_STEP("SparseApplyKerasMomentum", "vvTTiT", KERAS_MOMENTUM),
    RESOURCE_AND_REF_STEPS("ApplyAdagrad", "vvTT", ADAGRAD),
    RESOURCE_AND_REF_STEPS("SparseApplyAdagrad", "vvTTi", ADAGRAD),
    RESOURCE_AND_REF_STEPS("ApplyAdagradV2", "vvTTT", ADAGRAD_V2),
    RESOURCE_AND_REF_STEPS("SparseApplyAdagradV2", "vvTTTi", ADAGRAD_V2),
    RESOURCE_AND_REF_STEPS("ApplyProximalAdagrad", "vvTTTT", PROXIMAL_ADAGRAD),
    RESOURCE_AND_REF_STEPS("SparseApplyProximalAdagrad", "vvTTTTi", PROXIMAL_ADAGRAD),
    RESOURCE_AND_REF_STEPS("ApplyAdadelta", "vvvTTTT", ADADELTA),
    RESOURCE_AND_REF_STEPS("SparseApplyAdadelta", "vvvTTTTi", ADADELTA),
    RESOURCE_AND_REF_STEPS("ApplyRMSProp", "vvvTTTTT", RMSPROP),
    RESOURCE_AND_REF_STEPS("SparseApplyRMSProp", "vvvTTTTTi", RMSPROP),
    RESOURCE_AND_REF_STEPS("ApplyCenteredRMSProp", "vvvvTTTTT", CENTERED_RMSPROP),
    RESOURCE_AND_REF_STEPS("SparseApplyCenteredRMSProp", "vvvvTTTTTi", CENTERED_RMSPROP),
    RESOURCE_AND_REF_STEPS("ApplyAdam", "vvvTTTTTTT", ADAM),
    RESOURCE_STEP("ApplyAdamWithAmsgrad", "vvvvTTTTTTT", AMSGRAD),
    RESOURCE_AND_REF_STEPS("ApplyAdaMax", "vvvTTTTTT", ADAMAX),
    RESOURCE_AND_REF_STEPS("ApplyFtrl", "vvvTTTTT", FTRL),
    RESOURCE_AND_REF_STEPS("SparseApplyFtrl", "vvvTiTTTT", FTRL),
    RESOURCE_AND_REF_STEPS("ApplyFtrlV2", "vvvTTTTTT", FTRL_V2),
    RESOURCE_AND_REF_STEPS("SparseApplyFtrlV2", "vvvTiTTTTT", FTRL_V2),
    /* For Shoal's client. TensorFlow has no sparse Adam op, and none that counts its steps. */
    STEP("ShoalApplyAdam", "vvvvTTTTT", "", ADAM_WITH_COUNTER),
    STEP("ShoalSparseApplyAdam", "vvvvTTTTTi", "", ADAM_WITH_COUNTER),
};

SHOAL_KERNEL_FAMILY(shoal_optimizer_kernels, "Optimizer steps", defs);
