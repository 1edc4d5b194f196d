"""The modules, against the torch layers that they stand in for."""

import ast
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastnorm.torch
from fastnorm.torch import functional
from tests.torch.cases import SHAPE, assert_agree, channels_last, outcome, padding_mask, randomized

TRACKED = {"affine": True, "track_running_stats": True}
LAYERS = [
    ("BatchNorm1d", (4,), {}, (6, 4)),
    ("BatchNorm1d", (4,), {"momentum": None}, (3, 4, 5)),
    ("BatchNorm1d", (4,), {"momentum": None, "track_running_stats": False}, (3, 4, 5)),
    ("BatchNorm2d", (4, 1e-2, 0.3), {}, SHAPE),
    ("BatchNorm2d", (4,), {"affine": False}, SHAPE),
    ("BatchNorm2d", (4,), {"bias": False}, SHAPE),
    ("BatchNorm3d", (4,), {}, (*SHAPE, 2)),
    ("SyncBatchNorm", (4, 1e-2, 0.3), {}, SHAPE),
    ("InstanceNorm1d", (4,), {}, (3, 4, 5)),
    ("InstanceNorm1d", (4,), TRACKED, (4, 5)),
    ("InstanceNorm2d", (4, 1e-2, 0.3), TRACKED, SHAPE),
    ("InstanceNorm2d", (4,), TRACKED | {"momentum": None}, SHAPE),
    ("InstanceNorm2d", (4,), {"affine": True, "bias": False}, SHAPE[1:]),
    ("InstanceNorm3d", (4,), {"track_running_stats": True}, (*SHAPE, 2)),
    ("InstanceNorm3d", (3,), {}, SHAPE),
    ("GroupNorm", (2, 4, 1e-2), {}, SHAPE),
    ("GroupNorm", (2, 6), {"affine": False}, (3, 6)),
    ("LayerNorm", (5, 1e-2), {}, SHAPE),
    ("LayerNorm", ([2, 5],), {"bias": False}, SHAPE),
    ("LayerNorm", (5,), {"elementwise_affine": False}, (5,)),
    ("RMSNorm", (5, 1e-2), {}, SHAPE),
    ("RMSNorm", ([2, 5],), {"elementwise_affine": False}, SHAPE),
]
NAMES = sorted({name for name, *_ in LAYERS})


@pytest.mark.parametrize(("name", "arguments", "options", "shape"), LAYERS)
def test_a_layer_trains_and_evaluates_as_torchs_does(name, arguments, options, shape, place):
    if not options.keys() <= inspect.signature(getattr(nn, name)).parameters.keys():
        pytest.skip("this release of torch lacks the option")
    mine, torchs = (
        getattr(package, name)(*arguments, **options, device=place, dtype=torch.float64)
        for package in (fastnorm.torch, nn)
    )
    assert repr(mine) == repr(torchs)
    assert_agree(mine.state_dict(), torchs.state_dict())
    mine.load_state_dict(randomized(torchs).state_dict())
    for training in (True, True, False, True):
        x = torch.randn(shape).to(place, torch.float64)
        assert_agree(outcome(mine.train(training), x), outcome(torchs.train(training), x))
        with torch.no_grad():
            assert_agree(mine(x), torchs(x))


@pytest.mark.parametrize("name", NAMES)
def test_a_layer_is_torchs_with_more_keywords(name):
    mine, torchs = getattr(fastnorm.torch, name), getattr(nn, name)
    assert issubclass(mine, nn.modules.batchnorm._BatchNorm if "Sync" in name else torchs)
    described = [
        [(p.name, p.default, p.kind) for p in inspect.signature(cls).parameters.values()]
        for cls in (mine, torchs)
    ]
    assert described[0][: len(described[1])] == described[1]


@pytest.mark.parametrize("cls", [fastnorm.torch.BatchNorm2d, fastnorm.torch.InstanceNorm2d])
@pytest.mark.parametrize("training", [True, False])
def test_tracking_can_be_switched_off_later(cls, training):
    mine = randomized(cls(4, **TRACKED).double().train(training))
    torchs = getattr(nn, cls.__name__)(4, **TRACKED).double().train(training)
    torchs.load_state_dict(mine.state_dict())
    mine.track_running_stats = torchs.track_running_stats = False
    x = torch.randn(SHAPE).double()
    assert_agree(outcome(mine, x), outcome(torchs, x))


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_layer_norm_2d_normalizes_the_channels(layout, place):
    mine = randomized(fastnorm.torch.LayerNorm2d(4).to(place, torch.float64))
    x = layout(torch.randn(SHAPE).to(place, torch.float64))

    def by_torch(x):
        moved = nn.functional.layer_norm(x.movedim(-3, -1), [4], mine.weight, mine.bias)
        return moved.movedim(-1, -3)

    assert_agree(outcome(mine, x), outcome(mine, x, by_torch))
    assert_agree(mine(x[0]), by_torch(x[0]))
    assert mine(x).stride() == x.stride()
    assert mine.to("meta")(x.to("meta")).shape == SHAPE


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("BatchNorm2d", [4]),
        ("SyncBatchNorm", [4]),
        ("InstanceNorm2d", [4]),
        ("GroupNorm", [2, 4]),
        ("LayerNorm", [5]),
        ("LayerNorm2d", [4]),
        ("RMSNorm", [5]),
    ],
)
def test_an_activation_follows_the_norm(name, arguments):
    cls = getattr(fastnorm.torch, name)
    fused = cls(*arguments, activation="leaky_relu", negative_slope=0.2).double()
    apart = nn.Sequential(cls(*arguments).double(), nn.LeakyReLU(0.2))
    x = torch.randn(SHAPE).double()
    assert_agree(fused(x), apart(x))
    assert repr(fused).endswith("activation='leaky_relu', negative_slope=0.2)")
    with pytest.raises(ValueError, match="activation is 'elu'"):
        cls(*arguments, activation="elu")


def test_forward_takes_a_mask():
    x = torch.randn(SHAPE)
    mask, package = padding_mask(x), fastnorm.torch
    by_instance = functional.instance_norm(x, mask=mask)
    for layer, expected in [
        (package.BatchNorm2d(4), functional.batch_norm(x, None, None, mask=mask)),
        (package.InstanceNorm2d(4), by_instance),
        (package.GroupNorm(2, 4), functional.group_norm(x, 2, mask=mask)),
        (package.LayerNorm(5), functional.layer_norm(x, [5], mask=mask)),
        (package.RMSNorm(5), functional.rms_norm(x, [5], mask=mask)),
        (package.LayerNorm2d(4), functional.mvn(x, axis=1, eps=1e-5, mask=mask)),
    ]:
        torch.testing.assert_close(layer(x, mask), expected)
    torch.testing.assert_close(package.InstanceNorm2d(4)(x[1], mask[1]), by_instance[1])


@pytest.mark.parametrize(
    ("layer", "shape", "cause"),
    [
        (fastnorm.torch.BatchNorm2d(4), (3, 4, 5), "4D input"),
        (fastnorm.torch.BatchNorm2d(3), SHAPE, "weight|running_mean"),
        (fastnorm.torch.SyncBatchNorm(4), (4,), "2D input"),
        (fastnorm.torch.InstanceNorm1d(4), SHAPE, "3D input"),
        (fastnorm.torch.InstanceNorm2d(3, **TRACKED), SHAPE, "num_features is 3"),
        (fastnorm.torch.LayerNorm(4), SHAPE, "normalized_shape"),
        (fastnorm.torch.LayerNorm2d(5), SHAPE, r"\(N, C, H, W\)"),
    ],
    ids=str,
)
def test_a_wrong_shape_is_refused_and_changes_no_state(layer, shape, cause):
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    with pytest.raises(ValueError, match=cause):
        layer(torch.randn(shape))
    assert_agree(dict(layer.state_dict()), before)


def test_instance_norm_without_parameters_only_warns_of_other_channels():
    with pytest.warns(UserWarning, match="num_features is 3"):
        assert fastnorm.torch.InstanceNorm2d(3)(torch.randn(SHAPE)).shape == SHAPE


def test_a_cumulative_average_counts_a_checkpoints_second_run_as_torch_does():
    layer = fastnorm.torch.BatchNorm1d(1, momentum=None)
    for mean in (0.0, 10.0, 50.0):
        x = torch.tensor([[mean - 1], [mean + 1]], requires_grad=True)
        checkpoint(layer, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(layer.running_mean, torch.tensor([20.0]))


def test_a_new_thread_follows_torchs_thread_count():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fastnorm.torch.LayerNorm(5), torch.ones(5)).result()
            assert pool.submit(fastnorm.get_num_threads).result() == 1
    finally:
        torch.set_num_threads(before)


def test_the_profiler_lists_a_norm_in_inference():
    layer, x = fastnorm.torch.GroupNorm(2, 4), torch.randn(SHAPE)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.no_grad(), torch.profiler.profile(activities=activities) as recorded:
        layer(x)
    assert "fastnorm::group_norm" in [event.name for event in recorded.events()]


def test_private_names_of_torchs_stand_in_one_file():
    folder = Path(fastnorm.torch.__file__).parent
    for path in set(folder.rglob("*.py")) - {folder / "_internals.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Attribute):
                is_ours = node.attr == "_replace" or getattr(node.value, "id", None) == "self"
                names = [] if is_ours or node.attr == "_by_torch" else [node.attr]
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            private = {name for name in names if re.match("_[^_]", name)}
            assert not private, f"{path.name}:{node.lineno}"
