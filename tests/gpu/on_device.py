"""Run the tests on a real GPU, in one process for each core, and stop at a deadline.

Most of the time goes to compiling kernels. CuPy keeps them on disk, so a second run gets further.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
DEVICE_ONLY = "tests/gpu/test_cuda.py"


def jobs(devices, shards):
    chosen = [f"--device={device}" for device in devices]
    yield "streams-and-graphs", [*PYTEST, DEVICE_ONLY]
    yield "huge", [*PYTEST, "-m", "huge", "--huge", chosen[0]]
    for tool in ("memcheck", "racecheck"):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        yield tool, [*sanitizer, *PYTEST, f"{DEVICE_ONLY}::test_each_regime_on_the_device"]
    for shard in range(shards):
        yield f"shared-{shard}", [*PYTEST, "-m", "kernel", *chosen, f"--shard={shard}/{shards}"]


def outcome(process, deadline):
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then reports what it has run
        return "unfinished"


def run(named_commands, seconds, logs):
    """Print each job's outcome and its log's last line. True if all passed."""
    deadline, processes, outcomes = time.monotonic() + seconds, {}, {}
    logs.mkdir(parents=True, exist_ok=True)
    for name, command in named_commands:
        if not shutil.which(command[0]):
            outcomes[name] = f"not run, for want of {command[0]}"
            continue
        with (logs / f"{name}.log").open("w") as log:
            processes[name] = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
    for name, process in processes.items():
        outcomes[name] = outcome(process, deadline)
    for name, process in processes.items():
        if outcome(process, deadline + 15) == "unfinished":
            process.kill()
        last_line = (logs / f"{name}.log").read_text().strip().rpartition("\n")[2]
        outcomes[name] += f": {last_line}"
    for name, text in outcomes.items():
        print(f"{name:20}{text}")
    return all(text.startswith("passed") for text in outcomes.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "devices", nargs="*", default=["cupy-default", "torch-default"], help="as pytest's --device"
    )
    add("--seconds", type=float, default=360, help="default: %(default)s")
    add("--shards", type=int, default=min(os.cpu_count(), 16), help="default: %(default)s")
    add("--logs", type=Path, default=ROOT / "build" / "gpu-logs", help="default: %(default)s")
    options = parser.parse_args()
    probe = "import cupy; assert cupy.cuda.runtime.getDeviceCount()"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        sys.exit("This needs an NVIDIA GPU and CuPy; `python -m fastnorm` says what is missing.")
    sys.exit(not run(jobs(options.devices, options.shards), options.seconds, options.logs))


if __name__ == "__main__":
    main()
