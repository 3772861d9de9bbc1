/* A deterministic simulation of a whole job: one thread, simulated time, and every random choice
 * derived from one seed.
 *
 * The driver is the production state machine. Each member is a fiber that runs the production
 * collective runner, sync, recovery, network transport and schedules. Only I/O is replaced, at link
 * time: the driver client (member.c), the links (link_set.c), the agents (hosts.c), the streams
 * (streams.c) and the driver's storage (drivers.c). faults.c and driver_faults.c inject faults at
 * protocol steps, and program.c and invariants.c check the group's guarantees. */
#ifndef SHOAL_TESTS_SIMULATOR_H
#define SHOAL_TESTS_SIMULATOR_H

#include <ucontext.h>

#include "driver/job/job.h"
#include "driver/record/outbox.h"
#include "driver/record/record.h"
#include "group/control/driver_session.h"
#include "group/control/heartbeat.h"
#include "group/progress/sync.h"

constexpr uint64_t US_PER_MS = 1000;
constexpr uint64_t NEVER = UINT64_MAX;

constexpr uint64_t HEARTBEAT_TIMEOUT_MS = 2000;
constexpr uint64_t TIMEOUT_MS = 20'000;
constexpr uint64_t DRIVER_TIMEOUT_MS = 200'000;
constexpr uint32_t STEPS_MAX = 12;
constexpr uint32_t EPOCHS_MAX = 2048;

/* A deliberate protocol bug, which verifies that the invariants detect it. */
typedef enum injected_bug {
    BUG_NONE,
    BUG_NO_FREEZE,         /* A member sends its Report, but continues the call. */
    BUG_NO_ADOPT_RESULT,   /* A lagging member retries the call instead of adopting its result. */
    BUG_NO_ROLLBACK,       /* A retried call does not restore its input. */
    BUG_SEND_BEFORE_STORE, /* The driver sends messages whose cause is not yet stored. */
    BUG_NO_TERM_CHECK,     /* A driver that has a successor continues to act. */
} injected_bug;

typedef struct scenario {
    uint64_t seed;
    injected_bug bug;
    bool verbose;
    bool elastic;
    uint32_t min_size;
    uint32_t size;
    uint32_t spare_count;
    uint32_t slots_per_host;
    uint32_t restarts;
    uint32_t steps;
    uint32_t fault_count;
    bool outlives_driver;
    uint32_t driver_fault_count;
} scenario;

typedef struct process process;

typedef struct driver {
    uint64_t term;
    shoal_job *job;
    shoal_outbox outbox;
    shoal_driver_record_buffer record;
    uint64_t tick_us;
    bool is_dead;
    uint64_t stopped_until_us;
    uint64_t unreachable_until_us;
    struct driver *previous;
} driver;

/* A stream between a driver and an agent or a member. Each direction delivers in order. */
typedef struct stream {
    driver *driver;
    struct host *host;
    process *process;  /* nullptr for an agent's stream. */
    bool is_confirmed; /* The peer has received Accept or JoinAck. */
    bool is_closed;    /* The peer receives nothing more. */
    shoal_agent_record *agent_record;
    shoal_member_record *member_record;
    uint64_t to_driver_due_us;   /* Arrival time of the last message to the driver. */
    uint64_t from_driver_due_us; /* Arrival time of the last message from the driver. */
    struct stream *next;
} stream;

typedef struct host_slot {
    process *process; /* nullptr unless one is running. */
    uint32_t start_count;
    int exit_status; /* Of the last process, as in end_process. */
} host_slot;

typedef struct host {
    uint32_t number;
    stream *stream;
    uint64_t term; /* Of the last Accept. */
    host_slot *slots;
    uint64_t unreachable_until_us;
    bool is_down;
    struct host *next;
} host;

typedef struct packet {
    size_t size_bytes;
    uint8_t bytes[];
} packet;

typedef struct admit_payload {
    const Shoal__Admit *admit;
    uint32_t id;
} admit_payload;

/* The outcome of one step on one member. */
typedef struct step_outcome {
    bool is_set;
    uint32_t step;
    uint32_t member;
    uint64_t digest;
} step_outcome;

struct process {
    host *host;
    uint32_t slot;
    uint32_t task_index;
    uint32_t local_rank;
    uint32_t attempt;
    uint32_t pid;
    stream *stream; /* nullptr until it joins. */
    shoal_driver_session session;
    bool has_reconnected;
    bool is_dead;
    bool is_faulted; /* Affected by a fault, and so exempt from some guarantees. */
    uint64_t stopped_until_us;
    uint64_t straggle_us;
    bool fails_next_step;

    ucontext_t fiber;
    void *stack; /* nullptr once the fiber has returned. */
    bool is_wake_due;

    const Shoal__Admit *admit;
    uint32_t id;
    bool has_left;
    bool is_stream_ended;

    atomic_bool sync_requested;
    shoal_heartbeat heartbeat;
    uint8_t *peer_states;           /* A shoal_peer_state per member id. */
    const uint32_t *cached_members; /* The member list that `cached_worst_state` is for. */
    shoal_peer_state cached_worst_state;
    shoal_peer found_peer; /* Storage for the result of shoal_peer_table_find. */

    shoal_peer_table peer_table;
    shoal_control_state control;
    shoal_waiter waiter;
    shoal_collective_runner runner;
    shoal_sync_state sync;
    struct shoal_link_set *links; /* nullptr unless a network transport is open. */

    step_outcome *outcomes;   /* The confirmed outcomes of its group, indexed by step. */
    step_outcome unconfirmed; /* The outcome of its last step. */
    process *next;
};

typedef struct simulation {
    scenario scenario;
    uint64_t now_us;
    driver *driver; /* That of the highest term. */
    uint8_t *record;
    size_t record_bytes;
    uint64_t record_term;
    stream *streams;
    host *hosts;
    uint32_t host_count;
    process *processes;
    process **processes_by_pid;
    uint32_t process_count;
    process **members; /* Indexed by member id. */
    uint32_t member_capacity;
    shoal_proto_arena admits;

    uint32_t faults_remaining;
    uint64_t steps_to_fault;
    uint32_t faults_injected;
    uint64_t steps_to_driver_fault;
    uint32_t driver_faults_injected;
    bool may_end_group; /* An injected fault is one that may end an elastic group. */

    step_outcome (*outcome_tables)[STEPS_MAX]; /* One per start of the group. */
    uint32_t outcome_table_count;
    uint64_t (*decision_digests)[EPOCHS_MAX]; /* One row per start of the group; 0 if unset. */
    bool has_finished_member;
    bool has_succeeded;
    uint64_t calls_checked;
} simulation;

extern simulation sim;

/* ---- events.c ---- */

uint64_t hash_pair(uint64_t a, uint64_t b);
void seed_random(uint64_t seed);
uint64_t get_random_below(uint64_t limit);

/* Usually returns tens of microseconds, and occasionally milliseconds. */
uint64_t get_random_delay_us(void);

/* Like calloc, but ends the run on failure: allocation failures are not tested here. */
void *allocate_zeroed(size_t count, size_t size_bytes);

typedef void event_handler(void *target, void *payload);

/* Calls `handle` at time `at_us`. `payload` is nullptr or from malloc, and is freed afterwards. The
 * event is postponed while `owner`, which may be nullptr, is stopped. */
void schedule_event(uint64_t at_us, process *owner, event_handler *handle, void *target,
                    void *payload);

/* The same for an event of `owner`, which is postponed while that driver is frozen. */
void schedule_driver_event(uint64_t at_us, driver *owner, event_handler *handle, void *target,
                           void *payload);

/* Returns false if the event queue is empty. */
bool run_next_event(void);
void drop_events(void);

void fiber_start(process *self);
void fiber_suspend(process *self);
void fiber_wake(process *self);
void fiber_resume(process *self);

/* ---- drivers.c ---- */

/* Starts the driver of the next term, which takes over from the stored record if there is one. */
void start_driver(void);
void kill_driver(driver *self);
void free_drivers(void);
bool is_driver_running(const driver *self);

/* Stores the record and reschedules the timer. Call it after every call into the driver's job. */
void update_driver(driver *self);

/* The target is a stream, and the payload a packet, or nullptr for the stream's end. */
event_handler on_driver_receive;

/* ---- streams.c ---- */

packet *pack_message(const ProtobufCMessage *message);
void *unpack_message(const ProtobufCMessageDescriptor *type, const packet *packed,
                     shoal_proto_arena *arena);

/* `member` is nullptr for an agent's stream. close_stream accepts nullptr. */
stream *open_stream(driver *target, host *owner, process *member);
void send_on_stream(stream *sender, const ProtobufCMessage *message);
void close_stream(stream *connection);
void free_streams(void);

/* Makes the agents, and then their tasks, connect to `announced`. */
void announce_driver(driver *announced);

/* Makes the peers of `unreachable` replace their connections. */
void time_out_streams(const driver *unreachable);

/* Drops what some of the peers of `killed` have yet to receive. */
void lose_messages_in_flight(const driver *killed);

/* Calls one of the three handlers, whose payloads are a packet, an admit_payload and a
 * shoal_error, when the message arrives. */
void deliver_to_peer(stream *receiver, event_handler *handle, void *payload);
event_handler on_peer_message, on_peer_admitted, on_peer_dismissed;

/* ---- hosts.c ---- */

void run_job(void);
void add_host(void);
void fail_host(host *failed_host);
void connect_agent(host *agent, driver *target);
void agent_receive(host *agent, const Shoal__ToAgent *message);

/* A negative `status` is a signal number. */
void end_process(process *self, int status);

/* ---- member.c ---- */

void member_main(process *self);

/* Replaces the member's stream with one to its agent's driver, unless it has ended. */
void member_connect(process *self);
void member_receive(process *self, const Shoal__ToMember *message, shoal_proto_arena *arena);
void member_admit(process *self, const Shoal__Admit *admit, uint32_t id);
void member_halt(process *self, shoal_code code, const char *reason);

/* Simulates computation, and meanwhile processes events as the driver client's thread would. */
void member_compute(process *self, uint64_t duration_us);

/* ---- link_set.c ---- */

void partition_links(process *a, process *b);
void close_process_links(process *self);
void free_links(void);

/* ---- faults.c ---- */

void schedule_faults(void);

/* Counts one protocol step, and injects a fault if one is due. `peer` may be nullptr. */
void run_fault_point(process *self, process *peer);

/* ---- driver_faults.c ---- */

void schedule_driver_fault(void);

/* May move the next fault into the recovery that a member's fault has just caused. */
void hasten_driver_fault(void);

/* Counts one protocol step, and injects a fault of the current driver if one is due. */
void run_driver_fault_point(void);

/* ---- program.c ---- */

shoal_code run_program(process *self, shoal_error *error);

/* ---- invariants.c ---- */

/* Prints the seed and the violated invariant, and exits. */
[[noreturn]] void fail_invariant(const char *format, ...) SHOAL_PRINTF(1, 2);
void log_trace(const char *format, ...) SHOAL_PRINTF(1, 2);

/* Each checks what a member receives against what the others have. */
void check_admit(const Shoal__Admit *admit);
void check_decision(const process *self, const Shoal__Decision *decision);

/* Call it when the driver has no event in progress. */
void check_spares(void);
void record_outcome(process *self, uint32_t step, uint64_t digest);
void confirm_outcome(process *self);
void check_program_result(const process *self, shoal_code code, const shoal_error *error);
void check_job_result(const shoal_job_result *result);

#endif
