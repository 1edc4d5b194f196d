"""The runner of the on-device tests, with stand-ins for its jobs."""

import io
import os
import signal
import subprocess
import sys

import pytest

from tests.gpu import on_device

# It asks for each signal itself, so that the test waits for no clock.
FAILS_AND_THEN_STOPS = """
import os, signal

def test_wrong():
    assert 6 * 7 == 54

def test_stuck():
    os.kill(os.getpid(), signal.{})
    signal.pause()
"""


def python(code):
    return [sys.executable, "-c", code]


def test_only_finished_and_passed_jobs_count(tmp_path, capsys):
    log = io.StringIO()
    assert on_device.run([("good", python("print('fine')"))], 600, log)
    assert not on_device.run([("bad", python("exit('why')"))], 600, log)
    assert not on_device.run([("slow", python("import time; time.sleep(600)"))], 0, log, 1)
    assert not on_device.run([("absent", [str(tmp_path / "tool")])], 600, log)
    lines = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        ["good", "passed:"],
        ["bad", "failed:"],
        ["slow", "unfinished:"],
        ["absent", "not"],
    ]
    assert log.getvalue().startswith("===== good: passed\nfine\n\n===== bad: failed\nwhy\n")


def test_a_job_that_ignores_the_deadline_is_ended():
    code = "import signal as s; [s.signal(n, s.SIG_IGN) for n in (2, 15)]; print(); s.pause()"
    command = [sys.executable, "-u", "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        on_device.stop([process], 0.1)
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize(("request_", "sign"), [("SIGINT", "1 failed"), ("SIGTERM", "test_stuck")])
def test_a_stopped_background_job_keeps_its_tracebacks(request_, sign, tmp_path):
    (tmp_path / "test_it.py").write_text(FAILS_AND_THEN_STOPS.format(request_))
    log, previous = io.StringIO(), signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        on_device.run([("it", [*on_device.PYTEST, tmp_path / "test_it.py"])], 600, log)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert "assert (6 * 7) == 54" in log.getvalue()
    assert sign in log.getvalue()


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_the_targets_use_the_python_of_the_caller(target, tmp_path):
    for folder, name in [(tmp_path / ".venv/bin", "project"), (tmp_path / "bin", "caller")]:
        folder.mkdir(parents=True)
        (folder / "python3").write_text(f"#!/bin/sh\necho {name}\n")
        (folder / "python3").chmod(0o755)
    command = ["make", "-s", "-f", on_device.ROOT / "Makefile", target]
    environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.split() == ["caller", "caller"]


def test_the_shards_hold_each_test_once_and_cupy_comes_first():
    def collected(command):
        command = [*command, "--collect-only", "tests/kernels/test_identities.py"]
        listing = subprocess.run(command, cwd=on_device.ROOT, capture_output=True, text=True)
        return [line for line in listing.stdout.splitlines() if "::" in line]

    def shared(shards):
        jobs = on_device.jobs(["cupy-default", "torch-default"], shards)
        return [collected(job) for name, job in jobs if "shared" in name]

    (whole,) = shared(1)
    assert shared(2) == [whole[::2], whole[1::2]]
    on_tensors = ["torch-default" in test for test in whole]
    assert on_tensors == sorted(on_tensors) != on_tensors[::-1]
