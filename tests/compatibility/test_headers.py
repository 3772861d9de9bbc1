"""Programs compiled against a release's headers run on the current library."""

import re
import subprocess
from pathlib import Path

import pytest
from packages.installs import assert_runs_the_job, run

ROOT = Path(__file__).resolve().parents[2]
RELEASE_COMMITS = ["92bed3a"]
STRICT_FLAGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


@pytest.fixture(params=RELEASE_COMMITS)
def release_headers(request, tmp_path):
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", request.param, "include"])
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    return tmp_path / "include"


def test_a_compiled_program_runs(release_headers, bin_dir, tmp_path):
    library = bin_dir.parent / "libshoal.so"
    source = ROOT / "tests/packages/consumer/job.c"
    program = tmp_path / "job"
    run("cc", "-I", release_headers, source, library, f"-Wl,-rpath,{library.parent}", "-o", program)
    assert_runs_the_job(bin_dir / "shoal", program)


def list_declarations(include_directory):
    """Returns the public headers' type and function declarations, without comments and spacing."""
    text = "".join(path.read_text() for path in (include_directory / "shoal").glob("*.h"))
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    declarations = re.findall(
        r"^(?:typedef[^;{]*\{.*?\}|typedef|SHOAL_API)[^;]*;", text, re.M | re.S
    )
    return {re.sub(r"\s", "", declaration) for declaration in declarations}


def test_released_declarations_are_unchanged(release_headers):
    """Callers allocate the public structs, so even a field added at the end breaks the ABI."""
    released = list_declarations(release_headers)
    assert len(released) > 80
    assert released - list_declarations(ROOT / "include") == set()


@pytest.mark.parametrize("language, standard", [("c", "c11"), ("c++", "c++11"), ("c++", "c++26")])
@pytest.mark.parametrize("header", sorted(path.name for path in ROOT.glob("include/shoal/*.h")))
def test_each_header_compiles_alone(header, language, standard):
    options = ["-x", language, f"-std={standard}", *STRICT_FLAGS, "-fsyntax-only"]
    assert run("cc", *options, "-I", ROOT / "include", ROOT / "include/shoal" / header) == ""
