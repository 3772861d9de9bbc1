"""Makes TrainingArguments describe a single process, whose index is this member's rank."""

import os

import torch
import torch.distributed as dist
from transformers import TrainingArguments

from shoal import Code, Error
from shoal._frameworks.accelerate_state import hide_launcher_variables, is_elastic_job, set_rank
from shoal._frameworks.member import get_device_index, get_initial_rank


def use_single_process(args: TrainingArguments) -> None:
    """Gives `args` one device and no process group."""
    if "SHOAL_DRIVER" not in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        return  # Elastic explains this error.
    if args.parallel_mode.value == "distributed":
        if is_elastic_job():
            raise Error(
                Code.FAILED_PRECONDITION,
                "this process has a torch.distributed process group, which no replacement could "
                "join: remove init_process_group, and import shoal.transformers before creating "
                "an Accelerator or TrainingArguments",
            )
        if dist.get_backend() == "gloo":
            dist.barrier()  # A peer that is still connecting would fail.
        dist.destroy_process_group()
        args.ddp_backend = None
        del args._setup_devices  # A cached property.
        with hide_launcher_variables():
            _ = args.device
    if args.device.type == "cuda" and args.n_gpu > 1:
        device = torch.device("cuda", get_device_index(args.n_gpu))
        torch.cuda.set_device(device)
        vars(args).update(_setup_devices=device, _n_gpu=1)
        args.distributed_state.device = device
    set_rank(args.distributed_state, get_initial_rank())
