/* A dedicated thread runs the stream to the driver (driver_stream.c), so heartbeats continue while
 * the application computes. The functions here reach it through shoal_loop_call(). */
#include "group/control/driver_client.h"

#include <stdlib.h>
#include <unistd.h>
#include <utlist.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "group/control/driver_client_state.h"
#include "group/control/waiter.h"
#include "rpc/oneof.h"

/* How long closing a group waits for the driver to end the stream after Leave. */
constexpr uint64_t LEAVE_TIMEOUT_MS = 5000;

/* ---- A Leave that waits for the next driver ----
 *
 * The program continues meanwhile. It waits only before it joins again, and before it exits, since
 * the driver would take either for a failure of the member. */

static _Atomic(shoal_driver_client *) leaving_client;
static _Atomic pid_t leaving_pid; /* A forked child has no thread to wait for. */

static void finish_leaving(void)
{
    shoal_driver_client *self = atomic_exchange(&leaving_client, nullptr);
    if (self == nullptr || leaving_pid != getpid()) {
        return;
    }
    pthread_mutex_lock(&self->lock);
    while (!self->ended) {
        pthread_cond_wait(&self->changed, &self->lock);
    }
    pthread_mutex_unlock(&self->lock);
    shoal_driver_client_release(self);
}

static void register_exit_handler(void)
{
    atexit(finish_leaving);
}

static void leave_in_background(shoal_driver_client *self)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_exit_handler);
    finish_leaving();
    shoal_driver_client_retain(self);
    leaving_pid = getpid();
    leaving_client = self;
}

/* ---- Opening and closing ---- */

static void connect_to_driver(void *context)
{
    shoal_driver_stream_open(context);
}

static shoal_code await_admission(shoal_driver_client *self, const shoal_interrupt *interrupt,
                                  shoal_error *error)
{
    for (;;) {
        pthread_mutex_lock(&self->lock);
        if (self->admit == nullptr && !self->ended) {
            shoal_condition_wait_ms(&self->changed, &self->lock, SHOAL_SLEEP_SLICE_MS);
        }
        bool admitted = self->admit != nullptr;
        bool ended = self->ended;
        pthread_mutex_unlock(&self->lock);

        if (admitted || ended) {
            return admitted ? SHOAL_OK : shoal_error_copy(error, &self->end_status);
        }
        if (interrupt->check != nullptr && interrupt->check(interrupt->context)) {
            return shoal_fail(error, SHOAL_CANCELLED, "interrupted while waiting to join the job");
        }
    }
}

shoal_code shoal_driver_client_open(const shoal_settings *settings, shoal_driver_client **out,
                                    shoal_join_result *join_result, shoal_error *error)
{
    finish_leaving();
    shoal_driver_client *self = malloc(sizeof *self);
    if (self == nullptr) {
        return shoal_fail_memory(error, "a group");
    }
    *self = (shoal_driver_client){
        .reference_count = 1,
        .secret = shoal_secret_from_text(settings->options.secret),
        .encryption = shoal_encryption_read_environment(),
        .peer_table = SHOAL_PEER_TABLE_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .settings = settings,
        .socket = -1,
    };
    shoal_code code = shoal_loop_start("shoal-member", &self->loop, error);
    if (code != SHOAL_OK) {
        free(self);
        return code;
    }

    shoal_loop_call(self->loop, connect_to_driver, self);
    code = await_admission(self, &settings->options.interrupt, error);
    if (code != SHOAL_OK) {
        shoal_driver_client_release(self);
        return code;
    }
    *join_result = (shoal_join_result){&self->join_ack, self->admit, &self->peer_table,
                                       self->connector, &self->sync_requested};
    *out = self;
    return SHOAL_OK;
}

void shoal_driver_client_retain(shoal_driver_client *self)
{
    self->reference_count++;
}

static void close_handles(void *context)
{
    shoal_driver_client *self = context;
    shoal_driver_stream_close(self, &(shoal_error){SHOAL_CANCELLED, "the group is closed"});
    shoal_connector_free(self->connector);
    uv_close((uv_handle_t *)&self->timer, nullptr);
}

void shoal_driver_client_release(shoal_driver_client *self)
{
    if (--self->reference_count > 0) {
        return;
    }
    shoal_loop_call(self->loop, close_handles, self);
    shoal_loop_stop(self->loop);
    shoal_closed_subgroups_clear(&self->closed);
    shoal_driver_session_clear(&self->session);
    shoal_heartbeat_clear(&self->heartbeat);
    shoal_proto_arena_clear(&self->admit_arena);
    shoal_peer_table_clear(&self->peer_table);
    free(self);
}

/* ---- Requests ---- */

/* The arguments of a function that another thread runs on the loop thread. */
typedef struct loop_request {
    shoal_driver_client *self;
    shoal_control_state *control;
    const Shoal__Report *report;
    const Shoal__Coverage *coverage;
    bool is_resumable;
    const shoal_error *failure;
} loop_request;

static void attach_control(void *context)
{
    loop_request *request = context;
    shoal_driver_client *self = request->self;
    DL_APPEND(self->controls, request->control);
    request->control->events.has_pending = true;
    if (self->ended) {
        shoal_control_state_halt(request->control, &self->end_status);
    } else if (request->control->group == 0) {
        self->is_paused = false;
        shoal_auth_client_resume(shoal_reconnector_get_stream(self->driver));
    }
}

void shoal_driver_client_attach(shoal_driver_client *self, shoal_control_state *control)
{
    shoal_loop_call(self->loop, attach_control, &(loop_request){.self = self, .control = control});
}

static void detach_control(void *context)
{
    loop_request *request = context;
    shoal_heartbeat_add_closed_group(&request->self->heartbeat, request->control);
    DL_DELETE(request->self->controls, request->control);
}

void shoal_driver_client_detach(shoal_driver_client *self, shoal_control_state *control)
{
    shoal_loop_call(self->loop, detach_control, &(loop_request){.self = self, .control = control});
}

static void send_report(void *context)
{
    loop_request *request = context;
    shoal_driver_stream_send_reliably(
        request->self, &SHOAL_FROM_MEMBER(REPORT, report, (Shoal__Report *)request->report));
}

void shoal_driver_client_send_report(shoal_driver_client *self, const Shoal__Report *message)
{
    shoal_loop_call(self->loop, send_report, &(loop_request){.self = self, .report = message});
}

static void send_coverage(void *context)
{
    loop_request *request = context;
    shoal_driver_stream_send_reliably(
        request->self,
        &SHOAL_FROM_MEMBER(COVERAGE, coverage, (Shoal__Coverage *)request->coverage));
}

void shoal_driver_client_send_coverage(shoal_driver_client *self, const Shoal__Coverage *message)
{
    shoal_loop_call(self->loop, send_coverage, &(loop_request){.self = self, .coverage = message});
}

static void send_resumable(void *context)
{
    loop_request *request = context;
    Shoal__Resumable message = SHOAL__RESUMABLE__INIT;
    message.is_resumable = request->is_resumable;
    shoal_driver_stream_send_reliably(request->self,
                                      &SHOAL_FROM_MEMBER(RESUMABLE, resumable, &message));
}

void shoal_driver_client_send_resumable(shoal_driver_client *self, bool is_resumable)
{
    shoal_loop_call(self->loop, send_resumable,
                    &(loop_request){.self = self, .is_resumable = is_resumable});
}

static void leave_job(void *context)
{
    loop_request *request = context;
    shoal_driver_client *self = request->self;
    shoal_driver_stream_send_heartbeat(self); /* Sends the final statistics. */

    Shoal__Leave leave = SHOAL__LEAVE__INIT;
    leave.report = (Shoal__Report *)request->report;
    if (request->failure != nullptr) {
        leave.code = request->failure->code;
        leave.message = (char *)request->failure->message;
        const shoal_control_state *control =
            shoal_driver_stream_find_control(self, request->report->group);
        leave.aborted_by_program = control != nullptr && control->aborted_by_program;
    }
    shoal_driver_stream_send_reliably(self, &SHOAL_FROM_MEMBER(LEAVE, leave, &leave));
    self->leave_sent = true;
}

static void leave_subgroup(void *context)
{
    loop_request *request = context;
    shoal_driver_client *self = request->self;
    if (request->failure != nullptr ||
        shoal_driver_stream_find_control(self, request->report->group)->events.freeze_requested) {
        shoal_driver_stream_send(
            self, &SHOAL_FROM_MEMBER(REPORT, report, (Shoal__Report *)request->report));
    }
    shoal_driver_session_drop_report(&self->session, request->report->group);

    /* Without the saved report, a later Freeze would get an empty one, which claims that the
     * subgroup's calls were never made. */
    if (!shoal_closed_subgroups_add(&self->closed, request->report)) {
        shoal_driver_stream_close(
            self, &(shoal_error){SHOAL_RESOURCE_EXHAUSTED, "no memory to close a subgroup"});
    }
}

void shoal_driver_client_leave(shoal_driver_client *self, const Shoal__Report *final_report,
                               const shoal_error *failure)
{
    shoal_loop_call(self->loop, final_report->group == 0 ? leave_job : leave_subgroup,
                    &(loop_request){.self = self, .report = final_report, .failure = failure});
}

void shoal_driver_client_wait_closed(shoal_driver_client *self)
{
    uint64_t checked_ms = shoal_now_ms();
    uint64_t deadline_ms = checked_ms + LEAVE_TIMEOUT_MS;
    pthread_mutex_lock(&self->lock);
    while (self->is_connected && checked_ms < deadline_ms) {
        shoal_condition_wait_ms(&self->changed, &self->lock, SHOAL_SLEEP_SLICE_MS);
        deadline_ms += shoal_measure_suspension_ms(&checked_ms, shoal_now_ms());
    }
    bool awaits_next_driver = !self->ended && self->join_ack.driver_timeout_ms > 0;
    pthread_mutex_unlock(&self->lock);
    if (awaits_next_driver) {
        leave_in_background(self);
    }
}

bool shoal_driver_client_outlives_driver(const shoal_driver_client *self)
{
    return self->join_ack.driver_timeout_ms > 0;
}

static void do_nothing(void *)
{
}

void shoal_driver_client_check_lease(shoal_driver_client *self)
{
    /* Runs up to three loop iterations so that a pending eviction is delivered: the loop polls the
     * socket between two tasks, and ends the call one iteration later. */
    for (int i = 0; i < 3 && shoal_now_ms() > self->lease_expiry_ms; i++) {
        shoal_loop_call(self->loop, do_nothing, nullptr);
    }
}
