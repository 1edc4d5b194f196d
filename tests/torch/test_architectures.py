"""Real architectures convert whole, keep their results, and save memory under `recompute`."""

import copy
import importlib
import pickle
from functools import partial

import pytest
import torch

from fastnorm.torch import convert, recompute, report
from tests.torch.cases import converted_twin, outcome, randomized, require, runs_on_fastnorm

pytest.importorskip("rich")

from bench.architectures import ARCHITECTURES
from bench.models import LEAST_SAVING, held

pytestmark = pytest.mark.models

LAYERS = {
    "ResNet-50": 53,
    "EfficientNet-B0": 49,
    "ConvNeXt-Atto": 17,
    "UNet2D": 27,
    "SegResNet": 25,
    "DynUNet": 14,
    "BERT": 13,
    "ViT": 25,
    "GPT-2": 13,
    "Llama": 13,
    "T5 encoder": 13,
    "DETR": 69,
}


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda model: model.name)
def test_an_architecture(architecture):
    require(architecture.library)
    original, x = architecture.build()
    model = converted_twin(original)
    found = report(model)
    assert found.converted == found.total == LAYERS[architecture.name]
    with torch.no_grad():
        actual, expected = (architecture.call(m.eval(), x) for m in (model, original))
    assert torch.dist(actual, expected) <= 1e-4 * expected.norm()

    def loss(model):
        torch.manual_seed(0)
        return architecture.call(model.train(), x).sin().mean()

    saving, whole = recompute()(loss), held(lambda: loss(original))
    for each in (model, original):
        leaves = [parameter for parameter in each.parameters() if parameter.requires_grad]
        gradients = [
            torch.autograd.grad(f(each), leaves, materialize_grads=True) for f in (loss, saving)
        ]
        torch.testing.assert_close(*gradients, rtol=0, atol=0)
        assert 1 - held(partial(saving, each)) / whole >= LEAST_SAVING.get(architecture.name, 0)
    assert [*map(type, model.modules())] == [*map(type, original.modules())]


@pytest.mark.parametrize(
    ("module", "name", "options"),
    [
        ("transformers.models.gemma.modeling_gemma", "GemmaRMSNorm", {}),
        ("transformers.models.olmo2.modeling_olmo2", "Olmo2RMSNorm", {}),
        ("transformers.models.cohere.modeling_cohere", "CohereLayerNorm", {}),
        ("transformers.models.convnext.modeling_convnext", "ConvNextLayerNorm", {}),
        (
            "transformers.models.convnext.modeling_convnext",
            "ConvNextLayerNorm",
            {"data_format": "channels_first"},
        ),
        ("diffusers.models.normalization", "FP32LayerNorm", {}),
        ("timm.layers", "BatchNormAct2d", {}),
        ("timm.layers", "LayerNorm2d", {}),
        ("timm.layers", "GroupNormAct", {"num_groups": 2}),
        ("timm.layers", "LayerNormAct2d", {}),
        ("timm.layers", "RmsNorm", {}),
        ("timm.layers", "RmsNorm2d", {}),
        ("timm.layers", "FrozenBatchNormAct2d", {}),
        ("torchvision.ops", "FrozenBatchNorm2d", {}),
    ],
)
def test_a_librarys_own_class(module, name, options):
    require(module.partition(".")[0])
    plain = randomized(getattr(importlib.import_module(module), name)(6, **options))
    fast, x = pickle.loads(pickle.dumps(convert(copy.deepcopy(plain)))), torch.randn(2, 6, 3, 6)
    assert report(fast).converted == 1
    assert runs_on_fastnorm(copy.deepcopy(fast), x)
    torch.testing.assert_close(outcome(fast, x), outcome(plain, x), rtol=1e-4, atol=1e-4)
