"""The packaged jars."""

from zipfile import ZipFile

from packages.installs import (
    assert_loads_only_from,
    assert_runs_the_job,
    copy_consumer,
    exported_symbols,
    run,
)


def test_jar_runs_a_job_with_only_its_bundled_libraries(package, tmp_path):
    jar = package("shoal-[0-9]*.jar")
    run("javac", "-cp", jar, "-d", tmp_path, copy_consumer(tmp_path) / "Job.java")
    run("dpkg-deb", "--extract", package("*.deb"), tmp_path)
    java = ["java", "--enable-native-access=ALL-UNNAMED", f"-Djava.io.tmpdir={tmp_path}"]
    java += ["-cp", f"{jar}:{tmp_path}"]
    assert_runs_the_job(tmp_path / "usr/bin/shoal", *java, "Job")

    with ZipFile(jar) as archive:
        archive.extractall(tmp_path / "jar")
    (library,) = (tmp_path / "jar").rglob("libshoal.so")
    assert_loads_only_from(library.parent, library)
    assert all(name.startswith("shoal_") for name in exported_symbols(library, "--dynamic"))


def test_yarn_jar_contains_only_shoal_classes(package):
    """It therefore needs no third-party licence. The cluster provides Hadoop's classes."""
    with ZipFile(package("shoal-yarn.jar")) as archive:
        classes = [name for name in archive.namelist() if name.endswith(".class")]
    assert classes
    assert all(name.startswith("dev/shoal/") for name in classes)


def test_yarn_jar_has_java_8_bytecode(package):
    """It runs in the cluster's JVM. Bytes 6 and 7 of a class file are its major version."""
    with ZipFile(package("shoal-yarn.jar")) as archive:
        classes = [archive.read(name) for name in archive.namelist() if name.endswith(".class")]
    assert {int.from_bytes(content[6:8]) for content in classes} == {52}
