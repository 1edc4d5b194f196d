"""A repeated GPU call goes straight to its launches, and must still act as a first call does."""

import numpy as np
import pytest

import fastnorm
from fastnorm._cpu import replay
from tests.gpu.devices import Emulated
from tests.gpu.emulator.arrays import current_device, on_device
from tests.support.calls import CALLS, arguments, assert_same, mapped, replayed, run, targets
from tests.support.problems import each


@pytest.fixture(params=["default", "split"])
def emulated(request):
    device = Emulated(request.param)
    with device.active():
        yield device


@each("call", sorted(CALLS.keys() - {"fold_batch_norm"}))
@each("gaps", [1, 2])
def test_a_repeat_reads_and_writes_its_own_arrays(call, gaps, emulated):
    def outcome(shift):
        def put(array):
            return emulated.put(np.repeat(np.roll(array, shift), gaps, axis=-1))[..., ::gaps]

        given = mapped(put, arguments(call))
        return [emulated.get(a) for a in run(call, given) + [given[n] for n in targets(call)]]

    expected = outcome(1)
    replay.forget()
    outcome(0)
    with replayed():
        assert_same(outcome(1), expected)


def test_another_alignment_gets_other_kernels(emulated):
    memory = emulated.put(np.arange(68, dtype=np.float32))
    for start in (0, 1, 4):
        fastnorm.layer_norm(memory[start : start + 64])
        assert emulated.launched[-1].options.aligned == (start != 1)


def test_a_repeat_enters_its_own_device(emulated):
    for number in (1, 0, 1, 0):
        with on_device(number):
            x = emulated.put(np.ones((4, 6), np.float32))
        assert fastnorm.layer_norm(x).device.id == number
        assert current_device.get() == 0
