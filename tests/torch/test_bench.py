"""The benchmarks of layers and models run. Nothing here depends on how long a call takes."""

import pytest

pytest.importorskip("rich")

from bench import layers, models
from bench.case import Case
from bench.options import Options


@pytest.mark.parametrize("op", sorted({case.op for case in layers.CASES}))
def test_a_layer_is_checked_and_timed(op):
    row = layers.race(Case(op, (2, 6, 5, 3), groups=3), Options(threads=1, rounds=1))
    assert row["step_lead"] == row["eager_step"] / row["fastnorm_step"]


def test_a_model_is_checked_and_timed_with_its_activations_fused(monkeypatch):
    small = [
        models.Workload("3-D U-Net", (1, 1, 8, 8, 8), channels_last=True),
        models.Workload("VAE block", (1, 128, 4, 4)),
    ]
    monkeypatch.setattr(models, "WORKLOADS", small)
    monkeypatch.setattr(models, "ROUND_SECONDS", 0)
    report = models.run(Options(threads=1, rounds=1))
    assert [["fused_gain" in row for row in t.rows] for t in report.tables] == [[True] * 2] * 2
    assert report.markdown().count("| VAE block 1x128x4x4 ") >= 2
