import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from launch.jobs import User


@pytest.fixture
def shoal(bin_dir: Path, tmp_path: Path) -> Iterator[User]:
    user = User(bin_dir, tmp_path)
    yield user
    user.close()


@pytest.fixture
def disk(shoal: User) -> Iterator[Path]:
    """A 1 MiB file system in a private mount namespace, which the commands of `shoal` enter."""
    path = shoal.home / "disk"
    path.mkdir()
    script = f"mount -t tmpfs -o size=1M tmpfs {path} && echo mounted && exec cat"
    with subprocess.Popen(
        ["unshare", "-rm", "sh", "-c", script],
        cwd=shoal.home,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        shoal.command = f"nsenter -t {holder.pid} -U -m -w --preserve-credentials shoal".split()
        shoal.env["DISK"] = str(path)
        yield path
