/* Fuzzes the entries of the driver's record, under a valid header. A job that is restored must
 * give a record that can be restored too. */
#include <string.h>

#include "driver/record/format.h"
#include "driver/record/record.h"
#include "fuzz/fuzz.h"

static shoal_job *create_job(void)
{
    static const shoal_job_spec spec = {
        .roles = {{.name = "worker", .min_count = 1, .count = 3},
                  {.name = "ps", .min_count = 1, .count = 1, .serve = true}},
        .role_count = 2,
        .elastic = true,
        .heartbeat_timeout_ms = 1,
        .timeout_ms = 1,
        .start_timeout_ms = 1,
        .driver_timeout_ms = 1};
    shoal_job *job;
    require(shoal_job_new(&spec, &(shoal_actions){}, 0, &job, nullptr) == SHOAL_OK);
    return job;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    shoal_driver_record_header header;
    (void)shoal_driver_record_verify(data, size_bytes, &header, nullptr);

    size_t record_bytes = sizeof header + size_bytes;
    uint8_t *record = malloc(record_bytes);
    require(record != nullptr);
    memcpy(record + sizeof header, data, size_bytes);
    shoal_driver_record_seal(record, record_bytes, 1, 1);

    shoal_job *job = create_job();
    if (shoal_driver_record_restore(job, record, record_bytes, nullptr) == SHOAL_OK) {
        shoal_driver_record_buffer buffer = {};
        require(shoal_driver_record_encode(job, &buffer, nullptr) == SHOAL_OK);
        shoal_job *successor = create_job();
        require(shoal_driver_record_restore(successor, buffer.data, buffer.size_bytes, nullptr) ==
                SHOAL_OK);
        shoal_job_free(successor);
        free(buffer.data);
    }
    shoal_job_free(job);
    free(record);
    return 0;
}
