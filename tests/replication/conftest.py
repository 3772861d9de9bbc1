import functools

import pytest
from launch.jobs import User
from python_jobs import use_staged_package

use_staged_package()


@pytest.fixture
def user(bin_dir, tmp_path):
    command_runner = User(bin_dir, tmp_path)
    yield command_runner
    command_runner.close()


@pytest.fixture
def start_job(user):
    # It imports the staged package.
    from replication.jobs import ServerJob

    return functools.partial(ServerJob, user)
