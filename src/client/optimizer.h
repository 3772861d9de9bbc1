/* What the optimizer steps of variables and of embedding tables have in common. */
#ifndef SHOAL_CLIENT_OPTIMIZER_H
#define SHOAL_CLIENT_OPTIMIZER_H

#include <shoal/client.h>

/* Checks the hyperparameters that `optimizer->kind` uses. */
[[nodiscard]] shoal_code shoal_optimizer_check(const shoal_optimizer *optimizer,
                                               shoal_error *error);

#endif
