/* Passes messages through two slice buffers and a deframer, split at random offsets. */
#include "fixture.h"
#include "rpc/framing/deframer.h"
#include "rpc/framing/slice_buffer.h"
#include "seeded_random.h"

constexpr size_t MESSAGE_COUNT = 12;
constexpr size_t MESSAGE_BYTES_MAX = 3 * SHOAL_RPC_LARGE_MESSAGE_BYTES_MIN;

static size_t borrowed_count;

static void release_memory(void *memory)
{
    borrowed_count--;
    free(memory);
}

static size_t get_random_size(void)
{
    const size_t limits[] = {1, 10, 3000, MESSAGE_BYTES_MAX, MESSAGE_BYTES_MAX};
    return get_random_below(limits[get_random_below(SHOAL_COUNT_OF(limits))]);
}

static void write_message(shoal_slice_buffer *buffer, const uint8_t *pattern, size_t size_bytes)
{
    uint32_t length = htonl((uint32_t)size_bytes);
    assert_true(shoal_slice_buffer_write(buffer, "", 1) &&
                shoal_slice_buffer_write(buffer, &length, sizeof length));
    for (size_t offset = 0; offset < size_bytes;) {
        shoal_byte_slice slice = {.data = pattern + offset,
                                  .size_bytes = shoal_min(get_random_size(), size_bytes - offset)};
        offset += slice.size_bytes;
        if (get_random_below(2) == 0) {
            void *copy = malloc(slice.size_bytes + 1);
            assert_non_null(copy);
            slice.data = memcpy(copy, slice.data, slice.size_bytes);
            slice.release = (shoal_release_callback){release_memory, copy};
            borrowed_count++;
        }
        assert_true(shoal_slice_buffer_append(buffer, &slice));
    }
}

static void set_random_receive_buffer(shoal_deframer *deframer)
{
    size_t offset = get_random_below(3) == 0 ? 0 : get_random_size() % deframer->message_bytes;
    size_t remaining_bytes = deframer->message_bytes - offset;
    size_t size_bytes =
        get_random_below(2) == 0 ? remaining_bytes : get_random_size() % remaining_bytes;
    void *memory = malloc(size_bytes + 1);
    borrowed_count++;
    shoal_deframer_set_receive_buffer(
        deframer, &(shoal_receive_buffer){offset, size_bytes, memory, {release_memory, memory}});
}

static void check_message(shoal_message message, const uint8_t *pattern, size_t size_bytes)
{
    const shoal_receive_buffer *direct = message.receive_buffer;
    if (direct == nullptr || direct->size_bytes == size_bytes) {
        assert_int_equal(message.size_bytes, size_bytes);
        assert_true(memcmp(message.data, pattern, size_bytes) == 0);
        return;
    }
    assert_int_equal(message.size_bytes, size_bytes - direct->size_bytes);
    assert_true(memcmp(message.data, pattern, direct->offset) == 0);
    assert_true(memcmp(direct->destination, pattern + direct->offset, direct->size_bytes) == 0);
    assert_true(memcmp(message.data + direct->offset, pattern + direct->offset + direct->size_bytes,
                       message.size_bytes - direct->offset) == 0);
}

static void pass_messages(const uint8_t *pattern)
{
    shoal_slice_buffer send_buffer = {};
    shoal_slice_buffer write_buffer = {};
    shoal_deframer deframer = {.message_bytes_max = MESSAGE_BYTES_MAX};
    size_t sizes[MESSAGE_COUNT] = {};
    for (size_t sent = 0, received = 0; received < MESSAGE_COUNT;) {
        if (sent < MESSAGE_COUNT && get_random_below(8) == 0) {
            sizes[sent] = get_random_size();
            write_message(&send_buffer, pattern + sent, sizes[sent]);
            sent++;
        }
        assert_true(shoal_slice_buffer_move(&write_buffer, &send_buffer,
                                            shoal_min(get_random_size(), send_buffer.size_bytes)));

        struct iovec input;
        if (shoal_slice_buffer_peek(&write_buffer, &input, 1) == 0) {
            continue;
        }
        bool reads_ahead = get_random_below(2) == 0;
        size_t limit_bytes =
            reads_ahead ? shoal_deframer_get_read_ahead_bytes(&deframer) : get_random_size();
        size_t input_bytes = input.iov_len = shoal_min(input.iov_len, limit_bytes);
        shoal_deframer_event event;
        assert_int_equal(shoal_deframer_parse(&deframer, &input, &event, nullptr), SHOAL_OK);
        if (event == SHOAL_DEFRAMER_PREFIX) {
            assert_memory_equal(deframer.buffer, pattern + received, SHOAL_RPC_PREFIX_BYTES);
            set_random_receive_buffer(&deframer);
        } else if (event == SHOAL_DEFRAMER_MESSAGE) {
            assert_false(reads_ahead);
            check_message(shoal_deframer_get_message(&deframer), pattern + received,
                          sizes[received]);
            shoal_deframer_reset(&deframer);
            received++;
        }
        shoal_slice_buffer_consume(&write_buffer, input_bytes - input.iov_len);
    }
    assert_null(send_buffer.head);
    assert_null(write_buffer.head);
    assert_int_equal(borrowed_count, 0);
}

TEST(messages_are_intact_for_any_split_and_receive_buffer)
{
    uint8_t *pattern = new_pattern(MESSAGE_BYTES_MAX + MESSAGE_COUNT);
    for (unsigned iteration = 0; iteration < 300; iteration++) {
        seed_random(iteration);
        pass_messages(pattern);
    }
    free(pattern);
}

TEST(a_declared_length_allocates_no_memory)
{
    shoal_deframer deframer = {.message_bytes_max = SHOAL_RPC_MESSAGE_BYTES_MAX};
    shoal_deframer_event event;
    struct iovec input = {(uint8_t[]){0, 0x7F, 0xFF, 0xFF, 0xFF, 'x'}, 6};
    assert_int_equal(shoal_deframer_parse(&deframer, &input, &event, nullptr), SHOAL_OK);
    assert_int_equal(event, SHOAL_DEFRAMER_NEED_INPUT);
    assert_in_range(deframer.capacity_bytes, 1, SHOAL_RPC_PREFIX_BYTES);
    shoal_deframer_reset(&deframer);
}

TEST(a_receive_buffer_is_requested_only_at_the_prefix_threshold)
{
    static uint8_t bytes[SHOAL_MIB] = {0, 0x40}; /* The header declares 1 GiB. */
    shoal_deframer deframer = {.message_bytes_max = SHOAL_RPC_MESSAGE_BYTES_MAX};
    shoal_deframer_event event = SHOAL_DEFRAMER_NEED_INPUT;
    while (event == SHOAL_DEFRAMER_NEED_INPUT) {
        struct iovec input = {bytes, sizeof bytes};
        assert_int_equal(shoal_deframer_parse(&deframer, &input, &event, nullptr), SHOAL_OK);
    }
    assert_int_equal(event, SHOAL_DEFRAMER_PREFIX);
    assert_int_equal(deframer.received_bytes, 4 * SHOAL_MIB);
    shoal_deframer_reset(&deframer);
}

TEST(a_compressed_message_is_rejected)
{
    shoal_deframer deframer = {.message_bytes_max = 10};
    shoal_deframer_event event;
    struct iovec input = {(uint8_t[]){1, 0, 0, 0, 0}, 5};
    assert_int_equal(shoal_deframer_parse(&deframer, &input, &event, nullptr), SHOAL_UNIMPLEMENTED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_are_intact_for_any_split_and_receive_buffer),
        cmocka_unit_test(a_declared_length_allocates_no_memory),
        cmocka_unit_test(a_receive_buffer_is_requested_only_at_the_prefix_threshold),
        cmocka_unit_test(a_compressed_message_is_rejected),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
