#include "server/kernels/kernel.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "server/kernels/registry.h"
#include "server/kernels/variable.h"
#include "simd/subnormals.h"

static shoal_code check_input_count(const char *letters, size_t count, shoal_error *error)
{
    bool has_list = strchr(letters, '*') != nullptr;
    size_t fixed = strlen(letters) - (has_list ? 2 : 0);
    if (has_list ? count < fixed : count != fixed) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "expected %s%zu inputs, got %zu",
                          has_list ? "at least " : "", fixed, count);
    }
    return SHOAL_OK;
}

static size_t count_words(const char *text)
{
    size_t count = text != nullptr && *text != '\0';
    for (; count > 0 && *text != '\0'; text++) {
        count += *text == ' ';
    }
    return count;
}

static shoal_code prepare_kernel(shoal_kernel *kernel, const shoal_kernel_node *node,
                                 shoal_error *error)
{
    const shoal_kernel_def *def = kernel->def;
    SHOAL_TRY(check_input_count(def->inputs, node->input_count, error));
    if (def->types != 0) {
        SHOAL_TRY(shoal_attributes_parse(node->op, node->attributes, node->attribute_count,
                                         &kernel->attributes, error));
        shoal_dtype dtype = kernel->attributes.dtype;
        if (dtype != 0 && !shoal_types_contain(def->types, dtype)) {
            return shoal_fail(error, SHOAL_UNIMPLEMENTED, "no native kernel for type %s",
                              shoal_dtype_name(dtype));
        }
    }
    if (def->prepare != nullptr) {
        SHOAL_TRY(def->prepare(kernel, node, error));
    }
    if (kernel->output_count > SHOAL_KERNEL_OUTPUTS_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%zu outputs exceed the limit of %zu",
                          kernel->output_count, SHOAL_KERNEL_OUTPUTS_MAX);
    }
    return SHOAL_OK;
}

shoal_code shoal_kernel_new_from_def(const shoal_kernel_def *def, const shoal_kernel_env *env,
                                     const shoal_kernel_node *node, shoal_kernel **out,
                                     shoal_error *error)
{
    shoal_kernel *kernel = malloc(sizeof *kernel);
    if (kernel == nullptr) {
        return shoal_fail_memory(error, "a kernel");
    }
    *kernel = (shoal_kernel){.def = def,
                             .env = env,
                             .input_count = node->input_count,
                             .output_count = count_words(def->outputs)};
    shoal_code code = prepare_kernel(kernel, node, error);
    if (code != SHOAL_OK) {
        shoal_error_prefix(error, "%s", node->op);
        shoal_kernel_free(kernel);
        return code;
    }
    *out = kernel;
    return SHOAL_OK;
}

shoal_code shoal_kernel_new(const shoal_kernel_env *env, const shoal_kernel_node *node,
                            shoal_kernel **out, shoal_error *error)
{
    const shoal_kernel_def *def = shoal_kernel_def_find(node->op);
    if (def == nullptr) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED, "%s: no native kernel", node->op);
    }
    return shoal_kernel_new_from_def(def, env, node, out, error);
}

void shoal_kernel_free(shoal_kernel *kernel)
{
    if (kernel != nullptr && kernel->state != nullptr) {
        kernel->def->release(kernel->state);
    }
    free(kernel);
}

bool shoal_kernel_find_output(const shoal_kernel *kernel, const char *name, size_t name_bytes,
                              size_t index, size_t *flat_index)
{
    if (kernel->def->find_output != nullptr) {
        return kernel->def->find_output(kernel, name, name_bytes, index, flat_index);
    }
    return shoal_find_output_by_name(kernel->def->outputs, kernel->output_count, name, name_bytes,
                                     index, flat_index);
}

bool shoal_find_output_by_name(const char *outputs, size_t output_count, const char *name,
                               size_t name_bytes, size_t index, size_t *flat_index)
{
    const char *word = outputs;
    for (size_t first = 0; first < output_count && *word != '\0'; first++) {
        size_t length = strcspn(word, " ");
        bool is_last = word[length] == '\0';
        if (length == name_bytes && memcmp(word, name, length) == 0) {
            *flat_index = first + index;
            return index < (is_last ? output_count - first : 1);
        }
        word += length + !is_last;
    }
    return false;
}

size_t shoal_cost_blocking(const shoal_kernel *, shoal_tensor *const *)
{
    return SHOAL_COST_BLOCKING;
}

size_t shoal_kernel_estimate_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs)
{
    if (kernel->def->cost != nullptr) {
        return kernel->def->cost(kernel, inputs);
    }
    size_t cost = 0;
    for (size_t i = 0; i < kernel->input_count; i++) {
        cost += shoal_estimate_value_bytes(inputs[i]);
    }
    return cost;
}

/* Whether `input` matches `letter` of an input signature. `*shared` is the type of T, or 0 until
 * the first T input sets it. */
static bool matches_signature(char letter, const shoal_tensor *input, uint64_t types,
                              shoal_dtype *shared)
{
    switch (letter) {
    case 'T':
        *shared = *shared == 0 ? input->dtype : *shared;
        return input->dtype == *shared && shoal_types_contain(types, input->dtype);
    case 'i':
        return shoal_types_contain(SHOAL_TYPES_INDEX, input->dtype);
    case 'b':
        return input->dtype == SHOAL_BOOL;
    case 's':
        return input->dtype == SHOAL_STRING;
    case 'v':
        return shoal_variable_from_handle(input) != nullptr;
    default:
        return true;
    }
}

static shoal_code fail_invalid_input(const shoal_tensor *input, size_t input_index,
                                     shoal_error *error)
{
    const shoal_resource *resource = shoal_tensor_get_resource(input);
    if (resource != nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "input %zu cannot be the resource \"%s\" of %s", input_index,
                          resource->name, resource->device);
    }
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "input %zu cannot have the type %s",
                      input_index, shoal_dtype_name(input->dtype));
}

static shoal_code check_inputs(const shoal_kernel *kernel, shoal_tensor **inputs,
                               shoal_error *error)
{
    shoal_dtype shared = kernel->attributes.dtype;
    size_t input_index = 0;
    for (const char *letter = kernel->def->inputs; *letter != '\0'; letter++) {
        char kind = *letter;
        size_t end = input_index + 1;
        if (letter[1] == '*') {
            letter++;
            end = kernel->input_count - strlen(letter + 1);
        }
        for (; input_index < end; input_index++) {
            if (kind != 'v' && kind != '&') {
                SHOAL_TRY(shoal_dereference(&inputs[input_index], error));
            }
            if (!matches_signature(kind, inputs[input_index], kernel->def->types, &shared)) {
                return fail_invalid_input(inputs[input_index], input_index, error);
            }
        }
    }
    return SHOAL_OK;
}

static void release_tensors(shoal_tensor **tensors, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        shoal_tensor_release(tensors[i]);
        tensors[i] = nullptr;
    }
}

shoal_code shoal_kernel_run(const shoal_kernel *kernel, shoal_tensor **inputs,
                            shoal_tensor **outputs, shoal_error *error)
{
    for (size_t i = 0; i < kernel->output_count; i++) {
        outputs[i] = nullptr;
    }
    shoal_code code = check_inputs(kernel, inputs, error);
    if (code == SHOAL_OK) {
        shoal_kernel_call call = {.kernel = kernel,
                                  .attributes = &kernel->attributes,
                                  .variant = kernel->def->variant,
                                  .inputs = inputs,
                                  .input_count = kernel->input_count,
                                  .outputs = outputs,
                                  .error = error};
        /* TensorFlow also flushes subnormals. The moving averages of rarely updated parameters
         * decay into the subnormal range, where arithmetic is slow. */
        shoal_float_mode mode = shoal_subnormals_flush();
        code = kernel->def->run(&call);
        shoal_float_mode_set(mode);
    }
    release_tensors(inputs, kernel->input_count);
    if (code != SHOAL_OK) {
        release_tensors(outputs, kernel->output_count);
        if (kernel->def->op != nullptr) {
            shoal_error_prefix(error, "%s", kernel->def->op);
        }
    }
    return code;
}
