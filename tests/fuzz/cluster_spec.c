/* Fuzzes the input as NUL-separated cluster spec, TF_CONFIG and --allow values, and then as a
 * ServerDef. No server is started, so no host name is resolved. */
#include <string.h>

#include "fuzz/fuzz.h"
#include "rpc/net/address.h"
#include "server/cluster_spec.h"

static void check_result(shoal_code code, shoal_server *server, const shoal_error *error)
{
    if (code != SHOAL_OK) {
        require(server == nullptr && error->code == code && error->message[0] != '\0');
        return;
    }
    shoal_host_port target;
    require(shoal_host_port_parse(shoal_server_target(server), -1, &target, nullptr) == SHOAL_OK);
    shoal_server_free(server);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    char *text = calloc(1, size_bytes + 3);
    require(text != nullptr);
    memcpy(text, data, size_bytes);
    const char *config = text + strlen(text) + 1;
    const char *allow = config + strlen(config) + 1;
    const shoal_server_options options = {
        .engine = SHOAL_ENGINE_NATIVE, .allow = &allow, .allow_count = *allow != '\0'};
    const shoal_cluster_spec spec = {.text = text, .task_index = -1, .tf_config = config};

    shoal_error error;
    shoal_server *server = nullptr;
    shoal_code code = shoal_server_new_from_spec(&spec, &options, &server, &error);
    check_result(code, server, &error);

    server = nullptr;
    code = shoal_server_new(
        data, size_bytes, &(shoal_server_options){.engine = SHOAL_ENGINE_NATIVE}, &server, &error);
    check_result(code, server, &error);
    free(text);
    return 0;
}
