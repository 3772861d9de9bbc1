/* kubectl exits when a forwarded connection is refused, as the driver's port does once the job has
 * ended. The log service's port therefore has a kubectl of its own. */
#include "launch/backends/kubernetes/tunnel.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "launch/backends/kubernetes/kubectl.h"
#include "launch/backends/kubernetes/manifest.h"

#define LOCAL_HOST "127.0.0.1"
#define READY_PREFIX "Forwarding from " LOCAL_HOST ":"

constexpr uint64_t OPEN_TIMEOUT_MS = 30000;
constexpr int POLL_INTERVAL_MS = 10;

enum {
    DRIVER_FORWARD,
    LOG_FORWARD,
    FORWARD_COUNT
};

static struct {
    pid_t owner;
    char job_id[sizeof((shoal_job_record){}).id];
    size_t started_count;
    shoal_kubectl processes[FORWARD_COUNT];
    uint16_t local_ports[FORWARD_COUNT];
} tunnel;

static void set_addresses(shoal_job_record *job)
{
    job->encryption = SHOAL_ENCRYPTION_ALWAYS;
    shoal_host_port_format(LOCAL_HOST, tunnel.local_ports[DRIVER_FORWARD], job->driver_address);
    shoal_host_port_format(LOCAL_HOST, tunnel.local_ports[LOG_FORWARD], job->log_service_address);
}

bool shoal_kubernetes_tunnel_reuse(shoal_job_record *job)
{
    bool is_open = tunnel.started_count == FORWARD_COUNT && tunnel.owner == getpid() &&
                   strcmp(tunnel.job_id, job->id) == 0;
    for (size_t i = 0; is_open && i < FORWARD_COUNT; i++) {
        is_open = shoal_kubectl_is_running(&tunnel.processes[i]);
    }
    if (is_open) {
        set_addresses(job);
    }
    return is_open;
}

/* In a fork, the processes are not children, and so count as having exited. */
void shoal_kubernetes_tunnel_close(shoal_job_record *job)
{
    while (tunnel.started_count > 0) {
        shoal_kubectl_close(&tunnel.processes[--tunnel.started_count]);
    }
    job->driver_address[0] = job->log_service_address[0] = '\0';
}

static shoal_code wait_for_port(shoal_kubectl *process, uint16_t *port, shoal_error *error)
{
    for (uint64_t deadline_ms = shoal_now_ms() + OPEN_TIMEOUT_MS; shoal_now_ms() < deadline_ms;) {
        if (!shoal_kubectl_is_running(process)) {
            return shoal_kubectl_get_error(process, error);
        }
        char text[256] = "";
        const char *line = pread(process->stdout_fd, text, sizeof text - 1, 0) > 0
                               ? strstr(text, READY_PREFIX)
                               : nullptr;
        if (line != nullptr && strchr(line, '\n') != nullptr) {
            *port = (uint16_t)strtoul(line + strlen(READY_PREFIX), nullptr, 10);
            return SHOAL_OK;
        }
        poll(nullptr, 0, POLL_INTERVAL_MS);
    }
    return shoal_fail(error, SHOAL_DEADLINE_EXCEEDED,
                      "kubectl port-forward did not start within %g s",
                      (double)OPEN_TIMEOUT_MS / 1e3);
}

static shoal_code start_forwards(const shoal_job_record *job, const char *pod_name,
                                 shoal_error *error)
{
    const uint16_t pod_ports[] = {[DRIVER_FORWARD] = SHOAL_KUBERNETES_DRIVER_PORT,
                                  [LOG_FORWARD] = SHOAL_KUBERNETES_LOG_PORT};
    for (size_t i = 0; i < FORWARD_COUNT; i++) {
        char ports[sizeof ":65535"];
        snprintf(ports, sizeof ports, ":%u", pod_ports[i]);
        const char *arguments[] = {"port-forward", "--address", LOCAL_HOST,
                                   pod_name,       ports,       nullptr};
        const shoal_kubectl_command command = {job->backend_job_id, arguments,
                                               .is_background = true};
        SHOAL_TRY(shoal_kubectl_start(&command, &tunnel.processes[i], error));
        tunnel.started_count++;
    }
    for (size_t i = 0; i < FORWARD_COUNT; i++) {
        SHOAL_TRY(wait_for_port(&tunnel.processes[i], &tunnel.local_ports[i], error));
    }
    return SHOAL_OK;
}

shoal_code shoal_kubernetes_tunnel_open(shoal_job_record *job, const char *pod_name,
                                        shoal_error *error)
{
    shoal_kubernetes_tunnel_close(job);
    tunnel.owner = getpid();
    memcpy(tunnel.job_id, job->id, sizeof tunnel.job_id);
    shoal_code code = start_forwards(job, pod_name, error);
    if (code == SHOAL_OK) {
        set_addresses(job);
    } else {
        shoal_kubernetes_tunnel_close(job);
    }
    return code;
}
