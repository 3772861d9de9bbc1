#include "fault_injector.h"

#include <signal.h>
#include <stdatomic.h>

#define BLOCK_SLOTS (1 << 14)
#define BLOCK_BYTES_MIN 8

static atomic_bool is_armed;
static atomic_int pending_signal;
static atomic_uint target_stage;
static atomic_uint stage_count;
static atomic_uint visit_counts[BLOCK_SLOTS]; /* Indexed by the block's address. */

static void raise_pending_signal(void)
{
    int signal = atomic_exchange(&pending_signal, 0);
    if (signal != 0) {
        raise(signal);
    }
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the compiler defines this name. */
void __sanitizer_cov_trace_pc(void);

void __sanitizer_cov_trace_pc(void)
{
    if (!is_armed) {
        return;
    }
    unsigned visit =
        ++visit_counts[(uintptr_t)__builtin_return_address(0) / BLOCK_BYTES_MIN % BLOCK_SLOTS];
    if ((visit & (visit - 1)) == 0 && stage_count++ == target_stage) {
        raise_pending_signal();
    }
}
/* NOLINTEND(bugprone-reserved-identifier) */

void fault_injector_arm(uint32_t stage, int signal)
{
    for (unsigned slot = 0; slot < BLOCK_SLOTS; slot++) {
        atomic_store_explicit(&visit_counts[slot], 0, memory_order_relaxed);
    }
    stage_count = 0;
    target_stage = stage;
    pending_signal = signal;
    is_armed = true;
}

uint32_t fault_injector_disarm(void)
{
    is_armed = false;
    raise_pending_signal();
    return stage_count;
}
