"""Programs that are exported or traced hold torch's own operators, and run without fastnorm."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import fastnorm.torch
from fastnorm.torch import convert, functional, report, revert
from tests.torch.cases import (
    assert_agree,
    converted_twin,
    every_norm,
    outcome,
    padding_mask,
    runs_on_fastnorm,
)
from tests.torch.libraries import FrozenBatchNorm, Llama

pytestmark = pytest.mark.filterwarnings("ignore")
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this release of torch has no TorchScript"
)


def random_input(batch=3, height=2):
    return torch.randn(batch, 4, height, 5, dtype=torch.float64)


def every_kind():
    """With a library's classes, and a layer that torch lacks."""
    fused = fastnorm.torch.LayerNorm2d(4, activation="relu")
    return convert(every_norm()[:-2].extend([Llama(5), FrozenBatchNorm(4), fused]).float().eval())


def as_fastnorms(model):
    """A twin of `every_norm()` that is made of fastnorm's own classes."""
    twin = copy.deepcopy(model)
    for layer in twin:
        layer.__class__ = getattr(fastnorm.torch, type(layer).__name__, type(layer))
    return twin


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = fastnorm.torch.GroupNorm(2, 4, activation="silu").double()

    def forward(self, x, mask):
        return functional.layer_norm(self.norm(x, mask), [5])


@pytest.mark.parametrize(("strict", "training"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("twin", [converted_twin, as_fastnorms])
def test_an_exported_model_loads_and_takes_other_shapes(strict, training, twin):
    model = every_norm().train(training)
    if twin is converted_twin:
        model[5].momentum = 0.1  # torch cannot export a cumulative average.
    if (training or twin is converted_twin) and not strict and torch.__version__ < "2.13":
        del model[3]  # Those releases cannot export their own instance norm so.
    shapes = [{0: Dim("batch", min=2), 2: Dim("height", min=2)}]
    program = torch.export.export(
        twin(model), (random_input(),), dynamic_shapes=shapes, strict=strict
    )
    assert "fastnorm" not in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for x in (random_input(6, 7), random_input(2, 3)):
        actual, expected = outcome(loaded, x), outcome(model, x)
        # A strict export leaves out the counters that it does not use.
        expected["state"] = {name: expected["state"][name] for name in actual["state"]}
        assert_agree(actual, expected)


def test_an_exported_model_decomposes():
    model, x = every_norm(), random_input()
    program = torch.export.export(as_fastnorms(model), (x,)).run_decompositions().module()
    with torch.no_grad():
        assert_agree(program(x), model(x))
    assert_agree(dict(program.state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("tracer", ["export", "fx", pytest.param("jit", marks=needs_torchscript)])
def test_masks_and_functions_are_traced(tracer):
    model, x = Masked(), random_input()
    if tracer == "fx":
        traced = torch.fx.symbolic_trace(model)
    elif tracer == "jit":
        traced = torch.jit.trace(model, (x, x > 0))
        assert "fastnorm::" not in str(traced.inlined_graph)
    else:
        traced = torch.export.export(model, (x, x[:, :1, :1] > 0)).module()
        assert "fastnorm" not in traced.code
    assert_agree(traced(x, padding_mask(x)), model(x, padding_mask(x)))


@needs_torchscript
def test_jit_trace():
    model, x = every_kind(), random_input(6, 7).float()
    traced = torch.jit.trace(model, random_input().float())
    assert "fastnorm::" not in str(traced.inlined_graph)
    torch.jit.save(traced, file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(loaded(x), model(x), rtol=1e-4, atol=1e-4)


@needs_torchscript
def test_jit_script_leaves_the_model_as_it_was():
    own = [fastnorm.torch.BatchNorm2d(4), fastnorm.torch.InstanceNorm2d(4), Llama(5)]
    own += [fastnorm.torch.GroupNorm(2, 4), fastnorm.torch.LayerNorm(5), fastnorm.torch.RMSNorm(5)]
    model, x = convert(every_norm().extend(own).double().eval()), random_input()
    before = [(layer, type(layer)) for layer in model.modules()]
    torch.testing.assert_close(torch.jit.script(model)(x), model(x), rtol=1e-4, atol=1e-4)
    assert [(layer, type(layer)) for layer in model.modules()] == before
    assert report(model).converted == 12
    assert all(runs_on_fastnorm(layer, x) for layer in [model[1], *own])
    with pytest.raises(TypeError, match="torch has no layer"):
        torch.jit.script(fastnorm.torch.LayerNorm2d(4))


class Inheriting(nn.BatchNorm2d):
    pass


@needs_torchscript
def test_jit_script_does_not_end_a_subclasss_synchronization():
    model = fastnorm.torch.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(Inheriting(4)))
    with pytest.warns(UserWarning, match="a scripted Inheriting does not synchronize"):
        torch.jit.script(model)
    with pytest.warns(UserWarning, match="no longer synchronize"):
        revert(model)


def test_an_fx_graph_goes_on_following_train_and_eval():
    model = every_norm()
    traced = torch.fx.symbolic_trace(as_fastnorms(model))
    assert not [layer for layer in traced.modules() if "fastnorm" in type(layer).__module__]
    assert "fastnorm" not in traced.code
    for training in (True, False, True):
        x = random_input()
        assert_agree(traced.train(training)(x), model.train(training)(x))
        assert_agree(traced.get_buffer("5.running_var"), model[5].running_var)


def test_fx_traces_every_kind_and_a_layer_alone():
    model, x = every_kind(), random_input().float()
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x), rtol=1e-4, atol=1e-4)
    layer = fastnorm.torch.InstanceNorm2d(4)
    traced = torch.fx.symbolic_trace(layer)
    torch.testing.assert_close(traced(x[0]), layer(x[0]))
    with pytest.raises(AssertionError, match="takes no mask"):
        traced(x, x > 0)


@pytest.mark.parametrize(
    "exporter",
    [
        pytest.param("jit", marks=needs_torchscript),
        pytest.param("export", marks=pytest.mark.models),
    ],
)
def test_onnx_export(exporter, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx" if exporter == "jit" else "onnxscript")
    model, x, path = every_kind(), random_input().float(), str(tmp_path / "model.onnx")
    source = model if exporter == "jit" else torch.export.export(model, (x,))
    torch.onnx.export(source, (x,), path, input_names=["x"], dynamo=exporter == "export")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.models
@needs_torchscript
def test_openvino():
    openvino = pytest.importorskip("openvino")
    model, x = every_kind(), random_input().float()
    converted = openvino.convert_model(model, example_input=x)
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    y = torch.from_numpy(compiled(x.numpy())[0])
    torch.testing.assert_close(y, model(x), rtol=1e-3, atol=1e-3)
