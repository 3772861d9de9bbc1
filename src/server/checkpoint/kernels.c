/* The checkpoint ops. They check each prefix against the path allowlist, and delegate URIs to
 * libtensorflow. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "server/checkpoint/checkpoint.h"
#include "server/kernels/registry.h"
#include "server/tensorflow/fallback.h"

/* The input indices of SaveV2 and RestoreV2. */
enum {
    PREFIX,
    NAMES,
    SLICES,
    FIRST_TENSOR
};

typedef struct kernel_state {
    shoal_tf_op *op; /* Used if the prefix is a URI. */
    shoal_merge_options merge_options;
    shoal_dtype dtypes[];
} kernel_state;

static bool get_bool_attribute(const shoal_kernel_node *node, const char *name, bool default_value)
{
    const Shoal__Tf__AttrValue *value = shoal_attribute_find(
        node->attributes, node->attribute_count, name, SHOAL__TF__ATTR_VALUE__VALUE_B);
    return value != nullptr ? value->b : default_value;
}

static shoal_code prepare_state(shoal_kernel *kernel, const shoal_kernel_node *node,
                                shoal_error *error)
{
    kernel_state *self = kernel->state =
        calloc(1, sizeof *self + kernel->output_count * sizeof *self->dtypes);
    if (self == nullptr) {
        return shoal_fail_memory(error, "a kernel");
    }
    self->merge_options.removes_directories = get_bool_attribute(node, "delete_old_dirs", true);
    self->merge_options.skips_missing = get_bool_attribute(node, "allow_missing_files", false);
    SHOAL_TRY(shoal_fallback_op_new(node, &self->op, error));
    self->op->output_count = kernel->output_count;
    return SHOAL_OK;
}

static shoal_code prepare_restore(shoal_kernel *kernel, const shoal_kernel_node *node,
                                  shoal_error *error)
{
    const Shoal__Tf__AttrValue *dtypes = shoal_attribute_find(
        node->attributes, node->attribute_count, "dtypes", SHOAL__TF__ATTR_VALUE__VALUE_LIST);
    if (dtypes == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "attribute dtypes is missing");
    }
    kernel->output_count = dtypes->list->n_type;
    SHOAL_TRY(prepare_state(kernel, node, error));
    kernel_state *self = kernel->state;
    for (size_t i = 0; i < kernel->output_count; i++) {
        self->dtypes[i] = (shoal_dtype)dtypes->list->type[i];
    }
    return SHOAL_OK;
}

static void release_state(void *state)
{
    kernel_state *self = state;
    free(self->op);
    free(self);
}

static shoal_code check_prefix(const shoal_kernel_call *call, const shoal_tensor *prefixes,
                               size_t index, shoal_allowed_path *out)
{
    shoal_string name = shoal_tensor_get_string(prefixes, index);
    return shoal_path_allowlist_check_prefix(call->kernel->env->directories, name.data,
                                             name.size_bytes, out, call->error);
}

static shoal_code check_single_prefix(const shoal_kernel_call *call, const shoal_tensor *prefix,
                                      shoal_allowed_path *out)
{
    if (prefix->count != 1) {
        return shoal_fail(call->error, SHOAL_INVALID_ARGUMENT,
                          "the prefix must be one string, not %zu", prefix->count);
    }
    return check_prefix(call, prefix, 0, out);
}

static shoal_code check_list_lengths(const shoal_kernel_call *call, size_t tensor_count)
{
    if (call->inputs[NAMES]->count != tensor_count || call->inputs[SLICES]->count != tensor_count) {
        return shoal_fail(call->error, SHOAL_INVALID_ARGUMENT,
                          "got %zu tensor_names and %zu shape_and_slices for %zu tensors",
                          call->inputs[NAMES]->count, call->inputs[SLICES]->count, tensor_count);
    }
    return SHOAL_OK;
}

static shoal_code run_save(shoal_kernel_call *call)
{
    const kernel_state *self = call->kernel->state;
    shoal_allowed_path prefix;
    SHOAL_TRY(check_list_lengths(call, call->input_count - FIRST_TENSOR));
    SHOAL_TRY(check_single_prefix(call, call->inputs[PREFIX], &prefix));
    if (prefix.is_uri) {
        return shoal_fallback_delegate(self->op, call);
    }
    return shoal_checkpoint_save(call->kernel->env->directories, prefix.text, call->inputs[NAMES],
                                 call->inputs[SLICES], call->inputs + FIRST_TENSOR, call->error);
}

static shoal_code run_restore(shoal_kernel_call *call)
{
    const kernel_state *self = call->kernel->state;
    shoal_allowed_path prefix;
    SHOAL_TRY(check_list_lengths(call, call->kernel->output_count));
    SHOAL_TRY(check_single_prefix(call, call->inputs[PREFIX], &prefix));
    if (prefix.is_uri) {
        return shoal_fallback_delegate(self->op, call);
    }
    return shoal_checkpoint_restore(call->kernel->env->directories, prefix.text,
                                    call->inputs[NAMES], call->inputs[SLICES], self->dtypes,
                                    call->outputs, call->error);
}

static shoal_code check_part_prefixes(const shoal_kernel_call *call,
                                      const shoal_allowed_path *prefix, shoal_tensor *resolved)
{
    for (size_t i = 0; i < resolved->count; i++) {
        shoal_allowed_path part;
        SHOAL_TRY(check_prefix(call, call->inputs[0], i, &part));
        if (part.is_uri != prefix->is_uri) {
            return shoal_fail(call->error, SHOAL_INVALID_ARGUMENT,
                              "cannot merge %s into %s: only one of them is a URI", part.text,
                              prefix->text);
        }
        SHOAL_TRY(shoal_tensor_set_string(resolved, i, part.text, strlen(part.text), call->error));
    }
    return SHOAL_OK;
}

static shoal_code run_merge(shoal_kernel_call *call)
{
    const kernel_state *self = call->kernel->state;
    shoal_allowed_path prefix;
    shoal_tensor *parts;
    SHOAL_TRY(check_single_prefix(call, call->inputs[1], &prefix));
    SHOAL_TRY(shoal_tensor_new(SHOAL_STRING, &call->inputs[0]->shape, &parts, call->error));

    shoal_code code = check_part_prefixes(call, &prefix, parts);
    if (code == SHOAL_OK) {
        code = prefix.is_uri ? shoal_fallback_delegate(self->op, call)
                             : shoal_checkpoint_merge(call->kernel->env->directories, prefix.text,
                                                      parts, self->merge_options, call->error);
    }
    shoal_tensor_release(parts);
    return code;
}

static shoal_code run_sharded_filename(shoal_kernel_call *call)
{
    int32_t numbers[2];
    for (size_t i = 0; i < call->input_count; i++) {
        if (call->inputs[i]->shape.rank != 0) {
            return shoal_fail(call->error, SHOAL_INVALID_ARGUMENT, "input %zu is not a scalar", i);
        }
    }
    memcpy(&numbers[0], call->inputs[1]->data, sizeof *numbers);
    memcpy(&numbers[1], call->inputs[2]->data, sizeof *numbers);
    SHOAL_TRY(shoal_tensor_new(SHOAL_STRING, SHOAL_SCALAR, &call->outputs[0], call->error));

    char *name;
    int length = asprintf(&name, "%s-%05d-of-%05d",
                          shoal_tensor_get_string(call->inputs[0], 0).data, numbers[0], numbers[1]);
    if (length < 0) {
        return shoal_fail_memory(call->error, "a file name");
    }
    shoal_code code =
        shoal_tensor_set_string(call->outputs[0], 0, name, (size_t)length, call->error);
    free(name);
    return code;
}

#define USES_FILES .release = release_state, .cost = shoal_cost_blocking

static const shoal_kernel_def defs[] = {
    {"SaveV2", "sss.*", "", .run = run_save, .prepare = prepare_state, USES_FILES},
    {"RestoreV2", "sss", "tensors", .run = run_restore, .prepare = prepare_restore, USES_FILES},
    {"MergeV2Checkpoints", "ss", "", .run = run_merge, .prepare = prepare_state, USES_FILES},
    {"ShardedFilename", "sii", "filename", .run = run_sharded_filename},
};

SHOAL_KERNEL_FAMILY(shoal_checkpoint_kernels, "Checkpoints", defs);
