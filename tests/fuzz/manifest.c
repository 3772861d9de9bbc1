/* Uses the input as the manifest of both shards of a cluster's save, and as the file that names a
 * directory's current checkpoint. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "fuzz/fuzz.h"
#include "server/checkpoint/cluster.h"

static char path[] = "/tmp/shoal-fuzz-XXXXXX";
static shoal_checkpoint_directory directory;

static void write_file(const char *name, const void *data, size_t size_bytes)
{
    FILE *file = fopen(shoal_checkpoint_directory_join(&directory, name).text, "w");
    require(file != nullptr && fwrite(data, 1, size_bytes, file) == size_bytes &&
            fclose(file) == 0);
}

static void tear_down(void)
{
    write_file("shoal-1.pending", "", 0);
    shoal_checkpoint_directory_abort(&directory, 1);
    unlink(shoal_checkpoint_directory_join(&directory, "checkpoint").text);
    rmdir(path);
}

static void set_up(void)
{
    shoal_path_allowlist *allowlist;
    require(mkdtemp(path) != nullptr);
    require(shoal_path_allowlist_new((const char *[]){path}, 1, &allowlist, nullptr) == SHOAL_OK);
    require(shoal_checkpoint_directory_resolve(allowlist, path, strlen(path), &directory,
                                               nullptr) == SHOAL_OK);
    write_file("shoal-1.data-00000-of-00003", "", 0);
    write_file("shoal-1.data-00001-of-00003", "", 0);
    require(atexit(tear_down) == 0);
    shoal_pool_set_limit(16 * SHOAL_MIB);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    if (directory.allowlist == nullptr) {
        set_up();
    }
    write_file("checkpoint", data, size_bytes);
    require(shoal_checkpoint_directory_get_current(&directory) >= 0);

    shoal_tensor *manifests;
    require(shoal_tensor_new(SHOAL_STRING, SHOAL_VECTOR(2), &manifests, nullptr) == SHOAL_OK);
    for (size_t i = 0; i < manifests->count; i++) {
        require(shoal_tensor_set_string(manifests, i, data, size_bytes, nullptr) == SHOAL_OK);
    }
    (void)shoal_assemble_checkpoint(&directory, 1, manifests, nullptr);
    shoal_tensor_release(manifests);
    require(shoal_pool_get_used_bytes() == 0);
    return 0;
}
