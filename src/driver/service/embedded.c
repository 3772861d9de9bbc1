/* The public driver of <shoal/driver.h>: a driver service on its own thread. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <shoal/driver.h>

#include "base/error.h"
#include "base/thread.h"
#include "driver/service/service.h"
#include "rpc/net/address.h"
#include "rpc/net/loop.h"

static constexpr uint64_t INTERRUPT_INTERVAL_MS = 50;

struct shoal_driver {
    shoal_loop *loop;
    shoal_driver_service *service; /* Used only on the loop's thread. */
    pid_t owner_pid;               /* Detects a forked child, which has no loop thread. */
    char address[SHOAL_ADDRESS_TEXT_BYTES];

    pthread_mutex_t mutex;
    pthread_cond_t ended;
    bool has_ended;
    shoal_error result;

    char secret[];
};

/* The arguments and result of a call to shoal_driver_service_open on the loop's thread. */
typedef struct open_request {
    shoal_driver *driver;
    const shoal_driver_service_options *options;
    shoal_error *error;
    shoal_code code;
} open_request;

static void on_notice(void *, shoal_log_level level, const char *text)
{
    shoal_log(level, "%s", text);
}

static void on_ended(void *context, const shoal_job_result *result)
{
    shoal_driver *driver = context;
    pthread_mutex_lock(&driver->mutex);
    driver->result = result->error;
    driver->has_ended = true;
    pthread_cond_broadcast(&driver->ended);
    pthread_mutex_unlock(&driver->mutex);
}

static void open_service(void *context)
{
    open_request *call = context;
    shoal_driver *driver = call->driver;
    call->code = shoal_driver_service_open(shoal_loop_get_uv(driver->loop), call->options,
                                           &driver->service, call->error);
    if (call->code == SHOAL_OK) {
        memcpy(driver->address, shoal_driver_service_get_address(driver->service),
               sizeof driver->address);
    }
}

static void drain_after_first_member(void *service)
{
    shoal_driver_service_drain(service, true);
}

static void drain_service(void *service)
{
    shoal_driver_service_drain(service, false);
}

static void stop_service(void *service)
{
    shoal_driver_service_stop(service, SIGTERM);
}

static void close_service(void *service)
{
    shoal_driver_service_close(service);
}

static uint64_t get_or_default(uint64_t value, uint64_t fallback)
{
    return value != 0 ? value : fallback;
}

static shoal_job_spec make_spec(const shoal_driver_options *options)
{
    return (shoal_job_spec){
        .backend = "embedded",
        .roles = {{.name = "worker",
                   .min_count = (uint32_t)get_or_default(options->min_size, options->size),
                   .count = options->size}},
        .role_count = 1,
        .elastic = options->min_size != 0,
        .slot_supply = SHOAL_SLOTS_NONE,
        .heartbeat_timeout_ms =
            get_or_default(options->heartbeat_timeout_ms, SHOAL_HEARTBEAT_TIMEOUT_MS),
        .timeout_ms = get_or_default(options->timeout_ms, SHOAL_TIMEOUT_MS),
        .start_timeout_ms = get_or_default(options->start_timeout_ms, SHOAL_START_TIMEOUT_MS),
        .gather_ms = SHOAL_GATHER_MS,
    };
}

static shoal_code start_driver(shoal_driver *driver, const shoal_driver_options *options,
                               shoal_error *error)
{
    SHOAL_TRY(shoal_loop_start("shoal-driver", &driver->loop, error));
    shoal_job_spec spec = make_spec(options);
    shoal_driver_service_options service_options = {
        .spec = &spec,
        .listen = options->listen != nullptr ? options->listen : "127.0.0.1:0",
        .secret = shoal_secret_from_text(driver->secret),
        .encryption = shoal_encryption_read_environment(),
        .directory = options->directory,
        .callbacks = {.on_notice = on_notice, .on_ended = on_ended},
        .context = driver,
    };
    open_request call = {.driver = driver, .options = &service_options, .error = error};
    shoal_loop_call(driver->loop, open_service, &call);
    if (call.code != SHOAL_OK) {
        shoal_loop_stop(driver->loop);
    }
    return call.code;
}

static void free_driver(shoal_driver *driver)
{
    pthread_cond_destroy(&driver->ended);
    pthread_mutex_destroy(&driver->mutex);
    free(driver);
}

shoal_code shoal_driver_open(const shoal_driver_options *options, shoal_driver **out,
                             shoal_error *error)
{
    if (options == nullptr || options->size == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "options->size, the size of the driver's group, must be at least 1");
    }
    char generated[SHOAL_SECRET_TEXT_BYTES];
    shoal_secret_generate(generated);
    const char *secret = options->secret != nullptr ? options->secret : generated;
    if (secret[strspn(secret, " \t\r\n\v\f")] == '\0') {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the secret is empty");
    }
    size_t secret_bytes = strlen(secret) + 1;
    shoal_driver *driver = calloc(1, sizeof *driver + secret_bytes);
    if (driver == nullptr) {
        return shoal_fail_memory(error, "a driver");
    }
    memcpy(driver->secret, secret, secret_bytes);
    driver->owner_pid = getpid();
    pthread_mutex_init(&driver->mutex, nullptr);
    pthread_cond_init(&driver->ended, nullptr);

    shoal_code code = start_driver(driver, options, error);
    if (code != SHOAL_OK) {
        free_driver(driver);
        return code;
    }
    *out = driver;
    return SHOAL_OK;
}

const char *shoal_driver_address(const shoal_driver *driver)
{
    return driver->address;
}

const char *shoal_driver_secret(const shoal_driver *driver)
{
    return driver->secret;
}

static bool wait_for_end(shoal_driver *driver, uint64_t timeout_ms)
{
    pthread_mutex_lock(&driver->mutex);
    if (!driver->has_ended) {
        shoal_condition_wait_ms(&driver->ended, &driver->mutex, timeout_ms);
    }
    bool has_ended = driver->has_ended;
    pthread_mutex_unlock(&driver->mutex);
    return has_ended;
}

shoal_code shoal_driver_wait(shoal_driver *driver, const shoal_interrupt *interrupt,
                             shoal_error *error)
{
    if (driver->owner_pid != getpid()) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "a forked child cannot use its parent's driver");
    }
    shoal_loop_call(driver->loop, drain_after_first_member, driver->service);
    bool is_interruptible = interrupt != nullptr && interrupt->check != nullptr;
    while (!wait_for_end(driver, is_interruptible ? INTERRUPT_INTERVAL_MS : SHOAL_TIMEOUT_MS)) {
        if (is_interruptible && interrupt->check(interrupt->context)) {
            return shoal_fail(error, SHOAL_CANCELLED, "the wait for the members was interrupted");
        }
    }
    return driver->result.code != SHOAL_OK ? shoal_error_copy(error, &driver->result) : SHOAL_OK;
}

void shoal_driver_drain(shoal_driver *driver)
{
    if (driver->owner_pid == getpid()) {
        shoal_loop_call(driver->loop, drain_service, driver->service);
    }
}

void shoal_driver_abort(shoal_driver *driver)
{
    if (driver->owner_pid == getpid()) {
        shoal_loop_call(driver->loop, stop_service, driver->service);
    }
}

void shoal_driver_close(shoal_driver *driver)
{
    if (driver == nullptr || driver->owner_pid != getpid()) {
        return;
    }
    shoal_driver_drain(driver);
    shoal_driver_wait(driver, nullptr, nullptr);
    shoal_loop_call(driver->loop, close_service, driver->service);
    shoal_loop_stop(driver->loop);
    free_driver(driver);
}
