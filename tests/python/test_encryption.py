"""Shoal's TLS in a process that also uses other TLS libraries."""

import pytest
from python_jobs import make_job_prefix, make_python_command, run_command

# RTLD_GLOBAL lets each library's symbols take precedence over those of libraries loaded later.
PROGRAM = """
    import importlib, os, sys
    sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
    for name in {modules}:
        importlib.import_module(name)
    import numpy, shoal, ssl

    with shoal.Group(transport="tcp") as group:
        values = numpy.ones(100_000)
        group.allreduce(values)
        assert (values == group.size).all()

    output = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), output, server_hostname="host")
    try:
        client.do_handshake()
    except ssl.SSLWantReadError:
        print("hello of type", output.read()[0])
"""


@pytest.mark.parametrize(
    "modules",
    [
        ["ssl", "shoal"],
        ["shoal", "ssl"],
        pytest.param(["ssl", "tensorflow", "grpc", "shoal"], marks=pytest.mark.tensorflow),
    ],
    ids="-".join,
)
def test_encryption_works_beside_other_tls_libraries(modules):
    program = make_python_command(PROGRAM.format(modules=modules))
    output = run_command([*make_job_prefix(2, "--encryption=always"), *program])
    assert output.count("hello of type 22") == 2


@pytest.mark.parametrize(
    "engine", ["native", pytest.param("tensorflow", marks=pytest.mark.tensorflow)]
)
def test_a_jobs_server_accepts_tls_and_plain_text(engine):
    program = make_python_command("""
        import json, os, numpy, shoal
        address = json.loads(os.environ["TF_CONFIG"])["cluster"]["ps"][0]
        values = numpy.arange(3_000_000)
        with shoal.Client(address) as client:
            assert (client.variable("v", values).read() == values).all()

        os.environ["SHOAL_SECRET"] = "another secret"
        try:
            shoal.Client(address)
        except shoal.Error as error:
            print("refused:", error.code.name)

        os.environ["SHOAL_ENCRYPTION"] = "off"
        with shoal.Client(address) as client:
            assert (client.variable("v", 0 * values).read() == values).all()
    """)
    job = make_job_prefix(1, "--serve=ps=1", f"--engine={engine}", "--encryption=always")
    assert "refused: UNAUTHENTICATED" in run_command([*job, *program])


def test_an_invalid_setting_is_an_error():
    job = make_job_prefix(1, "--encryption=yes")
    assert "expected on, off or always" in run_command([*job, "true"], status=2)
