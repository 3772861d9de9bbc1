/* Fuzzes the tensor codec. Zero-copy unpacking must give the same message as protobuf-c, and each
 * tensor that decodes must be unchanged by another round of encoding and decoding. */
#include <string.h>

#include "fuzz/fuzz.h"
#include "proto/eager.pb-c.h"
#include "rpc/codec/tensor_codec.h"

constexpr size_t POOL_BYTES = 64 * SHOAL_KIB;

static const ProtobufCMessageDescriptor *const type = &shoal__tf__queue_item__descriptor;

static void require_equal(const ProtobufCMessage *a, const ProtobufCMessage *b)
{
    size_t size_bytes = protobuf_c_message_get_packed_size(a);
    uint8_t *packed = malloc(2 * size_bytes + 1);
    require(packed != nullptr && protobuf_c_message_get_packed_size(b) == size_bytes);
    protobuf_c_message_pack(a, packed);
    protobuf_c_message_pack(b, packed + size_bytes);
    require(memcmp(packed, packed + size_bytes, size_bytes) == 0);
    free(packed);
}

/* Decodes `*proto` and replaces it with its encoding. Returns false if the tensor is invalid or an
 * allocation fails. */
static bool reencode_tensor(Shoal__Tf__TensorProto **proto, shoal_buffer *buffer,
                            shoal_outgoing_message *outgoing, shoal_error *error)
{
    shoal_tensor *tensor = nullptr;
    bool succeeded = shoal_tensor_decode(*proto, buffer, &tensor, error) == SHOAL_OK &&
                     shoal_tensor_encode(tensor, outgoing, proto, error) == SHOAL_OK;
    shoal_tensor_release(tensor);
    return succeeded;
}

static void check_tensor(Shoal__Tf__TensorProto *once, shoal_buffer *buffer)
{
    shoal_outgoing_message outgoing = {};
    shoal_error error;
    if (reencode_tensor(&once, buffer, &outgoing, &error)) {
        Shoal__Tf__TensorProto *twice = once;
        if (reencode_tensor(&twice, nullptr, &outgoing, &error)) {
            require_equal(&once->base, &twice->base);
        } else {
            require(error.code == SHOAL_RESOURCE_EXHAUSTED);
        }
    }
    shoal_outgoing_clear(&outgoing);
}

static void check_message(const shoal_message *message)
{
    shoal_incoming_message incoming;
    if (shoal_incoming_unpack(type, message, &incoming, nullptr) == SHOAL_OK) {
        void *reference;
        if (shoal_proto_unpack(type, message->data, message->size_bytes, &incoming.arena,
                               &reference, nullptr) == SHOAL_OK) {
            require_equal(incoming.proto, reference);
        }
        const Shoal__Tf__QueueItem *item = incoming.proto;
        bool has_tensors = item->item_case == SHOAL__TF__QUEUE_ITEM__ITEM_SEND_TENSOR;
        for (size_t i = 0; has_tensors && i < item->send_tensor->n_tensors; i++) {
            check_tensor(item->send_tensor->tensors[i], incoming.buffer);
        }
    }
    shoal_incoming_clear(&incoming);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    shoal_pool_set_limit(POOL_BYTES + size_bytes);

    /* Also parse the input as a bare TensorProto, where a mutation need not preserve outer
     * lengths. */
    shoal_proto_arena arena = {};
    Shoal__Tf__TensorProto *proto;
    if (shoal_proto_unpack(&shoal__tf__tensor_proto__descriptor, data, size_bytes, &arena, &proto,
                           nullptr) == SHOAL_OK) {
        check_tensor(proto, nullptr);
    }
    shoal_proto_arena_clear(&arena);

    if (size_bytes >= SHOAL_RPC_PREFIX_BYTES) {
        shoal_receive_buffer receive_buffer = {};
        shoal_incoming_provide_buffer(nullptr, nullptr, data, size_bytes, &receive_buffer);
        require(receive_buffer.destination != nullptr);
        memcpy(receive_buffer.destination, data, size_bytes);
        check_message(&(shoal_message){.data = receive_buffer.destination,
                                       .size_bytes = size_bytes,
                                       .receive_buffer = &receive_buffer});
        receive_buffer.release.run(receive_buffer.release.context);
    }
    require(shoal_pool_get_used_bytes() == 0);
    return 0;
}
