#include "launch/backends/yarn/record_store.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "driver/monitor/event_writer.h"
#include "driver/record/directory_store.h"
#include "launch/backends/yarn/container_jvm.h"
#include "launch/util/main_loop.h"

#define OUTGOING_FILE "driver-record"
#define INCOMING_DIRECTORY "previous-driver-records"

/* A container id ends with "_ATTEMPT_NUMBER". */
uint64_t shoal_yarn_get_attempt(void)
{
    const char *id = getenv("CONTAINER_ID");
    const char *number = id != nullptr ? strrchr(id, '_') : nullptr;
    const char *attempt = number != nullptr ? memrchr(id, '_', (size_t)(number - id)) : nullptr;
    return attempt != nullptr ? shoal_max(strtoul(attempt + 1, nullptr, 10), 1) : 1;
}

static void write_record(shoal_record_store *base, const uint8_t *record, size_t size_bytes,
                         shoal_store_callback *on_done, void *context)
{
    shoal_yarn_record_store *store = SHOAL_CONTAINER_OF(base, shoal_yarn_record_store, base);
    if (store->jvm == nullptr) { /* The launcher has failed before it opened the backend. */
        on_done(context, SHOAL_STORE_FAILED,
                &(shoal_error){SHOAL_UNAVAILABLE, "the ApplicationMaster did not start"});
        return;
    }
    store->on_done = on_done;
    store->context = context;
    bool has_file =
        record != nullptr && shoal_file_replace_with_bytes(AT_FDCWD, OUTGOING_FILE, 0600, record,
                                                           size_bytes, nullptr) == SHOAL_OK;
    shoal_jvm_send_line(store->jvm, "store %s", has_file ? OUTGOING_FILE : "");
}

void shoal_yarn_record_store_handle_reply(shoal_yarn_record_store *store, char *reply)
{
    const char *word = shoal_jvm_next_token(&reply);
    shoal_store_result result = strcmp(word, "written") == 0      ? SHOAL_STORE_WRITTEN
                                : strcmp(word, "discarded") == 0  ? SHOAL_STORE_DISCARDED
                                : strcmp(word, "superseded") == 0 ? SHOAL_STORE_SUPERSEDED
                                                                  : SHOAL_STORE_FAILED;
    shoal_error cause;
    shoal_error_set(&cause, SHOAL_UNAVAILABLE, "cannot write the driver's record: %s", reply);
    store->on_done(store->context, result, &cause);
}

static void on_claim_line(void *is_claimed, const char *verb, char *)
{
    *(bool *)is_claimed |= strcmp(verb, "claimed") == 0;
}

static void on_claim_close(void *)
{
}

static shoal_code fetch_previous_files(const shoal_job_config *config, const char *events_path,
                                       shoal_error *error)
{
    uv_loop_t loop;
    SHOAL_TRY(shoal_main_loop_open(&loop, error));
    bool is_claimed = false;
    shoal_jvm jvm = {.on_line = on_claim_line, .on_close = on_claim_close, .context = &is_claimed};
    shoal_string_list arguments = {};
    shoal_string_list_add(&arguments, INCOMING_DIRECTORY);
    shoal_string_list_add(&arguments, events_path);
    shoal_code code = shoal_container_jvm_start(&jvm, &loop, config, "claim", &arguments, error);
    shoal_string_list_free(&arguments);
    shoal_main_loop_close(&loop);
    return code != SHOAL_OK || is_claimed
               ? code
               : shoal_fail(error, SHOAL_UNAVAILABLE, "cannot fetch the previous driver's record");
}

shoal_code shoal_yarn_record_store_open(shoal_yarn_record_store *store,
                                        const shoal_job_config *config, const shoal_job_record *job,
                                        shoal_error *error)
{
    *store = (shoal_yarn_record_store){
        .base = {.term = shoal_yarn_get_attempt(), .write = write_record}};
    if (store->base.term == 1) {
        return SHOAL_OK;
    }
    char path[PATH_MAX];
    shoal_job_record_get_path(job, SHOAL_EVENTS_FILE, path);
    SHOAL_TRY(fetch_previous_files(config, path, error));
    shoal_code code = shoal_directory_store_load(INCOMING_DIRECTORY, &store->base.previous_record,
                                                 &store->base.previous_record_bytes, error);
    struct stat events;
    if (code == SHOAL_OK && stat(path, &events) == 0) {
        store->stored_event_bytes = (uint64_t)events.st_size;
    }
    return code == SHOAL_DATA_LOSS ? SHOAL_OK : code; /* Without a record the job starts again. */
}
