#include "control/reconnector.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "control/driver_location.h"
#include "rpc/net/socket.h"

constexpr uint64_t HANDSHAKE_TIMEOUT_MS = 10000;

/* How often to read the agent's file while connected, in case the driver is frozen. */
constexpr uint64_t POLL_INTERVAL_MS = 500;

struct shoal_reconnector {
    shoal_reconnector_options options;
    shoal_auth_client stream;
    uv_timer_t timer;
    char driver_file[SHOAL_DRIVER_FILE_PATH_BYTES];

    /* Attempts alternate between the two, since a driver's stable name may outlast its address. */
    char configured_address[SHOAL_HOST_PORT_TEXT_BYTES];
    char announced_address[SHOAL_HOST_PORT_TEXT_BYTES];
    bool tries_announced;

    uint64_t term;
    bool is_authenticated; /* The current connection is. */
    bool is_confirmed;
    bool is_final; /* The stream's end is the reconnector's. */
    bool is_closed;
    bool has_driver; /* Some driver has been authenticated, or is known from the agent's file. */
    bool is_dismissed;
    shoal_error status; /* That of the Dismissal, or else why the last connection ended. */

    uint64_t backoff_ms;
    uint64_t confirmed_at_ms;
    uint64_t missing_ms; /* The time without a confirmed connection, excluding suspensions. */
    uint64_t checked_at_ms;
};

static void on_timer(uv_timer_t *timer);

static void give_up(shoal_reconnector *self, const shoal_error *status)
{
    self->is_final = true;
    uv_timer_stop(&self->timer);
    shoal_auth_client_close(&self->stream);
    self->options.stream.callbacks->on_end(self->options.stream.context, status);
}

/* Closes the connection, and schedules the next attempt. */
static void disconnect(shoal_reconnector *self)
{
    bool was_authenticated = self->is_authenticated;
    self->is_authenticated = false;
    shoal_auth_client_close(&self->stream);

    if (self->is_confirmed) {
        self->is_confirmed = false;
        self->missing_ms = 0;
        self->checked_at_ms = shoal_now_ms();
        if (self->checked_at_ms - self->confirmed_at_ms >= SHOAL_RECONNECT_BACKOFF_MS_MAX) {
            self->backoff_ms = SHOAL_RECONNECT_BACKOFF_MS_MIN;
        }
    }
    /* The jitter keeps the members of a large job from connecting all at once. */
    uint16_t random;
    shoal_random_bytes(&random, sizeof random);
    uv_timer_start(&self->timer, on_timer, self->backoff_ms - random % (self->backoff_ms / 2), 0);
    self->backoff_ms = shoal_min(2 * self->backoff_ms, SHOAL_RECONNECT_BACKOFF_MS_MAX);
    if (was_authenticated && self->options.on_disconnect != nullptr) {
        self->options.on_disconnect(self->options.stream.context);
    }
}

/* ---- The callbacks of each connection ---- */

static shoal_code on_authenticated(void *context, ProtobufCBinaryData proof, shoal_error *error)
{
    shoal_reconnector *self = context;
    /* The driver takes the end of a stream for the death of its peer, so its reply has no timeout
     * but the driver timeout. */
    if (self->options.driver_timeout_ms > 0) {
        shoal_auth_client_set_timeout(&self->stream, 0);
    }
    self->has_driver = self->is_authenticated = true;
    const shoal_auth_client_options *owner = &self->options.stream;
    shoal_code code = owner->callbacks->on_authenticated(owner->context, proof, error);
    self->is_final |= code != SHOAL_OK && code != SHOAL_UNAVAILABLE;
    return code;
}

static shoal_code on_message(void *context, shoal_message *message, shoal_error *error)
{
    shoal_reconnector *self = context;
    const shoal_auth_client_options *owner = &self->options.stream;
    shoal_code code = owner->callbacks->on_message(owner->context, message, error);
    self->is_final |= code != SHOAL_OK;
    return code;
}

static void on_end(void *context, const shoal_error *status)
{
    shoal_reconnector *self = context;
    if (self->is_dismissed) {
        give_up(self, &self->status);
    } else if (self->is_final || !self->has_driver || self->options.driver_timeout_ms == 0 ||
               (self->term == 0 && status->code == SHOAL_UNAUTHENTICATED)) {
        give_up(self, status);
    } else {
        shoal_reconnector_drop(self, status);
    }
}

static shoal_code open_stream(shoal_reconnector *self, bool is_first, shoal_error *error)
{
    static const shoal_auth_client_callbacks callbacks = {on_authenticated, on_message, on_end};
    shoal_auth_client_options options = self->options.stream;
    options.address = self->tries_announced ? self->announced_address : self->configured_address;
    options.callbacks = &callbacks;
    options.context = self;
    if (!is_first) {
        options.timeout_ms = HANDSHAKE_TIMEOUT_MS;
        options.wait_for_ready = false;
    }
    shoal_address numeric;
    bool has_name = shoal_address_parse(self->configured_address, &numeric, nullptr) != SHOAL_OK;
    self->tries_announced =
        self->announced_address[0] != '\0' && (!has_name || !self->tries_announced);
    return shoal_auth_client_open(&self->stream, self->timer.loop, &options, error);
}

/* ---- The timer ---- */

static bool is_connected_to(shoal_reconnector *self, const char *address)
{
    char text[SHOAL_ADDRESS_TEXT_BYTES];
    shoal_address peer = shoal_socket_get_peer_address(shoal_auth_client_get_socket(&self->stream));
    return shoal_auth_client_is_open(&self->stream) &&
           strcmp(shoal_address_format(&peer, text), address) == 0;
}

static void set_location(shoal_reconnector *self, uint64_t term, const char *address)
{
    self->term = term;
    self->has_driver = self->tries_announced = true;
    snprintf(self->announced_address, sizeof self->announced_address, "%s", address);
}

void shoal_reconnector_redirect(shoal_reconnector *self, uint64_t term, const char *address)
{
    if (term <= self->term || self->is_final || self->is_dismissed) {
        return;
    }
    set_location(self, term, address);
    if (self->is_confirmed || !is_connected_to(self, address)) {
        self->backoff_ms = SHOAL_RECONNECT_BACKOFF_MS_MIN;
        shoal_reconnector_drop(self, &(shoal_error){SHOAL_UNAVAILABLE, "the driver has moved"});
    }
}

/* Returns whether the driver timeout has expired. */
static bool count_missing_time(shoal_reconnector *self)
{
    uint64_t now_ms = shoal_now_ms();
    uint64_t elapsed_ms = now_ms - self->checked_at_ms;
    elapsed_ms -= shoal_measure_suspension_ms(&self->checked_at_ms, now_ms);
    if (self->is_confirmed || !self->has_driver || self->options.driver_timeout_ms == 0) {
        return false;
    }
    self->missing_ms += elapsed_ms;
    return self->missing_ms >= self->options.driver_timeout_ms;
}

static void on_timer(uv_timer_t *timer)
{
    shoal_reconnector *self = timer->data;
    shoal_driver_location location;
    if (self->driver_file[0] != '\0' && shoal_driver_file_read(self->driver_file, &location)) {
        shoal_reconnector_redirect(self, location.term, location.address);
    }
    if (self->is_closed) {
        return;
    }
    if (count_missing_time(self)) {
        shoal_error timeout;
        shoal_error_set(&timeout, SHOAL_UNAVAILABLE,
                        "no driver took over within %g s (--driver-timeout): %s",
                        (double)self->options.driver_timeout_ms / 1e3, self->status.message);
        give_up(self, &timeout);
        return;
    }
    if (!self->is_confirmed || self->driver_file[0] != '\0') {
        uv_timer_start(timer, on_timer,
                       self->is_confirmed ? POLL_INTERVAL_MS : SHOAL_RECONNECT_BACKOFF_MS_MAX, 0);
    }
    shoal_error error;
    if (!shoal_auth_client_is_open(&self->stream) && open_stream(self, false, &error) != SHOAL_OK) {
        shoal_reconnector_drop(self, &error);
    }
}

/* ---- The owner's functions ---- */

shoal_code shoal_reconnector_open(uv_loop_t *loop, const shoal_reconnector_options *options,
                                  shoal_reconnector **out, shoal_error *error)
{
    shoal_reconnector *self = malloc(sizeof *self);
    if (self == nullptr) {
        return shoal_fail_memory(error, "a connection to the driver");
    }
    *self = (shoal_reconnector){.options = *options,
                                .status.message = "the driver does not reply",
                                .backoff_ms = SHOAL_RECONNECT_BACKOFF_MS_MIN,
                                .checked_at_ms = shoal_now_ms()};
    snprintf(self->configured_address, sizeof self->configured_address, "%s",
             options->stream.address);
    shoal_driver_location location;
    if (options->driver_file != nullptr &&
        shoal_driver_file_read(options->driver_file, &location)) {
        snprintf(self->driver_file, sizeof self->driver_file, "%s", options->driver_file);
        set_location(self, location.term, location.address);
        if (options->driver_timeout_ms == 0) {
            self->options.driver_timeout_ms = location.driver_timeout_ms;
        }
    }
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
    shoal_code code = open_stream(self, true, error);
    if (code != SHOAL_OK) {
        shoal_reconnector_close(self);
        return code;
    }
    uv_timer_start(&self->timer, on_timer, SHOAL_RECONNECT_BACKOFF_MS_MAX, 0);
    *out = self;
    return SHOAL_OK;
}

shoal_auth_client *shoal_reconnector_get_stream(shoal_reconnector *self)
{
    return &self->stream;
}

bool shoal_reconnector_confirm(shoal_reconnector *self, uint64_t term)
{
    if (term < self->term) {
        shoal_reconnector_drop(self,
                               &(shoal_error){SHOAL_UNAVAILABLE, "the driver has been replaced"});
        return false;
    }
    self->term = term;
    self->is_confirmed = true;
    self->confirmed_at_ms = shoal_now_ms();
    shoal_auth_client_set_timeout(&self->stream, 0);
    return true;
}

bool shoal_reconnector_is_confirmed(const shoal_reconnector *self)
{
    return self->is_confirmed && !self->is_final;
}

uint64_t shoal_reconnector_get_term(const shoal_reconnector *self)
{
    return self->term;
}

void shoal_reconnector_set_driver_timeout(shoal_reconnector *self, uint64_t driver_timeout_ms)
{
    self->options.driver_timeout_ms = driver_timeout_ms;
}

void shoal_reconnector_dismiss(shoal_reconnector *self, const Shoal__Dismissal *dismissal)
{
    self->is_dismissed = true;
    shoal_error_set(&self->status, (shoal_code)dismissal->code, "%s", dismissal->message);
}

void shoal_reconnector_drop(shoal_reconnector *self, const shoal_error *cause)
{
    if (self->is_dismissed || self->options.driver_timeout_ms == 0) {
        give_up(self, self->is_dismissed ? &self->status : cause);
        return;
    }
    self->status = *cause;
    disconnect(self);
}

static void on_closed(uv_handle_t *timer)
{
    free(timer->data);
}

void shoal_reconnector_close(shoal_reconnector *self)
{
    if (self != nullptr) {
        self->is_final = self->is_closed = true;
        shoal_auth_client_close(&self->stream);
        uv_close((uv_handle_t *)&self->timer, on_closed);
    }
}
