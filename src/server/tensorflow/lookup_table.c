#include "server/tensorflow/lookup_table.h"

#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/text.h"
#include "server/kernels/variable.h"
#include "server/tensorflow/run_op.h"

constexpr size_t STEP_TENSORS_MAX = 4;
constexpr size_t STEP_ATTRIBUTES_MAX = 16;
constexpr size_t COMPACTION_SLACK_BYTES = SHOAL_MIB;
constexpr size_t STEP_OVERHEAD_BYTES = SHOAL_KIB;

enum {
    CHANGE_CLEAR,
    CHANGE_APPEND, /* Its tensors are those of a journal_step. */
};

/* One op. The first tensor is a string vector: the op's name, and then the name and the value of
 * each attribute. The others are its inputs, except for the table. */
typedef struct journal_step {
    size_t tensor_count;
    shoal_tensor *tensors[STEP_TENSORS_MAX];
} journal_step;

typedef struct lookup_table {
    shoal_resource resource;
    shoal_replicable replicable;
    pthread_rwlock_t lock;
    shoal_tensor
        *handle;         /* Of the table in libtensorflow. nullptr until the journal is replayed. */
    journal_step *steps; /* The first creates the table. None if the contents are lost. */
    size_t step_count, step_capacity;
    size_t journal_bytes, compacted_bytes;
} lookup_table;

/* ---- The journal ---- */

static void truncate_journal(lookup_table *table, size_t step_count)
{
    for (; table->step_count > step_count; table->step_count--) {
        shoal_tensors_release(table->steps[table->step_count - 1].tensors, STEP_TENSORS_MAX);
    }
    table->journal_bytes = 0;
}

static void destroy_table(shoal_object *object)
{
    lookup_table *table = SHOAL_CONTAINER_OF(object, lookup_table, resource.object);
    shoal_replicable_unregister(&table->replicable);
    truncate_journal(table, 0);
    free(table->steps);
    shoal_tensor_release(table->handle);
    pthread_rwlock_destroy(&table->lock);
    free(table);
}

static lookup_table *create_table(const shoal_kernel_env *env)
{
    lookup_table *table = calloc(1, sizeof *table);
    if (table != nullptr) {
        table->resource = (shoal_resource){
            .object = {1, destroy_table}, .device = "", .container = "", .name = "lookup table"};
        shoal_replicable_init(&table->replicable, &shoal_lookup_table_ops, &table->resource.object,
                              env->log);
        pthread_rwlock_init(&table->lock, nullptr);
    }
    return table;
}

/* Retains `tensors`. */
static shoal_code append_tensors(lookup_table *table, shoal_tensor *const *tensors, size_t count,
                                 shoal_error *error)
{
    if (!SHOAL_ARRAY_RESERVE(table->steps, table->step_capacity, table->step_count + 1)) {
        return shoal_fail_memory(error, "a lookup table's journal");
    }
    journal_step *step = &table->steps[table->step_count++];
    *step = (journal_step){.tensor_count = count};
    table->journal_bytes += STEP_OVERHEAD_BYTES;
    for (size_t i = 0; i < count; i++) {
        step->tensors[i] = shoal_tensor_retain(tensors[i]);
        table->journal_bytes += shoal_tensor_bytes(tensors[i]);
    }
    return SHOAL_OK;
}

static shoal_code fill_description(shoal_tensor *description, const shoal_tf_op *op,
                                   shoal_error *error)
{
    SHOAL_TRY(shoal_tensor_set_string(description, 0, op->name, strlen(op->name), error));
    for (size_t i = 0; i < op->attribute_count; i++) {
        const shoal_packed_attribute *attribute = &op->attributes[i];
        SHOAL_TRY(shoal_tensor_set_string(description, 1 + 2 * i, attribute->name,
                                          strlen(attribute->name), error));
        SHOAL_TRY(shoal_tensor_set_string(description, 2 + 2 * i, attribute->value,
                                          attribute->value_bytes, error));
    }
    return SHOAL_OK;
}

static shoal_code append_op(lookup_table *table, const shoal_tf_op *op, shoal_tensor *const *inputs,
                            size_t input_count, shoal_error *error)
{
    if (input_count >= STEP_TENSORS_MAX || op->attribute_count > STEP_ATTRIBUTES_MAX) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED, "%s cannot be replicated", op->name);
    }
    shoal_tensor *tensors[STEP_TENSORS_MAX];
    SHOAL_TRY(
        shoal_tensor_new(SHOAL_STRING, SHOAL_VECTOR(1 + 2 * op->attribute_count), tensors, error));
    memcpy(tensors + 1, inputs, input_count * sizeof *inputs);
    shoal_code code = fill_description(tensors[0], op, error);
    if (code == SHOAL_OK) {
        code = append_tensors(table, tensors, 1 + input_count, error);
    }
    shoal_tensor_release(tensors[0]);
    return code;
}

/* Adds the steps from `first` to `commit`, and ends it. From 0, they replace the journal. */
static void commit_steps(shoal_commit *commit, lookup_table *table, size_t first)
{
    if (first == 0) {
        shoal_commit_add(commit, &table->replicable, CHANGE_CLEAR, nullptr, 0);
    }
    for (size_t i = first; i < table->step_count; i++) {
        const journal_step *step = &table->steps[i];
        for (size_t j = 0; j < step->tensor_count; j++) {
            shoal_tensor_retain(step->tensors[j]);
        }
        shoal_commit_add(commit, &table->replicable, CHANGE_APPEND, step->tensors,
                         step->tensor_count);
    }
    shoal_commit_end(commit);
}

/* The result borrows from `step` and `attributes`, and has no inputs or outputs yet. */
static shoal_tf_op parse_step(const journal_step *step,
                              shoal_packed_attribute attributes[STEP_ATTRIBUTES_MAX])
{
    const shoal_tensor *description = step->tensors[0];
    shoal_tf_op op = {.name = shoal_tensor_get_string(description, 0).data,
                      .attributes = attributes,
                      .attribute_count = description->count / 2};
    for (size_t i = 0; i < op.attribute_count; i++) {
        shoal_string value = shoal_tensor_get_string(description, 2 + 2 * i);
        attributes[i] = (shoal_packed_attribute){
            shoal_tensor_get_string(description, 1 + 2 * i).data, value.data, value.size_bytes};
    }
    return op;
}

static shoal_code replay_journal(lookup_table *table, shoal_tf_runtime *runtime, shoal_error *error)
{
    if (table->step_count == 0) {
        return shoal_fail(error, SHOAL_DATA_LOSS,
                          "the lookup table's contents were lost in a failover");
    }
    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < table->step_count && code == SHOAL_OK; i++) {
        const journal_step *step = &table->steps[i];
        shoal_packed_attribute attributes[STEP_ATTRIBUTES_MAX];
        shoal_tf_op op = parse_step(step, attributes);
        shoal_tensor *inputs[STEP_TENSORS_MAX];
        memcpy(inputs, step->tensors, sizeof inputs);
        inputs[0] = table->handle;
        op.output_count = i == 0;
        op.input_count = step->tensor_count - op.output_count;
        code = shoal_tf_runtime_run_op(runtime, &op, nullptr, inputs + op.output_count,
                                       &table->handle, error);
    }
    if (code != SHOAL_OK) {
        shoal_tensor_release(shoal_tensor_take(&table->handle));
    }
    return code;
}

/* Replaces the steps after the first with an import of the table's contents. */
static shoal_code compact_journal(lookup_table *table, shoal_tf_runtime *runtime)
{
    shoal_packed_attribute attributes[STEP_ATTRIBUTES_MAX], types[2] = {};
    shoal_tf_op creation = parse_step(&table->steps[0], attributes);
    for (size_t i = 0; i < creation.attribute_count; i++) {
        bool is_value = strcmp(attributes[i].name, "value_dtype") == 0;
        if (is_value || strcmp(attributes[i].name, "key_dtype") == 0) {
            types[is_value] = attributes[i];
        }
    }
    types[0].name = "Tkeys";
    types[1].name = "Tvalues";
    shoal_tf_op op = {.name = "LookupTableExportV2",
                      .attributes = types,
                      .attribute_count = 2,
                      .input_count = 1,
                      .output_count = 2};
    shoal_tensor *contents[2] = {};
    shoal_error error;
    shoal_code code =
        shoal_tf_runtime_run_op(runtime, &op, nullptr, &table->handle, contents, &error);
    if (code == SHOAL_OK) {
        op.name = "LookupTableImportV2";
        types[0].name = "Tin";
        types[1].name = "Tout";
        truncate_journal(table, 1);
        code = append_op(table, &op, contents, 2, &error);
        table->compacted_bytes = table->journal_bytes;
    }
    shoal_tensors_release(contents, 2);
    return code;
}

/* ---- Running ops ---- */

/* If the journal cannot follow the change, it is emptied, so that a new primary reports the loss.
 */
static void record_change(lookup_table *table, shoal_tf_runtime *runtime, const shoal_tf_op *op,
                          const shoal_kernel_call *call)
{
    size_t first = table->step_count;
    if (first == 0) {
        return;
    }
    /* A vocabulary file may be missing on another host. */
    bool is_compacted = strstr(op->name, "TextFile") != nullptr ||
                        table->journal_bytes > 2 * table->compacted_bytes + COMPACTION_SLACK_BYTES;
    shoal_code code = is_compacted
                          ? compact_journal(table, runtime)
                          : append_op(table, op, call->inputs + 1, call->input_count - 1, nullptr);
    if (code != SHOAL_OK) {
        truncate_journal(table, 0);
    }
    shoal_commit commit;
    if (shoal_commit_begin(&commit, &table->replicable, call->kernel->env->origin)) {
        commit_steps(&commit, table, is_compacted || code != SHOAL_OK ? 0 : first);
    }
}

static shoal_code run_on_table(lookup_table *table, shoal_tf_runtime *runtime,
                               const shoal_tf_op *op, const shoal_kernel_call *call,
                               shoal_tensor **outputs)
{
    bool is_write = op->output_count == 0;
    (is_write ? pthread_rwlock_wrlock : pthread_rwlock_rdlock)(&table->lock);
    if (table->handle == nullptr && !is_write) {
        pthread_rwlock_unlock(&table->lock);
        pthread_rwlock_wrlock(&table->lock);
    }
    shoal_code code =
        table->handle == nullptr ? replay_journal(table, runtime, call->error) : SHOAL_OK;
    if (code == SHOAL_OK) {
        shoal_tensor *own_handle = call->inputs[0];
        call->inputs[0] = table->handle;
        code = shoal_tf_runtime_run_op(runtime, op, nullptr, call->inputs, outputs, call->error);
        call->inputs[0] = own_handle;
    }
    if (code == SHOAL_OK && is_write) {
        record_change(table, runtime, op, call);
    }
    pthread_rwlock_unlock(&table->lock);
    return code;
}

static shoal_code run_creation(shoal_tf_runtime *runtime, const shoal_tf_op *op,
                               const shoal_kernel_call *call, shoal_tensor **outputs)
{
    lookup_table *table = create_table(call->kernel->env);
    if (table == nullptr) {
        return shoal_fail_memory(call->error, "a lookup table");
    }
    shoal_code code = append_op(table, op, call->inputs, call->input_count, call->error);
    if (code == SHOAL_OK) {
        code = replay_journal(table, runtime, call->error);
    }
    if (code == SHOAL_OK) {
        shoal_commit commit;
        shoal_replicable_register(&table->replicable, nullptr, "", 0);
        if (shoal_commit_begin(&commit, &table->replicable, nullptr)) {
            commit_steps(&commit, table, 0);
        }
        code = shoal_tensor_new_handle(&table->resource, outputs, call->error);
    }
    shoal_object_release(&table->resource.object);
    return code;
}

/* Returns a new reference to the table that `handle` refers to, directly or by name, or nullptr. */
static lookup_table *find_table(shoal_tensor *handle)
{
    shoal_variable *named = shoal_variable_from_table_handle(handle);
    shoal_tensor *value = nullptr;
    if (named != nullptr && shoal_variable_read(named, &value, nullptr) != SHOAL_OK) {
        return nullptr;
    }
    shoal_resource *resource = shoal_tensor_get_resource(value != nullptr ? value : handle);
    lookup_table *table = nullptr;
    if (resource != nullptr && resource->object.destroy == destroy_table) {
        table = SHOAL_CONTAINER_OF(resource, lookup_table, resource);
        shoal_object_retain(&resource->object);
    }
    shoal_tensor_release(value);
    return table;
}

shoal_code shoal_lookup_table_run_op(shoal_tf_runtime *runtime, const shoal_tf_op *op,
                                     const shoal_kernel_call *call, shoal_tensor **outputs)
{
    const shoal_kernel_env *env = call->kernel->env;
    bool may_be_journaled =
        env->log != nullptr && op->is_stateful && strstr(op->name, "Table") != nullptr;
    if (may_be_journaled && shoal_starts_with(op->name, "Anonymous")) {
        return run_creation(runtime, op, call, outputs);
    }
    lookup_table *table =
        may_be_journaled && call->input_count > 0 ? find_table(call->inputs[0]) : nullptr;
    if (table == nullptr) {
        return shoal_tf_runtime_run_op(runtime, op, env->origin, call->inputs, outputs,
                                       call->error);
    }
    shoal_code code = run_on_table(table, runtime, op, call, outputs);
    shoal_object_release(&table->resource.object);
    return code;
}

/* ---- Backups ---- */

static shoal_code create_backup(const shoal_kernel_env *env, const shoal_tensor *,
                                shoal_replicable **out, shoal_error *error)
{
    lookup_table *table = create_table(env);
    if (table == nullptr) {
        return shoal_fail_memory(error, "a lookup table");
    }
    *out = &table->replicable;
    return SHOAL_OK;
}

static bool is_valid_step(const shoal_change *change)
{
    return change->tensor_count >= 1 && change->tensor_count <= STEP_TENSORS_MAX &&
           change->tensors[0]->dtype == SHOAL_STRING && change->tensors[0]->count % 2 == 1 &&
           change->tensors[0]->count / 2 <= STEP_ATTRIBUTES_MAX;
}

static shoal_code apply_change(shoal_replicable *resource, const shoal_change *change,
                               shoal_error *error)
{
    lookup_table *table = SHOAL_CONTAINER_OF(resource, lookup_table, replicable);
    shoal_tensor_release(shoal_tensor_take(&table->handle));
    if (change->type == CHANGE_CLEAR) {
        truncate_journal(table, 0);
        return SHOAL_OK;
    }
    return is_valid_step(change)
               ? append_tensors(table, change->tensors, change->tensor_count, error)
               : shoal_change_fail_malformed(change, error);
}

static bool copy_journal(shoal_replicable *resource, uint64_t *)
{
    lookup_table *table = SHOAL_CONTAINER_OF(resource, lookup_table, replicable);
    shoal_commit commit;
    pthread_rwlock_rdlock(&table->lock);
    if (shoal_commit_begin_copy(&commit, resource)) {
        commit_steps(&commit, table, 0);
    }
    pthread_rwlock_unlock(&table->lock);
    return false;
}

const shoal_replicable_ops shoal_lookup_table_ops = {.kind = SHOAL_RESOURCE_LOOKUP_TABLE,
                                                     .has_handles = true,
                                                     .create = create_backup,
                                                     .apply = apply_change,
                                                     .copy_piece = copy_journal};
