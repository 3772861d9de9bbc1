"""Times several implementations in the same processes, and prints Markdown tables."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

KIB = 2**10
MIB = 2**20
ROUND_COUNT = 5
BATCH_SECONDS = 0.01

type Loop = Callable[[int], object]  # Makes the given number of calls.
type ReduceMax = Callable[[float], float]  # Returns the maximum of the members' values.


def make_loop(call: Callable[[], object]) -> Loop:
    def loop(count: int) -> None:
        for _ in range(count):
            call()

    return loop


def time_interleaved(
    loops: Mapping[str, Loop], reduce_max: ReduceMax, batch_seconds: float = BATCH_SECONDS
) -> dict[str, float]:
    """Returns microseconds per call on the slowest member. Interleaving cancels machine drift."""

    def time_batch(name: str, count: int) -> float:
        reduce_max(0)  # A barrier.
        start = time.perf_counter()
        loops[name](count)
        return reduce_max(time.perf_counter() - start) / count

    counts = dict.fromkeys(loops, 1)
    for name in loops:
        time_batch(name, 1)
        while (seconds := time_batch(name, counts[name])) * counts[name] < batch_seconds / 4:
            counts[name] *= 4
        counts[name] = math.ceil(batch_seconds / seconds)
    rounds = [{name: time_batch(name, counts[name]) for name in loops} for _ in range(ROUND_COUNT)]
    return {name: statistics.median(times[name] for times in rounds) * 1e6 for name in loops}


def format_size(size_bytes: int) -> str:
    unit, name = max(
        pair for pair in [(1, "B"), (KIB, "KiB"), (MIB, "MiB")] if pair[0] <= size_bytes
    )
    return f"{size_bytes / unit:.4g} {name}"


def format_time(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.3g}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2f}x"


def print_row(*columns: object) -> None:
    print("|", " | ".join(map(str, columns)), "|", flush=True)


def print_heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_mean(name: str, ratios: Iterable[float]) -> None:
    ratios = list(ratios)
    mean, worst = statistics.geometric_mean(ratios), min(ratios)
    print(f"\n{name}: {format_ratio(mean)} in the geometric mean, {format_ratio(worst)} at worst")
