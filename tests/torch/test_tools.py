"""Other tools treat a converted model as they did the original."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastnorm.torch
from fastnorm.torch import convert, recompute, report, revert
from tests.torch.cases import converted_twin, randomized, require, runs_on_fastnorm
from tests.torch.libraries import Llama

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.arange(2 * 3 * 8 * 8.0).square().sin().view(2, 3, 8, 8)


def twins(*norms):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), *map(randomized, norms), nn.ReLU())
    return model.eval(), converted_twin(model)


def kinds(model):
    return [type(layer) for layer in model.children()]


def test_fuse_modules():
    fuse = pytest.importorskip("torch.ao.quantization").fuse_modules
    plain, fast = (fuse(model, ["0", "1", "2"]) for model in twins(nn.BatchNorm2d(4)))
    assert kinds(fast) == kinds(plain)
    assert torch.equal(fast(X), plain(X))


def test_fx_folds_batch_norm():
    from torch.fx.experimental.optimization import fuse

    plain, fast = map(fuse, twins(nn.BatchNorm2d(4)))
    assert kinds(fast) == [nn.Conv2d, nn.ReLU]
    assert torch.equal(fast(X), plain(X))


def test_prepare_fx():
    quantization = pytest.importorskip("torch.ao.quantization")
    from torch.ao.quantization.quantize_fx import prepare_fx

    mapping = quantization.get_default_qconfig_mapping()
    models = twins(nn.BatchNorm2d(4), nn.LayerNorm(6))
    plain, fast = (prepare_fx(model, mapping, (X,)) for model in models)
    assert (fast.code, kinds(fast)) == (plain.code, kinds(plain))
    assert_close(fast(X), plain(X))


@pytest.mark.parametrize("norm", [nn.LayerNorm(8), nn.GroupNorm(1, 3), fastnorm.torch.LayerNorm(8)])
def test_per_sample_gradients(norm):
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    models = revert(copy.deepcopy(norm)), converted_twin(norm)
    for model in models:
        call_for_per_sample_grads(model)(X).sin().sum().backward()
    assert_close(*(model.weight.grad_sample for model in models))


def test_a_view_after_instance_norm_of_a_permuted_image():
    plain, fast = twins(nn.InstanceNorm2d(4))
    x = torch.randn(2, 8, 8, 3).permute(0, 3, 1, 2)
    assert_close(fast(x).view(2, -1), plain(x).view(2, -1))


def test_torchs_rebuilders_refuse_to_drop_an_activation():
    norm = fastnorm.torch.BatchNorm2d(4, activation="relu").eval()
    with pytest.raises(TypeError, match="convert_sync_batchnorm would drop"):
        nn.SyncBatchNorm.convert_sync_batchnorm(norm)
    with pytest.raises(TypeError, match="would drop this batch norm's activation, 'relu'"):
        nn.utils.fuse_conv_bn_eval(nn.Conv2d(3, 4, 3).eval(), norm)
    assert norm.running_var.tolist() == [1] * 4
    assert nn.SyncBatchNorm.convert_sync_batchnorm(fastnorm.torch.BatchNorm2d(4, 0.5)).eps == 0.5


@pytest.mark.models
def test_timms_freeze_refuses_to_drop_an_activation():
    freeze = pytest.importorskip("timm.utils").freeze
    with pytest.raises(TypeError, match="freeze_batch_norm_2d would drop"):
        freeze(nn.Sequential(fastnorm.torch.BatchNorm2d(4, activation="relu")))


@pytest.mark.models
@pytest.mark.parametrize("tracks", [True, False])
def test_opacus_still_finds_batch_norm(tracks):
    validator = require("opacus.validators").ModuleValidator
    models = twins(nn.BatchNorm2d(4, track_running_stats=tracks))
    plain, fast = ([*map(repr, validator.validate(model.train()))] for model in models)
    assert fast == plain != []
    assert kinds(validator.fix(models[1])) == [nn.Conv2d, nn.GroupNorm, nn.ReLU]


@pytest.mark.models
def test_opacus_takes_the_same_gradient_of_each_sample():
    wrap = require("opacus").GradSampleModule
    models = twins(nn.GroupNorm(2, 4), nn.LayerNorm(6))
    for model in models:
        wrap(model.train())(X).sin().sum().backward()
    found = ([each.grad_sample for each in model.parameters()] for model in models)
    assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.models
def test_counters_count_as_before():
    thop, ptflops = require("thop"), require("ptflops")
    counts = [
        (
            thop.profile(model, (X,), verbose=False),
            ptflops.get_model_complexity_info(model, (3, 8, 8), False, False),
            ptflops.get_model_complexity_info(model, (3, 8, 8), False, False, backend="aten"),
        )
        for model in twins(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(6))
    ]
    assert counts[0] == counts[1]


@pytest.mark.models
def test_captums_lrp():
    lrp = require("captum.attr").LRP
    head = nn.Linear(144, 2)

    class Classifier(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body, self.head = body, copy.deepcopy(head)

        def forward(self, x):
            return self.head(self.body(x).flatten(1))

    found = (lrp(Classifier(model)).attribute(X, target=0) for model in twins(nn.BatchNorm2d(4)))
    assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.models
def test_accelerates_offloading():
    accelerate = require("accelerate")
    from accelerate.hooks import remove_hook_from_module

    plain, fast = twins(Llama(6), nn.LayerNorm(6))
    accelerate.cpu_offload(fast, torch.device("cpu"))
    assert runs_on_fastnorm(fast, X)
    assert_close(fast(X), plain(X))
    fast[1].variance_epsilon = plain[1].variance_epsilon = 0.5
    assert_close(fast(X), plain(X))
    assert_close(copy.deepcopy(fast)(X), plain(X))
    assert not runs_on_fastnorm(revert(fast), X)

    remove_hook_from_module(fast, recurse=True)
    assert (report(convert(fast)).converted, runs_on_fastnorm(fast, X)) == (2, True)
    remove_hook_from_module(accelerate.cpu_offload(fast, torch.device("cpu")), recurse=True)
    assert (report(revert(fast)).converted, runs_on_fastnorm(fast, X)) == (0, False)
    remove_hook_from_module(accelerate.cpu_offload(fast, torch.device("cpu")), recurse=True)
    assert report(convert(fast)).converted == 2
    assert_close(fast(X), plain(X))


@pytest.mark.models
def test_a_batch_from_monais_loader():
    monai = require("monai")
    from bench.models import held

    for norm in (convert(nn.GroupNorm(1, 2)), fastnorm.torch.GroupNorm(1, 2)):
        y = norm(monai.data.MetaTensor([[1.0, 3.0]]))
        assert type(y) is monai.data.MetaTensor
        assert_close(y.as_tensor(), torch.tensor([[-1.0, 1.0]]))

    volumes = [
        monai.data.MetaTensor(torch.randn(1, 16, 16, 16), affine=torch.eye(4) * size)
        for size in (1, 2)
    ]
    (batch,) = monai.data.DataLoader(monai.data.Dataset(volumes), batch_size=2)
    plain = monai.networks.nets.SegResNet()
    fast = converted_twin(plain)
    y, expected = fast(batch), plain(batch)
    assert (type(y), y.is_batch, runs_on_fastnorm(fast, batch)) == (type(expected), True, True)
    assert_close(
        (y.as_tensor(), y.affine), (expected.as_tensor(), expected.affine), atol=1e-3, rtol=0
    )
    for model in (plain, fast):
        saving = recompute()(model)
        grads = (
            torch.autograd.grad(f(batch).sum(), [*model.parameters()]) for f in (model, saving)
        )
        assert_close(*grads, rtol=0, atol=0)
        assert held(lambda: saving(batch)) < 0.7 * held(lambda: model(batch))  # noqa: B023
