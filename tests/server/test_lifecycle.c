/* Starts, stops, joins and frees servers, in any order and from any thread. */
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <shoal/client.h>
#include <shoal/server.h>

#include "base/pool.h"
#include "check.h"
#include "rpc/net/address.h"

constexpr int THREAD_COUNT = 4;

static shoal_error error;

static shoal_server *create_server(const char *address)
{
    char spec[128];
    snprintf(spec, sizeof spec, "{\"ps\": [\"%s\"]}", address);
    shoal_server *server = nullptr;
    assert_ok(shoal_server_new_from_json(spec, nullptr, -1, nullptr, &server, &error), &error);
    return server;
}

static shoal_server *start_new_server(void)
{
    shoal_server *server = create_server("127.0.0.1:0");
    assert_ok(shoal_server_start(server, &error), &error);
    return server;
}

static const char *get_address(const shoal_server *server)
{
    return shoal_server_target(server) + strlen("grpc://");
}

static bool is_listening(const shoal_server *server)
{
    shoal_address address;
    assert_ok(shoal_address_parse(get_address(server), &address, &error), &error);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    bool is_accepted = connect(fd, &address.any, shoal_address_get_size(&address)) == 0;
    close(fd);
    return is_accepted;
}

/* Stops `server` and binds its port without listening, so that the kernel does not reassign it.
 * Returns the socket. */
static int stop_and_reserve_port(shoal_server *server)
{
    shoal_address address;
    assert_ok(shoal_address_parse(get_address(server), &address, &error), &error);
    assert_ok(shoal_server_stop(server, &error), &error);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    assert_int_equal(bind(fd, &address.any, shoal_address_get_size(&address)), 0);
    return fd;
}

static size_t count_descriptors(void)
{
    DIR *directory = opendir("/proc/self/fd");
    assert_non_null(directory);
    size_t count = 0;
    while (directory != nullptr && readdir(directory) != nullptr) {
        count++;
    }
    if (directory != nullptr) {
        closedir(directory);
    }
    return count;
}

/* Starts `server` and connects a client, with RLIMIT_NOFILE set to `descriptors_max`. */
static shoal_code serve_client_with_fd_limit(shoal_server *server, rlim_t descriptors_max)
{
    struct rlimit original_limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &original_limit), 0);
    assert_int_equal(
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){descriptors_max, original_limit.rlim_max}), 0);
    shoal_client *client = nullptr;
    shoal_code code = shoal_server_start(server, &error);
    if (code == SHOAL_OK) {
        const shoal_client_options short_timeout = {.connect_timeout_ms = 20 + 2 * descriptors_max};
        code = shoal_client_open(shoal_server_target(server), &short_timeout, &client, &error);
    }
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &original_limit), 0);
    assert_ok(shoal_client_close(client, &error), &error);
    assert_ok(shoal_server_stop(server, &error), &error);
    return code;
}

/* Must run first, since libuv opens additional descriptors for a process's first loop. */
TEST(descriptor_exhaustion_at_any_point_fails_without_leaks)
{
    const size_t libuv_global_fd_count = 2;
    size_t descriptor_count = count_descriptors();
    shoal_code code = SHOAL_UNKNOWN;
    for (rlim_t limit = 0; code != SHOAL_OK; limit++) {
        shoal_server *server = create_server("127.0.0.1:0");
        code = serve_client_with_fd_limit(server, limit);
        if (code != SHOAL_OK && strstr(error.message, "no task server answered") == nullptr) {
            assert_contains(error.message, "Too many open files");
        }
        shoal_server_free(server);
        assert_in_range(count_descriptors(), descriptor_count,
                        descriptor_count + libuv_global_fd_count);
    }
}

TEST(calls_in_a_forked_child_fail_and_leave_the_server_running)
{
    shoal_server *server = start_new_server();
    pid_t child = fork();
    if (child == 0) {
        bool is_refused = shoal_server_stop(server, nullptr) == SHOAL_FAILED_PRECONDITION &&
                          shoal_server_join(server, nullptr, nullptr) == SHOAL_FAILED_PRECONDITION;
        shoal_server_free(server);
        _exit(!is_refused);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_true(is_listening(server));
    shoal_server_free(server);
}

TEST(start_stop_and_join_are_idempotent)
{
    shoal_server *server = create_server("127.0.0.1:0");
    assert_string_equal(shoal_server_target(server), "grpc://127.0.0.1:0");
    assert_ok(shoal_server_stop(server, &error), &error);
    assert_ok(shoal_server_join(server, nullptr, &error), &error);
    assert_ok(shoal_server_start(server, &error), &error);
    assert_ok(shoal_server_start(server, &error), &error);
    assert_true(is_listening(server));
    int reservation_fd = stop_and_reserve_port(server);
    assert_ok(shoal_server_stop(server, &error), &error);
    assert_ok(shoal_server_join(server, nullptr, &error), &error);
    assert_false(is_listening(server));
    shoal_server_free(server);
    shoal_server_free(nullptr);
    close(reservation_fd);
}

TEST(start_reports_a_port_in_use_and_can_be_retried)
{
    shoal_server *first = start_new_server();
    shoal_server *second = create_server(get_address(first));
    assert_int_not_equal(shoal_server_start(second, &error), SHOAL_OK);
    assert_contains(error.message, get_address(first));
    shoal_server_free(first);
    assert_ok(shoal_server_start(second, &error), &error);
    shoal_server_free(second);
}

TEST(a_thousand_cycles_on_one_port_leak_nothing)
{
    shoal_server *reused = start_new_server();
    int reservation_fd = stop_and_reserve_port(reused);
    size_t descriptor_count = count_descriptors();
    size_t heap_bytes = 0;
    for (int cycle = 0; cycle < 1000; cycle++) {
        shoal_server *server = cycle % 2 == 0 ? reused : create_server(get_address(reused));
        assert_ok(shoal_server_start(server, &error), &error);
        assert_true(is_listening(server) && is_listening(server));
        assert_ok(shoal_server_stop(server, &error), &error);
        shoal_server_free(server != reused ? server : nullptr);
        heap_bytes = cycle == 100 ? mallinfo2().uordblks : heap_bytes;
    }
    assert_int_equal(count_descriptors(), descriptor_count);
    assert_true(mallinfo2().uordblks < heap_bytes + 16384);
    shoal_server_free(reused);
    close(reservation_fd);
}

typedef struct caller {
    pthread_t thread;
    shoal_server *server;
    sem_t *started;
    bool has_signaled;
    unsigned seed;
    shoal_code code;
} caller;

static void signal_started(caller *self)
{
    if (!self->has_signaled) {
        self->has_signaled = true;
        sem_post(self->started);
    }
}

/* Starts a thread for each caller, and returns when each has called signal_started. */
static void start_callers(caller callers[THREAD_COUNT], shoal_server *server, void *(*run)(void *))
{
    static sem_t started;
    static unsigned seed;
    sem_init(&started, 0, 0);
    for (int i = 0; i < THREAD_COUNT; i++) {
        callers[i] = (caller){.server = server, .started = &started, .seed = seed++};
        assert_int_equal(pthread_create(&callers[i].thread, nullptr, run, &callers[i]), 0);
    }
    for (int i = 0; i < THREAD_COUNT; i++) {
        sem_wait(&started);
    }
}

static void join_callers(caller callers[THREAD_COUNT], shoal_code code)
{
    for (int i = 0; i < THREAD_COUNT; i++) {
        pthread_join(callers[i].thread, nullptr);
        assert_int_equal(callers[i].code, code);
    }
}

/* An interrupt check. A call to it proves that the thread is inside shoal_server_join. */
static bool on_interrupt_check(void *context)
{
    caller *self = context;
    signal_started(self);
    return false;
}

static void *join_server(void *context)
{
    caller *self = context;
    self->code =
        shoal_server_join(self->server, &(shoal_interrupt){on_interrupt_check, self}, nullptr);
    return nullptr;
}

TEST(stop_wakes_every_joiner_even_if_a_start_follows)
{
    caller joiners[THREAD_COUNT];
    shoal_server *server = start_new_server();
    start_callers(joiners, server, join_server);
    assert_ok(shoal_server_stop(server, &error), &error);
    assert_ok(shoal_server_start(server, &error), &error);
    join_callers(joiners, SHOAL_OK);
    shoal_server_free(server);
}

static bool start_and_stop_on_interrupt_check(void *context)
{
    caller *self = context;
    signal_started(self);
    shoal_server_start(self->server, nullptr);
    shoal_server_stop(self->server, nullptr);
    return false;
}

/* The join keeps the server alive, so the start and stop can race with shoal_server_free. */
static void *join_and_stop(void *context)
{
    caller *self = context;
    self->code = shoal_server_join(
        self->server, &(shoal_interrupt){start_and_stop_on_interrupt_check, self}, nullptr);
    return nullptr;
}

TEST(free_stops_the_server_and_waits_for_concurrent_calls)
{
    for (int round = 0; round < 10; round++) {
        caller joiners[THREAD_COUNT];
        shoal_server *server = start_new_server();
        start_callers(joiners, server, join_server);
        sem_t started;
        sem_init(&started, 0, 0);
        caller stopper = {.server = server, .started = &started};
        assert_int_equal(pthread_create(&stopper.thread, nullptr, join_and_stop, &stopper), 0);
        sem_wait(&started);
        shoal_server_free(server);
        pthread_join(stopper.thread, nullptr);
        join_callers(joiners, SHOAL_OK);
    }
}

static bool interrupt_always(void *)
{
    return true;
}

TEST(an_interrupt_cancels_a_join_and_leaves_the_server_running)
{
    shoal_server *server = start_new_server();
    assert_int_equal(
        shoal_server_join(server, &(shoal_interrupt){interrupt_always, nullptr}, &error),
        SHOAL_CANCELLED);
    assert_true(is_listening(server));
    shoal_server_free(server);
}

static void *start_and_stop(void *context)
{
    caller *self = context;
    signal_started(self);
    for (int i = 0; i < 100 && self->code == SHOAL_OK; i++) {
        self->code = rand_r(&self->seed) % 2 == 0 ? shoal_server_start(self->server, nullptr)
                                                  : shoal_server_stop(self->server, nullptr);
    }
    return nullptr;
}

TEST(starts_and_stops_may_race)
{
    caller callers[THREAD_COUNT];
    shoal_server *server = start_new_server();
    int reservation_fd = stop_and_reserve_port(server);
    start_callers(callers, server, start_and_stop);
    join_callers(callers, SHOAL_OK);
    shoal_server_free(server);
    close(reservation_fd);
}

/* A small variable is updated on an I/O thread, and a large one on the thread pool. */
static void *update_until_stopped(void *context)
{
    static const float zeros[1 << 20];
    caller *self = context;
    int64_t count = self->seed % 2 == 0 ? 1 : 1 << 20;
    const shoal_array delta = {SHOAL_FLOAT32, 1, &count, zeros, (size_t)count * sizeof zeros[0]};
    const shoal_client_options options = {.connect_timeout_ms = 1000};
    shoal_client *client = nullptr;
    shoal_remote_variable *variable = nullptr;
    self->code = shoal_client_open(shoal_server_target(self->server), &options, &client, nullptr);
    if (self->code == SHOAL_OK) {
        self->code = shoal_client_variable(client, count == 1 ? "small" : "large", &delta,
                                           &variable, nullptr);
    }
    for (int i = 0; self->code == SHOAL_OK; i++) {
        shoal_array *value = nullptr;
        self->code = i % 2 == 0 ? shoal_client_add(variable, &delta, nullptr)
                                : shoal_client_read(variable, &value, nullptr);
        shoal_array_free(value);
        if (i == 6) {
            signal_started(self);
        }
    }
    signal_started(self);
    shoal_client_close(client, nullptr);
    return nullptr;
}

TEST(stop_ends_the_calls_in_flight_and_frees_the_variables)
{
    caller clients[THREAD_COUNT];
    shoal_server *server = start_new_server();
    start_callers(clients, server, update_until_stopped);
    assert_ok(shoal_server_stop(server, &error), &error);
    join_callers(clients, SHOAL_UNAVAILABLE);
    assert_int_equal(shoal_pool_get_used_bytes(), 0);
    shoal_server_free(server);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(descriptor_exhaustion_at_any_point_fails_without_leaks),
        cmocka_unit_test(calls_in_a_forked_child_fail_and_leave_the_server_running),
        cmocka_unit_test(start_stop_and_join_are_idempotent),
        cmocka_unit_test(start_reports_a_port_in_use_and_can_be_retried),
        cmocka_unit_test(a_thousand_cycles_on_one_port_leak_nothing),
        cmocka_unit_test(stop_wakes_every_joiner_even_if_a_start_follows),
        cmocka_unit_test(free_stops_the_server_and_waits_for_concurrent_calls),
        cmocka_unit_test(an_interrupt_cancels_a_join_and_leaves_the_server_running),
        cmocka_unit_test(starts_and_stops_may_race),
        cmocka_unit_test(stop_ends_the_calls_in_flight_and_frees_the_variables),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
