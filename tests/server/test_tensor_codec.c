/* Encoding and decoding of tensors in messages, including the zero-copy paths. */
#include <stdlib.h>

#include "check.h"
#include "proto/eager.pb-c.h"
#include "rpc/codec/tensor_codec.h"

constexpr size_t TENSORS_MAX = 4;

static shoal_error error;
static unsigned seed = 1;

static size_t draw_below(size_t limit)
{
    return (size_t)rand_r(&seed) % limit;
}

static shoal_tensor *make_random_tensor(void)
{
    static const shoal_dtype dtypes[] = {SHOAL_FLOAT32, SHOAL_INT8, SHOAL_COMPLEX128, SHOAL_STRING};
    static const char text[300] = "text\0and what follows a NUL";
    shoal_shape shape = {.rank = (uint32_t)draw_below(4)};
    for (uint32_t i = 0; i < shape.rank; i++) {
        shape.dims[i] = (int64_t)draw_below(i == 0 ? 600 : 12);
    }
    shoal_tensor *tensor = nullptr;
    assert_ok(shoal_tensor_new(dtypes[draw_below(SHOAL_COUNT_OF(dtypes))], &shape, &tensor, &error),
              &error);
    for (size_t i = 0; tensor->dtype == SHOAL_STRING && i < tensor->count; i++) {
        size_t length = draw_below(i % 50 == 0 ? sizeof text : 3);
        assert_ok(shoal_tensor_set_string(tensor, i, text, length, &error), &error);
    }
    for (size_t i = 0; tensor->dtype != SHOAL_STRING && i < shoal_tensor_bytes(tensor); i++) {
        ((uint8_t *)tensor->data)[i] = (uint8_t)draw_below(256);
    }
    return tensor;
}

static void assert_tensors_equal(const shoal_tensor *a, const shoal_tensor *b)
{
    assert_int_equal(a->dtype, b->dtype);
    assert_true(shoal_shape_equal(&a->shape, &b->shape));
    if (a->dtype != SHOAL_STRING) {
        assert_memory_equal(a->data, b->data, shoal_tensor_bytes(a));
        return;
    }
    for (size_t i = 0; i < a->count; i++) {
        shoal_string left = shoal_tensor_get_string(a, i), right = shoal_tensor_get_string(b, i);
        assert_int_equal(left.size_bytes, right.size_bytes);
        assert_memory_equal(left.data, right.data, left.size_bytes);
    }
}

/* Packs `message` and unpacks it again, with the receive buffer that a call would use. */
static shoal_incoming_message pack_and_unpack(const ProtobufCMessage *message)
{
    uint8_t *bytes = test_malloc(protobuf_c_message_get_packed_size(message) + 1);
    shoal_message received = {.data = bytes, .size_bytes = protobuf_c_message_pack(message, bytes)};
    shoal_receive_buffer receive_buffer = {};
    if (received.size_bytes >= SHOAL_RPC_LARGE_MESSAGE_BYTES_MIN) {
        shoal_incoming_provide_buffer(nullptr, nullptr, bytes, received.size_bytes,
                                      &receive_buffer);
        received.data = memcpy(receive_buffer.destination, bytes, received.size_bytes);
        received.receive_buffer = &receive_buffer;
    }
    shoal_incoming_message incoming;
    assert_ok(shoal_incoming_unpack(message->descriptor, &received, &incoming, &error), &error);
    if (receive_buffer.release.run != nullptr) {
        receive_buffer.release.run(receive_buffer.release.context);
    }
    test_free(bytes);
    return incoming;
}

static void check_round_trip(shoal_tensor *const *sent, size_t count)
{
    shoal_outgoing_message outgoing = {};
    Shoal__Tf__TensorProto *protos[TENSORS_MAX];
    for (size_t i = 0; i < count; i++) {
        assert_ok(shoal_tensor_encode(sent[i], &outgoing, &protos[i], &error), &error);
    }
    Shoal__Tf__SendTensorOp send = SHOAL__TF__SEND_TENSOR_OP__INIT;
    send.n_tensors = count;
    send.tensors = protos;
    Shoal__Tf__QueueItem item = SHOAL__TF__QUEUE_ITEM__INIT;
    item.item_case = SHOAL__TF__QUEUE_ITEM__ITEM_SEND_TENSOR;
    item.send_tensor = &send;
    shoal_incoming_message incoming = pack_and_unpack(&item.base);
    shoal_outgoing_clear(&outgoing);

    const Shoal__Tf__SendTensorOp *received = ((Shoal__Tf__QueueItem *)incoming.proto)->send_tensor;
    assert_int_equal(received->n_tensors, count);
    for (size_t i = 0; i < count; i++) {
        shoal_tensor *tensor = nullptr;
        assert_ok(shoal_tensor_decode(received->tensors[i], incoming.buffer, &tensor, &error),
                  &error);
        assert_tensors_equal(tensor, sent[i]);
        if (tensor->dtype != SHOAL_STRING &&
            shoal_tensor_bytes(tensor) >= SHOAL_RPC_LARGE_MESSAGE_BYTES_MIN) {
            assert_ptr_equal(tensor->buffer, incoming.buffer);
        }
        shoal_tensor_release(tensor);
    }
    shoal_incoming_clear(&incoming);
}

TEST(tensors_round_trip_and_large_ones_are_not_copied)
{
    for (int round = 0; round < 300; round++) {
        shoal_tensor *sent[TENSORS_MAX];
        size_t count = 1 + draw_below(TENSORS_MAX);
        for (size_t i = 0; i < count; i++) {
            sent[i] = make_random_tensor();
        }
        check_round_trip(sent, count);
        for (size_t i = 0; i < count; i++) {
            assert_true(shoal_tensor_is_exclusive(sent[i]));
            shoal_tensor_release(sent[i]);
        }
    }
    assert_int_equal(shoal_pool_get_used_bytes(), 0);
}

TEST(a_large_decoded_tensor_is_aligned_and_exclusive)
{
    shoal_tensor *tensor = nullptr;
    assert_ok(shoal_tensor_new(SHOAL_FLOAT32, SHOAL_VECTOR(100000), &tensor, &error), &error);
    memset(tensor->data, 0, shoal_tensor_bytes(tensor));
    shoal_outgoing_message outgoing = {};
    Shoal__Tf__RecvTensorResponse response = SHOAL__TF__RECV_TENSOR_RESPONSE__INIT;
    assert_ok(shoal_tensor_encode(tensor, &outgoing, &response.tensor, &error), &error);
    shoal_tensor_release(tensor);
    shoal_incoming_message incoming = pack_and_unpack(&response.base);
    shoal_outgoing_clear(&outgoing);

    const Shoal__Tf__RecvTensorResponse *received = incoming.proto;
    assert_ok(shoal_tensor_decode(received->tensor, incoming.buffer, &tensor, &error), &error);
    shoal_incoming_clear(&incoming);
    assert_int_equal((uintptr_t)tensor->data % SHOAL_CACHE_LINE_BYTES, 0);
    assert_true(shoal_tensor_is_exclusive(tensor));
    shoal_tensor_release(tensor);
}

static shoal_code decode_vector(Shoal__Tf__TensorProto proto, int64_t length, shoal_tensor **out)
{
    shoal_outgoing_message outgoing = {};
    assert_ok(shoal_shape_encode(SHOAL_VECTOR(length), &outgoing, &proto.tensor_shape, &error),
              &error);
    shoal_code code = shoal_tensor_decode(&proto, nullptr, out, &error);
    shoal_outgoing_clear(&outgoing);
    return code;
}

TEST(a_short_list_is_padded_with_its_last_value)
{
    Shoal__Tf__TensorProto proto = SHOAL__TF__TENSOR_PROTO__INIT;
    proto.dtype = SHOAL_INT16;
    proto.n_int_val = 2;
    proto.int_val = (int32_t[]){300, -2};
    shoal_tensor *tensor = nullptr;
    assert_ok(decode_vector(proto, 7, &tensor), &error);
    assert_memory_equal(tensor->data, ((int16_t[]){300, -2, -2, -2, -2, -2, -2}), 14);
    shoal_tensor_release(tensor);

    proto.dtype = SHOAL_STRING;
    proto.n_string_val = 2;
    proto.string_val = (ProtobufCBinaryData[]){{1, (uint8_t *)"a"}, {2, (uint8_t *)"bc"}};
    assert_ok(decode_vector(proto, 4, &tensor), &error);
    assert_string_equal(shoal_tensor_get_string(tensor, 3).data, "bc");
    shoal_tensor_release(tensor);
}

TEST(encoding_repeated_strings_counts_against_the_pool_limit)
{
    static uint8_t text[1000];
    Shoal__Tf__TensorProto proto = SHOAL__TF__TENSOR_PROTO__INIT;
    proto.dtype = SHOAL_STRING;
    proto.n_string_val = 1;
    proto.string_val = &(ProtobufCBinaryData){sizeof text, text};
    size_t original_limit_bytes = shoal_pool_set_limit(SHOAL_MIB);
    shoal_tensor *tensor = nullptr;
    assert_ok(decode_vector(proto, 10000, &tensor), &error);
    shoal_outgoing_message outgoing = {};
    Shoal__Tf__TensorProto *encoded;
    assert_int_equal(shoal_tensor_encode(tensor, &outgoing, &encoded, &error),
                     SHOAL_RESOURCE_EXHAUSTED);
    shoal_outgoing_clear(&outgoing);
    shoal_tensor_release(tensor);
    shoal_pool_set_limit(original_limit_bytes);
}

TEST(the_last_occurrence_of_a_duplicate_field_is_used)
{
    /* Packed as an unknown field, the second content follows the first. */
    static uint8_t first[SHOAL_RPC_LARGE_MESSAGE_BYTES_MIN];
    Shoal__Tf__TensorProto proto = SHOAL__TF__TENSOR_PROTO__INIT;
    proto.tensor_content = (ProtobufCBinaryData){sizeof first, first};
    proto.base.n_unknown_fields = 1;
    proto.base.unknown_fields = &(ProtobufCMessageUnknownField){
        4, PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED, 5, (uint8_t *)"\4last"};
    shoal_incoming_message incoming = pack_and_unpack(&proto.base);
    assert_int_equal(((Shoal__Tf__TensorProto *)incoming.proto)->tensor_content.len, 4);
    shoal_incoming_clear(&incoming);
}

TEST(content_that_does_not_match_its_shape_is_rejected)
{
    static const struct {
        shoal_dtype dtype;
        int64_t length;
        const char *content;
    } cases[] = {
        {SHOAL_FLOAT32, 1, "12345"},   {SHOAL_FLOAT32, -1, "1234"},
        {SHOAL_INT64, INT64_MAX, "1"}, {SHOAL_STRING, INT64_C(1) << 40, "\1a"},
        {SHOAL_STRING, 2, "\1\2ab"},   {SHOAL_STRING, 2, "\1\1abc"},
        {SHOAL_STRING, 1, "\xff\xff"},
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(cases); i++) {
        Shoal__Tf__TensorProto proto = SHOAL__TF__TENSOR_PROTO__INIT;
        proto.dtype = (int32_t)cases[i].dtype;
        proto.tensor_content =
            (ProtobufCBinaryData){strlen(cases[i].content), (uint8_t *)cases[i].content};
        shoal_tensor *tensor;
        assert_int_equal(decode_vector(proto, cases[i].length, &tensor), SHOAL_INVALID_ARGUMENT);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensors_round_trip_and_large_ones_are_not_copied),
        cmocka_unit_test(a_large_decoded_tensor_is_aligned_and_exclusive),
        cmocka_unit_test(a_short_list_is_padded_with_its_last_value),
        cmocka_unit_test(encoding_repeated_strings_counts_against_the_pool_limit),
        cmocka_unit_test(the_last_occurrence_of_a_duplicate_field_is_used),
        cmocka_unit_test(content_that_does_not_match_its_shape_is_rejected),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
