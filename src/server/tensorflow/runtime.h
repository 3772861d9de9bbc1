/* An eager context in libtensorflow. Thread-safe. */
#ifndef SHOAL_SERVER_TENSORFLOW_RUNTIME_H
#define SHOAL_SERVER_TENSORFLOW_RUNTIME_H

#include "base/tensor.h"
#include "proto/graph.pb-c.h"
#include "rpc/protobuf/unpack.h"
#include "server/tensorflow/c_api/c_api.h"

/* Reference-counted. Each resource in the context holds a reference. */
typedef struct shoal_tf_runtime {
    shoal_object object;
    shoal_tf_api tf;
    TFE_Context *context;
    TF_Graph *graph; /* Used only to look up OpDefs. */
    char device[];   /* The server's device name, used in resource handles. */
} shoal_tf_runtime;

/* An attribute with a serialized AttrValue, the form that libtensorflow accepts. */
typedef struct shoal_packed_attribute {
    const char *name;
    const void *value;
    size_t value_bytes;
} shoal_packed_attribute;

typedef struct shoal_tf_op {
    const char *name;
    shoal_packed_attribute *attributes;
    size_t attribute_count;
    size_t input_count;
    size_t output_count;
    bool is_stateful;
    /* libtensorflow shares one kernel, and its state, among all ops with equal attributes, unless
     * they differ in this name. May be nullptr. */
    const char *instance_name;
} shoal_tf_op;

/* Loads `library` and creates a CPU-only context. `*out` is a new reference. */
[[nodiscard]] shoal_code shoal_tf_runtime_new(const char *library, const char *device,
                                              shoal_tf_runtime **out, shoal_error *error);

/* Unpacks the definition of `op` into `arena`. Returns SHOAL_NOT_FOUND for an unknown op. */
[[nodiscard]] shoal_code shoal_tf_runtime_get_op_def(shoal_tf_runtime *runtime, const char *op,
                                                     shoal_proto_arena *arena,
                                                     Shoal__Tf__OpDef **out, shoal_error *error);

/* The input and output counts in `op` must match its OpDef. The caller deletes all handles. */
[[nodiscard]] shoal_code shoal_tf_runtime_execute(shoal_tf_runtime *runtime, const shoal_tf_op *op,
                                                  TFE_TensorHandle *const *inputs,
                                                  TFE_TensorHandle **outputs, shoal_error *error);

#endif
