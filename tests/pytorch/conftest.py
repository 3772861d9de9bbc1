import contextlib
import multiprocessing

import pytest
from python_jobs import use_staged_package

use_staged_package()


@pytest.fixture(autouse=True)
def kill_children_after_test():
    yield
    for process in multiprocessing.active_children():
        process.kill()
        process.join()


@pytest.fixture
def job():
    from pytorch.elastic_job import Job

    with contextlib.ExitStack() as stack:
        yield lambda *sizes: stack.enter_context(contextlib.closing(Job(*sizes)))
