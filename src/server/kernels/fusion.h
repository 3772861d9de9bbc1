/* Fuses a tree of element-wise ops into one kernel. Keras expresses an optimizer step as about a
 * dozen such ops, each of which would otherwise make its own pass over memory. The results are
 * bit-identical to those of the separate ops. */
#ifndef SHOAL_SERVER_KERNELS_FUSION_H
#define SHOAL_SERVER_KERNELS_FUSION_H

#include "server/kernels/kernel.h"

constexpr size_t SHOAL_FUSION_STEPS_MAX = 12;

/* Operands refer to values by number: the inputs are 0 to `input_count` - 1, and the result of step
 * i is SHOAL_FUSION_FIRST_RESULT + i. */
constexpr size_t SHOAL_FUSION_FIRST_RESULT = SHOAL_FUSION_STEPS_MAX + 1;

typedef struct shoal_fusion_step {
    shoal_kernel *kernel;
    size_t operands[2]; /* The value number of each input of `kernel`. */
} shoal_fusion_step;

/* Each value is used once, by a later step. The last step may be an update of a variable. */
typedef struct shoal_fusion {
    shoal_fusion_step steps[SHOAL_FUSION_STEPS_MAX];
    size_t step_count;
    size_t input_count;
} shoal_fusion;

/* Whether `producer` and `consumer` can be steps of one fusion, given that `consumer` is the only
 * user of the output of `producer`. */
bool shoal_can_fuse(const shoal_kernel *producer, const shoal_kernel *consumer);

/* Creates a kernel that runs `fusion`. Takes ownership of the steps' kernels, even on failure. */
[[nodiscard]] shoal_code shoal_fusion_kernel_new(const shoal_fusion *fusion, shoal_kernel **out,
                                                 shoal_error *error);

#endif
