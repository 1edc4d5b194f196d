"""The benchmarks run, and refuse a wrong result. Nothing here depends on how long a call takes."""

import ctypes
import json

import pytest

pytest.importorskip("torch")
pytest.importorskip("rich")

from bench import sweep
from bench.__main__ import main
from bench.case import Case
from bench.inputs import CACHE_PERIOD, Inputs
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
    unmeasured = [target["name"] for target in record["targets"] if target["value"] is None]
    assert len(unmeasured) == 2
    assert all("100 MB" in name for name in unmeasured)


@pytest.mark.parametrize(
    ("suite", "row", "peers", "tables"),
    [
        ("cached", "layer 197x768 float32", "none", 3),
        ("fresh", "batch 4x64xT", "none", 2),
        ("scaling", "placement batch 256x512", "none", 1),
        ("scaling", "units batch 2000x64", "none", 1),
        ("fusions", "8x256x56x56 NHWC int8", "eager", 1),
    ],
)
def test_a_suite_finds_its_results_right(suite, row, peers, tables, tmp_path):
    """A wrong one of fastnorm's own would raise."""
    main([suite, "-k", row, f"--peers={peers}", "--rounds=1", f"--results={tmp_path}"])

    record = json.loads((tmp_path / "filtered" / f"{suite}.json").read_text())
    filled = [table["rows"] for table in record["tables"] if table["rows"]]
    assert len(filled) == tables
    assert not any(row.get("wrong") for rows in filled for row in rows)


def test_the_rolling_errors_are_measured_against_the_definition(tmp_path):
    pytest.importorskip("bottleneck"), pytest.importorskip("numbagg")
    main(["series", "-k", "fading", "--peers=none", f"--results={tmp_path}"])

    rows = json.loads((tmp_path / "filtered" / "series.json").read_text())["tables"][2]["rows"]
    assert max(row["fastnorm"] for row in rows) < 1e-14
    assert rows[0]["pandas"] < 1e-12  # before the signal has faded


def test_an_output_lies_where_its_case_says():
    inputs = Inputs(Case("layer", (3, 5), offset=2064))
    assert (inputs.out.data_ptr() - inputs.x.data_ptr()) % CACHE_PERIOD == 2064


def test_wrong_levels_are_never_timed():
    inputs = Inputs(Case("inference", (2, 6, 5, 3), "uint8"))
    check = Reference(inputs).y_error
    checked(ours.forward(inputs), check, inputs)
    inputs.bias += 0.3
    with pytest.raises(AssertionError, match="errs by"):
        checked(ours.forward(inputs), check, inputs)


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
