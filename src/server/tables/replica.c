#include "server/tables/replica.h"

#include "rpc/protobuf/unpack.h"

/* The only type of change. Its tensors are a packed TableState, and a block for each store. */
constexpr uint32_t CHANGE_ROWS = 0;
constexpr uint32_t CHANGE_TENSOR_COUNT = 1 + SHOAL_STORE_END;

/* On a primary. */

shoal_code shoal_table_new_replicated(const shoal_kernel_env *env, const Shoal__TableSpec *spec,
                                      shoal_table **out, shoal_error *error)
{
    SHOAL_TRY(shoal_table_new(spec, &shoal_embedding_table_ops, env->log, out, error));
    uint8_t definition[SHOAL_TABLE_MESSAGE_BYTES_MAX];
    shoal_replicable_register(&(*out)->replicable, nullptr, definition,
                              shoal__table_spec__pack(&(*out)->spec, definition));
    return SHOAL_OK;
}

static uint32_t get_listed_row(const shoal_row_list *list, size_t index)
{
    return list->rows != nullptr ? list->rows[index] : list->first_row + (uint32_t)index;
}

/* Returns nullptr if the allocation fails. */
static shoal_tensor *export_rows(const shoal_table *table, shoal_store_id store,
                                 const shoal_row_list *list)
{
    size_t row_count = 0;
    for (size_t i = 0; i < list->length; i++) {
        row_count += get_listed_row(list, i) != SHOAL_NO_ROW;
    }
    shoal_row_format format = shoal_table_get_format(&table->spec, &table->state, store);
    shoal_tensor *tensor;
    if (shoal_tensor_new(SHOAL_UINT8, SHOAL_VECTOR(row_count * shoal_row_format_get_bytes(&format)),
                         &tensor, nullptr) != SHOAL_OK) {
        return nullptr;
    }
    shoal_row_block block = shoal_row_block_wrap(&format, tensor->data, row_count);
    for (size_t i = 0; i < list->length; i++) {
        if (get_listed_row(list, i) != SHOAL_NO_ROW) {
            shoal_row_store_export(&table->stores[store], get_listed_row(list, i), &block);
        }
    }
    return tensor;
}

static void end_commit(shoal_commit *commit, shoal_table *table,
                       const shoal_row_list changed[SHOAL_STORE_END])
{
    uint8_t state[SHOAL_TABLE_MESSAGE_BYTES_MAX];
    shoal_tensor *tensors[CHANGE_TENSOR_COUNT] = {
        shoal_commit_copy_bytes(state, shoal__table_state__pack(&table->state, state))};
    for (shoal_store_id store = 0; store < SHOAL_STORE_END; store++) {
        tensors[1 + store] = export_rows(table, store, &changed[store]);
    }
    shoal_commit_add(commit, &table->replicable, CHANGE_ROWS, tensors, CHANGE_TENSOR_COUNT);
    shoal_commit_end(commit);
}

void shoal_table_commit(shoal_table *table, const shoal_row_list changed[SHOAL_STORE_END],
                        const shoal_commit_origin *origin)
{
    shoal_commit commit;
    if (shoal_commit_begin(&commit, &table->replicable, origin)) {
        end_commit(&commit, table, changed);
    }
}

/* Each half of `*cursor` counts down from the highest row number in one store. The copy descends
 * because a removal moves a row only to a lower number, so no row can escape it. */
static bool copy_piece(shoal_replicable *resource, uint64_t *cursor)
{
    shoal_table *table = SHOAL_CONTAINER_OF(resource, shoal_table, replicable);
    shoal_row_list pieces[SHOAL_STORE_END];
    uint64_t next_cursor = 0;
    pthread_rwlock_rdlock(&table->lock);
    for (shoal_store_id store = 0; store < SHOAL_STORE_END; store++) {
        shoal_row_format format = shoal_table_get_format(&table->spec, &table->state, store);
        size_t end = shoal_min((uint32_t)~(*cursor >> 32 * store), table->stores[store].row_count);
        size_t length = shoal_min(
            end, shoal_divide_up(SHOAL_COPY_PIECE_BYTES, shoal_row_format_get_bytes(&format)));
        pieces[store] = (shoal_row_list){.first_row = (uint32_t)(end - length), .length = length};
        next_cursor |= (uint64_t)(uint32_t)~pieces[store].first_row << 32 * store;
    }
    shoal_commit commit;
    if (shoal_commit_begin_copy(&commit, resource)) {
        end_commit(&commit, table, pieces);
    }
    pthread_rwlock_unlock(&table->lock);
    *cursor = next_cursor;
    return next_cursor != UINT64_MAX;
}

/* On a backup. */

static shoal_code create_replica(const shoal_kernel_env *env, const shoal_tensor *definition,
                                 shoal_replicable **out, shoal_error *error)
{
    Shoal__TableSpec spec;
    shoal_table *table;
    SHOAL_TRY(
        shoal_table_spec_unpack(definition->data, shoal_tensor_bytes(definition), &spec, error));
    SHOAL_TRY(shoal_table_new(&spec, &shoal_embedding_table_ops, env->log, &table, error));
    *out = &table->replicable;
    return SHOAL_OK;
}

shoal_code shoal_table_set_state(shoal_table *table, const Shoal__TableState *state,
                                 shoal_error *error)
{
    SHOAL_TRY(shoal_table_add_slots(table, state, error));
    table->state.update_count = state->update_count;
    table->state.adam_step_count = state->adam_step_count;
    return SHOAL_OK;
}

static shoal_code apply_locked(shoal_table *table, const Shoal__TableState *state,
                               shoal_tensor *const *blocks, shoal_error *error)
{
    SHOAL_TRY(shoal_table_set_state(table, state, error));
    size_t total_row_count = 0;
    for (shoal_store_id store = 0; store < SHOAL_STORE_END; store++) {
        shoal_row_format format = shoal_table_get_format(&table->spec, &table->state, store);
        size_t row_bytes = shoal_row_format_get_bytes(&format);
        if (blocks[store]->count % row_bytes != 0) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "a change of %zu bytes does not consist of rows of %zu bytes",
                              blocks[store]->count, row_bytes);
        }
        size_t row_count = blocks[store]->count / row_bytes;
        shoal_row_block block = shoal_row_block_wrap(&format, blocks[store]->data, row_count);
        block.row_count = row_count;
        SHOAL_TRY(shoal_table_import(table, store, &block, error));
        total_row_count += row_count;
    }
    shoal_table_sweep(table, shoal_table_get_sweep_length(total_row_count));
    return SHOAL_OK;
}

static shoal_code apply_change(shoal_replicable *resource, const shoal_change *change,
                               shoal_error *error)
{
    shoal_table *table = SHOAL_CONTAINER_OF(resource, shoal_table, replicable);
    bool is_valid = change->type == CHANGE_ROWS && change->tensor_count == CHANGE_TENSOR_COUNT;
    for (uint32_t i = 0; i < change->tensor_count; i++) {
        is_valid &= change->tensors[i]->dtype == SHOAL_UINT8;
    }
    if (!is_valid) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "invalid change of an embedding table");
    }
    shoal_proto_arena arena = {};
    Shoal__TableState *state;
    shoal_code code = shoal_proto_unpack(&shoal__table_state__descriptor, change->tensors[0]->data,
                                         change->tensors[0]->count, &arena, &state, error);
    if (code == SHOAL_OK) {
        pthread_rwlock_wrlock(&table->lock);
        code = apply_locked(table, state, change->tensors + 1, error);
        pthread_rwlock_unlock(&table->lock);
    }
    shoal_proto_arena_clear(&arena);
    return code;
}

const shoal_replicable_ops shoal_embedding_table_ops = {
    .kind = SHOAL_RESOURCE_EMBEDDING_TABLE,
    .has_handles = true,
    .create = create_replica,
    .apply = apply_change,
    .copy_piece = copy_piece,
};
