/* The public driver, with real members on threads. */
#include <pthread.h>
#include <stdatomic.h>

#include <shoal/shoal.h>

#include "check.h"

typedef struct member {
    shoal_group_options options;
    pthread_t thread;
    pthread_barrier_t *opened; /* Or nullptr. */
    int32_t sum;
    atomic_bool is_closing;
    shoal_error error;
} member;

static void *run_member(void *argument)
{
    member *self = argument;
    shoal_group *group;
    if (shoal_group_open(&self->options, &group, &self->error) != SHOAL_OK) {
        return nullptr;
    }
    if (self->opened != nullptr) {
        pthread_barrier_wait(self->opened);
    }
    self->sum = 1 << self->options.task_index;
    shoal_allreduce(group, &self->sum, &self->sum, 1, SHOAL_INT32, SHOAL_SUM, nullptr,
                    &self->error);
    self->is_closing = true;
    shoal_group_close(group);
    return nullptr;
}

static shoal_group_options make_member_options(const shoal_driver *driver, uint32_t index)
{
    return (shoal_group_options){.driver = shoal_driver_address(driver),
                                 .secret = shoal_driver_secret(driver),
                                 .role = "worker",
                                 .task_index = index};
}

static shoal_driver *open_driver(uint32_t size)
{
    shoal_driver *driver;
    shoal_error error;
    assert_ok(shoal_driver_open(&(shoal_driver_options){.size = size}, &driver, &error), &error);
    return driver;
}

TEST(close_waits_until_all_members_have_left)
{
    shoal_driver *driver = open_driver(3);
    assert_contains(shoal_driver_address(driver), "127.0.0.1:");
    pthread_barrier_t opened;
    pthread_barrier_init(&opened, nullptr, 4);
    member members[3];
    for (uint32_t i = 0; i < 3; i++) {
        members[i] = (member){.options = make_member_options(driver, i), .opened = &opened};
        assert_int_equal(pthread_create(&members[i].thread, nullptr, run_member, &members[i]), 0);
    }
    pthread_barrier_wait(&opened);
    shoal_driver_close(driver);
    for (int i = 0; i < 3; i++) {
        assert_true(members[i].is_closing);
        pthread_join(members[i].thread, nullptr);
        assert_ok(members[i].error.code, &members[i].error);
        assert_int_equal(members[i].sum, 7);
    }
    pthread_barrier_destroy(&opened);
}

TEST(wrong_secret_is_rejected_without_affecting_the_job)
{
    shoal_driver *driver = open_driver(1);
    member unauthenticated = {.options = make_member_options(driver, 0)};
    unauthenticated.options.secret = "wrong secret";
    run_member(&unauthenticated);
    assert_int_equal(unauthenticated.error.code, SHOAL_UNAUTHENTICATED);

    member authenticated = {.options = make_member_options(driver, 0)};
    run_member(&authenticated);
    assert_ok(authenticated.error.code, &authenticated.error);
    shoal_error error;
    assert_ok(shoal_driver_wait(driver, nullptr, &error), &error);
    shoal_driver_close(driver);
}

static bool always_interrupt(void *)
{
    return true;
}

TEST(wait_can_be_interrupted_and_job_aborted)
{
    shoal_driver *driver = open_driver(1);
    shoal_group_options options = make_member_options(driver, 0);
    shoal_group *group;
    shoal_error error;
    assert_ok(shoal_group_open(&options, &group, &error), &error);
    assert_int_equal(
        shoal_driver_wait(driver, &(shoal_interrupt){always_interrupt, nullptr}, &error),
        SHOAL_CANCELLED);
    assert_ok(shoal_barrier(group, nullptr, &error), &error);

    shoal_driver_abort(driver);
    shoal_driver_close(driver);
    while (shoal_barrier(group, nullptr, &error) == SHOAL_OK) {
        sched_yield();
    }
    assert_int_equal(error.code, SHOAL_CANCELLED);
    shoal_group_close(group);
}

static void assert_open_fails(shoal_driver_options options, const char *reason)
{
    shoal_driver *driver;
    shoal_error error;
    assert_int_not_equal(shoal_driver_open(&options, &driver, &error), SHOAL_OK);
    assert_contains(error.message, reason);
}

TEST(invalid_options_are_rejected)
{
    assert_open_fails((shoal_driver_options){}, "size");
    assert_open_fails((shoal_driver_options){.size = 1, .min_size = 2}, "minimum");
    assert_open_fails((shoal_driver_options){.size = 1, .secret = " \n"}, "secret");
    assert_open_fails((shoal_driver_options){.size = 1, .directory = "/dev/null/x"}, "/dev/null/x");
    shoal_driver *driver = open_driver(1);
    assert_open_fails((shoal_driver_options){.size = 1, .listen = shoal_driver_address(driver)},
                      shoal_driver_address(driver));
    shoal_driver_close(driver);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(close_waits_until_all_members_have_left),
        cmocka_unit_test(wrong_secret_is_rejected_without_affecting_the_job),
        cmocka_unit_test(wait_can_be_interrupted_and_job_aborted),
        cmocka_unit_test(invalid_options_are_rejected),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
