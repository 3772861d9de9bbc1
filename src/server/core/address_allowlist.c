#include "server/core/address_allowlist.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"

static bool is_host_name(const char *text)
{
    return text[strspn(text, SHOAL_LETTERS "0123456789.-_")] == '\0' &&
           strpbrk(text, SHOAL_LETTERS) != nullptr;
}

static shoal_code add_entry(shoal_address_allowlist *allowlist, const char *text,
                            shoal_error *error)
{
    if (!is_host_name(text)) {
        return shoal_cidr_parse(text, &allowlist->networks[allowlist->network_count++], error);
    }
    char *name = strdup(text);
    if (name == nullptr) {
        return shoal_fail_memory(error, "a host name");
    }
    allowlist->host_names[allowlist->host_name_count++] = name;
    return SHOAL_OK;
}

static shoal_code add_task(shoal_address_allowlist *allowlist, const shoal_cluster_task *task,
                           shoal_error *error)
{
    shoal_host_port task_address;
    SHOAL_TRY(shoal_host_port_parse(task->address, -1, &task_address, error));
    task_address.host[strcspn(task_address.host, "%")] =
        '\0'; /* Removes an IPv6 zone identifier. */
    return task_address.host[0] == '\0' ? SHOAL_OK : add_entry(allowlist, task_address.host, error);
}

static int compare_names(const void *a, const void *b)
{
    return strcasecmp(*(char *const *)a, *(char *const *)b);
}

static void remove_duplicate_names(shoal_address_allowlist *allowlist)
{
    char **names = allowlist->host_names;
    qsort(names, allowlist->host_name_count, sizeof *names, compare_names);
    size_t unique_count = 0;
    for (size_t i = 0; i < allowlist->host_name_count; i++) {
        if (unique_count > 0 && compare_names(&names[unique_count - 1], &names[i]) == 0) {
            free(names[i]);
        } else {
            names[unique_count++] = names[i];
        }
    }
    allowlist->host_name_count = unique_count;
}

shoal_code shoal_address_allowlist_init(shoal_address_allowlist *allowlist,
                                        const shoal_cluster *cluster, const char *const *allow,
                                        size_t allow_count, shoal_error *error)
{
    size_t capacity = shoal_max(cluster->task_count + allow_count, 1);
    *allowlist = (shoal_address_allowlist){
        .networks = calloc(capacity, sizeof *allowlist->networks),
        .host_names = calloc(capacity, sizeof *allowlist->host_names),
    };
    if (allowlist->networks == nullptr || allowlist->host_names == nullptr) {
        return shoal_fail_memory(error, "the address allowlist");
    }
    for (size_t i = 0; i < cluster->task_count; i++) {
        const shoal_cluster_task *task = &cluster->tasks[i];
        shoal_code code = add_task(allowlist, task, error);
        if (code != SHOAL_OK) {
            shoal_error_prefix(error, "task %d of the job \"%s\"", task->index, task->job);
            return code;
        }
    }
    for (size_t i = 0; i < allow_count; i++) {
        shoal_code code = add_entry(allowlist, allow[i], error);
        if (code != SHOAL_OK) {
            shoal_error_prefix(error, "--allow");
            return code;
        }
    }
    remove_duplicate_names(allowlist);
    return SHOAL_OK;
}

void shoal_address_allowlist_clear(shoal_address_allowlist *allowlist)
{
    for (size_t i = 0; i < allowlist->host_name_count; i++) {
        free(allowlist->host_names[i]);
    }
    free(allowlist->host_names);
    free(allowlist->networks);
    *allowlist = (shoal_address_allowlist){};
}

bool shoal_address_allowlist_contains(const shoal_address_allowlist *allowlist,
                                      const shoal_address *peer)
{
    for (size_t i = 0; i < allowlist->network_count; i++) {
        if (shoal_cidr_contains(&allowlist->networks[i], peer)) {
            return true;
        }
    }
    return false;
}
