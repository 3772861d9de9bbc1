/* Which connections are encrypted. The side that connects decides, and a listener accepts TLS on
 * any connection. */
#ifndef SHOAL_RPC_TLS_POLICY_H
#define SHOAL_RPC_TLS_POLICY_H

#include "rpc/net/address.h"

#define SHOAL_ENCRYPTION_VARIABLE "SHOAL_ENCRYPTION"

/* The values are those of JobConfig.encryption. */
typedef enum shoal_encryption {
    SHOAL_ENCRYPTION_ON,     /* Connections to other hosts are encrypted. */
    SHOAL_ENCRYPTION_OFF,    /* None are, and a listener accepts plain text from other hosts. */
    SHOAL_ENCRYPTION_ALWAYS, /* All TCP connections are: a local address may be a forwarded port. */
} shoal_encryption;

/* Parses "on", "off" or "always". */
[[nodiscard]] shoal_code shoal_encryption_parse(const char *text, shoal_encryption *out,
                                                shoal_error *error);
const char *shoal_encryption_get_name(shoal_encryption encryption);

/* Fails if SHOAL_ENCRYPTION has an invalid value. */
[[nodiscard]] shoal_code shoal_encryption_check_environment(shoal_error *error);

/* Returns the value of SHOAL_ENCRYPTION, or SHOAL_ENCRYPTION_ON if it is unset or invalid. */
shoal_encryption shoal_encryption_read_environment(void);

/* Returns whether to start TLS on `fd`, a TCP socket that is connecting to `peer`. */
bool shoal_encryption_should_start(shoal_encryption encryption, int fd, const shoal_address *peer);

/* Returns whether a listener must refuse plain text on `fd`, a TCP socket that it accepted. */
bool shoal_encryption_is_required(shoal_encryption encryption, int fd);

#endif
