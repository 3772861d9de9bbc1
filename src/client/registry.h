/* Finds or creates named variables on the shards of a client. */
#ifndef SHOAL_CLIENT_REGISTRY_H
#define SHOAL_CLIENT_REGISTRY_H

#include "client/client.h"

/* Returns the variable of `slot`, which has a part beside each part of `variable`. Creates it
 * filled with `fill_value` if it does not exist. Queries the servers only once per context. */
[[nodiscard]] shoal_code shoal_registry_open_slot(shoal_remote_variable *variable,
                                                  shoal_optimizer_slot slot, double fill_value,
                                                  shoal_remote_variable **out, shoal_error *error);

#endif
