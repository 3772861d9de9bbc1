/* The agent's side of proto/agent.proto: it sends Offer, waits for Accept, and then passes on the
 * driver's commands and sends heartbeats and output. It does so again with each new driver. */
#include <unistd.h>

#include "base/fd_limit.h"
#include "base/log.h"
#include "control/voucher.h"
#include "group/connect/peer_address.h"
#include "launch/agent/agent_state.h"
#include "rpc/net/socket.h"
#include "rpc/oneof.h"

/* Both ends of a connection to the driver, and both ends of a task's two output pipes. */
constexpr size_t FREE_FD_COUNT_MIN = 6;

/* A driver that is silent for this many heartbeat intervals may be frozen, and no longer paces the
 * tasks' output. */
constexpr uint64_t RESPONSIVE_INTERVALS_MAX = 3;

static bool is_connected(const shoal_agent *agent)
{
    return agent->driver != nullptr && shoal_reconnector_is_confirmed(agent->driver);
}

static shoal_auth_client *get_stream(const shoal_agent *agent)
{
    return shoal_reconnector_get_stream(agent->driver);
}

static bool outlives_driver(const shoal_agent *agent)
{
    return agent->location.driver_timeout_ms > 0;
}

/* ---- Sending ---- */

void shoal_agent_stream_send(shoal_agent *agent, const Shoal__FromAgent *message)
{
    if (is_connected(agent)) {
        shoal_auth_client_send(get_stream(agent), &message->base);
    }
}

void shoal_agent_stream_send_exited(shoal_agent *agent, Shoal__Exited *exited)
{
    exited->has_unsent_output = agent->reported_unsent_output =
        shoal_output_queue_has_unsent(&agent->output);
    shoal_agent_stream_send(agent, &SHOAL_FROM_AGENT(EXITED, exited, exited));
}

void shoal_agent_stream_send_withdraw(shoal_agent *agent)
{
    Shoal__Withdraw withdraw = SHOAL__WITHDRAW__INIT;
    withdraw.reason = agent->withdraw_reason;
    shoal_agent_stream_send(agent, &SHOAL_FROM_AGENT(WITHDRAW, withdraw, &withdraw));
}

static void send_heartbeat(shoal_agent *agent)
{
    Shoal__AgentHeartbeat heartbeat = SHOAL__AGENT_HEARTBEAT__INIT;
    heartbeat.has_unsent_output = agent->reported_unsent_output =
        shoal_output_queue_has_unsent(&agent->output);
    shoal_agent_stream_send(agent, &SHOAL_FROM_AGENT(HEARTBEAT, heartbeat, &heartbeat));
}

bool shoal_agent_stream_is_responsive(const shoal_agent *agent)
{
    return is_connected(agent) &&
           (!outlives_driver(agent) ||
            agent->idle_ms <=
                RESPONSIVE_INTERVALS_MAX * uv_timer_get_repeat(&agent->heartbeat_timer));
}

void shoal_agent_stream_flush_output(shoal_agent *agent)
{
    if (agent->options.in_launcher || agent->config == nullptr) {
        return;
    }
    /* Tasks are paused at one window. The second is for what is then in their pipes. */
    shoal_output_queue *queue = &agent->output;
    const shoal_output_chunk *chunk;
    while (is_connected(agent) && queue->unacknowledged_bytes < 2 * agent->output_window_bytes &&
           (chunk = shoal_output_queue_take(queue)) != nullptr) {
        Shoal__Output output = shoal_log_stream_to_output(&chunk->header.stream, chunk->data,
                                                          chunk->header.size_bytes);
        output.offset = chunk->header.offset;
        shoal_agent_stream_send(agent, &SHOAL_FROM_AGENT(OUTPUT, output, &output));
    }
    if (agent->reported_unsent_output && !shoal_output_queue_has_unsent(queue)) {
        send_heartbeat(agent);
    }
    agent->backlog_bytes = shoal_agent_stream_is_responsive(agent)
                               ? shoal_min(agent->backlog_bytes, queue->total_bytes)
                               : queue->total_bytes;
    shoal_slot_table_set_output_paused(agent->slots, queue->total_bytes - agent->backlog_bytes >=
                                                         agent->output_window_bytes);
}

/* ---- Losing the driver ---- */

/* Handles the final status of the stream, or a timeout. */
static void on_end(void *context, const shoal_error *status)
{
    shoal_agent *agent = context;
    shoal_error_copy(&agent->status, status);
    agent->was_released = status->code == SHOAL_OK;
    if (status->code != SHOAL_OK) {
        shoal_error_prefix(&agent->status, "%s %s",
                           agent->config != nullptr
                               ? "stopped this host's tasks after losing the driver at"
                               : "cannot join the job at",
                           agent->options.driver_address);
    }
    shoal_agent_leave_job(agent, agent->config != nullptr ? agent->config->grace_ms : 0);
}

static void announce_loss(shoal_agent *agent)
{
    if (!agent->has_announced_loss && outlives_driver(agent)) {
        agent->has_announced_loss = true;
        shoal_log(SHOAL_LOG_WARNING,
                  "the driver of job %s is missing; its tasks continue for up to %g s "
                  "(--driver-timeout)",
                  agent->config->id, (double)agent->location.driver_timeout_ms / 1e3);
    }
}

static void on_disconnect(void *context)
{
    shoal_agent *agent = context;
    shoal_output_queue_rewind(&agent->output);
    shoal_agent_stream_flush_output(agent);
    announce_loss(agent);
    if (agent->withdraw_reason[0] != '\0') { /* No driver is left to stop the tasks in time. */
        shoal_agent_leave_job(agent, agent->config->grace_ms);
    }
}

/* A frozen driver keeps its connection, since it takes the end of a stream for the agent's death.
 */
static void on_heartbeat_timer(uv_timer_t *timer)
{
    shoal_agent *agent = timer->data;
    if (agent->suspended) {
        return;
    }
    uint64_t timeout_ms = agent->heartbeat_timeout_ms;
    shoal_error cause;
    if (agent->idle_ms >= shoal_max(timeout_ms, agent->location.driver_timeout_ms)) {
        shoal_error_set(&cause, SHOAL_UNAVAILABLE,
                        outlives_driver(agent)
                            ? "no driver took over within %.3g s (--driver-timeout)"
                            : "heartbeat timeout: no message for %.3g s",
                        (double)agent->idle_ms / 1e3);
        on_end(agent, &cause);
        return;
    }
    if (agent->idle_ms >= timeout_ms && is_connected(agent)) {
        announce_loss(agent);
        if (shoal_socket_is_unreachable(shoal_auth_client_get_socket(get_stream(agent)),
                                        timeout_ms)) {
            shoal_error_set(&cause, SHOAL_UNAVAILABLE, "the driver's host is unreachable");
            shoal_reconnector_drop(agent->driver, &cause);
            return;
        }
    }
    agent->idle_ms += uv_timer_get_repeat(timer);
    shoal_agent_stream_flush_output(agent);
    send_heartbeat(agent);
}

static void on_announcement(void *context, const Shoal__Announcement *announcement)
{
    shoal_agent *agent = context;
    if (announcement->instance_id == agent->instance_id) {
        shoal_reconnector_redirect(agent->driver, announcement->term, announcement->address);
    }
}

/* ---- Joining ---- */

static shoal_code send_offer(void *context, ProtobufCBinaryData proof, shoal_error *error)
{
    shoal_agent *agent = context;
    const shoal_agent_options *options = &agent->options;
    int fd = shoal_auth_client_get_socket(get_stream(agent));
    if (fd < 0) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "the connection closed during the handshake");
    }
    if (agent->history.is_incomplete) {
        return shoal_fail_memory(error, "the state of the tasks");
    }
    shoal_address driver = shoal_socket_get_peer_address(fd);
    shoal_address_format(&driver, agent->location.address);

    /* Offer the address that a member on this host would choose. */
    shoal_address route = shoal_socket_get_local_address(fd);
    shoal_peer_address local;
    SHOAL_TRY(shoal_peer_address_init_local(&route, options->interface, false, &local, error));
    if (!options->in_launcher && agent->announcements.port == 0) {
        shoal_secret secret = shoal_secret_from_text(options->secret);
        SHOAL_TRY(shoal_announcement_listener_open(&agent->announcements,
                                                   agent->heartbeat_timer.loop, local.address,
                                                   &secret, options->encryption, error));
    }
    char address[SHOAL_ADDRESS_TEXT_BYTES];
    shoal_address_format_host(&local.address, address);
    char host_name[SHOAL_HOST_TEXT_BYTES] = "";
    gethostname(host_name, sizeof host_name - 1);

    shoal_voucher_addresses host_addresses;
    SHOAL_TRY(shoal_voucher_list_addresses(&host_addresses, error));

    Shoal__Offer offer = SHOAL__OFFER__INIT;
    offer.proof = proof;
    offer.name = (char *)options->name;
    offer.role = (char *)options->role;
    offer.host_name = options->host_name != nullptr ? (char *)options->host_name : host_name;
    offer.address = address;
    offer.stable_host = (char *)options->stable_address.host;
    offer.stable_task_index = options->stable_address.task_index;
    offer.gpu_count = agent->gpus.count;
    offer.host_addresses = host_addresses.items;
    offer.n_host_addresses = host_addresses.count;
    offer.n_ports = offer.n_start_counts = options->slot_count;
    offer.ports = shoal_slot_table_get_ports(agent->slots);
    offer.master_port = offer.ports[offer.n_ports];
    offer.instance_id = agent->instance_id;
    offer.term = agent->location.term;
    offer.start_counts = agent->history.start_counts;
    offer.announcement_port = agent->announcements.port;
    shoal_auth_client_send(get_stream(agent), &SHOAL_FROM_AGENT(OFFER, offer, &offer).base);
    return SHOAL_OK;
}

static shoal_code join_job(shoal_agent *agent, const Shoal__Accept *accept, shoal_error *error)
{
    SHOAL_TRY(shoal_job_config_unpack(accept->program, &agent->config, error));
    shoal_job_config_get_gpu_pool(agent->config, &agent->gpus);
    agent->output_window_bytes = accept->output_window_bytes;
    agent->heartbeat_timeout_ms = accept->heartbeat_timeout_ms;
    agent->location.driver_timeout_ms = accept->driver_timeout_ms;
    uv_timer_start(&agent->heartbeat_timer, on_heartbeat_timer, accept->heartbeat_interval_ms,
                   accept->heartbeat_interval_ms);
    if (!agent->options.in_launcher && agent->options.name == nullptr) {
        shoal_log(SHOAL_LOG_INFO, "joined job %s (%s)", accept->job_id, accept->job_name);
    }
    if (!outlives_driver(agent)) {
        shoal_announcement_listener_close(&agent->announcements);
        return SHOAL_OK;
    }
    return shoal_driver_file_create(&agent->driver_file_fd, agent->driver_file_path, error);
}

/* The heartbeat comes first, so that the driver waits for the output even if it has stored the
 * exits of the tasks. */
static void repeat_reports(shoal_agent *agent, const Shoal__Accept *accept)
{
    send_heartbeat(agent);
    for (size_t i = 0; i < accept->n_adopted_slots; i++) {
        uint32_t slot = accept->adopted_slots[i];
        shoal_slot_reports reports = slot < agent->history.slot_count ? agent->history.reports[slot]
                                                                      : (shoal_slot_reports){};
        if (reports.started != nullptr) {
            shoal_agent_stream_send(agent, &SHOAL_FROM_AGENT(STARTED, started, reports.started));
        }
        if (reports.exited != nullptr) {
            shoal_agent_stream_send_exited(agent, reports.exited);
        }
    }
    shoal_agent_stream_flush_output(agent);
}

static shoal_code handle_accept(shoal_agent *agent, const Shoal__Accept *accept, shoal_error *error)
{
    bool is_first = agent->config == nullptr;
    if (!shoal_reconnector_confirm(agent->driver, accept->term)) {
        return SHOAL_OK;
    }
    shoal_reconnector_set_driver_timeout(agent->driver, accept->driver_timeout_ms);
    if (is_first) {
        SHOAL_TRY(join_job(agent, accept, error));
    }
    agent->location.term = accept->term;
    if (outlives_driver(agent)) {
        shoal_driver_file_write(agent->driver_file_fd, &agent->location);
        repeat_reports(agent, accept);
    }
    return SHOAL_OK;
}

/* ---- The driver's messages ---- */

static void answer_owner_query(shoal_agent *agent, const Shoal__OwnerQuery *query)
{
    char text[SHOAL_USER_NAME_BYTES];
    Shoal__OwnerReply reply = shoal_voucher_answer_query(query, text);
    shoal_auth_client_send(get_stream(agent),
                           &SHOAL_FROM_AGENT(OWNER_REPLY, owner_reply, &reply).base);
}

static shoal_code on_message(void *context, shoal_message *message, shoal_error *error)
{
    shoal_agent *agent = context;
    const Shoal__ToAgent *command = message->proto;
    agent->idle_ms = 0;
    if (agent->has_announced_loss && is_connected(agent)) {
        agent->has_announced_loss = false;
        shoal_log(SHOAL_LOG_INFO, "job %s has a driver again, at %s", agent->config->id,
                  agent->location.address);
    }
    switch (command->message_case) {
    case SHOAL__TO_AGENT__MESSAGE_ACCEPT:
        return handle_accept(agent, command->accept, error);
    case SHOAL__TO_AGENT__MESSAGE_DISMISSAL:
        shoal_reconnector_dismiss(agent->driver, command->dismissal);
        return SHOAL_OK;
    case SHOAL__TO_AGENT__MESSAGE_OWNER_QUERY:
        answer_owner_query(agent, command->owner_query);
        return SHOAL_OK;
    case SHOAL__TO_AGENT__MESSAGE_OUTPUT_ACK:
        shoal_output_queue_acknowledge(&agent->output, command->output_ack->size_bytes);
        shoal_agent_stream_flush_output(agent);
        return SHOAL_OK;
    default:
        return is_connected(agent)
                   ? shoal_agent_handle_command(agent, message, error)
                   : shoal_fail(error, SHOAL_UNAUTHENTICATED,
                                "handshake failed: expected message 'accept', received '%s'",
                                shoal_envelope_get_field_name(&command->base));
    }
}

shoal_code shoal_agent_stream_open(shoal_agent *agent, uv_loop_t *loop, shoal_error *error)
{
    /* Fail now if descriptors are exhausted. Otherwise the connection would be retried until the
     * timeout, as it is for a driver that has not started. */
    int errno_value = shoal_fd_probe(FREE_FD_COUNT_MIN);
    if (errno_value != 0) {
        return shoal_fail_errno(error, errno_value, "cannot start tasks");
    }
    shoal_random_bytes(&agent->instance_id, sizeof agent->instance_id);
    agent->announcements =
        (shoal_announcement_listener){.on_announcement = on_announcement, .context = agent};

    static const shoal_auth_client_callbacks callbacks = {send_offer, on_message, on_end};
    const shoal_reconnector_options options = {
        .stream = {.protocol = &shoal_agent_protocol,
                   .address = agent->options.driver_address,
                   .secret = shoal_secret_from_text(agent->options.secret),
                   .encryption = agent->options.encryption,
                   .timeout_ms = agent->options.connect_timeout_ms,
                   .wait_for_ready = true,
                   .callbacks = &callbacks,
                   .context = agent},
        .on_disconnect = on_disconnect,
        /* A driver may store the Offer and die before its Accept says how long to wait. */
        .driver_timeout_ms = agent->options.in_launcher ? 0 : agent->options.connect_timeout_ms,
    };
    return shoal_reconnector_open(loop, &options, &agent->driver, error);
}

void shoal_agent_stream_close(shoal_agent *agent)
{
    shoal_reconnector_close(agent->driver);
    agent->driver = nullptr;
    shoal_announcement_listener_close(&agent->announcements);
    uv_timer_stop(&agent->heartbeat_timer);
}
