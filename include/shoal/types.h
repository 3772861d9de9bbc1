/* Element types and reduction operations. */
#ifndef SHOAL_TYPES_H
#define SHOAL_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <shoal/error.h>

/* The numbers are those of TensorFlow's DataType. */
typedef enum shoal_dtype {
    SHOAL_FLOAT32 = 1,
    SHOAL_FLOAT64 = 2,
    SHOAL_INT32 = 3,
    SHOAL_UINT8 = 4,
    SHOAL_INT16 = 5,
    SHOAL_INT8 = 6,
    SHOAL_STRING = 7, /* Servers and clients only. */
    SHOAL_COMPLEX64 = 8,
    SHOAL_INT64 = 9,
    SHOAL_BOOL = 10, /* One byte. */
    SHOAL_BFLOAT16 = 14,
    SHOAL_UINT16 = 17,
    SHOAL_COMPLEX128 = 18,
    SHOAL_FLOAT16 = 19,
    SHOAL_RESOURCE = 20, /* Servers and clients only. */
    SHOAL_UINT32 = 22,
    SHOAL_UINT64 = 23,
} shoal_dtype;

/* 16-bit floats accumulate in float32 and are rounded once. Integers wrap. */
typedef enum shoal_op {
    SHOAL_SUM,     /* Numbers. */
    SHOAL_AVG,     /* Numbers. Integers are summed in 64 bits and rounded toward zero. */
    SHOAL_PRODUCT, /* Real numbers. */
    SHOAL_MIN,     /* Real numbers and bool. NaN propagates. */
    SHOAL_MAX,     /* As SHOAL_MIN. */
    SHOAL_AND,     /* Integers (bitwise) and bool. */
    SHOAL_OR,      /* As SHOAL_AND. */
    SHOAL_XOR,     /* As SHOAL_AND. */
    SHOAL_CUSTOM,  /* The caller's function: see shoal_reducer. */
} shoal_op;

/* Bytes per element, or 0 for a type that has no fixed size or does not exist. */
SHOAL_API size_t shoal_dtype_size(shoal_dtype dtype);

/* "float32", "sum", ...; "unknown" for an invalid value. */
SHOAL_API const char *shoal_dtype_name(shoal_dtype dtype);
SHOAL_API const char *shoal_op_name(shoal_op op);

/* Lets a program or a language runtime interrupt a blocking call. `check` is called on the blocked
 * thread about every 50 ms; if it returns true, the call fails with SHOAL_CANCELLED. */
typedef struct shoal_interrupt {
    bool (*check)(void *context);
    void *context;
} shoal_interrupt;

#endif
