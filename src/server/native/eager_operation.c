#include "server/native/eager_operation.h"

#include "base/error.h"
#include "rpc/codec/tensor_codec.h"
#include "server/kernels/variable.h"

/* The operation id with which a client requests values instead of handles. */
constexpr int64_t BY_VALUE_ID = -1;

static shoal_eager_context *get_eager_context(const shoal_server_request *request)
{
    return SHOAL_CONTAINER_OF(request->context.client, shoal_eager_context, client);
}

static shoal_code fetch_input(const shoal_server_request *request,
                              const Shoal__Tf__Operation__Input *input, shoal_tensor **out,
                              shoal_error *error)
{
    if (input->item_case != SHOAL__TF__OPERATION__INPUT__ITEM_REMOTE_HANDLE) {
        return shoal_tensor_decode(input->tensor, request->incoming.buffer, out, error);
    }
    const Shoal__Tf__RemoteTensorHandle *handle = input->remote_handle;
    shoal_code code = shoal_handle_table_get(&get_eager_context(request)->handles, handle->op_id,
                                             handle->output_num, out, error);
    const shoal_device_name *self = &request->context.client->device;
    if (code != SHOAL_OK && shoal_device_name_is_remote(handle->device, self) &&
        shoal_device_name_is_remote(handle->op_device, self)) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED,
                          "an input is on %s, and the native engine does not split a function "
                          "across tasks" SHOAL_USE_TENSORFLOW_HINT,
                          handle->device);
    }
    return code;
}

static shoal_code prepare_operator(shoal_eager_operation *operation, bool may_block,
                                   shoal_error *error)
{
    const Shoal__Tf__Operation *proto = operation->proto;
    const shoal_kernel_node node = {
        .op = proto->name,
        .attributes = proto->attrs,
        .attribute_count = proto->n_attrs,
        .input_count = proto->n_op_inputs,
    };
    shoal_client_context *client = operation->request->context.client;
    if (proto->is_function || proto->is_component_function) {
        return shoal_operator_init_call(&operation->op, client, &node, error);
    }
    return shoal_operator_init(&operation->op, client, nullptr, &node, may_block, error);
}

static void on_execution_done(shoal_op_execution *execution)
{
    shoal_eager_operation *operation =
        SHOAL_CONTAINER_OF(execution, shoal_eager_operation, execution);
    operation->on_done(operation);
}

/* Returns whether the operation was applied before a failover, and need not run for its outputs. */
static bool is_already_applied(shoal_eager_operation *operation)
{
    const shoal_commit_origin *origin = operation->origin;
    return origin != nullptr && origin->is_replay &&
           (operation->op.output_count == 0 ||
            shoal_op_history_find_results(origin->history, origin->op_number, operation->outputs,
                                          operation->op.output_count));
}

static bool execute_operator(shoal_eager_operation *operation)
{
    static const shoal_op_location eager_location;
    shoal_request_context *request_context = &operation->request->context;
    if (!request_context->has_failed) {
        operation->outputs = shoal_server_request_allocate(
            operation->request, operation->op.output_count, sizeof *operation->outputs);
    }
    if (request_context->has_failed || operation->is_dry_run || is_already_applied(operation) ||
        shoal_op_try_run_inline(&operation->op, request_context, &eager_location, operation->inputs,
                                operation->outputs)) {
        return true;
    }
    operation->execution = (shoal_op_execution){
        .op = &operation->op,
        .request_context = request_context,
        .inputs = operation->inputs,
        .outputs = operation->outputs,
        .on_done = on_execution_done,
    };
    return shoal_op_execution_start(&operation->execution);
}

static shoal_code prepare_on_worker(shoal_work_item *work_item, shoal_error *error)
{
    return prepare_operator(SHOAL_CONTAINER_OF(work_item, shoal_eager_operation, prepare_work),
                            true, error);
}

static void on_prepared(shoal_work_item *work_item)
{
    shoal_eager_operation *operation =
        SHOAL_CONTAINER_OF(work_item, shoal_eager_operation, prepare_work);
    if (execute_operator(operation)) {
        operation->on_done(operation);
    }
}

bool shoal_eager_operation_start(shoal_eager_operation *operation,
                                 const Shoal__Tf__Operation *proto)
{
    shoal_server_request *request = operation->request;
    shoal_request_context *request_context = &request->context;
    shoal_error error;
    operation->proto = proto;
    operation->inputs =
        shoal_server_request_allocate(request, proto->n_op_inputs, sizeof *operation->inputs);
    for (size_t i = 0; i < proto->n_op_inputs && !request_context->has_failed; i++) {
        shoal_request_context_check(
            request_context,
            fetch_input(request, proto->op_inputs[i], &operation->inputs[i], &error), &error);
    }
    if (request_context->has_failed) {
        return true;
    }
    shoal_code code = prepare_operator(operation, false, &error);
    if (code == SHOAL_UNIMPLEMENTED) {
        shoal_operator_clear(&operation->op);
        operation->prepare_work =
            (shoal_work_item){.run = prepare_on_worker, .on_done = on_prepared};
        shoal_request_context_offload(request_context, &operation->prepare_work);
        return false;
    }
    shoal_request_context_check(request_context, code, &error);
    return execute_operator(operation);
}

static shoal_code publish_output(shoal_eager_operation *operation, size_t index, int32_t number,
                                 Shoal__Tf__QueueResponse *response, shoal_error *error)
{
    shoal_server_request *request = operation->request;
    shoal_tensor **output = &operation->outputs[index];
    if (*output == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s has received a dead value",
                          operation->proto->name);
    }
    SHOAL_TRY(shoal_dereference(output, error));
    if (operation->proto->id == BY_VALUE_ID) {
        return shoal_tensor_encode(*output, &request->outgoing,
                                   &response->tensor[response->n_tensor++], error);
    }
    SHOAL_TRY(shoal_shape_encode(&(*output)->shape, &request->outgoing,
                                 &response->shape[response->n_shape++], error));
    if (operation->proto->is_function) {
        response->device[response->n_device++] = ""; /* Empty means the operation's device. */
    }
    return shoal_handle_table_put(&get_eager_context(request)->handles, operation->proto->id,
                                  number, shoal_tensor_take(output), error);
}

static void publish_outputs(shoal_eager_operation *operation, const int32_t *output_numbers,
                            size_t output_number_count, Shoal__Tf__QueueResponse *response)
{
    shoal_server_request *request = operation->request;
    size_t count = operation->op.output_count;
    if (output_numbers != nullptr && output_number_count != count) {
        shoal_request_context_failf(&request->context, SHOAL_INTERNAL,
                                    "\"%s\" has %zu outputs, not %zu", operation->proto->name,
                                    count, output_number_count);
        return;
    }
    response->shape = shoal_server_request_allocate(request, count, sizeof *response->shape);
    response->tensor = shoal_server_request_allocate(request, count, sizeof *response->tensor);
    response->device = shoal_server_request_allocate(request, count, sizeof *response->device);
    for (size_t i = 0; i < count && !request->context.has_failed; i++) {
        shoal_error error;
        int32_t number = output_numbers != nullptr ? output_numbers[i] : (int32_t)i;
        shoal_request_context_check(&request->context,
                                    publish_output(operation, i, number, response, &error), &error);
    }
}

void shoal_eager_operation_end(shoal_eager_operation *operation, const int32_t *output_numbers,
                               size_t output_number_count, Shoal__Tf__QueueResponse *response)
{
    if (!operation->request->context.has_failed) {
        publish_outputs(operation, output_numbers, output_number_count, response);
    }
    if (operation->inputs != nullptr) {
        shoal_tensors_release(operation->inputs, operation->proto->n_op_inputs);
    }
    if (operation->outputs != nullptr) {
        shoal_tensors_release(operation->outputs, operation->op.output_count);
    }
    operation->inputs = operation->outputs = nullptr;
    shoal_operator_clear(&operation->op);
}
