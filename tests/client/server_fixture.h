/* The fixture of the client tests: a server and a client connected to it. The server is the one at
 * SHOAL_TEST_TARGET if that is set, and otherwise a Shoal server in this process. */
#ifndef SHOAL_TESTS_CLIENT_SERVER_FIXTURE_H
#define SHOAL_TESTS_CLIENT_SERVER_FIXTURE_H

#include <shoal/shoal.h>

#include "base/macros.h"
#include "check.h"

extern shoal_server *server; /* nullptr if SHOAL_TEST_TARGET is set. */
extern const char *target;
extern shoal_client *client;
extern shoal_error error;

int setup_fixture(void **state);
int teardown_fixture(void **state);

#define OK(call) assert_ok(call, &error)

#define assert_fails(call, expected_code, substring) \
    do {                                             \
        assert_int_equal(call, expected_code);       \
        assert_contains(error.message, substring);   \
    } while (0)

/* Pointers to shoal_array literals. `elements` is a C array; the other arguments are dimensions. */
#define ARRAY(type, elements, ...)                                          \
    (&(const shoal_array){type, SHOAL_COUNT_OF(((int64_t[]){__VA_ARGS__})), \
                          (int64_t[]){__VA_ARGS__}, elements, sizeof(elements)})
#define ZEROS(type, ...)                                                    \
    (&(const shoal_array){type, SHOAL_COUNT_OF(((int64_t[]){__VA_ARGS__})), \
                          (int64_t[]){__VA_ARGS__}, nullptr, 0})
#define INT64(value) \
    (&(const shoal_array){SHOAL_INT64, 0, nullptr, &(int64_t){value}, sizeof(int64_t)})

shoal_remote_variable *open_variable(const char *name, const shoal_array *initial);
int64_t read_int64(shoal_remote_variable *variable);

/* Asserts that the dtype, shape and elements equal those of `expected`, and frees `array`. */
void assert_array_and_free(shoal_array *array, const shoal_array *expected);
void assert_variable_equal(shoal_remote_variable *variable, const shoal_array *expected);

#endif
