"""Times typical cases of each native kernel family against TensorFlow, and prints a table.

usage: kernels.py RUN_KERNELS [PATTERN]
"""

import math
import re
import sys
import time

from native_kernels.engines import Case, NativeEngine, TensorFlowEngine, call_op
from native_kernels.workloads import WORKLOADS

SIZES = {"64 Ki": (2**16, 200), "1 Mi": (2**20, 20), "16 Mi": (2**24, 2)}
DISPATCH_SIZE = 2**8

Times = tuple[float, float]  # The minimum wall time and the mean CPU time, in nanoseconds.


def time_tensorflow(case: Case, run_count: int) -> Times:
    inputs = [TensorFlowEngine().make_eager_input(operand) for operand in case.inputs]
    call_op(case, inputs)
    wall, cpu_start = math.inf, time.process_time_ns()
    for _ in range(run_count):
        start = time.perf_counter_ns()
        call_op(case, inputs)
        wall = min(wall, time.perf_counter_ns() - start)
    return wall, (time.process_time_ns() - cpu_start) / run_count


def time_native(native: NativeEngine, case: Case, run_count: int) -> Times:
    case.run_count = run_count + 1
    result = native.run(case, fetch=False)
    if result.code != 0:
        raise RuntimeError(result.message)
    return result.wall_ns, result.cpu_ns


def main(program: str, pattern: str = "") -> None:
    native = NativeEngine(program)
    print("| Case |", *(f"{size}: µs | Faster | Less CPU |" for size in SIZES))
    print("|---" + "|--:" * 3 * len(SIZES) + "|")
    for name, make_case in WORKLOADS.items():
        if not re.search(pattern, name):
            continue
        # The overhead of Python and eager dispatch is subtracted from TensorFlow's times.
        dispatch = time_tensorflow(make_case(DISPATCH_SIZE), 100)
        columns = []
        for count, run_count in SIZES.values():
            case = make_case(count)
            baseline, measured = (
                time_tensorflow(case, run_count),
                time_native(native, case, run_count),
            )
            ratios = [(t - d) / o for t, d, o in zip(baseline, dispatch, measured, strict=True)]
            columns.append(f"{measured[0] / 1000:,.0f} | {ratios[0]:.1f} | {ratios[1]:.1f} |")
        print(f"| {name} |", *columns, flush=True)
    native.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
