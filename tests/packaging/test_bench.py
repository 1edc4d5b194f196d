"""The benchmarks run, and refuse a wrong result. Nothing here depends on how long a call takes."""

import ctypes
import json

import pytest

pytest.importorskip("torch")
pytest.importorskip("rich")

from bench import sweep
from bench.__main__ import main
from bench.case import Case
from bench.inputs import Inputs
from bench.libraries import Form, onednn, ours
from bench.race import checked
from bench.reference import Reference
from bench.report import worst


@pytest.fixture(autouse=True)
def _keep_thread_counts(monkeypatch):
    monkeypatch.setattr("bench.__main__.set_threads", lambda count: None)


def test_a_run_prints_a_table_and_records_the_machine(tmp_path, capsys):
    main(["rows", "-k", "layer 1x768", "--peers=eager", "--rounds=1", f"--results={tmp_path}"])

    assert "| layer 1x768 float32 |" in capsys.readouterr().out
    record = json.loads((tmp_path / "filtered" / "rows.json").read_text())
    assert {"fastnorm", "numpy", "torch"} <= record["machine"]["versions"].keys()
    assert record["machine"]["cpu"]
    (row,) = record["tables"][0]["rows"]
    assert {"copy", "out", "fastnorm_step", "eager_step"} <= row.keys()
    assert row["lead"] == row["eager"] / row["fastnorm"]
    unmeasured = [target["name"] for target in record["targets"] if target["value"] is None]
    assert len(unmeasured) == 2
    assert all("100 MB" in name for name in unmeasured)


@pytest.mark.parametrize(
    ("suite", "row", "figures"),
    [
        ("cached", "layer 197x768 float32", {"fastnorm_step", "bfloat16_ratio"}),
        ("fresh", "batch 4x64xT", {"over_numpy", "over_torch", "inference", "training"}),
        ("placement", "batch 256x512", {"spread"}),
        ("placement", "batch 2000x64", {"forward", "step"}),
    ],
)
def test_a_suite_checks_and_times_its_rows(suite, row, figures, tmp_path):
    main([suite, "-k", row, "--peers=none", "--rounds=1", f"--results={tmp_path}"])

    tables = json.loads((tmp_path / "filtered" / f"{suite}.json").read_text())["tables"]
    measured = {key for table in tables for row in table["rows"] for key in row if row[key]}
    assert figures <= measured


def test_a_run_goes_on_without_onednn(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(onednn, "library", lambda: ctypes.CDLL(str(tmp_path / "absent.so")))
    main(["rows", "-k", "rms 1x4096", "--peers=onednn", "--rounds=1", f"--results={tmp_path}"])

    printed = capsys.readouterr()
    assert "oneDNN is left out" in printed.err
    assert "| rms 1x4096 float32 |" in printed.out


def test_a_wrong_or_stale_result_is_never_timed():
    inputs = Inputs(Case("group", (2, 6, 5, 3), channels_last=True, groups=3))
    check = Reference(inputs).y_error
    checked(ours.forward_into(inputs), check, inputs)

    leaves_the_last_answer = Form("stale", lambda: None, inputs.out)
    other_groups = ours.forward(Inputs(Case("group", (2, 6, 5, 3), channels_last=True, groups=2)))
    for form in (leaves_the_last_answer, other_groups):
        with pytest.raises(AssertionError, match="errs by"):
            checked(form, check, inputs)


def test_a_target_is_judged_by_its_worst_row():
    rows = [{"name": "a", "lead": 3.0}, {"name": "b", "lead": 0.9}, {"name": "c", "lead": None}]
    target = worst("lead", rows, "lead", at_least=1)
    assert (target.verdict, target.where) == ("MISSED", "b")
    assert worst("lead", rows, "lead", at_most=3).verdict == "met"
    assert worst("lead", rows[2:], "lead", at_least=1).verdict == "not measured"


def test_the_sweep_is_seeded_and_has_every_kind_of_case():
    cases = sweep.draw_cases()
    assert cases == sweep.draw_cases()
    assert {case.dtype for case in cases} == set(sweep.DTYPES)
    channel_ops = set(sweep.OPS) - {"layer", "rms"}
    assert {case.op for case in cases if case.channels_last} == channel_ops
    lengths = [case.features for case in cases if case.over_rows]
    assert (min(lengths), max(lengths)) == (sweep.SHORTEST_ROW, sweep.LONGEST_ROW)
