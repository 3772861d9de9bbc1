/* Calls that consist of several collectives. Errors are written to `request->error`. */
#ifndef SHOAL_GROUP_PROGRESS_COMPOSITE_H
#define SHOAL_GROUP_PROGRESS_COMPOSITE_H

#include "group/progress/collective_runner.h"
#include "group/progress/request.h"

/* Broadcasts the length, and then the bytes. Non-root members get a buffer from malloc in
 * `request->bytes`. */
[[nodiscard]] shoal_code shoal_composite_broadcast_bytes(shoal_collective_runner *runner,
                                                         shoal_request *request);

/* Called on all members after a collective set `runner->has_count_mismatch`. Finds a block whose
 * sender and receiver disagree, and fails with the same description of it on every member. */
[[nodiscard]] shoal_code shoal_composite_diagnose_count_mismatch(shoal_collective_runner *runner,
                                                                 shoal_request *request);

#endif
