/* Members as threads of one process with an embedded driver, so that the sanitizers cover both. */
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <shoal/driver.h>

#include "base/limits.h"
#include "check.h"
#include "collective_case.h"
#include "group/p2p/p2p_peer.h"

#define MEMBERS_MAX 4

/* cmocka's assertions work only on the main thread. */
#define EXPECT(condition) ((condition) ? (void)0 : fail_test(__LINE__, #condition))

[[noreturn]] static void fail_test(int line, const char *message)
{
    fprintf(stderr, "%s:%d: %s\n", __FILE__, line, message);
    abort();
}

typedef struct member {
    shoal_group_options options;
    shoal_group *group;
    uint32_t task;
    uint32_t seed;
    void (*body)(struct member *self);
    pthread_t thread;
    bool triggers_on_wait; /* The interrupt check posts `abort_trigger`. */
    sem_t abort_trigger;
} member;

/* The interrupt check. The library calls it only from a call that is blocked. */
static bool on_wait(void *context)
{
    member *self = context;
    if (self->triggers_on_wait) {
        sem_post(&self->abort_trigger);
    }
    return false;
}

static void *run_member(void *argument)
{
    member *self = argument;
    self->options.interrupt = (shoal_interrupt){on_wait, self};
    sem_init(&self->abort_trigger, 0, 0);
    shoal_error error;
    if (shoal_group_open(&self->options, &self->group, &error) != SHOAL_OK) {
        fail_test(__LINE__, error.message);
    }
    self->body(self);
    shoal_group_close(self->group);
    return nullptr;
}

/* Runs `body` on each member, three times: over shared memory, over TCP, and with only task 1 on
 * TCP. */
static void run_members(shoal_driver_options job, void (*body)(member *self))
{
    static const unsigned tcp_tasks[] = {0, ~0U, 1U << 1};
    for (size_t layout = 0; layout < SHOAL_COUNT_OF(tcp_tasks); layout++) {
        shoal_error error;
        shoal_driver *driver = nullptr;
        assert_ok(shoal_driver_open(&job, &driver, &error), &error);
        member members[MEMBERS_MAX];
        for (uint32_t task = 0; task < job.size; task++) {
            members[task] = (member){
                .options = {.driver = shoal_driver_address(driver),
                            .secret = shoal_driver_secret(driver),
                            .role = "worker",
                            .task_index = task,
                            .transport = tcp_tasks[layout] >> task & 1 ? "tcp" : "auto"},
                .task = task,
                .body = body,
            };
            assert_int_equal(
                pthread_create(&members[task].thread, nullptr, run_member, &members[task]), 0);
        }
        for (uint32_t task = 0; task < job.size; task++) {
            pthread_join(members[task].thread, nullptr);
        }
        shoal_driver_close(driver);
    }
}

static collective_case *prepare_case(member *self, const shoal_group *group, case_spec spec)
{
    spec.dtype = spec.dtype != 0 ? spec.dtype : SHOAL_FLOAT32;
    spec.seed = spec.seed != 0 ? spec.seed : ++self->seed;
    return collective_case_new(&spec, group);
}

static void finish_case(collective_case *test_case, shoal_code code, shoal_code expected,
                        const shoal_outcome *outcome, const shoal_error *error)
{
    if (code != expected) {
        fail_test(__LINE__, code == SHOAL_OK ? "the call succeeded" : error->message);
    }
    const char *violation = collective_case_check(test_case, code, outcome);
    if (violation != nullptr) {
        fail_test(__LINE__, violation);
    }
    collective_case_free(test_case);
}

static shoal_outcome expect_call(member *self, shoal_group *group, case_spec spec,
                                 shoal_code expected)
{
    collective_case *test_case = prepare_case(self, group, spec);
    shoal_outcome outcome = {};
    shoal_error error;
    finish_case(test_case, collective_case_run(test_case, group, &outcome, &error), expected,
                &outcome, &error);
    return outcome;
}

static shoal_outcome expect_success(member *self, case_spec spec)
{
    return expect_call(self, self->group, spec, SHOAL_OK);
}

static const size_t counts[] = {0, 3, 1001, 140001};

static void run_every_collective(member *self)
{
    for (shoal_call_kind kind = SHOAL_BARRIER; kind <= SHOAL_ALLTOALL; kind++) {
        for (uint32_t i = 0; i < 2 * SHOAL_COUNT_OF(counts); i++) {
            bool custom = kind == SHOAL_ALLREDUCE && i % 3 == 2;
            expect_success(self, (case_spec){.kind = kind,
                                             .dtype = i % 3 == 1 ? SHOAL_BFLOAT16 : SHOAL_FLOAT32,
                                             .op = custom ? SHOAL_CUSTOM : SHOAL_AVG,
                                             .count = counts[i / 2],
                                             .root = i % shoal_group_size(self->group),
                                             .misalignment = i % 3,
                                             .in_place = i % 2,
                                             .unequal = kind >= SHOAL_ALLGATHER && i % 4 == 2});
        }
    }
}

TEST(every_collective_is_correct)
{
    run_members((shoal_driver_options){.size = 2}, run_every_collective);
    run_members((shoal_driver_options){.size = 3, .min_size = 3}, run_every_collective);
}

TEST(a_program_without_a_driver_is_a_group_of_one)
{
    member standalone = {.body = run_every_collective};
    run_member(&standalone);
}

/* Queues collectives and a ring of messages at once, and waits for them in reverse order. */
static void queue_many_calls(member *self)
{
    enum {
        CALL_COUNT = 3 * SHOAL_COUNT_OF(counts)
    };
    uint32_t size = shoal_group_size(self->group);
    const shoal_call_kind kinds[] = {SHOAL_ALLREDUCE, SHOAL_SEND, SHOAL_RECEIVE};
    const uint32_t peers[] = {0, (self->task + 1) % size, (self->task + size - 1) % size};
    collective_case *cases[CALL_COUNT];
    shoal_request *requests[CALL_COUNT];
    for (uint32_t i = 0; i < CALL_COUNT; i++) {
        case_spec spec = {
            .kind = kinds[i % 3], .count = counts[i / 3], .root = peers[i % 3], .seed = 1 + i / 3};
        cases[i] = prepare_case(self, self->group, spec);
        EXPECT(shoal_group_start(self->group, &cases[i]->call, &requests[i], nullptr) == SHOAL_OK);
    }
    expect_success(self, (case_spec){.kind = SHOAL_BARRIER});
    EXPECT(shoal_request_test(requests[0]));
    for (uint32_t i = CALL_COUNT; i-- > 0;) {
        shoal_outcome outcome = {};
        shoal_error error;
        shoal_code code = shoal_request_wait(requests[i], &outcome, &error);
        finish_case(cases[i], code, SHOAL_OK, &outcome, &error);
    }
}

TEST(queued_calls_finish)
{
    run_members((shoal_driver_options){.size = 3}, queue_many_calls);
}

static void *use_group(void *argument)
{
    run_every_collective(argument);
    return nullptr;
}

static void use_subgroup_beside_group(member *self)
{
    member inner = {};
    const uint32_t ranks[] = {self->task | 1, self->task & ~1U};
    EXPECT(shoal_group_subgroup(self->group, ranks, 2, &inner.group, nullptr) == SHOAL_OK);
    EXPECT(pthread_create(&inner.thread, nullptr, use_group, &inner) == 0);
    queue_many_calls(self);
    pthread_join(inner.thread, nullptr);

    /* Half of the members close the subgroup after its parent. */
    if (self->task % 2 == 0) {
        shoal_group_close(self->group);
        self->group = nullptr;
        EXPECT(shoal_barrier(inner.group, nullptr, nullptr) != SHOAL_OK);
    }
    shoal_group_close(inner.group);
}

TEST(a_subgroup_works_on_another_thread)
{
    run_members((shoal_driver_options){.size = 4}, use_subgroup_beside_group);
}

static void *abort_when_triggered(void *argument)
{
    member *self = argument;
    EXPECT(sem_wait(&self->abort_trigger) == 0);
    shoal_group_abort(self->group);
    return nullptr;
}

static void rejoin(member *self, const case_spec *sync)
{
    shoal_group_close(self->group);
    self->options.attempt++;
    EXPECT(shoal_group_open(&self->options, &self->group, nullptr) == SHOAL_OK);
    case_spec joining_sync = *sync;
    joining_sync.lacks_state = true;
    EXPECT(expect_success(self, joining_sync).joined_count == 1);
}

/* Task 0 is aborted during a sequence of calls, and joins again as a new member. */
static void abort_and_rejoin(member *self)
{
    const case_spec sync = {.kind = SHOAL_SYNC, .count = 50000, .seed = 1};
    const case_spec step = {.kind = SHOAL_ALLREDUCE, .count = 140001, .in_place = true, .seed = 2};
    expect_success(self, sync);
    if (self->task == 0) {
        pthread_t aborter;
        EXPECT(pthread_create(&aborter, nullptr, abort_when_triggered, self) == 0);
        shoal_code code = SHOAL_OK;
        while (code == SHOAL_OK) {
            collective_case *test_case = prepare_case(self, self->group, step);
            code = shoal_group_run(self->group, &test_case->call, nullptr, nullptr);
            collective_case_free(test_case);
            sem_post(&self->abort_trigger);
        }
        EXPECT(code == SHOAL_CANCELLED);
        pthread_join(aborter, nullptr);
        rejoin(self, &sync);
    } else {
        do {
            expect_success(self, step);
        } while (expect_success(self, sync).joined_count == 0);
    }
    shoal_outcome outcome = expect_success(self, step);
    EXPECT(outcome.size == 3 && outcome.members[0] == 1 && outcome.members[2] == 3);
}

TEST(an_aborted_member_can_rejoin)
{
    run_members((shoal_driver_options){.size = 3, .min_size = 2}, abort_and_rejoin);
}

static bool interrupt_on_third_check(void *check_count)
{
    return ++*(int *)check_count >= 3;
}

/* Task 0 is aborted while it is blocked in a receive that has no matching send. */
static void abort_blocked_receive(member *self)
{
    if (self->task == 0) {
        pthread_t aborter;
        self->triggers_on_wait = true;
        EXPECT(pthread_create(&aborter, nullptr, abort_when_triggered, self) == 0);
        expect_call(self, self->group, (case_spec){.kind = SHOAL_RECEIVE, .root = 1},
                    SHOAL_CANCELLED);
        pthread_join(aborter, nullptr);
    }
    expect_call(self, self->group, (case_spec){.kind = SHOAL_BARRIER},
                self->task == 0 ? SHOAL_CANCELLED : SHOAL_UNAVAILABLE);
}

TEST(abort_ends_a_wait_and_a_fixed_job)
{
    run_members((shoal_driver_options){.size = 3}, abort_blocked_receive);
}

TEST(an_interrupt_cancels_open)
{
    shoal_error error;
    shoal_driver *driver = nullptr;
    assert_ok(shoal_driver_open(&(shoal_driver_options){.size = 2}, &driver, &error), &error);
    int check_count = 0;
    shoal_group_options options = {.driver = shoal_driver_address(driver),
                                   .secret = shoal_driver_secret(driver),
                                   .role = "worker",
                                   .interrupt = {interrupt_on_third_check, &check_count}};
    shoal_group *group = nullptr;
    assert_int_equal(shoal_group_open(&options, &group, &error), SHOAL_CANCELLED);
    assert_null(group);
    shoal_driver_close(driver);
}

static void close_with_calls_pending(member *self)
{
    if (self->task != 0) {
        expect_call(self, self->group, (case_spec){.kind = SHOAL_RECEIVE}, SHOAL_UNAVAILABLE);
        return;
    }
    collective_case *pending =
        prepare_case(self, self->group, (case_spec){SHOAL_ALLREDUCE, .count = 140001});
    shoal_request *request = nullptr;
    for (int i = 0; i < 3; i++) {
        EXPECT(shoal_group_start(self->group, &pending->call, &request, nullptr) == SHOAL_OK);
    }
    shoal_group_close(self->group);
    self->group = nullptr;
    collective_case_free(pending);
}

TEST(closing_frees_calls_that_were_never_waited_for)
{
    run_members((shoal_driver_options){.size = 3}, close_with_calls_pending);
}

static void pass_invalid_arguments(member *self)
{
    float data[4] = {};
    const shoal_group_call valid = {SHOAL_ALLREDUCE, SHOAL_FLOAT32, .in = data, .out = data,
                                    .count = 4};
    shoal_group_call invalid[] = {valid, valid, valid, valid, valid, valid, valid, valid};
    invalid[0].in = nullptr;
    invalid[1].out = nullptr;
    invalid[2].kind = 99;
    invalid[3].count = SIZE_MAX / 2;
    invalid[4].dtype = SHOAL_STRING;
    invalid[5].dtype = 99;
    invalid[6].op = 99;
    invalid[7].op = SHOAL_CUSTOM;
    for (size_t i = 0; i < SHOAL_COUNT_OF(invalid); i++) {
        shoal_error error = {};
        EXPECT(shoal_group_run(self->group, &invalid[i], nullptr, &error) ==
               SHOAL_INVALID_ARGUMENT);
        EXPECT(error.message[0] != '\0');
    }
    EXPECT(shoal_send(self->group, data, sizeof data, 2, 0, nullptr) == SHOAL_INVALID_ARGUMENT);
    EXPECT(shoal_sync(self->group, nullptr, 1, nullptr, nullptr) == SHOAL_INVALID_ARGUMENT);

    const uint32_t lists[][2] = {{0, 0}, {self->task, 2}, {1 - self->task, 1 - self->task}};
    for (size_t i = 0; i < SHOAL_COUNT_OF(lists); i++) {
        shoal_group *subgroup = nullptr;
        EXPECT(shoal_group_subgroup(self->group, lists[i], i < 2 ? 2 : 1, &subgroup, nullptr) ==
               SHOAL_INVALID_ARGUMENT);
    }
    EXPECT(shoal_group_run(self->group, &valid, nullptr, nullptr) == SHOAL_OK);
}

TEST(invalid_arguments_leave_the_group_usable)
{
    run_members((shoal_driver_options){.size = 2}, pass_invalid_arguments);
}

static void keep_first(void *, const void *, size_t, void *)
{
}

static void exceed_limits(member *self)
{
    /* Few of its pages are ever touched. */
    size_t size_bytes = SHOAL_UNEXPECTED_BYTES_MAX + 1;
    void *zeros = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    EXPECT(zeros != MAP_FAILED);
    EXPECT(shoal_sync(self->group, zeros, SHOAL_STATES_MAX + 1, nullptr, nullptr) ==
           SHOAL_INVALID_ARGUMENT);

    shoal_reducer reducer = {keep_first, nullptr, SHOAL_RECORD_BYTES_MAX};
    shoal_group_call call = {SHOAL_ALLREDUCE, SHOAL_UINT8, SHOAL_CUSTOM,       .in = zeros,
                             .out = zeros,    .count = 99, .reducer = &reducer};
    EXPECT(shoal_group_run(self->group, &call, nullptr, nullptr) == SHOAL_OK);
    reducer.record_bytes++;
    EXPECT(shoal_group_run(self->group, &call, nullptr, nullptr) == SHOAL_INVALID_ARGUMENT);

    if (self->task == 0) {
        EXPECT(shoal_send(self->group, zeros, size_bytes, 1, 7, nullptr) == SHOAL_UNAVAILABLE);
    } else {
        EXPECT(shoal_receive(self->group, zeros, 1, 0, 8, nullptr, nullptr) ==
               SHOAL_RESOURCE_EXHAUSTED);
    }
    munmap(zeros, size_bytes);
}

TEST(calls_past_a_limit_are_rejected)
{
    run_members((shoal_driver_options){.size = 2}, exceed_limits);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_collective_is_correct),
        cmocka_unit_test(a_program_without_a_driver_is_a_group_of_one),
        cmocka_unit_test(queued_calls_finish),
        cmocka_unit_test(a_subgroup_works_on_another_thread),
        cmocka_unit_test(an_aborted_member_can_rejoin),
        cmocka_unit_test(abort_ends_a_wait_and_a_fixed_job),
        cmocka_unit_test(an_interrupt_cancels_open),
        cmocka_unit_test(closing_frees_calls_that_were_never_waited_for),
        cmocka_unit_test(invalid_arguments_leave_the_group_usable),
        cmocka_unit_test(calls_past_a_limit_are_rejected),
    };
    cmocka_set_test_filter(argc > 1 ? argv[1] : "*");
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
