import contextlib
import gc
import multiprocessing

import pytest
from python_jobs import use_staged_package

use_staged_package()


@pytest.fixture(scope="session", autouse=True)
def warm_caches(tmp_path_factory):
    """Does once, before any fork, the work that each member would otherwise repeat."""
    import torchdata.stateful_dataloader  # noqa: F401
    from frameworks.trainer_program import make_model
    from transformers.utils import logging

    logging.disable_progress_bar()  # A bar would create a lock that all forks share.
    make_model(dropout=0).save_pretrained(tmp_path_factory.mktemp("model"))
    gc.freeze()  # A full collection in a fork would copy every page of the heap.
    yield
    gc.unfreeze()


@pytest.fixture
def launcher(tmp_path):
    from frameworks.launcher import Launcher

    with contextlib.closing(Launcher(tmp_path)) as launcher:
        yield launcher
    for process in multiprocessing.active_children():
        process.kill()
        process.join()
