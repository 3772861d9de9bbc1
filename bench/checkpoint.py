"""Times SaveV2 and RestoreV2 on a Shoal ps and on a stock one, from one TensorFlow client.

The tensors stay on the servers, and the files are in the page cache.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from task_servers import TaskServer, make_cluster

KINDS = ("shoal", "stock")
REPEAT_COUNT = 5
FLOATS_PER_MIB = 2**20 // 4
CASES: dict[str, tuple[int, Callable[[], np.ndarray]]] = {
    "1 x 256 MiB": (1, lambda: np.ones(256 * FLOATS_PER_MIB, np.float32)),
    "4 x 72 MiB": (4, lambda: np.ones(72 * FLOATS_PER_MIB, np.float32)),
    "100 x 1 MiB": (100, lambda: np.ones(FLOATS_PER_MIB, np.float32)),
    "1,000 x 4 KiB": (1000, lambda: np.ones(1024, np.float32)),
    "300,000 strings": (1, lambda: np.array([b"word-%d" % i for i in range(300_000)], object)),
}


def prepare_steps(device: str, prefix: Path, count: int, value: np.ndarray) -> dict[str, Callable]:
    """Creates the tensors on `device`, and returns the steps to time, in order."""
    with tf.device(device):
        tensors = [tf.identity(value) for _ in range(count)]
        names = tf.identity([f"layer/{i}" for i in range(count)])
        slices = tf.identity([""] * count)
    common = {"prefix": str(prefix), "tensor_names": names, "shape_and_slices": slices}
    dtypes = [tensor.dtype for tensor in tensors]
    return {
        "save": lambda: tf.raw_ops.SaveV2(**common, tensors=tensors),
        "restore": lambda: tf.raw_ops.RestoreV2(**common, dtypes=dtypes),
    }


def time_step_ms(device: str, step: Callable) -> float:
    start = time.perf_counter()
    with tf.experimental.async_scope(), tf.device(device):
        results = step()
    elapsed = time.perf_counter() - start
    del results
    with tf.experimental.async_scope():
        time.sleep(0.05)  # The server frees the results meanwhile.
    return 1000 * elapsed


def run_case(name: str, directory: Path) -> None:
    count, make_value = CASES[name]
    devices = {kind: f"/job:{kind}/task:0" for kind in KINDS}
    steps = {
        kind: prepare_steps(devices[kind], directory / kind, count, make_value()) for kind in KINDS
    }
    times: dict[str, dict[str, list[float]]] = {}
    for _ in range(REPEAT_COUNT):
        for kind in KINDS:
            for step_name, step in steps[kind].items():
                samples = times.setdefault(step_name, {}).setdefault(kind, [])
                samples.append(time_step_ms(devices[kind], step))
            for path in directory.iterdir():
                path.unlink()
    for step_name, by_kind in times.items():
        shoal_ms, stock_ms = (statistics.median(by_kind[kind]) for kind in KINDS)
        print(
            f"{name:16} {step_name:8} {shoal_ms:9.1f} {stock_ms:9.1f} {stock_ms / shoal_ms:6.2f}x",
            flush=True,
        )


def main(bin_dir: Path) -> None:
    cluster = make_cluster(shoal=1, stock=1)
    options = {"bin_dir": bin_dir, "flags": ["--engine", "native"]}
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [
            stack.enter_context(TaskServer(kind, cluster, kind, cwd=directory, **options))
            for kind in KINDS
        ]
        for server in servers:
            server.wait_until_ready()
        tf.config.experimental_connect_to_cluster(
            tf.train.ClusterSpec(cluster), make_master_device_default=False
        )
        print(f"{'':25} {'shoal ms':>9} {'stock ms':>9} {'ratio':>7}")
        for name in CASES:
            run_case(name, directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
