import shutil
import sys
import threading

import pytest
import shoal
from python_jobs import (
    BUILD_DIRECTORY,
    assert_fails,
    make_job_prefix,
    make_python_command,
    run_command,
)
from task_servers import is_listening, make_cluster, reserve_address

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

# The variables of a shell in which no virtual environment is active.
NO_VENV_ENV = {"PATH": "/usr/bin:/bin", "VIRTUAL_ENV": "", "CONDA_PREFIX": ""}


def test_start_stop_join_and_close():
    address = reserve_address()
    server = shoal.Server({"ps": [address]}, start=False)
    assert (server.target, server.engine) == (f"grpc://{address}", "native")
    assert not is_listening(address)
    for _ in range(2):
        server.start()
        with shoal.Client(address) as client:
            count = client.variable("count", 0)
            count.add(1)
            assert count.read() == 1
        joiner = threading.Thread(target=server.join)
        joiner.start()
        server.stop()
        joiner.join()
        assert not is_listening(address)
    for end in (server.close, server.close, server.stop, server.join):
        end()
    with assert_fails("FAILED_PRECONDITION", "the server is closed"):
        server.start()


def test_close_or_garbage_collection_releases_the_port():
    cluster = make_cluster(ps=1)
    shoal.Server(cluster)
    with shoal.Server(cluster) as server:
        joiner = threading.Thread(target=server.join)
        joiner.start()
        with pytest.raises(shoal.Error, match="in use"):
            shoal.Server(cluster)
    joiner.join()
    assert not is_listening(cluster["ps"][0])


def test_sparse_task_indices_and_options(tmp_path):
    address = reserve_address()
    cluster = {"ps": ("127.0.0.1:1",), "worker": {3: address}}
    settings = {"engine": "native", "allow": "127.0.0.0/8", "allow_dirs": [tmp_path]}
    with shoal.Server(cluster, "worker", 3, "grpc", **settings) as server:
        assert server.target == f"grpc://{address}" and is_listening(address)


@pytest.mark.parametrize(
    ("cluster", "arguments", "message"),
    [
        (["127.0.0.1:0"], {}, "not a list"),
        ({"ps": {"127.0.0.1:0"}}, {}, "set"),
        (b"\xff", {}, "ServerDef"),
        (None, {"job_name": "worker"}, "worker"),
        (None, {"task_index": 1}, "1"),
        (None, {"task_index": -1}, "negative"),
        (None, {"protocol": "grpc+verbs"}, "verbs"),
        (None, {"engine": "fast"}, "fast"),
        (None, {"allow": ["127.0.0.1/99"]}, "/99"),
    ],
)
def test_invalid_arguments(cluster, arguments, message):
    with assert_fails("INVALID_ARGUMENT", message):
        shoal.Server(cluster or {"ps": ["127.0.0.1:0"]}, **arguments)


@pytest.mark.tensorflow
def test_accepts_tensorflow_definitions_and_serves_a_tensorflow_client():
    program = f"""
    import shoal, tensorflow as tf
    spec = tf.train.ClusterSpec({make_cluster(ps=2)})
    definition = tf.train.ServerDef(cluster=spec.as_cluster_def(), job_name="ps", task_index=1)
    task = {{"job_name": "ps", "task_index": 1}}
    for source, arguments in [
        (spec, task),
        (spec, task | {{"config": tf.compat.v1.ConfigProto(allow_soft_placement=True)}}),
        (spec.as_cluster_def(), task),
        (tf.distribute.cluster_resolver.SimpleClusterResolver(spec), task),
        (definition.SerializeToString(), {{}}),
        (definition, {{}}),
    ]:
        with shoal.Server(source, **arguments) as server:
            assert server.target == "grpc://" + spec.task_address("ps", 1)

    servers = [shoal.Server(definition, task_index=index) for index in range(2)]
    tf.config.experimental_connect_to_cluster(spec)
    with tf.device("/job:ps/task:1"):
        variable = tf.Variable([1.0, 2.0])
    print("value", variable.assign_add([1.0, 1.0]).numpy())
    """
    assert "value [2. 3.]" in run_command(make_python_command(program))


@pytest.mark.tensorflow
def test_libtensorflow_is_found_without_importing_tensorflow():
    program = """
    import shoal, sys
    with shoal.Server({"worker": ["127.0.0.1:0"]}) as server:
        with shoal.Client(server.target) as client:
            print(server.engine, client.variable("v", 7).read(), "tensorflow" in sys.modules)
    """
    assert "tensorflow 7 False" in run_command(make_python_command(program), env=NO_VENV_ENV)


@pytest.fixture
def venv_bin_directory(tmp_path):
    """The bin directory of an inactive virtual environment.

    Its libtensorflow is an empty file, so a load error with that path shows that it was found.
    """
    run_command([sys.executable, "-m", "venv", "--without-pip", tmp_path])
    package = next(tmp_path.glob("lib/*/site-packages")) / "tensorflow"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "libtensorflow_cc.so.2").touch()
    return tmp_path / "bin"


def test_job_servers_search_the_venv_of_the_job_program(venv_bin_directory):
    launcher = make_job_prefix(1, "--serve", "ps=1", "--engine", "tensorflow", "--restarts", "0")
    program = [venv_bin_directory / "python", "-c", "import time; time.sleep(600)"]
    output = run_command([*launcher, *program], status=1, env=NO_VENV_ENV)
    assert str(venv_bin_directory.parent / "lib") in output


def test_command_searches_the_venv_it_is_installed_in(venv_bin_directory):
    command = shutil.copy(BUILD_DIRECTORY / "bin" / "shoal", venv_bin_directory)
    flags = ["--cluster-spec", '{"ps": ["127.0.0.1:0"]}', "--engine", "tensorflow"]
    assert str(venv_bin_directory.parent / "lib") in run_command(
        [command, "serve", *flags], 1, env=NO_VENV_ENV
    )


@pytest.mark.tensorflow
def test_tables_belong_to_one_start_of_one_server():
    from server.protocol import Connection
    from server.test_resources import MISSING, create_table, look_up_key, open_table

    cluster = make_cluster(ps=2)

    def read_table(index):
        with Connection(cluster, index) as connection:
            return look_up_key(connection, open_table(connection, b"table"))

    with shoal.Server(cluster, "ps", 0) as first, shoal.Server(cluster, "ps", 1):
        with Connection(cluster, 0) as connection:
            create_table(connection, b"table")
        assert [read_table(0), read_table(1)] == [5, MISSING]
        first.stop()
        first.start()
        assert read_table(0) == MISSING
