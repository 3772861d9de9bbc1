/* The voucher (proto/vouching.proto) of the host that submitted a job whose driver runs elsewhere.
 * It has a thread of its own, and reconnects whenever its stream ends. */
#ifndef SHOAL_LAUNCH_CLIENT_SUBMITTER_VOUCHER_H
#define SHOAL_LAUNCH_CLIENT_SUBMITTER_VOUCHER_H

#include "launch/job/job_record.h"

typedef struct shoal_submitter_voucher shoal_submitter_voucher;

/* Copies the driver's address and the secret from `job`. */
[[nodiscard]] shoal_code shoal_submitter_voucher_start(const shoal_job_record *job,
                                                       shoal_submitter_voucher **out,
                                                       shoal_error *error);

/* Stops and frees `voucher`, which may be nullptr. */
void shoal_submitter_voucher_stop(shoal_submitter_voucher *voucher);

#endif
