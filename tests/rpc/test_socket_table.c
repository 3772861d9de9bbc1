/* The owner of a connection's client socket, through sock_diag and through /proc/net. */
#include <poll.h>
#include <unistd.h>

#include <uv.h>

#include "base/macros.h"
#include "check.h"
#include "rpc/net/socket.h"
#include "rpc/net/socket_table.h"

static const char *const HOSTS[] = {"127.0.0.1", "::1", "::ffff:127.0.0.1"};

typedef struct connection {
    int client_fd;
    int server_fd;
    shoal_address client;
    shoal_address server;
} connection;

static void wait_until_readable(int fd)
{
    assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1), 1);
}

static int listen_on_all_interfaces(void)
{
    shoal_address wildcard;
    assert_true(shoal_address_from_host("", 0, &wildcard));
    int fd;
    assert_int_equal(shoal_socket_listen(&wildcard, &fd, nullptr), SHOAL_OK);
    return fd;
}

static uint16_t get_port(int fd)
{
    shoal_address address = shoal_socket_get_local_address(fd);
    return shoal_address_get_port(&address);
}

/* An IPv4-mapped `host` gives an IPv6 client socket. */
static connection open_connection(const char *host)
{
    int listener = listen_on_all_interfaces();
    shoal_address target = {.v6 = {}};
    assert_true(uv_ip4_addr(host, get_port(listener), &target.v4) == 0 ||
                uv_ip6_addr(host, get_port(listener), &target.v6) == 0);
    connection result;
    assert_int_equal(shoal_socket_connect(&target, &result.client_fd, nullptr), SHOAL_OK);
    wait_until_readable(listener);
    result.server_fd = accept(listener, nullptr, nullptr);
    result.client = shoal_socket_get_peer_address(result.server_fd);
    result.server = shoal_socket_get_local_address(result.server_fd);
    close(listener);
    return result;
}

/* With SHOAL_OK, the owner must be this process's user. */
static void assert_lookup(const connection *tested, shoal_code expected)
{
    uid_t uid = (uid_t)-1;
    assert_int_equal(shoal_socket_table_find_owner(&tested->client, &tested->server, &uid, nullptr),
                     expected);
    assert_int_equal(uid, expected == SHOAL_OK ? geteuid() : (uid_t)-1);
}

/* sock_diag does not find such a socket, so the lookup reads /proc/net. */
TEST(a_socket_that_is_bound_to_an_interface_has_an_owner)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(HOSTS); i++) {
        connection tested = open_connection(HOSTS[i]);
        assert_int_equal(
            setsockopt(tested.client_fd, SOL_SOCKET, SO_BINDTODEVICE, "lo", sizeof "lo"), 0);
        assert_lookup(&tested, SHOAL_OK);
        close(tested.client_fd);
        assert_lookup(&tested, SHOAL_UNAVAILABLE);
        close(tested.server_fd);
    }
}

TEST(a_socket_has_an_owner_until_it_is_closed)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(HOSTS); i++) {
        connection tested = open_connection(HOSTS[i]);
        assert_lookup(&tested, SHOAL_OK);
        shutdown(tested.client_fd, SHUT_WR);
        assert_lookup(&tested, SHOAL_OK);
        close(tested.client_fd);
        assert_lookup(&tested, SHOAL_UNAVAILABLE);
        close(tested.server_fd); /* The client's socket enters TIME_WAIT. */
        assert_lookup(&tested, SHOAL_UNAVAILABLE);
    }
}

TEST(a_reset_connection_is_not_taken_for_another_hosts)
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(HOSTS); i++) {
        connection tested = open_connection(HOSTS[i]);
        setsockopt(tested.client_fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                   sizeof(struct linger));
        close(tested.client_fd);
        wait_until_readable(tested.server_fd);
        assert_lookup(&tested, SHOAL_UNAVAILABLE);
        close(tested.server_fd);
    }
}

TEST(a_listener_on_the_clients_port_is_not_the_client)
{
    int listener = listen_on_all_interfaces();
    connection tested;
    assert_true(shoal_address_from_host("127.0.0.1", 1, &tested.server));
    assert_true(shoal_address_from_host("127.0.0.1", get_port(listener), &tested.client));
    assert_lookup(&tested, SHOAL_UNAVAILABLE);
    assert_true(shoal_address_from_host("203.0.113.7", get_port(listener), &tested.client));
    assert_lookup(&tested, SHOAL_NOT_FOUND);
    close(listener);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_socket_that_is_bound_to_an_interface_has_an_owner),
        cmocka_unit_test(a_socket_has_an_owner_until_it_is_closed),
        cmocka_unit_test(a_reset_connection_is_not_taken_for_another_hosts),
        cmocka_unit_test(a_listener_on_the_clients_port_is_not_the_client),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
