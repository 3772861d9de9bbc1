#include "driver/service/announcer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "control/auth_client.h"
#include "driver/job/takeover.h"
#include "driver/service/service_state.h"
#include "rpc/net/socket.h"

constexpr uint64_t RETRY_INTERVAL_MS = 500;
constexpr uint64_t ATTEMPT_TIMEOUT_MS = 5000;

typedef struct announcement_call {
    shoal_driver_service *service;
    uint64_t instance_id; /* Of the agent, or 0 once it needs no announcement. */
    shoal_auth_client stream;
} announcement_call;

struct shoal_announcer {
    uv_timer_t timer;
    size_t call_count;
    announcement_call calls[];
};

static shoal_code send_announcement(void *context, ProtobufCBinaryData proof, shoal_error *error)
{
    announcement_call *call = context;
    shoal_address address;
    SHOAL_TRY(shoal_address_parse(call->service->address, &address, error));
    if (shoal_address_is_wildcard(&address)) {
        uint16_t port = shoal_address_get_port(&address);
        address = shoal_socket_get_local_address(shoal_auth_client_get_socket(&call->stream));
        shoal_address_set_port(&address, port);
    }
    char text[SHOAL_ADDRESS_TEXT_BYTES];
    Shoal__Announcement announcement = SHOAL__ANNOUNCEMENT__INIT;
    announcement.proof = proof;
    announcement.term = call->service->job->state.term;
    announcement.address = (char *)shoal_address_format(&address, text);
    announcement.instance_id = call->instance_id;
    shoal_auth_client_send(&call->stream,
                           &SHOAL_FROM_ANNOUNCER(ANNOUNCEMENT, announcement, &announcement).base);
    return SHOAL_OK;
}

static shoal_code reject_message(void *, shoal_message *, shoal_error *error)
{
    return shoal_fail(error, SHOAL_INTERNAL, "protocol error: a reply to an Announcement");
}

static void on_end(void *context, const shoal_error *status)
{
    const announcement_call *call = context;
    if (status->code == SHOAL_UNAVAILABLE &&
        strstr(status->message, strerror(ECONNREFUSED)) != nullptr) {
        shoal_job_on_agent_refusal(call->service->job, shoal_now_ms(), call->instance_id);
    }
}

static void start_call(announcement_call *call, uv_loop_t *loop, const shoal_agent_record *agent)
{
    static const shoal_auth_client_callbacks callbacks = {send_announcement, reject_message,
                                                          on_end};
    char address[SHOAL_HOST_PORT_TEXT_BYTES];
    const shoal_auth_client_options options = {
        .protocol = &shoal_announcement_protocol,
        .address = shoal_host_port_format(agent->address, agent->announcement_port, address),
        .secret = call->service->secret,
        .encryption = call->service->encryption,
        .timeout_ms = ATTEMPT_TIMEOUT_MS,
        .callbacks = &callbacks,
        .context = call};
    (void)shoal_auth_client_open(&call->stream, loop, &options, nullptr); /* Retried later. */
}

static void on_timer(uv_timer_t *timer)
{
    shoal_announcer *announcer = timer->data;
    bool is_done = true;
    for (size_t i = 0; i < announcer->call_count; i++) {
        announcement_call *call = &announcer->calls[i];
        const shoal_agent_record *agent =
            shoal_takeover_find_agent(call->service->job, call->instance_id);
        if (agent == nullptr || agent->stream != nullptr || agent->announcement_port == 0) {
            call->instance_id = 0;
        } else if (!shoal_auth_client_is_open(&call->stream)) {
            start_call(call, timer->loop, agent);
        }
        is_done &= call->instance_id == 0;
    }
    if (is_done) {
        uv_timer_stop(timer);
    }
}

shoal_code shoal_announcer_start(uv_loop_t *loop, shoal_driver_service *service,
                                 shoal_announcer **out, shoal_error *error)
{
    const shoal_job_state *state = &service->job->state;
    shoal_announcer *announcer =
        calloc(1, sizeof *announcer + state->agent_count * sizeof *announcer->calls);
    if (announcer == nullptr) {
        return shoal_fail_memory(error, "announcements");
    }
    for (const shoal_agent_record *agent = state->agents; agent != nullptr; agent = agent->next) {
        announcer->calls[announcer->call_count++] =
            (announcement_call){.service = service, .instance_id = agent->instance_id};
    }
    uv_timer_init(loop, &announcer->timer);
    announcer->timer.data = announcer;
    uv_timer_start(&announcer->timer, on_timer, 0, RETRY_INTERVAL_MS);
    *out = announcer;
    return SHOAL_OK;
}

static void on_closed(uv_handle_t *timer)
{
    free(timer->data);
}

void shoal_announcer_close(shoal_announcer *announcer)
{
    if (announcer == nullptr) {
        return;
    }
    for (size_t i = 0; i < announcer->call_count; i++) {
        shoal_auth_client_close(&announcer->calls[i].stream);
    }
    uv_close((uv_handle_t *)&announcer->timer, on_closed);
}
