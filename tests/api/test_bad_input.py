"""A bad argument gets a ValueError or TypeError that names it, and nothing is written."""

import re
from collections import deque
from itertools import permutations, product

import numpy as np
import pytest

import fastnorm
from tests.support.bounds import assert_same_bits
from tests.support.calls import (
    CALLS,
    SHAPE,
    arguments,
    arrays,
    each_call,
    leader,
    mapped,
    on_host,
    run,
    targets,
    values,
)


def refused(call, changes, error, message, convert=np.copy):
    """After a good call, which must not soften the checks."""
    __tracebackhide__ = True
    run(call, mapped(convert, arguments(call)))
    given = mapped(convert, arguments(call))
    changes = changes(given) if callable(changes) else changes
    with pytest.raises(error, match=message):
        run(call, given | changes)
    for name in arrays(call):
        assert_same_bits(on_host(given[name]), CALLS[call][name], name)


def naming(name, reason=""):
    return rf"^(an entry of )?{re.escape(name)} .*{reason}"


BAD_ARRAYS = {
    "complex": (lambda a: a.astype(complex), TypeError, "must be real"),
    "masked": (np.ma.array, TypeError, "numpy.ma"),
    "objects": (lambda a: a.astype(object), TypeError, "object"),
    "text": (lambda a: a.astype(str), TypeError, "str"),
    "dates": (lambda a: np.zeros(a.shape, "M8[s]"), TypeError, "datetime"),
    "generator": (iter, TypeError, ""),
    "ragged": (lambda a: [[1], [2, 3]], (TypeError, ValueError), "list"),
}


@each_call
@pytest.mark.parametrize("kind", BAD_ARRAYS)
def test_what_is_no_array_of_real_numbers(call, kind):
    if (call, kind) == ("moments", "masked"):
        pytest.skip("moments takes numpy.ma; see tests/data")
    spoil, error, reason = BAD_ARRAYS[kind]
    for name in arrays(call):
        refused(call, {name: spoil(CALLS[call][name])}, error, naming(name, reason))


@each_call
def test_none_where_an_array_is_needed(call):
    optional = ("weight", "bias", "mask", "out", "total_out", "dtotal")
    for name in set(arrays(call)) - set(optional):
        refused(call, {name: None}, (TypeError, ValueError), re.escape(name))


@each_call
def test_no_shape_is_broadcast_or_reshaped(call):
    for name in set(arrays(call)) - {leader(call), "mask"}:
        good = CALLS[call][name]
        scalars = [] if name.endswith(".count") else [np.array(good.flat[0])]
        for bad in good[None], good[..., :1], good[..., 1:], *scalars:
            shapes = f"{re.escape(str(bad.shape))}.*{re.escape(str(good.shape))}"
            refused(call, {name: bad.copy()}, ValueError, naming(name, shapes))


@pytest.mark.parametrize("call", [call for call in CALLS if "mask" in CALLS[call]])
def test_masks(call):
    for mask, error, reason in [
        (np.ones((3, 5), bool), ValueError, "add axes of size 1"),
        (True, ValueError, "rank"),
        (np.ones((3, 2, 5), bool), ValueError, "1 or"),
        (np.ones((0, 1, 1), bool), ValueError, "1 or"),
        (np.ones((3, 1, 5)), TypeError, "float64.*bool"),
    ]:
        refused(call, {"mask": mask}, error, naming("mask", reason))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def overlapping_itself(array, share):
    strides = [*array.strides[:-1], int(array.itemsize * share)]
    return np.ndarray(array.shape, array.dtype, array.copy(), strides=strides)


@each_call
def test_a_target_is_never_converted(call):
    for name in targets(call):
        good = CALLS[call][name]
        for bad, error, reason in [
            (good.tolist(), TypeError, "list"),
            (memoryview(good.copy()), TypeError, "memoryview"),
            (good.astype(np.int32), TypeError, "int32.*float"),
            (read_only(good), ValueError, "read-only"),
            (overlapping_itself(good, 0), ValueError, "share memory"),
            (overlapping_itself(good, 0.5), ValueError, "share memory"),
        ]:
            refused(call, {name: bad}, error, naming(name, reason))
        if "out" in name:
            refused(call, {name: good.astype(float)}, TypeError, naming(name, "float64.*float32"))


@each_call
def test_two_targets_must_not_share_memory(call):
    for index, name in enumerate(targets(call)):
        for other in targets(call)[:index]:
            memory = np.zeros(100, np.float32)
            views = {
                each: np.ndarray(CALLS[call][each].shape, np.float32, memory, offset)
                for each, offset in ((name, 0), (other, 8))
            }
            refused(call, views, ValueError, f"(?=.*{name})(?=.*{other}).*shares memory")
            assert not memory.any()


NOT_NUMBERS = [None, "1", 1j, True, [0.5], np.ones(1)]
NOT_FINITE = [np.nan, np.inf, -np.inf, 10**400]
NOT_INTEGERS = [1.0, "1", True, np.True_, np.array(1.0)]
NOT_FLAGS = [None, "False", 2, 0.0, [], np.ones(2, bool)]
BAD_OPTIONS = {  # what gives a TypeError, and what a ValueError
    "eps": (NOT_NUMBERS, [*NOT_FINITE, -1e-30]),
    "momentum": (NOT_NUMBERS, [*NOT_FINITE, -0.1, 1.1]),
    "negative_slope": (NOT_NUMBERS, NOT_FINITE),
    "axis": ([*NOT_INTEGERS, (0, 2.0), [[0]], (None,)], [3, -4, (0, 3), (2, -1), 10**30]),
    "channel_axis": ([*NOT_INTEGERS, None, (1,)], [3, -4, 10**30]),
    "num_groups": ([*NOT_INTEGERS, None], [0, -2, 3, 8, 10**30]),
    "activation": ([np.tanh, True, ["relu"]], ["ReLU", "none", ""]),
    "eps_mode": ([0, ["inside_sqrt"]], ["inside", None]),
    "needs": ([None, True, np.array(True), "yes", (1, 1, None)], [(), (True,) * 2, (True,) * 4]),
    "training": (NOT_FLAGS, []),
    "unbiased": (NOT_FLAGS, []),
    "return_stats": (NOT_FLAGS, []),
    "normalize_variance": (NOT_FLAGS, []),
    "stats.frozen": (NOT_FLAGS, []),
}


@each_call
def test_options(call):
    for name, good in CALLS[call].items():
        if good is not None and name not in arrays(call):
            for error, cases in zip((TypeError, ValueError), BAD_OPTIONS[name], strict=True):
                for bad in cases:
                    refused(call, {name: bad}, error, naming(name))


@each_call
def test_a_tuple_is_no_record(call):
    for record in {name.split(".")[0] for name in CALLS[call] if "." in name}:
        refused(call, {record: (values(0), values(1))}, TypeError, naming(record, "fastnorm"))


@pytest.mark.parametrize(
    ("call", "changes", "message"),
    [
        ("instance_norm", {"channel_axis": 0}, "^channel_axis is 0.*batch"),
        ("group_norm", {"channel_axis": -3}, "^channel_axis is -3.*batch"),
        ("group_moments", {"channel_axis": 0}, "^channel_axis is 0.*batch"),
        ("instance_norm", {"x": values(0, 4)}, r"^x has shape \(4,\)"),
        ("group_norm", {"x": values(0, (3, 0, 5)), "num_groups": 10**30}, "^num_groups"),
        ("batch_norm", {"weight": values(0, (3, 4))}, "^weight"),
        ("batch_norm", {"running_var": None}, "both or neither"),
        ("batch_norm:inference", {"running_mean": None}, "both or neither"),
        ("batch_norm:moments", {"moments.count": -1}, "^moments.count"),
        ("batch_norm_backward:sums", {"sums.count": 2**63}, "^sums.count"),
        ("rms_norm_backward", {"stats.mean": values(0, (3, 4))}, "^stats.mean"),
        ("layer_norm_backward", {"needs": (False, True, True)}, r"^out .*needs\[0\]"),
    ],
)
def test_arguments_that_do_not_fit_each_other(call, changes, message):
    refused(call, changes, ValueError, message)


@each_call
@pytest.mark.parametrize("kind", ["gradient", "meta", "sparse", "complex", "float8"])
def test_tensors_that_cannot_be_used(call, kind):
    torch = pytest.importorskip("torch")
    spoil, error, reason = {
        "gradient": (lambda t: t.float().requires_grad_(), ValueError, r"fastnorm\.torch"),
        "meta": (lambda t: t.to("meta"), ValueError, "meta"),
        "sparse": (torch.Tensor.to_sparse, TypeError, "sparse"),
        "complex": (torch.Tensor.cfloat, TypeError, "must be real"),
        "float8": (lambda t: t.to(torch.float8_e5m2), TypeError, "float8"),
    }[kind]
    for name in arrays(call):
        changes = {name: spoil(torch.tensor(CALLS[call][name]))}
        refused(call, changes, error, naming(name, reason), torch.tensor)


@each_call
@pytest.mark.parametrize("left", [0, 4])
@pytest.mark.parametrize("offset", [0, 64])
def test_tensors_whose_storage_was_freed_or_shrunk(call, left, offset):
    torch = pytest.importorskip("torch")
    for name in arrays(call):
        good = torch.tensor(CALLS[call][name])
        memory = good.new_zeros(offset + good.numel())
        tensor = memory[offset:].view(good.shape)
        memory.untyped_storage().resize_(left)
        for given in [tensor] if name in targets(call) else [tensor, [tensor]]:
            refused(call, {name: given}, ValueError, naming(name, "storage"), torch.tensor)


def test_an_expanded_tensor_cannot_be_written():
    expanded = pytest.importorskip("torch").zeros(1).expand(SHAPE)
    refused("layer_norm", {"out": expanded}, ValueError, "^out .*share memory")


TRACERS = ["jit", "fx", "make_fx", "pre_dispatch", "fake", "export"]
TRANSFORMS = ["dual", "jvp", "vmap", "grad", "functionalize"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["x", "weight"])
@pytest.mark.parametrize("tracer", TRACERS + TRANSFORMS)
def test_tracers_and_transforms_are_sent_to_the_torch_layer(tracer, name):
    torch = pytest.importorskip("torch")
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    class Model(torch.nn.Module):
        def forward(self, t):
            return fastnorm.layer_norm(**{"x": np.ones(5, np.float32), name: t})

    def dual():
        with forward_ad.dual_level():
            f(forward_ad.make_dual(t, t))

    f, t = Model().forward, torch.arange(5.0)
    trace = {
        "jit": lambda: torch.jit.trace(Model(), t),
        "dual": dual,
        "jvp": lambda: torch.func.jvp(f, (t,), (t,)),
        "vmap": lambda: torch.vmap(f)(t[None]),
        "grad": lambda: torch.func.grad(f)(t),
        "functionalize": lambda: torch.func.functionalize(f)(t),
        "fx": lambda: torch.fx.symbolic_trace(Model()),
        "make_fx": lambda: make_fx(Model())(t),
        "pre_dispatch": lambda: make_fx(Model(), pre_dispatch=True)(t),
        "fake": lambda: make_fx(Model(), tracing_mode="fake")(t),
        "export": lambda: torch.export.export(Model(), (t,)),
    }[tracer]
    with pytest.raises((TypeError, ValueError), match=naming(name, r"fastnorm\.torch")):
        trace()


GAP = np.ma.array([1.0, 3.0, -999.0], mask=[0, 0, 1])


class MaskBeside:
    """As Astropy's containers are."""

    def __init__(self):
        self.mask = GAP.mask

    def __array__(self, dtype=None, copy=None):
        return GAP.data


@pytest.mark.parametrize("x", [[GAP], ([GAP.data], [GAP]), list(GAP), deque([GAP]), MaskBeside()])
def test_a_mask_inside_a_container_is_not_dropped(x):
    with pytest.raises(TypeError, match=naming("x", "mask")):
        fastnorm.mvn(x, axis=-1)


def test_a_mask_that_hides_nothing_is_no_obstacle():
    x = MaskBeside()
    x.mask = np.zeros(3, bool)
    assert_same_bits(fastnorm.mvn(x, axis=0), fastnorm.mvn(GAP.data, axis=0))


def test_a_list_that_holds_itself_is_refused_at_once():
    x = []
    x += [x, x]
    with pytest.raises(ValueError, match=naming("x", "nested")):
        fastnorm.layer_norm(x)


def test_a_mask_inside_dask_is_not_dropped():
    lazy = pytest.importorskip("dask.array").from_array(GAP)
    for x in lazy, [lazy]:
        with pytest.raises(TypeError, match=naming("x", "mask")):
            fastnorm.mvn(x, axis=-1)


def test_a_container_of_other_things_is_named_with_a_way_out():
    class Nifti1Image:
        def get_fdata(self): ...

    for x, message in [
        (pytest.importorskip("scipy.sparse").eye_array(3).tocsr(), r"csr_array.*x\.toarray\(\)"),
        (pytest.importorskip("pandas").DataFrame({"a": [1], "b": "x"}), "DataFrame.*select_dtypes"),
        (Nifti1Image(), r"Nifti1Image.*x\.get_fdata\(\)"),
        ({1: 2}, "dict.*pass a NumPy"),
    ]:
        with pytest.raises(TypeError, match=f"^x is a {message}"):
            fastnorm.layer_norm(x)


@pytest.mark.parametrize("count", [-0.5, -1, np.nan, np.inf, 2**63])
def test_a_count_is_finite_and_not_negative(count):
    for given in count, np.full(4, count):
        refused(
            "batch_norm:moments",
            {"moments.count": given},
            ValueError,
            "^moments.count is .*must be a number that is",
        )
        refused(
            "batch_norm_backward:sums",
            {"sums.count": given},
            ValueError,
            "^sums.count is .*must be a number that is",
        )
        with pytest.raises(ValueError, match=r"^parts\[1\].count is .*must be a number that is"):
            fastnorm.merge_moments([PART, fastnorm.Moments(given, PART.mean, PART.var)])
        with pytest.raises(ValueError, match=r"count is .*must be a number that is"):
            fastnorm.GradSums(1, PART.mean, PART.var) + fastnorm.GradSums(
                given, PART.mean, PART.var
            )


def test_a_producer_that_fails_is_named():
    torch = pytest.importorskip("torch")

    class Producer:
        __dlpack__ = torch.ones(5).to_sparse().__dlpack__

    for weight in Producer(), [torch.ones((), requires_grad=True)] * 5:
        refused(
            "layer_norm",
            {"weight": weight},
            ValueError,
            "^weight .*(cannot be read|requires a gradient)",
        )


def test_nothing_moves_between_devices(device):
    if device.kind in ("cpu", "torch-cpu"):
        pytest.skip("needs a second device")
    for call, (stray, rest) in product(CALLS, permutations([np.copy, device.put])):
        for name in set(arrays(call)) - {leader(call)}:
            given = mapped(rest, arguments(call)) | {name: stray(CALLS[call][name])}
            with pytest.raises(ValueError, match=naming(name, "is on .* must be on")):
                run(call, given)


CUBE, VECTOR, MASK = values(0, (4, 4, 4)), values(1, 4), values(2, (4, 1, 4)) > 25
FUSED = {"weight": VECTOR, "mask": MASK, "activation": "leaky_relu"}
NORMS = {
    "batch_norm": FUSED | {"bias": VECTOR},
    "instance_norm": FUSED | {"bias": VECTOR},
    "group_norm": FUSED | {"bias": VECTOR, "num_groups": 4},
    "layer_norm": FUSED | {"bias": VECTOR, "axis": 2},
    "rms_norm": FUSED | {"axis": 2},
    "mvn": {"mask": MASK, "axis": 2},
}
FUSION_CHANGES = [{"weight": None}, {"activation": "relu"}, {"negative_slope": 0.2}]
CHANGES = {
    "batch_norm": [*FUSION_CHANGES, {"bias": None}, {"channel_axis": 2}],
    "instance_norm": [*FUSION_CHANGES, {"bias": None}, {"channel_axis": 2}],
    "group_norm": [*FUSION_CHANGES, {"bias": None}, {"channel_axis": 2}, {"num_groups": 2}],
    "layer_norm": [*FUSION_CHANGES, {"bias": None}, {"axis": 1}],
    "rms_norm": [*FUSION_CHANGES, {"axis": 1}],
    "mvn": [{"axis": 1}, {"normalize_variance": False}, {"eps": 1}, {"eps_mode": "outside_sqrt"}],
}


def stats_of(norm, options):
    return getattr(fastnorm, norm)(CUBE, **options, return_stats=True)[1]


def backward(norm, stats, options):
    return getattr(fastnorm, f"{norm}_backward")(CUBE, CUBE, stats, **options)


@pytest.mark.parametrize("norm", NORMS)
def test_backward_must_repeat_the_forward_call(norm):
    """The axes are equally long, so that no shape gives the mistake away."""
    for change in [*CHANGES[norm], {"mask": None}]:
        pair = NORMS[norm], NORMS[norm] | change
        for first, second in pair, pair[::-1]:
            backward(norm, stats_of(norm, second), second)
            with pytest.raises(ValueError, match=naming(*change, "forward call")):
                backward(norm, stats_of(norm, first), second)


@pytest.mark.parametrize("norm", NORMS)
def test_stats_of_another_operator(norm):
    for other in NORMS.keys() - {norm}:
        with pytest.raises(ValueError, match=f"'{norm}' here.*'{other}'"):
            backward(norm, stats_of(other, NORMS[other]), NORMS[norm])


def test_what_is_no_mismatch():
    stats = stats_of("layer_norm", {"axis": (2, 1), "negative_slope": 0.5})
    expected = backward("layer_norm", stats, {"axis": (2, 1), "negative_slope": 0.5}).dx
    assert_same_bits(backward("layer_norm", stats, {"axis": [-2, -1]}).dx, expected)
    built = fastnorm.Stats(stats.mean, stats.rstd)
    assert_same_bits(backward("mvn", built, {"axis": (1, 2)}).dx, expected)


PART = fastnorm.moments(values(0), axis=(0, 2))


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ([], ValueError, "^parts is empty"),
        (PART, TypeError, "^parts is a Moments"),
        ([PART, (1, 2, 3)], TypeError, r"^parts\[1\]"),
        ([PART, fastnorm.moments(values(0))], ValueError, r"^parts\[1\].mean has shape"),
        ([PART, fastnorm.Moments(-1, PART.mean, PART.var)], ValueError, r"^parts\[1\].count"),
        ([fastnorm.Moments([1], PART.mean, PART.var)], ValueError, r"^parts\[0\].count"),
        ([fastnorm.Moments(1, PART.mean, None)], TypeError, r"^parts\[0\].var"),
    ],
)
def test_parts_that_cannot_be_merged(parts, error, message):
    with pytest.raises(error, match=message):
        fastnorm.merge_moments(parts)


def test_sums_that_cannot_be_added():
    good = {"count": [1, 1], "dy": [1.0, 2.0], "dy_xhat": [1.0, 2.0]}
    for name in good:
        with pytest.raises(ValueError, match=f"{name} has shape"):
            fastnorm.GradSums(**good) + fastnorm.GradSums(**good | {name: [1]})
    for other in 1, PART:
        with pytest.raises(TypeError, match="unsupported operand"):
            fastnorm.GradSums(**good) + other
