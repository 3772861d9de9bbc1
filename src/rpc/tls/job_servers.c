#include "rpc/tls/job_servers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool shoal_job_servers_read_secret(shoal_secret *secret)
{
    const char *text = getenv("SHOAL_SECRET");
    if (text == nullptr || text[0] == '\0') {
        return false;
    }
    *secret = shoal_secret_from_text(text);
    return true;
}

bool shoal_job_servers_requires_tls(uint16_t port, shoal_encryption encryption)
{
    const char *server_ports = getenv(SHOAL_SERVER_PORTS_VARIABLE);
    char pattern[sizeof ",65535,"];
    snprintf(pattern, sizeof pattern, ",%u,", port);
    return encryption == SHOAL_ENCRYPTION_ALWAYS || getenv("SHOAL_JOB") == nullptr ||
           (server_ports != nullptr && strstr(server_ports, pattern) != nullptr);
}
