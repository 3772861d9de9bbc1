#include "rpc/net/address.h"

#include <ctype.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include <uv.h>

#include "base/error.h"

/* The offset of the IPv4 address in an IPv4-mapped IPv6 address. */
constexpr size_t V4_MAPPED_OFFSET = 12;

typedef struct span {
    const char *start;
    const char *end;
} span;

static span trim_whitespace(const char *text)
{
    span trimmed = {text, text + strlen(text)};
    while (trimmed.start < trimmed.end && isspace((unsigned char)*trimmed.start)) {
        trimmed.start++;
    }
    while (trimmed.start < trimmed.end && isspace((unsigned char)trimmed.end[-1])) {
        trimmed.end--;
    }
    return trimmed;
}

static size_t get_span_length(span text)
{
    return (size_t)(text.end - text.start);
}

/* Returns the first occurrence of `character` in `text`, or `text.end`. */
static const char *find_in_span(span text, char character)
{
    const char *found = memchr(text.start, character, get_span_length(text));
    return found != nullptr ? found : text.end;
}

static bool parse_number(span text, unsigned max, unsigned *out)
{
    *out = 0;
    for (const char *digit = text.start; digit < text.end; digit++) {
        *out = *out * 10 + (unsigned)(*digit - '0');
        if (!isdigit((unsigned char)*digit) || *out > max) {
            return false;
        }
    }
    return text.start < text.end;
}

/* Returns false if `text` is too long or has a character that no host name or address has. */
static bool copy_host(span text, char host[SHOAL_HOST_TEXT_BYTES])
{
    size_t length = get_span_length(text);
    if (length >= SHOAL_HOST_TEXT_BYTES) {
        return false;
    }
    memcpy(host, text.start, length);
    host[length] = '\0';
    for (size_t i = 0; i < length; i++) {
        if (!isalnum((unsigned char)host[i]) && strchr(".-_:%", host[i]) == nullptr) {
            return false;
        }
    }
    return true;
}

/* Returns nullptr, or a static description of the syntax error. */
static const char *split_host_port(span text, int default_port, shoal_host_port *out)
{
    span host = {text.start, find_in_span(text, ':')};
    span remainder = {host.end, text.end};
    if (*text.start == '[') {
        host = (span){text.start + 1, find_in_span(text, ']')};
        if (host.end == text.end) {
            return "it lacks a closing bracket";
        }
        remainder.start = host.end + 1;
    } else if (remainder.start < remainder.end &&
               find_in_span((span){remainder.start + 1, remainder.end}, ':') < remainder.end) {
        shoal_address numeric;
        if (default_port < 0 || !copy_host(text, out->host) ||
            !shoal_address_from_host(out->host, 0, &numeric)) {
            return "expected HOST:PORT, with an IPv6 host in brackets";
        }
        host.end = remainder.start = text.end;
    }
    if (!copy_host(host, out->host)) {
        return "the host is not a name or a numeric address";
    }

    unsigned port = (unsigned)default_port;
    if (remainder.start == remainder.end) {
        if (default_port < 0) {
            return "it lacks a port";
        }
    } else if (*remainder.start != ':' ||
               !parse_number((span){remainder.start + 1, remainder.end}, UINT16_MAX, &port)) {
        return "the port is not a number from 0 to 65535";
    }
    out->port = (uint16_t)port;
    return nullptr;
}

shoal_code shoal_host_port_parse(const char *text, int default_port, shoal_host_port *out,
                                 shoal_error *error)
{
    static const char scheme[] = "grpc://";
    span remainder = trim_whitespace(text);
    if (strncasecmp(remainder.start, scheme, strlen(scheme)) == 0) {
        remainder.start += strlen(scheme);
    }

    shoal_host_port parsed;
    const char *reason = split_host_port(remainder, default_port, &parsed);
    if (reason != nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "invalid address \"%s\": %s", text,
                          reason);
    }
    *out = parsed;
    return SHOAL_OK;
}

const char *shoal_host_port_format(const char *host, uint16_t port,
                                   char text[SHOAL_HOST_PORT_TEXT_BYTES])
{
    snprintf(text, SHOAL_HOST_PORT_TEXT_BYTES, strchr(host, ':') != nullptr ? "[%s]:%u" : "%s:%u",
             host, port);
    return text;
}

static struct in6_addr convert_to_v6(const shoal_address *address)
{
    if (address->any.sa_family == AF_INET6) {
        return address->v6.sin6_addr;
    }
    struct in6_addr mapped = {.s6_addr = {[V4_MAPPED_OFFSET - 2] = 0xFF, 0xFF}};
    memcpy(&mapped.s6_addr[V4_MAPPED_OFFSET], &address->v4.sin_addr, sizeof address->v4.sin_addr);
    return mapped;
}

shoal_address shoal_address_unmap_v4(const shoal_address *address)
{
    if (address->any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&address->v6.sin6_addr)) {
        return *address;
    }
    shoal_address unmapped = {.v4 = {.sin_family = AF_INET, .sin_port = address->v6.sin6_port}};
    memcpy(&unmapped.v4.sin_addr, &address->v6.sin6_addr.s6_addr[V4_MAPPED_OFFSET],
           sizeof unmapped.v4.sin_addr);
    return unmapped;
}

bool shoal_address_from_host(const char *host, uint16_t port, shoal_address *out)
{
    shoal_address address = {.v6 = {}};
    if (uv_ip4_addr(host, port, &address.v4) != 0 &&
        uv_ip6_addr(*host == '\0' ? "::" : host, port, &address.v6) != 0) {
        return false;
    }
    *out = shoal_address_unmap_v4(&address);
    return true;
}

shoal_code shoal_address_parse(const char *text, shoal_address *out, shoal_error *error)
{
    shoal_host_port parts;
    SHOAL_TRY(shoal_host_port_parse(text, -1, &parts, error));
    if (!shoal_address_from_host(parts.host, parts.port, out)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "invalid address \"%s\": the host is not numeric", text);
    }
    return SHOAL_OK;
}

const char *shoal_address_format_host(const shoal_address *address,
                                      char text[SHOAL_ADDRESS_TEXT_BYTES])
{
    shoal_address unmapped = shoal_address_unmap_v4(address);
    if (getnameinfo(&unmapped.any, shoal_address_get_size(&unmapped), text,
                    SHOAL_ADDRESS_TEXT_BYTES, nullptr, 0, NI_NUMERICHOST) != 0) {
        snprintf(text, SHOAL_ADDRESS_TEXT_BYTES, "unknown");
    }
    return text;
}

const char *shoal_address_format(const shoal_address *address, char text[SHOAL_ADDRESS_TEXT_BYTES])
{
    char host[SHOAL_HOST_TEXT_BYTES];
    char joined[SHOAL_HOST_PORT_TEXT_BYTES];
    shoal_address_format_host(address, host);
    shoal_host_port_format(host, shoal_address_get_port(address), joined);
    snprintf(text, SHOAL_ADDRESS_TEXT_BYTES, "%.*s", (int)SHOAL_ADDRESS_TEXT_BYTES - 1, joined);
    return text;
}

socklen_t shoal_address_get_size(const shoal_address *address)
{
    return address->any.sa_family == AF_INET6 ? sizeof address->v6 : sizeof address->v4;
}

uint16_t shoal_address_get_port(const shoal_address *address)
{
    return ntohs(address->any.sa_family == AF_INET6 ? address->v6.sin6_port : address->v4.sin_port);
}

void shoal_address_set_port(shoal_address *address, uint16_t port)
{
    *(address->any.sa_family == AF_INET6 ? &address->v6.sin6_port : &address->v4.sin_port) =
        htons(port);
}

bool shoal_address_is_loopback(const shoal_address *address)
{
    struct in6_addr host = convert_to_v6(address);
    return IN6_IS_ADDR_V4MAPPED(&host) ? host.s6_addr[V4_MAPPED_OFFSET] == IN_LOOPBACKNET
                                       : IN6_IS_ADDR_LOOPBACK(&host);
}

bool shoal_address_is_wildcard(const shoal_address *address)
{
    shoal_address unmapped = shoal_address_unmap_v4(address);
    return unmapped.any.sa_family == AF_INET6 ? IN6_IS_ADDR_UNSPECIFIED(&unmapped.v6.sin6_addr)
                                              : unmapped.v4.sin_addr.s_addr == INADDR_ANY;
}

bool shoal_address_is_local(const shoal_address *address)
{
    shoal_address any_port = shoal_address_unmap_v4(address);
    shoal_address_set_port(&any_port, 0);
    int fd = socket(any_port.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return false;
    }
    bool local = bind(fd, &any_port.any, shoal_address_get_size(&any_port)) == 0;
    close(fd);
    return local;
}

bool shoal_address_is_same_host(const shoal_address *a, const shoal_address *b)
{
    shoal_cidr host_network = {.base = convert_to_v6(a), .prefix_bits = 128};
    return shoal_cidr_contains(&host_network, b);
}

shoal_code shoal_cidr_parse(const char *text, shoal_cidr *out, shoal_error *error)
{
    span trimmed = trim_whitespace(text);
    const char *slash = find_in_span(trimmed, '/');
    char host[SHOAL_HOST_TEXT_BYTES];
    shoal_address base;
    if (slash == trimmed.start || !copy_host((span){trimmed.start, slash}, host) ||
        !shoal_address_from_host(host, 0, &base)) {
        return shoal_fail(
            error, SHOAL_INVALID_ARGUMENT,
            "invalid network \"%s\": expected CIDR notation, such as 10.0.0.0/8 or fd00::/8", text);
    }

    unsigned width = strchr(host, ':') != nullptr ? 128 : 32;
    unsigned bits = width;
    if (slash < trimmed.end && !parse_number((span){slash + 1, trimmed.end}, width, &bits)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "invalid network \"%s\": the prefix length is not a number from 0 to %u",
                          text, width);
    }
    *out = (shoal_cidr){.base = convert_to_v6(&base), .prefix_bits = 128 - width + bits};
    return SHOAL_OK;
}

bool shoal_cidr_contains(const shoal_cidr *cidr, const shoal_address *address)
{
    struct in6_addr host = convert_to_v6(address);
    size_t whole_bytes = cidr->prefix_bits / 8;
    unsigned remaining_bits = cidr->prefix_bits % 8;
    if (memcmp(host.s6_addr, cidr->base.s6_addr, whole_bytes) != 0) {
        return false;
    }
    return remaining_bits == 0 ||
           (host.s6_addr[whole_bytes] ^ cidr->base.s6_addr[whole_bytes]) >> (8 - remaining_bits) ==
               0;
}
