#include "server/checkpoint/table_tensors.h"

char *shoal_append_suffix(shoal_proto_arena *arena, const char *name, const char *suffix)
{
    char *text = shoal_proto_arena_allocate(arena, strlen(name) + strlen(suffix) + 1);
    if (text != nullptr) {
        stpcpy(stpcpy(text, name), suffix);
    }
    return text;
}

const char *shoal_get_column_suffix(shoal_store_id store, shoal_column_id column)
{
    static const char *const suffixes[SHOAL_STORE_END][SHOAL_COLUMN_END] = {
        [SHOAL_STORE_ROWS] = {[SHOAL_COLUMN_KEY] = "-keys",
                              [SHOAL_COLUMN_STAMP] = "-ages",
                              [SHOAL_COLUMN_VALUE] = "-values",
                              [SHOAL_COLUMN_ACCUMULATOR] = "-adagrad-accumulators",
                              [SHOAL_COLUMN_FIRST_MOMENT] = "-adam-m",
                              [SHOAL_COLUMN_SECOND_MOMENT] = "-adam-v"},
        [SHOAL_STORE_CANDIDATES] = {[SHOAL_COLUMN_KEY] = "-candidate-keys",
                                    [SHOAL_COLUMN_STAMP] = "-candidate-ages",
                                    [SHOAL_COLUMN_COUNT] = "-candidate-counts"},
    };
    return suffixes[store][column];
}

shoal_tensor shoal_describe_column(const Shoal__TableSpec *spec, shoal_column_id column,
                                   size_t row_count, void *data)
{
    bool is_vector = column < SHOAL_COLUMN_VALUE;
    return (shoal_tensor){.data = data,
                          .count = row_count * (is_vector ? 1 : spec->dimension),
                          .dtype = is_vector ? SHOAL_INT64 : (shoal_dtype)spec->dtype,
                          .shape = {is_vector ? 1 : 2, {(int64_t)row_count, spec->dimension}}};
}
