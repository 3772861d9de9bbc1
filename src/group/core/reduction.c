#include "group/core/reduction.h"

#include <assert.h>
#include <string.h>

#include "base/error.h"

/* Type conversions and custom reducers work on aligned stack buffers of this size. */
constexpr size_t BLOCK_BYTES = SHOAL_RECORD_BYTES_MAX;

static shoal_code init_custom_reducer(shoal_reduction *reduction, const shoal_reducer *reducer,
                                      shoal_error *error)
{
    if (reducer == nullptr || reducer->combine == nullptr) {
        return shoal_fail(
            error, SHOAL_INVALID_ARGUMENT,
            "the op is custom, but the call has no shoal_reducer with a combine function");
    }
    if (reducer->record_bytes > SHOAL_RECORD_BYTES_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a record of %zu bytes exceeds the limit of %zu", reducer->record_bytes,
                          SHOAL_RECORD_BYTES_MAX);
    }
    reduction->kernel = nullptr;
    reduction->reducer = *reducer;
    if (reducer->record_bytes != 0) {
        reduction->element_bytes = reducer->record_bytes;
    }
    return SHOAL_OK;
}

shoal_code shoal_reduction_init(shoal_reduction *reduction, const shoal_group_call *call,
                                uint32_t contributor_count, shoal_error *error)
{
    reduction->dtype = call->dtype;
    reduction->op = call->op;
    reduction->contributor_count = contributor_count;
    reduction->element_bytes = shoal_dtype_size(call->dtype);
    if (call->op == SHOAL_CUSTOM) {
        return init_custom_reducer(reduction, call->reducer, error);
    }

    reduction->kernel = shoal_find_reduce_kernel(call->dtype, call->op);
    if (reduction->kernel == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the op %s is not defined for the type %s",
                          shoal_op_name(call->op), shoal_dtype_name(call->dtype));
    }
    return SHOAL_OK;
}

size_t shoal_reduction_get_partial_bytes(const shoal_reduction *reduction)
{
    if (reduction->kernel == nullptr) {
        return reduction->element_bytes;
    }
    return shoal_dtype_size(shoal_get_accumulator_dtype(reduction->dtype, reduction->op));
}

void shoal_reduction_apply_custom(const shoal_reduction *reduction,
                                  const shoal_reduce_args *arguments)
{
    alignas(SHOAL_CACHE_LINE_BYTES) char total[BLOCK_BYTES];
    alignas(SHOAL_CACHE_LINE_BYTES) char operand[BLOCK_BYTES];
    size_t block_count = BLOCK_BYTES / reduction->element_bytes;

    for (size_t first = 0; first < arguments->count; first += block_count) {
        size_t count = shoal_min(block_count, arguments->count - first);
        size_t offset = first * reduction->element_bytes;
        size_t bytes = count * reduction->element_bytes;
        memcpy(total, (const char *)arguments->inputs[0] + offset, bytes);
        for (uint32_t i = 1; i < arguments->input_count; i++) {
            memcpy(operand, (const char *)arguments->inputs[i] + offset, bytes);
            reduction->reducer.combine(total, operand, count, reduction->reducer.context);
        }
        memcpy((char *)arguments->out + offset, total, bytes);
        if (arguments->second_output != nullptr) {
            memcpy((char *)arguments->second_output + offset, total, bytes);
        }
    }
}

/* Runs `kernel` in the accumulator's type, converting the operands and output that are not
 * partial. */
static void combine_widened(const shoal_reduction *reduction, shoal_reduce_kernel *kernel,
                            shoal_reduction_operand out, const shoal_reduction_operand *operands,
                            uint32_t operand_count, size_t total_count)
{
    alignas(SHOAL_CACHE_LINE_BYTES) char widened[2][BLOCK_BYTES];
    size_t narrow_bytes = reduction->element_bytes;
    size_t wide_bytes = shoal_reduction_get_partial_bytes(reduction);

    for (size_t first = 0; first < total_count; first += BLOCK_BYTES / wide_bytes) {
        size_t count = shoal_min(BLOCK_BYTES / wide_bytes, total_count - first);
        const void *inputs[2];
        for (uint32_t i = 0; i < operand_count; i++) {
            const char *data = operands[i].data;
            inputs[i] = operands[i].is_partial ? data + first * wide_bytes : widened[i];
            if (!operands[i].is_partial) {
                shoal_widen_elements(widened[i], data + first * narrow_bytes, count,
                                     reduction->dtype);
            }
        }
        char *target = out.is_partial ? (char *)out.data + first * wide_bytes : widened[0];
        kernel(&(shoal_reduce_args){target, nullptr, inputs, operand_count,
                                    reduction->contributor_count, count});
        if (!out.is_partial) {
            shoal_narrow_elements((char *)out.data + first * narrow_bytes, target, count,
                                  reduction->dtype);
        }
    }
}

void shoal_reduction_combine(const shoal_reduction *reduction, shoal_reduction_operand out,
                             const shoal_reduction_operand *operands, uint32_t operand_count,
                             size_t count)
{
    const void *inputs[2] = {operands[0].data, operands[operand_count - 1].data};
    shoal_reduce_args arguments = {
        out.data, nullptr, inputs, operand_count, reduction->contributor_count, count};
    assert(operand_count == 1 || operand_count == 2);
    bool any_partial =
        out.is_partial || operands[0].is_partial || operands[operand_count - 1].is_partial;
    if (reduction->kernel == nullptr || !any_partial) {
        shoal_reduction_apply(reduction, &arguments);
        return;
    }

    shoal_dtype accumulator = shoal_get_accumulator_dtype(reduction->dtype, reduction->op);
    shoal_op op = out.is_partial && reduction->op == SHOAL_AVG ? SHOAL_SUM : reduction->op;
    shoal_reduce_kernel *kernel = shoal_find_reduce_kernel(accumulator, op);
    if (accumulator == reduction->dtype) {
        kernel(&arguments);
    } else {
        combine_widened(reduction, kernel, out, operands, operand_count, count);
    }
}
