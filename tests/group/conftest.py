import contextlib

import pytest

pytest.register_assert_rewrite("group.kills", "group.scripted_job")

from group.scripted_job import LAYOUTS, Job  # noqa: E402


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def start_job(bin_dir, request):
    """Starts jobs in the test's `layout`, if it has one, and stops them after the test."""
    layout = request.getfixturevalue("layout") if "layout" in request.fixturenames else "shm"
    with contextlib.ExitStack() as jobs:

        def start(size, *options):
            job = jobs.enter_context(Job(bin_dir, size, *options, layout=layout))
            jobs.callback(lambda: print(job.read_output()))
            return job

        yield start
