/* The worker sessions that TF1 masters create. All functions are thread-safe. */
#ifndef SHOAL_SERVER_NATIVE_SESSION_TABLE_H
#define SHOAL_SERVER_NATIVE_SESSION_TABLE_H

#include "server/executor/client_context.h"

typedef struct shoal_session_table {
    const shoal_worker_env *env;
    atomic_ullong graph_count; /* Generates graph handles. */
    pthread_mutex_t mutex;
    struct shoal_worker_session *by_handle;
} shoal_session_table;

void shoal_session_table_init(shoal_session_table *table, const shoal_worker_env *env);
void shoal_session_table_clear(shoal_session_table *table);

/* Creates a session, and deletes the sessions of earlier incarnations of the same master. */
[[nodiscard]] shoal_code
shoal_session_table_create(shoal_session_table *table,
                           const Shoal__Tf__CreateWorkerSessionRequest *request,
                           shoal_error *error);

/* Does nothing for an unknown `handle`, or for the default session "". */
void shoal_session_table_delete(shoal_session_table *table, const char *handle);

/* Sets `*out` to a new reference. Returns SHOAL_ABORTED for an unknown `handle`. */
[[nodiscard]] shoal_code shoal_session_table_find(shoal_session_table *table, const char *handle,
                                                  shoal_client_context **out, shoal_error *error);

/* On a new primary: replicates the default session, unless an earlier primary has done so. */
void shoal_session_table_register_default(shoal_session_table *table);

/* On a backup: creates a session from the serialized CreateWorkerSessionRequest `definition`. */
[[nodiscard]] shoal_code shoal_session_table_create_backup(shoal_session_table *table,
                                                           const shoal_tensor *definition,
                                                           shoal_replicable **out,
                                                           shoal_error *error);

/* Returns whether any master has created a session. */
bool shoal_session_table_has_sessions(shoal_session_table *table);

#endif
