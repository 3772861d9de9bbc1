/* "Did you mean ...?" suggestions for misspelled commands, options and values. */
#ifndef SHOAL_CLI_SUGGEST_H
#define SHOAL_CLI_SUGGEST_H

#include <stddef.h>

#include "base/error.h"

/* Set `input`, zero the other fields, and then add each valid word as a candidate. */
typedef struct shoal_suggestion {
    const char *input;
    const char *best; /* The closest candidate, or nullptr if none is close enough. */
    size_t distance;
} shoal_suggestion;

/* `candidate` must outlive `suggestion`. */
void shoal_suggestion_add_candidate(shoal_suggestion *suggestion, const char *candidate);

/* Sets `error` to "unknown KIND 'INPUT'", followed by the best candidate if there is one. */
void shoal_suggestion_format_error(const shoal_suggestion *suggestion, const char *kind,
                                   shoal_error *error);

[[nodiscard]] static inline shoal_code shoal_suggestion_fail(const shoal_suggestion *suggestion,
                                                             const char *kind, shoal_error *error)
{
    shoal_suggestion_format_error(suggestion, kind, error);
    return SHOAL_INVALID_ARGUMENT;
}

#endif
