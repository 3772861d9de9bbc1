#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "check.h"
#include "launch/logs/line_merger.h"
#include "launch/logs/log_reader.h"
#include "launch/logs/log_writer.h"

static const shoal_log_stream_id worker = {.role = "worker", .task_index = 12, .attempt = 3};

static void write_to_file(void *context, int, const char *data, size_t size_bytes)
{
    fwrite(data, 1, size_bytes, context);
}

TEST(lines_are_reassembled_for_any_chunk_size)
{
    static const char text[] = "one\n\nthree and more\nunfinished";
    for (size_t chunk_bytes = 1; chunk_bytes < sizeof text; chunk_bytes++) {
        char output[256] = "";
        FILE *file = fmemopen(output, sizeof output, "w");
        shoal_line_merger merger = {.write = write_to_file, .context = file};
        for (size_t offset = 0; offset < strlen(text); offset += chunk_bytes) {
            shoal_line_merger_add(&merger, &worker, text + offset,
                                  shoal_min(chunk_bytes, strlen(text) - offset));
        }
        shoal_line_merger_flush(&merger);
        fclose(file);
        assert_string_equal(output, "[worker 12] one\n[worker 12] \n[worker 12] three and more\n"
                                    "[worker 12] unfinished\n");
    }
}

TEST(only_lines_over_the_limit_are_split)
{
    static char line[SHOAL_LINE_BYTES_MAX + 2];
    for (size_t excess = 0; excess <= 1; excess++) {
        char *output;
        size_t output_bytes;
        FILE *file = open_memstream(&output, &output_bytes);
        shoal_line_merger merger = {.write = write_to_file, .context = file, .no_prefix = true};
        memset(line, 'x', sizeof line);
        shoal_line_merger_add(&merger, &worker, line, SHOAL_LINE_BYTES_MAX + excess);
        shoal_line_merger_add(&merger, &worker, "\n", 1);
        shoal_line_merger_flush(&merger);
        fclose(file);
        assert_int_equal(strcspn(output, "\n"), SHOAL_LINE_BYTES_MAX);
        assert_string_equal(output + SHOAL_LINE_BYTES_MAX, excess ? "\nx\n" : "\n");
        free(output);
    }
}

/* Adds each of the null-terminated `chunks` for `streams[chunk[0] - '0']`, lets partial lines be
 * displayed after each, and compares the output with `expected`. */
static void assert_merged(bool no_prefix, const char *const *chunks, const char *expected)
{
    static const shoal_log_stream_id streams[] = {{.role = "a"}, {.role = "b"}};
    char output[256] = "";
    FILE *file = fmemopen(output, sizeof output, "w");
    shoal_line_merger merger = {.write = write_to_file, .context = file, .no_prefix = no_prefix};
    for (uint64_t now_ms = 0; *chunks != nullptr; chunks++) {
        shoal_line_merger_add(&merger, &streams[**chunks - '0'], *chunks + 1, strlen(*chunks + 1));
        shoal_line_merger_display_partial_lines(&merger, now_ms);
        now_ms += 60'000;
        shoal_line_merger_display_partial_lines(&merger, now_ms);
    }
    shoal_line_merger_flush(&merger);
    fclose(file);
    assert_string_equal(output, expected);
}

TEST(displayed_line_is_continued_or_repeated_whole)
{
    assert_merged(false, (const char *[]){"0one", "0 two\n", nullptr}, "[a 0] one two\n");
    assert_merged(false, (const char *[]){"0one", "1other\n", "0 two\n", nullptr},
                  "[a 0] one\n[b 0] other\n[a 0] one two\n");
    assert_merged(false, (const char *[]){"0one", "1other\n", nullptr}, "[a 0] one\n[b 0] other\n");
    assert_merged(false, (const char *[]){"01%\r", "02%\r", "0\n", nullptr},
                  "[a 0] 1%\r[a 0] 2%\r\n");
    assert_merged(true, (const char *[]){"0\r1%\r2%", "0\r\r3", "0%\r", "0\n", nullptr},
                  "\r1%\r2%\r\r3%\r\n");
}

TEST(line_cut_by_a_full_stdio_buffer_waits_for_its_end)
{
    static char block[4096];
    memset(block, '\n', sizeof block - 1);
    block[sizeof block - 1] = 'x';
    char *output;
    size_t output_bytes;
    FILE *file = open_memstream(&output, &output_bytes);
    shoal_line_merger merger = {.write = write_to_file, .context = file, .no_prefix = true};
    shoal_line_merger_add(&merger, &worker, block, sizeof block);
    shoal_line_merger_display_partial_lines(&merger, 0);
    shoal_line_merger_display_partial_lines(&merger, 60'000);
    fflush(file);
    assert_int_equal(output_bytes, sizeof block - 1);
    shoal_line_merger_flush(&merger);
    fclose(file);
    free(output);
}

TEST(stream_id_round_trips_through_its_file_name)
{
    const shoal_log_stream_id punctuated = {.role = "a-1.b", .task_index = 7, .is_stderr = true};
    const shoal_log_stream_id *streams[] = {&worker, &punctuated, &shoal_launcher_log_stream};
    shoal_log_stream_id parsed;
    for (size_t i = 0; i < SHOAL_COUNT_OF(streams); i++) {
        char name[SHOAL_LOG_FILE_NAME_BYTES];
        assert_true(
            shoal_log_stream_parse_name(shoal_log_stream_format_name(streams[i], name), &parsed));
        assert_memory_equal(&parsed, streams[i], sizeof parsed);
    }
    const char *const invalid_names[] = {".", "notes.txt", "a-", "-1.0.stdout", "a-1.0.stdout.old"};
    for (size_t i = 0; i < SHOAL_COUNT_OF(invalid_names); i++) {
        assert_false(shoal_log_stream_parse_name(invalid_names[i], &parsed));
    }
}

TEST(reader_loses_no_data_across_log_rotation)
{
    shoal_job_record job = {.id = "test", .directory = "test_output.XXXXXX"};
    assert_non_null(mkdtemp(job.directory));
    char logs[PATH_MAX];
    shoal_error error;
    assert_ok(shoal_make_directories(shoal_job_record_get_path(&job, SHOAL_LOGS_DIRECTORY, logs),
                                     SHOAL_JOB_DIRECTORY_MODE, &error),
              &error);
    shoal_log_writer writer = {.directory = logs, .bytes_max = 200};
    shoal_log_reader reader = {.job = &job};

    uint8_t written = 0;
    uint8_t read = 0;
    for (size_t pass = 0; pass < 300; pass++) {
        for (size_t i = 0; i < pass * 37 % 100; i++, written++) {
            assert_ok(shoal_log_writer_append(&writer, &worker, (char *)&written, 1, &error),
                      &error);
        }
        assert_ok(shoal_log_reader_begin_pass(&reader, &error), &error);
        for (shoal_log_chunk chunk; shoal_log_reader_next(&reader, &chunk);) {
            for (size_t i = 0; i < chunk.size_bytes; i++, read++) {
                assert_int_equal((uint8_t)chunk.data[i], read);
            }
        }
        assert_int_equal(read, written);
    }
    shoal_log_reader_close(&reader);
    shoal_log_writer_close(&writer);
    assert_ok(shoal_job_record_remove(&job, &error), &error);
}

int main(void)
{
    setenv("NO_COLOR", "1", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lines_are_reassembled_for_any_chunk_size),
        cmocka_unit_test(only_lines_over_the_limit_are_split),
        cmocka_unit_test(displayed_line_is_continued_or_repeated_whole),
        cmocka_unit_test(line_cut_by_a_full_stdio_buffer_waits_for_its_end),
        cmocka_unit_test(stream_id_round_trips_through_its_file_name),
        cmocka_unit_test(reader_loses_no_data_across_log_rotation),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
