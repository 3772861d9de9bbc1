"""Rejects the options of Trainer that cannot work when members are lost or join."""

from transformers import TrainingArguments

from shoal import Code, Error

_SHARDED = "a lost member would take the only copy of its shard with it"


def check_arguments(args: TrainingArguments, model: object) -> None:
    optimizer_name = getattr(args.optim, "value", args.optim)
    rules = [
        (args.deepspeed, "deepspeed", _SHARDED),
        (args.fsdp, "fsdp", _SHARDED),
        (args.parallelism_config, "parallelism_config", _SHARDED),
        (
            getattr(model, "is_distributed_loading_by_transformers", False),
            "a model with a distributed_config",
            _SHARDED,
        ),
        (
            args.auto_find_batch_size,
            "auto_find_batch_size",
            "members could find different batch sizes",
        ),
        (
            args.accelerator_config.split_batches,
            "split_batches",
            "a member always runs whole batches; divide per_device_train_batch_size instead",
        ),
        (
            "lomo" in optimizer_name or optimizer_name.endswith("layerwise"),
            f"optim={optimizer_name!r}",
            "it updates parameters during the backward pass, so a step could not be discarded",
        ),
        (
            args.train_sampling_strategy == "batch_rebalance",
            "train_sampling_strategy='batch_rebalance'",
            "its batches depend on the number of workers; use 'group_by_length'",
        ),
        (
            args.save_on_each_node,
            "save_on_each_node",
            "rank 0 can move to any host, so output_dir must be on shared storage",
        ),
        (
            args.enable_jit_checkpoint,
            "enable_jit_checkpoint",
            "ElasticTrainer itself saves on SIGTERM, at a step that all members agree on",
        ),
    ]
    for is_used, option, reason in rules:
        if is_used:
            raise Error(
                Code.INVALID_ARGUMENT, f"ElasticTrainer does not support {option}: {reason}"
            )
