"""Installing with pip."""

import os
import subprocess
import sys
from zipfile import ZipFile

import pytest
from packages.installs import (
    ROOT,
    assert_loads_only_from,
    assert_runs_the_job,
    copy_consumer,
    exported_symbols,
    run,
)


def install_in_venv(requirement, directory, python=sys.executable):
    venv = directory / "venv"
    run(python, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    # With these, a build finds its objects in the suite's compiler cache.
    env = {
        "TMPDIR": str(directory),
        "CCACHE_BASEDIR": str(directory),
        "SKBUILD_BUILD_DIR": "build/wheel",
    }
    run(*pip, "install", "--no-compile", requirement, env=env, cwd=directory)
    return venv


def assert_works(venv):
    job = copy_consumer(venv.parent) / "job.py"
    assert_runs_the_job(venv / "bin/shoal", venv / "bin/python", job)
    assert_loads_only_from(venv, venv / "bin/shoal")
    (entry_points,) = venv.glob("lib/*/site-packages/shoal-*/entry_points.txt")
    assert "_shoal_torch:register" in entry_points.read_text()
    run(venv / "bin/python", "-c", "import _shoal_torch", cwd="/")


def test_a_git_url(tmp_path):
    assert_works(install_in_venv(f"git+file://{ROOT}", tmp_path))


def test_the_wheel_on_the_newest_python(package, tmp_path):
    assert_works(install_in_venv(package("*.whl"), tmp_path, os.environ["SHOAL_NEWEST_PYTHON"]))


def test_the_wheel_on_the_oldest_python_that_it_claims(package, tmp_path):
    """scripts/package builds it from the source distribution, so this tests both."""
    running_tag = f"cp3{sys.version_info.minor}"
    venv = install_in_venv(package(f"shoal-*-{running_tag}-abi3-manylinux*.whl"), tmp_path)
    assert_works(venv)
    (extension,) = venv.glob("lib/*/site-packages/shoal/_native.abi3.so")
    assert_loads_only_from(venv, extension)
    assert exported_symbols(extension, "--dynamic") == {"PyInit__native"}
    assert (venv / "share/shoal/shoal-yarn.jar").is_file()


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        ("licenses/libuv.txt", None, "lacks the licence of libuv"),
        ("libexec/shoal/libuv.so.1", None, "links libuv.so.1 but does not bundle it"),
        (None, "licenses/libz.txt", "has the licence of libz, which it does not use"),
        (None, "padding", "over the limit of 8,000,000"),
    ],
)
def test_the_check_rejects_an_invalid_wheel(package, tmp_path, dropped, added, message):
    with ZipFile(package("*.whl")) as original, ZipFile(tmp_path / "modified.whl", "w") as modified:
        for name in original.namelist():
            if not (dropped and name.endswith(dropped)):
                modified.writestr(name, original.read(name))
        if added:
            modified.writestr(added, bytes(8_000_000))
    check = [sys.executable, ROOT / "packaging/check.py", modified.filename]
    result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr
