/* The protocol between Shoal and the child program that hosts libtensorflow. Its commands are:
 *
 *   NAME locate LIBRARY...        prints the path of the first LIBRARY that dlopen() finds
 *   NAME serve LIBRARY PORT CPUS  runs a server, whose ServerDef it reads from standard input
 *
 * `serve` inherits a SOCK_SEQPACKET socket, the channel, as SHOAL_CHILD_CHANNEL_FD. The child sends
 * one shoal_error on it, with SHOAL_OK if the server has started. It then receives each connection
 * as one byte with an SCM_RIGHTS descriptor. */
#ifndef SHOAL_SERVER_TENSORFLOW_CHILD_PROTOCOL_H
#define SHOAL_SERVER_TENSORFLOW_CHILD_PROTOCOL_H

#include <sys/socket.h>

#define SHOAL_CHILD_NAME "shoal-tensorflow"
constexpr int SHOAL_CHILD_CHANNEL_FD = 3;

/* A message that carries one descriptor. It contains pointers to itself, so it cannot be copied. */
typedef struct shoal_fd_message {
    struct msghdr header;
    struct iovec payload;
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    char byte;
} shoal_fd_message;

static inline void shoal_fd_message_init(shoal_fd_message *message)
{
    *message = (shoal_fd_message){
        .header = {.msg_iov = &message->payload,
                   .msg_iovlen = 1,
                   .msg_control = message->control,
                   .msg_controllen = sizeof message->control},
        .payload = {.iov_base = &message->byte, .iov_len = 1},
    };
}

#endif
