"""Jobs that an interactive shell runs on a terminal: input, job control and prompts."""

import contextlib
import os
import pty
import re
import sys
import termios
from collections.abc import Iterator

import pytest
from launch.jobs import User
from polling import wait_until

CTRL_C, CTRL_D, CTRL_Z = "\x03", "\x04", "\x1a"

# Prints each line of its input in upper case.
ECHO_PROGRAM = """
while True:
    try:
        print(input("text? ").upper())
    except EOFError:
        break
"""


class Terminal:
    """An interactive bash on a pseudoterminal."""

    def __init__(self, shoal: User) -> None:
        self.home = shoal.home
        self.master_fd, slave_fd = pty.openpty()
        env = {"PS1": "ready$ ", "NO_COLOR": "1", "PYTHON": sys.executable, "HISTFILE": ""}
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave_fd)
        # A session leader acquires the first terminal that it opens as its controlling terminal.
        script = f"exec bash --norc -i <> {os.ttyname(slave_fd)}"
        shoal.spawn("sh", "-c", script, env=env, **streams)
        os.close(slave_fd)
        os.set_blocking(self.master_fd, False)
        self._output = ""
        self.expect(r"ready\$ ")

    def send(self, text: str) -> None:
        os.write(self.master_fd, text.encode())

    def expect(self, pattern: str) -> str:
        """Waits for `pattern`, and consumes and returns the output up to its end."""

        def search_output() -> re.Match[str] | None:
            with contextlib.suppress(BlockingIOError):
                self._output += os.read(self.master_fd, 65536).decode(errors="replace")
            return re.search(pattern, self._output)

        end = wait_until(search_output, pattern).end()
        consumed, self._output = self._output[:end], self._output[end:]
        return consumed

    def run_python(self, source: str, options: str = "", suffix: str = "") -> None:
        (self.home / "task.py").write_text(source)
        self.send(f"shoal run {options} $PYTHON task.py {suffix}\n")

    def assert_exit(self, status: int) -> None:
        """Waits for the foreground command to exit, and asserts that its status is `status`."""
        self.expect(r"ready\$ ")
        self.send("echo status=$?\n")
        assert self.expect(r"status=\d+\r").endswith(f"={status}\r")


@pytest.fixture
def terminal(shoal: User) -> Iterator[Terminal]:
    opened = Terminal(shoal)
    yield opened
    os.close(opened.master_fd)


@pytest.mark.parametrize("rank", [0, 1])
def test_pdb_reads_the_terminal_on_any_rank(terminal: Terminal, rank: int) -> None:
    terminal.run_python(f"import os\nif os.environ['RANK'] == '{rank}': breakpoint()", "-n 2")
    terminal.expect(rf"\[worker {rank}\] \(Pdb\) ")
    terminal.send("p 1234 * 5678\ncontinue\n")
    terminal.expect(rf"\[worker {rank}\] .*7006652")
    terminal.assert_exit(0)


def test_ctrl_d_ends_one_read(terminal: Terminal) -> None:
    terminal.run_python(ECHO_PROGRAM + "print(input('again? ').upper())")
    terminal.expect(r"text\? ")
    terminal.send(CTRL_D)
    terminal.expect(r"again\? ")
    terminal.send("last\n")
    terminal.expect("LAST")
    terminal.assert_exit(0)


def test_ctrl_c_stops_a_job_that_waits_for_input(terminal: Terminal) -> None:
    terminal.run_python(ECHO_PROGRAM)
    terminal.expect(r"text\? ")
    terminal.send(CTRL_C)
    terminal.expect("KeyboardInterrupt")
    terminal.assert_exit(130)


@pytest.mark.parametrize("starts_in_background", [False, True])
def test_background_job_keeps_running_and_leaves_input_to_the_shell(
    shoal: User, terminal: Terminal, starts_in_background: bool
) -> None:
    terminal.run_python(ECHO_PROGRAM, suffix="&" if starts_in_background else "")
    terminal.expect(r"text\? ")
    if not starts_in_background:
        terminal.send(CTRL_Z)
        terminal.expect("Stopped")
        terminal.send("bg\n")
    # The second line waits in the terminal for as long as the first one runs.
    terminal.send("echo $((6 * 7)); until [ -e end ]; do sleep 0.01; done\njobs\n")
    terminal.expect("42\r")
    assert shoal.get_status()["state"] == "running"
    (shoal.home / "end").touch()
    terminal.expect("Running")
    terminal.send("fg\n")
    terminal.expect("task.py\r")
    terminal.send("typed\n")
    terminal.expect("TYPED")


def test_input_that_no_task_reads_is_left_for_the_shell(shoal: User, terminal: Terminal) -> None:
    script = "echo u''p; until [ -e end ]; do sleep 0.01; done; printf '\\rb''ar'; sleep 1000"
    terminal.send(f'shoal run sh -c "{script}"\n')
    terminal.expect("up\r")
    terminal.send("echo $((6 * 7))\n")
    (shoal.home / "end").touch()
    terminal.expect("bar")
    shoal("stop", "sh")
    terminal.expect("42\r")


@pytest.mark.parametrize("text", ["Loading... ", "1 2 3 ", "half a li"])
def test_unfinished_line_that_is_no_prompt_leaves_input_for_the_shell(
    shoal: User, terminal: Terminal, text: str
) -> None:
    # The line is displayed only after a delay, in which the relay polls the terminal.
    (shoal.home / "task").write_text(f"printf '{text}'; sleep 1000")
    terminal.send("shoal run sh task\necho $((6 * 7))\n")
    terminal.expect(re.escape(f"[worker 0] {text}"))
    shoal("stop", "sh")
    terminal.expect("42\r")


def test_task_that_polls_after_a_prompt_gets_input(terminal: Terminal) -> None:
    source = "import select; print(end='text? '); select.select([0], [], []); print(input() * 2)"
    terminal.run_python(source)
    terminal.expect(r"text\? ")
    terminal.send("ab\n")
    terminal.expect("abab")


def test_password_is_not_echoed(terminal: Terminal) -> None:
    def is_echoing() -> bool:
        return bool(termios.tcgetattr(terminal.master_fd)[3] & termios.ECHO)

    terminal.run_python("import getpass; print(getpass.getpass().upper()); input()")
    terminal.expect("Password: ")
    wait_until(lambda: not is_echoing(), "echo to be turned off")
    terminal.send("secret\n")
    assert "secret" not in terminal.expect("SECRET")
    wait_until(is_echoing, "echo to be turned on")


def test_progress_bar_is_redrawn_below_other_output(shoal: User, terminal: Terminal) -> None:
    (shoal.home / "task").write_text(
        "printf '\\r60%%' >&2; until [ -e end ]; do sleep 0.01; done; echo line; sleep 1000"
    )
    terminal.send("shoal run sh task\n")
    terminal.expect(r"\r\[worker 0\] 60%")
    (shoal.home / "end").touch()
    terminal.expect(r"^\r\033\[K\[worker 0\] line\r\n.*\r\[worker 0\] 60%")
