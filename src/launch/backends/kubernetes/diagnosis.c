#include "launch/backends/kubernetes/diagnosis.h"

#include <stdio.h>
#include <string.h>

#include "launch/backends/kubernetes/manifest.h"
#include "launch/backends/kubernetes/object.h"

#define TEMPLATE_OPTION "--submit-option pod-template=FILE"

/* How much of the cluster's own message is quoted, so that the advice after it is not cut off. */
#define QUOTE "%.220s"

#define DESCRIBE(problem, description, ...) \
    (shoal_error_set(description, SHOAL_UNAVAILABLE, __VA_ARGS__), problem)

/* Returns whether `text` contains one of the null-terminated `phrases`, in any case. */
static bool contains_any(const char *text, const char *const *phrases)
{
    while (*phrases != nullptr && strcasestr(text, *phrases) == nullptr) {
        phrases++;
    }
    return *phrases != nullptr;
}

bool shoal_kubernetes_has_pod_exited(const json_t *pod)
{
    return shoal_kubernetes_has_string(pod, "status.phase", "Succeeded") ||
           shoal_kubernetes_has_string(pod, "status.phase", "Failed");
}

void shoal_kubernetes_describe_refusal(const char *message, shoal_error *description)
{
    const char *cause = strstr(message, "forbidden: ");
    shoal_error_set(description, SHOAL_UNAVAILABLE, "cannot be created: " QUOTE "; %s",
                    cause != nullptr ? cause + strlen("forbidden: ") : message,
                    contains_any(message, (const char *[]){"quota", "usage per", nullptr})
                        ? "change -n, --cpus, --memory or --gpus to fit the namespace's limits"
                        : "check " TEMPLATE_OPTION);
}

static shoal_pod_problem describe_scheduling(const char *message, const char *role,
                                             shoal_error *description)
{
    static const char *const advice_by_cause[][2] = {
        {"Insufficient nvidia.com/gpu", "lower --gpus or -n"},
        {"Insufficient memory", "lower --memory or -n"},
        {"Insufficient cpu", "lower --cpus or -n"},
        {"", "check the tolerations, node selector and volumes of " TEMPLATE_OPTION},
    };
    size_t index = 0;
    while (strstr(message, advice_by_cause[index][0]) == nullptr) {
        index++;
    }
    bool needs_capacity = role == nullptr && advice_by_cause[index][0][0] != '\0';
    /* The rest of the message is about the preemption of other pods. */
    int length =
        (int)shoal_min(strstr(message, ". ") != nullptr ? (size_t)(strstr(message, ". ") - message)
                                                        : strlen(message),
                       220);
    return DESCRIBE(
        SHOAL_POD_DELAYED, description, "cannot be scheduled: %.*s; %s", length, message,
        needs_capacity ? "it waits for a node with free capacity" : advice_by_cause[index][1]);
}

static shoal_pod_problem describe_waiting(const json_t *container, shoal_error *description)
{
    static const char *const permanent_pull_errors[] = {
        "not found",    "manifest unknown", "denied",    "unauthorized",
        "no match for", "InvalidImageName", "NeverPull", nullptr};
    const char *reason = shoal_kubernetes_get_string(container, "state.waiting.reason");
    const char *message = shoal_kubernetes_get_string(container, "state.waiting.message");
    if (strstr(reason, "Image") != nullptr) {
        bool is_permanent = contains_any(message, permanent_pull_errors) ||
                            contains_any(reason, permanent_pull_errors);
        return DESCRIBE(is_permanent ? SHOAL_POD_CANNOT_RUN : SHOAL_POD_DELAYED, description,
                        "cannot pull its image: " QUOTE
                        "; check --image, and the imagePullSecrets of " TEMPLATE_OPTION,
                        message);
    }
    if (strstr(reason, "CreateContainer") != nullptr) {
        return DESCRIBE(SHOAL_POD_DELAYED, description,
                        "cannot start: " QUOTE "; check " TEMPLATE_OPTION, message);
    }
    return SHOAL_POD_HEALTHY;
}

static shoal_pod_problem describe_exit(const json_t *pod, const json_t *exit, const char *role,
                                       shoal_error *description)
{
    if (shoal_kubernetes_has_string(exit, "reason", "OOMKilled")) {
        const char *limit =
            shoal_kubernetes_get_string(pod, "spec.containers.0.resources.limits.memory");
        if (role == nullptr) {
            return DESCRIBE(SHOAL_POD_OUT_OF_MEMORY, description, "ran out of memory");
        }
        return DESCRIBE(SHOAL_POD_OUT_OF_MEMORY, description,
                        "was killed for exceeding %s%s; raise --memory %s=SIZE",
                        limit[0] != '\0' ? "its memory limit of " : "its node's memory", limit,
                        role);
    }
    const char *message = shoal_kubernetes_get_string(exit, "message");
    if (shoal_kubernetes_has_string(exit, "reason", "StartError") ||
        shoal_kubernetes_has_string(exit, "reason", "ContainerCannotRun") ||
        strstr(message, "unknown command 'kubernetes-") != nullptr) {
        return DESCRIBE(
            SHOAL_POD_CANNOT_RUN, description,
            "cannot start: " QUOTE "; --image needs this version of 'shoal' on its PATH", message);
    }
    json_int_t status = json_integer_value(json_object_get(exit, "exitCode"));
    if (status == 0) {
        return SHOAL_POD_HEALTHY;
    }
    /* The message is the end of the container's output. */
    size_t end = strlen(message);
    end -= end > 0 && message[end - 1] == '\n';
    const char *newline = memrchr(message, '\n', end);
    const char *line = newline != nullptr ? newline + 1 : message;
    return DESCRIBE(SHOAL_POD_FAILED, description, "exited with status %lld%s%.*s", status,
                    end > 0 ? ": " : "", (int)(message + end - line), line);
}

shoal_pod_problem shoal_kubernetes_diagnose_pod(const json_t *pod, const char *role,
                                                shoal_error *description)
{
    const json_t *disruption = shoal_kubernetes_find_condition(pod, "DisruptionTarget", "True");
    bool is_terminating = shoal_kubernetes_is_terminating(pod);
    if (disruption != nullptr && (is_terminating || shoal_kubernetes_has_pod_exited(pod))) {
        return DESCRIBE(SHOAL_POD_DISRUPTED, description, "was evicted: " QUOTE,
                        shoal_kubernetes_get_string(disruption, "message"));
    }
    if (is_terminating) {
        return DESCRIBE(SHOAL_POD_DISRUPTED, description, "was deleted");
    }
    const json_t *unscheduled = shoal_kubernetes_find_condition(pod, "PodScheduled", "False");
    if (unscheduled != nullptr) {
        return describe_scheduling(shoal_kubernetes_get_string(unscheduled, "message"), role,
                                   description);
    }
    const json_t *container = shoal_kubernetes_find(
        shoal_kubernetes_get(pod, "status.containerStatuses"), "name", SHOAL_KUBERNETES_CONTAINER);
    const json_t *exit = shoal_kubernetes_get(container, "state.terminated");
    if (shoal_kubernetes_has_string(container, "state.waiting.reason", "CrashLoopBackOff") ||
        shoal_kubernetes_has_string(container, "state.waiting.reason", "RunContainerError")) {
        exit = shoal_kubernetes_get(container, "lastState.terminated");
    }
    /* Only the kubelet sets a reason for the whole pod, when it rejects or evicts it. */
    if (shoal_kubernetes_has_string(pod, "status.phase", "Failed") &&
        (exit == nullptr || shoal_kubernetes_get(pod, "status.reason") != nullptr)) {
        return DESCRIBE(SHOAL_POD_FAILED, description, "failed: " QUOTE,
                        shoal_kubernetes_get_string(pod, "status.message"));
    }
    return exit != nullptr ? describe_exit(pod, exit, role, description)
                           : describe_waiting(container, description);
}
