/* The change types of a client context, whose parts are in several modules. Each part commits under
 * its own lock, and has `copy` and `apply` functions that the context calls. */
#ifndef SHOAL_SERVER_COMMIT_CONTEXT_CHANGES_H
#define SHOAL_SERVER_COMMIT_CONTEXT_CHANGES_H

#include <stdint.h>

typedef enum shoal_context_change : uint32_t {
    SHOAL_CHANGE_VIEW,
    SHOAL_CHANGE_HANDLE,
    SHOAL_CHANGE_FUNCTION,
    SHOAL_CHANGE_SEEDED_OP,
    SHOAL_CHANGE_OP_HISTORY,
} shoal_context_change;

#endif
