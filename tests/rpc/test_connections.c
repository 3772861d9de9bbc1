/* The test service with slow, unresponsive, non-gRPC and numerous peers on loopback. */
#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fixture.h"
#include "rpc/net/socket.h"

/* The HTTP/2 connection preface and an empty SETTINGS frame. */
static const char preface[] = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
                              "\0\0\0\4\0\0\0\0\0";

/* The HEADERS frame of a call to /test/Hang on stream 1. */
#define REQUEST(content_type) \
    "\0\0\x24\1\4\0\0\0\1\x83\x86\1\1z\4\x0A/test/Hang\x0F\x10\x10" content_type
static const char grpc_request[] = REQUEST("application/grpc");
static const char json_request[] = REQUEST("application/json");

static int connect_to_server(void)
{
    shoal_address address;
    assert_int_equal(shoal_address_parse(server.target, &address, nullptr), SHOAL_OK);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_int_equal(connect(fd, &address.any, shoal_address_get_size(&address)), 0);
    return fd;
}

#define SEND_LITERAL(fd, literal) \
    assert_int_equal(send(fd, literal, sizeof(literal) - 1, MSG_NOSIGNAL), sizeof(literal) - 1)

/* Discards the available input, and returns whether the server has closed the connection. */
static bool is_closed_by_server(int fd)
{
    char bytes[4096];
    ssize_t received_bytes;
    do {
        received_bytes = recv(fd, bytes, sizeof bytes, MSG_DONTWAIT);
    } while (received_bytes > 0);
    return received_bytes == 0 || errno != EAGAIN;
}

TEST(a_peer_that_violates_http2_is_disconnected)
{
    int http1_client = connect_to_server();
    SEND_LITERAL(http1_client, "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
    int invalid_client = connect_to_server();
    SEND_LITERAL(invalid_client, preface);
    SEND_LITERAL(invalid_client, "\0\0\1\0\0\0\0\0\0data on stream 0");
    RUN_UNTIL(is_closed_by_server(http1_client) && is_closed_by_server(invalid_client));
    close(http1_client);
    close(invalid_client);
    expect_echo(1);
}

TEST(a_request_that_is_not_grpc_starts_no_call)
{
    restart_service((shoal_service_options){.idle_timeout_ms = 200});
    int fd = connect_to_server();
    SEND_LITERAL(fd, preface);
    SEND_LITERAL(fd, json_request);
    RUN_UNTIL(is_closed_by_server(fd));
    assert_int_equal(server.hang_code, SHOAL_OK);
    close(fd);
}

TEST(a_slow_peer_blocks_no_other_call_and_its_fin_ends_its_call)
{
    int fd = connect_to_server();
    SEND_LITERAL(fd, preface);
    for (size_t i = 0; i < sizeof grpc_request - 1; i++) {
        assert_int_equal(server.hang_count, 0);
        assert_int_equal(send(fd, &grpc_request[i], 1, MSG_NOSIGNAL), 1);
        expect_echo(1);
    }
    RUN_UNTIL(server.hang_count == 1);
    shutdown(fd, SHUT_WR);
    RUN_UNTIL(server.hang_count == 0);
    assert_int_equal(server.hang_code, SHOAL_UNAVAILABLE);
    close(fd);
}

TEST(a_stopping_service_does_not_wait_for_a_peer_that_never_reads)
{
    int fd = connect_to_server();
    SEND_LITERAL(fd, preface);
    SEND_LITERAL(fd, "\0\0\x25\1\4\0\0\0\1\x83\x86\1\1z\4\x0B/test/Flood\x0F\x10\x10"
                     "application/grpc");
    RUN_UNTIL(server.flood_bytes > 0);
    test_service_stop(&server);
    RUN_UNTIL(is_closed_by_server(fd));
    assert_in_range(server.flood_bytes, 1, 2 * SHOAL_MIB);
    close(fd);
}

/* Stops the service, and returns a socket that listens at its address. */
static int replace_service_with_listener(void)
{
    shoal_address address;
    int fd = -1;
    test_service_stop(&server);
    assert_int_equal(shoal_address_parse(server.target, &address, nullptr), SHOAL_OK);
    assert_int_equal(shoal_socket_listen(&address, &fd, nullptr), SHOAL_OK);
    return fd;
}

TEST(a_call_to_an_unresponsive_server_times_out)
{
    int fd = replace_service_with_listener();
    call_record record;
    start_call(&record, (shoal_call_options){.path = "/test/Echo", .timeout_ms = 50});
    expect_end(&record, SHOAL_DEADLINE_EXCEEDED);
    assert_false(record.started);
    close(fd);
}

/* Accepts a connection, waits until it has carried `text`, and refuses all its streams. Returns the
 * connection's socket. */
static int refuse_with_goaway(int listener, const char *text)
{
    int fd;
    RUN_UNTIL((fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)) >= 0);
    SEND_LITERAL(fd, "\0\0\0\4\0\0\0\0\0"); /* SETTINGS. */
    char received[4096];
    ssize_t received_bytes = 0;
    while (received_bytes <= 0 || memmem(received, received_bytes, text, strlen(text)) == nullptr) {
        run_loop_once();
        received_bytes = recv(fd, received, sizeof received, MSG_DONTWAIT | MSG_PEEK);
    }
    SEND_LITERAL(fd, "\0\0\x08\7\0\0\0\0\0\0\0\0\0\0\0\0\0"); /* GOAWAY, last stream 0. */
    return fd;
}

static void start_echo(call_record *record, const char *text)
{
    start_call(record, (shoal_call_options){.path = "/test/Echo"});
    shoal_call_send_slices(record->call, &(shoal_byte_slice){text, strlen(text), {}}, 1);
    shoal_call_half_close(record->call);
}

TEST(a_call_that_goaway_refused_is_retried)
{
    int listener = replace_service_with_listener();
    call_record record;
    start_echo(&record, "the request");
    int fd = refuse_with_goaway(listener, "the request");
    close(listener);
    restart_service((shoal_service_options){});

    RUN_UNTIL(record.ended);
    assert_int_equal(record.message_count, 1);
    assert_int_equal(record.last_message_bytes, strlen("the request"));
    assert_memory_equal(record.last_message, "the request", record.last_message_bytes);
    expect_end(&record, SHOAL_OK);
    close(fd);
}

TEST(a_refused_call_is_retried_only_once)
{
    int listener = replace_service_with_listener();
    call_record record;
    start_echo(&record, "the request");
    int first = refuse_with_goaway(listener, "the request");
    int second = refuse_with_goaway(listener, "the request");
    expect_end(&record, SHOAL_UNAVAILABLE);
    close(first);
    close(second);
    close(listener);
}

TEST(the_error_for_a_port_in_use_has_the_address)
{
    shoal_error error;
    test_service second;
    assert_int_equal(
        test_service_start(&second, &loop, server.target, (shoal_service_options){}, &error),
        SHOAL_UNAVAILABLE);
    assert_contains(error.message, server.target);
    assert_contains(error.message, "in use");
}

TEST(accepting_pauses_while_descriptors_are_exhausted)
{
    int waiting = connect_to_server();
    struct rlimit original;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &original), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, original.rlim_max}), 0);

    call_record record;
    start_call(&record, (shoal_call_options){.path = "/test/Echo"});
    RUN_UNTIL(record.ended);
    /* If the listener were spinning, these iterations would not block. */
    uint64_t start_ms = uv_now(&loop);
    for (int i = 0; i < 20; i++) {
        run_loop_once();
    }
    uint64_t elapsed_ms = uv_now(&loop) - start_ms;
    size_t accept_count = server.accept_count;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &original), 0);

    expect_end(&record, SHOAL_UNAVAILABLE);
    assert_int_equal(accept_count, 0);
    assert_true(elapsed_ms >= 50);
    RUN_UNTIL(server.accept_count == 1);
    expect_echo(1);
    close(waiting);
}

TEST(a_thousand_connections_are_served_concurrently)
{
    constexpr size_t CONNECTION_COUNT = 1000;
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = limit.rlim_max;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);

    static shoal_channel *channels[CONNECTION_COUNT];
    static call_record record[CONNECTION_COUNT];
    shoal_channel *original = channel;
    for (size_t i = 0; i < CONNECTION_COUNT; i++) {
        assert_int_equal(shoal_channel_new(&loop, server.target, 0, &channels[i], nullptr),
                         SHOAL_OK);
        channel = channels[i];
        start_call(&record[i], (shoal_call_options){.path = "/test/Stream"});
        send_bytes(record[i].call, &i, sizeof i);
    }
    channel = original;

    for (size_t i = 0; i < CONNECTION_COUNT; i++) {
        RUN_UNTIL(record[i].message_count == 1);
        assert_memory_equal(record[i].last_message, &i, sizeof i);
    }
    assert_int_equal(server.accept_count, CONNECTION_COUNT);
    test_service_stop(&server);
    for (size_t i = 0; i < CONNECTION_COUNT; i++) {
        expect_end(&record[i], SHOAL_UNAVAILABLE);
        shoal_channel_close(channels[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_peer_that_violates_http2_is_disconnected),
        FIXTURE_TEST(a_request_that_is_not_grpc_starts_no_call),
        FIXTURE_TEST(a_slow_peer_blocks_no_other_call_and_its_fin_ends_its_call),
        FIXTURE_TEST(a_stopping_service_does_not_wait_for_a_peer_that_never_reads),
        FIXTURE_TEST(a_call_to_an_unresponsive_server_times_out),
        FIXTURE_TEST(a_call_that_goaway_refused_is_retried),
        FIXTURE_TEST(a_refused_call_is_retried_only_once),
        FIXTURE_TEST(the_error_for_a_port_in_use_has_the_address),
        FIXTURE_TEST(accepting_pauses_while_descriptors_are_exhausted),
        FIXTURE_TEST(a_thousand_connections_are_served_concurrently),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
