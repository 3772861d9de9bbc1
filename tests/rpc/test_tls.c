/* TLS sessions on socket pairs. The test relays the ciphertext, and so can inspect and alter it. */
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "base/macros.h"
#include "check.h"
#include "rpc/seeded_random.h"
#include "rpc/tls/job_servers.h"
#include "rpc/tls/policy.h"
#include "rpc/tls/session.h"

constexpr int HANDSHAKE_ROUNDS_MAX = 4;
constexpr size_t RECORD_OVERHEAD_BYTES = 5 + 1 + 16; /* Header, content type and tag. */
constexpr size_t KEY_UPDATE_BYTES = RECORD_OVERHEAD_BYTES + 5;
constexpr size_t NO_OFFSET = SIZE_MAX;

typedef struct endpoint {
    shoal_tls_session *session;
    int fd;
    int relay_fd;         /* The other end of `fd`. */
    size_t relayed_bytes; /* Of this endpoint's output. */
    size_t flip_offset;   /* The byte of that output that the relay corrupts. */
    shoal_code code;
    shoal_error error;
} endpoint;

static endpoint client, server;

static void open_endpoint(endpoint *self, const char *secret_text, shoal_tls_options options)
{
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    *self = (endpoint){.fd = fds[0], .relay_fd = fds[1], .flip_offset = NO_OFFSET};
    shoal_secret secret = shoal_secret_from_text(secret_text);
    options.secret = &secret;
    options.protocol = options.protocol != nullptr ? options.protocol : "test";
    options.is_client = self == &client;
    assert_ok(shoal_tls_session_new(self->fd, &options, &self->session, &self->error),
              &self->error);
}

static void close_endpoint(endpoint *self)
{
    if (self->session != nullptr) {
        shoal_tls_session_free(self->session);
        close(self->fd);
        close(self->relay_fd);
        self->session = nullptr;
    }
}

static int close_endpoints(void **)
{
    close_endpoint(&client);
    close_endpoint(&server);
    return 0;
}

/* Moves up to `size_bytes_max` of the output of `source`, as far as `destination` accepts it. */
static void relay_bytes(endpoint *source, const endpoint *destination, size_t size_bytes_max)
{
    static char buffer[64 * SHOAL_KIB];
    ssize_t size_bytes =
        recv(source->relay_fd, buffer, shoal_min(size_bytes_max, sizeof buffer), MSG_PEEK);
    if (size_bytes <= 0) {
        return;
    }
    if (source->flip_offset - source->relayed_bytes < (size_t)size_bytes) {
        buffer[source->flip_offset - source->relayed_bytes] ^= 1;
    }
    size_bytes = send(destination->relay_fd, buffer, (size_t)size_bytes, 0);
    if (size_bytes > 0) {
        source->relayed_bytes += (size_t)recv(source->relay_fd, buffer, (size_t)size_bytes, 0);
    }
}

static bool advance_handshake(endpoint *self)
{
    shoal_tls_progress progress = SHOAL_TLS_AWAITS_READABLE;
    if (self->code == SHOAL_OK) {
        self->code = shoal_tls_session_handshake(self->session, &progress, &self->error);
    }
    return self->code == SHOAL_OK && progress == SHOAL_TLS_ESTABLISHED;
}

/* Returns whether both sessions are established. */
static bool run_handshake(void)
{
    bool is_established = false;
    for (int i = 0; i < HANDSHAKE_ROUNDS_MAX && !is_established; i++) {
        is_established = advance_handshake(&client);
        relay_bytes(&client, &server, SIZE_MAX);
        is_established &= advance_handshake(&server);
        relay_bytes(&server, &client, SIZE_MAX);
    }
    return is_established;
}

static void open_endpoints(uint32_t records_per_key)
{
    close_endpoints(nullptr);
    open_endpoint(&client, "secret", (shoal_tls_options){.records_per_key = records_per_key});
    open_endpoint(&server, "secret", (shoal_tls_options){});
}

static void send_text(const char *text)
{
    struct iovec plaintext = {(char *)text, strlen(text)};
    assert_int_equal(shoal_tls_session_send(client.session, &plaintext, 1), plaintext.iov_len);
}

static ssize_t receive_bytes(void *buffer, size_t size_bytes)
{
    return shoal_tls_session_receive(server.session, &(struct iovec){buffer, size_bytes}, 1);
}

static size_t pick_size(size_t size_bytes_max)
{
    return 1 + get_random_below(shoal_min(size_bytes_max, (size_t)1 << get_random_below(20)));
}

TEST(a_stream_survives_any_fragmentation_and_key_updates)
{
    constexpr size_t total_bytes = 8 * SHOAL_MIB;
    static char sent[total_bytes], received[total_bytes];
    shoal_random_bytes(sent, total_bytes);
    seed_random(0);
    open_endpoints(3);
    assert_true(run_handshake());

    size_t sent_bytes = 0, received_bytes = 0;
    while (received_bytes < total_bytes) {
        if (sent_bytes < total_bytes) {
            size_t size_bytes = pick_size(total_bytes - sent_bytes);
            size_t first_bytes = pick_size(size_bytes);
            struct iovec parts[] = {{sent + sent_bytes, first_bytes},
                                    {sent, 0},
                                    {sent + sent_bytes + first_bytes, size_bytes - first_bytes}};
            ssize_t result = shoal_tls_session_send(client.session, parts, SHOAL_COUNT_OF(parts));
            assert_true(result > 0 || errno == EAGAIN);
            sent_bytes += result > 0 ? (size_t)result : 0;
        }
        relay_bytes(&client, &server, pick_size(SIZE_MAX));
        ssize_t result =
            receive_bytes(received + received_bytes, pick_size(total_bytes - received_bytes));
        assert_true(result > 0 || errno == EAGAIN);
        received_bytes += result > 0 ? (size_t)result : 0;
    }
    assert_memory_equal(sent, received, total_bytes);
}

TEST(the_key_is_updated_after_its_record_limit)
{
    open_endpoints(2);
    assert_true(run_handshake());
    size_t handshake_bytes = client.relayed_bytes;
    for (int i = 0; i < 7; i++) {
        send_text("x");
    }
    relay_bytes(&client, &server, SIZE_MAX);
    assert_int_equal(client.relayed_bytes - handshake_bytes,
                     7 * (1 + RECORD_OVERHEAD_BYTES) + 3 * KEY_UPDATE_BYTES);
    char text[16] = "";
    assert_int_equal(receive_bytes(text, sizeof text), 7);
    assert_string_equal(text, "xxxxxxx");
}

TEST(buffered_input_is_reported_until_it_is_read)
{
    open_endpoints(0);
    assert_true(run_handshake());
    send_text("ab");
    send_text("c");
    relay_bytes(&client, &server, SIZE_MAX);
    for (int i = 0; i < 3; i++) {
        char byte;
        assert_int_equal(shoal_tls_session_has_buffered_input(server.session), i > 0);
        assert_int_equal(receive_bytes(&byte, 1), 1);
        assert_int_equal(byte, 'a' + i);
    }
    assert_false(shoal_tls_session_has_buffered_input(server.session));
}

TEST(no_flipped_byte_of_a_record_is_delivered)
{
    for (size_t offset = 0; offset < strlen("second") + RECORD_OVERHEAD_BYTES; offset++) {
        open_endpoints(0);
        assert_true(run_handshake());
        client.flip_offset =
            client.relayed_bytes + strlen("first") + RECORD_OVERHEAD_BYTES + offset;
        send_text("first");
        send_text("second");
        relay_bytes(&client, &server, SIZE_MAX);
        char text[16] = "";
        assert_int_equal(receive_bytes(text, sizeof text), strlen("first"));
        assert_int_equal(receive_bytes(text, sizeof text), -1);
        assert_true(errno == EBADMSG || shoal_tls_session_awaits_record_end(server.session));
        assert_string_equal(text, "first");
    }
}

TEST(another_secret_or_protocol_fails_on_both_sides)
{
    for (int has_other_secret = 0; has_other_secret <= 1; has_other_secret++) {
        close_endpoints(nullptr);
        open_endpoint(&client, "secret", (shoal_tls_options){});
        open_endpoint(&server, has_other_secret ? "other" : "secret",
                      (shoal_tls_options){.protocol = has_other_secret ? nullptr : "other"});
        assert_false(run_handshake());
        assert_int_equal(client.code, SHOAL_UNAUTHENTICATED);
        assert_int_equal(server.code, SHOAL_UNAUTHENTICATED);
        assert_contains(client.error.message, "secret");
        assert_false(shoal_tls_session_has_valid_hello(server.session));
        assert_int_equal(ERR_peek_error(), 0);
    }
}

TEST(a_valid_hello_does_not_establish_a_session)
{
    open_endpoints(0);
    assert_int_equal(shoal_tls_detect(server.fd), SHOAL_TLS_DETECTION_PENDING);
    assert_false(advance_handshake(&client));
    relay_bytes(&client, &server, SIZE_MAX);
    assert_int_equal(shoal_tls_detect(server.fd), SHOAL_TLS_DETECTION_TLS);
    assert_false(advance_handshake(&server));
    assert_true(shoal_tls_session_has_valid_hello(server.session));
}

/* Returns a server that has a self-signed certificate and no pre-shared key. */
static SSL *create_certificate_server(int fd)
{
    EVP_PKEY *key = EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256");
    X509 *certificate = X509_new();
    X509_gmtime_adj(X509_getm_notBefore(certificate), 0);
    X509_gmtime_adj(X509_getm_notAfter(certificate), 3600);
    assert_true(X509_set_pubkey(certificate, key) && X509_sign(certificate, key, EVP_sha256()));
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());
    SSL *ssl = SSL_new(context);
    assert_true(SSL_use_cert_and_key(ssl, certificate, key, nullptr, 1) && SSL_set_fd(ssl, fd));
    SSL_CTX_free(context);
    X509_free(certificate);
    EVP_PKEY_free(key);
    return ssl;
}

TEST(a_client_refuses_a_server_with_a_certificate)
{
    open_endpoint(&client, "secret", (shoal_tls_options){});
    SSL *mock_server = create_certificate_server(client.relay_fd);
    assert_false(advance_handshake(&client));
    assert_int_equal(SSL_get_error(mock_server, SSL_accept(mock_server)), SSL_ERROR_WANT_READ);
    assert_false(advance_handshake(&client));
    assert_int_equal(client.code, SHOAL_UNAUTHENTICATED);
    assert_contains(client.error.message, "certificate verify failed");
    SSL_free(mock_server);
}

TEST(a_client_refuses_a_plain_text_server)
{
    static const char settings_frame[] = {0, 0, 0, 4, 0, 0, 0, 0, 0};
    open_endpoint(&client, "secret", (shoal_tls_options){});
    assert_int_equal(write(client.relay_fd, settings_frame, sizeof settings_frame),
                     sizeof settings_frame);
    assert_int_equal(shoal_tls_detect(client.fd), SHOAL_TLS_DETECTION_PLAIN_TEXT);
    assert_false(advance_handshake(&client));
    assert_int_equal(client.code, SHOAL_UNAUTHENTICATED);
}

TEST(a_lost_connection_is_not_an_authentication_failure)
{
    open_endpoint(&client, "secret", (shoal_tls_options){});
    shutdown(client.relay_fd, SHUT_WR);
    assert_false(advance_handshake(&client));
    assert_int_equal(client.code, SHOAL_UNAVAILABLE);
}

TEST(an_invalid_setting_is_an_error_and_leaves_encryption_on)
{
    shoal_error error;
    setenv(SHOAL_ENCRYPTION_VARIABLE, "no", 1);
    assert_int_equal(shoal_encryption_check_environment(&error), SHOAL_INVALID_ARGUMENT);
    assert_contains(error.message, "SHOAL_ENCRYPTION: invalid encryption setting \"no\"");
    assert_int_equal(shoal_encryption_read_environment(), SHOAL_ENCRYPTION_ON);
    unsetenv(SHOAL_ENCRYPTION_VARIABLE);
}

TEST(a_task_requires_tls_of_the_servers_that_its_job_serves)
{
    unsetenv("SHOAL_JOB");
    assert_true(shoal_job_servers_requires_tls(22, SHOAL_ENCRYPTION_ON));

    setenv("SHOAL_JOB", "job", 1);
    setenv(SHOAL_SERVER_PORTS_VARIABLE, ",2222,2223,", 1);
    assert_true(shoal_job_servers_requires_tls(2222, SHOAL_ENCRYPTION_ON));
    assert_true(shoal_job_servers_requires_tls(2223, SHOAL_ENCRYPTION_ON));
    assert_false(shoal_job_servers_requires_tls(22, SHOAL_ENCRYPTION_ON));
    assert_true(shoal_job_servers_requires_tls(22, SHOAL_ENCRYPTION_ALWAYS));
}

#define FIXTURE_TEST(name) cmocka_unit_test_teardown(name, close_endpoints)

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_stream_survives_any_fragmentation_and_key_updates),
        FIXTURE_TEST(the_key_is_updated_after_its_record_limit),
        FIXTURE_TEST(buffered_input_is_reported_until_it_is_read),
        FIXTURE_TEST(no_flipped_byte_of_a_record_is_delivered),
        FIXTURE_TEST(another_secret_or_protocol_fails_on_both_sides),
        FIXTURE_TEST(a_valid_hello_does_not_establish_a_session),
        FIXTURE_TEST(a_client_refuses_a_server_with_a_certificate),
        FIXTURE_TEST(a_client_refuses_a_plain_text_server),
        FIXTURE_TEST(a_lost_connection_is_not_an_authentication_failure),
        cmocka_unit_test(an_invalid_setting_is_an_error_and_leaves_encryption_on),
        cmocka_unit_test(a_task_requires_tls_of_the_servers_that_its_job_serves),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
