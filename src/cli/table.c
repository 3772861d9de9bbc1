#include "cli/table.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "launch/logs/console.h"

constexpr size_t COLUMN_GAP = 2;

void shoal_print_state(const char *state)
{
    enum {
        RED = 31,
        GREEN,
        YELLOW,
        CYAN = 36
    };
    static const struct {
        const char *state;
        int color;
    } colors[] = {
        {"running", CYAN},   {"succeeded", GREEN}, {"completed", GREEN},
        {"failed", RED},     {"lost", RED},        {"unreachable", RED},
        {"driverless", RED}, {"pending", YELLOW},  {"stopping", YELLOW},
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(colors); i++) {
        if (strcmp(state, colors[i].state) == 0 && shoal_is_color_enabled(STDOUT_FILENO)) {
            printf("\033[%dm%s\033[0m", colors[i].color, state);
            return;
        }
    }
    fputs(state, stdout);
}

/* Returns the number of UTF-8 code points in `text`. */
static size_t count_characters(const char *text)
{
    size_t count = 0;
    for (; *text != '\0'; text++) {
        count += ((unsigned char)*text & 0xC0) != 0x80;
    }
    return count;
}

shoal_code shoal_table_print(const shoal_string_list *cells, size_t column_count,
                             size_t state_column, shoal_error *error)
{
    SHOAL_TRY(shoal_string_list_check(cells, error));
    size_t widths[SHOAL_TABLE_COLUMNS_MAX] = {};
    for (size_t i = column_count; i < cells->count; i++) {
        widths[i % column_count] =
            shoal_max(widths[i % column_count], count_characters(cells->items[i]));
    }

    size_t padding = 0;
    for (size_t i = 0; i < cells->count; i++) {
        size_t column = i % column_count;
        if (widths[column] > 0) {
            const char *text = cells->items[i][0] != '\0' ? cells->items[i] : "-";
            printf("%*s", (int)padding, "");
            if (column == state_column) {
                shoal_print_state(text);
            } else {
                fputs(text, stdout);
            }
            padding = shoal_max(widths[column], strlen(cells->items[column])) -
                      count_characters(text) + COLUMN_GAP;
        }
        if (column == column_count - 1) {
            putchar('\n');
            padding = 0;
        }
    }
    return SHOAL_OK;
}

const char *shoal_format_size(double size_bytes, char text[SHOAL_QUANTITY_TEXT_BYTES])
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    size_t unit = 0;
    for (; size_bytes >= 1024 && unit + 1 < SHOAL_COUNT_OF(units); unit++) {
        size_bytes /= 1024;
    }
    snprintf(text, SHOAL_QUANTITY_TEXT_BYTES, "%.*f %s", unit > 0, size_bytes, units[unit]);
    return text;
}

const char *shoal_format_duration(double duration_ms, char text[SHOAL_QUANTITY_TEXT_BYTES])
{
    enum {
        MINUTE = 60,
        HOUR = 60 * MINUTE,
        DAY = 24 * HOUR
    };
    double exact = duration_ms > 0 ? duration_ms / 1e3 : 0;
    unsigned seconds = (unsigned)exact;
    const size_t size = SHOAL_QUANTITY_TEXT_BYTES;
    if (seconds < MINUTE) {
        snprintf(text, size, "%.1fs", exact);
    } else if (seconds < HOUR) {
        snprintf(text, size, "%um %us", seconds / MINUTE, seconds % MINUTE);
    } else if (seconds < DAY) {
        snprintf(text, size, "%uh %um", seconds / HOUR, seconds % HOUR / MINUTE);
    } else {
        snprintf(text, size, "%ud %uh", seconds / DAY, seconds % DAY / HOUR);
    }
    return text;
}
