/* Creates a variable atomically, if it does not exist.
 *
 * The native engine has an op for that. TensorFlow has no create-if-absent op, and a check followed
 * by an assignment would let a slow client overwrite the updates of a faster one. However,
 * AssignVariableOp with validate_shape succeeds only if the variable is uninitialized or already
 * has that shape. So a client first assigns a claim: an empty tensor of a random shape that no
 * other client matches. The initial value follows in the same request, and so is assigned only by
 * the client whose claim succeeded. */
#include "client/creation.h"

#include <inttypes.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/secret.h"
#include "client/fanout.h"
#include "client/variable_ops.h"

/* The dtype of a variable up to this size is checked by reading it. A larger one is checked by
 * gathering zero rows, because a read would make a concurrent update copy the whole tensor. */
constexpr size_t READ_TO_CHECK_BYTES_MAX = SHOAL_MIB;

/* Begins a batch for each part, with an op whose only input is the part's handle. */
static shoal_code begin_handle_ops(shoal_fanout *fanout, shoal_remote_part *const *parts,
                                   size_t count, shoal_batch_op op, shoal_error *error)
{
    SHOAL_TRY(shoal_fanout_begin(fanout, parts[0]->shard->client, count, error));
    for (size_t i = 0; i < count; i++) {
        shoal_batch *batch = shoal_fanout_add(fanout, parts[i]->shard);
        shoal_batch_run(
            batch, &(shoal_batch_op){op.name, SHOAL_INPUTS(shoal_batch_get_handle(batch, parts[i])),
                                     op.attributes, op.attribute_count});
    }
    return SHOAL_OK;
}

shoal_code shoal_parts_fetch_existence(shoal_remote_part *const *parts, size_t count, bool *exists,
                                       shoal_error *error)
{
    shoal_fanout fanout;
    SHOAL_TRY(begin_handle_ops(&fanout, parts, count,
                               (shoal_batch_op){.name = "VarIsInitializedOp"}, error));
    return shoal_fanout_fetch_flags(&fanout, exists);
}

shoal_code shoal_part_fetch_shape(shoal_remote_part *part, shoal_shape *out, shoal_error *error)
{
    const shoal_batch_op op = {"VariableShape", nullptr, 0,
                               SHOAL_ATTRIBUTES(SHOAL_TYPE("out_type", SHOAL_INT64))};
    uint64_t start_ms = shoal_now_ms();
    /* The shape is a claim while the server is between two ops of another client's request. */
    do {
        shoal_fanout fanout;
        shoal_array *result;
        SHOAL_TRY(begin_handle_ops(&fanout, &part, 1, op, error));
        SHOAL_TRY(shoal_fanout_fetch(&fanout, &result));
        out->rank = (uint32_t)shoal_min(result->size_bytes / sizeof *out->dims, SHOAL_RANK_MAX);
        memcpy(out->dims, result->data, out->rank * sizeof *out->dims);
        shoal_array_free(result);
    } while (shoal_is_claim(out) &&
             shoal_now_ms() - start_ms < part->shard->client->options.connect_timeout_ms);
    return SHOAL_OK;
}

void shoal_parts_destroy(shoal_remote_part *const *parts, size_t count)
{
    const shoal_batch_op op = {"DestroyResourceOp", nullptr, 0,
                               SHOAL_ATTRIBUTES(SHOAL_FLAG("ignore_lookup_error", true))};
    shoal_fanout fanout;
    if (begin_handle_ops(&fanout, parts, count, op, nullptr) == SHOAL_OK) {
        (void)shoal_fanout_call(&fanout);
        shoal_fanout_clear(&fanout);
    }
}

/* Checking a part that exists. */

static shoal_code fail_shape_mismatch(const shoal_remote_part *part, const shoal_shape *actual,
                                      shoal_error *error)
{
    int64_t row_count;
    shoal_shard_position position;
    if (shoal_parse_marker(actual, &row_count, &position)) {
        return shoal_fail(
            error, SHOAL_INVALID_ARGUMENT,
            "the variable %s exists with %" PRId64 " rows, of which %s has part %u of %u: "
            "use the same shape, and list the same servers in the same order",
            part->name, row_count, part->shard->address, position.index, position.count);
    }
    if (shoal_parse_marker(&part->shape, &row_count, &position)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the variable %s exists with the shape %s, and is not split", part->name,
                          shoal_shape_format(actual).text);
    }
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the variable %s exists with %s %s, not %s",
                      part->name, *part->container != '\0' ? "a part of shape" : "the shape",
                      shoal_shape_format(actual).text, shoal_shape_format(&part->shape).text);
}

static bool is_native(const shoal_remote_part *part)
{
    shoal_client_loop_lock(&part->shard->client->loop);
    bool result = part->shard->stream.is_native;
    shoal_client_unlock(part->shard->client);
    return result;
}

static shoal_code check_dtype_native(shoal_remote_part *part, shoal_error *error)
{
    shoal_fanout fanout;
    shoal_array *result;
    SHOAL_TRY(
        begin_handle_ops(&fanout, &part, 1, (shoal_batch_op){.name = "ShoalVariableType"}, error));
    SHOAL_TRY(shoal_fanout_fetch(&fanout, &result));
    int32_t dtype = 0;
    memcpy(&dtype, result->data, shoal_min(result->size_bytes, sizeof dtype));
    shoal_array_free(result);
    if (dtype != (int32_t)part->layout.dtype) {
        return shoal_fail(
            error, SHOAL_INVALID_ARGUMENT, "the variable %s exists with a type other than %s: %s",
            part->name, shoal_dtype_name(part->layout.dtype), shoal_dtype_name((shoal_dtype)dtype));
    }
    return SHOAL_OK;
}

static shoal_code check_dtype(shoal_remote_part *part, shoal_error *error)
{
    if (is_native(part)) {
        return check_dtype_native(part, error);
    }
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, part->shard->client, 1, error));
    shoal_batch *batch = shoal_fanout_add(&fanout, part->shard);
    bool is_small = part->layout.size_bytes <= READ_TO_CHECK_BYTES_MAX;
    shoal_batch_read(batch, part, is_small ? nullptr : shoal_batch_add_ids(batch, nullptr, 0));
    shoal_code code = shoal_fanout_call_unary(&fanout);
    shoal_fanout_clear(&fanout);
    if (code == SHOAL_INVALID_ARGUMENT) {
        shoal_error_prefix(error, "the variable %s exists with a type other than %s", part->name,
                           shoal_dtype_name(part->layout.dtype));
    }
    return code;
}

static shoal_code check_existing(shoal_remote_part *part, shoal_error *error)
{
    shoal_shape shape;
    SHOAL_TRY(shoal_part_fetch_shape(part, &shape, error));
    return shoal_shape_equal(&shape, &part->shape) ? check_dtype(part, error)
                                                   : fail_shape_mismatch(part, &shape, error);
}

/* Creating. */

static shoal_batch_value *add_initial_value(shoal_batch *batch, const shoal_remote_part *part,
                                            shoal_initial_value initial)
{
    shoal_array array = part->layout;
    array.data = initial.data;
    return initial.data != nullptr
               ? shoal_batch_add_array(batch, &array, &part->shape)
               : shoal_batch_add_constant(batch, array.dtype, &part->shape, initial.fill_value);
}

/* Returns the initial value of the part after `part`. */
static shoal_initial_value skip_part(shoal_initial_value initial, const shoal_remote_part *part)
{
    if (initial.data != nullptr) {
        initial.data = (const char *)initial.data + part->layout.size_bytes;
    }
    return initial;
}

static shoal_code create_missing_native(shoal_remote_part *const *parts, size_t count,
                                        const bool *exists, shoal_initial_value initial,
                                        size_t *created_count, shoal_error *error)
{
    shoal_fanout fanout;
    shoal_remote_part *missing[SHOAL_SHARD_COUNT_MAX];
    size_t missing_count = 0;
    SHOAL_TRY(shoal_fanout_begin(&fanout, parts[0]->shard->client, count, error));
    for (size_t i = 0; i < count; initial = skip_part(initial, parts[i++])) {
        if (!exists[i]) {
            shoal_batch *batch = shoal_fanout_add(&fanout, parts[i]->shard);
            shoal_batch_value *handle = shoal_batch_get_handle(batch, parts[i]);
            shoal_batch_run(batch, SHOAL_OP("ShoalInitializeVariable", handle,
                                            add_initial_value(batch, parts[i], initial)));
            missing[missing_count++] = parts[i];
        }
    }
    bool created[SHOAL_SHARD_COUNT_MAX];
    SHOAL_TRY(shoal_fanout_fetch_flags(&fanout, created));
    for (size_t i = 0; i < missing_count; i++) {
        *created_count += created[i];
        if (!created[i]) {
            SHOAL_TRY(check_existing(missing[i], error));
        }
    }
    return SHOAL_OK;
}

/* Adds ops that fail with SHOAL_INVALID_ARGUMENT if another client's claim came first. Returns the
 * id of the op whose output is the value. */
static int64_t add_claim_and_assignment(shoal_batch *batch, shoal_remote_part *part,
                                        shoal_initial_value initial)
{
    uint64_t random;
    shoal_random_bytes(&random, sizeof random);
    const shoal_shape claim = {2,
                               {0, SHOAL_CLAIM_DIM_MIN + (int64_t)(random % SHOAL_CLAIM_DIM_MIN)}};
    shoal_dtype dtype = part->layout.dtype;

    /* Materializes the value first, so that running out of memory cannot leave the claim in
     * place. */
    shoal_batch_value *input = add_initial_value(batch, part, initial);
    shoal_batch_value *value =
        shoal_batch_compute(batch, &(shoal_batch_op){"Identity", SHOAL_INPUTS(input),
                                                     SHOAL_ATTRIBUTES(SHOAL_TYPE("T", dtype))});
    int64_t value_id = part->shard->last_op_id;
    shoal_batch_assign(batch, part, shoal_batch_add_constant(batch, dtype, &claim, 0), true);
    shoal_batch_assign(batch, part, value, false);
    return value_id;
}

/* Frees the value that a failed request did not release, and checks the part that another client
 * has created. If there is none, returns `claim_error`. */
static shoal_code handle_failed_claim(shoal_remote_part *part, int64_t value_id,
                                      const shoal_error *claim_error, shoal_error *error)
{
    shoal_fanout fanout;
    SHOAL_TRY(shoal_fanout_begin(&fanout, part->shard->client, 1, error));
    shoal_batch_release_output(shoal_fanout_add(&fanout, part->shard), value_id, 0);
    (void)shoal_fanout_call_unary(&fanout);
    shoal_fanout_clear(&fanout);

    bool exists;
    SHOAL_TRY(shoal_parts_fetch_existence(&part, 1, &exists, error));
    return exists ? check_existing(part, error) : shoal_error_copy(error, claim_error);
}

/* Uses unary RPCs, so that the expected failure of a claim does not close a stream. */
static shoal_code create_missing(shoal_remote_part *const *parts, size_t count, const bool *exists,
                                 shoal_initial_value initial, size_t *created_count,
                                 shoal_error *error)
{
    shoal_fanout fanout;
    int64_t value_ids[SHOAL_SHARD_COUNT_MAX];
    SHOAL_TRY(shoal_fanout_begin(&fanout, parts[0]->shard->client, count, error));
    for (size_t i = 0; i < count; i++) {
        value_ids[i] = exists[i]
                           ? 0
                           : add_claim_and_assignment(shoal_fanout_add(&fanout, parts[i]->shard),
                                                      parts[i], initial);
        initial = skip_part(initial, parts[i]);
    }
    shoal_code code = shoal_fanout_call_unary(&fanout);
    if (code == SHOAL_INVALID_ARGUMENT) {
        code = SHOAL_OK;
    }
    const shoal_batch *next_batch = fanout.batches;
    for (size_t i = 0; i < count && code == SHOAL_OK; i++) {
        if (exists[i]) {
            continue;
        }
        const shoal_batch *batch = next_batch++;
        if (batch->code == SHOAL_OK && batch->reply.code == SHOAL_OK) {
            *created_count += batch->awaits_reply;
        } else if (batch->reply.code == SHOAL_INVALID_ARGUMENT) {
            code = handle_failed_claim(parts[i], value_ids[i], batch->error, error);
        } else {
            code = shoal_error_copy(error, batch->error);
        }
    }
    shoal_fanout_clear(&fanout);
    return code;
}

shoal_code shoal_parts_find_or_create(shoal_remote_part *const *parts, size_t count,
                                      shoal_initial_value initial, size_t *created_count,
                                      shoal_error *error)
{
    bool exists[SHOAL_SHARD_COUNT_MAX];
    bool all_exist = true;
    *created_count = 0;
    SHOAL_TRY(shoal_parts_fetch_existence(parts, count, exists, error));
    for (size_t i = 0; i < count; i++) {
        if (exists[i]) {
            SHOAL_TRY(check_existing(parts[i], error));
        }
        all_exist &= exists[i];
    }
    if (all_exist) {
        return SHOAL_OK;
    }
    bool all_native = true;
    for (size_t i = 0; i < count; i++) {
        all_native &= is_native(parts[i]);
    }
    return (all_native ? create_missing_native : create_missing)(parts, count, exists, initial,
                                                                 created_count, error);
}
