#include "driver/job_fixture.h"

#include <stdio.h>
#include <stdlib.h>

#include "driver/members/member_record.h"
#include "driver/monitor/status.h"

static constexpr size_t LAUNCHES_MAX = 32;
static constexpr uint64_t STEP_MS = 50;

shoal_job *job;
uint64_t now_ms;

static struct {
    fake_peer *peers;
    task_launch launches[LAUNCHES_MAX];
    size_t launch_count;
    size_t started_count;
    char notices[8192];
    char *status_field;
} fixture;

static task_launch *find_launch(const char *role, uint32_t index)
{
    for (size_t i = fixture.launch_count; i-- > 0;) {
        const Shoal__Start *start = fixture.launches[i].start;
        if (strcmp(start->role, role) == 0 && start->task_index == index) {
            return &fixture.launches[i];
        }
    }
    return nullptr;
}

static void record_agent_command(fake_peer *agent, const Shoal__ToAgent *message)
{
    if (message->message_case == SHOAL__TO_AGENT__MESSAGE_START) {
        assert_true(fixture.launch_count < LAUNCHES_MAX);
        fixture.launches[fixture.launch_count++] = (task_launch){agent, message->start, 0};
    }
    for (size_t i = fixture.launch_count; i-- > 0;) {
        task_launch *launch = &fixture.launches[i];
        if (message->message_case == SHOAL__TO_AGENT__MESSAGE_STOP && launch->agent == agent &&
            launch->start->slot == message->stop->slot) {
            launch->signal = (int)message->stop->signal;
            return;
        }
    }
}

static void on_send(void *, void *stream, const ProtobufCMessage *message)
{
    fake_peer *receiver = stream;
    assert_false(receiver->ended);
    bool is_for_agent = message->descriptor == &shoal__to_agent__descriptor;
    if (is_for_agent &&
        ((const Shoal__ToAgent *)message)->message_case == SHOAL__TO_AGENT__MESSAGE_HEARTBEAT) {
        return;
    }
    uint8_t packed[4096];
    assert_true(protobuf_c_message_get_packed_size(message) <= sizeof packed);
    size_t size_bytes = protobuf_c_message_pack(message, packed);
    ProtobufCMessage *copy =
        protobuf_c_message_unpack(message->descriptor, nullptr, size_bytes, packed);
    assert_true(receiver->received_count < PEER_MESSAGES_MAX);
    receiver->received[receiver->received_count++] = copy;
    if (is_for_agent) {
        record_agent_command(receiver, (const Shoal__ToAgent *)copy);
    }
}

static void on_admit(void *context, shoal_member_record *const *members, size_t count,
                     const Shoal__Admit *admit)
{
    for (size_t i = 0; i < count; i++) {
        Shoal__Admit copy = *admit;
        copy.member = members[i]->peer.member;
        on_send(context, members[i]->stream, &SHOAL_TO_MEMBER(ADMIT, admit, &copy).base);
    }
}

static void on_end(void *, void *stream, const shoal_error *status)
{
    fake_peer *ended = stream;
    assert_false(ended->ended);
    ended->ended = true;
    ended->status = *status;
}

static void on_record(void *, const shoal_event *event)
{
    json_t *line = shoal_status_build_event(job, event, now_ms);
    assert_non_null(json_object_get(line, "text"));
    json_decref(line);
    if (event->level > SHOAL_LOG_DEBUG) {
        size_t length = strlen(fixture.notices);
        snprintf(fixture.notices + length, sizeof fixture.notices - length, "%s\n", event->text);
    }
}

shoal_job_spec make_fixed_spec(uint32_t count, uint32_t restarts)
{
    return (shoal_job_spec){.roles = {{"worker", count, count, restarts, false}},
                            .role_count = 1,
                            .heartbeat_timeout_ms = SHOAL_HEARTBEAT_TIMEOUT_MS,
                            .timeout_ms = SHOAL_TIMEOUT_MS,
                            .start_timeout_ms = SHOAL_START_TIMEOUT_MS,
                            .grace_ms = SHOAL_GRACE_MS,
                            .gather_ms = SHOAL_GATHER_MS};
}

shoal_job_spec make_elastic_spec(uint32_t min_count, uint32_t count, uint32_t restarts)
{
    shoal_job_spec spec = make_fixed_spec(count, restarts);
    spec.roles[0].min_count = min_count;
    spec.elastic = true;
    return spec;
}

void add_role(shoal_job_spec *spec, const char *name, uint32_t count, bool serve)
{
    shoal_role_spec *role = &spec->roles[spec->role_count++];
    *role = (shoal_role_spec){.min_count = count,
                              .count = count,
                              .restarts = serve ? 3 : spec->roles[0].restarts,
                              .serve = serve};
    snprintf(role->name, sizeof role->name, "%s", name);
}

void open_job(const shoal_job_spec *spec)
{
    static const shoal_actions actions = {on_send, on_admit, on_end, on_record, nullptr, nullptr};
    shoal_error error;
    now_ms = 1000000;
    assert_ok(shoal_job_new(spec, &actions, now_ms, &job, &error), &error);
    shoal_job_tick(job, now_ms);
}

int close_job(void **)
{
    shoal_job_free(job);
    job = nullptr;
    for (fake_peer *peer = fixture.peers, *next; peer != nullptr; peer = next) {
        next = peer->next;
        for (size_t i = 0; i < peer->received_count; i++) {
            protobuf_c_message_free_unpacked(peer->received[i], nullptr);
        }
        free(peer);
    }
    free(fixture.status_field);
    memset(&fixture, 0, sizeof fixture);
    return 0;
}

static fake_peer *add_peer(void)
{
    fake_peer *peer = calloc(1, sizeof *peer);
    assert_non_null(peer);
    peer->next = fixture.peers;
    fixture.peers = peer;
    return peer;
}

static void confirm_starts(void)
{
    while (fixture.started_count < fixture.launch_count) {
        const task_launch *next = &fixture.launches[fixture.started_count++];
        Shoal__Started started = SHOAL__STARTED__INIT;
        started.slot = next->start->slot;
        started.pid = 100 + next->start->task_index;
        if (!next->agent->ended) {
            shoal_job_on_agent_message(job, now_ms, next->agent->agent_record,
                                       &SHOAL_FROM_AGENT(STARTED, started, &started));
        }
    }
}

static void send_heartbeat(fake_peer *sender)
{
    Shoal__Heartbeat empty = SHOAL__HEARTBEAT__INIT;
    if (sender->agent_record != nullptr) {
        shoal_job_on_agent_message(
            job, now_ms, sender->agent_record,
            &SHOAL_FROM_AGENT(HEARTBEAT, heartbeat,
                              &(Shoal__AgentHeartbeat)SHOAL__AGENT_HEARTBEAT__INIT));
    } else {
        Shoal__Heartbeat *heartbeat = sender->heartbeat != nullptr ? sender->heartbeat : &empty;
        shoal_job_on_member_message(job, now_ms, sender->member_record,
                                    &SHOAL_FROM_MEMBER(HEARTBEAT, heartbeat, heartbeat));
    }
}

void advance_time(uint64_t duration_ms)
{
    for (uint64_t end_ms = now_ms + duration_ms; now_ms < end_ms;) {
        now_ms = shoal_min(end_ms, now_ms + STEP_MS);
        for (fake_peer *peer = fixture.peers; peer != nullptr; peer = peer->next) {
            if (!peer->ended && !peer->heartbeats_paused && now_ms % 500 < STEP_MS) {
                send_heartbeat(peer);
            }
        }
        if (now_ms >= shoal_job_get_deadline_ms(job)) {
            shoal_job_tick(job, now_ms);
        }
        confirm_starts();
    }
}

fake_peer *connect_agent(const char *address, uint32_t slot_count, const char *role)
{
    uint32_t ports[PEER_SLOTS_MAX];
    for (uint32_t i = 0; i < PEER_SLOTS_MAX; i++) {
        ports[i] = 2000 + i;
    }
    Shoal__Offer message = SHOAL__OFFER__INIT;
    message.name = message.host_name = message.address = (char *)address;
    message.role = (char *)role;
    message.ports = ports;
    message.n_ports = slot_count;
    message.master_port = 1999;
    fake_peer *agent = add_peer();
    if (shoal_job_on_agent_offer(job, now_ms, &message, &(Shoal__Accept)SHOAL__ACCEPT__INIT, agent,
                                 true, &agent->agent_record, &agent->status) != SHOAL_OK) {
        agent->ended = true;
    }
    confirm_starts();
    return agent;
}

void send_withdraw(fake_peer *agent)
{
    Shoal__Withdraw message = SHOAL__WITHDRAW__INIT;
    message.reason = "is being preempted";
    shoal_job_on_agent_message(job, now_ms, agent->agent_record,
                               &SHOAL_FROM_AGENT(WITHDRAW, withdraw, &message));
}

fake_peer *run_job(const shoal_job_spec *spec, fake_peer **members)
{
    open_job(spec);
    uint32_t count = 0;
    for (uint32_t i = 0; i < spec->role_count; i++) {
        count += spec->roles[i].count + spec->roles[i].spare_count;
    }
    fake_peer *agent = connect_agent("10.0.0.1", count, "");
    for (uint32_t i = 0; members != nullptr && i < spec->roles[0].count; i++) {
        members[i] = join_worker(i);
    }
    return agent;
}

const task_launch *get_launch(const char *role, uint32_t index)
{
    const task_launch *launch = find_launch(role, index);
    assert_non_null(launch);
    return launch;
}

bool was_launched(const char *role, uint32_t index)
{
    return find_launch(role, index) != nullptr;
}

uint32_t get_worker_attempt(uint32_t worker)
{
    return get_launch("worker", worker)->start->attempt;
}

void exit_task(const char *role, uint32_t index, int status)
{
    const task_launch *launch = get_launch(role, index);
    char tail[32];
    Shoal__Exited exited = SHOAL__EXITED__INIT;
    exited.slot = launch->start->slot;
    exited.status = status > 0 ? (uint32_t)status : 0;
    exited.signal = status < 0 ? (uint32_t)-status : 0;
    exited.stderr_tail.data = (uint8_t *)tail;
    exited.stderr_tail.len = (size_t)snprintf(tail, sizeof tail, "from %s %u\xff", role, index);
    assert_false(launch->agent->ended);
    shoal_job_on_agent_message(job, now_ms, launch->agent->agent_record,
                               &SHOAL_FROM_AGENT(EXITED, exited, &exited));
    confirm_starts();
}

fake_peer *join_task(const char *role, uint32_t index, uint32_t attempt, const char *address,
                     bool is_remote)
{
    Shoal__PeerAddress peer_address = SHOAL__PEER_ADDRESS__INIT;
    peer_address.tcp_address = (char *)address;
    peer_address.host_name = "a";
    peer_address.pid = 100 + index;
    Shoal__Join message = SHOAL__JOIN__INIT;
    message.role = (char *)role;
    message.task_index = index;
    message.attempt = attempt;
    message.address = &peer_address;
    fake_peer *member = add_peer();
    if (shoal_job_on_member_join(job, now_ms, &message, member, is_remote, &member->member_record,
                                 &member->status) != SHOAL_OK) {
        member->ended = true;
    }
    return member;
}

fake_peer *join_worker(uint32_t worker)
{
    uint32_t attempt = was_launched("worker", worker) ? get_worker_attempt(worker) : 0;
    return join_task("worker", worker, attempt, "10.0.0.1:7", false);
}

void send_report(fake_peer *member, Shoal__Report message)
{
    assert_false(member->ended);
    shoal_job_on_member_message(job, now_ms, member->member_record,
                                &SHOAL_FROM_MEMBER(REPORT, report, &message));
}

void send_leave(fake_peer *member, uint64_t epoch, uint64_t finished, shoal_code code)
{
    Shoal__Leave message = SHOAL__LEAVE__INIT;
    message.report = &REPORT(FREEZE_REPLY, .epoch = epoch, .entered = finished,
                             .finished = finished, .result = {4, (uint8_t *)"left"});
    message.code = code;
    assert_false(member->ended);
    shoal_job_on_member_message(job, now_ms, member->member_record,
                                &SHOAL_FROM_MEMBER(LEAVE, leave, &message));
}

void send_coverage(fake_peer *member, uint64_t any_failure_epoch, uint64_t kill_epoch)
{
    Shoal__Coverage message = SHOAL__COVERAGE__INIT;
    message.any_failure_epoch = any_failure_epoch;
    message.kill_epoch = kill_epoch;
    shoal_job_on_member_message(job, now_ms, member->member_record,
                                &SHOAL_FROM_MEMBER(COVERAGE, coverage, &message));
}

void send_resumable(fake_peer *member, bool is_resumable)
{
    Shoal__Resumable message = SHOAL__RESUMABLE__INIT;
    message.is_resumable = is_resumable;
    shoal_job_on_member_message(job, now_ms, member->member_record,
                                &SHOAL_FROM_MEMBER(RESUMABLE, resumable, &message));
}

void disconnect_peer(fake_peer *peer)
{
    assert_false(peer->ended);
    if (peer->agent_record != nullptr) {
        shoal_job_on_agent_disconnect(job, now_ms, peer->agent_record);
    } else {
        shoal_job_on_member_disconnect(job, now_ms, peer->member_record);
    }
}

void kill_worker(fake_peer *member, uint32_t worker)
{
    disconnect_peer(member);
    exit_task("worker", worker, -SIGKILL);
}

const Shoal__ToMember *pop_message(fake_peer *member, Shoal__ToMember__MessageCase message_case)
{
    for (size_t i = 0; i < member->received_count; i++) {
        const Shoal__ToMember *message = (const Shoal__ToMember *)member->received[i];
        if (!member->consumed[i] && message->message_case == message_case) {
            member->consumed[i] = true;
            return message;
        }
    }
    return nullptr;
}

const Shoal__Cluster *get_last_cluster(const fake_peer *agent)
{
    for (size_t i = agent->received_count; i-- > 0;) {
        const Shoal__ToAgent *message = (const Shoal__ToAgent *)agent->received[i];
        if (message->message_case == SHOAL__TO_AGENT__MESSAGE_CLUSTER) {
            return message->cluster;
        }
    }
    return nullptr;
}

const Shoal__Admit *pop_admit(fake_peer *member)
{
    const Shoal__ToMember *message = pop_message(member, SHOAL__TO_MEMBER__MESSAGE_ADMIT);
    assert_non_null(message);
    return message->admit;
}

const Shoal__Decision *pop_decision(fake_peer *member)
{
    const Shoal__ToMember *message = pop_message(member, SHOAL__TO_MEMBER__MESSAGE_DECISION);
    assert_non_null(message);
    return message->decision;
}

const shoal_job_result *get_result(void)
{
    assert_non_null(shoal_job_get_result(job));
    return shoal_job_get_result(job);
}

const char *get_notices(void)
{
    return fixture.notices;
}

const char *get_status_field(const char *key)
{
    json_t *status = shoal_status_build_document(job, now_ms);
    free(fixture.status_field);
    fixture.status_field = json_dumps(json_object_get(status, key), JSON_COMPACT | JSON_ENCODE_ANY);
    json_decref(status);
    assert_non_null(fixture.status_field);
    return fixture.status_field;
}
