/* The random number generator, the event queue (a binary heap ordered by simulated time), and
 * fibers. */
#include <stdlib.h>

#include "base/array.h"
#include "simulator/simulator.h"

constexpr size_t STACK_BYTES = 128 * SHOAL_KIB;

typedef struct event {
    uint64_t at_us;
    uint64_t sequence;
    const uint64_t *stopped_until_us; /* Of its owner, or nullptr. */
    event_handler *handle;
    void *target;
    void *payload;
} event;

static struct {
    event *heap;
    size_t count;
    size_t capacity;
    uint64_t sequence;
} queue;

static uint64_t random_state;
static ucontext_t scheduler;
static process *running;

uint64_t hash_pair(uint64_t a, uint64_t b)
{
    uint64_t value = (a ^ (a >> 31)) * 0xBF58476D1CE4E5B9 + b + 0x9E3779B97F4A7C15;
    value = (value ^ (value >> 29)) * 0x94D049BB133111EB;
    return value ^ (value >> 32);
}

void seed_random(uint64_t seed)
{
    random_state = hash_pair(seed, 0);
}

uint64_t get_random_below(uint64_t limit)
{
    return hash_pair(random_state++, 1) % limit;
}

uint64_t get_random_delay_us(void)
{
    return 1 + get_random_below(get_random_below(8) == 0 ? 3 * US_PER_MS : 100);
}

void *allocate_zeroed(size_t count, size_t size_bytes)
{
    void *memory = calloc(shoal_max(count, 1), size_bytes);
    if (memory == nullptr) {
        fail_invariant("cannot allocate %zu elements of %zu bytes", count, size_bytes);
    }
    return memory;
}

static bool is_earlier(const event *a, const event *b)
{
    return a->at_us != b->at_us ? a->at_us < b->at_us : a->sequence < b->sequence;
}

static void push_event(event added)
{
    if (!SHOAL_ARRAY_RESERVE(queue.heap, queue.capacity, queue.count + 1)) {
        fail_invariant("cannot grow the event queue beyond %zu events", queue.count);
    }
    size_t index = queue.count++;
    for (; index > 0 && is_earlier(&added, &queue.heap[(index - 1) / 2]); index = (index - 1) / 2) {
        queue.heap[index] = queue.heap[(index - 1) / 2];
    }
    queue.heap[index] = added;
}

static event pop_event(void)
{
    event first = queue.heap[0];
    event last = queue.heap[--queue.count];
    size_t index = 0;
    for (size_t child = 1; child < queue.count; child = 2 * index + 1) {
        child += child + 1 < queue.count && is_earlier(&queue.heap[child + 1], &queue.heap[child]);
        if (!is_earlier(&queue.heap[child], &last)) {
            break;
        }
        queue.heap[index] = queue.heap[child];
        index = child;
    }
    queue.heap[index] = last;
    return first;
}

static void add_event(event added)
{
    if (added.at_us == NEVER) {
        free(added.payload);
        return;
    }
    added.sequence = queue.sequence++;
    push_event(added);
}

void schedule_event(uint64_t at_us, process *owner, event_handler *handle, void *target,
                    void *payload)
{
    add_event((event){at_us, 0, owner != nullptr ? &owner->stopped_until_us : nullptr, handle,
                      target, payload});
}

void schedule_driver_event(uint64_t at_us, driver *owner, event_handler *handle, void *target,
                           void *payload)
{
    add_event((event){at_us, 0, &owner->stopped_until_us, handle, target, payload});
}

bool run_next_event(void)
{
    if (queue.count == 0) {
        return false;
    }
    event next = pop_event();
    sim.now_us = next.at_us;
    if (next.stopped_until_us != nullptr && *next.stopped_until_us > sim.now_us) {
        next.at_us = *next.stopped_until_us;
        push_event(next);
    } else {
        next.handle(next.target, next.payload);
        free(next.payload);
    }
    return true;
}

void drop_events(void)
{
    while (queue.count > 0) {
        free(queue.heap[--queue.count].payload);
    }
}

static void fiber_main(void)
{
    member_main(running);
    running = nullptr;
}

void fiber_start(process *self)
{
    self->stack = malloc(STACK_BYTES);
    if (self->stack == nullptr || getcontext(&self->fiber) != 0) {
        fail_invariant("cannot create a fiber");
    }
    self->fiber.uc_stack = (stack_t){.ss_sp = self->stack, .ss_size = STACK_BYTES};
    self->fiber.uc_link = &scheduler;
    makecontext(&self->fiber, fiber_main, 0);
    fiber_wake(self);
}

void fiber_resume(process *self)
{
    if (self->stack == nullptr) {
        return;
    }
    running = self;
    swapcontext(&scheduler, &self->fiber);
    if (running == nullptr) {
        free(self->stack);
        self->stack = nullptr;
    }
}

void fiber_suspend(process *self)
{
    swapcontext(&self->fiber, &scheduler);
}

static void on_wake(void *target, void *)
{
    process *self = target;
    self->is_wake_due = false;
    fiber_resume(self);
}

/* The wakeup is delayed, so that events can accumulate as they do for a real thread. */
void fiber_wake(process *self)
{
    if (!self->is_wake_due) {
        self->is_wake_due = true;
        schedule_event(sim.now_us + get_random_below(30), self, on_wake, self, nullptr);
    }
}
