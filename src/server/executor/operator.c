#include "server/executor/operator.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "server/executor/thread_pool.h"
#include "server/tensorflow/fallback.h"

constexpr int ANY_COUNT = -1;
constexpr int BRANCHES_MAX = 65536;
constexpr int PARALLEL_ITERATIONS_DEFAULT = 10;
constexpr size_t PARALLEL_ITERATIONS_MAX = 128; /* Larger values are clamped. */

typedef struct builtin_op {
    const char *op;
    shoal_operator_kind kind;
    int input_count;  /* ANY_COUNT means at least one. */
    int output_count; /* Attributes may override it. */
    const char *output_names;
} builtin_op;

/* Control flow op names may have the prefix "Ref", and If, Case and While the prefix
 * "Stateless". */
static const builtin_op builtin_ops[] = {
    {"_Send", SHOAL_OPERATOR_SEND, 1, 0, ""},
    {"_HostSend", SHOAL_OPERATOR_SEND, 1, 0, ""},
    {"_Recv", SHOAL_OPERATOR_RECEIVE, 0, 1, "tensor"},
    {"_HostRecv", SHOAL_OPERATOR_RECEIVE, 0, 1, "tensor"},
    {"PartitionedCall", SHOAL_OPERATOR_CALL, 0, 0, "output"},
    {"StatefulPartitionedCall", SHOAL_OPERATOR_CALL, 0, 0, "output"},
    {"If", SHOAL_OPERATOR_IF, ANY_COUNT, 0, "output"},
    {"Case", SHOAL_OPERATOR_CASE, ANY_COUNT, 0, "output"},
    {"While", SHOAL_OPERATOR_WHILE, ANY_COUNT, 0, "output"},
    {"Switch", SHOAL_OPERATOR_SWITCH, 2, 2, "output_false output_true"},
    {"_SwitchN", SHOAL_OPERATOR_SWITCH_N, 2, 0, "outputs"},
    {"Merge", SHOAL_OPERATOR_MERGE, ANY_COUNT, 2, "output value_index"},
    {"Enter", SHOAL_OPERATOR_ENTER, 1, 1, "output"},
    {"Exit", SHOAL_OPERATOR_EXIT, 1, 1, "output"},
    {"NextIteration", SHOAL_OPERATOR_NEXT_ITERATION, 1, 1, "output"},
    {"LoopCond", SHOAL_OPERATOR_LOOP_CONDITION, 1, 1, "output"},
    {"ControlTrigger", SHOAL_OPERATOR_TRIGGER, 0, 0, ""},
};

static const builtin_op *find_builtin_op(const char *name)
{
    name = shoal_skip_prefix(shoal_skip_prefix(name, "Ref"), "Stateless");
    for (size_t i = 0; i < SHOAL_COUNT_OF(builtin_ops); i++) {
        if (builtin_ops[i].op[0] == name[0] && strcmp(builtin_ops[i].op, name) == 0) {
            return &builtin_ops[i];
        }
    }
    return nullptr;
}

#define ATTRIBUTE(node, name, KIND)                                         \
    shoal_attribute_find((node)->attributes, (node)->attribute_count, name, \
                         SHOAL__TF__ATTR_VALUE__VALUE_##KIND)

static shoal_code fail_attribute(const shoal_kernel_node *node, const char *name,
                                 shoal_error *error)
{
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s lacks a valid attribute \"%s\"", node->op,
                      name);
}

static shoal_code copy_string_attribute(const shoal_kernel_node *node, const char *name, char **out,
                                        shoal_error *error)
{
    const Shoal__Tf__AttrValue *value = ATTRIBUTE(node, name, S);
    if (value == nullptr || value->s.len == 0) {
        return fail_attribute(node, name, error);
    }
    *out = strndup((const char *)value->s.data, value->s.len);
    return *out != nullptr ? SHOAL_OK : shoal_fail_memory(error, "an op");
}

static shoal_code init_rendezvous_key(shoal_operator *op, const shoal_client_context *client,
                                      const shoal_kernel_node *node, char *const key_parts[3],
                                      shoal_error *error)
{
    const Shoal__Tf__AttrValue *incarnation = ATTRIBUTE(node, "send_device_incarnation", I);
    char *key;
    if (asprintf(&key, "%s;%016" PRIx64 ";%s;%s;", key_parts[0],
                 incarnation != nullptr ? (uint64_t)incarnation->i : 0, key_parts[1],
                 key_parts[2]) < 0) {
        return shoal_fail_memory(error, "an op");
    }
    op->transfer.key = key;
    if (strlen(key) > SHOAL_TRANSFER_KEY_BYTES_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the key of %s exceeds the limit of %d bytes", node->op,
                          SHOAL_TRANSFER_KEY_BYTES_MAX);
    }
    if (op->kind == SHOAL_OPERATOR_RECEIVE &&
        shoal_device_name_is_remote(key_parts[0], &client->device)) {
        op->transfer.sender = malloc(sizeof *op->transfer.sender);
        if (op->transfer.sender == nullptr) {
            return shoal_fail_memory(error, "an op");
        }
        shoal_device_name_parse(key_parts[0], op->transfer.sender);
    }
    return SHOAL_OK;
}

static shoal_code init_transfer(shoal_operator *op, const shoal_client_context *client,
                                const shoal_kernel_node *node, shoal_error *error)
{
    static const char *const names[3] = {"send_device", "recv_device", "tensor_name"};
    char *key_parts[3] = {nullptr};
    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < 3 && code == SHOAL_OK; i++) {
        code = copy_string_attribute(node, names[i], &key_parts[i], error);
    }
    if (code == SHOAL_OK) {
        code = init_rendezvous_key(op, client, node, key_parts, error);
    }
    for (size_t i = 0; i < 3; i++) {
        free(key_parts[i]);
    }
    return code;
}

static shoal_code allocate_function_names(shoal_operator *op, size_t count, shoal_error *error)
{
    op->functions.names = calloc(count, sizeof *op->functions.names);
    return op->functions.names != nullptr ? SHOAL_OK : shoal_fail_memory(error, "an op");
}

/* Appends a copy of `name`, for which allocate_function_names must have reserved an element. */
static shoal_code add_function(shoal_operator *op, const char *name, shoal_error *error)
{
    char *copy = op->functions.names[op->functions.count++] = strdup(name);
    return copy != nullptr ? SHOAL_OK : shoal_fail_memory(error, "an op");
}

static shoal_code add_function_attribute(shoal_operator *op, const shoal_kernel_node *node,
                                         const char *name, shoal_error *error)
{
    const Shoal__Tf__AttrValue *value = ATTRIBUTE(node, name, FUNC);
    return value != nullptr ? add_function(op, value->func->name, error)
                            : fail_attribute(node, name, error);
}

static shoal_code init_functions(shoal_operator *op, const shoal_kernel_node *node,
                                 shoal_error *error)
{
    if (op->kind == SHOAL_OPERATOR_WHILE) {
        op->output_count = op->input_count;
        SHOAL_TRY(allocate_function_names(op, 2, error));
        SHOAL_TRY(add_function_attribute(op, node, "cond", error));
        return add_function_attribute(op, node, "body", error);
    }
    const Shoal__Tf__AttrValue *types = ATTRIBUTE(node, "Tout", LIST);
    op->output_count = types != nullptr ? types->list->n_type : 0;
    if (op->kind == SHOAL_OPERATOR_CALL) {
        SHOAL_TRY(allocate_function_names(op, 1, error));
        return add_function_attribute(op, node, "f", error);
    }
    if (op->kind == SHOAL_OPERATOR_IF) {
        SHOAL_TRY(allocate_function_names(op, 2, error));
        SHOAL_TRY(add_function_attribute(op, node, "else_branch", error));
        return add_function_attribute(op, node, "then_branch", error);
    }
    const Shoal__Tf__AttrValue *branches = ATTRIBUTE(node, "branches", LIST);
    if (branches == nullptr || branches->list->n_func == 0 ||
        branches->list->n_func > BRANCHES_MAX) {
        return fail_attribute(node, "branches", error);
    }
    SHOAL_TRY(allocate_function_names(op, branches->list->n_func, error));
    for (size_t i = 0; i < branches->list->n_func; i++) {
        SHOAL_TRY(add_function(op, branches->list->func[i]->name, error));
    }
    return SHOAL_OK;
}

static shoal_code init_enter(shoal_operator *op, const shoal_kernel_node *node, shoal_error *error)
{
    const Shoal__Tf__AttrValue *is_constant = ATTRIBUTE(node, "is_constant", B);
    const Shoal__Tf__AttrValue *parallel = ATTRIBUTE(node, "parallel_iterations", I);
    op->enter.is_constant = is_constant != nullptr && is_constant->b;
    op->enter.parallel_iterations = parallel != nullptr ? parallel->i : PARALLEL_ITERATIONS_DEFAULT;
    if (op->enter.parallel_iterations < 1) {
        return fail_attribute(node, "parallel_iterations", error);
    }
    op->enter.parallel_iterations =
        (int64_t)shoal_min((size_t)op->enter.parallel_iterations, PARALLEL_ITERATIONS_MAX);
    return copy_string_attribute(node, "frame_name", &op->enter.frame_name, error);
}

static shoal_code init_switch_n(shoal_operator *op, const shoal_kernel_node *node,
                                shoal_error *error)
{
    const Shoal__Tf__AttrValue *count = ATTRIBUTE(node, "num_outs", I);
    if (count == nullptr || count->i < 1 || count->i > BRANCHES_MAX) {
        return fail_attribute(node, "num_outs", error);
    }
    op->output_count = (size_t)count->i;
    return SHOAL_OK;
}

static shoal_code init_builtin(shoal_operator *op, const builtin_op *builtin,
                               const shoal_client_context *client, const shoal_kernel_node *node,
                               shoal_error *error)
{
    op->kind = builtin->kind;
    op->forwards_references = shoal_starts_with(node->op, "Ref");
    op->output_count = (size_t)builtin->output_count;
    op->output_names = strdup(builtin->output_names);
    if (op->output_names == nullptr) {
        return shoal_fail_memory(error, "an op");
    }
    bool is_input_count_valid = builtin->input_count == ANY_COUNT
                                    ? op->input_count > 0
                                    : op->input_count == (size_t)builtin->input_count;
    if (!is_input_count_valid && builtin->kind != SHOAL_OPERATOR_CALL) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s cannot have %zu inputs", node->op,
                          op->input_count);
    }
    switch (builtin->kind) {
    case SHOAL_OPERATOR_SEND:
    case SHOAL_OPERATOR_RECEIVE:
        return init_transfer(op, client, node, error);
    case SHOAL_OPERATOR_CALL:
    case SHOAL_OPERATOR_IF:
    case SHOAL_OPERATOR_CASE:
    case SHOAL_OPERATOR_WHILE:
        return init_functions(op, node, error);
    case SHOAL_OPERATOR_ENTER:
        return init_enter(op, node, error);
    case SHOAL_OPERATOR_SWITCH_N:
        return init_switch_n(op, node, error);
    default:
        return SHOAL_OK;
    }
}

/* Releases the caller's reference to `callee`. */
static shoal_code init_direct_call(shoal_operator *op, shoal_function *callee, shoal_error *error)
{
    op->kind = SHOAL_OPERATOR_CALL;
    op->output_count = callee->output_count;
    op->output_names = strdup(callee->output_names);
    shoal_code code = op->output_names != nullptr ? allocate_function_names(op, 1, error)
                                                  : shoal_fail_memory(error, "an op");
    if (code == SHOAL_OK) {
        code = add_function(op, callee->name, error);
    }
    shoal_function_release(callee);
    return code;
}

shoal_code shoal_operator_init_call(shoal_operator *op, shoal_client_context *client,
                                    const shoal_kernel_node *node, shoal_error *error)
{
    *op = (shoal_operator){.input_count = node->input_count};
    shoal_function *callee = shoal_function_library_find(&client->library, nullptr, node->op);
    if (callee == nullptr) {
        return shoal_fail(error, SHOAL_NOT_FOUND, "the function \"%s\" is not registered",
                          node->op);
    }
    return init_direct_call(op, callee, error);
}

shoal_code shoal_operator_init(shoal_operator *op, shoal_client_context *client,
                               const shoal_function *function, const shoal_kernel_node *node,
                               bool may_block, shoal_error *error)
{
    *op = (shoal_operator){.input_count = node->input_count};
    if (node->name != nullptr) {
        op->name = strdup(node->name);
        if (op->name == nullptr) {
            return shoal_fail_memory(error, "an op");
        }
    }
    const builtin_op *builtin = find_builtin_op(node->op);
    if (builtin != nullptr) {
        return init_builtin(op, builtin, client, node, error);
    }

    shoal_code code = shoal_kernel_new(&client->kernel_env, node, &op->kernel, error);
    if (code == SHOAL_UNIMPLEMENTED) {
        shoal_function *callee = shoal_function_library_find(&client->library, function, node->op);
        if (callee != nullptr) {
            return init_direct_call(op, callee, error);
        }
        if (may_block) {
            shoal_thread_pool_start_all(client->env->thread_pool);
            code = shoal_fallback_kernel_new(&client->kernel_env, node, &op->kernel, error);
        }
    }
    if (code == SHOAL_OK) {
        op->output_count = op->kernel->output_count;
    }
    return code;
}

void shoal_operator_clear(shoal_operator *op)
{
    switch (op->kind) {
    case SHOAL_OPERATOR_KERNEL:
        shoal_kernel_free(op->kernel);
        break;
    case SHOAL_OPERATOR_SEND:
    case SHOAL_OPERATOR_RECEIVE:
        free(op->transfer.key);
        free(op->transfer.sender);
        break;
    case SHOAL_OPERATOR_CALL:
    case SHOAL_OPERATOR_IF:
    case SHOAL_OPERATOR_CASE:
    case SHOAL_OPERATOR_WHILE:
        for (size_t i = 0; i < op->functions.count; i++) {
            free(op->functions.names[i]);
        }
        free(op->functions.names);
        break;
    case SHOAL_OPERATOR_ENTER:
        free(op->enter.frame_name);
        break;
    default:
        break;
    }
    free(op->output_names);
    free(op->name);
    *op = (shoal_operator){};
}

bool shoal_operator_find_output(const shoal_operator *op, const char *name, size_t name_bytes,
                                size_t index, size_t *flat_index)
{
    if (op->kind == SHOAL_OPERATOR_KERNEL) {
        return shoal_kernel_find_output(op->kernel, name, name_bytes, index, flat_index);
    }
    return shoal_find_output_by_name(op->output_names, op->output_count, name, name_bytes, index,
                                     flat_index);
}

shoal_code shoal_operator_annotate_error(const shoal_operator *op, shoal_error *error)
{
    if (op->name != nullptr) {
        shoal_error_prefix(error, "node \"%s\"", op->name);
    }
    return error->code;
}
