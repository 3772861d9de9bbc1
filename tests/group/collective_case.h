/* One call of any kind, with inputs derived from a seed and the member id. Its buffers are checked
 * against a reference computation over the contributors that the outcome reports. */
#ifndef SHOAL_TESTS_GROUP_COLLECTIVE_CASE_H
#define SHOAL_TESTS_GROUP_COLLECTIVE_CASE_H

#include <shoal/group.h>

#define CASE_MEMBERS_MAX 64

typedef struct case_spec {
    shoal_call_kind kind;
    shoal_dtype dtype;
    shoal_op op; /* SHOAL_CUSTOM adds records of three uint32, whatever the dtype. */
    size_t count;
    uint32_t root;
    uint64_t tag;
    uint32_t seed;
    uint32_t misalignment; /* Of both buffers, in bytes. */
    bool in_place;
    bool unequal;     /* Block sizes range from 0 to 1.5 * `count`. */
    bool is_inexact;  /* Sums are rounded, so the result gets a digest and no check. */
    bool lacks_state; /* sync: this member does not have the state. */
} case_spec;

typedef struct case_buffer {
    uint8_t *allocation;
    uint8_t *data;
    size_t count;
} case_buffer;

typedef struct collective_case {
    case_spec spec;
    shoal_group_call call;
    size_t element_bytes;
    /* The view at the time of the call. */
    uint32_t rank;
    uint32_t size;
    uint32_t members[CASE_MEMBERS_MAX];
    case_buffer in;
    case_buffer out;
    size_t in_counts[CASE_MEMBERS_MAX];
    size_t out_counts[CASE_MEMBERS_MAX];
    shoal_state states[3];
    uint64_t digest; /* Of the result; set by collective_case_check. */
} collective_case;

/* Allocates the buffers and builds the call for the group's current view. */
collective_case *collective_case_new(const case_spec *spec, const shoal_group *group);
void collective_case_free(collective_case *self);

/* Runs the call through its named function, or else through shoal_group_run. */
shoal_code collective_case_run(collective_case *self, shoal_group *group, shoal_outcome *outcome,
                               shoal_error *error);

/* Checks the buffers after the call returned `code`. Returns a description of the violation, or
 * nullptr. Frees `outcome->bytes`. */
const char *collective_case_check(collective_case *self, shoal_code code,
                                  const shoal_outcome *outcome);

#endif
