import pytest
from server.protocol import Connection
from task_servers import TaskServer, make_cluster

SERVER_KINDS = ["shoal", "stock"]


@pytest.fixture(scope="session")
def cluster():
    """ps task 0 is Shoal's server, ps task 1 is TensorFlow's, and `client` is the test process."""
    return make_cluster(ps=len(SERVER_KINDS), client=1)


@pytest.fixture(scope="session")
def servers(cluster, bin_dir):
    with (
        TaskServer("shoal", cluster, "ps", 0, bin_dir=bin_dir) as shoal,
        TaskServer("stock", cluster, "ps", 1) as stock,
    ):
        yield [shoal.wait_until_ready(), stock.wait_until_ready()]


@pytest.fixture(params=SERVER_KINDS)
def task_index(request, servers):
    """Parametrizes a test over both kinds of server."""
    return SERVER_KINDS.index(request.param)


@pytest.fixture
def connection(cluster, task_index):
    with Connection(cluster, task_index) as connection:
        yield connection


@pytest.fixture
def native(bin_dir):
    """A connection to a new Shoal server. Its `server` attribute is the TaskServer."""
    cluster = make_cluster(ps=1)
    with TaskServer("shoal", cluster, bin_dir=bin_dir) as server:
        server.wait_until_ready()
        with Connection(cluster, 0) as connection:
            connection.server = server
            yield connection
