/* base/sharding.h has the rules that distribute a new variable. One that exists is used where it
 * is, so a client of all servers also finds the variables of a client of one.
 *
 * The creator of a split variable is the client that creates the marker on its home shard. Other
 * clients wait for the parts, so that all parts come from one initial value. */
#include "client/registry.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "client/array.h"
#include "client/creation.h"

constexpr uint64_t PART_POLL_INTERVAL_MS = 10;

typedef enum placement_kind {
    WHOLE,   /* One part, on `shard_index`. */
    SPLIT,   /* A range of rows on each shard. */
    COPIES,  /* A whole variable on each shard. */
    MARKERS, /* The marker of a split variable on each shard. */
} placement_kind;

/* Identifies an entry of `client->variables`. It includes the dtype and shape, so that an entry
 * stays immutable even if the servers' variable is recreated. */
typedef struct variable_key {
    const char *container;
    const char *name;
    shoal_dtype dtype;
    const shoal_shape *shape;
    placement_kind placement;
    uint32_t shard_index;
    bool is_slot; /* Affects only the creation, so it is not serialized. */
} variable_key;

/* The serialized form of a variable_key, which starts with the name. */
typedef struct key_bytes {
    size_t size_bytes;
    char data[2 * SHOAL_CLIENT_NAME_BYTES_MAX];
} key_bytes;

static void serialize_key(const variable_key *key, key_bytes *out)
{
    char *end = stpcpy(stpcpy(out->data, key->name) + 1, key->container) + 1;
    *end++ = (char)key->dtype;
    *end++ = (char)key->placement;
    end = mempcpy(end, &key->shard_index, sizeof key->shard_index);
    end = mempcpy(end, key->shape->dims, key->shape->rank * sizeof *key->shape->dims);
    out->size_bytes = (size_t)(end - out->data);
}

/* `shape` must outlive `*out`. */
static shoal_code describe_layout(shoal_dtype dtype, const shoal_shape *shape, shoal_array *out,
                                  shoal_error *error)
{
    *out = (shoal_array){.dtype = dtype, .rank = shape->rank, .dims = shape->dims};
    return shoal_array_compute_bytes(dtype, shape, &out->size_bytes, error);
}

/* Returns the part of `whole` on shard `index`. Requires the mutex. */
static shoal_code intern_part(shoal_client *client, const variable_key *whole, uint32_t index,
                              shoal_remote_part **out, shoal_error *error)
{
    const shoal_shard_position position = {index, client->shard_count};
    shoal_shape shape = *whole->shape;
    variable_key key = {.container = whole->container,
                        .name = whole->name,
                        .dtype = whole->dtype,
                        .shape = &shape,
                        .placement = WHOLE,
                        .shard_index = index};
    if (whole->placement == SPLIT) {
        key.container = SHOAL_PARTS_CONTAINER;
        shape = shoal_get_part_shape(whole->shape, position);
    } else if (whole->placement == MARKERS) {
        shape = shoal_format_marker(shape.rank > 0 ? shape.dims[0] : 0, position);
    }
    shoal_array layout;
    SHOAL_TRY(describe_layout(key.dtype, &shape, &layout, error));

    key_bytes bytes;
    bool is_new;
    serialize_key(&key, &bytes);
    shoal_client_shard *shard = &client->shards[index];
    shoal_remote_part *part = *out =
        shoal_client_intern(&shard->parts, bytes.data, bytes.size_bytes, sizeof *part, &is_new);
    if (part == nullptr) {
        return shoal_fail_memory(error, "a variable");
    }
    if (is_new) {
        part->shard = shard;
        part->container = key.container;
        part->name = part->entry.hh.key;
        part->shape = shape;
        part->layout = layout;
        part->layout.dims = part->shape.dims;
        part->handle_id = ++shard->last_op_id;
    }
    return SHOAL_OK;
}

/* Requires the mutex. */
static shoal_code intern_locked(shoal_client *client, const variable_key *key,
                                shoal_remote_variable **out, shoal_error *error)
{
    key_bytes bytes;
    bool is_new;
    serialize_key(key, &bytes);
    uint32_t part_count = key->placement == WHOLE ? 1 : client->shard_count;
    shoal_remote_variable *variable = *out =
        shoal_client_intern(&client->variables, bytes.data, bytes.size_bytes,
                            sizeof *variable + part_count * sizeof *variable->parts, &is_new);
    if (variable == nullptr) {
        return shoal_fail_memory(error, "a variable");
    }
    if (variable->part_count == 0) { /* New, or its initialization has failed. */
        variable->client = client;
        variable->name = variable->entry.hh.key;
        variable->shape = *key->shape;
        SHOAL_TRY(describe_layout(key->dtype, &variable->shape, &variable->layout, error));
        for (uint32_t i = 0; i < part_count; i++) {
            SHOAL_TRY(intern_part(client, key, key->shard_index + i, &variable->parts[i], error));
        }
        variable->part_count = part_count;
    }
    return SHOAL_OK;
}

/* Looks up or inserts the entry for `key` with the given placement. */
static shoal_code intern_variable(shoal_client *client, variable_key key, placement_kind placement,
                                  uint32_t shard_index, shoal_remote_variable **out,
                                  shoal_error *error)
{
    key.placement = placement;
    key.shard_index = shard_index;
    SHOAL_TRY(shoal_client_lock(client, error));
    shoal_code code = intern_locked(client, &key, out, error);
    shoal_client_unlock(client);
    return code;
}

static shoal_code create_missing_parts(shoal_remote_variable *variable, shoal_initial_value initial,
                                       bool *created, shoal_error *error)
{
    size_t created_count;
    SHOAL_TRY(shoal_parts_find_or_create(variable->parts, variable->part_count, initial,
                                         &created_count, error));
    *created = created_count > 0;
    return SHOAL_OK;
}

/* Split variables. */

static shoal_code count_existing_parts(const shoal_remote_variable *variable, size_t *count,
                                       shoal_error *error)
{
    bool exists[SHOAL_SHARD_COUNT_MAX];
    SHOAL_TRY(shoal_parts_fetch_existence(variable->parts, variable->part_count, exists, error));
    *count = 0;
    for (uint32_t i = 0; i < variable->part_count; i++) {
        *count += exists[i];
    }
    return SHOAL_OK;
}

/* Waits for the creator of `variable`, unless the missing parts may have been lost. Stops after the
 * connect timeout, since the creator may have died. */
static shoal_code wait_for_creator(const shoal_remote_variable *variable, shoal_error *error)
{
    shoal_client *client = variable->client;
    uint64_t start_ms = shoal_now_ms();
    bool should_wait = true;
    while (should_wait) {
        size_t existing_count;
        SHOAL_TRY(count_existing_parts(variable, &existing_count, error));
        SHOAL_TRY(shoal_client_lock(client, error));
        should_wait = existing_count < variable->part_count && !client->has_accepted_data_loss &&
                      shoal_now_ms() - start_ms < client->options.connect_timeout_ms;
        shoal_client_unlock(client);
        if (should_wait) {
            SHOAL_TRY(shoal_client_sleep(client, PART_POLL_INTERVAL_MS, error));
        }
    }
    return SHOAL_OK;
}

static shoal_code open_split(shoal_client *client, variable_key key, shoal_initial_value initial,
                             shoal_remote_variable **out, bool *created, shoal_error *error)
{
    shoal_remote_variable *markers;
    size_t is_creator;
    size_t existing_count;
    bool has_created;
    SHOAL_TRY(intern_variable(client, key, MARKERS, 0, &markers, error));
    SHOAL_TRY(shoal_parts_find_or_create(
        &markers->parts[shoal_get_home_shard(key.name, client->shard_count)], 1,
        (shoal_initial_value){}, &is_creator, error));
    SHOAL_TRY(create_missing_parts(markers, (shoal_initial_value){}, &has_created, error));
    SHOAL_TRY(intern_variable(client, key, SPLIT, 0, out, error));
    /* A slot starts as a constant, so any client may create its missing parts. A restore after a
     * loss leaves some missing, if the checkpoint is from before the first step. */
    if (!is_creator && !key.is_slot) {
        SHOAL_TRY(wait_for_creator(*out, error));
    }
    SHOAL_TRY(count_existing_parts(*out, &existing_count, error));
    if (!is_creator && existing_count < client->shard_count) {
        /* A creator that has failed has deleted the markers. */
        SHOAL_TRY(create_missing_parts(markers, (shoal_initial_value){}, &has_created, error));
    }

    shoal_code code = create_missing_parts(*out, initial, created, error);
    if (code == SHOAL_RESOURCE_EXHAUSTED && existing_count == 0) {
        shoal_parts_destroy((*out)->parts, client->shard_count);
        shoal_parts_destroy(markers->parts, client->shard_count);
    }
    return code;
}

/* Sets `key->placement` and `key->shard_index` to those of the variable that exists, or else to
 * those of a new one. */
static shoal_code locate_variable(shoal_client *client, variable_key *key, shoal_error *error)
{
    uint32_t shard_count = client->shard_count;
    uint32_t home = shoal_get_home_shard(key->name, shard_count);
    shoal_remote_variable *candidates;
    bool exists[SHOAL_SHARD_COUNT_MAX];
    SHOAL_TRY(intern_variable(client, *key, COPIES, 0, &candidates, error));
    SHOAL_TRY(shoal_parts_fetch_existence(candidates->parts, shard_count, exists, error));

    key->shard_index = home;
    bool is_split = shoal_should_split(key->dtype, key->shape, shard_count);
    for (uint32_t i = 0; i < shard_count; i++) {
        uint32_t index = (home + i) % shard_count;
        if (exists[index]) {
            shoal_shape shape;
            int64_t row_count;
            shoal_shard_position position;
            SHOAL_TRY(shoal_part_fetch_shape(candidates->parts[index], &shape, error));
            /* A marker that does not match is opened as a whole variable, which fails. */
            is_split = shoal_parse_marker(&shape, &row_count, &position) && key->shape->rank > 0 &&
                       row_count == key->shape->dims[0] && position.index == index &&
                       position.count == shard_count;
            key->shard_index = index;
            break;
        }
    }
    key->placement = is_split ? SPLIT : WHOLE;
    return SHOAL_OK;
}

static shoal_code open_variable(shoal_client *client, variable_key key, shoal_initial_value initial,
                                shoal_remote_variable **out, bool *created, shoal_error *error)
{
    if (key.placement == SPLIT) {
        return open_split(client, key, initial, out, created, error);
    }
    SHOAL_TRY(intern_variable(client, key, key.placement, key.shard_index, out, error));
    return create_missing_parts(*out, initial, created, error);
}

shoal_code shoal_client_find_or_create_variable(shoal_client *client, const char *name,
                                                const shoal_array *initial,
                                                shoal_remote_variable **out, bool *created,
                                                shoal_error *error)
{
    shoal_shape shape;
    SHOAL_TRY(shoal_client_check_name("variable", name, error));
    SHOAL_TRY(shoal_array_get_shape(initial, &shape, error));
    if (initial->data != nullptr) {
        SHOAL_TRY(shoal_array_check(initial, &shape, error));
    }
    variable_key key = {.container = "", .name = name, .dtype = initial->dtype, .shape = &shape};
    if (client->shard_count > 1) {
        SHOAL_TRY(locate_variable(client, &key, error));
    }
    shoal_remote_variable *variable;
    bool has_created;
    SHOAL_TRY(open_variable(client, key, (shoal_initial_value){.data = initial->data}, &variable,
                            &has_created, error));
    *out = variable;
    if (created != nullptr) {
        *created = has_created;
    }
    return SHOAL_OK;
}

shoal_code shoal_client_variable(shoal_client *client, const char *name, const shoal_array *initial,
                                 shoal_remote_variable **out, shoal_error *error)
{
    return shoal_client_find_or_create_variable(client, name, initial, out, nullptr, error);
}

/* Slots. */

/* Whether each part was seen to exist in its shard's current context. Requires the mutex. */
static bool is_verified(const shoal_remote_variable *variable)
{
    for (uint32_t i = 0; i < variable->part_count; i++) {
        const shoal_remote_part *part = variable->parts[i];
        if (part->verified_context_id != part->shard->stream.context_id) {
            return false;
        }
    }
    return true;
}

/* Records the initial value of an accumulator beside each of its parts. A restore needs it for a
 * checkpoint from before the first step. */
static shoal_code record_initial_value(shoal_client *client, variable_key key, double value,
                                       shoal_error *error)
{
    shoal_remote_variable *record;
    bool created;
    key.container = SHOAL_INITIAL_VALUES_CONTAINER;
    key.dtype = SHOAL_FLOAT64;
    key.shape = SHOAL_SCALAR;
    key.placement = key.placement == WHOLE ? WHOLE : COPIES;
    return open_variable(client, key, (shoal_initial_value){.fill_value = value}, &record, &created,
                         error);
}

shoal_code shoal_registry_open_slot(shoal_remote_variable *variable, shoal_optimizer_slot slot,
                                    double fill_value, shoal_remote_variable **out,
                                    shoal_error *error)
{
    shoal_client *client = variable->client;
    char name[SHOAL_CLIENT_NAME_BYTES_MAX + 32];
    snprintf(name, sizeof name, "%s/%s", variable->name, shoal_slot_suffixes[slot]);
    bool is_counter = slot == SHOAL_SLOT_STEP_COUNT;
    const variable_key key = {
        .container = "",
        .name = name,
        .dtype = is_counter ? SHOAL_INT64 : variable->layout.dtype,
        .shape = is_counter ? SHOAL_SCALAR : &variable->shape,
        .placement = variable->part_count == 1 ? WHOLE : (is_counter ? COPIES : SPLIT),
        .shard_index = (uint32_t)(variable->parts[0]->shard - client->shards),
        .is_slot = true,
    };

    SHOAL_TRY(shoal_client_lock(client, error));
    shoal_code code = intern_locked(client, &key, out, error);
    bool verified = code == SHOAL_OK && is_verified(*out);
    shoal_client_unlock(client);
    if (code != SHOAL_OK || verified) {
        return code;
    }

    bool created;
    if (slot == SHOAL_SLOT_ACCUMULATOR) {
        SHOAL_TRY(record_initial_value(client, key, fill_value, error));
    }
    SHOAL_TRY(open_variable(client, key, (shoal_initial_value){.fill_value = fill_value}, out,
                            &created, error));
    SHOAL_TRY(shoal_client_lock(client, error));
    for (uint32_t i = 0; i < (*out)->part_count; i++) {
        (*out)->parts[i]->verified_context_id = (*out)->parts[i]->handle_context_id;
    }
    shoal_client_unlock(client);
    return SHOAL_OK;
}

const char *shoal_remote_variable_name(const shoal_remote_variable *variable)
{
    return variable->name;
}

const shoal_array *shoal_remote_variable_layout(const shoal_remote_variable *variable)
{
    return &variable->layout;
}

uint32_t shoal_remote_variable_shard_count(const shoal_remote_variable *variable)
{
    return variable->part_count;
}
