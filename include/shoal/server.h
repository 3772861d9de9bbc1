/* Task servers that implement TensorFlow's gRPC protocol.
 *
 * Every function is thread-safe and idempotent, and many servers may share a process. A forked
 * child can only free its parent's server, which keeps running. */
#ifndef SHOAL_SERVER_H
#define SHOAL_SERVER_H

#include <shoal/error.h>
#include <shoal/types.h>

typedef struct shoal_server shoal_server;

/* What executes a server's ops. */
typedef enum shoal_engine {
    /* Native for the job "ps". For other jobs tensorflow if libtensorflow is found, else native. */
    SHOAL_ENGINE_AUTO,
    SHOAL_ENGINE_NATIVE,
    SHOAL_ENGINE_TENSORFLOW,
} shoal_engine;

/* The flags of `shoal serve`. */
typedef struct shoal_server_options {
    shoal_engine engine;

    /* The library's path. By default SHOAL_LIBTENSORFLOW, Python's copy, or the system's. */
    const char *libtensorflow;

    /* Other hosts, all of whose users may connect: CIDR blocks, addresses and host names. */
    const char *const *allow;
    size_t allow_count;

    /* Allowed checkpoint locations besides the working directory: directories and URI prefixes. */
    const char *const *allow_dirs;
    size_t allow_dir_count;
} shoal_server_options;

/* Creates a server, not yet started, from a serialized tensorflow.ServerDef: a cluster, a job name,
 * a task index, and the protocol "grpc" (or none). `options` may be NULL. */
SHOAL_API shoal_code shoal_server_new(const void *definition, size_t size_bytes,
                                      const shoal_server_options *options, shoal_server **out,
                                      shoal_error *error);

/* Creates a server from JSON, or base64 of JSON: either a cluster, whose jobs are lists or maps of
 * tasks, as in {"ps": ["a:2222"], "worker": {"3": "b:2222"}}, or a whole TF_CONFIG.
 *
 * If `job_name` is NULL or `task_index` is negative, it is taken from TF_CONFIG's "task", or else
 * is the only one in the cluster. */
SHOAL_API shoal_code shoal_server_new_from_json(const char *cluster_spec, const char *job_name,
                                                int32_t task_index,
                                                const shoal_server_options *options,
                                                shoal_server **out, shoal_error *error);

/* Admits the Unix user `user`, a name or a decimal id, from now on. Otherwise a server admits only
 * the process's effective user from its own host and, in a job, from the job's hosts.
 *
 * Outside a job, fails with SHOAL_INVALID_ARGUMENT if this host has no such name. */
SHOAL_API shoal_code shoal_server_allow_user(shoal_server *server, const char *user,
                                             shoal_error *error);

/* Listens, and serves on background threads. A stopped server restarts with no variables. */
SHOAL_API shoal_code shoal_server_start(shoal_server *server, shoal_error *error);

/* Fails the calls in flight with SHOAL_UNAVAILABLE, frees the port and the variables, and wakes
 * every thread in shoal_server_join. */
SHOAL_API shoal_code shoal_server_stop(shoal_server *server, shoal_error *error);

/* Blocks until the server has stopped. Like TensorFlow's, returns immediately if it is not running.
 * Fails if its engine exited unexpectedly, or with SHOAL_CANCELLED if `interrupt` (which may be
 * NULL) fires. */
SHOAL_API shoal_code shoal_server_join(shoal_server *server, const shoal_interrupt *interrupt,
                                       shoal_error *error);

/* "grpc://HOST:PORT". If the definition has port 0, the first start chooses one. The string is
 * valid until the server is freed. */
SHOAL_API const char *shoal_server_target(const shoal_server *server);

/* The engine in use, which is never SHOAL_ENGINE_AUTO. */
SHOAL_API shoal_engine shoal_server_engine(const shoal_server *server);

/* Stops the server, waits for other threads' calls on it to return, and frees it. */
SHOAL_API void shoal_server_free(shoal_server *server);

/* Convert between an engine and its name: "auto", "native" or "tensorflow". */
SHOAL_API const char *shoal_engine_name(shoal_engine engine);
SHOAL_API shoal_code shoal_engine_parse(const char *name, shoal_engine *out, shoal_error *error);

#endif
