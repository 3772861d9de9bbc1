"""The event log, status and report of real jobs. Chromium renders the report."""

import json
import os
import signal
import struct
import subprocess
import zlib
from collections.abc import Callable, Iterator
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

import pytest
from launch.jobs import User
from polling import wait_until

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><!-- <b>&amp;</b> é"


class Page(HTMLParser):
    """The elements of a rendered page, each with its tag, classes and text content."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.elements: list[dict[str, Any]] = []
        self._open: list[dict[str, Any]] = []
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        element = {
            "tag": tag,
            "classes": set((dict(attrs).get("class") or "").split()),
            "text": "",
        }
        self.elements.append(element)
        if tag not in ("meta", "link"):
            self._open.append(element)

    def handle_endtag(self, tag: str) -> None:
        self._open.pop()

    def handle_data(self, data: str) -> None:
        for element in self._open:
            element["text"] += data

    def get_texts(self, tag: str | None = None, classes: str = "") -> list[str]:
        return [
            element["text"]
            for element in self.elements
            if tag in (None, element["tag"]) and set(classes.split()) <= element["classes"]
        ]


def run_chromium(directory: Path, *options: str) -> str:
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",  # The sandbox is unavailable when running as root.
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={directory.parent / 'chromium'}",
        *options,
        (directory / "report.html").as_uri(),
    ]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout


def render_report(directory: Path) -> Page:
    return Page(run_chromium(directory, "--dump-dom"))


def get_corner_brightness(directory: Path, color_scheme: str) -> int:
    """Returns the red channel of a screenshot's first pixel, which no PNG filter alters."""
    image = directory.parent / "page.png"
    run_chromium(
        directory,
        f"--screenshot={image}",
        f"--blink-settings=preferredColorScheme={['dark', 'light'].index(color_scheme)}",
    )
    png = image.read_bytes()
    start = png.index(b"IDAT")
    (length,) = struct.unpack(">I", png[start - 4 : start])
    return zlib.decompressobj().decompress(png[start + 4 : start + 4 + length])[1]


def read_events(directory: Path) -> list[dict[str, Any]]:
    lines = (directory / "events.jsonl").read_text().split("\n")
    return [json.loads(line) for line in lines[:-1]]


def wait_for_status(directory: Path, condition: Callable[[Any], object]) -> Any:
    def read_matching_status() -> Any:
        path = directory / "status.json"
        status = path.exists() and json.loads(path.read_text())
        return status and condition(status) and status

    return wait_until(read_matching_status, "a matching status")


@pytest.fixture
def shoal(bin_dir: Path, tmp_path: Path) -> Iterator[User]:
    user = User(bin_dir, tmp_path)
    yield user
    user.close()


def test_slow_killed_and_evicted_members_are_reported(shoal: User) -> None:
    directory = shoal.home / "job"
    job = shoal.start(
        "run", "-n2:4", "--dir=job", "--heartbeat-timeout=3s", "driver_training_worker", "end"
    )
    status = wait_for_status(directory, lambda status: status["waiting_for"] == ["worker 1"])
    assert status["calls_per_s"] > 0
    report = directory / "report.html"
    wait_until(lambda: '"waiting_for":["worker 1"]' in report.read_text(), "a current report")

    os.kill(status["tasks"][2]["pid"], signal.SIGKILL)
    os.kill(status["tasks"][3]["pid"], signal.SIGSTOP)
    job.wait_for_output("has joined", 2)

    def is_clearly_slowest(status):
        """Waits until worker 1's own wait for the frozen member no longer affects the result."""
        tasks = status["tasks"]
        if not all(task["attempt"] == 1 and "rank" in task for task in tasks[2:]):
            return False
        return tasks[0]["waiting_share"] - tasks[1]["waiting_share"] > 0.4

    assert wait_for_status(directory, is_clearly_slowest)["slowest"] == ["worker 1"]
    (shoal.home / "end").touch()
    job.assert_exit(0)

    events = read_events(directory)
    assert {event["version"] for event in events} == {1}
    assert [events[0]["event"], events[-1]["event"]] == ["job_started", "job_ended"]
    assert [event["event"] for event in events if event.get("index") == 3] == [
        *("task_started", "member_joined", "member_evicted", "task_ended", "restarting"),
        *("task_started", "member_joined", "member_gone", "task_ended"),
    ]

    page = render_report(directory)
    assert page.get_texts(classes="state") == ["succeeded"]
    assert [lane[:8] for lane in page.get_texts(classes="lane")] == [
        f"worker {i}" for i in range(4)
    ]
    assert [lane[:8] for lane in page.get_texts(classes="lane slow")] == ["worker 1"]
    assert "Others waited forworker 1" in page.get_texts(classes="metric")
    # The legend has one marker of each kind.
    marks = [
        len(page.get_texts(classes=f"mark {kind}")) - 1 for kind in ("failed", "evicted", "joined")
    ]
    assert marks == [1, 1, 2]
    assert len(page.get_texts("polyline")) == 2
    assert "worker 2 (attempt 0" in page.get_texts("section", "failure")[0]


def test_report_escapes_markup_and_follows_color_scheme(shoal: User) -> None:
    directory = shoal.home / "job"
    script = r'printf "1%%\r2%%\r\033[1;31m%s\033[0m\377" "$0" >&2; exit 3'
    shoal("run", "-n1", "--dir=job", "--name=<i>n", "--", "sh", "-c", script, MARKUP, status=3)

    page = render_report(directory)
    assert [text.strip() for text in page.get_texts("pre")] == [MARKUP + "?"]
    assert page.get_texts("h1") == ["<i>n"]
    assert page.get_texts("title") == ["<i>n: failed"]
    assert not {"img", "b", "i"} & {element["tag"] for element in page.elements}
    assert get_corner_brightness(directory, "dark") < 64
    assert get_corner_brightness(directory, "light") > 192


def test_dense_timeline_lists_the_failed_task_first(shoal: User) -> None:
    shoal.start_script("-n200 --dir=job", "[ $RANK != 150 ]").assert_exit(1)
    page = render_report(shoal.home / "job")
    assert page.get_texts(classes="lane") == [
        f"worker {i}" for i in [150, *range(150), *range(151, 200)]
    ]
    assert len(page.get_texts("section", "dense")) == 1


def test_files_are_readable_after_the_driver_is_killed(shoal: User) -> None:
    directory = shoal.home / "job"
    job = shoal.start_script("-n1:2 --restarts=1000 --dir=job", "exit $SHOAL_TASK_INDEX")
    job.wait_for_output("is restarting", 3)
    wait_for_status(directory, lambda status: status["tasks"])
    job.send_signal(signal.SIGKILL)
    job.assert_exit(-signal.SIGKILL)
    assert "restarting" in {event["event"] for event in read_events(directory)}
    assert shoal.get_status(str(directory))["tasks"]
