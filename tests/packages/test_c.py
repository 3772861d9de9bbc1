"""Installing the C library, and building against it."""

import os
import re

import pytest
from packages.installs import (
    ROOT,
    assert_runs_the_job,
    copy_consumer,
    exported_symbols,
    loaded_libraries,
    run,
)


@pytest.fixture(scope="module")
def prefix(package, tmp_path_factory):
    """The source distribution, built by plain CMake and installed. Then the sources are removed."""
    directory = tmp_path_factory.mktemp("plain")
    run("tar", "-xf", package("*.tar.gz"), "-C", directory)
    (sources,) = directory.iterdir()
    # The same depth as the presets' directories, so that the suite's compiler cache hits.
    build = "build/plain"
    for arguments in [
        ["-S", ".", "-B", build],
        ["--build", build, "--parallel", str(os.cpu_count())],
        ["--install", build, "--prefix", directory / "installed"],
    ]:
        run("cmake", *arguments, cwd=sources, env={"CCACHE_BASEDIR": str(directory)})
    run("rm", "-r", sources)
    return (directory / "installed").rename(directory / "moved")


def assert_works(prefix, job, linkage):
    env = {"LD_LIBRARY_PATH": str(prefix / "lib")}
    expected = (prefix / "lib/libshoal.so").resolve() if linkage == "shared" else None
    assert loaded_libraries(job, env).get("libshoal.so.0") == expected
    assert_runs_the_job(prefix / "bin/shoal", job, env=env)


def build_with_pkg_config(prefix, directory, linkage):
    env = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    options = ["--static"] if linkage == "static" else []
    flags = run("pkg-config", "--cflags", "--libs", *options, "shoal", env=env).split()
    if linkage == "static":
        flags[flags.index("-lshoal")] = "-l:libshoal.a"
    strict = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run("cc", *strict, copy_consumer(directory) / "job.c", *flags, "-o", directory / "job")
    return directory / "job"


@pytest.mark.parametrize("linkage", ["shared", "static"])
def test_pkg_config(prefix, tmp_path, linkage):
    assert_works(prefix, build_with_pkg_config(prefix, tmp_path, linkage), linkage)


@pytest.mark.parametrize("linkage", ["shared", "static"])
def test_find_package(prefix, tmp_path, linkage):
    options = {
        "shared": ["-DLIBRARY=shoal"],
        "static": ["-DLIBRARY=shoal_static", "-DCOMPONENTS=static"],
    }[linkage]
    build = tmp_path / "build"
    run("cmake", copy_consumer(tmp_path), "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", *options)
    run("cmake", "--build", build)
    assert_works(prefix, build / "job", linkage)


def test_the_shared_library_exports_what_the_headers_declare_and_nothing_else(prefix):
    headers = "".join(path.read_text() for path in (prefix / "include/shoal").iterdir())
    declared = set(re.findall(r"^SHOAL_API [^(]*\b(shoal_\w+)\(", headers, re.MULTILINE))
    assert exported_symbols(prefix / "lib/libshoal.so", "--dynamic") == declared


def test_the_static_library_symbols_have_the_prefix(prefix):
    symbols = exported_symbols(prefix / "lib/libshoal.a")
    assert "shoal_allreduce" in symbols
    assert {symbol for symbol in symbols if not symbol.startswith("shoal_")} == set()


def test_the_deb(package, tmp_path):
    """Only unpacks it, so the system is unchanged. `scripts/test-on debian` installs it."""
    deb = package("*.deb")
    run("apt-get", "install", "--simulate", deb)
    run("dpkg-deb", "--extract", deb, tmp_path)
    prefix = tmp_path / "usr"
    assert_works(prefix, build_with_pkg_config(prefix, tmp_path, "shared"), "shared")

    depends = run("dpkg-deb", "--field", deb, "Depends")
    for library in loaded_libraries(prefix / "bin/shoal").values():
        assert run("dpkg", "--search", library.name).split(":")[0] in depends
    for path in ["man/man1/shoal.1", "doc/shoal/copyright", "shoal/shoal-yarn.jar"]:
        assert (prefix / "share" / path).is_file()


def test_the_version_is_the_same_everywhere(prefix, package):
    version = re.search(r"project\(shoal VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert version in run(prefix / "bin/shoal", "--version")
    for pattern in ["shoal-{}-*.whl", "shoal-{}.tar.gz", "shoal-{}.jar", "shoal_{}_*.deb"]:
        assert package(pattern.format(version))
