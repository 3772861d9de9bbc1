/* An update has three phases: it groups repeated keys, finds or inserts their rows, and changes
 * those. Only the first two can fail, and the insertions are then undone. */
#include <math.h>

#include "base/sharding.h"
#include "server/tables/access.h"
#include "server/tables/replica.h"
#include "simd/elements.h"
#include "simd/optimizer.h"

/* Ends a list of occurrences. */
constexpr uint32_t NO_POSITION = UINT32_MAX;

/* A position is an index in the keys of the update. */
typedef struct update_state {
    shoal_table *table;
    const shoal_table_update *update;
    shoal_buffer *scratch; /* Holds all the arrays. */
    char *gradient_sum;
    uint32_t *next_positions; /* For each position, the next that has the same key. */

    /* For each distinct key. */
    size_t distinct_count;
    int64_t *keys;
    uint32_t *first_positions;
    uint32_t *rows[SHOAL_STORE_END]; /* SHOAL_NO_ROW in the store that does not get the key. */

    shoal_optimizer_loop *loop;
    shoal_optimizer_params params;
} update_state;

/* Visits the positions backwards, so that each list of occurrences is in ascending order. */
static void link_repeated_keys(update_state *self, uint32_t *slots, size_t slot_count)
{
    memset(slots, 0xFF, slot_count * sizeof *slots);
    for (uint32_t position = (uint32_t)self->update->key_count; position-- > 0;) {
        int64_t key = shoal_load_key(self->update->keys, position);
        size_t slot = shoal_mix_bits((uint64_t)key) & (slot_count - 1);
        while (slots[slot] != NO_POSITION && self->keys[slots[slot]] != key) {
            slot = (slot + 1) & (slot_count - 1);
        }
        if (slots[slot] == NO_POSITION) {
            slots[slot] = (uint32_t)self->distinct_count++;
            self->keys[slots[slot]] = key;
            self->first_positions[slots[slot]] = NO_POSITION;
        }
        self->next_positions[position] = self->first_positions[slots[slot]];
        self->first_positions[slots[slot]] = position;
    }
}

static shoal_code group_keys(update_state *self, shoal_error *error)
{
    size_t key_count = self->update->key_count;
    size_t slot_count = 4;
    while (slot_count < 4 * key_count) {
        slot_count *= 2;
    }
    size_t sum_bytes = shoal_round_up(self->table->value_bytes, sizeof(int64_t));
    SHOAL_TRY(shoal_buffer_new(sum_bytes + key_count * sizeof(int64_t) +
                                   (4 * key_count + slot_count) * sizeof(uint32_t),
                               &self->scratch, error));
    self->gradient_sum = (char *)self->scratch->data;
    self->keys = (int64_t *)(void *)(self->gradient_sum + sum_bytes);
    self->next_positions = (uint32_t *)(self->keys + key_count);
    self->first_positions = self->next_positions + key_count;
    self->rows[SHOAL_STORE_ROWS] = self->first_positions + key_count;
    self->rows[SHOAL_STORE_CANDIDATES] = self->rows[SHOAL_STORE_ROWS] + key_count;
    link_repeated_keys(self, self->rows[SHOAL_STORE_CANDIDATES] + key_count, slot_count);
    return SHOAL_OK;
}

static int64_t count_occurrences(const update_state *self, size_t index)
{
    int64_t count = 0;
    for (uint32_t position = self->first_positions[index]; position != NO_POSITION;
         position = self->next_positions[position]) {
        count++;
    }
    return count;
}

/* Inserts a row for distinct key `index`, or else finds or inserts its candidate. */
static shoal_code resolve_missing_key(update_state *self, size_t index, shoal_error *error)
{
    shoal_table *table = self->table;
    int64_t key = self->keys[index];
    if (table->spec.admit_after > 1 && self->update->kind != SHOAL_TABLE_ASSIGN) {
        const shoal_row_store *candidates = &table->stores[SHOAL_STORE_CANDIDATES];
        uint32_t candidate = shoal_key_index_find(&candidates->index, key);
        int64_t count = candidate != SHOAL_NO_ROW
                            ? *shoal_row_store_get_int64(candidates, SHOAL_COLUMN_COUNT, candidate)
                            : 0;
        if (count < table->spec.admit_after - count_occurrences(self, index)) {
            uint32_t *out = &self->rows[SHOAL_STORE_CANDIDATES][index];
            *out = candidate;
            return candidate != SHOAL_NO_ROW
                       ? SHOAL_OK
                       : shoal_table_insert(table, SHOAL_STORE_CANDIDATES, key, out, error);
        }
    }
    return shoal_table_insert(table, SHOAL_STORE_ROWS, key, &self->rows[SHOAL_STORE_ROWS][index],
                              error);
}

static shoal_code resolve_keys(update_state *self, shoal_error *error)
{
    uint32_t *rows = self->rows[SHOAL_STORE_ROWS];
    shoal_key_index_find_all(&self->table->stores[SHOAL_STORE_ROWS].index, self->keys,
                             self->distinct_count, rows);
    for (size_t i = 0; i < self->distinct_count; i++) {
        self->rows[SHOAL_STORE_CANDIDATES][i] = SHOAL_NO_ROW;
        if (rows[i] == SHOAL_NO_ROW) {
            SHOAL_TRY(resolve_missing_key(self, i, error));
        }
    }
    return SHOAL_OK;
}

static const char *get_input_row(const update_state *self, uint32_t position)
{
    return self->update->rows + position * self->table->value_bytes;
}

/* Adds the input rows at `position` and at the later occurrences of its key to `sum`. */
static void add_occurrences(const update_state *self, uint32_t position, void *sum)
{
    const Shoal__TableSpec *spec = &self->table->spec;
    for (; position != NO_POSITION; position = self->next_positions[position]) {
        const void *row = get_input_row(self, position);
        if (spec->dtype == SHOAL_FLOAT32) {
            for (size_t i = 0; i < spec->dimension; i++) {
                ((float *)sum)[i] += ((const element_FLOAT32 *)row)[i];
            }
        } else {
            for (size_t i = 0; i < spec->dimension; i++) {
                ((double *)sum)[i] += ((const element_FLOAT64 *)row)[i];
            }
        }
    }
}

static void step_row(const update_state *self, uint32_t row, uint32_t position)
{
    const shoal_table *table = self->table;
    const shoal_row_store *store = &table->stores[SHOAL_STORE_ROWS];
    const void *gradient = get_input_row(self, position);
    if (self->next_positions[position] != NO_POSITION) {
        gradient = memcpy(self->gradient_sum, gradient, table->value_bytes);
        add_occurrences(self, self->next_positions[position], self->gradient_sum);
    }
    void *arrays[SHOAL_RULE_ARRAYS_MAX] = {shoal_row_store_get(store, SHOAL_COLUMN_VALUE, row)};
    if (self->update->optimizer.kind == SHOAL_ADAGRAD) {
        arrays[1] = shoal_row_store_get(store, SHOAL_COLUMN_ACCUMULATOR, row);
    } else if (self->update->optimizer.kind == SHOAL_ADAM) {
        arrays[1] = shoal_row_store_get(store, SHOAL_COLUMN_FIRST_MOMENT, row);
        arrays[2] = shoal_row_store_get(store, SHOAL_COLUMN_SECOND_MOMENT, row);
    }
    self->loop(arrays, gradient, table->spec.dimension, &self->params);
}

static void change_row(const update_state *self, uint32_t row, uint32_t position)
{
    void *value =
        shoal_row_store_get(&self->table->stores[SHOAL_STORE_ROWS], SHOAL_COLUMN_VALUE, row);
    switch (self->update->kind) {
    case SHOAL_TABLE_ASSIGN:
        while (self->next_positions[position] != NO_POSITION) {
            position = self->next_positions[position];
        }
        memcpy(value, get_input_row(self, position), self->table->value_bytes);
        break;
    case SHOAL_TABLE_ADD:
        add_occurrences(self, position, value);
        break;
    case SHOAL_TABLE_STEP:
        step_row(self, row, position);
        break;
    }
}

static void change_rows(const update_state *self)
{
    shoal_table *table = self->table;
    for (size_t i = 0; i < self->distinct_count; i++) {
        size_t ahead = i + SHOAL_ROW_PREFETCH_DISTANCE;
        if (ahead < self->distinct_count) {
            shoal_row_store_prefetch(&table->stores[SHOAL_STORE_ROWS],
                                     self->rows[SHOAL_STORE_ROWS][ahead]);
        }
        shoal_store_id id = self->rows[SHOAL_STORE_ROWS][i] != SHOAL_NO_ROW
                                ? SHOAL_STORE_ROWS
                                : SHOAL_STORE_CANDIDATES;
        shoal_row_store *store = &table->stores[id];
        uint32_t row = self->rows[id][i];
        shoal_row_store_prepare_write(store, row);
        if (table->spec.expire_after > 0) {
            *shoal_row_store_get_int64(store, SHOAL_COLUMN_STAMP, row) =
                (int64_t)table->state.update_count;
        }
        if (id == SHOAL_STORE_ROWS) {
            change_row(self, row, self->first_positions[i]);
        } else {
            *shoal_row_store_get_int64(store, SHOAL_COLUMN_COUNT, row) +=
                count_occurrences(self, i);
        }
    }
}

/* Counts a step of Adam, and selects the loop. */
static void begin_step(update_state *self)
{
    static const shoal_optimizer_rule rules[] = {[SHOAL_SGD] = SHOAL_RULE_DESCENT,
                                                 [SHOAL_ADAGRAD] = SHOAL_RULE_ADAGRAD,
                                                 [SHOAL_ADAM] = SHOAL_RULE_ADAM};
    const shoal_optimizer *optimizer = &self->update->optimizer;
    shoal_table *table = self->table;
    self->params = (shoal_optimizer_params){.lr = optimizer->learning_rate,
                                            .epsilon = optimizer->epsilon,
                                            .beta1 = optimizer->beta1,
                                            .beta2 = optimizer->beta2,
                                            .update_slots = true};
    if (optimizer->kind == SHOAL_ADAM) {
        double step_count = (double)++table->state.adam_step_count;
        self->params.beta1_power = pow(optimizer->beta1, step_count);
        self->params.beta2_power = pow(optimizer->beta2, step_count);
    }
    self->loop =
        table->spec.dtype == SHOAL_FLOAT64
            ? SHOAL_ISA_SELECT(shoal_optimizer_loops_float64)->rules[rules[optimizer->kind]]
            : SHOAL_ISA_SELECT(shoal_optimizer_loops_float32)->rules[rules[optimizer->kind]];
}

static shoal_code apply_locked(update_state *self, shoal_error *error)
{
    shoal_table *table = self->table;
    const shoal_table_update *update = self->update;
    if (update->kind == SHOAL_TABLE_STEP) {
        const Shoal__TableState required = {.has_adagrad = update->optimizer.kind == SHOAL_ADAGRAD,
                                            .initial_accumulator =
                                                update->optimizer.initial_accumulator,
                                            .has_adam = update->optimizer.kind == SHOAL_ADAM};
        SHOAL_TRY(shoal_table_add_slots(table, &required, error));
    }
    shoal_table_remove_expired(table, self->keys, self->distinct_count);
    shoal_row_store *rows = &table->stores[SHOAL_STORE_ROWS];
    shoal_row_store *candidates = &table->stores[SHOAL_STORE_CANDIDATES];
    uint32_t first_new_row = rows->row_count;
    uint32_t first_new_candidate = candidates->row_count;
    shoal_code code = resolve_keys(self, error);
    if (code != SHOAL_OK) {
        shoal_row_store_truncate(rows, first_new_row);
        shoal_row_store_truncate(candidates, first_new_candidate);
        return code;
    }

    table->state.update_count++;
    if (update->kind == SHOAL_TABLE_STEP) {
        begin_step(self);
    }
    change_rows(self);
    const shoal_row_list changed[SHOAL_STORE_END] = {
        {.rows = self->rows[SHOAL_STORE_ROWS], .length = self->distinct_count},
        {.rows = self->rows[SHOAL_STORE_CANDIDATES], .length = self->distinct_count}};
    shoal_table_commit(table, changed, update->origin);

    for (uint32_t row = first_new_row; row < rows->row_count; row++) {
        shoal_table_remove_key(table, SHOAL_STORE_CANDIDATES,
                               *shoal_row_store_get_int64(rows, SHOAL_COLUMN_KEY, row));
    }
    shoal_table_sweep(table, shoal_table_get_sweep_length(self->distinct_count));
    return SHOAL_OK;
}

shoal_code shoal_table_apply_update(shoal_table *table, const shoal_table_update *update,
                                    shoal_error *error)
{
    update_state self = {.table = table, .update = update};
    SHOAL_TRY(group_keys(&self, error));
    pthread_rwlock_wrlock(&table->lock);
    shoal_code code = apply_locked(&self, error);
    pthread_rwlock_unlock(&table->lock);
    shoal_buffer_release(self.scratch);
    return code;
}
