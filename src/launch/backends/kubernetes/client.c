#include "launch/backends/kubernetes/client.h"

#include <signal.h>
#include <stdio.h>

#include "launch/backends/kubernetes/kubectl.h"
#include "launch/backends/kubernetes/object.h"
#include "launch/backends/kubernetes/tunnel.h"
#include "launch/job/job_status.h"

#define REQUEST_TIMEOUT "--request-timeout=30s"

static void inspect_object(const json_t *object, shoal_driver_pod *driver)
{
    const json_t *refusal = shoal_kubernetes_find_condition(object, "ReplicaFailure", "True");
    if (shoal_kubernetes_is_terminating(object) || shoal_kubernetes_has_pod_exited(object)) {
        return;
    }
    if (shoal_kubernetes_has_string(object, "kind", "Service")) {
        driver->has_job = true;
    } else if (refusal != nullptr) {
        driver->problem = SHOAL_POD_DELAYED;
        shoal_kubernetes_describe_refusal(shoal_kubernetes_get_string(refusal, "message"),
                                          &driver->description);
    } else if (shoal_kubernetes_find_condition(object, "Ready", "True") != nullptr) {
        snprintf(driver->name, sizeof driver->name, "%s",
                 shoal_kubernetes_get_string(object, "metadata.name"));
    } else if (shoal_kubernetes_has_string(object, "kind", "Pod")) {
        driver->problem = shoal_kubernetes_diagnose_pod(object, nullptr, &driver->description);
    }
}

shoal_code shoal_kubernetes_find_driver(const shoal_job_record *job, shoal_driver_pod *out,
                                        shoal_error *error)
{
    char selector[160];
    snprintf(selector, sizeof selector, "--selector=" SHOAL_KUBERNETES_SELECTOR("driver"), job->id);
    const char *arguments[] = {
        "get", "services,replicasets,pods", selector, "--output=json", REQUEST_TIMEOUT, nullptr};
    json_t *list;
    SHOAL_TRY(shoal_kubectl_run(
        &(shoal_kubectl_command){job->backend_job_id, .arguments = arguments}, &list, error));
    *out = (shoal_driver_pod){};
    const json_t *items = json_object_get(list, "items");
    for (size_t i = 0; i < json_array_size(items); i++) {
        inspect_object(json_array_get(items, i), out);
    }
    json_decref(list);
    shoal_error_set(&out->description, SHOAL_UNAVAILABLE, "the driver's pod %s",
                    out->problem != SHOAL_POD_HEALTHY ? out->description.message : "is starting");
    return SHOAL_OK;
}

shoal_code shoal_kubernetes_connect(shoal_job_record *job, shoal_error *error)
{
    if (shoal_kubernetes_tunnel_reuse(job)) {
        return SHOAL_OK;
    }
    shoal_kubernetes_tunnel_close(job);
    if (job->backend_job_id[0] == '\0') {
        return shoal_fail(error, SHOAL_NOT_FOUND, "job %s is not on the cluster", job->id);
    }
    shoal_driver_pod driver;
    SHOAL_TRY(shoal_kubernetes_find_driver(job, &driver, error));
    return driver.name[0] != '\0' ? shoal_kubernetes_tunnel_open(job, driver.name, error)
                                  : shoal_error_copy(error, &driver.description);
}

/* An API server that does not respond is no error, since the job continues without its client. */
shoal_code shoal_kubernetes_query_status(shoal_job_record *job, json_t *status, shoal_error *error)
{
    shoal_kubernetes_tunnel_close(job); /* It may lead to a pod that has been replaced. */
    shoal_driver_pod driver;
    shoal_error cause;
    if (shoal_kubernetes_find_driver(job, &driver, &cause) != SHOAL_OK) {
        /* The driver may be healthy, so the deadline is consumed here and its state discarded. */
        shoal_status_apply_driver_deadline(status);
        json_object_del(status, "remaining_ms");
        shoal_status_set_state(status, "unreachable", cause.message);
        return cause.code == SHOAL_FAILED_PRECONDITION ? shoal_error_copy(error, &cause) : SHOAL_OK;
    }
    if (!driver.has_job) {
        /* This state is not saved, since KUBECONFIG may now give the context another cluster. */
        shoal_status_set_state(status, "lost", "its Service has been deleted");
    } else if (driver.name[0] == '\0') {
        shoal_status_set_state(status, "pending", driver.description.message);
    } else {
        shoal_status_set_state(status, "unreachable", "the driver's pod does not respond");
    }
    return SHOAL_OK;
}

static shoal_code delete_service(const shoal_job_record *job, shoal_error *error)
{
    char name[SHOAL_KUBERNETES_NAME_BYTES];
    snprintf(name, sizeof name, SHOAL_KUBERNETES_NAME, job->id);
    const char *arguments[] = {"delete",       "service",       name,   "--ignore-not-found",
                               "--wait=false", REQUEST_TIMEOUT, nullptr};
    shoal_code code = shoal_kubectl_run(
        &(shoal_kubectl_command){job->backend_job_id, .arguments = arguments}, nullptr, error);
    if (code != SHOAL_OK) {
        shoal_error_prefix(error, "cannot delete the Service %s", name);
    }
    return code;
}

shoal_code shoal_kubernetes_cancel(const shoal_job_record *job, shoal_error *error)
{
    if (job->backend_job_id[0] == '\0') {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "job %s is still being submitted", job->id);
    }
    SHOAL_TRY(delete_service(job, error));
    shoal_status_save_stopped(job, SIGTERM);
    return SHOAL_OK;
}

shoal_code shoal_kubernetes_release(shoal_job_record *job, shoal_error *error)
{
    shoal_kubernetes_tunnel_close(job);
    if (job->backend_job_id[0] == '\0') {
        return SHOAL_OK;
    }
    SHOAL_TRY(delete_service(job, error));
    job->backend_job_id[0] = '\0';
    return shoal_job_record_save(job, error);
}
