/* Calls between a channel and a service. */
#include <stdlib.h>

#include "base/pool.h"
#include "fixture.h"
#include "rpc/grpc/call_state.h"
#include "rpc/net/socket.h"

#define STREAM ((shoal_call_options){.path = "/test/Stream"})
#define HANG ((shoal_call_options){.path = "/test/Hang"})

static void count_release(void *counter)
{
    ++*(size_t *)counter;
}

/* Runs the loop until `*progress` stays constant over five round trips. */
static void run_until_stalled(const size_t *progress)
{
    size_t before;
    do {
        before = *progress;
        for (int i = 0; i < 5; i++) {
            expect_echo(1);
        }
    } while (*progress != before);
}

TEST(messages_of_any_size_are_echoed_unchanged)
{
    const size_t sizes[] = {0,
                            1,
                            1024,
                            1025,
                            16379,
                            16380,
                            32767,
                            32768,
                            65536,
                            SHOAL_MIB,
                            3 * SHOAL_MIB + 7,
                            33 * SHOAL_MIB};
    for (size_t i = 0; i < SHOAL_COUNT_OF(sizes); i++) {
        expect_echo(sizes[i]);
    }
    assert_int_equal(server.accept_count, 1);
}

TEST(a_stream_preserves_message_order)
{
    call_record record;
    start_call(&record, STREAM);
    for (uint32_t i = 1; i <= 20000; i++) {
        send_bytes(record.call, &i, sizeof i);
    }
    shoal_call_half_close(record.call);
    while (!record.ended) {
        run_loop_once();
        assert_true(record.message_count == 0 ||
                    memcmp(record.last_message, &record.message_count, 4) == 0);
    }
    assert_int_equal(record.message_count, 20000);
    expect_end(&record, SHOAL_OK);
}

TEST(a_status_preserves_its_code_and_message)
{
    static const char text[] = " 100% caf\xC3\xA9\n\t%41 ";
    for (unsigned code = SHOAL_CANCELLED; code <= SHOAL_UNAUTHENTICATED; code++) {
        call_record record;
        start_call(&record, (shoal_call_options){.path = "/test/Fail"});
        const shoal_byte_slice slices[] = {{.data = &(uint8_t){code}, .size_bytes = 1},
                                           {.data = text, .size_bytes = strlen(text)}};
        shoal_call_send_slices(record.call, slices, 2);
        expect_end(&record, code);
        assert_string_equal(record.status.message, text);
    }
}

TEST(the_error_for_an_unknown_method_has_its_path)
{
    call_record record;
    start_call(&record, (shoal_call_options){.path = "/test/Nothing"});
    expect_end(&record, SHOAL_UNIMPLEMENTED);
    assert_contains(record.status.message, "/test/Nothing");
}

TEST(a_unary_call_has_exactly_one_message)
{
    call_record record;
    start_call(&record, (shoal_call_options){.path = "/test/Echo"});
    shoal_call_half_close(record.call);
    expect_end(&record, SHOAL_INTERNAL);

    for (int count = 0; count <= 2; count++) {
        start_call(&record,
                   (shoal_call_options){.path = "/test/Stream", .callbacks = &unary_callbacks});
        for (int i = 0; i < count; i++) {
            send_bytes(record.call, "x", 1);
        }
        shoal_call_half_close(record.call);
        expect_end(&record, count == 1 ? SHOAL_OK : SHOAL_INTERNAL);
    }
}

TEST(an_oversized_message_ends_only_its_call)
{
    restart_service((shoal_service_options){.message_bytes_max = 1000});
    uint8_t *pattern = new_pattern(SHOAL_MIB);
    call_record record;
    start_call(&record, STREAM);
    send_bytes(record.call, pattern, 1000);
    send_bytes(record.call, pattern, SHOAL_MIB);
    expect_end(&record, SHOAL_RESOURCE_EXHAUSTED);
    assert_int_equal(record.message_count, 1);
    assert_contains(record.status.message, "1048576 bytes exceeds the limit of 1000");

    start_call(&record, STREAM);
    shoal_call_set_message_limit(record.call, 10);
    send_bytes(record.call, pattern, 11);
    expect_end(&record, SHOAL_RESOURCE_EXHAUSTED);

    size_t release_count = 0;
    start_call(&record, STREAM);
    shoal_call_send_slices(
        record.call, &(shoal_byte_slice){pattern, 2 * SHOAL_GIB, {count_release, &release_count}},
        1);
    expect_end(&record, SHOAL_RESOURCE_EXHAUSTED);
    assert_int_equal(release_count, 1);

    expect_echo(1000);
    assert_int_equal(server.accept_count, 1);
    free(pattern);
}

TEST(a_deadline_ends_the_call_on_both_sides)
{
    expect_echo(1);
    call_record record;
    start_call(&record, (shoal_call_options){.path = "/test/Hang", .timeout_ms = 30});
    expect_end(&record, SHOAL_DEADLINE_EXCEEDED);
    RUN_UNTIL(server.hang_count == 0);

    /* With the client's timer stopped, only the server's deadline can end the call. */
    start_call(&record, (shoal_call_options){.path = "/test/Hang", .timeout_ms = 30});
    shoal_call_set_timeout(record.call, 0);
    expect_end(&record, SHOAL_DEADLINE_EXCEEDED);
    assert_int_equal(server.hang_code, SHOAL_DEADLINE_EXCEEDED);
}

TEST(thousands_of_calls_can_be_cancelled_at_once)
{
    constexpr size_t CALL_COUNT = 3000;
    call_record *record = calloc(CALL_COUNT, sizeof *record);
    assert_non_null(record);
    for (size_t i = 0; i < CALL_COUNT; i++) {
        start_call(&record[i], HANG);
    }
    RUN_UNTIL(server.hang_count == CALL_COUNT);
    for (size_t i = 0; i < CALL_COUNT; i++) {
        shoal_call_cancel(record[i].call);
        assert_false(record[i].ended);
    }
    for (size_t i = 0; i < CALL_COUNT; i++) {
        expect_end(&record[i], SHOAL_CANCELLED);
    }
    RUN_UNTIL(server.hang_count == 0);
    assert_int_equal(server.hang_code, SHOAL_CANCELLED);
    expect_echo(1);
    assert_int_equal(server.accept_count, 1);
    free(record);
}

TEST(calls_above_the_concurrency_limit_are_queued)
{
    restart_service((shoal_service_options){.calls_max = 1});
    call_record first, second, third;
    start_call(&first, HANG);
    start_call(&second, HANG);
    start_call(&third, STREAM);
    shoal_call_half_close(third.call);
    RUN_UNTIL(server.hang_count == 1);
    shoal_call_abandon(second.call);
    shoal_call_cancel(first.call);
    expect_end(&third, SHOAL_OK);
    assert_false(second.ended);
}

TEST(closing_a_service_ends_its_calls_and_the_channel_reconnects)
{
    call_record record;
    start_call(&record, HANG);
    RUN_UNTIL(server.hang_count == 1);
    restart_service((shoal_service_options){});
    expect_end(&record, SHOAL_UNAVAILABLE);
    assert_int_equal(server.hang_code, SHOAL_UNAVAILABLE);
    expect_echo(1);
}

TEST(a_lost_connection_is_unavailable)
{
    call_record record;
    start_call(&record, HANG);
    RUN_UNTIL(server.hang_count == 1);
    shoal_address peer = shoal_socket_get_peer_address(shoal_call_get_socket(record.call));
    char text[SHOAL_ADDRESS_TEXT_BYTES];
    assert_string_equal(shoal_address_format(&peer, text), server.target);

    shutdown(shoal_call_get_socket(record.call), SHUT_RDWR);
    expect_end(&record, SHOAL_UNAVAILABLE);
    assert_contains(record.status.message, server.target);
    RUN_UNTIL(server.hang_count == 0);
    assert_int_equal(server.hang_code, SHOAL_UNAVAILABLE);
}

TEST(a_call_fails_fast_or_waits_for_the_server)
{
    test_service_stop(&server);
    call_record waiting, with_deadline, fail_fast;
    start_call(&waiting, (shoal_call_options){.path = "/test/Stream", .wait_for_ready = true});
    shoal_call_half_close(waiting.call);
    start_call(&fail_fast, STREAM);
    expect_end(&fail_fast, SHOAL_UNAVAILABLE);
    assert_contains(fail_fast.status.message, "refused");
    assert_false(fail_fast.started);

    start_call(
        &with_deadline,
        (shoal_call_options){.path = "/test/Stream", .wait_for_ready = true, .timeout_ms = 30});
    expect_end(&with_deadline, SHOAL_DEADLINE_EXCEEDED);
    assert_false(waiting.ended);
    restart_service((shoal_service_options){});
    expect_end(&waiting, SHOAL_OK);
}

TEST(closing_a_channel_flushes_and_cancels_its_calls)
{
    call_record open, completed;
    start_call(&open, STREAM);
    start_call(&completed, STREAM);
    shoal_call_pause(completed.call);
    shoal_call_half_close(completed.call);
    RUN_UNTIL(completed.started && shoal_call_get_socket(completed.call) < 0);

    send_bytes(open.call, "final data", 10);
    shoal_channel_close(channel);
    channel = nullptr;
    expect_end(&open, SHOAL_CANCELLED);
    expect_end(&completed, SHOAL_CANCELLED);
    RUN_UNTIL(server.stream_message_count == 1);
}

TEST(a_paused_call_blocks_only_its_own_sender)
{
    call_record record;
    start_call(&record, (shoal_call_options){.path = "/test/Flood"});
    shoal_call_pause(record.call);
    run_until_stalled(&server.flood_bytes);
    assert_int_equal(record.message_count, 0);
    assert_in_range(server.flood_bytes, SHOAL_MIB, 18 * SHOAL_MIB);

    shoal_call_resume(record.call);
    RUN_UNTIL(record.message_count * FLOOD_MESSAGE_BYTES > 40 * SHOAL_MIB);
    shoal_call_cancel(record.call);
    expect_end(&record, SHOAL_CANCELLED);
}

TEST(a_client_that_does_not_read_replies_gets_backpressure)
{
    constexpr size_t MESSAGE_COUNT = 64;
    uint8_t *pattern = new_pattern(SHOAL_MIB);
    size_t release_count = 0;
    call_record record;
    start_call(&record, STREAM);
    shoal_call_pause(record.call);
    for (size_t i = 0; i < MESSAGE_COUNT; i++) {
        shoal_call_send_slices(
            record.call, &(shoal_byte_slice){pattern, SHOAL_MIB, {count_release, &release_count}},
            1);
    }
    shoal_call_half_close(record.call);
    run_until_stalled(&release_count);
    assert_in_range(server.stream_message_count, 1, 19);
    assert_true(shoal_call_is_congested(record.call));

    shoal_call_resume(record.call);
    RUN_UNTIL(record.ended);
    assert_int_equal(record.message_count, MESSAGE_COUNT);
    assert_int_equal(release_count, MESSAGE_COUNT);
    assert_true(memcmp(record.last_message, pattern, SHOAL_MIB) == 0);
    expect_end(&record, SHOAL_OK);
    free(pattern);
}

constexpr size_t DIRECT_OFFSET = 100;
constexpr size_t DIRECT_BYTES = 24 * SHOAL_MIB;
constexpr size_t BUFFERED_BYTES = 130;
static uint8_t *direct_buffer;
static size_t buffer_release_count;

static void provide_middle_buffer(shoal_call *, void *, const uint8_t *, size_t message_bytes,
                                  shoal_receive_buffer *receive_buffer)
{
    assert_int_equal(message_bytes, DIRECT_BYTES + BUFFERED_BYTES);
    direct_buffer = malloc(DIRECT_BYTES);
    *receive_buffer = (shoal_receive_buffer){
        DIRECT_OFFSET, DIRECT_BYTES, direct_buffer, {count_release, &buffer_release_count}};
}

/* Starts a call whose reply has a receive buffer, and returns the pattern that it sends. */
static uint8_t *start_direct_call(call_record *record, size_t *release_count)
{
    static shoal_call_callbacks callbacks;
    callbacks = unary_callbacks;
    callbacks.provide_buffer = provide_middle_buffer;
    direct_buffer = nullptr;
    buffer_release_count = 0;

    const size_t size_bytes = DIRECT_BYTES + BUFFERED_BYTES;
    uint8_t *pattern = new_pattern(size_bytes);
    start_call(record, (shoal_call_options){.path = "/test/Echo", .callbacks = &callbacks});
    shoal_call_send_slices(
        record->call, &(shoal_byte_slice){pattern, size_bytes, {count_release, release_count}}, 1);
    return pattern;
}

TEST(a_receive_buffer_can_cover_part_of_a_message)
{
    call_record record;
    size_t release_count = 0;
    uint8_t *pattern = start_direct_call(&record, &release_count);
    RUN_UNTIL(record.ended);
    assert_int_equal(release_count, 1);
    assert_int_equal(buffer_release_count, 1);
    assert_true(memcmp(direct_buffer, pattern + DIRECT_OFFSET, DIRECT_BYTES) == 0);
    assert_int_equal(record.last_message_bytes, BUFFERED_BYTES);
    assert_memory_equal(record.last_message, pattern, DIRECT_OFFSET);
    assert_memory_equal(record.last_message + DIRECT_OFFSET, pattern + DIRECT_OFFSET + DIRECT_BYTES,
                        BUFFERED_BYTES - DIRECT_OFFSET);
    expect_end(&record, SHOAL_OK);
    free(direct_buffer);
    free(pattern);
}

TEST(a_paused_call_reads_ahead_without_delivering)
{
    call_record record;
    size_t release_count = 0;
    uint8_t *pattern = start_direct_call(&record, &release_count);
    shoal_call_pause(record.call);
    /* The message exceeds the flow control window, so it cannot all be in the backlog. */
    RUN_UNTIL(record.call->end_received);
    assert_true(memcmp(direct_buffer, pattern + DIRECT_OFFSET, DIRECT_BYTES) == 0);
    assert_int_equal(record.message_count, 0);

    shoal_call_resume(record.call);
    RUN_UNTIL(record.ended);
    assert_int_equal(record.last_message_bytes, BUFFERED_BYTES);
    assert_int_equal(record.last_message[BUFFERED_BYTES - 1],
                     pattern[DIRECT_BYTES + BUFFERED_BYTES - 1]);
    expect_end(&record, SHOAL_OK);
    free(direct_buffer);
    free(pattern);
}

TEST(a_message_beyond_the_memory_limit_fails_only_its_call)
{
    uint8_t *pattern = new_pattern(8 * SHOAL_MIB);
    size_t release_count = 0;
    size_t previous_limit = shoal_pool_set_limit(4 * SHOAL_MIB);
    call_record record;
    start_call(&record, STREAM);
    shoal_call_send_slices(
        record.call, &(shoal_byte_slice){pattern, 8 * SHOAL_MIB, {count_release, &release_count}},
        1);
    shoal_call_half_close(record.call);
    expect_end(&record, SHOAL_RESOURCE_EXHAUSTED);
    expect_echo(100);
    assert_int_equal(server.accept_count, 1);
    RUN_UNTIL(release_count == 1);
    shoal_pool_set_limit(previous_limit);
    free(pattern);
}

TEST(a_backlog_beyond_the_memory_limit_fails_the_call_when_it_resumes)
{
    call_record record;
    start_call(&record, (shoal_call_options){.path = "/test/Flood"});
    shoal_call_pause(record.call);
    RUN_UNTIL(server.flood_bytes > 0);
    size_t previous_limit = shoal_pool_set_limit(1);
    RUN_UNTIL(record.call->input_lost);
    shoal_pool_set_limit(previous_limit);
    assert_false(record.ended);
    shoal_call_resume(record.call);
    expect_end(&record, SHOAL_RESOURCE_EXHAUSTED);
}

TEST(cancelling_in_mid_message_releases_all_buffers)
{
    call_record record;
    size_t release_count = 0;
    uint8_t *pattern = start_direct_call(&record, &release_count);
    RUN_UNTIL(direct_buffer != nullptr);
    shoal_call_cancel(record.call);
    expect_end(&record, SHOAL_CANCELLED);
    assert_int_equal(buffer_release_count, 1);
    free(direct_buffer);
    free(pattern);

    pattern = start_direct_call(&record, &release_count);
    RUN_UNTIL(shoal_call_get_unsent_bytes(record.call) < DIRECT_BYTES);
    shoal_call_cancel(record.call);
    expect_end(&record, SHOAL_CANCELLED);
    RUN_UNTIL(release_count == 2);
    free(pattern);
    expect_echo(SHOAL_MIB);
    assert_int_equal(server.accept_count, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(messages_of_any_size_are_echoed_unchanged),
        FIXTURE_TEST(a_stream_preserves_message_order),
        FIXTURE_TEST(a_status_preserves_its_code_and_message),
        FIXTURE_TEST(the_error_for_an_unknown_method_has_its_path),
        FIXTURE_TEST(a_unary_call_has_exactly_one_message),
        FIXTURE_TEST(an_oversized_message_ends_only_its_call),
        FIXTURE_TEST(a_deadline_ends_the_call_on_both_sides),
        FIXTURE_TEST(thousands_of_calls_can_be_cancelled_at_once),
        FIXTURE_TEST(calls_above_the_concurrency_limit_are_queued),
        FIXTURE_TEST(closing_a_service_ends_its_calls_and_the_channel_reconnects),
        FIXTURE_TEST(a_lost_connection_is_unavailable),
        FIXTURE_TEST(a_call_fails_fast_or_waits_for_the_server),
        FIXTURE_TEST(closing_a_channel_flushes_and_cancels_its_calls),
        FIXTURE_TEST(a_paused_call_blocks_only_its_own_sender),
        FIXTURE_TEST(a_client_that_does_not_read_replies_gets_backpressure),
        FIXTURE_TEST(a_receive_buffer_can_cover_part_of_a_message),
        FIXTURE_TEST(a_paused_call_reads_ahead_without_delivering),
        FIXTURE_TEST(a_message_beyond_the_memory_limit_fails_only_its_call),
        FIXTURE_TEST(a_backlog_beyond_the_memory_limit_fails_the_call_when_it_resumes),
        FIXTURE_TEST(cancelling_in_mid_message_releases_all_buffers),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
