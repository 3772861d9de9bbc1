/* Uses the input as both the index and the data file of a checkpoint, and restores every tensor in
 * the index, and then one shard of a cluster. Checksums always match in the fuzz build. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "fuzz/fuzz.h"
#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/cluster.h"
#include "server/checkpoint/index.h"
#include "server/kernels/variable.h"

static char directory[] = "/tmp/shoal-fuzz-XXXXXX";
static char prefix[sizeof directory + sizeof "/c"];
static shoal_path_allowlist *allowlist;

static void remove_files(void)
{
    unlink(shoal_format_index_name(prefix).text);
    unlink(shoal_format_data_name(prefix, 0, 1).text);
}

static void tear_down(void)
{
    remove_files();
    rmdir(directory);
}

static void set_up(void)
{
    require(mkdtemp(directory) != nullptr);
    snprintf(prefix, sizeof prefix, "%s/c", directory);
    require(shoal_path_allowlist_new((const char *[]){directory}, 1, &allowlist, nullptr) ==
            SHOAL_OK);
    require(atexit(tear_down) == 0);
    shoal_pool_set_limit(16 * SHOAL_MIB);
}

static void write_files(const uint8_t *data, size_t size_bytes)
{
    remove_files();
    FILE *file = fopen(shoal_format_index_name(prefix).text, "w");
    require(file != nullptr && fwrite(data, 1, size_bytes, file) == size_bytes &&
            fclose(file) == 0);
    require(link(shoal_format_index_name(prefix).text, shoal_format_data_name(prefix, 0, 1).text) ==
            0);
}

static void restore_tensor(shoal_sstable_bytes key, shoal_dtype dtype, const shoal_shape *shape)
{
    shoal_tensor *name;
    shoal_tensor *slice;
    shoal_tensor *value = nullptr;
    require(shoal_tensor_new(SHOAL_STRING, SHOAL_SCALAR, &name, nullptr) == SHOAL_OK);
    require(shoal_tensor_new(SHOAL_STRING, SHOAL_SCALAR, &slice, nullptr) == SHOAL_OK);
    require(shoal_tensor_set_string(name, 0, key.data, key.len, nullptr) == SHOAL_OK);
    if (shoal_checkpoint_restore(allowlist, prefix, name, slice, &dtype, &value, nullptr) ==
        SHOAL_OK) {
        require(value->dtype == dtype && shoal_shape_equal(&value->shape, shape));
    }
    shoal_tensor_release(value);
    shoal_tensor_release(slice);
    shoal_tensor_release(name);
}

static void restore_shard(void)
{
    shoal_kernel_env env = {.device = "", .directories = allowlist};
    shoal_tensor *loaded;
    require(shoal_variable_store_new("", &env.variables, nullptr) == SHOAL_OK);
    if (shoal_load_shard(&env, prefix, (shoal_shard_position){1, 2}, &loaded, nullptr) ==
        SHOAL_OK) {
        require(shoal_install_shard(&env, loaded, nullptr) == SHOAL_OK);
        shoal_tensor_release(loaded);
    }
    shoal_variable_store_free(env.variables);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    if (allowlist == nullptr) {
        set_up();
    }
    write_files(data, size_bytes);
    shoal_index index;
    if (shoal_index_read(allowlist, prefix, &index, nullptr) != SHOAL_OK) {
        return 0;
    }

    shoal_proto_arena arena = {};
    for (size_t i = 1; i < index.table.count; i++) {
        const shoal_sstable_record *record = &index.table.records[i];
        shoal_index_entry *entry;
        shoal_shape shape;
        if (shoal_index_unpack(&index, record, &arena, &entry, &shape, nullptr) == SHOAL_OK) {
            restore_tensor(record->key, (shoal_dtype)entry->dtype, &shape);
        }
    }
    shoal_proto_arena_clear(&arena);
    shoal_index_clear(&index);
    restore_shard();
    require(shoal_pool_get_used_bytes() == 0);
    return 0;
}
