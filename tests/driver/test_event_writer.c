/* The event writer, the report's downsampling, and text sanitizing. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"
#include "driver/common/text.h"
#include "driver/monitor/event_writer.h"
#include "driver/monitor/report.h"

static off_t get_file_size(const char *name)
{
    struct stat status;
    assert_int_equal(stat(name, &status), 0);
    return status.st_size;
}

TEST(event_log_rotates_at_its_size_limit)
{
    char directory[] = "/tmp/shoal-events-XXXXXX";
    assert_non_null(mkdtemp(directory));
    assert_int_equal(chdir(directory), 0);
    shoal_event_writer *writer;
    shoal_error error;
    assert_ok(shoal_event_writer_open(directory, &writer, &error), &error);
    static char filler[SHOAL_MIB];
    memset(filler, 'x', sizeof filler - 1);
    for (int i = 0; i < 33; i++) {
        shoal_event_writer_add_event(writer, json_pack("{si ss}", "n", i, "stderr", filler));
        shoal_event_writer_set_status(writer, json_pack("{si}", "n", i));
    }
    shoal_event_writer_close(writer);

    assert_in_range(get_file_size(SHOAL_ROTATED_EVENTS_FILE), 31 * SHOAL_MIB,
                    SHOAL_EVENTS_BYTES_MAX);
    assert_in_range(get_file_size(SHOAL_EVENTS_FILE), 2 * SHOAL_MIB, 3 * SHOAL_MIB);
    assert_in_range(get_file_size(SHOAL_REPORT_FILE), 1, 64 * SHOAL_KIB);
    json_t *status = json_load_file(SHOAL_STATUS_FILE, 0, nullptr);
    assert_int_equal(json_integer_value(json_object_get(status, "n")), 32);
    json_decref(status);

    const char *names[] = {SHOAL_EVENTS_FILE, SHOAL_ROTATED_EVENTS_FILE, SHOAL_STATUS_FILE,
                           SHOAL_REPORT_FILE};
    for (size_t i = 0; i < SHOAL_COUNT_OF(names); i++) {
        assert_int_equal(unlink(names[i]), 0);
    }
    assert_int_equal(rmdir(directory), 0);
    assert_int_equal(shoal_event_writer_open(directory, &writer, &error), SHOAL_NOT_FOUND);
    assert_contains(error.message, directory);
}

TEST(long_run_is_downsampled_over_its_whole_duration)
{
    static shoal_report report;
    for (uint64_t second = 1; second <= 100000; second++) {
        shoal_report_add_sample(&report,
                                &(shoal_throughput_sample){1000 * second, second % 2 ? 10 : 30, 5});
    }
    assert_in_range(report.sample_count, SHOAL_REPORT_SAMPLES_MAX / 2, SHOAL_REPORT_SAMPLES_MAX);
    assert_int_equal(report.samples[0].time_ms, 256000);
    assert_int_equal(report.samples[report.sample_count - 1].time_ms, 100000000);
    for (size_t i = 0; i < report.sample_count; i++) {
        assert_float_equal(report.samples[i].calls_per_s, 20, 1e-6);
    }
}

TEST(arbitrary_bytes_are_sanitized_to_valid_utf8)
{
    char text[16];
    shoal_text_copy(text, sizeof text, "é€😀\xc0\x80\xed\xa0\x80");
    assert_string_equal(text, "é€😀\?\?\?\?\?");
    shoal_text_copy(text, 5, "é€");
    assert_string_equal(text, "é");

    unsigned seed = 1;
    for (int iteration = 0; iteration < 100000; iteration++) {
        uint8_t bytes[6];
        for (size_t i = 0; i < sizeof bytes; i++) {
            bytes[i] = (uint8_t)(rand_r(&seed) | (iteration % 2 ? 0x80 : 0));
        }
        shoal_text_copy_bytes(text, sizeof text, bytes, sizeof bytes);
        json_t *string = json_string(text);
        assert_int_equal(json_string_length(string), sizeof bytes);
        json_decref(string);
    }
}

TEST(event_log_is_kept_if_it_cannot_be_rotated)
{
    char directory[] = "/tmp/shoal-events-XXXXXX";
    assert_non_null(mkdtemp(directory));
    assert_int_equal(chdir(directory), 0);
    assert_int_equal(mkdir(SHOAL_ROTATED_EVENTS_FILE, 0700), 0);
    shoal_event_writer *writer;
    shoal_error error;
    assert_ok(shoal_event_writer_open(directory, &writer, &error), &error);
    static char filler[12 * SHOAL_MIB];
    memset(filler, 'x', sizeof filler - 1);
    for (int i = 0; i < 3; i++) {
        shoal_event_writer_add_event(writer, json_pack("{ss}", "stderr", filler));
    }
    shoal_event_writer_close(writer);

    assert_in_range(get_file_size(SHOAL_EVENTS_FILE), 24 * SHOAL_MIB, SHOAL_EVENTS_BYTES_MAX);
    assert_int_equal(unlink(SHOAL_EVENTS_FILE), 0);
    assert_int_equal(rmdir(SHOAL_ROTATED_EVENTS_FILE), 0);
    assert_int_equal(rmdir(directory), 0);
}

TEST(dropped_events_cause_one_warning)
{
    /* The writer thread blocks once it has filled this FIFO, which is its event log. */
    char directory[] = "/tmp/shoal-events-XXXXXX";
    assert_non_null(mkdtemp(directory));
    assert_int_equal(chdir(directory), 0);
    assert_int_equal(mkfifo(SHOAL_EVENTS_FILE, 0600), 0);
    int reader_fd = open(SHOAL_EVENTS_FILE, O_RDONLY | O_NONBLOCK);
    shoal_event_writer *writer;
    shoal_error error;
    assert_ok(shoal_event_writer_open(directory, &writer, &error), &error);

    FILE *warnings = assert_stream_opened(tmpfile());
    int stderr_fd = dup(STDERR_FILENO);
    dup2(fileno(warnings), STDERR_FILENO);
    for (uint32_t i = 0; i < 2 * SHOAL_EVENT_BACKLOG_MAX; i++) {
        shoal_event_writer_add_event(writer, json_object());
    }
    dup2(stderr_fd, STDERR_FILENO);
    close(stderr_fd);
    assert_true(fcntl(reader_fd, F_SETPIPE_SZ, SHOAL_MIB) > 0);
    shoal_event_writer_close(writer);

    char text[512] = "";
    assert_true(pread(fileno(warnings), text, sizeof text - 1, 0) > 0);
    assert_contains(text, "the queue of events is full");
    assert_ptr_equal(strchr(text, '\n'), strrchr(text, '\n'));
    fclose(warnings);
    close(reader_fd);
    assert_int_equal(unlink(SHOAL_EVENTS_FILE), 0);
    assert_int_equal(rmdir(directory), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(event_log_rotates_at_its_size_limit),
        cmocka_unit_test(long_run_is_downsampled_over_its_whole_duration),
        cmocka_unit_test(arbitrary_bytes_are_sanitized_to_valid_utf8),
        cmocka_unit_test(event_log_is_kept_if_it_cannot_be_rotated),
        cmocka_unit_test(dropped_events_cause_one_warning),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
