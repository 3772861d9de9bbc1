/* shoal serve. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/log.h"
#include "base/thread.h"
#include "cli/option_parsers.h"
#include "server/cluster_spec.h"
#include "server/server.h"

typedef struct serve_settings {
    shoal_cluster_spec spec;
    shoal_server_options options;
    shoal_string_list allow;
    shoal_string_list allow_users;
    shoal_string_list allow_dirs;
} serve_settings;

static shoal_code parse_engine(const char *text, void *field, shoal_error *error)
{
    return shoal_engine_parse(text, field, error);
}

static shoal_code parse_task_index(const char *text, void *field, shoal_error *error)
{
    uint32_t index;
    SHOAL_TRY(shoal_option_parse_count(text, &index, error));
    if (index > INT32_MAX) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s is too large", text);
    }
    *(int32_t *)field = (int32_t)index;
    return SHOAL_OK;
}

/* Reads up to one byte more than the limit, so that the parser rejects an oversized file instead of
 * parsing a truncated one. */
static shoal_code read_spec_file(const char *path, char *text, shoal_error *error)
{
    FILE *file = fopen(path, "re");
    if (file == nullptr) {
        return shoal_fail_errno(error, errno, "cannot open %s", path);
    }
    size_t size_bytes = fread(text, 1, SHOAL_CLUSTER_SPEC_BYTES_MAX + 1, file);
    shoal_code code =
        ferror(file) ? shoal_fail_errno(error, errno, "cannot read %s", path) : SHOAL_OK;
    fclose(file);
    text[size_bytes] = '\0';
    if (code == SHOAL_OK && strlen(text) != size_bytes) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "%s contains NUL bytes and may be UTF-16; save it as UTF-8", path);
    }
    return code;
}

static shoal_code create_server(const serve_settings *settings, shoal_server **out,
                                shoal_error *error)
{
    shoal_server_options options = settings->options;
    options.allow = (const char *const *)settings->allow.items;
    options.allow_count = settings->allow.count;
    options.allow_dirs = (const char *const *)settings->allow_dirs.items;
    options.allow_dir_count = settings->allow_dirs.count;
    if (settings->spec.text[0] != '@') {
        shoal_code code = shoal_server_new_from_spec(&settings->spec, &options, out, error);
        if (code != SHOAL_OK && access(settings->spec.text, F_OK) == 0) {
            return shoal_fail(error, code, "to read the cluster spec from that file, write @%s",
                              settings->spec.text);
        }
        return code;
    }
    char *text = malloc(SHOAL_CLUSTER_SPEC_BYTES_MAX + 2);
    if (text == nullptr) {
        return shoal_fail_memory(error, "a cluster spec");
    }
    shoal_cluster_spec spec = settings->spec;
    spec.text = text;
    shoal_code code = read_spec_file(settings->spec.text + 1, text, error);
    if (code == SHOAL_OK) {
        code = shoal_server_new_from_spec(&spec, &options, out, error);
    }
    free(text);
    return code;
}

/* Frees `server` on failure. */
static shoal_code allow_users(shoal_server *server, const shoal_string_list *users,
                              shoal_error *error)
{
    for (size_t i = 0; i < users->count; i++) {
        shoal_code code = shoal_server_allow_user(server, users->items[i], error);
        if (code != SHOAL_OK) {
            shoal_error_prefix(error, "--allow-user");
            shoal_server_free(server);
            return code;
        }
    }
    return SHOAL_OK;
}

static sigset_t get_stop_signals(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    return signals;
}

/* The signal handler during startup. Reading a pipe, resolving a name or loading TensorFlow can
 * block for a long time, and there are no clients to shut down yet. */
static void exit_on_signal(int)
{
    _exit(0);
}

static void *stop_on_signal(void *server)
{
    sigset_t signals = get_stop_signals();
    int number;
    sigwait(&signals, &number);
    shoal_server_stop(server, nullptr);
    return nullptr;
}

static shoal_code run_server(shoal_server *server, shoal_error *error)
{
    SHOAL_TRY(shoal_server_start(server, error));
    sigset_t signals = get_stop_signals();
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    const shoal_cluster_task *task = shoal_server_get_settings(server)->task;
    shoal_log(SHOAL_LOG_INFO, "serving /job:%s/task:%d at %s with the %s engine", task->job,
              task->index, shoal_server_target(server),
              shoal_engine_name(shoal_server_engine(server)));
    pthread_t signal_thread;
    SHOAL_TRY(shoal_thread_start(&signal_thread, "shoal-signals", stop_on_signal, server, error));
    shoal_code code = shoal_server_join(server, nullptr, error);
    pthread_kill(signal_thread, SIGINT);
    pthread_join(signal_thread, nullptr);
    return code;
}

/* A large cluster needs more connections than the default soft limit allows. */
static void raise_file_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static int run_serve(const shoal_command *command, char **arguments)
{
    const char *config = getenv("TF_CONFIG");
    serve_settings settings = {.spec = {.text = config, .tf_config = config, .task_index = -1}};
    shoal_command_parse(command, arguments, &settings);
    signal(SIGTERM, exit_on_signal);
    signal(SIGINT, exit_on_signal);
    raise_file_limit();

    shoal_server *server = nullptr;
    shoal_error error;
    shoal_code code =
        settings.spec.text != nullptr && settings.spec.text[0] != '\0'
            ? create_server(&settings, &server, &error)
            : shoal_fail(&error, SHOAL_INVALID_ARGUMENT, "give --cluster-spec, or set TF_CONFIG");
    if (code == SHOAL_OK) {
        code = allow_users(server, &settings.allow_users, &error);
    }
    shoal_string_list_free(&settings.allow);
    shoal_string_list_free(&settings.allow_users);
    shoal_string_list_free(&settings.allow_dirs);
    if (code != SHOAL_OK) {
        return shoal_command_report_usage_error(command, "%s", error.message);
    }
    code = run_server(server, &error);
    shoal_server_free(server);
    return code == SHOAL_OK ? 0 : shoal_command_report_error(&error);
}

#define FIELD(name) offsetof(serve_settings, name)

/* clang-format off */
static const shoal_option serve_options[] = {
    {"--cluster-spec", "SPEC", shoal_option_parse_string, FIELD(spec.text),
     "The cluster, as JSON, as base64 of JSON, or as @FILE; TF_CONFIG by default. Each job is a "
     "list of addresses, or a map of them by task index.", "--cluster_spec"},
    {"--job-name", "NAME", shoal_option_parse_string, FIELD(spec.job_name),
     "This task's job; by default that of TF_CONFIG, or the only one.", "--job_name"},
    {"--task-index", "N", parse_task_index, FIELD(spec.task_index),
     "This task's index; by default that of TF_CONFIG, or the only one.", "--task_index"},
    {"--engine", "auto|native|tensorflow", parse_engine, FIELD(options.engine),
     "The engine that executes ops. The default, auto, is native for the job ps, and for other jobs "
     "tensorflow if libtensorflow is found.", nullptr},
    {"--libtensorflow", "FILE", shoal_option_parse_string, FIELD(options.libtensorflow),
     "TensorFlow's library; by default SHOAL_LIBTENSORFLOW, Python's copy, or the system's.", nullptr},
    {"--allow", "CIDR", shoal_option_parse_list, FIELD(allow),
     "A network, address or host name, besides the cluster's hosts, all of whose users may connect.",
     nullptr},
    {"--allow-user", "NAME", shoal_option_parse_list, FIELD(allow_users),
     "A Unix user who may connect, besides the server's owner: a name or a numeric id.", nullptr},
    {"--allow-dir", "DIR", shoal_option_parse_list, FIELD(allow_dirs),
     "A directory or URI prefix for checkpoints, besides the working directory.", nullptr},
    {},
};

const shoal_command shoal_serve_command = {
    .name = "serve",
    .summary = "Run one task server for TensorFlow",
    .description = "Serves one task of a TensorFlow cluster until SIGTERM or SIGINT, and then exits "
                   "with status 0.",
    .options = serve_options,
    .examples = (const shoal_example[]){
        {"The task that TF_CONFIG names", "shoal serve"},
        {"A single parameter server", "shoal serve --cluster-spec '{\"ps\": [\"localhost:2222\"]}'"},
        {"A task of the cluster in a file, for clients in 10.0.0.0/8",
         "shoal serve --cluster-spec @cluster.json --job-name ps --task-index 1 --allow 10.0.0.0/8"},
        {},
    },
    .run = run_serve,
};
/* clang-format on */
