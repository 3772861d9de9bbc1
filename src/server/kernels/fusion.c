/* If all inputs are scalars or have the same shape, the fused loop runs every step on one block of
 * elements before it starts the next block, so intermediate results stay in the L1 cache. All other
 * cases, including every invalid input, run the steps' own kernels in sequence. */
#include "server/kernels/fusion.h"

#include <stdlib.h>

#include "base/parallel.h"
#include "server/kernels/kernel_util.h"
#include "simd/cast.h"
#include "simd/map.h"

constexpr size_t VALUES_MAX = SHOAL_FUSION_FIRST_RESULT + SHOAL_FUSION_STEPS_MAX;
constexpr size_t BLOCK_BYTES = 512;

typedef struct fused_loop {
    const shoal_fusion *fusion;
    shoal_dtype dtype;
    shoal_map_operand inputs[SHOAL_FUSION_FIRST_RESULT];
    char *out;
} fused_loop;

static bool is_update(const shoal_kernel *kernel)
{
    return kernel->def->inputs[0] == 'v';
}

static bool is_fusible(const shoal_kernel *kernel)
{
    /* POWER and FLOOR_DIVIDE need more than their map loop, and ops from IS_NAN on return bool. */
    shoal_map_op op = kernel->def->variant;
    shoal_dtype dtype = kernel->attributes.dtype;
    return kernel->def->is_map && op != SHOAL_MAP_POWER && op != SHOAL_MAP_FLOOR_DIVIDE &&
           op < SHOAL_MAP_IS_NAN && (dtype == SHOAL_FLOAT32 || dtype == SHOAL_FLOAT64) &&
           kernel->output_count == !is_update(kernel);
}

bool shoal_can_fuse(const shoal_kernel *producer, const shoal_kernel *consumer)
{
    return is_fusible(producer) && is_fusible(consumer) && !is_update(producer) &&
           producer->attributes.dtype == consumer->attributes.dtype;
}

static const shoal_fusion_step *get_last_step(const shoal_fusion *fusion)
{
    return &fusion->steps[fusion->step_count - 1];
}

static size_t get_last_operand(const shoal_fusion_step *step)
{
    return step->operands[step->kernel->input_count - 1];
}

/* The block of a value at byte `offset` is at `data + (offset & mask)`. `mask` is SIZE_MAX for a
 * full-size input, and 0 for a scratch block. */
typedef struct source {
    const char *data;
    size_t mask;
} source;

typedef struct pass {
    shoal_map_loop *loop;
    char *out;
    source left;
    source right;
} pass;

/* Fills `passes` with the loops to run on each block, and returns their count. A scalar value is
 * computed once here, and broadcast to `block_length` elements of its scratch block. */
static size_t plan_passes(const fused_loop *self, char blocks[][BLOCK_BYTES], size_t block_length,
                          pass *passes)
{
    const shoal_fusion *fusion = self->fusion;
    size_t element_bytes = shoal_dtype_size(self->dtype);
    source sources[VALUES_MAX];
    bool is_scalar[VALUES_MAX];
    for (size_t i = 0; i < fusion->input_count; i++) {
        is_scalar[i] = self->inputs[i].is_scalar;
        sources[i] =
            is_scalar[i] ? (source){blocks[i], 0} : (source){self->inputs[i].data, SIZE_MAX};
        if (is_scalar[i]) {
            shoal_fill(blocks[i], self->inputs[i].data, element_bytes, block_length);
        }
    }
    size_t pass_count = 0;
    for (size_t i = 0; i < fusion->step_count; i++) {
        const shoal_fusion_step *step = &fusion->steps[i];
        size_t result = SHOAL_FUSION_FIRST_RESULT + i;
        pass next = {shoal_map_find(step->kernel->def->variant, self->dtype).loop, blocks[result],
                     sources[step->operands[0]], sources[get_last_operand(step)]};
        sources[result] = (source){blocks[result], 0};
        is_scalar[result] = is_scalar[step->operands[0]] && is_scalar[get_last_operand(step)];
        if (is_scalar[result] && step != get_last_step(fusion)) {
            double scalar;
            next.loop(&scalar, next.left.data, next.right.data, 1);
            shoal_fill(blocks[result], &scalar, element_bytes, block_length);
        } else {
            passes[pass_count++] = next;
        }
    }
    return pass_count;
}

static void evaluate_range(void *context, size_t begin, size_t end)
{
    const fused_loop *self = context;
    alignas(SHOAL_CACHE_LINE_BYTES) char blocks[VALUES_MAX][BLOCK_BYTES];
    size_t element_bytes = shoal_dtype_size(self->dtype);
    size_t block_length = shoal_min(BLOCK_BYTES / element_bytes, end - begin);
    pass passes[SHOAL_FUSION_STEPS_MAX];
    size_t pass_count = plan_passes(self, blocks, block_length, passes);
    for (; begin < end; begin += block_length) {
        size_t offset = begin * element_bytes;
        for (size_t i = 0; i < pass_count; i++) {
            const pass *current = &passes[i];
            current->loop(i + 1 < pass_count ? current->out : self->out + offset,
                          current->left.data + (offset & current->left.mask),
                          current->right.data + (offset & current->right.mask),
                          shoal_min(block_length, end - begin));
        }
    }
}

/* Evaluates `fusion` into `out`, which may alias one of `inputs`. */
static void evaluate_fusion(shoal_tensor *out, const shoal_fusion *fusion,
                            shoal_tensor *const *inputs)
{
    fused_loop self = {.fusion = fusion, .dtype = out->dtype, .out = out->data};
    for (size_t i = 0; i < fusion->input_count; i++) {
        self.inputs[i] = (shoal_map_operand){inputs[i]->data, inputs[i]->shape.rank == 0};
    }
    shoal_parallel_for(out->count, shoal_tensor_bytes(out) * fusion->step_count, evaluate_range,
                       &self);
}

/* Returns the common shape of the non-scalar inputs from index `first` on, or nullptr if the shapes
 * or types rule out the fused loop. */
static const shoal_shape *get_common_shape(const shoal_fusion *fusion, shoal_tensor *const *inputs,
                                           size_t first)
{
    const shoal_shape *shape = &inputs[first]->shape;
    for (size_t i = first; i < fusion->input_count; i++) {
        const shoal_shape *input_shape = &inputs[i]->shape;
        shape = shape->rank == 0 ? input_shape : shape;
        if (inputs[i]->dtype != fusion->steps[0].kernel->attributes.dtype ||
            (input_shape->rank > 0 && !shoal_shape_equal(input_shape, shape))) {
            return nullptr;
        }
    }
    return shape;
}

static shoal_code run_unfused(shoal_kernel_call *call)
{
    const shoal_fusion *fusion = call->kernel->state;
    shoal_tensor *values[VALUES_MAX] = {};
    for (size_t i = 0; i < fusion->input_count; i++) {
        values[i] = call->inputs[i];
        call->inputs[i] = nullptr;
    }
    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < fusion->step_count && code == SHOAL_OK; i++) {
        const shoal_fusion_step *step = &fusion->steps[i];
        shoal_tensor *operands[2] = {values[step->operands[0]], values[get_last_operand(step)]};
        values[step->operands[0]] = values[get_last_operand(step)] = nullptr;
        shoal_tensor **result =
            step == get_last_step(fusion) ? call->outputs : &values[SHOAL_FUSION_FIRST_RESULT + i];
        code = shoal_kernel_run(step->kernel, operands, result, call->error);
    }
    for (size_t i = 0; i < VALUES_MAX; i++) {
        shoal_tensor_release(values[i]);
    }
    return code;
}

static shoal_code run_expression(shoal_kernel_call *call)
{
    const shoal_fusion *fusion = call->kernel->state;
    const shoal_shape *shape = get_common_shape(fusion, call->inputs, 0);
    if (shape == nullptr) {
        return run_unfused(call);
    }
    SHOAL_TRY(shoal_output_reuse(call, call->inputs[0]->dtype, shape));
    evaluate_fusion(call->outputs[0], fusion, call->inputs);
    return SHOAL_OK;
}

/* Evaluates the fusion with the value of `variable` as input 0, and stores the result in
 * `variable`. The caller holds the write lock. */
static shoal_code evaluate_into_variable(shoal_kernel_call *call, shoal_variable *variable)
{
    shoal_tensor *value = variable->value;
    shoal_tensor *inputs[SHOAL_FUSION_FIRST_RESULT] = {value};
    for (size_t i = 1; i < call->input_count; i++) {
        inputs[i] = call->inputs[i];
        /* Releases this call's own snapshot of the variable, which allows an in-place update. That
         * is safe because each block is read before it is written. */
        if (inputs[i] == value) {
            shoal_tensor_release(call->inputs[i]);
            call->inputs[i] = nullptr;
        }
    }
    shoal_tensor *result = value;
    if (!shoal_tensor_is_exclusive(value)) {
        SHOAL_TRY(shoal_tensor_new(value->dtype, &value->shape, &result, call->error));
    }
    evaluate_fusion(result, call->kernel->state, inputs);
    if (result != value) {
        shoal_tensor_release(shoal_variable_exchange(variable, result));
    }
    shoal_variable_commit(variable, call->kernel->env->origin);
    return SHOAL_OK;
}

static shoal_code run_update(shoal_kernel_call *call)
{
    const shoal_fusion *fusion = call->kernel->state;
    shoal_variable *variable = shoal_variable_from_handle(call->inputs[0]);
    bool has_handle_first = variable != nullptr && get_last_step(fusion)->operands[0] == 0;
    const shoal_shape *shape =
        has_handle_first ? get_common_shape(fusion, call->inputs, 1) : nullptr;
    if (shape == nullptr) {
        return run_unfused(call);
    }
    pthread_rwlock_wrlock(&variable->lock);
    bool is_compatible =
        shoal_variable_check(variable, call->inputs[1]->dtype, nullptr) == SHOAL_OK &&
        shoal_shape_equal(&variable->value->shape, shape);
    shoal_code code = is_compatible ? evaluate_into_variable(call, variable) : SHOAL_OK;
    pthread_rwlock_unlock(&variable->lock);
    return is_compatible ? code : run_unfused(call);
}

static void free_steps(const shoal_fusion *fusion)
{
    for (size_t i = 0; i < fusion->step_count; i++) {
        shoal_kernel_free(fusion->steps[i].kernel);
    }
}

static void release_fusion(void *state)
{
    free_steps(state);
    free(state);
}

#define FUSED(outputs, run)                                                 \
    SHOAL_KERNEL(nullptr, "&*", outputs, 0, run, .release = release_fusion, \
                 .cost = shoal_estimate_broadcast_cost)

shoal_code shoal_fusion_kernel_new(const shoal_fusion *fusion, shoal_kernel **out,
                                   shoal_error *error)
{
    static const shoal_kernel_def expression = FUSED("z", run_expression);
    static const shoal_kernel_def update = FUSED("", run_update);
    const shoal_kernel *last = get_last_step(fusion)->kernel;
    const shoal_kernel_node node = {.op = last->def->op, .input_count = fusion->input_count};
    shoal_fusion *copy = malloc(sizeof *copy);
    shoal_code code = copy == nullptr
                          ? shoal_fail_memory(error, "a kernel")
                          : shoal_kernel_new_from_def(is_update(last) ? &update : &expression,
                                                      last->env, &node, out, error);
    if (code != SHOAL_OK) {
        free(copy);
        free_steps(fusion);
        return code;
    }
    *copy = *fusion;
    (*out)->state = copy;
    return SHOAL_OK;
}
