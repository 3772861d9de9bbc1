/* The member's side of proto/member.proto, on the driver client's thread. It passes the driver's
 * messages to each attached group's shoal_control_state. */
#include <stdio.h>
#include <unistd.h>
#include <utlist.h>

#include "base/clock.h"
#include "base/error.h"
#include "control/driver_location.h"
#include "group/control/driver_client_state.h"
#include "group/os/fork_guard.h"
#include "rpc/net/socket.h"
#include "rpc/oneof.h"

/* How long the driver may take to send JoinAck. */
constexpr uint64_t JOIN_TIMEOUT_MS = 60000;

constexpr uint64_t CLEANUP_INTERVAL_MS = 5000;

/* ---- Sending ---- */

void shoal_driver_stream_send(shoal_driver_client *self, const Shoal__FromMember *message)
{
    if (self->is_connected && !self->leave_sent) {
        shoal_auth_client_send(shoal_reconnector_get_stream(self->driver), &message->base);
    }
}

void shoal_driver_stream_send_reliably(shoal_driver_client *self, const Shoal__FromMember *message)
{
    bool may_repeat = self->join_ack.driver_timeout_ms > 0 && !self->leave_sent && !self->ended;
    if (may_repeat && !shoal_driver_session_retain(&self->session, message)) {
        shoal_driver_stream_close(self, &(shoal_error){SHOAL_RESOURCE_EXHAUSTED,
                                                       "no memory for a message to the driver"});
    }
    shoal_driver_stream_send(self, message);
}

shoal_control_state *shoal_driver_stream_find_control(shoal_driver_client *self, uint64_t group)
{
    shoal_control_state *control;
    DL_SEARCH_SCALAR(self->controls, control, group, group);
    return control;
}

static void set_connected(shoal_driver_client *self, bool is_connected)
{
    pthread_mutex_lock(&self->lock);
    self->is_connected = is_connected;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

static void on_disconnect(void *context)
{
    shoal_driver_client *self = context;
    shoal_fork_unguard_fd(self->socket);
    self->socket = -1;
    self->sync_requested = false; /* A sync would wait for the next driver, which asks again. */
    set_connected(self, false);
}

void shoal_driver_stream_close(shoal_driver_client *self, const shoal_error *cause)
{
    shoal_reconnector_close(self->driver);
    self->driver = nullptr;
    uv_timer_stop(&self->timer);

    pthread_mutex_lock(&self->lock);
    shoal_error_copy(&self->end_status, cause);
    self->ended = true;
    pthread_mutex_unlock(&self->lock);
    on_disconnect(self);

    for (shoal_control_state *control = self->controls; control != nullptr;
         control = control->next) {
        shoal_control_state_halt(control, &self->end_status);
    }
}

void shoal_driver_stream_send_heartbeat(shoal_driver_client *self)
{
    uint64_t now_ms = shoal_now_ms();
    /* The lease is measured from the previous heartbeat, since this one may already be too late. */
    self->lease_expiry_ms = self->last_heartbeat_ms + self->join_ack.heartbeat_timeout_ms;
    /* After a suspension, the waiting threads may not yet have excluded it from their waits. */
    uint64_t sample_ms = shoal_min(now_ms, self->last_heartbeat_ms + SHOAL_SUSPENSION_MS_MIN);
    self->last_heartbeat_ms = now_ms;
    Shoal__Heartbeat *heartbeat =
        shoal_heartbeat_build(&self->heartbeat, self->controls, sample_ms);
    heartbeat->decision_sequence = self->session.decision_sequence;
    shoal_driver_stream_send(self, &SHOAL_FROM_MEMBER(HEARTBEAT, heartbeat, heartbeat));
}

static void on_heartbeat_timer(uv_timer_t *timer)
{
    shoal_driver_client *self = timer->data;
    shoal_driver_stream_send_heartbeat(self);
    uint64_t now_ms = shoal_now_ms();
    if (now_ms >= self->next_cleanup_ms) {
        self->next_cleanup_ms = now_ms + CLEANUP_INTERVAL_MS;
        for (shoal_control_state *control = self->controls; control != nullptr;
             control = control->next) {
            control->notify(control, SHOAL_WAKEUP_CLEANUP);
        }
    }
}

/* ---- Joining ---- */

static void on_connection(void *context, uint64_t group)
{
    shoal_driver_client *self = context;
    shoal_control_state *control = shoal_driver_stream_find_control(self, group);
    if (shoal_closed_subgroups_find(&self->closed, group) != nullptr) {
        shoal_connector_purge(self->connector, group, UINT64_MAX);
    } else if (control != nullptr) {
        control->notify(control, SHOAL_WAKEUP_CONNECTION);
    }
}

/* Opens the member's listening sockets, and puts their addresses in the Join. */
static shoal_code prepare_join(shoal_driver_client *self, shoal_error *error)
{
    const shoal_group_options *options = &self->settings->options;
    shoal_join_request *request = &self->request;
    shoal_address route = shoal_socket_get_local_address(self->socket);
    SHOAL_TRY(shoal_peer_address_init_local(&route, options->interface,
                                            self->settings->shares_memory, &request->local, error));
    shoal_connector_options connector_options = {
        self->loop,    &self->secret, self->encryption, &self->join_ack.heartbeat_timeout_ms,
        on_connection, self};
    SHOAL_TRY(shoal_connector_new(&connector_options, &request->local, &self->connector, error));

    shoal_address_format(&request->local.address, request->tcp_address);
    gethostname(request->host_name, sizeof request->host_name - 1);
    snprintf(request->role, sizeof request->role, "%s", options->role);
    shoal__peer_address__init(&request->advertised);
    request->advertised.tcp_address = request->tcp_address;
    request->advertised.unix_socket = request->local.socket_name;
    request->advertised.host_id = request->local.host_id;
    request->advertised.host_name = request->host_name;
    request->advertised.pid = (uint32_t)getpid();
    shoal__join__init(&request->join);
    request->join.role = request->role;
    request->join.task_index = options->task_index;
    request->join.attempt = options->attempt;
    request->join.address = &request->advertised;
    shoal_random_bytes(&request->join.instance_id, sizeof request->join.instance_id);
    return SHOAL_OK;
}

static shoal_code send_join(void *context, ProtobufCBinaryData proof, shoal_error *error)
{
    shoal_driver_client *self = context;
    shoal_auth_client *stream = shoal_reconnector_get_stream(self->driver);
    self->socket = shoal_auth_client_get_socket(stream);
    if (self->socket < 0) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "the connection closed during the handshake");
    }
    shoal_fork_guard_fd(self->socket);
    if (self->connector == nullptr) {
        SHOAL_TRY(prepare_join(self, error));
    }
    Shoal__Join join = self->request.join;
    join.proof = proof;
    join.term = shoal_reconnector_get_term(self->driver);
    join.admitted = self->admit != nullptr;
    join.decision_sequence = self->session.decision_sequence;
    shoal_auth_client_send(stream, &SHOAL_FROM_MEMBER(JOIN, join, &join).base);
    if (self->is_paused) {
        shoal_auth_client_pause(stream);
    }
    return SHOAL_OK;
}

static void start_heartbeats(shoal_driver_client *self, const Shoal__JoinAck *join_ack)
{
    pthread_mutex_lock(&self->lock);
    self->join_ack = *join_ack;
    pthread_mutex_unlock(&self->lock);
    self->last_heartbeat_ms = shoal_now_ms();
    self->lease_expiry_ms = self->last_heartbeat_ms + join_ack->heartbeat_timeout_ms;
    uv_timer_start(&self->timer, on_heartbeat_timer, join_ack->heartbeat_interval_ms,
                   join_ack->heartbeat_interval_ms);
}

static void handle_join_ack(shoal_driver_client *self, const Shoal__JoinAck *join_ack)
{
    shoal_reconnector_set_driver_timeout(self->driver, join_ack->driver_timeout_ms);
    if (!shoal_reconnector_confirm(self->driver, join_ack->term)) {
        return;
    }
    shoal_socket_set_user_timeout(self->socket, join_ack->heartbeat_timeout_ms);
    set_connected(self, true);
    if (!uv_is_active((uv_handle_t *)&self->timer)) {
        start_heartbeats(self, join_ack);
        return;
    }
    shoal_driver_stream_send_heartbeat(self);
    for (size_t i = 0; i < self->session.retained_count; i++) {
        shoal_auth_client_send(shoal_reconnector_get_stream(self->driver),
                               &self->session.retained[i]->base);
    }
}

/* ---- The driver's messages ---- */

static shoal_code handle_admit(shoal_driver_client *self, const Shoal__Admit *admit,
                               shoal_proto_arena *arena, shoal_error *error)
{
    SHOAL_TRY(shoal_peer_table_add(&self->peer_table, admit->peers, admit->n_peers, error));
    if (self->admit != nullptr ||
        shoal_peer_table_find(&self->peer_table, admit->member) == nullptr) {
        return shoal_fail(error, SHOAL_INTERNAL,
                          "protocol error: Admit for member %u is a duplicate or omits that member",
                          admit->member);
    }
    self->admit_arena = *arena;
    *arena = (shoal_proto_arena){};
    /* Later messages wait until the job's group is attached. */
    self->is_paused = true;
    shoal_auth_client_pause(shoal_reconnector_get_stream(self->driver));

    pthread_mutex_lock(&self->lock);
    self->admit = admit;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    return SHOAL_OK;
}

static void handle_departure(shoal_driver_client *self, const Shoal__Departure *departure)
{
    shoal_peer_table_mark_departed(&self->peer_table, departure);
    for (shoal_control_state *control = self->controls; control != nullptr;
         control = control->next) {
        shoal_control_state_signal(control);
    }
}

static void handle_freeze(shoal_driver_client *self, const Shoal__Freeze *freeze)
{
    Shoal__Report *closed = shoal_closed_subgroups_find(&self->closed, freeze->group);
    shoal_control_state *control = shoal_driver_stream_find_control(self, freeze->group);
    if (closed == nullptr && control != nullptr) {
        shoal_control_state_request_freeze(control);
        return;
    }
    /* The reply has no member list, so that a late reply cannot start a new recovery round. */
    Shoal__Report reply = closed != nullptr ? *closed : (Shoal__Report)SHOAL__REPORT__INIT;
    reply.group = freeze->group;
    reply.n_members = 0;
    shoal_driver_stream_send(self, &SHOAL_FROM_MEMBER(REPORT, report, &reply));
}

static void handle_subgroup_query(shoal_driver_client *self, const Shoal__SubgroupQuery *query)
{
    Shoal__Report *closed = shoal_closed_subgroups_find(&self->closed, query->group);
    if (closed != nullptr) {
        shoal_driver_stream_send(self, &SHOAL_FROM_MEMBER(REPORT, report, closed));
    }
}

static shoal_code handle_decision(shoal_driver_client *self, const Shoal__Decision *decision,
                                  shoal_proto_arena *arena, shoal_error *error)
{
    SHOAL_TRY(shoal_peer_table_add(&self->peer_table, decision->joined, decision->n_joined, error));
    shoal_driver_session_record_decision(&self->session, decision);
    if (decision->at_sync) {
        self->sync_requested = false;
        /* The driver sends no Departure for members that it removes by scaling down. Members that
         * already have one keep their reason. */
        for (size_t i = 0; i < decision->n_lost; i++) {
            handle_departure(self, &(Shoal__Departure){.member = decision->lost[i],
                                                       .reason = "was removed by scaling down",
                                                       .graceful = true});
        }
    }
    shoal_control_state *control = shoal_driver_stream_find_control(self, decision->group);
    if (control != nullptr) {
        shoal_control_state_post_decision(control, decision, arena);
    }
    return SHOAL_OK;
}

static shoal_code on_message(void *context, shoal_message *received, shoal_error *error)
{
    shoal_driver_client *self = context;
    const Shoal__ToMember *message = received->proto;
    shoal_proto_arena *arena = &received->arena;
    switch (message->message_case) {
    case SHOAL__TO_MEMBER__MESSAGE_JOIN_ACK:
        handle_join_ack(self, message->join_ack);
        break;
    case SHOAL__TO_MEMBER__MESSAGE_ADMIT:
        return handle_admit(self, message->admit, arena, error);
    case SHOAL__TO_MEMBER__MESSAGE_DEPARTURE:
        handle_departure(self, message->departure);
        break;
    case SHOAL__TO_MEMBER__MESSAGE_FREEZE:
        handle_freeze(self, message->freeze);
        break;
    case SHOAL__TO_MEMBER__MESSAGE_SUBGROUP_QUERY:
        handle_subgroup_query(self, message->subgroup_query);
        break;
    case SHOAL__TO_MEMBER__MESSAGE_DECISION:
        return handle_decision(self, message->decision, arena, error);
    case SHOAL__TO_MEMBER__MESSAGE_SYNC_REQUEST:
        self->sync_requested = true;
        break;
    case SHOAL__TO_MEMBER__MESSAGE_DISMISSAL:
        shoal_reconnector_dismiss(self->driver, message->dismissal);
        break;
    default:
        break;
    }
    return SHOAL_OK;
}

static void on_end(void *context, const shoal_error *status)
{
    shoal_driver_client *self = context;
    shoal_error cause = *status;
    if (status->code == SHOAL_OK) {
        shoal_error_set(&cause, SHOAL_CANCELLED, "this member has left the job");
    } else if (self->admit == nullptr) {
        shoal_error_prefix(&cause, "cannot join the job");
    } else if (status->code == SHOAL_UNAVAILABLE) {
        shoal_error_prefix(&cause, "the driver is unreachable or has evicted this member");
    }
    shoal_driver_stream_close(self, &cause);
}

void shoal_driver_stream_open(shoal_driver_client *self)
{
    uv_loop_t *loop = shoal_loop_get_uv(self->loop);
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
    self->join_ack.heartbeat_timeout_ms = JOIN_TIMEOUT_MS;

    static const shoal_auth_client_callbacks callbacks = {send_join, on_message, on_end};
    const char *address = self->settings->options.driver;
    const shoal_reconnector_options options = {.stream = {.protocol = &shoal_member_protocol,
                                                          .address = address,
                                                          .secret = self->secret,
                                                          .encryption = self->encryption,
                                                          .timeout_ms = JOIN_TIMEOUT_MS,
                                                          .callbacks = &callbacks,
                                                          .context = self},
                                               .on_disconnect = on_disconnect,
                                               .driver_file = shoal_driver_file_find(address)};
    shoal_error error;
    if (shoal_reconnector_open(loop, &options, &self->driver, &error) != SHOAL_OK) {
        on_end(self, &error);
    }
}
