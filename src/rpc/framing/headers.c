#include "rpc/framing/headers.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <nghttp2/nghttp2.h>

#include "base/log.h"
#include "base/text.h"

constexpr size_t TIMEOUT_DIGITS_MAX = 8;
constexpr uint64_t TIMEOUT_VALUE_MAX = 99999999;

void shoal_timeout_format(uint64_t timeout_ms, char text[SHOAL_TIMEOUT_TEXT_BYTES])
{
    static const struct {
        char name;
        unsigned next_unit_ratio;
    } units[] = {{'m', 1000}, {'S', 60}, {'M', 60}, {'H', 0}};

    size_t unit = 0;
    uint64_t value = timeout_ms;
    for (; value > TIMEOUT_VALUE_MAX && units[unit].next_unit_ratio != 0; unit++) {
        value = shoal_divide_up(value, units[unit].next_unit_ratio);
    }
    value = shoal_min(value, TIMEOUT_VALUE_MAX);
    snprintf(text, SHOAL_TIMEOUT_TEXT_BYTES, "%" PRIu64 "%c", value, units[unit].name);
}

uint64_t shoal_timeout_parse_ms(const char *text)
{
    size_t digits = strspn(text, "0123456789");
    if (digits == 0 || digits > TIMEOUT_DIGITS_MAX || strlen(text) != digits + 1) {
        return 0;
    }

    /* The result is at least 1, since a zero timeout has expired while a result of 0 means no
     * deadline. */
    uint64_t value = strtoull(text, nullptr, 10);
    switch (text[digits]) {
    case 'H':
        return shoal_max(value * 3600000, 1);
    case 'M':
        return shoal_max(value * 60000, 1);
    case 'S':
        return shoal_max(value * 1000, 1);
    case 'm':
        return shoal_max(value, 1);
    case 'u':
        return shoal_max(shoal_divide_up(value, 1000), 1);
    case 'n':
        return shoal_max(shoal_divide_up(value, 1000000), 1);
    default:
        return 0;
    }
}

/* Besides what gRPC escapes, HTTP/2 forbids a space at either end of a header value. */
static bool needs_escape(const char *message, size_t index)
{
    unsigned char byte = (unsigned char)message[index];
    return byte < ' ' || byte > '~' || byte == '%' ||
           (byte == ' ' && (index == 0 || message[index + 1] == '\0'));
}

void shoal_status_text_encode(const char *message, char text[SHOAL_STATUS_TEXT_BYTES])
{
    static const char truncation_suffix[] = "... [truncated]";
    size_t length = 0;
    size_t character_start = 0;
    for (size_t i = 0; message[i] != '\0'; i++) {
        if (((unsigned char)message[i] & 0xC0) != 0x80) {
            character_start = length;
        }
        if (length + strlen("%00") + sizeof truncation_suffix > SHOAL_STATUS_TEXT_BYTES) {
            shoal_log(SHOAL_LOG_WARNING, "%s", message);
            memcpy(text + character_start, truncation_suffix, sizeof truncation_suffix);
            return;
        }
        if (needs_escape(message, i)) {
            length += (size_t)sprintf(text + length, "%%%02X", (unsigned char)message[i]);
        } else {
            text[length++] = message[i];
        }
    }
    text[length] = '\0';
}

void shoal_status_text_decode(char *text)
{
    char *out = text;
    while (*text != '\0') {
        bool escape =
            text[0] == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2]);
        long byte = escape ? strtol((char[]){text[1], text[2], '\0'}, nullptr, 16) : 0;
        if (byte != 0) {
            *out++ = (char)byte;
            text += 3;
        } else {
            *out++ = *text++;
        }
    }
    *out = '\0';
}

shoal_code shoal_status_parse(const char *number, const char *message)
{
    char *end;
    unsigned long code = strtoul(number, &end, 10);
    if (end == number || *end != '\0' || code > SHOAL_UNAUTHENTICATED) {
        return SHOAL_UNKNOWN;
    }
    /* The reference gRPC library reports a lost connection this way, and a peer may forward it. */
    if (code == SHOAL_UNKNOWN && shoal_starts_with(message, "Stream removed")) {
        return SHOAL_UNAVAILABLE;
    }
    return (shoal_code)code;
}

shoal_code shoal_status_from_http(int http_status)
{
    switch (http_status) {
    case 400:
        return SHOAL_INTERNAL;
    case 401:
        return SHOAL_UNAUTHENTICATED;
    case 403:
        return SHOAL_PERMISSION_DENIED;
    case 404:
        return SHOAL_UNIMPLEMENTED;
    case 429:
    case 502:
    case 503:
    case 504:
        return SHOAL_UNAVAILABLE;
    default:
        return SHOAL_UNKNOWN;
    }
}

shoal_code shoal_status_from_reset(uint32_t http2_error)
{
    switch (http2_error) {
    case NGHTTP2_CANCEL:
        return SHOAL_CANCELLED;
    case NGHTTP2_ENHANCE_YOUR_CALM:
        return SHOAL_RESOURCE_EXHAUSTED;
    case NGHTTP2_REFUSED_STREAM:
        return SHOAL_UNAVAILABLE;
    case NGHTTP2_INADEQUATE_SECURITY:
        return SHOAL_PERMISSION_DENIED;
    default:
        return SHOAL_INTERNAL;
    }
}
