"""Times a step of Trainer and of Lightning, elastic and with the framework's DDP on Gloo."""

import argparse
import itertools
import re
import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).with_name("train.py")
FRAMEWORKS = ["trainer", "lightning"]
# The width of the model, and the number of steps to time.
MODELS = {"small": (64, 120), "large": (384, 20)}


def time_step(options: argparse.Namespace, framework: str, mode: str, model: str) -> float:
    """Returns the median duration of a step in milliseconds."""
    size = f"{options.size}:{options.size}" if mode == "elastic" else str(options.size)
    program = [sys.executable, PROGRAM, framework, mode, *map(str, MODELS[model])]
    command = [options.shoal, "run", "-n", size, "--restarts", "0", "--", *program]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    match = re.search(r"step_ms (\S+)", process.stdout)
    if process.returncode or match is None:
        sys.exit(process.stderr)
    return float(match[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shoal", default="shoal", help="the path of the command")
    parser.add_argument("--size", type=int, default=2, help="the number of workers")
    options = parser.parse_args()
    print("| Framework | Model | DDP on Gloo | Elastic | Ratio |\n|---|---|---|---|---|")
    for framework, model in itertools.product(FRAMEWORKS, MODELS):
        ddp_ms, elastic_ms = (time_step(options, framework, m, model) for m in ("ddp", "elastic"))
        cells = f"{ddp_ms:.1f} ms | {elastic_ms:.1f} ms | {ddp_ms / elastic_ms:.2f}x"
        print(f"| {framework} | {model} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
