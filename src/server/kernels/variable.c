#include "server/kernels/variable.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash_table.h"
#include "server/kernels/variable_changes.h"

constexpr size_t SWEEP_THRESHOLD_MIN = 1024;

typedef struct entry {
    shoal_variable variable;
    UT_hash_handle hh;
    size_t key_bytes;
    char text[]; /* The key (kind byte, container, name), then the device; NUL-terminated. */
} entry;

struct shoal_variable_store {
    pthread_mutex_t mutex;
    entry *entries;
    size_t sweep_threshold; /* The entry count at which unused entries are removed. */
    shoal_commit_log *log;
    const shoal_replicable *owner;
    bool is_private;
    char device[];
};

/* A variable's replicated definition. The container and the name follow, each NUL-terminated. */
typedef struct definition_header {
    uint8_t has_owner, is_private, has_name, is_reference, is_table, has_shape;
    shoal_dtype dtype;
    shoal_shape shape;
} definition_header;

static void destroy_variable(shoal_object *object)
{
    entry *self = SHOAL_CONTAINER_OF(object, entry, variable.resource.object);
    shoal_replicable_unregister(&self->variable.replicable);
    shoal_tensor_release(self->variable.changed.indices);
    shoal_tensor_release(self->variable.value);
    pthread_rwlock_destroy(&self->variable.lock);
    free(self);
}

static entry *new_entry(const shoal_variable_store *store, const shoal_variable_spec *spec)
{
    const char *device = store->device;
    const char *name = spec->name != nullptr ? spec->name : "anonymous";
    size_t key_bytes = 1 + strlen(spec->container) + 1 + strlen(name) + 1;
    entry *self = calloc(1, sizeof *self + key_bytes + strlen(device) + 1);
    if (self == nullptr) {
        return nullptr;
    }
    self->key_bytes = key_bytes;
    self->text[0] = (char)(spec->is_reference + 2 * spec->is_table);
    char *container_copy = self->text + 1;
    char *name_copy = stpcpy(container_copy, spec->container) + 1;
    char *device_copy = stpcpy(name_copy, name) + 1;
    stpcpy(device_copy, device);

    shoal_variable *variable = &self->variable;
    variable->resource =
        (shoal_resource){.object = {.reference_count = 1, .destroy = destroy_variable},
                         .device = device_copy,
                         .container = container_copy,
                         .name = name_copy};
    shoal_replicable_init(&variable->replicable, &shoal_variable_ops, &variable->resource.object,
                          store->log);
    variable->spec = *spec;
    variable->spec.container = container_copy;
    variable->spec.name = spec->name != nullptr ? name_copy : nullptr;

    /* Prefers writers, so that continuous gathers cannot starve an update. */
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&variable->lock, &attributes);
    pthread_rwlockattr_destroy(&attributes);
    return self;
}

static void release_entry(entry *self)
{
    shoal_object_release(&self->variable.resource.object);
}

static void register_entry(const shoal_variable_store *store, entry *self)
{
    shoal_variable *variable = &self->variable;
    if (!shoal_replicable_is_recorded(&variable->replicable) || variable->replicable.id != 0) {
        return;
    }
    const shoal_variable_spec *spec = &variable->spec;
    size_t size_bytes = sizeof(definition_header) + self->key_bytes - 1;
    definition_header *header = calloc(1, size_bytes);
    if (header != nullptr) {
        *header = (definition_header){.has_owner = store->owner != nullptr,
                                      .is_private = store->is_private,
                                      .has_name = spec->name != nullptr,
                                      .is_reference = spec->is_reference,
                                      .is_table = spec->is_table,
                                      .has_shape = spec->has_shape,
                                      .dtype = spec->dtype,
                                      .shape = spec->shape};
        memcpy(header + 1, self->text + 1, self->key_bytes - 1);
    }
    shoal_replicable_register(&variable->replicable, store->owner, header, size_bytes);
    free(header);
}

shoal_code shoal_variable_store_new(const char *device, shoal_variable_store **out,
                                    shoal_error *error)
{
    shoal_variable_store *store = calloc(1, sizeof *store + strlen(device) + 1);
    if (store == nullptr) {
        return shoal_fail_memory(error, "the variable store");
    }
    pthread_mutex_init(&store->mutex, nullptr);
    store->sweep_threshold = SWEEP_THRESHOLD_MIN;
    stpcpy(store->device, device);
    *out = store;
    return SHOAL_OK;
}

void shoal_variable_store_replicate(shoal_variable_store *store, shoal_commit_log *log,
                                    const shoal_replicable *owner, bool is_private)
{
    store->log = log;
    store->owner = owner;
    store->is_private = is_private;
}

void shoal_variable_store_free(shoal_variable_store *store)
{
    if (store == nullptr) {
        return;
    }
    entry *next = store->entries;
    HASH_CLEAR(hh, store->entries);
    while (next != nullptr) {
        entry *current = next;
        next = current->hh.next;
        release_entry(current);
    }
    pthread_mutex_destroy(&store->mutex);
    free(store);
}

void shoal_variable_store_reset(shoal_variable_store *store, const char *container)
{
    pthread_mutex_lock(&store->mutex);
    entry *next = store->entries;
    while (next != nullptr && store->entries != nullptr) {
        entry *current = next;
        next = current->hh.next;
        shoal_variable *variable = &current->variable;
        if (container != nullptr && strcmp(variable->resource.container, container) != 0) {
            continue;
        }
        /* A TF1 reference is not looked up by name, and lasts only for its step. */
        if (!variable->spec.is_reference &&
            atomic_load(&variable->resource.object.reference_count) > 1) {
            shoal_variable_destroy_value(variable, nullptr);
        } else {
            shoal_replicable_unregister(&variable->replicable);
            HASH_DEL(store->entries, current);
            release_entry(current);
        }
    }
    pthread_mutex_unlock(&store->mutex);
}

static int compare_addresses(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t)*(shoal_variable *const *)left;
    uintptr_t b = (uintptr_t)*(shoal_variable *const *)right;
    return (a > b) - (a < b);
}

shoal_code shoal_variable_store_list(shoal_variable_store *store, shoal_variable ***out,
                                     size_t *count, shoal_error *error)
{
    pthread_mutex_lock(&store->mutex);
    shoal_variable **variables =
        (shoal_variable **)calloc(HASH_COUNT(store->entries) + 1, sizeof *variables);
    *count = 0;
    for (entry *next = store->entries; next != nullptr && variables != nullptr;
         next = next->hh.next) {
        shoal_object_retain(&next->variable.resource.object);
        variables[(*count)++] = &next->variable;
    }
    pthread_mutex_unlock(&store->mutex);
    if (variables == nullptr) {
        return shoal_fail_memory(error, "a list of variables");
    }
    qsort((void *)variables, *count, sizeof *variables, compare_addresses);
    *out = variables;
    return SHOAL_OK;
}

/* Removes entries that have neither a handle nor a value. The caller holds `store->mutex`. */
static void sweep_unused_entries(shoal_variable_store *store)
{
    entry *next = store->entries;
    while (next != nullptr && store->entries != nullptr) {
        entry *current = next;
        next = current->hh.next;
        if (atomic_load(&current->variable.resource.object.reference_count) == 1 &&
            current->variable.value == nullptr) {
            HASH_DEL(store->entries, current);
            release_entry(current);
        }
    }
    store->sweep_threshold = shoal_max(SWEEP_THRESHOLD_MIN, 2 * (size_t)HASH_COUNT(store->entries));
}

/* Returns a new reference to the entry with the key of `candidate`, and inserts `candidate` if
 * there is none. Returns nullptr if the insertion fails. */
static entry *find_or_insert_entry(shoal_variable_store *store, entry *candidate)
{
    pthread_mutex_lock(&store->mutex);
    entry *found;
    HASH_FIND(hh, store->entries, candidate->text, candidate->key_bytes, found);
    if (found == nullptr) {
        if (HASH_COUNT(store->entries) >= store->sweep_threshold) {
            sweep_unused_entries(store);
        }
        HASH_ADD_KEYPTR(hh, store->entries, candidate->text, candidate->key_bytes, candidate);
        if (!HASH_ADD_FAILED(candidate)) {
            shoal_object_retain(&candidate->variable.resource.object);
            found = candidate;
        }
    }
    if (found != nullptr) {
        register_entry(store, found);
        shoal_object_retain(&found->variable.resource.object);
    }
    pthread_mutex_unlock(&store->mutex);
    return found;
}

shoal_code shoal_variable_open(shoal_variable_store *store, const shoal_variable_spec *spec,
                               shoal_tensor **handle, shoal_error *error)
{
    entry *opened = new_entry(store, spec);
    if (opened != nullptr && spec->name != nullptr) {
        entry *candidate = opened;
        opened = find_or_insert_entry(store, candidate);
        release_entry(candidate);
    } else if (opened != nullptr) {
        register_entry(store, opened);
    }
    if (opened == nullptr) {
        return shoal_fail_memory(error, "a variable");
    }
    shoal_code code = shoal_tensor_new_handle(&opened->variable.resource, handle, error);
    if (code == SHOAL_OK) {
        (*handle)->is_reference = spec->is_reference;
    }
    release_entry(opened);
    return code;
}

static shoal_variable *get_variable(const shoal_tensor *handle, bool is_table)
{
    shoal_resource *resource = shoal_tensor_get_resource(handle);
    bool is_variable = resource != nullptr && resource->object.destroy == destroy_variable;
    shoal_variable *variable =
        is_variable ? SHOAL_CONTAINER_OF(resource, shoal_variable, resource) : nullptr;
    return is_variable && variable->spec.is_table == is_table ? variable : nullptr;
}

shoal_variable *shoal_variable_from_handle(const shoal_tensor *handle)
{
    return get_variable(handle, false);
}

shoal_variable *shoal_variable_from_table_handle(const shoal_tensor *handle)
{
    return get_variable(handle, true);
}

bool shoal_variable_destroy_value(shoal_variable *variable, const shoal_commit_origin *origin)
{
    pthread_rwlock_wrlock(&variable->lock);
    shoal_tensor *previous = shoal_variable_exchange(variable, nullptr);
    shoal_variable_commit(variable, origin);
    pthread_rwlock_unlock(&variable->lock);
    bool had_value = previous != nullptr;
    shoal_tensor_release(previous);
    return had_value;
}

/* The message is TensorFlow's, because programs match on it to detect missing initialization. */
static shoal_code fail_uninitialized(const shoal_variable *variable, shoal_code code,
                                     shoal_error *error)
{
    return shoal_fail(error, code, "Attempting to use uninitialized value %s",
                      variable->resource.name);
}

shoal_code shoal_variable_read(shoal_variable *variable, shoal_tensor **out, shoal_error *error)
{
    pthread_rwlock_rdlock(&variable->lock);
    shoal_tensor *value =
        variable->value != nullptr ? shoal_tensor_retain(variable->value) : nullptr;
    pthread_rwlock_unlock(&variable->lock);
    if (value == nullptr) {
        return fail_uninitialized(variable, SHOAL_FAILED_PRECONDITION, error);
    }
    *out = value;
    return SHOAL_OK;
}

shoal_code shoal_dereference(shoal_tensor **tensor, shoal_error *error)
{
    shoal_tensor *reference = *tensor;
    if (reference->is_reference) {
        SHOAL_TRY(shoal_variable_read(shoal_variable_from_handle(reference), tensor, error));
        shoal_tensor_release(reference);
    }
    return SHOAL_OK;
}

size_t shoal_estimate_value_bytes(const shoal_tensor *tensor)
{
    return tensor->is_reference ? atomic_load(&shoal_variable_from_handle(tensor)->size_bytes)
                                : shoal_tensor_bytes(tensor);
}

shoal_code shoal_variable_check(const shoal_variable *variable, shoal_dtype dtype,
                                shoal_error *error)
{
    if (variable->value == nullptr) {
        /* In TensorFlow, a named resource variable does not exist until its first assignment. */
        bool exists = variable->spec.is_reference || variable->spec.name == nullptr;
        return fail_uninitialized(variable, exists ? SHOAL_FAILED_PRECONDITION : SHOAL_NOT_FOUND,
                                  error);
    }
    if (dtype != 0 && dtype != variable->value->dtype) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "variable %s has type %s, expected %s",
                          variable->resource.name, shoal_dtype_name(variable->value->dtype),
                          shoal_dtype_name(dtype));
    }
    return SHOAL_OK;
}

shoal_tensor *shoal_variable_exchange(shoal_variable *variable, shoal_tensor *value)
{
    shoal_tensor *previous = variable->value;
    variable->value = value;
    size_t size_bytes = value != nullptr ? shoal_tensor_bytes(value) : 0;
    size_t rows = size_bytes > 0 && value->shape.rank > 0 ? (size_t)value->shape.dims[0] : 1;
    atomic_store_explicit(&variable->size_bytes, size_bytes, memory_order_relaxed);
    atomic_store_explicit(&variable->row_bytes, size_bytes / rows, memory_order_relaxed);
    return previous;
}

shoal_code shoal_variable_make_writable(shoal_variable *variable, shoal_error *error)
{
    if (!shoal_tensor_is_exclusive(variable->value)) {
        shoal_tensor *copy;
        SHOAL_TRY(shoal_tensor_copy(variable->value, &copy, error));
        shoal_tensor_release(shoal_variable_exchange(variable, copy));
    }
    return SHOAL_OK;
}

/* ---- Backups ---- */

/* `*spec` borrows from `definition`. */
static shoal_code parse_definition(const shoal_tensor *definition, definition_header *header,
                                   shoal_variable_spec *spec, shoal_error *error)
{
    const char *end = (const char *)definition->data + definition->count;
    if (definition->count > sizeof *header && end[-1] == '\0') {
        memcpy(header, definition->data, sizeof *header);
        const char *container = (const char *)definition->data + sizeof *header;
        const char *name = container + strlen(container) + 1;
        *spec = (shoal_variable_spec){.container = container,
                                      .name = header->has_name ? name : nullptr,
                                      .is_reference = header->is_reference,
                                      .is_table = header->is_table,
                                      .dtype = header->dtype,
                                      .has_shape = header->has_shape,
                                      .shape = header->shape};
        if (name < end && header->shape.rank <= SHOAL_RANK_MAX) {
            return SHOAL_OK;
        }
    }
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a variable's definition is malformed");
}

/* Inserts `created`, in place of any entry with its name: the primary has removed that one. */
static bool replace_entry(shoal_variable_store *store, entry *created)
{
    entry *previous;
    pthread_mutex_lock(&store->mutex);
    HASH_FIND(hh, store->entries, created->text, created->key_bytes, previous);
    if (previous != nullptr) {
        HASH_DEL(store->entries, previous);
        release_entry(previous);
    }
    pthread_mutex_unlock(&store->mutex);
    entry *inserted = find_or_insert_entry(store, created);
    if (inserted != nullptr) {
        release_entry(inserted);
    }
    return inserted != nullptr;
}

static shoal_code create_backup(const shoal_kernel_env *env, const shoal_tensor *definition,
                                shoal_replicable **out, shoal_error *error)
{
    definition_header header;
    shoal_variable_spec spec;
    SHOAL_TRY(parse_definition(definition, &header, &spec, error));
    /* A variable can outlive its owner, and `env` is then the server's, without private tables. */
    bool has_store = !header.has_owner || env->private_tables != nullptr;
    shoal_variable_store *store =
        header.is_private && env->private_tables != nullptr ? env->private_tables : env->variables;
    entry *created = new_entry(store, &spec);
    if (created != nullptr && spec.name != nullptr && has_store && !replace_entry(store, created)) {
        release_entry(created);
        created = nullptr;
    }
    if (created == nullptr) {
        return shoal_fail_memory(error, "a variable");
    }
    *out = &created->variable.replicable;
    return SHOAL_OK;
}

/* A later sweep removes the entry from its store. */
static void drop_backup(shoal_replicable *resource)
{
    shoal_variable_destroy_value(SHOAL_CONTAINER_OF(resource, shoal_variable, replicable), nullptr);
}

const shoal_replicable_ops shoal_variable_ops = {.kind = SHOAL_RESOURCE_VARIABLE,
                                                 .has_handles = true,
                                                 .create = create_backup,
                                                 .apply = shoal_variable_apply_change,
                                                 .copy_piece = shoal_variable_copy_piece,
                                                 .drop = drop_backup};
