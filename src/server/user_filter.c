#include "server/user_filter.h"

#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "rpc/net/socket.h"
#include "rpc/net/socket_table.h"

static int get_tcp_state(int fd)
{
    struct tcp_info info;
    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0
               ? info.tcpi_state
               : TCP_CLOSE;
}

static bool is_connected(int fd)
{
    int state = get_tcp_state(fd);
    return state == TCP_ESTABLISHED || state == TCP_CLOSE_WAIT;
}

/* A connection that was reset may still have data to read, while the socket that was looked up
 * belongs to a newer connection between the same addresses. */
static void admit_unless_reset(shoal_user_filter *filter, int fd)
{
    if (is_connected(fd)) {
        filter->options.on_admitted(filter->options.context, fd);
    } else {
        close(fd);
    }
}

static void refuse_user(shoal_user_filter *filter, int fd, const shoal_address *peer,
                        const char *user)
{
    char host[SHOAL_ADDRESS_TEXT_BYTES];
    shoal_refusal_log_write(filter->options.refusal_log,
                            "the user %s at %s, who is not this server's owner; --allow-user %s "
                            "admits that user",
                            user, shoal_address_format_host(peer, host), user);
    close(fd);
}

/* A peer that has already disconnected, as a port probe does, is not logged. */
static void refuse_unknown_user(shoal_user_filter *filter, int fd, const shoal_address *peer,
                                const char *reason)
{
    if (get_tcp_state(fd) == TCP_ESTABLISHED) {
        char host[SHOAL_ADDRESS_TEXT_BYTES];
        shoal_refusal_log_write(filter->options.refusal_log, "%s, whose user is unknown: %s",
                                shoal_address_format_host(peer, host), reason);
    }
    close(fd);
}

static void on_reply(void *context, int fd, const shoal_address *peer,
                     Shoal__OwnerReply__Result result, const char *text)
{
    shoal_user_filter *filter = context;
    switch (result) {
    case SHOAL__OWNER_REPLY__RESULT__FOREIGN_HOST:
        filter->options.on_foreign_host(filter->options.context, fd, peer);
        break;
    case SHOAL__OWNER_REPLY__RESULT__JOB_USER:
        admit_unless_reset(filter, fd);
        break;
    case SHOAL__OWNER_REPLY__RESULT__OTHER_USER:
        if (shoal_user_allowlist_contains_name(&filter->options.settings->user_allowlist, text)) {
            admit_unless_reset(filter, fd);
        } else {
            refuse_user(filter, fd, peer, text);
        }
        break;
    default:
        refuse_unknown_user(filter, fd, peer, text);
        break;
    }
}

static void reserve_spare_fd(shoal_user_filter *filter)
{
    filter->spare_fd = eventfd(0, EFD_CLOEXEC);
}

static void release_spare_fd(shoal_user_filter *filter)
{
    if (filter->spare_fd >= 0) {
        close(filter->spare_fd);
    }
}

void shoal_user_filter_init(shoal_user_filter *filter, uv_loop_t *loop,
                            const shoal_user_filter_options *options)
{
    filter->options = *options;
    reserve_spare_fd(filter);
    shoal_vouching_client_init(&filter->vouching, loop, options->settings->driver_address,
                               &options->settings->job_secret, on_reply, filter);
}

void shoal_user_filter_check(shoal_user_filter *filter, int fd, const shoal_address *peer)
{
    if (!is_connected(fd)) { /* Searching for a socket that no longer exists is slow. */
        close(fd);
        return;
    }
    const shoal_server_settings *settings = filter->options.settings;
    shoal_address local = shoal_socket_get_local_address(fd);
    uid_t uid;
    shoal_error error;
    release_spare_fd(filter);
    shoal_code code = shoal_socket_table_find_owner(peer, &local, &uid, &error);
    reserve_spare_fd(filter);
    if (code == SHOAL_NOT_FOUND && shoal_server_settings_is_in_job(settings)) {
        shoal_vouching_client_query(&filter->vouching, fd, peer);
    } else if (code == SHOAL_NOT_FOUND) {
        filter->options.on_foreign_host(filter->options.context, fd, peer);
    } else if (code != SHOAL_OK) {
        refuse_unknown_user(filter, fd, peer, error.message);
    } else if (shoal_user_allowlist_contains_id(&settings->user_allowlist, uid)) {
        admit_unless_reset(filter, fd);
    } else {
        char user[SHOAL_USER_NAME_BYTES];
        shoal_user_get_name(uid, user);
        refuse_user(filter, fd, peer, user);
    }
}

void shoal_user_filter_close(shoal_user_filter *filter)
{
    shoal_vouching_client_close(&filter->vouching);
    release_spare_fd(filter);
}
