"""The benchmark of models runs. Nothing here depends on how long a call takes."""

import pytest

pytest.importorskip("rich")

from bench import models
from bench.architectures import Architecture
from bench.options import Options


def test_a_model_is_checked_clocked_and_weighed(monkeypatch):
    def make(nn):
        layers = [nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 1)]
        return nn.Sequential(*layers)

    small = Architecture("block", "torch.nn", (2, 4, 32, 32), make)
    monkeypatch.setattr(models, "ARCHITECTURES", [small])
    (row,) = models.run(Options(threads=1, rounds=1)).tables[0].rows
    assert row["layers"] == "1 of 1"
    assert row["saving"] == pytest.approx(2 / 3, abs=0.01)
    assert row["converted_saving"] == pytest.approx(2 / 3, abs=0.01)
