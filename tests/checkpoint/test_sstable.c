#include <stdio.h>

#include "check.h"
#include "server/checkpoint/checksum.h"
#include "server/checkpoint/sstable.h"

constexpr size_t RECORDS_MAX = 5000;

TEST(checksums_are_crc32c_and_can_be_combined)
{
    static const char digits[] = "123456789";
    for (size_t split = 0; split <= 9; split++) {
        uint32_t first = shoal_crc_extend(0, digits, split);
        uint32_t second = shoal_crc_extend(0, digits + split, 9 - split);
        assert_int_equal(shoal_crc_extend(first, digits + split, 9 - split), 0xE3069283);
        assert_int_equal(shoal_crc_combine(first, second, 9 - split), 0xE3069283);
    }
}

TEST(tables_of_any_length_round_trip)
{
    static char keys[RECORDS_MAX][32];
    static shoal_sstable_record records[RECORDS_MAX];
    for (size_t i = 0; i < RECORDS_MAX; i++) {
        size_t length = (size_t)snprintf(keys[i], sizeof keys[i], "layer/%05zu/kernel", i);
        records[i] = (shoal_sstable_record){.key = {length, (uint8_t *)keys[i]},
                                            .value = {i % length, (uint8_t *)keys[i]}};
    }

    static const size_t counts[] = {0, 1, 16, 17, 256, 257, RECORDS_MAX};
    for (size_t c = 0; c < SHOAL_COUNT_OF(counts); c++) {
        shoal_error error;
        shoal_buffer *file;
        size_t size_bytes;
        shoal_sstable table;
        assert_ok(shoal_sstable_write(records, counts[c], &file, &size_bytes, &error), &error);
        assert_ok(shoal_sstable_read(file->data, size_bytes, &table, &error), &error);
        assert_int_equal(table.count, counts[c]);
        for (size_t i = 0; i < counts[c]; i++) {
            assert_ptr_equal(shoal_sstable_find(&table, records[i].key), &table.records[i]);
            assert_int_equal(table.records[i].value.len, records[i].value.len);
            assert_memory_equal(table.records[i].value.data, keys[i], records[i].value.len);
        }
        assert_null(shoal_sstable_find(&table, (shoal_sstable_bytes){5, (uint8_t *)"layer"}));
        shoal_sstable_clear(&table);
        shoal_buffer_release(file);
        assert_int_equal(shoal_pool_get_used_bytes(), 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(checksums_are_crc32c_and_can_be_combined),
        cmocka_unit_test(tables_of_any_length_round_trip),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
