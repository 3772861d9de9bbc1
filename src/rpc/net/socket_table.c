#include "rpc/net/socket_table.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "rpc/net/interfaces.h"

constexpr size_t LINE_BYTES = 256;
constexpr size_t PROC_ADDRESS_BYTES = sizeof "00000000000000000000000000000000:0000";
constexpr uid_t DEFAULT_OVERFLOW_UID = 65534;

typedef struct socket_entry {
    unsigned long state; /* TCP_ESTABLISHED and so on. */
    uid_t uid;
    bool has_inode; /* False once every process has closed the socket. */
} socket_entry;

/* ---- sock_diag ---- */

static void copy_host_words(const shoal_address *address, uint32_t words[4])
{
    if (address->any.sa_family == AF_INET6) {
        memcpy(words, &address->v6.sin6_addr, sizeof address->v6.sin6_addr);
    } else {
        words[0] = address->v4.sin_addr.s_addr;
    }
}

static bool find_with_netlink(const shoal_address *client, const shoal_address *server,
                              socket_entry *out)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        {.nlmsg_len = sizeof request,
         .nlmsg_type = SOCK_DIAG_BY_FAMILY,
         .nlmsg_flags = NLM_F_REQUEST},
        {.sdiag_family = (uint8_t)client->any.sa_family,
         .sdiag_protocol = IPPROTO_TCP,
         .idiag_states = UINT32_MAX,
         .id = {.idiag_sport = htons(shoal_address_get_port(client)),
                .idiag_dport = htons(shoal_address_get_port(server)),
                .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}},
    };
    copy_host_words(client, request.body.id.idiag_src);
    copy_host_words(server, request.body.id.idiag_dst);

    /* The kernel queues its one reply before send() returns. recv() discards the attributes that
     * follow `body`. If no connection matches, the reply may describe a listening socket. */
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } reply;
    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (fd < 0) {
        return false;
    }
    bool has_reply = send(fd, &request, sizeof request, 0) == sizeof request &&
                     recv(fd, &reply, sizeof reply, MSG_DONTWAIT) == sizeof reply;
    close(fd);
    if (!has_reply || reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY ||
        reply.body.idiag_state == TCP_LISTEN) {
        return false;
    }
    *out =
        (socket_entry){reply.body.idiag_state, reply.body.idiag_uid, reply.body.idiag_inode != 0};
    return true;
}

/* ---- /proc/net ---- */

/* Formats `address` as the table of `family` does. An IPv6 socket may have an IPv4 address. */
static void format_proc_address(const shoal_address *address, int family,
                                char text[PROC_ADDRESS_BYTES])
{
    uint32_t words[4] = {};
    copy_host_words(address, words);
    uint16_t port = shoal_address_get_port(address);
    if (family == AF_INET) {
        snprintf(text, PROC_ADDRESS_BYTES, "%08X:%04X", words[0], port);
    } else if (address->any.sa_family == AF_INET) {
        snprintf(text, PROC_ADDRESS_BYTES, "%016X%08X%08X:%04X", 0, htonl(0xFFFF), words[0], port);
    } else {
        snprintf(text, PROC_ADDRESS_BYTES, "%08X%08X%08X%08X:%04X", words[0], words[1], words[2],
                 words[3], port);
    }
}

static bool find_in_proc_table(int family, const shoal_address *client, const shoal_address *server,
                               socket_entry *out)
{
    enum {
        LOCAL = 1,
        REMOTE = 2,
        STATE = 3,
        UID = 7,
        INODE = 9,
        COLUMN_COUNT
    };
    char client_text[PROC_ADDRESS_BYTES], server_text[PROC_ADDRESS_BYTES];
    format_proc_address(client, family, client_text);
    format_proc_address(server, family, server_text);
    FILE *file = fopen(family == AF_INET ? "/proc/net/tcp" : "/proc/net/tcp6", "re");
    if (file == nullptr) {
        return false;
    }
    bool is_found = false;
    char line[LINE_BYTES];
    while (!is_found && fgets(line, sizeof line, file) != nullptr) {
        char *columns[COLUMN_COUNT], *remainder;
        for (size_t i = 0; i < COLUMN_COUNT; i++) {
            columns[i] = strtok_r(i == 0 ? line : nullptr, " ", &remainder);
        }
        is_found = columns[INODE] != nullptr && strcmp(columns[LOCAL], client_text) == 0 &&
                   strcmp(columns[REMOTE], server_text) == 0;
        if (is_found) {
            *out = (socket_entry){strtoul(columns[STATE], nullptr, 16),
                                  (uid_t)strtoul(columns[UID], nullptr, 10),
                                  strtoull(columns[INODE], nullptr, 10) != 0};
        }
    }
    fclose(file);
    return is_found;
}

/* Slower than sock_diag, but it also finds a socket that is bound to an interface, and works in
 * emulators and sandboxes that lack sock_diag. */
static bool find_in_proc(const shoal_address *client, const shoal_address *server,
                         socket_entry *out)
{
    return (client->any.sa_family == AF_INET && find_in_proc_table(AF_INET, client, server, out)) ||
           find_in_proc_table(AF_INET6, client, server, out);
}

/* ---- Ownership ---- */

/* Returns the number in `column` of the first line of `path`, or `fallback` if it is unreadable. */
static unsigned long read_number(const char *path, int column, unsigned long fallback)
{
    FILE *file = fopen(path, "re");
    if (file == nullptr) {
        return fallback;
    }
    char line[LINE_BYTES];
    char *cursor = fgets(line, sizeof line, file);
    fclose(file);
    unsigned long number = fallback;
    for (int i = 0; cursor != nullptr && i <= column; i++) {
        number = strtoul(cursor, &cursor, 10);
    }
    return number;
}

/* The kernel reports one id for all users that this user namespace does not map. */
static bool is_ambiguous(uid_t uid)
{
    return uid == read_number("/proc/sys/kernel/overflowuid", 0, DEFAULT_OVERFLOW_UID) &&
           read_number("/proc/self/uid_map", 2, 0) != UINT32_MAX;
}

/* A socket that is closed or in TIME_WAIT may be reported as root's. */
static bool is_open_connection(const socket_entry *entry)
{
    return entry->has_inode && (entry->state == TCP_ESTABLISHED || entry->state == TCP_FIN_WAIT1 ||
                                entry->state == TCP_FIN_WAIT2);
}

shoal_code shoal_socket_table_find_owner(const shoal_address *client, const shoal_address *server,
                                         uid_t *out, shoal_error *error)
{
    shoal_address source = shoal_address_unmap_v4(client);
    shoal_address destination = shoal_address_unmap_v4(server);
    socket_entry entry;
    if (!find_with_netlink(&source, &destination, &entry)) {
        bool is_local;
        SHOAL_TRY(shoal_interfaces_contain(&source, &is_local, error));
        if (!is_local) {
            return shoal_fail(error, SHOAL_NOT_FOUND, "its address is not one of this host's");
        }
        if (!find_in_proc(&source, &destination, &entry)) {
            return shoal_fail(error, SHOAL_UNAVAILABLE,
                              "its host has no such socket, as with NAT or a container's network");
        }
    }
    if (!is_open_connection(&entry)) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "its socket is closed");
    }
    if (is_ambiguous(entry.uid)) {
        return shoal_fail(error, SHOAL_UNAVAILABLE,
                          "uid %u stands for every user outside the user namespace", entry.uid);
    }
    *out = entry.uid;
    return SHOAL_OK;
}
