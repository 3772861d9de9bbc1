/* The ops through which Shoal's client uses embedding tables. The first input of each is the
 * table's name. */
#include "server/kernels/kernel_util.h"
#include "server/kernels/variable_changes.h"
#include "server/tables/access.h"
#include "server/tables/catalog.h"

/* The inputs after the name. */
enum {
    SPEC = 1,
    KEYS = 1,
    ROW_BYTES = 2,
    ROWS = 2,
    OPTIMIZER_KIND,
    HYPERPARAMETERS,
};

/* The fields of shoal_optimizer after its kind. */
constexpr size_t HYPERPARAMETER_COUNT = 5;

static shoal_code read_name(const shoal_kernel_call *call, const char **name)
{
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[0], "the name"));
    *name = shoal_tensor_get_string(call->inputs[0], 0).data;
    return SHOAL_OK;
}

/* Outputs whether it has created the table, which it does unless the name exists. */
static shoal_code run_create(shoal_kernel_call *call)
{
    const shoal_kernel_env *env = call->kernel->env;
    const char *name;
    Shoal__TableSpec spec;
    SHOAL_TRY(read_name(call, &name));
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[SPEC], "the spec"));
    shoal_string packed = shoal_tensor_get_string(call->inputs[SPEC], 0);
    SHOAL_TRY(shoal_table_spec_unpack(packed.data, packed.size_bytes, &spec, call->error));

    shoal_tensor *name_handle;
    shoal_tensor *table_handle = nullptr;
    SHOAL_TRY(shoal_catalog_open_name(env, name, &name_handle, call->error));
    shoal_code code = shoal_catalog_new_table(env, &spec, &table_handle, call->error);
    if (code == SHOAL_OK) {
        code = shoal_variable_initialize(call, shoal_variable_from_table_handle(name_handle),
                                         table_handle);
    }
    shoal_tensor_release(table_handle);
    shoal_tensor_release(name_handle);
    return code;
}

/* Outputs the packed spec, which is empty if there is no such table. */
static shoal_code run_describe(shoal_kernel_call *call)
{
    const char *name;
    shoal_table *table;
    SHOAL_TRY(read_name(call, &name));
    SHOAL_TRY(shoal_output_new(call, SHOAL_STRING, SHOAL_SCALAR));
    SHOAL_TRY(shoal_catalog_find(call->kernel->env, name, &table, call->error));
    uint8_t packed[SHOAL_TABLE_MESSAGE_BYTES_MAX] = {};
    size_t size_bytes = table != nullptr ? shoal__table_spec__pack(&table->spec, packed) : 0;
    shoal_table_release(table);
    return shoal_tensor_set_string(call->outputs[0], 0, packed, size_bytes, call->error);
}

static shoal_code check_keys(const shoal_kernel_call *call)
{
    const shoal_tensor *keys = call->inputs[KEYS];
    SHOAL_REQUIRE(
        call, keys->dtype == SHOAL_INT64 && keys->shape.rank == 1 && keys->count <= INT32_MAX,
        "the keys must be an int64 vector of fewer than 2^31 elements, not %s of shape %s",
        shoal_dtype_name(keys->dtype), SHOAL_SHAPE_STRING(keys));
    return SHOAL_OK;
}

static shoal_shape get_rows_shape(const shoal_kernel_call *call, const shoal_table *table)
{
    return (shoal_shape){2, {(int64_t)call->inputs[KEYS]->count, table->spec.dimension}};
}

/* Kernel variants, after those of shoal_table_update_kind. */
enum {
    GATHER = SHOAL_TABLE_STEP + 1,
    LOOKUP,
    COUNT_ROWS,
};

static shoal_code gather_rows(shoal_kernel_call *call, shoal_table *table)
{
    SHOAL_TRY(check_keys(call));
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[ROW_BYTES], "the row size"));
    int64_t row_bytes = shoal_tensor_get_index(call->inputs[ROW_BYTES], 0);
    SHOAL_REQUIRE(call, row_bytes == (int64_t)table->value_bytes,
                  "the table has rows of %zu bytes, not %" PRId64, table->value_bytes, row_bytes);
    shoal_shape shape = get_rows_shape(call, table);
    SHOAL_TRY(shoal_output_new(call, (shoal_dtype)table->spec.dtype, &shape));
    const shoal_commit_origin *origin = call->kernel->env->origin;
    bool inserts = call->variant == GATHER && table->spec.admit_after <= 1 &&
                   (origin == nullptr || !origin->is_replay);
    return shoal_table_gather(table, call->inputs[KEYS]->data, call->inputs[KEYS]->count, inserts,
                              call->outputs[0]->data, origin, call->error);
}

static shoal_code read_optimizer(const shoal_kernel_call *call, shoal_optimizer *out)
{
    const shoal_tensor *values = call->inputs[HYPERPARAMETERS];
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[OPTIMIZER_KIND], "the optimizer kind"));
    int64_t kind = shoal_tensor_get_index(call->inputs[OPTIMIZER_KIND], 0);
    SHOAL_REQUIRE(call, kind >= SHOAL_SGD && kind <= SHOAL_ADAM, "unknown optimizer kind %" PRId64,
                  kind);
    SHOAL_REQUIRE(call, values->dtype == SHOAL_FLOAT64 && values->count == HYPERPARAMETER_COUNT,
                  "expected %zu float64 hyperparameters, not %s of shape %s", HYPERPARAMETER_COUNT,
                  shoal_dtype_name(values->dtype), SHOAL_SHAPE_STRING(values));
    *out = (shoal_optimizer){.kind = (shoal_optimizer_kind)kind,
                             .learning_rate = shoal_tensor_get_real(values, 0),
                             .epsilon = shoal_tensor_get_real(values, 1),
                             .initial_accumulator = shoal_tensor_get_real(values, 2),
                             .beta1 = shoal_tensor_get_real(values, 3),
                             .beta2 = shoal_tensor_get_real(values, 4)};
    return SHOAL_OK;
}

static shoal_code update_rows(shoal_kernel_call *call, shoal_table *table)
{
    const shoal_tensor *rows = call->inputs[ROWS];
    SHOAL_TRY(check_keys(call));
    SHOAL_REQUIRE(call, rows->dtype == (shoal_dtype)table->spec.dtype, "the table holds %s, not %s",
                  shoal_dtype_name((shoal_dtype)table->spec.dtype), shoal_dtype_name(rows->dtype));
    shoal_shape shape = get_rows_shape(call, table);
    SHOAL_TRY(shoal_require_shape(call, &rows->shape, &shape, "the rows"));
    shoal_table_update update = {.kind = (shoal_table_update_kind)call->variant,
                                 .keys = call->inputs[KEYS]->data,
                                 .key_count = call->inputs[KEYS]->count,
                                 .rows = rows->data,
                                 .origin = call->kernel->env->origin};
    if (update.kind == SHOAL_TABLE_STEP) {
        SHOAL_TRY(read_optimizer(call, &update.optimizer));
    }
    return shoal_table_apply_update(table, &update, call->error);
}

static shoal_code count_rows(shoal_kernel_call *call, shoal_table *table)
{
    SHOAL_TRY(shoal_output_new(call, SHOAL_INT64, SHOAL_SCALAR));
    pthread_rwlock_wrlock(&table->lock);
    shoal_table_sweep(table, SIZE_MAX);
    shoal_tensor_set_index(call->outputs[0], 0, table->stores[SHOAL_STORE_ROWS].row_count);
    pthread_rwlock_unlock(&table->lock);
    return SHOAL_OK;
}

static shoal_code run_on_table(shoal_kernel_call *call)
{
    const char *name;
    shoal_table *table;
    SHOAL_TRY(read_name(call, &name));
    SHOAL_TRY(shoal_catalog_find(call->kernel->env, name, &table, call->error));
    if (table == nullptr) {
        return shoal_fail(call->error, SHOAL_NOT_FOUND, "the embedding table %s does not exist",
                          name);
    }
    shoal_code code;
    switch (call->variant) {
    case GATHER:
    case LOOKUP:
        code = gather_rows(call, table);
        break;
    case COUNT_ROWS:
        code = count_rows(call, table);
        break;
    default:
        code = update_rows(call, table);
    }
    shoal_table_release(table);
    return code;
}

static size_t estimate_gather_cost(const shoal_kernel *, shoal_tensor *const *inputs)
{
    return shoal_cost_scale_by_tensor(inputs[KEYS]->count, inputs[ROW_BYTES]);
}

#define TABLE_KERNEL(op, inputs, outputs, kind, ...) \
    SHOAL_KERNEL(op, inputs, outputs, 0, run_on_table, .variant = (kind), __VA_ARGS__)

static const shoal_kernel_def defs[] = {
    SHOAL_KERNEL("ShoalTableCreate", "ss", "created", 0, run_create),
    SHOAL_KERNEL("ShoalTableDescribe", "s", "spec", 0, run_describe),
    TABLE_KERNEL("ShoalTableGather", "sii", "rows", GATHER, .cost = estimate_gather_cost),
    TABLE_KERNEL("ShoalTableLookup", "sii", "rows", LOOKUP, .cost = estimate_gather_cost),
    TABLE_KERNEL("ShoalTableAssign", "si.", "", SHOAL_TABLE_ASSIGN),
    TABLE_KERNEL("ShoalTableScatterAdd", "si.", "", SHOAL_TABLE_ADD),
    TABLE_KERNEL("ShoalTableStep", "si.i.", "", SHOAL_TABLE_STEP),
    TABLE_KERNEL("ShoalTableCountRows", "s", "count", COUNT_ROWS,
                 .cost = shoal_estimate_large_cost),
};

SHOAL_KERNEL_FAMILY(shoal_table_kernels, "Embedding tables", defs);
