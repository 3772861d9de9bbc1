/* Times the reduction kernels against memcpy. Throughput counts both the bytes read and the bytes
 * written. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/macros.h"
#include "simd/copy.h"
#include "simd/isa.h"
#include "simd/reduce.h"

constexpr uint32_t INPUTS_MAX = 64;
constexpr int ROUND_COUNT = 3;
constexpr size_t ARENA_BYTES = 256 * SHOAL_MIB;
constexpr size_t ROUND_BYTES = 32 * SHOAL_MIB;
constexpr size_t TINY_REPEATS = 100000;

/* The total size of the inputs and the output, chosen to fit in L1, in L2 and only in RAM. */
static const size_t footprints[] = {24 * SHOAL_KIB, 256 * SHOAL_KIB, ARENA_BYTES};

static char *arena;

/* Returns the time per call of the fastest round, in nanoseconds. */
static double time_kernel_ns(shoal_reduce_kernel *kernel, size_t element_bytes,
                             uint32_t input_count, size_t size_bytes, size_t repeats)
{
    const void *inputs[INPUTS_MAX];
    for (uint32_t i = 0; i < input_count; i++) {
        inputs[i] = arena + i * size_bytes;
    }
    shoal_reduce_args args = {
        .out = arena + input_count * size_bytes,
        .inputs = inputs,
        .input_count = input_count,
        .divisor = input_count,
        .count = size_bytes / element_bytes,
    };
    uint64_t best_ns = UINT64_MAX;
    for (int round = 0; round < ROUND_COUNT; round++) {
        uint64_t start_ns = shoal_now_ns();
        for (size_t i = 0; i < repeats; i++) {
            kernel(&args);
        }
        best_ns = shoal_min(best_ns, shoal_now_ns() - start_ns);
    }
    /* Restores a byte pattern that is a normal number in every type, which a result may not be. */
    memset(args.out, 0x3f, size_bytes);
    return (double)best_ns / (double)repeats;
}

static void print_row(const char *type, const char *op, shoal_reduce_kernel *kernel,
                      size_t element_bytes, uint32_t input_count)
{
    size_t tiny_bytes = shoal_max(8, element_bytes);
    printf("%-10s %-9s %6u %9.1f", type, op, input_count,
           time_kernel_ns(kernel, element_bytes, input_count, tiny_bytes, TINY_REPEATS));
    for (size_t i = 0; i < SHOAL_COUNT_OF(footprints); i++) {
        size_t size_bytes = footprints[i] / (input_count + 1);
        size_bytes -= size_bytes % SHOAL_CACHE_LINE_BYTES;
        size_t repeats = shoal_divide_up(ROUND_BYTES, footprints[i]);
        double call_ns = time_kernel_ns(kernel, element_bytes, input_count, size_bytes, repeats);
        printf(" %9.1f", (double)(size_bytes * (input_count + 1)) / call_ns);
    }
    printf("\n");
}

static void print_kernel(shoal_dtype dtype, shoal_op op, uint32_t input_count)
{
    shoal_reduce_kernel *kernel = shoal_find_reduce_kernel(dtype, op);
    if (kernel != nullptr) {
        print_row(shoal_dtype_name(dtype), shoal_op_name(op), kernel, shoal_dtype_size(dtype),
                  input_count);
    }
}

static void copy_with_memcpy(const shoal_reduce_args *args)
{
    memcpy(args->out, args->inputs[0], args->count);
}

static void copy_streaming(const shoal_reduce_args *args)
{
    shoal_copy_streaming(args->out, args->inputs[0], args->count);
}

int main(void)
{
    arena = aligned_alloc(SHOAL_CACHE_LINE_BYTES, ARENA_BYTES);
    if (arena == nullptr) {
        perror("bench_reduce");
        return EXIT_FAILURE;
    }
    memset(arena, 0x3f, ARENA_BYTES);

    printf("%-20s %6s %9s %9s %9s %9s\n", shoal_isa_get_name(shoal_isa_get_current()), "inputs",
           "8 B, ns", "L1, GB/s", "L2, GB/s", "RAM, GB/s");
    print_row("bytes", "memcpy", copy_with_memcpy, 1, 1);
    print_row("bytes", "streaming", copy_streaming, 1, 1);
    static const uint32_t input_counts[] = {3, 4, 8, 17, INPUTS_MAX};
    for (size_t i = 0; i < SHOAL_COUNT_OF(input_counts); i++) {
        print_kernel(SHOAL_FLOAT32, SHOAL_SUM, input_counts[i]);
    }
    for (shoal_dtype dtype = SHOAL_FLOAT32; dtype <= SHOAL_UINT64; dtype++) {
        for (shoal_op op = SHOAL_SUM; op <= SHOAL_AND; op++) {
            print_kernel(dtype, op, 2);
        }
    }
    free(arena);
    return EXIT_SUCCESS;
}
