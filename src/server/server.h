/* Functions of shoal_server that only Shoal's own command uses. */
#ifndef SHOAL_SERVER_SERVER_H
#define SHOAL_SERVER_SERVER_H

#include <shoal/server.h>

#include "server/core/settings.h"

/* Returns the settings, which are valid until `server` is freed. */
const shoal_server_settings *shoal_server_get_settings(const shoal_server *server);

#endif
