"""`python -m fastnorm --check`, which is also the first stage of `make test-gpu`."""

import re
from functools import cache

import numpy as np
import pytest

import fastnorm
from fastnorm import _self_check
from fastnorm.__main__ import main
from tests.support.interpreters import CHECKOUT
from tests.support.problems import each

CASES = 6 * 2 * 3


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(_self_check, "seconds_for", lambda call, kind: 1.0)


def test_without_a_gpu_it_checks_the_cpu_and_says_so():
    output = CHECKOUT.command("-m", "fastnorm", "--check", CUDA_VISIBLE_DEVICES="-1")
    assert len(re.findall(r"\d  right$", output, re.MULTILINE)) == CASES
    assert output.strip().endswith("NumPy on the CPU: all right. No GPU was checked.")


@pytest.mark.usefixtures("untimed")
def test_cupy_arrays(emulated, monkeypatch, capsys):
    monkeypatch.setattr(_self_check, "PIXELS", 16)  # The emulator is slow.
    for name in ("inputs", "exact"):
        monkeypatch.setattr(_self_check, name, cache(getattr(_self_check, name).__wrapped__))
    _, on_gpu, *_ = _self_check.array_kinds()
    on_gpu.wait()
    assert _self_check.check_kind(on_gpu._replace(repeats=2)) == 0
    assert capsys.readouterr().out.count("right") == CASES
    assert len(emulated.launched) >= 2 * CASES


def test_tensors(capsys):
    pytest.importorskip("torch")
    assert _self_check.check_kind(_self_check.tensors_on("cpu", 2)) == 0
    assert capsys.readouterr().out.count("right") == CASES


@pytest.mark.usefixtures("untimed")
@each("spoiled", ["dx", "dweight", "dbias"])
@each("fault", [np.nan, 5.0])
def test_one_wrong_value_is_named_and_fails_the_command(spoiled, fault, monkeypatch, capsys):
    true_backward = fastnorm.layer_norm_backward

    def backward(*arguments, **options):
        grads = true_backward(*arguments, **options)
        getattr(grads, spoiled).flat[-1] += fault
        return grads

    on_cpu = next(_self_check.array_kinds())._replace(types=("float32",), repeats=2)
    monkeypatch.setattr(_self_check, "array_kinds", lambda: [on_cpu])
    monkeypatch.setattr(fastnorm, "layer_norm_backward", backward)
    monkeypatch.setattr("sys.argv", ["fastnorm", "--check"])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 1
    output = capsys.readouterr().out
    assert re.findall(r"(\w+_norm) .*WRONG: (\w+) errs", output) == [("layer_norm", spoiled)] * 2
