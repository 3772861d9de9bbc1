#include "rpc/tls/policy.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "rpc/net/socket.h"

static const char *const NAMES[] = {
    [SHOAL_ENCRYPTION_ON] = "on",
    [SHOAL_ENCRYPTION_OFF] = "off",
    [SHOAL_ENCRYPTION_ALWAYS] = "always",
};

shoal_code shoal_encryption_parse(const char *text, shoal_encryption *out, shoal_error *error)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(NAMES); i++) {
        if (strcmp(text, NAMES[i]) == 0) {
            *out = (shoal_encryption)i;
            return SHOAL_OK;
        }
    }
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                      "invalid encryption setting \"%s\": expected on, off or always", text);
}

const char *shoal_encryption_get_name(shoal_encryption encryption)
{
    return NAMES[(size_t)encryption < SHOAL_COUNT_OF(NAMES) ? encryption : SHOAL_ENCRYPTION_ON];
}

static shoal_code parse_environment(shoal_encryption *out, shoal_error *error)
{
    const char *text = getenv(SHOAL_ENCRYPTION_VARIABLE);
    *out = SHOAL_ENCRYPTION_ON;
    shoal_code code =
        text != nullptr && text[0] != '\0' ? shoal_encryption_parse(text, out, error) : SHOAL_OK;
    if (code != SHOAL_OK) {
        shoal_error_prefix(error, SHOAL_ENCRYPTION_VARIABLE);
    }
    return code;
}

shoal_code shoal_encryption_check_environment(shoal_error *error)
{
    shoal_encryption encryption;
    return parse_environment(&encryption, error);
}

shoal_encryption shoal_encryption_read_environment(void)
{
    shoal_encryption encryption;
    (void)parse_environment(&encryption, nullptr);
    return encryption;
}

bool shoal_encryption_should_start(shoal_encryption encryption, int fd, const shoal_address *peer)
{
    return encryption == SHOAL_ENCRYPTION_ALWAYS ||
           (encryption != SHOAL_ENCRYPTION_OFF && !shoal_socket_is_within_host(fd, peer));
}

bool shoal_encryption_is_required(shoal_encryption encryption, int fd)
{
    if (encryption == SHOAL_ENCRYPTION_OFF) {
        return false;
    }
    shoal_address peer = shoal_socket_get_peer_address(fd);
    return !shoal_socket_is_within_host(fd, &peer);
}
