"""The device of the device group tests: the CPU with Gloo or, in the gpu suite, a GPU with NCCL.

CUDA cannot be used after a fork, so only the forked members may use DEVICE.
"""

import os

import torch

DEVICE = torch.device(os.environ.get("SHOAL_TEST_DEVICE", "cpu"))
IS_CUDA = DEVICE.type == "cuda"


def configure_member():
    """Selects the device backend for this process."""
    os.environ["SHOAL_DEVICE_BACKEND"] = "nccl" if IS_CUDA else "gloo"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # NCCL refuses two ranks on one GPU of one host, so each member poses as another host.
    os.environ["NCCL_HOSTID"] = f"shoal-test-{os.getpid()}"
