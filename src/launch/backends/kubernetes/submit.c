/* The part of the Kubernetes backend that runs in the submitting process. A job consists of:
 *
 *     shoal run                  creates the objects of manifest.h, and then streams the logs
 *     shoal kubernetes-driver    the driver, and the controller of its agents (controller.h)
 *     shoal kubernetes-agent     an agent with one slot, in each other pod
 *
 * The hidden commands are in cli/kubernetes.c. */
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "launch/backend.h"
#include "launch/backends/kubernetes/bundle.h"
#include "launch/backends/kubernetes/client.h"
#include "launch/backends/kubernetes/kubectl.h"
#include "launch/backends/kubernetes/object.h"
#include "launch/backends/kubernetes/options.h"
#include "launch/backends/kubernetes/tunnel.h"

constexpr int POLL_INTERVAL_MS_MIN = 100;
constexpr int POLL_INTERVAL_MS_MAX = 2000;

/* ---- Inputs ---- */

typedef struct job_inputs {
    shoal_kubernetes_job job;
    ProtobufCBinaryData bundle;
} job_inputs;

/* kubectl parses --filename as a CSV record. Returns false if `path` is too long. */
static bool quote_csv_field(const char *path, char field[2 * PATH_MAX + 1])
{
    if (strlen(path) >= PATH_MAX) {
        return false;
    }
    *field++ = '"';
    for (; *path != '\0'; path++) {
        if (*path == '"') {
            *field++ = '"';
        }
        *field++ = *path;
    }
    memcpy(field, "\"", sizeof "\"");
    return true;
}

/* A YAML key without a value is null. Kubernetes treats it as absent, whereas a merge would
 * replace Shoal's default with it. */
static void remove_null_fields(json_t *value)
{
    const char *key;
    void *next;
    json_t *child;
    json_object_foreach_safe(value, next, key, child)
    {
        if (json_is_null(child)) {
            json_object_del(value, key);
        } else {
            remove_null_fields(child);
        }
    }
    for (size_t i = 0; i < json_array_size(value); i++) {
        remove_null_fields(json_array_get(value, i));
    }
}

/* Reads a Pod or a PodTemplate, which kubectl converts from YAML. */
static shoal_code read_pod_template(const char *path, json_t **out, shoal_error *error)
{
    char quoted_path[2 * PATH_MAX + 1];
    if (!quote_csv_field(path, quoted_path)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "its path is too long");
    }
    const char *arguments[] = {"patch",        "--local",    "--filename",    quoted_path,
                               "--type=merge", "--patch={}", "--output=json", nullptr};
    json_t *object;
    SHOAL_TRY(
        shoal_kubectl_run(&(shoal_kubectl_command){"", .arguments = arguments}, &object, error));
    remove_null_fields(object);
    json_t *pod = shoal_kubernetes_has_string(object, "kind", "Pod") ? object
                  : shoal_kubernetes_has_string(object, "kind", "PodTemplate")
                      ? json_object_get(object, "template")
                      : nullptr;
    *out = json_is_object(pod) ? json_incref(pod) : nullptr;
    json_decref(object);
    return *out != nullptr
               ? SHOAL_OK
               : shoal_fail(error, SHOAL_INVALID_ARGUMENT, "its kind must be Pod or PodTemplate");
}

/* The caller frees `inputs`, even on failure. */
static shoal_code read_inputs(const shoal_job_config *config, const char *secret,
                              job_inputs *inputs, shoal_error *error)
{
    *inputs = (job_inputs){.job = {.config = config, .owner_uid = ""}};
    const char *path = shoal_kubernetes_get_option(config, "pod-template");
    if (path == nullptr) {
        inputs->job.pod_template = json_object();
    } else if (read_pod_template(path, &inputs->job.pod_template, error) != SHOAL_OK) {
        shoal_error_prefix(error, "cannot use the pod template %s", path);
        return SHOAL_INVALID_ARGUMENT;
    }
    return shoal_kubernetes_bundle_pack(config, secret, inputs->job.pod_template, &inputs->bundle,
                                        error);
}

static void free_inputs(job_inputs *inputs)
{
    json_decref(inputs->job.pod_template);
    free(inputs->bundle.data);
}

/* ---- Dry runs ---- */

static bool is_dry_run(const shoal_job_config *config)
{
    return shoal_kubernetes_get_option(config, "dry-run") != nullptr;
}

static shoal_code print_objects(const job_inputs *inputs, shoal_error *error)
{
    json_t *list = shoal_kubernetes_build_dependents(&inputs->job, inputs->bundle);
    json_t *items = json_object_get(list, "items");
    int failed = json_array_insert_new(items, 0, shoal_kubernetes_build_service(&inputs->job));
    const char *namespace = shoal_kubernetes_get_option(inputs->job.config, "namespace");
    for (size_t i = 0; namespace != nullptr && i < json_array_size(items); i++) {
        failed |= json_object_set_new(json_object_get(json_array_get(items, i), "metadata"),
                                      "namespace", json_string(namespace));
    }
    if (!failed) {
        shoal_log(SHOAL_LOG_WARNING, "the printed Secret holds the job's secret, --env values and "
                                     "files in Base64, which is not encryption");
        json_dumpf(list, stdout, JSON_INDENT(2));
        putchar('\n');
    }
    json_decref(list);
    return failed ? shoal_fail_memory(error, "the job's manifests") : SHOAL_OK;
}

static shoal_code print_manifests(const shoal_job_config *config, const shoal_job_record *job,
                                  shoal_error *error)
{
    job_inputs inputs;
    shoal_code code = read_inputs(config, job->secret, &inputs, error);
    if (code == SHOAL_OK) {
        code = print_objects(&inputs, error);
    }
    free_inputs(&inputs);
    return code;
}

/* ---- Submission ---- */

static const int STOP_SIGNALS[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};

static volatile sig_atomic_t caught_signal;

static void catch_signal(int signal_number)
{
    caught_signal = signal_number;
}

/* Leaves an ignored signal ignored, as under nohup. */
static void set_stop_signal_handler(void (*handler)(int))
{
    for (size_t i = 0; i < SHOAL_COUNT_OF(STOP_SIGNALS); i++) {
        if (signal(STOP_SIGNALS[i], handler) == SIG_IGN) {
            signal(STOP_SIGNALS[i], SIG_IGN);
        }
    }
}

/* Sets the job's scope from the options and the kubeconfig. A pod may have no kubeconfig. */
static shoal_code choose_scope(const shoal_job_config *config, shoal_job_record *job,
                               shoal_error *error)
{
    const char *context = shoal_kubernetes_get_option(config, "context");
    const char *namespace = shoal_kubernetes_get_option(config, "namespace");
    const char *arguments[] = {"config", "view", "--output=json", nullptr};
    json_t *kubeconfig;
    SHOAL_TRY(shoal_kubectl_run(&(shoal_kubectl_command){"", .arguments = arguments}, &kubeconfig,
                                error));
    context =
        context != nullptr ? context : shoal_kubernetes_get_string(kubeconfig, "current-context");
    if (namespace == nullptr) {
        namespace = shoal_kubernetes_get_string(
            shoal_kubernetes_find(json_object_get(kubeconfig, "contexts"), "name", context),
            "context.namespace");
    }
    bool is_valid = strchr(namespace, '/') == nullptr &&
                    strlen(namespace) < SHOAL_KUBERNETES_NAME_BYTES &&
                    strlen(context) + SHOAL_KUBERNETES_NAME_BYTES < sizeof job->backend_job_id;
    shoal_code code = SHOAL_OK;
    if (is_valid) {
        snprintf(job->backend_job_id, sizeof job->backend_job_id, "%s/%s", namespace, context);
    } else {
        code = shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the namespace '%s' is invalid, or the context '%s' has too long a name",
                          namespace, context);
    }
    json_decref(kubeconfig);
    return code;
}

/* Releases `objects`, which may be nullptr if they could not be built. */
static shoal_code create_objects(const shoal_job_record *job, json_t *objects, json_t **created,
                                 shoal_error *error)
{
    if (objects == nullptr) {
        return shoal_fail_memory(error, "the job's manifests");
    }
    const char *arguments[] = {"create", "--filename=-", "--output=json", nullptr};
    shoal_code code = shoal_kubectl_run(
        &(shoal_kubectl_command){job->backend_job_id, arguments, .input = objects}, created, error);
    json_decref(objects);
    return code;
}

/* Creates what `service` owns. */
static shoal_code create_dependents(job_inputs *inputs, shoal_job_record *job,
                                    const json_t *service, shoal_error *error)
{
    const char *namespace = shoal_kubernetes_get_string(service, "metadata.namespace");
    char context[sizeof job->backend_job_id - SHOAL_KUBERNETES_NAME_BYTES];
    snprintf(context, sizeof context, "%s",
             job->backend_job_id + strcspn(job->backend_job_id, "/") + 1);
    snprintf(job->backend_job_id, sizeof job->backend_job_id, "%.63s/%s", namespace, context);
    /* Saved now, so that `shoal stop` can delete a job whose driver has not started. */
    SHOAL_TRY(shoal_job_record_save(job, error));

    inputs->job.owner_uid = shoal_kubernetes_get_string(service, "metadata.uid");
    shoal_error cause;
    shoal_code code = create_objects(
        job, shoal_kubernetes_build_dependents(&inputs->job, inputs->bundle), nullptr, &cause);
    if (code == SHOAL_PERMISSION_DENIED && strstr(cause.message, "rbac.authorization") != nullptr) {
        shoal_error_prefix(&cause, "cannot give the driver its rights; have them granted to an "
                                   "account, and pass --submit-option driver-service-account=NAME");
    }
    if (code != SHOAL_OK) {
        return shoal_error_copy(error, &cause);
    }
    shoal_log(SHOAL_LOG_INFO,
              "job %s (%s) is the Service " SHOAL_KUBERNETES_NAME " in the namespace %s", job->id,
              job->name, job->id, namespace);
    return SHOAL_OK;
}

/* Waits until the driver's pod is ready, and opens the tunnel to it. */
static shoal_code wait_for_driver(const shoal_job_config *config, shoal_job_record *job,
                                  shoal_error *error)
{
    uint64_t deadline_ms = shoal_now_ms() + config->start_timeout_ms;
    shoal_error reported = {};
    for (int interval_ms = POLL_INTERVAL_MS_MIN; caught_signal == 0;
         interval_ms = (int)shoal_min(interval_ms * 3 / 2, POLL_INTERVAL_MS_MAX)) {
        shoal_driver_pod driver = {.has_job = true, .problem = SHOAL_POD_DELAYED};
        shoal_code code = shoal_kubernetes_find_driver(job, &driver, &driver.description);
        if (!driver.has_job) {
            break;
        }
        if (driver.name[0] != '\0') {
            driver.problem = SHOAL_POD_DELAYED;
            code = shoal_kubernetes_tunnel_open(job, driver.name, &driver.description);
            if (code == SHOAL_OK) {
                return SHOAL_OK;
            }
        }
        bool is_forbidden =
            code != SHOAL_OK && strstr(driver.description.message, "forbidden") != nullptr;
        if (driver.problem > SHOAL_POD_DELAYED || is_forbidden) {
            return shoal_error_copy(error, &driver.description);
        }
        if (shoal_now_ms() >= deadline_ms) {
            return shoal_fail(error, SHOAL_DEADLINE_EXCEEDED,
                              "no driver after %g s (--start-timeout): %s",
                              (double)config->start_timeout_ms / 1e3, driver.description.message);
        }
        if (driver.problem == SHOAL_POD_DELAYED && caught_signal == 0 &&
            strcmp(reported.message, driver.description.message) != 0) {
            reported = driver.description;
            shoal_log(SHOAL_LOG_WARNING, "%s", reported.message);
        }
        poll(nullptr, 0, interval_ms);
    }
    return shoal_fail(error, SHOAL_CANCELLED, "the job was stopped before it started");
}

/* Sets `*may_exist` if the job may have left objects on the cluster. */
static shoal_code start_job(job_inputs *inputs, shoal_job_record *job, bool *may_exist,
                            shoal_error *error)
{
    SHOAL_TRY(choose_scope(inputs->job.config, job, error));
    json_t *service;
    shoal_code code =
        create_objects(job, shoal_kubernetes_build_service(&inputs->job), &service, error);
    *may_exist = code == SHOAL_OK || caught_signal != 0;
    SHOAL_TRY(code);
    code = create_dependents(inputs, job, service, error);
    json_decref(service);
    return code == SHOAL_OK ? wait_for_driver(inputs->job.config, job, error) : code;
}

static shoal_code submit_job(const shoal_job_config *config, shoal_job_record *job, int *signal,
                             shoal_error *error)
{
    job_inputs inputs;
    bool may_exist = false;
    set_stop_signal_handler(catch_signal);
    shoal_code code = read_inputs(config, job->secret, &inputs, error);
    if (code == SHOAL_OK) {
        code = start_job(&inputs, job, &may_exist, error);
    }
    free_inputs(&inputs);
    set_stop_signal_handler(SIG_DFL);
    *signal = caught_signal;

    shoal_error cleanup_error;
    if (code != SHOAL_OK && may_exist &&
        shoal_kubernetes_release(job, &cleanup_error) != SHOAL_OK) {
        shoal_log(SHOAL_LOG_WARNING, "%s", cleanup_error.message);
    }
    /* The terminal's signals also reach kubectl, which then fails. */
    return code != SHOAL_OK && *signal != 0
               ? shoal_fail(error, SHOAL_CANCELLED, "the job was stopped before it started")
               : code;
}

const shoal_backend shoal_kubernetes_backend = {
    .name = "kubernetes",
    .slot_supply = SHOAL_SLOTS_MANAGED,
    .uses_image = true,
    .check = shoal_kubernetes_check_config,
    .is_dry_run = is_dry_run,
    .print_submission = print_manifests,
    .submit = submit_job,
    .connect = shoal_kubernetes_connect,
    .query_status = shoal_kubernetes_query_status,
    .cancel = shoal_kubernetes_cancel,
    .release = shoal_kubernetes_release,
};
