/* An op prepared for execution: a kernel, or an op that is built into the executor. */
#ifndef SHOAL_SERVER_EXECUTOR_OPERATOR_H
#define SHOAL_SERVER_EXECUTOR_OPERATOR_H

#include "server/executor/client_context.h"

/* The suffix of every error about a feature that only the tensorflow engine supports. */
#define SHOAL_USE_TENSORFLOW_HINT "; start this task with --engine tensorflow"

/* Limits the device names and tensor name in the rendezvous key of a _Send or _Recv. */
constexpr int SHOAL_TRANSFER_KEY_BYTES_MAX = 16384;

typedef enum shoal_operator_kind {
    /* Operators that can also run eagerly; see execution.h. */
    SHOAL_OPERATOR_KERNEL,
    SHOAL_OPERATOR_SEND,
    SHOAL_OPERATOR_RECEIVE,
    SHOAL_OPERATOR_CALL,
    SHOAL_OPERATOR_IF,
    SHOAL_OPERATOR_CASE,
    SHOAL_OPERATOR_WHILE,

    /* Control flow operators, which are valid only in a plan; see propagator.h. They must be
     * last. */
    SHOAL_OPERATOR_SWITCH,
    SHOAL_OPERATOR_SWITCH_N,
    SHOAL_OPERATOR_MERGE,
    SHOAL_OPERATOR_ENTER,
    SHOAL_OPERATOR_EXIT,
    SHOAL_OPERATOR_NEXT_ITERATION,
    SHOAL_OPERATOR_LOOP_CONDITION,
    SHOAL_OPERATOR_TRIGGER,
    SHOAL_OPERATOR_ARGUMENTS,
    SHOAL_OPERATOR_RESULTS,
} shoal_operator_kind;

typedef struct shoal_operator {
    shoal_operator_kind kind;
    bool forwards_references; /* Forwards TF1 references without dereferencing them. */
    size_t input_count;
    size_t output_count;
    char *name;         /* The node's name, or nullptr. */
    char *output_names; /* Space-separated. nullptr for a kernel. */
    union {
        shoal_kernel *kernel;
        struct {
            char *key;                 /* Without the frame and iteration. */
            shoal_device_name *sender; /* nullptr if the sender is this task. */
        } transfer;
        struct {
            char **names; /* Branches by index, or the condition and the body. */
            size_t count;
        } functions;
        struct {
            char *frame_name;
            bool is_constant;
            int64_t parallel_iterations;
        } enter;
    };
} shoal_operator;

/* Prepares `node`, which belongs to `function`, or is an eager op if that is nullptr. Unless
 * `may_block`, an op that needs libtensorflow returns SHOAL_UNIMPLEMENTED. The caller clears `op`,
 * on failure too. */
[[nodiscard]] shoal_code shoal_operator_init(shoal_operator *op, shoal_client_context *client,
                                             const shoal_function *function,
                                             const shoal_kernel_node *node, bool may_block,
                                             shoal_error *error);

/* Prepares a call of the function `node->op`. */
[[nodiscard]] shoal_code shoal_operator_init_call(shoal_operator *op, shoal_client_context *client,
                                                  const shoal_kernel_node *node,
                                                  shoal_error *error);

/* `op` may be zero-initialized. */
void shoal_operator_clear(shoal_operator *op);

/* Like shoal_kernel_find_output, for any kind of operator. */
bool shoal_operator_find_output(const shoal_operator *op, const char *name, size_t name_bytes,
                                size_t index, size_t *flat_index);

/* Prefixes the node's name, if any, to the message of `error`. Returns `error->code`. */
[[nodiscard]] shoal_code shoal_operator_annotate_error(const shoal_operator *op,
                                                       shoal_error *error);

#endif
