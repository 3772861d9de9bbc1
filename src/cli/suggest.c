#include "cli/suggest.h"

#include <ctype.h>
#include <stdint.h>
#include <string.h>

constexpr size_t WORD_BYTES_MAX = 64;
constexpr size_t PREFIX_BYTES_MIN = 3;

/* Returns the optimal string alignment distance: the number of insertions, deletions, substitutions
 * and adjacent transpositions that turn `a` into `b`. */
static size_t compute_edit_distance(const char *a, const char *b)
{
    size_t a_length = strnlen(a, WORD_BYTES_MAX);
    size_t b_length = strnlen(b, WORD_BYTES_MAX);
    uint8_t edits[WORD_BYTES_MAX + 1][WORD_BYTES_MAX + 1] = {};
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            size_t minimum = i + j;
            if (i > 0 && j > 0) {
                bool differ = tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]);
                minimum = shoal_min(edits[i - 1][j - 1] + differ,
                                    shoal_min(edits[i - 1][j], edits[i][j - 1]) + 1);
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
                minimum = shoal_min(minimum, edits[i - 2][j - 2] + 1U);
            }
            edits[i][j] = (uint8_t)minimum;
        }
    }
    return edits[a_length][b_length];
}

/* Returns whether `input` is the mpirun, torchrun, Slurm or Docker equivalent of `word`. */
static bool is_equivalent(const char *input, const char *word)
{
    static const char *const equivalents[][2] = {
        {"-np", "-n"},
        {"--nproc-per-node", "-n"},
        {"--nproc_per_node", "-n"},
        {"--ntasks", "-n"},
        {"--max-restarts", "--restarts"},
        {"--max_restarts", "--restarts"},
        {"--partition", "--queue"},
        {"--job-name", "--name"},
        {"--cpus-per-task", "--cpus"},
        {"--gpus-per-task", "--gpus"},
        {"-x", "--env"},
        {"-e", "--env"},
        {"-d", "--detach"},
        {"ls", "list"},
        {"ps", "list"},
        {"kill", "stop"},
        {"cancel", "stop"},
        {"submit", "run"},
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(equivalents); i++) {
        if (strcmp(input, equivalents[i][0]) == 0) {
            return strcmp(word, equivalents[i][1]) == 0;
        }
    }
    return false;
}

void shoal_suggestion_add_candidate(shoal_suggestion *suggestion, const char *candidate)
{
    const char *input = suggestion->input + strspn(suggestion->input, "-");
    const char *bare = candidate + strspn(candidate, "-");
    size_t length = strlen(input);
    size_t distance =
        is_equivalent(suggestion->input, candidate) ? 0 : compute_edit_distance(input, bare);
    bool is_similar = distance <= (length + 1) / 3 && distance < strlen(bare);
    bool is_prefix = length >= PREFIX_BYTES_MIN && strncmp(input, bare, length) == 0;
    if ((is_similar || is_prefix) &&
        (suggestion->best == nullptr || distance < suggestion->distance)) {
        suggestion->best = candidate;
        suggestion->distance = distance;
    }
}

void shoal_suggestion_format_error(const shoal_suggestion *suggestion, const char *kind,
                                   shoal_error *error)
{
    if (suggestion->best == nullptr) {
        shoal_error_set(error, SHOAL_INVALID_ARGUMENT, "unknown %s '%s'", kind, suggestion->input);
    } else {
        shoal_error_set(error, SHOAL_INVALID_ARGUMENT, "unknown %s '%s'; did you mean '%s'?", kind,
                        suggestion->input, suggestion->best);
    }
}
