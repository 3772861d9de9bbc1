#include "scenarios.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <shoal/shoal.h>

#include "alloc_fault.h"
#include "base/macros.h"

static constexpr uint32_t MEMBERS_MAX = 3;
static constexpr size_t LARGE_COUNT =
    40000; /* Large enough for mmap and for the large-message schedules. */

static thread_local shoal_error error;

[[noreturn]] void abort_test(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: expected %s; the last error was \"%s\"\n", file, line, condition,
            error.message);
    abort();
}

/* Returns whether `code` is SHOAL_OK. Otherwise checks that `error` has a complete message. */
static bool check_code(shoal_code code)
{
    if (code != SHOAL_OK) {
        size_t length = strlen(error.message);
        EXPECT(error.code == code && length > 0 && error.message[length - 1] != ' ');
        if (getenv("SHOW_ERRORS") != nullptr) {
            fprintf(stderr, "%s: %s\n", shoal_code_name(code), error.message);
        }
    }
    return code == SHOAL_OK;
}

#define TRY(call)                \
    do {                         \
        error.code = SHOAL_OK;   \
        if (!check_code(call)) { \
            return false;        \
        }                        \
    } while (0)

static void fill_floats(float *values, size_t count, float value)
{
    for (size_t i = 0; i < count; i++) {
        values[i] = value;
    }
}

static bool all_equal(const float *values, size_t count, float value)
{
    return values[0] == value && memcmp(values, values + 1, (count - 1) * sizeof value) == 0;
}

/* ---- Groups ---- */

typedef struct member {
    shoal_driver *driver;
    shoal_group_options options;
    bool (*body)(shoal_group *group);
    pthread_t thread;
    bool succeeded;
} member;

static bool sum_ones(shoal_group *group, size_t count, bool queued)
{
    float values[LARGE_COUNT];
    fill_floats(values, count, 1);
    shoal_group_call call = {.kind = SHOAL_ALLREDUCE,
                             .dtype = SHOAL_FLOAT32,
                             .in = values,
                             .out = values,
                             .count = count};
    shoal_outcome outcome;
    if (queued) {
        shoal_request *request;
        TRY(shoal_group_start(group, &call, &request, &error));
        TRY(shoal_request_wait(request, &outcome, &error));
    } else {
        TRY(shoal_group_run(group, &call, &outcome, &error));
    }
    EXPECT(all_equal(values, count, (float)outcome.size));
    return true;
}

static bool run_training_step(shoal_group *group)
{
    uint32_t state = shoal_group_member(group);
    TRY(shoal_sync(group, &(shoal_state){&state, sizeof state}, 1, nullptr, &error));
    return sum_ones(group, 3, false) && sum_ones(group, LARGE_COUNT, true);
}

/* The member with the highest id aborts, so the others must recover. */
static bool train_with_member_loss(shoal_group *group)
{
    if (!run_training_step(group)) {
        return false;
    }
    if (shoal_group_member(group) == MEMBERS_MAX - 1) {
        shoal_group_abort(group);
        return true;
    }
    return sum_ones(group, LARGE_COUNT, false) && run_training_step(group);
}

static bool exchange_in_pair(shoal_group *pair)
{
    uint32_t rank = shoal_group_rank(pair);
    uint32_t ranks[2] = {rank, rank};
    TRY(shoal_alltoall(pair, ranks, ranks, 1, SHOAL_UINT32, nullptr, &error));
    EXPECT(ranks[0] == 0 && ranks[1] == 1);

    char text[] = "word";
    void *bytes = rank == 0 ? text : nullptr;
    size_t size_bytes = rank == 0 ? sizeof text : 0;
    TRY(shoal_broadcast_bytes(pair, &bytes, &size_bytes, 0, nullptr, &error));
    EXPECT(size_bytes == sizeof text && strcmp(bytes, text) == 0);
    if (rank != 0) {
        free(bytes);
    }

    uint32_t payload = rank;
    TRY(shoal_send(pair, &payload, sizeof payload, 1 - rank, 7, &error));
    TRY(shoal_receive(pair, &payload, sizeof payload, 1 - rank, 7, nullptr, &error));
    EXPECT(payload == 1 - rank);
    TRY(shoal_barrier(pair, nullptr, &error));
    return true;
}

static bool train_and_exchange(shoal_group *group)
{
    shoal_group *pair;
    if (!run_training_step(group)) {
        return false;
    }
    TRY(shoal_group_subgroup(group, (uint32_t[]){1, 0}, 2, &pair, &error));
    bool succeeded = exchange_in_pair(pair);
    shoal_group_close(pair);
    return succeeded;
}

static void *run_member(void *argument)
{
    member *self = argument;
    shoal_group *group;
    if (!check_code(shoal_group_open(&self->options, &group, &error))) {
        shoal_driver_abort(self->driver); /* Otherwise the other members wait for this one. */
        return nullptr;
    }
    self->succeeded = self->body(group);
    shoal_group_close(group);
    return nullptr;
}

static bool run_job(shoal_driver_options job, const char *transport, bool (*body)(shoal_group *))
{
    shoal_driver *driver;
    TRY(shoal_driver_open(&job, &driver, &error));

    member members[MEMBERS_MAX];
    for (uint32_t i = 0; i < job.size; i++) {
        members[i] = (member){.driver = driver,
                              .options = {.driver = shoal_driver_address(driver),
                                          .secret = shoal_driver_secret(driver),
                                          .role = "worker",
                                          .task_index = i,
                                          .transport = transport},
                              .body = body};
        alloc_fault_start_exempt_thread(&members[i].thread, run_member, &members[i]);
    }
    bool succeeded = true;
    for (uint32_t i = 0; i < job.size; i++) {
        pthread_join(members[i].thread, nullptr);
        succeeded &= members[i].succeeded;
    }
    succeeded &= check_code(shoal_driver_wait(driver, nullptr, &error));
    shoal_driver_close(driver);
    return succeeded;
}

static bool run_driver(void)
{
    return run_job((shoal_driver_options){.size = 1, .directory = "."}, nullptr, run_training_step);
}

static bool run_shared_memory(void)
{
    return run_job((shoal_driver_options){.size = 2}, nullptr, train_and_exchange);
}

static bool run_tcp(void)
{
    return run_job((shoal_driver_options){.size = 2}, "tcp", train_and_exchange);
}

static bool run_elastic(void)
{
    return run_job((shoal_driver_options){.size = MEMBERS_MAX, .min_size = 1}, nullptr,
                   train_with_member_loss);
}

/* ---- A server and its client ---- */

static bool update_variable(shoal_client *client)
{
    static float values[LARGE_COUNT];
    fill_floats(values, LARGE_COUNT, 1);
    shoal_array ones = {SHOAL_FLOAT32, 2, (int64_t[]){LARGE_COUNT / 2, 2}, values, sizeof values};
    shoal_array row = {SHOAL_FLOAT32, 2, (int64_t[]){1, 2}, values, 2 * sizeof *values};
    const int64_t id = 5;

    shoal_remote_variable *table;
    TRY(shoal_client_variable(client, "table", &ones, &table, &error));
    TRY(shoal_client_add(table, &ones, &error));
    shoal_array *read;
    TRY(shoal_client_read(table, &read, &error));
    EXPECT(all_equal(read->data, LARGE_COUNT, 2));
    shoal_array_free(read);

    TRY(shoal_client_scatter_add(table, &id, 1, &row, &error));
    float gathered[2];
    TRY(shoal_client_gather_into(table, &id, 1, gathered, sizeof gathered, &error));
    EXPECT(all_equal(gathered, 2, 3));

    shoal_optimizer adam = shoal_optimizer_defaults(SHOAL_ADAM, 0.5);
    TRY(shoal_client_step_rows(table, &adam, &id, 1, &row, &error));
    TRY(shoal_client_gather_into(table, &id, 1, gathered, sizeof gathered, &error));
    EXPECT(gathered[0] > 2.49F && gathered[0] < 2.51F);
    return true;
}

static bool echo_string(shoal_client *client)
{
    shoal_input input = {
        .array = {SHOAL_STRING, 0, nullptr, &(shoal_blob){"word", 4}, sizeof(shoal_blob)}};
    shoal_attribute type = {"T", SHOAL_ATTRIBUTE_TYPE, .values = &input.array.dtype};
    shoal_array **outputs;
    size_t count;
    TRY(shoal_client_run(client, &(shoal_operation){"Identity", &input, 1, &type, 1}, &outputs,
                         &count, &error));
    const shoal_blob *echo = outputs[0]->data;
    EXPECT(count == 1 && echo->size_bytes == 4 && memcmp(echo->data, "word", 4) == 0);
    shoal_array_free(outputs[0]);
    free(outputs);
    return true;
}

static bool run_client(shoal_server *server)
{
    TRY(shoal_server_start(server, &error));
    shoal_client *client;
    TRY(shoal_client_open(shoal_server_target(server), nullptr, &client, &error));
    bool succeeded = update_variable(client) && echo_string(client);
    succeeded &= check_code(shoal_client_close(client, &error));
    TRY(shoal_server_stop(server, &error));
    return succeeded;
}

static bool run_server(void)
{
    shoal_server_options options = {.allow = (const char *[]){"127.0.0.0/8"},
                                    .allow_count = 1,
                                    .allow_dirs = (const char *[]){"."},
                                    .allow_dir_count = 1};
    shoal_server *server;
    TRY(shoal_server_new_from_json("{\"ps\": [\"localhost:0\"]}", nullptr, -1, &options, &server,
                                   &error));
    bool succeeded = run_client(server);
    shoal_server_free(server);
    return succeeded;
}

const scenario_definition scenarios[] = {
    {"driver", run_driver}, {"shared-memory", run_shared_memory},
    {"tcp", run_tcp},       {"elastic", run_elastic},
    {"server", run_server}, {nullptr, nullptr},
};
