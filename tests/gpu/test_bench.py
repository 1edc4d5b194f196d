"""The GPU benchmark's own code, on small CPU tensors. Nothing here depends on a time."""

import math
from dataclasses import replace

import pytest

import fastnorm

torch = pytest.importorskip("torch")

from bench import gpu  # noqa: E402
from bench.case import Case  # noqa: E402
from bench.options import Options  # noqa: E402

LARGE = gpu.ON_CHIP + gpu.READ_TWICE + gpu.FUSED
PLACE = "cuda" if torch.cuda.is_available() else "cpu"


def test_every_row_is_checked_timed_and_judged():
    options, rows = Options(threads=1, rounds=1, peers=("eager",)), {}
    for case in LARGE + gpu.SMALL:
        small = replace(case, shape=(2, 64, 3, 4, 5)[: len(case.shape)])
        rows[case] = row = gpu.race(small, options, PLACE)
        assert row["wrong"] == []
    report = gpu.report(rows, [], [])
    assert [len(table.rows) for table in report.tables] == [len(rows)] * 2
    assert "not measured" not in report.markdown()


def test_a_wrong_row_is_named_and_the_others_are_kept(monkeypatch):
    cases = [Case("rms", (4, 8)), Case("layer", (4, 8))]
    monkeypatch.setattr(gpu, "SMALL", cases)
    monkeypatch.setattr(fastnorm, "rms_norm", lambda x, *_, **__: x)
    report = gpu.race_all(cases, Options(threads=1, rounds=1, peers=()), PLACE)
    assert [row["name"] for row in report.tables[0].rows] == [cases[1].name]
    assert report.targets[0].verdict == "MISSED"
    assert any(note.startswith("**Wrong") and cases[0].name in note for note in report.notes)


def test_the_judged_rows_do_not_fit_the_cache():
    for case in LARGE:
        assert math.prod(case.shape) * getattr(torch, case.dtype).itemsize >= 160e6, case.name


def test_a_missing_device_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        gpu.run(Options(threads=1))
