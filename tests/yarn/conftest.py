import os

import pytest
from launch.jobs import User
from yarn.cluster import Cluster


@pytest.fixture(scope="session")
def cluster():
    assert "SHOAL_MINICLUSTER" in os.environ, "run these tests with `scripts/test yarn`"
    return Cluster(os.environ["SHOAL_MINICLUSTER"])


@pytest.fixture
def shoal(cluster, bin_dir, tmp_path):
    user = User(bin_dir, tmp_path)
    yield user
    user.close()
