#include "driver/common/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <shoal/error.h>

static constexpr uint32_t NAMES_SHOWN_MAX = 4;

/* Returns the length of the UTF-8 sequence at `bytes`, or 0 if it is invalid or NUL. */
static size_t get_utf8_length(const uint8_t *bytes, size_t available)
{
    static const uint32_t MIN_CODE_POINTS[] = {0, 1, 0x80, 0x800, 0x10000};
    if (bytes[0] < 0x80) {
        return bytes[0] != 0;
    }
    size_t length = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8 || length > available) {
        return 0;
    }
    uint32_t code_point = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) {
            return 0;
        }
        code_point = code_point << 6 | (bytes[i] & 0x3fU);
    }
    bool is_surrogate = code_point >= 0xd800 && code_point <= 0xdfff;
    return code_point >= MIN_CODE_POINTS[length] && code_point <= 0x10ffff && !is_surrogate ? length
                                                                                            : 0;
}

void shoal_text_copy_bytes(char *out, size_t capacity, const void *bytes, size_t size_bytes)
{
    const uint8_t *source = bytes;
    size_t offset = 0;
    while (offset < size_bytes) {
        size_t length = get_utf8_length(source + offset, size_bytes - offset);
        size_t step = shoal_max(length, 1);
        if (offset + step >= capacity) {
            break;
        }
        memcpy(out + offset, length > 0 ? (const char *)source + offset : "?", step);
        offset += step;
    }
    out[offset] = '\0';
}

void shoal_text_copy(char *out, size_t capacity, const char *text)
{
    shoal_text_copy_bytes(out, capacity, text, strlen(text));
}

void shoal_text_format(char *out, size_t capacity, const char *format, ...)
{
    char text[SHOAL_ERROR_BYTES_MAX + 1];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    shoal_text_copy(out, capacity, text);
}

void shoal_name_list_add(shoal_name_list *names, const char *name)
{
    if (++names->count <= NAMES_SHOWN_MAX) {
        char *end = names->text + names->length;
        shoal_text_format(end, sizeof names->text - names->length, "%s%s",
                          names->count > 1 ? ", " : "", name);
        names->length += strlen(end);
    }
}

const char *shoal_name_list_format(shoal_name_list *names)
{
    if (names->count > NAMES_SHOWN_MAX) {
        shoal_text_format(names->text + names->length, sizeof names->text - names->length,
                          " and %u more", names->count - NAMES_SHOWN_MAX);
    }
    return names->text;
}
