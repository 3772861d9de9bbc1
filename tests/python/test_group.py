import concurrent.futures
import contextlib
import pickle
import signal
import sys
import threading
import tomllib
from pathlib import Path

import numpy as np
import pytest
import shoal
from polling import wait_until
from python_jobs import (
    ROOT,
    TIMEOUT_SECONDS,
    assert_fails,
    make_job_prefix,
    make_pytest_command,
    make_python_command,
    run_command,
)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_collectives(transport):
    tests = Path(__file__).parent / "members" / "collectives.py"
    output = run_command(
        [*make_job_prefix(3), *make_pytest_command(tests)], env={"SHOAL_TRANSPORT": transport}
    )
    assert output.count(" passed") == 3


@pytest.fixture
def pair():
    """A group of two members, both in this process."""
    with shoal.Driver(2) as driver, concurrent.futures.ThreadPoolExecutor() as pool:
        credentials = {"driver": driver.address, "secret": driver.secret}
        first, second = pool.map(lambda i: shoal.Group(task_index=i, **credentials), range(2))
        with first, second:
            yield first, second


def test_group_outside_a_job_has_size_one():
    with shoal.Group() as group:
        assert group.allreduce(np.ones(2), op="avg").members == (0,)
    group.close()
    assert (group.rank, group.size) == (0, 1)
    with assert_fails("FAILED_PRECONDITION", "the group is closed"):
        group.barrier()


@pytest.mark.parametrize(("method", "code_name"), [("abort", "UNAVAILABLE"), ("close", "ABORTED")])
def test_watch_reports_a_departure_outside_any_call(pair, method, code_name):
    first, second = pair
    assert first.watch(first.members) is first.watch(first.members, 0.001) is None
    with concurrent.futures.ThreadPoolExecutor() as pool:
        watch = pool.submit(first.watch, first.members, TIMEOUT_SECONDS)
        getattr(second, method)()
        with assert_fails(code_name, r"member 1 \(worker 1, pid"):
            watch.result()
    assert first.size == 2 and first.watch([0]) is None
    with assert_fails("INVALID_ARGUMENT", "cannot watch member 7"):
        first.watch([7])
    first.abort()
    with assert_fails("CANCELLED", "aborted"):
        first.watch([0], TIMEOUT_SECONDS)


def test_timeout_is_the_last_one_set(pair):
    pair[0].set_timeout(1.5)
    assert (pair[0].timeout, pair[1].timeout) == (1.5, 600)


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(shoal.Error(10, "the root was lost")))
    assert (error.code, str(error)) == (shoal.Code.ABORTED, "ABORTED: the root was lost")


def test_codes_match_the_c_header():
    header = (ROOT / "include" / "shoal" / "error.h").read_text()
    assert all(f"SHOAL_{code.name} = {code.value}," in header for code in shoal.Code)


def test_requires_python_matches_the_wheel_tag():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    minor_version = pyproject["tool"]["scikit-build"]["wheel"]["py-api"].removeprefix("cp3")
    assert pyproject["project"]["requires-python"] == f">=3.{minor_version}"


def test_a_wrong_secret_is_rejected():
    with shoal.Driver(1) as driver, assert_fails("UNAUTHENTICATED", "secret"):
        shoal.Group(driver=driver.address, secret="wrong secret", task_index=0)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "1s"])
def test_a_timeout_must_be_positive(seconds):
    with assert_fails("INVALID_ARGUMENT", "positive number of seconds"):
        shoal.Group(timeout=seconds)


@pytest.mark.parametrize(
    ("exception", "has_failed"),
    [
        (ValueError(), True),
        (KeyboardInterrupt(), True),
        (SystemExit(3), True),
        (SystemExit("message"), True),
        (SystemExit(), False),
        (SystemExit(0), False),
        (GeneratorExit(), False),
    ],
)
def test_exception_in_a_with_block_fails_the_job(exception, has_failed):
    with shoal.Driver(1) as driver:
        group = shoal.Group(driver=driver.address, secret=driver.secret, task_index=0)
        with pytest.raises(type(exception)), group:
            raise exception
        with pytest.raises(shoal.Error) if has_failed else contextlib.nullcontext():
            driver.wait()


@pytest.mark.parametrize(
    ("last_statement", "status"),
    [
        ("1 / 0", 1),
        ("sys.exit(3)", 3),
        ("raise SystemExit('message')", 1),
        ("sys.exit(0)", 0),
        ("with contextlib.suppress(SystemExit): (lambda: sys.exit(3))()", 0),
    ],
)
def test_exit_status_determines_failure(last_statement, status):
    program = f"import contextlib, shoal, sys; group = shoal.Group()\n{last_statement}"
    with shoal.Driver(1) as driver:
        env = {"SHOAL_DRIVER": driver.address, "SHOAL_SECRET": driver.secret, "RANK": "0"}
        run_command(make_python_command(program), status=status, env=env)
        with pytest.raises(shoal.Error, match="aborted") if status else contextlib.nullcontext():
            driver.wait()


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize(("last_statement", "has_failed"), [("1 / 0", True), ("pass", False)])
def test_exit_code_of_a_multiprocessing_child_determines_failure(
    start_method, last_statement, has_failed
):
    program = f"""
    import multiprocessing
    source = "import shoal, sys; sys.open_group = shoal.Group(); {last_statement}"
    multiprocessing.get_context({start_method!r}).Process(target=exec, args=(source, {{}})).start()
    """
    with shoal.Driver(1) as driver:
        env = {"SHOAL_DRIVER": driver.address, "SHOAL_SECRET": driver.secret, "RANK": "0"}
        run_command(make_python_command(program), env=env)
        with (
            pytest.raises(shoal.Error, match="aborted") if has_failed else contextlib.nullcontext()
        ):
            driver.wait()


def test_exception_in_a_driver_block_does_not_wait_for_members():
    with pytest.raises(ValueError), shoal.Driver(1) as driver:
        group = shoal.Group(driver=driver.address, secret=driver.secret, task_index=0)
        raise ValueError
    group.close()


def test_under_shoal_run_only_the_exit_status_determines_failure():
    program = """
    import contextlib, shoal
    with contextlib.suppress(StopIteration), shoal.Group() as group:
        group.sync()
        if group.rank == 1:
            raise StopIteration
        group.barrier()
        print("size", group.sync().size)  # Member 1 has finished, so min_size no longer applies.
    """
    assert "size 1" in run_command(
        [*make_job_prefix("2:2", "--restarts", "0"), *make_python_command(program)]
    )


def test_timeout_error_names_the_late_member(pair):
    pair[0].set_timeout(0.1)
    with assert_fails("DEADLINE_EXCEEDED", "member 1"):
        pair[0].barrier()


def test_error_names_the_member_that_left(pair):
    pair[1].close()
    with assert_fails("UNAVAILABLE", "member 1"):
        pair[0].barrier()


@pytest.mark.parametrize("method", ["close", "abort"])
def test_another_thread_cancels_a_call(pair, method):
    request = pair[0].start.barrier()
    threading.Timer(0.1, getattr(pair[0], method)).start()
    with pytest.raises(shoal.Error) as caught:
        request.wait()
    assert caught.value.code in (shoal.Code.CANCELLED, shoal.Code.FAILED_PRECONDITION)
    with assert_fails("UNAVAILABLE", "member 0"):
        pair[1].barrier()
        pair[1].barrier()


PAIR_PREAMBLE = """
    import shoal, threading
    driver = shoal.Driver(2)
    open_group = lambda i: shoal.Group(driver=driver.address, secret=driver.secret, task_index=i)
    groups = []
    def open_pair():
        threading.Thread(target=lambda: groups.append(open_group(1))).start()
        return open_group(0)
"""


@pytest.mark.parametrize(
    "blocking_call",
    [
        "open_group(0)",
        "open_pair().barrier()",
        "open_pair().receive(bytearray(1))",
        "open_pair().start.barrier().wait()",
        "group = open_pair(); driver.wait()",
        "shoal.Server({'ps': ['127.0.0.1:0']}).join()",
    ],
)
def test_sigint_interrupts_a_blocking_call(blocking_call):
    program = f"""{PAIR_PREAMBLE}
    import os, signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    {blocking_call}
    """
    output = run_command(make_python_command(program), status=-signal.SIGINT)
    assert output.endswith("KeyboardInterrupt\n")


def test_call_resumes_after_a_signal_handler_returns():
    program = f"""{PAIR_PREAMBLE}
    import signal
    def on_signal(*_):
        threading.Thread(target=lambda: groups[0].barrier()).start()
    group = open_pair()
    signal.signal(signal.SIGALRM, on_signal)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    print(group.barrier().size)
    """
    assert run_command(make_python_command(program)) == "2\n"


@pytest.fixture
def on_blocked():
    """A function that installs a signal handler, which runs once `caller` is blocked in a call."""

    def install_handler(caller, handler):
        def on_timer(_, frame):
            # Two consecutive signals at one instruction mean that the call is blocked.
            locations.append((frame.f_code, frame.f_lasti))
            if frame.f_code is caller.__code__ and locations[-1] == locations[-2]:
                handler()
            else:
                signal.setitimer(signal.ITIMER_REAL, 0.01)

        locations = [None]
        signal.signal(signal.SIGALRM, on_timer)
        signal.setitimer(signal.ITIMER_REAL, 0.01)

    previous_handler = signal.getsignal(signal.SIGALRM)
    yield install_handler
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous_handler)


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_of_a_signal_handler_follow_the_interrupted_call(pair, on_blocked, is_async):
    first, second = np.ones(1 << 20), np.full(1, 10)
    request = pair[0].start.allreduce(first) if is_async else None
    peer = threading.Thread(
        target=lambda: [pair[1].allreduce(data) for data in (np.ones(1 << 20), np.full(1, 10))]
    )

    def reduce_first():
        return request.wait() if is_async else pair[0].allreduce(first)

    def reduce_second():
        peer.start()
        assert not is_async or request.wait().size == 2
        pair[0].allreduce(second)

    on_blocked(reduce_first, reduce_second)
    assert reduce_first().size == 2
    peer.join()
    assert (first == 2).all() and second == 20


def test_a_second_signal_interrupts_the_call_of_a_handler(pair, on_blocked):
    def call_barrier():
        pair[0].barrier()

    def call_barrier_in_handler():
        on_blocked(call_barrier_in_handler, sys.exit)
        pair[0].barrier()

    on_blocked(call_barrier, call_barrier_in_handler)
    with pytest.raises(SystemExit):
        call_barrier()
    with assert_fails("CANCELLED", "interrupted"):
        call_barrier()


def test_close_completes_sends_and_collectives_and_cancels_receives():
    with shoal.Driver(2) as driver, concurrent.futures.ThreadPoolExecutor() as pool:
        credentials = {"driver": driver.address, "secret": driver.secret}
        first, second = pool.map(lambda i: shoal.Group(task_index=i, **credentials), range(2))
        first.start.receive(bytearray(1), 1)
        first.start.send(np.ones(1 << 20), 1)
        request = first.start.allreduce(np.ones(1))
        closed = pool.submit(first.close)
        wait_until(request.done, "close has started")
        with second:
            second.allreduce(total := np.ones(1))
            second.receive(message := np.zeros(1 << 20), 0)
        closed.result()
        assert total == 2 and message.all()
        driver.wait()


@pytest.mark.filterwarnings("ignore:a call that was not waited for")
def test_unmatched_sends_do_not_deadlock_close(pair):
    for group in pair:
        group.start.send(bytes(32 << 20), 1 - group.rank)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(shoal.Group.close, pair, timeout=TIMEOUT_SECONDS)) == [None, None]


def test_close_warns_of_an_undelivered_send(pair):
    pair[0].start.send(bytes(32 << 20), 1)
    pair[1].close()
    with pytest.warns(RuntimeWarning, match="send failed because .*member 1"):
        pair[0].close()


def test_exit_completes_a_send():
    program = """
    import shoal
    group = shoal.Group()
    if group.rank == 0:
        group.start.send(b"x" * (32 << 20), 1)
    else:
        print("received", group.receive(bytearray(32 << 20), 0).size_bytes >> 20)
    """
    assert "received 32" in run_command([*make_job_prefix(2), *make_python_command(program)])


def test_failed_exit_does_not_wait_for_a_send():
    program = """
    import shoal, signal, sys
    def main():
        group = shoal.Group()
        if group.rank == 0:
            group.start.send(bytes(32 << 20), 1)
            sys.exit(3)
        signal.pause()
    main()
    """
    run_command([*make_job_prefix(2), *make_python_command(program)], status=3)


@pytest.mark.parametrize(
    "last_statement",
    [
        "",
        "subgroup = group.subgroup(range(3)); subgroup.barrier()",
        "request = group.start.barrier(); request.wait()",
        "group.start.receive(bytearray(1))",
        "threading.Thread(target=group.receive, args=[bytearray(1)], daemon=True).start()",
    ],
)
def test_exit_is_clean_without_closing(last_statement):
    program = f"""
    import shoal, threading
    group = shoal.Group()
    group.allreduce(bytearray(1 << 20))
    {last_statement}
    """
    output = run_command([*make_job_prefix(3), *make_python_command(program)])
    assert "Error" not in output and "Exception" not in output


def test_forked_child_cannot_use_or_affect_the_group():
    program = """
    import os, shoal, sys
    group = shoal.Group()
    request = group.start.barrier()
    if os.fork() == 0:
        try:
            group.barrier()
        except shoal.Error as error:
            print(error)
        group.close()
        sys.exit()
    assert os.wait()[1] == 0
    request.wait()
    print("size", group.barrier().size)
    """
    output = run_command([*make_job_prefix(2), *make_python_command(program)])
    assert output.count("a forked child cannot use its parent's group") == 2
    assert output.count("size 2") == 2


def test_an_elastic_job_loses_a_member_and_gains_one():
    program = """
    import array, os, shoal
    with shoal.Group() as group:
        step = array.array("q", [0])
        while True:
            joined = group.sync(step).joined
            if joined:
                break
            if group.member == 1 and step[0] == 3:
                os.kill(os.getpid(), 9)
            try:
                group.broadcast(bytearray(1), root=1)
            except shoal.Error as error:
                print(error.code, error.outcome.lost, error.outcome.members, group.size)
            step[0] += 1
        print("joined", joined, group.members, step[0])
    """
    output = run_command([*make_job_prefix("3:3"), *make_python_command(program)])
    assert output.count("ABORTED (1,) (0, 2) 2") == 2
    assert output.count("joined (3,) (0, 2, 3) 4") == 3


def test_the_numpy_example():
    output = run_command(
        [*make_job_prefix("2:3"), sys.executable, ROOT / "examples" / "linear_regression.py"]
    )
    assert "weights: [ 2. -3.  1.]" in output
