"""Compares training under kills: Shoal with a spare, torchrun with checkpoints, and torchft."""

import argparse
import math
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from runs import WORKER_COUNT, Run, ShoalRun, TorchftRun, TorchrunRun

SYSTEMS = ["shoal", "torchrun", "torchft"]


@dataclass
class Rates:
    """Useful steps per minute."""

    undisturbed: float
    with_kills: float


def get_progress(run: Run) -> tuple[float, float]:
    """Waits for a step, and returns its number and end time, so that no step is counted in part."""
    steps = run.get_events("step")
    seen_count, last_step = len(steps), steps[-1]["step"]

    def find_new_steps() -> list[tuple[float, float]]:
        events = run.get_events("step")[seen_count:]
        return [(event["step"], event["time"]) for event in events if event["step"] != last_step]

    run.wait_until(lambda: bool(find_new_steps()), "a step")
    return find_new_steps()[0]


def compute_rate(start: tuple[float, float], end: tuple[float, float]) -> float:
    return 60 * (end[0] - start[0]) / (end[1] - start[1])


def measure_undisturbed(run: Run, seconds: float) -> float:
    start = get_progress(run)
    time.sleep(seconds)
    return compute_rate(start, get_progress(run))


def measure_with_kills(run: Run, options: argparse.Namespace) -> tuple[float, list[float]]:
    """Returns the rate over whole periods, each of which begins with a kill, and the kills' times.

    Step numbers go back after a restart from a checkpoint, so repeated steps count once.
    """
    start = get_progress(run)
    kill_times = []
    for kill_index in range(options.kills):
        kill_times.append(time.time())
        run.kill_worker(kill_index % WORKER_COUNT)
        time.sleep(options.period)
    return compute_rate(start, get_progress(run)), kill_times


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_heading(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n|{'---|' * len(cells)}")


def print_recoveries(run: ShoalRun, kill_times: list[float], step_seconds: float) -> None:
    """The transfer lasts from the spare's admission until its Elastic constructor returns."""
    print_heading(
        *("Kill", "To full size, s", "Transfer, s", "The rest, in steps (target: 2)"),
        "CPU to start the spare, s",
    )
    for number, kill_time in enumerate(kill_times, 1):
        admission = next(
            event
            for event in run.get_job_events("member_joined")
            if event["time_ms"] / 1000 >= kill_time and event["size"] == WORKER_COUNT
        )
        admission_time = admission["time_ms"] / 1000
        arrival = next(
            event for event in run.get_events("has_state") if event["pid"] == admission["pid"]
        )
        end_time = arrival["time"]
        print_row(
            number,
            f"{end_time - kill_time:.2f}",
            f"{end_time - admission_time:.2f}",
            f"{(admission_time - kill_time) / step_seconds:.2f}",
            f"{arrival['cpu_seconds']:.1f}",
        )


def measure_shoal(directory: Path, options: argparse.Namespace) -> Rates:
    """Measures the undisturbed rate before and after the kills, which cancels a steady drift."""
    with ShoalRun(directory / "shoal", options.shoal) as run:
        before = measure_undisturbed(run, options.undisturbed / 2)
        with_kills, kill_times = measure_with_kills(run, options)
        run.wait_until(lambda: run.count_ready_spares() > 0, "a ready spare")
        undisturbed = statistics.mean([before, measure_undisturbed(run, options.undisturbed / 2)])
        print_recoveries(run, kill_times, 60 / undisturbed)
    return Rates(undisturbed, with_kills)


def measure_torchrun(directory: Path, options: argparse.Namespace) -> Rates:
    """The undisturbed run saves no checkpoints. The other uses Young's optimal interval."""
    with TorchrunRun(directory / "ddp") as run:
        undisturbed = measure_undisturbed(run, options.undisturbed)
        save_seconds = run.get_events("save")[0]["seconds"]
    interval_seconds = math.sqrt(2 * save_seconds * options.period)
    interval_steps = max(1, round(interval_seconds * undisturbed / 60))
    print(
        f"\ntorchrun: a save takes {save_seconds:.2f} s, so it saves every {interval_steps} steps"
    )
    with TorchrunRun(directory / "torchrun", interval_steps) as run:
        # The first kill then loses half an interval, which is the mean.
        run.wait_until(lambda: len(run.get_events("save")) > 1, "a periodic save")
        time.sleep(interval_seconds / 2)
        return Rates(undisturbed, measure_with_kills(run, options)[0])


def measure_torchft(directory: Path, options: argparse.Namespace) -> Rates:
    with TorchftRun(directory / "torchft", options.torchft_python) as run:
        undisturbed = measure_undisturbed(run, options.undisturbed / 2)
        return Rates(undisturbed, measure_with_kills(run, options)[0])


def print_rates(rates: dict[str, Rates], period: float) -> None:
    print_heading(
        *("Useful steps per minute", "Undisturbed", f"A kill every {period:g} s", "Retained"),
        *("Shoal's ratio, undisturbed", "With kills"),
    )
    shoal = rates.get("shoal")
    for name, rate in rates.items():
        has_ratios = shoal is not None and rate is not shoal and rate.with_kills > 0
        print_row(
            name,
            f"{rate.undisturbed:.1f}",
            f"{rate.with_kills:.1f}",
            f"{rate.with_kills / rate.undisturbed:.0%}",
            f"{shoal.undisturbed / rate.undisturbed:.2f}x" if has_ratios else "",
            f"{shoal.with_kills / rate.with_kills:.2f}x" if has_ratios else "",
        )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shoal", type=Path, help="the shoal command")
    parser.add_argument("--torchft-python", type=Path, help="a Python that has torchft")
    parser.add_argument("--only", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--kills", type=int, default=2, help="kills in each run")
    parser.add_argument("--period", type=float, default=30, help="seconds between kills")
    parser.add_argument("--undisturbed", type=float, default=30, help="seconds without kills")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    measurements = {"shoal": measure_shoal, "torchrun": measure_torchrun}
    if options.torchft_python is not None:
        measurements["torchft"] = measure_torchft
    with tempfile.TemporaryDirectory() as directory:
        rates = {
            name: measure(Path(directory), options)
            for name, measure in measurements.items()
            if name in options.only
        }
    print_rates(rates, options.period)


if __name__ == "__main__":
    main()
