"""Opens a shoal.Group for each torch.distributed process group.

Under `shoal run`, each default process group is a new subgroup of the job's group. Under any other
launcher, rank 0 hosts a new driver and publishes its address and secret through PyTorch's store. So
no message, timeout or error passes from one process group to a later one.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from shoal import Code, Driver, Error, Group
from shoal.torch._address import (
    LOOPBACK_HOST,
    choose_external_host,
    get_gloo_interface,
    get_network_id,
)
from shoal.torch._backend import HAS_BACKEND_CONSTRUCTOR, Backend, ProcessGroup
from shoal.torch._boundary import disable_compilation, to_dist_error
from shoal.torch._collectives import Collectives

_STORE_POLL_SECONDS = 0.005
_REQUEST_COUNT_KEY = "request_count"


@disable_compilation
def create_backend(options: Any) -> Backend | ProcessGroup:
    arguments = _get_creation_arguments()
    # `options.timeout` is a copy, so only the original tells the default from an equal timeout.
    is_default_timeout = arguments.get("timeout") is dist.default_pg_timeout
    try:
        collectives = Collectives(
            *_open_group(options, None if is_default_timeout else options.timeout)
        )
    except Error as error:
        raise to_dist_error(error) from error
    if "," in arguments.get("backend", "") and HAS_BACKEND_CONSTRUCTOR:
        return Backend(collectives)
    return ProcessGroup(collectives, options.group_id)


def _get_creation_arguments() -> Mapping[str, Any]:
    """Returns the arguments of PyTorch's function that is creating the process group, if any."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return dict(frame.f_locals) if frame is not None else {}


def _open_group(options: Any, timeout: timedelta | None) -> tuple[Group, Driver | None]:
    """Without a `timeout`, the group has that of its parent: the default group, or the job."""
    ranks = options.global_ranks_in_group
    if ranks and (world := _get_world_group()) is not None:
        return _create_subgroup(world, ranks, timeout), None
    if not ranks and _is_job_group(options.group_size):
        return _open_in_job(options.group_rank, timeout), None
    return _open_through_store(
        options.store, options.group_rank, options.group_size, options.timeout
    )


def _get_world_group() -> Group | None:
    """Returns the group of the default process group, if Shoal is its CPU backend."""
    world: Any = dist.group.WORLD
    if torch.device("cpu") not in world._device_types:
        return None
    backend = world._get_backend(torch.device("cpu"))
    return backend.collectives.group if isinstance(backend, Backend | ProcessGroup) else None


def _create_subgroup(parent: Group, ranks: Iterable[int], timeout: timedelta | None) -> Group:
    group = parent.subgroup(ranks)
    if timeout is not None:
        group.set_timeout(timeout.total_seconds())
    return group


# ---- Under `shoal run` ----


def _is_job_group(size: int) -> bool:
    """Returns whether the `size` processes are exactly the tasks of a Shoal job.

    False in the children of a task, such as those of a torchrun that `shoal run` started.
    """
    return (
        "SHOAL_DRIVER" in os.environ
        and os.environ.get("TORCHELASTIC_RUN_ID") == os.environ.get("SHOAL_JOB")
        and os.environ.get("WORLD_SIZE") == str(size)
        and multiprocessing.parent_process() is None
    )


@functools.cache
def _get_job_group() -> Group:
    """Returns the job's group. It makes no calls itself, and stays open until exit."""
    group = Group()
    if group.is_elastic:
        group.close()
        raise Error(
            Code.FAILED_PRECONDITION,
            "a torch.distributed group cannot shrink or grow, and this job is elastic: give it a "
            "fixed size (-n N), or train with shoal.torch.Elastic in place of init_process_group",
        )
    return group


def _open_in_job(rank: int, timeout: timedelta | None) -> Group:
    """Returns a new group of all tasks, ordered by `rank`, which may differ from RANK."""
    job_group = _get_job_group()
    group = _create_subgroup(job_group, range(job_group.size), timeout)
    requested_ranks = torch.empty(group.size, dtype=torch.int64, device="cpu")
    group.allgather(requested_ranks.new_tensor([rank]), requested_ranks)
    ranks, order = (values.tolist() for values in requested_ranks.sort())
    if ranks != list(range(group.size)):
        raise Error(
            Code.INVALID_ARGUMENT,
            f"ranks {requested_ranks.tolist()} are not a permutation of 0 to {group.size - 1}",
        )
    if order == ranks:
        return group
    with group:
        return group.subgroup(order)


# ---- Under another launcher ----


def _open_through_store(
    store: Store, rank: int, size: int, timeout: timedelta
) -> tuple[Group, Driver | None]:
    """Returns the group and, on rank 0, its driver."""
    store.set(f"network/{rank}", get_network_id())
    if rank != 0:
        request_id = store.add(_REQUEST_COUNT_KEY, 1)
        address, secret = store.get(f"credentials/{request_id}").decode().split()
        group = _join_driver(address, secret, rank)
        group.barrier()
        return group, None

    seconds = timeout.total_seconds()
    host = LOOPBACK_HOST if _is_on_one_host(store, size) else choose_external_host(store)
    with contextlib.ExitStack() as on_failure:
        driver = on_failure.enter_context(
            Driver(size, listen=f"{host}:0", timeout=seconds, start_timeout=seconds)
        )
        with _serve_credentials(store, f"{driver.address} {driver.secret}"):
            group = _join_driver(driver.address, driver.secret, rank)
        # No rank may request credentials for a later group while rank 0 still serves this group's.
        group.barrier()
        on_failure.pop_all()
    return group, driver


def _join_driver(address: str, secret: str, rank: int) -> Group:
    interface = None if address.startswith(f"{LOOPBACK_HOST}:") else get_gloo_interface()
    return Group(driver=address, secret=secret, task_index=rank, interface=interface)


def _is_on_one_host(store: Store, size: int) -> bool:
    # After a restart that adds hosts, torchrun's store may have stale network ids.
    world_size = os.environ.get("WORLD_SIZE")
    if world_size and os.environ.get("LOCAL_WORLD_SIZE", world_size) != world_size:
        return False
    own_id = get_network_id().encode()
    return all(store.get(f"network/{rank}") == own_id for rank in range(1, size))


@contextlib.contextmanager
def _serve_credentials(store: Store, credentials: str) -> Iterator[None]:
    """Publishes `credentials` under a new store key for each request made during the block.

    A rank makes a request by incrementing a counter. A fixed key would not work: torchrun keeps its
    store when it restarts the workers, so they could read the credentials of a dead driver.
    """
    finished = threading.Event()

    def serve_requests() -> None:
        served_count = 0
        while not finished.wait(_STORE_POLL_SECONDS):
            request_count = store.add(_REQUEST_COUNT_KEY, 0)
            for request_id in range(served_count + 1, request_count + 1):
                store.set(f"credentials/{request_id}", credentials)
            served_count = request_count

    thread = threading.Thread(target=serve_requests, name="shoal-rendezvous")
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
