/* The C baseline for BenchmarkCases.java: `baseline group|TARGET COUNT...`.
 * Prints "CASE COUNT SECONDS" for each case. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <shoal/shoal.h>

static constexpr int BATCH_COUNT = 5;

typedef struct benchmark_case {
    shoal_group *group;
    shoal_client *client;
    shoal_remote_variable *variable;
    float *data;
    float *copy_buffer;
    int64_t count;
} benchmark_case;

static shoal_error error;

static void exit_on_error(shoal_code code)
{
    if (code != SHOAL_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static double get_time_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static shoal_array get_array(const benchmark_case *self)
{
    return (shoal_array){SHOAL_FLOAT32, 1, &self->count, self->data, self->count * sizeof(float)};
}

static void run_allreduce(const benchmark_case *self)
{
    exit_on_error(shoal_allreduce(self->group, self->data, self->data, self->count, SHOAL_FLOAT32,
                                  SHOAL_AVG, nullptr, &error));
}

static void copy_twice(const benchmark_case *self)
{
    memcpy(self->copy_buffer, self->data, self->count * sizeof(float));
    __asm__ volatile("" ::: "memory");
    memcpy(self->data, self->copy_buffer, self->count * sizeof(float));
}

static void read_variable(const benchmark_case *self)
{
    exit_on_error(
        shoal_client_read_into(self->variable, self->data, self->count * sizeof(float), &error));
}

static void add_to_variable(const benchmark_case *self)
{
    shoal_array delta = get_array(self);
    exit_on_error(shoal_client_add(self->variable, &delta, &error));
}

/* Ends a batch: with a barrier in a group, or by flushing a client's queued updates. */
static void await_completion(const benchmark_case *self)
{
    exit_on_error(self->group != nullptr ? shoal_barrier(self->group, nullptr, &error)
                                         : shoal_client_flush(self->client, &error));
}

static void measure_case(const char *name, void (*call)(const benchmark_case *),
                         const benchmark_case *self)
{
    int64_t repeat_count = 1 + (self->group != nullptr ? 20000000 / (self->count + 2000)
                                                       : 10000000 / (self->count + 20000));
    double best_s = 1e9;
    for (int batch = 0; batch < BATCH_COUNT; batch++) {
        double start_s = get_time_s();
        for (int64_t i = 0; i < repeat_count; i++) {
            call(self);
        }
        await_completion(self);
        double per_call_s = (get_time_s() - start_s) / (double)repeat_count;
        best_s = per_call_s < best_s ? per_call_s : best_s;
    }
    if (self->group == nullptr || shoal_group_rank(self->group) == 0) {
        printf("c-%s %lld %g\n", name, (long long)self->count, best_s);
    }
}

static float *allocate_ones(int64_t count)
{
    float *floats = malloc(count * sizeof *floats);
    if (floats == nullptr) {
        exit(1);
    }
    for (int64_t i = 0; i < count; i++) {
        floats[i] = 1;
    }
    return floats;
}

int main(int argc, char **argv)
{
    benchmark_case self = {};
    if (argc < 2) {
        return 2;
    }
    exit_on_error(strcmp(argv[1], "group") == 0
                      ? shoal_group_open(nullptr, &self.group, &error)
                      : shoal_client_open(argv[1], nullptr, &self.client, &error));
    for (int i = 2; i < argc; i++) {
        self.count = strtoll(argv[i], nullptr, 10);
        self.data = allocate_ones(self.count);
        self.copy_buffer = allocate_ones(self.count);
        if (self.group != nullptr) {
            measure_case("allreduce", run_allreduce, &self);
            measure_case("copies", copy_twice, &self);
        } else {
            shoal_array initial = get_array(&self);
            exit_on_error(
                shoal_client_variable(self.client, argv[i], &initial, &self.variable, &error));
            measure_case("read", read_variable, &self);
            measure_case("add", add_to_variable, &self);
        }
        free(self.data);
        free(self.copy_buffer);
    }
    if (self.group != nullptr) {
        shoal_group_close(self.group);
    }
    exit_on_error(shoal_client_close(self.client, &error));
    return 0;
}
