/* The ops through which Shoal's client saves and restores a cluster. Each may run again after a
 * failover.
 *
 *   ShoalSaveBegin(directory) -> number                                   on one shard
 *   ShoalSaveShard(directory, number, shard index, count) -> manifest     on all
 *   ShoalSaveCommit(directory, number, manifests), or ShoalSaveAbort      on one
 *
 *   ShoalRestoreFind(directory) -> prefix                                 on one
 *   ShoalRestoreLoad(prefix, shard index, count) -> handle                on all
 *   ShoalRestoreInstall(handle)                                           on all */
#include "server/checkpoint/cluster.h"
#include "server/kernels/kernel_util.h"

static shoal_code read_directory(const shoal_kernel_call *call, shoal_checkpoint_directory *out)
{
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[0], "the directory"));
    shoal_string name = shoal_tensor_get_string(call->inputs[0], 0);
    return shoal_checkpoint_directory_resolve(call->kernel->env->directories, name.data,
                                              name.size_bytes, out, call->error);
}

/* Reads the first two inputs. */
static shoal_code read_save(const shoal_kernel_call *call, shoal_checkpoint_directory *directory,
                            int64_t *number)
{
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[1], "the checkpoint's number"));
    *number = shoal_tensor_get_index(call->inputs[1], 0);
    SHOAL_REQUIRE(call, *number > 0, "the checkpoint's number is %" PRId64, *number);
    return read_directory(call, directory);
}

/* Reads the last two inputs. */
static shoal_code read_position(const shoal_kernel_call *call, shoal_shard_position *out)
{
    shoal_tensor *const *inputs = call->inputs + call->input_count - 2;
    SHOAL_TRY(shoal_require_scalar(call, inputs[0], "the shard index"));
    SHOAL_TRY(shoal_require_scalar(call, inputs[1], "the shard count"));
    int64_t index = shoal_tensor_get_index(inputs[0], 0);
    int64_t count = shoal_tensor_get_index(inputs[1], 0);
    SHOAL_REQUIRE(call, index >= 0 && index < count && count <= SHOAL_SHARD_COUNT_MAX,
                  "invalid shard %" PRId64 " of %" PRId64, index, count);
    *out = (shoal_shard_position){(uint32_t)index, (uint32_t)count};
    return SHOAL_OK;
}

static shoal_code run_save_begin(shoal_kernel_call *call)
{
    shoal_checkpoint_directory directory;
    int64_t number;
    SHOAL_TRY(read_directory(call, &directory));
    SHOAL_TRY(shoal_output_new(call, SHOAL_INT64, SHOAL_SCALAR));
    SHOAL_TRY(shoal_checkpoint_directory_reserve(&directory, &number, call->error));
    shoal_tensor_set_index(call->outputs[0], 0, number);
    return SHOAL_OK;
}

static shoal_code run_save_shard(shoal_kernel_call *call)
{
    shoal_checkpoint_directory directory;
    int64_t number;
    shoal_shard_position position;
    SHOAL_TRY(read_save(call, &directory, &number));
    SHOAL_TRY(read_position(call, &position));
    return shoal_save_shard(call->kernel->env,
                            shoal_checkpoint_directory_get_prefix(&directory, number).text,
                            position, call->outputs, call->error);
}

/* A save that a later one has overtaken succeeds: the later snapshot has all its updates. */
static shoal_code run_save_commit(shoal_kernel_call *call)
{
    shoal_checkpoint_directory directory;
    int64_t number;
    SHOAL_TRY(read_save(call, &directory, &number));
    shoal_code code = SHOAL_ABORTED;
    if (shoal_checkpoint_directory_is_pending(&directory, number)) {
        code = shoal_assemble_checkpoint(&directory, number, call->inputs[2], call->error);
        if (code == SHOAL_OK) {
            code = shoal_checkpoint_directory_commit(&directory, number, call->error);
        }
        if (code != SHOAL_OK && (shoal_checkpoint_directory_is_pending(&directory, number) ||
                                 shoal_checkpoint_directory_get_current(&directory) == number)) {
            return code;
        }
    }
    if (code != SHOAL_OK && shoal_checkpoint_directory_get_current(&directory) < number) {
        return shoal_fail(call->error, SHOAL_ABORTED, "another save in %s has interrupted this one",
                          directory.path);
    }
    shoal_checkpoint_directory_clean(&directory);
    return SHOAL_OK;
}

static shoal_code run_save_abort(shoal_kernel_call *call)
{
    shoal_checkpoint_directory directory;
    int64_t number;
    SHOAL_TRY(read_save(call, &directory, &number));
    shoal_checkpoint_directory_abort(&directory, number);
    return SHOAL_OK;
}

static shoal_code run_restore_find(shoal_kernel_call *call)
{
    shoal_checkpoint_directory directory;
    shoal_file_name prefix;
    SHOAL_TRY(read_directory(call, &directory));
    SHOAL_TRY(shoal_checkpoint_directory_find_current(&directory, &prefix, call->error));
    SHOAL_TRY(shoal_output_new(call, SHOAL_STRING, SHOAL_SCALAR));
    return shoal_tensor_set_string(call->outputs[0], 0, prefix.text, strlen(prefix.text),
                                   call->error);
}

static shoal_code run_restore_load(shoal_kernel_call *call)
{
    const shoal_kernel_env *env = call->kernel->env;
    shoal_shard_position position;
    shoal_allowed_path prefix;
    SHOAL_TRY(read_position(call, &position));
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[0], "the prefix"));
    shoal_string name = shoal_tensor_get_string(call->inputs[0], 0);
    SHOAL_TRY(shoal_path_allowlist_check_prefix(env->directories, name.data, name.size_bytes,
                                                &prefix, call->error));
    SHOAL_REQUIRE(call, !prefix.is_uri, "the prefix %s is a URI", prefix.text);
    return shoal_load_shard(env, prefix.text, position, call->outputs, call->error);
}

static shoal_code run_restore_install(shoal_kernel_call *call)
{
    return shoal_install_shard(call->kernel->env, call->inputs[0], call->error);
}

#define BLOCKING_KERNEL(op, inputs, outputs, run) \
    SHOAL_KERNEL(op, inputs, outputs, 0, run, .cost = shoal_cost_blocking)

static const shoal_kernel_def defs[] = {
    BLOCKING_KERNEL("ShoalSaveBegin", "s", "number", run_save_begin),
    BLOCKING_KERNEL("ShoalSaveShard", "siii", "manifest", run_save_shard),
    BLOCKING_KERNEL("ShoalSaveCommit", "sis", "", run_save_commit),
    BLOCKING_KERNEL("ShoalSaveAbort", "si", "", run_save_abort),
    BLOCKING_KERNEL("ShoalRestoreFind", "s", "prefix", run_restore_find),
    BLOCKING_KERNEL("ShoalRestoreLoad", "sii", "handle", run_restore_load),
    BLOCKING_KERNEL("ShoalRestoreInstall", ".", "", run_restore_install),
};

SHOAL_KERNEL_FAMILY(shoal_cluster_checkpoint_kernels, "Checkpoints of a cluster", defs);
