"""The C API gives the same bits as the Python functions."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnorm
from fastnorm import capi
from tests.support import reference
from tests.support.bounds import assert_same_bits
from tests.support.capi_caller import code, new_options, sizes, succeed
from tests.support.devices import Cpu
from tests.support.inputs import F16, F32, F64, FLOATS, random_mask, uniform
from tests.support.interpreters import CHECKOUT, ROOT
from tests.support.problems import (
    ACTIVATIONS,
    NORMS,
    SIX_NORMS,
    Result,
    build,
    each,
    reduction,
)

pytestmark = pytest.mark.cpu_only

PYTHON = Cpu("the instruction set in use")
SHAPES = {"first": (3, 12, 5, 7), "last": (3, 5, 7, 12)}
DEFAULTS = {
    "channel_axis": 1,
    "training": False,
    "momentum": 0.1,
    "unbiased": True,
    "normalize_variance": True,
    "eps_mode": "inside_sqrt",
    "activation": "no_activation",
    "negative_slope": 0.01,
}


def dense(norm, shape, dtype=F32, **options):
    return build(norm, shape, tuple(range(len(shape))), dtype, **options)


def images(norm, layout, dtype=F32, shape=None, **options):
    shape = shape or SHAPES[layout]
    channel_axis = 1 if layout == "first" else -1
    if "layer" in norm or "rms" in norm:
        options["axis"] = channel_axis
    elif "mvn" in norm:
        options["axis"] = (2, 3) if layout == "first" else (1, 2)
    else:
        options["channel_axis"] = channel_axis
    if norm == "group":
        options["num_groups"] = 4
    return dense(norm, shape, dtype, **options)


def blank(like, dtype=None):
    return None if like is None else np.full(like.shape, np.nan, dtype or like.dtype)


def arguments_of(problem):
    """All that the C functions of a problem share, and the arrays that its options point to."""
    x, weight, bias = problem.x, problem.weight, problem.bias
    given = DEFAULTS | {"eps": 1e-9 if problem.function == "mvn" else 1e-5} | problem.options
    parameter = bias if weight is None else weight
    setters = {
        "activation": given | {"activation": getattr(capi, given["activation"].upper())},
        "per_sample_parameters": {
            "per_sample": "axis" not in given and parameter is not None and parameter.ndim == 2
        },
    }
    if "mask" in given:
        setters["mask"] = {"mask": given["mask"], "mask_shape": sizes(*given["mask"].shape)}
    if "moments" in given:
        setters["moments"] = {k: getattr(given["moments"], k) for k in ("count", "mean", "var")}
    running = {k: given[k].copy() for k in ("running_mean", "running_var") if k in given}
    return (
        given
        | running
        | {
            "x": x,
            "dtype": code(x),
            "rank": x.ndim,
            "shape": sizes(*x.shape),
            "axes": sum(1 << a for a in reference.reduced_axes(given.get("axis"), x.ndim)),
            "weight": weight,
            "bias": bias,
            "parameter_dtype": code(parameter),
            "running_dtype": code(running.get("running_mean")),
            "eps_mode": getattr(capi, given["eps_mode"].upper()),
            "frozen": problem.frozen and "moments" not in given,
            "options": new_options(**setters),
            "setters": setters,
        }
    )


def run_in_c(problem, in_place=False, backward=True):
    """Like Problem.run."""
    arguments = arguments_of(problem)
    split, axes, _ = reduction(problem.function, problem.x.shape, problem.options)
    rstd = np.full([n for a, n in enumerate(split) if a not in axes], np.nan)
    result = Result(y=blank(problem.dy), rstd=rstd, total=None)
    result.mean = None if "rms" in problem.function else blank(rstd)
    inputs = {}
    if problem.residual is not None:
        result.total = blank(problem.x, reference.total_type(problem.x, problem.residual))
        inputs = {"residual": problem.residual, "residual_dtype": code(problem.residual)}
    if in_place:
        inputs["x"] = result.y = problem.x.copy()
        if problem.residual is not None:
            inputs["residual"] = result.total = problem.residual.copy()
    succeed(problem.function, **arguments | inputs | vars(result))
    if arguments["training"]:
        result.running_mean = arguments["running_mean"]
        result.running_var = arguments["running_var"]
    if backward:
        normalized = problem.x if problem.residual is None else result.total
        result.dx = problem.dy.copy() if in_place else blank(normalized)
        result.dweight, result.dbias = blank(problem.weight), blank(problem.bias)
        inputs = {"dy": result.dx if in_place else problem.dy, "dtotal": problem.dtotal}
        inputs["total_dtype"] = code(result.total)
        succeed(f"{problem.function}_backward", **arguments | inputs | vars(result))
    return result


def check(problem, device, **how):
    run_in_c(problem, **how).assert_same_bits(problem.run(device))


@each("dtype", FLOATS)
@each("layout", SHAPES)
@each("norm", NORMS)
def test_every_norm(norm, layout, dtype, device):
    check(images(norm, layout, dtype), device)


@each("layout", SHAPES)
@each("norm", NORMS)
def test_in_place_on_all_threads(norm, layout, device):
    check(images(norm, layout, shape=(3, 40, 36, 44)), device, in_place=True)


@each("norm", ["batch", "instance", "group", "layer"])
@pytest.mark.parametrize("absent", [["weight"], ["bias"], ["weight", "bias"]], ids="_".join)
def test_absent_parameters(norm, absent, device):
    check(images(norm, "first", **dict.fromkeys(absent)), device)


@each("norm", ["batch", "inference", "group", "rms"])
def test_parameters_of_another_type(norm, device):
    check(images(norm, "last", F16, parameter_type=F64), device)


def test_running_statistics_follow_their_options(device):
    check(images("batch", "first", momentum=0.25, unbiased=False, eps=0.5), device)


@each("activation", ACTIVATIONS)
@each("norm", [*SIX_NORMS[:-1], "inference", "add_layer", "add_rms"])
def test_activations(norm, activation, device):
    check(images(norm, "last").but(activation=activation, negative_slope=0.2), device)


@each("varies", [(), (0,), (1,), (0, 3), (2,), (0, 2, 3), (0, 1, 2), (0, 1, 2, 3)])
@each("layout", SHAPES)
@each("norm", [*SIX_NORMS, "inference"])
def test_masks(norm, layout, varies, device):
    check(images(norm, layout, mask=random_mask(varies)), device)


@each("layout", SHAPES)
@each("norm", ["instance", "group"])
def test_per_sample_parameters(norm, layout, device):
    check(images(norm, layout, per_sample=True), device)


@each("norm", ["batch", "inference", "instance", "group", "mvn"])
def test_given_moments(norm, device):
    problem = images(norm, "first")
    rstd = run_in_c(problem).rstd
    moments = Result(count=np.full(rstd.shape, 9), mean=rstd - 1, var=rstd**-2)
    check(problem.but(moments=moments), device)


@each("residual_type", FLOATS)
@each("dtype", FLOATS)
@each("norm", ["add_layer", "add_rms"])
def test_residual_of_another_type(norm, dtype, residual_type, device):
    problem = images(norm, "last", dtype)
    residual = problem.residual.astype(residual_type)
    dtotal = problem.dy[::-1].astype(reference.total_type(problem.x, residual))
    check(problem.but(residual=residual, dtotal=dtotal), device)


@each("dtype", ["uint8", "int16", "uint16"])
@each("layout", SHAPES)
@each("norm", SIX_NORMS)
def test_integer_input(norm, layout, dtype, device):
    problem = images(norm, layout, np.dtype(dtype), x=uniform(0, 255))
    problem.run(device).assert_same_bits(run_in_c(problem, backward=False))


@each("dtype", [*FLOATS, np.dtype("uint8"), np.dtype("int16")])
@each("layout", SHAPES)
@each("masked", [False, True])
@each("norm", ["mvn", "group"])
def test_moments(norm, masked, layout, dtype, device):
    mask = random_mask((0, 2)) if masked else None
    problem = images(norm, layout, dtype, x=uniform(0, 255), mask=mask)
    function = "moments" if norm == "mvn" else "group_moments"
    expected = getattr(fastnorm, function)(problem.x, **problem.options)
    results = {k: np.full_like(getattr(expected, k), -1) for k in ("count", "mean", "var")}
    succeed(function, **arguments_of(problem) | results)
    for name, result in results.items():
        # Where nothing was counted, Python gives NaN and C gives 0.
        assert_same_bits(result, np.where(expected.count, getattr(expected, name), 0), name)


@each("norm", ["layer", "rms", "mvn", "add_layer"])
@each("axis", [(0, 2, 4), (1, 3), (0, 3)])
def test_axes_that_alternate_too_often_for_the_loops(norm, axis, device):
    mask = random_mask((0, 1, 4)) if "add" not in norm else None
    check(dense(norm, (3, 4, 5, 6, 7), axis=axis, mask=mask), device, in_place=True)


@each("norm", ["batch", "instance", "group"])
def test_the_shape_is_in_memory_order(norm, device):
    """Python's NCHW view of NHWC memory is, in C, that memory's own shape."""
    problem = images(norm, "last")
    view = problem.map(lambda a: a.transpose(0, 3, 1, 2), channel_axis=1).run(device)
    view.y, view.dx = (a.transpose(0, 2, 3, 1) for a in (view.y, view.dx))
    run_in_c(problem).assert_same_bits(view)


@given(st.data())
def test_any_rank_and_size(data):
    norm = data.draw(st.sampled_from(list(NORMS)))
    shape = tuple(data.draw(st.lists(st.sampled_from([2, 4, 1, 6, 0]), max_size=6)))
    axes = st.sets(st.integers(0, len(shape) - 1)).map(tuple) if shape else st.just(())
    if any(name in norm for name in ("layer", "rms", "mvn")):
        options = {"axis": data.draw(axes)}
    else:
        shape = (2, 4)[len(shape) :] + shape if len(shape) < 2 else shape
        axis = data.draw(st.integers(norm in ("instance", "group"), len(shape) - 1))
        options = {"channel_axis": axis}
        if norm == "group":
            options["num_groups"] = data.draw(st.sampled_from([1, 2 - shape[axis] % 2]))
    if "add" not in norm and data.draw(st.booleans()):
        options["mask"] = random_mask(data.draw(axes))
    check(dense(norm, shape, **options), PYTHON)


def test_the_highest_rank():
    x = np.arange(6, dtype=F32).reshape(2, 3)
    y = blank(x)
    arguments = arguments_of(dense("mvn", x.shape, axis=1)) | {"x": x, "y": y}
    succeed("mvn", **arguments | {"rank": 64, "shape": sizes(2, *[1] * 62, 3), "axes": 1 << 63})
    assert_same_bits(y, fastnorm.mvn(x, axis=1))


@each("wanted", ["dx", "dweight", "dbias"])
def test_outputs_may_be_null(wanted, device):
    problem = images("group", "last")
    needs = tuple(name == wanted for name in ("dx", "dweight", "dbias"))
    expected = problem.run(device, needs=needs)
    arguments, y, rstd = arguments_of(problem), blank(expected.y), blank(expected.rstd)
    succeed("group_norm", **arguments, y=y)
    succeed("group_norm", **arguments, rstd=rstd)
    Result(y=y, rstd=rstd).assert_same_bits(expected, ["y", "rstd"])

    result = blank(getattr(expected, wanted))
    arguments |= {"dy": problem.dy, "mean": expected.mean, "rstd": rstd, wanted: result}
    succeed("group_norm_backward", **arguments)
    assert_same_bits(result, getattr(expected, wanted))


def test_several_threads_at_once():
    problems = [images(norm, "last", shape=(2, 40, 36, 44)) for norm in SIX_NORMS] * 4
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(run_in_c, problems))
    for problem, result in zip(problems, results, strict=True):
        result.assert_same_bits(problem.run(PYTHON))


def test_the_gil_is_neither_taken_nor_dropped(tmp_path):
    shutil.copy(ROOT / "tests/capi/gil_probe.pyx", tmp_path)
    CHECKOUT.cythonize(tmp_path / "gil_probe.pyx")
    code = """
        import sys, threading
        import gil_probe

        assert gil_probe.on_another_thread() == 0

        def count():
            global turns
            while not done.wait(1e-4):
                turns += 1

        sys.setswitchinterval(1e3)  # The counter gets the GIL only if this thread drops it.
        turns, done = 0, threading.Event()
        threading.Thread(target=count, daemon=True).start()
        before = turns
        assert not any(gil_probe.on_this_thread() for _ in range(20))
        assert turns == before
        done.set()
    """
    CHECKOUT.run(code, cwd=tmp_path, OMP_NUM_THREADS=3)
