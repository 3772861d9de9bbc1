/* Tests checkpoints under process crashes, full disks and file corruption. */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "checkpoint/temp_directory.h"
#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/files.h"

static shoal_path_allowlist *allowlist;
static shoal_error error;

/* The linker redirects rename(), link() and unlink() to the wrappers below, which kill the process
 * after `calls_until_kill` calls, unless that is negative. */
static int calls_until_kill = -1;
static bool has_hard_links = true;

static void count_call(void)
{
    if (calls_until_kill >= 0 && calls_until_kill-- == 0) {
        raise(SIGKILL);
    }
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker requires these names. */
int __wrap_rename(const char *from, const char *to);
int __wrap_link(const char *from, const char *to);
int __wrap_unlink(const char *name);

int __wrap_rename(const char *from, const char *to)
{
    count_call();
    return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int __wrap_link(const char *from, const char *to)
{
    count_call();
    errno = EPERM;
    return has_hard_links ? linkat(AT_FDCWD, from, AT_FDCWD, to, 0) : -1;
}

int __wrap_unlink(const char *name)
{
    count_call();
    return unlinkat(AT_FDCWD, name, 0);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static shoal_tensor *make_string_tensor(const char *string)
{
    shoal_tensor *tensor;
    assert_ok(shoal_tensor_new(SHOAL_STRING, SHOAL_VECTOR(1), &tensor, &error), &error);
    assert_ok(shoal_tensor_set_string(tensor, 0, string, strlen(string), &error), &error);
    return tensor;
}

/* Saves `value` under the name "v", and releases it. */
static shoal_code save_tensor(const char *prefix, const char *slice_text, shoal_tensor *value)
{
    shoal_tensor *name = make_string_tensor("v");
    shoal_tensor *slice = make_string_tensor(slice_text);
    shoal_code code = shoal_checkpoint_save(allowlist, prefix, name, slice, &value, &error);
    shoal_tensor_release(slice);
    shoal_tensor_release(name);
    shoal_tensor_release(value);
    return code;
}

static shoal_tensor *make_sequence(int32_t first, size_t count)
{
    shoal_tensor *tensor;
    assert_ok(shoal_tensor_new(SHOAL_INT32, SHOAL_VECTOR(count), &tensor, &error), &error);
    for (size_t i = 0; i < count; i++) {
        ((int32_t *)tensor->data)[i] = first + (int32_t)i;
    }
    return tensor;
}

static shoal_code restore_tensor(shoal_dtype dtype, shoal_tensor **out)
{
    shoal_tensor *name = make_string_tensor("v");
    shoal_tensor *slice = make_string_tensor("");
    *out = nullptr;
    shoal_code code = shoal_checkpoint_restore(allowlist, "./c", name, slice, &dtype, out, &error);
    shoal_tensor_release(slice);
    shoal_tensor_release(name);
    return code;
}

/* Restores the tensor, asserts that it is a sequence of consecutive integers, and returns the
 * first. */
static int32_t restore_sequence_start(void)
{
    shoal_tensor *value;
    assert_ok(restore_tensor(SHOAL_INT32, &value), &error);
    int32_t first = *(int32_t *)value->data;
    shoal_tensor *expected = make_sequence(first, value->count);
    assert_int_equal(memcmp(value->data, expected->data, shoal_tensor_bytes(value)), 0);
    shoal_tensor_release(expected);
    shoal_tensor_release(value);
    return first;
}

static size_t count_files(const char *pattern)
{
    glob_t found = {};
    size_t count = glob(pattern, 0, nullptr, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static void save_unsliced(int32_t first)
{
    assert_ok(save_tensor("./c", "", make_sequence(first, 8)), &error);
}

static void save_and_merge(int32_t first)
{
    assert_ok(save_tensor("./parts/0", "8 0,3", make_sequence(first, 3)), &error);
    assert_ok(save_tensor("./parts/1", "8 3,5", make_sequence(first + 3, 5)), &error);
    shoal_tensor *parts;
    assert_ok(shoal_tensor_new(SHOAL_STRING, SHOAL_VECTOR(2), &parts, &error), &error);
    assert_ok(shoal_tensor_set_string(parts, 0, "./parts/0", 9, &error), &error);
    assert_ok(shoal_tensor_set_string(parts, 1, "./parts/1", 9, &error), &error);
    shoal_merge_options options = {.removes_directories = true};
    assert_ok(shoal_checkpoint_merge(allowlist, "./c", parts, options, &error), &error);
    shoal_tensor_release(parts);
}

static void kill_at_every_call(void (*save_previous)(int32_t), void (*save_new)(int32_t))
{
    int status = -1;
    for (int call_index = 0; status != 0; call_index++) {
        save_previous(100);
        pid_t child = fork();
        if (child == 0) {
            calls_until_kill = call_index;
            save_new(200);
            _exit(0);
        }
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_true(status == 0 ? call_index > 1 : WTERMSIG(status) == SIGKILL);
        int32_t first = restore_sequence_start();
        assert_true(first == 200 || (first == 100 && status != 0));
    }
}

static void allow_current_directory(void)
{
    shoal_path_allowlist_free(allowlist);
    assert_ok(shoal_path_allowlist_new(nullptr, 0, &allowlist, &error), &error);
}

TEST(kill_at_any_point_leaves_a_complete_checkpoint)
{
    allow_current_directory();
    for (int links = 0; links < 2; links++) {
        has_hard_links = links;
        kill_at_every_call(save_unsliced, save_unsliced);
        kill_at_every_call(save_unsliced, save_and_merge);
        kill_at_every_call(save_and_merge, save_unsliced);
        kill_at_every_call(save_and_merge, save_and_merge);
    }
}

TEST(overwrite_leaves_no_stale_files)
{
    allow_current_directory();
    save_unsliced(1);
    save_and_merge(2);
    save_and_merge(3);
    assert_int_equal(restore_sequence_start(), 3);
    assert_int_equal(count_files("c.data-0000[01]-of-00002"), 2);
    assert_int_equal(count_files("*"), 3);
}

TEST(full_disk_preserves_the_previous_checkpoint)
{
    allow_current_directory();
    save_unsliced(100);
    struct rlimit original_limit;
    getrlimit(RLIMIT_FSIZE, &original_limit);
    signal(SIGXFSZ, SIG_IGN);

    /* These sizes hit the limit while writing the index, closing the data file, and writing the
     * data file, respectively. */
    static const size_t counts[] = {8, 1000, 1000000};
    for (size_t i = 0; i < SHOAL_COUNT_OF(counts); i++) {
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){64, original_limit.rlim_max});
        shoal_code code = save_tensor("./c", "", make_sequence(200, counts[i]));
        setrlimit(RLIMIT_FSIZE, &original_limit);
        assert_int_equal(code, SHOAL_RESOURCE_EXHAUSTED);
        assert_int_equal(restore_sequence_start(), 100);
        assert_int_equal(count_files("*"), 2);
    }
}

static shoal_code try_restore(shoal_dtype dtype)
{
    shoal_tensor *value;
    shoal_code code = restore_tensor(dtype, &value);
    shoal_tensor_release(value);
    return code;
}

static void corrupt_each_byte(const char *name, shoal_dtype dtype)
{
    uint8_t bytes[1024];
    int fd = open(name, O_RDWR | O_CLOEXEC);
    ssize_t size = read(fd, bytes, sizeof bytes);
    assert_in_range(size, 1, sizeof bytes - 1);
    for (ssize_t i = 0; i < size; i++) {
        bool may_be_padding = strstr(name, ".index") && i >= size - 44 && i < size - 8;
        assert_int_equal(pwrite(fd, &(uint8_t){bytes[i] ^ 0x10}, 1, i), 1);
        shoal_code code = try_restore(dtype);
        assert_true(code == SHOAL_DATA_LOSS || (code == SHOAL_OK && may_be_padding));

        assert_int_equal(ftruncate(fd, i), 0);
        assert_int_equal(try_restore(dtype), SHOAL_DATA_LOSS);
        assert_int_equal(pwrite(fd, bytes, size, 0), size);
    }
    assert_int_equal(try_restore(dtype), SHOAL_OK);
    close(fd);
}

TEST(any_corruption_is_data_loss)
{
    allow_current_directory();
    save_and_merge(1);
    corrupt_each_byte("c.index", SHOAL_INT32);
    corrupt_each_byte("c.data-00001-of-00002", SHOAL_INT32);
    assert_ok(save_tensor("./c", "", make_string_tensor("a string")), &error);
    corrupt_each_byte("c.data-00000-of-00001", SHOAL_STRING);
}

TEST(large_tensor_is_read_by_several_threads)
{
    allow_current_directory();
    assert_ok(save_tensor("./c", "", make_sequence(7, 3000001)), &error);
    assert_int_equal(restore_sequence_start(), 7);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        temp_directory_test(kill_at_any_point_leaves_a_complete_checkpoint),
        temp_directory_test(overwrite_leaves_no_stale_files),
        temp_directory_test(full_disk_preserves_the_previous_checkpoint),
        temp_directory_test(any_corruption_is_data_loss),
        temp_directory_test(large_tensor_is_read_by_several_threads),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
