#include "client/batch.h"

#include <string.h>

#include "base/error.h"
#include "client/array.h"
#include "client/attribute.h"
#include "rpc/codec/tensor_codec.h"

/* Numeric arrays of at least this size are sent without a copy, at the cost that the caller blocks
 * until they are written to the socket. */
constexpr size_t ZERO_COPY_BYTES_MIN = 32 * SHOAL_KIB;

/* The op id that makes the server return the op's outputs in the reply. */
constexpr int64_t OP_ID_RETURN_OUTPUTS = -1;

void shoal_batch_init(shoal_batch *batch, shoal_client_shard *shard)
{
    memset(batch, 0, offsetof(shoal_batch, error_storage));
    batch->shard = shard;
    batch->error = batch->reply.error = &batch->error_storage;
}

void *shoal_batch_allocate(shoal_batch *batch, size_t count, size_t element_bytes)
{
    if (batch->code != SHOAL_OK) {
        return nullptr;
    }
    void *memory = count <= SHOAL_RPC_MESSAGE_BYTES_MAX
                       ? shoal_proto_arena_allocate(&batch->outgoing.arena, count * element_bytes)
                       : nullptr;
    if (memory == nullptr) {
        batch->code = shoal_fail_memory(batch->error, "a request");
    }
    return memory;
}

/* Inputs. */

Shoal__Tf__TensorShapeProto *shoal_batch_encode_shape(shoal_batch *batch, const shoal_shape *shape)
{
    Shoal__Tf__TensorShapeProto *proto = nullptr;
    if (batch->code == SHOAL_OK) {
        batch->code = shoal_shape_encode(shape, &batch->outgoing, &proto, batch->error);
    }
    return proto;
}

/* Returns a tensor without content, which TensorFlow decodes as all zeros. */
static shoal_batch_value *new_tensor(shoal_batch *batch, shoal_dtype dtype,
                                     const shoal_shape *shape)
{
    struct {
        shoal_batch_value value;
        Shoal__Tf__TensorProto tensor;
    } *parts = shoal_batch_allocate(batch, 1, sizeof *parts);
    if (parts == nullptr) {
        return nullptr;
    }
    shoal__tf__operation__input__init(&parts->value);
    shoal__tf__tensor_proto__init(&parts->tensor);
    parts->value.item_case = SHOAL__TF__OPERATION__INPUT__ITEM_TENSOR;
    parts->value.tensor = &parts->tensor;
    parts->tensor.dtype = (int32_t)dtype;
    parts->tensor.tensor_shape = shoal_batch_encode_shape(batch, shape);
    return &parts->value;
}

static void on_slice_released(void *batch)
{
    ((shoal_batch *)batch)->borrowed_count--;
}

static void set_numeric_content(shoal_batch *batch, Shoal__Tf__TensorProto *tensor,
                                const shoal_array *array)
{
    tensor->tensor_content = (ProtobufCBinaryData){array->size_bytes, (uint8_t *)array->data};
    batch->tensor_bytes += array->size_bytes;
    if (array->size_bytes < ZERO_COPY_BYTES_MIN) {
        batch->copied_bytes += array->size_bytes;
    } else if (batch->code == SHOAL_OK) {
        batch->borrowed_count++;
        const shoal_byte_slice slice = {array->data, array->size_bytes, {on_slice_released, batch}};
        batch->code = shoal_outgoing_borrow(&batch->outgoing, slice, batch->error);
    }
}

static void set_string_content(shoal_batch *batch, Shoal__Tf__TensorProto *tensor,
                               const shoal_array *array)
{
    constexpr size_t framing_bytes_max = 6; /* A protobuf tag and a length. */
    size_t count = array->size_bytes / sizeof(shoal_blob);
    tensor->string_val = shoal_batch_allocate(batch, count, sizeof *tensor->string_val);
    for (size_t i = 0; tensor->string_val != nullptr && i < count; i++) {
        shoal_blob string;
        memcpy(&string, (const uint8_t *)array->data + i * sizeof string, sizeof string);
        tensor->string_val[tensor->n_string_val++] =
            (ProtobufCBinaryData){string.size_bytes, (uint8_t *)string.data};
        batch->copied_bytes += framing_bytes_max + string.size_bytes;
        batch->tensor_bytes += framing_bytes_max + string.size_bytes;
    }
}

shoal_batch_value *shoal_batch_add_array(shoal_batch *batch, const shoal_array *array,
                                         const shoal_shape *shape)
{
    shoal_shape own_shape;
    if (batch->code == SHOAL_OK && shape == nullptr) {
        batch->code = shoal_array_get_shape(array, &own_shape, batch->error);
        shape = &own_shape;
    }
    if (batch->code == SHOAL_OK) {
        batch->code = shoal_array_check(array, shape, batch->error);
    }
    shoal_batch_value *value = new_tensor(batch, array->dtype, shape);
    if (value != nullptr && array->data != nullptr) {
        (array->dtype == SHOAL_STRING ? set_string_content
                                      : set_numeric_content)(batch, value->tensor, array);
    }
    return value;
}

shoal_batch_value *shoal_batch_add_ids(shoal_batch *batch, const int64_t *ids, size_t id_count)
{
    const shoal_array array = {
        .dtype = SHOAL_INT64, .data = ids, .size_bytes = id_count * sizeof *ids};
    return shoal_batch_add_array(batch, &array, SHOAL_VECTOR(id_count));
}

shoal_batch_value *shoal_batch_add_string(shoal_batch *batch, const void *data, size_t size_bytes)
{
    const shoal_blob string = {data, size_bytes};
    const shoal_array array = {.dtype = SHOAL_STRING, .data = &string, .size_bytes = sizeof string};
    return shoal_batch_add_array(batch, &array, SHOAL_SCALAR);
}

shoal_batch_value *shoal_batch_add_constant(shoal_batch *batch, shoal_dtype dtype,
                                            const shoal_shape *shape, double value)
{
    shoal_batch_value *constant = new_tensor(batch, dtype, shape);
    union {
        float float32;
        double float64;
        int64_t int64;
    } *element = value != 0 ? shoal_batch_allocate(batch, 1, sizeof *element) : nullptr;
    if (constant == nullptr || element == nullptr) {
        return constant;
    }

    /* TensorFlow fills the tensor by repeating the last value of the list. */
    Shoal__Tf__TensorProto *tensor = constant->tensor;
    if (dtype == SHOAL_FLOAT32) {
        element->float32 = (float)value;
        tensor->float_val = &element->float32;
        tensor->n_float_val = 1;
    } else if (dtype == SHOAL_FLOAT64) {
        element->float64 = value;
        tensor->double_val = &element->float64;
        tensor->n_double_val = 1;
    } else {
        element->int64 = (int64_t)value;
        tensor->int64_val = &element->int64;
        tensor->n_int64_val = 1;
    }
    return constant;
}

static shoal_batch_value *new_output_handle(shoal_batch *batch, int64_t op_id, int32_t index)
{
    struct {
        shoal_batch_value value;
        Shoal__Tf__RemoteTensorHandle handle;
    } *parts = shoal_batch_allocate(batch, 1, sizeof *parts);
    if (parts == nullptr) {
        return nullptr;
    }
    shoal__tf__operation__input__init(&parts->value);
    shoal__tf__remote_tensor_handle__init(&parts->handle);
    parts->value.item_case = SHOAL__TF__OPERATION__INPUT__ITEM_REMOTE_HANDLE;
    parts->value.remote_handle = &parts->handle;
    parts->handle.op_id = op_id;
    parts->handle.output_num = index;
    parts->handle.device = batch->shard->stream.device;
    return &parts->value;
}

/* Ops. */

static Shoal__Tf__QueueItem *add_item(shoal_batch *batch, Shoal__Tf__QueueItem__ItemCase kind)
{
    Shoal__Tf__QueueItem *item = shoal_batch_allocate(batch, 1, sizeof *item);
    if (item == nullptr) {
        return nullptr;
    }
    if (batch->item_count == SHOAL_BATCH_ITEMS_MAX) {
        batch->code = shoal_fail(batch->error, SHOAL_INTERNAL,
                                 "a request exceeds the limit of %zu items", SHOAL_BATCH_ITEMS_MAX);
        return nullptr;
    }
    shoal__tf__queue_item__init(item);
    item->item_case = kind;
    batch->items[batch->item_count++] = item;
    return item;
}

static void add_op(shoal_batch *batch, const shoal_batch_op *op, int64_t id)
{
    Shoal__Tf__Operation *proto = shoal_batch_allocate(batch, 1, sizeof *proto);
    shoal_batch_value **inputs = shoal_batch_allocate(batch, op->input_count, sizeof *inputs);
    Shoal__Tf__AttrEntry **attributes =
        shoal_batch_allocate(batch, op->attribute_count, sizeof *attributes);
    Shoal__Tf__QueueItem *item = add_item(batch, SHOAL__TF__QUEUE_ITEM__ITEM_OPERATION);
    if (proto == nullptr || inputs == nullptr || attributes == nullptr || item == nullptr) {
        return;
    }

    item->operation = proto;
    shoal__tf__operation__init(proto);
    proto->id = id;
    proto->name = (char *)op->name;
    proto->device = batch->shard->stream.device;
    proto->op_inputs = inputs;
    proto->attrs = attributes;
    for (size_t i = 0; i < op->input_count; i++) {
        inputs[proto->n_op_inputs++] = op->inputs[i];
    }
    for (size_t i = 0; i < op->attribute_count; i++) {
        attributes[proto->n_attrs++] = shoal_attribute_encode(batch, &op->attributes[i]);
    }
}

void shoal_batch_run(shoal_batch *batch, const shoal_batch_op *op)
{
    add_op(batch, op, OP_ID_RETURN_OUTPUTS);
}

static shoal_batch_value *retain_output(shoal_batch *batch, int32_t index)
{
    shoal_batch_value *output = new_output_handle(batch, batch->shard->last_op_id, index);
    if (output != nullptr && batch->output_count < SHOAL_BATCH_ITEMS_MAX) {
        batch->outputs[batch->output_count++] = output->remote_handle;
    }
    return output;
}

shoal_batch_value *shoal_batch_compute(shoal_batch *batch, const shoal_batch_op *op)
{
    add_op(batch, op, ++batch->shard->last_op_id);
    return retain_output(batch, 0);
}

shoal_batch_value *shoal_batch_get_next_output(shoal_batch *batch)
{
    return batch->code == SHOAL_OK
               ? retain_output(batch, batch->outputs[batch->output_count - 1]->output_num + 1)
               : nullptr;
}

int64_t shoal_batch_store(shoal_batch *batch, const shoal_batch_op *op)
{
    add_op(batch, op, ++batch->shard->last_op_id);
    return batch->shard->last_op_id;
}

shoal_batch_value *shoal_batch_get_stored(shoal_batch *batch, int64_t op_id)
{
    return new_output_handle(batch, op_id, 0);
}

void shoal_batch_release_output(shoal_batch *batch, int64_t op_id, int32_t index)
{
    shoal_batch_value *output = new_output_handle(batch, op_id, index);
    Shoal__Tf__QueueItem *item = add_item(batch, SHOAL__TF__QUEUE_ITEM__ITEM_HANDLE_TO_DECREF);
    if (output != nullptr && item != nullptr) {
        item->handle_to_decref = output->remote_handle;
    }
}

/* Without this item, TensorFlow's server replies before it has run an op that has no outputs. */
static void add_sync(shoal_batch *batch)
{
    static Shoal__Tf__SyncRemoteExecutorForStream sync =
        SHOAL__TF__SYNC_REMOTE_EXECUTOR_FOR_STREAM__INIT;
    Shoal__Tf__QueueItem *item =
        add_item(batch, SHOAL__TF__QUEUE_ITEM__ITEM_SYNC_REMOTE_EXECUTOR_FOR_STREAM);
    if (item != nullptr) {
        item->sync_remote_executor_for_stream = &sync;
    }
}

/* Sending. */

void shoal_batch_set_destination(shoal_batch *batch, shoal_dtype dtype, void *data,
                                 size_t size_bytes)
{
    if (batch->code == SHOAL_OK && size_bytes > SHOAL_BATCH_TENSOR_BYTES_MAX) {
        batch->code = shoal_fail(batch->error, SHOAL_RESOURCE_EXHAUSTED,
                                 "cannot read %zu bytes from one server at once: the limit is %zu. "
                                 "Gather fewer rows",
                                 size_bytes, SHOAL_BATCH_TENSOR_BYTES_MAX);
    }
    batch->reply.destination = data;
    batch->reply.destination_bytes = size_bytes;
    batch->reply.destination_dtype = dtype;
}

void shoal_batch_finish(shoal_batch *batch)
{
    for (size_t i = 0; i < batch->output_count; i++) {
        shoal_batch_release_output(batch, batch->outputs[i]->op_id, batch->outputs[i]->output_num);
    }
    add_sync(batch);
    if (batch->code == SHOAL_OK && batch->tensor_bytes > SHOAL_BATCH_TENSOR_BYTES_MAX) {
        batch->code = shoal_fail(batch->error, SHOAL_RESOURCE_EXHAUSTED,
                                 "cannot send %zu bytes at once: the limit is %zu. Create a larger "
                                 "variable from zeros, and update it by rows",
                                 batch->tensor_bytes, SHOAL_BATCH_TENSOR_BYTES_MAX);
    }
}

void shoal_batch_send(shoal_batch *batch, shoal_batch_mode mode)
{
    if (mode != SHOAL_BATCH_DISCARD) {
        Shoal__Tf__EnqueueRequest message = SHOAL__TF__ENQUEUE_REQUEST__INIT;
        message.queue = batch->items;
        message.n_queue = batch->item_count;
        bool is_update = mode == SHOAL_BATCH_UPDATE;
        const shoal_eager_request request = {.message = &message,
                                             .outgoing = &batch->outgoing,
                                             .copied_bytes = batch->copied_bytes,
                                             .reply = is_update ? nullptr : &batch->reply,
                                             .is_update = is_update};
        shoal_eager_stream *stream = &batch->shard->stream;
        batch->code = mode == SHOAL_BATCH_UNARY_CALL
                          ? shoal_eager_stream_send_unary(stream, &request, batch->error)
                          : shoal_eager_stream_enqueue(stream, &request, batch->error);
        batch->awaits_reply = !is_update && batch->code == SHOAL_OK;
    }
    shoal_outgoing_clear(&batch->outgoing);
}

/* Runs VarHandleOp in a separate request, so that the handle exists even if the calling batch fails
 * and is never sent. */
static shoal_code create_handle(shoal_remote_part *part, shoal_error *error)
{
    shoal_batch batch;
    shoal_batch_init(&batch, part->shard);
    batch.error = error;
    const shoal_blob name = {part->name, strlen(part->name)};
    const shoal_blob container = {part->container, strlen(part->container)};
    add_op(&batch,
           &(shoal_batch_op){
               "VarHandleOp", nullptr, 0,
               SHOAL_ATTRIBUTES(
                   SHOAL_TYPE("dtype", part->layout.dtype),
                   {.name = "shape", .kind = SHOAL_ATTRIBUTE_SHAPE, .values = &part->layout},
                   {.name = "container", .kind = SHOAL_ATTRIBUTE_STRING, .values = &container},
                   {.name = "shared_name", .kind = SHOAL_ATTRIBUTE_STRING, .values = &name})},
           part->handle_id);
    shoal_batch_finish(&batch);
    if (batch.code == SHOAL_OK) {
        Shoal__Tf__EnqueueRequest message = SHOAL__TF__ENQUEUE_REQUEST__INIT;
        message.queue = batch.items;
        message.n_queue = batch.item_count;
        const shoal_eager_request request = {.message = &message, .outgoing = &batch.outgoing};
        batch.code = shoal_eager_stream_enqueue(&part->shard->stream, &request, error);
    }
    shoal_outgoing_clear(&batch.outgoing);
    if (batch.code == SHOAL_OK) {
        part->handle_context_id = part->shard->stream.context_id;
    }
    return batch.code;
}

shoal_batch_value *shoal_batch_get_handle(shoal_batch *batch, shoal_remote_part *part)
{
    if (batch->code == SHOAL_OK && part->handle_context_id != batch->shard->stream.context_id) {
        batch->code = create_handle(part, batch->error);
    }
    return new_output_handle(batch, part->handle_id, 0);
}
