/* The methods that the C tests and grpcio call. Messages are raw bytes.
 *
 *   /test/Echo     replies with the request
 *   /test/Stream   replies with each message, until the client half-closes
 *   /test/Fail     ends with the status in the request: one byte of code, then the message
 *   /test/Hang     never reads or replies
 *   /test/Flood    sends until the call is congested, and again whenever it has drained
 *   /test/Hanging  replies with the number of open Hang calls, in decimal */
#ifndef SHOAL_TESTS_RPC_TEST_SERVICE_H
#define SHOAL_TESTS_RPC_TEST_SERVICE_H

#include "rpc/grpc/service.h"
#include "rpc/net/listener.h"

constexpr size_t FLOOD_MESSAGE_BYTES = 256 * SHOAL_KIB;

typedef struct test_service {
    shoal_listener *listener;
    shoal_service *service;
    char target[SHOAL_ADDRESS_TEXT_BYTES];

    size_t accept_count;
    size_t hang_count;
    shoal_code hang_code;        /* The status of the last Hang call. */
    size_t stream_message_count; /* Messages that Stream has received. */
    size_t flood_bytes;
} test_service;

/* Listens at `address`. The `methods` and `context` of `limits` are ignored. */
shoal_code test_service_start(test_service *server, uv_loop_t *loop, const char *address,
                              shoal_service_options limits, shoal_error *error);

/* Idempotent. */
void test_service_stop(test_service *server);

void send_bytes(shoal_call *call, const void *data, size_t size_bytes);

#endif
