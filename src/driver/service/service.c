#include "driver/service/service.h"
#include "driver/common/text.h"

#include <stdlib.h>
#include <string.h>

#include <utlist.h>

#include "base/clock.h"
#include "base/error.h"
#include "driver/job/job_state.h"
#include "driver/monitor/status.h"
#include "driver/service/service_state.h"
#include "rpc/net/resolve.h"
#include "rpc/net/socket.h"

/* Building the status is linear in the number of tasks, so a large job publishes it less often. */
static constexpr uint64_t PUBLISH_MS_MIN = 1000;
static constexpr uint64_t PUBLISH_MS_PER_TASK = 2;

typedef enum callback_kind {
    CALLBACK_NOTICE,
    CALLBACK_AGENT_JOINED,
    CALLBACK_AGENT_GONE,
    CALLBACK_RUNNING,
} callback_kind;

/* A callback deferred until the state machine has returned, since callbacks may call into the
 * job. */
struct shoal_pending_callback {
    callback_kind kind;
    shoal_log_level level;
    struct shoal_pending_callback *prev, *next;
    char text[];
};

static void queue_callback(shoal_driver_service *service, callback_kind kind, shoal_log_level level,
                           const char *text)
{
    size_t size_bytes = strlen(text) + 1;
    shoal_pending_callback *pending = malloc(sizeof *pending + size_bytes);
    if (pending == nullptr) {
        shoal_log(SHOAL_LOG_ERROR, "no memory to queue a driver notification: %s", text);
        return;
    }
    pending->kind = kind;
    pending->level = level;
    memcpy(pending->text, text, size_bytes);
    DL_APPEND(service->pending_callbacks, pending);
}

void shoal_driver_service_queue_agent_joined(shoal_driver_service *service, const char *name)
{
    queue_callback(service, CALLBACK_AGENT_JOINED, SHOAL_LOG_DEBUG, name);
}

void shoal_driver_service_queue_notice(shoal_driver_service *service, shoal_log_level level,
                                       const char *text)
{
    queue_callback(service, CALLBACK_NOTICE, level, text);
}

/* A line of the event log. A successor would repeat an event whose cause was not stored. */
typedef struct held_event {
    shoal_held_action action;
    shoal_driver_service *service;
    json_t *json;
} held_event;

static void release_event(shoal_held_action *action, bool is_cancelled)
{
    held_event *event = SHOAL_CONTAINER_OF(action, held_event, action);
    if (is_cancelled || event->service->writer == nullptr) {
        json_decref(event->json);
    } else {
        shoal_event_writer_add_event(event->service->writer, event->json);
    }
    free(event);
}

static void record_event(void *context, const shoal_event *event)
{
    shoal_driver_service *service = context;
    service->outbox.is_stale = service->store != nullptr;
    held_event *held = service->writer != nullptr ? malloc(sizeof *held) : nullptr;
    if (held != nullptr) {
        *held =
            (held_event){.action.run = release_event,
                         .service = service,
                         .json = shoal_status_build_event(service->job, event, shoal_wall_ms())};
        shoal_commit_hold(service, &held->action);
    }
    if (event->kind == SHOAL_EVENT_AGENT_GONE) {
        queue_callback(service, CALLBACK_AGENT_GONE, SHOAL_LOG_DEBUG, event->agent_name);
    }
    if (event->level > SHOAL_LOG_DEBUG) {
        queue_callback(service, CALLBACK_NOTICE, event->level, event->text);
    }
    if (event->kind == SHOAL_EVENT_RUNNING) {
        char *cluster = shoal_json_serialize(shoal_status_build_cluster(service->job));
        queue_callback(service, CALLBACK_RUNNING, SHOAL_LOG_DEBUG,
                       cluster != nullptr ? cluster : "{}");
        free(cluster);
        service->publish_at_ms = 0;
    }
}

static json_t *build_status(const shoal_driver_service *service)
{
    uint64_t wall_ms = service->has_ended ? service->ended_wall_ms : shoal_wall_ms();
    json_t *status = shoal_status_build_document(service->job, wall_ms);
    if (service->is_replaceable) {
        json_object_set_new(status, "replaceable", json_true());
    }
    if (service->backend_message[0] != '\0' && !service->has_ended &&
        json_object_get(status, "message") == nullptr) {
        json_object_set_new(status, "message", json_string(service->backend_message));
    }
    return status;
}

char *shoal_driver_service_serialize_status(const shoal_driver_service *service)
{
    return shoal_json_serialize(build_status(service));
}

static void publish_status(shoal_driver_service *service, uint64_t now_ms)
{
    if (service->writer != nullptr && now_ms >= service->publish_at_ms) {
        service->publish_at_ms = now_ms + shoal_max(PUBLISH_MS_MIN, service->job->state.task_count *
                                                                        PUBLISH_MS_PER_TASK);
        shoal_event_writer_add_event(
            service->writer, shoal_status_build_sample_event(service->job, shoal_wall_ms()));
        shoal_event_writer_set_status(service->writer, build_status(service));
    }
}

/* ---- Callbacks. Any of them may close the service. ---- */

static void run_pending_callbacks(shoal_driver_service *service)
{
    const shoal_driver_callbacks *callbacks = &service->callbacks;
    while (service->pending_callbacks != nullptr) {
        shoal_pending_callback *pending = service->pending_callbacks;
        DL_DELETE(service->pending_callbacks, pending);
        if (pending->kind == CALLBACK_NOTICE && callbacks->on_notice != nullptr) {
            callbacks->on_notice(service->context, pending->level, pending->text);
        } else if (pending->kind == CALLBACK_AGENT_JOINED &&
                   callbacks->on_agent_joined != nullptr) {
            callbacks->on_agent_joined(service->context, pending->text);
        } else if (pending->kind == CALLBACK_AGENT_GONE &&
                   callbacks->on_agent_departed != nullptr) {
            callbacks->on_agent_departed(service->context, pending->text);
        } else if (pending->kind == CALLBACK_RUNNING && callbacks->on_running != nullptr) {
            callbacks->on_running(service->context, pending->text);
        }
        free(pending);
    }
}

static void report_missing_slots(shoal_driver_service *service)
{
    for (uint32_t i = 0; i < service->job->config.spec.role_count; i++) {
        const shoal_role *role = &service->job->state.roles[i];
        if (service->reported_missing[i] != role->missing_count) {
            service->reported_missing[i] = role->missing_count;
            if (service->callbacks.on_missing_slots != nullptr) {
                service->callbacks.on_missing_slots(service->context, role->spec.name,
                                                    role->missing_count);
            }
        }
    }
}

static void report_job_end(shoal_driver_service *service, const shoal_job_result *result)
{
    service->has_ended = true;
    service->ended_wall_ms = shoal_wall_ms();
    if (service->writer != nullptr) {
        shoal_event_writer_add_event(
            service->writer, shoal_status_build_end_event(service->job, service->ended_wall_ms));
        shoal_event_writer_set_status(service->writer, build_status(service));
        shoal_event_writer_close(service->writer);
        service->writer = nullptr;
    }
    shoal_streams_reply_to_waiters(service);
    if (service->callbacks.on_ended != nullptr) {
        service->callbacks.on_ended(service->context, result);
    }
}

static bool has_work_due(const shoal_driver_service *service)
{
    if (service->deposal.code != SHOAL_OK || service->outbox.is_storing) {
        return service->deposal.code != SHOAL_OK;
    }
    bool is_due = service->outbox.is_stale || service->pending_callbacks != nullptr ||
                  shoal_job_get_result(service->job) != nullptr;
    for (uint32_t i = 0; i < service->job->config.spec.role_count; i++) {
        is_due |= service->reported_missing[i] != service->job->state.roles[i].missing_count;
    }
    return is_due;
}

static void report_deposal(shoal_driver_service *service)
{
    service->has_ended = true;
    shoal_event_writer_abandon(service->writer);
    service->writer = nullptr;
    if (service->callbacks.on_deposed != nullptr) {
        service->callbacks.on_deposed(service->context, &service->deposal);
    }
}

/* Tells the owner and the backend what has happened, all of which is stored. */
static void report_changes(shoal_driver_service *service, uint64_t now_ms)
{
    const shoal_job_result *result = shoal_job_get_result(service->job);
    publish_status(service, now_ms);
    run_pending_callbacks(service);
    report_missing_slots(service);
    if (result != nullptr && !service->is_closed && shoal_outbox_is_idle(&service->outbox)) {
        report_job_end(service, result);
    }
}

static void on_timer(uv_timer_t *timer)
{
    shoal_driver_service *service = timer->data;
    uint64_t now_ms = shoal_now_ms();
    if (!shoal_commit_is_deposed(service)) {
        shoal_job_tick(service->job, now_ms);
        shoal_commit_flush(service);
    }
    if (service->deposal.code != SHOAL_OK) {
        report_deposal(service);
    } else if (shoal_outbox_is_idle(&service->outbox)) {
        report_changes(service, now_ms);
    }
    shoal_driver_service_schedule(service);
}

void shoal_driver_service_schedule(shoal_driver_service *service)
{
    if (service->is_closed) {
        return;
    }
    if (service->has_ended) {
        uv_timer_stop(&service->timer);
        return;
    }
    uint64_t now_ms = shoal_now_ms();
    uint64_t due_ms = has_work_due(service) ? now_ms : shoal_job_get_deadline_ms(service->job);
    uv_update_time(service->timer.loop);
    uv_timer_start(&service->timer, on_timer, due_ms > now_ms ? due_ms - now_ms : 0, 0);
}

/* ---- Lifecycle. ---- */

static void on_accept(void *context, int fd, const shoal_address *)
{
    shoal_auth_server_adopt(((shoal_driver_service *)context)->rpc, fd);
}

static shoal_code start_listening(shoal_driver_service *service, uv_loop_t *loop,
                                  const char *listen, shoal_error *error)
{
    shoal_host_port requested;
    SHOAL_TRY(shoal_host_port_parse(listen, 0, &requested, error));
    shoal_address_list addresses;
    SHOAL_TRY(shoal_resolve_host(requested.host, requested.port, &addresses, error));
    int fd = -1;
    SHOAL_TRY(shoal_socket_listen(&addresses.items[0], &fd, error));
    shoal_address bound = shoal_socket_get_local_address(fd);
    shoal_address_format(&bound, service->address);
    return shoal_listener_new(loop, fd, on_accept, service, &service->listener, error);
}

static shoal_code init_service(shoal_driver_service *service, uv_loop_t *loop,
                               const shoal_driver_service_options *options, shoal_error *error)
{
    shoal_actions actions = {.send = shoal_streams_send,
                             .admit = shoal_streams_admit,
                             .end_stream = shoal_streams_end,
                             .record_event = record_event,
                             .context = service,
                             .detach_stream = shoal_streams_detach};
    SHOAL_TRY(shoal_job_new(options->spec, &actions, shoal_now_ms(), &service->job, error));
    service->job->state.started_wall_ms = shoal_wall_ms();
    if (options->program_bytes > 0) {
        service->program.data = malloc(options->program_bytes);
        if (service->program.data == nullptr) {
            return shoal_fail_memory(error, "the job's program");
        }
        memcpy(service->program.data, options->program, options->program_bytes);
        service->program.len = options->program_bytes;
    }
    SHOAL_TRY(shoal_streams_serve(service, loop, error));
    SHOAL_TRY(start_listening(service, loop, options->listen, error));
    bool is_takeover = service->store != nullptr && service->store->previous_record != nullptr;
    if (options->directory != nullptr) {
        SHOAL_TRY(is_takeover
                      ? shoal_event_writer_reopen(options->directory, &service->writer, error)
                      : shoal_event_writer_open(options->directory, &service->writer, error));
    }
    if (service->writer != nullptr && !is_takeover) {
        shoal_event_writer_add_event(
            service->writer,
            shoal_status_build_start_event(service->job, service->job->state.started_wall_ms));
    }
    if (service->store != nullptr) {
        SHOAL_TRY(shoal_commit_begin_term(service, error));
    }
    return is_takeover ? shoal_announcer_start(loop, service, &service->announcer, error)
                       : SHOAL_OK;
}

shoal_code shoal_driver_service_open(uv_loop_t *loop, const shoal_driver_service_options *options,
                                     shoal_driver_service **out, shoal_error *error)
{
    shoal_driver_service *service = calloc(1, sizeof *service);
    if (service == nullptr) {
        return shoal_fail_memory(error, "a driver");
    }
    service->secret = options->secret;
    service->encryption = options->encryption;
    service->callbacks = options->callbacks;
    service->context = options->context;
    service->store = options->store;
    uv_timer_init(loop, &service->timer);
    service->timer.data = service;

    shoal_code code = init_service(service, loop, options, error);
    if (code != SHOAL_OK) {
        shoal_driver_service_close(service);
        return code;
    }
    shoal_driver_service_schedule(service);
    *out = service;
    return SHOAL_OK;
}

static void on_closed(uv_handle_t *timer)
{
    shoal_driver_service *service = timer->data;
    run_pending_callbacks(service);
    shoal_streams_free(service);
    shoal_job_free(service->job);
    free(service->record.data);
    free(service->program.data);
    free(service);
}

void shoal_driver_service_close(shoal_driver_service *service)
{
    if (service == nullptr) {
        return;
    }
    service->is_closed = true;
    service->callbacks = (shoal_driver_callbacks){};
    shoal_outbox_cancel_all(&service->outbox);
    shoal_announcer_close(service->announcer);
    shoal_streams_abandon(service);
    if (service->listener != nullptr) {
        shoal_listener_close(service->listener);
    }
    if (service->rpc != nullptr) {
        shoal_auth_server_close(service->rpc);
    }
    shoal_event_writer_close(service->writer);
    service->writer = nullptr;
    uv_close((uv_handle_t *)&service->timer, on_closed);
}

/* ---- Job control. ---- */

const char *shoal_driver_service_get_address(const shoal_driver_service *service)
{
    return service->address;
}

bool shoal_driver_service_has_agent(const shoal_driver_service *service, const char *name)
{
    const shoal_agent_record *agent = service->job->state.agents;
    while (agent != nullptr && strcmp(agent->name, name) != 0) {
        agent = agent->next;
    }
    return agent != nullptr;
}

uint32_t shoal_driver_service_count_agents(const shoal_driver_service *service)
{
    return service->job->state.agent_count;
}

void shoal_driver_service_mark_replaceable(shoal_driver_service *service)
{
    service->is_replaceable = true;
}

void shoal_driver_service_set_message(shoal_driver_service *service, const char *text)
{
    shoal_text_copy(service->backend_message, sizeof service->backend_message, text);
}

void shoal_driver_service_stop(shoal_driver_service *service, int signal)
{
    shoal_job_stop(service->job, shoal_now_ms(), signal);
    shoal_driver_service_schedule(service);
}

void shoal_driver_service_fail(shoal_driver_service *service, const shoal_error *cause)
{
    shoal_job_fail(service->job, shoal_now_ms(), cause);
    shoal_driver_service_schedule(service);
}

void shoal_driver_service_signal(shoal_driver_service *service, int signal)
{
    shoal_job_signal(service->job, signal);
}

void shoal_driver_service_withdraw_agent(shoal_driver_service *service, const char *name,
                                         const char *reason)
{
    shoal_job_withdraw_agent(service->job, shoal_now_ms(), name, reason);
    shoal_driver_service_schedule(service);
}

void shoal_driver_service_drain(shoal_driver_service *service, bool awaits_first)
{
    shoal_job_drain(service->job, shoal_now_ms(), awaits_first);
    shoal_driver_service_schedule(service);
}

void shoal_driver_service_pause_output(shoal_driver_service *service, bool paused)
{
    bool is_released = service->output_paused && !paused;
    service->output_paused = paused;
    if (is_released) {
        shoal_streams_acknowledge_output(service);
    }
}
