"""Ends a process group of two ranks in each possible way, and checks the next one."""

import contextlib
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

_pending_work = []


def _leave_unmatched_messages():
    if dist.get_rank() == 0:
        _pending_work.extend(dist.isend(torch.full((count,), 111), 1) for count in (1, 1 << 20))
    dist.barrier()
    dist.destroy_process_group()


def _leave_unmatched_receive():
    _pending_work.append(dist.irecv(torch.tensor([0]), 1 - dist.get_rank()))
    dist.barrier()
    dist.destroy_process_group()


def _time_out():
    if dist.get_rank() == 0:
        dist.group.WORLD.set_timeout(timedelta(milliseconds=10))
        with pytest.raises(dist.DistBackendError, match="DEADLINE_EXCEEDED"):
            dist.barrier()
    else:
        with pytest.raises(dist.DistBackendError):
            dist.recv(torch.ones(1), 0)
    dist.destroy_process_group()


def _abort():
    with contextlib.suppress(dist.DistBackendError):  # The other rank may abort first.
        dist.barrier()
    dist.distributed_c10d._abort_process_group()


def check_groups_are_independent(init):
    warnings.filterwarnings("ignore", "a call that was not waited for")
    endings = _leave_unmatched_messages, _leave_unmatched_receive, _time_out, _abort
    for end_group in (*endings, dist.destroy_process_group):
        init()
        if dist.get_rank() == 0:
            dist.send(torch.tensor([222]), 1)
            dist.recv(torch.tensor([0]), 1)
        else:
            dist.recv(value := torch.tensor([0]), 0)
            assert value == 222
            dist.send(value, 0)
        end_group()
    _pending_work.clear()
