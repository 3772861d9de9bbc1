#include "launch/agent/proxy_exemption.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns the value of the first variable in the null-terminated `names` that is set, or nullptr.
 */
static const char *get_first_variable(const shoal_string_list *environment,
                                      const char *const *names)
{
    const char *value = nullptr;
    for (; value == nullptr && *names != nullptr; names++) {
        value = shoal_string_list_get_env(environment, *names);
    }
    return value;
}

/* Prints a comma and the host of "host:port" or "[host]:port", unless it is a key of `seen_hosts`.
 */
static void print_new_host(FILE *stream, const char *address, json_t *seen_hosts)
{
    bool has_brackets = address[0] == '[';
    const char *host = address + has_brackets;
    size_t length = strcspn(host, has_brackets ? "]" : ":");
    if (json_object_getn(seen_hosts, host, length) == nullptr) {
        json_object_setn_new(seen_hosts, host, length, json_true());
        fprintf(stream, ",%.*s", (int)length, host);
    }
}

/* Returns the comma-separated hosts, which the caller frees, or nullptr if allocation fails. */
static char *format_hosts(const Shoal__Cluster *cluster)
{
    char *text = nullptr;
    size_t size_bytes;
    FILE *stream = open_memstream(&text, &size_bytes);
    if (stream == nullptr) {
        return nullptr;
    }
    fputs("localhost", stream); /* The host in the target of a tf.distribute.Server. */
    json_t *seen_hosts = json_object();
    for (size_t i = 0; cluster != nullptr && i < cluster->n_roles; i++) {
        for (size_t j = 0; j < cluster->roles[i]->n_addresses; j++) {
            print_new_host(stream, cluster->roles[i]->addresses[j], seen_hosts);
        }
    }
    json_decref(seen_hosts);
    bool has_failed = ferror(stream) != 0;
    if (fclose(stream) != 0 || has_failed) {
        free(text);
        return nullptr;
    }
    return text;
}

void shoal_exempt_cluster_from_proxy(shoal_string_list *environment, const Shoal__Cluster *cluster)
{
    /* In gRPC's order of precedence. It reads no_proxy only if no_grpc_proxy is unset. */
    static const char *const proxy_names[] = {"grpc_proxy", "https_proxy", "http_proxy", nullptr};
    static const char *const exemption_names[] = {"no_grpc_proxy", "no_proxy", nullptr};
    if (get_first_variable(environment, proxy_names) == nullptr ||
        shoal_string_list_get_env(environment, "TF_CONFIG") == nullptr) {
        return;
    }
    char *hosts = format_hosts(cluster);
    if (hosts == nullptr) {
        environment->allocation_failed = true;
        return;
    }
    const char *user_hosts = get_first_variable(environment, exemption_names);
    bool has_user_hosts = user_hosts != nullptr && user_hosts[0] != '\0';
    shoal_string_list_set_env(environment, "no_grpc_proxy=%s%s%s", has_user_hosts ? user_hosts : "",
                              has_user_hosts ? "," : "", hosts);
    free(hosts);
}
