/* The parts of gRPC that need no connection: headers, backoff, and unpacking. */
#include <stdlib.h>

#include <nghttp2/nghttp2.h>

#include "base/macros.h"
#include "base/varint.h"
#include "check.h"
#include "proto/eager.pb-c.h"
#include "rpc/framing/headers.h"
#include "rpc/net/backoff.h"
#include "rpc/protobuf/unpack.h"

TEST(timeouts_are_rounded_up)
{
    assert_int_equal(shoal_timeout_parse_ms("51m"), 51);
    assert_int_equal(shoal_timeout_parse_ms("3610S"), 3610000);
    assert_int_equal(shoal_timeout_parse_ms("2M"), 120000);
    assert_int_equal(shoal_timeout_parse_ms("1001u"), 2);
    assert_int_equal(shoal_timeout_parse_ms("0n"), 1);
    const char *const invalid[] = {"", "m", "5", "5x", "-5m", "5mm", "123456789m"};
    for (size_t i = 0; i < SHOAL_COUNT_OF(invalid); i++) {
        assert_int_equal(shoal_timeout_parse_ms(invalid[i]), 0);
    }

    for (uint64_t timeout_ms = 1; timeout_ms < (uint64_t)1 << 46; timeout_ms = timeout_ms * 3 + 1) {
        char text[SHOAL_TIMEOUT_TEXT_BYTES];
        shoal_timeout_format(timeout_ms, text);
        assert_in_range(shoal_timeout_parse_ms(text), timeout_ms, timeout_ms + timeout_ms / 50000);
    }
}

TEST(a_long_encoded_status_is_truncated_at_a_character_boundary)
{
    static const char euro[] = "\xE2\x82\xAC";
    char message[3001] = "";
    for (char *end = message; end < message + 3000;) {
        end = stpcpy(end, euro);
    }
    char text[SHOAL_STATUS_TEXT_BYTES];
    shoal_status_text_encode(message, text);
    shoal_status_text_decode(text);
    size_t kept_bytes = strcspn(text, ".");
    assert_string_equal(text + kept_bytes, "... [truncated]");
    assert_int_equal(kept_bytes % strlen(euro), 0);
    assert_in_range(kept_bytes, 2000, 3000);
    assert_memory_equal(text, message, kept_bytes);
}

TEST(malformed_statuses_are_parsed_leniently)
{
    char text[] = "%41%4%zz%00%";
    shoal_status_text_decode(text);
    assert_string_equal(text, "A%4%zz%00%");
    assert_int_equal(shoal_status_parse("17", ""), SHOAL_UNKNOWN);
    assert_int_equal(shoal_status_parse("0x", ""), SHOAL_UNKNOWN);
    assert_int_equal(shoal_status_parse("2", "Stream removed"), SHOAL_UNAVAILABLE);
    assert_int_equal(shoal_status_parse("13", "Stream removed"), SHOAL_INTERNAL);
}

TEST(backoff_grows_from_a_millisecond_to_ten_seconds)
{
    shoal_backoff backoff = {.rng_state = 1};
    shoal_backoff other = {.rng_state = 2};
    assert_int_equal(shoal_backoff_next_ms(&(shoal_backoff){}), 1);
    uint64_t total_ms = 0;
    int equal_count = 0;
    for (int i = 0; i < 1000; i++) {
        uint64_t delay_ms = shoal_backoff_next_ms(&backoff);
        assert_in_range(delay_ms, i < 40 ? 1 : 6000, shoal_min(10000, total_ms + 2));
        total_ms += delay_ms;
        equal_count += delay_ms == shoal_backoff_next_ms(&other);
    }
    assert_in_range(equal_count, 1, 30);
}

/* Unpacks an AttrValue nested `levels` deep, cycling through the fields func, attr and value. */
static shoal_code unpack_nested(size_t levels, shoal_error *error)
{
    static uint8_t bytes[100000];
    const uint8_t numbers[] = {10, 2, 2};
    uint8_t *end = bytes + sizeof bytes;
    uint8_t *start = end;
    for (size_t level = levels - 1; level > 0; level--) {
        uint8_t header[1 + SHOAL_VARINT_BYTES_MAX] = {(uint8_t)(numbers[(level - 1) % 3] << 3 | 2)};
        size_t header_bytes =
            (size_t)(shoal_varint_write(header + 1, (size_t)(end - start)) - header);
        start = memcpy(start - header_bytes, header, header_bytes);
    }

    shoal_proto_arena arena = {};
    Shoal__Tf__AttrValue *value;
    shoal_code code = shoal_proto_unpack(&shoal__tf__attr_value__descriptor, start,
                                         (size_t)(end - start), &arena, &value, error);
    shoal_proto_arena_clear(&arena);
    return code;
}

TEST(nesting_is_limited)
{
    shoal_error error;
    assert_ok(unpack_nested(SHOAL_PROTO_DEPTH_MAX, &error), &error);
    assert_int_equal(unpack_nested(SHOAL_PROTO_DEPTH_MAX + 1, &error), SHOAL_INVALID_ARGUMENT);
    assert_int_equal(unpack_nested(20000, &error), SHOAL_INVALID_ARGUMENT);
    assert_contains(error.message, "more than 100 levels");
}

TEST(unpacking_has_a_memory_budget)
{
    /* Each pair of bytes is an empty tensor. */
    uint8_t *bytes = calloc(SHOAL_MIB, 1);
    assert_non_null(bytes);
    for (size_t i = 0; i < SHOAL_MIB; i += 2) {
        bytes[i] = 2 << 3 | 2;
    }
    const ProtobufCMessageDescriptor *type = &shoal__tf__send_tensor_op__descriptor;
    shoal_proto_arena arena = {};
    Shoal__Tf__SendTensorOp *op;
    assert_int_equal(shoal_proto_unpack(type, bytes, 200, &arena, &op, nullptr), SHOAL_OK);
    assert_int_equal(op->n_tensors, 100);
    assert_int_equal(shoal_proto_unpack(type, bytes, 201, &arena, &op, nullptr),
                     SHOAL_INVALID_ARGUMENT);
    assert_int_equal(shoal_proto_unpack(type, bytes, SHOAL_MIB, &arena, &op, nullptr),
                     SHOAL_RESOURCE_EXHAUSTED);
    shoal_proto_arena_clear(&arena);
    free(bytes);
}

TEST(reset_codes_are_mapped_as_grpc_specifies)
{
    assert_int_equal(shoal_status_from_reset(NGHTTP2_NO_ERROR), SHOAL_INTERNAL);
    assert_int_equal(shoal_status_from_reset(NGHTTP2_PROTOCOL_ERROR), SHOAL_INTERNAL);
    assert_int_equal(shoal_status_from_reset(NGHTTP2_REFUSED_STREAM), SHOAL_UNAVAILABLE);
    assert_int_equal(shoal_status_from_reset(NGHTTP2_CANCEL), SHOAL_CANCELLED);
    assert_int_equal(shoal_status_from_reset(NGHTTP2_ENHANCE_YOUR_CALM), SHOAL_RESOURCE_EXHAUSTED);
    assert_int_equal(shoal_status_from_reset(NGHTTP2_INADEQUATE_SECURITY), SHOAL_PERMISSION_DENIED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(timeouts_are_rounded_up),
        cmocka_unit_test(a_long_encoded_status_is_truncated_at_a_character_boundary),
        cmocka_unit_test(malformed_statuses_are_parsed_leniently),
        cmocka_unit_test(backoff_grows_from_a_millisecond_to_ten_seconds),
        cmocka_unit_test(reset_codes_are_mapped_as_grpc_specifies),
        cmocka_unit_test(nesting_is_limited),
        cmocka_unit_test(unpacking_has_a_memory_budget),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
