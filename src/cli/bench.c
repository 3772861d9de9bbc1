/* `shoal bench`: a job program that times collectives over a range of buffer sizes. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include <jansson.h>

#include "cli/measure.h"
#include "cli/option_parsers.h"

typedef struct bench_settings {
    const char *dtype;
    const char *op;
    uint64_t min_bytes;
    uint64_t max_bytes;
    uint32_t factor;
    uint64_t batch_ms;
    bool out_of_place;
    bool json;
} bench_settings;

typedef struct bench_run {
    bench_settings settings;
    shoal_benchmark_target target;
    uint64_t mismatch_count; /* The total over all rows so far. */
    json_t *rows;            /* With --json, on rank 0. */
} bench_run;

static void print_heading(const shoal_workload_spec *spec, uint32_t size)
{
    printf("# %s over %" PRIu32 " member%s: %s, %s\n", shoal_call_name(spec->kind), size,
           size == 1 ? "" : "s", shoal_dtype_name(spec->dtype), shoal_op_name(spec->op));
    printf("# %12s %12s %12s %12s %12s %8s\n", "bytes", "count", "time (us)", "algbw (GB/s)",
           "busbw (GB/s)", "wrong");
}

static shoal_code report_row(bench_run *run, const shoal_workload_spec *spec,
                             const shoal_measurement *row, shoal_error *error)
{
    size_t count = row->size_bytes / shoal_dtype_size(spec->dtype);
    double algorithm_gbps = (double)row->size_bytes / row->time_us / 1e3;
    double bus_gbps = algorithm_gbps * shoal_workload_get_bus_factor(spec->kind, run->target.size);
    if (!run->settings.json) {
        printf("  %12zu %12zu %12.2f %12.3f %12.3f %8" PRIu64 "\n", row->size_bytes, count,
               row->time_us, algorithm_gbps, bus_gbps, row->mismatch_count);
        fflush(stdout);
        return SHOAL_OK;
    }
    json_t *object =
        json_pack("{s:s, s:s, s:s, s:I, s:I, s:f, s:f, s:f, s:I}", "collective",
                  shoal_call_name(spec->kind), "type", shoal_dtype_name(spec->dtype), "op",
                  shoal_op_name(spec->op), "bytes", (json_int_t)row->size_bytes, "count",
                  (json_int_t)count, "time_us", row->time_us, "algbw_gb_per_s", algorithm_gbps,
                  "busbw_gb_per_s", bus_gbps, "wrong", (json_int_t)row->mismatch_count);
    return json_array_append_new(run->rows, object) == 0 ? SHOAL_OK
                                                         : shoal_fail_memory(error, "the results");
}

static shoal_code time_sizes(bench_run *run, shoal_workload_spec spec, shoal_error *error)
{
    const bench_settings *settings = &run->settings;
    bool is_reporter = run->target.rank == 0;
    if (is_reporter && !settings->json) {
        print_heading(&spec, run->target.size);
    }
    for (spec.size_bytes = settings->min_bytes;; spec.size_bytes *= settings->factor) {
        shoal_measurement row;
        SHOAL_TRY(shoal_measure_workload(&run->target, &spec, settings->batch_ms, &row, error));
        run->mismatch_count += row.mismatch_count;
        if (is_reporter) {
            SHOAL_TRY(report_row(run, &spec, &row, error));
        }
        if (spec.kind == SHOAL_BARRIER ||
            spec.size_bytes > settings->max_bytes / settings->factor) {
            return SHOAL_OK;
        }
    }
}

static shoal_code print_json(const bench_run *run, shoal_error *error)
{
    json_t *document =
        json_pack("{s:I, s:O}", "members", (json_int_t)run->target.size, "results", run->rows);
    if (document == nullptr) {
        return shoal_fail_memory(error, "the results");
    }
    json_dumpf(document, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(document);
    return SHOAL_OK;
}

static shoal_code parse_spec(const bench_settings *settings, const char *collective,
                             shoal_workload_spec *spec, shoal_error *error)
{
    *spec = (shoal_workload_spec){.in_place = !settings->out_of_place};
    return shoal_workload_spec_parse(spec, collective, settings->dtype, settings->op, error);
}

static shoal_code time_collectives(bench_run *run, char **collectives, shoal_error *error)
{
    for (; *collectives != nullptr; collectives++) {
        shoal_workload_spec spec;
        SHOAL_TRY(parse_spec(&run->settings, *collectives, &spec, error));
        if (spec.kind == SHOAL_SEND && run->target.size == 1) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "send needs at least two members");
        }
        SHOAL_TRY(time_sizes(run, spec, error));
    }
    if (run->settings.json && run->target.rank == 0) {
        SHOAL_TRY(print_json(run, error));
    }
    /* The first failure ends the job, so no member may fail before rank 0 has printed the
     * results. */
    fflush(stdout);
    SHOAL_TRY(shoal_barrier(run->target.context, nullptr, error));
    if (run->mismatch_count > 0) {
        return shoal_fail(error, SHOAL_DATA_LOSS, "%" PRIu64 " elements were wrong",
                          run->mismatch_count);
    }
    return SHOAL_OK;
}

static shoal_code check_usage(const bench_settings *settings, char **collectives,
                              shoal_error *error)
{
    if (settings->min_bytes == 0 || settings->min_bytes > settings->max_bytes) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "--min-bytes must be at least 1 and at most --max-bytes");
    }
    if (settings->factor < 2) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "--factor must be at least 2");
    }
    if (settings->batch_ms == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "--batch-time must be at least 1ms");
    }
    for (; *collectives != nullptr; collectives++) {
        shoal_workload_spec spec;
        SHOAL_TRY(parse_spec(settings, *collectives, &spec, error));
    }
    return SHOAL_OK;
}

static int run_bench(const shoal_command *command, char **arguments)
{
    bench_run run = {.settings = {.dtype = "float32",
                                  .op = "sum",
                                  .min_bytes = 8,
                                  .max_bytes = 128 * SHOAL_MIB,
                                  .factor = 4,
                                  .batch_ms = 10}};
    char *default_collectives[] = {"allreduce", nullptr};
    char **collectives = shoal_command_parse(command, arguments, &run.settings) > 0
                             ? arguments
                             : default_collectives;
    shoal_error error;
    if (check_usage(&run.settings, collectives, &error) != SHOAL_OK) {
        return shoal_command_report_usage_error(command, "%s", error.message);
    }
    shoal_group *group = nullptr;
    if (shoal_group_open(nullptr, &group, &error) != SHOAL_OK) {
        return shoal_command_report_error(&error);
    }
    run.target = shoal_benchmark_target_from_group(group);
    run.rows = json_array(); /* Allocation failure is detected when a row is appended. */
    shoal_code code = time_collectives(&run, collectives, &error);
    json_decref(run.rows);
    shoal_group_close(group);
    return code == SHOAL_OK ? 0 : shoal_command_report_error(&error);
}

#define FIELD(name) offsetof(bench_settings, name)

static const shoal_option options[] = {
    {"--min-bytes", "SIZE", shoal_option_parse_size, FIELD(min_bytes),
     "The first size. Default: 8.", "-b"},
    {"--max-bytes", "SIZE", shoal_option_parse_size, FIELD(max_bytes),
     "The largest size. Default: 128M.", "-e"},
    {"--factor", "N", shoal_option_parse_count, FIELD(factor),
     "The ratio between consecutive sizes. Default: 4.", "-f"},
    {"--type", "TYPE", shoal_option_parse_string, FIELD(dtype),
     "The elements' type, such as bfloat16 or int64. Default: float32.", "-d"},
    {"--op", "sum|avg|product|min|max|and|or|xor", shoal_option_parse_string, FIELD(op),
     "How to reduce. Default: sum.", "-o"},
    {"--out-of-place", nullptr, shoal_option_parse_flag, FIELD(out_of_place),
     "Give allreduce and reduce a separate buffer for the result.", nullptr},
    {"--batch-time", "DURATION", shoal_option_parse_duration, FIELD(batch_ms),
     "The minimum duration of each of the seven timed batches per size. Default: 10ms.", nullptr},
    {"--json", nullptr, shoal_option_parse_flag, FIELD(json), "Print one line of JSON.", nullptr},
    {},
};

const shoal_command shoal_bench_command = {
    .name = "bench",
    .operands = "[COLLECTIVE...]",
    .operands_max = SIZE_MAX,
    .summary = "Measure the collectives, as a job's program",
    .description =
        "Checks and times collectives by size: allreduce (the default), broadcast, reduce, "
        "allgather, reduce-scatter, gather, scatter, all-to-all, barrier, or send (a round trip). "
        "A size is that of the larger buffer. The time is the median over batches of the slowest "
        "member's mean. algbw is size over time, and busbw scales that to what the busiest link "
        "must carry, as nccl-tests does. A wrong result makes it fail.",
    .options = options,
    .examples =
        (const shoal_example[]){{"Allreduce over four members", "shoal run -n 4 -- shoal bench"},
                                {"Large bfloat16 buffers, for a script",
                                 "shoal run -n 4 -- shoal bench allgather reduce-scatter "
                                 "--type bfloat16 -b 1M --json"},
                                {}},
    .run = run_bench,
};
