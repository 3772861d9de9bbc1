"""The training process of compare.py. It prints each measurement as a line of JSON."""

import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from shoal.torch import Elastic
from shoal.torch._device.elastic import Session
from torch import nn
from torch.nn.parallel import DistributedDataParallel

LAYER_COUNT, WIDTH, BATCH_SIZE, SEQUENCE_LENGTH = 6, 512, 128, 512
ROUND_COUNT, STEPS_PER_ROUND = 9, 6
KILL_STEP = 5


def report(**values):
    os.write(1, f"result {json.dumps(values)}\n".encode())


def select_device():
    local_rank, device_count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if int(os.environ["LOCAL_WORLD_SIZE"]) > device_count:
        # NCCL refuses two ranks on one GPU of one host, so each member poses as another host.
        os.environ.update(NCCL_HOSTID=f"member-{os.getpid()}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(local_rank % device_count)


class Training:
    """A transformer of 19 million parameters, in bfloat16 autocast with fused AdamW."""

    def __init__(self):
        layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True, device="cuda")
        self.model = nn.TransformerEncoder(layer, LAYER_COUNT)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.inputs = torch.randn(BATCH_SIZE, SEQUENCE_LENGTH, WIDTH, device="cuda")

    def run_backward(self, model):
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(self.inputs).square().mean()
        loss.backward()


class DdpTraining(Training):
    def __init__(self, process_group=None):
        super().__init__()
        self._wrapped = DistributedDataParallel(
            self.model, process_group=process_group, gradient_as_bucket_view=True
        )

    def run_step(self):
        self.run_backward(self._wrapped)
        self.optimizer.step()
        return True


class ElasticTraining(Training):
    def __init__(self):
        super().__init__()
        self.elastic = Elastic(self.model, self.optimizer)

    def run_step(self):
        self.elastic.sync()
        self.run_backward(self.model)
        if is_committed := self.elastic.commit():
            self.optimizer.step()
        return is_committed

    def force_device_group(self):
        """Makes a sole member run its calls and votes as if it had peers."""
        session = Session(self.elastic.group, self.inputs.device)
        session.connect()
        self.elastic._collectives._session = session


def time_step(training):
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    for _ in range(STEPS_PER_ROUND):
        training.run_step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / STEPS_PER_ROUND


def measure_steps():
    """Alternates between the three ways to train, so that all see the same conditions."""
    dist.init_process_group("nccl")
    elastic_training = ElasticTraining()
    if dist.get_world_size() == 1:
        elastic_training.force_device_group()
    trainings = {
        "nccl": DdpTraining(),
        "backend": DdpTraining(dist.new_group(backend="shoal")),
        "elastic": elastic_training,
    }
    rounds = [{name: time_step(trainings[name]) for name in trainings} for _ in range(ROUND_COUNT)]
    if dist.get_rank() == 0:
        report(**{name: statistics.median(row[name] for row in rounds[1:]) for name in trainings})
    dist.barrier()
    dist.destroy_process_group()


def run_until_recovered(training, is_victim, before_kill=lambda: None):
    """Reports when the victim dies, and when each step after KILL_STEP has ended on the GPU."""
    for _ in range(KILL_STEP):
        training.run_step()
    before_kill()
    torch.cuda.synchronize()
    if is_victim:
        report(kill_time=time.time())
        os.kill(os.getpid(), signal.SIGKILL)
    run_next_step(training)


def run_next_step(training):
    while not training.run_step():
        pass
    torch.cuda.synchronize()
    report(step_time=time.time())


def recover_elastic():
    training = ElasticTraining()
    group = training.elastic.group
    while training.run_step() and group.size < training.elastic.size_max:
        pass
    run_until_recovered(training, group.rank == group.size - 1, group.barrier)


def recover_torchrun(checkpoint_path):
    """Loses no step, as it saves a checkpoint just before the kill, which is not timed."""
    restart_count = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(restart_count, store)  # torchrun keeps its store across restarts.
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
    training = DdpTraining()

    def save_checkpoint():
        if rank == 0:
            states = training.model.state_dict(), training.optimizer.state_dict()
            torch.save(states, checkpoint_path)
        dist.barrier()

    if restart_count == "0":
        run_until_recovered(training, rank == size - 1, save_checkpoint)
    else:
        model_state, optimizer_state = torch.load(checkpoint_path)
        training.model.load_state_dict(model_state)
        training.optimizer.load_state_dict(optimizer_state)
        run_next_step(training)
    dist.barrier()
    # The first attempt's dump signal is still in torchrun's store, and blocks a normal exit.
    os._exit(0)


if __name__ == "__main__":
    select_device()
    match sys.argv[1:]:
        case ["steps"]:
            measure_steps()
        case ["recover-elastic"]:
            recover_elastic()
        case ["recover-torchrun", path]:
            recover_torchrun(Path(path))
        case _:
            sys.exit("this program is run by compare.py")
