/* A benchmark workload: one collective call, its buffers, and verification of its result. */
#ifndef SHOAL_CLI_WORKLOAD_H
#define SHOAL_CLI_WORKLOAD_H

#include <shoal/group.h>

/* The root is rank 0. SHOAL_SEND denotes a round trip between ranks 2k and 2k + 1. */
typedef struct shoal_workload_spec {
    shoal_call_kind kind;
    shoal_dtype dtype;
    shoal_op op;
    size_t size_bytes; /* Of the larger buffer. Rounded down to whole, non-empty blocks. */
    bool in_place;     /* For allreduce and reduce. Broadcast is always in place. */
} shoal_workload_spec;

typedef struct shoal_workload {
    shoal_group_call call;
    uint32_t rank;
    uint32_t size;
    size_t size_bytes; /* Of the larger buffer. */
    size_t in_bytes;
    size_t out_bytes;
    uint8_t *in;
    uint8_t *out; /* May equal `in`. */
} shoal_workload;

/* Sets `kind`, `dtype` and `op` in `spec` from their names. */
[[nodiscard]] shoal_code shoal_workload_spec_parse(shoal_workload_spec *spec, const char *kind,
                                                   const char *dtype, const char *op,
                                                   shoal_error *error);

/* Allocates and fills the buffers of the member at `rank` of `size`. */
[[nodiscard]] shoal_code shoal_workload_init(shoal_workload *workload,
                                             const shoal_workload_spec *spec, uint32_t rank,
                                             uint32_t size, shoal_error *error);
void shoal_workload_destroy(shoal_workload *workload);

/* Counts the incorrect result elements. Valid after exactly one call. */
[[nodiscard]] shoal_code shoal_workload_check(const shoal_workload *workload,
                                              uint64_t *mismatch_count, shoal_error *error);

/* Returns the ratio of bus bandwidth to algorithm bandwidth: the bytes that the busiest link
 * carries, divided by `size_bytes`. */
double shoal_workload_get_bus_factor(shoal_call_kind kind, uint32_t size);

#endif
