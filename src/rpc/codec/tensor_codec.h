/* Conversion of tensors and shapes to and from TensorFlow's protobuf messages. */
#ifndef SHOAL_RPC_CODEC_TENSOR_CODEC_H
#define SHOAL_RPC_CODEC_TENSOR_CODEC_H

#include "base/tensor.h"
#include "proto/graph.pb-c.h"
#include "rpc/codec/zero_copy_codec.h"

/* A `proto` of nullptr is a scalar's shape. An unknown rank is an error, and an unknown dimension
 * is not. */
[[nodiscard]] shoal_code shoal_shape_decode(const Shoal__Tf__TensorShapeProto *proto,
                                            shoal_shape *out, shoal_error *error);

/* Sets `*out` to a tensor that the caller releases. Numeric data inside `buffer`, which may be
 * nullptr, is referenced in place, and other data is copied. A resource handle holds only its
 * names, and refers to no local resource. */
[[nodiscard]] shoal_code shoal_tensor_decode(const Shoal__Tf__TensorProto *proto,
                                             shoal_buffer *buffer, shoal_tensor **out,
                                             shoal_error *error);

/* Both allocate `*out` in `outgoing`. A small tensor is copied. A large one is retained and sent
 * from its own memory, so it must not be modified until that reference is released. */
[[nodiscard]] shoal_code shoal_shape_encode(const shoal_shape *shape,
                                            shoal_outgoing_message *outgoing,
                                            Shoal__Tf__TensorShapeProto **out, shoal_error *error);
[[nodiscard]] shoal_code shoal_tensor_encode(shoal_tensor *tensor, shoal_outgoing_message *outgoing,
                                             Shoal__Tf__TensorProto **out, shoal_error *error);

#endif
