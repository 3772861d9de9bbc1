#include "server/tensorflow/fallback.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash_table.h"
#include "base/log.h"
#include "server/core/path_allowlist.h"
#include "server/kernels/seeded_ops.h"
#include "server/tensorflow/find_library.h"
#include "server/tensorflow/lookup_table.h"
#include "server/tensorflow/named_table.h"
#include "server/tensorflow/op_allowlist.h"
#include "server/tensorflow/run_op.h"

/* The maximum number of tensors in a list-valued input or output. */
constexpr int LIST_LENGTH_MAX = 65536;

struct shoal_fallback {
    const char *library;
    pthread_mutex_t lock;
    shoal_tf_runtime *runtime; /* nullptr until first use. Written under `lock`. */
};

typedef struct kernel_state {
    shoal_tf_op *op;
    shoal_proto_arena arena;
    Shoal__Tf__OpDef *definition; /* In `arena`. */
    size_t *output_lengths;       /* The tensor count of each output in `definition`. */
    size_t path_input;
    shoal_tf_runtime *runtime;
    char *instance_name; /* Set for a stateful op. */
    shoal_named_table table;
} kernel_state;

shoal_code shoal_fallback_new(const char *library, shoal_fallback **out, shoal_error *error)
{
    shoal_fallback *fallback = calloc(1, sizeof *fallback);
    if (fallback == nullptr) {
        return shoal_fail_memory(error, "a server");
    }
    fallback->library = library;
    pthread_mutex_init(&fallback->lock, nullptr);
    *out = fallback;
    return SHOAL_OK;
}

void shoal_fallback_free(shoal_fallback *fallback)
{
    if (fallback != nullptr) {
        shoal_object_release(fallback->runtime ? &fallback->runtime->object : nullptr);
        pthread_mutex_destroy(&fallback->lock);
        free(fallback);
    }
}

const char *shoal_fallback_get_library(const shoal_fallback *fallback)
{
    return fallback->library;
}

static shoal_code load_runtime(shoal_fallback *fallback, const char *device, const char *op,
                               shoal_error *error)
{
    char path[PATH_MAX];
    const char *library = shoal_tf_find_loaded_library();
    if (library == nullptr) {
        SHOAL_TRY(shoal_libtensorflow_find(fallback->library, path, error));
        shoal_log(SHOAL_LOG_INFO, "loading %s for %s", path, op);
        library = path;
    }
    return shoal_tf_runtime_new(library, device, &fallback->runtime, error);
}

/* A failure is not cached, so TensorFlow can be installed without restarting the server and losing
 * its variables. */
static shoal_code ensure_runtime(shoal_fallback *fallback, const char *device, const char *op,
                                 shoal_error *error)
{
    pthread_mutex_lock(&fallback->lock);
    shoal_code code =
        fallback->runtime != nullptr ? SHOAL_OK : load_runtime(fallback, device, op, error);
    pthread_mutex_unlock(&fallback->lock);
    if (code != SHOAL_OK) {
        shoal_error_prefix(error, "no native kernel can run it");
    }
    return code;
}

/* Returns the value of `entry` to pass to libtensorflow, or nullptr to omit the attribute. Internal
 * attributes are omitted, except for `_kernel`, which selects a oneDNN kernel. */
static const Shoal__Tf__AttrValue *get_forwarded_value(const Shoal__Tf__AttrEntry *entry)
{
    return entry->key[0] != '_' || strcmp(entry->key, "_kernel") == 0 ? entry->value : nullptr;
}

shoal_code shoal_fallback_op_new(const shoal_kernel_node *node, shoal_tf_op **out,
                                 shoal_error *error)
{
    size_t text_bytes = strlen(node->op) + 1;
    for (size_t i = 0; i < node->attribute_count; i++) {
        const Shoal__Tf__AttrValue *value = get_forwarded_value(node->attributes[i]);
        text_bytes += strlen(node->attributes[i]->key) + 1;
        text_bytes += value != nullptr ? shoal__tf__attr_value__get_packed_size(value) : 0;
    }
    shoal_tf_op *op =
        malloc(sizeof *op + node->attribute_count * sizeof(shoal_packed_attribute) + text_bytes);
    if (op == nullptr) {
        return shoal_fail_memory(error, "an op's attributes");
    }

    shoal_packed_attribute *attributes = (shoal_packed_attribute *)(op + 1);
    char *next = (char *)(attributes + node->attribute_count);
    *op = (shoal_tf_op){.name = next, .attributes = attributes, .input_count = node->input_count};
    next = stpcpy(next, node->op) + 1;
    for (size_t i = 0; i < node->attribute_count; i++) {
        const Shoal__Tf__AttrValue *value = get_forwarded_value(node->attributes[i]);
        if (value != nullptr) {
            shoal_packed_attribute *packed = &attributes[op->attribute_count++];
            packed->name = next;
            packed->value = next = stpcpy(next, node->attributes[i]->key) + 1;
            next += packed->value_bytes = shoal__tf__attr_value__pack(value, (uint8_t *)next);
        }
    }
    *out = op;
    return SHOAL_OK;
}

shoal_code shoal_fallback_delegate(const shoal_tf_op *op, shoal_kernel_call *call)
{
    const shoal_kernel_env *env = call->kernel->env;
    SHOAL_TRY(ensure_runtime(env->fallback, env->device, op->name, call->error));
    return shoal_tf_runtime_run_op(env->fallback->runtime, op, env->origin, call->inputs,
                                   call->outputs, call->error);
}

/* Returns the attribute `name` of `node` or its default, or nullptr if that is not of `kind`. */
static const Shoal__Tf__AttrValue *find_attribute(const Shoal__Tf__OpDef *definition,
                                                  const shoal_kernel_node *node, const char *name,
                                                  Shoal__Tf__AttrValue__ValueCase kind)
{
    const Shoal__Tf__AttrValue *value =
        shoal_attribute_find(node->attributes, node->attribute_count, name, kind);
    for (size_t i = 0; i < definition->n_attr && value == nullptr; i++) {
        if (strcmp(definition->attr[i]->name, name) == 0) {
            value = definition->attr[i]->default_value;
        }
    }
    return value != nullptr && value->value_case == kind ? value : nullptr;
}

/* Sets `*out` to the number of tensors in the input or output `argument`. */
static shoal_code count_argument_tensors(const Shoal__Tf__OpDef *definition,
                                         const shoal_kernel_node *node,
                                         const Shoal__Tf__OpDef__ArgDef *argument, size_t *out,
                                         shoal_error *error)
{
    int64_t length = 1;
    if (argument->number_attr[0] != '\0') {
        const Shoal__Tf__AttrValue *number =
            find_attribute(definition, node, argument->number_attr, SHOAL__TF__ATTR_VALUE__VALUE_I);
        length = number != nullptr ? number->i : -1;
    } else if (argument->type_list_attr[0] != '\0') {
        const Shoal__Tf__AttrValue *types = find_attribute(
            definition, node, argument->type_list_attr, SHOAL__TF__ATTR_VALUE__VALUE_LIST);
        length = types != nullptr ? (int64_t)types->list->n_type : -1;
    }
    if (length < 0 || length > LIST_LENGTH_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "needs the attribute %s%s, for a list of at most %d tensors",
                          argument->number_attr, argument->type_list_attr, LIST_LENGTH_MAX);
    }
    *out = (size_t)length;
    return SHOAL_OK;
}

/* libtensorflow crashes if an op is given too many inputs. */
static shoal_code check_input_count(const Shoal__Tf__OpDef *definition,
                                    const shoal_kernel_node *node, shoal_error *error)
{
    size_t count = 0;
    for (size_t i = 0; i < definition->n_input_arg; i++) {
        size_t length;
        SHOAL_TRY(
            count_argument_tensors(definition, node, definition->input_arg[i], &length, error));
        count += length;
    }
    if (count != node->input_count) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "takes %zu inputs, not %zu", count,
                          node->input_count);
    }
    return SHOAL_OK;
}

/* Returns a hash that does not depend on the order of the attributes. */
static unsigned hash_attributes(const shoal_tf_op *op)
{
    unsigned sum = 0;
    for (size_t i = 0; i < op->attribute_count; i++) {
        const shoal_packed_attribute *attribute = &op->attributes[i];
        unsigned name_hash, value_hash;
        HASH_VALUE(attribute->name, strlen(attribute->name), name_hash);
        HASH_VALUE(attribute->value, attribute->value_bytes, value_hash);
        sum += (name_hash | 1) * value_hash;
    }
    return sum;
}

/* Returns a name that is equal for those nodes of a client that share a kernel in TensorFlow: eager
 * ops with equal attributes, and the same node in all graphs of a session. A node of a function has
 * its own kernel. Returns nullptr if out of memory. */
static char *create_instance_name(const shoal_kernel_node *node, const shoal_tf_op *op)
{
    static atomic_ullong function_node_count;
    if (node->name != nullptr && !node->is_in_function) {
        return strdup(node->name);
    }
    char *name;
    int length = node->name != nullptr
                     ? asprintf(&name, "%s#%llu", node->name, ++function_node_count)
                     : asprintf(&name, "%s@%08x", node->op, hash_attributes(op));
    return length >= 0 ? name : nullptr;
}

static bool is_nonzero(const shoal_kernel_node *node, const char *attribute_name)
{
    const Shoal__Tf__AttrValue *value = shoal_attribute_find(
        node->attributes, node->attribute_count, attribute_name, SHOAL__TF__ATTR_VALUE__VALUE_I);
    return value != nullptr && value->i != 0;
}

/* Gives the state of a stateful op the scope that it has in TensorFlow. A seeded random op keeps
 * its position in its kernel, which lasts as long as its context, so it runs in the client's own.
 */
static shoal_code assign_state_scope(kernel_state *self, const shoal_kernel_env *env,
                                     const shoal_kernel_node *node, shoal_error *error)
{
    self->instance_name = create_instance_name(node, self->op);
    if (self->instance_name == nullptr) {
        return shoal_fail_memory(error, "a kernel");
    }
    if (is_nonzero(node, "seed") || is_nonzero(node, "seed2")) {
        SHOAL_TRY(shoal_seeded_ops_claim(env->seeded_ops, node, error));
        SHOAL_TRY(ensure_runtime(env->seeded_fallback, env->device, node->op, error));
        self->runtime = env->seeded_fallback->runtime;
        self->op->instance_name = self->instance_name;
    }
    return shoal_named_table_init(&self->table, env, node, self->instance_name, self->op, error);
}

static shoal_code prepare_kernel(shoal_kernel *kernel, const shoal_kernel_node *node,
                                 shoal_error *error)
{
    SHOAL_TRY(ensure_runtime(kernel->env->fallback, kernel->env->device, node->op, error));
    kernel_state *self = kernel->state = calloc(1, sizeof *self);
    if (self == nullptr) {
        return shoal_fail_memory(error, "a kernel");
    }
    self->runtime = kernel->env->fallback->runtime;
    SHOAL_TRY(shoal_tf_runtime_get_op_def(self->runtime, node->op, &self->arena, &self->definition,
                                          error));
    const Shoal__Tf__OpDef *definition = self->definition;
    SHOAL_TRY(shoal_op_allowlist_check(definition, &self->path_input, error));
    SHOAL_TRY(check_input_count(definition, node, error));
    SHOAL_TRY(shoal_fallback_op_new(node, &self->op, error));

    self->output_lengths = calloc(definition->n_output_arg + 1, sizeof *self->output_lengths);
    if (self->output_lengths == nullptr) {
        return shoal_fail_memory(error, "a kernel");
    }
    for (size_t i = 0; i < definition->n_output_arg; i++) {
        size_t *length = &self->output_lengths[i];
        SHOAL_TRY(
            count_argument_tensors(definition, node, definition->output_arg[i], length, error));
        self->op->output_count += *length;
    }
    self->op->is_stateful = definition->is_stateful;
    kernel->output_count = self->op->output_count;
    return definition->is_stateful ? assign_state_scope(self, kernel->env, node, error) : SHOAL_OK;
}

static void release_kernel_state(void *state)
{
    kernel_state *self = state;
    shoal_named_table_clear(&self->table);
    free(self->instance_name);
    free(self->output_lengths);
    free(self->op);
    shoal_proto_arena_clear(&self->arena);
    free(self);
}

static bool find_output(const shoal_kernel *kernel, const char *name, size_t name_bytes,
                        size_t index, size_t *flat_index)
{
    const kernel_state *self = kernel->state;
    size_t first = 0;
    for (size_t i = 0; i < self->definition->n_output_arg; first += self->output_lengths[i++]) {
        const char *output = self->definition->output_arg[i]->name;
        if (strlen(output) == name_bytes && memcmp(output, name, name_bytes) == 0) {
            *flat_index = first + index;
            return index < self->output_lengths[i];
        }
    }
    return false;
}

/* Checks the file name `*input` against `allowlist`, and replaces it with the resolved path. */
static shoal_code check_path_input(const shoal_path_allowlist *allowlist, shoal_tensor **input,
                                   shoal_error *error)
{
    if ((*input)->dtype != SHOAL_STRING || (*input)->count != 1) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a file name must be a single string");
    }
    shoal_string name = shoal_tensor_get_string(*input, 0);
    shoal_allowed_path path;
    shoal_tensor *resolved;
    SHOAL_TRY(shoal_path_allowlist_check_file(allowlist, name.data, name.size_bytes, &path, error));
    SHOAL_TRY(shoal_tensor_new(SHOAL_STRING, SHOAL_SCALAR, &resolved, error));
    shoal_tensor_release(*input);
    *input = resolved;
    return shoal_tensor_set_string(resolved, 0, path.text, strlen(path.text), error);
}

static shoal_code run_kernel(shoal_kernel_call *call)
{
    const kernel_state *self = call->kernel->state;
    if (self->path_input != SHOAL_NO_PATH_INPUT) {
        SHOAL_TRY(check_path_input(call->kernel->env->directories, &call->inputs[self->path_input],
                                   call->error));
    }
    if (self->table.store != nullptr) {
        return shoal_named_table_open(&self->table, self->runtime, self->op, call);
    }
    return shoal_lookup_table_run_op(self->runtime, self->op, call, call->outputs);
}

shoal_code shoal_fallback_kernel_new(const shoal_kernel_env *env, const shoal_kernel_node *node,
                                     shoal_kernel **out, shoal_error *error)
{
    static const shoal_kernel_def def = {
        .inputs = ".*",
        .run = run_kernel,
        .prepare = prepare_kernel,
        .release = release_kernel_state,
        .cost = shoal_cost_blocking,
        .find_output = find_output,
    };
    return shoal_kernel_new_from_def(&def, env, node, out, error);
}
