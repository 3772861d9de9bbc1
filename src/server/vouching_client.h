/* The server's side of proto/vouching.proto: it asks the job's driver who owns a connection from
 * another host. The stream is opened by the first query, and again by the first after it ends. In a
 * job that can outlive its driver, queries wait for the next one until they time out. Use the
 * client only on the thread of its loop, where its callback runs too. */
#ifndef SHOAL_SERVER_VOUCHING_CLIENT_H
#define SHOAL_SERVER_VOUCHING_CLIENT_H

#include "control/reconnector.h"
#include "proto/vouching.pb-c.h"

/* Takes ownership of `fd` back. A failure or a timeout has the result UNKNOWN. */
typedef void shoal_vouching_callback(void *context, int fd, const shoal_address *peer,
                                     Shoal__OwnerReply__Result result, const char *text);

/* Embed it in its owner, which must outlive the loop. The fields are private. */
typedef struct shoal_vouching_client {
    const char *driver_address;
    shoal_secret secret;
    shoal_encryption encryption;
    shoal_vouching_callback *on_reply;
    void *context;

    shoal_reconnector *driver; /* nullptr while no stream is needed. */
    uv_timer_t timer;
    struct shoal_pending_query *queries; /* Oldest first. */
    size_t query_count;
    uint64_t next_id;
} shoal_vouching_client;

/* `driver_address` must outlive the client. */
void shoal_vouching_client_init(shoal_vouching_client *client, uv_loop_t *loop,
                                const char *driver_address, const shoal_secret *secret,
                                shoal_vouching_callback *on_reply, void *context);

/* Takes ownership of `fd`, a connection accepted from `peer`, until it calls `on_reply`. It may do
 * so before it returns. */
void shoal_vouching_client_query(shoal_vouching_client *client, int fd, const shoal_address *peer);

/* Closes the stream and the connections that wait for a reply. No callback runs afterwards. */
void shoal_vouching_client_close(shoal_vouching_client *client);

#endif
