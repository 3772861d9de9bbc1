/* The functions and graphs that one client has registered. Thread-safe.
 *
 * A client registers every function on every task, and most never run there. A function is
 * therefore stored serialized, and is validated and compiled on its first call. */
#ifndef SHOAL_SERVER_EXECUTOR_FUNCTION_LIBRARY_H
#define SHOAL_SERVER_EXECUTOR_FUNCTION_LIBRARY_H

#include <pthread.h>
#include <stdatomic.h>

#include <shoal/error.h>

#include "proto/graph.pb-c.h"
#include "server/commit/commit.h"

typedef struct shoal_function {
    struct shoal_function_set *function_set; /* Owns it and the functions registered with it. */
    char *name;
    bool is_graph; /* Node inputs use GraphDef syntax. */
    size_t input_count;
    size_t output_count;
    char *output_names;  /* Space-separated. */
    uint8_t *definition; /* A serialized FunctionDef. */
    size_t definition_bytes;
    struct shoal_graph_plan *_Atomic plan; /* nullptr until it is compiled. */
} shoal_function;

typedef struct shoal_function_library {
    shoal_replicable *context;
    pthread_mutex_t mutex;
    struct shoal_function_set *function_sets;
} shoal_function_library;

void shoal_function_library_init(shoal_function_library *library, shoal_replicable *context);
void shoal_function_library_clear(shoal_function_library *library);

/* Registers `definition`, and `callees` (may be nullptr) as functions visible only to it. Both are
 * canonicalized in place. Registrations of an identical function are counted, and each needs a
 * removal; a different function with the same name is an error. */
[[nodiscard]] shoal_code shoal_function_library_add(shoal_function_library *library,
                                                    Shoal__Tf__FunctionDef *definition,
                                                    Shoal__Tf__FunctionDefLibrary *callees,
                                                    bool is_graph, shoal_error *error);

/* Undoes one registration of `name`. Calls in progress are unaffected. */
[[nodiscard]] shoal_code shoal_function_library_remove(shoal_function_library *library,
                                                       const char *name, shoal_error *error);

/* Returns a new reference to the function `name`, or nullptr. Searches the callees registered with
 * `caller`, which may be nullptr, before the library. */
shoal_function *shoal_function_library_find(shoal_function_library *library,
                                            const shoal_function *caller, const char *name);

/* `function` may be nullptr. */
void shoal_function_release(shoal_function *function);

/* See commit/context_changes.h. */
void shoal_function_library_copy(shoal_function_library *library);
[[nodiscard]] shoal_code shoal_function_library_apply(shoal_function_library *library,
                                                      const shoal_change *change,
                                                      shoal_error *error);

#endif
