#include "launch/backends/yarn/client.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "launch/agent/process.h"
#include "launch/backends/yarn/jvm.h"
#include "launch/util/main_loop.h"
#include "launch/util/signals.h"

constexpr int STDERR_TAIL_BYTES = 1500;

/* Returns the environment variable `name`, or nullptr if it is unset or empty. */
static const char *get_nonempty_env(const char *name)
{
    const char *value = getenv(name);
    return value != nullptr && value[0] != '\0' ? value : nullptr;
}

static shoal_code find_jar(char jar[PATH_MAX], shoal_error *error)
{
    const char *configured = get_nonempty_env("SHOAL_YARN_JAR");
    if (configured != nullptr) {
        return realpath(configured, jar) != nullptr
                   ? SHOAL_OK
                   : shoal_fail_errno(error, errno, "SHOAL_YARN_JAR: cannot use %s", configured);
    }
    const char *command = shoal_get_executable_path();
    char installed[PATH_MAX];
    snprintf(installed, sizeof installed, "%.*s../share/shoal/shoal-yarn.jar",
             (int)(basename(command) - command), command);
    char built[PATH_MAX];
    snprintf(built, sizeof built, "%s/.m2/repository/dev/shoal/shoal-yarn/%s/shoal-yarn-%s.jar",
             get_nonempty_env("HOME") != nullptr ? get_nonempty_env("HOME") : "", SHOAL_VERSION,
             SHOAL_VERSION);
    if (realpath(installed, jar) == nullptr && realpath(built, jar) == nullptr) {
        return shoal_fail(error, SHOAL_NOT_FOUND,
                          "--on yarn needs %s; build it with 'mvn -f java/pom.xml install', or "
                          "set SHOAL_YARN_JAR to its path",
                          installed);
    }
    return SHOAL_OK;
}

static const char CLASS_PATH_COMMAND[] =
    "\"${HADOOP_HOME:+$HADOOP_HOME/bin/}hadoop\" classpath 2>/dev/null";

/* Prints the JVM options that the `yarn` command takes from the environment and from its
 * configuration scripts, which require bash. No Hadoop command prints them. */
static const char JVM_OPTIONS_COMMAND[] =
    "bash -c '"
    "for script in \"${HADOOP_CONF_DIR:-$HADOOP_HOME/etc/hadoop}\"/{hadoop,yarn}-env.sh; do"
    "  [ -r \"$script\" ] && . \"$script\";"
    "done;"
    "set -f +eu; echo;"
    "native=$HADOOP_HOME/lib/native;"
    "[ -d \"$native\" ] && printf \"%s \" \"-Djava.library.path=$native\";"
    "echo ${YARN_OPTS:-$HADOOP_OPTS} ${YARN_CLIENT_OPTS:-$HADOOP_CLIENT_OPTS}"
    "' </dev/null 2>/dev/null";

/* Returns the last line that the shell command `command` prints, which the caller frees, or nullptr
 * if it fails. Warnings may precede that line. */
static char *read_last_line(const char *command)
{
    /* NOLINTNEXTLINE(bugprone-command-processor): the commands are constants. */
    FILE *output = popen(command, "re");
    if (output == nullptr) {
        return nullptr;
    }
    char *last = nullptr;
    char *line = nullptr;
    for (size_t capacity = 0; getline(&line, &capacity, output) > 0;) {
        free(last);
        last = strndup(line, strcspn(line, "\n"));
    }
    free(line);
    if (pclose(output) != 0) {
        free(last);
        return nullptr;
    }
    return last;
}

/* Without yarn-site.xml, Hadoop would silently use its defaults and connect to this host. */
static shoal_code check_configuration(const char *directory, shoal_error *error)
{
    if (directory == nullptr) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                          "--on yarn needs HADOOP_CONF_DIR, the directory of yarn-site.xml");
    }
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/yarn-site.xml", directory);
    return access(path, R_OK) == 0
               ? SHOAL_OK
               : shoal_fail_errno(error, errno, "HADOOP_CONF_DIR: cannot read %s", path);
}

shoal_code shoal_yarn_client_open(shoal_yarn_client *client, shoal_error *error)
{
    *client = (shoal_yarn_client){};
    SHOAL_TRY(find_jar(client->jar, error));

    /* If the `hadoop` command works, its class path already includes its configuration. */
    client->hadoop_class_path = read_last_line(CLASS_PATH_COMMAND);
    client->jvm_options = read_last_line(JVM_OPTIONS_COMMAND);
    const char *configuration = get_nonempty_env("HADOOP_CONF_DIR");
    if (configuration != nullptr || client->hadoop_class_path == nullptr) {
        SHOAL_TRY(check_configuration(configuration, error));
    }
    if (client->hadoop_class_path == nullptr) {
        const char *configured = get_nonempty_env("HADOOP_CLASSPATH");
        if (configured == nullptr) {
            return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                              "--on yarn needs Hadoop's jars, and 'hadoop classpath' failed: put a "
                              "working 'hadoop' on PATH, or set HADOOP_HOME or HADOOP_CLASSPATH");
        }
        client->hadoop_class_path = strdup(configured);
    }
    if (client->hadoop_class_path == nullptr ||
        asprintf(&client->class_path, "%s:%s%s%s", client->jar, configuration ? configuration : "",
                 configuration ? ":" : "", client->hadoop_class_path) < 0) {
        client->class_path = nullptr;
        return shoal_fail_memory(error, "Hadoop's class path");
    }
    return SHOAL_OK;
}

void shoal_yarn_client_close(shoal_yarn_client *client)
{
    free(client->hadoop_class_path);
    free(client->class_path);
    free(client->jvm_options);
}

typedef struct client_session {
    const char *jar;
    shoal_jvm jvm;
    shoal_signal_watcher signals;
    int signal;
    shoal_yarn_line_handler *handler;
    void *context;
    bool has_response;
    shoal_error error;
} client_session;

static void report_incompatible_jar(client_session *self)
{
    shoal_error_set(&self->error, SHOAL_FAILED_PRECONDITION,
                    "%s is not the shoal-yarn.jar of this shoal command; rebuild it with 'mvn -f "
                    "java/pom.xml install', or set SHOAL_YARN_JAR to the matching jar",
                    self->jar);
}

static void on_line(void *context, const char *verb, char *rest)
{
    client_session *self = context;
    if (strcmp(verb, "error") == 0) {
        shoal_error_set(&self->error, SHOAL_FAILED_PRECONDITION, "YARN: %s", rest);
    } else if (strcmp(verb, "incompatible") == 0) {
        report_incompatible_jar(self);
    } else if (strcmp(verb, "stopped") == 0) {
        shoal_error_set(&self->error, SHOAL_CANCELLED, "%s", rest);
    } else if (strcmp(verb, "notice") == 0) {
        shoal_log(SHOAL_LOG_INFO, "%s", rest);
    } else if (strcmp(verb, "warning") == 0) {
        shoal_log(SHOAL_LOG_WARNING, "%s", rest);
    } else {
        self->has_response |= self->handler(self->context, verb, rest);
    }
}

static void on_jvm_close(void *)
{
}

/* Closing stdin makes the JVM roll back the submission. A second signal terminates this process,
 * and the JVM completes the rollback regardless. */
static void on_stop_signal(void *context, int signal)
{
    client_session *self = context;
    self->signal = signal;
    shoal_signal_watcher_close(&self->signals);
    shoal_jvm_close_stdin(&self->jvm);
}

/* Sets `self->error` to the tail of the JVM's stderr. Hadoop's log is verbose, so it is shown only
 * if the JVM sent neither a response nor an error. */
static void report_missing_response(client_session *self, int stderr_fd)
{
    char tail[STDERR_TAIL_BYTES + 1];
    off_t end = lseek(stderr_fd, 0, SEEK_END);
    ssize_t size = pread(stderr_fd, tail, STDERR_TAIL_BYTES,
                         end > STDERR_TAIL_BYTES ? end - STDERR_TAIL_BYTES : 0);
    while (size > 0 && tail[size - 1] == '\n') {
        size--;
    }
    tail[size > 0 ? size : 0] = '\0';
    /* The jar of release 0.1.0 has no such class. */
    if (strstr(tail, "find or load main class " SHOAL_JVM_MAIN_CLASS) != nullptr) {
        report_incompatible_jar(self);
        return;
    }
    shoal_error_set(&self->error, SHOAL_INTERNAL, "Hadoop's client exited without a response:\n%s",
                    tail);
}

static void run_jvm(client_session *self, uv_loop_t *loop, const shoal_jvm_program *program,
                    bool handle_signals)
{
    if (handle_signals) {
        shoal_signal_watcher_open(&self->signals, loop);
    }
    /* On failure the error is left in `self->error`, and the loop only closes the handles. */
    (void)shoal_jvm_start(&self->jvm, loop, program, &self->error);
    uv_run(loop, UV_RUN_DEFAULT);
    if (handle_signals && self->signal == 0) {
        shoal_signal_watcher_close(&self->signals);
    }
    if (self->error.code == SHOAL_OK && !self->has_response) {
        report_missing_response(self, program->stderr_fd);
    }
}

shoal_code shoal_yarn_client_run(const shoal_yarn_client *client,
                                 const shoal_string_list *arguments,
                                 shoal_yarn_line_handler *handler, void *context, int *signal,
                                 shoal_error *error)
{
    shoal_jvm_program program = {.class_path = client->class_path,
                                 .options = client->jvm_options,
                                 .name = "client",
                                 .arguments = arguments,
                                 .stderr_fd = memfd_create("hadoop-log", MFD_CLOEXEC),
                                 .new_session = signal != nullptr};
    if (program.stderr_fd < 0) {
        return shoal_fail_errno(error, errno, "cannot start Hadoop's client");
    }
    client_session self = {.jar = client->jar,
                           .jvm = {.on_line = on_line, .on_close = on_jvm_close, .context = &self},
                           .signals = {.on_stop = on_stop_signal, .context = &self},
                           .handler = handler,
                           .context = context};
    uv_loop_t loop;
    if (shoal_main_loop_open(&loop, &self.error) == SHOAL_OK) {
        run_jvm(&self, &loop, &program, signal != nullptr);
        shoal_main_loop_close(&loop);
    }
    close(program.stderr_fd);
    if (signal != nullptr) {
        *signal = self.signal;
    }
    return self.error.code == SHOAL_OK ? SHOAL_OK : shoal_error_copy(error, &self.error);
}
