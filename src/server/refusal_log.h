/* Logs why connections are refused. Clients retry indefinitely, so a message that was logged
 * recently is not repeated. */
#ifndef SHOAL_SERVER_REFUSAL_LOG_H
#define SHOAL_SERVER_REFUSAL_LOG_H

#include <stddef.h>

#include "base/macros.h"

constexpr size_t SHOAL_RECENT_REFUSALS_MAX = 16;
constexpr size_t SHOAL_REFUSAL_TEXT_BYTES = 768;

/* A zeroed log is empty. */
typedef struct shoal_refusal_log {
    char recent[SHOAL_RECENT_REFUSALS_MAX][SHOAL_REFUSAL_TEXT_BYTES];
    size_t count;
} shoal_refusal_log;

/* Logs the warning "refused a connection from ", followed by the formatted text. */
void shoal_refusal_log_write(shoal_refusal_log *log, const char *format, ...) SHOAL_PRINTF(2, 3);

#endif
