#include "launch/backends/kubernetes/state_secret.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "launch/backends/kubernetes/bundle.h"
#include "launch/backends/kubernetes/object.h"

constexpr int RETRY_INTERVAL_MS = 250;

/* A new RoleBinding takes a moment to have effect, and a new pod to reach the network. */
constexpr uint64_t CLAIM_TIMEOUT_MS = 20000;

/* Leaves room for the term. */
constexpr size_t RECORD_BYTES_MAX = SHOAL_KUBERNETES_SECRET_BYTES_MAX - SHOAL_KIB;

static void save_version(shoal_state_secret *store, const json_t *secret)
{
    snprintf(store->resource_version, sizeof store->resource_version, "%s",
             shoal_kubernetes_get_string(secret, "metadata.resourceVersion"));
}

/* On success, the caller releases `*secret`. */
static shoal_code read_secret(shoal_state_secret *store, json_t **secret, uint64_t *term,
                              shoal_error *error)
{
    const shoal_kubernetes_request request = {"GET", SHOAL_KUBERNETES_CORE, .response = secret};
    SHOAL_TRY(shoal_kubernetes_api_call(store->api, &request, error,
                                        "secrets/" SHOAL_KUBERNETES_STATE_NAME, store->config->id));
    uint8_t *text;
    size_t length;
    shoal_code code = shoal_kubernetes_decode_bytes(
        shoal_kubernetes_get_string(*secret, "data.term"), &text, &length, error);
    if (code != SHOAL_OK) {
        json_decref(*secret);
        return code;
    }
    *term = strtoull((const char *)text, nullptr, 10);
    free(text);
    save_version(store, *secret);
    return SHOAL_OK;
}

/* Sets `key` to `value`, or removes it for JSON null. Fails with SHOAL_ABORTED if the Secret has
 * changed since it was last read or written. */
static shoal_code write_key(shoal_state_secret *store, const char *key, json_t *value,
                            shoal_error *error)
{
    json_t *patch = json_pack("{s:{s:s}, s:{s:O}}", "metadata", "resourceVersion",
                              store->resource_version, "data", key, value);
    if (patch == nullptr) {
        return shoal_fail_memory(error, "the driver's record");
    }
    json_t *secret = nullptr;
    const shoal_kubernetes_request request = {"PATCH", SHOAL_KUBERNETES_CORE, patch, &secret};
    shoal_code code = shoal_kubernetes_api_call(
        store->api, &request, error, "secrets/" SHOAL_KUBERNETES_STATE_NAME, store->config->id);
    if (code == SHOAL_OK) {
        save_version(store, secret);
    }
    json_decref(secret);
    json_decref(patch);
    return code;
}

/* ---- Writing ---- */

/* Also refreshes the resourceVersion, which a write whose response was lost may have changed. */
static bool is_superseded(shoal_state_secret *store)
{
    json_t *secret;
    uint64_t term;
    if (read_secret(store, &secret, &term, nullptr) != SHOAL_OK) {
        return false;
    }
    json_decref(secret);
    return term != store->base.term;
}

/* Retries for as long as the agents would wait for another driver. */
static void run_write(uv_work_t *work)
{
    shoal_state_secret *store = work->data;
    json_t *value = store->encoded_record != nullptr ? store->encoded_record : json_null();
    uint64_t deadline_ms = shoal_now_ms() + store->config->driver_timeout_ms;
    shoal_error error;
    while (write_key(store, "record", value, &error) != SHOAL_OK) {
        if (is_superseded(store)) {
            store->result = SHOAL_STORE_SUPERSEDED;
            return;
        }
        if (error.code == SHOAL_NOT_FOUND || shoal_now_ms() >= deadline_ms) {
            store->result = SHOAL_STORE_FAILED;
            shoal_error_set(&store->cause, error.code, "cannot write the driver's record: %s",
                            error.message);
            return;
        }
        poll(nullptr, 0, RETRY_INTERVAL_MS);
    }
    store->result = SHOAL_STORE_WRITTEN;
    if (store->encoded_record == nullptr) {
        store->result = SHOAL_STORE_DISCARDED;
        shoal_error_set(&store->cause, SHOAL_RESOURCE_EXHAUSTED,
                        "the driver's record does not fit in a Secret");
    }
}

static void on_write_done(uv_work_t *work, int)
{
    shoal_state_secret *store = work->data;
    json_decref(store->encoded_record);
    if (store->loop != nullptr) {
        store->on_done(store->context, store->result, &store->cause);
    }
}

static void write_record(shoal_record_store *base, const uint8_t *record, size_t size_bytes,
                         shoal_store_callback *on_done, void *context)
{
    shoal_state_secret *store = SHOAL_CONTAINER_OF(base, shoal_state_secret, base);
    if (store->loop == nullptr) { /* The launcher has failed before it opened the backend. */
        on_done(context, SHOAL_STORE_FAILED,
                &(shoal_error){SHOAL_UNAVAILABLE, "the driver did not start"});
        return;
    }
    store->encoded_record = record != nullptr && size_bytes <= RECORD_BYTES_MAX
                                ? shoal_kubernetes_encode_bytes(record, size_bytes)
                                : nullptr;
    store->on_done = on_done;
    store->context = context;
    store->work.data = store;
    uv_queue_work(store->loop, &store->work, run_write, on_write_done);
}

/* ---- Claiming ---- */

static shoal_code claim_term(shoal_state_secret *store, shoal_error *error)
{
    json_t *secret;
    SHOAL_TRY(read_secret(store, &secret, &store->base.term, error));
    snprintf(store->owner_uid, sizeof store->owner_uid, "%s",
             shoal_kubernetes_get_string(secret, "metadata.ownerReferences.0.uid"));
    char text[24];
    int length = snprintf(text, sizeof text, "%" PRIu64, ++store->base.term);
    json_t *term = shoal_kubernetes_encode_bytes(text, (size_t)length);
    shoal_code code = write_key(store, "term", term, error);
    const char *record = shoal_kubernetes_get_string(secret, "data.record");
    if (code == SHOAL_OK && record[0] != '\0') {
        code = shoal_kubernetes_decode_bytes(record, &store->base.previous_record,
                                             &store->base.previous_record_bytes, error);
    }
    json_decref(term);
    json_decref(secret);
    return code;
}

shoal_code shoal_state_secret_open(shoal_state_secret *store, const shoal_kubernetes_api *api,
                                   const shoal_job_config *config, shoal_error *error)
{
    *store = (shoal_state_secret){.base.write = write_record, .api = api, .config = config};
    uint64_t deadline_ms = shoal_now_ms() + CLAIM_TIMEOUT_MS;
    shoal_code code;
    while ((code = claim_term(store, error)) != SHOAL_OK && shoal_now_ms() < deadline_ms) {
        poll(nullptr, 0, RETRY_INTERVAL_MS);
    }
    return code;
}
