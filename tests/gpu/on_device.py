"""Test on a real GPU: a first stage of about a minute, then the rest on all cores, to a deadline.

Most of the time goes to compiling kernels. They are kept on disk, so a second run gets further.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--no-summary"]
PYTEST += ["-p", "no:cacheprovider", "-p", "tests.gpu.unattended"]
DEVICE_ONLY = "tests/gpu/test_cuda.py"
FIRST_STAGE = [("first-stage", [sys.executable, "-m", "fastnorm", "--check"])]
# At the first, pytest counts what it has run. At the second, it shows where it hangs.
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)


def jobs(devices, shards):
    chosen = [f"--device={device}" for device in devices]
    yield "streams-and-graphs", [*PYTEST, DEVICE_ONLY]
    yield "huge", [*PYTEST, "-m", "huge", "--huge", chosen[0]]
    for tool in ("memcheck", "racecheck"):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        yield tool, [*sanitizer, *PYTEST, f"{DEVICE_ONLY}::test_each_regime_on_the_device"]
    for shard in range(shards):
        yield f"shared-{shard}", [*PYTEST, "-m", "kernel", *chosen, f"--shard={shard}/{shards}"]


def still_running(processes, seconds):
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
    return [process for process in processes if process.poll() is None]


def stop(processes, grace):
    """Each has a process group of its own, since compute-sanitizer runs pytest as its child."""
    running = still_running(processes, 0)
    for request in STOPS:
        for process in running:
            os.killpg(process.pid, request)
        running = still_running(running, grace)


def run(named_commands, seconds, log, grace=10):
    """Run the jobs side by side. Print their outcomes, and append their output to `log`."""
    outcomes, processes, outputs = {}, {}, {}
    with ExitStack() as files:
        try:
            for name, command in named_commands:
                if not shutil.which(command[0]):
                    outcomes[name] = f"not run, for want of {command[0]}"
                    continue
                output = outputs[name] = files.enter_context(tempfile.TemporaryFile())
                processes[name] = subprocess.Popen(
                    command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
                )
            late = still_running(processes.values(), seconds)
        finally:
            stop(processes.values(), grace)
        for name, process in processes.items():
            outputs[name].seek(0)
            text = outputs[name].read().decode(errors="replace").strip()
            word = "unfinished" if process in late else "failed" if process.returncode else "passed"
            outcomes[name] = f"{word}: " + text.rpartition("\n")[2]
            print(f"===== {name}: {word}\n{text}\n", file=log, flush=True)
    for name, text in outcomes.items():
        print(f"{name:20}{text}", flush=True)
    return all(text.startswith("passed") for text in outcomes.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "devices", nargs="*", default=["cupy-default", "torch-default"], help="as pytest's --device"
    )
    add("--seconds", type=float, default=360, help="for each stage; default: %(default)s")
    add("--shards", type=int, default=min(os.cpu_count(), 16), help="default: %(default)s")
    add("--log", type=Path, default=ROOT / "build" / "gpu.log", help="default: %(default)s")
    options = parser.parse_args()
    probe = "import torch, cupy; assert cupy.cuda.runtime.getDeviceCount(); torch.cuda.init()"
    found = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if found.returncode:
        reason = found.stderr.strip().rpartition("\n")[2]
        sys.exit(f"{sys.executable} needs an NVIDIA GPU, CuPy, and torch for CUDA.\n{reason}")

    options.log.parent.mkdir(parents=True, exist_ok=True)
    with options.log.open("w") as log:
        print("First stage: each norm, forward and backward, on each kind of array.", flush=True)
        works = run(FIRST_STAGE, options.seconds, log)
        print(options.log.read_text(), f"Now the rest. It all goes to {options.log}.", flush=True)
        passes = run(jobs(options.devices, options.shards), options.seconds, log)
    sys.exit(not (works and passes))


if __name__ == "__main__":
    main()
