/* Fuzzes the input as a response of the API server, and its body as a pod and as a Secret. */
#include <stdlib.h>
#include <string.h>

#include "fuzz/fuzz.h"
#include "launch/backends/kubernetes/api.h"
#include "launch/backends/kubernetes/diagnosis.h"
#include "launch/backends/kubernetes/object.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    char *response = strndup((const char *)data, size_bytes);
    require(response != nullptr);
    json_t *object = nullptr;
    shoal_error error = {};
    if (shoal_kubernetes_parse_response(response, &object, &error) == SHOAL_OK) {
        shoal_pod_problem problem = shoal_kubernetes_diagnose_pod(object, "worker", &error);
        require((problem == SHOAL_POD_HEALTHY) == (error.code == SHOAL_OK));

        const char *text = shoal_kubernetes_get_string(object, "data.record");
        uint8_t *record;
        size_t record_bytes;
        if (shoal_kubernetes_decode_bytes(text, &record, &record_bytes, &error) == SHOAL_OK) {
            require(record_bytes <= strlen(text));
            free(record);
        }
    }
    json_decref(object);
    free(response);
    return 0;
}
