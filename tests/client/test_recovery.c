/* The client's behaviour when its connection breaks, or its server stops or does not reply. */
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/client.h"
#include "server_fixture.h"

/* Calls `action` on the client's streaming call, if there is one. */
static void apply_to_stream(void (*action)(shoal_call *stream))
{
    shoal_client_loop_lock(&client->loop);
    if (client->shards[0].stream.call != nullptr) {
        action(client->shards[0].stream.call);
    }
    shoal_client_loop_unlock(&client->loop);
}

static void shut_down_socket(shoal_call *stream)
{
    shutdown(shoal_call_get_socket(stream), SHUT_RDWR);
}

static void reopen_client(shoal_client_options options)
{
    OK(shoal_client_close(client, &error));
    OK(shoal_client_open(target, &options, &client, &error));
}

static void wait_until_stream_closed(void)
{
    for (bool open = true; open; usleep(1000)) {
        shoal_client_loop_lock(&client->loop);
        open = client->shards[0].stream.pipeline.state != SHOAL_PIPELINE_CLOSED;
        shoal_client_loop_unlock(&client->loop);
    }
}

TEST(an_update_is_never_repeated)
{
    shoal_client *observer;
    shoal_remote_variable *observed;
    shoal_remote_variable *counter = open_variable("once", INT64(0));
    OK(shoal_client_open(target, nullptr, &observer, &error));
    OK(shoal_client_variable(observer, "once", INT64(0), &observed, &error));

    /* The update is applied, but its reply is lost. */
    apply_to_stream(shoal_call_pause);
    OK(shoal_client_add(counter, INT64(1), &error));
    while (read_int64(observed) == 0) {
    }
    apply_to_stream(shut_down_socket);
    assert_fails(shoal_client_flush(client, &error), SHOAL_UNAVAILABLE,
                 "1 queued update was not confirmed");

    OK(shoal_client_add(counter, INT64(10), &error));
    assert_int_equal(read_int64(counter), 11);
    OK(shoal_client_close(observer, &error));
}

TEST(an_idle_client_reconnects_without_an_error)
{
    shoal_remote_variable *counter = open_variable("idle", INT64(4));
    apply_to_stream(shut_down_socket);
    wait_until_stream_closed();
    assert_int_equal(read_int64(counter), 4);
}

TEST(backpressure_blocks_updates_until_the_timeout)
{
    shoal_remote_variable *counter = open_variable("behind", INT64(0));
    client->options.timeout_ms = 100;
    apply_to_stream(shoal_call_pause);
    size_t queued = 0;
    while (shoal_client_add(counter, INT64(1), &error) == SHOAL_OK) {
        assert_true(++queued < 10000);
    }
    assert_int_equal(error.code, SHOAL_DEADLINE_EXCEEDED);
    client->options.timeout_ms = 60000;
    assert_in_range(read_int64(counter), 0, queued);
}

static bool is_set(void *flag)
{
    return atomic_load((atomic_bool *)flag);
}

TEST(a_wait_can_be_interrupted)
{
    static atomic_bool interrupted;
    reopen_client((shoal_client_options){.interrupt = {is_set, &interrupted}});
    shoal_remote_variable *counter = open_variable("interrupted", INT64(6));
    apply_to_stream(shoal_call_pause);
    interrupted = true;
    assert_fails(shoal_client_read_into(counter, &(int64_t){}, 8, &error), SHOAL_CANCELLED,
                 "interrupted");
    interrupted = false;
    assert_int_equal(read_int64(counter), 6);
}

TEST(a_forked_child_cannot_use_or_affect_the_client)
{
    shoal_remote_variable *counter = open_variable("forked", INT64(2));
    pid_t child = fork();
    if (child == 0) {
        _exit(shoal_client_add(counter, INT64(1), nullptr) != SHOAL_FAILED_PRECONDITION ||
              shoal_client_close(client, nullptr) != SHOAL_OK);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_int_equal(read_int64(counter), 2);
}

TEST(a_closed_context_is_not_a_data_loss)
{
    shoal_remote_variable *counter = open_variable("expired", INT64(5));
    shoal_client_loop_lock(&client->loop);
    shoal_eager_stream_close_context(&client->shards[0].stream);
    shoal_client_loop_unlock(&client->loop);
    shoal_code code;
    do {
        code = shoal_client_read_into(counter, &(int64_t){}, 8, &error);
    } while (code == SHOAL_OK);
    assert_int_not_equal(code, SHOAL_DATA_LOSS);
    assert_int_equal(read_int64(counter), 5);
}

TEST(an_update_queued_during_a_restart_is_not_applied)
{
    shoal_remote_variable *counter = open_variable("lost", INT64(1));
    OK(shoal_server_stop(server, &error));
    wait_until_stream_closed();
    OK(shoal_client_assign(counter, INT64(2), &error));
    OK(shoal_server_start(server, &error));
    assert_fails(shoal_client_flush(client, &error), SHOAL_DATA_LOSS, "has restarted");
    assert_fails(shoal_client_flush(client, &error), SHOAL_DATA_LOSS, "has restarted");
    OK(shoal_client_reset(client, &error));
    assert_int_equal(read_int64(open_variable("lost", INT64(7))), 7);
}

TEST(an_idle_client_reports_a_restart_from_its_first_update)
{
    shoal_remote_variable *counter = open_variable("lost", INT64(1));
    OK(shoal_server_stop(server, &error));
    wait_until_stream_closed();
    OK(shoal_server_start(server, &error));
    assert_fails(shoal_client_add(counter, INT64(1), &error), SHOAL_DATA_LOSS, "has restarted");
}

TEST(a_failed_reset_does_not_accept_the_loss)
{
    shoal_remote_variable *counter = open_variable("lost", INT64(1));
    OK(shoal_server_stop(server, &error));
    wait_until_stream_closed();
    uint64_t timeout_ms = client->shards[0].stream.connect_timeout_ms;
    client->shards[0].stream.connect_timeout_ms = 50;
    assert_fails(shoal_client_reset(client, &error), SHOAL_UNAVAILABLE, "no task server answered");
    client->shards[0].stream.connect_timeout_ms = timeout_ms;
    OK(shoal_server_start(server, &error));
    assert_fails(shoal_client_read_into(counter, &(int64_t){}, 8, &error), SHOAL_DATA_LOSS,
                 "has restarted");
}

TEST(a_reset_without_a_restart_keeps_variables_and_queued_updates)
{
    shoal_remote_variable *counter = open_variable("kept", INT64(1));
    OK(shoal_client_add(counter, INT64(2), &error));
    OK(shoal_client_reset(client, &error));
    assert_int_equal(read_int64(counter), 3);
}

TEST(the_error_names_an_unreachable_server)
{
    shoal_remote_variable *counter = open_variable("away", INT64(1));
    OK(shoal_server_stop(server, &error));
    wait_until_stream_closed();
    client->shards[0].stream.connect_timeout_ms = 50;
    assert_fails(shoal_client_read_into(counter, &(int64_t){}, 8, &error), SHOAL_UNAVAILABLE,
                 target + strlen("grpc://"));

    shoal_client *other;
    const shoal_client_options short_timeout = {.connect_timeout_ms = 50};
    assert_fails(shoal_client_open(target, &short_timeout, &other, &error), SHOAL_UNAVAILABLE,
                 "no task server answered");
    assert_fails(shoal_client_open("nowhere", nullptr, &other, &error), SHOAL_INVALID_ARGUMENT,
                 "lacks a port");
}

int main(void)
{
#define TEST_WITH_FIXTURE(name) \
    cmocka_unit_test_setup_teardown(name, setup_fixture, teardown_fixture)
    const struct CMUnitTest any_server[] = {
        TEST_WITH_FIXTURE(an_update_is_never_repeated),
        TEST_WITH_FIXTURE(an_idle_client_reconnects_without_an_error),
        TEST_WITH_FIXTURE(backpressure_blocks_updates_until_the_timeout),
        TEST_WITH_FIXTURE(a_closed_context_is_not_a_data_loss),
        TEST_WITH_FIXTURE(a_reset_without_a_restart_keeps_variables_and_queued_updates),
        TEST_WITH_FIXTURE(a_wait_can_be_interrupted),
        TEST_WITH_FIXTURE(a_forked_child_cannot_use_or_affect_the_client),
    };
    const struct CMUnitTest own_server[] = {
        TEST_WITH_FIXTURE(an_update_queued_during_a_restart_is_not_applied),
        TEST_WITH_FIXTURE(an_idle_client_reports_a_restart_from_its_first_update),
        TEST_WITH_FIXTURE(a_failed_reset_does_not_accept_the_loss),
        TEST_WITH_FIXTURE(the_error_names_an_unreachable_server),
    };
    int failures = cmocka_run_group_tests(any_server, nullptr, nullptr);
    if (getenv("SHOAL_TEST_TARGET") == nullptr) {
        failures += cmocka_run_group_tests(own_server, nullptr, nullptr);
    }
    return failures;
}
