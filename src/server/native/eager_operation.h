/* Executes an eager Operation, which is one op or one function call, for a request. */
#ifndef SHOAL_SERVER_NATIVE_EAGER_OPERATION_H
#define SHOAL_SERVER_NATIVE_EAGER_OPERATION_H

#include "server/executor/execution.h"
#include "server/native/request.h"

typedef struct shoal_eager_operation shoal_eager_operation;
struct shoal_eager_operation {
    shoal_server_request *request;
    void (*on_done)(shoal_eager_operation *operation);
    bool is_dry_run;                   /* Prepare the operation, but do not execute it. */
    const shoal_commit_origin *origin; /* nullptr unless the client numbers its ops. */

    const Shoal__Tf__Operation *proto;
    shoal_operator op;
    shoal_tensor **inputs;
    shoal_tensor **outputs;
    shoal_work_item prepare_work;
    shoal_op_execution execution;
};

/* The caller sets `request` and `on_done`. The request context must have a `client` and a `step`,
 * and `client` must be an eager context unless `proto` is a function without inputs or outputs.
 * Returns true if the operation completed synchronously; otherwise `on_done` runs later. */
bool shoal_eager_operation_start(shoal_eager_operation *operation,
                                 const Shoal__Tf__Operation *proto);

/* Must be called on completion, after a failure too. Stores the outputs as handles of the eager
 * context and their shapes in `response`, or their values in `response` if the operation's id is
 * -1. `output_numbers`, unless nullptr, gives each handle's output number. */
void shoal_eager_operation_end(shoal_eager_operation *operation, const int32_t *output_numbers,
                               size_t output_number_count, Shoal__Tf__QueueResponse *response);

#endif
