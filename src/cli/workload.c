/* Each member's input repeats a short, rank-dependent pattern of zeros and ones. The result is then
 * bit-identical for any reduction order, and verifying it takes one pass. */
#include "cli/workload.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "simd/reduce.h"

/* The pattern's length in elements. It is prime, so that it does not align with any chunk size. */
constexpr size_t PATTERN_COUNT = 251;

typedef struct pattern {
    uint8_t bytes[PATTERN_COUNT * sizeof(double[2])];
} pattern;

typedef struct collective_traits {
    bool is_supported;
    bool reduces;
    bool in_has_blocks; /* The buffer has one block per member. */
    bool out_has_blocks;
    bool only_root_receives;
} collective_traits;

static const collective_traits traits_by_kind[] = {
    [SHOAL_BARRIER] = {.is_supported = true},
    [SHOAL_ALLREDUCE] = {.is_supported = true, .reduces = true},
    [SHOAL_REDUCE] = {.is_supported = true, .reduces = true, .only_root_receives = true},
    [SHOAL_BROADCAST] = {.is_supported = true},
    [SHOAL_ALLGATHER] = {.is_supported = true, .out_has_blocks = true},
    [SHOAL_REDUCE_SCATTER] = {.is_supported = true, .reduces = true, .in_has_blocks = true},
    [SHOAL_GATHER] = {.is_supported = true, .out_has_blocks = true, .only_root_receives = true},
    [SHOAL_SCATTER] = {.is_supported = true, .in_has_blocks = true},
    [SHOAL_ALLTOALL] = {.is_supported = true, .in_has_blocks = true, .out_has_blocks = true},
    [SHOAL_SEND] = {.is_supported = true},
};

shoal_code shoal_workload_spec_parse(shoal_workload_spec *spec, const char *kind, const char *dtype,
                                     const char *op, shoal_error *error)
{
    for (spec->kind = 0; strcasecmp(kind, shoal_call_name(spec->kind)) != 0; spec->kind++) {
        if (spec->kind == SHOAL_RECEIVE) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "unknown collective \"%s\"", kind);
        }
    }
    if (spec->kind >= SHOAL_COUNT_OF(traits_by_kind) || !traits_by_kind[spec->kind].is_supported) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s cannot be timed", kind);
    }
    for (spec->dtype = SHOAL_FLOAT32; strcasecmp(dtype, shoal_dtype_name(spec->dtype)) != 0 ||
                                      shoal_dtype_size(spec->dtype) == 0;
         spec->dtype++) {
        if (spec->dtype == SHOAL_UINT64) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "unknown or variable-size type \"%s\"",
                              dtype);
        }
    }
    for (spec->op = SHOAL_SUM; strcasecmp(op, shoal_op_name(spec->op)) != 0; spec->op++) {
        if (spec->op == SHOAL_XOR) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "unknown op \"%s\"", op);
        }
    }
    if (traits_by_kind[spec->kind].reduces &&
        shoal_find_reduce_kernel(spec->dtype, spec->op) == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "type %s does not support op %s", dtype,
                          op);
    }
    return SHOAL_OK;
}

static uint64_t encode_one(shoal_dtype dtype)
{
    switch (dtype) {
    case SHOAL_FLOAT16:
        return 0x3c00;
    case SHOAL_BFLOAT16:
        return 0x3f80;
    case SHOAL_FLOAT32:
    case SHOAL_COMPLEX64:
        return 0x3f800000;
    case SHOAL_FLOAT64:
    case SHOAL_COMPLEX128:
        return 0x3ff0000000000000;
    default:
        return 1;
    }
}

static void make_input_pattern(pattern *out, shoal_dtype dtype, uint32_t rank)
{
    size_t element_bytes = shoal_dtype_size(dtype);
    uint64_t one = encode_one(dtype);
    unsigned seed = rank;
    *out = (pattern){};
    for (size_t i = 0; i < PATTERN_COUNT; i++) {
        if (rand_r(&seed) > RAND_MAX / 2) {
            memcpy(out->bytes + i * element_bytes, &one, shoal_min(element_bytes, sizeof one));
        }
    }
}

static shoal_code make_reduced_pattern(pattern *out, const shoal_workload *workload,
                                       shoal_error *error)
{
    pattern *patterns = calloc(workload->size, sizeof *patterns);
    const void **inputs = calloc(workload->size, sizeof *inputs);
    bool allocated = patterns != nullptr && inputs != nullptr;
    if (allocated) {
        for (uint32_t rank = 0; rank < workload->size; rank++) {
            make_input_pattern(&patterns[rank], workload->call.dtype, rank);
            inputs[rank] = &patterns[rank];
        }
        shoal_find_reduce_kernel(workload->call.dtype, workload->call.op)(&(shoal_reduce_args){
            .out = out,
            .inputs = inputs,
            .input_count = workload->size,
            .divisor = workload->size,
            .count = PATTERN_COUNT,
        });
    }
    free(inputs);
    free(patterns);
    return allocated ? SHOAL_OK : shoal_fail_memory(error, "the expected result");
}

static void fill_input(shoal_workload *workload)
{
    pattern input;
    make_input_pattern(&input, workload->call.dtype, workload->rank);
    size_t period_bytes = PATTERN_COUNT * shoal_dtype_size(workload->call.dtype);
    for (size_t offset = 0; offset < workload->in_bytes; offset += period_bytes) {
        memcpy(workload->in + offset, input.bytes,
               shoal_min(period_bytes, workload->in_bytes - offset));
    }
}

shoal_code shoal_workload_init(shoal_workload *workload, const shoal_workload_spec *spec,
                               uint32_t rank, uint32_t size, shoal_error *error)
{
    collective_traits traits = traits_by_kind[spec->kind];
    size_t element_bytes = shoal_dtype_size(spec->dtype);
    size_t in_blocks = traits.in_has_blocks ? size : 1;
    size_t out_blocks = traits.out_has_blocks ? size : 1;
    size_t count =
        shoal_max(spec->size_bytes / element_bytes / shoal_max(in_blocks, out_blocks), 1);
    size_t block_bytes = spec->kind == SHOAL_BARRIER ? 0 : count * element_bytes;
    bool in_place =
        spec->kind == SHOAL_BROADCAST ||
        (spec->in_place && (spec->kind == SHOAL_ALLREDUCE || spec->kind == SHOAL_REDUCE));

    *workload = (shoal_workload){
        .rank = rank,
        .size = size,
        .size_bytes = shoal_max(in_blocks, out_blocks) * block_bytes,
        .in_bytes = in_blocks * block_bytes,
        .out_bytes = out_blocks * block_bytes,
    };
    workload->in = malloc(shoal_max(workload->in_bytes, 1));
    workload->out = in_place ? workload->in : calloc(shoal_max(workload->out_bytes, 1), 1);
    if (workload->in == nullptr || workload->out == nullptr) {
        shoal_workload_destroy(workload);
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED, "no memory for buffers of %zu bytes",
                          spec->size_bytes);
    }
    workload->call = (shoal_group_call){
        .kind = spec->kind,
        .dtype = spec->dtype,
        .op = spec->op,
        .in = workload->in,
        .out = workload->out,
        .count = block_bytes / element_bytes,
    };
    fill_input(workload);
    return SHOAL_OK;
}

void shoal_workload_destroy(shoal_workload *workload)
{
    if (workload->out != workload->in) {
        free(workload->out);
    }
    free(workload->in);
}

/* Counts the elements in `block` of the result that differ from the repeated pattern `expected`,
 * starting at its element `first`. */
static uint64_t count_mismatches(const shoal_workload *workload, uint32_t block,
                                 const pattern *expected, size_t first)
{
    size_t element_bytes = shoal_dtype_size(workload->call.dtype);
    size_t count = workload->call.count;
    uint64_t mismatch_count = 0;
    for (size_t done = 0; done < count;) {
        size_t phase = (first + done) % PATTERN_COUNT;
        size_t run_length = shoal_min(PATTERN_COUNT - phase, count - done);
        const uint8_t *actual = workload->out + (block * count + done) * element_bytes;
        const uint8_t *reference = expected->bytes + phase * element_bytes;
        if (memcmp(actual, reference, run_length * element_bytes) != 0) {
            for (size_t offset = 0; offset < run_length * element_bytes; offset += element_bytes) {
                mismatch_count += memcmp(actual + offset, reference + offset, element_bytes) != 0;
            }
        }
        done += run_length;
    }
    return mismatch_count;
}

shoal_code shoal_workload_check(const shoal_workload *workload, uint64_t *mismatch_count,
                                shoal_error *error)
{
    const shoal_group_call *call = &workload->call;
    collective_traits traits = traits_by_kind[call->kind];
    uint32_t peer = workload->rank ^ 1;
    *mismatch_count = 0;
    if ((traits.only_root_receives && workload->rank != 0) ||
        (call->kind == SHOAL_SEND && peer >= workload->size)) {
        return SHOAL_OK;
    }
    size_t first = traits.in_has_blocks ? workload->rank * call->count : 0;
    for (uint32_t block = 0; block < (traits.out_has_blocks ? workload->size : 1); block++) {
        pattern expected;
        if (traits.reduces) {
            SHOAL_TRY(make_reduced_pattern(&expected, workload, error));
        } else {
            make_input_pattern(&expected, call->dtype, call->kind == SHOAL_SEND ? peer : block);
        }
        *mismatch_count += count_mismatches(workload, block, &expected, first);
    }
    return SHOAL_OK;
}

double shoal_workload_get_bus_factor(shoal_call_kind kind, uint32_t size)
{
    double remote_fraction = (double)(size - 1) / size;
    if (kind == SHOAL_ALLREDUCE) {
        return 2 * remote_fraction;
    }
    if (kind == SHOAL_SEND) {
        return 2;
    }
    return traits_by_kind[kind].in_has_blocks || traits_by_kind[kind].out_has_blocks
               ? remote_fraction
               : 1;
}
