"""The runner of the on-device tests, with stand-ins for its jobs."""

import subprocess
import sys

from tests.gpu import on_device


def python(code):
    return [sys.executable, "-c", code]


def test_only_finished_and_passed_jobs_count(tmp_path, capsys):
    assert on_device.run([("good", python("print('fine')"))], 60, tmp_path)
    assert not on_device.run([("bad", python("exit(1)"))], 60, tmp_path)
    assert not on_device.run([("slow", python("import time; time.sleep(600)"))], 0.1, tmp_path)
    assert not on_device.run([("absent", [str(tmp_path / "tool")])], 60, tmp_path)
    lines = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        ["good", "passed:"],
        ["bad", "failed:"],
        ["slow", "unfinished:"],
        ["absent", "not"],
    ]


def test_the_shards_hold_each_test_once():
    def collected(command):
        command = [*command, "--collect-only", "tests/kernels/test_identities.py"]
        listing = subprocess.run(command, cwd=on_device.ROOT, capture_output=True, text=True)
        return [line for line in listing.stdout.splitlines() if "::" in line]

    def shared(shards):
        jobs = on_device.jobs(["cupy-default"], shards)
        return sorted(test for name, job in jobs if "shared" in name for test in collected(job))

    assert shared(2) == shared(1) != []
