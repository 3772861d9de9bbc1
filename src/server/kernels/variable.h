/* Variables: mutable tensors that are shared by all threads of a server.
 *
 * Values are copy-on-write. A read returns a snapshot, which is a new reference to the current
 * value. An update works in place if the variable holds the only reference, and otherwise replaces
 * the value with a new tensor, so a snapshot never changes. Every write ends with a commit; see
 * variable_changes.h. */
#ifndef SHOAL_SERVER_KERNELS_VARIABLE_H
#define SHOAL_SERVER_KERNELS_VARIABLE_H

#include <pthread.h>

#include "server/commit/commit.h"

/* The container of a resource whose `container` attribute is empty. */
#define SHOAL_DEFAULT_CONTAINER "localhost"

/* The attributes of the op that creates a variable. */
typedef struct shoal_variable_spec {
    const char *container;
    const char *name;  /* nullptr if anonymous: then the last handle frees it. */
    bool is_reference; /* A TF1 reference variable. These have their own namespace. */
    bool is_table;     /* The value is the handle of a lookup table. These too have a namespace. */
    shoal_dtype dtype;
    bool has_shape;
    shoal_shape shape;
} shoal_variable_spec;

/* The part of a value that a write has changed: rows of `count` elements if there are `indices`,
 * and otherwise `count` elements from `first`. Zeroed, it is the whole value. */
typedef struct shoal_variable_part {
    shoal_tensor *indices;
    size_t first;
    size_t count;
} shoal_variable_part;

typedef struct shoal_variable {
    shoal_resource resource;
    shoal_replicable replicable;
    shoal_variable_spec spec;
    pthread_rwlock_t lock;
    shoal_tensor *value;         /* Guarded by `lock`. nullptr while uninitialized. */
    shoal_variable_part changed; /* Guarded by `lock`. Consumed by the next commit. */

    /* The sizes of `value` and of one of its rows, for cost estimates, which must not block on
     * `lock`. */
    atomic_size_t size_bytes;
    atomic_size_t row_bytes;
} shoal_variable;

extern const shoal_replicable_ops shoal_variable_ops;

/* The named variables and lookup tables of a server or an isolated client. Thread-safe. */
typedef struct shoal_variable_store shoal_variable_store;

/* `device` is copied. */
[[nodiscard]] shoal_code shoal_variable_store_new(const char *device, shoal_variable_store **out,
                                                  shoal_error *error);

/* Replicates the variables that are created in `store` through `log`, which may be nullptr. `owner`
 * is the client context that has the store, as its `private_tables` if `is_private`, or nullptr. */
void shoal_variable_store_replicate(shoal_variable_store *store, shoal_commit_log *log,
                                    const shoal_replicable *owner, bool is_private);

/* `store` may be nullptr. Variables remain valid while they have handles. */
void shoal_variable_store_free(shoal_variable_store *store);

/* Destroys the variables and tables in `container`, or in all containers if that is nullptr. As in
 * TensorFlow, an existing handle then refers to whatever is next created under its name. */
void shoal_variable_store_reset(shoal_variable_store *store, const char *container);

/* Sets `*out` to an array of new references to the variables and tables of `store`, in the order of
 * their addresses. The caller releases each, and frees the array. */
[[nodiscard]] shoal_code shoal_variable_store_list(shoal_variable_store *store,
                                                   shoal_variable ***out, size_t *count,
                                                   shoal_error *error);

/* Sets `*handle` to a new handle or TF1 reference to the variable that `spec` names, and creates
 * the variable if it does not exist. */
[[nodiscard]] shoal_code shoal_variable_open(shoal_variable_store *store,
                                             const shoal_variable_spec *spec, shoal_tensor **handle,
                                             shoal_error *error);

/* Returns the variable of a handle or TF1 reference, borrowed from `handle`, or nullptr for any
 * other tensor. */
shoal_variable *shoal_variable_from_handle(const shoal_tensor *handle);

/* As shoal_variable_from_handle, for a handle whose spec `is_table`. */
shoal_variable *shoal_variable_from_table_handle(const shoal_tensor *handle);

/* Frees the value, which leaves `variable` uninitialized. Returns whether it had one. `origin`
 * may be nullptr. */
bool shoal_variable_destroy_value(shoal_variable *variable, const shoal_commit_origin *origin);

/* Sets `*out` to a snapshot. Fails with SHOAL_FAILED_PRECONDITION if `variable` is
 * uninitialized. */
[[nodiscard]] shoal_code shoal_variable_read(shoal_variable *variable, shoal_tensor **out,
                                             shoal_error *error);

/* If `*tensor` is a TF1 reference, replaces it with a snapshot of its variable. The executor calls
 * this before a value is sent, fetched or used as a predicate. On failure `*tensor` is
 * unchanged. */
[[nodiscard]] shoal_code shoal_dereference(shoal_tensor **tensor, shoal_error *error);

/* Returns the size of `tensor` in bytes or, for a TF1 reference, the recent size of its
 * variable. */
size_t shoal_estimate_value_bytes(const shoal_tensor *tensor);

/* The caller of the remaining functions must hold `variable->lock`. */

/* Fails if `variable` is uninitialized, or if `dtype` is neither 0 nor the type of its value. */
[[nodiscard]] shoal_code shoal_variable_check(const shoal_variable *variable, shoal_dtype dtype,
                                              shoal_error *error);

/* Replaces the value, and takes ownership of the reference to `value`, which may be nullptr.
 * Returns the previous value, which the caller should release after unlocking. */
shoal_tensor *shoal_variable_exchange(shoal_variable *variable, shoal_tensor *value);

/* Makes the value writable in place, by copying it if a snapshot still references it. */
[[nodiscard]] shoal_code shoal_variable_make_writable(shoal_variable *variable, shoal_error *error);

#endif
