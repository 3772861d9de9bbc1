#include "server/executor/function_library.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash_table.h"
#include "rpc/protobuf/unpack.h"
#include "server/commit/context_changes.h"
#include "server/executor/plan.h"

typedef struct shoal_function_set {
    UT_hash_handle hh;
    atomic_size_t reference_count;
    size_t registration_count; /* Guarded by the library's mutex. */
    size_t function_count;
    shoal_function functions[]; /* The registered function, then its callees sorted by name. */
} shoal_function_set;

/* The header of a SHOAL_CHANGE_FUNCTION. The definitions of the function and its callees follow. */
typedef struct function_change {
    uint64_t registration_count;
    uint64_t is_graph;
} function_change;

static int compare_keys(const void *a, const void *b)
{
    static_assert(offsetof(Shoal__Tf__AttrEntry, key) == offsetof(Shoal__Tf__StringEntry, key),
                  "both entry types must have `key` at the same offset");
    const size_t offset = offsetof(Shoal__Tf__AttrEntry, key);
    return strcmp(*(char **)(*(uint8_t *const *)a + offset),
                  *(char **)(*(uint8_t *const *)b + offset));
}

/* Sorts map entries, which clients send in any order, and drops unknown fields. The message then
 * serializes to fewer bytes, and to identical bytes for identical functions. */
static void make_canonical(ProtobufCMessage *message)
{
    message->n_unknown_fields = 0;
    const ProtobufCMessageDescriptor *type = message->descriptor;
    for (const ProtobufCFieldDescriptor *field = type->fields;
         field < type->fields + type->n_fields; field++) {
        if (field->type != PROTOBUF_C_TYPE_MESSAGE) {
            continue;
        }
        ProtobufCMessage **children = (void *)((uint8_t *)message + field->offset);
        const void *quantifier = (uint8_t *)message + field->quantifier_offset;
        size_t count;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            count = *(const size_t *)quantifier;
            children = *(void **)children;
        } else if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) {
            count = *(const uint32_t *)quantifier == field->id;
        } else {
            count = *children != nullptr;
        }
        if (count > 1 && (field->descriptor == &shoal__tf__attr_entry__descriptor ||
                          field->descriptor == &shoal__tf__string_entry__descriptor)) {
            qsort(children, count, sizeof *children, compare_keys);
        }
        for (size_t i = 0; i < count; i++) {
            make_canonical(children[i]);
        }
    }
}

static char *join_output_names(const Shoal__Tf__OpDef *signature)
{
    size_t text_bytes = 1;
    for (size_t i = 0; i < signature->n_output_arg; i++) {
        text_bytes += strlen(signature->output_arg[i]->name) + 1;
    }
    char *text = calloc(1, text_bytes);
    char *end = text;
    for (size_t i = 0; text != nullptr && i < signature->n_output_arg; i++) {
        end = stpcpy(stpcpy(end, i > 0 ? " " : ""), signature->output_arg[i]->name);
    }
    return text;
}

static shoal_code add_to_set(shoal_function_set *function_set, Shoal__Tf__FunctionDef *definition,
                             bool is_graph, shoal_error *error)
{
    if (definition == nullptr || definition->signature == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a function has no signature");
    }
    make_canonical(&definition->base);
    shoal_function *function = &function_set->functions[function_set->function_count++];
    *function = (shoal_function){
        .function_set = function_set,
        .name = strdup(definition->signature->name),
        .is_graph = is_graph,
        .input_count = definition->signature->n_input_arg,
        .output_count = definition->signature->n_output_arg,
        .output_names = join_output_names(definition->signature),
        .definition = malloc(shoal__tf__function_def__get_packed_size(definition)),
    };
    if (function->name == nullptr || function->output_names == nullptr ||
        function->definition == nullptr) {
        return shoal_fail_memory(error, "a function");
    }
    function->definition_bytes = shoal__tf__function_def__pack(definition, function->definition);
    return SHOAL_OK;
}

static void release_set(shoal_function_set *function_set)
{
    if (atomic_fetch_sub(&function_set->reference_count, 1) > 1) {
        return;
    }
    for (size_t i = 0; i < function_set->function_count; i++) {
        shoal_function *function = &function_set->functions[i];
        shoal_graph_plan_free(function->plan);
        free(function->definition);
        free(function->output_names);
        free(function->name);
    }
    free(function_set);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const shoal_function *)a)->name, ((const shoal_function *)b)->name);
}

static shoal_code create_set(Shoal__Tf__FunctionDef *definition,
                             const Shoal__Tf__FunctionDefLibrary *callees, bool is_graph,
                             shoal_function_set **out, shoal_error *error)
{
    size_t callee_count = callees != nullptr ? callees->n_function : 0;
    shoal_function_set *function_set =
        calloc(1, sizeof *function_set + (1 + callee_count) * sizeof function_set->functions[0]);
    if (function_set == nullptr) {
        return shoal_fail_memory(error, "a function");
    }
    function_set->reference_count = 1;
    shoal_code code = add_to_set(function_set, definition, is_graph, error);
    for (size_t i = 0; i < callee_count && code == SHOAL_OK; i++) {
        code = add_to_set(function_set, callees->function[i], false, error);
    }
    if (code != SHOAL_OK) {
        release_set(function_set);
        return code;
    }
    qsort(function_set->functions + 1, callee_count, sizeof function_set->functions[0],
          compare_names);
    *out = function_set;
    return SHOAL_OK;
}

static void add_set_to_commit(shoal_commit *commit, shoal_function_library *library,
                              const shoal_function_set *function_set)
{
    const function_change header = {function_set->registration_count,
                                    function_set->functions->is_graph};
    size_t count = function_set->registration_count > 0 ? function_set->function_count : 1;
    shoal_tensor **tensors = calloc(1 + count, sizeof *tensors);
    if (tensors == nullptr) {
        shoal_commit_add(commit, library->context, SHOAL_CHANGE_FUNCTION, SHOAL_TENSORS(nullptr));
        return;
    }
    tensors[0] = shoal_commit_copy_bytes(&header, sizeof header);
    for (size_t i = 0; i < count; i++) {
        const shoal_function *function = &function_set->functions[i];
        tensors[1 + i] = shoal_commit_copy_bytes(function->definition, function->definition_bytes);
    }
    shoal_commit_add(commit, library->context, SHOAL_CHANGE_FUNCTION, tensors, 1 + count);
    free(tensors);
}

/* The caller holds the library's mutex. */
static void commit_set(shoal_function_library *library, const shoal_function_set *function_set)
{
    shoal_commit commit;
    if (shoal_commit_begin(&commit, library->context, nullptr)) {
        add_set_to_commit(&commit, library, function_set);
        shoal_commit_end(&commit);
    }
}

void shoal_function_library_init(shoal_function_library *library, shoal_replicable *context)
{
    library->context = context;
    pthread_mutex_init(&library->mutex, nullptr);
    library->function_sets = nullptr;
}

void shoal_function_library_clear(shoal_function_library *library)
{
    shoal_function_set *function_set, *next;
    HASH_ITER(hh, library->function_sets, function_set, next)
    {
        HASH_DEL(library->function_sets, function_set);
        release_set(function_set);
    }
    pthread_mutex_destroy(&library->mutex);
}

static shoal_code register_set(shoal_function_library *library, shoal_function_set *function_set,
                               shoal_error *error)
{
    const shoal_function *function = function_set->functions;
    shoal_function_set *registered;
    HASH_FIND_STR(library->function_sets, function->name, registered);
    if (registered == nullptr) {
        HASH_ADD_KEYPTR(hh, library->function_sets, function->name, strlen(function->name),
                        function_set);
        if (HASH_ADD_FAILED(function_set)) {
            return shoal_fail_memory(error, "a function");
        }
        function_set->reference_count++;
        registered = function_set;
    } else if (registered->functions->definition_bytes != function->definition_bytes ||
               memcmp(registered->functions->definition, function->definition,
                      function->definition_bytes) != 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "another function is already registered as \"%s\"", function->name);
    }
    registered->registration_count++;
    commit_set(library, registered);
    return SHOAL_OK;
}

shoal_code shoal_function_library_add(shoal_function_library *library,
                                      Shoal__Tf__FunctionDef *definition,
                                      Shoal__Tf__FunctionDefLibrary *callees, bool is_graph,
                                      shoal_error *error)
{
    shoal_function_set *function_set;
    SHOAL_TRY(create_set(definition, callees, is_graph, &function_set, error));
    pthread_mutex_lock(&library->mutex);
    shoal_code code = register_set(library, function_set, error);
    pthread_mutex_unlock(&library->mutex);
    release_set(function_set);
    return code;
}

shoal_code shoal_function_library_remove(shoal_function_library *library, const char *name,
                                         shoal_error *error)
{
    pthread_mutex_lock(&library->mutex);
    shoal_function_set *function_set;
    HASH_FIND_STR(library->function_sets, name, function_set);
    bool is_last = function_set != nullptr && --function_set->registration_count == 0;
    if (function_set != nullptr) {
        commit_set(library, function_set);
    }
    if (is_last) {
        HASH_DEL(library->function_sets, function_set);
    }
    pthread_mutex_unlock(&library->mutex);
    if (function_set == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "cannot remove \"%s\", which is not registered", name);
    }
    if (is_last) {
        release_set(function_set);
    }
    return SHOAL_OK;
}

shoal_function *shoal_function_library_find(shoal_function_library *library,
                                            const shoal_function *caller, const char *name)
{
    if (caller != nullptr) {
        shoal_function_set *caller_set = caller->function_set;
        shoal_function *callee =
            bsearch(&(const shoal_function){.name = (char *)name}, caller_set->functions + 1,
                    caller_set->function_count - 1, sizeof *callee, compare_names);
        if (callee != nullptr) {
            caller_set->reference_count++;
            return callee;
        }
    }
    pthread_mutex_lock(&library->mutex);
    shoal_function_set *function_set;
    HASH_FIND_STR(library->function_sets, name, function_set);
    if (function_set != nullptr) {
        function_set->reference_count++;
    }
    pthread_mutex_unlock(&library->mutex);
    return function_set != nullptr ? function_set->functions : nullptr;
}

void shoal_function_release(shoal_function *function)
{
    if (function != nullptr) {
        release_set(function->function_set);
    }
}

void shoal_function_library_copy(shoal_function_library *library)
{
    shoal_commit commit;
    pthread_mutex_lock(&library->mutex);
    if (library->function_sets != nullptr && shoal_commit_begin_copy(&commit, library->context)) {
        for (const shoal_function_set *function_set = library->function_sets;
             function_set != nullptr; function_set = function_set->hh.next) {
            add_set_to_commit(&commit, library, function_set);
        }
        shoal_commit_end(&commit);
    }
    pthread_mutex_unlock(&library->mutex);
}

static shoal_code unpack_set(const shoal_change *change, bool is_graph, shoal_proto_arena *arena,
                             shoal_function_set **out, shoal_error *error)
{
    size_t count = change->tensor_count - 1;
    Shoal__Tf__FunctionDef **definitions =
        shoal_proto_arena_allocate(arena, count * sizeof *definitions);
    if (definitions == nullptr) {
        return shoal_fail_memory(error, "a function");
    }
    for (size_t i = 0; i < count; i++) {
        const shoal_tensor *packed = change->tensors[1 + i];
        SHOAL_TRY(shoal_proto_unpack(&shoal__tf__function_def__descriptor, packed->data,
                                     packed->count, arena, &definitions[i], error));
    }
    const Shoal__Tf__FunctionDefLibrary callees = {.n_function = count - 1,
                                                   .function = definitions + 1};
    return create_set(definitions[0], &callees, is_graph, out, error);
}

shoal_code shoal_function_library_apply(shoal_function_library *library, const shoal_change *change,
                                        shoal_error *error)
{
    function_change header;
    SHOAL_TRY(shoal_change_read_header(change, &header, sizeof header, error));
    if (change->tensor_count < 2) {
        return shoal_change_fail_malformed(change, error);
    }
    shoal_proto_arena arena = {};
    shoal_function_set *function_set, *previous;
    shoal_code code = unpack_set(change, header.is_graph, &arena, &function_set, error);
    shoal_proto_arena_clear(&arena);
    SHOAL_TRY(code);

    pthread_mutex_lock(&library->mutex);
    HASH_FIND_STR(library->function_sets, function_set->functions->name, previous);
    if (previous != nullptr) {
        HASH_DEL(library->function_sets, previous);
        release_set(previous);
    }
    if (header.registration_count > 0) {
        function_set->registration_count = header.registration_count - 1;
        code = register_set(library, function_set, error);
    }
    pthread_mutex_unlock(&library->mutex);
    release_set(function_set);
    return code;
}
