#include "server/tensorflow/runtime.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/cpu_limit.h"
#include "base/error.h"
#include "base/varint.h"

static void destroy_runtime(shoal_object *object)
{
    shoal_tf_runtime *runtime = SHOAL_CONTAINER_OF(object, shoal_tf_runtime, object);
    runtime->tf.TF_DeleteGraph(runtime->graph);
    runtime->tf.TFE_DeleteContext(runtime->context);
    free(runtime);
}

/* Writes the ConfigProto field `tag` with the CPU count, unless the environment variable `name`
 * sets it. TensorFlow's defaults follow the affinity mask, and ignore a CPU quota. */
static uint8_t *write_thread_count(uint8_t *out, uint8_t tag, const char *name)
{
    if (getenv(name) != nullptr || isinf(shoal_get_cpu_quota())) {
        return out;
    }
    *out = tag;
    return shoal_varint_write(out + 1, shoal_get_cpu_count());
}

static shoal_code open_context(shoal_tf_runtime *runtime, shoal_error *error)
{
    /* The serialized ConfigProto {device_count: {"GPU": 0}}, which leaves the GPUs to workers. */
    static const uint8_t device_count[] = {0x0A, 7, 0x0A, 3, 'G', 'P', 'U', 0x10, 0};
    constexpr uint8_t intra_op_threads_tag = 2 << 3;
    constexpr uint8_t inter_op_threads_tag = 5 << 3;

    uint8_t config[sizeof device_count + 2 * (size_t)(1 + SHOAL_VARINT_BYTES_MAX)];
    uint8_t *end = mempcpy(config, device_count, sizeof device_count);
    end = write_thread_count(end, intra_op_threads_tag, "TF_NUM_INTRAOP_THREADS");
    end = write_thread_count(end, inter_op_threads_tag, "TF_NUM_INTEROP_THREADS");

    const shoal_tf_api *tf = &runtime->tf;
    TF_Status *status = tf->TF_NewStatus();
    TFE_ContextOptions *options = tf->TFE_NewContextOptions();
    tf->TFE_ContextOptionsSetConfig(options, config, (size_t)(end - config), status);
    runtime->context = tf->TFE_NewContext(options, status);
    shoal_code code = shoal_tf_check_status(tf, status, error);
    tf->TFE_DeleteContextOptions(options);
    tf->TF_DeleteStatus(status);
    return code;
}

shoal_code shoal_tf_runtime_new(const char *library, const char *device, shoal_tf_runtime **out,
                                shoal_error *error)
{
    shoal_tf_runtime *runtime = calloc(1, sizeof *runtime + strlen(device) + 1);
    if (runtime == nullptr) {
        return shoal_fail_memory(error, "a TensorFlow context");
    }
    shoal_code code = shoal_tf_load(library, &runtime->tf, error);
    if (code == SHOAL_OK) {
        code = open_context(runtime, error);
    }
    if (code != SHOAL_OK) {
        free(runtime);
        return code;
    }
    atomic_init(&runtime->object.reference_count, 1);
    runtime->object.destroy = destroy_runtime;
    runtime->graph = runtime->tf.TF_NewGraph();
    memcpy(runtime->device, device, strlen(device) + 1);
    *out = runtime;
    return SHOAL_OK;
}

shoal_code shoal_tf_runtime_get_op_def(shoal_tf_runtime *runtime, const char *op,
                                       shoal_proto_arena *arena, Shoal__Tf__OpDef **out,
                                       shoal_error *error)
{
    const shoal_tf_api *tf = &runtime->tf;
    TF_Status *status = tf->TF_NewStatus();
    TF_Buffer *packed = tf->TF_NewBuffer();
    tf->TF_GraphGetOpDef(runtime->graph, op, packed, status);
    shoal_code code = shoal_tf_check_status(tf, status, error);
    if (code == SHOAL_OK) {
        code = shoal_proto_unpack(&shoal__tf__op_def__descriptor, packed->data, packed->length,
                                  arena, out, error);
    }
    tf->TF_DeleteBuffer(packed);
    tf->TF_DeleteStatus(status);
    return code;
}

shoal_code shoal_tf_runtime_execute(shoal_tf_runtime *runtime, const shoal_tf_op *op,
                                    TFE_TensorHandle *const *inputs, TFE_TensorHandle **outputs,
                                    shoal_error *error)
{
    const shoal_tf_api *tf = &runtime->tf;
    TF_Status *status = tf->TF_NewStatus();
    TFE_Op *call = tf->TFE_NewOp(runtime->context, op->name, status);
    for (size_t i = 0; i < op->attribute_count && tf->TF_GetCode(status) == SHOAL_OK; i++) {
        const shoal_packed_attribute *attribute = &op->attributes[i];
        tf->TFE_OpSetAttrValueProto(call, attribute->name, attribute->value, attribute->value_bytes,
                                    status);
    }
    if (op->instance_name != nullptr && tf->TF_GetCode(status) == SHOAL_OK) {
        tf->TFE_OpSetAttrString(call, "_shoal_instance", op->instance_name,
                                strlen(op->instance_name));
    }
    for (size_t i = 0; i < op->input_count && tf->TF_GetCode(status) == SHOAL_OK; i++) {
        tf->TFE_OpAddInput(call, inputs[i], status);
    }
    if (tf->TF_GetCode(status) == SHOAL_OK) {
        int output_count = (int)op->output_count;
        tf->TFE_Execute(call, outputs, &output_count, status);
    }
    shoal_code code = shoal_tf_check_status(tf, status, error);
    tf->TFE_DeleteOp(call);
    tf->TF_DeleteStatus(status);
    return code;
}
