#include "launch/backends/kubernetes/manifest.h"

#include <stdio.h>
#include <string.h>

#include "launch/backends/kubernetes/object.h"
#include "launch/backends/kubernetes/options.h"

#define RBAC_GROUP "rbac.authorization.k8s.io"

/* Leaves room in a DNS label for the job's id and two indexes. */
constexpr size_t ROLE_NAME_BYTES_MAX = 32;

/* The "restricted" standard forbids root, which is the user of most images. */
constexpr int DEFAULT_USER_ID = 65532;

/* The time that a pod has to exit after its task's grace period. */
constexpr int EXIT_TIMEOUT_S = 5;

constexpr int DRIVER_STARTUP_TIMEOUT_S = 300;

/* The fields of the user's pod spec that also apply to the driver. */
static const char *const DRIVER_TEMPLATE_FIELDS[] = {
    "affinity",    "dnsConfig",         "imagePullSecrets", "nodeSelector",
    "tolerations", "priorityClassName", "securityContext",
};

/* ---- Names ---- */

const char *shoal_kubernetes_format_host_name(const shoal_job_config *config, size_t role_index,
                                              uint32_t index,
                                              char name[SHOAL_KUBERNETES_NAME_BYTES])
{
    /* A role whose name is not valid in DNS, or could collide with another's, goes by its index. */
    const char *role = config->roles[role_index]->name;
    size_t length = strspn(role, "abcdefghijklmnopqrstuvwxyz0123456789");
    if (role[length] == '\0' && length <= ROLE_NAME_BYTES_MAX) {
        snprintf(name, SHOAL_KUBERNETES_NAME_BYTES, "%.32s-%u", role, index);
    } else {
        snprintf(name, SHOAL_KUBERNETES_NAME_BYTES, "role-%zu-%u", role_index, index);
    }
    return name;
}

const char *shoal_kubernetes_format_agent_name(const shoal_job_config *config, size_t role_index,
                                               uint32_t index,
                                               char name[SHOAL_KUBERNETES_NAME_BYTES])
{
    char host_name[SHOAL_KUBERNETES_NAME_BYTES];
    snprintf(name, SHOAL_KUBERNETES_NAME_BYTES, SHOAL_KUBERNETES_NAME "-%.40s", config->id,
             shoal_kubernetes_format_host_name(config, role_index, index, host_name));
    return name;
}

static json_t *build_name(const shoal_kubernetes_job *job, const char *suffix)
{
    return json_sprintf(SHOAL_KUBERNETES_NAME "%s", job->config->id, suffix);
}

static json_t *build_labels(const shoal_kubernetes_job *job, const char *component)
{
    return json_pack("{s:s, s:o, s:s*}", "app.kubernetes.io/name", "shoal",
                     "app.kubernetes.io/instance", build_name(job, ""),
                     "app.kubernetes.io/component", component);
}

/* ---- Composition. Each function releases the references that it is given. ---- */

/* Adds `overlay` to the object `base`: objects are merged, arrays are concatenated, and other
 * values are replaced. */
static bool merge_into(json_t *base, json_t *overlay)
{
    bool is_merged = json_is_object(base) && json_is_object(overlay);
    const char *key;
    json_t *value;
    json_object_foreach(overlay, key, value)
    {
        json_t *existing = json_object_get(base, key);
        if (json_is_object(existing) && json_is_object(value)) {
            is_merged &= merge_into(existing, value);
        } else if (json_is_array(existing) && json_is_array(value)) {
            is_merged &= json_array_extend(existing, value) == 0;
        } else {
            is_merged &= json_object_set_new(base, key, json_deep_copy(value)) == 0;
        }
    }
    return is_merged;
}

static json_t *merge_objects(json_t *base, json_t *overlay)
{
    bool is_merged = merge_into(base, overlay);
    json_decref(overlay);
    if (!is_merged) {
        json_decref(base);
    }
    return is_merged ? base : nullptr;
}

static json_t *build_object(const shoal_kubernetes_job *job, const char *api_version,
                            const char *kind, json_t *name, const char *component, json_t *fields)
{
    json_t *object = json_pack("{s:s, s:s, s:{s:o, s:o}}", "apiVersion", api_version, "kind", kind,
                               "metadata", "name", name, "labels", build_labels(job, component));
    if (job->owner_uid[0] != '\0') {
        object = merge_objects(object,
                               json_pack("{s:{s:[{s:s, s:s, s:o, s:s}]}}", "metadata",
                                         "ownerReferences", "apiVersion", "v1", "kind", "Service",
                                         "name", build_name(job, ""), "uid", job->owner_uid));
    }
    return merge_objects(object, fields);
}

/* ---- Pods ---- */

/* Returns a copy of the object at `path` in the user's template, or an empty one. */
static json_t *copy_template(const shoal_kubernetes_job *job, const char *path)
{
    json_t *value = shoal_kubernetes_get(job->pod_template, path);
    return json_is_object(value) ? json_deep_copy(value) : json_object();
}

/* Returns the fields that the "restricted" standard requires of every container. */
static json_t *build_container_restrictions()
{
    return json_pack("{s:{s:b, s:{s:[s]}}}", "securityContext", "allowPrivilegeEscalation", false,
                     "capabilities", "drop", "ALL");
}

/* Makes those fields the defaults of each element of `containers`. Returns nonzero on failure. */
static int restrict_containers(json_t *containers)
{
    int failed = 0;
    for (size_t i = 0; i < json_array_size(containers); i++) {
        json_t *container = json_array_get(containers, i);
        if (json_is_object(container)) {
            failed |= json_array_set_new(
                containers, i,
                merge_objects(build_container_restrictions(), json_incref(container)));
        }
    }
    return failed;
}

static json_t *build_container(const shoal_kubernetes_job *job, json_t *user_fields,
                               json_t *own_fields)
{
    json_t *defaults = json_pack(
        "{s:s, s:[{s:s, s:{s:{s:s}}}], s:[{s:s, s:s, s:b}, {s:s, s:s}]}",
        "terminationMessagePolicy", "FallbackToLogsOnError", "env", "name",
        SHOAL_KUBERNETES_POD_VARIABLE, "valueFrom", "fieldRef", "fieldPath", "metadata.name",
        "volumeMounts", "name", "shoal-job", "mountPath", SHOAL_KUBERNETES_BUNDLE_DIRECTORY,
        "readOnly", true, "name", "shoal-scratch", "mountPath", SHOAL_KUBERNETES_SCRATCH_DIRECTORY);
    defaults = merge_objects(defaults, build_container_restrictions());
    json_object_del(user_fields, "command");
    json_object_del(user_fields, "args");
    json_t *identity =
        json_pack("{s:s, s:s}", "name", SHOAL_KUBERNETES_CONTAINER, "image", job->config->image);
    return merge_objects(merge_objects(merge_objects(defaults, user_fields), own_fields), identity);
}

/* Builds a PodTemplateSpec from Shoal's defaults, then `user_spec`, and then `own_spec`. */
static json_t *build_pod(const shoal_kubernetes_job *job, const char *component, json_t *container,
                         json_t *user_spec, json_t *own_spec)
{
    json_t *defaults =
        json_pack("{s:[o], s:b, s:{s:b, s:i, s:i, s:{s:s}}, s:[{s:s, s:{s:o}}, {s:s, s:{}}]}",
                  "containers", container, "enableServiceLinks", false, "securityContext",
                  "runAsNonRoot", true, "runAsUser", DEFAULT_USER_ID, "runAsGroup", DEFAULT_USER_ID,
                  "seccompProfile", "type", "RuntimeDefault", "volumes", "name", "shoal-job",
                  "secret", "secretName", build_name(job, ""), "name", "shoal-scratch", "emptyDir");
    json_t *spec = merge_objects(merge_objects(merge_objects(defaults, user_spec), own_spec),
                                 json_pack("{s:o}", "subdomain", build_name(job, "")));
    json_t *metadata = json_pack(
        "{s:o, s:o}", "annotations", copy_template(job, "metadata.annotations"), "labels",
        merge_objects(copy_template(job, "metadata.labels"), build_labels(job, component)));
    return json_pack("{s:o, s:o}", "metadata", metadata, "spec", spec);
}

static json_t *build_resources(const shoal_role_config *role)
{
    json_t *amounts = json_object();
    if (role->cpus > 0) {
        amounts = merge_objects(amounts, json_pack("{s:o}", "cpu", json_sprintf("%u", role->cpus)));
    }
    if (role->memory_bytes > 0) {
        json_t *amount = json_sprintf("%zuMi", shoal_divide_up(role->memory_bytes, SHOAL_MIB));
        amounts = merge_objects(amounts, json_pack("{s:o}", "memory", amount));
    }
    if (role->gpus > 0) {
        amounts = merge_objects(
            amounts, json_pack("{s:o}", "nvidia.com/gpu", json_sprintf("%u", role->gpus)));
    }
    return json_pack("{s:o, s:o}", "requests", json_deep_copy(amounts), "limits", amounts);
}

static json_t *build_agent_pod(const shoal_kubernetes_job *job, size_t role_index, uint32_t index)
{
    const shoal_job_config *config = job->config;
    json_t *user_spec = copy_template(job, "spec");
    json_array_remove(json_object_get(user_spec, "containers"), 0);
    if (restrict_containers(json_object_get(user_spec, "containers")) != 0 ||
        restrict_containers(json_object_get(user_spec, "initContainers")) != 0) {
        json_decref(user_spec);
        return nullptr;
    }
    json_t *user_container = copy_template(job, "spec.containers.0");

    json_t *container = json_pack("{s:[s, s, o, o], s:o}", "command", "shoal", "kubernetes-agent",
                                  json_sprintf("%zu", role_index), json_sprintf("%u", index),
                                  "resources", build_resources(config->roles[role_index]));
    char host_name[SHOAL_KUBERNETES_NAME_BYTES];
    json_t *spec =
        json_pack("{s:s, s:s, s:I}", "restartPolicy", "Never", "hostname",
                  shoal_kubernetes_format_host_name(config, role_index, index, host_name),
                  "terminationGracePeriodSeconds",
                  (json_int_t)shoal_divide_up(config->grace_ms, 1000) + EXIT_TIMEOUT_S);
    if (json_object_get(user_spec, "serviceAccountName") == nullptr) {
        user_spec =
            merge_objects(json_pack("{s:b}", "automountServiceAccountToken", false), user_spec);
    }
    /* A container's own /dev/shm has 64 MB, which is too little for a DataLoader's workers. */
    if (shoal_kubernetes_find(json_object_get(user_container, "volumeMounts"), "mountPath",
                              "/dev/shm") == nullptr) {
        container = merge_objects(container, json_pack("{s:[{s:s, s:s}]}", "volumeMounts", "name",
                                                       "shoal-shm", "mountPath", "/dev/shm"));
        spec = merge_objects(spec, json_pack("{s:[{s:s, s:{s:s}}]}", "volumes", "name", "shoal-shm",
                                             "emptyDir", "medium", "Memory"));
    }
    if (!config->roles[role_index]->serve) {
        return build_pod(job, "agent", build_container(job, user_container, container), user_spec,
                         spec);
    }
    /* Servers prefer separate nodes, so that the copies of a shard are not lost together. */
    json_t *labels = json_pack("{s:o, s:o}", "app.kubernetes.io/instance", build_name(job, ""),
                               "shoal-server-role", json_sprintf("%zu", role_index));
    json_t *spread = json_pack("{s:{s:{s:[{s:i, s:{s:s, s:{s:O}}}]}}}", "affinity",
                               "podAntiAffinity", "preferredDuringSchedulingIgnoredDuringExecution",
                               "weight", 100, "podAffinityTerm", "topologyKey",
                               "kubernetes.io/hostname", "labelSelector", "matchLabels", labels);
    return merge_objects(build_pod(job, "agent", build_container(job, user_container, container),
                                   user_spec, merge_objects(spec, spread)),
                         json_pack("{s:{s:o}}", "metadata", "labels", labels));
}

/* Returns an object with those of the `count` `keys` that the user's template has at `path`. */
static json_t *select_fields(const shoal_kubernetes_job *job, const char *path,
                             const char *const *keys, size_t count)
{
    json_t *source = shoal_kubernetes_get(job->pod_template, path);
    json_t *selected = json_object();
    for (size_t i = 0; i < count; i++) {
        selected =
            merge_objects(selected, json_pack("{s:O*}", keys[i], json_object_get(source, keys[i])));
    }
    return selected;
}

static json_t *build_driver_pod(const shoal_kubernetes_job *job)
{
    static const char *const container_fields[] = {"imagePullPolicy", "securityContext"};
    json_t *container = build_container(
        job,
        select_fields(job, "spec.containers.0", container_fields, SHOAL_COUNT_OF(container_fields)),
        json_pack("{s:[s, s], s:{s:{s:s, s:s}, s:{s:s, s:s}}, s:{s:{s:i}, s:i, s:i}}", "command",
                  "shoal", "kubernetes-driver", "resources", "requests", "cpu", "100m", "memory",
                  "128Mi", "limits", "cpu", "1", "memory", "1Gi", "startupProbe", "tcpSocket",
                  "port", SHOAL_KUBERNETES_LOG_PORT, "periodSeconds", 1, "failureThreshold",
                  DRIVER_STARTUP_TIMEOUT_S));
    const char *account = shoal_kubernetes_get_option(job->config, "driver-service-account");
    json_t *spec = json_pack("{s:s, s:o, s:b}", "hostname", "driver", "serviceAccountName",
                             account != nullptr ? json_string(account) : build_name(job, "-driver"),
                             "automountServiceAccountToken", true);
    return build_pod(
        job, "driver", container,
        select_fields(job, "spec", DRIVER_TEMPLATE_FIELDS, SHOAL_COUNT_OF(DRIVER_TEMPLATE_FIELDS)),
        spec);
}

/* ---- Objects ---- */

/* Only ready pods are published, so that a name never resolves to a pod that is being replaced. */
json_t *shoal_kubernetes_build_service(const shoal_kubernetes_job *job)
{
    const shoal_kubernetes_job unowned = {job->config, job->pod_template, ""};
    return build_object(&unowned, "v1", "Service", build_name(job, ""), "driver",
                        json_pack("{s:{s:s, s:o}}", "spec", "clusterIP", "None", "selector",
                                  build_labels(job, nullptr)));
}

json_t *shoal_kubernetes_build_agent(const shoal_kubernetes_job *job, size_t role_index,
                                     uint32_t index)
{
    char name[SHOAL_KUBERNETES_NAME_BYTES];
    shoal_kubernetes_format_agent_name(job->config, role_index, index, name);
    return build_object(job, "batch/v1", "Job", json_string(name), "agent",
                        json_pack("{s:{s:i, s:o}}", "spec", "backoffLimit", 0, "template",
                                  build_agent_pod(job, role_index, index)));
}

static json_t *build_driver_rules(const shoal_kubernetes_job *job)
{
    return json_pack("{s:[{s:[s], s:[s], s:[s, s, s]}, {s:[s], s:[s, s], s:[s]},"
                     " {s:[s], s:[s], s:[o], s:[s, s]}, {s:[s], s:[s], s:[o], s:[s]}]}",
                     "rules", "apiGroups", "batch", "resources", "jobs", "verbs", "create", "list",
                     "delete", "apiGroups", "", "resources", "pods", "events", "verbs", "list",
                     "apiGroups", "", "resources", "secrets", "resourceNames",
                     build_name(job, "-state"), "verbs", "get", "patch", "apiGroups", "",
                     "resources", "services", "resourceNames", build_name(job, ""), "verbs",
                     "delete");
}

/* Appends the objects that give the driver its rights. Returns nonzero on failure. */
static int append_driver_account(const shoal_kubernetes_job *job, json_t *items)
{
    json_t *binding =
        json_pack("{s:[{s:s, s:o}], s:{s:s, s:s, s:o}}", "subjects", "kind", "ServiceAccount",
                  "name", build_name(job, "-driver"), "roleRef", "apiGroup", RBAC_GROUP, "kind",
                  "Role", "name", build_name(job, "-driver"));
    const struct {
        const char *api_version;
        const char *kind;
        json_t *fields;
    } objects[] = {
        {"v1", "ServiceAccount", json_object()},
        {RBAC_GROUP "/v1", "Role", build_driver_rules(job)},
        {RBAC_GROUP "/v1", "RoleBinding", binding},
    };
    int failed = 0;
    for (size_t i = 0; i < SHOAL_COUNT_OF(objects); i++) {
        failed |= json_array_append_new(
            items, build_object(job, objects[i].api_version, objects[i].kind,
                                build_name(job, "-driver"), "driver", objects[i].fields));
    }
    return failed;
}

json_t *shoal_kubernetes_build_dependents(const shoal_kubernetes_job *job,
                                          ProtobufCBinaryData bundle)
{
    const shoal_job_config *config = job->config;
    json_t *secret =
        json_pack("{s:b, s:{s:o}}", "immutable", true, "data", SHOAL_KUBERNETES_BUNDLE_KEY,
                  shoal_kubernetes_encode_bytes(bundle.data, bundle.len));
    json_t *items = json_pack(
        "[o, o]", build_object(job, "v1", "Secret", build_name(job, ""), "driver", secret),
        build_object(job, "v1", "Secret", build_name(job, "-state"), "driver", json_object()));
    int failed = 0;
    if (shoal_kubernetes_get_option(config, "driver-service-account") == nullptr) {
        failed |= append_driver_account(job, items);
    }
    for (size_t role_index = 0; role_index < config->n_roles; role_index++) {
        for (uint32_t index = 0; index < config->roles[role_index]->min_count; index++) {
            failed |=
                json_array_append_new(items, shoal_kubernetes_build_agent(job, role_index, index));
        }
    }
    /* The driver is last, since it would otherwise create the agents above by itself. */
    json_t *driver =
        json_pack("{s:{s:i, s:{s:o}, s:o}}", "spec", "replicas", 1, "selector", "matchLabels",
                  build_labels(job, "driver"), "template", build_driver_pod(job));
    failed |=
        json_array_append_new(items, build_object(job, "apps/v1", "ReplicaSet",
                                                  build_name(job, "-driver"), "driver", driver));
    if (failed) {
        json_decref(items);
        return nullptr;
    }
    return json_pack("{s:s, s:s, s:o}", "apiVersion", "v1", "kind", "List", "items", items);
}
