"""What a type checker infers of the public functions, and the misuse that it catches."""

import inspect
import re
from typing import get_args

import pytest

import fastnorm
from fastnorm import _codes
from fastnorm._ops import types
from tests.support.interpreters import CHECKOUT, ROOT

# In the project's strict mode, an ignore that hides no error of its code is itself an error.
PROGRAM = """
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import assert_type

import fastnorm
from fastnorm import Grads, Stats
from fastnorm.compat import caffe2, mxnet

Array = NDArray[Any]


def use(x: NDArray[np.uint8], t: torch.nn.Parameter, wanted: bool) -> None:
    assert_type(fastnorm.group_norm(x, 2, activation="silu"), Array)
    assert_type(fastnorm.layer_norm(t, t, None, axis=(1, 2)), torch.Tensor)
    assert_type(fastnorm.mvn(x, axis=0, return_stats=True), tuple[Array, Stats[Array]])
    assert_type(fastnorm.add_rms_norm(t, x), tuple[torch.Tensor, torch.Tensor])
    assert_type(fastnorm.rms_norm([1.0, 2.0]), Any)
    fastnorm.batch_norm(x, training=True, return_stats=wanted)
    y, stats = fastnorm.instance_norm(x, return_stats=True)
    assert_type(fastnorm.instance_norm_backward(y, x, stats), Grads[Array])
    anything: Stats = stats

    fastnorm.group_norm(x, 2, activation="sillu")  # type: ignore[call-overload]
    a, b, c, d = fastnorm.group_norm(x, 2, return_stats=True)  # type: ignore[misc]
    fastnorm.mvn(x, axis=0, eps_mode="inside")  # type: ignore[call-overload]
    fastnorm.mvn(x)  # type: ignore[call-overload]
    fastnorm.layer_norm(x, channel_axis=1)  # type: ignore[call-overload]
    fastnorm.layer_norm(x).detach()  # type: ignore[attr-defined]
    fastnorm.layer_norm_backward(y, x, stats).dx.detach()  # type: ignore[union-attr]
    fastnorm.layer_norm_backward(y, x, y)  # type: ignore[arg-type]
    fastnorm.rms_norm_backward(y, x, stats, activation="tanh")  # type: ignore[arg-type]
    caffe2.channel_stats(x, order="HWC")  # type: ignore[arg-type]
    mxnet.group_norm_backward(x, x, x, x, x, grad_req="sum")  # type: ignore[arg-type]
"""


def test_mypy_infers_results_and_catches_misuse(tmp_path):
    pytest.importorskip("mypy")
    pytest.importorskip("torch")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    assert "Success" in CHECKOUT.command("-m", "mypy", program, cwd=ROOT)


@pytest.mark.parametrize(
    "name",
    [name for name in fastnorm.__all__ if name.endswith(("norm", "mvn")) and "fold" not in name],
)
def test_the_overloads_offer_every_option(name):
    """mypy checks only the reverse."""
    function = getattr(fastnorm, name)
    source = inspect.getsource(inspect.getmodule(function))
    overloads = re.findall(rf"@overload\ndef {name}\((.*?)Unpack\[(\w+)\]", source, re.DOTALL)
    assert len(overloads) == 3
    for listed, options in overloads:
        offered = {*re.findall(r"(\w+):", listed), *getattr(types, options).__annotations__}
        assert offered - {"options"} == set(inspect.signature(function).parameters)


def test_the_literals_list_every_choice():
    assert get_args(types.ActivationName) == tuple(a.name.lower() for a in _codes.Activation if a)
    assert get_args(types.EpsMode) == tuple(s.name.lower() for s in _codes.Scaling)[:2]
