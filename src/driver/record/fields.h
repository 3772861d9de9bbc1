/* The fields of the job's state that the driver's record holds, and their encoding.
 *
 * To store another field, add a line to its struct's table in fields.c. A number identifies a field
 * in every later release, so it is never reused. A field that a record lacks is zero, and a number
 * that a table lacks is ignored. */
#ifndef SHOAL_DRIVER_RECORD_FIELDS_H
#define SHOAL_DRIVER_RECORD_FIELDS_H

#include <stddef.h>
#include <stdint.h>

typedef enum shoal_record_field_kind {
    SHOAL_RECORD_FIELD_BOOLEAN,
    SHOAL_RECORD_FIELD_INTEGER, /* Or an enumeration. */
    SHOAL_RECORD_FIELD_TEXT,    /* An array of char that holds a string. */
} shoal_record_field_kind;

typedef struct shoal_record_field {
    uint8_t number; /* 0 ends a table. Numbers ascend. */
    shoal_record_field_kind kind;
    size_t offset;
    size_t size_bytes;
} shoal_record_field;

extern const shoal_record_field shoal_job_fields[];        /* Of shoal_job. */
extern const shoal_record_field shoal_membership_fields[]; /* Of shoal_membership. */
extern const shoal_record_field shoal_role_fields[];       /* Of shoal_role. */
extern const shoal_record_field shoal_task_fields[];       /* Of shoal_task. */
extern const shoal_record_field shoal_agent_fields[];      /* Of shoal_agent_record. */
extern const shoal_record_field shoal_slot_fields[];       /* Of shoal_agent_slot. */
extern const shoal_record_field shoal_member_fields[];     /* Of shoal_member_record. */

/* Returns an upper bound on the size that shoal_record_fields_write produces for `table`. */
size_t shoal_record_fields_get_bytes_max(const shoal_record_field *table);

/* Writes each nonzero field of `object` as its number, its length as a varint, and its bytes.
 * Integers are little-endian. Returns the end of the written bytes. */
uint8_t *shoal_record_fields_write(const shoal_record_field *table, const void *object,
                                   uint8_t *out);

/* Sets every field of `table` in `object`. Returns false if `data` is malformed. */
[[nodiscard]] bool shoal_record_fields_read(const shoal_record_field *table, const uint8_t *data,
                                            size_t size_bytes, void *object);

#endif
