"""Helpers for testing installed packages outside the checkout."""

import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GLIBC = re.compile(r"lib(c|m|dl|rt|pthread)\.so\.\d+")


def run(*command, env=None, cwd=None):
    result = subprocess.run(
        command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_consumer(directory):
    return Path(shutil.copytree(Path(__file__).parent / "consumer", directory / "consumer"))


def assert_runs_the_job(shoal, *program, env=None):
    """One member of three dies. The others sum 20 plus their ids, and store that in a server."""
    options = ["-n", "2:3", "--restarts", "0"]
    output = run(shoal, "run", *options, "--", *program, env=env, cwd="/")
    assert re.findall(r"total .*", output) == ["total 41 of 2"] * 2


def loaded_libraries(binary, env=None):
    """Maps each library that `binary` loads, excluding glibc, to its path."""
    found = re.findall(r"(\S+) => (.+?)(?: \(0x\w+\))?$", run("ldd", binary, env=env), re.MULTILINE)
    return {name: Path(path).resolve() for name, path in found if not GLIBC.fullmatch(name)}


def assert_loads_only_from(directory, binary):
    libraries = loaded_libraries(binary)
    assert libraries
    assert all(path.is_relative_to(directory) for path in libraries.values()), libraries


def exported_symbols(binary, *options):
    lines = run("nm", "--defined-only", "--extern-only", "--portability", *options, binary)
    return {line.split()[0] for line in lines.splitlines() if not line.endswith(":")}
