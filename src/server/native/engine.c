/* The native engine: starts and stops the I/O threads, and maintains their shared state. */
#include "server/native/engine.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/cpu_limit.h"
#include "base/error.h"
#include "base/memory_limit.h"
#include "base/secret.h"
#include "server/executor/thread_pool.h"
#include "server/kernels/variable.h"
#include "server/native/io_thread.h"
#include "server/native/resource_kinds.h"
#include "server/tensorflow/fallback.h"

constexpr size_t IO_THREADS_MAX = 32;
constexpr size_t WORKERS_PER_CORE = 4; /* Some threads may be blocked on file I/O. */
constexpr uint64_t MAINTENANCE_PERIOD_MS = 1000;

typedef struct native_engine {
    shoal_engine_state state;
    char device_name[SHOAL_DEVICE_NAME_BYTES];
    uv_timer_t maintenance_timer; /* Runs on the first I/O thread. */
    size_t io_threads_max;
    size_t io_thread_count;
    shoal_io_thread *io_threads[IO_THREADS_MAX]; /* One is added when all have a connection. */
} native_engine;

static void run_maintenance(uv_timer_t *timer)
{
    shoal_engine_state *state = &SHOAL_CONTAINER_OF(timer, native_engine, maintenance_timer)->state;
    shoal_eager_context_table_expire(&state->contexts);
    shoal_rendezvous_expire_steps(state->env.rendezvous);
    shoal_pool_trim(MAINTENANCE_PERIOD_MS);
}

static void start_maintenance(void *context)
{
    native_engine *engine = context;
    uv_timer_init(shoal_loop_get_uv(engine->io_threads[0]->loop), &engine->maintenance_timer);
    uv_timer_start(&engine->maintenance_timer, run_maintenance, MAINTENANCE_PERIOD_MS,
                   MAINTENANCE_PERIOD_MS);
}

static void stop_maintenance(void *context)
{
    uv_close((uv_handle_t *)&((native_engine *)context)->maintenance_timer, nullptr);
}

static shoal_code init_worker_env(native_engine *engine, const shoal_engine_config *config,
                                  shoal_error *error)
{
    shoal_worker_env *env = &engine->state.env;
    snprintf(env->device.job, sizeof env->device.job, "%s", config->settings->task->job);
    env->device.task = engine->state.shard != nullptr ? (int32_t)engine->state.shard->index
                                                      : config->settings->task->index;
    shoal_device_name_format(&env->device, engine->device_name);
    shoal_random_bytes(&env->incarnation, sizeof env->incarnation);
    env->incarnation |= 1; /* TensorFlow treats 0 as unset. */
    env->cluster = config->settings->cluster;
    env->kernel_env.device = engine->device_name;
    env->kernel_env.replica_count = config->settings->replica_count;
    env->kernel_env.directories = config->settings->path_allowlist;
    SHOAL_TRY(shoal_variable_store_new(engine->device_name, &env->kernel_env.variables, error));
    shoal_variable_store_replicate(env->kernel_env.variables, env->kernel_env.log, nullptr, false);
    SHOAL_TRY(
        shoal_fallback_new(config->settings->libtensorflow, &env->kernel_env.fallback, error));
    SHOAL_TRY(shoal_rendezvous_new(&env->rendezvous, error));
    return shoal_thread_pool_new(WORKERS_PER_CORE * shoal_get_cpu_count(), &env->thread_pool,
                                 error);
}

static void free_engine(native_engine *engine)
{
    shoal_worker_env *env = &engine->state.env;
    shoal_thread_pool_free(env->thread_pool);
    shoal_session_table_clear(&engine->state.sessions);
    shoal_eager_context_table_clear(&engine->state.contexts);
    shoal_restart_state_clear(&engine->state.restart);
    shoal_rendezvous_free(env->rendezvous);
    shoal_variable_store_free(env->kernel_env.variables);
    shoal_fallback_free(env->kernel_env.fallback);
    free(engine);
    shoal_pool_trim(0);
}

static shoal_code init_engine(native_engine *engine, const shoal_engine_config *config,
                              shoal_error *error)
{
    static const Shoal__Tf__CreateWorkerSessionRequest default_session =
        SHOAL__TF__CREATE_WORKER_SESSION_REQUEST__INIT;
    SHOAL_TRY(init_worker_env(engine, config, error));
    /* The default session, for masters that do not call CreateWorkerSession. */
    SHOAL_TRY(shoal_session_table_create(&engine->state.sessions, &default_session, error));
    SHOAL_TRY(shoal_io_thread_start(&engine->state, &engine->io_threads[0], error));
    engine->io_thread_count = 1;
    shoal_loop_call(engine->io_threads[0]->loop, start_maintenance, engine);
    return SHOAL_OK;
}

shoal_code shoal_native_engine_start_shard(const shoal_engine_config *config,
                                           shoal_shard_gate *gate, void **instance,
                                           shoal_error *error)
{
    SHOAL_TRY(shoal_memory_apply_task_limit(error));
    native_engine *engine = calloc(1, sizeof *engine);
    if (engine == nullptr) {
        return shoal_fail_memory(error, "a server");
    }
    engine->io_threads_max = shoal_min(shoal_get_cpu_count(), IO_THREADS_MAX);
    engine->state.tls_secret =
        config->settings->has_secret ? &config->settings->job_secret : nullptr;
    if (gate != nullptr) {
        engine->state.shard = gate;
        engine->state.env.kernel_env.log = &gate->log;
        gate->log.create_resource = shoal_create_backup_resource;
        gate->log.engine = &engine->state;
    }
    shoal_eager_context_table_init(&engine->state.contexts, &engine->state.env);
    shoal_session_table_init(&engine->state.sessions, &engine->state.env);
    shoal_restart_state_init(&engine->state.restart, &engine->state.env,
                             config->settings->task->job);
    shoal_code code = init_engine(engine, config, error);
    if (code != SHOAL_OK) {
        free_engine(engine);
        return code;
    }
    *instance = engine;
    return SHOAL_OK;
}

static shoal_code start_engine(const shoal_engine_config *config, void **instance,
                               shoal_error *error)
{
    return shoal_native_engine_start_shard(config, nullptr, instance, error);
}

shoal_loop *shoal_native_engine_get_loop(void *instance)
{
    return ((native_engine *)instance)->io_threads[0]->loop;
}

bool shoal_native_engine_register_shard(void *instance, bool has_data_loss)
{
    shoal_engine_state *state = &((native_engine *)instance)->state;
    bool is_new = shoal_restart_state_register(&state->restart, has_data_loss);
    shoal_session_table_register_default(&state->sessions);
    return is_new;
}

bool shoal_native_engine_has_tensorflow_clients(void *instance)
{
    shoal_engine_state *state = &((native_engine *)instance)->state;
    return shoal_eager_context_table_has_tensorflow(&state->contexts) ||
           shoal_session_table_has_sessions(&state->sessions);
}

/* Picks the I/O thread with the fewest connections. With round-robin, interleaved health checks
 * could put all long-lived clients on one thread. */
static void adopt_connection(void *instance, int fd)
{
    native_engine *engine = instance;
    shoal_io_thread *chosen = engine->io_threads[0];
    for (size_t i = 1; i < engine->io_thread_count; i++) {
        if (shoal_io_thread_get_connection_count(engine->io_threads[i]) <
            shoal_io_thread_get_connection_count(chosen)) {
            chosen = engine->io_threads[i];
        }
    }
    if (shoal_io_thread_get_connection_count(chosen) > 0 &&
        engine->io_thread_count < engine->io_threads_max &&
        shoal_io_thread_start(&engine->state, &chosen, nullptr) == SHOAL_OK) {
        engine->io_threads[engine->io_thread_count++] = chosen;
    }
    shoal_io_thread_adopt_connection(chosen, fd);
}

static void stop_engine(void *instance)
{
    native_engine *engine = instance;
    shoal_loop_call(engine->io_threads[0]->loop, stop_maintenance, engine);
    for (size_t i = 0; i < engine->io_thread_count; i++) {
        shoal_io_thread_close(engine->io_threads[i]);
    }
    for (size_t i = 0; i < engine->io_thread_count; i++) {
        shoal_io_thread_free(engine->io_threads[i]);
    }
    free_engine(engine);
}

const shoal_engine_ops shoal_native_engine = {
    .start = start_engine, .adopt_connection = adopt_connection, .stop = stop_engine};
