"""What a forward and a backward pass launch, on arrays that are never touched."""

import math
from typing import NamedTuple

import numpy as np

from fastnorm import _core
from tests.gpu.emulator import driver


class Step(NamedTuple):
    forward: list[driver.Launch]
    backward: list[driver.Launch]

    @property
    def kernels(self):
        return [made.kernel for made in self.forward + self.backward]


def blank(shape, dtype, last=False, skip=0):
    """A CuPy array, with its channels `last` in memory, that starts `skip` elements late."""
    axes = [0, *range(2, len(shape)), 1] if last else range(len(shape))
    memory = driver.install().empty(math.prod(shape) + skip, dtype)[skip:]
    return memory.reshape([shape[axis] for axis in axes]).transpose(list(np.argsort(axes)))


def step(operator, shape, dtype, last=False, *, residual=False, given=False, **options):
    """With every parameter, and every gradient. Axis 1 is the channels."""
    x, weight = blank(shape, dtype, last), blank(shape[1:2], dtype)
    parameters = [weight] if operator == "rms_norm" else [weight, weight]
    other = x if residual else None
    running = dict.fromkeys(["running_mean", "running_var"] if given else [], weight)

    def define():
        return _core.define(operator, x, *parameters, axis=1, **options)

    made = Step([], [])
    with driver.listening(made.forward.append):
        *_, stats = define().forward(return_stats=True, residual=other, **running)
    with driver.listening(made.backward.append):
        define().backward(x, stats, dtotal=other)
    return made
