/* The authenticated client and server, on one loop and a loopback socket. test_driver_auth.c covers
 * clients that send an invalid handshake. */
#include "base/clock.h"
#include "base/error.h"
#include "check.h"
#include "control/auth_client.h"
#include "control/auth_server.h"
#include "proto/agent.pb-c.h"
#include "proto/control.pb-c.h"
#include "proto/log_service.pb-c.h"
#include "rpc/grpc/service.h"
#include "rpc/net/listener.h"
#include "rpc/net/socket.h"
#include "rpc/oneof.h"

constexpr size_t HANDSHAKE_BYTES_MAX = 256;
constexpr uint64_t TEST_TIMEOUT_MS = 60000;

typedef struct test_fixture {
    uv_loop_t loop;
    char address[SHOAL_ADDRESS_TEXT_BYTES];
    shoal_listener *listener;
    shoal_auth_server *server;
    shoal_service *mock_server; /* If set, it gets the connections instead of `server`. */

    /* What the server's methods have received. */
    const ProtobufCMessageDescriptor *request_type;
    shoal_call *server_call;
    size_t server_message_count;
    bool server_call_ended;
    bool close_on_request;

    /* The client, and what it has received. */
    shoal_auth_client client;
    const shoal_auth_protocol *protocol;
    shoal_encryption encryption;
    char *role;              /* Sent in Join. */
    shoal_code message_code; /* Returned by the client's `on_message`. */
    size_t client_message_count;
    bool client_ended;
    shoal_error status;
} test_fixture;

static test_fixture fixture;

#define RUN_UNTIL(condition)                                      \
    for (uint64_t start_ms = shoal_now_ms(); !(condition);) {     \
        assert_true(shoal_now_ms() - start_ms < TEST_TIMEOUT_MS); \
        uv_run(&fixture.loop, UV_RUN_NOWAIT);                     \
    }

/* ---- The server ---- */

static void on_server_message(shoal_call *, void *, shoal_message *)
{
    fixture.server_message_count++;
}

static void on_server_end(shoal_call *, void *, const shoal_error *)
{
    fixture.server_call_ended = true;
}

static void close_server(void)
{
    shoal_auth_server_close(fixture.server);
    fixture.server = nullptr;
}

static void on_request(shoal_call *call, void *context, const void *envelope)
{
    static const shoal_call_callbacks callbacks = {
        .streaming = true, .on_message = on_server_message, .on_end = on_server_end};
    assert_ptr_equal(context, &fixture);
    shoal_call_set_callbacks(call, &callbacks, nullptr);
    fixture.server_call = call;
    fixture.request_type = ((const ProtobufCMessage *)envelope)->descriptor;
    if (fixture.close_on_request) {
        close_server();
    }
}

static void start_server(uint64_t handshake_timeout_ms)
{
    static const shoal_auth_method methods[] = {{&shoal_member_protocol, on_request},
                                                {&shoal_agent_protocol, on_request},
                                                {&shoal_owner_protocol, on_request},
                                                {&shoal_log_protocol, on_request}};
    const shoal_auth_server_options options = {.methods = methods,
                                               .method_count = SHOAL_COUNT_OF(methods),
                                               .context = &fixture,
                                               .secret = shoal_secret_from_text("secret"),
                                               .handshake_bytes_max = HANDSHAKE_BYTES_MAX,
                                               .handshake_timeout_ms = handshake_timeout_ms,
                                               .calls_max = 1};
    shoal_error error;
    assert_ok(shoal_auth_server_new(&fixture.loop, &options, &fixture.server, &error), &error);
}

static void on_accept(void *, int fd, const shoal_address *)
{
    if (fixture.mock_server != nullptr) {
        shoal_service_adopt(fixture.mock_server, fd);
    } else {
        shoal_auth_server_adopt(fixture.server, fd);
    }
}

/* ---- The client ---- */

static void send_join(ProtobufCBinaryData proof)
{
    Shoal__Join join = SHOAL__JOIN__INIT;
    join.proof = proof;
    join.role = fixture.role;
    shoal_auth_client_send(&fixture.client, &SHOAL_FROM_MEMBER(JOIN, join, &join).base);
}

static shoal_code send_request(void *, ProtobufCBinaryData proof, shoal_error *)
{
    shoal_auth_client *client = &fixture.client;
    if (fixture.protocol == &shoal_member_protocol) {
        send_join(proof);
    } else if (fixture.protocol == &shoal_agent_protocol) {
        Shoal__Offer offer = SHOAL__OFFER__INIT;
        offer.proof = proof;
        shoal_auth_client_send(client, &SHOAL_FROM_AGENT(OFFER, offer, &offer).base);
    } else if (fixture.protocol == &shoal_owner_protocol) {
        Shoal__Command command = SHOAL__COMMAND__INIT;
        command.proof = proof;
        shoal_auth_client_send(client, &SHOAL_FROM_OWNER(COMMAND, command, &command).base);
    } else {
        Shoal__FromReader__Request request = SHOAL__FROM_READER__REQUEST__INIT;
        request.proof = proof;
        shoal_auth_client_send(client, &SHOAL_FROM_READER(REQUEST, request, &request).base);
    }
    return SHOAL_OK;
}

static shoal_code on_client_message(void *, shoal_message *, shoal_error *error)
{
    fixture.client_message_count++;
    return fixture.message_code == SHOAL_OK ? SHOAL_OK
                                            : shoal_fail(error, fixture.message_code, "rejected");
}

static void on_client_end(void *, const shoal_error *status)
{
    assert_false(fixture.client_ended);
    assert_false(shoal_auth_client_is_open(&fixture.client));
    fixture.client_ended = true;
    fixture.status = *status;
}

static shoal_code open_client_at(const char *address, const shoal_auth_protocol *protocol,
                                 const char *secret)
{
    static const shoal_auth_client_callbacks callbacks = {send_request, on_client_message,
                                                          on_client_end};
    const shoal_auth_client_options options = {.protocol = protocol,
                                               .address = address,
                                               .secret = shoal_secret_from_text(secret),
                                               .encryption = fixture.encryption,
                                               .callbacks = &callbacks};
    fixture.protocol = protocol;
    fixture.server_call = nullptr;
    fixture.client_ended = false;
    return shoal_auth_client_open(&fixture.client, &fixture.loop, &options, nullptr);
}

static void open_client(const shoal_auth_protocol *protocol, const char *secret)
{
    assert_int_equal(open_client_at(fixture.address, protocol, secret), SHOAL_OK);
}

/* Starts a server and a client, and waits for the request to arrive. */
static void authenticate_client(const shoal_auth_protocol *protocol)
{
    start_server(TEST_TIMEOUT_MS);
    open_client(protocol, "secret");
    RUN_UNTIL(fixture.server_call != nullptr);
}

static void expect_client_end(shoal_code code, const char *message_part)
{
    RUN_UNTIL(fixture.client_ended);
    assert_contains(fixture.status.message, message_part);
    assert_int_equal(fixture.status.code, code);
}

static void send_reply(shoal_call *call, void *)
{
    Shoal__Reply reply = SHOAL__REPLY__INIT;
    shoal_call_send(call, &SHOAL_TO_OWNER(REPLY, reply, &reply).base);
}

/* ---- Tests ---- */

static int set_up(void **)
{
    fixture = (test_fixture){.role = "worker"};
    assert_int_equal(uv_loop_init(&fixture.loop), 0);
    shoal_error error;
    shoal_address address;
    int fd;
    assert_ok(shoal_address_parse("127.0.0.1:0", &address, &error), &error);
    assert_ok(shoal_socket_listen(&address, &fd, &error), &error);
    address = shoal_socket_get_local_address(fd);
    shoal_address_format(&address, fixture.address);
    assert_ok(shoal_listener_new(&fixture.loop, fd, on_accept, nullptr, &fixture.listener, &error),
              &error);
    return 0;
}

/* Fails if a handle is left open. */
static int tear_down(void **)
{
    shoal_auth_client_close(&fixture.client);
    shoal_listener_close(fixture.listener);
    shoal_service_close(fixture.mock_server);
    close_server();
    uv_run(&fixture.loop, UV_RUN_DEFAULT);
    return uv_loop_close(&fixture.loop);
}

TEST(every_protocol_authenticates_both_sides)
{
    const shoal_auth_protocol *protocols[] = {&shoal_member_protocol, &shoal_agent_protocol,
                                              &shoal_owner_protocol, &shoal_log_protocol};
    start_server(TEST_TIMEOUT_MS);
    for (size_t i = 0; i < SHOAL_COUNT_OF(protocols); i++) {
        open_client(protocols[i], "secret");
        assert_false(shoal_auth_client_is_authenticated(&fixture.client));
        RUN_UNTIL(fixture.server_call != nullptr);
        assert_ptr_equal(fixture.request_type, protocols[i]->client_envelope);
        assert_true(shoal_auth_client_is_authenticated(&fixture.client));
        assert_false(shoal_auth_server_has_handshakes(fixture.server));
        shoal_call_finish(fixture.server_call, nullptr);
        expect_client_end(SHOAL_OK, "");
    }
    assert_int_equal(fixture.client_message_count, 0);
    assert_int_equal(fixture.server_message_count, 0);
}

TEST(a_wrong_secret_fails_before_the_request_is_sent)
{
    start_server(TEST_TIMEOUT_MS);
    open_client(&shoal_owner_protocol, "wrong");
    expect_client_end(SHOAL_UNAUTHENTICATED, "secret");
    assert_false(shoal_auth_client_is_authenticated(&fixture.client));
    RUN_UNTIL(!shoal_auth_server_has_handshakes(fixture.server));
    assert_null(fixture.server_call);
}

TEST(tls_replaces_the_hmac_handshake)
{
    fixture.encryption = SHOAL_ENCRYPTION_ALWAYS;
    authenticate_client(&shoal_owner_protocol);
    assert_true(shoal_call_is_encrypted(fixture.server_call));
    assert_true(shoal_auth_client_is_authenticated(&fixture.client));
    for (int i = 0; i < 100000; i++) { /* Several read buffers of input. */
        send_reply(fixture.server_call, nullptr);
    }
    shoal_call_finish(fixture.server_call, nullptr);
    expect_client_end(SHOAL_OK, "");
    assert_int_equal(fixture.client_message_count, 100000);
}

TEST(a_connection_within_a_host_is_not_encrypted)
{
    authenticate_client(&shoal_owner_protocol);
    assert_false(shoal_call_is_encrypted(fixture.server_call));
}

TEST(a_wrong_secret_fails_the_tls_handshake)
{
    fixture.encryption = SHOAL_ENCRYPTION_ALWAYS;
    start_server(TEST_TIMEOUT_MS);
    open_client(&shoal_owner_protocol, "wrong");
    expect_client_end(SHOAL_UNAUTHENTICATED, "TLS handshake");
    assert_null(fixture.server_call);
}

TEST(the_client_rejects_a_message_before_the_challenge)
{
    static shoal_method method = {.callbacks = {.streaming = true, .on_start = send_reply}};
    method.path = shoal_owner_protocol.path;
    const shoal_service_options options = {.methods = &method, .method_count = 1};
    assert_int_equal(shoal_service_new(&fixture.loop, &options, &fixture.mock_server, nullptr),
                     SHOAL_OK);
    open_client(&shoal_owner_protocol, "secret");
    expect_client_end(SHOAL_UNAUTHENTICATED, "expected message 'challenge', received 'reply'");
    assert_int_equal(fixture.client_message_count, 0);
}

TEST(the_client_rejects_a_second_challenge)
{
    authenticate_client(&shoal_owner_protocol);
    Shoal__Challenge challenge = SHOAL__CHALLENGE__INIT;
    shoal_call_send(fixture.server_call, &SHOAL_TO_OWNER(CHALLENGE, challenge, &challenge).base);
    expect_client_end(SHOAL_UNAUTHENTICATED, "second challenge");
    assert_int_equal(fixture.client_message_count, 0);
}

TEST(a_callback_error_ends_the_stream_on_both_sides)
{
    authenticate_client(&shoal_owner_protocol);
    fixture.message_code = SHOAL_DATA_LOSS;
    send_reply(fixture.server_call, nullptr);
    send_reply(fixture.server_call, nullptr);
    expect_client_end(SHOAL_DATA_LOSS, "rejected");
    RUN_UNTIL(fixture.server_call_ended);
    assert_int_equal(fixture.client_message_count, 1);
}

TEST(closing_the_client_runs_no_callback)
{
    authenticate_client(&shoal_owner_protocol);
    send_reply(fixture.server_call, nullptr);
    shoal_auth_client_close(&fixture.client);
    assert_int_equal(shoal_auth_client_get_socket(&fixture.client), -1);
    RUN_UNTIL(fixture.server_call_ended);
    assert_int_equal(fixture.client_message_count, 0);
    assert_false(fixture.client_ended);
}

TEST(an_invalid_address_leaves_the_client_closed)
{
    assert_int_equal(open_client_at("no port", &shoal_owner_protocol, "secret"),
                     SHOAL_INVALID_ARGUMENT);
    assert_false(shoal_auth_client_is_open(&fixture.client));
}

TEST(the_message_limit_rises_only_after_authentication)
{
    static char long_role[2 * HANDSHAKE_BYTES_MAX];
    memset(long_role, 'x', sizeof long_role - 1);
    authenticate_client(&shoal_member_protocol);
    fixture.role = long_role;
    send_join((ProtobufCBinaryData){});
    RUN_UNTIL(fixture.server_message_count == 1);
    shoal_auth_client_close(&fixture.client);

    open_client(&shoal_member_protocol, "secret");
    expect_client_end(SHOAL_RESOURCE_EXHAUSTED, "exceeds the limit");
    assert_null(fixture.server_call);
}

TEST(the_server_times_out_an_incomplete_handshake)
{
    start_server(1000);
    open_client(&shoal_owner_protocol, "secret");
    shoal_auth_client_pause(&fixture.client);
    RUN_UNTIL(shoal_auth_server_has_handshakes(fixture.server));
    RUN_UNTIL(!shoal_auth_server_has_handshakes(fixture.server));
    shoal_auth_client_resume(&fixture.client);
    expect_client_end(SHOAL_DEADLINE_EXCEEDED, "deadline");
    assert_null(fixture.server_call);
}

TEST(closing_the_server_ends_an_incomplete_handshake)
{
    start_server(TEST_TIMEOUT_MS);
    open_client(&shoal_owner_protocol, "secret");
    RUN_UNTIL(shoal_auth_server_has_handshakes(fixture.server));
    close_server();
    expect_client_end(SHOAL_UNAVAILABLE, "");
    assert_null(fixture.server_call);
}

TEST(a_method_can_close_the_server)
{
    fixture.close_on_request = true;
    authenticate_client(&shoal_owner_protocol);
    expect_client_end(SHOAL_UNAVAILABLE, "stopping");
    RUN_UNTIL(fixture.server_call_ended);
}

#define FIXTURE_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(every_protocol_authenticates_both_sides),
        FIXTURE_TEST(a_wrong_secret_fails_before_the_request_is_sent),
        FIXTURE_TEST(tls_replaces_the_hmac_handshake),
        FIXTURE_TEST(a_connection_within_a_host_is_not_encrypted),
        FIXTURE_TEST(a_wrong_secret_fails_the_tls_handshake),
        FIXTURE_TEST(the_client_rejects_a_message_before_the_challenge),
        FIXTURE_TEST(the_client_rejects_a_second_challenge),
        FIXTURE_TEST(a_callback_error_ends_the_stream_on_both_sides),
        FIXTURE_TEST(closing_the_client_runs_no_callback),
        FIXTURE_TEST(an_invalid_address_leaves_the_client_closed),
        FIXTURE_TEST(the_message_limit_rises_only_after_authentication),
        FIXTURE_TEST(the_server_times_out_an_incomplete_handshake),
        FIXTURE_TEST(closing_the_server_ends_an_incomplete_handshake),
        FIXTURE_TEST(a_method_can_close_the_server),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
