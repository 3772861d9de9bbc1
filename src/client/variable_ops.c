#include "client/variable_ops.h"

void shoal_batch_assign(shoal_batch *batch, shoal_remote_part *part, shoal_batch_value *value,
                        bool validate_shape)
{
    shoal_batch_run(
        batch, &(shoal_batch_op){"AssignVariableOp",
                                 SHOAL_INPUTS(shoal_batch_get_handle(batch, part), value),
                                 SHOAL_ATTRIBUTES(SHOAL_TYPE("dtype", part->layout.dtype),
                                                  SHOAL_FLAG("validate_shape", validate_shape))});
}

void shoal_batch_update(shoal_batch *batch, const char *op, shoal_remote_part *part,
                        shoal_batch_value *value)
{
    shoal_batch_run(batch,
                    &(shoal_batch_op){op, SHOAL_INPUTS(shoal_batch_get_handle(batch, part), value),
                                      SHOAL_ATTRIBUTES(SHOAL_TYPE("dtype", part->layout.dtype))});
}

#define ROW_ATTRIBUTES(part) \
    SHOAL_ATTRIBUTES(SHOAL_TYPE("dtype", (part)->layout.dtype), SHOAL_TYPE("Tindices", SHOAL_INT64))

void shoal_batch_scatter(shoal_batch *batch, const char *op, shoal_remote_part *part,
                         shoal_batch_value *ids, shoal_batch_value *rows)
{
    shoal_batch_value *handle = shoal_batch_get_handle(batch, part);
    shoal_batch_run(batch,
                    &(shoal_batch_op){op, SHOAL_INPUTS(handle, ids, rows), ROW_ATTRIBUTES(part)});
}

static shoal_batch_value *add_read(shoal_batch *batch, shoal_remote_part *part,
                                   shoal_batch_value *ids, bool by_value)
{
    shoal_batch_value *handle = shoal_batch_get_handle(batch, part);
    shoal_batch_op op = {"ResourceGather", SHOAL_INPUTS(handle, ids), ROW_ATTRIBUTES(part)};
    if (ids == nullptr) {
        op.name = "ReadVariableOp";
        op.input_count = 1;
        op.attribute_count = 1;
    }
    if (by_value) {
        shoal_batch_run(batch, &op);
        return nullptr;
    }
    return shoal_batch_compute(batch, &op);
}

shoal_batch_value *shoal_batch_read(shoal_batch *batch, shoal_remote_part *part,
                                    shoal_batch_value *ids)
{
    return add_read(batch, part, ids, false);
}

void shoal_batch_fetch(shoal_batch *batch, shoal_remote_part *part, shoal_batch_value *ids)
{
    add_read(batch, part, ids, true);
}
