#include "launch/backends/kubernetes/agent_jobs.h"

#include "launch/backends/kubernetes/object.h"

#define AGENT_SELECTOR "?labelSelector=" SHOAL_KUBERNETES_SELECTOR("agent")

/* A missing Job or a conflict means that another request has already made the change. */
static void record_error(shoal_agent_batch *batch, const shoal_error *error)
{
    if (batch->error.code == SHOAL_OK && error->code != SHOAL_NOT_FOUND &&
        error->code != SHOAL_ABORTED) {
        batch->error = *error;
    }
}

/* The precondition keeps a replaced driver from deleting a newer Job of the same name. */
static shoal_code delete_job(const shoal_kubernetes_api *api, const json_t *job, shoal_error *error)
{
    json_t *options =
        json_pack("{s:s, s:{s:s}}", "propagationPolicy", "Background", "preconditions", "uid",
                  shoal_kubernetes_get_string(job, "metadata.uid"));
    const shoal_kubernetes_request request = {"DELETE", SHOAL_KUBERNETES_BATCH, .body = options};
    shoal_code code =
        options != nullptr
            ? shoal_kubernetes_api_call(api, &request, error, "jobs/%s",
                                        shoal_kubernetes_get_string(job, "metadata.name"))
            : shoal_fail_memory(error, "a request to the API server");
    json_decref(options);
    return code;
}

static void apply_changes(shoal_agent_batch *batch, const shoal_kubernetes_api *api)
{
    shoal_error error;
    for (size_t i = 0; i < json_array_size(batch->deletions) && batch->error.code == SHOAL_OK;
         i++) {
        if (delete_job(api, json_array_get(batch->deletions, i), &error) != SHOAL_OK) {
            record_error(batch, &error);
        }
    }
    for (size_t i = 0; i < json_array_size(batch->creations) && batch->error.code == SHOAL_OK;
         i++) {
        const shoal_kubernetes_request request = {"POST", SHOAL_KUBERNETES_BATCH,
                                                  .body = json_array_get(batch->creations, i)};
        if (shoal_kubernetes_api_call(api, &request, &error, "jobs") != SHOAL_OK) {
            record_error(batch, &error);
        }
    }
    json_array_clear(batch->deletions);
    json_array_clear(batch->creations);
}

/* Returns the agent whose Job `reference` identifies, or nullptr if that has been replaced. */
static json_t *find_agent(const json_t *agents, const json_t *reference)
{
    json_t *agent = json_object_get(agents, shoal_kubernetes_get_string(reference, "name"));
    return shoal_kubernetes_has_string(agent, "job.metadata.uid",
                                       shoal_kubernetes_get_string(reference, "uid"))
               ? agent
               : nullptr;
}

/* A Job reports a refused pod only in an event. */
static void add_refusals(json_t *agents, const shoal_kubernetes_api *api)
{
    json_t *events = nullptr;
    const shoal_kubernetes_request request = {"GET", SHOAL_KUBERNETES_CORE, .response = &events};
    (void)shoal_kubernetes_api_call(api, &request, nullptr,
                                    "events?fieldSelector=reason=FailedCreate");
    size_t i;
    json_t *event;
    json_array_foreach(json_object_get(events, "items"), i, event)
    {
        json_object_set(find_agent(agents, json_object_get(event, "involvedObject")), "refusal",
                        json_object_get(event, "message"));
    }
    json_decref(events);
}

/* Returns a new object as shoal_agent_batch.agents describes, or nullptr if allocation fails. */
static json_t *join_lists(const json_t *jobs, const json_t *pods, bool *lacks_pods)
{
    json_t *agents = json_object();
    int failed = 0;
    size_t pod_count = 0;
    size_t i;
    json_t *item;
    json_array_foreach(jobs, i, item)
    {
        failed |= json_object_set_new(agents, shoal_kubernetes_get_string(item, "metadata.name"),
                                      json_pack("{s:O}", "job", item));
    }
    json_array_foreach(pods, i, item)
    {
        json_t *agent =
            find_agent(agents, shoal_kubernetes_get(item, "metadata.ownerReferences.0"));
        if (agent != nullptr) {
            failed |= json_object_set(agent, "pod", item);
            pod_count++;
        }
    }
    *lacks_pods = pod_count < json_array_size(jobs);
    if (failed) {
        json_decref(agents);
    }
    return failed ? nullptr : agents;
}

void shoal_agent_batch_run(shoal_agent_batch *batch, const shoal_kubernetes_api *api,
                           const char *job_id)
{
    json_decref(batch->agents);
    batch->agents = nullptr;
    batch->error = (shoal_error){};
    apply_changes(batch, api);

    json_t *jobs = nullptr;
    json_t *pods = nullptr;
    const shoal_kubernetes_request list_jobs = {"GET", SHOAL_KUBERNETES_BATCH, .response = &jobs};
    const shoal_kubernetes_request list_pods = {"GET", SHOAL_KUBERNETES_CORE, .response = &pods};
    shoal_error error;
    bool lacks_pods = false;
    if (shoal_kubernetes_api_call(api, &list_jobs, &error, "jobs" AGENT_SELECTOR, job_id) !=
            SHOAL_OK ||
        shoal_kubernetes_api_call(api, &list_pods, &error, "pods" AGENT_SELECTOR, job_id) !=
            SHOAL_OK) {
        record_error(batch, &error);
    } else {
        batch->agents =
            join_lists(json_object_get(jobs, "items"), json_object_get(pods, "items"), &lacks_pods);
    }
    if (lacks_pods) {
        add_refusals(batch->agents, api);
    }
    json_decref(jobs);
    json_decref(pods);
}

void shoal_agent_batch_free(shoal_agent_batch *batch)
{
    json_decref(batch->deletions);
    json_decref(batch->creations);
    json_decref(batch->agents);
}
