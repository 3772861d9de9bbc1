/* Stores the driver's record, and holds the driver's actions until it is stored. All the events of
 * one loop iteration share a write. */
#include <inttypes.h>

#include "base/clock.h"
#include "base/error.h"
#include "driver/job/job_state.h"
#include "driver/service/service_state.h"

/* Bounds how far a successor's clock is behind, and with it the run times of attempts. */
constexpr uint64_t REFRESH_INTERVAL_MS = 60000;

/* Less than any pause in which a successor could start. */
constexpr uint64_t TERM_CHECK_INTERVAL_MS = 250;

shoal_code shoal_commit_begin_term(shoal_driver_service *service, shoal_error *error)
{
    const shoal_record_store *store = service->store;
    if (store->previous_record != nullptr) {
        SHOAL_TRY(shoal_driver_record_restore(service->job, store->previous_record,
                                              store->previous_record_bytes, error));
    }
    shoal_job_begin_term(service->job, store->term);
    service->outbox.is_stale = true;
    return SHOAL_OK;
}

void shoal_commit_hold(shoal_driver_service *service, shoal_held_action *action)
{
    if (service->store != nullptr) {
        shoal_outbox_add(&service->outbox, action);
    } else {
        action->run(action, false);
    }
}

static void mark_superseded(shoal_driver_service *service)
{
    shoal_error_set(&service->deposal, SHOAL_ABORTED,
                    "this driver (term %" PRIu64 ") has been replaced by another",
                    service->job->state.term);
}

static void announce_record_state(shoal_driver_service *service, const shoal_error *cause)
{
    shoal_error notice = {.message = "the driver's record is being written again"};
    if (service->has_discarded_record) {
        shoal_error_set(&notice, cause->code, "%s; the job now cannot outlive this driver",
                        cause->message);
    }
    shoal_driver_service_queue_notice(
        service, service->has_discarded_record ? SHOAL_LOG_WARNING : SHOAL_LOG_INFO,
        notice.message);
}

static void on_written(void *context, shoal_store_result result, const shoal_error *cause)
{
    shoal_driver_service *service = context;
    if (result == SHOAL_STORE_SUPERSEDED) {
        mark_superseded(service);
    } else if (result == SHOAL_STORE_FAILED) {
        shoal_error_copy(&service->deposal, cause);
    } else if (service->deposal.code == SHOAL_OK) {
        shoal_outbox_end_store(&service->outbox);
        if (service->has_discarded_record != (result == SHOAL_STORE_DISCARDED)) {
            service->has_discarded_record = result == SHOAL_STORE_DISCARDED;
            announce_record_state(service, cause);
        }
    }
    shoal_driver_service_schedule(service);
}

void shoal_commit_flush(shoal_driver_service *service)
{
    if (service->store == nullptr) {
        return;
    }
    uint64_t now_ms = shoal_now_ms();
    service->outbox.is_stale |= now_ms >= service->refresh_at_ms;
    if (shoal_outbox_begin_store(&service->outbox)) {
        service->refresh_at_ms = now_ms + REFRESH_INTERVAL_MS;
        bool is_encoded =
            shoal_driver_record_encode(service->job, &service->record, nullptr) == SHOAL_OK;
        service->store->write(service->store, is_encoded ? service->record.data : nullptr,
                              service->record.size_bytes, on_written, service);
    }
}

bool shoal_commit_is_deposed(shoal_driver_service *service)
{
    shoal_record_store *store = service->store;
    if (store != nullptr && store->is_superseded != nullptr &&
        shoal_now_ms() >= service->term_check_at_ms) {
        service->term_check_at_ms = shoal_now_ms() + TERM_CHECK_INTERVAL_MS;
        if (store->is_superseded(store)) {
            mark_superseded(service);
        }
    }
    return service->deposal.code != SHOAL_OK;
}

bool shoal_commit_check_peer_term(shoal_driver_service *service, uint64_t peer_term)
{
    if (service->store != nullptr && peer_term > service->job->state.term) {
        mark_superseded(service);
    }
    return service->deposal.code == SHOAL_OK;
}
