/* Common macros and size arithmetic. */
#ifndef SHOAL_BASE_MACROS_H
#define SHOAL_BASE_MACROS_H

#include <stddef.h>

#define SHOAL_KIB ((size_t)1 << 10)
#define SHOAL_MIB ((size_t)1 << 20)
#define SHOAL_GIB ((size_t)1 << 30)
#define SHOAL_CACHE_LINE_BYTES 64

#define SHOAL_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define SHOAL_CONTAINER_OF(pointer, type, field) \
    ((type *)(void *)((char *)(pointer) - offsetof(type, field)))

#define SHOAL_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define SHOAL_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define SHOAL_PRINTF(format_index, first_index) \
    __attribute__((format(printf, format_index, first_index)))

static inline size_t shoal_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t shoal_max(size_t a, size_t b)
{
    return a > b ? a : b;
}

/* Returns `a - b`, or 0 if `b` is greater. */
static inline size_t shoal_saturating_subtract(size_t a, size_t b)
{
    return a - shoal_min(a, b);
}

static inline size_t shoal_divide_up(size_t value, size_t divisor)
{
    return value / divisor + (value % divisor != 0);
}

static inline size_t shoal_round_up(size_t value, size_t multiple)
{
    return shoal_divide_up(value, multiple) * multiple;
}

#endif
