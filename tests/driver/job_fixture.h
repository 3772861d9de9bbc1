/* A test fixture: the job's state machine with fake agents, fake members and a simulated clock.
 * Only one job exists at a time. */
#ifndef SHOAL_TESTS_DRIVER_JOB_FIXTURE_H
#define SHOAL_TESTS_DRIVER_JOB_FIXTURE_H

#include <signal.h>

#include "check.h"
#include "driver/job/job.h"

constexpr uint32_t PEER_SLOTS_MAX = 8;
constexpr size_t PEER_MESSAGES_MAX = 64;

/* A fake agent or member, which records the messages that the driver sends it. */
typedef struct fake_peer {
    shoal_member_record *member_record;
    shoal_agent_record *agent_record;
    bool heartbeats_paused;
    Shoal__Heartbeat *heartbeat; /* Sent at each interval; null for an empty heartbeat. */
    bool ended;
    shoal_error status; /* The final status of its stream, or the error that rejected it. */
    ProtobufCMessage *received[PEER_MESSAGES_MAX];
    bool consumed[PEER_MESSAGES_MAX];
    size_t received_count;
    struct fake_peer *next;
} fake_peer;

/* The commands that an agent received for one attempt of a task. */
typedef struct task_launch {
    fake_peer *agent;
    const Shoal__Start *start;
    int signal; /* The signal of the last Stop, or 0. */
} task_launch;

extern shoal_job *job;
extern uint64_t now_ms;

shoal_job_spec make_fixed_spec(uint32_t count, uint32_t restarts);
shoal_job_spec make_elastic_spec(uint32_t min_count, uint32_t count, uint32_t restarts);
void add_role(shoal_job_spec *spec, const char *name, uint32_t count, bool serve);

void open_job(const shoal_job_spec *spec);
int close_job(void **state);
#define JOB_TEST(test) cmocka_unit_test_teardown(test, close_job)

/* Opens the job and returns its one agent, which has a slot for every task. Unless `members` is
 * null, joins the workers and stores them there. */
fake_peer *run_job(const shoal_job_spec *spec, fake_peer **members);

/* Advances the clock. Each connected peer sends heartbeats unless `heartbeats_paused`. */
void advance_time(uint64_t duration_ms);

/* `role` restricts the slots to one role; "" accepts any. */
fake_peer *connect_agent(const char *address, uint32_t slot_count, const char *role);
void send_withdraw(fake_peer *agent);

/* Returns the task's latest launch, and fails the test if there is none. */
const task_launch *get_launch(const char *role, uint32_t index);
bool was_launched(const char *role, uint32_t index);
uint32_t get_worker_attempt(uint32_t worker);

/* Sends the agent's Exited. A negative `status` is a terminating signal. */
void exit_task(const char *role, uint32_t index, int status);

fake_peer *join_task(const char *role, uint32_t index, uint32_t attempt, const char *address,
                     bool is_remote);
fake_peer *join_worker(uint32_t worker);
void send_report(fake_peer *member, Shoal__Report message);
void send_leave(fake_peer *member, uint64_t epoch, uint64_t finished, shoal_code code);
void send_coverage(fake_peer *member, uint64_t any_failure_epoch, uint64_t kill_epoch);
void send_resumable(fake_peer *member, bool is_resumable);
void disconnect_peer(fake_peer *peer);

/* Simulates SIGKILL: disconnects `member`, and then sends Exited. */
void kill_worker(fake_peer *member, uint32_t worker);

/* A Report with the given cause, followed by designated initializers for further fields. */
#define REPORT(CAUSE, ...)                                                           \
    (Shoal__Report)                                                                  \
    {                                                                                \
        PROTOBUF_C_MESSAGE_INIT(&shoal__report__descriptor),                         \
            .cause = SHOAL__REPORT__CAUSE__##CAUSE, .call = "allreduce", __VA_ARGS__ \
    }

/* Consumes and returns the oldest unconsumed message with `message_case`, or returns null. */
const Shoal__ToMember *pop_message(fake_peer *member, Shoal__ToMember__MessageCase message_case);
const Shoal__Cluster *get_last_cluster(const fake_peer *agent);

/* Each fails the test if there is no such message or result. */
const Shoal__Admit *pop_admit(fake_peer *member);
const Shoal__Decision *pop_decision(fake_peer *member);
const shoal_job_result *get_result(void);

/* Whether an unconsumed message of that case was sent to `member`. Consumes it. */
#define was_sent(member, CASE) (pop_message(member, SHOAL__TO_MEMBER__MESSAGE_##CASE) != nullptr)

/* Returns the texts of all events above SHOAL_LOG_DEBUG, one per line. */
const char *get_notices(void);

/* Returns the status field `key` as JSON, valid until the next call. */
const char *get_status_field(const char *key);

#endif
