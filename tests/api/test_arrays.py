"""Any form of an array, in any argument, gives what the plain array gives."""

import array
import dataclasses
import pickle
import sys
import warnings
from itertools import permutations

import numpy as np
import pytest

import fastnorm
from tests.support.bounds import assert_same_bits
from tests.support.calls import (
    CALLS,
    SHAPE,
    arguments,
    arrays,
    assert_close,
    assert_same,
    each_call,
    leader,
    mapped,
    on_host,
    outcome,
    run,
    sources,
    targets,
    unaligned,
    values,
    without,
)
from tests.support.inputs import BF16, FLOATS, in_order


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Subclass(np.ndarray):
    pass


class DLPackProducer:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class ArrayLike:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def field_of_records(array):
    records = np.zeros(array.shape, [("tag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def nested_tuples(array):
    return tuple(map(nested_tuples, array)) if array.ndim else array.item()


WRITABLE_FORMS = {
    "sliced": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": unaligned,
    "field": field_of_records,
    "subclass": lambda a: a.copy().view(Subclass),
}
FORMS = {
    **WRITABLE_FORMS,
    "read_only": read_only,
    "dlpack": DLPackProducer,
    "array_like": ArrayLike,
    "buffer": memoryview,
}


@each_call
@pytest.mark.parametrize("form", FORMS)
def test_each_input_in_each_form(call, form):
    expected = outcome(call, arguments(call))
    for name in sources(call):
        given = arguments(call)
        given[name] = FORMS[form](given[name])
        assert_same(outcome(call, given), expected, name)


@each_call
@pytest.mark.parametrize("form", ["sliced", "reversed"])
def test_all_arrays_strided_on_each_device(call, form, device):
    def outcome_of(given):
        results = run(call, given) + [given[name] for name in targets(call)]
        return list(map(device.get, results))

    strided = mapped(device.put, mapped(FORMS[form], arguments(call)))
    assert_same(outcome_of(strided), outcome_of(mapped(device.put, arguments(call))))


@each_call
def test_inputs_are_never_written(call):
    given = arguments(call)
    run(call, given)
    for name in sources(call):
        assert_same_bits(given[name], CALLS[call][name], name)


@each_call
@pytest.mark.parametrize("form", [*WRITABLE_FORMS, "fortran"])
def test_each_target_in_each_form_is_written_and_returned(call, form):
    expected = outcome(call, arguments(call))
    for name in targets(call):
        given = arguments(call)
        given[name] = WRITABLE_FORMS.get(form, np.asfortranarray)(given[name])
        assert_same(outcome(call, given), expected, name)
        assert "out" not in name or any(result is given[name] for result in run(call, given))


@each_call
@pytest.mark.parametrize("form", [np.ndarray.tolist, nested_tuples, list, tuple])
def test_sequences_act_as_the_arrays_that_they_make(call, form):
    for name in sources(call):
        given = without(arguments(call), "out", "total_out")
        given[name] = form(given[name])
        expected = outcome(call, mapped(np.copy, given) | {name: np.array(given[name])})
        assert_same(outcome(call, given), expected, name)


@pytest.mark.parametrize("row", [[1.0, 2, True], tuple(np.float32([1, 2])), np.float32(1)], ids=str)
def test_a_list_costs_no_python_call_for_each_item(row):
    def calls_for(x):
        events = []
        sys.setprofile(lambda *event: events.append(event))
        try:
            fastnorm.mvn(x, axis=0)
        finally:
            sys.setprofile(None)
        return len(events)

    calls_for([row])
    assert calls_for([row] * 1000) == calls_for([row] * 10)


@each_call
def test_each_input_in_another_memory_order_or_broadcast(call):
    for name in sources(call):
        plain = CALLS[call][name]
        for view in np.asfortranarray(plain), np.broadcast_to(plain[..., :1], plain.shape):
            expected = outcome(call, arguments(call, **{name: np.ascontiguousarray(view)}))
            assert_close(outcome(call, arguments(call, **{name: view})), expected, name)


@each_call
@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", ">u2", "i4", "u4", "i8", "u8"])
def test_integers_compute_as_their_float_type(call, dtype):
    for name in sources(call):
        if CALLS[call][name].dtype.kind == "f":
            integers = CALLS[call][name].astype(dtype)
            floats = integers.astype(np.result_type(dtype, np.float32))
            actual, expected = (
                outcome(call, without(arguments(call, **{name: each}), "out", "total_out"))
                for each in (integers, floats)
            )
            assert [a.dtype for a in actual] == [a.dtype for a in expected], name
            assert_close(actual, expected, name)


@pytest.mark.parametrize("call", [call for call in CALLS if "mask" in CALLS[call]])
@pytest.mark.parametrize("dtype", ["u1", "i1", "i4", "i8"])
def test_a_mask_may_hold_zeros_and_ones(call, dtype, device):
    def outcome_with(mask):
        return map(device.get, run(call, mapped(device.put, arguments(call, mask=mask))))

    assert_same(outcome_with(CALLS[call]["mask"].astype(dtype)), outcome_with(CALLS[call]["mask"]))


@each_call
def test_results_are_new_plain_arrays(call):
    given = mapped(WRITABLE_FORMS["subclass"], without(arguments(call), "out", "total_out"))
    results = run(call, given)
    others = [given[name] for name in arrays(call) if name in given]
    for result in results:
        assert type(result) is np.ndarray and result.flags.writeable
        assert not any(np.shares_memory(result, other) for other in others)
        others.append(result)


@pytest.mark.parametrize("call", [call for call in CALLS if "out" in CALLS[call]])
def test_full_size_results_take_the_memory_order_of_x(call):
    for order in permutations(range(3)):
        dense = in_order(CALLS[call][leader(call)], order)
        for x in dense, np.flip(dense):
            given = without(arguments(call, **{leader(call): x}), "out", "total_out")
            assert {r.strides for r in run(call, given) if r.shape == SHAPE} == {dense.strides}


def test_a_reduction_that_needs_a_copy_keeps_the_memory_order():
    x = in_order(values(0, (2, 3, 2, 3, 2, 3)), (5, 0, 1, 2, 3, 4))
    y = fastnorm.mvn(x, axis=(1, 3, 5))
    centred = x - x.mean((1, 3, 5), keepdims=True)
    assert y.strides == x.strides
    assert_close([y], [centred / centred.std((1, 3, 5), keepdims=True)])


def full_size(call, names):
    return [name for name in names(call) if CALLS[call][name].shape == SHAPE]


@pytest.mark.parametrize("call", [call for call in CALLS if "out" in CALLS[call]])
@pytest.mark.parametrize("shift", ["same", 0, 1, -1, 23, "reversed", "transposed"])
def test_an_output_may_overlap_a_full_size_input(call, shift):
    expected = outcome(call, arguments(call))
    for target in full_size(call, targets):
        for source in full_size(call, sources):
            given, memory = arguments(call), np.zeros(120, np.float32)
            view = memory[30:90].reshape(SHAPE)
            view[...] = given[source]
            overlapping = {
                "same": view,
                "reversed": np.flip(view),
                "transposed": view.reshape(SHAPE[::-1]).T,
            }
            given[source] = view
            given[target] = overlapping.get(shift)
            if given[target] is None:
                given[target] = memory[30 + shift : 90 + shift].reshape(SHAPE)
            assert_same(outcome(call, given), expected, f"{target} over {source}")


@each_call
def test_any_input_may_lie_in_any_target(call):
    """Whichever of the two is smaller starts where the other does."""
    expected = outcome(call, arguments(call))
    for target in targets(call):
        for source in sources(call):
            given, memory = arguments(call), np.zeros(1000, np.uint8)
            for name in target, source:
                plain = given[name]
                given[name] = np.ndarray(plain.shape, plain.dtype, memory)
                given[name][...] = plain
            if "running" in target:  # Its earlier values count, and are now the input's bytes.
                expected = outcome(call, mapped(np.copy, given))
            assert_same(outcome(call, given), expected, f"{source} in {target}")


@pytest.mark.parametrize("call", ["add_layer_norm", "add_rms_norm"])
@pytest.mark.parametrize(("out", "total_out"), [("x", "residual"), ("residual", "x")])
def test_both_outputs_in_place(call, out, total_out):
    given = arguments(call)
    given |= {"out": given[out], "total_out": given[total_out]}
    assert_same(outcome(call, given), outcome(call, arguments(call)))


def test_interleaved_targets_do_not_overlap():
    given = arguments("batch_norm")
    table = np.stack([given["running_mean"], given["running_var"]], axis=1)
    given |= {"running_mean": table[:, 0], "running_var": table[:, 1]}
    assert_same(outcome("batch_norm", given), outcome("batch_norm", arguments("batch_norm")))


def test_memory_maps(tmp_path):
    np.save(tmp_path / "x.npy", values(0))
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, SHAPE)
    assert fastnorm.layer_norm(np.load(tmp_path / "x.npy", mmap_mode="r"), out=out) is out
    assert_same_bits(np.load(tmp_path / "y.npy"), fastnorm.layer_norm(values(0)))


@pytest.mark.parametrize("x", [range(4), array.array("d", range(4)), bytearray(range(4))])
def test_other_sequences(x):
    assert_close([fastnorm.mvn(x, axis=0)], [(np.arange(4) - 1.5) / 1.25**0.5])


@pytest.mark.parametrize("x", [3, 3.0, np.float32(3), np.array(3.0)])
def test_a_scalar_is_an_array_of_rank_0(x):
    y, stats = fastnorm.layer_norm(x, 2.0, 7.0, axis=None, return_stats=True)
    grads = fastnorm.layer_norm_backward(5.0, x, stats, 2.0, 7.0, axis=None)
    assert [(a.shape, a.item()) for a in (y, stats.mean, *grads)] == [
        ((), value) for value in (7, 3, 0, 0, 5)
    ]


@pytest.mark.parametrize("x_type", FLOATS, ids=str)
@pytest.mark.parametrize("other", FLOATS, ids=str)
def test_the_types_of_results(x_type, other):
    x, weight, bias = values(0, dtype=x_type), values(1, 5, other), values(2, 5)
    y, total, stats = fastnorm.add_layer_norm(
        x, values(3, dtype=other), weight, bias, return_stats=True
    )
    wider = x_type if x_type == other else np.dtype(f"f{max(x_type.itemsize, other.itemsize, 4)}")
    assert [a.dtype for a in (y, total, stats.mean, stats.rstd)] == [x_type, wider, float, float]
    grads = fastnorm.add_layer_norm_backward(y, None, total, stats, weight, bias)
    assert [grad.dtype for grad in grads] == [wider, other, np.float32]


def test_overflow_in_a_small_result_raises_no_warning():
    x, half = values(0), values(1, 4, np.float16)
    weight = values(1, (3, 4), np.float16)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _, stats = fastnorm.instance_norm(x, weight, half, return_stats=True)
        grads = fastnorm.instance_norm_backward(x * 1e6, x, stats, weight, half)
        scale, _ = fastnorm.fold_batch_norm([0.0], [-1.0])
    assert np.isposinf(grads.dbias).all() and np.isnan(scale).all()


@each_call
def test_tensors_in_tensors_out(call, torch):
    given = mapped(torch.tensor, arguments(call))
    assert_same(outcome(call, given), outcome(call, arguments(call)))
    given = mapped(torch.tensor, without(arguments(call), "out", "total_out"))
    assert {type(result) for result in run(call, given)} == {torch.Tensor}


@each_call
def test_libraries_mix_and_x_decides(call, torch):
    expected = outcome(call, arguments(call))
    for name in arrays(call):
        one, rest = arguments(call), mapped(torch.tensor, arguments(call))
        one[name], rest[name] = rest[name], one[name]
        for given in one, rest:
            assert_same(outcome(call, given), expected, name)
            results = run(call, without(given, "out", "total_out"))
            assert {type(result) for result in results} == {type(given[leader(call)])}


@each_call
@pytest.mark.parametrize("form", ["sliced", "offset", "negated", "inference", "parameter"])
def test_each_argument_in_each_form_of_tensor(call, form, torch):
    def in_form(tensor):
        if form == "offset":
            return torch.cat([tensor, tensor])[len(tensor) :]
        if form == "negated" and tensor.is_floating_point():
            return torch.complex(tensor, -tensor).conj().imag
        if form == "parameter":
            return torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point())
        with torch.inference_mode(form == "inference"):
            return tensor.repeat_interleave(2, -1)[..., ::2]

    expected = outcome(call, arguments(call))
    for name in arrays(call):
        given = mapped(torch.tensor, arguments(call))
        given[name] = in_form(given[name])
        with torch.no_grad():
            assert_same(outcome(call, given), expected, name)


def test_channels_last_stays_channels_last(torch):
    for shape in (2, 4, 3, 5), (1, 4, 1, 5), (2, 1, 3, 5):
        x = torch.tensor(values(0, shape)).to(memory_format=torch.channels_last)
        assert fastnorm.instance_norm(x).stride() == x.stride()


def test_bfloat16_is_the_same_in_both_libraries(torch):
    if BF16 is None:
        pytest.skip("needs ml_dtypes")
    y = fastnorm.layer_norm(torch.tensor(values(0)).bfloat16(), values(1, 5, BF16))
    expected = fastnorm.layer_norm(values(0, dtype=BF16), torch.tensor(values(1, 5)).bfloat16())
    assert y.dtype == torch.bfloat16
    assert_same_bits(y.view(torch.int16).numpy().view(BF16), expected)


@pytest.mark.parametrize("step", [1, 2])
def test_autograd_notices_that_out_was_written(step, torch):
    for _ in range(3):
        saved = torch.ones(5 * step)[::step]
        product = (torch.ones(5, requires_grad=True) * saved).sum()
        fastnorm.layer_norm(torch.arange(5.0), out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


def test_a_tensor_behind_dlpack_gives_numpy(torch):
    y = fastnorm.layer_norm(DLPackProducer(torch.tensor(values(0))))
    assert_same_bits(y, fastnorm.layer_norm(values(0)))


def test_records_are_immutable_and_no_tuples():
    for record in fastnorm.Stats(1, 2), fastnorm.Moments(1, 2, 3), fastnorm.GradSums(1, 2, 3):
        assert not isinstance(record, tuple)
        with pytest.raises(AttributeError):
            setattr(record, dataclasses.fields(record)[0].name, 0)


def test_pickled_stats_still_remember_their_call():
    x = values(0)
    stats = pickle.loads(pickle.dumps(fastnorm.layer_norm(x, return_stats=True)[1]))
    assert fastnorm.layer_norm_backward(x, x, stats).dx.shape == SHAPE
    with pytest.raises(ValueError, match="activation"):
        fastnorm.layer_norm_backward(x, x, stats, activation="relu")


@pytest.mark.parametrize("count", [6, 6.0, np.int32(6), np.array(6)])
def test_one_count_may_stand_for_all(count):
    for call, name in ("batch_norm:moments", "moments"), ("batch_norm_backward:sums", "sums"):
        one, each = (arguments(call, **{f"{name}.count": c}) for c in (count, np.full(4, 6)))
        assert_same(outcome(call, one), outcome(call, each))
    merged = fastnorm.merge_moments([fastnorm.Moments(count, [m, 0], [1, 0]) for m in (0, 2)])
    counts = np.full(2, 12, float if isinstance(count, float) else np.int64)
    assert_same(dataclasses.astuple(merged), [counts, *np.array([[1.0, 0], [2, 0]])])


def test_pieces_from_any_library_add_up_in_the_first(torch):
    sums = [
        fastnorm.GradSums(2, form([1.0]), form([3])) for form in (np.float32, torch.tensor, list)
    ]
    parts = [fastnorm.Moments(each.count, each.dy, each.dy_xhat) for each in sums]
    for first in range(2):
        total, merged = sum(sums[first:] + sums[:first]), fastnorm.merge_moments(parts[first:])
        fields = total.count, total.dy, total.dy_xhat, merged.mean, merged.var
        assert {type(field) for field in fields} == {type(sums[first].dy)}
        assert_same(map(on_host, fields), [np.array([v]) for v in (6, 3.0, 9.0, 1.0, 3.0)])
