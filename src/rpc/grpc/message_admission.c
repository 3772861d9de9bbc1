#include "rpc/grpc/message_admission.h"

#include <stdatomic.h>

#include "base/clock.h"
#include "base/memory_limit.h"

/* A delivered request keeps its memory while it runs, which is assumed to take at most this long.
 */
constexpr uint64_t EXECUTION_MS = 500;

/* A request below this fraction of the limit is not worth a measurement of the memory. */
constexpr size_t DEFERRED_BYTES_DIVISOR = 64;

static atomic_size_t receiving_count;
static _Atomic uint64_t executing_until_ms;

void shoal_admission_begin_message(void)
{
    receiving_count++;
}

void shoal_admission_end_message(void)
{
    executing_until_ms = shoal_now_ms() + EXECUTION_MS;
    receiving_count--;
}

bool shoal_admission_expects_free_memory(void)
{
    return shoal_memory_get_limit() != SIZE_MAX &&
           (receiving_count > 0 || shoal_now_ms() < executing_until_ms);
}

bool shoal_admission_should_defer(size_t message_bytes)
{
    return message_bytes >= shoal_memory_get_limit() / DEFERRED_BYTES_DIVISOR &&
           receiving_count > 0 && shoal_memory_check_growth(2 * message_bytes, nullptr) != SHOAL_OK;
}
