"""The benchmarks of layers and models run. Nothing here depends on how long a call takes."""

import pytest

pytest.importorskip("rich")

from bench import layers, models
from bench.architectures import Architecture
from bench.case import Case
from bench.options import Options


@pytest.mark.parametrize("op", sorted({case.op for case in layers.CASES}))
def test_a_layer_is_checked_and_timed(op):
    row = layers.race(Case(op, (2, 6, 5, 3), groups=3), Options(threads=1, rounds=1))
    assert row["step_lead"] == row["eager_step"] / row["fastnorm_step"]


def test_a_model_is_checked_clocked_and_weighed(monkeypatch):
    def make(nn):
        layers = [nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 1)]
        return nn.Sequential(*layers)

    small = Architecture("block", "torch.nn", (2, 4, 32, 32), make)
    monkeypatch.setattr(models, "ARCHITECTURES", [small])
    (row,) = models.run(Options(threads=1, rounds=1)).tables[0].rows
    assert row["layers"] == "1 of 1"
    assert min(row["inference"], row["training"], row["cost"]) > 0
    assert row["saving"] == pytest.approx(2 / 3, abs=0.01)
