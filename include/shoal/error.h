/* Codes and errors. */
#ifndef SHOAL_ERROR_H
#define SHOAL_ERROR_H

#ifdef __cplusplus
#define SHOAL_API extern "C" __attribute__((visibility("default")))
#else
#define SHOAL_API __attribute__((visibility("default")))
#endif

/* gRPC's codes, with gRPC's numbers. */
typedef enum shoal_code {
    SHOAL_OK = 0,
    SHOAL_CANCELLED = 1,
    SHOAL_UNKNOWN = 2,
    SHOAL_INVALID_ARGUMENT = 3,
    SHOAL_DEADLINE_EXCEEDED = 4,
    SHOAL_NOT_FOUND = 5,
    SHOAL_ALREADY_EXISTS = 6,
    SHOAL_PERMISSION_DENIED = 7,
    SHOAL_RESOURCE_EXHAUSTED = 8,
    SHOAL_FAILED_PRECONDITION = 9,
    SHOAL_ABORTED = 10,
    SHOAL_OUT_OF_RANGE = 11,
    SHOAL_UNIMPLEMENTED = 12,
    SHOAL_INTERNAL = 13,
    SHOAL_UNAVAILABLE = 14,
    SHOAL_DATA_LOSS = 15,
    SHOAL_UNAUTHENTICATED = 16,
} shoal_code;

/* The maximum length of a message, excluding the NUL. A longer one ends in "[truncated]". */
#define SHOAL_ERROR_BYTES_MAX 3072

/* Written only by a call that fails. */
typedef struct shoal_error {
    shoal_code code;
    char message[SHOAL_ERROR_BYTES_MAX + 1];
} shoal_error;

/* "OK", "ABORTED", ... */
SHOAL_API const char *shoal_code_name(shoal_code code);

/* The library's version, such as "0.1.0". */
SHOAL_API const char *shoal_version(void);

#endif
