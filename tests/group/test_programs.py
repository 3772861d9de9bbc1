"""`shoal bench` and the example."""

import json
import math
import os
import re
import signal
import subprocess

import pytest

TIMED_COLLECTIVES = [
    "allreduce",
    "broadcast",
    "reduce",
    "allgather",
    "reduce-scatter",
    "gather",
    "scatter",
]
TIMED_COLLECTIVES += ["all-to-all", "send", "barrier"]
SHORT_RUN_OPTIONS = ["--batch-time=1ms", "-b", "1K", "-e", "100K", "-f", "64"]


def run_command(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)


def test_bench_prints_a_row_for_each_size(bin_dir):
    result = run_command(
        bin_dir / "shoal", "run", "-n", 3, "--", bin_dir / "shoal", "bench", *SHORT_RUN_OPTIONS
    )
    assert result.returncode == 0, result.stderr
    assert "allreduce over 3 members: float32, sum" in result.stdout
    rows = re.findall(r"(\d+) +(\d+) +[\d.]+ +[\d.]+ +[\d.]+ +(\d+)$", result.stdout, re.MULTILINE)
    assert rows == [("1024", "256", "0"), ("65536", "16384", "0")]


def test_bench_checks_every_collective_and_prints_json(bin_dir):
    bench = [
        bin_dir / "shoal",
        "bench",
        *TIMED_COLLECTIVES,
        *SHORT_RUN_OPTIONS,
        "--type=bfloat16",
        "--op=avg",
        "--json",
    ]
    result = run_command(bin_dir / "shoal", "run", "-n", 4, "--", *bench)
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout[result.stdout.index("{") :])
    assert document["members"] == 4
    assert [row["collective"] for row in document["results"]] == sorted(
        TIMED_COLLECTIVES * 2, key=TIMED_COLLECTIVES.index
    )[:-1]
    assert all(row["wrong"] == 0 and row["time_us"] > 0 for row in document["results"])
    first = document["results"][0]
    assert first["algbw_gb_per_s"] == pytest.approx(1024 / first["time_us"] / 1e3, rel=1e-4)
    assert first["busbw_gb_per_s"] == pytest.approx(1.5 * first["algbw_gb_per_s"], rel=1e-4)


@pytest.mark.parametrize(
    "arguments, expected_error",
    [
        (["allreduse"], "allreduse"),
        (["sync"], "cannot be timed"),
        (["--type", "string"], "string"),
        (["--op", "xor"], "type float32 does not support op xor"),
        (["--factor", "1"], "--factor"),
        (["-b", "1G", "-e", "1M"], "--min-bytes"),
    ],
)
def test_bench_rejects_invalid_arguments(bin_dir, arguments, expected_error):
    result = run_command(bin_dir / "shoal", "bench", *arguments)
    assert result.returncode == 2 and expected_error in result.stderr


DATASET = "+1 1:0.5 3:-2\n-1 2:1.5\n+1 1:1 2:-0.25 3:4\n-1 3:1\n-1\n"


@pytest.fixture
def train(bin_dir, tmp_path):
    """Trains on a file with the given content. Returns the weights, or stderr on failure."""

    def train_on(content, *launcher, steps=50):
        data, model = tmp_path / "data.txt", tmp_path / "model.txt"
        data.write_bytes(content if isinstance(content, bytes) else content.encode())
        example = [bin_dir / "logistic_regression", "--steps", steps, "--model", model, data]
        result = run_command(*launcher, *example)
        return result.stderr if result.returncode else list(map(float, model.read_text().split()))

    return train_on


def test_example_matches_reference_gradient_descent(train):
    rows = [(1, [0, 0.5, 0, -2]), (-1, [0, 0, 1.5, 0]), (1, [0, 1, -0.25, 4]), (-1, [0, 0, 0, 1])]
    rows = [(label, [*x, 1]) for label, x in [*rows, (-1, [0] * 4)]]
    learning_rate = 4 / sum(value**2 for _, x in rows for value in x)
    weights = [0.0] * 5
    for _ in range(50):
        scores = [sum(w * value for w, value in zip(weights, x, strict=True)) for _, x in rows]
        for (label, x), score in zip(rows, scores, strict=True):
            gain = learning_rate * label / (1 + math.exp(label * score))
            weights = [w + gain * value for w, value in zip(weights, x, strict=True)]
    assert train(DATASET) == pytest.approx(weights, abs=1e-12)


def test_example_result_is_unchanged_with_more_members_than_rows(train, bin_dir):
    assert train(DATASET, bin_dir / "shoal", "run", "-n", 7, "--") == pytest.approx(train(DATASET))


@pytest.mark.parametrize(
    "content",
    [
        DATASET.replace("\n", "\r\n"),
        DATASET.replace("\n", "\r"),
        "\ufeff" + DATASET.rstrip(),
        "# title\n\n" + DATASET.replace("\n", " # note\n\n"),
        DATASET.replace(" ", " \t "),
        DATASET.replace("+1 ", "2.0 qid:3 ").replace("\n-1", "\n1"),
        DATASET.replace("\n-1", "\n0").replace("1:0.5 3:-2", "3:-2E0 1:.5"),
    ],
)
def test_example_accepts_input_format_variants(train, content):
    assert train(content) == pytest.approx(train(DATASET), abs=1e-12)


@pytest.mark.parametrize(
    "content, expected_error",
    [
        ("", "no rows"),
        (DATASET + "3 1:1\n", ':6: "3" is a third label'),
        ("1 1:0,5\n", ':1: "1:0,5" is not INDEX:VALUE'),
        ("1 1:nan\n", "finite"),
        ("1 -1:1\n", "INDEX:VALUE"),
        ("1 99999999999:1\n", "limit"),
        ("1,0.5,2\n", "not a label"),
        (DATASET.encode("utf-16"), "UTF-8"),
    ],
)
def test_example_reports_parse_errors(train, content, expected_error):
    assert expected_error in train(content)


def test_example_result_is_unchanged_after_losing_rank_0(bin_dir, tmp_path):
    example = [bin_dir / "logistic_regression", "--steps=150", "--model"]
    command = [bin_dir / "shoal", "run", "-n", "3:3", "--", *example, tmp_path / "group"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        pid = next(int(line.split()[-1]) for line in job.stdout if "member 0 is pid" in line)
        next(line for line in job.stdout if "step 0: loss" in line)
        os.kill(pid, signal.SIGKILL)
        remaining_output = job.stdout.read()
    assert job.returncode == 0
    assert "lost member 0" in remaining_output and "member 3 has joined" in remaining_output
    assert run_command(*example, tmp_path / "standalone").returncode == 0
    group, standalone = (
        [*map(float, (tmp_path / n).read_text().split())] for n in ("group", "standalone")
    )
    assert group == pytest.approx(standalone, abs=1e-9) and max(standalone) > 0.25
