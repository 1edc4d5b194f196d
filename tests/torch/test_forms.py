"""`convert` on the norm classes that libraries define for themselves."""

import copy
import itertools
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastnorm.torch import convert, report, revert
from tests.torch import libraries
from tests.torch.cases import channels_last, converted_twin, outcome, randomized, runs_on_fastnorm
from tests.torch.libraries import KNOWN, LOOK_ALIKES, EitherLayout, Llama

each_class = pytest.mark.parametrize("cls", KNOWN)
SHAPE = (3, 4, 2, 4)


@each_class
@pytest.mark.parametrize("layout", [torch.clone, channels_last, lambda x: x.transpose(0, 2)])
def test_a_known_form_keeps_its_results_and_their_layout(cls, layout):
    plain = randomized(cls(4))
    fast = converted_twin(plain)
    for training in (True, True, False):
        x = layout(torch.randn(SHAPE))
        actual, expected = outcome(fast.train(training), x), outcome(plain.train(training), x)
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        assert actual["y"].stride() == expected["y"].stride()
    with torch.no_grad():
        assert_close(fast(x), plain(x), rtol=1e-4, atol=1e-4, check_stride=True)
    assert runs_on_fastnorm(fast, torch.randn(SHAPE))


@pytest.mark.parametrize("cls", [Llama, libraries.T5, libraries.Gemma, libraries.FrozenBatchNorm])
def test_the_result_has_the_type_that_the_class_gives(cls):
    fast = convert(randomized(cls(4)))
    for of_input, of_weight in itertools.product([torch.bfloat16, torch.float32], repeat=2):
        x, plain = torch.randn(SHAPE).to(of_input), revert(copy.deepcopy(fast.to(of_weight)))
        assert_close(fast(x), plain(x), rtol=0.03, atol=0.03)
        assert runs_on_fastnorm(fast, x)


@each_class
def test_a_converted_layer_pickles_shares_checkpoints_and_reverts(cls):
    plain, x = randomized(cls(4)).eval(), torch.randn(SHAPE)
    fast = pickle.loads(pickle.dumps(convert(cls(4).eval())))
    assert type(fast) is cls
    fast.load_state_dict(plain.state_dict())
    plain.load_state_dict(fast.state_dict())
    assert runs_on_fastnorm(fast, x)
    assert_close(fast(x), plain(x))
    assert vars(revert(fast)).keys() == vars(plain).keys()


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_class_that_only_looks_like_a_norm_is_left_alone(name):
    layer = type("OddNorm", (Llama,), {"forward": LOOK_ALIKES[name]})(4)
    layer.config, layer.calls = SimpleNamespace(eps=1e-6), {}
    layer.scales, layer.act = [1], nn.Identity()
    before = vars(layer).keys() | {}
    with pytest.warns(UserWarning, match="OddNorm +1 +no: it"):
        convert(layer)
    assert (report(layer).converted, vars(layer).keys()) == (0, before)
    assert (layer.calls, layer.scales, vars(layer.config)) == ({}, [1], {"eps": 1e-6})


@pytest.mark.parametrize(
    "is_exception",
    [
        lambda self, x: x.size(0) == 1,
        lambda self, x: x.numel() == self.num_features,
        lambda self, x: x.size(0) > 256,
        lambda self, x: self.num_batches_tracked.item() > 1000,
        lambda self, x: float(self.num_batches_tracked) > 1000,
    ],
    ids=["one sample", "one value", "a large batch", "after a warm-up", "likewise"],
)
def test_a_batch_norm_that_makes_an_exception_is_left_alone(is_exception):
    class CarefulNorm(nn.BatchNorm1d):
        def forward(self, x):
            return x if is_exception(self, x) else super().forward(x)

    assert report(CarefulNorm(4)).rows[0].reason.startswith("it")


@pytest.mark.parametrize("correction", [0, 1])
def test_a_corrected_variance_is_noticed_in_a_wide_layer(correction):
    class WideNorm(nn.LayerNorm):
        def forward(self, x):
            var, mean = torch.var_mean(x, -1, correction=correction, keepdim=True)
            return (x - mean) * (var + self.eps).rsqrt() * self.weight + self.bias

    assert report(WideNorm(8192)).rows[0].reason.startswith("it" if correction else "skipped")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_an_eps_that_depends_on_the_type(dtype):
    class TypedNorm(Llama):
        def forward(self, x):
            return self.weight * libraries.unit_rms(x, 1e-5 if x.dtype == torch.float32 else 2e-5)

    plain, x = TypedNorm(4).to(dtype), torch.randn(SHAPE, dtype=dtype) / 1000
    assert_close(converted_twin(plain)(x), plain(x))


def test_statistics_that_are_learned_are_not_frozen():
    model = nn.Sequential(libraries.FrozenBatchNorm(4), libraries.FrozenBatchNorm(4))
    model[1].running_mean.requires_grad_()
    assert report(convert(model)).converted == 1


def test_a_bias_that_fits_no_form_is_no_error():
    class ShiftedNorm(Llama):
        def forward(self, x):
            return super().forward(x) + self.bias.sum()

    layer = ShiftedNorm(4)
    layer.bias = nn.Parameter(torch.zeros(3))
    assert report(layer).rows[0].reason.endswith("not those of a known norm")


def test_weight_norm_is_not_reported_as_a_layer():
    assert report(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))).total == 0


def test_the_probe_leaves_no_trace():
    layer = randomized(libraries.BatchNormAct(4))
    layer.register_forward_hook(lambda *_: pytest.fail("a hook ran"))
    before = copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    convert(layer)
    assert_close((layer.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert layer.weight.grad is None


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu")],
    ids=["inference", "meta", "autocast"],
)
def test_a_model_can_be_converted_anywhere(context):
    with context():
        assert report(convert(nn.ModuleList([Llama(4), libraries.BatchNormAct(4)]))).converted == 2


def test_layers_of_one_class_are_judged_by_their_own_settings():
    model = nn.Sequential(EitherLayout(4), EitherLayout(4), EitherLayout(4, eps=0.5))
    model[1].channels_first = False
    fast, x = converted_twin(randomized(model)), torch.randn(SHAPE)
    assert report(fast).converted == 3
    assert_close(fast(x), model(x))


@pytest.mark.parametrize(("name", "value"), [("channels_first", False), ("eps", 0.5)])
def test_a_new_setting_is_followed(name, value):
    plain, x = randomized(EitherLayout(4)), torch.randn(SHAPE)
    fast = converted_twin(plain)
    for layer in (plain, fast):
        layer(x)
        setattr(layer, name, value)
    assert_close(fast(x), plain(x))


def test_the_report_says_when_to_convert_again():
    layer, x = convert(Llama(4)), torch.randn(SHAPE)
    layer.variance_epsilon = 0.5
    assert report(layer).rows[0].reason.endswith("convert it again")
    expected = layer(x)
    assert runs_on_fastnorm(convert(layer), x)
    assert_close(layer(x), expected)


def test_a_bias_or_a_method_that_is_added_later_is_followed():
    class OptionalNorm(Llama):
        def __init__(self, width):
            super().__init__(width)
            self.register_parameter("bias", None)

        def finish(self, y):
            return y if self.bias is None else y + self.bias

        def forward(self, x):
            return self.finish(super().forward(x))

    x, layers = torch.randn(SHAPE), [convert(OptionalNorm(4)) for _ in range(2)]
    before = layers[0](x)
    layers[0].bias, layers[1].finish = nn.Parameter(torch.ones(4)), torch.neg
    assert_close([layer(x) for layer in layers], [before + 1, -before])


@pytest.mark.parametrize(
    "is_exception",
    [
        lambda self, x: x.dim() == 2 and x.dtype == torch.bfloat16,
        lambda self, x: not (self.training or x.dtype == torch.float32),
        lambda self, x: not x.is_contiguous(),
    ],
    ids=["rank and type", "mode and type", "layout"],
)
def test_each_kind_of_call_is_tried_for_itself(is_exception):
    class CarefulNorm(Llama):
        def forward(self, x):
            return x * 1.01 if is_exception(self, x) else super().forward(x)

    layer, x = convert(CarefulNorm(4)), torch.randn(4, 4, dtype=torch.bfloat16).T
    assert runs_on_fastnorm(layer, torch.randn(SHAPE))
    assert torch.equal(layer.eval()(x), x * 1.01)


def test_other_calls_go_to_the_classs_own_forward():
    class ByRankNorm(Llama):
        def forward(self, hidden):
            return -hidden if hidden.dim() == 2 else super().forward(hidden)

    fast, x = convert(ByRankNorm(4)), torch.randn(SHAPE)
    assert torch.equal(fast(x[0, 0]), -x[0, 0])
    assert torch.equal(fast(hidden=x), fast(x))
    assert fast(x[..., :1]).shape == SHAPE  # The weight broadcasts.
    with pytest.raises(TypeError, match="positional"):
        fast(x, x)


@pytest.mark.parametrize(
    "cls", [libraries.Gemma, libraries.BatchNormAct, libraries.FrozenBatchNorm, EitherLayout]
)
def test_a_converted_layer_compiles_whole(cls):
    torch.compiler.reset()
    plain, x = randomized(cls(4)), torch.randn(SHAPE)
    fast = converted_twin(plain)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    assert_close(outcome(fast, x, compiled), outcome(plain, x), rtol=1e-4, atol=1e-4)
