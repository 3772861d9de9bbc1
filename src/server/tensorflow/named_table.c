#include "server/tensorflow/named_table.h"

#include <stdlib.h>
#include <string.h>

#include "server/kernels/kernel_util.h"
#include "server/tensorflow/lookup_table.h"

/* Returns nullptr if `op` does not create a named table. */
static const char *find_anonymous_op(const char *op)
{
    static const char *const equivalents[][2] = {
        {"HashTableV2", "AnonymousHashTable"},
        {"MutableHashTableV2", "AnonymousMutableHashTable"},
        {"MutableHashTableOfTensorsV2", "AnonymousMutableHashTableOfTensors"},
        {"MutableDenseHashTableV2", "AnonymousMutableDenseHashTable"},
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(equivalents); i++) {
        if (strcmp(equivalents[i][0], op) == 0) {
            return equivalents[i][1];
        }
    }
    return nullptr;
}

static void remove_naming_attributes(shoal_tf_op *op)
{
    size_t kept_count = 0;
    for (size_t i = 0; i < op->attribute_count; i++) {
        const char *name = op->attributes[i].name;
        if (strcmp(name, "container") != 0 && strcmp(name, "shared_name") != 0 &&
            strcmp(name, "use_node_name_sharing") != 0) {
            op->attributes[kept_count++] = op->attributes[i];
        }
    }
    op->attribute_count = kept_count;
}

shoal_code shoal_named_table_init(shoal_named_table *table, const shoal_kernel_env *env,
                                  const shoal_kernel_node *node, const char *instance_name,
                                  shoal_tf_op *op, shoal_error *error)
{
    const char *anonymous_op = find_anonymous_op(node->op);
    if (anonymous_op == nullptr) {
        return SHOAL_OK;
    }
    op->name = anonymous_op;
    remove_naming_attributes(op);

    const Shoal__Tf__AttrValue *shared_name = SHOAL_ATTRIBUTE(node, "shared_name", S);
    const Shoal__Tf__AttrValue *uses_node_name = SHOAL_ATTRIBUTE(node, "use_node_name_sharing", B);
    bool is_shared = (shared_name != nullptr && shared_name->s.len > 0) ||
                     (uses_node_name != nullptr && uses_node_name->b);
    const char *node_name = node->name != nullptr ? node->name : node->op;
    *table = (shoal_named_table){
        .store = is_shared ? env->variables : env->private_tables,
        .container = shoal_attribute_copy_string(SHOAL_ATTRIBUTE(node, "container", S),
                                                 SHOAL_DEFAULT_CONTAINER),
        .name = shoal_attribute_copy_string(shared_name, is_shared ? node_name : instance_name),
    };
    return table->container != nullptr && table->name != nullptr
               ? SHOAL_OK
               : shoal_fail_memory(error, "a table's name");
}

void shoal_named_table_clear(shoal_named_table *table)
{
    free(table->container);
    free(table->name);
}

shoal_code shoal_named_table_open(const shoal_named_table *table, shoal_tf_runtime *runtime,
                                  const shoal_tf_op *op, shoal_kernel_call *call)
{
    const shoal_variable_spec spec = {
        .container = table->container, .name = table->name, .is_table = true};
    SHOAL_TRY(shoal_variable_open(table->store, &spec, call->outputs, call->error));
    shoal_variable *variable = shoal_variable_from_table_handle(call->outputs[0]);

    shoal_code code = SHOAL_OK;
    pthread_rwlock_wrlock(&variable->lock);
    if (variable->value == nullptr) {
        shoal_tensor *created = nullptr;
        code = shoal_lookup_table_run_op(runtime, op, call, &created);
        shoal_variable_exchange(variable, created);
        shoal_variable_commit(variable, nullptr);
    }
    pthread_rwlock_unlock(&variable->lock);
    return code;
}
