/* _Send and _Recv. A send stores its value in this task's rendezvous. A receiver on another task
 * fetches it with a RecvTensor call. */
#ifndef SHOAL_SERVER_EXECUTOR_SEND_RECV_H
#define SHOAL_SERVER_EXECUTOR_SEND_RECV_H

#include "server/executor/execution.h"

#define SHOAL_RECV_TENSOR_PATH "/tensorflow.WorkerService/RecvTensor"

/* Moves `*value`, which is nullptr if it is dead, into `step`. */
[[nodiscard]] shoal_code shoal_send_op_run(const shoal_operator *op, shoal_rendezvous_step *step,
                                           const shoal_op_location *location, shoal_tensor **value,
                                           shoal_error *error);

/* Starts a _Recv. Returns as shoal_op_execution_start does. A dead value gives a nullptr output. */
bool shoal_recv_op_start(shoal_op_execution *execution);

#endif
