/* Kernels execute ops. A kernel is created once for a node, and any number of threads may then run
 * it concurrently. */
#ifndef SHOAL_SERVER_KERNELS_KERNEL_H
#define SHOAL_SERVER_KERNELS_KERNEL_H

#include "base/tensor.h"
#include "server/kernels/attributes.h"

/* The state shared by the kernels of one client. It must outlive them. */
typedef struct shoal_kernel_env {
    const char *device; /* "/job:ps/replica:0/task:0/device:CPU:0" */
    struct shoal_variable_store *variables;
    struct shoal_path_allowlist *directories;
    struct shoal_fallback *fallback;
    struct shoal_commit_log *log; /* nullptr unless the server is replicated. */
    uint32_t replica_count;       /* 0 unless the server is replicated. */

    /* State that ends with the client's eager context or session. nullptr in a server's own
     * environment. */
    struct shoal_random_positions *random_positions;
    struct shoal_variable_store *private_tables; /* Lookup tables that have no shared name. */
    struct shoal_fallback *seeded_fallback;      /* Runs the seeded random ops of libtensorflow. */
    struct shoal_seeded_ops *seeded_ops;
    const struct shoal_commit_origin *origin; /* The client's running op. */
} shoal_kernel_env;

/* A NodeDef or an eager Operation. */
typedef struct shoal_kernel_node {
    const char *op;
    const char *name; /* May be nullptr. */
    Shoal__Tf__AttrEntry *const *attributes;
    size_t attribute_count;
    size_t input_count;  /* Excludes control inputs. */
    bool is_in_function; /* Neither an eager op nor a node of a session's graph. */
} shoal_kernel_node;

constexpr size_t SHOAL_KERNEL_OUTPUTS_MAX = 65536;

typedef struct shoal_kernel_def shoal_kernel_def;

typedef struct shoal_kernel {
    const shoal_kernel_def *def;
    const shoal_kernel_env *env;
    size_t input_count;
    size_t output_count;
    shoal_attributes attributes;
    void *state; /* Allocated by `def->prepare`, and freed by `def->release`. */
} shoal_kernel;

/* Creates the kernel for `node`, which is borrowed until the call returns. Fails with
 * SHOAL_UNIMPLEMENTED if no native kernel supports the op, its type or its attributes; the caller
 * may then fall back to libtensorflow. */
[[nodiscard]] shoal_code shoal_kernel_new(const shoal_kernel_env *env,
                                          const shoal_kernel_node *node, shoal_kernel **out,
                                          shoal_error *error);

/* As shoal_kernel_new, for a `def` that is not in the registry. */
[[nodiscard]] shoal_code shoal_kernel_new_from_def(const shoal_kernel_def *def,
                                                   const shoal_kernel_env *env,
                                                   const shoal_kernel_node *node,
                                                   shoal_kernel **out, shoal_error *error);

/* `kernel` may be nullptr. */
void shoal_kernel_free(shoal_kernel *kernel);

/* Sets `*flat_index` to the flat index of the output that a FunctionDef calls
 * "node:`name`:`index`". Returns false if there is no such output. */
bool shoal_kernel_find_output(const shoal_kernel *kernel, const char *name, size_t name_bytes,
                              size_t index, size_t *flat_index);

/* As shoal_kernel_find_output, for `outputs` in the format of shoal_kernel_def.outputs. */
bool shoal_find_output_by_name(const char *outputs, size_t output_count, const char *name,
                               size_t name_bytes, size_t index, size_t *flat_index);

#define SHOAL_COST_BLOCKING SIZE_MAX

/* Returns the approximate number of bytes that a run on `inputs` accesses, or SHOAL_COST_BLOCKING
 * if the run may block on I/O or libtensorflow. */
size_t shoal_kernel_estimate_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs);

/* Runs `kernel`. Consumes the references in `inputs` and sets them to nullptr, even on failure, so
 * that an exclusively owned input can be reused as an output. Sets `outputs` to new references, or
 * to nullptr on failure. */
[[nodiscard]] shoal_code shoal_kernel_run(const shoal_kernel *kernel, shoal_tensor **inputs,
                                          shoal_tensor **outputs, shoal_error *error);

/* The remaining declarations are for kernel implementations. */

typedef struct shoal_kernel_call {
    const shoal_kernel *kernel;
    const shoal_attributes *attributes;
    int variant;
    shoal_tensor **inputs; /* Already validated against `def->inputs` and `def->types`. */
    size_t input_count;
    shoal_tensor **outputs; /* Initially nullptr. The caller releases them on failure. */
    shoal_error *error;
} shoal_kernel_call;

#define SHOAL_TYPE(name) (UINT64_C(1) << SHOAL_##name)
#define SHOAL_TYPES_INDEX (SHOAL_TYPE(INT32) | SHOAL_TYPE(INT64))
#define SHOAL_TYPES_SIGNED (SHOAL_TYPES_INDEX | SHOAL_TYPE(INT8) | SHOAL_TYPE(INT16))
#define SHOAL_TYPES_INTEGER                                                             \
    (SHOAL_TYPES_SIGNED | SHOAL_TYPE(UINT8) | SHOAL_TYPE(UINT16) | SHOAL_TYPE(UINT32) | \
     SHOAL_TYPE(UINT64))
#define SHOAL_TYPES_FLOAT \
    (SHOAL_TYPE(FLOAT16) | SHOAL_TYPE(BFLOAT16) | SHOAL_TYPE(FLOAT32) | SHOAL_TYPE(FLOAT64))
#define SHOAL_TYPES_REAL (SHOAL_TYPES_INTEGER | SHOAL_TYPES_FLOAT)
#define SHOAL_TYPES_COMPLEX (SHOAL_TYPE(COMPLEX64) | SHOAL_TYPE(COMPLEX128))
#define SHOAL_TYPES_NUMBER (SHOAL_TYPES_REAL | SHOAL_TYPES_COMPLEX)
#define SHOAL_TYPES_STORAGE                                                                       \
    (SHOAL_TYPE(QINT8) | SHOAL_TYPE(QUINT8) | SHOAL_TYPE(QINT16) | SHOAL_TYPE(QUINT16) |          \
     SHOAL_TYPE(QINT32) | SHOAL_TYPE(FLOAT8_E5M2) | SHOAL_TYPE(FLOAT8_E4M3FN) |                   \
     SHOAL_TYPE(FLOAT8_E4M3FNUZ) | SHOAL_TYPE(FLOAT8_E4M3B11FNUZ) | SHOAL_TYPE(FLOAT8_E5M2FNUZ) | \
     SHOAL_TYPE(FLOAT4_E2M1FN) | SHOAL_TYPE(INT4) | SHOAL_TYPE(UINT4) | SHOAL_TYPE(INT2) |        \
     SHOAL_TYPE(UINT2))
#define SHOAL_TYPES_VALUE \
    (SHOAL_TYPES_NUMBER | SHOAL_TYPES_STORAGE | SHOAL_TYPE(BOOL) | SHOAL_TYPE(STRING))
#define SHOAL_TYPES_ALL (SHOAL_TYPES_VALUE | SHOAL_TYPE(VARIANT) | SHOAL_TYPE(RESOURCE))

static inline bool shoal_types_contain(uint64_t types, shoal_dtype dtype)
{
    return (uint32_t)dtype < 64 && (types >> dtype & 1) != 0;
}

struct shoal_kernel_def {
    const char *op; /* Prefixes the error messages of `run`. May be nullptr. */

    /* The input signature, with one letter for each input. One letter may be followed by '*', which
     * means zero or more inputs of that kind.
     *   T  one of `types`, the same for every T     i  int32 or int64     b  bool     s  string
     *   v  a variable handle or TF1 reference       .  any type           &  any type
     * A TF1 reference is dereferenced before the call, except for v and &. */
    const char *inputs;

    /* Space-separated output names. If the last is a list, `prepare` sets `output_count`. */
    const char *outputs;

    /* The set of supported values of the attribute "T" or "dtype". If 0, shoal_kernel.attributes is
     * not parsed. */
    uint64_t types;

    shoal_code (*run)(shoal_kernel_call *call);
    int variant; /* Distinguishes the ops that share `run`. */
    bool is_map; /* The op applies the shoal_map_op `variant`, so it can be fused. */

    /* The remaining fields are optional. `prepare` runs once, when the kernel is created. `release`
     * frees a non-null `state`, even if `prepare` failed. */
    shoal_code (*prepare)(shoal_kernel *kernel, const shoal_kernel_node *node, shoal_error *error);
    void (*release)(void *state);
    /* Defaults to the total size of the inputs in bytes. `inputs` have not been validated. */
    size_t (*cost)(const shoal_kernel *kernel, shoal_tensor *const *inputs);
    /* Replaces `outputs` in a definition that is shared by many ops. */
    bool (*find_output)(const shoal_kernel *kernel, const char *name, size_t name_bytes,
                        size_t index, size_t *flat_index);
};

/* The `cost` function of kernels that use files or libtensorflow. */
size_t shoal_cost_blocking(const shoal_kernel *kernel, shoal_tensor *const *inputs);

#endif
