/* Usage: rpc_client HOST:PORT
 *
 * Tests the channel against a grpcio server that has the methods of test_service.h, and these:
 *
 *   /test/Deadline  replies with the call's remaining seconds, in decimal
 *   /test/Stop      stops the server */
#include <stdio.h>
#include <stdlib.h>

#include "fixture.h"

static const char *target;

static int connect_to_target(void **state)
{
    fixture_start(state);
    shoal_channel_close(channel);
    return (int)shoal_channel_new(&loop, target, FIXTURE_MESSAGE_BYTES_MAX, &channel, nullptr);
}

static void send_request(call_record *record, const char *path, const char *text,
                         uint64_t timeout_ms)
{
    start_call(record, (shoal_call_options){.path = path, .timeout_ms = timeout_ms});
    send_bytes(record->call, text, strlen(text));
    shoal_call_half_close(record->call);
}

static long request_number(const char *path, uint64_t timeout_ms)
{
    call_record record;
    send_request(&record, path, "", timeout_ms);
    RUN_UNTIL(record.message_count == 1);
    record.last_message[record.last_message_bytes] = '\0';
    long number = strtol((const char *)record.last_message, nullptr, 10);
    expect_end(&record, SHOAL_OK);
    return number;
}

TEST(messages_are_echoed_unchanged)
{
    expect_echo(0);
    expect_echo(100);
    expect_echo(30 * SHOAL_MIB);
}

TEST(a_stream_is_bidirectional)
{
    call_record record;
    start_call(&record, (shoal_call_options){.path = "/test/Stream"});
    for (size_t i = 1; i <= 100; i++) {
        send_bytes(record.call, &i, sizeof i);
        RUN_UNTIL(record.message_count == i);
        assert_memory_equal(record.last_message, &i, sizeof i);
    }
    shoal_call_half_close(record.call);
    expect_end(&record, SHOAL_OK);
}

TEST(a_status_preserves_its_code_and_message)
{
    call_record record;
    send_request(&record, "/test/Fail", "\5 100% caf\xC3\xA9\n ", 0);
    expect_end(&record, SHOAL_NOT_FOUND);
    assert_string_equal(record.status.message, " 100% caf\xC3\xA9\n ");

    send_request(&record, "/test/Fail", "\2Stream removed", 0);
    expect_end(&record, SHOAL_UNAVAILABLE);
    send_request(&record, "/test/Nothing", "", 0);
    expect_end(&record, SHOAL_UNIMPLEMENTED);

    char long_text[5000] = {SHOAL_ABORTED};
    memset(long_text + 1, 'x', sizeof long_text - 2);
    send_request(&record, "/test/Fail", long_text, 0);
    expect_end(&record, SHOAL_ABORTED);
    assert_contains(record.status.message, "xxx... [truncated]");
}

TEST(deadlines_and_cancellation_propagate_to_the_server)
{
    assert_in_range(request_number("/test/Deadline", 1000000), 900, 1010);

    call_record record;
    send_request(&record, "/test/Hang", "", 0);
    RUN_UNTIL(request_number("/test/Hanging", 0) == 1);
    shoal_call_cancel(record.call);
    expect_end(&record, SHOAL_CANCELLED);
    RUN_UNTIL(request_number("/test/Hanging", 0) == 0);

    send_request(&record, "/test/Hang", "", 50);
    expect_end(&record, SHOAL_DEADLINE_EXCEEDED);
}

TEST(a_stopped_server_is_unavailable)
{
    call_record record;
    send_request(&record, "/test/Stop", "", 0);
    expect_end(&record, SHOAL_UNAVAILABLE);
}

int main(int argument_count, char **arguments)
{
    if (argument_count != 2) {
        fputs("usage: rpc_client HOST:PORT\n", stderr);
        return 2;
    }
    target = arguments[1];
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_are_echoed_unchanged),
        cmocka_unit_test(a_stream_is_bidirectional),
        cmocka_unit_test(a_status_preserves_its_code_and_message),
        cmocka_unit_test(deadlines_and_cancellation_propagate_to_the_server),
        cmocka_unit_test(a_stopped_server_is_unavailable),
    };
    return cmocka_run_group_tests(tests, connect_to_target, fixture_stop);
}
