/* Tells the agents of a job that was taken over where the new driver listens. An agent that is
 * already trying that address does not need it, but one that waits for a frozen driver does. */
#ifndef SHOAL_DRIVER_SERVICE_ANNOUNCER_H
#define SHOAL_DRIVER_SERVICE_ANNOUNCER_H

#include "driver/service/service.h"

typedef struct shoal_announcer shoal_announcer;

/* Sends an Announcement to each detached agent of `service`, repeatedly until the agent has
 * reconnected or been removed. Fails only if an allocation fails. */
[[nodiscard]] shoal_code shoal_announcer_start(uv_loop_t *loop, shoal_driver_service *service,
                                               shoal_announcer **out, shoal_error *error);

/* Accepts null. The memory is freed on a later iteration of the loop. */
void shoal_announcer_close(shoal_announcer *announcer);

#endif
