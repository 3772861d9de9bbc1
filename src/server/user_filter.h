/* Admits or refuses a connection by the Unix user who owns its other end. The kernel identifies a
 * user of this host, and the job's vouchers identify a user of the job's other hosts. Use the
 * filter only on the thread of its loop, where its callbacks run too. */
#ifndef SHOAL_SERVER_USER_FILTER_H
#define SHOAL_SERVER_USER_FILTER_H

#include "server/core/settings.h"
#include "server/refusal_log.h"
#include "server/vouching_client.h"

/* The pointers must outlive the filter. Each callback takes ownership of `fd`. */
typedef struct shoal_user_filter_options {
    const shoal_server_settings *settings;
    shoal_refusal_log *refusal_log;
    void (*on_admitted)(void *context, int fd);

    /* `peer` is neither this host nor one of the job's, so its users cannot be identified. */
    void (*on_foreign_host)(void *context, int fd, const shoal_address *peer);
    void *context;
} shoal_user_filter_options;

/* Embed it in its owner, which must outlive the loop. The fields are private. */
typedef struct shoal_user_filter {
    shoal_user_filter_options options;
    int spare_fd; /* Closed during a lookup, in case the connection took the last descriptor. */
    shoal_vouching_client vouching;
} shoal_user_filter;

void shoal_user_filter_init(shoal_user_filter *filter, uv_loop_t *loop,
                            const shoal_user_filter_options *options);

/* Takes ownership of `fd`, a connection accepted from `peer`, and reads nothing from it. Now or
 * later, either passes it to a callback, or closes it and logs why. */
void shoal_user_filter_check(shoal_user_filter *filter, int fd, const shoal_address *peer);

/* Closes the connections that are still being checked. No callback runs afterwards. */
void shoal_user_filter_close(shoal_user_filter *filter);

#endif
