#include "server/native/session_table.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash_table.h"
#include "base/secret.h"
#include "rpc/protobuf/unpack.h"

typedef struct shoal_worker_session {
    shoal_client_context client;
    shoal_session_table *table;
    UT_hash_handle hh;
    char *handle;
    char *master;
    int64_t master_incarnation;
} shoal_worker_session;

static void drop_session(shoal_replicable *resource)
{
    const shoal_worker_session *session =
        SHOAL_CONTAINER_OF(resource, shoal_worker_session, client.replicable);
    shoal_session_table_delete(session->table, session->handle);
}

static const shoal_replicable_ops session_ops = {.kind = SHOAL_RESOURCE_SESSION,
                                                 .apply = shoal_client_context_apply,
                                                 .copy_piece = shoal_client_context_copy,
                                                 .drop = drop_session};

static void destroy_session(shoal_object *object)
{
    shoal_worker_session *session = SHOAL_CONTAINER_OF(object, shoal_worker_session, client.object);
    shoal_client_context_clear(&session->client);
    free(session->master);
    free(session->handle);
    free(session);
}

static void remove_session(shoal_session_table *table, shoal_worker_session *session)
{
    HASH_DEL(table->by_handle, session);
    shoal_replicable_unregister(&session->client.replicable);
    shoal_rendezvous_clean_up_owner(table->env->rendezvous, &session->client, nullptr);
    shoal_object_release(&session->client.object);
}

static shoal_worker_session *find_session(const shoal_session_table *table, const char *handle)
{
    shoal_worker_session *session;
    HASH_FIND_STR(table->by_handle, handle, session);
    return session;
}

static shoal_code insert_session(shoal_session_table *table, shoal_worker_session *session,
                                 shoal_error *error)
{
    shoal_worker_session *other, *next;
    HASH_ITER(hh, table->by_handle, other, next)
    {
        if (session->master[0] != '\0' && strcmp(other->master, session->master) == 0 &&
            other->master_incarnation != session->master_incarnation) {
            remove_session(table, other);
        }
    }
    if (find_session(table, session->handle) != nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the session \"%s\" already exists",
                          session->handle);
    }
    HASH_ADD_KEYPTR(hh, table->by_handle, session->handle, strlen(session->handle), session);
    return HASH_ADD_FAILED(session) ? shoal_fail_memory(error, "a session") : SHOAL_OK;
}

static shoal_code open_session(shoal_session_table *table, shoal_worker_session *session,
                               const Shoal__Tf__CreateWorkerSessionRequest *request,
                               shoal_error *error)
{
    session->handle = strdup(request->session_handle);
    session->master = strdup(request->master_task);
    session->master_incarnation = request->master_incarnation;
    if (session->handle == nullptr || session->master == nullptr) {
        return shoal_fail_memory(error, "a session");
    }
    pthread_mutex_lock(&table->mutex);
    shoal_code code = insert_session(table, session, error);
    if (code == SHOAL_OK) {
        shoal_replicable_register_message(&session->client.replicable, &request->base);
    }
    pthread_mutex_unlock(&table->mutex);
    return code;
}

shoal_code shoal_session_table_create(shoal_session_table *table,
                                      const Shoal__Tf__CreateWorkerSessionRequest *request,
                                      shoal_error *error)
{
    shoal_worker_session *session = calloc(1, sizeof *session);
    if (session == nullptr) {
        return shoal_fail_memory(error, "a session");
    }
    shoal_code code = shoal_client_context_init(&session->client, table->env, request->server_def,
                                                request->isolate_session_state, error);
    if (code != SHOAL_OK) {
        free(session);
        return code;
    }
    session->client.object = (shoal_object){1, destroy_session};
    session->client.replicable.ops = &session_ops;
    session->table = table;
    code = open_session(table, session, request, error);
    if (code != SHOAL_OK) {
        shoal_object_release(&session->client.object);
    }
    return code;
}

void shoal_session_table_init(shoal_session_table *table, const shoal_worker_env *env)
{
    /* A random start keeps the graph handles of a shard's successive primaries distinct. */
    uint32_t start;
    shoal_random_bytes(&start, sizeof start);
    *table = (shoal_session_table){.env = env, .graph_count = (unsigned long long)start << 31};
    pthread_mutex_init(&table->mutex, nullptr);
}

void shoal_session_table_clear(shoal_session_table *table)
{
    shoal_worker_session *session, *next;
    HASH_ITER(hh, table->by_handle, session, next)
    {
        remove_session(table, session);
    }
    pthread_mutex_destroy(&table->mutex);
}

void shoal_session_table_delete(shoal_session_table *table, const char *handle)
{
    pthread_mutex_lock(&table->mutex);
    shoal_worker_session *session = find_session(table, handle);
    if (session != nullptr && handle[0] != '\0') {
        remove_session(table, session);
    }
    pthread_mutex_unlock(&table->mutex);
}

shoal_code shoal_session_table_find(shoal_session_table *table, const char *handle,
                                    shoal_client_context **out, shoal_error *error)
{
    pthread_mutex_lock(&table->mutex);
    shoal_worker_session *session = find_session(table, handle);
    if (session != nullptr) {
        shoal_object_retain(&session->client.object);
        *out = &session->client;
    }
    pthread_mutex_unlock(&table->mutex);
    if (session == nullptr) {
        return shoal_fail(error, SHOAL_ABORTED,
                          "there is no session \"%s\": this task has restarted, or the session "
                          "was closed",
                          handle);
    }
    return SHOAL_OK;
}

void shoal_session_table_register_default(shoal_session_table *table)
{
    pthread_mutex_lock(&table->mutex);
    shoal_replicable_register(&find_session(table, "")->client.replicable, nullptr, "", 0);
    pthread_mutex_unlock(&table->mutex);
}

shoal_code shoal_session_table_create_backup(shoal_session_table *table,
                                             const shoal_tensor *definition, shoal_replicable **out,
                                             shoal_error *error)
{
    shoal_proto_arena arena = {};
    Shoal__Tf__CreateWorkerSessionRequest *request;
    shoal_client_context *client;
    shoal_code code =
        shoal_proto_unpack(&shoal__tf__create_worker_session_request__descriptor, definition->data,
                           definition->count, &arena, &request, error);
    if (code == SHOAL_OK && request->session_handle[0] != '\0') {
        code = shoal_session_table_create(table, request, error);
    }
    if (code == SHOAL_OK) {
        code = shoal_session_table_find(table, request->session_handle, &client, error);
    }
    shoal_proto_arena_clear(&arena);
    SHOAL_TRY(code);
    if (client->replicable.id != 0) {
        shoal_object_release(&client->object);
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the default session is replicated twice");
    }
    *out = &client->replicable;
    return SHOAL_OK;
}

bool shoal_session_table_has_sessions(shoal_session_table *table)
{
    pthread_mutex_lock(&table->mutex);
    bool has_sessions = HASH_COUNT(table->by_handle) > 1;
    pthread_mutex_unlock(&table->mutex);
    return has_sessions;
}
