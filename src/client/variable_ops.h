/* Adds the ops that read and update a variable on one server to a batch. */
#ifndef SHOAL_CLIENT_VARIABLE_OPS_H
#define SHOAL_CLIENT_VARIABLE_OPS_H

#include "client/batch.h"

void shoal_batch_assign(shoal_batch *batch, shoal_remote_part *part, shoal_batch_value *value,
                        bool validate_shape);

/* Adds a dense update; `op` is AssignAddVariableOp, for example. */
void shoal_batch_update(shoal_batch *batch, const char *op, shoal_remote_part *part,
                        shoal_batch_value *value);

/* Adds a sparse update; `op` is ResourceScatterAdd, for example. */
void shoal_batch_scatter(shoal_batch *batch, const char *op, shoal_remote_part *part,
                         shoal_batch_value *ids, shoal_batch_value *rows);

/* Adds an op that reads the rows at `ids`, or the whole part if `ids` is nullptr. The result stays
 * on the server. */
shoal_batch_value *shoal_batch_read(shoal_batch *batch, shoal_remote_part *part,
                                    shoal_batch_value *ids);

/* Like shoal_batch_read(), but the result is returned in the reply. */
void shoal_batch_fetch(shoal_batch *batch, shoal_remote_part *part, shoal_batch_value *ids);

#endif
