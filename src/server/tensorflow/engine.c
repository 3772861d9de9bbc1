#include "server/tensorflow/engine.h"

#include <errno.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/cpu_limit.h"
#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"
#include "rpc/net/socket.h"
#include "server/tensorflow/child/protocol.h"
#include "server/tensorflow/find_library.h"
#include "server/tensorflow/spawn.h"
#include "server/tensorflow/tls_proxy.h"

/* Loading a 1 GB library from a shared file system can be slow. */
constexpr int START_TIMEOUT_S = 300;
constexpr int SEND_TIMEOUT_S = 2;

typedef struct tensorflow_engine {
    const shoal_engine_config *config;
    char library[PATH_MAX];
    int channel;
    shoal_tls_proxy *tls_proxy; /* nullptr if the server has no secret. */

    /* Spawns the child process and reaps it. The child is killed when this thread exits, and hence
     * when the process does. It inherits the thread's blocked signals, so only the host program
     * handles a SIGTERM or SIGINT sent to the process group. */
    pthread_t monitor_thread;
    sem_t started;
    shoal_error start_result;
    atomic_bool is_stopping;
} tensorflow_engine;

/* Writes the ServerDef to a memory file. Appends `protocol: "grpc"`, which TensorFlow requires and
 * Shoal does not. */
static shoal_code store_definition(const shoal_engine_config *config, int *out, shoal_error *error)
{
    static const char protocol_field[] = "\x2A\x04grpc";
    SHOAL_TRY(shoal_create_memory_file(config->settings->definition,
                                       config->settings->definition_bytes, out, error));
    if (write(*out, protocol_field, strlen(protocol_field)) < 0) {
        close(*out);
        return shoal_fail_memory(error, "the server's definition");
    }
    return SHOAL_OK;
}

static shoal_code start_child(tensorflow_engine *self, pid_t *pid, shoal_error *error)
{
    int definition = -1;
    int socket_fds[2];
    SHOAL_TRY(store_definition(self->config, &definition, error));
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, socket_fds) != 0) {
        shoal_code code =
            shoal_fail_errno(error, errno, "cannot create a socket pair for TensorFlow's server");
        close(definition);
        return code;
    }
    self->channel = socket_fds[0];
    setsockopt(self->channel, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = START_TIMEOUT_S},
               sizeof(struct timeval));
    setsockopt(self->channel, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){.tv_sec = SEND_TIMEOUT_S},
               sizeof(struct timeval));

    char port[sizeof "65535"];
    snprintf(port, sizeof port, "%u", self->config->port);
    char cpu_count[sizeof "18446744073709551615"];
    snprintf(cpu_count, sizeof cpu_count, "%zu", shoal_get_cpu_count());
    const char *arguments[] = {SHOAL_CHILD_NAME, "serve", self->library, port, cpu_count, nullptr};
    shoal_redirection redirections[] = {{socket_fds[1], SHOAL_CHILD_CHANNEL_FD},
                                        {definition, STDIN_FILENO}};
    shoal_code code =
        shoal_spawn_program(arguments, redirections, SHOAL_COUNT_OF(redirections), pid, error);
    close(socket_fds[1]);
    close(definition);
    return code;
}

/* Kills the child if it is running, reaps it, and describes its exit status in `error`. */
static void terminate_child(pid_t pid, shoal_error *error)
{
    kill(pid, SIGKILL);
    int status = shoal_reap_program(pid);
    if (WIFSIGNALED(status)) {
        shoal_error_set(error, SHOAL_INTERNAL, "TensorFlow's server was killed by signal %d",
                        WTERMSIG(status));
    } else {
        shoal_error_set(error, SHOAL_INTERNAL, "TensorFlow's server exited with status %d",
                        WEXITSTATUS(status));
    }
}

static shoal_code receive_start_result(const tensorflow_engine *self, pid_t pid,
                                       shoal_error *result)
{
    ssize_t received = TEMP_FAILURE_RETRY(recv(self->channel, result, sizeof *result, 0));
    if (received < 0 && errno == EAGAIN) {
        shoal_error_set(result, SHOAL_DEADLINE_EXCEEDED,
                        "TensorFlow's server did not start within %d s", START_TIMEOUT_S);
    } else if (received != sizeof *result) {
        terminate_child(pid, result);
        return result->code;
    }
    if (result->code != SHOAL_OK) {
        terminate_child(pid, nullptr);
    }
    return result->code;
}

static void *monitor_child(void *argument)
{
    tensorflow_engine *self = argument;
    pid_t pid = 0;
    bool has_started = start_child(self, &pid, &self->start_result) == SHOAL_OK &&
                       receive_start_result(self, pid, &self->start_result) == SHOAL_OK;
    sem_post(&self->started);
    if (!has_started) {
        return nullptr;
    }

    /* The child sends nothing more, so poll() returns when it exits or the channel is shut down. */
    (void)TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = self->channel, .events = POLLIN}, 1, -1));
    shoal_error exit_reason;
    terminate_child(pid, &exit_reason);
    if (!atomic_load(&self->is_stopping)) {
        self->config->on_failure(self->config->context, &exit_reason);
    }
    return nullptr;
}

/* Takes ownership of `fd`. */
static void send_connection(void *instance, int fd)
{
    const tensorflow_engine *self = instance;
    shoal_fd_message message;
    shoal_fd_message_init(&message);
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
    *rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    if (TEMP_FAILURE_RETRY(sendmsg(self->channel, &message.header, MSG_NOSIGNAL)) < 0) {
        shoal_log(SHOAL_LOG_WARNING, "dropped a connection: cannot pass it to TensorFlow's server");
    }
    close(fd);
}

static void stop_engine(void *instance)
{
    tensorflow_engine *self = instance;
    atomic_store(&self->is_stopping, true);
    shoal_tls_proxy_stop(self->tls_proxy);
    if (self->channel >= 0) {
        shutdown(self->channel, SHUT_RDWR);
    }
    pthread_join(self->monitor_thread, nullptr);
    if (self->channel >= 0) {
        close(self->channel);
    }
    sem_destroy(&self->started);
    free(self);
}

static shoal_code start_engine(const shoal_engine_config *config, void **instance,
                               shoal_error *error)
{
    tensorflow_engine *self = calloc(1, sizeof *self);
    if (self == nullptr) {
        return shoal_fail_memory(error, "an engine");
    }
    self->config = config;
    self->channel = -1;
    sem_init(&self->started, 0, 0);

    shoal_code code =
        shoal_libtensorflow_find(config->settings->libtensorflow, self->library, error);
    if (code == SHOAL_OK) {
        code =
            shoal_thread_start(&self->monitor_thread, "shoal-monitor", monitor_child, self, error);
    }
    if (code != SHOAL_OK) {
        free(self);
        return code;
    }

    (void)TEMP_FAILURE_RETRY(sem_wait(&self->started));
    if (self->start_result.code != SHOAL_OK) {
        code = shoal_error_copy(error, &self->start_result);
    } else if (config->settings->has_secret) {
        code = shoal_tls_proxy_start(&config->settings->job_secret, send_connection, self,
                                     &self->tls_proxy, error);
    }
    if (code != SHOAL_OK) {
        stop_engine(self);
        return code;
    }
    *instance = self;
    return SHOAL_OK;
}

static void adopt_connection(void *instance, int fd)
{
    const tensorflow_engine *self = instance;
    shoal_socket_tune(fd);
    if (self->tls_proxy != nullptr) {
        shoal_tls_proxy_adopt(self->tls_proxy, fd);
    } else {
        send_connection(instance, fd);
    }
}

const shoal_engine_ops shoal_tensorflow_engine = {
    .start = start_engine, .adopt_connection = adopt_connection, .stop = stop_engine};
