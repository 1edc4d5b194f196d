"""`convert` and `revert`."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fastnorm.torch
from fastnorm.torch import SyncBatchNorm, convert, report, revert
from tests.torch.cases import (
    SHAPE,
    assert_agree,
    converted_twin,
    every_norm,
    outcome,
    randomized,
    runs_on_fastnorm,
)

X = torch.arange(120.0).square().sin().view(SHAPE).double()


class Named(nn.BatchNorm2d):
    """A subclass that computes as torch's layer does."""

    def __init__(self, label):
        super().__init__(4, dtype=torch.float64)
        self.label = label


class Doubled(nn.LayerNorm):
    def forward(self, input):
        return 2 * super().forward(input)


def classes(model):
    return [type(layer) for layer in model.modules()]


def test_every_norm_is_converted_in_place_and_back():
    names = [name for name in fastnorm.torch.__all__ if "Norm" in name and hasattr(nn, name)]
    assert len(names) == 10
    layers = [getattr(nn, name)(*[2] * (1 + (name == "GroupNorm"))) for name in names]
    model = nn.ModuleDict({"inner": nn.ModuleList(layers), "shared": layers[0]})
    before = classes(model), [dict(vars(layer)) for layer in layers]
    assert convert(convert(model)) is model
    assert (classes(model), report(model).converted) == (before[0], 10)
    assert model.shared is model.inner[0]
    assert revert(revert(model)) is model
    assert (classes(model), [vars(layer) for layer in layers]) == before


def test_the_model_may_itself_be_a_norm():
    assert runs_on_fastnorm(convert(nn.LayerNorm(5)), X.float())


@pytest.mark.parametrize("swap", [convert, revert, report])
def test_only_a_module_is_accepted(swap):
    with pytest.raises(TypeError, match="model is a dict"):
        swap({})


def test_an_existing_optimizer_goes_on_working():
    def train(swaps):
        torch.manual_seed(0)
        model = every_norm()
        tensors = [*model.parameters(), *model.buffers()]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for swap in swaps:
            optimizer.zero_grad()
            (swap(model)(X) - X).square().mean().backward()
            optimizer.step()
        assert list(map(id, tensors)) == list(map(id, [*model.parameters(), *model.buffers()]))
        return model.state_dict()

    assert_agree(train([revert, convert, convert, revert]), train([revert] * 4))


def test_hooks_and_flags_survive():
    model, calls = every_norm(), []
    model[1].eval().weight.requires_grad_(False)
    handle = model[1].register_forward_pre_hook(lambda *_: calls.append("before"))
    model[1].register_forward_hook(lambda *_: calls.append("after"))
    model[1].register_full_backward_hook(lambda *_: calls.append("backward"))
    flags = [layer.training for layer in model.modules()]

    convert(model)(X).sum().backward()
    assert calls == ["before", "after", "backward"]
    assert [layer.training for layer in model.modules()] == flags
    assert model[1].weight.grad is None
    handle.remove()
    revert(model)(X)
    assert calls[3:] == ["after"]


def test_layers_that_compute_in_their_own_way_are_left_alone():
    class Shifted(nn.InstanceNorm2d):
        def _apply_instance_norm(self, input):
            return super()._apply_instance_norm(input) + 1

    patched = nn.LayerNorm(5)
    patched.forward = torch.neg
    model = nn.ModuleList([Doubled(5), Shifted(4), patched, nn.LazyBatchNorm2d()])
    with pytest.warns(UserWarning, match="nothing in the ModuleList was converted"):
        convert(model)
    assert (report(model).converted, report(model).total) == (0, 4)


def test_a_subclass_without_its_own_forward_is_converted_and_keeps_its_class():
    plain = randomized(Named("first"))
    fast = converted_twin(plain)
    assert type(fast) is Named
    assert_agree(outcome(fast, X), outcome(plain, X))
    assert runs_on_fastnorm(fast, X)


@pytest.mark.parametrize(("name", "value"), [("eps", 0.5), ("momentum", 0.9), ("momentum", None)])
def test_torchs_layers_follow_a_new_setting_on_the_kernels(name, value):
    plain = randomized(Named("first"))
    fast = converted_twin(plain)
    for layer in (plain, fast):
        layer(X)
        setattr(layer, name, value)
    assert_agree(outcome(fast, X), outcome(plain, X))
    assert runs_on_fastnorm(fast, X)


def test_the_report_says_where_torch_never_calls_a_layer():
    def encoder(batch_first):
        block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        return convert(nn.TransformerEncoder(block, 2, nn.LayerNorm(8), False))

    found = report(encoder(True))
    assert [(len(row.names), row.reason) for row in found.rows] == [
        (4, "only in training: torch's fused inference never calls it"),
        (1, None),
    ]
    assert found.converted == 5
    assert [row.reason for row in report(encoder(False)).rows] == [None]


def test_pruned_and_parametrized_layers():
    def build():
        torch.manual_seed(0)
        model = every_norm()
        # Not a whole channel: the next norm would magnify the rounding in that constant.
        prune.l1_unstructured(model[9], "weight", 1)
        for index in (7, 11):
            parametrize.register_parametrization(model[index], "weight", nn.Softplus())
        return model

    fast, plain = convert(build()), build()
    assert all(runs_on_fastnorm(fast[index], X) for index in (7, 9, 11))
    assert_agree(copy.deepcopy(fast[7])(X), plain[7](X))
    assert_agree(outcome(fast, X), outcome(plain, X))
    parametrize.remove_parametrizations(fast[7], "weight")
    assert runs_on_fastnorm(fast[7], X)
    parametrize.remove_parametrizations(revert(fast)[11], "weight")
    assert type(fast[11]) is nn.RMSNorm


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_converted_models_pickle_and_copy(duplicate):
    fused = fastnorm.torch.LayerNorm2d(4, activation="gelu").double()
    model = convert(nn.Sequential(every_norm(), Named("kept"), fused))
    model(X)
    twin = duplicate(model)
    assert classes(twin) == classes(model)
    assert twin[1].label == "kept"
    assert twin[1].weight is not model[1].weight
    assert_agree(outcome(twin, X), outcome(model, X))


def test_revert_keeps_layers_that_torch_lacks():
    package = fastnorm.torch
    model = nn.Sequential(package.LayerNorm2d(4), package.GroupNorm(2, 4, activation="silu"))
    before = classes(model)
    assert classes(revert(model)) == before


def test_convert_sync_batchnorm_changes_only_the_batch_norms():
    fused = fastnorm.torch.BatchNorm1d(4, activation="relu")
    model = nn.Sequential(nn.BatchNorm2d(4), fused, Named("kept"), nn.GroupNorm(2, 4))
    group = object()
    assert SyncBatchNorm.convert_sync_batchnorm(model, group) is model
    assert all(isinstance(layer, SyncBatchNorm) for layer in model[:2])
    assert type(model[2]) is Named
    assert all(layer.process_group is group for layer in model[:3])
    assert (model[1].activation, model[2].label) == ("relu", "kept")
    assert type(model[3]) is nn.GroupNorm
    with pytest.warns(UserWarning, match=r"no longer synchronize: 2 \(Named\)$"):
        assert type(revert(model)[0]) is nn.SyncBatchNorm


def test_convert_sync_batchnorm_names_the_layers_that_it_cannot_change():
    class Clamped(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).clamp(-9, 9)

    model = nn.ModuleDict({"own": Clamped(4), "late": nn.LazyBatchNorm2d(), "ok": Named("ok")})
    with pytest.warns(UserWarning, match=r": own \(Clamped\), late \(LazyBatchNorm2d\)\. "):
        SyncBatchNorm.convert_sync_batchnorm(model)


@pytest.mark.parametrize(
    "skip", [nn.GroupNorm, (nn.GroupNorm, nn.ReLU), [nn.GroupNorm], lambda name, _: name == "7"]
)
def test_skipped_layers_are_left_alone_and_reported(skip):
    found = report(convert(every_norm(), skip=skip))
    assert (found.converted, found.total) == (5, 6)
    assert [row for row in found.rows if row.reason] == [
        ("GroupNorm", ("7",), "skipped, or not yet converted")
    ]


@pytest.mark.parametrize("skip", ["GroupNorm", 3, lambda name, _: 1 / (name != "9") < 0])
def test_a_bad_skip_changes_nothing(skip):
    model = every_norm()
    with pytest.raises((TypeError, ZeroDivisionError), match=r"skip is|division"):
        convert(model, skip=skip)
    assert report(model).converted == 0


def test_converting_nothing_warns_and_says_why():
    with pytest.warns(UserWarning, match="it has no norm layers"):
        convert(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="Doubled +1 +no: its results or gradients"):
        convert(nn.Sequential(Doubled(5)))


def test_a_sharded_layer_reverts_and_converts_again(tmp_path, monkeypatch):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        plain = randomized(nn.LayerNorm(5).double())
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        layer = fully_shard(converted_twin(plain), mesh=mesh)
        for swap, is_converted in [(revert, False), (convert, True)]:
            assert isinstance(swap(layer), FSDPModule)
            assert report(layer).converted == is_converted
            assert_agree(layer(X), plain(X))
    finally:
        torch.distributed.destroy_process_group()


def test_without_torch_the_import_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; import fastnorm; import fastnorm.torch"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "fastnorm.torch needs PyTorch" in result.stderr
