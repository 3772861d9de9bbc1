/* shoal_client_run(): runs one arbitrary op. */
#include <stdlib.h>

#include "base/error.h"
#include "client/fanout.h"

static shoal_code decode_outputs(const shoal_reply *reply, shoal_array ***outputs,
                                 size_t *output_count)
{
    size_t count = shoal_reply_count_outputs(reply);
    shoal_array **arrays = calloc(shoal_max(count, 1), sizeof *arrays);
    if (arrays == nullptr) {
        return shoal_fail_memory(reply->error, "an op's outputs");
    }
    for (size_t i = 0; i < count; i++) {
        shoal_code code = shoal_reply_get_output(reply, i, &arrays[i]);
        if (code != SHOAL_OK) {
            while (i > 0) {
                shoal_array_free(arrays[--i]);
            }
            free(arrays);
            return code;
        }
    }
    *outputs = arrays;
    *output_count = count;
    return SHOAL_OK;
}

/* Returns the shard of the op's variables, or the first shard if it has none. */
static shoal_code choose_shard(shoal_client *client, const shoal_operation *operation,
                               shoal_client_shard **out, shoal_error *error)
{
    const shoal_remote_variable *first = nullptr;
    for (size_t i = 0; i < operation->input_count; i++) {
        const shoal_remote_variable *variable = operation->inputs[i].variable;
        if (variable == nullptr) {
            continue;
        }
        first = first != nullptr ? first : variable;
        if (variable->client != client) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "the variable %s belongs to another client", variable->name);
        }
        if (variable->part_count > 1) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                              "an op runs on one server, but the variable %s is split over %u",
                              variable->name, variable->part_count);
        }
        if (variable->parts[0]->shard != first->parts[0]->shard) {
            return shoal_fail(
                error, SHOAL_INVALID_ARGUMENT,
                "an op runs on one server, but the variables %s and %s are on different ones",
                first->name, variable->name);
        }
    }
    *out = first != nullptr ? first->parts[0]->shard : &client->shards[0];
    return SHOAL_OK;
}

shoal_code shoal_client_run(shoal_client *client, const shoal_operation *operation,
                            shoal_array ***outputs, size_t *output_count, shoal_error *error)
{
    if (operation->name == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "operation->name is null");
    }
    shoal_client_shard *shard;
    shoal_fanout fanout;
    SHOAL_TRY(choose_shard(client, operation, &shard, error));
    SHOAL_TRY(shoal_fanout_begin(&fanout, client, 1, error));
    shoal_batch *batch = shoal_fanout_add(&fanout, shard);
    shoal_batch_value **inputs =
        shoal_batch_allocate(batch, operation->input_count, sizeof *inputs);
    for (size_t i = 0; inputs != nullptr && i < operation->input_count; i++) {
        const shoal_input *input = &operation->inputs[i];
        inputs[i] = input->variable != nullptr
                        ? shoal_batch_get_handle(batch, input->variable->parts[0])
                        : shoal_batch_add_array(batch, &input->array, nullptr);
    }
    shoal_batch_run(batch, &(shoal_batch_op){operation->name, inputs, operation->input_count,
                                             operation->attributes, operation->attribute_count});

    shoal_code code = shoal_fanout_call(&fanout);
    if (code == SHOAL_OK) {
        batch->reply.error = error;
        code = decode_outputs(&batch->reply, outputs, output_count);
    }
    shoal_fanout_clear(&fanout);
    return code;
}
