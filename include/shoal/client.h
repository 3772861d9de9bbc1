/* A client of one or more task servers, Shoal's or TensorFlow's: named variables and single ops.
 *
 * Each server holds one shard. A large variable is split by rows over all shards, which a call
 * accesses in parallel. What follows holds within each shard.
 *
 * Updates are queued. They return before the server has received them, and take effect in order,
 * before any later read by the same client. If one fails, the updates queued after it are dropped,
 * and the next call on the client, from any thread, only returns that error. After a lost
 * connection the queued updates may or may not have been applied, and none is repeated. The client
 * reconnects on its next call.
 *
 * With replicated ps tasks, a lost connection or server is only a delay, and updates apply exactly
 * once. If a shard loses every copy, all calls fail with SHOAL_DATA_LOSS until a restore or reset.
 *
 * Any number of threads may share a client. A forked child can only close its parent's client. */
#ifndef SHOAL_CLIENT_H
#define SHOAL_CLIENT_H

#include <shoal/types.h>

typedef struct shoal_client shoal_client;
typedef struct shoal_remote_variable shoal_remote_variable;

/* An element of a SHOAL_STRING array. */
typedef struct shoal_blob {
    const void *data;
    size_t size_bytes;
} shoal_blob;

/* Row-major elements, at any alignment. Sending or receiving one is limited to 2 GiB. */
typedef struct shoal_array {
    shoal_dtype dtype;
    uint32_t rank; /* At most 16. */
    const int64_t *dims;
    const void *data;
    size_t size_bytes; /* Of `data`. Must match `dtype` and `dims`. */
} shoal_array;

/* Frees an array that the client returned. Until then the caller may modify its numeric elements.
 * An array may outlive its client. */
SHOAL_API void shoal_array_free(shoal_array *array);

typedef struct shoal_client_options {
    /* How long to retry an unreachable server, initially and after a lost connection, before
     * failing with SHOAL_UNAVAILABLE. 20 s by default. */
    uint64_t connect_timeout_ms;

    /* How long a call may wait before failing with SHOAL_DEADLINE_EXCEEDED. 10 min by default. */
    uint64_t timeout_ms;

    /* An interrupt, like a timeout, drops the connection and all queued updates. */
    shoal_interrupt interrupt;
} shoal_client_options;

/* Connects to "host:port" or "grpc://host:port" or, if `target` is NULL, to all ps tasks of
 * TF_CONFIG. `options` may be NULL. */
SHOAL_API shoal_code shoal_client_open(const char *target, const shoal_client_options *options,
                                       shoal_client **out, shoal_error *error);

/* Connects to 1 to 1,024 servers. All their clients must list them in the same order. */
SHOAL_API shoal_code shoal_client_open_cluster(const char *const *targets, size_t target_count,
                                               const shoal_client_options *options,
                                               shoal_client **out, shoal_error *error);

/* Returns the number of servers. */
SHOAL_API uint32_t shoal_client_shard_count(const shoal_client *client);

/* Waits until the server has applied every update that was queued before. */
SHOAL_API shoal_code shoal_client_flush(shoal_client *client, shoal_error *error);

/* Accepts the loss of a restarted server's variables, and ends SHOAL_DATA_LOSS for this client and
 * for tasks of the job that connect later. Each variable must then be created again with
 * shoal_client_variable, by any client; existing handles stay valid. Deletes nothing, so without a
 * restart it only flushes. If the server is unreachable, the loss still stands. */
SHOAL_API shoal_code shoal_client_reset(shoal_client *client, shoal_error *error);

/* Flushes, and frees the client and its variables even if the flush fails. Cannot fail without
 * queued updates or an unreported error. The server keeps the variables. No other thread may be in
 * a call. */
SHOAL_API shoal_code shoal_client_close(shoal_client *client, shoal_error *error);

/* ---- Variables ---- */

/* Finds the server's variable `name`, which must have the type and shape of `initial`, or creates
 * it with that value. When clients race, exactly one creates it. If `initial->data` is NULL it
 * starts as zeros, and may be of any size. The client owns `*out`. */
SHOAL_API shoal_code shoal_client_variable(shoal_client *client, const char *name,
                                           const shoal_array *initial, shoal_remote_variable **out,
                                           shoal_error *error);

/* The same, and sets `*created` to whether this call created the variable. `created` may be NULL.
 */
SHOAL_API shoal_code shoal_client_find_or_create_variable(shoal_client *client, const char *name,
                                                          const shoal_array *initial,
                                                          shoal_remote_variable **out,
                                                          bool *created, shoal_error *error);

/* Returns the number of shards that hold rows of the variable: one, or all. */
SHOAL_API uint32_t shoal_remote_variable_shard_count(const shoal_remote_variable *variable);

/* Valid for as long as the variable is. The layout has its type, shape and size, and no data. */
SHOAL_API const char *shoal_remote_variable_name(const shoal_remote_variable *variable);
SHOAL_API const shoal_array *shoal_remote_variable_layout(const shoal_remote_variable *variable);

/* Both return a snapshot: of the whole variable, or of the rows at `ids` along dimension 0. */
SHOAL_API shoal_code shoal_client_read(shoal_remote_variable *variable, shoal_array **out,
                                       shoal_error *error);
SHOAL_API shoal_code shoal_client_gather(shoal_remote_variable *variable, const int64_t *ids,
                                         size_t id_count, shoal_array **out, shoal_error *error);

/* The same, into `out`, whose `size_bytes` must match exactly. Not for strings. After a failure the
 * contents of `out` are undefined. */
SHOAL_API shoal_code shoal_client_read_into(shoal_remote_variable *variable, void *out,
                                            size_t size_bytes, shoal_error *error);
SHOAL_API shoal_code shoal_client_gather_into(shoal_remote_variable *variable, const int64_t *ids,
                                              size_t id_count, void *out, size_t size_bytes,
                                              shoal_error *error);

/* Queued updates. The array has the variable's type, and its shape or that of `id_count` of its
 * rows; a vector with the same element count is accepted too. An invalid type, shape or id fails
 * immediately. A repeated id has each of its rows added.
 *
 * The caller may reuse its memory on return. So a large update blocks until it is written to the
 * socket, and any update blocks while too many are unacknowledged. */
SHOAL_API shoal_code shoal_client_assign(shoal_remote_variable *variable, const shoal_array *value,
                                         shoal_error *error);
SHOAL_API shoal_code shoal_client_add(shoal_remote_variable *variable, const shoal_array *delta,
                                      shoal_error *error);
SHOAL_API shoal_code shoal_client_scatter_add(shoal_remote_variable *variable, const int64_t *ids,
                                              size_t id_count, const shoal_array *rows,
                                              shoal_error *error);

/* ---- Optimizer steps, on the server ---- */

typedef enum shoal_optimizer_kind {
    SHOAL_SGD,
    SHOAL_ADAGRAD, /* Keeps the variable NAME/adagrad/accumulator. */
    SHOAL_ADAM,    /* Keeps NAME/adam/m, NAME/adam/v and NAME/adam/step. */
} shoal_optimizer_kind;

/* No field has an implicit default, so start from shoal_optimizer_defaults. Fields that `kind` does
 * not use are ignored. */
typedef struct shoal_optimizer {
    shoal_optimizer_kind kind;
    double learning_rate;
    double epsilon;             /* Adagrad and Adam: 1e-7. */
    double initial_accumulator; /* Adagrad: 0.1. */
    double beta1;               /* Adam: 0.9. */
    double beta2;               /* Adam: 0.999. */
} shoal_optimizer;

SHOAL_API shoal_optimizer shoal_optimizer_defaults(shoal_optimizer_kind kind, double learning_rate);

/* Queued updates of a float32 or float64 variable. All clients share the optimizer's variables. A
 * step by rows first sums the gradients of a repeated id, and touches no other rows. Each step is
 * atomic with respect to other steps, together with its update of the optimizer's variables. */
SHOAL_API shoal_code shoal_client_step(shoal_remote_variable *variable,
                                       const shoal_optimizer *optimizer,
                                       const shoal_array *gradient, shoal_error *error);
SHOAL_API shoal_code shoal_client_step_rows(shoal_remote_variable *variable,
                                            const shoal_optimizer *optimizer, const int64_t *ids,
                                            size_t id_count, const shoal_array *gradient,
                                            shoal_error *error);

/* ---- Checkpoints ---- */

/* Flushes, and saves all named variables and embedding tables of the servers, with their optimizer
 * state, in TensorFlow's format. Other calls continue meanwhile. The checkpoint holds each update
 * of a shard whole or not at all, and replaces the previous one in `directory` atomically. It is on
 * the disk when the call returns.
 *
 * The servers write the files, so `directory` must be one that they share and allow. Both calls
 * require Shoal's native engine. */
SHOAL_API shoal_code shoal_client_save(shoal_client *client, const char *directory,
                                       shoal_error *error);

/* Creates or replaces the variables and tables of the checkpoint in `directory`, which any number
 * of servers may have saved. Others are unchanged. Nothing changes unless every server has read its
 * part. Ends SHOAL_DATA_LOSS, as shoal_client_reset does. Fails with SHOAL_NOT_FOUND if there is no
 * checkpoint. */
SHOAL_API shoal_code shoal_client_restore(shoal_client *client, const char *directory,
                                          shoal_error *error);

/* ---- Any op ---- */

/* An op's input: the handle of `variable` or, if that is NULL, `array`. */
typedef struct shoal_input {
    shoal_remote_variable *variable;
    shoal_array array;
} shoal_input;

/* What an attribute's `values` point to. */
typedef enum shoal_attribute_kind {
    SHOAL_ATTRIBUTE_INT,    /* int64_t */
    SHOAL_ATTRIBUTE_FLOAT,  /* float */
    SHOAL_ATTRIBUTE_BOOL,   /* bool */
    SHOAL_ATTRIBUTE_TYPE,   /* shoal_dtype */
    SHOAL_ATTRIBUTE_STRING, /* shoal_blob */
    SHOAL_ATTRIBUTE_SHAPE,  /* shoal_array; only rank and dims are used */
    SHOAL_ATTRIBUTE_TENSOR, /* shoal_array */
} shoal_attribute_kind;

typedef struct shoal_attribute {
    const char *name;
    shoal_attribute_kind kind;
    const void *values; /* One value, unless it is a list. */
    bool is_list;
    size_t count; /* Of a list. */
} shoal_attribute;

/* A TensorFlow op, as in tf.raw_ops. Attributes that have defaults may be left out. */
typedef struct shoal_operation {
    const char *name;
    const shoal_input *inputs;
    size_t input_count;
    const shoal_attribute *attributes;
    size_t attribute_count;
} shoal_operation;

/* Runs the op after the queued updates, and waits for its outputs. Free each with shoal_array_free,
 * and then `*outputs` with free(). The op runs on the server that holds its variables, which must
 * not be split, or else on the first server. */
SHOAL_API shoal_code shoal_client_run(shoal_client *client, const shoal_operation *operation,
                                      shoal_array ***outputs, size_t *output_count,
                                      shoal_error *error);

#endif
