#include "server/executor/rendezvous.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include <utlist.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/hash_table.h"

/* A failed step is kept this long, so that its other participants receive the failure. */
constexpr uint64_t FAILED_STEP_TTL_MS = 60000;

/* A loop can send without bound. Each queued value is charged its key length plus
 * QUEUED_VALUE_OVERHEAD_BYTES, which approximates a small tensor. */
constexpr size_t QUEUED_BYTES_MAX = 256 * SHOAL_MIB;
constexpr size_t QUEUED_VALUE_OVERHEAD_BYTES = 512;

typedef struct queued_value {
    shoal_tensor *value;
    struct queued_value *prev, *next;
} queued_value;

/* Exactly one of `values` and `waiters` is non-empty. */
typedef struct shoal_rendezvous_slot {
    UT_hash_handle hh;
    queued_value *values;
    shoal_recv_waiter *waiters;
    char key[];
} shoal_rendezvous_slot;

struct shoal_rendezvous_step {
    UT_hash_handle hh;
    shoal_rendezvous *rendezvous;
    int64_t id;
    const void *owner;
    size_t open_count;
    bool is_in_table;
    shoal_rendezvous_slot *slots;
    size_t queued_bytes;

    /* Constant once `failure_code` is set. */
    shoal_code failure_code;
    char *failure_message; /* nullptr for a step that was cleaned up. */
    uint64_t failed_ms;
};

struct shoal_rendezvous {
    pthread_mutex_t mutex; /* Guards the steps and their waiters. */
    shoal_rendezvous_step *steps;
};

shoal_code shoal_rendezvous_new(shoal_rendezvous **out, shoal_error *error)
{
    shoal_rendezvous *rendezvous = calloc(1, sizeof *rendezvous);
    if (rendezvous == nullptr) {
        return shoal_fail_memory(error, "a rendezvous");
    }
    pthread_mutex_init(&rendezvous->mutex, nullptr);
    *out = rendezvous;
    return SHOAL_OK;
}

static void free_slot_if_empty(shoal_rendezvous_step *step, shoal_rendezvous_slot *slot)
{
    if (slot->values == nullptr && slot->waiters == nullptr) {
        HASH_DEL(step->slots, slot);
        free(slot);
    }
}

static size_t get_charged_bytes(const shoal_rendezvous_slot *slot)
{
    return QUEUED_VALUE_OVERHEAD_BYTES + slot->hh.keylen;
}

static shoal_tensor *dequeue_value(shoal_rendezvous_step *step, shoal_rendezvous_slot *slot)
{
    step->queued_bytes -= get_charged_bytes(slot);
    queued_value *first = slot->values;
    shoal_tensor *value = first->value;
    DL_DELETE(slot->values, first);
    free(first);
    return value;
}

static void complete_waiter(shoal_recv_waiter *waiter, int result, shoal_tensor *value)
{
    DL_DELETE(waiter->slot->waiters, waiter);
    waiter->slot = nullptr;
    waiter->result = result;
    waiter->value = value;
    shoal_loop_post(waiter->loop, &waiter->task);
}

static void fail_step(shoal_rendezvous_step *step, shoal_code code, const char *message)
{
    if (step->failure_code != SHOAL_OK) {
        return;
    }
    step->failure_code = code;
    step->failure_message = message != nullptr ? strdup(message) : nullptr;
    step->failed_ms = shoal_now_ms();
    shoal_rendezvous_slot *slot, *next;
    HASH_ITER(hh, step->slots, slot, next)
    {
        while (slot->values != nullptr) {
            shoal_tensor_release(dequeue_value(step, slot));
        }
        while (slot->waiters != nullptr) {
            complete_waiter(slot->waiters, SHOAL_RECV_ABORTED, nullptr);
        }
        free_slot_if_empty(step, slot);
    }
}

static void remove_step(shoal_rendezvous_step *step)
{
    HASH_DEL(step->rendezvous->steps, step);
    step->is_in_table = false;
}

static void free_step_if_unused(shoal_rendezvous_step *step)
{
    if (step->open_count > 0) {
        return;
    }
    if (step->is_in_table && step->slots == nullptr && step->failure_code == SHOAL_OK) {
        remove_step(step);
    }
    if (!step->is_in_table) {
        free(step->failure_message);
        free(step);
    }
}

static void clean_up_step(shoal_rendezvous_step *step)
{
    fail_step(step, SHOAL_ABORTED, nullptr);
    remove_step(step);
    free_step_if_unused(step);
}

void shoal_rendezvous_free(shoal_rendezvous *rendezvous)
{
    if (rendezvous == nullptr) {
        return;
    }
    shoal_rendezvous_step *step, *next;
    HASH_ITER(hh, rendezvous->steps, step, next)
    {
        clean_up_step(step);
    }
    pthread_mutex_destroy(&rendezvous->mutex);
    free(rendezvous);
}

static shoal_rendezvous_step *find_or_add_step(shoal_rendezvous *rendezvous, int64_t id)
{
    shoal_rendezvous_step *step;
    HASH_FIND(hh, rendezvous->steps, &id, sizeof id, step);
    if (step != nullptr) {
        return step;
    }
    step = malloc(sizeof *step);
    if (step == nullptr) {
        return nullptr;
    }
    *step = (shoal_rendezvous_step){.rendezvous = rendezvous, .id = id, .is_in_table = true};
    HASH_ADD(hh, rendezvous->steps, id, sizeof id, step);
    if (HASH_ADD_FAILED(step)) {
        free(step);
        return nullptr;
    }
    return step;
}

shoal_code shoal_rendezvous_step_open(shoal_rendezvous *rendezvous, int64_t id, const void *owner,
                                      shoal_rendezvous_step **out, shoal_error *error)
{
    pthread_mutex_lock(&rendezvous->mutex);
    shoal_rendezvous_step *step = find_or_add_step(rendezvous, id);
    if (step != nullptr) {
        step->open_count++;
        step->owner = owner != nullptr ? owner : step->owner;
        *out = step;
    }
    pthread_mutex_unlock(&rendezvous->mutex);
    return step != nullptr ? SHOAL_OK : shoal_fail_memory(error, "a step");
}

void shoal_rendezvous_step_close(shoal_rendezvous_step *step)
{
    if (step == nullptr) {
        return;
    }
    pthread_mutex_t *mutex = &step->rendezvous->mutex;
    pthread_mutex_lock(mutex);
    step->open_count--;
    free_step_if_unused(step);
    pthread_mutex_unlock(mutex);
}

int64_t shoal_rendezvous_step_get_id(const shoal_rendezvous_step *step)
{
    return step->id;
}

bool shoal_rendezvous_step_has_owner(const shoal_rendezvous_step *step)
{
    pthread_mutex_lock(&step->rendezvous->mutex);
    bool has_owner = step->owner != nullptr;
    pthread_mutex_unlock(&step->rendezvous->mutex);
    return has_owner;
}

static shoal_code report_failure(const shoal_rendezvous_step *step, shoal_error *error)
{
    if (step->failure_message == nullptr) {
        return shoal_fail(error, step->failure_code, "step %" PRId64 " has been cleaned up",
                          step->id);
    }
    return shoal_fail(error, step->failure_code, "%s", step->failure_message);
}

static shoal_rendezvous_slot *find_or_add_slot(shoal_rendezvous_step *step, const char *key)
{
    size_t key_bytes = strlen(key);
    unsigned hash;
    HASH_VALUE(key, key_bytes, hash);
    shoal_rendezvous_slot *slot;
    HASH_FIND_BYHASHVALUE(hh, step->slots, key, key_bytes, hash, slot);
    if (slot != nullptr) {
        return slot;
    }
    slot = malloc(sizeof *slot + key_bytes + 1);
    if (slot == nullptr) {
        return nullptr;
    }
    *slot = (shoal_rendezvous_slot){.values = nullptr};
    memcpy(slot->key, key, key_bytes + 1);
    HASH_ADD_KEYPTR_BYHASHVALUE(hh, step->slots, slot->key, key_bytes, hash, slot);
    if (HASH_ADD_FAILED(slot)) {
        free(slot);
        return nullptr;
    }
    return slot;
}

static shoal_code deliver_or_enqueue(shoal_rendezvous_step *step, const char *key,
                                     shoal_tensor *value, shoal_error *error)
{
    if (step->failure_code != SHOAL_OK) {
        return report_failure(step, error);
    }
    if (step->queued_bytes > QUEUED_BYTES_MAX) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "the values sent in this step and not yet received exceed the "
                          "limit of %zu MiB",
                          QUEUED_BYTES_MAX / SHOAL_MIB);
    }
    shoal_rendezvous_slot *slot = find_or_add_slot(step, key);
    if (slot == nullptr) {
        return shoal_fail_memory(error, "a value in transit");
    }
    if (slot->waiters != nullptr) {
        complete_waiter(slot->waiters, SHOAL_RECV_DELIVERED, value);
        free_slot_if_empty(step, slot);
        return SHOAL_OK;
    }
    queued_value *entry = malloc(sizeof *entry);
    if (entry == nullptr) {
        free_slot_if_empty(step, slot);
        return shoal_fail_memory(error, "a value in transit");
    }
    entry->value = value;
    step->queued_bytes += get_charged_bytes(slot);
    DL_APPEND(slot->values, entry);
    return SHOAL_OK;
}

shoal_code shoal_rendezvous_step_send(shoal_rendezvous_step *step, const char *key,
                                      shoal_tensor *value, shoal_error *error)
{
    pthread_mutex_lock(&step->rendezvous->mutex);
    shoal_code code = deliver_or_enqueue(step, key, value, error);
    pthread_mutex_unlock(&step->rendezvous->mutex);
    if (code != SHOAL_OK) {
        shoal_tensor_release(value);
    }
    return code;
}

shoal_code shoal_rendezvous_step_take(shoal_rendezvous_step *step, const char *key,
                                      shoal_tensor **value, shoal_error *error)
{
    pthread_mutex_lock(&step->rendezvous->mutex);
    shoal_rendezvous_slot *slot;
    HASH_FIND_STR(step->slots, key, slot);
    bool has_value = slot != nullptr && slot->values != nullptr;
    if (has_value) {
        *value = dequeue_value(step, slot);
        free_slot_if_empty(step, slot);
    }
    pthread_mutex_unlock(&step->rendezvous->mutex);
    return has_value ? SHOAL_OK
                     : shoal_fail(error, SHOAL_NOT_FOUND, "no value was sent with the key %s", key);
}

void shoal_rendezvous_step_abort(shoal_rendezvous_step *step, const shoal_error *failure)
{
    pthread_mutex_lock(&step->rendezvous->mutex);
    fail_step(step, failure->code, failure->message);
    pthread_mutex_unlock(&step->rendezvous->mutex);
}

void shoal_rendezvous_clean_up_step(shoal_rendezvous *rendezvous, int64_t id)
{
    pthread_mutex_lock(&rendezvous->mutex);
    shoal_rendezvous_step *step;
    HASH_FIND(hh, rendezvous->steps, &id, sizeof id, step);
    if (step != nullptr) {
        clean_up_step(step);
    }
    pthread_mutex_unlock(&rendezvous->mutex);
}

/* A key starts with the sender's device, so a device name after a semicolon is the receiver's. */
static bool has_value_for(const shoal_rendezvous_step *step, const char *receiver)
{
    for (const shoal_rendezvous_slot *slot = step->slots; slot != nullptr; slot = slot->hh.next) {
        const char *found = strstr(slot->key + strcspn(slot->key, ";"), receiver);
        if (found != nullptr && found[-1] == ';' && found[strlen(receiver)] == ';') {
            return true;
        }
    }
    return false;
}

void shoal_rendezvous_clean_up_owner(shoal_rendezvous *rendezvous, const void *owner,
                                     const char *receiver)
{
    pthread_mutex_lock(&rendezvous->mutex);
    shoal_rendezvous_step *step, *next;
    HASH_ITER(hh, rendezvous->steps, step, next)
    {
        if (step->owner == owner &&
            (receiver == nullptr || (step->open_count == 0 && has_value_for(step, receiver)))) {
            clean_up_step(step);
        }
    }
    pthread_mutex_unlock(&rendezvous->mutex);
}

void shoal_rendezvous_expire_steps(shoal_rendezvous *rendezvous)
{
    pthread_mutex_lock(&rendezvous->mutex);
    uint64_t now_ms = shoal_now_ms();
    shoal_rendezvous_step *step, *next;
    HASH_ITER(hh, rendezvous->steps, step, next)
    {
        if (step->failure_code != SHOAL_OK && now_ms - step->failed_ms > FAILED_STEP_TTL_MS) {
            clean_up_step(step);
        }
    }
    pthread_mutex_unlock(&rendezvous->mutex);
}

static bool take_or_wait(shoal_recv_waiter *waiter, shoal_rendezvous_step *step, const char *key)
{
    if (step->failure_code != SHOAL_OK) {
        waiter->result = SHOAL_RECV_ABORTED;
        return true;
    }
    shoal_rendezvous_slot *slot = find_or_add_slot(step, key);
    if (slot == nullptr) {
        waiter->result = SHOAL_RECV_NO_MEMORY;
        return true;
    }
    if (slot->values != nullptr) {
        waiter->result = SHOAL_RECV_DELIVERED;
        waiter->value = dequeue_value(step, slot);
        free_slot_if_empty(step, slot);
        return true;
    }
    waiter->slot = slot;
    DL_APPEND(slot->waiters, waiter);
    return false;
}

bool shoal_recv_waiter_start(shoal_recv_waiter *waiter, shoal_rendezvous_step *step,
                             const char *key)
{
    waiter->step = step;
    waiter->slot = nullptr;
    pthread_mutex_lock(&step->rendezvous->mutex);
    bool is_complete = take_or_wait(waiter, step, key);
    pthread_mutex_unlock(&step->rendezvous->mutex);
    return is_complete;
}

void shoal_recv_waiter_cancel(shoal_recv_waiter *waiter)
{
    shoal_rendezvous_step *step = waiter->step;
    pthread_mutex_lock(&step->rendezvous->mutex);
    shoal_rendezvous_slot *slot = waiter->slot;
    if (slot != nullptr) {
        complete_waiter(waiter, SHOAL_RECV_CANCELLED, nullptr);
        free_slot_if_empty(step, slot);
    }
    pthread_mutex_unlock(&step->rendezvous->mutex);
}

shoal_code shoal_recv_waiter_take_result(shoal_recv_waiter *waiter, shoal_tensor **value,
                                         shoal_error *error)
{
    switch (waiter->result) {
    case SHOAL_RECV_DELIVERED:
        *value = waiter->value;
        return SHOAL_OK;
    case SHOAL_RECV_CANCELLED:
        return shoal_fail(error, SHOAL_CANCELLED, "the wait for a value was cancelled");
    case SHOAL_RECV_ABORTED:
        return report_failure(waiter->step, error);
    default:
        return shoal_fail_memory(error, "a value in transit");
    }
}
