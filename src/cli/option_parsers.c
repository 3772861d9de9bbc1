#include "cli/option_parsers.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "rpc/net/address.h"
#include "rpc/tls/policy.h"

/* The largest value up to which a double represents every integer exactly. */
constexpr double QUANTITY_MAX = 0x1p53;

#define DIGITS "0123456789"

typedef struct unit {
    double factor;
    const char *names[6];
} unit;

/* The first unit of each table applies to a number without a suffix. */
static const unit size_units[] = {
    {1, {"b", "byte", "bytes"}},        {0x1p10, {"k", "kb", "ki", "kib"}},
    {0x1p20, {"m", "mb", "mi", "mib"}}, {0x1p30, {"g", "gb", "gi", "gib"}},
    {0x1p40, {"t", "tb", "ti", "tib"}}, {0, {nullptr}},
};

static const unit duration_units[] = {
    {1e3, {"s", "sec", "secs", "second", "seconds"}},
    {1, {"ms", "msec"}},
    {60e3, {"m", "min", "mins", "minute", "minutes"}},
    {3600e3, {"h", "hr", "hrs", "hour", "hours"}},
    {86400e3, {"d", "day", "days"}},
    {604800e3, {"w", "week", "weeks"}},
    {0, {nullptr}},
};

static const char *skip_spaces(const char *text)
{
    return text + strspn(text, " \t");
}

/* Returns the factor of the unit whose name is the first `length` bytes of `name`, or 0 if there is
 * none. */
static double find_unit_factor(const unit *units, const char *name, size_t length)
{
    for (; units->factor != 0; units++) {
        for (const char *const *unit_name = units->names; *unit_name != nullptr; unit_name++) {
            if (strlen(*unit_name) == length && strncasecmp(*unit_name, name, length) == 0) {
                return units->factor;
            }
        }
    }
    return 0;
}

/* Parses a sum of terms, such as "1h30m". The unit may be omitted only if there is a single
 * term. */
static bool parse_quantity(const char *text, const unit *units, uint64_t *out)
{
    double total = 0;
    const char *start = text = skip_spaces(text);
    do {
        char *end;
        double number = strtod(text, &end);
        if (end == text || end != text + strspn(text, DIGITS ".")) {
            return false;
        }
        const char *name = skip_spaces(end);
        size_t length = 0;
        while (isalpha((unsigned char)name[length])) {
            length++;
        }
        double factor =
            text == start && *name == '\0' ? units->factor : find_unit_factor(units, name, length);
        if (factor == 0) {
            return false;
        }
        total += number * factor;
        text = skip_spaces(name + length);
    } while (*text != '\0');

    if (total > QUANTITY_MAX) {
        return false;
    }
    *out = (uint64_t)round(total);
    return true;
}

shoal_code shoal_option_parse_flag(const char *, void *field, shoal_error *)
{
    *(bool *)field = true;
    return SHOAL_OK;
}

shoal_code shoal_option_parse_string(const char *text, void *field, shoal_error *error)
{
    if (*text == '\0') {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the value is empty");
    }
    *(const char **)field = text;
    return SHOAL_OK;
}

shoal_code shoal_option_parse_list(const char *text, void *field, shoal_error *error)
{
    SHOAL_TRY(shoal_option_parse_string(text, &text, error));
    shoal_string_list_add(field, text);
    return shoal_string_list_check(field, error);
}

shoal_code shoal_option_parse_count(const char *text, void *field, shoal_error *error)
{
    const char *digits = skip_spaces(text);
    char *end;
    uintmax_t count = strtoumax(digits, &end, 10);
    if (!isdigit((unsigned char)*digits) || *skip_spaces(end) != '\0') {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "'%s' is not a whole number", text);
    }
    if (count > UINT32_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s is too large", text);
    }
    *(uint32_t *)field = (uint32_t)count;
    return SHOAL_OK;
}

shoal_code shoal_option_parse_size(const char *text, void *field, shoal_error *error)
{
    if (!parse_quantity(text, size_units, field)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "'%s' is not a size such as 512M or 2G",
                          text);
    }
    return SHOAL_OK;
}

shoal_code shoal_option_parse_duration(const char *text, void *field, shoal_error *error)
{
    if (!parse_quantity(text, duration_units, field)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "'%s' is not a duration such as 500ms, 30s, 10m or 1h30m", text);
    }
    return SHOAL_OK;
}

shoal_code shoal_option_parse_encryption(const char *text, void *field, shoal_error *error)
{
    static_assert(sizeof(shoal_encryption) == sizeof(uint32_t));
    return shoal_encryption_parse(text, field, error);
}

shoal_code shoal_option_parse_listen(const char *text, void *field, shoal_error *error)
{
    shoal_host_port address = {};
    uint32_t port;
    if (shoal_option_parse_count(text, &port, nullptr) == SHOAL_OK && port <= UINT16_MAX) {
        address.port = (uint16_t)port;
    } else {
        SHOAL_TRY(shoal_host_port_parse(text, 0, &address, error));
    }
    shoal_host_port_format(address.host, address.port, field);
    return SHOAL_OK;
}
