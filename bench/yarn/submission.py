"""Breaks down the time from submission to the first collective: submission.py BIN_DIRECTORY

Each step writes a file, whose modification time gives the step's end to a few milliseconds.
"""

import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

TASK_COUNT = 4
ROUND_COUNT = 5
CLUSTER = Path(os.environ["SHOAL_MINICLUSTER"])


def get_mtime(path: Path) -> float:
    return path.stat().st_mtime


def measure_steps(binaries: Path, directory: Path) -> dict[tuple[str, str], float]:
    """Returns the duration of each step in seconds, keyed by (component, step)."""
    command = [binaries / "shoal", "run", "--on", "yarn", "-n", str(TASK_COUNT), "--dir", directory]
    command += ["--file", binaries / "launch_shoal", "--", "./launch_shoal"]
    start = time.time()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        assert job.stdout is not None
        first_line = job.stdout.readline()
        submitted = time.time()
        application = first_line.split()[-1]
        assert application.startswith("application_"), first_line
        runtime = next(directory.glob("upload-*/runtime"))
        client = get_mtime(runtime / "job-config")
        staged = max(map(get_mtime, (CLUSTER / "staging" / application).iterdir()))
        upload = staged - get_mtime(runtime / "conf")
        output = job.stdout.read()
    assert job.returncode == 0, output
    assert re.findall(r"sum (\d+)", output) == [str(TASK_COUNT)] * TASK_COUNT, output
    done = max(map(float, re.findall(r"done (\S+)", output))) + time.time() - time.monotonic()

    # YARN writes to prelaunch.out just before it runs a container's command.
    containers = sorted(
        CLUSTER.glob(f"target/test/data/*/*/*logDir*/{application}/*"), key=lambda c: c.name
    )
    master, *agents = (get_mtime(container / "prelaunch.out") for container in containers)
    driver = get_mtime(containers[0] / "job.json")
    return {
        ("Shoal", "The command, until it starts a JVM"): client - start,
        ("Shoal", "Packing and uploading"): upload,
        ("Shoal", "The driver, until it starts a JVM"): driver - master,
        ("Shoal", "From the last container's start to the collective"): done - max(agents),
        ("YARN", "A JVM and Hadoop's client, until submitted"): submitted - client - upload,
        ("YARN", "Starting the ApplicationMaster's container"): master - submitted,
        ("YARN", "A JVM and Hadoop's client, then starting the containers"): max(agents) - driver,
    }


def main() -> None:
    os.environ["XDG_STATE_HOME"] = str(CLUSTER / "state")
    binaries = Path(sys.argv[1]).resolve()
    _warm_up, *rounds = (
        measure_steps(binaries, CLUSTER / f"job-{i}") for i in range(ROUND_COUNT + 1)
    )
    print(f"| Component | Step | Median of {ROUND_COUNT}, ms |\n|---|---|---|")
    for component in "Shoal", "YARN":
        steps = [step for step in rounds[0] if step[0] == component]
        for step in steps:
            median = statistics.median(r[step] for r in rounds)
            print(f"| {component} | {step[1]} | {median * 1e3:.0f} |")
        total = statistics.median(sum(r[step] for step in steps) for r in rounds)
        print(f"| **{component}** | **Total** | **{total * 1e3:.0f}** |")


if __name__ == "__main__":
    main()
