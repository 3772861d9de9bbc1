/* failover_simulated_job ADDRESS MEMBERS: plays the agents and members of a job in one process,
 * each with a real connection that reconnects as theirs do. The secret is SHOAL_SECRET.
 *
 * Whenever one driver has accepted all of them, it prints "term TERM NS" on the monotonic clock. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "control/reconnector.h"
#include "proto/agent.pb-c.h"
#include "rpc/oneof.h"

constexpr uint32_t SLOTS_PER_AGENT = 8;

typedef struct simulated_peer {
    shoal_reconnector *driver;
    uint32_t index; /* Of an agent, or of a member's task. */
    bool is_admitted;
    uint32_t start_counts[SLOTS_PER_AGENT];
} simulated_peer;

static struct {
    const char *address;
    uint32_t peer_count;
    simulated_peer *members;
    uint64_t term;
    uint32_t accepted_count; /* By the driver of `term`. */
} job;

static void on_end(void *, const shoal_error *status)
{
    exit(status->code != SHOAL_OK);
}

static void open_peer(simulated_peer *peer, const shoal_auth_protocol *protocol,
                      const shoal_auth_client_callbacks *callbacks)
{
    const shoal_reconnector_options options = {
        .stream = {.protocol = protocol,
                   .address = job.address,
                   .secret = shoal_secret_from_text(getenv("SHOAL_SECRET")),
                   .encryption = shoal_encryption_read_environment(),
                   .callbacks = callbacks,
                   .context = peer},
        .driver_timeout_ms = SHOAL_RECONNECT_FOREVER};
    if (shoal_reconnector_open(uv_default_loop(), &options, &peer->driver, nullptr) != SHOAL_OK) {
        exit(EXIT_FAILURE);
    }
}

static void count_acceptance(uint64_t term)
{
    job.accepted_count = term == job.term ? job.accepted_count + 1 : 1;
    job.term = term;
    if (job.accepted_count == job.peer_count) {
        printf("term %" PRIu64 " %" PRIu64 "\n", term, shoal_now_ns());
        fflush(stdout);
    }
}

static shoal_code send_join(void *context, ProtobufCBinaryData proof, shoal_error *)
{
    simulated_peer *member = context;
    Shoal__PeerAddress address = SHOAL__PEER_ADDRESS__INIT;
    address.tcp_address = "10.0.0.1:40000";
    address.unix_socket = "shoal-0123456789abcdef";
    address.host_name = "host";
    Shoal__Join join = SHOAL__JOIN__INIT;
    join.proof = proof;
    join.role = "worker";
    join.task_index = member->index;
    join.address = &address;
    join.instance_id = member->index + 1;
    join.admitted = member->is_admitted;
    shoal_auth_client_send(shoal_reconnector_get_stream(member->driver),
                           &SHOAL_FROM_MEMBER(JOIN, join, &join).base);
    return SHOAL_OK;
}

static shoal_code on_member_message(void *context, shoal_message *received, shoal_error *)
{
    simulated_peer *member = context;
    const Shoal__ToMember *message = received->proto;
    if (message->message_case == SHOAL__TO_MEMBER__MESSAGE_ADMIT) {
        member->is_admitted = true;
        count_acceptance(shoal_reconnector_get_term(member->driver));
    } else if (message->message_case == SHOAL__TO_MEMBER__MESSAGE_JOIN_ACK &&
               shoal_reconnector_confirm(member->driver, message->join_ack->term) &&
               member->is_admitted) {
        count_acceptance(message->join_ack->term);
    }
    return SHOAL_OK;
}

static shoal_code send_offer(void *context, ProtobufCBinaryData proof, shoal_error *)
{
    simulated_peer *agent = context;
    Shoal__Offer offer = SHOAL__OFFER__INIT;
    offer.proof = proof;
    offer.host_name = "host";
    offer.address = "127.0.0.1";
    offer.ports = (uint32_t[SLOTS_PER_AGENT]){1, 2, 3, 4, 5, 6, 7, 8};
    offer.start_counts = agent->start_counts;
    offer.n_ports = offer.n_start_counts = SLOTS_PER_AGENT;
    offer.master_port = 9;
    offer.instance_id = agent->index + 1;
    shoal_auth_client_send(shoal_reconnector_get_stream(agent->driver),
                           &SHOAL_FROM_AGENT(OFFER, offer, &offer).base);
    return SHOAL_OK;
}

static shoal_code on_agent_message(void *context, shoal_message *received, shoal_error *)
{
    static const shoal_auth_client_callbacks callbacks = {send_join, on_member_message, on_end};
    simulated_peer *agent = context;
    const Shoal__ToAgent *message = received->proto;
    if (message->message_case == SHOAL__TO_AGENT__MESSAGE_START) {
        simulated_peer *member = &job.members[message->start->task_index];
        member->index = message->start->task_index;
        agent->start_counts[message->start->slot]++;
        open_peer(member, &shoal_member_protocol, &callbacks);
    } else if (message->message_case == SHOAL__TO_AGENT__MESSAGE_ACCEPT &&
               shoal_reconnector_confirm(agent->driver, message->accept->term)) {
        count_acceptance(message->accept->term);
    }
    return SHOAL_OK;
}

int main(int, char **argv)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});

    static const shoal_auth_client_callbacks callbacks = {send_offer, on_agent_message, on_end};
    uint32_t member_count = (uint32_t)strtoul(argv[2], nullptr, 10);
    uint32_t agent_count = (uint32_t)shoal_divide_up(member_count, SLOTS_PER_AGENT);
    job.address = argv[1];
    job.peer_count = member_count + agent_count;
    job.members = calloc(job.peer_count, sizeof *job.members);
    if (job.members == nullptr) {
        return EXIT_FAILURE;
    }
    for (uint32_t i = 0; i < agent_count; i++) {
        simulated_peer *agent = &job.members[member_count + i];
        agent->index = i;
        open_peer(agent, &shoal_agent_protocol, &callbacks);
    }
    return uv_run(uv_default_loop(), UV_RUN_DEFAULT);
}
