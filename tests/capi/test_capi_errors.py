"""The C API refuses bad arguments with a status, and writes nothing."""

import numpy as np
import pytest

from fastnorm import capi
from tests.support.capi_caller import DECLARATIONS, call, new_options, sizes

SHAPE = (2, 4, 6)
NORMS = [name for name, (_, parameters) in DECLARATIONS.items() if "shape" in parameters]
FULL_SIZE = ["x", "y", "dy", "dx", "residual", "total", "dtotal"]
PARAMETERS = ["weight", "bias", "dweight", "dbias", "running_mean", "running_var"]
STATISTICS = ["mean", "rstd", "var", "count"]
MASK = np.ones(SHAPE, bool)
BAD_MASK_SHAPE, GOOD_MASK_SHAPE = sizes(2, 2, 6), sizes(*SHAPE)
ONES = np.ones(SHAPE)


def good_arguments():
    """They suit every function. Each array has room to be shifted."""
    arrays = {name: np.arange(100, dtype=np.float32) for name in FULL_SIZE + PARAMETERS}
    arrays |= {name: np.arange(100.0) for name in STATISTICS}
    types = ["dtype", "parameter_dtype", "running_dtype", "residual_dtype", "total_dtype"]
    return (
        arrays
        | dict.fromkeys(types, capi.FLOAT32)
        | {"rank": 3, "shape": sizes(*SHAPE), "channel_axis": 1, "axes": 0b100, "num_groups": 2}
        | {"training": True, "momentum": 0.1, "unbiased": True, "frozen": False}
        | {"normalize_variance": True, "eps": 1e-5, "eps_mode": capi.INSIDE_SQRT}
    )


def status_of(function, change):
    """The status of a call with some arguments changed. A failure must leave every array alone."""
    arguments = good_arguments()
    status = call(function, **arguments | (change(arguments) if callable(change) else change))
    if status != capi.SUCCESS:
        for name in FULL_SIZE + PARAMETERS + STATISTICS:
            np.testing.assert_array_equal(arguments[name], np.arange(100), name)
    return status


def having(argument):
    functions = [name for name in NORMS if argument in DECLARATIONS[name][1]]
    assert functions
    return functions


def writes(function, argument):
    return not DECLARATIONS[function][1][argument].startswith("const")


@pytest.mark.parametrize("function", NORMS)
def test_the_good_arguments_are_good(function):
    assert status_of(function, {}) == capi.SUCCESS
    assert status_of(function, {"options": new_options()}) == capi.SUCCESS


@pytest.mark.parametrize(
    ("argument", "values", "status"),
    [
        ("dtype", [-1, 4, 8, 2**31 - 1], "BAD_DTYPE"),
        ("parameter_dtype", [-1, capi.UINT8], "BAD_DTYPE"),
        ("running_dtype", [-1, capi.INT16], "BAD_DTYPE"),
        ("residual_dtype", [-1, capi.UINT8], "BAD_DTYPE"),
        ("total_dtype", [-1, capi.UINT8], "BAD_DTYPE"),
        ("rank", [-1, 65, 2**31 - 1], "BAD_SHAPE"),
        ("shape", [sizes(2, -4, 6), sizes(2**32, 2**32, 2), sizes(0, 2**62, 2**62)], "BAD_SHAPE"),
        ("shape", [None], "NULL_POINTER"),
        ("channel_axis", [3, -4, 2**31 - 1, -(2**31)], "BAD_AXIS"),
        ("axes", [0b1000, 2**63], "BAD_AXIS"),
        ("num_groups", [0, -2, 3, 8], "BAD_NUM_GROUPS"),
        ("eps", [-1e-5, np.nan, np.inf], "BAD_EPS"),
        ("eps_mode", [-1, 2], "BAD_EPS_MODE"),
        ("momentum", [-0.1, 1.1, np.nan], "BAD_MOMENTUM"),
        ("running_mean", [None], "BAD_RUNNING_STATISTICS"),
        ("running_var", [None], "BAD_RUNNING_STATISTICS"),
        ("x", [None], "NULL_POINTER"),
        ("dy", [None], "NULL_POINTER"),
        ("residual", [None], "NULL_POINTER"),
        ("total", [None], "NULL_POINTER"),
        ("options", [np.zeros(32, np.uint64)], "UNINITIALIZED_OPTIONS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values(argument, values, status):
    for function in having(argument):
        for value in values:
            assert status_of(function, {argument: value}) == getattr(capi, status), function


@pytest.mark.parametrize("argument", ["mean", "rstd"])
def test_only_backward_needs_the_statistics(argument):
    for function in having(argument):
        expected = capi.NULL_POINTER if "backward" in function else capi.SUCCESS
        assert status_of(function, {argument: None}) == expected, function


def test_integers_are_only_for_plain_forward_functions():
    for function in NORMS:
        refused = "backward" in function or "add_" in function
        expected = capi.BAD_DTYPE if refused else capi.SUCCESS
        assert status_of(function, {"dtype": capi.UINT8}) == expected, function


@pytest.mark.parametrize("channel_axis", [0, -3])
def test_only_batch_norm_has_channels_on_axis_0(channel_axis):
    for function in having("channel_axis"):
        expected = capi.SUCCESS if "batch" in function else capi.BAD_AXIS
        assert status_of(function, {"channel_axis": channel_axis}) == expected, function


def test_an_empty_array_may_be_null():
    for function in NORMS:
        change = dict.fromkeys(FULL_SIZE) | {"shape": sizes(0, 4, 6)}
        assert status_of(function, change) == capi.SUCCESS, function


@pytest.mark.parametrize("argument", FULL_SIZE + PARAMETERS + STATISTICS)
def test_misaligned_arrays(argument):
    for function in having(argument):
        status = status_of(function, lambda good: {argument: good[argument].ctypes.data + 2})
        assert status == capi.MISALIGNED_POINTER, function


@pytest.mark.parametrize("function", NORMS)
@pytest.mark.parametrize("shift", [0, 8])
def test_overlaps(function, shift):
    arrays = [a for a in DECLARATIONS[function][1] if a in FULL_SIZE + PARAMETERS + STATISTICS]
    for first in arrays:
        for second in set(arrays) - {first}:
            written = writes(function, first) + writes(function, second)
            in_place = written == 1 and shift == 0 and {first, second} <= set(FULL_SIZE)
            status = status_of(
                function, lambda good, a=first, b=second: {a: good[b].ctypes.data + shift}
            )
            expected = capi.SUCCESS if in_place or not written else capi.OVERLAPPING_ARRAYS
            assert status == expected, (first, second)


def test_integers_cannot_be_normalized_in_place():
    status = status_of("mvn", lambda good: {"dtype": capi.INT16, "y": good["x"]})
    assert status == capi.OVERLAPPING_ARRAYS


@pytest.mark.parametrize(
    ("setter", "arguments", "norms"),
    [
        (
            "activation",
            {"activation": capi.SILU, "negative_slope": 0},
            "batch instance group layer rms add",
        ),
        (
            "mask",
            {"mask": MASK, "mask_shape": GOOD_MASK_SHAPE},
            "batch instance group layer rms mvn moments",
        ),
        ("per_sample_parameters", {"per_sample": True}, "instance group"),
        ("moments", dict.fromkeys(["count", "mean", "var"], ONES), "batch instance group mvn"),
    ],
)
def test_each_option_belongs_to_some_norms_and_can_be_removed(setter, arguments, norms):
    options = new_options(**{setter: arguments})
    for function in NORMS:
        norm = "moments" if "moments" in function else function.split("_")[0]
        expected = capi.SUCCESS if norm in norms.split() else capi.UNSUPPORTED_OPTION
        assert status_of(function, {"options": options}) == expected, function
    call(f"set_{setter}", options=options, **dict.fromkeys(arguments, 0))
    assert all(status_of(function, {"options": options}) == capi.SUCCESS for function in NORMS)
    call(f"set_{setter}", options=None, **arguments)


@pytest.mark.parametrize(
    ("setter", "arguments", "status"),
    [
        ("activation", {"activation": 6, "negative_slope": 0}, "BAD_ACTIVATION"),
        ("activation", {"activation": -1, "negative_slope": 0}, "BAD_ACTIVATION"),
        ("activation", {"activation": capi.LEAKY_RELU, "negative_slope": np.nan}, "BAD_ACTIVATION"),
        ("mask", {"mask": MASK, "mask_shape": BAD_MASK_SHAPE}, "BAD_MASK_SHAPE"),
        ("mask", {"mask": MASK}, "NULL_POINTER"),
        ("moments", {"mean": ONES, "var": ONES}, "NULL_POINTER"),
    ],
)
def test_bad_options(setter, arguments, status):
    options = new_options(**{setter: arguments})
    assert status_of("group_norm", {"options": options}) == getattr(capi, status)


def test_a_failed_allocation_is_a_status():
    """The copy for these axes is larger than any address space, so x is never read."""
    arguments = good_arguments() | {"rank": 5, "shape": sizes(*[2**11] * 5), "axes": 0b10101}
    outputs = dict.fromkeys(STATISTICS)
    assert call("moments", **arguments | outputs) == capi.OUT_OF_MEMORY


def test_each_status_has_its_own_message():
    statuses = range(capi.UNSUPPORTED_OPTION + 1)
    assert len({call("status_message", status=status) for status in [*statuses, -1]}) == 18
    assert call("status_message", status=-1) == b"unknown status"
    assert b"num_groups" in call("status_message", status=capi.BAD_NUM_GROUPS)
