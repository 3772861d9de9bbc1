import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def package():
    """Returns a function that finds the one file in SHOAL_DIST that matches a glob."""

    def find(pattern):
        (path,) = Path(os.environ["SHOAL_DIST"]).resolve().glob(pattern)
        return path

    return find
