/* What the updates and optimizer steps of variables have in common. */
#ifndef SHOAL_CLIENT_VARIABLE_H
#define SHOAL_CLIENT_VARIABLE_H

#include "client/batch.h"

/* The portion of a variable that a call accesses: all of it or, if `by_rows`, the rows at `ids`. */
typedef struct shoal_row_selection {
    bool by_rows;
    const int64_t *ids;
    size_t id_count;
} shoal_row_selection;

/* The inputs of an update of one part. */
typedef struct shoal_part_update {
    shoal_batch *batch;
    uint32_t part_index;
    shoal_remote_part *part;
    shoal_batch_value *ids; /* nullptr for an update of the whole part. */
    shoal_batch_value *value;
} shoal_part_update;

typedef struct shoal_variable_update {
    shoal_remote_variable *variable;
    shoal_row_selection selection;
    const shoal_array *value;
    bool includes_all_parts; /* Also those in which no row is selected. */

    /* Optional. Runs after the arguments have been checked, and without the client's mutex. */
    shoal_code (*prepare)(void *context, shoal_error *error);
    void (*add_ops)(void *context, const shoal_part_update *update);
    void *context;
} shoal_variable_update;

/* Checks the selection and the value, splits them among the variable's parts, and queues the ops
 * that `update->add_ops` adds for each part. */
[[nodiscard]] shoal_code shoal_variable_update_enqueue(const shoal_variable_update *update,
                                                       shoal_error *error);

#endif
