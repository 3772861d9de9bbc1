/* IPv4 and IPv6 addresses and networks: parsing, formatting and comparison. */
#ifndef SHOAL_RPC_NET_ADDRESS_H
#define SHOAL_RPC_NET_ADDRESS_H

#include <netinet/in.h>
#include <stdint.h>
#include <sys/socket.h>

#include <shoal/error.h>

/* Buffer sizes, including the terminating NUL. */
constexpr size_t SHOAL_HOST_TEXT_BYTES = 256;
constexpr size_t SHOAL_HOST_PORT_TEXT_BYTES = SHOAL_HOST_TEXT_BYTES + 8;
constexpr size_t SHOAL_ADDRESS_TEXT_BYTES = 80;

/* A host name or numeric address, without brackets, and a port. */
typedef struct shoal_host_port {
    char host[SHOAL_HOST_TEXT_BYTES];
    uint16_t port;
} shoal_host_port;

/* Parses "host:port" or "[host]:port". Surrounding white space and a "grpc://" prefix are ignored.
 * The host may be empty, and the port 0. A missing port is `default_port`, or an error if
 * `default_port` is negative. */
[[nodiscard]] shoal_code shoal_host_port_parse(const char *text, int default_port,
                                               shoal_host_port *out, shoal_error *error);

/* Writes "host:port" to `text`, with an IPv6 host in brackets, and returns `text`. */
const char *shoal_host_port_format(const char *host, uint16_t port,
                                   char text[SHOAL_HOST_PORT_TEXT_BYTES]);

/* The functions below treat an IPv4 address and its IPv4-mapped form (::ffff:a.b.c.d) as equal. */
typedef union shoal_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} shoal_address;

/* Returns false if `host` is not a numeric address. An empty `host` is the wildcard address. */
bool shoal_address_from_host(const char *host, uint16_t port, shoal_address *out);

/* Parses "host:port" with a numeric host. */
[[nodiscard]] shoal_code shoal_address_parse(const char *text, shoal_address *out,
                                             shoal_error *error);

/* The first writes "1.2.3.4:5" or "[::1]:5", and the second omits the port and brackets. Both
 * return `text`. */
const char *shoal_address_format(const shoal_address *address, char text[SHOAL_ADDRESS_TEXT_BYTES]);
const char *shoal_address_format_host(const shoal_address *address,
                                      char text[SHOAL_ADDRESS_TEXT_BYTES]);

/* Returns `address`, as an IPv4 address if it is IPv4-mapped. */
shoal_address shoal_address_unmap_v4(const shoal_address *address);

/* Returns the address length to pass to bind() or connect(). */
socklen_t shoal_address_get_size(const shoal_address *address);
uint16_t shoal_address_get_port(const shoal_address *address);
void shoal_address_set_port(shoal_address *address, uint16_t port);

bool shoal_address_is_loopback(const shoal_address *address);

/* Returns whether the host is 0.0.0.0 or ::. */
bool shoal_address_is_wildcard(const shoal_address *address);

/* Returns whether `address` is assigned to an interface of this host. */
bool shoal_address_is_local(const shoal_address *address);

/* Compares `a` and `b`, ignoring their ports. */
bool shoal_address_is_same_host(const shoal_address *a, const shoal_address *b);

/* A network. IPv4 is stored in its IPv4-mapped form, so "::/0" contains every address. */
typedef struct shoal_cidr {
    struct in6_addr base;
    unsigned prefix_bits;
} shoal_cidr;

/* Parses "10.0.0.0/8", "fd00::/8" or a single address. */
[[nodiscard]] shoal_code shoal_cidr_parse(const char *text, shoal_cidr *out, shoal_error *error);
bool shoal_cidr_contains(const shoal_cidr *cidr, const shoal_address *address);

#endif
