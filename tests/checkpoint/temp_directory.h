/* A cmocka fixture that runs a test in a new temporary directory. */
#ifndef SHOAL_TESTS_CHECKPOINT_TEMP_DIRECTORY_H
#define SHOAL_TESTS_CHECKPOINT_TEMP_DIRECTORY_H

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "check.h"

#define temp_directory_test(test) \
    cmocka_unit_test_setup_teardown(test, enter_temp_directory, remove_temp_directory)

/* Sets `*state` to the directory's path. */
static int enter_temp_directory(void **state)
{
    char name[] = "/tmp/shoal-test-XXXXXX";
    *state = mkdtemp(name) != nullptr ? realpath(name, nullptr) : nullptr;
    return *state != nullptr ? chdir(*state) : -1;
}

static int remove_entry(const char *name, const struct stat *, int, struct FTW *)
{
    return remove(name);
}

static int remove_temp_directory(void **state)
{
    int result = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

#endif
