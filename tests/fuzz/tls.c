/* Arbitrary bytes from a peer without the secret never establish a TLS session, on either side. */
#include <sys/socket.h>
#include <unistd.h>

#include "fuzz/fuzz.h"
#include "rpc/tls/session.h"

static void run_handshake(bool is_client, const uint8_t *data, size_t size_bytes)
{
    int fds[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    require(send(fds[1], data, size_bytes, 0) >= 0 && shutdown(fds[1], SHUT_WR) == 0);
    require(shoal_tls_detect(fds[0]) != SHOAL_TLS_DETECTION_PENDING);

    static const shoal_secret secret = {{1}};
    const shoal_tls_options options = {
        .secret = &secret, .protocol = "fuzz", .is_client = is_client};
    shoal_tls_session *session;
    require(shoal_tls_session_new(fds[0], &options, &session, nullptr) == SHOAL_OK);
    shoal_tls_progress progress;
    shoal_code code = shoal_tls_session_handshake(session, &progress, nullptr);
    require(code == SHOAL_UNAUTHENTICATED || code == SHOAL_UNAVAILABLE);
    shoal_tls_session_free(session);
    close(fds[0]);
    close(fds[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    run_handshake(false, data, size_bytes);
    run_handshake(true, data, size_bytes);
    return 0;
}
