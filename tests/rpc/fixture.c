#include "fixture.h"

#include <stdlib.h>

#include "base/clock.h"

constexpr uint64_t TICK_INTERVAL_MS = 10;
constexpr uint64_t TEST_TIMEOUT_MS = 60000;

uv_loop_t loop;
test_service server;
shoal_channel *channel;

static uv_timer_t tick_timer;
static uint64_t start_ms;

static void on_tick(uv_timer_t *)
{
}

int fixture_start(void **)
{
    shoal_error error;
    start_ms = shoal_now_ms();
    server = (test_service){};
    assert_int_equal(uv_loop_init(&loop), 0);
    uv_timer_init(&loop, &tick_timer);
    uv_timer_start(&tick_timer, on_tick, TICK_INTERVAL_MS, TICK_INTERVAL_MS);

    const shoal_service_options limits = {.message_bytes_max = FIXTURE_MESSAGE_BYTES_MAX,
                                          .calls_max = 5000};
    assert_ok(test_service_start(&server, &loop, "127.0.0.1:0", limits, &error), &error);
    assert_ok(shoal_channel_new(&loop, server.target, FIXTURE_MESSAGE_BYTES_MAX, &channel, &error),
              &error);
    return 0;
}

int fixture_stop(void **)
{
    shoal_channel_close(channel);
    test_service_stop(&server);
    uv_close((uv_handle_t *)&tick_timer, nullptr);
    uv_run(&loop, UV_RUN_DEFAULT);
    return uv_loop_close(&loop);
}

void restart_service(shoal_service_options limits)
{
    shoal_error error;
    test_service_stop(&server);
    assert_ok(test_service_start(&server, &loop, server.target, limits, &error), &error);
}

void run_loop_once(void)
{
    assert_true(shoal_now_ms() - start_ms < TEST_TIMEOUT_MS);
    uv_run(&loop, UV_RUN_ONCE);
}

static void on_start(shoal_call *, void *context)
{
    ((call_record *)context)->started = true;
}

static void on_message(shoal_call *, void *context, shoal_message *message)
{
    call_record *record = context;
    assert_true(record->started && !record->ended);
    record->message_count++;
    free(record->last_message);
    record->last_message = malloc(message->size_bytes + 1);
    assert_non_null(record->last_message);
    record->last_message_bytes = message->size_bytes;
    memcpy(record->last_message, message->data, message->size_bytes);
}

static void on_end(shoal_call *, void *context, const shoal_error *status)
{
    call_record *record = context;
    assert_false(record->ended);
    record->ended = true;
    record->status = *status;
}

const shoal_call_callbacks unary_callbacks = {
    .on_start = on_start, .on_message = on_message, .on_end = on_end};
const shoal_call_callbacks stream_callbacks = {
    .streaming = true, .on_start = on_start, .on_message = on_message, .on_end = on_end};

void start_call(call_record *record, shoal_call_options options)
{
    shoal_error error;
    *record = (call_record){};
    options.context = record;
    if (options.callbacks == nullptr) {
        options.callbacks = &stream_callbacks;
    }
    assert_ok(shoal_channel_start_call(channel, &options, &record->call, &error), &error);
}

void expect_end(call_record *record, shoal_code code)
{
    RUN_UNTIL(record->ended);
    free(record->last_message);
    record->last_message = nullptr;
    if (record->status.code != code) {
        fail_msg("expected %s, not %s: %s", shoal_code_name(code),
                 shoal_code_name(record->status.code), record->status.message);
    }
}

uint8_t *new_pattern(size_t size_bytes)
{
    uint32_t *words = malloc(size_bytes + sizeof *words);
    assert_non_null(words);
    for (uint32_t i = 0; i <= size_bytes / sizeof *words; i++) {
        words[i] = i * 2654435761u;
    }
    return (uint8_t *)words;
}

void expect_echo(size_t size_bytes)
{
    call_record record;
    uint8_t *pattern = new_pattern(size_bytes);
    start_call(&record, (shoal_call_options){.path = "/test/Echo", .callbacks = &unary_callbacks});
    send_bytes(record.call, pattern, size_bytes);
    shoal_call_half_close(record.call);
    RUN_UNTIL(record.ended);
    assert_ok(record.status.code, &record.status);
    assert_int_equal(record.last_message_bytes, size_bytes);
    assert_true(memcmp(record.last_message, pattern, size_bytes) == 0);
    free(record.last_message);
    free(pattern);
}
