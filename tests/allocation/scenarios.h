/* Short programs that use the public API. Each stops at its first error and frees what it
 * created. */
#ifndef SHOAL_TESTS_ALLOCATION_SCENARIOS_H
#define SHOAL_TESTS_ALLOCATION_SCENARIOS_H

typedef struct scenario_definition {
    const char *name;
    bool (*run)(void); /* Returns whether every call succeeded. */
} scenario_definition;

/* Terminated by a null `name`. The "driver" scenario writes to the working directory. */
extern const scenario_definition scenarios[];

/* Aborts the process unless `condition` is true. */
#define EXPECT(condition) ((condition) ? (void)0 : abort_test(__FILE__, __LINE__, #condition))
[[noreturn]] void abort_test(const char *file, int line, const char *condition);

#endif
