/* A test service and a channel to it, on one loop that the test runs explicitly. */
#ifndef SHOAL_TESTS_RPC_FIXTURE_H
#define SHOAL_TESTS_RPC_FIXTURE_H

#include "check.h"
#include "rpc/grpc/channel.h"
#include "test_service.h"

constexpr size_t FIXTURE_MESSAGE_BYTES_MAX = 40 * SHOAL_MIB;

extern uv_loop_t loop;
extern test_service server;
extern shoal_channel *channel;

int fixture_start(void **state);
int fixture_stop(void **state); /* Fails if a handle is left open on the loop. */
#define FIXTURE_TEST(name) cmocka_unit_test_setup_teardown(name, fixture_start, fixture_stop)

/* Restarts the service at the same address, with new `limits`. */
void restart_service(shoal_service_options limits);

/* Runs one loop iteration, which blocks for at most 10 ms. Fails a test that has run for a
 * minute. */
void run_loop_once(void);
#define RUN_UNTIL(condition) \
    while (!(condition)) {   \
        run_loop_once();     \
    }

/* The callbacks that a client's call has received. */
typedef struct call_record {
    shoal_call *call;
    bool started;
    size_t message_count;
    uint8_t *last_message; /* Freed by expect_end(), or by the test. */
    size_t last_message_bytes;
    bool ended;
    shoal_error status;
} call_record;

extern const shoal_call_callbacks unary_callbacks;
extern const shoal_call_callbacks stream_callbacks;

/* Starts a call that is recorded in `record`. `options.callbacks` defaults to
 * `stream_callbacks`. */
void start_call(call_record *record, shoal_call_options options);

/* Waits for the call to end, asserts that its status has `code`, and frees its last message. */
void expect_end(call_record *record, shoal_code code);

/* Asserts that /test/Echo returns a message of `size_bytes` unchanged. */
void expect_echo(size_t size_bytes);

/* Returns `size_bytes` of data in which no aligned word repeats. The caller frees it. */
uint8_t *new_pattern(size_t size_bytes);

#endif
