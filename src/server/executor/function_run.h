/* One run of a compiled function. */
#ifndef SHOAL_SERVER_EXECUTOR_FUNCTION_RUN_H
#define SHOAL_SERVER_EXECUTOR_FUNCTION_RUN_H

#include "server/executor/plan.h"
#include "server/executor/request_context.h"

typedef struct shoal_function_run_options {
    shoal_request_context *request_context;
    const shoal_function *function; /* Must be compiled, and must outlive the run. */
    unsigned call_depth;
    shoal_tensor **inputs; /* The run takes ownership unless `borrows_inputs`. */
    bool borrows_inputs;
    shoal_tensor **outputs; /* All set unless the request fails. May equal `inputs`. */
    void (*on_done)(void *context);
    void *context;
} shoal_function_run_options;

/* Returns true if the run completed synchronously; otherwise `on_done` runs later on the loop. */
bool shoal_function_run_start(const shoal_function_run_options *options);

#endif
