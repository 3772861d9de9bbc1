/* The server's lifecycle. Starting and stopping can be slow, so they run with the mutex released.
 * `is_in_transition` serializes them: other threads wait on `changed` until it is false. */
#include "server/server.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/thread.h"
#include "server/acceptor.h"
#include "server/core/engine.h"
#include "server/native/engine.h"
#include "server/replica_host.h"
#include "server/tensorflow/engine.h"
#include "server/tensorflow/find_library.h"

constexpr uint64_t INTERRUPT_PERIOD_MS = 50;
constexpr size_t TARGET_BYTES = sizeof "grpc://" + SHOAL_HOST_PORT_TEXT_BYTES;

struct shoal_server {
    shoal_server_settings settings;
    const shoal_engine_ops *engine;
    pid_t owner_pid;

    /* `target` changes at most once, to `bound_target`. Readers may still hold the old string. */
    const char *_Atomic target;
    char configured_target[TARGET_BYTES];
    char bound_target[TARGET_BYTES];

    /* Accessed only by the thread that has set `is_in_transition`. */
    shoal_engine_config config;
    shoal_acceptor *acceptor;
    void *instance;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    size_t caller_count;
    bool is_in_transition;
    bool is_running;
    bool is_being_freed; /* shoal_server_free was called, so starts fail. */
    uint64_t stop_count; /* Lets a joining thread detect a stop followed by a start. */
    bool has_failed;
    shoal_error failure;
};

static const char *format_target(const char *host, uint16_t port, char target[TARGET_BYTES])
{
    char address[SHOAL_HOST_PORT_TEXT_BYTES];
    snprintf(target, TARGET_BYTES, "grpc://%s",
             shoal_host_port_format(host[0] != '\0' ? host : "localhost", port, address));
    return target;
}

static void on_engine_failure(void *context, const shoal_error *error)
{
    shoal_server *server = context;
    pthread_mutex_lock(&server->mutex);
    server->has_failed = true;
    shoal_error_copy(&server->failure, error);
    pthread_cond_broadcast(&server->changed);
    pthread_mutex_unlock(&server->mutex);
}

/* Sets `settings->libtensorflow` from the option `library`, and resolves SHOAL_ENGINE_AUTO: a task
 * outside the job "ps" gets the tensorflow engine if libtensorflow is available. */
static shoal_code select_engine(shoal_server_settings *settings, const char *library,
                                shoal_error *error)
{
    char found_path[PATH_MAX];
    if (settings->engine == SHOAL_ENGINE_AUTO) {
        bool uses_tensorflow = strcmp(settings->task->job, "ps") != 0 &&
                               shoal_libtensorflow_is_available(library, found_path);
        settings->engine = uses_tensorflow ? SHOAL_ENGINE_TENSORFLOW : SHOAL_ENGINE_NATIVE;
        library = uses_tensorflow ? found_path : library;
    }
    settings->libtensorflow = library != nullptr ? strdup(library) : nullptr;
    return library != nullptr && settings->libtensorflow == nullptr
               ? shoal_fail_memory(error, "a server's options")
               : SHOAL_OK;
}

shoal_code shoal_server_new(const void *definition, size_t size_bytes,
                            const shoal_server_options *options, shoal_server **out,
                            shoal_error *error)
{
    static const shoal_server_options defaults;
    shoal_server *server = calloc(1, sizeof *server);
    if (server == nullptr) {
        return shoal_fail_memory(error, "a server");
    }
    shoal_server_settings *settings = &server->settings;
    options = options != nullptr ? options : &defaults;
    shoal_code code = shoal_server_settings_init(settings, definition, size_bytes, options, error);
    if (code == SHOAL_OK) {
        code = select_engine(settings, options->libtensorflow, error);
    }
    if (code == SHOAL_OK && settings->engine == SHOAL_ENGINE_NATIVE) {
        code = shoal_server_settings_read_replication(settings, error);
    }
    if (code != SHOAL_OK) {
        shoal_server_settings_clear(settings);
        free(server);
        return code;
    }
    server->owner_pid = getpid();
    server->engine = settings->engine != SHOAL_ENGINE_NATIVE ? &shoal_tensorflow_engine
                     : settings->replica_count > 1           ? &shoal_replicated_engine
                                                             : &shoal_native_engine;
    server->config = (shoal_engine_config){
        .settings = settings,
        .port = settings->listen_port,
        .on_failure = on_engine_failure,
        .context = server,
    };
    server->target =
        format_target(settings->address.host, settings->address.port, server->configured_target);
    pthread_mutex_init(&server->mutex, nullptr);
    pthread_cond_init(&server->changed, nullptr);
    *out = server;
    return SHOAL_OK;
}

static shoal_code start_components(shoal_server *server, shoal_error *error)
{
    shoal_host_port listen_address = server->settings.address;
    listen_address.port = server->config.port;
    SHOAL_TRY(shoal_acceptor_new(&listen_address, &server->settings, &server->acceptor, error));
    server->config.port = shoal_acceptor_get_port(server->acceptor);
    if (server->settings.address.port == 0 && server->target == server->configured_target) {
        server->target =
            format_target(listen_address.host, server->config.port, server->bound_target);
    }
    SHOAL_TRY(server->engine->start(&server->config, &server->instance, error));
    return shoal_acceptor_start(server->acceptor, server->engine->adopt_connection,
                                server->instance, error);
}

static void stop_components(shoal_server *server)
{
    if (server->acceptor != nullptr) {
        shoal_acceptor_free(server->acceptor);
    }
    if (server->instance != nullptr) {
        server->engine->stop(server->instance);
    }
    server->acceptor = server->instance = nullptr;
}

/* Locks the mutex and counts the caller. Fails in a forked child, which has none of the server's
 * threads and shares its sockets with the parent. */
static shoal_code enter_server(shoal_server *server, shoal_error *error)
{
    if (server->owner_pid != getpid()) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "a forked child cannot use its parent's server: create a new server");
    }
    pthread_mutex_lock(&server->mutex);
    server->caller_count++;
    return SHOAL_OK;
}

static void leave_server(shoal_server *server)
{
    if (--server->caller_count == 1 && server->is_being_freed) {
        pthread_cond_broadcast(&server->changed);
    }
    pthread_mutex_unlock(&server->mutex);
}

static void begin_transition(shoal_server *server)
{
    while (server->is_in_transition) {
        pthread_cond_wait(&server->changed, &server->mutex);
    }
    server->is_in_transition = true;
}

static void end_transition(shoal_server *server)
{
    server->is_in_transition = false;
    pthread_cond_broadcast(&server->changed);
}

static void stop_if_running(shoal_server *server)
{
    if (server->is_running) {
        pthread_mutex_unlock(&server->mutex);
        stop_components(server);
        pthread_mutex_lock(&server->mutex);
        server->is_running = false;
        server->stop_count++;
    }
}

static shoal_code start_unless_running(shoal_server *server, shoal_error *error)
{
    if (server->is_being_freed) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION, "the server is being freed");
    }
    if (server->is_running && !server->has_failed) {
        return SHOAL_OK;
    }
    stop_if_running(server);
    server->has_failed = false;
    pthread_mutex_unlock(&server->mutex);
    shoal_code code = start_components(server, error);
    if (code != SHOAL_OK) {
        stop_components(server);
    }
    pthread_mutex_lock(&server->mutex);
    server->is_running = code == SHOAL_OK;
    return code;
}

shoal_code shoal_server_allow_user(shoal_server *server, const char *user, shoal_error *error)
{
    if (user == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "user is NULL");
    }
    SHOAL_TRY(enter_server(server, error));
    shoal_code code =
        shoal_user_allowlist_add(&server->settings.user_allowlist, user,
                                 shoal_server_settings_is_in_job(&server->settings), error);
    leave_server(server);
    return code;
}

shoal_code shoal_server_start(shoal_server *server, shoal_error *error)
{
    SHOAL_TRY(enter_server(server, error));
    begin_transition(server);
    shoal_code code = start_unless_running(server, error);
    end_transition(server);
    leave_server(server);
    return code;
}

shoal_code shoal_server_stop(shoal_server *server, shoal_error *error)
{
    SHOAL_TRY(enter_server(server, error));
    begin_transition(server);
    stop_if_running(server);
    end_transition(server);
    leave_server(server);
    return SHOAL_OK;
}

/* Waits on `changed`, polling `interrupt`. Returns false if it was interrupted. */
static bool wait_for_change(shoal_server *server, const shoal_interrupt *interrupt)
{
    if (interrupt == nullptr || interrupt->check == nullptr) {
        pthread_cond_wait(&server->changed, &server->mutex);
        return true;
    }
    shoal_condition_wait_ms(&server->changed, &server->mutex, INTERRUPT_PERIOD_MS);
    pthread_mutex_unlock(&server->mutex);
    bool is_interrupted = interrupt->check(interrupt->context);
    pthread_mutex_lock(&server->mutex);
    return !is_interrupted;
}

shoal_code shoal_server_join(shoal_server *server, const shoal_interrupt *interrupt,
                             shoal_error *error)
{
    SHOAL_TRY(enter_server(server, error));
    shoal_code code = SHOAL_OK;
    uint64_t stop_count = server->stop_count;
    while (code == SHOAL_OK && (server->is_running || server->is_in_transition) &&
           server->stop_count == stop_count && !server->has_failed) {
        if (!wait_for_change(server, interrupt)) {
            code = shoal_fail(error, SHOAL_CANCELLED, "the wait for the server was interrupted");
        }
    }
    if (code == SHOAL_OK && server->has_failed) {
        code = shoal_error_copy(error, &server->failure);
    }
    leave_server(server);
    return code;
}

const char *shoal_server_target(const shoal_server *server)
{
    return server->target;
}

shoal_engine shoal_server_engine(const shoal_server *server)
{
    return server->settings.engine;
}

const shoal_server_settings *shoal_server_get_settings(const shoal_server *server)
{
    return &server->settings;
}

void shoal_server_free(shoal_server *server)
{
    if (server == nullptr || enter_server(server, nullptr) != SHOAL_OK) {
        return;
    }
    server->is_being_freed = true;
    begin_transition(server);
    stop_if_running(server);
    end_transition(server);
    while (server->caller_count > 1) {
        pthread_cond_wait(&server->changed, &server->mutex);
    }
    pthread_mutex_unlock(&server->mutex);

    pthread_cond_destroy(&server->changed);
    pthread_mutex_destroy(&server->mutex);
    shoal_server_settings_clear(&server->settings);
    free(server);
}
