"""Interoperability with grpcio, as client and as server. test_service.h describes the methods."""

import random
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from polling import wait_until

MIB = 1 << 20
OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
CODES = {code.value[0]: code for code in grpc.StatusCode}


@pytest.fixture
def server(bin_dir):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([bin_dir / "rpc_server"], text=True, **pipes) as process:
        yield process
    assert process.returncode == 0


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.stdout.readline().strip(), OPTIONS) as opened:
        yield opened


def call_and_get_error(channel, path, request=b"", **options):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(path)(request, **options)
    return caught.value


def wait_for_hang_count(channel, count):
    hanging = channel.unary_unary("/test/Hanging")
    wait_until(lambda: int(hanging(b"")) == count, f"{count} hanging calls")


@pytest.mark.parametrize("size", [0, 64, 40_000, 30 * MIB])
def test_a_message_is_echoed_unchanged(channel, size):
    message = random.Random(size).randbytes(size)
    assert channel.unary_unary("/test/Echo")(message) == message


def test_a_stream_preserves_message_order(channel):
    messages = [b"%d" % i * (i % 7 * 3000) for i in range(300)]
    assert list(channel.stream_stream("/test/Stream")(iter(messages))) == messages


def test_a_status_preserves_its_code_and_message(channel):
    text = " 100% café\n\t%41 "
    for number in range(1, 17):
        error = call_and_get_error(channel, "/test/Fail", bytes([number]) + text.encode())
        assert (error.code(), error.details()) == (CODES[number], text)


@pytest.mark.parametrize("character", ["x", "é", "€", "🐟"])
def test_a_long_status_is_truncated_between_characters_and_logged_in_full(
    server, channel, character
):
    text = character * 4000
    error = call_and_get_error(channel, "/test/Fail", b"\x0a" + text.encode())
    assert error.code() == grpc.StatusCode.ABORTED
    assert error.details().lstrip(character) == "... [truncated]"
    assert 2000 < len(error.details().encode()) <= 3072
    assert text in server.stderr.readline()


def test_unsupported_requests_are_rejected(channel):
    assert call_and_get_error(channel, "/test/Nothing").code() == grpc.StatusCode.UNIMPLEMENTED
    large = call_and_get_error(channel, "/test/Echo", bytes(33 * MIB))
    assert large.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    compressed = call_and_get_error(
        channel, "/test/Echo", bytes(1000), compression=grpc.Compression.Gzip
    )
    assert compressed.code() == grpc.StatusCode.UNIMPLEMENTED
    assert "compression_algorithm" in compressed.details()


def test_a_deadline_ends_the_call_on_both_sides(channel):
    assert (
        call_and_get_error(channel, "/test/Hang", timeout=0.1).code()
        == grpc.StatusCode.DEADLINE_EXCEEDED
    )
    wait_for_hang_count(channel, 0)


def test_cancelling_many_calls_does_not_affect_another(channel):
    hang = channel.unary_unary("/test/Hang")
    remaining_call, *calls = [hang.future(b"") for _ in range(1501)]
    wait_for_hang_count(channel, 1501)
    for call in calls:
        call.cancel()
    wait_for_hang_count(channel, 1)
    assert remaining_call.running()


@pytest.mark.parametrize("killed", [False, True])
def test_a_stopped_or_killed_server_is_unavailable(bin_dir, killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([bin_dir / "rpc_server"], text=True, **pipes) as process,
        grpc.insecure_channel(process.stdout.readline().strip(), OPTIONS) as channel,
    ):
        call = channel.unary_unary("/test/Hang").future(b"")
        wait_for_hang_count(channel, 1)
        (process.kill if killed else process.stdin.close)()
        assert call.code() == grpc.StatusCode.UNAVAILABLE


def test_the_c_client_calls_a_grpcio_server(bin_dir):
    server = grpc.server(ThreadPoolExecutor(4), options=OPTIONS)
    hanging = set()

    def handle_hang(_, context):
        ended = threading.Event()
        if context.add_callback(ended.set):
            hanging.add(ended)
            ended.wait()
            hanging.remove(ended)
        return b""

    def handle_stop(request, context):
        server.stop(None)
        return handle_hang(request, context)

    unary = {
        "Echo": lambda request, _: request,
        "Fail": lambda request, context: context.abort(CODES[request[0]], request[1:].decode()),
        "Hang": handle_hang,
        "Hanging": lambda *_: b"%d" % len(hanging),
        "Deadline": lambda _, context: b"%d" % context.time_remaining(),
        "Stop": handle_stop,
    }
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(handler) for name, handler in unary.items()
    }
    handlers["Stream"] = grpc.stream_stream_rpc_method_handler(lambda requests, _: requests)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        subprocess.run([bin_dir / "rpc_client", f"localhost:{port}"], check=True)
    finally:
        server.stop(None).wait()
