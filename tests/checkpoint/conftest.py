"""One cluster for the whole test session, since a TensorFlow process can connect only once."""

import contextlib
import types

import pytest
from polling import wait_until
from task_servers import TaskServer, make_cluster


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def testbed(tf, bin_dir, tmp_path_factory):
    """Servers whose working directory is `work`, which may use `shared` but not `outside`.

    The devices are `native`, a server without libtensorflow; `fallback`, a server that loads it
    from the Python package; and `stock`, TensorFlow in this process.
    """
    root = tmp_path_factory.mktemp("testbed")
    directories = {name: root / name for name in ("work", "shared", "outside")}
    for directory in directories.values():
        directory.mkdir()
    cluster = make_cluster(ps=2)
    allowed = ["--allow-dir", directories["shared"], "--allow-dir", "ram://allowed"]
    flags = [[*allowed, "--libtensorflow", root / "absent.so"], allowed]
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                TaskServer(
                    "shoal", cluster, "ps", i, bin_dir=bin_dir, flags=f, cwd=directories["work"]
                )
            )
            for i, f in enumerate(flags)
        ]
        for server in servers:
            server.wait_until_ready()
        tf.config.experimental_connect_to_cluster(
            tf.train.ClusterSpec(cluster), make_master_device_default=False
        )
        yield types.SimpleNamespace(
            native="/job:ps/replica:0/task:0/device:CPU:0",
            fallback="/job:ps/replica:0/task:1/device:CPU:0",
            stock="/job:localhost/replica:0/task:0/device:CPU:0",
            servers=servers,
            **directories,
        )


@pytest.fixture(scope="session")
def run_on(tf):
    """run_on(device, function, ...) calls `function` on `device`, and returns NumPy arrays."""

    def run_once(device, function, *arguments, **keywords):
        with tf.experimental.async_scope(), tf.device(device):  # Raises pending errors on exit.
            results = function(*arguments, **keywords)
        return tf.nest.map_structure(lambda r: r.numpy() if tf.is_tensor(r) else r, results)

    def has_recovered(device):
        with contextlib.suppress(tf.errors.OpError):
            return run_once(device, tf.raw_ops.Neg, x=1.0) == -1
        return False

    def run_and_recover(device, /, *arguments, **keywords):
        try:
            return run_once(device, *arguments, **keywords)
        except tf.errors.OpError:
            # TensorFlow's client fails new requests until the failed stream has closed.
            wait_until(lambda: has_recovered(device), "a new stream", timeout_seconds=30)
            raise

    return run_and_recover
